"""Risk groups for a time to an event."""

from typing import Any, override

import polars as pl

from caselock.errors import CaselockError
from caselock.intake.table import select_problems
from caselock.policies.base import Calibration, DecisionContext, EndpointPolicy, Lines, PeriodCases, Rule
from caselock.policies.cut_offs import describe_cut_off, describe_unscored, select_cut_off
from caselock.reports.formats import format_count, format_score
from caselock.schemas.columns import Column
from caselock.schemas.lock import CutOff, Lock
from caselock.schemas.monitoring import Period, Presentation, RiskGroup
from caselock.schemas.settings import EndpointSettings
from caselock.stats.evidence.c_index import c_index

_REVERSAL_CONFIDENCE = 0.98  # a one-sided p of 0.01, as for an AUC


class SurvivalPolicy(EndpointPolicy):
    """Puts each case at high or low risk, and rules nothing in or out. It is selected by `survival`."""

    has_censoring = True
    evidence_report = "survival"

    def __init__(self, settings: EndpointSettings) -> None:
        super().__init__(settings)
        assert settings.survival is not None
        self._survival = settings.survival

    @classmethod
    @override
    def applies_to(cls, settings: EndpointSettings) -> bool:
        return settings.survival is not None

    @override
    def validate_settings(self, is_combined: bool) -> None:
        if is_combined or self.settings.labels.classes:
            raise CaselockError(
                "a survival endpoint takes no targets, second_review, testing or classes, because a censored "
                "case is not a negative"
            )

    @property
    @override
    def question(self) -> str:
        return f"time to event, in {self._survival.time_unit}"

    @property
    @override
    def outcome_columns(self) -> list[Column]:
        return [Column(name="time", kind="number", minimum=0)]

    @override
    def parse_outcomes(
        self, rows: pl.DataFrame, is_own_row: pl.Expr
    ) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
        is_missing = is_own_row & pl.col("time").is_null()
        return rows, [
            select_problems(rows, is_missing, "time", "time is present", pl.lit("time is missing."))
        ]

    @override
    def build_lock_fields(self, calibration: Calibration) -> dict[str, Any]:
        times, events, scores = calibration.cases.select("time", "label", "score")
        index = c_index(times, events, scores, resamples=200, confidence=_REVERSAL_CONFIDENCE)
        if index.estimate == 0 or (index.upper is not None and index.upper < 0.5):
            raise CaselockError(
                "The score points the wrong way: cases with higher scores go longer without the event "
                f"(C-index {index.estimate:.3f}).\nA higher score must mean a higher risk. Reverse the score."
            )
        return {"risk": select_cut_off(calibration.scored, self._survival.high_risk_share)}

    @override
    def describe_lock(self, lock: Lock) -> Lines:
        risk = _get_cut_off(lock)
        return [
            (
                "Cohort",
                f"{format_count(lock.calibration.cases, 'case')}, {format_count(risk.positives, 'event')}.",
            ),
            ("High risk", f"{describe_cut_off(risk)}, with {format_count(risk.positives_above, 'event')}."),
        ]

    @override
    def describe_use(self, lock: Lock) -> list[str]:
        return [
            f"A score at or above {format_score(_get_cut_off(lock).threshold)} puts the patient in the "
            "high-risk group."
        ]

    @override
    def build_rules(self, context: DecisionContext) -> list[Rule]:
        is_high = pl.col("score") >= _get_cut_off(context.lock).threshold
        return [
            Rule(is_high, "review", pl.lit("high risk: at or above the cut-off")),
            Rule(~is_high, "review", pl.lit("low risk: below the cut-off")),
        ]

    @override
    def build_decision_columns(self, context: DecisionContext) -> dict[str, pl.Expr]:
        is_high = pl.col("score") >= _get_cut_off(context.lock).threshold
        return {"risk_group": pl.when(is_high).then(pl.lit("high")).when(~is_high).then(pl.lit("low"))}

    @override
    def build_decision_counts(self) -> dict[str, pl.Expr]:
        return {"high_risk": (pl.col("risk_group") == "high").sum()}

    @property
    @override
    def ranked_list(self) -> pl.Expr:
        return pl.col("risk_group") + "_risk"

    @property
    @override
    def stores_further_columns(self) -> bool:
        return True

    @override
    def build_drift_shares(self, lock: Lock) -> dict[str, pl.Expr]:
        return {"high-risk share": pl.col("decided_score") >= _get_cut_off(lock).threshold}

    @override
    def summarise_period(self, cases: PeriodCases) -> dict[str, Any]:
        return {"risk_groups": tuple(_count_risk_group(cases.counted, name) for name in ("high", "low"))}

    @override
    def present_period(self, period: Period) -> Presentation:
        high, low = period.risk_groups
        sentences = [
            f"At {group.name} risk: {format_count(group.events, 'event')}, {format_count(group.censored)} "
            "censored."
            for group in period.risk_groups
            if group.events or group.censored
        ]
        if pending := high.pending + low.pending:
            sentences.append(f"No follow-up yet: {format_count(pending, 'case')}.")
        sentences += describe_unscored(period)
        return Presentation(
            headline=(
                f"{format_count(high.cases, 'case')} at high risk and {format_count(low.cases)} at low risk."
            ),
            sentences=tuple(sentences),
            sections=("risk_groups.html",),
        )


def _get_cut_off(lock: Lock) -> CutOff:
    assert lock.risk is not None
    return lock.risk


def _count_risk_group(cases: pl.DataFrame, name: str) -> RiskGroup:
    has_event = pl.col("label")
    counts = cases.filter(pl.col("counted_as") != "development_patient", risk_group=name).select(
        cases=pl.len(),
        events=has_event.sum(),
        censored=(~has_event).sum(),
        pending=has_event.null_count(),
        follow_up=pl.col("time").sum(),
    )
    return RiskGroup.model_validate({"name": name, **counts.row(0, named=True)})
