import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from helpers import corrupt_tile, make_array_slide
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from countihc.errors import SlideError
from countihc.slides.backends import pillow
from countihc.slides.backends.openslide import OpenSlideBackend
from countihc.slides.fingerprint import MAX_FULL_HASH_BYTES, FingerprintCache
from countihc.slides.reader import Slide, open_slide

NOISE = np.random.default_rng(0).integers(256, size=(300, 420, 3), dtype=np.uint8)


def get_error_status(path, mpp=None):
    with pytest.raises(SlideError) as caught, open_slide(path, mpp=mpp) as slide:
        slide.view(slide.mpp).read_full_image()
    return caught.value.status


def test_pixels_match_openslide(slide):
    expected = np.asarray(openslide.OpenSlide(slide[0]).read_region((700, 900), 0, (600, 300)))[..., :3]
    with open_slide(slide[0]) as tiff_slide, Slide(OpenSlideBackend(slide[0])) as reference_slide:
        assert (tiff_slide.mpp, tiff_slide.source.name) == (0.5, "tifffile")
        assert np.array_equal(tiff_slide.view(0.5).read(700, 900, 600, 300), expected)
        assert np.array_equal(
            reference_slide.view(2).read(175, 225, 150, 75), tiff_slide.view(2).read(175, 225, 150, 75)
        )


@pytest.mark.parametrize("mpp", [1, 1.3, 2, 4, 8])
def test_view_scales(slide, mpp):
    with open_slide(slide[0]) as opened:
        view = opened.view(mpp)
        scale = 1 / view.downsample
        expected = cv2.resize(slide[1].pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)[:120, :140]
        assert view.mpp == pytest.approx(mpp, rel=0.04)
        assert np.abs(view.read(0, 0, 140, 120).astype(int) - expected).mean() < 2.5


@given(st.floats(0.2, 1), st.integers(0, 60), st.integers(0, 40), st.integers(1, 24), st.integers(1, 20))
def test_block_matches_full_image(mpp, x, y, width, height):
    view = make_array_slide(NOISE, mpp).view(1)
    full_image = view.read(0, 0, view.width, view.height)[y : y + height, x : x + width]
    assert (
        np.abs(view.read(x, y, width, height)[: len(full_image), : full_image.shape[1]].astype(int) - full_image).max()
        <= 1
    )


def test_level_tolerance(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", byteorder=">") as tiff:
        size = {"PhysicalSizeX": 251, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 251, "PhysicalSizeYUnit": "nm"}
        tiff.write(np.zeros((1003, 1003, 3), np.uint8), tile=(256, 256), subifds=1, metadata=size)
        tiff.write(np.full((250, 250, 3), 9, np.uint8), tile=(256, 256), subfiletype=1)
    with open_slide(tmp_path / "a.ome.tif") as slide:
        assert (slide.view(1).downsample, slide.view(1).mpp) == (4, pytest.approx(1.004))
        assert (slide.view(1).read_patch(-5, 240, 20, 20)[0] == 9).all()
        padded = slide.view(1).read(-5, 240, 20, 20)
        assert (padded[:10, 5:] == 9).all()
        assert (padded == 255).sum() == 3 * (400 - 150)


@pytest.mark.parametrize(
    "options",
    [
        {"rowsperstrip": 7},
        {"tile": (64, 128), "compression": "zlib", "byteorder": ">"},
        {"tile": (64, 64), "planarconfig": "separate"},
        {"tile": (64, 64), "compression": "webp", "compressionargs": {"lossless": True}},
        {"tile": (64, 64), "compression": "jpeg2000", "compressionargs": {"reversible": True}},
        {"tile": (64, 64), "iccprofile": ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()},
    ],
)
def test_tiff_layouts(tmp_path, options):
    data = NOISE.transpose(2, 0, 1) if "planarconfig" in options else NOISE
    tifffile.imwrite(tmp_path / "a.tif", data, photometric="rgb", **options)
    with open_slide(tmp_path / "a.tif", mpp=1) as slide, ThreadPoolExecutor(4) as pool:
        for block in pool.map(lambda _: slide.view(1).read(33, 21, 387, 279), range(8)):
            assert np.array_equal(block, NOISE[21:, 33:])


def test_unscanned_tiles_white(tmp_path):
    tiles = iter([NOISE[:64, :64].copy(), None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(64, 128, 3), dtype="uint8", tile=(64, 64), compression="zlib")
    for slide in (open_slide(tmp_path / "a.tif", mpp=1), Slide(OpenSlideBackend(tmp_path / "a.tif"), mpp=1)):
        pixels, unscanned = slide.view(1).read_patch(0, 0, 128, 64)
        assert (pixels[:, 64:] == 255).all()
        assert unscanned[:, 64:].all()
        assert not unscanned[:, :64].any()


def test_transparency_is_white(tmp_path):
    Image.new("RGBA", (20, 20)).save(tmp_path / "a.png")
    assert open_slide(tmp_path / "a.png", mpp=1).view(1).read_full_image().min() == 255


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.9, 0.99])
def test_truncated_slide(slide, tmp_path, fraction):
    content = slide[0].read_bytes()
    (tmp_path / "a.svs").write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(SlideError) as caught:
        open_slide(tmp_path / "a.svs")
    assert caught.value.status == "unreadable"


def test_corrupt_tile(slide, tmp_path):
    corrupt_tile(path := shutil.copy(slide[0], tmp_path / "a.svs"), row=4, column=4)
    assert get_error_status(path) == "unreadable"
    with pytest.raises(SlideError, match="damaged"):
        Slide(OpenSlideBackend(path)).view(0.5).read_full_image()


def test_invalid_pixel_size_and_size_limit(tmp_path, monkeypatch):
    Image.fromarray(NOISE).save(tmp_path / "a.jpg", dpi=(50_000, 50_000))
    tifffile.imwrite(tmp_path / "dpi.tif", NOISE, resolution=(600, 600))
    tifffile.imwrite(tmp_path / "oblong.tif", NOISE, resolution=(20_000, 40_000), resolutionunit="centimeter")
    assert {get_error_status(tmp_path / name) for name in ("a.jpg", "dpi.tif", "oblong.tif")} == {"no_pixel_size"}
    monkeypatch.setattr(pillow, "MAX_PLAIN_PIXELS", 1000)
    assert get_error_status(tmp_path / "a.jpg", 0.5) == get_error_status(tmp_path / "dpi.tif", 0.5) == "unsupported"


def test_fingerprint_large_file(tmp_path):
    path, fingerprints, hashes = tmp_path / "a.svs", FingerprintCache(), set()
    for tiles in (b"1", b"2"):
        path.write_bytes(bytes(MAX_FULL_HASH_BYTES // 2) + tiles * 500_000 + bytes(MAX_FULL_HASH_BYTES // 2))
        os.utime(path, (1, 1))
        hashes.add(fingerprints.compute_content_hash(path))
    assert len(hashes) == 2


def test_fingerprint_old_mtime_and_companion(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a.mrxs", "a/Data0000.dat"):
        (tmp_path / name).write_bytes(b"1")
    hashes = [FingerprintCache().compute_content_hash(tmp_path / "a.mrxs") for _ in range(2)]
    for name in ("a.mrxs", "a/Data0000.dat"):
        (tmp_path / name).write_bytes(b"2")
        os.utime(tmp_path / name, (1, 1))
        hashes.append(FingerprintCache().compute_content_hash(tmp_path / "a.mrxs"))
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
