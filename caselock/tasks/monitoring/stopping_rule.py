"""The stopping rule: the verdict on each zone, and the suspension or larger audit that harm brings."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from caselock.policies.matching import match_scope, normalize_values
from caselock.policies.rates import OVERDUE, STRATUM_COLUMNS, build_zone_history, encode_cells
from caselock.reports.findings import describe_harm_test
from caselock.runtime.step_logging import log_event, log_step
from caselock.schemas.lock import Lock, StoredLock
from caselock.schemas.safety import ActingZone, Basis, HarmTest, Scope, Stratum, Verdict, ZoneSafety
from caselock.stats.arrays import Ints
from caselock.stats.binomial import compute_p_value
from caselock.stats.surveillance import (
    ZoneHistory,
    monitor_zone,
)
from caselock.storage.controls import Controls, add_change, read_controls
from caselock.storage.derived_results import DerivedResult
from caselock.storage.id_index import CASE_NUMBER
from caselock.storage.ledger import Ledger
from caselock.storage.locks import read_lock_roles
from caselock.storage.outcomes import get_last_event
from caselock.tasks.monitoring.counting import (
    IDENTIFYING_COLUMNS,
    NOT_AUDITED,
    WAITING_SINCE,
    add_shadow_decisions,
    read_counted_decisions,
    select_repeated_cases,
)
from caselock.tasks.monitoring.snapshot import Expiry
from caselock.tasks.study import SOURCE_COLUMNS, Study

_ACTOR = "stopping rule"
VERDICT_LIFETIME = timedelta(days=90)
"""An `acceptable` verdict lapses this long after the zone's latest decision that has an outcome."""
_CALIBRATION_ALPHA = 0.001
_SIGNS_OF_HARM = ("warning", "harmful")
_LABEL = pl.col("label")


@dataclass(frozen=True)
class SafetyCases:
    """One lock's decisions that enter the safety tests, at one time.

    A case is in the test of every zone that it was ever in, whether it was amended before or after its
    outcome. Cases of development patients, and those that were decided while a person had suspended them,
    are left out.
    """

    stored: StoredLock
    cases: pl.DataFrame
    time: datetime
    expiry: Expiry = field(default_factory=Expiry)

    @classmethod
    def from_decisions(
        cls,
        study: Study,
        stored: StoredLock,
        decisions: pl.DataFrame,
        time: datetime,
        with_suspended: bool = False,
        expiry: Expiry | None = None,
    ) -> SafetyCases:
        """Select them from `read_counted_decisions`, which must include the site and scanner columns.

        `with_suspended` keeps the cases that were decided during a person's suspension. `expiry` is
        limited to the next time at which a verdict on these cases can change.
        """
        is_counted = pl.col("counted_as") != "replaced"
        if not decisions.select(is_counted.all()).item():
            versions = select_repeated_cases(decisions).sort(is_counted, "decision_id")
            superseded = versions.filter(~pl.struct(CASE_NUMBER, "zone").is_last_distinct())
            decisions = decisions.filter(~pl.col("decision_id").is_in(superseded["decision_id"].implode()))
        cases = decisions.drop(IDENTIFYING_COLUMNS, strict=False).filter(
            ~pl.col("development_patient"),
            ~pl.col("study_suspended") | with_suspended,
        )
        overdue_after, expiry = timedelta(study.settings.monitoring.overdue_days), expiry or Expiry()
        cases = cases.with_columns((time - overdue_after > WAITING_SINCE).alias(OVERDUE))
        is_awaited = _LABEL.is_null() & ~pl.col(OVERDUE)
        if stored.lock.stopping_rule.tolerated.keys() == {"rule_out"} and not stored.lock.second_review:
            is_awaited &= ~NOT_AUDITED  # any other test awaits a rule-out outside the audit sample too
        expiry.limit_to(cases.select(WAITING_SINCE.filter(is_awaited).min()).item(), overdue_after)
        return cls(stored, cases, time, expiry)

    def assess_zones(self, controls: Controls) -> tuple[ZoneSafety, ...]:
        """Return one verdict for each zone since its last resumption, and one more for any external cases.

        Prospective and replayed cases share a test. Which of the two a case is depends on how soon its
        outcome came, and so on the outcome itself: tested apart, each would be biased.
        """
        results, external = [], self.cases.filter("external")
        for zone in self.stored.lock.stopping_rule.tolerated:
            is_resumed = controls.get_resumption_event(self.stored.lock.endpoint, zone) > self.stored.event
            internal, suspended = self.split_cases(controls, zone)
            results.append(self.assess_zone(zone, internal, is_resumed))
            results += [
                self.assess_zone(zone, cases, is_resumed).model_copy(update={"scope": scope})
                for scope, cases in suspended.items()
            ]
            if (external["zone"] == zone).any():
                results.append(self.assess_zone(zone, external, is_external=True))
        return tuple(results)

    def split_cases(
        self, controls: Controls, zone: ActingZone
    ) -> tuple[pl.DataFrame, dict[Scope, pl.DataFrame]]:
        """Return the study's own cases since `zone` was resumed for them, in two parts.

        The second has those of each site or scanner that the stopping rule has suspended, and the first the
        others.
        """
        endpoint, cases = self.stored.lock.endpoint, self.cases.filter(external=False)
        for scope, event in controls.get_resumption_events(endpoint, zone).items():
            cases = cases.filter((pl.col("event") > event) | ~match_scope(scope))
        scopes = [s.scope for s in controls.get_suspensions(endpoint) if s.zone == zone and s.scope.values]
        suspended = {scope: cases.filter(match_scope(scope)) for scope in scopes}
        return cases.filter(~match_scope(scope) for scope in scopes) if scopes else cases, suspended

    def find_harmful_scopes(self, controls: Controls, zone: ActingZone) -> dict[Scope, ZoneSafety]:
        """Return what to suspend `zone` for, each with the verdict that calls for it.

        That is the sites or scanners that show the harm, if the remaining cases show no sign of any.
        Otherwise it is the scope of all cases.
        """
        is_resumed = controls.get_resumption_event(self.stored.lock.endpoint, zone) > self.stored.event
        cases, _ = self.split_cases(controls, zone)
        first = safety = self.assess_zone(zone, cases, is_resumed)
        scopes: dict[Scope, ZoneSafety] = {}
        while safety.verdict == "harmful":
            suspects = [
                (test.evidence, test.stratum.column == "scanner", test.stratum.column, test.stratum.name)
                for test in safety.tests
                if test.stratum and test.stratum.column in STRATUM_COLUMNS and test.state in _SIGNS_OF_HARM
            ]
            if not suspects:
                return {Scope(): first}
            *_, column, name = max(suspects)
            scopes[scope := Scope(**{column: name})] = safety
            cases = cases.filter(~match_scope(scope))
            safety = self.assess_zone(zone, cases, is_resumed)
        is_rest_in_doubt = not safety.patients or any(test.state in _SIGNS_OF_HARM for test in safety.tests)
        return {Scope(): first} if scopes and is_rest_in_doubt else scopes

    def assess_zone(
        self, zone: ActingZone, cases: pl.DataFrame, since_resumption: bool = False, is_external: bool = False
    ) -> ZoneSafety:
        """Return the verdict on `zone` from `cases`. Unless `since_resumption`, the calibration counts
        too.
        """
        basis = (
            "external" if is_external else _get_basis(cases["before_outcome"].filter(cases["zone"] == zone))
        )
        lock, in_zone = self.stored.lock, pl.col("zone") == zone
        is_rule_out = zone == "rule_out"
        history, strata = build_test_inputs(cases, zone)
        sensitivity = lock.monitored_sensitivity if is_rule_out else None
        rule = lock.stopping_rule
        test = monitor_zone(history, rule.tolerated[zone], sensitivity, rule.alpha, strata)

        if (
            is_rule_out
            and basis != "external"
            and not since_resumption
            and (unsafe := check_calibration(lock))
        ):
            update = {"verdict": "harmful", "evidence_of_harm": max(test.evidence_of_harm, unsafe.evidence)}
            test = test.model_copy(update=update | {"tests": (*test.tests, unsafe)})
        if test.verdict == "acceptable" and basis != "external":
            latest = cases.select(pl.col("decided_at").filter(in_zone & _LABEL.is_not_null()).max()).item()
            if self.time - latest > VERDICT_LIFETIME:
                test = test.model_copy(update={"verdict": "insufficient_evidence"})
            else:
                self.expiry.limit_to(latest, VERDICT_LIFETIME)
        return ZoneSafety(**dict(test), zone=zone, basis=basis, since_resumption=since_resumption)


def build_test_inputs(
    cases: pl.DataFrame, zone: ActingZone
) -> tuple[ZoneHistory, dict[str, tuple[Ints, list[str]]]]:
    """Return the history of `zone` in `cases`, and its patients' strata as `monitor_zone` takes them."""
    history, is_first = build_zone_history(
        cases, pl.col("zone") == zone, _LABEL if zone == "rule_out" else ~_LABEL
    )
    strata = {}
    for column in STRATUM_COLUMNS:
        if cases[column].count() and (cells := cases[column].filter(pl.Series(is_first))).count():
            codes, spellings = encode_cells(cells)
            keys = normalize_values(spellings)
            names = {key: spelling for key, spelling in zip(keys[::-1], spellings[::-1], strict=True) if key}
            ranks = {key: rank for rank, key in enumerate(key for key in dict.fromkeys(keys) if key)}
            code_ranks = np.array([*(ranks.get(key, -1) for key in keys), -1])
            strata[column] = code_ranks[codes], [names[key] for key in ranks]
    return history, strata


def check_calibration(lock: Lock) -> HarmTest | None:
    """Return a harmful test if the lock's own calibration cohort refutes the monitored sensitivity.

    A lock of ledger format 6 that certifies only an NPV can rule out most of a rare cancer. That must not
    wait for more cancers to be missed.
    """
    thresholds = lock.thresholds
    if (zone := thresholds.rule_out) is None or thresholds.targets.method != "certified":
        return None
    tolerated = round(1 - lock.monitored_sensitivity, 12)
    if zone.missed_positives <= tolerated * thresholds.positives:  # spares most scorings the import of SciPy
        return None
    probability = float(compute_p_value(zone.missed_positives, thresholds.positives, tolerated))
    if probability > _CALIBRATION_ALPHA:
        return None
    return HarmTest(
        measure="sensitivity",
        stratum=Stratum(column="cohort", name="calibration"),
        state="harmful",
        tolerated_rate=tolerated,
        trials=thresholds.positives,
        errors=zone.missed_positives,
        evidence=1 / max(probability, 1e-80),
        trials_at_alarm=None,
    )


@log_step("apply stopping rule", count_name="changed")
def apply_stopping_rule(study: Study, ledger: Ledger, endpoint: str) -> bool:
    """Suspend each harmful zone of `endpoint`, and set its audit probability. Return whether either changed.

    Earlier locks can suspend a zone too: outcomes lag, so a new lock would otherwise evade the rule.
    """
    first_event, tests = get_last_event(ledger), tuple[ZoneSafety, ...]()
    time, expiry = ledger.get_current_time(), Expiry()
    # Scoring usually follows an outcome file, whose ingestion has just applied the rule to the same events.
    no_change = DerivedResult(ledger, f"stopping-rule-{endpoint}", study.settings.model_dump_json(), time)
    if no_change.read() is not None:
        return False
    roles = read_lock_roles(ledger).get(endpoint)
    for activation in roles.activations if roles else ():
        stored, controls = activation.stored, read_controls(ledger)
        if not stored.lock.stopping_rule.tolerated:
            continue
        decisions = read_counted_decisions(
            ledger, stored, first_event, SOURCE_COLUMNS, with_identifiers=False
        )
        if roles and stored is roles.current:
            decisions = add_shadow_decisions(ledger, stored, first_event, SOURCE_COLUMNS, decisions)
        cases = SafetyCases.from_decisions(study, stored, decisions, time, expiry=expiry)
        tests = cases.assess_zones(controls)
        harmful = [t.zone for t in tests if requires_suspension(t, list_harmful_zones(controls, endpoint))]
        for zone in harmful:
            for scope, test in cases.find_harmful_scopes(controls, zone).items():
                add_change(
                    ledger, "suspend", zone, _ACTOR, _explain_suspension(stored, test), endpoint, scope
                )
                log_event("zone suspended", logging.WARNING, endpoint=endpoint, zone=zone)
        if harmful:
            tests = cases.assess_zones(read_controls(ledger))

    controls = read_controls(ledger)
    is_elevated = has_elevated_evidence(tests)
    if controls.mode == "live" and is_elevated != controls.is_audit_raised(endpoint):
        value, reason = (
            ("raised", "Recent missed positives have raised the evidence of harm.")
            if is_elevated
            else ("normal", "The evidence of harm has fallen.")
        )
        add_change(ledger, "audit", value, _ACTOR, reason, endpoint)
        log_event("audit probability changed", endpoint=endpoint, state=value)
    if get_last_event(ledger) > first_event:
        return True
    no_change.write(b"", expiry.time)
    return False


def has_elevated_evidence(safety: Iterable[ZoneSafety]) -> bool:
    """Return whether a rule-out test of the study's own cases calls for reading every rule-out."""
    return any(
        test.state in ("elevated", "warning")
        for zone in safety
        if zone.zone == "rule_out"
        and zone.basis != "external"
        and zone.verdict != "harmful"
        and not zone.scope
        for test in zone.tests
    )


def requires_suspension(test: ZoneSafety, suspended_zones: Sequence[str]) -> bool:
    """Return whether `test` shows harm to the study's own cases in a zone that is not yet suspended."""
    is_harmful = test.verdict == "harmful" and test.basis != "external"
    return is_harmful and test.scope is None and test.zone not in suspended_zones


def list_harmful_zones(controls: Controls, endpoint: str) -> list[str]:
    """Return the zones of `endpoint` that the stopping rule has suspended at every site and scanner."""
    return [s.zone for s in controls.get_suspensions(endpoint) if s.zone != "all" and not s.scope.values]


def select_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return `harmful` if any of `verdicts` is, and `acceptable` only if all are and there is at least
    one.
    """
    distinct = set(verdicts)
    if "harmful" in distinct:
        return "harmful"
    return "acceptable" if distinct == {"acceptable"} else "insufficient_evidence"


def select_internal_verdicts(safety: Iterable[ZoneSafety]) -> list[ZoneSafety]:
    """Return the verdicts on the study's own cases, or the external ones if it has no such case."""
    tests = list(safety)
    internal = [test for test in tests if test.basis != "external"]
    if any(test.patients for test in internal) or len(internal) == len(tests):
        return internal
    return [test for test in tests if test.patients]


def _explain_suspension(stored: StoredLock, safety: ZoneSafety) -> str:
    strongest = max(
        (test for test in safety.tests if test.state == "harmful"), key=lambda test: test.evidence
    )
    return f"Under lock {stored.lock_id[:12]}, {describe_harm_test(safety.zone, strongest)}."


def _get_basis(before_outcome: pl.Series) -> Basis | None:
    if not before_outcome.count():
        return None
    return "prospective" if before_outcome.all() else "mixed" if before_outcome.any() else "replay"
