from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import tma_simulation

from countihc.errors import InputError
from countihc.preprocessing.tissue import MASK_MPP, Mask, segment_tissue
from countihc.qc.grid_messages import format_grid_finding
from countihc.report.grid_sketch import format_grid
from countihc.slides.reader import open_slide
from countihc.tma import findings
from countihc.tma.core_map import CoreMap, GridPosition, read_core_map
from countihc.tma.grid import detect_tma, fit_grid
from countihc.tma.map_template import format_map_template
from countihc.tma.names import format_position_name
from countihc.tma.orientation import ORIENTATIONS

DISTORTED_DESIGN = tma_simulation.Design(
    diameter_um=600, blanks=4, turn_degrees=-9, shear=0.06, stretch=1.1, bend=0.15, damaged=0.25
)


def fit_array(array, **options):
    return fit_grid(array.mask, mpp=tma_simulation.MPP, core_map=array.core_map, **options)


def assert_all_detected(array, grid):
    assert grid.findings == []
    assert tma_simulation.evaluate_grid(array, grid) == tma_simulation.GridEvaluation(
        len(array.present), len(array.present), wrong=0, mixed=0
    )


def draw_array(slide, core_map):
    """Return an array with a core of 0.6 mm at each `O` of `slide`, and a case at each `O` of `core_map`."""
    labels = np.zeros((1000, 1500), np.uint8)
    for row, line in enumerate(slide.split()):
        for column in (column for column, symbol in enumerate(line) if symbol == "O"):
            cv2.circle(labels, (80 + 110 * column, 80 + 110 * row), 37, 1, cv2.FILLED)
    cells = np.array([list(line) for line in core_map.split()])
    positions = [
        GridPosition(
            format_position_name(*index),
            *index,
            *(("case", format_position_name(*index)) if symbol == "O" else ("blank", None)),
        )
        for index, symbol in np.ndenumerate(cells)
    ]
    return tma_simulation.SimulatedArray(
        Mask(labels, MASK_MPP / tma_simulation.MPP), CoreMap(positions, *cells.shape), labels
    )


def format_fitted_grid(array, orientation="as_mapped", **options):
    grid = fit_array(array, orientation=orientation, **options)
    assert grid.findings == []
    return " ".join("".join(line.split()[1:]) for line in format_grid(grid, array.core_map).splitlines()[2:-1])


def test_random_arrays():
    evaluations = []
    for seed in range(20):
        design = tma_simulation.sample_design(seed, max_shape=(7, 9))
        design = replace(design, diameter_um=min(design.diameter_um, 1000))
        array = tma_simulation.simulate_array(design, seed=seed, is_rendered=seed % 2 == 0)
        grid = fit_array(array, orientation=design.orientation)
        shapes = [core.shape for core in grid.cores if core.is_detected]
        assert shapely.union_all(shapes).area == pytest.approx(shapely.area(shapes).sum())
        evaluations += [] if grid.findings else [tma_simulation.evaluate_grid(array, grid)]
    assert len(evaluations) >= 16
    assert sum(evaluation.wrong for evaluation in evaluations) == 0
    assert sum(evaluation.detected for evaluation in evaluations) >= 0.99 * sum(
        evaluation.present for evaluation in evaluations
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"rows": 20, "columns": 30, "lost": 0.1},
        {"diameter_um": 2000, "rows": 4, "columns": 5, "blanks": 2},
        {"pitch": 1.02, "damaged": 0},
        {"lost_rows": (2,), "lost_columns": (5,)},
        {"lost_rows": (5,), "lost_columns": (0,), "blanks": 8},
        {"block": (3, 4), "gap": 0.6},
        {"block": (3, 4), "shows_gaps": True, "lost_columns": (1,)},
        {"markers": 2, "has_control_tissue": True},
    ],
    ids=str,
)
def test_array_defects(overrides):
    array = tma_simulation.simulate_array(replace(DISTORTED_DESIGN, **overrides))
    assert_all_detected(array, fit_array(array, orientation="as_mapped"))


@pytest.mark.parametrize("orientation", ORIENTATIONS[1:])
def test_rotated_array_needs_orientation(orientation):
    array = tma_simulation.simulate_array(replace(DISTORTED_DESIGN, orientation=orientation))
    assert not array.fits_as_mapped(orientation)
    (finding,) = fit_array(array).findings
    assert finding == findings.OtherOrientation((orientation,))
    assert orientation in format_grid_finding(finding)
    assert_all_detected(array, fit_array(array, orientation=orientation))
    assert fit_array(array, orientation="as_mapped").findings[0].kind == "contradicted"


@pytest.mark.parametrize(
    ("slide", "core_map", "expected"),
    [
        ("OOO OOO", "OOO OOO", {"as_mapped", "turned_180", "flipped_left_right", "flipped_top_bottom"}),
        (".OOO OOOO OOO.", ".OOO OOOO OOO.", {"as_mapped", "turned_180"}),
        (".OOO OOOO OOO.", ".OOO OOOO OOOO", {"as_mapped", "turned_180"}),
    ],
    ids=["no blanks", "symmetric blanks", "lost core opposite the blank"],
)
def test_ambiguous_orientation(slide, core_map, expected):
    grid = fit_array(draw_array(slide, core_map))
    (finding,) = grid.findings
    assert set(finding.fitting) == expected
    assert grid.is_orientation_assumed


def test_blank_determines_orientation():
    grid = fit_array(draw_array(".OO OOO", ".OO OOO"))
    assert grid.findings == []
    assert not grid.is_orientation_assumed


def test_one_case_needs_no_orientation():
    array = draw_array("OOO OOO", "OOO OOO")
    positions = [replace(position, case_id="P1") for position in array.core_map.positions]
    assert fit_array(replace(array, core_map=replace(array.core_map, positions=positions))).findings == []


@pytest.mark.parametrize("orientation", ORIENTATIONS[1:])
def test_rotated_array_without_blanks(orientation):
    array = tma_simulation.simulate_array(
        replace(DISTORTED_DESIGN, rows=4, columns=4, blanks=0, orientation=orientation)
    )
    (finding,) = fit_array(array).findings
    assert orientation in finding.fitting
    assert_all_detected(array, fit_array(array, orientation=orientation))


@pytest.mark.parametrize(
    ("slide", "core_map"),
    [
        (".OO OOO OOO", "OOO OOO OOO"),
        ("OOOOO OOOOO OO...", "OOOOO OOOOO OOOOO"),
        ("OOOOO ..... OOOOO OOOOO", "OOOOO OOOOO OOOOO OOOOO"),
        ("OOOO..O OOOO..O OOOO..O", "OOOOO OOOOO OOOOO"),
        ("OO.OO OO..O ..... OOO..", "OOOOO OOO.O"),
    ],
    ids=["markers above", "markers below", "gap", "markers apart", "marker in line with a gap"],
)
def test_possibly_missing_outer_line(slide, core_map):
    (finding,) = fit_array(draw_array(slide, core_map), orientation="as_mapped").findings
    assert finding.kind in ("unclear_offset", "unclear_lines")


def test_first_core_rules_out_markers():
    assert format_fitted_grid(draw_array(".OO OOO OOO", "OOO OOO OOO"), first_core="A-1") == "xOO OOO OOO"


def test_unpositioned_scenes():
    (finding,) = fit_array(
        draw_array(".OO OOO", ".OO OOO"), orientation="as_mapped", unpositioned_scene_count=5
    ).findings
    assert "its 5 scenes" in format_grid_finding(finding)


def test_provided_orientation():
    array = draw_array("OOO OOO", "OOO OOO")
    assert format_fitted_grid(array) == "OOO OOO"
    assert not fit_array(array, orientation="as_mapped").is_orientation_assumed
    x_by_name = {core.name: core.x for core in fit_array(array, orientation="turned_180").cores}
    assert x_by_name["A-1"] > x_by_name["A-3"]


@pytest.mark.parametrize(
    ("slide", "core_map", "expected"),
    [
        ("OOOO", "OOOO", "OOOO"),
        ("O.OO OO.O OO.O", "OOOO OOOO OOOO", "OxOO OOxO OOxO"),
        ("OOOO O.OO .... OO.O OOOO", "OOOO O.OO OOOO OO.O OOOO", "OOOO O.OO xxxx OO.O OOOO"),
        ("O.O.OO OOO..O OOO.OO", "O.OOOO OOOO.O OOOOOO", "O.OxOO OOOx.O OOOxOO"),
        ("OOOO O.OO OOOO", ".OOO OOOO O.OO OOOO", ".xxx OOOO O.OO OOOO"),
        ("O..OOO.OOO ...OOO.OOO ...OOO.OOO", "OOOOOO OOOOOO OOOOOO", "OOOOOO OOOOOO OOOOOO"),
    ],
)
def test_names_with_missing_cores_and_gaps(slide, core_map, expected):
    assert format_fitted_grid(draw_array(slide, core_map)) == expected


def test_missing_edge_needs_first_core():
    array = draw_array("OOOO OOOO", "OOOO OOOO OOOO")
    (finding,) = fit_array(array, orientation="as_mapped").findings
    assert sorted(finding.first_cores) == ["A-1", "B-1"]
    assert "`first_core`" in format_grid_finding(finding)
    assert format_fitted_grid(array, first_core="b1") == "xxxx OOOO OOOO"
    assert format_fitted_grid(array, first_core="A-1") == "OOOO OOOO xxxx"
    with pytest.raises(InputError, match="no place in the map"):
        fit_array(array, first_core="Z-9")


@pytest.mark.parametrize(
    ("slide", "core_map", "kind"),
    [
        ("OOOO OOOO OOOO", ".OOO OO.O OOOO", "filled_blanks"),
        ("OOOOOO OOOOOO OOOOOO OOOOOO", "OOOOOO OOOOOO OOOOOO", "unmapped_cores"),
        ("O.O.OO OOO.OO OOO.OO", "O.OOOO OOOOOO OOOOOO", "unclear_lines"),
        ("OOO OOO", "OOOOOO OOOOOO OOOOOO OOOOOO", "few_cores"),
    ],
)
def test_map_mismatch_findings(slide, core_map, kind):
    grid_findings = fit_array(draw_array(slide, core_map)).findings
    assert kind in [finding.kind for finding in grid_findings]
    assert all(map(format_grid_finding, grid_findings))


def test_displaced_cores():
    def draw_displaced_cores(*positions, slide):
        array = draw_array(slide, "OOOOOOO " * 5)
        for row, column in positions:
            cv2.circle(array.mask.labels, (round(80 + 110 * column), round(80 + 110 * row)), 28, 1, cv2.FILLED)
        return array

    assert "x" not in format_fitted_grid(
        draw_displaced_cores((2.1, 3.4), slide="OOOOOOO OOOOOOO OOO.OOO OOOOOOO OOOOOOO")
    )
    slide = "OOOOOOO O..OOOO OOOOOOO OOOO..O OOOOOOO"
    assert format_fitted_grid(draw_displaced_cores((1, 1.5), slide=slide)) == slide.replace(".", "x")
    (finding,) = fit_array(draw_displaced_cores((1, 1.5), (3, 4.5), slide=slide), orientation="as_mapped").findings
    assert finding == findings.OffGrid(2)
    assert "2 cores lie between" in format_grid_finding(finding)


def test_markers_beyond_missing_row():
    design = tma_simulation.sample_design(10_034, max_shape=(12, 16))
    design = replace(design, orientation="as_mapped", lost_rows=(design.rows - 1,), lost_columns=())
    array = tma_simulation.simulate_array(design, seed=10_034)
    assert design.markers == 2
    assert tma_simulation.evaluate_grid(array, fit_array(array)) == tma_simulation.GridEvaluation(
        present=18, detected=18, wrong=0, mixed=0
    )


def test_whole_section_with_map():
    array = draw_array("", "OOO OOO")
    array.mask.labels[100:900, 100:200] = 1
    assert fit_array(array).findings
    array.mask.labels[:] = 1
    with pytest.raises(InputError, match="No grid of cores"):
        fit_array(array)


def test_template_round_trip(tmp_path):
    array = tma_simulation.simulate_array(replace(DISTORTED_DESIGN, block=(3, 4), lost=0.1))
    detected = detect_tma(array.mask, mpp=tma_simulation.MPP)
    assert len(detected.cores) == len(array.present)
    (path := tmp_path / "map.csv").write_text(format_map_template(detected).replace("FILL IN", "P1"))
    grid = fit_array(replace(array, core_map=read_core_map(path)))
    assert grid.findings == []
    assert [(core.name, core.x, core.y) for core in grid.cores] == [
        (core.name, core.x, core.y) for core in detected.cores
    ]


@pytest.mark.parametrize("slide", ["OO OO", "OOOO", "O.O ... O.O", "OO O."])
def test_small_array_without_map(slide):
    assert len(detect_tma(draw_array(slide, "O").mask, mpp=tma_simulation.MPP).cores) == slide.count("O")


# Beside control tissue, sparse, pressed together, cut by the image's edge, and with two cores left.
@pytest.mark.parametrize("seed", [20_133, 20_032, 20_034, 20_114, 20_125])
def test_irregular_array_without_map(seed):
    array = tma_simulation.simulate_array(
        tma_simulation.sample_design(seed, max_shape=(5, 6)), seed=seed, is_rendered=seed % 4 == 0
    )
    assert detect_tma(array.mask, mpp=tma_simulation.MPP)


def test_needle_biopsy_with_control_cores():
    mask = draw_array("OOOO", "O").mask
    cv2.ellipse(mask.labels, (700, 600), (600, 50), 10, 0, 360, 1, cv2.FILLED)
    assert detect_tma(mask, mpp=tma_simulation.MPP) is None


@pytest.mark.parametrize("kind", tma_simulation.NON_ARRAY_KINDS)
def test_simulated_non_arrays(kind):
    assert not any(
        detect_tma(tma_simulation.simulate_non_array(kind, seed=seed), mpp=tma_simulation.MPP) for seed in range(2)
    )


@pytest.mark.parametrize("name", ["membrane-biopsy.svs", "he-aperio.svs", "ki67-hamamatsu.ome.tif"])
def test_real_biopsies(shared, name):
    with open_slide(shared / "slides" / name) as slide:
        view = slide.view(MASK_MPP)
        assert detect_tma(Mask(segment_tissue(view.read_full_image()), view.downsample), mpp=slide.mpp) is None


def test_real_overviews(shared):
    masks = {
        path.stem: Mask(segment_tissue(cv2.imread(path, cv2.IMREAD_COLOR_RGB)), MASK_MPP)
        for path in (shared / "slides").glob("overview-*.jpg")
    }
    grids = {name: detect_tma(mask, mpp=1) for name, mask in masks.items()}
    grid = grids.pop("overview-tma")
    assert len(grids) == 3
    assert not any(grids.values())
    # Six blocks of four by four, of which one has three rows, and a column of four markers.
    missing_names = {format_position_name(*index) for index in np.ndindex(12, 9)} - {core.name for core in grid.cores}
    assert missing_names == {"B-9", "H-7", "I-6", "I-7", "I-8", "I-9", *(f"{row}-1" for row in "EFGHIJKL")}

    # A map that shows neither the markers nor the gaps.
    fitted = fit_grid(
        masks["overview-tma"], mpp=1, core_map=draw_array("", "OOOOOOOO " * 12).core_map, orientation="as_mapped"
    )
    assert fitted.findings == []
    assert {core.name for core in fitted.cores if not core.is_detected} == {"B-8", "H-6", "I-5", "I-6", "I-7", "I-8"}
