"""Resolve the recipes of a run from their markers and their base models."""

from pathlib import Path
from typing import Any

from countihc.config.settings import Settings, merge_config, validate_section
from countihc.config.training import LossWeights, Recipe
from countihc.errors import InputError
from countihc.models.card import find_model, read_card

# Fine-tuning needs fewer steps and a lower rate than training from scratch.
FINETUNE_DEFAULTS = {"steps": 1000, "learning_rate": 5e-4}


def build_variant_recipes(settings: Settings) -> dict[str, dict[str, Recipe]]:
    """Return the recipes that `settings` give the targets `compare` and `crossvalidate`, by name."""
    base_recipe, comparison = settings.train.model_dump(exclude_unset=True), settings.compare
    compared = {
        f"{name}.seed{seed}": merge_config(merge_config(base_recipe, comparison.shared), {**variant, "seed": seed})
        for name, variant in comparison.variants.items()
        for seed in comparison.seeds
    }
    # The cache and the teachers have seen the `train` cases, which a fold would hold out.
    folds = {
        f"fold{k}": merge_config(base_recipe, {"fold": (k, comparison.folds), "agglomerate": {"strategy": "none"}})
        for k in range(comparison.folds)
    }
    return {
        target: {name: validate_section(Recipe, values | {"name": name}) for name, values in recipes.items()}
        for target, recipes in (("compare", compared), ("crossvalidate", folds))
    }


def find_base_model(recipe: Recipe, settings: Settings) -> Path | None:
    """Return the directory of the model that `recipe` starts from."""
    return find_model(recipe.start_from, root=settings.root) if recipe.start_from else None


def _would_replace(recipe: Recipe, model: Path, settings: Settings) -> bool:
    return model.resolve() == Path(settings.results, "models", recipe.name).resolve()


def find_imitated_model(recipe: Recipe, settings: Settings) -> Path | None:
    """Return the directory of the model that the resolved `recipe` imitates, after checking that its maps match."""
    if not recipe.imitate:
        return None
    directory = find_model(recipe.imitate, root=settings.root)
    if _would_replace(recipe, directory, settings):
        raise InputError(
            f"The new model would replace the one that it imitates, {directory}: give it another train.name."
        )
    card = read_card(directory)
    if card.density_only:
        raise InputError(f"{recipe.imitate} is from release 0.5.0 or earlier, and has no tumour call to imitate.")
    if card.pattern != recipe.pattern:
        raise InputError(
            f"{recipe.imitate} counts a {card.pattern} stain, and the labels are of a {recipe.pattern} one."
        )
    for name in ("mpp", "block_px", "window_px"):
        expected, actual = getattr(card.student, name), getattr(recipe.student, name)
        if expected and expected != actual:
            raise InputError(
                f"To imitate {recipe.imitate}, train.student.{name} must be {expected:g}, and it is {actual}."
            )
    return directory


def resolve_recipe(recipe: Recipe, settings: Settings) -> Recipe:
    """Return `recipe` with the values that its marker in `settings` and its base model determine."""
    marker, updates = recipe.marker or settings.marker, dict[str, Any]()
    if parent := find_base_model(recipe, settings):
        if _would_replace(recipe, parent, settings):
            raise InputError(f"The new model would replace its parent, {parent}: give it another train.name.")
        card = read_card(parent)
        marker = marker or card.marker
        losses = {
            name: value for name, value in card.recipe["finetune"]["losses"].items() if name in LossWeights.model_fields
        }
        inherited = FINETUNE_DEFAULTS | {"losses": LossWeights.model_validate(losses)}
        if card.density_only:  # Its losses did not train a tumour branch.
            inherited["losses"] = LossWeights()
        stage = {name: value for name, value in inherited.items() if name not in recipe.finetune.model_fields_set}
        scale = recipe.student.model_dump(include={"mpp"}, exclude_unset=True)
        updates = {
            "student": card.student.model_copy(update=scale),
            "finetune": recipe.finetune.model_copy(update=stage),
        }
        for name in {"detection_threshold", "tumour_threshold"} - recipe.model_fields_set:
            updates[name] = getattr(card, name) or getattr(recipe, name)
    if not marker:
        raise InputError("Say which marker the labels are for: --marker, or the setting train.marker.")
    marker = settings.resolve_marker_name(marker)
    marker_config = settings.markers[marker]
    if parent and marker_config.pattern != "he" and card.pattern == "he":
        raise InputError(f"{recipe.start_from} counts H&E, which does not suit {marker}.")
    marker = marker if marker_config.needs_own_validation else marker_config.stain or marker
    return recipe.model_copy(update={**updates, "marker": marker, "pattern": marker_config.pattern})
