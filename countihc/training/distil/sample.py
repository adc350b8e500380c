"""Rule `sample`: nested, centre-aligned crop groups for the teachers."""

import logging
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import zarr

from countihc.config.training import LabelSet, Sampling
from countihc.datasets.field import PointKind, split_points_by_class
from countihc.datasets.fields import read_label_set
from countihc.datasets.sheet import exclude_held_out_images, read_labels
from countihc.errors import InputError, SlideError
from countihc.io.files import write_atomically, write_parquet
from countihc.preprocessing.tissue import MASK_MPP, Label, segment_tissue
from countihc.slides.reader import open_slide

logger = logging.getLogger(__name__)

GROUP_SIDE_PX = 360
# Pixels, source, and each class's points as fractions of the side.
Group = tuple[np.ndarray, str, list[np.ndarray]]


def get_crop_side_fractions(crop_count: int) -> np.ndarray:
    """Return the side of each of `crop_count` nested crops as a fraction of the largest, smallest first."""
    return np.linspace(5 / 8, 1, crop_count)


def extract_nested_crop(group_pixels: np.ndarray, side_fraction: float, size_px: int) -> np.ndarray:
    """Return the centre crop of `group_pixels` whose relative side is `side_fraction`, resized to `size_px`."""
    margin = round(len(group_pixels) * (1 - side_fraction) / 2)
    crop = group_pixels[margin : len(group_pixels) - margin, margin : len(group_pixels) - margin]
    interpolation = cv2.INTER_AREA if len(crop) > size_px else cv2.INTER_CUBIC
    return cv2.resize(crop, (size_px, size_px), interpolation=interpolation)


def select_nested_points(points: np.ndarray, side_fraction: float) -> np.ndarray:
    """Return the `points` (n, 2) inside the centre crop of `side_fraction`, as fractions of that crop's side."""
    rescaled = (points - 0.5) / side_fraction + 0.5
    return rescaled[((rescaled >= 0) & (rescaled < 1)).all(axis=1)]


def _split_evenly(total: int, source_count: int, rng: np.random.Generator) -> np.ndarray:
    """Split `total` as evenly as possible between `source_count` sources, in random order."""
    return rng.permutation(np.bincount(np.arange(total) % source_count, minlength=source_count))


def _sample_unlabelled_groups(
    images: list[tuple[Path, float | None]], sampling: Sampling, rng: np.random.Generator
) -> Iterator[Group]:
    """Yield `sampling.groups` groups from the tissue of `images`, which are paths with their pixel sizes."""
    sources = []
    for path, mpp in images:
        try:
            with open_slide(path, mpp=mpp) as slide:
                overview = slide.view(MASK_MPP)
                tissue = (segment_tissue(overview.read_full_image()) == Label.TISSUE).astype(np.uint8) * 255
        except SlideError as error:
            logger.info("Not sampled: %s: %s", path, error.reason)
            continue
        side_px = round(sampling.field_um / overview.mpp) + 2
        is_tissue_window = cv2.blur(tissue, (side_px, side_px), anchor=(0, 0))[: 1 - side_px, : 1 - side_px] > 0.7 * 255
        if len(corners := np.argwhere(is_tissue_window)[:, ::-1]):
            sources.append((path, mpp, rng.choice(corners, sampling.groups) * overview.downsample))
    if sampling.groups and not sources:
        raise InputError(f"None of the images to sample has {sampling.field_um:g} µm of tissue.")
    for (path, mpp, origins), group_count in zip(
        sources, _split_evenly(sampling.groups, len(sources) or 1, rng), strict=False
    ):
        with open_slide(path, mpp=mpp) as slide:
            view = slide.view(sampling.field_um / GROUP_SIDE_PX)
            side_px = round(sampling.field_um / view.mpp)
            for x, y in (origins[:group_count] / view.downsample).astype(int).tolist():
                yield view.read(x, y, side_px, side_px), path.name, []


def _sample_labelled_groups(
    labels: list[Path], split: str, group_count: int, class_count: int, sampling: Sampling, rng: np.random.Generator
) -> Iterator[Group]:
    """Yield `group_count` groups from the fully annotated areas of the rows of `labels` in `split`."""
    mpp = sampling.field_um / GROUP_SIDE_PX
    fields = [
        (path, field) for path in labels for field in read_label_set(LabelSet(path=str(path)), split=split, mpp=mpp)
    ]
    if class_count == 2:  # The counts are by stain class.
        fields = [
            (path, field)
            for path, field in fields
            if not np.isin(field.kinds, [PointKind.TUMOUR, PointKind.NUCLEUS]).any()
        ]
    fields = [
        (path, field)
        for path, field in fields
        if len(field.xy) and min(field.annotated_mask.shape) * field.mpp >= sampling.field_um
    ]
    for _ in range(100 * group_count if fields else 0):
        path, field = fields[rng.integers(len(fields))]
        side_px = int(sampling.field_um / field.mpp)
        origin = field.xy[rng.integers(len(field.xy))] - rng.uniform(0.2, 0.8, 2) * side_px
        x, y = origin.clip(0, np.array(field.annotated_mask.shape[::-1]) - side_px).astype(int)
        if field.annotated_mask[y : y + side_px, x : x + side_px].mean() > 0.98:
            points = [
                select_nested_points((xy - (x, y)) / side_px, 1)
                for xy in split_points_by_class(field.xy, field.kinds, class_count)
            ]
            yield field.pixels[y : y + side_px, x : x + side_px], f"{path.parent.name} {split}", points
            group_count -= 1
            if not group_count:
                return
    raise InputError(
        f"The teachers' heads need `{split}` rows with a fully marked square of {sampling.field_um:g} µm. "
        "Add some, or lower train.sample.field_um."
    )


def sample_crop_groups(
    *,
    images: list[tuple[Path, float | None]],
    labels: list[Path],
    held_out_labels: list[Path],
    class_count: int,
    sampling: Sampling,
    output_directory: Path,
) -> None:
    """Write `crops.zarr` and `groups.parquet` to `output_directory`, with the groups that `sampling` configures.

    Unlabelled groups come from `images` (by default, the `train` images of `labels`), except those that
    `held_out_labels` holds out. Labelled groups come from `labels`, and have `class_count` classes. Groups with the
    role `val` are used only for diagnostics.
    """
    rng = np.random.default_rng(sampling.seed)
    images = images or [(row.image, row.mpp) for path in labels for row in read_labels(path) if row.split == "train"]
    groups_by_role = {
        "unlabelled": _sample_unlabelled_groups(exclude_held_out_images(images, held_out_labels), sampling, rng),
        "probe": _sample_labelled_groups(labels, "train", sampling.probe_groups, class_count, sampling, rng),
        "val": _sample_labelled_groups(labels, "val", sampling.val_groups, class_count, sampling, rng),
    }
    shape = (sampling.groups + sampling.probe_groups + sampling.val_groups, GROUP_SIDE_PX, GROUP_SIDE_PX, 3)
    table: dict[str, list[object]] = {"role": [], "source": [], "points": []}
    with write_atomically(output_directory) as temporary_directory:
        shard_shape = (sampling.shard_groups, *shape[1:])
        crops = zarr.create_array(
            temporary_directory / "crops.zarr", shape=shape, dtype="uint8", chunks=(1, *shape[1:]), shards=shard_shape
        )
        pending = []
        for role, groups in groups_by_role.items():
            for pixels, source, points in groups:
                pending.append(extract_nested_crop(pixels, 1, GROUP_SIDE_PX))
                table["role"].append(role)
                table["source"].append(source)
                table["points"].append([class_points.tolist() for class_points in points])
                if len(pending) == sampling.shard_groups or len(table["role"]) == shape[0]:
                    crops[len(table["role"]) - len(pending) : len(table["role"])] = np.stack(pending)
                    pending = []
        write_parquet(temporary_directory / "groups.parquet", table)


def extract_nested_crops(group_pixels: np.ndarray, crop_count: int, size_px: int) -> np.ndarray:
    """Return the `crop_count` nested crops of `group_pixels`, each resized to `size_px`."""
    side_fractions = get_crop_side_fractions(crop_count)
    return np.stack([extract_nested_crop(group_pixels, fraction, size_px) for fraction in side_fractions])
