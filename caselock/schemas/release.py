"""The release gate's evidence, and the comparison of a shadow lock with the released one."""

from typing import Literal

from pydantic import AwareDatetime

from caselock.schemas.frozen import Frozen
from caselock.schemas.safety import Verdict, ZoneSafety
from caselock.schemas.thresholds import Proportion

CheckState = Literal["passed", "needs_override", "refused"]
Zone = Literal["rule_out", "review", "rule_in"]


class GateCheck(Frozen):
    """One condition of a release. `endpoint` is None for a condition of the whole study."""

    endpoint: str | None
    name: Literal["ledger", "certification", "evidence", "targets", "spares"]
    state: CheckState
    message: str


class GateEvidence(Frozen):
    """What the release gate found."""

    checks: tuple[GateCheck, ...]
    needs_countersignature: bool

    @property
    def is_refused(self) -> bool:
        """Whether a check has failed that no override can pass."""
        return any(check.state == "refused" for check in self.checks)

    @property
    def needs_override(self) -> bool:
        """Whether some evidence is insufficient."""
        return any(check.state == "needs_override" for check in self.checks)


class Signature(Frozen):
    """Who approves a release, and why.

    Attributes:
        by: The person responsible.
        reason: Why. Reports may show it.
        override: Proceed although the evidence is insufficient.
        countersigned_by: A second person.
    """

    by: str
    reason: str
    override: bool = False
    countersigned_by: str | None = None


class ZoneMove(Frozen):
    """The paired cases that are in `released_zone` under one lock and in `shadow_zone` under the other."""

    released_zone: Zone
    shadow_zone: Zone
    cases: int
    with_outcome: int
    positives: int


class LockFigures(Frozen):
    """One lock's results on the paired cases. Rates are weighted for the audit sample."""

    lock_id: str
    cases_to_read: int
    missed_positives: int
    coverage: Proportion | None
    sensitivity: Proportion | None
    specificity: Proportion | None = None
    npv: Proportion | None


class PairedDifference(Frozen):
    """The shadow lock's fraction minus the released lock's, with a two-sided 95% interval."""

    estimate: float
    lower: float
    upper: float


class ShadowComparison(Frozen):
    """A shadow lock against the released lock, on the cases that both have decided.

    Attributes:
        lock_id: The shadow lock.
        decided: The cases that the shadow lock has decided.
        paired: Those of them that the released lock has decided too, without development patients.
        verdict: The worst of `safety`, the shadow lock's own safety tests.
        released: None while the endpoint has no released lock.
    """

    lock_id: str
    locked_at: AwareDatetime
    locked_by: str
    decided: int
    paired: int
    verdict: Verdict
    safety: tuple[ZoneSafety, ...]
    shadow: LockFigures
    released: LockFigures | None
    moves: tuple[ZoneMove, ...]
    coverage_difference: PairedDifference | None
    sensitivity_difference: PairedDifference | None
    specificity_difference: PairedDifference | None = None
