"""Starting and stopping releases: the mode, the released lock, suspensions, and new values."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from caselock.errors import CaselockError
from caselock.policies.matching import get_scope_key, normalize_values
from caselock.runtime.names import join_names
from caselock.runtime.step_logging import describe_error, log_event, log_step
from caselock.schemas.lock import StoredLock
from caselock.schemas.release import GateEvidence, Signature
from caselock.schemas.safety import Scope, Suspension
from caselock.storage import controls, faults
from caselock.storage.cases import read_distinct_values
from caselock.storage.ledger import Ledger
from caselock.storage.locks import find_locks_by_prefix
from caselock.storage.outbox import recall_releases
from caselock.storage.outcomes import get_last_event
from caselock.storage.workspace import Workspace
from caselock.tasks.governance import gate
from caselock.tasks.governance.rollback import list_uncleared_suspensions
from caselock.tasks.monitoring.new_values import WATCHED_COLUMNS
from caselock.tasks.monitoring.snapshot import Snapshot, take_snapshot
from caselock.tasks.monitoring.stopping_rule import apply_stopping_rule
from caselock.tasks.scoring.inference import load_locked_predictor
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.signature import validate_signature
from caselock.tasks.study import Study

GateAction = Literal["live", "release", "resume"]
_SUSPENSION_WAIT_S = 5
_VALIDATION_WAIT_S = 1

_logger = logging.getLogger(__name__)


def read_gate_evidence(
    study: Study,
    action: GateAction,
    endpoint: str = "",
    lock_id: str | None = None,
    zone: str | None = None,
    scope: Scope | None = None,
) -> GateEvidence:
    """Return what the gate would find for `action` now, and record nothing.

    The other arguments are those of `release_lock` and `resume_endpoint`, and so are the errors.
    """
    with study.workspace.ledger(read_only=True) as ledger:
        moment = take_snapshot(study, ledger, datetime.max.replace(tzinfo=UTC))
        if action == "live":
            return gate.assess_going_live(ledger, moment)
        if action == "release":
            return gate.assess_release(ledger, moment, _select_lock(moment, endpoint, lock_id))
        return gate.assess_resumption(
            ledger, moment, endpoint, _select_suspensions(moment, endpoint, zone, scope)
        )


def go_live(study: Study, ledger: Ledger, signature: Signature) -> GateEvidence:
    """Set the mode to live if the gate allows it with `signature`, and return the gate's evidence."""
    moment = take_snapshot(study, ledger, None)
    evidence = gate.assess_going_live(ledger, moment)
    signed = gate.require_approval(evidence, signature)
    # The gate has not checked a removed endpoint, so its lock must not release if the settings get it back.
    for endpoint, roles in moment.resolve_lock_roles().items():
        if endpoint not in study.settings.endpoints and roles.current:
            reason = "It was not in caselock.toml when the study went live."
            controls.add_change(ledger, "suspend", "all", signed.by, reason, endpoint)
    _record_approval(ledger, evidence, signed, "mode", "live")
    for endpoint in study.settings.endpoints:  # the evidence so far may call for a larger audit sample
        apply_stopping_rule(study, ledger, endpoint)
    return evidence


@log_step("release lock")
def release_lock(
    study: Study, endpoint: str, signature: Signature, lock_id: str | None = None
) -> tuple[StoredLock, GateEvidence]:
    """Make a lock the one that decides the cases of `endpoint` from now on. No suspension ends.

    Args:
        study: The study.
        endpoint: The endpoint.
        signature: Who approves.
        lock_id: The start of the id of an earlier lock to return to. Default: the shadow lock.

    Returns:
        The lock, and the gate's evidence.

    Raises:
        GateError: The gate refuses.
        CaselockError: There is no such lock, it is the current one, or its model cannot be loaded.
    """
    with study.workspace.ledger() as ledger:
        moment = take_snapshot(study, ledger, None)
        stored = _select_lock(moment, endpoint, lock_id)
        evidence = gate.assess_release(ledger, moment, stored)
        signed = gate.require_approval(evidence, signature)
        load_locked_predictor(study, stored.lock)
        for earlier in list_uncleared_suspensions(moment, stored):  # first, so that a kill cannot skip it
            reason = "This model was harmful there, and only another lock has been cleared since."
            controls.add_change(ledger, "suspend", earlier.zone, signed.by, reason, endpoint, earlier.scope)
        _record_approval(ledger, evidence, signed, "release", stored.lock_id, endpoint)
        apply_stopping_rule(study, ledger, endpoint)
        refresh_outbox(study, ledger)
    return stored, evidence


@log_step("retire shadow lock")
def retire_shadow(study: Study, endpoint: str, by: str, reason: str) -> StoredLock:
    """Stop the shadow lock of `endpoint` from deciding, and return it. Its decisions stay in the ledger.

    Raises:
        CaselockError: The endpoint has no shadow lock, or `by` or `reason` is blank.
    """
    by, reason = validate_signature(by, reason)
    with study.workspace.ledger() as ledger:
        stored = _select_lock(take_snapshot(study, ledger, None), endpoint, None)
        controls.add_change(ledger, "retire", stored.lock_id, by, reason, endpoint)
    return stored


@log_step("suspend endpoint")
def suspend_endpoint(study: Study, endpoint: str, scope: Scope, by: str, reason: str) -> None:
    """Send the cases of `endpoint` in `scope` to review, and return their recent rule-outs to the worklist.

    It takes effect at once. If the ledger is locked or damaged, nothing at all is released until the ledger
    has recorded it.

    Raises:
        CaselockError: The endpoint is unknown, no stored case has the site or scanner, or `by` or `reason` is
            blank.
    """
    study.get_endpoint(endpoint)
    request = build_suspension_request(by, reason, endpoint, scope)
    if scope.values:  # a misspelt name would suspend nothing
        try:
            with study.workspace.ledger(read_only=True, max_wait_s=_VALIDATION_WAIT_S) as ledger:
                problem = _find_unknown_value(ledger, scope)
        except CaselockError, OSError:
            _logger.warning("The ledger is not available, so check the spelling of the site or scanner.")
        else:
            if problem:
                raise CaselockError(
                    f"{problem}\nNothing was suspended. Correct it, or leave it out to suspend all."
                )
    apply_suspension(study, request)


def build_suspension_request(
    by: str, reason: str, endpoint: str | None = None, scope: Scope | None = None
) -> faults.SuspensionRequest:
    """Return the request to suspend `endpoint` in `scope`, or else the study. `by` and `reason` are
    checked.
    """
    by, reason = validate_signature(by, reason)
    return faults.SuspensionRequest(by=by, reason=reason, endpoint=endpoint, scope=scope or Scope())


def apply_suspension(study: Study, request: faults.SuspensionRequest) -> None:
    """Put `request` into force at once, and have the ledger record it if the ledger is available."""
    request_suspension(study.workspace, request)
    try:
        with study.workspace.ledger(max_wait_s=_SUSPENSION_WAIT_S) as ledger:
            refresh_outbox(study, ledger)
    except (CaselockError, OSError) as error:
        _logger.warning(
            "The suspension is in force, and the ledger will record it when it can (%s). See `caselock "
            "status`.",
            describe_error(error),
        )


@log_step("request suspension")
def request_suspension(workspace: Workspace, request: faults.SuspensionRequest) -> None:
    """Store `request` and recall every release of `workspace`, using neither the ledger nor the settings."""
    try:
        faults.record_fault(workspace, "outbox")
        recall_releases(workspace)  # first, so that a kill cannot leave a stored request with cases released
    finally:
        faults.write_suspension_request(workspace, request)
    recall_releases(workspace)  # whatever the ledger's holder wrote in between


@log_step("resume endpoint")
def resume_endpoint(
    study: Study, endpoint: str, signature: Signature, zone: str | None = None, scope: Scope | None = None
) -> tuple[tuple[Suspension, ...], GateEvidence]:
    """End a suspension of `endpoint`. If the stopping rule made it, the safety test of its scope restarts.

    Args:
        study: The study.
        endpoint: The endpoint.
        signature: Who approves.
        zone: "rule_out" or "rule_in". It may be None unless the stopping rule has suspended both.
        scope: The site or scanner. It may be None if the whole endpoint, or only one scope, is suspended.

    Returns:
        The suspensions that ended, and the gate's evidence.

    Raises:
        GateError: The gate refuses.
        CaselockError: There is no such suspension, or several match.
    """
    study.get_endpoint(endpoint)
    with study.workspace.ledger() as ledger:
        try:
            apply_stopping_rule(study, ledger, endpoint)
            moment = take_snapshot(study, ledger, None)
            ended = _select_suspensions(moment, endpoint, zone, scope)
            evidence = gate.assess_resumption(ledger, moment, endpoint, ended)
            signed = gate.require_approval(evidence, signature)
            for suspension in ended:
                _record_approval(
                    ledger, evidence, signed, "resume", suspension.zone, endpoint, suspension.scope
                )
        finally:  # an earlier attempt may have been killed after its commit
            if not ledger.problems:
                refresh_outbox(study, ledger)
    return ended, evidence


@log_step("admit value")
def admit_value(
    study: Study, endpoint: str, scope: Scope, by: str, reason: str, countersigned_by: str | None = None
) -> None:
    """Let `endpoint` release rule-outs for each value of `scope`, although its calibration did not have it.

    Raises:
        GateError: The settings require `countersigned_by`.
        CaselockError: `scope` is empty, no stored case has a value, or `by` or `reason` is blank.
    """
    study.get_endpoint(endpoint)
    by, reason = validate_signature(by, reason)
    if not scope.values:
        raise CaselockError("Name what to admit with --specimen, --site or --scanner.")
    with study.workspace.ledger() as ledger:
        if problem := _find_unknown_value(ledger, scope):
            raise CaselockError(f"{problem}\n`caselock status` lists the new values.")
        evidence = GateEvidence(checks=(), needs_countersignature=study.settings.release.countersign)
        signature = Signature(by=by, reason=reason, countersigned_by=countersigned_by)
        signed = gate.require_approval(evidence, signature)
        _record_approval(ledger, evidence, signed, "admit", "rule_out", endpoint, scope)
        refresh_outbox(study, ledger)


def _record_approval(
    ledger: Ledger,
    evidence: GateEvidence,
    signed: Signature,
    kind: str,
    value: str,
    endpoint: str | None = None,
    scope: Scope | None = None,
) -> None:
    """`signed` is the result of `gate.require_approval` for `evidence`."""
    controls.add_change(
        ledger,
        kind,
        value,
        signed.by,
        signed.reason,
        endpoint,
        scope,
        evidence=evidence,
        countersigned_by=signed.countersigned_by,
    )
    log_event("release gate passed", action=kind, overridden=evidence.needs_override)


def _find_unknown_value(ledger: Ledger, scope: Scope) -> str | None:
    for column in WATCHED_COLUMNS:
        if (value := scope.values.get(column.name)) is not None:
            stored = read_distinct_values(ledger, column, get_last_event(ledger))
            if normalize_values([value])[0] not in normalize_values(stored):
                known = join_names(stored.drop_nulls().sort().to_list(), 10) or "none"
                return f'No stored case has the {column.name} "{value}". The stored values are: {known}.'
    return None


def _select_lock(moment: Snapshot, endpoint: str, lock_id: str | None) -> StoredLock:
    moment.study.get_endpoint(endpoint)
    roles, locks = moment.resolve_lock_roles()[endpoint], moment.group_locks_by_endpoint()[endpoint]
    known = join_names([stored.lock_id[:12] for stored in locks]) or "none"
    if lock_id is None:
        if roles.shadow is None:
            raise CaselockError(
                f"{endpoint} has no shadow lock. A lock is a shadow only if it is made while the study is "
                "live.\nUse `caselock mode live` to start releasing, or --lock ID for an earlier lock: "
                f"{known}."
            )
        return roles.shadow
    matches = find_locks_by_prefix(locks, lock_id)
    if len(matches) != 1:
        raise CaselockError(f'"{lock_id}" is not the start of exactly one lock\'s id.\nThere are: {known}.')
    if matches[0] is roles.current:
        raise CaselockError(f"Lock {matches[0].lock_id[:12]} is the current lock of {endpoint} already.")
    return matches[0]


def _select_suspensions(
    moment: Snapshot, endpoint: str, zone: str | None, scope: Scope | None
) -> tuple[Suspension, ...]:
    suspensions: Sequence[Suspension] = [
        s for s in moment.controls.get_suspensions(endpoint) if zone is None or s.zone in (zone, "all")
    ]
    keys = {get_scope_key(s.scope): s.scope for s in suspensions}
    key = get_scope_key(scope or Scope())
    if not key and key not in keys and len(keys) == 1:
        [key] = keys
    if key not in keys:
        others = (
            f"\nName one of these with --site or --scanner: {'; '.join(map(str, keys.values()))}."
            * bool(keys)
        )
        raise CaselockError(
            f"{endpoint} has no suspended {zone or 'zone'}{f' at {scope}' if key else ''}.{others}"
        )
    suspensions = [s for s in suspensions if get_scope_key(s.scope) == key]
    if len({s.zone for s in suspensions} - {"all"}) > 1:
        raise CaselockError(f"Both zones of {endpoint} are suspended.\nName one with --zone.")
    # The stopping rule's ends last, so that a kill in between cannot skip its check.
    return tuple(sorted(suspensions, key=lambda suspension: suspension.zone != "all"))
