"""The evaluation of H&E biomarkers in a table."""

from __future__ import annotations

from typing import Unpack

from caselock.api.arguments import Data, Names, expand_keywords
from caselock.api.evidence import AnalysisOptions, analyze
from caselock.api.result import Result


@expand_keywords(AnalysisOptions)
def analyze_biomarkers(
    data: Data,
    *,
    visual: Names | None = None,
    adjust: Names | None = None,
    categorical: Names | None = None,
    **options: Unpack[AnalysisOptions],
) -> Result:
    """Evaluate H&E biomarkers against response: by subtype and centre, adjusted, and against visual scores.

    Args:
        data: A path or a frame with `truth` and any of `ctils`, `ltr`, `itr` and `mtr`. `subtype`, `centre`,
            `tumour_mm2`, `vtils` and `cohort` are optional.
        visual: The columns of pathologists' TIL scores. Default: "vtils".
        adjust: The covariates of the logistic models.
        categorical: The variables whose numbers are categories.
        **options: See `AnalysisOptions`.

    Returns:
        The evaluation. The main table has a row for each subtype, group of patients and biomarker.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze("biomarkers", data, visual=visual, adjust=adjust, categorical=categorical, **options)
