"""Rule-out and rule-in zones."""

from typing import Any, override

import polars as pl

from caselock.policies.base import Calibration, DecisionContext, EndpointPolicy, Lines, PeriodCases, Rule
from caselock.policies.rates import select_first_cases
from caselock.reports.formats import format_count, format_lower_bound, format_percent, format_score
from caselock.reports.messages import describe_thresholds
from caselock.schemas.lock import Lock
from caselock.schemas.monitoring import Period, Presentation, PrevalenceCheck
from caselock.schemas.safety import ActingZone, StoppingRule
from caselock.schemas.settings import EndpointSettings
from caselock.schemas.thresholds import ThresholdSelection
from caselock.stats.binomial import compute_lower_bound
from caselock.stats.surveillance import PATIENTS_PER_YEAR, is_prevalence_exceeded
from caselock.stats.thresholds import convert_predictive_value

OTHER_CASES_ARE_READ = (
    "Any case that is not ruled out goes to a person. So does any with a missing or invalid input."
)
NO_RULE_OUT_ZONE = Rule(pl.lit(True), "review", pl.lit("the lock has no rule-out zone"))


class TriagePolicy(EndpointPolicy):
    """Rules low scores out and high scores in. It is selected by `targets`."""

    sorts_cases = lists_scored_cases = True

    @classmethod
    @override
    def applies_to(cls, settings: EndpointSettings) -> bool:
        return settings.targets.rules_out or settings.targets.ppv is not None

    @override
    def build_lock_fields(self, calibration: Calibration) -> dict[str, Any]:
        fields = calibration.threshold_fields
        return fields | {"stopping_rule": self._build_stopping_rule(fields["thresholds"])}

    @override
    def describe_lock(self, lock: Lock) -> Lines:
        return describe_thresholds(lock.thresholds)

    @override
    def describe_use(self, lock: Lock) -> list[str]:
        sentences = []
        if rule_out := lock.thresholds.rule_out:
            sentences.append(f"A score at or below {format_score(rule_out.threshold)} rules the case out.")
        if rule_in := lock.thresholds.rule_in:
            sentences.append(f"A score at or above {format_score(rule_in.threshold)} rules it in.")
        return [*sentences, OTHER_CASES_ARE_READ]

    @override
    def build_rules(self, context: DecisionContext) -> list[Rule]:
        rules = []
        for zone, is_inside in _build_zone_conditions(context.lock, pl.col("score")).items():
            name = zone.replace("_", "-")
            # Nobody acts on an external case, so a suspension leaves it alone.
            if zone in context.suspended_zones:
                is_withheld = is_inside & context.suspended_zones[zone] & ~pl.col("external")
                rules.append(Rule(is_withheld, "review", pl.lit(f"{name} is suspended")))
            side = "above" if zone == "rule_in" else "below"
            rules.append(Rule(is_inside, zone, pl.lit(f"at or {side} the {name} threshold")))
        if context.lock.thresholds.rule_out is None:
            return [*rules, NO_RULE_OUT_ZONE]
        return [*rules, Rule(pl.lit(True), "review", pl.lit("above the rule-out threshold"))]

    @override
    def build_drift_shares(self, lock: Lock) -> dict[str, pl.Expr]:
        conditions = _build_zone_conditions(lock, pl.col("decided_score"))
        return {f"{zone.replace('_', '-')} share": conditions[zone] for zone in reversed(conditions)}

    @override
    def summarise_period(self, cases: PeriodCases) -> dict[str, Any]:
        return {"prevalence": _check_prevalence(cases)} if cases.lock.thresholds.rule_out else {}

    @override
    def present_period(self, period: Period) -> Presentation:
        thresholds, zone, sentences = period.lock.thresholds, period.zones[0], []
        sentences += [shortfall.reason for shortfall in thresholds.shortfalls if shortfall.zone == "rule_out"]
        if zone.cases:
            pending = (
                f"; outcomes are pending for {format_count(zone.pending)} of those" if zone.pending else ""
            )
            sentences.append(
                f"The lock ruled out {format_count(zone.cases)} of {format_count(period.cases, 'case')} "
                f"({format_percent(zone.cases / period.cases)}){pending}."
            )
        if thresholds.rule_out and not thresholds.is_certified:
            bound = format_lower_bound(thresholds.rule_out.npv_lower_bound)
            sentences.append(
                f"The threshold is not certified: its calibration supports an NPV of only {bound}."
            )
        return Presentation(headline=build_rule_out_headline(period), sentences=tuple(sentences))

    def _build_stopping_rule(self, thresholds: ThresholdSelection) -> StoppingRule:
        """By default a zone may err as often as its target allows, or without one as calibration supports."""
        stopping, targets = self.settings.stopping, self.settings.targets
        tolerated: dict[ActingZone, float] = {}
        if thresholds.rule_out:
            supported_npv = convert_predictive_value(
                thresholds.rule_out.npv_lower_bound,
                thresholds.positives / thresholds.cases,
                thresholds.prevalence,
            )
            allowed = round(1 - (targets.npv or supported_npv), 12)
            tolerated["rule_out"] = allowed if stopping.max_miss_rate is None else stopping.max_miss_rate
        if thresholds.rule_in and targets.ppv:
            allowed = round(1 - targets.ppv, 12)
            tolerated["rule_in"] = allowed if stopping.max_false_rate is None else stopping.max_false_rate
        return StoppingRule(tolerated=tolerated, alpha=stopping.alpha)


def build_rule_out_headline(period: Period) -> str:
    """Return the headline of a `period` in which no positive case was ruled out."""
    zone = period.zones[0]
    if period.lock.thresholds.rule_out is None:
        return "This lock has no rule-out zone, so no case is ruled out."
    if not zone.cases:
        return "No case has been ruled out in this period."
    if not zone.negative:
        return "No ruled-out case has an outcome that can be counted yet."
    return f"No missed positive among the {format_count(zone.negative, 'ruled-out case')} with an outcome."


def _build_zone_conditions(lock: Lock, score: pl.Expr) -> dict[str, pl.Expr]:
    """Return whether `score` is in each zone of `lock`. Rule-in comes first, and takes precedence."""
    rule_in, rule_out = lock.thresholds.rule_in, lock.thresholds.rule_out
    conditions = {"rule_in": score >= rule_in.threshold} if rule_in else {}
    return conditions | ({"rule_out": score <= rule_out.threshold} if rule_out else {})


def build_unsuspended_zone(lock: Lock) -> pl.Expr:
    """Return the zone that each decision of `lock` would have had without a suspension."""
    conditions = _build_zone_conditions(lock, pl.col("decided_score"))
    return pl.coalesce(*(pl.when(inside).then(pl.lit(zone)) for zone, inside in conditions.items()), "zone")


def _check_prevalence(cases: PeriodCases) -> PrevalenceCheck:
    thresholds, label, weight = cases.lock.thresholds, pl.col("label"), pl.col("weight")
    tested = cases.tested.select("label", "audited", "weight", "patient", "external")
    first_cases = select_first_cases(tested).filter(external=False).tail(PATIENTS_PER_YEAR)
    # An assumption that comes from the calibration cohort is itself an estimate.
    negative_count = (1 - thresholds.prevalence) * thresholds.patients
    limit = thresholds.targets.prevalence or 1 - float(
        compute_lower_bound(negative_count, thresholds.patients)
    )
    verified = first_cases.filter(label.is_not_null(), pl.col("audited").fill_null(True))
    positive = first_cases["label"].fill_null(False).to_numpy()
    return PrevalenceCheck(
        assumed=thresholds.prevalence,
        stated=thresholds.targets.prevalence is not None,
        observed=verified.select((label * weight).sum() / weight.sum()).item() if verified.height else None,
        exceeded=is_prevalence_exceeded(positive, limit, cases.lock.stopping_rule.alpha),
    )
