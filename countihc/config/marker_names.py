"""Aliases and antibody clones of the built-in markers."""

import re

from countihc.io.tables.reader import normalize_name

_KI67_PATTERN = "(m?ki67|mib1|309|sp6|mm1)+"
# Patterns of normalized aliases, by normalized marker. Aliases may be concatenated, as in `Ki-67 (MIB-1)`.
# PD-L1's clone SP142 is absent, since that assay is read on immune cells.
ALIAS_PATTERNS = {
    "ki67": _KI67_PATTERN,
    "ki67net": f"{_KI67_PATTERN}(net|nen)",
    "er": "(er|esr1|o?estrogen(receptor)?)+(alpha|α|a)?(sp1|6f11|1d5|ep1)?",
    "pr": "(pg?r|progesterone(receptor)?)+(1e2|636|1294)?",
    "pdl1": "(pdl1|cd274|b7h1|22c3|288|sp263)+",
    "her2": "(her2|neu|c?erbb2)+(4b5)?",
    "he": "hande|ha?ematoxylin(and)?eosin",
}


def resolve_marker_alias(alias: str) -> str:
    """Return the normalized name of the marker of which `alias` is an alias, or an empty string."""
    normalized = normalize_name(alias).removeprefix("anti").replace("clone", "")
    return next((marker for marker, pattern in ALIAS_PATTERNS.items() if re.fullmatch(pattern, normalized)), "")
