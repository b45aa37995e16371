"""The evaluation of therapy recommendations in a table."""

from __future__ import annotations

from typing import Unpack

from caselock.api.arguments import Data, Names, PathInput, expand_keywords, resolve_path
from caselock.api.evidence import AnalysisOptions, analyze
from caselock.api.result import Result


@expand_keywords(AnalysisOptions)
def analyze_policy(
    data: Data,
    *,
    adjust: Names | None = None,
    categorical: Names | None = None,
    by: str | None = None,
    randomised: bool | None = None,
    rules: PathInput | None = None,
    seed: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> Result:
    """Compare therapy recommendations with observed care.

    Args:
        data: A path or a frame with `received`, `recommended` and `response` (1 is pCR). `rcb`,
            `her2_status`, `patient_id` and `run` are optional.
        adjust: The covariates, known at diagnosis, that affect the plan or the outcome.
        categorical: The variables whose numbers are categories.
        by: The column of the groups that each have a standard plan. Default: HER2 status.
        randomised: Plans were assigned at random.
        rules: A caselock.toml, or "template", whose eligibility rules to count violations of.
        seed: The seed for the folds. Default: 0.
        **options: See `AnalysisOptions`.

    Returns:
        The `verdict` and each policy's value. The main table has a row for each policy.

    Raises:
        CaselockError: An option is invalid, a covariate leaks the outcome, or `data` does not allow the
            analysis.
    """
    rules = None if rules is None else str(resolve_path(rules))
    return analyze(
        "policy",
        data,
        adjust=adjust,
        categorical=categorical,
        by=by,
        randomised=randomised,
        rules=rules,
        seed=seed,
        **options,
    )
