"""A `labels.csv`: its images, their cases, and their splits. No pixels are read."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from countihc.cohort.sample_sheet import MPP_UNIT_PATTERN
from countihc.config.training import LabelSet
from countihc.errors import InputError
from countihc.io.files import compute_digest, compute_file_hash
from countihc.io.tables.reader import normalize_name, read_table
from countihc.slides.fingerprint import FingerprintCache

SPLITS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test", "": ""}
VAL_FRACTION = 0.2


@dataclass(frozen=True)
class LabelSheetRow:
    """One row of a `labels.csv`."""

    image: Path
    points: Path
    regions: Path | None
    case: str
    mpp: float | None
    split: str
    simulated: bool
    columns: dict[str, str]


def read_labels(path: Path, *, fold: tuple[int, int] | None = None) -> list[LabelSheetRow]:
    """Return the rows of the label sheet at `path`, each with a split.

    With `fold` = (k, n), every nth case that is not `test`, starting at the kth, is `val`.
    """
    rows = []
    for row in read_table(
        path, required=["image", "points"], optional=["case", "case_id", "mpp", "split", "regions", "simulated"]
    ):
        image, points, regions = row.get_path("image"), row.get_path("points"), row.get_path("regions")
        if image is None or points is None:
            raise InputError(f"{row.source_location}: both `image` and `points` are needed.")
        for file in (image, points, regions):
            if file and not file.is_file():
                raise InputError(f"{row.source_location}: there is no file at {file}.")
        if (split := SPLITS.get(normalize_name(row.get_text("split")))) is None:
            raise InputError(
                f"{row.source_location}: split is {row.get_text('split')!r}, and must be train, val, test or empty."
            )
        case = row.get_identifier("case") or row.get_identifier("case_id") or row.get_text("image")
        simulated = normalize_name(row.get_text("simulated")) in ("true", "yes", "1")
        rows.append(
            LabelSheetRow(
                image,
                points,
                regions,
                case,
                row.parse_number("mpp", unit=MPP_UNIT_PATTERN),
                split,
                simulated,
                row.cells,
            )
        )
    if not rows:
        raise InputError(f"{path} lists no images.")
    splits = _assign_splits(rows, path)
    if fold:
        cases = sorted((case for case, split in splits.items() if split != "test"), key=compute_digest)
        fold_index, fold_count = fold
        splits |= {case: "val" if index % fold_count == fold_index else "train" for index, case in enumerate(cases)}
    return [replace(row, split=splits[row.case]) for row in rows]


def _assign_splits(rows: list[LabelSheetRow], path: Path) -> dict[str, str]:
    """Return each case's split: the sheet's or, where it has none, `val` for `VAL_FRACTION` of the cases."""
    splits: dict[str, str] = {}
    for row in rows:
        if row.split and splits.setdefault(row.case, row.split) != row.split:
            raise InputError(
                f"{path}: the case {row.case!r} is in both {splits[row.case]} and {row.split}, "
                "which would flatter the results. Give each case one split."
            )
    unassigned_cases = sorted({row.case for row in rows} - set(splits), key=compute_digest)
    val_count = (
        0
        if "val" in splits.values() or len(unassigned_cases) < 2
        else max(1, round(VAL_FRACTION * len(unassigned_cases)))
    )
    return splits | {case: "val" if index < val_count else "train" for index, case in enumerate(unassigned_cases)}


def validate_disjoint_splits(label_sets: tuple[LabelSet, ...], *, fold: tuple[int, int] | None = None) -> None:
    """Raise `InputError` if a case or an image of `label_sets` is both trained on and held out in `fold`."""
    first_uses: dict[object, tuple[str, LabelSet]] = {}
    for label_set in label_sets:
        for row in read_labels(Path(label_set.path), fold=fold):
            role = "trained on" if row.split == "train" and label_set.weight else "held out"
            names = {f"the image {row.image.resolve()}"} | (
                set() if label_set.own_cases else {f"the case {row.case!r}"}
            )
            for name in sorted(names):
                first_role, first_set = first_uses.setdefault(name, (role, label_set))
                if first_role != role:
                    raise InputError(
                        f"{first_set.path} has {name} {first_role}, and {label_set.path} has it {role}, which would "
                        "flatter the results. Give it one split in both, or give different patients different names."
                    )


def exclude_held_out_images(
    images: list[tuple[Path, float | None]], sheet_paths: list[Path]
) -> list[tuple[Path, float | None]]:
    """Return `images` without those whose content is held out in the label sheets at `sheet_paths`."""
    held_out_by_size: dict[int, list[Path]] = {}
    for row in (row for path in sheet_paths for row in read_labels(path) if row.split != "train"):
        # An image that the viewer exported is a crop of its `source_image`.
        for image_path in (row.image, Path(row.columns.get("source_image", ""))):
            if image_path.is_file():
                held_out_by_size.setdefault(image_path.stat().st_size, []).append(image_path)
    hash_file = cache(compute_file_hash)  # Uncompressed tiles all have one size, so every pair is compared.

    def is_held_out(path: Path) -> bool:
        candidates = held_out_by_size.get(path.stat().st_size, []) if path.is_file() else []
        return any(hash_file(path) == hash_file(candidate) for candidate in candidates)

    return [(image, mpp) for image, mpp in images if not is_held_out(image)]


def compute_labels_key(path: Path) -> str:
    """Return a digest that changes with any image, annotation, pixel size or split of the label sheet at `path`."""
    return compute_digest(
        [
            [
                row.columns,
                FingerprintCache().compute_content_hash(row.image),
                [compute_file_hash(file) for file in (row.points, row.regions) if file],
            ]
            for row in read_labels(path)
        ]
    )


def get_label_set_name(path: Path) -> str:
    """Return the name of the label sheet at `path`: its stem or, if that is `labels`, its directory's name."""
    return path.absolute().parent.name if path.stem == "labels" else path.stem
