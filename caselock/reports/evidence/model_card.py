"""The page of the model card."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from caselock.reports import messages
from caselock.reports.evidence import checklist, survival, validation
from caselock.reports.evidence.characteristics import build_characteristics_section
from caselock.reports.evidence.components import AUC_METHOD, is_significant
from caselock.reports.evidence.survival_curves import build_curves_section
from caselock.reports.formats import format_count, format_percent, format_time
from caselock.reports.names import VERDICTS
from caselock.reports.page import Facts, Page, Part, Table
from caselock.schemas.attribution import list_attributions
from caselock.schemas.evidence.model_card import CohortDescription, ModelCard

_MIN_VALIDATION_POSITIVES = 100
"""The usual minimum for a validation (Collins, Ogundimu and Altman 2016)."""


def build_page(card: ModelCard) -> Page:
    """Describe the page for `card`."""
    performance: list[Part] = []
    headline, sentences = "Its performance cannot be measured yet.", list[str]()
    if result := card.validation:
        headline, sentences = validation.build_headline(result), list(validation.build_key_findings(result))
        performance = [part for parts in validation.build_page(result).sections.values() for part in parts]
    elif prognosis := card.survival:
        headline, sentences = survival.build_headline(prognosis), list(survival.build_summary(prognosis))
        performance = list(build_curves_section(prognosis))
    elif card.lock.model and card.lock.model.gain:
        headline = f"Measured {messages.describe_fit(card.lock.model)}."
    if card.lock.stopping_rule.tolerated:
        missed = format_count(card.missed_positives, "missed positive")
        sentences.append(f"Monitoring's verdict: {VERDICTS[card.verdict].lower()}, with {missed}.")
    if card.verdict == "harmful":
        headline = f"Monitoring has found this lock harmful. {headline}"
    if card.replaced_at:
        sentences.insert(0, f"This lock was replaced on {format_time(card.replaced_at, card.time_zone)}.")
    if card.checklist:
        sentences.append(checklist.summarise_items(card.checklist))
    if card.lock.model:
        sentences += list_attributions([card.lock.model.scorer.get("learner")])
    return Page(
        title="Model card",
        headline=headline,
        sentences=sentences,
        missed=card.verdict == "harmful"
        or bool(card.validation and validation.count_missed_positives(card.validation)),
        sections={
            "Intended use": list(_describe_intended_use(card)),
            "Model": [Facts(list(_describe_model(card)))],
            "Data": list(_build_data_section(card)),
            "Performance": performance,
            "Limits": list(_describe_limits(card)),
            **(checklist.build_item_sections(card.checklist, card.lock.endpoint) if card.checklist else {}),
        },
        method=[
            "Everything but the authors' text comes from the ledger. Performance counts only cases with an "
            "outcome, and leaves out patients that the model or its thresholds were made from, except as the "
            "calibration cohort.",
            *[AUC_METHOD] * bool(card.validation),
            checklist.METHOD,
        ],
    )


def _describe_intended_use(card: ModelCard) -> Iterator[str]:
    lock = card.lock
    yield lock.settings.intended_use or "No statement of intended use was locked. It follows from the policy:"
    yield f"It scores one case at a time for {lock.endpoint} ({card.question})."
    yield from card.decision_summary


def _describe_model(card: ModelCard) -> Iterator[tuple[str, str]]:
    lock = card.lock
    yield "Lock", f"{card.lock_id}, by {lock.locked_by} on {format_time(lock.locked_at, card.time_zone)}."
    if model := lock.model:
        yield "Model", f"{model.description}; file {model.digest[:12]}."
        yield "In training", f"{messages.describe_fit(model)}."
        fixed_settings = {
            name: value for name, value in model.fixed.items() if name != "biomarkers"
        }  # in describe_lock
        yield from (
            (name.replace("_", " ").capitalize(), str(value)) for name, value in fixed_settings.items()
        )
    else:
        yield "Model", messages.describe_untrained(lock)
    yield "Inputs", ", ".join(column.name for column in lock.inputs) + "."
    yield from card.lock_summary
    yield "Software", ", ".join(f"{name} {version}" for name, version in lock.software.items()) + "."


def format_period(cohort: CohortDescription, time_zone: str) -> str:
    """Return the months in `time_zone` of the first and last accession of `cohort`."""
    times = (time for time in (cohort.first_accession, cohort.last_accession) if time)
    months = (f"{time.astimezone(ZoneInfo(time_zone)):%b %Y}" for time in times)
    return " to ".join(dict.fromkeys(months)) or "not given"


def _build_data_section(card: ModelCard) -> Iterator[Part]:
    rows = [
        [
            cohort.name,
            *map(format_count, (cohort.cases, cohort.patients, cohort.positives)),
            format_period(cohort, card.time_zone),
        ]
        + [format_count(number) if number else "not given" for number in (cohort.sites, cohort.scanners)]
        for cohort in card.cohorts
    ]
    if card.lock.model:
        training = card.lock.model.training
        rows.insert(
            0,
            [
                "training",
                *map(format_count, (training.cases, training.patients, training.positives)),
                "",
                "",
                "",
            ],
        )
    positives = "Events" if card.has_censoring else "Positives"
    yield Table(["Cohort", "Cases", "Patients", positives, "Accessioned", "Sites", "Scanners"], rows)
    if card.characteristics:
        yield from build_characteristics_section(card.characteristics)


def _describe_limits(card: ModelCard) -> Iterator[str]:
    lock, cohorts = card.lock, {cohort.name: cohort for cohort in card.cohorts}
    yield (
        "It is for research. Its figures hold only for patients, laboratories and scanners like those above."
    )
    for name, kind in (
        ("external", "an external cohort"),
        ("prospective", "cases decided before their outcome"),
    ):
        if name not in cohorts:
            yield f"It has not been tested on {kind}."
    held_out_positives = sum(cohort.positives for name, cohort in cohorts.items() if name != "calibration")
    if 0 < held_out_positives < _MIN_VALIDATION_POSITIVES:
        yield (
            f"It has met only {held_out_positives:,} positive cases outside development, so its estimates "
            "are imprecise."
        )
    if lock.model is None:
        yield "The model was trained elsewhere. The ledger cannot show that these patients were new to it."
    if lock.thresholds.rule_out:
        targets = lock.thresholds.targets
        source = "the expected prevalence" if targets.prevalence else "the calibration cohort's prevalence"
        yield (
            f"The rule-out threshold was set for {source} of {format_percent(lock.thresholds.prevalence)}. "
            "Its NPV is lower where positives are more common."
        )
        if targets.sensitivity is None:
            yield (
                "The rule-out threshold has no sensitivity target. Where positives are rare, it can meet its "
                "NPV and still rule out many of them."
            )
    if lock.stopping_rule.tolerated and lock.thresholds.targets.method != "certified":
        yield "The thresholds met their targets only as observed. They are not certified."
    yield from (
        f"No {shortfall.zone.replace('_', '-')} zone. {shortfall.reason}"
        for shortfall in lock.thresholds.shortfalls
    )
    if not any(cohort.sites > 1 for cohort in card.cohorts):
        yield "No cohort records more than one site, so variation between sites is unknown."
    slope = card.validation.calibration.slope if card.validation and card.validation.calibration else None
    if slope and is_significant(slope.p_value):
        yield "The calibration slope differs from 1: do not read the scores as probabilities."
