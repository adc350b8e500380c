"""The backend for Olympus (Evident) VSI, through slideio, which is an optional dependency."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from countihc.errors import SlideError
from countihc.slides.backends.base import Level, Patch, SlideBackend, make_corruption_error
from countihc.slides.backends.colour import convert_to_8_bit, estimate_white_level, find_rgb_channels
from countihc.slides.backends.sampling import make_window_grid, select_sharpest_plane
from countihc.slides.backends.scenes import join_scenes, remove_associated_images
from countihc.slides.formats import get_data_directory

# Tags of the .vsi file's tree.
STACK, STACK_BOUNDS, STACK_TYPE, HAS_ETS_FILE = 2001, 2053, 2074, 20005
STACK_PROPERTIES, STACK_NAME, STACK_ORIGIN, STACK_UNIT = 2005, 2030, 2018, 2020
MICROMETRES = "10^-6m^1"
SCAN_STACK_TYPE = "0"  # The others are overviews, masks and focus maps.


def open_vsi(path: Path) -> SlideBackend:
    """Return a backend for all scans of the VSI `path`, each in its sharpest focal plane, without previews."""
    data_directory = get_data_directory(path)
    if not any(data_directory.glob("*/*.ets")):
        raise SlideError(
            "unreadable",
            f"A .vsi file holds only a preview, and the folder {data_directory.name}, with the pixels in .ets files, "
            "is missing or empty: copy it too.",
        )
    try:
        import slideio
    except ImportError:
        raise SlideError(
            "unsupported", "VSI is read by slideio, which is not installed: pip install '.[vsi]' in the clone."
        ) from None
    try:
        slide = slideio.open_slide(os.fsencode(path), "VSI")  # As bytes, since a name need not be UTF-8.
        metadata = json.loads(slide.raw_metadata)
        _validate_stack_files(metadata, data_directory)
        scenes = [slide.get_scene(index) for index in range(slide.num_scenes)]
        if not scenes:
            raise RuntimeError("it holds no scan")
        scans = _sort_by_file_order(remove_associated_images(scenes, lambda scene: scene.name), metadata)
        lock = Lock()
        stacks = [_list_focal_planes(scan, lock, _find_position_um(scan, metadata)) for scan in scans]
    except (RuntimeError, ValueError, TypeError) as error:
        raise make_corruption_error("The VSI", error) from None
    return join_scenes([select_sharpest_plane(planes) for planes in stacks])


def _find_nodes(node: dict[str, Any], tag: int) -> Iterator[dict[str, Any]]:
    if node["tag"] == tag:
        yield node
    elif isinstance(node.get("value"), list):
        for child in node["value"]:
            yield from _find_nodes(child, tag)


def _validate_stack_files(metadata: dict[str, Any], data_directory: Path) -> None:
    """Raise `SlideError` if a scan's file is missing from `data_directory`, since slideio omits it silently."""
    for stack in _find_nodes(metadata, STACK):
        is_scan = any(node["value"] == SCAN_STACK_TYPE for node in _find_nodes(stack, STACK_TYPE))
        is_external = any(node["value"] == "1" for node in _find_nodes(stack, HAS_ETS_FILE))
        name = f"stack{stack['secondTag']}"
        if is_scan and is_external and not any((data_directory / name).glob("*.ets")):
            raise SlideError(
                "unreadable", f"The scan in {data_directory.name}/{name} is missing: copy the whole folder again."
            )


def _sort_by_file_order(scenes: list[Any], metadata: dict[str, Any]) -> list[Any]:
    """Return `scenes` in the order of `metadata`. slideio uses directory order, which changes when copied."""
    sizes = [_parse_tuple(node["value"])[2:] for node in _find_nodes(metadata, STACK_BOUNDS)]

    def get_sort_key(scene: Any) -> tuple[int, bytes]:
        # Only their pixels distinguish two scans of one size.
        has_duplicate_size = sum(other.size == scene.size for other in scenes) > 1
        thumbnail = scene.read_block(size=(64, 64)).tobytes() if has_duplicate_size else b""
        return sizes.index(scene.size), thumbnail

    return sorted(scenes, key=get_sort_key) if len(scenes) > 1 else scenes


def _parse_tuple(value: str) -> tuple[float, ...]:
    return tuple(map(float, value.strip("()").split(",")))


def _find_position_um(scene: Any, metadata: dict[str, Any]) -> tuple[float, float] | None:
    """Return the stage position of the one stack that has the name and size of `scene`. slideio gives no other link."""
    matches = []
    for stack in _find_nodes(metadata, STACK):
        nodes = (node for parent in _find_nodes(stack, STACK_PROPERTIES) for node in parent["value"])
        properties = {node["tag"]: node.get("value") for node in nodes}
        sizes = [_parse_tuple(node["value"])[2:] for node in _find_nodes(stack, STACK_BOUNDS)]
        if properties.get(STACK_NAME) == scene.name and scene.size in sizes:
            matches.append(properties)
    if len(matches) != 1 or matches[0].get(STACK_UNIT) != MICROMETRES or not matches[0].get(STACK_ORIGIN):
        return None
    x, y = _parse_tuple(matches[0][STACK_ORIGIN])
    return x, y


def _list_focal_planes(scene: Any, lock: Lock, position_um: tuple[float, float] | None) -> list[VsiScene]:
    if scene.num_t_frames > 1:
        raise SlideError("unsupported", "The VSI holds a time series: export one of its images.")
    names = [scene.get_channel_name(channel) for channel in range(scene.num_channels)]
    # A colour camera's three samples are one channel to the scanner, which names only that.
    is_colour = len(names) == 3 and len(set(filter(None, names))) <= 1
    channels = [0, 1, 2] if is_colour else find_rgb_channels(names)
    return [VsiScene(scene, lock, channels=channels, z=z, position_um=position_um) for z in range(scene.num_z_slices)]


class VsiScene(SlideBackend):
    """One focal plane of one scan."""

    name = "slideio"

    def __init__(
        self, scene: Any, lock: Lock, *, channels: list[int], z: int, position_um: tuple[float, float] | None
    ) -> None:
        self.stage_position_um = position_um
        self.scene = scene
        self.lock = lock  # slideio does not guarantee thread safety.
        self.channels = channels
        self.z = z
        x_m, y_m = scene.resolution
        self.mpp = (x_m * 1e6, y_m * 1e6) if x_m and y_m else None
        scales = [scene.get_zoom_level_info(level).scale for level in range(scene.num_zoom_levels)]
        width, height = scene.size
        self.levels = [Level.from_downsample(width, height, round(1 / scale)) for scale in scales]
        self.white_level = 255.0
        if scene.get_channel_data_type(0) != np.uint8:
            self.white_level = estimate_white_level(
                [self._read_samples(0, box) for box in make_window_grid(self.levels[0], 5)]
            )

    def _read_samples(self, level: int, box: tuple[int, int, int, int]) -> np.ndarray:
        try:
            with self.lock:
                return self.scene.read_block_from_level(
                    level, box, channel_indices=self.channels, slices=(self.z, self.z + 1)
                )
        except RuntimeError as error:
            raise make_corruption_error("A tile", error) from None

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Patch:
        return convert_to_8_bit(self._read_samples(level, (x, y, width, height)), self.white_level), None

    def close(self) -> None:
        self.scene.close()
