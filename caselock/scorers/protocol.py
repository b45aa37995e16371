"""What locking, scoring and monitoring need of any model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import polars as pl

from caselock.schemas.columns import Column
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.report import Report
from caselock.schemas.settings import EndpointSettings

Job = TypeVar("Job")
Result = TypeVar("Result")


class DistributedMap(Protocol):
    """`map` over a cluster. A job that kills each worker that tries it gives None."""

    def __call__(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterable[Result | None]: ...


@dataclass(frozen=True)
class Context:
    """Where a scorer runs. None of it may change a score."""

    root: Path
    files: Path
    """Where the files that cases name are."""
    cache: Path
    settle_s: float
    device: str
    cluster: DistributedMap | None
    data_note: str | None
    progress: bool
    profiles: Path | None = None
    """Where omics profiles are read from, if not from the workspace."""
    gene_map: Path | None = None
    """The file of gene ids and their symbols, for the gene lists that training reads."""


@dataclass(frozen=True)
class Predictor:
    """A loaded scorer, ready to score cases."""

    inputs: Sequence[Column]
    """What a case must satisfy to be scored. Any other goes to review."""
    predict: Callable[[pl.DataFrame], pl.DataFrame]
    """For each row, from that row alone, a `score`: higher means positive is more likely.

    It may add three text columns: a `failure` that sends the case to review, with or without its score, what
    it is `waiting` for, and JSON `details` to store with the decision. The audit hands those back, in a
    column of the same name. One with plans adds the plan `recommended`, null for no clear preference.
    """
    batch_size: int | None = None
    """Set by one that is slow or may wait. It gets this many cases at a time, while the ledger is free."""
    tolerance: float = 1e-9
    """How far a score may move when it is made again."""
    outdated: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether a decided case, given its inputs and `details`, has other files now."""
    trained_on: Callable[[str], bool] | None = None
    """Whether a case, given its `details`, has a file that the model was trained on."""
    explain: Callable[[Mapping[str, Any], Path], None] | None = None
    """Draws one decision, given its inputs and `details`, into a directory. It shows no score."""
    explain_threads: int = 1
    """How many threads may call `explain` at once."""
    announce_next: Callable[[pl.DataFrame], None] | None = None
    """Called before `predict` with the batch that follows it, so that its files can be read ahead."""


@dataclass(frozen=True)
class Training:
    """A trained model's file and its held-out performance."""

    model_file: bytes
    description: str
    measured_by: str
    cv_auc: float | None = None
    macro_auc: float | None = None
    c_index: float | None = None
    gain: Estimate | None = None
    fixed: dict[str, Any] = field(default_factory=dict)
    failure: pl.Series | None = None
    """For each case, why it could not be used."""
    report: Report | None = None


class Scorer(Protocol):
    """An endpoint's `[scorer]` table in caselock.toml. Subclassing `Frozen` supplies the first two."""

    @classmethod
    def from_user(cls, values: Mapping[str, Any], source: str, *within: str) -> Self:
        """Validate the `values` that a user wrote in `source`, under the keys `within`."""

    def model_dump(self, *, mode: str) -> dict[str, Any]:
        """Return the settings with their defaults, as the lock stores them."""

    @property
    def columns(self) -> Sequence[Column]:
        """The columns of the case file that it reads."""

    def load(self, model_file: bytes | None, context: Context) -> Predictor:
        """Return the predictor for `model_file`, which is None for a scorer that is not trained here."""


@runtime_checkable
class Trainable(Protocol):
    """A scorer that `caselock train` can fit."""

    def train(self, cases: pl.DataFrame, endpoint: EndpointSettings, context: Context) -> Training:
        """`cases` has the scorer's columns, `patient_id`, and the outcome as `labelled_cohort` gives it."""
