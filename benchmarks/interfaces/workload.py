"""A year of a simulated live study, and new cases and outcomes in proportion to it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.cohort import CASE_COLUMNS, simulate_cases
from benchmarks.year_of_ticks import create_year_workspace
from caselock.schemas.accounts import AccessRecord
from caselock.storage import access_log
from caselock.storage.workspace import Workspace
from caselock.tasks.cases.indexing import synchronize_index
from caselock.tasks.scoring.released_lists import read_released_lists

Job = tuple[str, Callable[[], Callable[[], object]]]
"""A name, and an untimed function that prepares the input and returns the function to time."""
_CASES_PER_BATCH_ROW = 50
_ACCESSES_PER_CASE = 5
_FIRST_NEW_CASE = 5_000_000


def build_job(name: str, function: Callable[..., object], *inputs: Callable[[], object]) -> Job:
    """Return the job `name`, which calls `function` with a new result of each of `inputs`."""
    return name, lambda: partial(function, *(create_input() for create_input in inputs))


def create_workspace(root: Path, case_count: int) -> None:
    """Create a live study of `case_count` cases in `root`, with a sealed access log and a case index."""
    create_year_workspace(root, case_count, is_live=True, has_archive=False)
    workspace, now = Workspace(root.resolve()), datetime.now(UTC)
    with workspace.ledger() as ledger:
        case_ids = ledger.query("SELECT case_id FROM cases").to_series().to_list() * _ACCESSES_PER_CASE
        times = (now - timedelta(365) * (1 - index / len(case_ids)) for index in range(len(case_ids)))
        records = (
            AccessRecord(
                occurred_at=time, user_name="user", role="pathologist", action="view case", case_id=case_id
            )
            for time, case_id in zip(times, case_ids, strict=True)
        )
        access_log.insert_records(workspace, records)
        while access_log.seal_records(ledger):
            pass
    synchronize_index(workspace)


@dataclass
class Workload:
    """The workspace `root`, which has `case_count` cases. A batch is a fiftieth of that."""

    root: Path
    case_count: int
    _batch_numbers: Iterator[int] = field(default_factory=itertools.count)
    _taken_ids: set[str] = field(default_factory=set)

    @property
    def workspace(self) -> Workspace:
        """The workspace in `root`."""
        return Workspace(self.root)

    @property
    def batch_size(self) -> int:
        """The number of rows in a file: 200 for a study of 10,000 cases."""
        return max(self.case_count // _CASES_PER_BATCH_ROW, 1)

    def create_cases(self) -> pl.DataFrame:
        """Return a batch of new cases, accessioned now."""
        first = _FIRST_NEW_CASE + next(self._batch_numbers) * self.batch_size
        cases = simulate_cases(self.batch_size, first).select(CASE_COLUMNS)
        return cases.with_columns(pl.col("score").clip(0, 1), accessioned_at=pl.lit(_format_now()))

    def take_open_cases(self, count: int) -> pl.DataFrame:
        """Return up to `count` rows of the worklist that no earlier call has returned."""
        listed = read_released_lists(self.workspace, include_ruled_out=False).filter(
            pl.col("list") != "quarantined", ~pl.col("case_id").is_in(self._taken_ids)
        )
        self._taken_ids.update((taken := listed.head(count))["case_id"])
        return taken

    def take_open_case(self) -> dict[str, str]:
        """Return the `case_id` and `patient_id` of a case as `take_open_cases` does."""
        return self.take_open_cases(1).select("case_id", "patient_id").row(0, named=True)

    def create_outcomes(self) -> pl.DataFrame:
        """Return negative outcomes for open cases, a quarter as many as a batch has."""
        cases = self.take_open_cases(max(self.batch_size // 4, 1))
        return cases.select("case_id", "endpoint", label=pl.lit("0"), reported_at=pl.lit(_format_now()))

    def create_path(self, suffix: str) -> Path:
        """Return an unused path with `suffix`, beside the workspace."""
        return self.root.with_name(f"{self.root.name}-{next(self._batch_numbers)}{suffix}")


def _format_now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
