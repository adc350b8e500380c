"""Random events, undos and redos by two reviewers, after which the screen, the tables and the labels agree."""

import random
import shutil

import numpy as np
import pytest
import shapely
from helpers import read_result_table, run_countihc
from viewing import InProcessViewer, assert_same_dots, read_exported_dots

from countihc.detection.nuclei import read_nuclei
from countihc.io.files import write_json
from countihc.io.manifest import JobSignature
from countihc.qc.messages import adapt_row_to_viewer
from countihc.records.slide_record import NUCLEI_FILENAME, read_record
from countihc.report.build import build_slide_result
from countihc.report.rows import build_region_rows, build_slide_row
from countihc.review.parameters import ScoringParameters
from countihc.steps.score import run_score
from countihc.study.reviews import Reviews
from countihc.study.run_plan import read_run_plan

CLASSES = ["positive", "negative", "other"]
SETTINGS = {"threshold": [0.4, 0.8, None], "tumour_threshold": [0.2, 0.9, None], "population": ["all", "tumour", None]}
TMA_ORIENTATIONS = [None, "turned_180", "transposed", "transposed_turned_180"]


def make_box(rng):
    left, top = rng.uniform(50, 500), rng.uniform(50, 500)
    return shapely.box(left, top, left + rng.uniform(80, 400), top + rng.uniform(80, 400)).wkt


def make_section_edits(rng, state, dots):
    x, y, _ = rng.choice(dots)
    setting, name = rng.choice(list(SETTINGS)), f"outline-{rng.randrange(10**6)}"
    meaning = rng.choice(["tumour", "excluded", "control"])
    edits = [
        {"kind": "click_cell", "x": x, "y": y, "to": rng.choice([*CLASSES, "removed"])},
        {"kind": "add_cell", "x": x + 9, "y": y + 9, "to": rng.choice(CLASSES)},
        {"kind": "mark_cells", "shape": make_box(rng), "to": rng.choice(CLASSES)},
        {"kind": "check_area", "name": name, "shape": make_box(rng)},
        {"kind": "check_area", "name": name, "shape": make_box(rng)},
        {"kind": "draw", "name": name, "meaning": meaning, "shape": make_box(rng), "is_new": True},
        {"kind": "choose", "setting": setting, "value": rng.choice(SETTINGS[setting])},
        {"kind": "choose", "setting": setting, "value": rng.choice(SETTINGS[setting]), "marker": "ki67"},
    ]
    if state["annotations"]:
        annotation = rng.choice(state["annotations"])
        edits.append({"kind": "erase", "name": annotation["name"]})
        if annotation["meaning"] != "checked":
            edits.append({"kind": "draw", "name": annotation["name"], "meaning": meaning, "shape": make_box(rng)})
    return edits


def make_tma_edits(rng, state, _):
    first, second = rng.sample(state["cores"], 2)
    return [
        {"kind": "drop_core", "name": first["name"]},
        {"kind": "rename_core", "name": first["name"], "new_name": second["name"]},
        {"kind": "move_core", "name": first["name"], "x": first["x"] + 10, "y": first["y"]},
        {"kind": "turn_map", "orientation": rng.choice(TMA_ORIENTATIONS)},
        {"kind": "turn_map", "orientation": rng.choice(TMA_ORIENTATIONS)},
        {"kind": "check_area", "name": f"area-{rng.randrange(10**6)}", "shape": make_box(rng)},
    ]


def make_random_edit(rng, state, dots):
    edits = (make_tma_edits if state["tma"] else make_section_edits)(rng, state, dots)
    edits.append({"kind": "decide", "verdict": rng.choice(["accept", "reject"]), "code": state["code"]})
    edits.append({"kind": "undo_last"})
    for entry in rng.sample(state["history"], min(3, len(state["history"]))):
        edits.append({"kind": "undo", "target": (entry["undo"] or entry)["id"]})
    return rng.choice(edits)


def store_confirmed(viewer, slug, name, edit, *, seen_state):
    """Return the state after `edit`, confirming any warning; or None if it is rejected."""
    status, response = viewer.post_edit(slug, name, seen_state=seen_state, **edit)
    if status == 409 and response["confirmation"]:
        status, response = viewer.post_edit(
            slug, name, seen_state=seen_state, confirmation=response["confirmation"], **edit
        )
    assert status in (200, 400, 409), response
    return response if status == 200 else None


def get_screen(viewer, slug):
    state = viewer.get_state(slug)
    parts = {name: state[name] for name in ("row", "regions", "annotations", "cores", "code", "signature")}
    return parts | {"dots": viewer.get_dots(slug) if state["has_counts"] else []}


def run_score_job(output_directory, slug, directory):
    """Return the result that the workflow would put in the tables, from the `score` job on a copy in `directory`."""
    run = read_run_plan(output_directory)
    request = run.slides[slug].model_copy(update={"review": Reviews(output_directory).get_review(run.slides[slug])})
    shutil.copytree(output_directory / "slides" / slug, directory, dirs_exist_ok=True)
    write_json(directory / "corrections.json", request.review.corrections.model_dump(mode="json"))
    run_score(
        regions=request.entry.regions,
        core_map=request.entry.core_map,
        copies=request.get_copy_paths(output_directory),
        hashes=request.params["score"]["hashes"],
        corrections=directory / "corrections.json",
        method=ScoringParameters.from_row(request.entry, run.settings),
        directory=directory,
        job=JobSignature(key="", code=""),
    )
    return build_slide_result(request, read_record(directory, "score"), run.settings, is_live=True)


def assert_tables_agree(screen, result, directory):
    assert screen["row"] == adapt_row_to_viewer(build_slide_row(result))
    assert screen["regions"] == [adapt_row_to_viewer(row) for row in build_region_rows(result)]
    if not result.record.scored:
        return
    cells = read_nuclei(directory / NUCLEI_FILENAME).cells
    table_dots = list(zip(cells.x.tolist(), cells.y.tolist(), (~cells.positive).astype(int).tolist(), strict=True))
    controls = unite_annotations(screen, "control")
    case_dots = [dot for dot in screen["dots"] if dot[2] < 2 and not shapely.contains_xy(controls, *dot[:2])]
    # A tile rounds positions, so a dot on a control's border could lie on either side.
    assert_same_dots(drop_border_dots(case_dots, controls), drop_border_dots(table_dots, controls))


def unite_annotations(screen, meaning):
    polygons = [
        rings
        for annotation in screen["annotations"]
        if annotation["meaning"] == meaning
        for rings in annotation["polygons"]
    ]
    shapes = [shapely.Polygon(np.flip(shell, 1), [np.flip(hole, 1) for hole in holes]) for shell, *holes in polygons]
    return shapely.union_all([shapely.MultiPolygon(), *shapely.make_valid(shapes)])


def drop_border_dots(dots, area):
    border = shapely.MultiPolygon() if area.is_empty else area.boundary.buffer(0.1)
    return [dot for dot in dots if not shapely.contains_xy(border, round(dot[0], 1), round(dot[1], 1))]


def assert_labels_agree(screen, viewer):
    area = unite_annotations(screen, "checked")
    expected = [dot for dot in screen["dots"] if dot[2] < 3 and shapely.contains_xy(area, *dot[:2])]
    sheets = viewer.fetch("labels", {})[1].get("sheets", [])
    labels = [dot for sheet in sheets for dot in read_exported_dots(sheet)]
    assert_same_dots(drop_border_dots(labels, area), drop_border_dots(expected, area))


@pytest.mark.parametrize(("slug", "seed", "step_count"), [("a", 0, 24), ("a", 1, 24), ("tma", 2, 8)])
def test_screen_tables_labels_agree(viewer, tmp_path, slug, seed, step_count):
    rng, stored_count = random.Random(seed), 0
    with InProcessViewer(viewer.output_directory) as second_viewer:
        viewers = {"Ann": viewer, "Bob": second_viewer}
        seen_states = {name: viewer.get_state(slug) for name in viewers}
        screen = get_screen(viewer, slug)
        dots = screen["dots"]
        for step in range(1, step_count + 1):
            name = rng.choice(list(viewers))
            edit = make_random_edit(rng, seen_states[name], screen["dots"] or dots)
            state = store_confirmed(viewers[name], slug, name, edit, seen_state=seen_states[name])
            before, screen = screen, get_screen(viewers[name], slug)
            if not state:
                assert screen == before
            elif edit["kind"] == "check_area":
                assert (screen["dots"], screen["row"]) == (before["dots"], before["row"])
            if state and rng.random() < 0.3:
                undo = {"kind": "undo", "target": state["event_id"]}
                state = store_confirmed(viewers[name], slug, name, undo, seen_state=state)
                assert get_screen(viewers[name], slug) == before
                redo = {"kind": "undo", "target": state["event_id"]}
                store_confirmed(viewers[name], slug, name, redo, seen_state=state)
                assert get_screen(viewers[name], slug) == screen
            stored_count += bool(state)
            seen_states[name] = viewers[name].get_state(slug)
            if step % 8 == 0:
                assert get_screen(viewer, slug) == get_screen(second_viewer, slug)
                assert_tables_agree(
                    screen, run_score_job(viewer.output_directory, slug, tmp_path / "job"), tmp_path / "job"
                )
                assert_labels_agree(screen, viewer)
    assert stored_count > step_count / 2
    if seed == 0:
        run_countihc("update", viewer.output_directory)
        columns = ["status", "positive", "cells", "nuclei"]
        assert read_result_table(viewer.output_directory).loc[slug, columns].tolist() == [
            screen["row"][column] for column in columns
        ]
