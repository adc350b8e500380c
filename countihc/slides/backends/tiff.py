"""The backend for SVS, OME-TIFF, ImageJ and generic TIFF: selection of the slide's pages from tifffile's series."""

import logging
import math
import os
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from countihc.errors import SlideError
from countihc.slides.backends.base import SlideBackend, make_corruption_error
from countihc.slides.backends.colour import find_rgb_channels
from countihc.slides.backends.ome_positions import read_ome_positions
from countihc.slides.backends.sampling import select_sharpest_plane
from countihc.slides.backends.scenes import join_scenes, remove_associated_images, select_scene_pages
from countihc.slides.backends.tiff_plane import CODEC_ERRORS, StoredLevel, TiffImage

# Units that tifffile does not convert. ImageJ writes the sign for micro as an escape.
UNIT_UM = {"\\u00b5m": 1, "\\u03bcm": 1, "\\xb5m": 1, "å": 1e-4}
RESOLUTION_UNIT_UM = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
MAX_RESOLUTION_TAG_MPP = 10  # Above this, the tags give a print resolution: 2,400 dpi is 10.6.
# The names that these kinds of series give to their axes are only defaults.
AMBIGUOUS_SERIES_KINDS = ("imagej", "generic", "uniform", "shaped")

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Its errors are reported as a slide's `reason`.


def open_tiff(path: Path) -> SlideBackend:
    """Return a backend for all scenes of the TIFF `path`, each in its sharpest focal plane, without label or macro."""
    tiff = None
    try:
        tiff = tifffile.TiffFile(path)
        _validate_page_chain(tiff)
        source = join_scenes(_read_scenes(tiff))
    except BaseException as error:
        if tiff is not None:
            tiff.close()
        if isinstance(error, (*CODEC_ERRORS, TypeError, ZeroDivisionError)):
            raise make_corruption_error("The TIFF", error) from None
        raise
    if _has_broken_ome(tiff):
        source.missing_mpp_reason = "The file's OME-XML is broken or missing, so its pixel size is lost"
    return source


def _read_scenes(tiff: tifffile.TiffFile) -> list[SlideBackend]:
    """Return the images of `tiff` that may be scenes, with their stage positions if it has several."""
    pyramids = _list_pyramids(tiff)
    positions_um = read_ome_positions(tiff) if len(pyramids) > 1 and pyramids[0][0].kind == "ome" else {}
    scenes = []
    for levels in pyramids:
        images = _select_images(tiff, levels)
        if len(images) == 1:
            page_indices = (page.index for page in levels[0].pages if _is_in_file(tiff, page))
            images[0].stage_position_um = next(filter(None, map(positions_um.get, page_indices)), None)
        scenes += images
    return scenes


def _validate_page_chain(tiff: tifffile.TiffFile) -> None:
    offset_bytes = os.pread(tiff.filehandle.fileno(), tiff.tiff.offsetsize, tiff.pages.next_page_offset or 0)
    if not tiff.pages or struct.unpack(tiff.tiff.offsetformat, offset_bytes)[0] >= tiff.filehandle.size:
        raise ValueError("a page lies past the end of the file")


def _has_broken_ome(tiff: tifffile.TiffFile) -> bool:
    claims_ome = "<OME" in tiff.pages.first.description or ".ome." in tiff.filename.lower()
    return claims_ome and _list_series(tiff)[0].kind != "ome"


def _list_series(tiff: tifffile.TiffFile) -> list[Any]:
    """Return the series that have pixels in `tiff`. Those in other files of an OME set are separate slides."""
    try:
        all_series = list(tiff.series(squeeze=True))
    except (*CODEC_ERRORS, TypeError):
        # Invalid metadata leaves the pages readable.
        all_series = list(tiff.series(kind="generic", squeeze=True))
    local_series = [series for series in all_series if any(_is_in_file(tiff, page) for page in series.pages)]
    if not local_series:
        raise ValueError("it holds none of the images that it describes")
    return local_series


def _is_in_file(tiff: tifffile.TiffFile, page: Any) -> bool:
    return page is not None and page.parent is tiff


def _get_area(series: Any) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _get_series_name(series: Any) -> str:
    """Return the name of `series`, or else its description if that is short enough to be a name."""
    description = series.keyframe.description
    return series.name or (description if len(description) < 40 else "")


def _list_pyramids(tiff: tifffile.TiffFile) -> list[list[Any]]:
    """Return, for each image of `tiff` that may be a scene, the series of its levels."""
    all_series = _list_series(tiff)
    if tiff.is_svs:
        return [all_series[0].levels]
    all_series = remove_associated_images(all_series, _get_series_name)
    largest = max(all_series, key=_get_area)
    pyramids: list[list[Any]] = []
    for series in all_series:
        page, main_page = series.keyframe, largest.keyframe
        if series is largest:
            pyramids.append(list(series.levels))
        elif page.is_reduced or page.is_subifd:
            # tifffile leaves out of a pyramid the levels that are padded.
            if pyramids and page.is_tiled:
                pyramids[-1] += series.levels
        elif not _is_associated_image(series, main_page):
            pyramids.append(list(series.levels))
    return pyramids


def _is_colour(page: Any) -> bool:
    return page.samplesperpixel >= 3 or page.photometric == tifffile.PHOTOMETRIC.PALETTE


def _is_associated_image(series: Any, main_page: Any) -> bool:
    """Return whether the unnamed `series` is a mask, or is stored in strips while `main_page` is tiled."""
    page = series.keyframe
    is_grey = not _is_colour(page) and "C" not in series.axes
    return page.is_mask or is_grey or (main_page.is_tiled and not page.is_tiled and series.mpp is None)


def _list_planes(tiff: tifffile.TiffFile, series: Any) -> tuple[str, list[list[int]]]:
    """Return the stack axes of `series`, and for each plane the index of its page or of its three colour pages."""
    page, page_count = series.keyframe, len(series.pages)
    rank = next(
        (axis_count for axis_count in range(series.ndim + 1) if math.prod(series.shape[:axis_count]) == page_count),
        None,
    )
    if rank is None or series.is_truncated:
        raise SlideError("unsupported", "The TIFF's planes have no pages of their own: export it as OME-TIFF.")
    axes = series.axes[:rank]
    if _get_slice_labels(tiff) == ["red", "green", "blue"] and rank == 1:  # ImageJ's "RGB Stack".
        axes = "C"
    page_indices = np.arange(page_count).reshape(series.shape[:rank])
    page_indices = np.moveaxis(page_indices, axes.index("C"), -1) if "C" in axes else page_indices[..., None]
    channel_count = page_indices.shape[-1]
    if _is_colour(page) and (channel_count == 1 or series.kind in AMBIGUOUS_SERIES_KINDS):
        page_indices = page_indices.reshape(-1, 1)
    elif not _is_colour(page) and _has_broken_ome(tiff):
        raise make_corruption_error("The OME-XML", "nothing else says which pages are red, green and blue")
    elif not _is_colour(page):
        page_indices = page_indices.reshape(-1, channel_count)[
            :, find_rgb_channels(_get_channel_names(tiff, series, channel_count))
        ]
    else:
        raise SlideError(
            "unsupported", f"The image has {channel_count} colour channels: export the brightfield one alone."
        )
    planes = [
        plane for plane in page_indices.tolist() if all(_is_in_file(tiff, series.pages[index]) for index in plane)
    ]
    if not planes:
        raise SlideError("unsupported", "The image's channels lie in several files: export it as one RGB OME-TIFF.")
    return axes.replace("C", ""), planes


def _get_slice_labels(tiff: tifffile.TiffFile) -> list[str]:
    return [label.lower() for label in (tiff.imagej_metadata or {}).get("Labels", [])]


def _get_channel_names(tiff: tifffile.TiffFile, series: Any, channel_count: int) -> list[str]:
    names = [name for name in np.ravel(series.coords.get("C", [])).tolist() if isinstance(name, str)]
    luts = (tiff.imagej_metadata or {}).get("LUTs", [])
    if len(luts) == channel_count == 3:
        return [("red", "green", "blue")[np.argmax(lut[:, -1])] for lut in luts]
    return names if len(names) == channel_count else [""] * channel_count


def _select_images(tiff: tifffile.TiffFile, levels: list[Any]) -> list[SlideBackend]:
    """Return the images to score in the pyramid `levels`: its only plane, its sharpest plane, or all its fields."""
    series = levels[0]
    axes, planes = _list_planes(tiff, series)
    levels = [series, *(level for level in levels[1:] if _is_pyramid_level(series, level))]
    mpp = _read_pixel_size(tiff, series)
    images = []
    for plane in planes:
        stored_levels = [StoredLevel([level.pages[index] for index in plane]) for level in levels]
        images.append(TiffImage(stored_levels, mpp=mpp))
    is_focal = axes == "Z" and series.kind not in AMBIGUOUS_SERIES_KINDS
    return [select_sharpest_plane(images)] if is_focal else select_scene_pages(images)


def _is_pyramid_level(series: Any, level: Any) -> bool:
    has_same_samples = level.keyframe.samplesperpixel == series.keyframe.samplesperpixel
    return has_same_samples and len(level.pages) == len(series.pages) and _get_area(level) < _get_area(series)


def _read_pixel_size(tiff: tifffile.TiffFile, series: Any) -> tuple[float, float] | None:
    """Return the pixel size of `series` from Aperio, OME or ImageJ metadata, or else from the resolution tags."""
    page = series.keyframe
    # Aperio's software writes the decimal separator of its host's locale.
    if tiff.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)):
        return (float(match[1].replace(",", ".")),) * 2
    if series.mpp:
        return series.mpp
    if unit_um := UNIT_UM.get(series.coord_units.get("X", "").lower()):
        return unit_um * series.coord_scales["X"], unit_um * series.coord_scales["Y"]
    unit_um = RESOLUTION_UNIT_UM.get(page.resolutionunit, 0)
    x, y = (unit_um / dots if dots else 0 for dots in page.resolution)
    return (x, y) if x and y and x < MAX_RESOLUTION_TAG_MPP else None
