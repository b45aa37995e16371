"""The audit report. It holds no identifier and no single case."""

from pydantic import AwareDatetime

from caselock.schemas.frozen import Frozen
from caselock.schemas.monitoring import Monitoring
from caselock.schemas.records import Verification
from caselock.schemas.safety import Change


class Recomputation(Frozen):
    """Stored decisions against the same made again from their inputs."""

    lock_id: str
    decisions: int
    differing: int
    unavailable: int = 0
    """Their files are gone, or are no longer the ones that were decided on."""
    failure: str | None


class Amendments(Frozen):
    """The numbers of amendments in an audit's period."""

    cases_amended: int
    cases_amended_after_decision: int
    cases_held: int
    cases_moved: int
    outcomes_amended: int
    outcomes_to_positive: int
    outcomes_to_negative: int


class Audit(Monitoring):
    """The monitoring figures for the decisions and batches of a period, and the proof behind them."""

    ok: bool
    """The chain verifies, the rows reconcile and every decision comes out the same again."""
    start: AwareDatetime | None
    end: AwareDatetime
    changes: tuple[Change, ...]
    unreconciled_batches: tuple[int, ...]
    amendments: Amendments
    deviations: dict[str, int]
    verification: Verification
    recomputation: tuple[Recomputation, ...]
