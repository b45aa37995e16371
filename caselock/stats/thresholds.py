"""Selection of the rule-out and rule-in thresholds."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from caselock.schemas.targets import DEFAULT_SENSITIVITY, Targets
from caselock.schemas.thresholds import RuleIn, RuleOut, Shortfall, ThresholdSelection, TradeOff, Zones
from caselock.stats.arrays import Flags, Floats, Ints, as_flags, as_patients, as_scores
from caselock.stats.binomial import compute_lower_bound, compute_p_value
from caselock.stats.fixed_sequence import certify_zones
from caselock.stats.shortfalls import explain_predictive_shortfall, explain_sensitivity_shortfall
from caselock.stats.sweep import ThresholdCounts, count_by_threshold, reject_reversed_score

_COHORT_GROWTH_FACTORS = np.geomspace(1.05, 100, 95).tolist()


def select_thresholds(
    scores: ArrayLike, truth: ArrayLike, targets: Targets, patients: ArrayLike | None = None
) -> ThresholdSelection:
    """Select the rule-out and rule-in zones that meet `targets`.

    The `certified` method meets each zone's targets with the stated confidence, by exact binomial tests in a
    fixed sequence. Among the certified rule-out thresholds it takes the one with the most negatives minus
    positives, and no certified zone ends on cases of the wrong class. The `empirical` method is BRAVE's: the
    widest zone whose observed rates meet the targets. Both assume that the scores within each class are
    distributed in use as they are here. A prespecified threshold is only tested, and its zone is returned
    whether or not it `meets_targets`.

    Args:
        scores: One finite score for each case. A higher score means that a positive is more likely.
        truth: 1 for a positive case and 0 for a negative one.
        targets: The required NPV, sensitivity and PPV, and the expected prevalence.
        patients: Each case's patient. Bounds then hold both for cases and for patients: a patient is in a
            zone with any of their cases, and is an error if any of those is.

    Returns:
        The zones, a shortfall with its cause for each zone that cannot be made, and the other method's zones.

    Raises:
        CaselockError: The arrays are empty, invalid or of different lengths, or the score is reversed.
    """
    values = as_scores(scores)
    positive = as_flags(truth, values.size, "truth")
    groups = None if patients is None else as_patients(patients, values.size)
    ascending = count_by_threshold(values, positive, groups)
    descending = count_by_threshold(-values, ~positive, groups) if targets.ppv is not None else None
    reject_reversed_score(ascending)

    zones = _select_zones(ascending, descending, targets)
    other_targets = _switch_method(targets)
    return ThresholdSelection(
        **dict(zones),
        cases=values.size,
        patients=int(ascending.patients[-1]),
        positives=int(ascending.events[-1]),
        auc=ascending.auc,
        notes=_build_notes(ascending, zones, has_patients=groups is not None),
        comparison=_select_zones(ascending, descending, other_targets) if other_targets else None,
        assumed_prevalence=targets.prevalence or float(positive.mean()),
    )


def compute_trade_off(
    scores: ArrayLike,
    truth: ArrayLike,
    patients: ArrayLike | None = None,
    confidence: float = 0.95,
    points: int = 200,
) -> TradeOff:
    """Return the coverage, NPV and sensitivity of ruling out at up to `points` thresholds.

    `scores`, `truth` and `patients` are as in `select_thresholds`. `confidence` is that of the NPV's bound.
    """
    values = as_scores(scores)
    counts = count_by_threshold(
        values, as_flags(truth, values.size, "truth"), as_patients(patients, values.size)
    )
    indices = np.unique(np.searchsorted(counts.cases, np.linspace(1, values.size, points)))
    return TradeOff(
        threshold=counts.thresholds[indices].tolist(),
        share_ruled_out=(counts.cases[indices] / values.size).tolist(),
        share_negative=(1 - counts.events[indices] / counts.cases[indices]).tolist(),
        share_negative_lower_bound=_compute_predictive_bound(counts, indices, confidence).tolist(),
        share_of_positives_kept=(1 - counts.events[indices] / max(counts.events[-1], 1)).tolist(),
    )


def convert_predictive_value(value: float, error_fraction: float, new_error_fraction: float) -> float:
    """Return the NPV or PPV `value` of a zone in a population with another class balance (Bayes' rule).

    `error_fraction` and `new_error_fraction` are the fractions of the class that does not belong in the zone,
    where `value` holds and in the other population. For an NPV they are the prevalences.
    """
    odds_ratio = new_error_fraction * (1 - error_fraction) / (error_fraction * (1 - new_error_fraction))
    return value / (value + (1 - value) * odds_ratio)


@dataclass(frozen=True)
class _ZoneSearch:
    """The search for one zone's threshold. The events of `counts` are the cases that would be errors."""

    zone: Literal["rule_out", "rule_in"]
    counts: ThresholdCounts
    targets: Targets

    @property
    def sensitivity(self) -> float | None:
        return self.targets.sensitivity if self.zone == "rule_out" else None

    @property
    def predictive_value(self) -> float | None:
        """The NPV or PPV that this cohort must show, for the target to hold at the expected prevalence."""
        target = self.targets.npv if self.zone == "rule_out" else self.targets.ppv
        if target is None or (prevalence := self.targets.prevalence) is None:
            return target
        error_fraction = prevalence if self.zone == "rule_out" else 1 - prevalence
        return convert_predictive_value(
            target, error_fraction, self.counts.events[-1] / self.counts.cases[-1]
        )

    def find_threshold(self, upper_limit: float = math.inf) -> int | Shortfall:
        """Return the index of the zone's threshold, which is below `upper_limit`, or why there is none."""
        counts = self.counts
        if (auc := counts.auc) is None:
            return Shortfall(
                zone=self.zone, reason="The cohort has only one class, so it cannot test the score."
            )
        if auc <= 0.5:
            return Shortfall(
                zone=self.zone, reason=f"The score does not separate the classes (AUC {auc:.3f})."
            )
        if self._test_observed_rates()[-1]:
            return Shortfall(zone=self.zone, reason=self._explain_trivial_target())
        passed = self._test_thresholds()
        if not passed.any():
            return self._explain_shortfall()
        candidates = np.flatnonzero(passed & (counts.thresholds < upper_limit))
        if not candidates.size:
            reason = "The rule-in zone takes the cases it needs. Raise the PPV target."
            return Shortfall(zone=self.zone, reason=reason)
        if self.zone == "rule_out" and self.targets.method == "certified":
            return int(candidates[np.argmax((counts.cases - 2 * counts.events)[candidates])])
        return int(candidates[-1])

    def test_prespecified(self, threshold: float) -> tuple[int, bool] | Shortfall:
        """Return the index of the zone up to `threshold`, and whether that zone meets the targets."""
        counts, confidence = self.counts, self.targets.confidence
        index = int(np.searchsorted(counts.thresholds, threshold, side="right")) - 1
        if counts.auc is None or index < 0:
            cause = "has only one class" if counts.auc is None else "has no score inside it"
            return Shortfall(
                zone=self.zone, reason=f"The prespecified zone cannot be tested: the cohort {cause}."
            )
        passed = bool(self._test_observed_rates()[index])
        if self.targets.method == "certified":
            passed &= float(_compute_predictive_bound(counts, index, confidence)) >= (
                self.predictive_value or 0
            )
            passed &= _compute_sensitivity_bound(counts, index, confidence) >= (self.sensitivity or 0)
        return index, passed

    def _test_observed_rates(self) -> Flags:
        cases, errors = self.counts.cases, self.counts.events
        passed = np.ones(cases.size, dtype=np.bool_)
        if self.predictive_value is not None:
            passed &= (cases - errors) / cases >= self.predictive_value
        if self.sensitivity is not None:
            passed &= (errors[-1] - errors) / errors[-1] >= self.sensitivity
        return passed

    def _test_thresholds(self, growth_factor: float = 1) -> Flags:
        """Return the thresholds that would pass in a cohort of `growth_factor` times this one's size."""
        passed, confidence = self._test_observed_rates(), self.targets.confidence
        if self.targets.method == "empirical" or not passed.any():
            return passed
        # A threshold that adds only errors gains nothing, however much the targets allow.
        passed &= np.diff(self.counts.cases - self.counts.events, prepend=0) > 0
        # A zone must pass every test, so the tests need no correction (an intersection-union test).
        for independent_counts in self.counts.independent_counts:
            trials, errors = growth_factor * np.array(independent_counts)
            if self.predictive_value is not None:
                passed &= certify_zones(trials, errors, self.predictive_value, confidence)
            if self.sensitivity is not None and passed.any():
                passed[_count_sensitive_thresholds(errors, self.sensitivity, confidence) :] = False
        return passed

    def _explain_trivial_target(self) -> str:
        prevalence = self.targets.prevalence
        fraction = 1 - self.counts.events[-1] / self.counts.cases[-1]
        if self.zone == "rule_in":
            return (
                f"{prevalence or fraction:.1%} of all cases are positive, so the target would rule in "
                "everyone. Raise it."
            )
        return (
            f"{1 - prevalence if prevalence else fraction:.1%} of all cases are negative, so the target "
            "would rule out everyone, with every positive case. Raise the NPV target or add a sensitivity "
            "target."
        )

    def _explain_shortfall(self) -> Shortfall:
        counts, confidence = self.counts, self.targets.confidence
        predictive_value, sensitivity = self.predictive_value, self.sensitivity
        wrong_class, end = ("positive", "lowest") if self.zone == "rule_out" else ("negative", "highest")
        if self.targets.method == "empirical":
            return Shortfall(
                zone=self.zone, reason=f"Too many of the {end} scores belong to {wrong_class} cases."
            )
        if 1 in (predictive_value, sensitivity):
            reason = "No cohort of any size can certify a target of 1. Lower it, or use the empirical method."
            return Shortfall(zone=self.zone, reason=reason)

        explanations = []
        if predictive_value is not None:
            npv_search = _ZoneSearch(self.zone, counts, self.targets.model_copy(update={"sensitivity": None}))
            if not npv_search._test_thresholds().any():
                is_converted = self.targets.prevalence is not None
                explanations.append(
                    explain_predictive_shortfall(
                        counts, self.zone, predictive_value, confidence, is_converted
                    )
                )
        if sensitivity is not None:
            minimum, reason = explain_sensitivity_shortfall(counts, sensitivity, confidence)
            if minimum or not explanations:
                explanations.append((minimum, reason))
        cases_needed, reasons = explanations[0][0], [reason for _, reason in explanations]

        factors = _COHORT_GROWTH_FACTORS
        step = bisect_left(factors, True, key=lambda factor: bool(self._test_thresholds(factor).any()))
        cohort_size = math.ceil(factors[step] * counts.cases[-1] / 10) * 10 if step < len(factors) else None
        reasons.append(
            "More cases like these are unlikely to help: lower the target or improve the score."
            if cohort_size is None
            else f"The cohort is too small: roughly {cohort_size:,} cases like these would be needed."
        )
        return Shortfall(
            zone=self.zone, reason=" ".join(reasons), cases_needed=cases_needed, cohort_needed=cohort_size
        )


def _count_sensitive_thresholds(errors: Floats, sensitivity: float, confidence: float) -> int:
    """Return how many of the lowest thresholds certify `sensitivity`. The p-value grows with `errors`."""

    def is_failing(index: int) -> bool:
        return bool(compute_p_value(errors[-1] - errors[index], errors[-1], sensitivity) > 1 - confidence)

    return bisect_left(range(errors.size), True, key=is_failing)


def _switch_method(targets: Targets) -> Targets | None:
    if targets.rule_out_threshold is not None or targets.rule_in_threshold is not None:
        return None
    if targets.method == "certified":
        return targets.model_copy(update={"method": "empirical", "npv": None if targets.npv is None else 1.0})
    if 1 in (targets.npv, targets.sensitivity, targets.ppv):
        return None
    return targets.model_copy(update={"method": "certified"})


def _select_zones(ascending: ThresholdCounts, descending: ThresholdCounts | None, targets: Targets) -> Zones:
    targets = targets.fill_defaults()
    rule_out = rule_in = None
    shortfalls = []
    if descending is not None:
        search, fixed = _ZoneSearch("rule_in", descending, targets), targets.rule_in_threshold
        # A prespecified rule-out zone keeps its cases.
        limit = math.inf if targets.rule_out_threshold is None else -targets.rule_out_threshold
        match search.find_threshold(limit) if fixed is None else search.test_prespecified(-fixed):
            case int(index):
                rule_in = _build_rule_in(descending, index, targets.confidence)
            case (int(index), bool(passed)):
                rule_in = _build_rule_in(descending, index, targets.confidence)
                rule_in = rule_in.model_copy(update={"threshold": fixed, "meets_targets": passed})
            case Shortfall() as shortfall:
                shortfalls.append(shortfall)
    if targets.rules_out:
        search, fixed = _ZoneSearch("rule_out", ascending, targets), targets.rule_out_threshold
        # A case that can be ruled in is never ruled out.
        limit = rule_in.threshold if rule_in else math.inf
        match search.find_threshold(limit) if fixed is None else search.test_prespecified(fixed):
            case int(index):
                rule_out = _build_rule_out(ascending, index, targets.confidence)
            case (int(index), bool(passed)):
                rule_out = _build_rule_out(ascending, index, targets.confidence)
                rule_out = rule_out.model_copy(update={"threshold": fixed, "meets_targets": passed})
            case Shortfall() as shortfall:
                shortfalls.insert(0, shortfall)
    return Zones(targets=targets, rule_out=rule_out, rule_in=rule_in, shortfalls=tuple(shortfalls))


def _compute_predictive_bound(counts: ThresholdCounts, index: int | Ints, confidence: float) -> Floats:
    bounds = [
        compute_lower_bound((trials - errors)[index], trials[index], confidence)
        for trials, errors in counts.independent_counts
    ]
    return np.asarray(np.min(bounds, axis=0))


def _build_rule_out(counts: ThresholdCounts, index: int, confidence: float) -> RuleOut:
    cases, missed, positives = int(counts.cases[index]), int(counts.events[index]), int(counts.events[-1])
    negatives = int(counts.cases[-1]) - positives
    return RuleOut(
        threshold=float(counts.thresholds[index]),
        cases=cases,
        patients=int(counts.patients[index]),
        coverage=cases / int(counts.cases[-1]),
        missed_positives=missed,
        npv=(cases - missed) / cases,
        npv_lower_bound=float(_compute_predictive_bound(counts, index, confidence)),
        sensitivity=(positives - missed) / positives,
        sensitivity_lower_bound=_compute_sensitivity_bound(counts, index, confidence),
        specificity=(cases - missed) / negatives if negatives else None,
    )


def _compute_sensitivity_bound(counts: ThresholdCounts, index: int, confidence: float) -> float:
    return min(
        float(compute_lower_bound(errors[-1] - errors[index], errors[-1], confidence))
        for _, errors in counts.independent_counts
    )


def _build_rule_in(counts: ThresholdCounts, index: int, confidence: float) -> RuleIn:
    cases, false_positives = int(counts.cases[index]), int(counts.events[index])
    return RuleIn(
        threshold=-float(counts.thresholds[index]),
        cases=cases,
        patients=int(counts.patients[index]),
        coverage=cases / int(counts.cases[-1]),
        false_positives=false_positives,
        ppv=(cases - false_positives) / cases,
        ppv_lower_bound=float(_compute_predictive_bound(counts, index, confidence)),
    )


def _build_notes(counts: ThresholdCounts, zones: Zones, has_patients: bool) -> tuple[str, ...]:
    notes = (
        [] if has_patients else ["No patient_id was given, so each case is taken to be a different patient."]
    )
    if counts.patients[-1] < counts.cases[-1]:
        notes.append(
            f"The {counts.cases[-1]:,} cases come from {counts.patients[-1]:,} patients. Bounds allow for "
            "that, and hold both for cases and for patients."
        )
    targets = zones.targets
    for name, zone, threshold in (
        ("rule-out", zones.rule_out, targets.rule_out_threshold),
        ("rule-in", zones.rule_in, targets.rule_in_threshold),
    ):
        if zone and threshold is not None:
            result = "meets its targets" if zone.meets_targets else "does NOT meet its targets"
            level = f" with {targets.confidence * 100:g}% confidence" * (targets.method == "certified")
            notes.append(f"The {name} threshold is prespecified, and {result}{level}.")
    if zones.rule_out and zones.rule_out.sensitivity < DEFAULT_SENSITIVITY:
        notes.append(
            f"The rule-out zone holds {1 - zones.rule_out.sensitivity:.0%} of all positive cases. "
            "A sensitivity target limits that share."
        )
    return tuple(notes)
