"""Advice as the columns of a table with one row for each patient."""

from typing import Any

from caselock.schemas.therapy import Advice


def flatten_advice(advice: Advice) -> dict[str, Any]:
    """Return the recommendation of `advice`, and each plan's prediction and reason for exclusion."""
    row = advice.model_dump(include={"recommended", "basis", "stability"})
    for plan in advice.plans:
        limits = plan.predicted.model_dump(include={"estimate", "lower", "upper"})
        row |= {f"{plan.plan}_{key}": value for key, value in limits.items()}
        row[f"{plan.plan}_excluded"] = plan.reason
    return row
