"""Stage 2's batches: random crops of labelled fields, with augmented staining and scanning."""

from typing import TYPE_CHECKING

import cv2
import numpy as np

from countihc.datasets.field import Field, PointKind
from countihc.preprocessing.stains import convert_to_rgb
from countihc.training.augment import paint
from countihc.training.augment.artefacts import add_artefact
from countihc.training.augment.background import add_background
from countihc.training.augment.brushes import find_nearest_points
from countihc.training.augment.crop import NO, UNKNOWN, YES, Crop, extract_random_crop, pad_points
from countihc.training.augment.restain import (
    blur_image,
    jitter_camera,
    jitter_tone_curve,
    restain_he,
    restain_ihc,
    sample_log_uniform,
)

if TYPE_CHECKING:  # Training nodes may lack pydantic.
    from countihc.config.training import Augmentation, Student

HARD_NEGATIVE_SPACING_UM = 24
NUCLEUS_RADIUS_UM = 7.5  # An annotated nucleus lies within this distance of its point.
STRETCH_EXPONENT = 0.35  # The exponent that converts a random scale factor to an anisotropic stretch.
OVERSTAINED_ENLARGEMENT = 1.25
# The probability that a crop without stain classes has its DAB removed before synthetic staining.
UNCLASSIFIED_DESTAIN_PROBABILITY = 0.4
type WeightedSets = list[tuple[list[Field], float]]


def find_hard_negatives(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """Return positions (n, 2) in `field`, and sampling weights that rise with nuclear density outside the tumour."""
    grey = cv2.cvtColor(field.pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    spacing_px = round(HARD_NEGATIVE_SPACING_UM / field.mpp)
    grid_size = (max(1, grey.shape[1] // spacing_px), max(1, grey.shape[0] // spacing_px))
    blob_response = np.abs(blur_image(grey, 1.5 / field.mpp) - blur_image(grey, 4 / field.mpp)) * field.annotated_mask
    weights = cv2.blur(cv2.resize(blob_response, grid_size, interpolation=cv2.INTER_AREA), (3, 3)).astype(float) ** 3
    x, y = (field.xy[field.kinds != PointKind.OTHER] / spacing_px).astype(int).clip(0, np.array(grid_size) - 1).T
    weights[y, x] = 0
    positions = (np.argwhere(weights >= 0)[:, ::-1] + 0.5) * spacing_px
    return positions, weights.ravel() * (not field.has_every_nucleus_annotated) + 1e-9


def count_consistency_pairs(batch_size: int) -> int:
    """Return the number of consistency pairs in a batch of `batch_size` crops."""
    return batch_size // 6


class BatchSampler:
    """Samples label sets by weight, and fields by the square root of their cell count.

    If `with_consistency_pairs`, a batch's last crops repeat its first, with most nuclei stained positive. If
    `with_teacher_input`, a batch also holds its crops without added background, as the teacher model's input.
    """

    def __init__(
        self,
        sets: WeightedSets,
        augment: Augmentation,
        student: Student,
        *,
        pattern: str,
        side_px: int,
        with_consistency_pairs: bool = False,
        with_teacher_input: bool = False,
    ) -> None:
        self.augment, self.student = augment, student
        self.pattern, self.side_px = pattern, side_px
        self.with_consistency_pairs, self.with_teacher_input = with_consistency_pairs, with_teacher_input
        self.fields = [field for fields, _ in sets for field in fields]
        field_weights = [np.sqrt([len(field.xy) + 100 for field in fields]) for fields, _ in sets]
        probabilities = np.concatenate(
            [set_weight * weights / weights.sum() for weights, (_, set_weight) in zip(field_weights, sets, strict=True)]
        )
        self.probabilities = probabilities / probabilities.sum()
        self.hard_negatives = [find_hard_negatives(field) for field in self.fields]
        hard_negative_probabilities = self.probabilities * [weights.mean() for _, weights in self.hard_negatives]
        self.hard_negative_probabilities = hard_negative_probabilities / hard_negative_probabilities.sum()

    def _sample_crop(self, rng: np.random.Generator, *, overstained: bool) -> tuple[Field, Crop]:
        field = self.fields[rng.choice(len(self.fields), p=self.probabilities)]
        scale, near_xy = self.augment.scale, None
        tumour_xy = field.xy[field.kinds <= PointKind.TUMOUR]
        if overstained and len(tumour_xy):
            near_xy = rng.choice(tumour_xy)
        elif rng.random() < self.augment.decoys:
            # Lymphoid tissue is rare, and causes most false tumour predictions.
            index = rng.choice(len(self.fields), p=self.hard_negative_probabilities)
            field, (positions, weights) = self.fields[index], self.hard_negatives[index]
            near_xy = rng.choice(positions, p=weights / weights.sum())
        elif len(field.xy) and rng.random() < self.augment.at_cells:
            near_xy = rng.choice(field.xy)
        mpp = self.student.mpp * sample_log_uniform(rng, 1 / scale, scale)
        mpp /= sample_log_uniform(rng, 1, OVERSTAINED_ENLARGEMENT) if overstained else 1
        stretch = sample_log_uniform(rng, 1 / scale, scale) ** STRETCH_EXPONENT
        return field, extract_random_crop(field, rng, side_px=self.side_px, mpp=mpp, stretch=stretch, near_xy=near_xy)

    def _reduce_to_counterstain(self, field: Field, crop: Crop, rng: np.random.Generator) -> None:
        """Remove the eosin from `crop`, or at random its DAB, after which every nucleus is known to be negative."""
        augment = self.augment
        destain_probability = augment.destain
        if augment.membrane and not field.has_membranes:
            destain_probability = 1
        elif augment.paint and (crop.positive[crop.tumour != NO] == UNKNOWN).any():
            destain_probability = UNCLASSIFIED_DESTAIN_PROBABILITY
        if field.is_he:
            paint.remove_eosin(crop, rng)
        elif rng.random() < destain_probability:
            paint.remove_dab(crop, rng)

    def _add_synthetic_stain(
        self, field: Field, crop: Crop, rng: np.random.Generator, *, overstained: bool, mostly_positive: bool
    ) -> None:
        """Add the model's stain pattern to `crop`: on most nuclei if `mostly_positive`, else on a random fraction."""
        augment = self.augment
        if augment.membrane and not field.has_membranes:
            paint.stain_membranes(crop, rng)
        elif self.pattern == "nuclear":
            if rng.random() < augment.cytoplasm:
                paint.stain_cytoplasm(crop, rng)
            # A crop without positive nuclei is stained more often.
            draw_count = 1 if (crop.positive == YES).any() else 2
            if mostly_positive or overstained or rng.random(draw_count).min() < augment.paint:
                with_unannotated = not field.has_every_nucleus_annotated
                paint.stain_nuclei(
                    crop,
                    rng,
                    with_unannotated=with_unannotated,
                    mostly_positive=mostly_positive,
                    overstained=overstained,
                )

    def _render_crop(
        self, field: Field, crop: Crop, rng: np.random.Generator, *, overstained: bool, is_he: bool
    ) -> np.ndarray:
        """Return the RGB pixels of `crop`, with the original stain vectors or with augmented ones."""
        if not overstained and rng.random() >= self.augment.restain:
            return convert_to_rgb(cv2.transform(crop.stains, crop.basis), field.background_rgb)
        if is_he:
            pixels = restain_he(crop.stains, crop.basis, rng)
        else:
            pixels = restain_ihc(crop.stains, crop.basis, rng, overstained=overstained)
        return jitter_camera(jitter_tone_curve(pixels, rng), rng) if rng.random() < self.augment.regrade else pixels

    def _sample_examples(self, rng: np.random.Generator, *, is_pair: bool) -> list[dict]:
        """Return one example, and if `is_pair` a second with mostly positive nuclei and an independent background."""
        augment = self.augment
        overstained = not is_pair and rng.random() < augment.overstain
        field, crop = self._sample_crop(rng, overstained=overstained)
        if field.is_he and rng.random() < augment.fade:
            paint.fade_nuclei(crop, rng)
        remains_he = self.pattern == "he" or (field.is_he and not is_pair and rng.random() < augment.keep_he)
        if not remains_he:
            self._reduce_to_counterstain(field, crop, rng)
            if rng.random() < augment.dirt:
                add_artefact(crop, rng)
        variants = [crop, crop.copy()] if is_pair else [crop]
        if not remains_he:
            self._add_synthetic_stain(field, variants[-1], rng, overstained=overstained, mostly_positive=is_pair)
        render_seed = rng.integers(2**62)

        def render(variant: Crop) -> np.ndarray:
            return self._render_crop(
                field, variant, np.random.default_rng(render_seed), overstained=overstained, is_he=remains_he
            )

        examples = []
        for original in variants:
            # The background differs within a pair, so that the tumour branch learns to ignore it.
            augmented = add_background(original, rng) if rng.random() < augment.glass else original
            example = self._build_example(field, augmented, render(augmented))
            if self.with_teacher_input:
                example["intact"] = example["pixels"] if augmented is original else render(original)
            examples.append(example)
        return examples

    def _build_example(self, field: Field, crop: Crop, pixels: np.ndarray) -> dict:
        block_centres = slice(self.student.block_px // 2, None, self.student.block_px)
        # If only tumour cells are annotated, the nucleus count away from them is unknown.
        complete_mask = np.full(crop.annotation_mask.shape, field.has_every_nucleus_annotated)
        if len(crop.xy) and not field.has_every_nucleus_annotated:
            complete_mask = find_nearest_points(crop.xy, self.side_px)[0] * crop.mpp < NUCLEUS_RADIUS_UM
        background_mask = np.zeros_like(complete_mask) if crop.background_mask is None else crop.background_mask
        xy_um = crop.xy * self.student.mpp
        return {
            "pixels": pixels,
            "by_stain": [xy_um[crop.positive == label] for label in (YES, NO, UNKNOWN)],
            "by_tissue": [xy_um[crop.tumour == label] for label in (YES, NO)],
            "marked": crop.annotation_mask[None, block_centres, block_centres],
            "complete": (complete_mask | background_mask)[None, block_centres, block_centres],
            "bare": background_mask[None, block_centres, block_centres],
        }

    def __call__(self, rng: np.random.Generator, batch_size: int) -> dict[str, np.ndarray]:
        """Return a batch of `batch_size` crops, sampled with `rng`.

        `pixels` holds the images, and `intact` the teacher's input. `by_stain` holds points in nominal microns, grouped
        as positive, negative and unclassified, and `by_tissue` the points grouped as tumour and other. The block masks
        are `marked` (annotated), `complete` (every nucleus is annotated) and `bare` (added background).
        """
        pair_count = count_consistency_pairs(batch_size) if self.with_consistency_pairs else 0
        example_groups = [
            self._sample_examples(rng, is_pair=index < pair_count) for index in range(batch_size - pair_count)
        ]
        examples = [group[0] for group in example_groups] + [group[1] for group in example_groups[:pair_count]]
        points = {name: pad_points([example.pop(name) for example in examples]) for name in ("by_stain", "by_tissue")}
        return points | {name: np.stack([example[name] for example in examples]) for name in examples[0]}
