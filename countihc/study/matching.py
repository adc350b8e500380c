"""Matching a run's rows to the last run's slides, and to the directories of `review/slides/`."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from countihc.errors import DamagedError
from countihc.io.files import compute_digest, write_atomically, write_json
from countihc.io.output_directory import get_slide_directory
from countihc.records.slide_record import read_optional_record
from countihc.review.event_log import EventLog
from countihc.study.identity import SlideIdentity
from countihc.study.reviews import ReviewOwner, get_owner_path, list_review_directories, read_owner
from countihc.study.run_plan import RunPlan, SlideJob, compute_input_hash


@dataclass(frozen=True)
class KnownSlide:
    """A slide that has, or was assigned, a review directory; with its request if it was in the last run."""

    directory_name: str
    owner: ReviewOwner
    request: SlideJob | None = None


@dataclass
class Match:
    """A row's review directory, and what it inherits."""

    directory_name: str
    known: KnownSlide | None = None
    copied_from: KnownSlide | None = None  # The slide that this new row duplicates, and whose review it starts with.
    predecessors: list[str] = field(default_factory=list)


def make_slide_owner(slide: SlideIdentity) -> ReviewOwner:
    """Return the owner of the review directory of `slide`."""
    return ReviewOwner(
        slide_id=slide.entry.slide_id,
        marker=slide.entry.marker,
        fingerprint=slide.fingerprint,
        content_hash=slide.content_hash,
        variant=slide.variant,
    )


def make_job_owner(request: SlideJob) -> ReviewOwner:
    """Return the owner of the review directory of `request`."""
    slide = SlideIdentity(request.entry, request.params["score"]["hashes"], request.fingerprint, request.content_hash)
    return make_slide_owner(slide).model_copy(update={"predecessors": request.predecessors})


# For the rows of one file and marker, the most specific first.
MATCH_KEYS: tuple[Callable[[ReviewOwner], object], ...] = (
    lambda owner: (owner.slide_id, owner.variant),
    lambda owner: owner.variant,
    lambda owner: owner.slide_id,
)


def _match_group(rows: dict[str, ReviewOwner], candidates: list[KnownSlide]) -> dict[str, KnownSlide]:
    """Return the candidate of each of the `rows`, by slug, that has one. All are of one file and marker."""
    matches: dict[str, KnownSlide] = {}
    available = {candidate.directory_name: candidate for candidate in candidates}
    for get_key in MATCH_KEYS:
        by_key = defaultdict(list)
        for candidate in reversed(available.values()):
            by_key[get_key(candidate.owner)].append(candidate)
        for slug, row in rows.items():
            if slug not in matches and by_key[get_key(row)]:
                matches[slug] = available.pop(by_key[get_key(row)].pop().directory_name)
    unmatched_slugs = [slug for slug in rows if slug not in matches]
    if len(unmatched_slugs) == len(available) == 1:
        matches[unmatched_slugs[0]] = available.popitem()[1]
    return matches


class ReviewMatcher:
    """Gives each row the review of its content and marker."""

    def __init__(self, results: Path, last_run: RunPlan | None) -> None:
        self.results, self.directory_names = results, list_review_directories(results)
        self.stored_owners = {name: owner for name in self.directory_names if (owner := read_owner(results, name))}
        self.known: dict[str, KnownSlide] = {}
        for request in last_run.slides.values() if last_run else ():
            name, owner = request.review_name, make_job_owner(request)
            stored = self.stored_owners.get(name, owner)
            if (stored.fingerprint, stored.marker) == (owner.fingerprint, owner.marker):
                self.known[name] = KnownSlide(name, owner, request)
        for name, owner in sorted(self.stored_owners.items()):
            self.known.setdefault(name, KnownSlide(name, owner))

    def _adopt_directories(self, slides: list[SlideIdentity]) -> None:
        """Find the owner of each directory that names none, by its name and by the file that it was made on."""
        slides_by_slug = {slide.entry.slug: slide for slide in slides}
        slides_by_basis = {compute_input_hash(slide.fingerprint, slide.hashes): slide for slide in slides}
        for name in sorted(self.directory_names - self.known.keys()):
            bases = []
            with suppress(DamagedError):
                bases = [action.basis for action in reversed(EventLog(self.results, name).read_events())]
            slide, record = (
                slides_by_slug.get(name),
                read_optional_record(get_slide_directory(self.results, name), "tile"),
            )
            was_counted_here = slide and record and record.fingerprint == slide.fingerprint
            if not (slide and (was_counted_here or compute_input_hash(slide.fingerprint, slide.hashes) in bases)):
                slide = next((slides_by_basis[basis] for basis in bases if basis in slides_by_basis), None)
            if slide:
                owner = make_slide_owner(slide)
                is_named = slide.entry.slug == name
                self.known[name] = KnownSlide(name, owner if is_named else owner.model_copy(update={"slide_id": name}))

    def _choose_name(self, slide: SlideIdentity) -> str:
        """Return a directory name that no other slide has, or had in the last run, which a viewer may still show."""
        slug = slide.entry.slug
        names = (
            f"{slug}.{compute_digest([slide.fingerprint, slide.entry.marker, n])[:6]}" if n else slug for n in count()
        )
        return next(name for name in names if name not in self.known and name not in self.directory_names)

    def match_slides(self, slides: list[SlideIdentity]) -> dict[str, Match]:
        """Return the match of each of the `slides`, by slug."""
        self._adopt_directories(slides)
        rows: dict[tuple[str, str], dict[str, ReviewOwner]] = defaultdict(dict)
        candidates = defaultdict(list)
        # A file that has never been read has no content, so only its ID identifies it.
        for slide in slides:
            rows[slide.fingerprint or slide.entry.slide_id, slide.entry.marker][slide.entry.slug] = make_slide_owner(
                slide
            )
        for candidate in self.known.values():
            owner = candidate.owner
            candidates[owner.fingerprint or owner.slide_id, owner.marker].append(candidate)
        matched = {slug: known for key in rows for slug, known in _match_group(rows[key], candidates[key]).items()}
        unclaimed = self.directory_names - {known.directory_name for known in matched.values()}
        unclaimed_by_id = defaultdict(list)
        for name in sorted(unclaimed):
            unclaimed_by_id[self.known[name].owner.slide_id if name in self.known else name].append(name)
        originals = {
            (known.owner.fingerprint, known.owner.marker, known.owner.variant): known
            for known in reversed(matched.values())
            if known.directory_name in self.directory_names
        }
        matches = {}
        for slide in slides:
            entry, known = slide.entry, matched.get(slide.entry.slug)
            original = None if known else originals.get((slide.fingerprint, entry.marker, slide.variant))
            inherited = set(known.owner.predecessors if known else ()) & unclaimed
            predecessors = sorted(inherited.union(unclaimed_by_id[entry.slide_id]))
            name = known.directory_name if known else self._choose_name(slide)
            matches[entry.slug] = Match(name, known, original, predecessors)
        return matches

    def list_unmatched_directories(self, requests: list[SlideJob]) -> list[str]:
        """Return the names of the directories that hold actions, and belong to none of the `requests`."""
        names = self.directory_names - {request.review_name for request in requests}
        return [name for name in sorted(names) if EventLog(self.results, name).list_ids()]

    def write_owners(self, requests: list[SlideJob], signed_finding_keys: dict[str, list[str]]) -> None:
        """Store the owner of each directory that exists. `signed_finding_keys` are those of 0.7.0's signatures."""
        owners = {name: known.owner for name, known in self.known.items()}
        owners |= {request.review_name: make_job_owner(request) for request in requests}
        for name in list_review_directories(self.results) & owners.keys():
            stored = self.stored_owners.get(name) or read_owner(self.results, name)
            finding_keys = (
                signed_finding_keys.get(name)
                if not stored or stored.signed_finding_keys is None
                else stored.signed_finding_keys
            )
            if (owner := owners[name].model_copy(update={"signed_finding_keys": finding_keys})) != stored:
                write_json(get_owner_path(self.results, name), owner.model_dump(mode="json"))

    def copy_directory(self, source_name: str, target_name: str) -> None:
        """Start the review directory `target_name` with the actions of `source_name`."""
        source, target = (EventLog(self.results, name).directory for name in (source_name, target_name))
        with write_atomically(target) as temporary_path:
            shutil.copytree(source, temporary_path)
