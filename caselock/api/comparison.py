"""The comparison of several models on the cases of a table."""

from __future__ import annotations

from typing import Unpack

from caselock.api.arguments import Data, Names, expand_keywords
from caselock.api.evidence import AnalysisOptions, analyze
from caselock.api.result import Result


@expand_keywords(AnalysisOptions)
def analyze_compare(
    data: Data, *, model: Names, aucs: bool | None = None, **options: Unpack[AnalysisOptions]
) -> Result:
    """Compare models on the same cases, by AUC or by C-index.

    Args:
        data: A path or a frame with `truth`, or `time` and `event`, and a score column for each model.
            `patient_id`, `cohort` and `task` are optional.
        model: The score columns. The first is compared with each of the others.
        aucs: Each row is a cohort, and each model's column holds its AUC there.
        **options: See `AnalysisOptions`.

    Returns:
        The paired comparisons. The main table has a row for each cohort and model.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze("compare", data, model=model, aucs=aucs, **options)
