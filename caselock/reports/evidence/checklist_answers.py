"""What the ledger knows about each TRIPOD+AI item of a model card."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from caselock.reports import messages
from caselock.reports.evidence import model_card
from caselock.reports.formats import format_count, format_percent, format_time, format_with_ci, join_with_and
from caselock.schemas.evidence.checklist import SECTIONS
from caselock.schemas.evidence.model_card import CardItem, ModelCard
from caselock.schemas.lock import CohortUse


class _Answer(NamedTuple):
    """The ledger's text for the item `key`. Unless it `is_complete`, a person must add to it."""

    key: str
    text: str
    is_complete: bool = False


def build_card_items(
    card: ModelCard, author_texts: Mapping[str, str], dropped: Mapping[str, int]
) -> tuple[CardItem, ...]:
    """Return every item of the checklist for `card`.

    Args:
        card: The lock, its cohorts and its performance.
        author_texts: The authors' text, by the item's key.
        dropped: The number of cases that the evaluation left out, by cause.
    """
    answers = {
        answer.key: answer
        for answer in (
            *_answer_purpose_items(card),
            *_answer_data_items(card, dropped),
            *_answer_model_items(card),
            *_answer_performance_items(card),
        )
        if answer.text
    }
    items = []
    for section, definitions in SECTIONS.items():
        for definition in definitions:
            answer, author_text = answers.get(definition.key), author_texts.get(definition.key, "").strip()
            items.append(
                CardItem(
                    **definition._asdict(),
                    section=section,
                    ledger_text=answer.text if answer else None,
                    author_text=author_text or None,
                    status="author" if author_text else "ledger" if answer and answer.is_complete else "open",
                )
            )
    return tuple(items)


def _answer_purpose_items(card: ModelCard) -> Iterator[_Answer]:
    lock = card.lock
    study_kind = "Development and evaluation" if lock.model else "Evaluation"
    yield _Answer("title", f"{study_kind} of a prediction model for {lock.endpoint}.")
    yield _Answer("abstract", "The summary at the top of this card gives the results.")
    yield _Answer("intended_use", lock.settings.intended_use or "")
    origin = "trained" if lock.model else "not trained"
    yield _Answer("objectives", f"{study_kind}: the model was {origin} in this workspace.")
    yield _Answer("limitations", "The section Limits lists those that the ledger shows.")


def _answer_data_items(card: ModelCard, dropped: Mapping[str, int]) -> Iterator[_Answer]:
    lock, cohorts = card.lock, card.cohorts
    development = {"training": lock.model.training} if lock.model else {}
    if lock.calibration.cases and not lock.settings.plans:
        development["calibration"] = lock.calibration
    noun = "event" if card.has_censoring else "positive"
    sizes = "; ".join(
        f"{name}, {format_count(use.patients, 'patient')} with {format_count(use.positives, noun)} in "
        f"{format_count(use.cases, 'case')}"
        for name, use in ({cohort.name: cohort for cohort in cohorts} | development).items()
    )
    yield _Answer("analysis_sizes", _format_sentence(sizes), is_complete=True)
    yield _Answer("sample_size", "Item 21 gives the sizes. The ledger does not hold the reasons for them.")
    names = list(dict.fromkeys([*development, *(cohort.name for cohort in cohorts)]))
    yield _Answer("data_sources", f"Cohorts: {join_with_and(names)}." if names else "")
    periods = [
        f"{cohort.name}, {model_card.format_period(cohort, card.time_zone)}"
        for cohort in cohorts
        if cohort.first_accession
    ]
    has_all_dates = len(periods) == len(names) and not card.has_censoring
    yield _Answer("dates", f"Accessioned: {'; '.join(periods)}." if periods else "", has_all_dates)
    sites = "; ".join(f"{c.name}, {format_count(c.sites, 'site')}" for c in cohorts if c.sites)
    yield _Answer("setting", _format_sentence(sites))
    eligible = dict(card.lock_summary).get("Only for")
    yield _Answer("eligibility", f"Only cases where {eligible}" if eligible else "")
    plans = lock.settings.plans
    yield _Answer("treatments", f"The model chooses among {join_with_and(plans)}." if plans else "")
    yield _Answer(
        "data_preparation",
        "Every row was validated on arrival by the same rules, and a row that failed was quarantined.",
    )
    yield _Answer("outcome", f"{lock.endpoint} ({card.question}).")
    if any(cohort.name == "prospective" for cohort in cohorts):
        yield _Answer(
            "outcome_blinding",
            "Prospective cases were decided before their outcome was recorded. The ledger cannot show "
            "whether those who judged the outcome saw the decision.",
        )
    exclusions = [
        f"From {name}: {text}"
        for name, use in development.items()
        for _, text in messages.describe_left_out(use)
    ]
    if dropped:
        causes = "; ".join(f"{count:,} because {cause}" for cause, count in dropped.items())
        exclusions.append(f"From the evaluation: {causes}.")
    left_out = f"Left out. {' '.join(exclusions)}" if exclusions else "No ingested case was left out."
    yield _Answer("missing_data", f"A case without an outcome is never counted as negative. {left_out}")
    yield _Answer("participant_flow", "Items 11 and 21 count the cases from their ingestion onwards.")
    yield _Answer("partitions", _describe_partitions(development), is_complete=bool(lock.model))
    yield _Answer("characteristics", "The section Data describes each cohort.")
    rates = "; ".join(
        f"{name}, {format_percent(use.positives / use.cases)}"
        for name, use in ({cohort.name: cohort for cohort in cohorts} | development).items()
    )
    yield _Answer(
        "cohort_comparison",
        f"Cases with the outcome: {rates}. The section Data compares the cohorts." if len(names) > 1 else "",
    )


def _describe_partitions(development: Mapping[str, CohortUse]) -> str:
    uses = {"training": "fitted the model", "calibration": "set the thresholds"}
    sentences = [f"The {name} cohort {uses[name]}." for name in development]
    return " ".join([*sentences, "Those patients are left out of every other cohort's results."])


def _answer_model_items(card: ModelCard) -> Iterator[_Answer]:
    lock, model = card.lock, card.lock.model
    inputs = [column.name for column in lock.inputs]
    yield _Answer("predictors", f"The lock reads {join_with_and(inputs)}." if inputs else "")
    software = f"caselock {lock.software['caselock']}" if "caselock" in lock.software else "caselock"
    yield _Answer(
        "code_sharing", f"The lock was made with {software}. The section Model lists its libraries."
    )
    if model:
        yield _Answer("model_building", f"{model.description}. In training: {messages.describe_fit(model)}.")
        yield _Answer("model_access", f"The model file has the SHA-256 digest {model.digest}.")
        computation = f"caselock computed them from the model file {model.digest[:12]}, under this lock."
        yield _Answer("prediction_method", computation, is_complete=True)
    else:
        yield _Answer("prediction_method", messages.describe_untrained(lock))
    output = [*card.decision_summary, "The section Model gives the targets and how they were met."]
    yield _Answer("model_output", " ".join(output[: None if lock.stopping_rule.tolerated else -1]), True)
    yield _Answer(
        "poor_inputs",
        "A case whose input is invalid or unreadable, or that lacks a required input, goes to a person and "
        "is never ruled out.",
        is_complete=True,
    )
    history = [f"Earlier locks of this endpoint: {card.earlier_locks:,}."] * bool(card.earlier_locks)
    if card.replaced_at:
        history.append(f"This lock was replaced on {format_time(card.replaced_at, card.time_zone)}.")
    if history:
        yield _Answer("updating_methods", " ".join(history))
        yield _Answer("updating_results", "Each lock has its own card, and `report compare` compares two.")
    else:
        yield _Answer("updating_methods", "None in this workspace: this is the endpoint's only lock.", True)
        yield _Answer("updating_results", "There is no updated model in this workspace.", True)


def _answer_performance_items(card: ModelCard) -> Iterator[_Answer]:
    if result := card.validation:
        measures = ["the AUC", *["average precision"] * bool(result.average_precision)]
        estimates = [f"{'Macro-AUC' if result.classes else 'AUC'} {format_with_ci(result.auc)}"]
        if result.calibration:
            measures += ["the Brier score", "calibration", "net benefit"]
            estimates.append(f"calibration slope {format_with_ci(result.calibration.slope, 2)}")
        if result.at_thresholds:
            measures.append("the errors at the locked thresholds")
        yield _Answer("measures", f"The card reports {join_with_and(measures)}.")
        scope = "development" if result.internal else "held-out"
        yield _Answer("performance", f"In {result.cases:,} {scope} cases: {'; '.join(estimates)}.")
        yield from _answer_cluster_items([site.auc.estimate for site in result.sites])
    elif card.survival and card.survival.c_index:
        yield _Answer("measures", "The card reports the C-index and Kaplan-Meier curves.")
        yield _Answer("performance", f"C-index {format_with_ci(card.survival.c_index)}.")


def _answer_cluster_items(site_aucs: Sequence[float | None]) -> Iterator[_Answer]:
    if len(aucs := [auc for auc in site_aucs if auc is not None]) > 1:
        yield _Answer(
            "cluster_methods",
            "Performance is estimated at each site, with small sites merged. Intervals allow for patients "
            "who have several cases.",
            is_complete=True,
        )
        results = f"Across {len(aucs)} sites, the AUC runs from {min(aucs):.3f} to {max(aucs):.3f}."
        yield _Answer("cluster_results", results, is_complete=True)


def _format_sentence(text: str) -> str:
    return text and f"{text[0].upper()}{text[1:]}."
