"""How strong the evidence for a response model is: its headline, its spread, and its limits."""

from collections.abc import Iterator

from caselock.reports.evidence.components import is_above_chance
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_percent,
    format_with_ci,
    join_with_and,
)
from caselock.reports.page import Forest, Part, Table, format_estimate_cell
from caselock.schemas.estimates import Estimate
from caselock.schemas.response import MAX_LACKING_WEIGHT, CohortSpread, ExternalResult, ResponseEvaluation


def format_headline(result: ResponseEvaluation) -> str:
    """State the kind of evidence, the AUC beside the clinical-only model's, and what limits it.

    The text names no cohort, subtype or column, because it is sent to Prefect.
    """
    sentences = [
        _describe_lacking_weight(result),
        _describe_discrimination(result),
        _describe_sample_size(result),
        "Too many columns are associated with the outcome to be unselected, and columns chosen on these "
        "outcomes inflate the cross-validated AUC."
        if result.seems_preselected
        else "Any columns chosen on these outcomes inflate the cross-validated AUC.",
    ]
    return " ".join(filter(None, sentences))


def _list_lacking_cohorts(result: ResponseEvaluation) -> list[ExternalResult]:
    return [cohort for cohort in result.external if cohort.lacking_weight > MAX_LACKING_WEIGHT]


def _describe_lacking_weight(result: ResponseEvaluation) -> str:
    if not (lacking := _list_lacking_cohorts(result)):
        return ""
    if len(result.external) > 1:
        verb = "lacks" if len(lacking) == 1 else "lack"
        return (
            f"Of {len(result.external)} external cohorts, {len(lacking)} {verb} most of the model's weight."
        )
    sentence = f"The external cohort lacks {lacking[0].lacking_weight:.0%} of the model's weight."
    if refit := lacking[0].refit:
        sentence += (
            f" Refitted on the inputs that both have, its AUC there is {format_fixed(refit.auc.estimate)}."
        )
    return sentence


def _describe_discrimination(result: ResponseEvaluation) -> str:
    def compare_with_clinical(clinical_auc: float | None) -> str:
        if clinical_auc is not None:
            return f", against {format_fixed(clinical_auc)} for the clinical-only model."
        if len(result.clinical_features) == sum(result.features_by_layer.values()):
            return ", with clinical features only."
        return ", with no clinical features to compare."

    def describe_auc(auc: Estimate, clinical: Estimate | None) -> str:
        caveat = "" if is_above_chance(auc) else " The model is not shown to predict response."
        comparison = compare_with_clinical(clinical.estimate if clinical else None)
        return f"AUC {format_with_ci(auc)}{comparison}{caveat}"

    internal = f" The cross-validated AUC is {format_fixed(result.cv_auc)}."
    if spread := result.external_spread:
        comparison = compare_with_clinical(spread.mean_clinical_auc)
        return f"External evidence: {_format_spread(spread)}{comparison}{internal}"
    if result.external:
        cohort = next((c for c in result.external if c.auc.estimate is not None), result.external[0])
        return f"External evidence: {describe_auc(cohort.auc, cohort.clinical_auc)}{internal}"
    auc = describe_auc(result.cv_auc_interval, result.clinical_auc)
    if spread := result.left_out_cohorts:
        return (
            f"Internal-external evidence, leaving out each of {len(spread.cohorts)} cohorts: mean {auc} The "
            f"cohorts range from {format_fixed(spread.lowest_auc)} to {format_fixed(spread.highest_auc)}."
        )
    return f"Internal evidence only: cross-validated {auc}"


def _format_spread(spread: CohortSpread) -> str:
    return (
        f"mean AUC {format_fixed(spread.mean_auc)} in {len(spread.cohorts)} cohorts (from "
        f"{format_fixed(spread.lowest_auc)} to {format_fixed(spread.highest_auc)}, "
        f"SD {format_fixed(spread.sd_auc)})"
    )


def _describe_sample_size(result: ResponseEvaluation) -> str:
    if not (small := [subtype for subtype in result.subtypes if subtype.too_small]):
        return ""
    worst = min(small, key=lambda subtype: subtype.patients / subtype.sample_size.required)
    subject = "The training cohort" if len(result.subtypes) == 1 else "A subtype"
    return (
        f"{subject} is too small for {format_count(worst.sample_size.parameters, 'candidate predictor')}: it "
        f"has {worst.patients:,} patients, and Riley's criteria require {worst.sample_size.required:,}."
    )


def summarise_evidence(result: ResponseEvaluation) -> Iterator[str]:
    """Yield the sentences that explain the headline of `result`, with the names that it omits."""
    for cohort in _list_lacking_cohorts(result):
        sentence = f"{cohort.name} lacks {cohort.lacking_weight:.0%} of the model's weight."
        if refit := cohort.refit:
            sentence += (
                f" Refitted on the {format_count(sum(refit.features_by_layer.values()), 'feature')} that "
                f"both cohorts have, the model has AUC {format_with_ci(refit.auc)} there, and "
                f"{format_fixed(refit.cv_auc.estimate)} in cross-validation."
            )
        yield sentence
    if any(cohort.refit for cohort in result.external):
        yield "--shared-inputs trains and reports the refitted model."
    if result.pooled_cohorts:
        yield f"Trained on all cohorts but one, in turn: {_format_spread(result.pooled_cohorts)}."
    if flagged := [check for check in result.selection if check.flagged]:
        counts = [f"{check.associated:,} of {check.features:,} {check.layer}" for check in flagged]
        yield (
            f"{join_with_and(counts)} features are associated with the outcome. Unless they all measure one "
            "strong signal, they were chosen on these patients. Give the unselected table instead, or rely "
            "only on an external cohort."
        )
    priors = (prior for subtype in result.subtypes for prior in subtype.models[0].priors)
    if names := sorted({p.name for p in priors if p.contradicted and p.effect * p.prior_effect < 0}):
        yield f"The effect of {join_with_and(names)} is opposite to the usual one. Check how it is coded."


def build_spread_section(result: ResponseEvaluation) -> Iterator[Part]:
    """Yield a forest plot and a table for each way in which `result` left cohorts out."""
    for name, caption, spread in (
        (
            "left-out-cohorts",
            "Each cohort of the table, under a model of the others",
            result.left_out_cohorts,
        ),
        ("external-cohorts", "Each external cohort, under the final model", result.external_spread),
        ("pooled-cohorts", "Each cohort, under a model of all other cohorts", result.pooled_cohorts),
    ):
        if not spread:
            continue
        rows = [(cohort.name, cohort.auc) for cohort in spread.cohorts]
        yield Forest(name, f"{caption}: {_format_spread(spread)}.", "AUC", rows, 0.5)
        if spread is not result.external_spread:  # the external cohorts have their own table
            yield Table(
                ["Left-out cohort", "Responders", "AUC", "AUC, clinical only", "Calibration slope"],
                [
                    [
                        cohort.name,
                        f"{cohort.responders:,} of {cohort.cases:,}",
                        format_estimate_cell(cohort.auc),
                        format_fixed(cohort.clinical_auc),
                        format_estimate_cell(cohort.calibration_slope, 2),
                    ]
                    for cohort in spread.cohorts
                ],
            )


def build_limits_section(result: ResponseEvaluation) -> Iterator[Part]:
    """Yield the tables of Riley's criteria and of the check for preselected columns."""
    yield (
        "Riley's criteria give the patients needed for at most 10% shrinkage, for an optimism of at most "
        "0.05 in Nagelkerke's R², and for the overall response rate within 5 points. They assume an R² of "
        "0.15, or that of the cross-validated AUC's lower limit if it is higher and no layer is flagged."
    )
    yield Table(
        [
            "Model of",
            "Patients",
            "Candidate predictors",
            "Assumed R²",
            "For shrinkage",
            "For optimism",
            "For the rate",
        ],
        [
            [
                subtype.subtype,
                format_count(subtype.patients),
                format_count(size.parameters),
                format_fixed(size.nagelkerke_r2, 2),
                *map(format_count, (size.for_shrinkage, size.for_optimism, size.for_overall_risk)),
            ]
            for subtype in result.subtypes
            for size in [subtype.sample_size]
        ],
    )
    if result.selection:
        yield (
            "By chance, 5% of features are associated with the outcome at p < 0.05. A layer is flagged if "
            "two thirds are. Routine clinical features and published predictors are not counted."
        )
        yield Table(
            ["Layer", "Features tested", "Associated", "Flagged"],
            [
                [
                    check.layer,
                    format_count(check.features),
                    f"{check.associated:,} ({format_percent(check.associated / check.features)})",
                    "yes" if check.flagged else "no",
                ]
                for check in result.selection
            ],
        )
