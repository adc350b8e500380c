"""The columns of the cohort's tables, with their Arrow types."""


def _declare_columns(type_name: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), type_name)


_OUTCOME_COLUMNS = (
    _declare_columns("string", "status reason")
    | _declare_columns("int64", "positive negative cells")
    | _declare_columns("double", "score score_low score_high")
    | _declare_columns("string", "category flags")
    | _declare_columns("double", "tissue_mm2 cells_per_mm2")
)
_SECONDARY_SCORE_COLUMNS = {"nuclei": "int64", "score_all": "double", "h_score": "double", "allred": "int64"}
_ARTEFACT_COLUMNS = _declare_columns("double", "pen_mm2 pigment_mm2 fold_mm2 blur_mm2")
_CORRECTION_COLUMNS = {"corrections": "string", "model_score": "double", "model_cells": "int64"}
STATISTICS_WITH_INTERVALS = ("kappa", "icc", "correlation", "bias")
COLUMNS = {
    "slides": _declare_columns("string", "slide_id case_id marker")
    | _OUTCOME_COLUMNS
    | _declare_columns("double", "hotspot_score hotspot_x hotspot_y hotspot_radius_um heterogeneity")
    | {"hotspot_cells": "int64", "validated": "bool"}
    | _ARTEFACT_COLUMNS
    | {"mpp": "double"}
    | _declare_columns("string", "review model folder path reader runtime fingerprint regions_sha256")
    | _SECONDARY_SCORE_COLUMNS
    | _declare_columns("string", "population calibration accepted_despite software")
    | _declare_columns("double", "threshold tumour_threshold hotspot_raw_score")
    | _declare_columns("string", "reviewer reviewed_at review_note core_map_template")
    | _CORRECTION_COLUMNS
    | {"category_from": "string"},
    "regions": _declare_columns("string", "slide_id region_id kind case_id marker")
    | _OUTCOME_COLUMNS
    | _SECONDARY_SCORE_COLUMNS
    | _ARTEFACT_COLUMNS
    | _CORRECTION_COLUMNS,
    "cases": _declare_columns("string", "case_id marker")
    | _OUTCOME_COLUMNS
    | {"hotspot_score": "double", "validated": "bool", "slides": "int64", "slides_pooled": "int64"}
    | _SECONDARY_SCORE_COLUMNS
    | _declare_columns("int64", "cores cores_used cores_lost")
    | _declare_columns("double", "core_score_min core_score_max core_score_sd")
    | _CORRECTION_COLUMNS,
    "agreement": _declare_columns("string", "marker first second")
    | {"slides": "int64"}
    | _declare_columns("double", "kappa icc correlation bias lower_limit upper_limit")
    | {"confusion": "string"}
    | {f"{name}_{bound}": "double" for name in STATISTICS_WITH_INTERVALS for bound in ("low", "high")},
}
