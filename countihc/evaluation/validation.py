"""A new model's results on held-out images, for its model card."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from countihc.clinical.scores import arcsine_transform
from countihc.config.scoring import Marker
from countihc.config.training import LabelSet
from countihc.datasets.sheet import get_label_set_name
from countihc.evaluation.measure import compute_metrics
from countihc.models.card import ModelCard

MIN_ANNOTATED_CELLS, MIN_IMAGES = 50, 3


def compute_arcsine_rmse(scores: Iterable[float], references: Iterable[float]) -> float:
    """Return the root mean square error of the percentages `scores` against `references`, on the arcsine scale."""
    errors = [
        arcsine_transform(score / 100) - arcsine_transform(reference / 100)
        for score, reference in zip(scores, references, strict=True)
    ]
    return round(float(np.sqrt(np.mean(np.square(errors)))), 5)


def _compute_index_error(images: pd.DataFrame) -> float | None:
    """Return the arcsine RMSE of the real `images`, or None if under `MIN_IMAGES` have enough annotated cells."""
    if "true_score" not in images:
        return None
    usable = images[~images.simulated & (images.true_cells >= MIN_ANNOTATED_CELLS) & images.true_score.notna()]
    return compute_arcsine_rmse(usable.score.fillna(0), usable.true_score) if len(usable) >= MIN_IMAGES else None


def add_validation_results(
    card: ModelCard,
    images: pd.DataFrame,
    label_sets: list[LabelSet],
    *,
    marker: Marker | None,
    base_card: ModelCard | None,
) -> ModelCard:
    """Return `card` with the metrics, for `marker`, of each of `label_sets` with enough annotated cells in `images`.

    If `images` give no index error, that of a `base_card` for the same marker is inherited.
    """
    he_set_names = {get_label_set_name(Path(label_set.path)) for label_set in label_sets if label_set.he}
    results = {}
    for name, set_images in images.groupby("set", sort=False):
        if set_images.true_cells.sum() < MIN_ANNOTATED_CELLS:
            continue
        values = {metric: round(float(value), 3) for metric, value in compute_metrics(set_images, marker).items()}
        if set_images.reindex(columns=["true_positive", "true_negative"]).sum().sum() < MIN_ANNOTATED_CELLS:
            values.pop("index_mae", None)
        metadata = {"images": len(set_images), "simulated": bool(set_images.simulated.any())}
        metadata["he"] = name in he_set_names
        results[str(name)] = metadata | {metric: value for metric, value in values.items() if np.isfinite(value)}
    inherited_error = base_card.index_error if base_card and base_card.marker == card.marker else None
    return card.model_copy(update={"results": results, "index_error": _compute_index_error(images) or inherited_error})
