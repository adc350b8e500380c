"""The reasons that follow from a slide's inputs and stored results, and not from a measurement."""

from dataclasses import dataclass

from countihc.qc.base import OR_ACCEPT, QcFinding, StatusReason


@dataclass(frozen=True)
class StepFailure(StatusReason):
    """A step failed with `error_message`."""

    error_message: str

    def format_message(self) -> str:
        return self.error_message


@dataclass(frozen=True)
class TooFewCells(StatusReason):
    """`cell_count` is below the `min_cell_count` that a score needs."""

    cell_count: int
    min_cell_count: int

    def format_message(self) -> str:
        return (
            f"Only {self.cell_count} cells were counted, and a score needs {self.min_cell_count}: check `mpp`, or "
            "score more tissue."
        )


@dataclass(frozen=True)
class StaleCounts(QcFinding):
    """The stored counts are of other inputs, and a file that a recount needs is unavailable."""

    key = "OutOfDate"

    error_message: str

    def format_message(self) -> str:
        return (
            f"{self.error_message} Its counts are kept, but are of another file, model, setting or release: bring the "
            f"file back, {OR_ACCEPT}"
        )


@dataclass(frozen=True)
class MultiSceneAnnotations(QcFinding):
    """The file has several scenes, and its annotations do not specify one."""

    key = "OutlinesOnScenes"

    scene_count: int

    def format_message(self) -> str:
        return (
            f"The file has {self.scene_count} scenes, and its outlines were taken to be drawn on the first: check that "
            "in `countihc view` and accept the slide, or export the scene as a file of its own."
        )


@dataclass(frozen=True)
class UnvalidatedFallbackModel(QcFinding):
    """`model` is a fallback that the user did not choose, and is not validated for `marker`."""

    key = "UnvalidatedStarter"

    marker: str
    model: str

    def format_message(self) -> str:
        return (
            f"The model `{self.model}` is not validated for {self.marker}: validate it on your own scores with "
            f"`countihc calibrate`, choose it in the sheet's `model` column (for every slide, with --model), "
            f"{OR_ACCEPT}"
        )


@dataclass(frozen=True)
class OverlappingRows(StatusReason):
    """The rows of a case with these `slide_ids` score overlapping parts of one file."""

    slide_ids: list[str]

    def format_message(self) -> str:
        return (
            f"{' and '.join(self.slide_ids)} score overlapping parts of one file, so some cells would count twice: "
            "put their outlines in one `regions` file, or reject one of them."
        )


@dataclass(frozen=True)
class NoReference(StatusReason):
    """A slide has no reference to calibrate against."""

    def format_message(self) -> str:
        return "It has no reference score, and no points marked as positive or negative."


@dataclass(frozen=True)
class MultiplePatients(StatusReason):
    """A TMA has no single reference score to calibrate against."""

    def format_message(self) -> str:
        return (
            "It is a tissue microarray, and one reference score cannot stand for its patients: give each case a "
            "row of its own, with its cores' outlines in `regions` and `core_map` set to no."
        )
