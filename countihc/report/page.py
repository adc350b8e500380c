"""`report.html`, and rendering any page's template. Each page is one offline file."""

import re
from pathlib import Path
from typing import Any

import jinja2

from countihc.io.files import write_text
from countihc.records.slide_record import PREVIEW_FILENAME
from countihc.report.glossary import FLAGS, STATUSES
from countihc.report.inline_images import InlinePreview, allocate_size_budget

ASSETS_DIRECTORY = Path(__file__).parent / "assets"
# In order of priority.
URGENT_STATUSES = ("needs_review", "failed", "bad_regions", "unreadable", "no_pixel_size", "unsupported", "no_model")
# The page is sent to other people, so it holds only the columns that it displays: no paths, and no sheet metadata.
_OUTCOME_COLUMNS = """case_id marker status reason flags score score_low score_high category cells tissue_mm2
    corrections model_score"""
_ARTEFACT_COLUMNS = "pen_mm2 pigment_mm2 fold_mm2 blur_mm2"
DISPLAYED_COLUMNS = {
    "slides": f"""slide_id folder {_OUTCOME_COLUMNS} {_ARTEFACT_COLUMNS} positive negative nuclei score_all h_score
        allred validated hotspot_score heterogeneity cells_per_mm2 mpp model population threshold tumour_threshold
        calibration review reviewer reviewed_at review_note accepted_despite model_cells core_map_template
        compared_value""",
    "regions": f"slide_id region_id kind {_OUTCOME_COLUMNS} {_ARTEFACT_COLUMNS}",
    "cases": f"""{_OUTCOME_COLUMNS} hotspot_score h_score allred validated slides slides_pooled
        cores cores_used cores_lost core_score_min core_score_max core_score_sd""",
}
HORMONE_RECEPTORS = {"er", "pr", "ar"}
SCORED_AT_ANY_INTENSITY = {"ki67", "pdl1"}


def render_template(path: Path, template_name: str, **context: Any) -> None:
    """Render the template `template_name` with `context` to `path`, with its styles and scripts inlined."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals["read_asset"] = lambda name: (ASSETS_DIRECTORY / name).read_text(encoding="utf-8")
    write_text(path, environment.get_template(template_name).render(context) + "\n")


def get_priority_rank(row: dict[str, Any]) -> int:
    """Return the sort key of a slide's `row`: `URGENT_STATUSES` first, and `ok` with no flag last."""
    if row["status"] in URGENT_STATUSES:
        return URGENT_STATUSES.index(row["status"])
    return len(URGENT_STATUSES) + (row["status"] == "ok") + (row["status"] == "ok" and not row.get("flags"))


def list_intensity_scores(marker_name: str, marker: dict[str, Any]) -> list[str]:
    """Return the columns of the intensity-weighted scores that apply to `marker_name`, whose settings are `marker`."""
    stain_name = marker.get("stain") or marker_name
    prefixes = {re.split(r"[\W_]", name.casefold())[0] for name in (marker_name, stain_name)}
    if marker["pattern"] == "he" or prefixes & SCORED_AT_ANY_INTENSITY:
        return []
    return ["h_score", "allred"] if prefixes & HORMONE_RECEPTORS else ["h_score"]


def _convert_rows_to_columns(rows: list[dict[str, Any]], names: list[str]) -> dict[str, list[Any]]:
    """Return the non-empty columns `names` of `rows`. Their JSON is a fraction of the size of the rows'."""
    columns = {name: [row.get(name) for row in rows] for name in names}
    return {name: values for name, values in columns.items() if any(value is not None for value in values)}


def _read_previews(output_directory: Path, slide_rows: list[dict[str, Any]]) -> dict[str, InlinePreview]:
    """Return the previews of `slide_rows` by slide directory, each read as far as the size budget allows."""
    previews = {}
    for row in slide_rows:
        path = output_directory / row["folder"] / PREVIEW_FILENAME
        if row["status"] != "failed" and path.exists() and (size_bytes := path.stat().st_size):
            previews[row["folder"]] = InlinePreview(path, size_bytes, is_urgent=row["status"] in URGENT_STATUSES)
    allocate_size_budget(list(previews.values()))
    return previews


def write_cohort_page(path: Path, content: dict[str, Any], *, output_directory: Path) -> None:
    """Write the report of `content` to `path`, inlining the previews under `output_directory`."""
    # Only the slides are sorted, since the page plots the control regions in the sheet's order.
    slide_rows = sorted(content["slides"], key=get_priority_rank)
    rows_by_table = content | {"slides": slide_rows}
    readers = {row[column] for row in content["agreement"] for column in ("first", "second")} - {"model"}
    columns = {table: names.split() for table, names in DISPLAYED_COLUMNS.items()}
    columns["slides"] += sorted(readers)
    tables = {table: _convert_rows_to_columns(rows_by_table[table], names) for table, names in columns.items()}
    markers = {
        name: marker | {"intensity_scores": list_intensity_scores(name, marker)}
        for name, marker in content["markers"].items()
    }
    agreement = [{key: value for key, value in row.items() if key != "pairs"} for row in content["agreement"]]
    render_template(
        path,
        "cohort.html",
        data=tables | {"markers": markers, "agreement": agreement, "statuses": STATUSES, "flags": FLAGS},
        slide_count=len(slide_rows),
        case_count=len({row["case_id"] for row in content["cases"]}),
        previews=_read_previews(output_directory, slide_rows),
        **{name: content[name] for name in ("methods", "provenance", "simulated")},
    )
