"""Conversion of a recommender's arrays to one `Advice` record for each patient."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from caselock.schemas.estimates import Estimate
from caselock.schemas.therapy import Advice, Method, PlanAdvice
from caselock.stats.policy.cohort import NO_PLAN
from caselock.tabular.therapy.inputs import Inputs
from caselock.tabular.therapy.recommender import Choices

_MAX_OUTCOME = {"pcr": 1, "rcb": math.inf}


def build_advice(
    choices: Choices,
    patients: pl.DataFrame,
    inputs: Inputs,
    method: Method,
    typical_error: float | None = None,
) -> Iterator[Advice]:
    """Yield the advice for each row of `patients`.

    Args:
        choices: The recommender's result for the same rows.
        patients: Their input columns, from which the reasons for ineligibility are taken.
        inputs: The trained encoding and rules.
        method: Supplies the outcome and the support thresholds.
        typical_error: The 80th percentile of the cross-validated absolute RCB error.
    """
    names, broken_rules = dict(enumerate(inputs.plans)), inputs.find_broken_rules(patients).rows()
    statuses = {name: patients.select(inputs.parse_status(name)).to_series() for name in inputs.statuses}
    for row, basis in enumerate(choices.bases):
        leading, lead, half_width = choices.leading[row], choices.lead[row], choices.lead_half_width[row]
        yield Advice(
            recommended=names.get(choices.recommended[row]),
            basis=basis,
            leading=names.get(leading),
            stability=None if leading == NO_PLAN else choices.best_in_refits[row, leading],
            lead=_build_clipped_estimate(
                lead, half_width, -_MAX_OUTCOME[method.outcome], _MAX_OUTCOME[method.outcome]
            )
            if math.isfinite(lead)
            else None,
            outcome=method.outcome,
            statuses={name: "positive" if values[row] else "negative" for name, values in statuses.items()},
            similar_patients=choices.support.similar[row],
            typical_error=typical_error,
            plans=tuple(
                _build_plan_advice(choices, row, index, plan, broken_rules[row][index], method)
                for index, plan in names.items()
            ),
        )


def _build_plan_advice(
    choices: Choices, row: int, index: int, plan: str, broken_rule: str | None, method: Method
) -> PlanAdvice:
    support, available = choices.support, choices.available[row, index]
    recipients, propensity = support.recipients[row, index], support.propensity[row, index]
    reason = broken_rule
    if not (available or broken_rule):
        reason = (
            f"Of {support.similar[row]:,} similar patients, {recipients:,} received it, and "
            f"{method.min_similar:,} are needed."
            if recipients < method.min_similar
            else f"Fewer than {method.min_propensity * 100:g}% of patients with these features receive it."
        )
    return PlanAdvice(
        plan=plan,
        predicted=_build_clipped_estimate(
            choices.predicted[row, index], choices.half_width[row, index], 0, _MAX_OUTCOME[method.outcome]
        ),
        excluded=None if available else "ineligible" if broken_rule else "unsupported",
        reason=reason,
        similar_recipients=recipients,
        propensity=round(propensity, 9),
        best_in_refits=choices.best_in_refits[row, index] if available else None,
    )


def _build_clipped_estimate(value: float, half_width: float, minimum: float, maximum: float) -> Estimate:
    if not math.isfinite(value + half_width):
        return Estimate(estimate=None, note="Too few training patients received it to predict anything.")
    estimate, lower, upper = (
        np.clip([value, value - half_width, value + half_width], minimum, maximum).round(9).tolist()
    )
    return Estimate(estimate=estimate, lower=lower, upper=upper)
