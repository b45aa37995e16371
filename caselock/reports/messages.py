"""Results in plain sentences, shared by the terminal and the pages."""

from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_lower_bound,
    format_percent,
    format_score,
    format_target,
)
from caselock.reports.names import ZONES
from caselock.reports.therapy.formatting import describe_gain
from caselock.schemas.biomarkers import TITLES
from caselock.schemas.lock import CohortUse, Lock, TrainedModel
from caselock.schemas.targets import Targets
from caselock.schemas.thresholds import (
    SecondReview,
    SecondReviewSelection,
    ThresholdSelection,
    Zones,
)

Lines = list[tuple[str, str]]


def describe_targets(targets: Targets) -> str:
    """Return `targets` and their method as a phrase."""
    named = {"NPV": targets.npv, "sensitivity": targets.sensitivity, "PPV": targets.ppv}
    listed = ", ".join(f"{name} {format_target(share)}" for name, share in named.items() if share is not None)
    if targets.method == "certified":
        return f"{listed}, to be certified with {format_target(targets.confidence)} confidence"
    return f"{listed}, as observed (empirical: not certified)"


def describe_thresholds(selection: ThresholdSelection) -> Lines:
    """Return the cohort, targets, zones and notes of `selection`."""
    auc = "" if selection.auc is None else f"; AUC {format_fixed(selection.auc)}"
    cohort = f"{format_count(selection.cases, 'case')} of {format_count(selection.patients, 'patient')}"
    lines = [("Cohort", f"{cohort}, {format_count(selection.positives)} positive{auc}.")]
    if selection.targets.rules_out or selection.targets.ppv:
        lines += [("Targets", describe_targets(selection.targets) + "."), *_describe_zones(selection)]
        lines.append(("Prevalence", _describe_prevalence(selection)))
    return lines + [("Note", note) for note in selection.notes]


def _describe_prevalence(selection: ThresholdSelection) -> str:
    if selection.targets.prevalence:
        return (
            f"The targets hold at the expected prevalence of {format_percent(selection.prevalence)}. The "
            "figures above are this cohort's, in which it is "
            f"{format_percent(selection.positives / selection.cases)}."
        )
    return (
        f"Assumed to be {format_percent(selection.prevalence)}, as in this cohort. If positives are more "
        "common in use, the NPV is lower: state the expected prevalence."
    )


def describe_lock_inputs(lock: Lock) -> Lines:
    """Return what `lock` measures biomarkers on, and which cases it was made without."""
    return [*_describe_biomarkers(lock), *describe_left_out(lock.calibration)]


def describe_untrained(lock: Lock) -> str:
    """Return where the scores of `lock`, which has no trained model, come from."""
    scorer = lock.settings.scorer
    if name := scorer.get("biomarker"):
        return f"The H&E biomarker {TITLES[name]}" + (
            ", from the case file." if not lock.settings.biomarkers else "."
        )
    if scorer["kind"] != "imported":
        return f"The {scorer['kind']} scorer, which is not trained."
    return f"Scores imported with each case, from {scorer.get('model') or 'a model that was not named'}."


def _describe_biomarkers(lock: Lock) -> Lines:
    if (settings := lock.settings.biomarkers) is None:
        return []
    networks = " and ".join(f"{role} {digest[:12]}" for role, digest in lock.measured_with.items())
    source = f"slides, by {networks}" if networks else "the masks that cases list"
    minimum_area = f"Under {settings.min_tumour_mm2:g} mm2 of tumour, a case goes to review"
    return [("Biomarkers", f"Measured on {source}. {minimum_area}.")]


def describe_fit(model: TrainedModel) -> str:
    """Return the held-out performance of `model` as a phrase."""
    figures = {"AUC": model.cv_auc, "macro-AUC": model.macro_auc, "C-index": model.c_index}
    measured = ", ".join(
        f"{name} {format_fixed(value)}" for name, value in figures.items() if value is not None
    )
    if model.gain:
        return f"by {model.measured_by}, {describe_gain(model.gain, model.scorer['outcome'])}"
    return f"{measured}, by {model.measured_by}" if measured else "too few held-out cases to measure it"


def describe_left_out(use: CohortUse) -> Lines:
    """Return how many cases of the cohort `use` were left out, by cause."""
    causes = {"there is no outcome": use.without_outcome, **use.unusable}
    parts = [f"{format_count(number, 'case')} where {cause}" for cause, number in causes.items() if number]
    return [("Left out", "; ".join(parts) + ".")] if parts else []


def describe_comparison(selection: ThresholdSelection) -> Lines:
    """Return the zones of the method that does not decide in `selection`."""
    other = selection.comparison
    if other is None or not (other.targets.rules_out or other.targets.ppv):
        return []
    return [("Targets", describe_targets(other.targets) + "."), *_describe_zones(other)]


def _describe_zones(zones: Zones) -> Lines:
    lines = []
    if rule_out := zones.rule_out:
        lines.append(
            (
                "Rule-out",
                f"Score at or below {format_score(rule_out.threshold)}: "
                f"{format_count(rule_out.cases, 'case')} (coverage {format_percent(rule_out.coverage)}), "
                f"{format_count(rule_out.missed_positives, 'missed positive')}. NPV "
                f"{format_percent(rule_out.npv)}, which supports "
                f"{format_lower_bound(rule_out.npv_lower_bound)}; sensitivity "
                f"{format_percent(rule_out.sensitivity)}, which supports "
                f"{format_lower_bound(rule_out.sensitivity_lower_bound)}; specificity "
                f"{format_percent(rule_out.specificity)}.",
            )
        )
    if rule_in := zones.rule_in:
        lines.append(
            (
                "Rule-in",
                f"Score at or above {format_score(rule_in.threshold)}: {format_count(rule_in.cases, 'case')} "
                f"(coverage {format_percent(rule_in.coverage)}), "
                f"{format_count(rule_in.false_positives, 'false positive')}. PPV "
                f"{format_percent(rule_in.ppv)}, which supports "
                f"{format_lower_bound(rule_in.ppv_lower_bound)}.",
            )
        )
    lines += [(ZONES[shortfall.zone], f"No zone. {shortfall.reason}") for shortfall in zones.shortfalls]
    return sorted(lines, key=lambda line: line[0] != "Rule-out")


def describe_second_review(selection: SecondReviewSelection) -> Lines:
    """Return the targets and the threshold of `selection`, or why it has none."""
    targets = selection.targets
    aim = (
        f"rescue at least {format_target(targets.min_rescue_rate)}, burden at most "
        f"{format_target(targets.max_burden)}"
        if targets.sensitivity is None
        else f"sensitivity {format_target(targets.sensitivity)}"
    )
    lines = [
        (
            "First calls",
            f"{format_count(selection.initially_negative)} negative, of which "
            f"{format_count(selection.missed_positives)} missed a positive. Target: {aim}.",
        )
    ]
    if selection.second_review:
        lines.append(("Second review", _describe_review_threshold(selection.second_review)))
    elif selection.shortfall:
        lines.append(("Second review", f"None. {selection.shortfall.reason}"))
    if selection.comparison:
        lines.append(("For comparison", _describe_review_threshold(selection.comparison)))
    return lines


def _describe_review_threshold(chosen: SecondReview) -> str:
    needed = format_fixed(chosen.number_needed_to_review, 1)
    return (
        f"Score at or above {format_score(chosen.threshold)} ({chosen.method}): "
        f"{format_count(chosen.rescued)} rescued in {format_count(chosen.reviews, 'review')}. Rescue rate "
        f"{format_percent(chosen.rescue_rate)}, which supports "
        f"{format_lower_bound(chosen.rescue_rate_lower_bound)}; burden {format_percent(chosen.burden)}, at "
        f"most {format_percent(chosen.burden_upper_bound)}; number needed to review {needed}; sensitivity "
        f"{format_percent(chosen.sensitivity)}, which supports "
        f"{format_lower_bound(chosen.sensitivity_lower_bound)}; specificity "
        f"{format_percent(chosen.specificity)}."
    )
