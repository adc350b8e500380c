"""Each encoding of a field is decoded to the field's pixels, or rejected with a reason that names it."""

from functools import partial

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import make_array_slide
from PIL import Image
from slide_files import (
    FIELD,
    OME_SIZE,
    compute_mean_difference,
    convert_to_ycbcr,
    downsample_image,
    get_slide_error,
    read_slide,
    split_tiles,
    write_dicom,
    write_svs,
)

from countihc.slides.reader import mirror_scanned_region, open_slide

PLANES = FIELD.transpose(2, 0, 1)
RGB_JPEG = partial(imagecodecs.jpeg8_encode, colorspace="rgb", outcolorspace="rgb", subsampling="444")


def write_encoded_tiles(path, encoded_tiles, **options):
    tifffile.imwrite(path, iter(encoded_tiles), shape=FIELD.shape, dtype="uint8", tile=(128, 128), **options)


@pytest.mark.parametrize("compression", [33003, 33004, 33005, 34712])
@pytest.mark.parametrize("stored", [convert_to_ycbcr(FIELD), FIELD], ids=["ycbcr", "rgb"])
def test_jpeg_2000_colour_space(tmp_path, compression, stored):
    encoded_tiles = [
        imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False, level=50) for tile in split_tiles(stored).values()
    ]
    write_encoded_tiles(tmp_path / "a.tif", encoded_tiles, compression=compression, photometric="rgb")
    assert compute_mean_difference(read_slide(tmp_path / "a.tif", mpp=0.5), FIELD) < 1.5


@pytest.mark.parametrize("reference", [(0, 255, 128, 255, 128, 255), (16, 235, 128, 240, 128, 240)])
def test_ycbcr_reference_range(tmp_path, reference):
    zero, top = np.array(reference[::2]), np.array(reference[1::2])
    stored = (
        ((convert_to_ycbcr(FIELD) - np.array([0, 128, 128])) * (top - zero) / [255, 127, 127] + zero)
        .round()
        .astype("uint8")
    )
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="ycbcr", subsampling=(1, 1), compression="lzw")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages.first.tags["ReferenceBlackWhite"].overwrite([term for code in reference for term in (code, 1)])
    assert compute_mean_difference(read_slide(tmp_path / "a.tif", mpp=0.5), FIELD) < 1


def test_dicom_mislabelled_level(tmp_path):
    path = write_dicom(tmp_path / "0.dcm", FIELD, photometric="RGB")
    write_dicom(tmp_path / "1.dcm", downsample_image(FIELD, 2), mpp=1)
    assert compute_mean_difference(read_slide(path), FIELD) < 2.5
    assert compute_mean_difference(read_slide(path, view_mpp=1), downsample_image(FIELD, 2)) < 3.5


def test_unsupported_colour_spaces(tmp_path):
    def encode_mislabelled(tile, level):
        """Encode `tile` as RGB JPEG with the Adobe marker of a YCbCr stream."""
        stream = bytes(RGB_JPEG(tile, level=level))
        flag = stream.index(b"Adobe") + 11
        return stream[:flag] + b"\1" + stream[flag + 1 :]

    mislabelled_reason = get_slide_error(write_dicom(tmp_path / "a/0.dcm", FIELD, encode=encode_mislabelled))
    ybr_full_reason = get_slide_error(write_dicom(tmp_path / "b/0.dcm", FIELD, photometric="YBR_FULL"))
    assert mislabelled_reason.startswith("unsupported")
    assert "colour space" in mislabelled_reason
    assert ybr_full_reason.startswith("unsupported")
    assert "YBR_FULL" in ybr_full_reason
    for tag, value, expected_text in (
        ("PhotometricInterpretation", 10, "ITULAB"),
        ("Compression", 32908, "compression"),
    ):
        tifffile.imwrite(tmp_path / "a.tif", FIELD)
        with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
            tiff.pages.first.tags[tag].overwrite(value)
        reason = get_slide_error(tmp_path / "a.tif", 0.5)
        assert reason.startswith("unsupported")
        assert expected_text in reason


@pytest.mark.parametrize("gains", [(1, 0.88, 0.66), (0.6, 0.6, 0.6), (1, 0.55, 0.55)])
def test_colour_cast_not_ycbcr(tmp_path, gains):
    cast = (FIELD * gains).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", cast, tile=(128, 128))
    assert np.array_equal(read_slide(tmp_path / "a.tif", mpp=0.5), cast)


@pytest.mark.parametrize("mode", ["CMYK", "P", "LAB"])
def test_cmyk_palette_and_lab(tmp_path, mode):
    image = Image.fromarray(FIELD)
    stored = image.quantize(256) if mode == "P" else image.convert(mode)
    stored.save(tmp_path / "a.tif")
    assert np.array_equal(read_slide(tmp_path / "a.tif", mpp=0.5), stored.convert("RGB"))


def test_cmyk_black_and_16_bit_lab(tmp_path):
    max_channel = FIELD.max(axis=2, keepdims=True)
    inks = np.dstack([255 - 255.0 * FIELD / max_channel, 255 - max_channel]).round().astype(np.uint8)
    tifffile.imwrite(tmp_path / "cmyk.tif", inks, photometric="separated")
    lab = cv2.cvtColor(FIELD, cv2.COLOR_RGB2LAB).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "lab.tif", lab, photometric="icclab")
    assert compute_mean_difference(read_slide(tmp_path / "cmyk.tif", mpp=0.5), FIELD) < 0.5
    assert compute_mean_difference(read_slide(tmp_path / "lab.tif", mpp=0.5), FIELD) < 2  # OpenCV's white is D65.


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("uint16", 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *(("float32", white) for white in (1, 255, 4095)),
        ("float16", 1),
        ("int16", 4095),
        ("uint32", 65535),
    ],
)
def test_bit_depths(tmp_path, dtype, white):
    stored = FIELD / 255 * white
    stored = (stored if dtype.startswith("float") else stored.round()).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", tile=(128, 128), byteorder=">")
    assert np.array_equal(read_slide(tmp_path / "a.tif", mpp=0.5), FIELD)


@pytest.mark.parametrize("white", [4095, 65535])
def test_16_bit_png(tmp_path, white):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode((FIELD / 255 * white).round().astype(np.uint16), level=1))
    assert np.array_equal(read_slide(tmp_path / "a.png", mpp=0.5), FIELD)


@pytest.mark.parametrize(
    ("order", "names"),
    [((0, 1, 2), None), ((2, 1, 0), ["Blue", "Green", "Red"]), ((1, 1, 0, 2), ["Mask", "TL G", "TL R", "TL B"])],
)
def test_channel_order(tmp_path, order, names):
    metadata = {"axes": "CYX", **OME_SIZE, **({"Channel": {"Name": names}} if names else {})}
    options = {"tile": (128, 128), "photometric": "minisblack"}
    reduced = downsample_image(FIELD, 4) - np.uint8(1)  # The offset identifies which level was read.
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(PLANES[list(order)], subifds=1, metadata=metadata, **options)
        tiff.write(reduced.transpose(2, 0, 1)[list(order)], subfiletype=1, **options)
    assert np.array_equal(read_slide(tmp_path / "a.ome.tif"), FIELD)
    assert np.array_equal(read_slide(tmp_path / "a.ome.tif", view_mpp=2), reduced)


def test_imagej_composite(tmp_path):
    luts = [np.outer(colour, np.arange(256)).astype(np.uint8) for colour in np.eye(3)[::-1]]
    tifffile.imwrite(tmp_path / "a.tif", PLANES[::-1], imagej=True, metadata={"axes": "CYX", "LUTs": luts})
    assert np.array_equal(read_slide(tmp_path / "a.tif", mpp=0.5), FIELD)


def test_imagej_rgb_stack(tmp_path):
    metadata = {"axes": "ZYX", "Labels": ["Red", "Green", "Blue"]}
    tifffile.imwrite(tmp_path / "a.tif", PLANES, imagej=True, metadata=metadata)
    assert np.array_equal(read_slide(tmp_path / "a.tif", mpp=0.5), FIELD)


def test_fluorescence_and_greyscale(tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "FITC", "Cy5"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", PLANES, photometric="minisblack", metadata=metadata)
    tifffile.imwrite(tmp_path / "grey.tif", PLANES[0])
    assert get_slide_error(tmp_path / "a.ome.tif", 0.5).startswith(
        "unsupported: The image has 3 channels (dapi, fitc, cy5)"
    )
    assert get_slide_error(tmp_path / "grey.tif", 0.5).startswith("unsupported: The image is greyscale")


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_transparent_padding(tmp_path, name):
    field = FIELD[:200, :300]
    rgba = np.pad(cv2.cvtColor(field, cv2.COLOR_RGB2RGBA), ((40, 40), (40, 40), (0, 0)))
    Image.fromarray(rgba).save(tmp_path / name, lossless=True, method=0)
    with open_slide(tmp_path / name, mpp=0.5) as slide:
        pixels, unscanned = slide.view(0.5).read_patch(0, 0, 380, 280)
    assert np.array_equal(pixels, np.pad(field, ((40, 40), (40, 40), (0, 0)), constant_values=255))
    assert np.array_equal(unscanned, rgba[..., 3] == 0)
    unpadded = make_array_slide(field, 0.5).view(0.5).read_patch(-40, -40, 380, 280)[0]
    assert np.array_equal(mirror_scanned_region(pixels, unscanned), unpadded)


def add_border(rgb, colour, margin=150):
    canvas = np.full((rgb.shape[0] + 2 * margin, rgb.shape[1] + 2 * margin, 3), colour, np.uint8)
    canvas[margin:-margin, margin:-margin] = rgb
    return canvas


@pytest.mark.parametrize("colour", [(0, 0, 0), (128, 128, 128), (0, 135, 0), (255, 0, 255)])
@pytest.mark.parametrize("read_mpp", [0.5, 2])
def test_fill_colour_unscanned(tmp_path, colour, read_mpp):
    stored, downsample = add_border(FIELD, colour), int(read_mpp / 0.5)
    decoded = read_slide(
        write_svs(tmp_path / "a.svs", [{1: stored, 4: downsample_image(stored, 4)}]), view_mpp=read_mpp
    )
    inside = np.s_[160 // downsample : 640 // downsample, 160 // downsample : 800 // downsample]
    assert compute_mean_difference(decoded[inside], downsample_image(stored, downsample)[inside]) < 4
    assert (decoded[: 144 // downsample] == 255).all()
    assert (decoded[:, : 144 // downsample] == 255).all()


def test_dark_pixels_not_fill(tmp_path):
    field = cv2.circle(FIELD.copy(), (300, 250), 14, (0, 0, 0), -1)
    tifffile.imwrite(tmp_path / "black.tif", add_border(field, 0))
    dim = (add_border(FIELD, 245) * 0.6).astype(np.uint8)
    tifffile.imwrite(tmp_path / "dim.tif", dim)
    assert np.array_equal(read_slide(tmp_path / "black.tif", mpp=0.5)[152:648, 152:808], field[2:-2, 2:-2])
    assert np.array_equal(read_slide(tmp_path / "dim.tif", mpp=0.5), dim)
