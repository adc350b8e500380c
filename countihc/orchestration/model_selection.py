"""Select the model of each slide."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.config.settings import Settings
from countihc.errors import InputError
from countihc.io.files import write_atomically
from countihc.io.output_directory import STATE_DIRECTORY
from countihc.models.card import (
    BUNDLED_DIRECTORY,
    MODEL_FILENAMES,
    ONNX_FILENAME,
    compute_model_hash,
    find_model,
    read_card,
    verify_model_file,
)

MODEL_COPY_DIRECTORY = f"{STATE_DIRECTORY}/models"


@dataclass(frozen=True)
class SelectedModel:
    """A model's directory, the stain patterns that it counts, and its name with its hash or its training job's key."""

    directory: Path
    patterns: list[str]
    key: str
    awaits_training: bool = False
    unavailable_reason: str | None = None  # Set if the study's pinned version is not available for new slides.


def _read_model(name: str, root: str) -> SelectedModel | InputError:
    try:
        # A sheet derived from earlier results names each model with its hash.
        directory = find_model(re.sub(r"@[0-9a-f]{12}$", "", name), root=root)
        card = read_card(directory)
        verify_model_file(directory, card, ONNX_FILENAME)
    except InputError as error:
        return error
    return SelectedModel(directory, list(card.patterns), f"{card.name}@{compute_model_hash(directory)}")


def _get_copy_path(results: Path, key: str) -> Path:
    return results / MODEL_COPY_DIRECTORY / key.partition("@")[2]


class ModelSelector:
    """Finds each slide's model, among the bundled ones, the user's, and those that are `trained` in this run.

    `pinned` has, by a bundled model's name, the key of the version that the study uses.
    """

    def __init__(
        self,
        settings: Settings,
        trained: Mapping[str, SelectedModel] | None = None,
        *,
        pinned: Mapping[str, str] | None = None,
    ) -> None:
        self.settings, self.results, self.pinned = settings, Path(settings.results), dict(pinned or {})
        self._cache: dict[str, SelectedModel | InputError] = dict(trained or {})
        self.bundled: dict[str, SelectedModel] = {}  # This release's version of each that is in use.
        if settings.model:
            self._resolve_name(settings.model)

    def _find_pinned_version(self, name: str, bundled: SelectedModel) -> SelectedModel:
        self.bundled[name] = bundled
        if (key := self.pinned.setdefault(name, bundled.key)) == bundled.key:
            return bundled
        copy = _read_model(str(_get_copy_path(self.results, key)), ".")
        if isinstance(copy, SelectedModel) and copy.key == key:
            return copy
        unavailable_reason = (
            f"The study was counted with {key}, and this release has {bundled.key}: give --recount to count every "
            "slide with that, or give the earlier model's directory as --model."
        )
        return replace(bundled, key=key, unavailable_reason=unavailable_reason)

    def _resolve_name(self, name: str) -> SelectedModel:
        if name not in self._cache:
            model, plain_name = _read_model(name, self.settings.root), name.partition("@")[0]
            if isinstance(model, SelectedModel) and model.directory == BUNDLED_DIRECTORY / plain_name:
                model = self._find_pinned_version(plain_name, model)
            self._cache[name] = model
        if isinstance(cached := self._cache[name], InputError):
            raise InputError(str(cached))
        return cached

    def copy_bundled_models(self) -> None:
        """Copy the bundled models that the study uses into it, so that it has them after an upgrade."""
        for name, model in self.bundled.items():
            path = _get_copy_path(self.results, model.key)
            if self.pinned[name] == model.key and not path.exists():
                with write_atomically(path) as temporary_path:
                    temporary_path.mkdir()
                    for filename in MODEL_FILENAMES:
                        shutil.copyfile(model.directory / filename, temporary_path / filename)

    def select_model(self, entry: SampleSheetRow) -> SelectedModel:
        """Return the model of `entry`, or raise the `InputError` that says why it has none."""
        pattern = self.settings.markers[entry.marker].pattern
        if entry.model is None:
            raise InputError(
                f"The marker {entry.marker} has no model: train one with `countihc train`, or choose one with --model "
                "or in the sheet's `model` column."
            )
        model = self._resolve_name(entry.model)
        if pattern not in model.patterns:
            raise InputError(
                f"{entry.model} counts a {model.patterns[0]} stain, and {entry.marker} is {pattern}: "
                "choose another model."
            )
        return model
