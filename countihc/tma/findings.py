"""Reasons why the cores of a fitted grid may have the wrong names.

Records store the fields of these classes, and signatures their class names, so neither may change.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from countihc.tma.orientation import Orientation


@dataclass(frozen=True)
class OtherOrientation:
    """No orientation is provided, and another fits at least as well as `as_mapped`. `fitting` has the best first."""

    fitting: tuple[Orientation, ...]
    kind: Literal["other_orientation"] = "other_orientation"


@dataclass(frozen=True)
class UnclearOffset:
    """Lines are missing at an edge. The detected grid's top left may be any of `first_cores`, the best first."""

    first_cores: tuple[str, ...]
    kind: Literal["unclear_offset"] = "unclear_offset"


@dataclass(frozen=True)
class UnclearLines:
    """A gap may be a missing line, or a line of cores may be markers. `cores` counts the names that depend on it."""

    cores: int
    kind: Literal["unclear_lines"] = "unclear_lines"


@dataclass(frozen=True)
class Contradicted:
    """The provided orientation or first core fits far worse than `orientation` and `first_core` do."""

    orientation: Orientation
    first_core: str
    kind: Literal["contradicted"] = "contradicted"


@dataclass(frozen=True)
class FilledBlanks:
    """There are cores at positions that the map leaves blank."""

    places: tuple[str, ...]
    kind: Literal["filled_blanks"] = "filled_blanks"


@dataclass(frozen=True)
class UnmappedCores:
    """More cores lie off the grid, or beyond the map, than markers would explain."""

    unmapped: int
    found: int
    kind: Literal["unmapped_cores"] = "unmapped_cores"


@dataclass(frozen=True)
class OffGrid:
    """Several cores lie between the positions of the grid, so the lattice fit may be wrong."""

    cores: int
    kind: Literal["off_grid"] = "off_grid"


@dataclass(frozen=True)
class FewCores:
    """So few of the map's cores were detected that it may be the map of another array."""

    found: int
    mapped: int
    kind: Literal["few_cores"] = "few_cores"


@dataclass(frozen=True)
class UnpositionedScenes:
    """The file's scenes have no usable stage positions, so the grid shows their order in the file."""

    scene_count: int
    kind: Literal["unpositioned_scenes"] = "unpositioned_scenes"


GridFinding = Annotated[
    OtherOrientation
    | UnclearOffset
    | UnclearLines
    | Contradicted
    | FilledBlanks
    | UnmappedCores
    | OffGrid
    | FewCores
    | UnpositionedScenes,
    Field(discriminator="kind"),
]
