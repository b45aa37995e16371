"""The harm that the release gate holds against a lock, including that of other locks of its model."""

from dataclasses import replace

import polars as pl

from caselock.policies.matching import get_scope_key, match_scope
from caselock.policies.triage import build_unsuspended_zone
from caselock.schemas.lock import Lock, StoredLock
from caselock.schemas.safety import ActingZone, Scope
from caselock.storage.ledger import Ledger
from caselock.tasks.monitoring.shadow import assess_unreleased_lock, read_lock_evidence
from caselock.tasks.monitoring.snapshot import Snapshot
from caselock.tasks.monitoring.stopping_rule import SafetyCases


def read_unsuspended_evidence(ledger: Ledger, moment: Snapshot, stored: StoredLock) -> SafetyCases:
    """Return the decisions of the lock `stored`, each in the zone that it has without a suspension.

    The cases of a person's suspension that has ended are omitted, because the gate has assessed them.
    """
    evidence = read_lock_evidence(ledger, moment, stored, with_suspended=True)
    cases = evidence.cases.with_columns(zone=build_unsuspended_zone(stored.lock))
    for scope, event in moment.controls.get_resumption_events(stored.lock.endpoint, "all").items():
        cases = cases.remove(pl.col("study_suspended"), pl.col("event") < event, match_scope(scope))
    return replace(evidence, cases=cases)


def is_harm_standing(
    ledger: Ledger, moment: Snapshot, stored: StoredLock, zone: ActingZone, scope: Scope
) -> bool:
    """Return whether `zone` was harmful in `scope`, before or during a suspension.

    That is under the lock `stored`, or under an earlier current lock of its model with a zone no wider.
    """
    activations = moment.resolve_lock_roles()[stored.lock.endpoint].activations
    return any(
        _was_harmful(read_evidence(ledger, moment, activation.stored), moment, zone, scope)
        for activation in activations
        if includes_zone(stored.lock, activation.stored.lock, zone)
        for read_evidence in (read_lock_evidence, read_unsuspended_evidence)
    )


def find_harmful_lock(ledger: Ledger, moment: Snapshot, stored: StoredLock) -> StoredLock | None:
    """Return another lock of the model of `stored` whose rule-out zone, no wider, is harmful.

    Harm in shadow or in an external cohort suspends nothing, so locking again would otherwise clear it.
    """
    endpoint = stored.lock.endpoint
    activated_keys = {a.stored.key for a in moment.resolve_lock_roles()[endpoint].activations}
    for other in moment.group_locks_by_endpoint()[endpoint]:
        if other.key == stored.key or not includes_zone(stored.lock, other.lock, "rule_out"):
            continue
        tests = (
            read_lock_evidence(ledger, moment, other).assess_zones(moment.controls)
            if other.key in activated_keys
            else assess_unreleased_lock(ledger, moment, other)
        )
        if any((test.zone, test.verdict, test.scope) == ("rule_out", "harmful", None) for test in tests):
            return other
    return None


def select_scope(evidence: SafetyCases, moment: Snapshot, zone: ActingZone, scope: Scope) -> pl.DataFrame:
    """Return the cases of `evidence` that enter the test of `zone` in `scope`."""
    others, suspended = evidence.split_cases(moment.controls, zone)
    key = get_scope_key(scope)
    return next(
        (cases for s, cases in suspended.items() if get_scope_key(s) == key),
        others.filter(match_scope(scope)),
    )


def _was_harmful(evidence: SafetyCases, moment: Snapshot, zone: ActingZone, scope: Scope) -> bool:
    """A site or scanner can be suspended for the harm that it brings to the test of all cases."""
    endpoint = evidence.stored.lock.endpoint
    suspended = {
        s.scope for s in moment.controls.get_suspensions(endpoint) if s.zone == zone and s.scope.values
    }
    safety = evidence.assess_zone(zone, select_scope(evidence, moment, zone, scope))
    return safety.verdict == "harmful" or (
        scope in suspended and any(t.state == "warning" for t in safety.tests)
    )


def includes_zone(lock: Lock, other: Lock, zone: ActingZone) -> bool:
    """Return whether `lock` has the model of `other`, and a `zone` that includes the other's."""
    if (lock.settings.scorer, lock.headers, lock.model and lock.model.digest) != (
        other.settings.scorer,
        other.headers,
        other.model and other.model.digest,
    ):
        return False
    own, earlier = (getattr(candidate.thresholds, zone) for candidate in (lock, other))
    sign = 1 if zone == "rule_out" else -1
    return bool(own and earlier and sign * own.threshold >= sign * earlier.threshold)
