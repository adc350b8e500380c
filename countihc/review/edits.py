"""The edits that a reviewer can make. Shapes are well-known text, and all coordinates are level-0 pixels."""

import operator
from collections.abc import Sized
from typing import Annotated, Literal, Self

import shapely
from pydantic import AfterValidator, ConfigDict, Field, model_validator

from countihc.annotations.features import MAX_COORDINATE_PX
from countihc.config.scoring import Density, Population, Probability
from countihc.io.manifest import Stored
from countihc.tma.orientation import Orientation

MAX_SHAPE_CHARACTERS = 5_000_000


def _validate_shape(wkt: str) -> str:
    shape = shapely.from_wkt(wkt, on_invalid="ignore")
    if not isinstance(shape, shapely.Polygon | shapely.MultiPolygon) or not shape.convex_hull.area > 0:
        raise ValueError("the outline encloses nothing")
    if not (abs(shapely.get_coordinates(shape)) < MAX_COORDINATE_PX).all():
        raise ValueError("a coordinate is not a number of pixels")
    return wkt


Shape = Annotated[str, Field(max_length=MAX_SHAPE_CHARACTERS), AfterValidator(_validate_shape)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Coordinate = Annotated[float, Field(ge=0, lt=MAX_COORDINATE_PX)]
CellClass = Literal["positive", "negative", "other"]  # The first two are counted. In H&E, `negative` is any nucleus.


class Edit(Stored):
    """The base class of edits. A subclass's `kind` is its discriminator in stored JSON.

    Signatures depend on a digest of these fields, so a field that release 0.7.0 lacked is omitted while it is empty.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SettingOverrides(Edit):
    """A reviewer's overrides of the run's settings. None keeps the run's value."""

    threshold: Density | None = None
    tumour_threshold: Probability | None = None
    population: Population | None = None
    is_tma: Literal[False] | None = None


class Choose(Edit):
    """Set one of the `SettingOverrides`, for a slide or for all slides of a `marker`.

    A marker's override is made from one slide, which then had `slide_action_count` events. While it is active, it
    `replaces` the events with these IDs, which are that slide's overrides of the same setting.
    """

    kind: Literal["choose"] = "choose"
    setting: Literal["threshold", "tumour_threshold", "population", "is_tma"]
    value: bool | float | str | None
    marker: Name | None = None
    replaces: list[Name] = Field([], exclude_if=operator.not_)
    slide_action_count: int | None = Field(None, exclude_if=lambda count: count is None)

    @model_validator(mode="after")
    def _validate_value(self) -> Self:
        SettingOverrides.model_validate({self.setting: self.value}, strict=True)
        return self


class SetAnnotation(Edit):
    """Create the annotation `name` if it `is_new`, or else replace it."""

    kind: Literal["draw"] = "draw"
    name: Name
    meaning: Literal["tumour", "excluded", "control"]
    shape: Shape
    is_new: bool = False


class DeleteAnnotation(Edit):
    """Delete the annotation or fully checked area `name`."""

    kind: Literal["erase"] = "erase"
    name: Name


class CoreEdit(Edit):
    """An edit of the TMA core `name`, whose `centre` then was at (x, y). Release 0.7.0 stored no `centre`."""

    name: Name
    centre: tuple[float, float] | None = Field(None, exclude_if=operator.not_)


class MoveCore(CoreEdit):
    """Move a TMA core, detected or missing, to (`x`, `y`)."""

    kind: Literal["move_core"] = "move_core"
    x: Coordinate
    y: Coordinate


class DropCore(CoreEdit):
    """Exclude a TMA core, which then counts as missing."""

    kind: Literal["drop_core"] = "drop_core"


class RenameCore(CoreEdit):
    """Rename a TMA core to `new_name`, which changes its case. A core that has `new_name` gets `name`."""

    kind: Literal["rename_core"] = "rename_core"
    new_name: Name


class LegacySetOrientation(Edit):
    """Release 0.7.0's form of `SetOrientation`, which discards all earlier core edits."""

    kind: Literal["turn_map"] = "turn_map"
    orientation: Orientation
    first_core: Name | None = None


class MapOrientation(Edit):
    """The orientation of a TMA's core map in the image. A value that is None is inferred from the map."""

    orientation: Orientation | None = None
    first_core: Name | None = None


class SetOrientation(MapOrientation):
    """Override a core map's orientation or first core. With neither, the sample sheet's values apply again.

    `sites` maps each core name to its tissue, identified by its name without any `SetOrientation`, or else by its
    coordinates. Core edits follow their site from one orientation to another.
    """

    kind: Literal["orient_map"] = "orient_map"
    sites: dict[str, str]


class RelabelCells(Edit):
    """Set the class of every nucleus in `shape` to `to`, or remove them."""

    kind: Literal["mark_cells"] = "mark_cells"
    shape: Shape
    to: CellClass | Literal["removed"]


class ReplaceCells(Edit):
    """Replace the nuclei in `shape` with the stored ones, for any model and threshold.

    `shape` is a small disc around one cell. With a `name`, the edit is release 0.7.0's form of `FreezeArea`.
    """

    kind: Literal["place_cells"] = "place_cells"
    shape: Shape
    name: Name | None = None
    x: list[Coordinate] = []
    y: list[Coordinate] = []
    classes: list[CellClass] = []
    measures: dict[str, list[float]] = {}
    is_added: bool = Field(False, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if len({len(self.x), len(self.y), len(self.classes), *map(len, self.measures.values())}) > 1:
            raise ValueError("the cells' columns differ in length")
        return self


class FreezeArea(Edit):
    """Mark `shape` as fully checked, and keep its detected nuclei for any later model or threshold.

    The nuclei are stored without any `AnyCellEdit`, so those apply afterwards and can still be undone. `is_tumour` is
    the classification at the tumour threshold, whichever population is counted.
    """

    kind: Literal["freeze_area"] = "freeze_area"
    name: Name
    shape: Shape
    x: list[Coordinate]
    y: list[Coordinate]
    is_positive: list[bool]
    is_tumour: list[bool]
    tumour_probabilities: list[float]
    measures: dict[str, list[float]]

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        columns: list[Sized] = [self.x, self.y, self.is_positive, self.is_tumour, self.tumour_probabilities]
        columns += self.measures.values()
        if len(set(map(len, columns))) > 1:
            raise ValueError("the nuclei's columns differ in length")
        return self


class KeepCorrections(Edit):
    """Carry over the corrections made on another version of the slide's file, annotations or core map."""

    kind: Literal["keep_corrections"] = "keep_corrections"


class Decide(Edit):
    """Accept or reject the result with this `code`.

    `doubts` has the keys of its QC findings, or None if release 0.7.0 stored the edit.
    """

    kind: Literal["decide"] = "decide"
    verdict: Literal["accept", "reject"]
    note: str = Field("", max_length=10_000)
    code: Name
    doubts: list[Name] | None = None


class Undo(Edit):
    """Revert the event with the ID `target`, which may itself be an undo, and its later `dependents`."""

    kind: Literal["undo"] = "undo"
    target: Name
    dependents: list[Name] = Field([], exclude_if=operator.not_)


type CoreChange = MoveCore | DropCore | RenameCore
type AnyCellEdit = RelabelCells | ReplaceCells
type Correction = (
    SetAnnotation | DeleteAnnotation | LegacySetOrientation | SetOrientation | CoreChange | AnyCellEdit | FreezeArea
)
AnyEdit = Annotated[Choose | Correction | KeepCorrections | Decide | Undo, Field(discriminator="kind")]


class Action(Stored):
    """An edit with its author and time. `basis` is the hash of the slide's file, annotations and core map."""

    id: str
    reviewer: Name
    time: str
    basis: str
    change: AnyEdit
