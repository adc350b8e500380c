"""The reasons that concern a TMA's cores. `tma` makes the checks of the grid."""

from dataclasses import dataclass

from countihc.qc.base import QcFinding, StatusReason
from countihc.qc.grid_messages import format_grid_finding
from countihc.tma.findings import GridFinding

# By a grid finding's `kind`. They are stored in signatures, so they must never change.
GRID_FINDING_KEYS = {
    "other_orientation": "OtherOrientation",
    "unclear_offset": "UnclearOffset",
    "unclear_lines": "UnclearLines",
    "contradicted": "Contradicted",
    "filled_blanks": "FilledBlanks",
    "unmapped_cores": "UnmappedCores",
    "off_grid": "OffGrid",
    "few_cores": "FewCores",
    "unpositioned_scenes": "UnpositionedScenes",
}


@dataclass(frozen=True)
class MissingCore(StatusReason):
    """A core was not detected, or is marked as missing."""

    def format_message(self) -> str:
        return "The core is lost, marked as missing, or ignored."


@dataclass(frozen=True)
class NoCoreMap(QcFinding):
    """The slide has `core_count` cores, and no map gives their cases. `template_path` is an empty map to fill in."""

    key = "NoCoreMap"

    core_count: int
    template_path: str | None

    def format_message(self) -> str:
        path = self.template_path
        advice = f"fill in {path} in the results folder, with any lost cores" if path else "write one"
        return (
            f"The slide is a tissue microarray of {self.core_count} cores, and no map gives their cases: {advice}, and "
            "name it in the sheet's `core_map` column. If all the tissue is one patient's, set `core_map` to no."
        )


@dataclass(frozen=True)
class UncertainGrid(QcFinding):
    """The cores may be assigned to the wrong grid positions."""

    key = "DoubtfulGrid"

    grid_finding: GridFinding

    def get_keys(self) -> list[str]:
        return [f"{self.key}:{GRID_FINDING_KEYS[self.grid_finding.kind]}"]

    def format_message(self) -> str:
        return f"{format_grid_finding(self.grid_finding)} `countihc view` shows the grid, and can correct or accept it."


@dataclass(frozen=True)
class UncertainCores(QcFinding):
    """The counts of the cores with these `names` have findings."""

    key = "DoubtfulCores"

    names: list[str]

    def get_keys(self) -> list[str]:
        return [f"{self.key}:{name}" for name in self.names]

    def format_message(self) -> str:
        return f"The counts of these cores are in doubt: {', '.join(self.names)}."
