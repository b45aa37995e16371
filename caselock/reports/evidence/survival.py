"""The page of the survival report."""

from collections.abc import Iterator, Sequence

from caselock.reports.evidence.components import (
    MAX_GROUPS_IN_SUMMARY,
    describe_range,
    format_chi_square,
    is_above_chance,
    is_below_chance,
)
from caselock.reports.evidence.hazard_models import (
    build_models_section,
    build_proportional_hazards_section,
    describe_hazard_models,
    describe_model_checks,
)
from caselock.reports.evidence.regression import TERMS_METHOD
from caselock.reports.evidence.survival_curves import (
    build_curves_section,
    build_incidence_section,
    format_duration,
    format_probability,
    format_time_point,
)
from caselock.reports.formats import format_count, format_percent, format_with_ci, format_with_interval
from caselock.reports.page import Forest, Page, Part
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.association import ChiSquare
from caselock.schemas.evidence.survival import Survival

__all__ = ["build_curves_section", "build_headline", "build_page", "build_summary"]

_MIN_FRACTION_AT_RISK = 0.1
"""Without a horizon, the summary uses the last landmark with this fraction of the patients at risk."""


def build_page(result: Survival) -> Page:
    """Describe the page for `result`."""
    sections: dict[str, Sequence[Part]] = {"By cohort": list(_build_cohorts_section(result))}
    sd = result.score_sd
    if risks := result.competing_risks:
        measure = "Cause-specific hazard ratio"
        sections |= {
            "Cumulative incidence": list(build_incidence_section(result, risks)),
            "Fine-Gray regression": list(
                build_models_section(risks.fine_gray, sd, "Subdistribution hazard ratio", "fine-gray", False)
            ),
            "Cause-specific Cox regression: the event": list(
                build_models_section(result, sd, measure, "cox", False)
            ),
            "Cause-specific Cox regression: the competing event": list(
                build_models_section(risks.competing_cause_specific, sd, measure, "cox-competing", False)
            ),
            "Survival without either event": list(build_curves_section(result)),
        }
    else:
        sections["Survival curves"] = list(build_curves_section(result))
        sections["Cox regression"] = list(build_models_section(result, sd, "Hazard ratio", "cox"))
    sections["Proportional hazards"] = list(build_proportional_hazards_section(result))
    return Page(
        "Survival",
        build_headline(result),
        list(build_summary(result)),
        sections,
        list(_describe_method(result)),
    )


def build_headline(result: Survival) -> str:
    """State the pooled C-index of `result`, or else the incidence or survival at the horizon."""
    return _describe_discrimination(result) if _leads_with_score(result) else _describe_outcome(result)


def build_summary(result: Survival) -> Iterator[str]:
    """Yield sentences on the groups, cohorts, hazard ratios, tests and model checks of `result`."""
    risks = result.competing_risks
    if not _leads_with_score(result):
        yield from _describe_groups(result)
        if result.c_index:
            yield _describe_discrimination(result)
    if len(result.cohorts) > MAX_GROUPS_IN_SUMMARY:
        yield describe_range("C-index", "cohorts", [cohort.c_index for cohort in result.cohorts])
    for cohort in result.cohorts if len(result.cohorts) <= MAX_GROUPS_IN_SUMMARY else ():
        yield (
            f"{cohort.name}: C-index {format_with_interval(cohort.c_index)} with "
            f"{format_count(cohort.events, 'event')}."
        )
    if risks:
        yield from describe_hazard_models(risks.fine_gray, "subdistribution hazard ratio")
    if result.c_index or not risks:  # a second list of the covariates is left to the tables
        yield from describe_hazard_models(result, "cause-specific hazard ratio" if risks else "hazard ratio")
    if result.c_index and result.risk_groups is None:
        yield (
            "There are no risk groups, since a cut-off must come from other patients: give --cutoff or "
            "--internal."
        )
    for curves in result.kaplan_meier if _leads_with_score(result) else ():
        yield from _describe_test("Log-rank test", curves.by, curves.log_rank)
    if result.missing_covariates:
        yield (
            "Left out of the adjusted models for a missing value: "
            f"{format_count(result.missing_covariates, 'patient')}."
        )
    yield from describe_model_checks(result)
    yield from result.notes


def _leads_with_score(result: Survival) -> bool:
    return bool(result.c_index) and not result.competing_risks and result.horizon is None


def _describe_discrimination(result: Survival) -> str:
    assert result.c_index is not None
    verdict = "The score is not shown to predict the event"
    if is_above_chance(result.c_index):
        verdict = "Higher scores go with earlier events"
    elif is_below_chance(result.c_index):
        verdict = "The score points the wrong way, since higher scores go with later events"
    measure = "cause-specific C-index" if result.competing_risks else "C-index"
    return f"{verdict}: {measure} {format_with_ci(result.c_index)} in {_format_counts(result)}."


def _format_counts(result: Survival) -> str:
    return f"{format_count(result.cases, 'patient')} with {format_count(result.events, 'event')}"


def _choose_landmark(result: Survival) -> int:
    """Return the index of the landmark that the summary describes."""
    landmarks = result.kaplan_meier[-1].groups[0].landmarks
    if result.horizon is not None:
        return [landmark.time for landmark in landmarks].index(result.horizon)
    candidates = [index for index, landmark in enumerate(landmarks) if landmark.time] or [0]
    minimum = _MIN_FRACTION_AT_RISK * result.cases
    return max((index for index in candidates if landmarks[index].at_risk >= minimum), default=candidates[0])


def _describe_outcome(result: Survival) -> str:
    index = _choose_landmark(result)
    landmark = result.kaplan_meier[-1].groups[0].landmarks[index]
    time = format_time_point(result, landmark.time)
    if risks := result.competing_risks:
        incidence = risks.cumulative_incidence[-1].groups[0].landmarks[index].cumulative_incidence
        return (
            f"The cumulative incidence of the event at {time} is {format_probability(incidence)}, in "
            f"{_format_counts(result)} and {format_count(risks.competing_events, 'competing event')}."
        )
    return (
        f"Survival without the event at {time} is {format_probability(landmark.survival)}, in "
        f"{_format_counts(result)}."
    )


def _describe_groups(result: Survival) -> Iterator[str]:
    index = _choose_landmark(result)
    if risks := result.competing_risks:
        overall = risks.cumulative_incidence[-1].groups[0].landmarks[index]
        yield (
            f"That of the competing event is {format_probability(overall.competing_incidence)}, with "
            f"{overall.at_risk:,} still at risk. One minus Kaplan-Meier, which censors competing events, "
            f"would overstate the incidence as {format_percent(overall.one_minus_kaplan_meier)}."
        )
        for incidence in risks.cumulative_incidence[:-1]:
            estimates = {
                group.name: group.landmarks[index].cumulative_incidence for group in incidence.groups
            }
            yield from _describe_estimates("Incidence", incidence.by, estimates)
            yield from _describe_test("Gray's test", incidence.by, incidence.gray_test)
        return
    median = result.kaplan_meier[-1].groups[0].median_survival
    yield f"The median is {'not reached' if median is None else format_duration(result, median)}."
    for curves in result.kaplan_meier[:-1]:
        estimates = {group.name: group.landmarks[index].survival for group in curves.groups}
        yield from _describe_estimates("Survival", curves.by, estimates)
        yield from _describe_test("Log-rank test", curves.by, curves.log_rank)


def _describe_estimates(measure: str, by: str, estimates: dict[str, Estimate]) -> Iterator[str]:
    if len(estimates) <= MAX_GROUPS_IN_SUMMARY:
        parts = [f"{name}: {format_probability(estimate)}" for name, estimate in estimates.items()]
        yield f"{measure} at that time by {by}. {'; '.join(parts)}."


def _describe_test(name: str, by: str, test: ChiSquare | None) -> Iterator[str]:
    if test:
        yield f"{name} by {by}: {format_chi_square(test)}."


def _build_cohorts_section(result: Survival) -> Iterator[Part]:
    if result.cohorts:
        rows = [(f"{cohort.name} (n = {cohort.cases:,})", cohort.c_index) for cohort in result.cohorts]
        yield Forest("cohorts", "C-index by cohort.", "C-index", [*rows, ("Pooled", result.c_index)], 0.5)


def _describe_method(result: Survival) -> Iterator[str]:
    if result.c_index:
        source = (
            f"{result.resamples:,} bootstrap resamples" if result.resamples else "the infinitesimal jackknife"
        )
        interval = f" Its interval uses the variance of {source}, on the logit scale." * bool(
            result.c_index.se
        )
        yield (
            "The C-index is Harrell's: among pairs whose order of events is known, the share in which the "
            f"higher score failed first.{interval} It depends on how long patients were followed."
        )
    if result.competing_risks:
        yield (
            "The cumulative incidence is the probability of having had the event, given that the competing "
            "event precludes it. It is Aalen and Johansen's estimate, with a log-log interval, and Gray's "
            "test "
            "compares it between groups. A Fine-Gray ratio describes the effect on that incidence, and has a "
            "robust variance. A cause-specific ratio describes the rate among patients who have had neither "
            "event. The two can differ when a variable affects the competing event."
        )
    yield (
        "Each patient counts once. Ticks on a curve mark censoring. Kaplan-Meier intervals are Greenwood's, "
        "on the log-log scale. Cox models use Efron's method for ties. Each ratio's interval and p-value are "
        f"both Wald's. {TERMS_METHOD}"
    )
    if result.risk_groups and result.risk_groups.adjusted_curves:
        yield (
            "Adjusted curves average the model's prediction over all patients, with each put in one risk "
            "group and then the other."
        )
    yield (
        "The check of proportional hazards is Grambsch and Therneau's score test of the Cox model against "
        "Kaplan-Meier time. Where it fails, the hazard ratio is an average over the follow-up."
    )
    if result.stratified:
        yield "The C-index, tests and models compare patients only within a stratum. The curves do not."
    if result.delayed_entry:
        yield (
            "A patient is at risk only after their entry time, so the curves are conditional on being free "
            "of events at the first entry."
        )
