"""Tracking the tissue of a TMA core (its site) across the orientations and renames that change its name."""

from countihc.review.edits import AnyCoreEdit, ExcludeCore, MoveCore, RenameCore

type Sites = dict[str, str] | None  # `SetOrientation.sites`. With None, each core's name is its site.
type Rename = tuple[RenameCore, Sites]  # A rename, and the sites under which it was made.


def _get_site(name: str, sites: Sites) -> str:
    return (sites or {}).get(name, name)


def _get_name(site: str, sites: Sites) -> str | None:
    """Return the name of `site`, or None if the map does not cover it in this orientation."""
    if sites is None:
        return None if site.startswith("@") else site
    return next((name for name, named_site in sites.items() if named_site == site), None)


def format_unnamed_site(x: float, y: float) -> str:
    """Return the site of a core at level-0 pixel (`x`, `y`) that has no name without a `SetOrientation`."""
    return f"@{x:.0f},{y:.0f}"


def _is_applicable(rename: Rename, sites: Sites) -> bool:
    """Return whether both names of `rename` have the same tissue under `sites` as when it was made."""
    edit, original_sites = rename
    return all(_get_site(name, sites) == _get_site(name, original_sites) for name in (edit.name, edit.new_name))


def _swap_name(name: str, renames: list[Rename], sites: Sites) -> str:
    """Return what `name` becomes through those `renames` that apply under `sites`."""
    for rename in renames:
        if _is_applicable(rename, sites):
            edit, _ = rename
            name = {edit.name: edit.new_name, edit.new_name: edit.name}.get(name, name)
    return name


def translate_core_edits(core_edits: dict[str, tuple[AnyCoreEdit, Sites]], *, sites: Sites) -> dict[str, AnyCoreEdit]:
    """Return `core_edits`, each made under its paired sites, with the names that their cores have under `sites`.

    A rename corrects the names of one orientation, so it is omitted under another. So is an edit of tissue that the map
    no longer covers.
    """
    translated, renames = dict[str, AnyCoreEdit](), list[Rename]()
    for event_id, (edit, original_sites) in core_edits.items():
        if isinstance(edit, RenameCore):
            renames.append((edit, original_sites))
            if _is_applicable(renames[-1], sites):
                translated[event_id] = edit
        elif original_sites == sites:
            translated[event_id] = edit
        else:
            site = _get_site(_swap_name(edit.name, renames[::-1], original_sites), original_sites)
            if name := _get_name(site, sites):
                translated[event_id] = edit.model_copy(update={"name": _swap_name(name, renames, sites)})
    return translated


def get_excluding_reviewers(core_edits: dict[str, AnyCoreEdit], *, reviewers: dict[str, str]) -> dict[str, str]:
    """Return who excluded each core, by its final name. `core_edits` and `reviewers` are keyed by event ID."""
    dropped_by: dict[str, str] = {}
    for event_id, edit in core_edits.items():
        match edit:
            case ExcludeCore(name=name):
                dropped_by[name] = reviewers[event_id]
            case MoveCore(name=name):
                dropped_by.pop(name, None)
            case RenameCore(name=name, new_name=new_name):
                name_swap = {name: new_name, new_name: name}
                dropped_by = {name_swap.get(core, core): reviewer for core, reviewer in dropped_by.items()}
    return dropped_by
