"""The status and score of each case, pooled from its slides and TMA cores."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import shapely

from countihc.annotations.features import make_valid_area
from countihc.cohort.sample_sheet import SampleSheetRow
from countihc.qc import findings
from countihc.records.slide_record import Counts, Hotspot
from countihc.scoring.results import Outcome, SlideResult

POOLED_STATUSES = ("ok", "too_few_cells")
# These flags describe a slide's own score, or other patients' cores. Any other flag of a slide applies to its case.
SLIDE_ONLY_FLAGS = {"few_cells", "near_cut_off", "ultralow", "pooled_cores", "doubtful_cores"}
OVERLAP_TOLERANCE = 0.02  # A record's outlines are simplified, so those that only touch may overlap by this fraction.


@dataclass(frozen=True)
class CoreSummary:
    """A case's TMA cores: how many there are, were pooled and were lost, and the spread of the pooled ones."""

    cores: int
    cores_used: int
    cores_lost: int
    core_score_min: float | None
    core_score_max: float | None
    core_score_sd: float | None


@dataclass(frozen=True)
class CasePart:
    """A slide of a case, or the core `core_name` on a slide."""

    slide: SlideResult
    outcome: Outcome
    hotspot: Hotspot | None = None
    core_name: str | None = None

    @property
    def name(self) -> str:
        """The slide's ID, with the core's name."""
        return " ".join(filter(None, (self.slide.request.entry.slide_id, self.core_name)))

    @property
    def is_usable(self) -> bool:
        """Whether the part has counts that no finding or decision withholds."""
        return self.outcome.status in POOLED_STATUSES

    @cached_property
    def area(self) -> shapely.Geometry:
        """What the part's outlines select of its file, in level-0 pixels."""
        scored, image = self.slide.record.scored, self.slide.record.image
        assert scored and image
        shapes = defaultdict(list)
        for name, kind, text in scored.outlines:
            if kind != "core" or self.core_name in (None, name):
                shapes[kind].append(make_valid_area(shapely.from_wkt(text)))
        area = shapely.box(0, 0, image.width, image.height)
        for kind in shapes.keys() & {"tumour", "core"}:
            area &= shapely.union_all(shapes[kind])
        return area - shapely.union_all([*shapes["excluded"], *shapes["control"]])

    def compute_covered_fraction(self, other: CasePart) -> float:
        """Return the fraction of this part's area that `other`, a part of the same file, scores too."""
        return float((self.area & other.area).area / self.area.area) if self.area.area else 1


def _find_case_hotspot(parts: list[CasePart], *, cell_count: int) -> Hotspot | None:
    """Return the hottest of the slides' hotspots, and of a pool of the hottest fields that are too small for one."""
    candidates = [part.hotspot for part in parts if part.hotspot]
    fields = [counts for part in parts if (counts := part.outcome.counts) and 0 < counts.cells < cell_count]
    positive = pooled = 0
    for counts in sorted(fields, key=lambda counts: -(counts.score or 0)):
        positive, pooled = positive + counts.positive, pooled + counts.cells
        if pooled >= cell_count:
            candidates.append(Hotspot(x=0, y=0, radius=0, positive=positive, cells=pooled))
            break
    return max(candidates, key=lambda spot: spot.score, default=None)


def _rank_validation(slide: SlideResult) -> tuple[bool, bool, float]:
    return slide.validation.stain, slide.validation.marker, -(slide.validation.index_error or 0)


def _group_by_file(parts: list[CasePart]) -> list[list[CasePart]]:
    """Return each group of several usable `parts` that lie in one file."""
    groups = defaultdict(list)
    for part in parts:
        if part.is_usable:
            groups[part.slide.record.fingerprint].append(part)
    return [group for group in groups.values() if len(group) > 1]


@dataclass(frozen=True)
class CaseResult:
    """A case and marker, with a part for each of its slides and cores."""

    case_id: str
    marker: str
    parts: list[CasePart]

    @cached_property
    def distinct_parts(self) -> list[CasePart]:
        """The parts, less those whose cells another part of the same file holds too."""
        repeated = set()
        for group in _group_by_file(self.parts):
            retained: list[CasePart] = []
            for part in sorted(group, key=lambda part: -part.area.area):
                if any(part.compute_covered_fraction(other) > 1 - OVERLAP_TOLERANCE for other in retained):
                    repeated.add(part.name)
                else:
                    retained.append(part)
        return [part for part in self.parts if part.name not in repeated]

    @cached_property
    def blocking_reasons(self) -> list[findings.StatusReason]:
        """The reasons that hold the case for review."""
        reasons: list[findings.StatusReason] = []
        held_parts = [part for part in self.parts if part.outcome.status == "needs_review"]
        if held_parts and len(self.parts) > 1:
            reasons.append(findings.UnreviewedParts([part.name for part in held_parts]))
        reasons += held_parts[0].outcome.reasons if held_parts else []
        for group in _group_by_file(self.distinct_parts):
            for first, second in combinations(sorted(group, key=lambda part: part.area.area), 2):
                if first.slide is not second.slide and first.compute_covered_fraction(second) > OVERLAP_TOLERANCE:
                    reasons.append(findings.OverlappingRows([first.name, second.name]))
        return reasons

    @cached_property
    def pooled_parts(self) -> list[CasePart]:
        """The parts whose counts make the case's."""
        return [] if self.blocking_reasons else [part for part in self.distinct_parts if part.is_usable]

    @cached_property
    def _least_validated_slide(self) -> SlideResult:
        return min((part.slide for part in self.pooled_parts or self.parts), key=_rank_validation)

    @property
    def is_validated(self) -> bool:
        """Whether every pooled slide is validated."""
        return self._least_validated_slide.validation.marker

    @property
    def entries(self) -> list[SampleSheetRow]:
        """The sheet's row for each part."""
        return [part.slide.request.entry for part in self.parts]

    @property
    def corrections(self) -> list[str]:
        """What reviewers have changed in the case's slides."""
        return list(dict.fromkeys(kind for part in self.parts for kind in part.slide.corrections))

    def _get_core_score(self, core: CasePart) -> float | None:
        """A core that is too small for a score of its own is pooled, so it belongs in the range."""
        counts = core.outcome.counts
        return counts.score if counts and core.slide.marker.pattern != "he" else None

    @cached_property
    def cores(self) -> CoreSummary | None:
        """The summary of the case's TMA cores, if it has any."""
        if not (cores := [part for part in self.parts if part.core_name]):
            return None
        pooled = [part for part in self.pooled_parts if part.core_name]
        scores = [score for core in pooled if (score := self._get_core_score(core)) is not None]
        return CoreSummary(
            cores=len(cores),
            cores_used=len(pooled),
            cores_lost=sum(not core.is_usable and core.outcome.status != "needs_review" for core in cores),
            core_score_min=min(scores, default=None),
            core_score_max=max(scores, default=None),
            core_score_sd=statistics.stdev(scores) if len(scores) > 1 else None,
        )

    def _list_slide_flags(self) -> list[str]:
        """Return the flags of the case's slides that apply to it. A rejected slide's do not."""
        slides = [part.slide for part in self.parts if part.outcome.status != "rejected"]
        return [flag for slide in slides for flag in slide.outcome.score.flags if flag not in SLIDE_ONLY_FLAGS]

    def _list_flags(self) -> list[str]:
        pooled = self.pooled_parts
        methods = {(scored.population, scored.threshold) for part in pooled if (scored := part.slide.record.scored)}
        is_partial = len(pooled) < len(self.distinct_parts)
        conditions = {
            "incomplete": is_partial and (pooled or (self.cores and self.cores.cores_lost)),
            "mixed_settings": len(methods) > 1,
            "corrected": self.corrections,
            "repeated_file": len(self.distinct_parts) < len(self.parts),
        }
        flags = [flag for flag, is_raised in conditions.items() if is_raised]
        return list(dict.fromkeys(flags + self._list_slide_flags()))

    @cached_property
    def outcome(self) -> Outcome:
        """The case's status, pooled counts and score."""
        if pooled := self.pooled_parts:
            slide = self._least_validated_slide
            counts = Counts.from_parts([part.outcome.counts for part in pooled if part.outcome.counts])
            outcome = slide.score_counts(counts, _find_case_hotspot(pooled, cell_count=slide.scoring.hotspot_cells))
        elif self.blocking_reasons:
            outcome = Outcome("needs_review", self.blocking_reasons)
        else:
            outcome = Outcome(self.parts[0].outcome.status, self.parts[0].outcome.reasons)
        return outcome.with_flags(self._list_flags())


def group_cases(slides: list[SlideResult]) -> list[CaseResult]:
    """Group `slides` by case and marker. A TMA with a core map gives its cores in place of itself."""
    parts: dict[tuple[str, str], list[CasePart]] = defaultdict(list)
    for slide in slides:
        entry, scored = slide.request.entry, slide.record.scored
        if slide.has_map:
            for core in slide.regions:
                if core.region.kind == "core" and core.case_id:
                    part = CasePart(slide, core.outcome, core_name=core.region.region_id)
                    parts[core.case_id, entry.marker].append(part)
        else:
            hotspot = scored.hotspot if scored else None
            parts[entry.case_id, entry.marker].append(CasePart(slide, slide.outcome, hotspot))
    return [CaseResult(case_id, marker, case_parts) for (case_id, marker), case_parts in parts.items()]
