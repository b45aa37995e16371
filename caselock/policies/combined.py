"""An endpoint with several policies, such as zones together with a second review."""

from collections.abc import Sequence
from typing import Any, override

import polars as pl

from caselock.policies.base import Calibration, DecisionContext, EndpointPolicy, Lines, PeriodCases, Rule
from caselock.schemas.columns import Column
from caselock.schemas.lock import Lock
from caselock.schemas.monitoring import Period, Presentation
from caselock.schemas.settings import EndpointSettings


class CombinedPolicy(EndpointPolicy):
    """The union of `policies`, in their order. Policies with outcomes of their own refuse to be combined."""

    def __init__(self, settings: EndpointSettings, policies: Sequence[EndpointPolicy]) -> None:
        super().__init__(settings)
        self.policies = policies
        self.sorts_cases = any(policy.sorts_cases for policy in policies)
        self.lists_scored_cases = any(policy.lists_scored_cases for policy in policies)

    @property
    @override
    def case_columns(self) -> list[Column]:
        return [column for policy in self.policies for column in policy.case_columns]

    @override
    def build_lock_fields(self, calibration: Calibration) -> dict[str, Any]:
        return _merge_dicts([policy.build_lock_fields(calibration) for policy in self.policies])

    @override
    def describe_lock(self, lock: Lock) -> Lines:
        return list(dict.fromkeys(line for policy in self.policies for line in policy.describe_lock(lock)))

    @override
    def describe_use(self, lock: Lock) -> list[str]:
        sentences = [sentence for policy in self.policies for sentence in policy.describe_use(lock)]
        return list(dict.fromkeys(reversed(sentences)))[
            ::-1
        ]  # a shared sentence stands once, at its last position

    @override
    def build_rules(self, context: DecisionContext) -> list[Rule]:
        return [rule for policy in self.policies for rule in policy.build_rules(context)]

    @override
    def build_decision_columns(self, context: DecisionContext) -> dict[str, pl.Expr]:
        return _merge_dicts([policy.build_decision_columns(context) for policy in self.policies])

    @override
    def build_second_review_candidates(self, context: DecisionContext) -> pl.Expr:
        return pl.any_horizontal(policy.build_second_review_candidates(context) for policy in self.policies)

    @override
    def build_decision_counts(self) -> dict[str, pl.Expr]:
        return _merge_dicts([policy.build_decision_counts() for policy in self.policies])

    @property
    @override
    def ranked_list(self) -> pl.Expr | None:
        lists = [policy.ranked_list for policy in self.policies if policy.ranked_list is not None]
        return pl.coalesce(lists) if lists else None

    @override
    def build_release_veto(self) -> pl.Expr:
        return pl.any_horizontal(policy.build_release_veto() for policy in self.policies)

    @property
    @override
    def stores_further_columns(self) -> bool:
        return any(policy.stores_further_columns for policy in self.policies)

    @override
    def build_drift_shares(self, lock: Lock) -> dict[str, pl.Expr]:
        return _merge_dicts([policy.build_drift_shares(lock) for policy in self.policies])

    @override
    def summarise_period(self, cases: PeriodCases) -> dict[str, Any]:
        return _merge_dicts([policy.summarise_period(cases) for policy in self.policies])

    @override
    def measure_performance(self, cases: PeriodCases, largest_weight: float) -> dict[str, Any]:
        return _merge_dicts([policy.measure_performance(cases, largest_weight) for policy in self.policies])

    @override
    def present_period(self, period: Period) -> Presentation:
        parts = [policy.present_period(period) for policy in self.policies]
        return Presentation(
            headline=parts[0].headline,
            sentences=tuple(sentence for part in parts for sentence in part.sentences),
            sections=tuple(section for part in parts for section in part.sections),
        )


def _merge_dicts[Value](dicts: Sequence[dict[str, Value]]) -> dict[str, Value]:
    return {key: value for mapping in dicts for key, value in mapping.items()}
