"""Rules `evaluate` and `validate`: evaluate a model on point annotations, and add the results to a new card."""

import json
import shutil
import tempfile
from pathlib import Path

import cv2
import pandas as pd
import pyarrow as pa

from countihc.config.scoring import Marker
from countihc.config.training import LabelSet
from countihc.detection.detector import Detector
from countihc.errors import InputError
from countihc.evaluation.measure import Comparison, compare_images, summarise_metrics
from countihc.evaluation.validation import MIN_ANNOTATED_CELLS, add_validation_results
from countihc.io.files import write_atomically, write_json, write_text
from countihc.io.tables.reader import normalize_name
from countihc.io.tables.writer import write_table
from countihc.models.card import (
    ANCHORS_FILENAME,
    FROZEN_TUMOUR_BRANCH_LIMIT,
    ONNX_FILENAME,
    README_FILENAME,
    UNTRAINED_TUMOUR_BRANCH_LIMIT,
    WEIGHTS_FILENAME,
    ModelCard,
    compute_model_hash,
    write_card,
)
from countihc.models.readme import format_card_markdown
from countihc.report.evaluation_page import TrainingDiagnostics, write_evaluation_page
from countihc.report.page_names import anonymise_set_names, redact_comparisons, redact_summary
from countihc.report.worst_images import render_worst_images
from countihc.simulation import simulate_labels

HEADLINE_FORMATS = {
    "index_mae": "score error {:.2f} points",
    "count_error": "count error {:.1f}%",
    "f1": "F1 {:.3f}",
    "nuclei_f1": "F1 of all nuclei {:.3f}",
    "worst_error": "worst score error {:.1f} points",
}


def _format_headlines(summary: pd.DataFrame) -> str:
    """Return a line of the main metrics for each group and model of `summary`."""
    headline_rows = summary[summary.metric.isin(HEADLINE_FORMATS) & summary.value.notna()]
    lines = []
    for (column, group, model_name), rows in headline_rows.groupby(["by", "group", "model"], sort=False):
        group_name = group if column == "set" else f"{column} {group}"
        values = ", ".join(HEADLINE_FORMATS[row.metric].format(row.value) for row in rows.itertuples())
        lines.append(f"{group_name}, {model_name} (images: {rows.images.iloc[0]}): {values}")
    return "\n".join(lines)


def _list_caveats(images: pd.DataFrame, new_card: ModelCard | None) -> list[str]:
    """Return the caveats on the metrics of `images`, and on any `new_card`."""
    counted = images[images.status == "ok"]
    notes = []
    if len(counted) < len(images):
        notes.append(
            f"{len(images) - len(counted)} of {len(images)} images were left out; the table of images says why."
        )
    if counted.simulated.any():
        notes.append("Some of these images are simulated, and say nothing about real tissue.")
    if not new_card:
        if "split" in counted and (counted.split.str.lower() == "train").any():
            notes.append("Some of these rows are `train`. If the model learned from them, its results are too good.")
        return notes
    if not new_card.get_validated_marker(new_card.pattern):
        class_clause = "" if new_card.pattern == "he" else " as positive or negative"
        notes.append(
            f"Under {MIN_ANNOTATED_CELLS} real cells marked{class_clause} were held out, so the model is not validated."
        )
    return notes + [
        limit for limit in new_card.limits if limit in (FROZEN_TUMOUR_BRANCH_LIMIT, UNTRAINED_TUMOUR_BRANCH_LIMIT)
    ]


def _copy_model(source_directory: Path, card: ModelCard, model_directory: Path) -> None:
    """Copy the model with `card`, file by file, since `model_directory` may also hold the user's files."""
    for name in (WEIGHTS_FILENAME, ANCHORS_FILENAME, ONNX_FILENAME):
        with write_atomically(model_directory / name) as temporary_path:
            shutil.copyfile(source_directory / name, temporary_path)
    write_text(model_directory / README_FILENAME, format_card_markdown(card))
    write_card(model_directory, card)


def _tabulate_comparisons(comparisons: list[Comparison]) -> pd.DataFrame:
    if not comparisons:
        return pd.DataFrame({name: [] for name in ("set", "case", "status", "simulated")})
    return pd.DataFrame(comparison.row for comparison in comparisons)


def _summarise_models(images_by_model: dict[str, pd.DataFrame], marker: Marker | None, by: list[str]) -> pd.DataFrame:
    """Return the metrics of each model in `images_by_model`, by label set and by the columns `by`."""
    column_by_name = {normalize_name(column): column for images in images_by_model.values() for column in images}
    if unknown_columns := [column for column in by if normalize_name(column) not in column_by_name]:
        raise InputError(f"The labels have no column {unknown_columns[0]!r} to group by.")
    by = [column_by_name[normalize_name(column)] for column in by]
    summaries = [
        summarise_metrics(images, marker, by=by).assign(model=name) for name, images in images_by_model.items()
    ]
    return pd.concat(summaries, ignore_index=True)


def evaluate_model(
    *,
    model: Path,
    labels: list[LabelSet],
    split: str | None,
    by: list[str],
    marker: Marker | None,
    threads: int,
    page_path: Path,
    fold: tuple[int, int] | None = None,
    base_model: Path | None = None,
    final_directory: Path | None = None,
    curves: list[Path] = [],  # noqa: B006
    statistics: list[Path] = [],  # noqa: B006
    crops: Path | None = None,
    ranks: Path | None = None,
) -> None:
    """Evaluate `model` on the `split` and `fold` of `labels`, on `threads` threads; write `page_path` and its tables.

    The metrics are for `marker`, and are grouped by the columns `by`. A `base_model` is evaluated for comparison.
    With `final_directory`, the model is copied there with the results in its card, and the page plots the loss
    histories `curves`. With `crops`, `statistics` and `ranks`, the page has diagnostics of the distillation.
    """
    cv2.setNumThreads(0)
    evaluated_model = Detector(model, pattern=marker.pattern if marker else None)
    baseline = Detector(base_model, pattern=evaluated_model.pattern) if base_model else None
    exported_card = evaluated_model.card
    models = {"before": baseline, "after": evaluated_model} if baseline else {exported_card.name: evaluated_model}
    with tempfile.TemporaryDirectory() as temporary_directory:
        if (
            final_directory and exported_card.simulated_stain
        ):  # `labels` are for the stain that the synthetic one replaced.
            simulation_directory = Path(temporary_directory, "simulated")
            simulate_labels(output_directory=simulation_directory, pattern=exported_card.pattern, seed=5000)
            labels, split = [LabelSet(path=str(simulation_directory / "labels.csv"))], None
        comparisons_by_model = {
            name: compare_images(loaded_model, labels, split=split, fold=fold, threads=threads)
            for name, loaded_model in models.items()
        }
        *_, comparisons = comparisons_by_model.values()
        set_names = anonymise_set_names(labels)
        page_comparisons = redact_comparisons(comparisons, set_names)
        worst_images = render_worst_images(page_comparisons)
    images_by_model = {name: _tabulate_comparisons(results) for name, results in comparisons_by_model.items()}
    *_, images = images_by_model.values()
    counted = images[images.status == "ok"]
    if images.empty and not final_directory:
        raise InputError(f"No row of the labels has the split {split!r}.")
    if counted.empty and not final_directory:
        raise InputError(f"No image could be counted. {images.image.iloc[0]}: {images.reason.iloc[0]}")
    group_columns = [*by, "split"] if split is None and "split" in images and not final_directory else by
    summary = _summarise_models(images_by_model, marker, group_columns)

    card, diagnostics, examples = None, dict[str, pd.DataFrame](), dict[str, list]()
    if crops and ranks:
        # This import needs the training dependencies.
        from countihc.evaluation.diagnostics import diagnose_distillation

        diagnostics, examples = diagnose_distillation(model, crops=crops, statistics=statistics, ranks=ranks)
    if final_directory:
        diagnostics_json = {title: json.loads(table.to_json(orient="index")) for title, table in diagnostics.items()}
        write_json(page_path.with_name("diagnostics.json"), diagnostics_json)
        card = add_validation_results(
            exported_card, counted, labels, marker=marker, base_card=baseline.card if baseline else None
        )
        _copy_model(model, card, final_directory)
    model_id = f"{exported_card.name}@{compute_model_hash(final_directory or model)}"
    metadata = {"model": model_id, "split": split}
    for name, table in (("images", images), ("metrics", summary)):
        write_table(page_path.with_name(name), pa.Table.from_pandas(table, preserve_index=False), metadata)
    notes = _list_caveats(images, card)
    lines = [_format_headlines(summary), *notes]
    if len(set_names) > 1:
        lines += [f"On the page, {name} is {page_name}." for name, page_name in set_names.items()]
    write_text(page_path.with_name("summary.txt"), "\n".join(lines).strip() + "\n")
    write_evaluation_page(
        page_path,
        model_id=model_id,
        images=_tabulate_comparisons(page_comparisons),
        summary=redact_summary(summary, set_names),
        notes=notes,
        worst_images=worst_images,
        marker=marker,
        training=TrainingDiagnostics(curves if final_directory else [], diagnostics, examples),
    )
