"""Formatting of a model card as Markdown."""

from collections.abc import Iterable

from countihc.models.card import ModelCard

BASE_MODEL_TEMPLATE = (
    "It was fine-tuned from an earlier model, `{name}`, whose data and limits are listed with its own. On a set with "
    "no result below it was not measured, and may be worse than that model."
)
TEACHER_MODEL_TEMPLATE = "It also learned the maps of an earlier model, `{name}`, whose data are listed with its own."
METRIC_LABELS = {"index_mae": "Index MAE", "count_error": "Count error %", "f1": "F1", "nuclei_f1": "F1 of all nuclei"}


def format_markdown_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return a Markdown table with the column names `header` and the cell values `rows`."""
    column_names = list(header)
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (column_names, ["---"] * len(column_names), *rows)
    )


def _format_set_name(name: str, simulated: bool) -> str:
    return f"{name} (simulated)" if simulated and name != "simulated" else name


def format_card_markdown(card: ModelCard) -> str:
    """Return the README of the model that `card` describes."""
    validation_status = (
        f"has results on real `{card.marker}` labels"
        if card.get_validated_marker(card.pattern)
        else "is **not validated** on real labels"
    )
    teachers = ", ".join(f"`{name}` ({terms or 'terms not stated'})" for name, terms in card.teachers.items())
    data_rows = [
        (
            _format_set_name(data_set.name, data_set.simulated),
            data_set.train_cases,
            data_set.held_out_cases,
            data_set.credit,
            data_set.terms,
            f"`{data_set.checksum}`",
        )
        for data_set in card.data
    ]
    result_rows = [
        (
            _format_set_name(name, result["simulated"]),
            result["images"],
            *(f"{result[metric]:.3g}" if metric in result else "" for metric in METRIC_LABELS),
        )
        for name, result in card.results.items()
    ]
    parts = [
        f"# Model `{card.name}`",
        f"The model {validation_status}. {card.terms}",
        f"Stain pattern: `{card.pattern}`. Classes: {', '.join(card.classes)}. Scale: {card.student.mpp:g} µm a pixel."
        + " It also counts the nuclei of H&E." * card.counts_he,
        f"The backbone is `{card.student.backbone}`, and its ONNX graph is {card.precision}. "
        + (
            f"It was distilled with the strategy `{card.strategy}` from {teachers}."
            if teachers
            else "It had no teachers."
        )
        + " Its stain was painted on by a simulation." * card.simulated_stain
        + " `card.json` has the whole recipe.",
        *([BASE_MODEL_TEMPLATE.format(**card.recipe["parent"])] if "parent" in card.recipe else []),
        *([TEACHER_MODEL_TEMPLATE.format(**card.recipe["imitated"])] if "imitated" in card.recipe else []),
        "## Data",
        format_markdown_table(("Set", "Cases trained on", "Cases held out", "Credit", "Terms", "Checksum"), data_rows),
        "## Results on held-out images",
        format_markdown_table(("Set", "Images", *METRIC_LABELS.values()), result_rows),
        *(["## Limits", "\n".join(f"- {limit}" for limit in card.limits)] if card.limits else []),
    ]
    return "\n\n".join(parts) + "\n"
