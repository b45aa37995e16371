"""The sentences and the figures' values on one patient's sheet."""

from collections.abc import Iterator
from dataclasses import dataclass

from caselock.reports.case_labels import format_name, list_label_choices
from caselock.reports.formats import format_count, format_percent, join_with_and
from caselock.reports.therapy.board import AXIS_MAXIMA, build_headline, build_sentences
from caselock.reports.therapy.formatting import format_change, format_estimate
from caselock.schemas.attribution import list_attributions
from caselock.schemas.lock import Lock
from caselock.schemas.patient import Assessment, Driver, Probability
from caselock.schemas.policy import Outcome
from caselock.stats.score_interval import MIN_PATIENTS_PER_CLASS


@dataclass(frozen=True)
class DriverRow:
    """A driver for display. `length` is its effect as a signed fraction of the largest."""

    label: str
    comparison: str
    effect: str
    length: float


@dataclass(frozen=True)
class Sheet:
    """The text of a sheet. `outcome` sets the units, and `axis_maximum` the end of the interval bars."""

    headline: str
    sentences: list[str]
    cautions: list[str]
    interval_method: str
    driver_method: str
    drivers: list[DriverRow]
    outcome: Outcome
    axis_maximum: float


def build_sheet(assessment: Assessment, lock: Lock) -> Sheet:
    """Return the text for `assessment`, which was made with `lock`."""
    outcome: Outcome = "pcr"
    if therapy := assessment.therapy:
        assert therapy.advice is not None
        outcome, headline = therapy.settings.outcome, build_headline(therapy)
        sentences = list(build_sentences(therapy))
        subject = f"the {'chance of pCR' if outcome == 'pcr' else 'RCB score'} with {therapy.advice.leading}"
        interval_method = (
            "Each interval is for the mean outcome of such patients. It combines the variation among "
            f"{therapy.settings.refits} refits on half of the training patients with the standard error of "
            "the similar patients who received the plan."
        )
    else:
        assert assessment.probability is not None
        title, *_ = list_label_choices(lock.endpoint, lock.settings.labels).values()
        name = format_name(lock.endpoint)
        event = name if title.lower() in ("positive", name.lower()) else f"{name} ({title.lower()})"
        headline = f"{event}: a probability of {format_percent(assessment.probability.value)}."
        sentences, interval_method = _describe_calibration(assessment.probability)
        sentences += list_attributions([lock.settings.scorer.get("learner")])
        subject = "the probability"
    if assessment.driver_method == "shap":
        driver_method = "Each bar is a SHAP value: the feature's contribution to the log odds."
    else:
        driver_method = (
            f"Each bar is how much {subject} differs from that of an otherwise equal patient with the "
            "typical value, which is the median or the most frequent value in the lock's cohort."
        )
    largest = max((abs(driver.effect) for driver in assessment.drivers), default=1)
    return Sheet(
        headline,
        sentences,
        list(_list_cautions(assessment)),
        interval_method,
        f"{driver_method} It describes the model, and is no evidence of a cause.",
        [_build_driver_row(assessment, driver, outcome, largest) for driver in assessment.drivers],
        outcome,
        AXIS_MAXIMA[outcome],
    )


def _describe_calibration(probability: Probability) -> tuple[list[str], str]:
    patients = format_count(probability.calibration_patients, "calibration patient")
    if (rate := probability.calibrated) is None:
        return ["There is no interval, so the uncertainty of this probability is unknown."], (
            f"An interval needs {MIN_PATIENTS_PER_CLASS} patients with each outcome, and the lock has fewer "
            f"among its {patients}."
        )
    sentence = (
        f"Among patients with this score, the calibration cohort puts the rate at "
        f"{format_estimate(rate, 'pcr')}."
    )
    group = f"of the subtype {probability.subtype}" if probability.subtype else "taken together"
    return [sentence], (
        f"The interval is the profile-likelihood interval of a logistic calibration curve, fitted to the "
        f"{patients} {group}, on whom the model was not trained. It is for the rate among such patients, not "
        "for one patient's own risk."
    )


def _list_cautions(assessment: Assessment) -> Iterator[str]:
    if probability := assessment.probability:
        rate = probability.calibrated
        if rate and not (rate.lower or 0) <= probability.value <= (rate.upper or 0):
            yield "The model's probability is outside that interval, so it is miscalibrated at this score."
        if probability.is_extrapolated:
            yield "No calibration patient had so extreme a score, so the interval is an extrapolation."
        if names := assessment.outside_cohort:
            yield f"No calibration patient had so extreme a value of {join_with_and(names)}."
    if names := assessment.imputed:
        yield f"Imputed from RNA: {join_with_and(names, 6)}."
    if names := assessment.missing:
        yield f"Missing, and taken as the training cohort's median: {join_with_and(names, 6)}."
    yield from assessment.notes


def _build_driver_row(assessment: Assessment, driver: Driver, outcome: Outcome, largest: float) -> DriverRow:
    comparison = assessment.inputs.get(driver.name, "")
    if (reference := driver.reference) is None:
        effect = f"{driver.effect:+.2f}"
    else:
        comparison += f", typical {reference}" if isinstance(reference, str) else f", typical {reference:.4g}"
        effect = format_change(driver.effect, outcome) + " points" * (outcome == "pcr")
    return DriverRow(format_name(driver.name), comparison, effect, driver.effect / largest)
