"""The training jobs and their options.

A job's directory is named by a hash of its params and inputs. Recipes therefore share the jobs that they have in
common, and changed settings never reuse an old cache or checkpoint.
"""

import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from countihc.cohort import sample_sheet as cohort
from countihc.config.settings import Settings
from countihc.config.training import SIMULATED_LABEL_SETS, LabelSet, Recipe, Student, Teacher
from countihc.datasets.sheet import compute_labels_key, read_labels, validate_disjoint_splits
from countihc.errors import InputError
from countihc.io.files import compute_digest
from countihc.io.manifest import JobSignature
from countihc.io.tables.reader import TABLE_SUFFIXES, read_table
from countihc.models.card import compute_model_hash, find_model, get_class_names, read_card
from countihc.orchestration.model_selection import SelectedModel
from countihc.orchestration.recipes import build_variant_recipes, find_base_model, find_imitated_model, resolve_recipe
from countihc.slides.fingerprint import FingerprintCache
from countihc.step_versions import STEP_VERSIONS, get_version_tag

type Image = tuple[str, float | None]  # A path and its pixel size.
# The statistics are stored in the directory of `embed`, whose key does not cover their version.
STATISTICS_SUFFIX = "" if STEP_VERSIONS["statistics"] == 1 else f"-{get_version_tag('statistics')}"
OUTPUT_NAMES = {
    "anchors": "anchors.safetensors",
    "sample": "crops",
    "embed": f"statistics{STATISTICS_SUFFIX}.safetensors",
    "probe": "counts.parquet",
    "count": "counts.parquet",
    "rank": "ranks.parquet",
    "agglomerate": "student.safetensors",
    "finetune": "counter.safetensors",
    "export": "model",
}
NO_TEACHERS: dict[str, Any] = {"crops": [], "statistics": [], "ranks": []}
COUNTER_SETTINGS = {"pattern", "seed", "fold", "student", "finetune"}


@dataclass(frozen=True)
class TrainingJob:
    """A job's `params` and `paths` as JSON, its input files by option, and its output. Keys omit the `paths`."""

    params: str
    paths: str
    inputs: dict[str, Any]
    output: str

    @property
    def key(self) -> str:
        """The name of the job's directory."""
        return Path(self.output).parent.name

    @cached_property
    def options(self) -> dict[str, Any]:
        """The values of the params and the paths, by name."""
        return {**json.loads(self.params), **json.loads(self.paths)}

    @property
    def manifest_job(self) -> JobSignature:
        """The key and version that the job's manifest must have."""
        return JobSignature(key=compute_digest(json.loads(self.params)), code=self.options["code"])


def _dump_json(values: dict[str, Any]) -> str:
    return json.dumps(to_jsonable_python(values))


class TrainingPlan:
    """The jobs of `train`, `compare`, `crossvalidate` and `validate`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.root = settings, Path(settings.results) / "training"
        self.simulations = self.root / "simulate" / get_version_tag("simulate_labels")
        self.simulated = {name: str(self.simulations / name / "labels.csv") for name in SIMULATED_LABEL_SETS}
        self.jobs: dict[str, TrainingJob] = {}
        self.fingerprints = FingerprintCache()
        self._compute_labels_key = cache(
            lambda path: None if self._is_simulated(path) else compute_labels_key(Path(path))
        )
        self._validate_case_splits = cache(validate_disjoint_splits)
        self.recipes: dict[str, Recipe] = {}
        self.compared: dict[str, list[str]] = {"compare": [], "crossvalidate": []}
        if settings.train.labels:
            self.recipes[settings.train.name] = settings.train
            for target, recipes in build_variant_recipes(settings).items():
                self.recipes |= recipes
                self.compared[target] = list(recipes)
        self.recipes = {name: resolve_recipe(recipe, settings) for name, recipe in self.recipes.items()}
        self.models = {name: self._add_model_jobs(recipe) for name, recipe in self.recipes.items()}

    def get_model_directory(self, name: str) -> Path:
        """Return the directory of the finished model `name`."""
        return Path(self.settings.results, "models", name)

    def list_trained_models(self) -> dict[str, SelectedModel]:
        """Return this run's models by name, for scoring with them."""
        return {
            name: SelectedModel(
                self.get_model_directory(name), [self.recipes[name].pattern or ""], job.key, awaits_training=True
            )
            for name, job in self.models.items()
        }

    def list_label_sheets(self) -> list[Path]:
        """Return the user's label sheets."""
        names = [*(labels.path for labels in self.settings.train.labels), *self.settings.evaluate.labels]
        return [Path(self._resolve_label_path(name)) for name in names]

    def _add_job(
        self,
        step: str,
        params: dict[str, Any],
        inputs: dict[str, Any],
        *,
        depends_on: object = None,
        paths: dict[str, Any] | None = None,
    ) -> TrainingJob:
        params_json = _dump_json(params | {"code": get_version_tag(step), "depends_on": depends_on})
        relative = json.dumps([json.loads(params_json), inputs]).replace(json.dumps(f"{self.root}/")[1:-1], "")
        key = compute_digest([step, relative])
        job = TrainingJob(
            params_json, _dump_json(paths or {}), inputs, str(self.root / step / key / OUTPUT_NAMES[step])
        )
        return self.jobs.setdefault(key, job)

    def _resolve_label_path(self, path: str) -> str:
        return self.simulated.get(path) or str((Path(self.settings.root, self.settings.data) / path).absolute())

    def _is_simulated(self, path: str) -> bool:
        return path in self.simulated.values()

    def _resolve_label_set(self, labels: LabelSet) -> LabelSet:
        return labels.model_copy(update={"path": self._resolve_label_path(labels.path)})

    def _list_simulated_inputs(self, paths: list[str]) -> list[str]:
        """Only simulated labels are inputs. Real ones are in the params, so that touching them trains nothing."""
        return [str(Path(path).parent) for path in paths if self._is_simulated(path)]

    def _list_images(self, name: str) -> list[Image]:
        """Return the images that `name`, a sheet, a directory or `cohort`, provides for training."""
        path = Path(self.settings.root, self.settings.data) / name
        if name == "cohort":
            rows = [
                row
                for source in self.settings.slides
                for row in cohort.list_rows(str(Path(self.settings.root, source)))
            ]
        elif not path.exists():
            raise InputError(f"There is nothing to sample at {path}. Does the setting `data` name the right folder?")
        elif path.suffix.lower() in TABLE_SUFFIXES:
            try:
                rows = read_table(path, required=["image"], optional=["mpp", "split"])
            except InputError:
                rows = cohort.list_rows(str(path))
        else:
            rows = cohort.list_rows(str(path))
        return [
            (
                str(row.get_path("image") or row.get_path("path")),
                row.parse_number("mpp", unit=cohort.MPP_UNIT_PATTERN) or self.settings.mpp,
            )
            for row in rows
            if row.get_text("split").casefold() in ("", "train")
        ]

    def _add_sample_job(self, recipe: Recipe) -> TrainingJob:
        sampling, labels = recipe.sample, [label_set.path for label_set in recipe.labels]
        probed = [label_set.path for label_set in recipe.labels if label_set.weight]
        if sampling.labels is not None:
            probed = [self._resolve_label_path(path) for path in sampling.labels]
        images = [image for name in sampling.images for image in self._list_images(name)]
        evaluated = [path for path in labels if not self._is_simulated(path)]
        sizes = {
            row.image.stat().st_size for path in evaluated for row in read_labels(Path(path)) if row.split != "train"
        }
        if not any(Path(image).is_file() and Path(image).stat().st_size in sizes for image, _ in images):
            evaluated = []  # Nothing can be a held-out image's copy, so the cache need not depend on the label sets.
        params = {"images": images, "labels": probed, "judged_on": evaluated, "sampling": sampling}
        fingerprints = [self.fingerprints.try_compute_content_hash(Path(image)) for image, _ in images]
        return self._add_job(
            "sample",
            params | {"classes": len(get_class_names(recipe.pattern))},
            {"simulated": self._list_simulated_inputs(probed)},
            depends_on=[fingerprints, [self._compute_labels_key(path) for path in probed + evaluated]],
        )

    def _add_teacher_jobs(
        self, teacher: Teacher, recipe: Recipe, crops: TrainingJob, anchors: TrainingJob
    ) -> tuple[TrainingJob, TrainingJob]:
        """Return the jobs that cache a teacher's tokens, and that count the crops with it."""
        params = {"teacher": teacher.model_copy(update={"terms": ""}), "sampling": recipe.sample, "network": None}
        if teacher.finetune:
            backbone = {"backbone": teacher.model, "options": teacher.options, "pretrained": bool(teacher.pretrained)}
            network = Student(**backbone, **recipe.student.model_dump(include={"mpp", "block_px", "logit_scale"}))
            tuning = recipe.model_copy(update={"student": network, "finetune": teacher.finetune, "seed": 0})
            inputs = {"crops": crops.output, "counter": self._add_finetune_job(tuning, anchors=anchors).output}
            tokens = self._add_job("embed", params | {"network": network}, inputs)
            counting = {"network": network, "input_px": teacher.input_px, "sampling": recipe.sample}
            return tokens, self._add_job("count", counting, inputs)
        directory = Path(teacher.model.removeprefix("local-dir:"))
        is_local = teacher.model.startswith("local-dir:") and directory.is_dir()
        weights = (
            [self.fingerprints.try_compute_content_hash(file) for file in sorted(directory.iterdir())]
            if is_local
            else None
        )
        tokens = self._add_job("embed", params, {"crops": crops.output, "counter": []}, depends_on=weights)
        inputs = {"crops": crops.output, "statistics": tokens.output, "anchors": anchors.output}
        return tokens, self._add_job("probe", {"schedule": recipe.probe}, inputs)

    def _add_agglomerate_job(self, recipe: Recipe) -> TrainingJob:
        # The teachers always count against the text prompts, whatever stage 2 tries.
        text = recipe.anchors.model_copy(update={"prompts": "text"})
        anchors = self._add_job("anchors", {"pattern": recipe.pattern, "settings": text}, {})
        crops, stage = self._add_sample_job(recipe), recipe.agglomerate
        names = [stage.only] if stage.only else list(recipe.teachers)
        teachers = [self._add_teacher_jobs(recipe.teachers[name], recipe, crops, anchors) for name in names]
        counts = {"counts": [count_job.output for _, count_job in teachers]}
        ranks = self._add_job("rank", {"teachers": names, "margin": recipe.rank.margin}, counts)
        inputs = {"crops": crops.output, "statistics": [tokens.output for tokens, _ in teachers], "ranks": ranks.output}
        encoder = recipe.student.model_dump(include={"backbone", "options", "pretrained", "block_px"})
        params = {"student": encoder, "stage": stage, "per": recipe.rank.per, "seed": recipe.seed}
        return self._add_job("agglomerate", params, inputs)

    def _add_finetune_job(
        self,
        recipe: Recipe,
        *,
        anchors: TrainingJob | None,
        start: TrainingJob | None = None,
        parent: Path | None = None,
        imitated: Path | None = None,
    ) -> TrainingJob:
        weighted = [labels for labels in recipe.labels if labels.weight]
        paths = [labels.path for labels in weighted]
        sets = [labels.model_dump(include={"path", "weight", "marks", "he"}) for labels in weighted]
        return self._add_job(
            "finetune",
            {"recipe": recipe.model_dump(include=COUNTER_SETTINGS) | {"labels": sets}},
            {"anchors": anchors.output if anchors else [], "start": start.output if start else []}
            | {"simulated": self._list_simulated_inputs(paths)},
            depends_on=[
                [self._compute_labels_key(path) for path in paths],
                [model and compute_model_hash(model) for model in (parent, imitated)],
            ],
            paths={"parent": parent, "imitated": imitated},
        )

    def _add_model_jobs(self, recipe: Recipe) -> TrainingJob:
        recipe = recipe.model_copy(update={"labels": [self._resolve_label_set(labels) for labels in recipe.labels]})
        real = [labels for labels in recipe.labels if not self._is_simulated(labels.path)]
        self._validate_case_splits(tuple(real), fold=recipe.fold)
        parent, anchors, student = find_base_model(recipe, self.settings), None, None
        if not parent:
            anchors = self._add_job("anchors", {"pattern": recipe.pattern, "settings": recipe.anchors}, {})
            if recipe.teachers and recipe.agglomerate.strategy != "none":
                student = self._add_agglomerate_job(recipe)
        imitated = find_imitated_model(recipe, self.settings)
        counter = self._add_finetune_job(recipe, anchors=anchors, start=student, parent=parent, imitated=imitated)
        names = {"start_from": parent and read_card(parent).name, "imitate": imitated and read_card(imitated).name}
        paths = [labels.path for labels in recipe.labels]
        export = self._add_job(
            "export",
            {"recipe": recipe.model_copy(update=names)},
            {
                "counter": counter.output,
                "anchors": counter.inputs["anchors"],
                "simulated": self._list_simulated_inputs(paths),
            },
            depends_on=[self._compute_labels_key(path) for path in paths],
            paths={"parent": parent, "imitated": imitated},
        )
        params: dict[str, Any] = {"labels": recipe.labels, "split": "val", "fold": recipe.fold, "by": []}
        params |= {"marker": self.settings.markers[recipe.marker or ""]}
        params |= {"code": get_version_tag("evaluate"), "depends_on": export.key}
        curves = [str(Path(job.output).with_name("curve.csv")) for job in (student, counter) if job]
        inputs = {"model": export.output, "curves": curves, **(student.inputs if student else NO_TEACHERS)}
        return TrainingJob(_dump_json(params), _dump_json({"parent": parent}), inputs, export.output)

    def count_shards(self, key: str) -> int:
        """Return the number of shards of the `embed` job `key`."""
        sampling = self.jobs[key].options["sampling"]
        return math.ceil(_count_groups(sampling) / sampling["shard_groups"])

    def count_crops(self, key: str) -> int:
        """Return the number of crops of the `embed` job `key`."""
        sampling: dict[str, int] = self.jobs[key].options["sampling"]
        return _count_groups(sampling) * sampling["crops"]

    def check_teacher_access(self, keys: set[str]) -> None:
        """Raise an `InputError` if the teacher of one of the `embed` jobs `keys` is gated."""
        for key in keys:
            from countihc.training.distil.access import validate_teacher_access

            validate_teacher_access(Teacher.model_validate(self.jobs[key].options["teacher"]))

    def make_validation_job(self) -> TrainingJob:
        """Return the job of the target `validate`, which evaluates a finished model."""
        settings, evaluation = self.settings, self.settings.evaluate
        if not evaluation.labels:
            raise InputError("Nothing to evaluate: set evaluate.labels.")
        marker = settings.marker and settings.resolve_marker_name(settings.marker)
        default_marker = settings.markers[marker or "ki67"]
        if not (name := settings.model or default_marker.model or default_marker.starter):
            raise InputError(f"The marker {marker} has no model: name the one to evaluate with --model.")
        model = find_model(name, root=settings.root)
        card, paths = read_card(model), [self._resolve_label_path(path) for path in evaluation.labels]
        if (
            marker_config := settings.markers.get(marker or card.marker)
        ) and marker_config.pattern not in card.patterns:
            raise InputError(
                f"The model {name} counts a {card.pattern} stain, and {marker} is a {marker_config.pattern} one."
            )
        params: dict[str, Any] = {
            "labels": [LabelSet(path=path) for path in paths],
            "split": evaluation.split,
            "by": evaluation.by,
        }
        depends_on = [compute_model_hash(model), [self._compute_labels_key(path) for path in paths]]
        params |= {"marker": marker_config, "code": get_version_tag("evaluate"), "depends_on": depends_on}
        return TrainingJob(
            _dump_json(params), _dump_json({"model": model}), {"simulated": self._list_simulated_inputs(paths)}, ""
        )


def _count_groups(sampling: dict[str, int]) -> int:
    return sampling["groups"] + sampling["probe_groups"] + sampling["val_groups"]
