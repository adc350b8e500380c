"""Simulated slides and label sets with known counts, for the demo and the tests. They are no evidence of accuracy."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tifffile

from countihc.io.files import write_atomically
from countihc.preprocessing.stains import DAB, HAEMATOXYLIN, convert_to_rgb

BACKGROUND_RGB = (243.0, 243.0, 245.0)
SPACING_UM = 13.5
EOSIN = np.array([0.07, 0.99, 0.11], np.float32)


@dataclass(frozen=True)
class TissueDisc:
    """A disc of tissue: its centre and radius, its fraction of positive tumour cells and its fraction of stroma."""

    x_um: float
    y_um: float
    radius_um: float
    positive: float
    stroma: float = 0.25


@dataclass(frozen=True)
class Simulation:
    """An image, and the pixel coordinates (n, 2) and classes of its tumour cells."""

    pixels: np.ndarray
    mpp: float
    xy: np.ndarray
    positive: np.ndarray


def _generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, int], grain_px: float) -> np.ndarray:
    coarse = rng.standard_normal([int(side / grain_px) + 2 for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _draw_ellipse(
    canvas: np.ndarray, centre: np.ndarray, axes: np.ndarray, angle: float, value: float, thickness: int = -1
) -> None:
    cv2.ellipse(canvas, (tuple(centre - 0.5), tuple(2 * axes), angle), value, thickness)


def simulate_slide(
    size_um: tuple[float, float], discs: list[TissueDisc], *, pattern: str = "nuclear", mpp: float = 0.5, seed: int = 0
) -> Simulation:
    """Simulate tumour nests in stroma with spindle cells and lymphocytes, on a slide of `size_um` at `mpp`.

    Later `discs` cover earlier ones. `pattern` is the stain pattern, and `seed` seeds the random generator.
    """
    rng, shape = np.random.default_rng(seed), (round(size_um[1] / mpp), round(size_um[0] / mpp))
    disc_numbers = np.zeros(shape, np.uint8)
    for number, disc in enumerate(discs, start=1):
        _draw_ellipse(disc_numbers, np.array([disc.x_um, disc.y_um]) / mpp, np.full(2, disc.radius_um / mpp), 0, number)
    nest_noise = _generate_smooth_noise(rng, shape, 110 / mpp)
    nest_thresholds = np.quantile(nest_noise[::8, ::8], [1, *(disc.stroma for disc in discs)]).astype(np.float32)
    nests = (nest_noise >= nest_thresholds[disc_numbers]) & (disc_numbers > 0)
    haematoxylin = (disc_numbers > 0) * (
        0.07 + 0.015 * _generate_smooth_noise(rng, shape, 4 / mpp) + 0.05 * nests
    ).astype(np.float32)
    dab = np.zeros(shape, np.float32)

    rows, columns = np.mgrid[: int(size_um[1] / SPACING_UM / 0.87) + 1, : int(size_um[0] / SPACING_UM) + 1]
    sites = np.stack([columns + rows % 2 / 2, rows * 0.87], axis=-1).reshape(-1, 2) * SPACING_UM
    sites = (sites + rng.normal(0, 1.4, sites.shape)) / mpp
    sites = sites[((sites >= 0) & (sites < shape[::-1])).all(axis=1)]
    x, y = sites.astype(int).T
    tumour = nests[y, x] & (rng.random(len(sites)) < 0.93)
    positive = tumour & (rng.random(len(sites)) < np.array([0, *(disc.positive for disc in discs)])[disc_numbers[y, x]])
    for site in sites[(disc_numbers[y, x] > 0) & ~nests[y, x] & (rng.random(len(sites)) < 0.25)]:
        axes = np.array([2.3, 2.3] if rng.random() < 0.4 else [6, 1.2]) / mpp
        _draw_ellipse(haematoxylin, site, axes, rng.uniform(0, 180), rng.uniform(0.55, 0.8))
    for site, stained in zip(sites[tumour], positive[tumour], strict=True):
        axes, angle = np.array([rng.uniform(4.2, 5.6), rng.uniform(3.4, 4.4)]) / mpp, rng.uniform(0, 180)
        nuclear = stained and pattern == "nuclear"
        _draw_ellipse(haematoxylin, site, axes, angle, 0.2 if nuclear else rng.uniform(0.3, 0.5))
        if nuclear:
            _draw_ellipse(dab, site, axes, angle, rng.uniform(0.45, 1.2))
        elif stained and pattern == "membrane":
            _draw_ellipse(dab, site, axes + 2.4 / mpp, angle, rng.uniform(0.5, 1.1), max(1, round(1 / mpp)))
    chromatin = 1 + 0.15 * _generate_smooth_noise(rng, shape, 1.5 / mpp)
    second_stain = ((disc_numbers > 0) * np.float32(0.25), EOSIN) if pattern == "he" else (dab, DAB)
    amounts = cv2.GaussianBlur(cv2.merge([haematoxylin * chromatin, second_stain[0] * chromatin]), (0, 0), 0.5 / mpp)
    pixels = convert_to_rgb(cv2.transform(amounts, np.stack([HAEMATOXYLIN, second_stain[1]], axis=1)), BACKGROUND_RGB)
    return Simulation(pixels, mpp, sites[tumour], positive[tumour])


def write_slide(
    path: Path, pixels: np.ndarray, mpp: float, *, downsamples: tuple[int, ...] = (1, 4), compression: str = "jpeg"
) -> None:
    """Write `pixels` at `mpp` to `path` as an Aperio pyramid, with the given `downsamples` and `compression`."""
    header = f"Aperio Image Library\nSimulated by CountIHC|MPP = {mpp}"
    options = {"description": header, "metadata": None, "photometric": "rgb"}
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            level = cv2.resize(pixels, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
            tiff.write(level, tile=(256, 256), compression=compression, **options)  # type: ignore[arg-type]
            if downsample == 1:  # Aperio stores a thumbnail on the second page.
                tiff.write(cv2.resize(pixels, (64, 64)), **options)  # type: ignore[arg-type]


def make_box_feature(
    box_px: tuple[float, ...], class_name: str | None = None, **properties: object
) -> dict[str, object]:
    """Return `box_px` (left, top, right, bottom) as a QuPath annotation with `class_name` and `properties`."""
    left, top, right, bottom = box_px
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    classification = {"classification": {"name": class_name, "color": [200, 0, 0]}} if class_name else {}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"objectType": "annotation", **classification, **properties},
    }


@dataclass(frozen=True)
class DemoSlide:
    """A slide of the demo cohort. If it `has_annotations`, they mark its tumour and its control."""

    name: str
    case: str
    discs: list[TissueDisc]
    size_um: tuple[int, int] = (1000, 1000)
    marker: str = "ki67"
    has_annotations: bool = False


_DISCS_WITH_CONTROL = [TissueDisc(500, 500, 430, 0.04), TissueDisc(1900, 500, 200, 0.9, 0.05)]
DEMO_SLIDES = (
    DemoSlide("low", "case-1", [TissueDisc(500, 500, 430, 0.03)]),
    DemoSlide("hotspot", "case-2", [TissueDisc(750, 650, 600, 0.1), TissueDisc(950, 500, 170, 0.55, 0)], (1500, 1300)),
    DemoSlide("high", "case-2", [TissueDisc(500, 500, 430, 0.6)]),
    DemoSlide("control", "case-3", _DISCS_WITH_CONTROL, (2200, 1000), has_annotations=True),
    DemoSlide("control-not-outlined", "case-4", _DISCS_WITH_CONTROL, (2200, 1000)),
    DemoSlide("pdl1", "case-2", [TissueDisc(500, 500, 430, 0.3)], marker="pdl1"),
    DemoSlide("glass", "case-5", [], (500, 500)),
)


def simulate_cohort(*, output_directory: Path) -> None:
    """Write the demo cohort to `output_directory`. The sheet's `reference` is the true score of the case's tissue."""
    lines = ["path,case_id,marker,model,regions,reference,true_cells,simulated"]
    with write_atomically(output_directory) as directory:
        directory.mkdir()
        for seed, slide in enumerate(DEMO_SLIDES):
            name, model = f"simulated-{slide.name}", "membrane" if slide.marker == "pdl1" else ""
            simulation = simulate_slide(slide.size_um, slide.discs, pattern=model or "nuclear", seed=seed)
            write_slide(directory / f"{name}.svs", simulation.pixels, simulation.mpp)
            if regions := f"{name}.geojson" * slide.has_annotations:
                annotations = [
                    make_box_feature((0, 0, 2000, 2000), "Tumor"),
                    make_box_feature((3300, 500, 4300, 1500), "Control"),
                ]
                (directory / regions).write_text(json.dumps(annotations))
            is_case_cell_positive = simulation.positive[simulation.xy[:, 0] * simulation.mpp < 1500]
            score = f"{100 * is_case_cell_positive.mean():.1f}" if len(is_case_cell_positive) else ""
            lines.append(
                f"{name}.svs,{slide.case},{slide.marker},{model},{regions},{score},{len(is_case_cell_positive)},true"
            )
        (directory / "slides.csv").write_text("\n".join(lines) + "\n")


def simulate_labels(
    *, output_directory: Path, image_count: int = 12, pattern: str = "nuclear", seed: int = 1000
) -> None:
    """Write a label set of `image_count` images with the stain `pattern` to `output_directory`, starting at `seed`.

    Every fourth image is in the `val` split.
    """
    lines = ["image,points,case,mpp,split,simulated,stain"]
    with write_atomically(output_directory) as directory:
        directory.mkdir()
        for index in range(image_count):
            simulation = simulate_slide(
                (320, 320), [TissueDisc(160, 160, 200, (index * 0.37) % 1, 0.3)], pattern=pattern, seed=seed + index
            )
            cv2.imwrite(str(directory / f"{index}.png"), simulation.pixels[..., ::-1])
            names = (
                np.where(simulation.positive, "positive", "negative")
                if pattern != "he"
                else ["nucleus"] * len(simulation.xy)
            )
            points = [f"{x:.1f},{y:.1f},{name}" for (x, y), name in zip(simulation.xy, names, strict=True)]
            (directory / f"{index}.csv").write_text("\n".join(["x,y,class", *points]) + "\n")
            split = "val" if index % 4 == 3 else "train"
            lines.append(f"{index}.png,{index}.csv,case-{index},{simulation.mpp},{split},true,{pattern}")
        (directory / "labels.csv").write_text("\n".join(lines) + "\n")
