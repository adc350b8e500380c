"""The layout of a file's scenes on one canvas: by stage position, by image registration, or in rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from countihc.slides.backends.base import MAX_SIDE_MM, Box, SlideBackend, get_bounds
from countihc.slides.backends.registration import Offset, compare_overlap, find_overlaps

# Scenes in rows start at multiples of this, and as far apart, so that each keeps its pixels at every level.
GAP_PX = 1024
MAX_STAGE_ERROR_UM = 25
# The point of a scene that its position refers to, as a fraction of its size. Writers use the corner or the centre.
ANCHORS = (0, 0.5)

type Overlaps = dict[tuple[int, int], Offset]


@dataclass(frozen=True)
class SceneLayout:
    """Each scene's box on the canvas. `is_positioned` is true if all are at their physical relative positions."""

    boxes: list[Box]
    is_positioned: bool


def _shift_boxes(boxes: Sequence[Box], x: int, y: int) -> list[Box]:
    return [box._replace(x=box.x + x, y=box.y + y) for box in boxes]


def _align_groups(boxes: Sequence[Box], overlaps: Overlaps) -> list[dict[int, Box]]:
    """Return each connected group of `overlaps` as boxes by index. The first of a group stays where `boxes` has it."""
    neighbours: list[dict[int, Offset]] = [{} for _ in boxes]
    for (first, second), (x, y) in overlaps.items():
        neighbours[first][second], neighbours[second][first] = (x, y), (-x, -y)
    groups: list[dict[int, Box]] = []
    for root, root_box in enumerate(boxes):
        if any(root in group for group in groups):
            continue
        group, queue = {root: root_box}, [root]
        for index in queue:
            for neighbour, (x, y) in neighbours[index].items():
                if neighbour not in group:
                    group[neighbour] = boxes[neighbour]._replace(x=group[index].x + x, y=group[index].y + y)
                    queue.append(neighbour)
        groups.append(group)
    return groups


def _flatten_groups(groups: Sequence[dict[int, Box]]) -> list[Box]:
    boxes = {index: box for group in groups for index, box in group.items()}
    return [boxes[index] for index in range(len(boxes))]


def _verify_overlaps(scenes: Sequence[SlideBackend], boxes: Sequence[Box], *, mpp: float) -> Overlaps | None:
    """Return the measured offsets of the scenes whose `boxes` overlap, or None if any pair's pixels contradict them."""
    overlaps, tolerance_px = {}, math.ceil(MAX_STAGE_ERROR_UM / mpp)
    for first, second in combinations(range(len(scenes)), 2):
        offset = (boxes[second].x - boxes[first].x, boxes[second].y - boxes[first].y)
        comparison = compare_overlap(scenes[first], scenes[second], offset, tolerance_px=tolerance_px)
        if comparison.offset:
            overlaps[first, second] = comparison.offset
        elif comparison.has_tissue or scenes[first].stage_position_um == scenes[second].stage_position_um:
            return None
    return overlaps


def _lay_out_by_stage(scenes: Sequence[SlideBackend], sizes: Sequence[Box]) -> list[Box] | None:
    """Return the boxes at the stage positions, or None if some are absent or cannot be true."""
    positions_um = [scene.stage_position_um for scene in scenes if scene.stage_position_um]
    if len(positions_um) < len(scenes) or not scenes[0].mpp or not all(scenes[0].mpp):
        return None
    x_mpp, y_mpp = scenes[0].mpp
    best_boxes, best_overlap_count = None, -1
    for anchor in ANCHORS if len(set(sizes)) > 1 else ANCHORS[:1]:
        boxes = [
            size._replace(x=round(x / x_mpp - anchor * size.width), y=round(y / y_mpp - anchor * size.height))
            for size, (x, y) in zip(sizes, positions_um, strict=True)
        ]
        bounds = get_bounds(boxes)
        if max(bounds.width, bounds.height) * x_mpp > MAX_SIDE_MM * 1000:
            return None
        overlaps = _verify_overlaps(scenes, boxes, mpp=x_mpp)
        if overlaps is not None and len(overlaps) > best_overlap_count:
            best_boxes, best_overlap_count = _flatten_groups(_align_groups(boxes, overlaps)), len(overlaps)
    return best_boxes


def _lay_out_in_rows(groups: Sequence[dict[int, Box]]) -> list[Box]:
    """Return the boxes with `groups` in rows, which wrap so that many make a canvas that is about square."""
    bounds = [get_bounds(list(group.values())) for group in groups]
    cells = [((box.width // GAP_PX + 2) * GAP_PX, (box.height // GAP_PX + 2) * GAP_PX) for box in bounds]
    row_px = math.sqrt(sum(width * height for width, height in cells))
    shifted_groups = []
    x = y = next_y = 0
    for group, box, (width, height) in zip(groups, bounds, cells, strict=True):
        if x > row_px:
            x, y = 0, next_y
        shifted_groups.append(dict(zip(group, _shift_boxes(list(group.values()), x - box.x, y - box.y), strict=True)))
        x += width
        next_y = max(next_y, y + height)
    return _flatten_groups(shifted_groups)


def lay_out_scenes(scenes: Sequence[SlideBackend]) -> SceneLayout:
    """Return the layout of two or more `scenes` of one pixel size. Tissue that several show has one position in it."""
    sizes = [Box(0, 0, scene.levels[0].width, scene.levels[0].height) for scene in scenes]
    if boxes := _lay_out_by_stage(scenes, sizes):
        bounds = get_bounds(boxes)
        return SceneLayout(_shift_boxes(boxes, -bounds.x, -bounds.y), is_positioned=True)
    groups = _align_groups(sizes, find_overlaps(scenes))
    return SceneLayout(_lay_out_in_rows(groups), is_positioned=len(groups) == 1)
