"""A list of the cases to send for a test that not every case can have."""

from typing import Any, override

import polars as pl

from caselock.policies.base import Calibration, DecisionContext, EndpointPolicy, Lines, PeriodCases, Rule
from caselock.policies.cut_offs import describe_cut_off, describe_unscored, select_cut_off
from caselock.policies.rates import estimate_proportion
from caselock.reports.formats import format_count, format_interval, format_percent, format_score
from caselock.reports.messages import describe_thresholds
from caselock.schemas.lock import CutOff, Lock
from caselock.schemas.monitoring import Period, Presentation, TestingYield
from caselock.schemas.settings import EndpointSettings


class RankingPolicy(EndpointPolicy):
    """Lists the highest scores for testing. It is selected by `testing`."""

    @classmethod
    @override
    def applies_to(cls, settings: EndpointSettings) -> bool:
        return settings.testing is not None

    @override
    def build_lock_fields(self, calibration: Calibration) -> dict[str, Any]:
        assert self.settings.testing is not None
        return calibration.threshold_fields | {
            "testing": select_cut_off(calibration.scored, self.settings.testing.rate)
        }

    @override
    def describe_lock(self, lock: Lock) -> Lines:
        cut_off = _get_cut_off(lock)
        results = (
            f"{format_count(cut_off.positives_above)} positive of the {format_count(cut_off.labelled_above)} "
            "with a result"
        )
        return [
            *describe_thresholds(lock.thresholds),
            ("Testing", f"{describe_cut_off(cut_off)}; {results}."),
        ]

    @override
    def describe_use(self, lock: Lock) -> list[str]:
        return [
            f"A score at or above {format_score(_get_cut_off(lock).threshold)} puts the patient on the test "
            "list."
        ]

    @override
    def build_rules(self, context: DecisionContext) -> list[Rule]:
        is_listed = self.build_decision_columns(context)["prioritized"]
        return [
            Rule(is_listed, "review", pl.lit("at or above the testing threshold")),
            Rule(~is_listed, "review", pl.lit("below the testing threshold")),
        ]

    @override
    def build_decision_columns(self, context: DecisionContext) -> dict[str, pl.Expr]:
        return {"prioritized": pl.col("score") >= _get_cut_off(context.lock).threshold}

    @override
    def build_decision_counts(self) -> dict[str, pl.Expr]:
        return {"prioritized": pl.col("prioritized").sum()}

    @property
    @override
    def ranked_list(self) -> pl.Expr:
        return pl.when("prioritized").then(pl.lit("test"))

    @property
    @override
    def stores_further_columns(self) -> bool:
        return True

    @override
    def build_drift_shares(self, lock: Lock) -> dict[str, pl.Expr]:
        return {"testing rate": pl.col("decided_score") >= _get_cut_off(lock).threshold}

    @override
    def summarise_period(self, cases: PeriodCases) -> dict[str, Any]:
        is_listed, label = pl.col("prioritized"), pl.col("label")
        scored = cases.counted.filter(
            pl.col("counted_as") != "development_patient", is_listed.is_not_null(), external=False
        ).with_columns(weight=1.0)
        if (rate := estimate_proportion(scored, is_listed)) is None:
            return {}
        return {
            "testing": TestingYield(
                rate=rate, ppv=estimate_proportion(scored, label, is_listed & label.is_not_null())
            )
        }

    @override
    def present_period(self, period: Period) -> Presentation:
        sentences, testing = [], period.testing
        if testing:
            sentences.append(
                f"The testing rate is {format_percent(testing.rate.estimate)} of "
                f"{format_count(testing.rate.total, 'case')}."
            )
        if testing and (ppv := testing.ppv):
            sentences.append(
                f"Of the {format_count(ppv.total, 'listed case')} with a result, "
                f"{format_percent(ppv.estimate)} were positive (95% CI {format_interval(ppv)})."
            )
        headline = f"{format_count(testing.rate.count if testing else 0, 'case')} put on the test list."
        sentences += describe_unscored(period)
        return Presentation(headline=headline, sentences=tuple(sentences))


def _get_cut_off(lock: Lock) -> CutOff:
    assert lock.testing is not None
    return lock.testing
