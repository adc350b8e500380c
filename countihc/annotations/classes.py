"""The region kind of an annotation's class or name. An ambiguous label is rejected, never scored as tumour."""

from countihc.annotations.features import Feature
from countihc.config.scoring import RegionRules
from countihc.errors import InputError
from countihc.io.tables.reader import normalize_name
from countihc.tma.map_cells import split_words

# Words that distinguish annotations without specifying their tissue.
NEUTRAL_WORDS = {
    *("roi", "aoi", "annotation", "region", "regions", "of", "interest", "area", "areas", "outline", "selection"),
    *("polygon", "rectangle", "ellipse", "box", "field", "hpf", "piece", "part", "section", "fragment", "level"),
    "hotspot",
    *("core", "biopsy", "block", "case", "sample", "slide", "half", "whole", "all", "main", "large", "small"),
    *("left", "right", "top", "bottom", "upper", "lower", "middle", "centre", "center", "first", "second", "third"),
}
# Words that do not change a tumour annotation's kind, as in `Tumor: Positive`.
TUMOUR_QUALIFIERS = {"positive", "negative", "invasive", "viable"}
CONTROL_QUALIFIERS = {"positive", "negative", "pos", "neg", "external", "on", "tissue", "tonsil"}
SYNONYMS = {
    **dict.fromkeys(("ignored", "exclude", "excluded", "exclusion", "exclusions"), "ignore"),
    **dict.fromkeys(("controls", "ctrl"), "control"),
    "necrotic": "necrosis",
}
# In the name of a tumour annotation, these contradict its class.
NOT_TUMOUR_WORDS = {"stroma", "normal", "benign", "dcis", "lcis", "tonsil", "fat", "artefact", "artifact", "non", "not"}
UNKNOWN_CLASS_HINT = "list it under regions.tumour, regions.exclude or regions.control"


def _tokenize_label(label: str) -> list[str]:
    """Return the words of `label`, without numbers, single letters and neutral words."""
    tokens = split_words(label)
    is_index = [len(token) == 1 and token.isascii() for token in tokens]
    significant_tokens = [
        token for token, skip in zip(tokens, is_index, strict=True) if not skip and token not in NEUTRAL_WORDS
    ]
    return [SYNONYMS.get(token, token) for token in significant_tokens]


class RegionClassifier:
    """Assigns each annotation of one file its kind: `tumour`, `control` or `excluded`."""

    def __init__(self, rules: RegionRules, file_name: str) -> None:
        self.file_name = file_name
        names_by_kind = {"tumour": rules.tumour, "control": rules.control, "excluded": [*rules.exclude, "Ignore"]}
        self._kinds_by_name = {normalize_name(name): kind for kind, names in names_by_kind.items() for name in names}

    def classify_label(self, label: str) -> str | None:
        """Return the kind of `label`, a class or name such as `Necrosis 2`, or None if it is unknown."""
        # Unlike QuPath's other starred classes, `Region*` marks an area to include, so it is not excluded.
        if label.endswith("*") and normalize_name(label) != "region":
            return "excluded"
        tokens = _tokenize_label(label)
        if kind := self._kinds_by_name.get(normalize_name(label)) or self._kinds_by_name.get("".join(tokens)):
            return kind
        for kind, qualifiers in (("tumour", TUMOUR_QUALIFIERS), ("control", CONTROL_QUALIFIERS)):
            if self._kinds_by_name.get("".join(token for token in tokens if token not in qualifiers)) == kind:
                return kind
        return None

    def classify_feature(self, feature: Feature) -> str | None:
        """Return the kind that the class, name or layer of `feature` specifies, or None if they specify none."""
        if feature.classes:
            kind: str | None = self._classify_classes(feature.classes)
        else:
            kind = self.classify_label(feature.name) or self.classify_label(feature.layer)
        if kind == "tumour" and self._contradicts_tumour(feature.name):
            raise InputError(
                f"{self.file_name} has an outline of tumour that is named {feature.name!r}: "
                "change its class or its name, so that they agree."
            )
        # A core's name is its grid position.
        if kind is None and feature.object_type != "tmaCore" and _tokenize_label(feature.name):
            raise InputError(
                f"{self.file_name} has an outline with no class and the name {feature.name!r}, which may not be "
                f"tumour: give it a class, or {UNKNOWN_CLASS_HINT}."
            )
        return kind

    def _classify_classes(self, classes: tuple[str, ...]) -> str:
        joined_kind = self._kinds_by_name.get(normalize_name("".join(classes)))
        kinds_by_class = {name: self.classify_label(name) for name in classes}
        for kind in ("excluded", "control"):
            if kind in (joined_kind, *kinds_by_class.values()):
                return kind
        unknown = [
            name for name, kind in kinds_by_class.items() if not kind and set(_tokenize_label(name)) - TUMOUR_QUALIFIERS
        ]
        if joined_kind or ("tumour" in kinds_by_class.values() and not unknown):
            return "tumour"
        raise InputError(
            f"{self.file_name} has the class {': '.join(classes)!r}, which is unknown: {UNKNOWN_CLASS_HINT}."
        )

    def _contradicts_tumour(self, name: str) -> bool:
        if kind := self.classify_label(name):
            return kind != "tumour"
        return any(
            token in NOT_TUMOUR_WORDS or self._kinds_by_name.get(token, "tumour") != "tumour"
            for token in _tokenize_label(name)
        )
