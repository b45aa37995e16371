"""The release gate: the evidence that `mode live`, `release` and `resume` need."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from caselock.errors import CaselockError, IntegrityError
from caselock.policies.matching import get_scope_key
from caselock.reports.findings import describe_harm_test
from caselock.reports.formats import format_count, format_lower_bound, format_percent, format_target
from caselock.reports.gate import format_gate_evidence
from caselock.schemas.lock import Lock, StoredLock
from caselock.schemas.release import CheckState, GateCheck, GateEvidence, Signature
from caselock.schemas.safety import ActingZone, Scope, Suspension, ZoneSafety
from caselock.schemas.settings import READING
from caselock.storage.audit import verify_ledger
from caselock.storage.ledger import Ledger
from caselock.tasks.governance.gate_harm import (
    find_harmful_lock,
    is_harm_standing,
    read_unsuspended_evidence,
    select_scope,
)
from caselock.tasks.monitoring.shadow import assess_unreleased_lock, read_lock_evidence
from caselock.tasks.monitoring.snapshot import Snapshot
from caselock.tasks.monitoring.stopping_rule import list_harmful_zones
from caselock.tasks.scoring.rule_out_lists import get_spared
from caselock.tasks.signature import validate_signature


class GateError(CaselockError):
    """The release gate refuses. `evidence` has its checks, which the message lists too."""

    def __init__(self, evidence: GateEvidence, conclusion: str) -> None:
        super().__init__(f"{format_gate_evidence(evidence)}\n{conclusion}")
        self.evidence = evidence
        if any((check.name, check.state) == ("ledger", "refused") for check in evidence.checks):
            self.exit_code = IntegrityError.exit_code


def assess_going_live(ledger: Ledger, moment: Snapshot) -> GateEvidence:
    """Return the evidence for releasing the current lock of every endpoint that a person has not suspended.

    Raises:
        CaselockError: No endpoint is locked.
    """
    roles, controls = moment.resolve_lock_roles(), moment.controls
    current = [stored for name in moment.study.settings.endpoints if (stored := roles[name].current)]
    if not current:
        raise CaselockError("Live mode needs a lock.\nRun `caselock lock ENDPOINT --by NAME` first.")
    checks: list[GateCheck] = []
    for stored in current:
        endpoint = stored.lock.endpoint
        if any((s.zone, s.scope) == ("all", Scope()) for s in controls.get_suspensions(endpoint)):
            checks.append(
                _build_check(stored, "evidence", "passed", "It stays suspended, and releases nothing.")
            )
        elif "rule_out" in list_harmful_zones(controls, endpoint):
            message = (
                "Rule-out was found harmful, and is suspended. Resume it, or leave the endpoint out with "
                f"`caselock suspend {endpoint}`."
            )
            checks.append(_build_check(stored, "evidence", "refused", message))
        else:
            safety = read_lock_evidence(ledger, moment, stored).assess_zones(controls)
            checks += _check_lock(ledger, moment, stored, safety)
    return _build_evidence(ledger, moment, checks)


def assess_release(ledger: Ledger, moment: Snapshot, stored: StoredLock) -> GateEvidence:
    """Return the evidence for making the lock `stored`, which is not current, the released one."""
    checks = list(_check_lock(ledger, moment, stored, assess_unreleased_lock(ledger, moment, stored)))
    if released := moment.resolve_lock_roles()[stored.lock.endpoint].current:
        checks += _compare_targets(stored, released.lock)
    return _build_evidence(ledger, moment, checks)


def assess_resumption(
    ledger: Ledger, moment: Snapshot, endpoint: str, ended: Sequence[Suspension]
) -> GateEvidence:
    """Return the evidence for ending the suspensions `ended` of `endpoint`, which share one scope.

    Every case is read during a suspension, so those cases show what the zone would have done. If the zone
    was harmful, only the cases since the scope was last suspended can clear it, and no override can.
    """
    roles = moment.resolve_lock_roles()[endpoint]
    if (stored := roles.current) is None or not stored.lock.stopping_rule.tolerated:
        return _build_evidence(ledger, moment, [])
    scope = ended[0].scope
    same_scope = [
        s for s in moment.controls.get_suspensions(endpoint) if get_scope_key(s.scope) == get_scope_key(scope)
    ]
    zones: list[ActingZone] = [s.zone for s in ended if s.zone != "all"]
    # Ending a person's suspension restarts rule-out too, unless the stopping rule has suspended that.
    if any(s.zone == "all" for s in ended) and all(s.zone != "rule_out" for s in same_scope):
        zones.append("rule_out")
    zones = zones or ["rule_out"]
    start = max(suspension.event for suspension in same_scope)
    checks = list(_check_certification(stored)) if "rule_out" in zones else []
    cases = read_unsuspended_evidence(ledger, moment, stored)
    for zone in (zone for zone in zones if zone in stored.lock.stopping_rule.tolerated):
        in_scope = select_scope(cases, moment, zone, scope)
        if is_harm_standing(ledger, moment, stored, zone, scope):
            safety = cases.assess_zone(zone, in_scope.filter(pl.col("event") > start))
            checks.append(_check_recovery(stored, safety))
        else:
            safety = cases.assess_zone(zone, in_scope)
            checks.append(_check_safety(stored, safety))
        # `mode live` does not check an endpoint that is suspended.
        if zone == "rule_out" and not scope.values:
            external = cases.assess_zone(zone, cases.cases.filter("external"), is_external=True)
            if external.verdict == "harmful":
                checks.append(_check_safety(stored, external))
            checks += _check_other_locks(ledger, moment, stored, safety)
    return _build_evidence(ledger, moment, checks)


def require_approval(evidence: GateEvidence, signature: Signature) -> Signature:
    """Return `signature` without surrounding spaces, if it passes the gate with `evidence`.

    Raises:
        GateError: A check is refused, or an override or a countersignature is missing.
        CaselockError: The name or the reason is blank.
    """
    by, reason = validate_signature(signature.by, signature.reason)
    second = (signature.countersigned_by or "").strip() or None
    if evidence.is_refused:
        raise GateError(evidence, "Refused, so nothing has changed.")
    if evidence.needs_override and not signature.override:
        raise GateError(
            evidence,
            "The evidence is not sufficient yet, so nothing has changed. Collect more outcomes, or add "
            "--override to proceed on your own responsibility; the override is recorded.",
        )
    if second and "".join(second.casefold().split()) == "".join(by.casefold().split()):
        raise GateError(evidence, "The countersignature must be another person's, so nothing has changed.")
    if evidence.needs_countersignature and not second:
        raise GateError(evidence, "A second person must countersign. Name them with --countersigned-by.")
    return signature.model_copy(update={"by": by, "reason": reason, "countersigned_by": second})


def _build_evidence(ledger: Ledger, moment: Snapshot, checks: Iterable[GateCheck]) -> GateEvidence:
    verification = verify_ledger(ledger)
    message = (
        f"The ledger verifies, with {format_count(verification.events, 'event')}."
        if verification.ok
        else f"The ledger fails verification: {verification.problems[0]}"
    )
    state: CheckState = "passed" if verification.ok else "refused"
    return GateEvidence(
        checks=(GateCheck(endpoint=None, name="ledger", state=state, message=message), *checks),
        needs_countersignature=moment.study.settings.release.countersign,
    )


def _build_check(stored: StoredLock, name: str, state: CheckState, message: str) -> GateCheck:
    fields = {"endpoint": stored.lock.endpoint, "name": name, "state": state, "message": message}
    return GateCheck.model_validate(fields)


def _check_lock(
    ledger: Ledger, moment: Snapshot, stored: StoredLock, safety: Sequence[ZoneSafety]
) -> Iterator[GateCheck]:
    lock = stored.lock
    yield from _check_certification(stored)
    for test in safety:
        is_harmful = test.verdict == "harmful"
        if test.zone == "rule_out" and test.scope is None and (test.basis != "external" or is_harmful):
            yield _check_safety(stored, test)
            if test.basis != "external":
                yield from _check_other_locks(ledger, moment, stored, test)
    if lock.thresholds.rule_out:
        spared = get_spared(moment.study, moment.resolve_lock_roles(), lock.endpoint, lock)
        message = (
            f"A rule-out spares {'the reading' if spared == READING else spared}."
            if spared
            else "It does not declare what it `spares`, so its rule-outs stay on the worklist."
        )
        yield _build_check(stored, "spares", "passed", message)


def _check_other_locks(
    ledger: Ledger, moment: Snapshot, stored: StoredLock, safety: ZoneSafety
) -> Iterator[GateCheck]:
    """While the rule-out verdict `safety` is undecided, an equivalent lock's harm counts against `stored`."""
    if safety.verdict == "insufficient_evidence" and (other := find_harmful_lock(ledger, moment, stored)):
        message = (
            f"Lock {other.lock_id[:12]} has the same model, and its rule-out zone, which is no wider, is "
            "harmful. Only sufficient evidence of this lock's own clears that."
        )
        yield _build_check(stored, "evidence", "refused", message)


def _check_certification(stored: StoredLock) -> Iterator[GateCheck]:
    thresholds, name = stored.lock.thresholds, f"Lock {stored.lock_id[:12]}"
    if (zone := thresholds.rule_out) is None:
        if stored.lock.settings.targets.rules_out:
            message = f"{name} has no rule-out zone, because calibration could not certify one."
            yield _build_check(stored, "certification", "needs_override", message)
        return
    bounds = (
        f"NPV at least {format_lower_bound(zone.npv_lower_bound)} and sensitivity at least "
        f"{format_lower_bound(zone.sensitivity_lower_bound)}, at a specificity of "
        f"{format_percent(zone.specificity)}, on "
        f"{format_count(thresholds.cases, 'calibration case')}"
    )
    if thresholds.is_certified:
        yield _build_check(stored, "certification", "passed", f"{name} is certified: {bounds}.")
    else:
        cause = "is prespecified and fails its targets" if not zone.meets_targets else "is empirical"
        message = (
            f"{name} is not certified, because its threshold {cause}. Calibration supports only {bounds}. "
            'Lock again with method = "certified".'
        )
        yield _build_check(stored, "certification", "refused", message)


def _describe_outcomes(safety: ZoneSafety) -> str:
    errors = "missed positive" if safety.zone == "rule_out" else "false positive"
    return (
        f"{format_count(safety.errors, errors)} among "
        f"{format_count(safety.sampled - safety.pending, 'patient')} with an outcome in the "
        f"{safety.zone.replace('_', '-')} zone, where {format_target(safety.tolerated_rate)} is tolerated"
    )


def _check_safety(stored: StoredLock, safety: ZoneSafety) -> GateCheck:
    if safety.verdict == "harmful":
        findings = (describe_harm_test(safety.zone, test) for test in safety.tests if test.state == "harmful")
        cohort = " in the external cohort" * (safety.basis == "external")
        return _build_check(
            stored, "evidence", "refused", f"The zone is harmful{cohort}: {'; '.join(findings)}."
        )
    if safety.verdict == "acceptable":
        return _build_check(
            stored, "evidence", "passed", f"The evidence is sufficient: {_describe_outcomes(safety)}."
        )
    needed = (
        f" Its evidence of safety is {safety.evidence_of_safety:.1f}, and {safety.evidence_needed:g} is "
        "needed."
    )
    is_weak = safety.evidence_of_safety < safety.evidence_needed
    message = f"The evidence is insufficient: {_describe_outcomes(safety)}.{needed * is_weak}"
    return _build_check(stored, "evidence", "needs_override", message)


def _check_recovery(stored: StoredLock, safety: ZoneSafety) -> GateCheck:
    outcomes = (
        f"The zone was harmful. Since it was last suspended it would have had {_describe_outcomes(safety)}."
    )
    if safety.verdict == "acceptable":
        return _build_check(stored, "evidence", "passed", f"{outcomes} That is sufficient.")
    remedy = (
        "That does not show it to be safe. Wait for more outcomes, or release another model. After a repair, "
        "`caselock suspend` starts the count again."
    )
    return _build_check(stored, "evidence", "refused", f"{outcomes} {remedy}")


def _compare_targets(stored: StoredLock, released: Lock) -> Iterator[GateCheck]:
    before, after = released.thresholds.targets, stored.lock.thresholds.targets
    for name, old, new in (
        ("NPV", before.npv, after.npv),
        ("sensitivity", before.sensitivity, after.sensitivity),
    ):
        if old is not None and after.rules_out and (new or 0) < old:
            message = f"Note that it lowers the {name} target from {old:g} to {new or 'none'}."
            yield _build_check(stored, "targets", "passed", message)
