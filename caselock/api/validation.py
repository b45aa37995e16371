"""The analyses of one score against a binary or multi-class outcome in a table."""

from __future__ import annotations

from typing import Unpack

from caselock.api.arguments import Data, Names, Numbers, expand_keywords
from caselock.api.evidence import AnalysisOptions, analyze
from caselock.api.result import Result


class ThresholdOptions(AnalysisOptions, total=False):
    """Either fixed thresholds, or the targets for which to certify thresholds on the internal cohorts.

    Attributes:
        rule_out: A fixed rule-out threshold on the score.
        rule_in: A fixed rule-in threshold on the score.
        npv: Certify a rule-out threshold for this NPV on the internal cohorts.
        sensitivity: Certify it for this sensitivity. Default with `npv`: 0.95.
        ppv: Certify a rule-in threshold for this PPV on the internal cohorts.
        prevalence: The expected fraction of positives in use. Default: that of the internal cohorts.
    """

    rule_out: float | None
    rule_in: float | None
    npv: float | None
    sensitivity: float | None
    ppv: float | None
    prevalence: float | None


@expand_keywords(ThresholdOptions)
def analyze_validation(
    data: Data, *, bootstraps: int | None = None, seed: int | None = None, **options: Unpack[ThresholdOptions]
) -> Result:
    """Estimate the AUC, calibration and performance at fixed thresholds, by cohort and site.

    Args:
        data: A path or a frame with `score` and `truth`, or `truth` and `score_CLASS` for each class.
            `patient_id`, `cohort` and `site` are optional.
        bootstraps: The number of resamples. Default: 2,000, or 0 above 100,000 cases.
        seed: The seed for resampling. Default: 0.
        **options: See `ThresholdOptions`.

    Returns:
        The pooled held-out performance, such as `auc`. The main table has a row for each cohort.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze("validation", data, bootstraps=bootstraps, seed=seed, **options)


@expand_keywords(ThresholdOptions)
def analyze_subgroups(
    data: Data,
    *,
    subgroup: Names | None = None,
    deferred: str | None = None,
    **options: Unpack[ThresholdOptions],
) -> Result:
    """Compare difficult subgroups with the rest, and apply the thresholds to deferred cases.

    Args:
        data: A path or a frame with `score`, `truth` and the subgroups. `patient_id` and `cohort` are
            optional.
        subgroup: "COLUMN" compares each of its values with the rest, and "COLUMN=VALUE" only that value.
        deferred: The "COLUMN" or "COLUMN=VALUE" that marks a pathologist's deferrals. Default: "deferred".
        **options: See `ThresholdOptions`.

    Returns:
        The comparisons. The main table has a row for each subgroup.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze("subgroups", data, subgroup=subgroup, deferred=deferred, **options)


@expand_keywords(AnalysisOptions)
def analyze_concordance(
    data: Data, *, threshold: float | None = None, **options: Unpack[AnalysisOptions]
) -> Result:
    """Compare biopsy with surgery, and the model with the pathologist.

    Args:
        data: A path or a frame with `biopsy` and `surgery`. `score`, `patient_id` and `cohort` are optional.
        threshold: The lowest score that the model calls positive.
        **options: See `AnalysisOptions`.

    Returns:
        The agreement, kappa and McNemar's test. The main table has a row for each statistic.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze("concordance", data, threshold=threshold, **options)


@expand_keywords(AnalysisOptions)
def analyze_prioritization(
    data: Data,
    *,
    clinical: Names | None = None,
    categorical: Names | None = None,
    rate: Numbers | None = None,
    threshold: float | None = None,
    seed: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> Result:
    """Compare clinical, model and combined rankings of whom to test first.

    Args:
        data: A path or a frame with `score`, `truth` and the clinical variables. `patient_id` and `cohort`
            are optional.
        clinical: The clinical variables.
        categorical: The variables whose numbers are categories.
        rate: The fractions of patients to test. Default: 0.1 to 0.9.
        threshold: A threshold on the score that is already fixed.
        seed: The seed for the folds. Default: 0.
        **options: See `AnalysisOptions`.

    Returns:
        The rankings. The main table has a row for each ranking and testing rate.

    Raises:
        CaselockError: An option is invalid, or `data` does not allow the analysis.
    """
    return analyze(
        "prioritization",
        data,
        clinical=clinical,
        categorical=categorical,
        rate=rate,
        threshold=threshold,
        seed=seed,
        **options,
    )
