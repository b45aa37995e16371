"""Which rule-outs are released, and on which list: that of the reading, or that of a spared test."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta

import polars as pl

from caselock.policies import build_policy
from caselock.policies.base import EndpointPolicy
from caselock.policies.matching import match_scope
from caselock.schemas.lock import Lock
from caselock.schemas.settings import READING
from caselock.storage.controls import Controls
from caselock.storage.decisions import find_not_applicable, read_open_cases
from caselock.storage.ledger import Ledger
from caselock.storage.locks import Activation, EndpointLocks
from caselock.storage.outbox import RULED_OUT
from caselock.storage.outcomes import get_last_event
from caselock.tasks.ingestion.awaited_inputs import find_awaiting_versions
from caselock.tasks.monitoring.new_values import WATCHED_COLUMNS, build_new_value_conditions
from caselock.tasks.scoring.decision_rule import match_suspensions
from caselock.tasks.study import Study

RECEIVED = pl.coalesce("accessioned_at", "received_at")
CASE_COLUMNS = ("case_id", "patient_id", "endpoint", "accessioned_at")


def get_spared(
    study: Study, roles: Mapping[str, EndpointLocks], endpoint: str, lock: Lock | None = None
) -> str | None:
    """Return what a rule-out of `endpoint` spares, under `lock` or else its current lock or its settings.

    Undeclared, it is the reading if the study has never had another endpoint, and otherwise nothing.
    """
    if lock is None and endpoint in roles and (current := roles[endpoint].current):
        lock = current.lock
    declared = (lock.settings if lock else study.settings.endpoints[endpoint]).spares
    if declared is None:
        return READING if len({*study.settings.endpoints, *roles}) == 1 else None
    return READING if _format_slug(declared) in (READING, "the-reading") else declared


def get_list_name(spared: str) -> str:
    """Return the name of the outbox file of the rule-outs that spare `spared`."""
    return RULED_OUT if spared == READING else f"ruled-out-{_format_slug(spared)}.csv"


def _format_slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.casefold()).strip("-")


def read_open_endpoint_cases(
    study: Study,
    ledger: Ledger,
    controls: Controls,
    roles: Mapping[str, EndpointLocks],
    endpoint: str,
    is_releasing: bool,
) -> pl.DataFrame:
    """Return the open cases of `endpoint`, with `released` true for the rule-outs that nothing withholds.

    `is_releasing` is false while the study is suspended or a stored file is damaged.
    """
    activations = roles[endpoint].activations if endpoint in roles else ()
    policy = build_policy(activations[-1].stored.lock.settings) if activations else study.policies[endpoint]
    cases = read_open_cases(
        ledger, endpoint, [*policy.case_columns, *WATCHED_COLUMNS], get_last_event(ledger)
    )
    spared = get_spared(study, roles, endpoint)
    list_name = get_list_name(spared) if spared else None
    # A rule-out spares only what its own lock declared.
    spared_by_key = {a.stored.key: get_spared(study, roles, endpoint, a.stored.lock) for a in activations}
    lock_keys = [key for key, other in spared_by_key.items() if other and get_list_name(other) == list_name]
    recent = timedelta(study.settings.monitoring.overdue_days)
    new_value_note = _build_new_value_note(ledger, activations, controls, cases)
    was_released = (
        (pl.col("zone") == "rule_out")
        & ~_match_reread(ledger, policy, cases)
        & new_value_note.is_null()
        & ~_match_recalled(controls, endpoint, recent)
    )
    suspensions = controls.get_suspensions(endpoint)
    is_paused = pl.any_horizontal(not is_releasing, match_suspensions(suspensions, "all"))
    is_stopped = is_paused | match_suspensions(suspensions, "rule_out")
    if suspensions or not is_releasing or spared is None or len(lock_keys) < len(activations):
        is_stopped |= ~pl.col("lock_key").is_in(lock_keys).fill_null(True)
        # Rule-outs that were acted on long ago would bury the others on the worklist.
        cases = cases.filter(~(is_stopped & was_released & _match_historical(recent)).fill_null(False))
    return cases.select(
        *CASE_COLUMNS,
        *("case_key", "received_at", "zone", "second_review", "decision_id"),
        failure=pl.coalesce("failure", new_value_note),
        released=(was_released & ~is_stopped).fill_null(False),
        spares=pl.lit(spared, pl.String),
        list_name=pl.lit(list_name, pl.String),
        rank=pl.lit(None, pl.String)
        if policy.ranked_list is None
        else pl.when(~is_paused).then(policy.ranked_list),
        only_ranked=pl.col("decided_score").is_not_null() & (not policy.lists_scored_cases),
        advised=~is_paused & policy.gives_advice,
    )


def _match_reread(ledger: Ledger, policy: EndpointPolicy, cases: pl.DataFrame) -> pl.Expr:
    """Return whether a person reads one of `cases` although it is ruled out."""
    # A first call that has yet to arrive may be positive.
    is_awaiting = pl.col("case_key").is_in(
        find_awaiting_versions(ledger, cases, policy.case_columns).implode()
    )
    return pl.col("audited") | pl.col("second_review") | policy.build_release_veto() | is_awaiting


def _match_recalled(controls: Controls, endpoint: str, recent: timedelta) -> pl.Expr:
    """A suspension recalls, for good, the rule-outs that were then at most `recent` old."""
    recalling = {("mode", "suspended", None), ("suspend", "rule_out", endpoint), ("suspend", "all", endpoint)}
    conditions = (
        (pl.col("event") <= change.event) & (change.at - recent <= RECEIVED) & match_scope(change.scope)
        for change in controls.changes
        if (change.kind, change.value, change.endpoint) in recalling
    )
    return pl.any_horizontal(False, *conditions)


def _match_historical(recent: timedelta) -> pl.Expr:
    """Return whether a case is more than `recent` older than the newest rule-out.

    That one's time is the earlier of the laboratory's clock and this machine's, so that a fast clock cannot
    hide a recent case.
    """
    newest = pl.min_horizontal(RECEIVED, "decided_at").filter(pl.col("zone") == "rule_out").max()
    return pl.max_horizontal(RECEIVED, "decided_at") < newest - recent


def _build_new_value_note(
    ledger: Ledger, activations: Sequence[Activation], controls: Controls, cases: pl.DataFrame
) -> pl.Expr:
    """Return the note of a case with a value that is new to the current lock, or to the one that decided it.

    The note is on every case with the value, so that it does not show which were ruled out.
    """
    notes = []
    for activation in reversed(activations):
        is_current = activation is activations[-1]
        is_affected = pl.lit(True) if is_current else pl.col("lock_key") == activation.stored.key
        has_open_cases = cases.height if is_current else activation.stored.key in cases["lock_key"]
        conditions = build_new_value_conditions(ledger, activation, controls) if has_open_cases else {}
        notes += [
            pl.when(is_affected & is_new).then(pl.lit(f"Its {column} is new to the model."))
            for column, is_new in conditions.items()
        ]
    return pl.coalesce(*notes, pl.lit(None, pl.String))


def require_all_endpoints(
    ledger: Ledger, cases: pl.DataFrame, endpoints_by_list: Mapping[str, list[str]]
) -> pl.DataFrame:
    """Return `cases`, with `released` only where every applicable endpoint of the same list has released
    it.
    """
    for list_name, endpoints in endpoints_by_list.items():
        if len(endpoints) == 1:
            continue
        is_on_list, event = pl.col("list_name").eq_missing(list_name), get_last_event(ledger)
        agreeing = pl.concat(
            [
                cases.filter(is_on_list, "released")["case_key"],
                *(find_not_applicable(ledger, endpoint, event)["case_key"] for endpoint in endpoints),
            ]
        ).value_counts()
        is_unanimous = pl.col("case_key").is_in(agreeing.filter(count=len(endpoints))["case_key"].implode())
        cases = cases.with_columns(pl.col("released") & (~is_on_list | is_unanimous))
    return cases
