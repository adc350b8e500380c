"""The description of each status and flag, for the report and the viewer."""

STATUSES: dict[str, str] = {
    "ok": "Counted, with no open doubt. Only this status has a score.",
    "needs_review": "Counted, but a person has to look before the score is used.",
    "too_few_cells": "Counted, but with too few cells for a score. Its cells still count towards its case.",
    "rejected": "A reviewer rejected the result. It has no score, and is left out of its case.",
    "no_tissue": "Only glass was found, or the core is missing.",
    "no_pixel_size": "The pixel size is not stated, is implausible, or is contradicted, so nothing was counted.",
    "unreadable": "The file is missing, cut short or damaged.",
    "unsupported": "The image is too coarse, of another stain, in a format that is not read, or past a limit.",
    "no_model": "There is no model for the marker, or the model is for another kind of stain.",
    "bad_regions": "The outlines or the core map are missing, lie off the tissue, or cannot be understood.",
    "failed": "A job crashed or was killed. Running the same command again retries it.",
}

FLAGS: dict[str, str] = {
    "few_cells": "Fewer cells were counted than the marker's guideline advises, so the score is less certain.",
    "near_cut_off": "The score is within its error of a cut-off, so the next category is possible too.",
    "ultralow": "The HER2 grade is 0, but some tumour cells have a faint, incomplete membrane stain.",
    "faint_counterstain": "The haematoxylin is pale. Negative nuclei may be missed, which raises the score.",
    "heavy_background": "There is brown between the nuclei. Negative cells may pass for positive.",
    "file_away": "The slide's file could not be reached in the last run, so its stored counts are shown.",
    "not_as_calibrated": "The model, population or thresholds are not those that the marker was calibrated with.",
    "corrected": "A person changed the outlines, cells, thresholds or cores. The model's own score is kept beside it.",
    "corrections_lapsed": "Corrections predate a change of file, marker, outlines or map, and are not applied.",
    "doubtful_cores": "Some of the array's cores need review, and their cases have no score until then.",
    "orientation_assumed": "No orientation is stated, and the map fits in several. If they give different cases, "
    "no case has a score until it is stated or the grid is accepted.",
    "review_lapsed": "The result changed after it was accepted or rejected, so that decision no longer holds.",
    "pooled_cores": "The slide is a tissue microarray, and not one patient's. Use the scores of its cores and cases.",
    "incomplete": "Some of the case's slides or cores are lost or have no usable count, and are not in its score.",
    "repeated_file": "The case lists the same tissue of one file twice. Each cell is counted once.",
    "mixed_models": "Other slides of this marker were counted with another model, so the scores may not compare.",
    "recount_advised": "An earlier release gave this result, with a fault that may affect it. Score it with --recount.",
    "mixed_settings": "The case pools slides that were scored with different populations or thresholds.",
}
