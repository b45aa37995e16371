"""Running a job for each slide, locally or on a cluster, with retries. Only this process writes the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from caselock.errors import CaselockError, UnusableSlideError
from caselock.runtime.isolation import ReaderKilledError
from caselock.runtime.progress import create_progress_bar
from caselock.runtime.step_logging import log_event, log_step
from caselock.scorers.protocol import Context
from caselock.scorers.slides.files import SlideFile, SlideNotReadyError

MAX_ATTEMPTS = 5


@dataclass(frozen=True)
class TransientFailure:
    """An unexpected exception, recorded by its type alone because its message may name a file."""

    kind: str


def _run_catching_errors[Product](
    function: Callable[[Any], Product], job: object
) -> Product | CaselockError | TransientFailure:
    """Return errors as values, because an exception raised on a worker would be logged there."""
    try:
        return function(job)
    except ReaderKilledError:
        return TransientFailure("its reader was killed")
    except CaselockError as error:
        return type(error)(str(error))
    except Exception as error:
        return TransientFailure(type(error).__name__)


class ResultStore[Product](Protocol):
    """A cache of results by key."""

    def __contains__(self, key: str) -> bool: ...

    def get(self, key: str) -> Product | None:
        """Return the result of `key`, or None."""

    def put(self, key: str, product: Product, /) -> None:
        """Store a result under `key`."""


class SlideJobRunner[Product](ABC):
    """Computes and caches one result for each slide.

    Args:
        function: A picklable function from a job to its result.
        cache: Where results are stored.
        context: Gives the cluster, if any, and the directory for attempt counts.
    """

    def __init__(
        self, function: Callable[[Any], Product], cache: ResultStore[Product], context: Context
    ) -> None:
        self.function, self.cache, self.context = partial(_run_catching_errors, function), cache, context
        self._errors: dict[str, UnusableSlideError | SlideNotReadyError] = {}

    @abstractmethod
    def create_job(self, slide: SlideFile, is_local: bool) -> object:
        """Return the job for `slide`. If `is_local`, the job itself must store its result in the cache."""

    def compute_missing(self, slides: Sequence[SlideFile]) -> None:
        """Run the jobs of those `slides` that have neither a cached result nor a recorded error."""
        slides_by_key = {slide.key: slide for slide in slides}
        missing_slides = [
            slide for key, slide in slides_by_key.items() if key not in self.cache and key not in self._errors
        ]
        if missing_slides:
            self._compute_results(missing_slides)

    def get_result(self, slide: SlideFile) -> Product:
        """Return the result of `slide`, computing it if necessary.

        Raises:
            UnusableSlideError: If the slide is unusable, or its job failed more than `MAX_ATTEMPTS` times.
            SlideNotReadyError: If the slide changed, or its job failed and will be retried.
        """
        key = slide.key
        while key not in self._errors:
            if (cached_result := self.cache.get(key)) is not None:
                return cached_result
            self._compute_results([slide])
        raise self._errors[key]

    @log_step("process slides", count_name="completed")
    def _compute_results(self, slides: Sequence[SlideFile]) -> int:
        """Return the number of `slides` that now have a result."""
        with create_progress_bar(
            "slides", len(slides), enabled=self.context.progress and len(slides) > 1
        ) as bar:
            for result, slide in zip(self._run_jobs(slides), slides, strict=True):
                try:
                    self._store_result(slide, result)
                except (UnusableSlideError, SlideNotReadyError) as error:
                    self._errors[slide.key] = error
                    log_event("slide not processed", error=type(error).__name__)
                bar.update()
        return sum(slide.key not in self._errors for slide in slides)

    def _run_jobs(
        self, slides: Sequence[SlideFile]
    ) -> Iterator[Product | CaselockError | TransientFailure | None]:
        if self.context.cluster and slides:
            yield from self.context.cluster(
                self.function, [self.create_job(slide, is_local=False) for slide in slides]
            )
            return
        for slide in slides:
            # Counted beforehand: a slide that crashes the process would otherwise stop every later case.
            if self._count_attempt(slide) > MAX_ATTEMPTS:
                yield None
            else:
                yield self.function(self.create_job(slide, is_local=True))

    def _store_result(
        self, slide: SlideFile, result: Product | CaselockError | TransientFailure | None
    ) -> None:
        slide.require_unchanged()
        if isinstance(result, TransientFailure):
            if not self.context.cluster or self._count_attempt(slide) <= MAX_ATTEMPTS:
                raise SlideNotReadyError(f"reading a slide failed ({result.kind}), and will be tried again")
            result = None
        if result is None:
            raise UnusableSlideError("reading the slide failed or was cut short, time after time")
        self._get_attempts_path(slide).unlink(missing_ok=True)
        if isinstance(result, CaselockError):
            raise result
        if self.context.cluster:
            self.cache.put(slide.key, result)

    def _get_attempts_path(self, slide: SlideFile) -> Path:
        return self.context.cache / "attempts" / slide.key

    def _count_attempt(self, slide: SlideFile) -> int:
        attempts_path = self._get_attempts_path(slide)
        attempts_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with attempts_path.open("ab") as file:
            file.write(b"|")
            return file.tell()
