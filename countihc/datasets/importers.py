"""Converting public label sets from their published formats into a `labels.csv`."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import shapely
from PIL import Image
from scipy import ndimage

from countihc.errors import InputError
from countihc.io.files import write_atomically

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
SPLITS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test", "testing": "test"}


@dataclass(frozen=True)
class ImportedImage:
    """One image, as a file or as pixels, with its points (n, 2) by class."""

    source: Path
    image: Path | np.ndarray
    points: dict[str, np.ndarray]
    case: str = ""


def _compute_centroids(instances: np.ndarray) -> np.ndarray:
    """Return the centroids (n, 2) of the label image `instances`. A binary mask is split into components."""
    if len(np.unique(instances)) <= 2:
        instances = ndimage.label(instances)[0]
    centroids = ndimage.center_of_mass(instances > 0, instances, np.unique(instances[instances > 0]))
    return np.reshape(centroids, (-1, 2))[:, ::-1] + 0.5


def _list_images(source_directory: Path) -> list[Path]:
    paths = source_directory.rglob("*")
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."))


def _find_image(label_path: Path, candidates: list[Path]) -> Path:
    matches = [path for path in candidates if path.stem == label_path.stem]
    matches = [path for path in matches if path.parent == label_path.parent] or matches
    if len(matches) != 1:
        raise InputError(f"{label_path} needs one image named {label_path.stem}, and there are {len(matches)}.")
    return matches[0]


def _read_bcdata(source_directory: Path) -> Iterator[ImportedImage]:
    """images/SPLIT/N.png, with annotations/SPLIT/positive/N.h5 and negative/N.h5."""
    try:
        import h5py
    except ImportError:
        raise InputError("The bcdata format needs h5py: install the extra `bcdata`, as `countihc[bcdata]`.") from None
    for positive_path in sorted(source_directory.glob("annotations/*/positive/*.h5")):
        split_directory, points = positive_path.parent.parent, {}
        for name in ("positive", "negative"):
            with h5py.File(split_directory / name / positive_path.name) as file:
                points[name] = np.reshape(file["coordinates"][()], (-1, 2)) + 0.5
        candidates = list(source_directory.glob(f"images/{split_directory.name}/{positive_path.stem}.*"))
        yield ImportedImage(positive_path, _find_image(positive_path, candidates), points)


def _read_deepliif(source_directory: Path) -> Iterator[ImportedImage]:
    """Strips of six panels: the first is the IHC, and the last its mask, with red positive and blue negative."""
    for path in _list_images(source_directory):
        strip = np.asarray(Image.open(path).convert("RGB"))
        if strip.shape[1] != 6 * len(strip):
            raise InputError(f"{path} is not a strip of six square panels.")
        mask = strip[:, -len(strip) :] > 127
        points = {}
        for name, colour in (("positive", (1, 0, 0)), ("negative", (0, 0, 1))):
            points[name] = _compute_centroids(ndimage.binary_opening((mask == colour).all(axis=2), np.ones((2, 2))))
        yield ImportedImage(path, strip[:, : len(strip)], points)


def _read_pathonet(source_directory: Path) -> Iterator[ImportedImage]:
    """NAME.json beside NAME.jpg, a list of x, y and label_id. A name starts with its patient, as in `p12_`."""
    images = _list_images(source_directory)
    for path in sorted(source_directory.rglob("*.json")):
        values = [[cell["x"], cell["y"], cell["label_id"]] for cell in json.loads(path.read_bytes())]
        cells = np.reshape(values, (-1, 3)).astype(float)
        if not np.isin(cells[:, 2], (1, 2, 3)).all():
            raise InputError(f"{path} has a label_id other than 1, 2 or 3.")
        points = {
            name: cells[cells[:, 2] == label_id, :2] + 0.5
            for label_id, name in enumerate(("positive", "negative", "other"), 1)
        }
        patient = re.match(r"p\d+(?=_)", path.stem)
        yield ImportedImage(path, _find_image(path, images), points, patient[0] if patient else "")


def _read_monuseg(source_directory: Path) -> Iterator[ImportedImage]:
    """NAME.xml, with a polygon per nucleus, and NAME.tif anywhere under the folder."""
    images = _list_images(source_directory)
    for path in sorted(source_directory.rglob("*.xml")):
        rings = [
            [(float(vertex.attrib["X"]), float(vertex.attrib["Y"])) for vertex in region.iter("Vertex")]
            for region in ElementTree.parse(path).iter("Region")
        ]
        centres = shapely.get_coordinates([shapely.Polygon(ring).centroid for ring in rings if len(ring) >= 3])
        image = _find_image(path, images)
        with Image.open(image) as opened:  # Some polygons extend past the image's edge.
            yield ImportedImage(
                path, image, {"nucleus": centres[((centres >= 0) & (centres < opened.size)).all(axis=1)]}
            )


def _read_masks(source_directory: Path) -> Iterator[ImportedImage]:
    """Masks in folders named GT_* (TNBC) or masks, each with an image of the same name elsewhere."""
    files = _list_images(source_directory)
    masks = [path for path in files if re.fullmatch(r"gt(_.*)?|masks?", path.parent.name.lower())]
    images = sorted(set(files) - set(masks))
    for path in masks:
        instances: np.ndarray = np.asarray(Image.open(path), np.int64)
        instances = instances[..., :3] @ [1, 256, 65536] if instances.ndim == 3 else instances
        yield ImportedImage(
            path,
            _find_image(path, images),
            {"nucleus": _compute_centroids(instances)},
            path.parent.name.partition("_")[2],
        )


def _read_lynsec(source_directory: Path) -> Iterator[ImportedImage]:
    """Arrays (height, width, 5) of RGB, instance and class. The classes' meaning differs by subset, and is not read."""
    for path in sorted(source_directory.rglob("*.npy")):
        array = np.load(path, allow_pickle=False)
        yield ImportedImage(
            path, array[..., :3].astype(np.uint8), {"nucleus": _compute_centroids(array[..., 3].astype(int))}
        )


IMPORTERS: dict[str, Callable[[Path], Iterator[ImportedImage]]] = {
    "bcdata": _read_bcdata,
    "deepliif": _read_deepliif,
    "pathonet": _read_pathonet,
    "monuseg": _read_monuseg,
    "masks": _read_masks,
    "lynsec": _read_lynsec,
}


def _infer_split(path: Path) -> str:
    tokens = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(path.parent))
    return next((SPLITS[token.lower()] for token in reversed(tokens) if token.lower() in SPLITS), "")


def import_labels(format_name: str, source_directory: Path, *, mpp: float, output_directory: Path) -> int:
    """Convert the set in `source_directory`, of `format_name` and `mpp`, to a `labels.csv` in `output_directory`.

    Return the number of images. The splits are inferred from the directories' names.
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty: choose a new folder.")
    sheet = io.StringIO()
    writer = csv.writer(sheet)
    writer.writerow(["image", "points", "case", "mpp", "split"])
    with write_atomically(output_directory.absolute()) as temporary_path:
        (temporary_path / "points").mkdir(parents=True)
        image_count = 0
        try:
            for image_count, imported in enumerate(IMPORTERS[format_name](source_directory), start=1):
                image = imported.image.absolute() if isinstance(imported.image, Path) else Path(f"{image_count}.png")
                if isinstance(imported.image, np.ndarray):
                    Image.fromarray(imported.image).save(temporary_path / image)
                lines = [f"{x:.1f},{y:.1f},{name}\n" for name, xy in imported.points.items() for x, y in xy]
                (temporary_path / "points" / f"{image_count}.csv").write_text("".join(["x,y,class\n", *lines]))
                split = _infer_split(imported.source.absolute().relative_to(source_directory.absolute().parent))
                case = "-".join(filter(None, (split or format_name, imported.case or imported.source.stem)))
                writer.writerow([image, f"points/{image_count}.csv", case, mpp, split])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, IndexError, TypeError, ElementTree.ParseError) as error:
            raise InputError(
                f"File {image_count + 1} under {source_directory} is not in the {format_name} format: {error!r}"
            ) from None
        if not image_count:
            raise InputError(
                f"Nothing under {source_directory} is in the {format_name} layout: {IMPORTERS[format_name].__doc__}"
            )
        (temporary_path / "labels.csv").write_text(sheet.getvalue(), encoding="utf-8")
    return image_count
