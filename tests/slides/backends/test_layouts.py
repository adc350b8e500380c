"""Pyramids, focal stacks, scenes and calibration, in TIFF, DICOM, CZI and VSI."""

import os
import shutil
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from slide_files import (
    FIELD,
    OME_SIZE,
    OTHER,
    blur_image,
    compute_mean_difference,
    downsample_image,
    get_slide_error,
    pad_image,
    read_slide,
    split_tiles,
    write_czi,
    write_dicom,
    write_svs,
    write_vsi,
)

from countihc.slides.backends import pillow
from countihc.slides.formats import list_companion_files
from countihc.slides.reader import open_slide

TILED_OPTIONS = {"tile": (128, 128), "photometric": "rgb"}
FOCAL_STACK = np.stack([blur_image(FIELD, 3), blur_image(FIELD, 1), FIELD, blur_image(FIELD, 2)])


def read_scenes(path, view_mpp=0.5):
    """Return the pixels of each scene of `path` at `view_mpp`, and assert that the canvas holds nothing else."""
    with open_slide(path) as slide:
        view = slide.view(view_mpp)
        canvas = view.read_full_image()
        boxes = [box.scale(1 / view.downsample) for box in slide.source.scenes]
    scenes = [canvas[y : y + height, x : x + width].copy() for x, y, width, height in boxes]
    for x, y, width, height in boxes:
        canvas[y : y + height, x : x + width] = 255
    assert canvas.min() == 255
    return scenes


@pytest.mark.parametrize("kind", ["ome", "pages", "dicom"])
def test_padded_levels(tmp_path, kind):
    # The reduced levels are a little darker, so that the test can tell that they were read.
    levels = {
        downsample: downsample_image(FIELD, downsample).clip(4) - np.uint8(4 * (downsample > 1))
        for downsample in (1, 2, 4)
    }
    path = tmp_path / {"ome": "a.ome.tif", "pages": "a.tif", "dicom": "1.dcm"}[kind]
    if kind == "dicom":
        for downsample, level in levels.items():
            write_dicom(tmp_path / f"{downsample}.dcm", pad_image(level, 128), mpp=0.5 * downsample)
    else:
        first = {"subifds": 2, "metadata": OME_SIZE} if kind == "ome" else {"metadata": None}
        with tifffile.TiffWriter(path) as tiff:
            for downsample, level in levels.items():
                tiff.write(
                    pad_image(level, 128),
                    **TILED_OPTIONS,
                    **(first if downsample == 1 else {"subfiletype": 1, "metadata": None}),
                )
    for downsample in (2, 4):
        actual = read_slide(path, view_mpp=0.5 * downsample, mpp=0.5)
        assert compute_mean_difference(actual, levels[downsample]) < (4 if kind == "dicom" else 0.01)
        assert compute_mean_difference(actual, levels[downsample]) < compute_mean_difference(
            actual, downsample_image(FIELD, downsample)
        )


@pytest.mark.parametrize(
    "level",
    [np.full((125, 165, 3), 255, np.uint8), downsample_image(FIELD, 4)[::-1], downsample_image(FIELD, 2)[:125, :165]],
    ids=["blank", "flipped", "cropped"],
)
def test_mismatched_level_ignored(tmp_path, level):
    path = write_svs(tmp_path / "a.svs", [{1: FIELD, 4: level}], compression="zlib")
    assert np.array_equal(read_slide(path, view_mpp=2), downsample_image(FIELD, 4))


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize("view_mpp", [2, 8])
def test_absent_reduced_tile_rebuilt(tmp_path, compression, view_mpp):
    planes = [{1: FIELD, 4: downsample_image(FIELD, 4)}]
    path = write_svs(tmp_path / "a.svs", planes, compression=compression, is_absent=lambda *tile: tile == (4, 0, 1))
    downsample = int(view_mpp / 0.5)
    absent_window = np.s_[: 256 // downsample, 256 // downsample : 512 // downsample]
    assert (
        compute_mean_difference(
            read_slide(path, view_mpp=view_mpp)[absent_window], downsample_image(FIELD, downsample)[absent_window]
        )
        < 3
    )


def test_absent_tile_unscanned(tmp_path):
    planes = [{1: FIELD, 4: downsample_image(FIELD, 4)}]
    path = write_svs(tmp_path / "a.svs", planes, is_absent=lambda downsample, row, column: column * downsample >= 8)
    with open_slide(path) as slide:
        unscanned = slide.view(2).read_patch(0, 0, 165, 125)[1]
    assert unscanned[:, 128:].all()
    assert not unscanned[:, :128].any()


@pytest.mark.parametrize("kind", ["svs", "ome", "imagej", "pages", "czi"])
def test_sharpest_focal_plane(tmp_path, kind):
    path = tmp_path / {"svs": "a.svs", "ome": "a.ome.tif", "czi": "a.czi"}.get(kind, "a.tif")
    if kind == "svs":
        write_svs(path, [{1: plane, 4: downsample_image(plane, 4)} for plane in FOCAL_STACK], compression="zlib")
    elif kind == "czi":
        write_czi(path, [(plane, 1, {"Z": z}) for z, plane in enumerate(FOCAL_STACK)])
    else:
        tifffile.imwrite(
            path, FOCAL_STACK, imagej=kind == "imagej", metadata={"ome": {"axes": "ZYXS"}, "imagej": {}}.get(kind)
        )
    assert np.array_equal(read_slide(path, mpp=0.5), FIELD)
    assert np.array_equal(read_slide(path, view_mpp=2, mpp=0.5), downsample_image(FIELD, 4))


def test_stack_of_fields(tmp_path):
    fields = np.stack([FIELD[:250], FIELD[250:]])
    options = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYXS", "unit": "um"}}
    tifffile.imwrite(tmp_path / "fields.tif", fields, **options)
    tifffile.imwrite(tmp_path / "mixed.tif", fields[[0, 0, 1]], **options)
    assert np.array_equal(read_scenes(tmp_path / "fields.tif"), fields)
    assert get_slide_error(tmp_path / "mixed.tif").startswith("unsupported: The file's 3 pages are neither")


def write_ome(path, *images):
    with tifffile.TiffWriter(path) as tiff:
        for name, rgb, mpp in images:
            size = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(rgb, **TILED_OPTIONS, metadata={"Name": name, **size})
    return path


def test_scenes_without_associated_images(tmp_path):
    label = np.tile(OTHER[::-1], (3, 3, 1))
    path = write_ome(
        tmp_path / "a.ome.tif",
        ("label image", label, 0.5),
        ("macro.czi #1", FIELD, 0.5),
        ("macro.czi #2", downsample_image(FIELD, 2), 0.5),
        ("macro.czi #3", OTHER, 0.5),
        ("macro.czi #4", label, 20),
        ("macro.czi #5", OTHER[:90, :90], None),
    )
    first, second = read_scenes(path)
    assert np.array_equal(first, FIELD)
    assert np.array_equal(second, OTHER)
    assert np.array_equal(read_scenes(path, view_mpp=2)[1], downsample_image(OTHER, 4))


def test_inconsistent_scene_pixel_sizes(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", ("20x", FIELD, 0.5), ("40x", OTHER, 0.25))
    assert get_slide_error(path).startswith("unsupported: The file's scenes have pixels of 0.25 to 0.5 µm")
    path = write_ome(tmp_path / "b.ome.tif", ("1", FIELD, 0.5), ("2", OTHER, None))
    assert "some state no pixel size" in get_slide_error(path)


def test_czi_scene_positions(tmp_path):
    mosaic = [
        (tile, 1, {"X": 128 * column - 100, "Y": 128 * row + 40}) for (row, column), tile in split_tiles(FIELD).items()
    ]
    reduced = downsample_image(FIELD, 2) - np.uint8(1)
    others = [(reduced, 2, {"X": -100, "Y": 40}), (OTHER, 1, {"X": -900, "Y": -200, "S": 1})]
    path = write_czi(tmp_path / "a.czi", mosaic + others)
    with open_slide(path) as slide:
        assert (slide.mpp, slide.source.origin) == (0.5, (800, 240))
        assert np.array_equal(slide.view(0.5).read(800, 240, 660, 500), FIELD)
    first, second = read_scenes(path, view_mpp=1)
    assert np.array_equal(first[:250, :330], reduced)
    assert np.array_equal(second, downsample_image(OTHER, 2))


def test_czi_depths_channels_and_errors(tmp_path):
    samples_12_bit = (FIELD / 255 * 4095).round().astype(np.uint16)
    assert np.array_equal(read_slide(write_czi(tmp_path / "deep.czi", [(samples_12_bit, 1, {})])), FIELD)
    channels = [(FIELD[..., channel], 1, {"C": channel}) for channel in range(3)]
    assert np.array_equal(read_slide(write_czi(tmp_path / "channels.czi", channels)), FIELD)
    assert "2 channels" in get_slide_error(write_czi(tmp_path / "two.czi", channels[:2]))
    assert "(along T)" in get_slide_error(
        write_czi(tmp_path / "time.czi", [(FIELD, 1, {"T": time}) for time in range(2)])
    )
    os.truncate(tmp_path / "channels.czi", 700_000)
    assert get_slide_error(tmp_path / "channels.czi").startswith("unreadable: The CZI is damaged or cut short")


@pytest.fixture
def vsi(tmp_path):
    overview = np.tile(OTHER, (3, 4, 1))
    stacks = [
        ("Overview", 1, overview, 3.5),
        ("20x", 0, FIELD, 0.5),
        ("20x", 0, OTHER, 0.5),
        ("Label", 0, overview[:600, :700], 0.5),
    ]
    return write_vsi(tmp_path / "a.vsi", stacks)


def test_vsi_scans(vsi):
    pytest.importorskip("slideio")
    for downsample in (1, 2):
        first, second = read_scenes(vsi, view_mpp=0.5 * downsample)
        assert compute_mean_difference(first, downsample_image(FIELD, downsample)) < 3.5
        assert compute_mean_difference(second, downsample_image(OTHER, downsample)) < 4.5
    shutil.rmtree(vsi.parent / "_a_/stack10003")
    assert get_slide_error(vsi).startswith("unreadable: The scan in _a_/stack10003 is missing")


def test_vsi_missing_reader_or_directory(vsi, monkeypatch):
    assert [file.parent.name for file in list_companion_files(vsi)] == [f"stack1000{number}" for number in (1, 2, 3, 4)]
    monkeypatch.setitem(sys.modules, "slideio", None)
    assert (reason := get_slide_error(vsi)).startswith("unsupported")
    assert ".[vsi]" in reason
    shutil.rmtree(vsi.parent / "_a_")
    assert (reason := get_slide_error(vsi)).startswith("unreadable")
    assert "folder _a_" in reason


@pytest.mark.parametrize(
    ("unit", "per_unit"), [("microns", 2), ("micron", 2), ("um", 2), ("\\u00B5m", 2), ("nm", 0.002), ("mm", 2000)]
)
def test_imagej_units(tmp_path, unit, per_unit):
    tifffile.imwrite(tmp_path / "a.tif", OTHER, imagej=True, resolution=(per_unit, per_unit), metadata={"unit": unit})
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.mpp == pytest.approx(0.5)


def test_decimal_comma_and_latin_1_name(tmp_path):
    path = write_svs(tmp_path / "a.svs", [{1: OTHER}], mpp="0,499000").rename(tmp_path / os.fsdecode(b"M\xfcller.svs"))
    with open_slide(path) as slide:
        assert slide.mpp == 0.499


@pytest.mark.parametrize(("old", "new"), [(b"<Pixels ", b"<Pixels<"), (b'SizeX="300"', b'SizeX="abc"')])
def test_broken_ome_xml(tmp_path, old, new):
    path = write_ome(tmp_path / "a.ome.tif", ("a", OTHER, 0.5))
    path.write_bytes(path.read_bytes().replace(old, new))
    assert get_slide_error(path).startswith("no_pixel_size: The file's OME-XML is broken")
    assert np.array_equal(read_slide(path, mpp=0.5), OTHER)


def test_unsupported_or_incomplete_files(tmp_path):
    (tmp_path / "a.isyntax").write_text("<DataObject>")
    (tmp_path / "a.vms").write_text("[Virtual Microscope Specimen]\r\nImageFile=a.jpg\r\n")
    assert get_slide_error(tmp_path / "a.isyntax").startswith("unsupported: CountIHC does not read Philips iSyntax")
    assert get_slide_error(tmp_path / "a.vms").startswith("unreadable: The file a.jpg, which holds pixels, is missing")


def test_plain_image_detection_and_limit(tmp_path, monkeypatch):
    Image.fromarray(OTHER).save(tmp_path / "a.tif", format="PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(read_slide(tmp_path / "a.tif", mpp=0.5), OTHER)
    assert Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setattr(pillow, "MAX_PLAIN_PIXELS", 1000)
    assert "300 x 260: save it as a tiled TIFF" in get_slide_error(tmp_path / "a.tif", 0.5)
