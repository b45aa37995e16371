"""The report page of a response model's evaluation."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from caselock.reports.evidence.response_evidence import (
    build_limits_section,
    build_spread_section,
    format_headline,
    summarise_evidence,
)
from caselock.reports.evidence.response_external import (
    LEARNER_NAMES,
    build_external_section,
    format_layer_counts,
    summarise_external,
)
from caselock.reports.formats import (
    format_count,
    format_fixed,
    format_p_value,
    format_percent,
    format_with_test,
)
from caselock.reports.page import (
    Forest,
    Page,
    Panels,
    Part,
    Picture,
    Table,
)
from caselock.runtime.names import join_names
from caselock.schemas.attribution import list_attributions
from caselock.schemas.estimates import Estimate
from caselock.schemas.response import (
    FinalModel,
    ModelPerformance,
    ResponseEvaluation,
    SubtypeResult,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_IMPUTATION_ROWS = 25
_TRANSFER_METHOD = (
    "The transfer model is a logistic regression with priors on published predictors of pCR, and strong "
    "shrinkage of all other weights. It ranks 40 or more genes within each sample. Its gene lists are "
    "those of Paik and others (2004), Nielsen and others (2010), Rooney and others (2015), and Ayers and "
    "others (2017)."
)


def build_page(result: ResponseEvaluation) -> Page:
    """Return the page for `result`: cross-validation, external cohorts, SHAP values and imputation."""
    plan = result.plan
    folds = (
        "the left-out cohorts"
        if result.left_out_cohorts
        else f"{format_count(plan.repeats, 'round')} of five folds of patients"
    )
    return Page(
        title="Response model",
        headline=format_headline(result),
        sentences=[
            *summarise_evidence(result),
            *_summarise_evaluation(result),
            *list_attributions(plan.learners),
        ],
        sections={
            "Cross-validation": list(_build_cross_validation_section(result)),
            "External cohorts": list(build_external_section(result.external)),
            "Spread between cohorts": list(build_spread_section(result)),
            "Sample size and preselection": list(build_limits_section(result)),
            "What the model relies on": [
                part
                for index, subtype in enumerate(result.subtypes)
                for part in _build_explanation_section(subtype, index, result)
            ],
            "Imputation from RNA": _build_imputation_section(result),
        },
        method=[
            f"The cross-validated AUC is the mean over {folds}. Every transform, choice of features and "
            "tuning starts again inside each fold. Its interval is DeLong's, with the variance doubled "
            "because the folds share their training patients. It describes patients like these, and not a "
            "new cohort. A difference has its interval and its p-value from the same standard error.",
            "Features become normal scores by the training patients' values, and the final model is fitted "
            "on all of them. A missing feature is imputed from RNA where that worked on held-out patients, "
            "and otherwise counts as the median. A feature's weight is its mean absolute SHAP value in "
            "training.",
            _TRANSFER_METHOD
            if plan.learner == "transfer"
            else "The probabilities are calibrated on the held-out scores.",
            "SHAP values are LightGBM's own contributions, or a linear model's exact ones, in log odds. "
            "They describe the model, not what causes a response.",
        ],
    )


def _summarise_evaluation(result: ResponseEvaluation) -> Iterator[str]:
    features = ", ".join(f"{number:,} {layer}" for layer, number in result.features_by_layer.items())
    per_subtype = f", one for each of {len(result.subtypes)} subtypes" * (len(result.subtypes) > 1)
    yield (
        f"{LEARNER_NAMES[result.plan.learner]}{per_subtype}, on {format_count(result.cases, 'case')}, of "
        f"which {result.responders:,} responded. Features: {features}."
    )
    if result.lacking_layer:
        yield f"Cases that lack a whole layer: {format_layer_counts(result.lacking_layer)}."
    if result.subtype_auc is not None:
        within = "; ".join(
            f"{subtype.subtype} {format_fixed(subtype.cv_auc.estimate)}" for subtype in result.subtypes
        )
        yield (
            f"The subtype alone gives {format_fixed(result.subtype_auc)}."
            + f" Within each: {within}." * bool(per_subtype)
        )
    if effects := [effect for subtype in result.subtypes for effect in subtype.models[0].effects]:
        names = dict.fromkeys(effect.feature for effect in sorted(effects, key=lambda e: -e.mean_absolute))
        yield f"It relies most on {', '.join(list(names)[:4])}. Each must be known before treatment."
    if comparisons := [
        f"{_format_model_name(model)} {format_fixed(model.auc.estimate)}" for model in result.performance[1:]
    ]:
        yield f"On the same folds: {'; '.join(comparisons)}."
    if result.published_protocol_auc is not None:
        yield (
            f"Choosing features on the test fold, as the MOPCR study did, would report "
            f"{format_fixed(result.published_protocol_auc)}. Random labels also do well that way."
        )
    yield from summarise_external(result.external)


def _format_model_name(model: ModelPerformance) -> str:
    return f"{model.layer} only" if model.layer else LEARNER_NAMES[model.learner]


def _build_cross_validation_section(result: ResponseEvaluation) -> Iterator[Part]:
    all_layers = [(_format_model_name(model), model.auc) for model in result.performance if not model.layer]
    groups: dict[str, Sequence[tuple[str, Estimate]]] = {
        "All layers": all_layers,
        f"{all_layers[0][0]} on one layer": [
            (_format_model_name(m), m.auc) for m in result.performance if m.layer
        ],
        "By subtype": [(f"{s.subtype} ({s.responders} of {s.cases})", s.cv_auc) for s in result.subtypes][
            : None if len(result.subtypes) > 1 else 0
        ],
    }
    rows = [row for title, members in groups.items() if members for row in [(title, None), *members]]
    yield Forest("models", "AUCs on held-out patients, with 95% intervals.", "AUC", rows, 0.5)
    if result.gain_over_clinical:
        yield (
            f"Compared with the clinical features alone ({join_names(result.clinical_features, 8)}), the AUC "
            f"changes by {format_with_test(result.gain_over_clinical)}."
        )
    if result.rcb:
        rcb = [
            [candidate.name, format_count(candidate.cases), format_percent(candidate.median_chance)]
            for candidate in result.rcb
        ]
        yield Table(["RCB class", "Cases", "Median chance of pCR, held out"], rcb)


def _build_explanation_section(
    subtype: SubtypeResult, number: int, result: ResponseEvaluation
) -> Iterator[Part]:
    prefix = f"{subtype.subtype}: " * (len(result.subtypes) > 1)
    swarms = []
    for model in subtype.models:
        name = model.description[0].upper() + model.description[1:]
        title = f"{prefix}{name}, on {format_count(len(model.features), 'feature')}."
        if model.effects:
            caption = f"{title} Each dot is a training patient."
            swarms.append(Picture(f"shap-{number + 1}-{model.learner}", caption, partial(_draw_swarm, model)))
        else:
            yield title
    yield Panels(swarms)
    for model in subtype.models:
        if model.priors:
            yield Table(
                [f"{prefix}Published predictor", "Measured by", "Prior log odds per SD", "Fitted"],
                [
                    [
                        prior.name + " (prior relaxed)" * prior.contradicted,
                        join_names(prior.features, 4),
                        format_fixed(prior.prior_effect, 2),
                        format_fixed(prior.effect, 2),
                    ]
                    for prior in model.priors
                ],
                labels=2,
            )
        if model.selection_frequency:
            frequencies = sorted(model.selection_frequency.items(), key=lambda entry: -entry[1])
            verdicts = {True: "kept", False: "dropped"}
            rows = [
                [name, format_percent(frequency), verdicts[name in model.features]]
                for name, frequency in frequencies
                if frequency < 1
            ]
            yield Table(["Feature in LightGBM's search", "Chosen in", "In the end"], rows)


def _draw_swarm(model: FinalModel) -> Figure:
    from caselock.reports.figures.shap_summary import draw_shap_summary

    return draw_shap_summary(model.effects)


def _build_imputation_section(result: ResponseEvaluation) -> list[Part]:
    if not result.imputation:
        return []
    passed = sorted(
        (check for check in result.imputation if check.kept), key=lambda check: -(check.spearman or 0)
    )
    rows = [
        [
            check.feature,
            format_count(check.held_out),
            format_fixed(check.spearman, 2),
            format_p_value(check.p_value),
        ]
        for check in passed[:_MAX_IMPUTATION_ROWS]
    ]
    summary = (
        f"{len(passed):,} of {format_count(len(result.imputation), 'feature')} can be imputed: their "
        "Spearman correlation on the 30% of patients held out was above 0.1."
    )
    return [summary, *([Table(["Feature", "Held out", "Spearman", "p"], rows)] if rows else [])]
