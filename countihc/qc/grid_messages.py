"""The message of each finding about a TMA's grid, which says what to set."""

from collections.abc import Sequence

from countihc.tma import findings

MAX_NAME_COUNT = 6
OR_ANNOTATE = "or outline the cores in QuPath."


def _format_names(names: Sequence[str], conjunction: str) -> str:
    displayed = list(names[:MAX_NAME_COUNT])
    if len(names) > MAX_NAME_COUNT:
        displayed.append("others")
    return f" {conjunction} ".join(filter(None, [", ".join(displayed[:-1]), displayed[-1]]))


def format_grid_finding(finding: findings.GridFinding) -> str:
    """Return the message of `finding`."""
    match finding:
        case findings.OtherOrientation(fitting):
            if "as_mapped" in fitting:
                problem = "The map's blank places do not show which way round the section lies"
            else:
                problem = "The section seems to be turned or flipped, since the cores fit the map better that way"
            return f"{problem}: look at the grid, and set `orientation` to {_format_names(fitting, 'or')}."
        case findings.UnclearOffset(first_cores):
            return (
                "Rows or columns may be lost at an edge of the array, and the map's blank places do not settle "
                "which: put any markers in the map, and set `first_core` to the map's name for the place where the top "
                "row and the left column in the image meet, even if it is empty. "
                f"It may be {_format_names(first_cores, 'or')}."
            )
        case findings.UnclearLines(cores):
            return (
                f"The names of {cores} cores depend on whether a gap is a lost row or column, or on whether some cores "
                "are markers: put every marker in the map, with an empty row or column for each gap between blocks "
                f"and `blank` for the cores of a lost row or column; or check the grid and accept it, {OR_ANNOTATE}"
            )
        case findings.Contradicted(orientation, first_core):
            return (
                "The cores contradict the `orientation` or `first_core` that was set, and fit the map far better with "
                f"{orientation} and {first_core}: correct that setting or the map, {OR_ANNOTATE}"
            )
        case findings.FilledBlanks(positions):
            return (
                f"There is a core at {_format_names(positions, 'and')}, where the map has none: check that `core_map` "
                f"is this array's, and write `control` or `unknown` in it for a core of no case, {OR_ANNOTATE}"
            )
        case findings.UnmappedCores(unmapped, detected):
            return (
                f"{unmapped} of the {detected} cores that were found have no place in the map: check that `core_map` "
                f"is this array's and add them to it, {OR_ANNOTATE}"
            )
        case findings.OffGrid(cores):
            return (
                f"{cores} cores lie between the places of the grid, so the section may be too distorted to name: "
                f"check the grid, and correct or accept it, {OR_ANNOTATE}"
            )
        case findings.UnpositionedScenes(scene_count):
            return (
                f"The file gives no usable stage positions for its {scene_count} scenes, so they are shown in the "
                "file's order, which may not be the map's: check the name of every core, and correct or accept the "
                "grid, or export the slide as one image."
            )
        case findings.FewCores(detected, mapped):
            return (
                f"Only {detected} of the map's {mapped} cores were found, which is too few to be sure of their "
                "names: check that `core_map` is this array's, and set both `orientation` and `first_core`, "
                f"{OR_ANNOTATE}"
            )
