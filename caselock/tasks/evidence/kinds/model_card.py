"""The model card of a lock, from the ledger and the authors' text in the settings."""

import polars as pl

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.reports.evidence.checklist_answers import build_card_items
from caselock.reports.evidence.model_card import build_page
from caselock.schemas.evidence.model_card import CohortDescription, ModelCard
from caselock.schemas.frozen import Frozen
from caselock.tasks.evidence.characteristics import describe_study_cohorts
from caselock.tasks.evidence.kinds import Kind, survival, validation
from caselock.tasks.evidence.ledger_data import LedgerData
from caselock.tasks.evidence.rows import PATIENT, Data, Field, Rows
from caselock.tasks.evidence.scores import read_scored_rows
from caselock.tasks.locking.lock import describe_lock
from caselock.tasks.monitoring.report import build_monitoring

_PROVENANCE = [
    validation.SITE_FIELD,
    Field("scanner", "category", gaps=True, optional=True),
    Field("accessioned_at", "variable", gaps=True),
]


class Options(Frozen):
    """A model card has no options, so that every reader gets the same one."""


def run_model_card(data: Data, _: Options) -> tuple[ModelCard, Rows]:
    """Return the model card of the lock of `data`, with the rows used.

    Raises:
        CaselockError: `data` is a table, which has no lock.
    """
    if not isinstance(data, LedgerData):
        raise CaselockError("A model card describes a lock.\nMake it in a workspace.")
    discrimination = prognosis = None
    policy = build_policy(data.lock.settings)
    if policy.evidence_report == "survival":
        rows = data.read([*survival.SURVIVAL_FIELDS, *_PROVENANCE])
        positive = pl.col("event")
        evaluated = rows.held_out(()).keep_first_per_patient().frame
        if evaluated["event"].any() and evaluated["score"].n_unique() > 1:
            prognosis = survival.analyse_rows(data, rows, survival.Options())[0]
    elif policy.evidence_report == "policy":
        rows, positive = (
            data.read([Field("truth", "label"), *_PROVENANCE], may_be_empty=True),
            pl.col("truth"),
        )
    else:
        scored = read_scored_rows(data, _PROVENANCE)
        discrimination, rows = validation.validate_rows(data, scored, validation.Options(bootstraps=0))
        positive = pl.col("truth") == (data.labels.positive_class if scored.classes else True)

    with data.study.workspace.ledger(read_only=True) as ledger:
        monitoring = build_monitoring(ledger, data.moment)
    [period] = (
        lock_period
        for endpoint in monitoring.endpoints
        for lock_period in endpoint.periods
        if lock_period.lock_id == data.stored.lock_id
    )
    card = ModelCard(
        lock_id=data.stored.lock_id,
        lock=data.lock,
        replaced_at=period.ended_at,
        verdict=period.verdict,
        missed_positives=period.missed_positives,
        cohorts=[
            _describe_cohort(name, rows.select_cohorts([name]), positive) for name in rows.list_cohorts()
        ],
        validation=discrimination,
        survival=prognosis,
        question=policy.question,
        decision_summary=tuple(policy.describe_use(data.lock)),
        lock_summary=tuple(describe_lock(data.lock)),
        has_censoring=policy.has_censoring,
        time_zone=monitoring.time_zone,
        characteristics=describe_study_cohorts(data) if rows.frame.height else None,
        earlier_locks=data.moment.group_locks_by_endpoint()[data.lock.endpoint].index(data.stored),
    )
    author_texts = data.study.settings.model_card.get(data.lock.endpoint, {})
    return card.model_copy(update={"checklist": build_card_items(card, author_texts, rows.dropped)}), rows


def _describe_cohort(name: str, rows: Rows, positive: pl.Expr) -> CohortDescription:
    counts = rows.frame.select(
        cases=pl.len(),
        patients=pl.col(PATIENT).n_unique(),
        positives=positive.sum(),
        first_accession=pl.col("accessioned_at").min(),
        last_accession=pl.col("accessioned_at").max(),
        **{f"{c}s": pl.col(c).drop_nulls().n_unique() if c in rows else 0 for c in ("site", "scanner")},
    )
    return CohortDescription(name=name, **counts.row(0, named=True))


KIND = Kind(Options, run_model_card, build_page, outcome="any", page_per_lock=True)
