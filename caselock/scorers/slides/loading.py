"""Loading a result for each slide of a case, or the reason why the case goes to review or waits."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from caselock.errors import UnusableSlideError
from caselock.runtime.progress import create_progress_bar
from caselock.scorers.slides.files import SlideFile, SlideFinder, SlideNotReadyError

Case = Mapping[str, Any]
_SLIDE_UNAVAILABLE = "a slide is gone or has changed, and its features are not kept"


@dataclass
class CaseSlides[Product]:
    """A result for each slide of one case, or else its `failure` or what it is `waiting` for."""

    records: list[dict[str, str]] = field(default_factory=list)
    """For each slide its `sha256`, and the cache key of its `features`."""
    slides: list[Product] = field(default_factory=list)
    failure: str | None = None
    waiting: str | None = None

    @property
    def distinct(self) -> list[Product]:
        """The results without duplicates, in digest order, so that the listed order has no effect."""
        by_digest = {
            record["sha256"]: result for record, result in zip(self.records, self.slides, strict=True)
        }
        return [by_digest[digest] for digest in sorted(by_digest)]


@dataclass(frozen=True)
class SlideLoader[Product](ABC):
    """Resolves the slides of cases, and loads a cached result, such as features, for each."""

    finder: SlideFinder

    @abstractmethod
    def compute_missing(self, slides: Sequence[SlideFile]) -> None:
        """Compute and cache the results of those `slides` that have none."""

    @abstractmethod
    def get_result(self, slide: SlideFile) -> Product:
        """Return the result of `slide`, or raise `UnusableSlideError` or `SlideNotReadyError`."""

    @abstractmethod
    def get_cached(self, key: str) -> Product | None:
        """Return the cached result of `key`, or None."""

    def load_cases(self, cases: Sequence[Case]) -> Iterator[CaseSlides[Product]]:
        """Yield the slides of each of `cases`, after submitting all their jobs together."""
        resolved_cases = []
        with create_progress_bar(
            "cases", len(cases), enabled=self.finder.context.progress and len(cases) > 1
        ) as bar:
            for case in cases:
                resolved_cases.append(self._resolve_files(case))
                bar.update()
        self.compute_missing(
            [slide for resolved in resolved_cases if isinstance(resolved, list) for slide in resolved]
        )
        for resolved in resolved_cases:
            yield resolved if isinstance(resolved, CaseSlides) else self._load_results(resolved)

    def load_case(self, case: Case) -> CaseSlides[Product]:
        """Return the slides of `case`. They are loaded just after hashing, so from the page cache."""
        resolved = self._resolve_files(case)
        return resolved if isinstance(resolved, CaseSlides) else self._load_results(resolved)

    def load_recorded(self, case: Case) -> CaseSlides[Product]:
        """Load a past decision's slides by the digests in the `details` of `case`, cache first."""
        records = json.loads(case["details"])["slides"]
        cached_results = [
            self.get_cached(record["features"]) if "features" in record else None for record in records
        ]
        if cached_results and all(cached_results):
            return CaseSlides(records, list(filter(None, cached_results)))
        resolved = self._resolve_files(case)
        if isinstance(resolved, CaseSlides):
            return CaseSlides(waiting=_SLIDE_UNAVAILABLE) if records else resolved
        if [slide.sha256 for slide in resolved] != [record["sha256"] for record in records]:
            return CaseSlides(waiting=_SLIDE_UNAVAILABLE)
        return self._load_results(resolved)

    def find_unchanged_file(self, case: Case, index: int, sha256: str) -> SlideFile | None:
        """Return the slide at `index` of `case` if its digest is still `sha256`, or else None."""
        with suppress(SlideNotReadyError, UnusableSlideError):
            if (slide := self.finder.find_slide(case, index)).sha256 == sha256:
                return slide
        return None

    def _resolve_files(self, case: Case) -> list[SlideFile] | CaseSlides[Product]:
        try:
            return self.finder.find_all(case) or CaseSlides(failure="the case lists no slide")
        except SlideNotReadyError as cause:
            return CaseSlides(waiting=str(cause))
        except UnusableSlideError as cause:
            return CaseSlides(failure=str(cause))

    def _load_results(self, files: Sequence[SlideFile]) -> CaseSlides[Product]:
        records = [
            {"sha256": slide.sha256} | ({"features": slide.key} if slide.key else {}) for slide in files
        ]
        slides, failures = [], list[str | None]()
        for slide in files:
            try:
                slides.append(self.get_result(slide))
                failures.append(None)
            except SlideNotReadyError as cause:
                return CaseSlides(waiting=str(cause))
            except UnusableSlideError as cause:
                failures.append(str(cause))
        return (
            CaseSlides(records, failure=join_slide_reasons(failures))
            if any(failures)
            else CaseSlides(records, slides)
        )


def join_slide_reasons(causes: Sequence[str | None]) -> str | None:
    """Join `causes`, one or None for each slide, into one reason that numbers the slides."""
    if len(causes) == 1:
        return causes[0]
    return "; ".join(f"slide {number}: {cause}" for number, cause in enumerate(causes, 1) if cause) or None
