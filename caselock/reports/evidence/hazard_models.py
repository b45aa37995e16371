"""The sentences and sections on the Cox and Fine-Gray models of the survival report."""

from collections.abc import Iterator, Sequence

from caselock.reports.evidence.components import build_ratio_forest, is_significant
from caselock.reports.evidence.regression import (
    MAX_TERMS_IN_SUMMARY,
    build_joint_tests_section,
    build_ratio_table,
    build_tests_table,
    describe_interactions,
    format_ratio,
)
from caselock.reports.formats import format_score
from caselock.reports.page import Part
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.survival import CoxModel, HazardModels, HazardTerm


def describe_hazard_models(models: HazardModels, measure: str) -> Iterator[str]:
    """Yield sentences on the ratios of `models`. `measure` names them, such as "hazard ratio"."""
    if crude := models.hazard_ratio_per_sd:
        ratios = _format_crude_and_adjusted(crude, models.adjusted_hazard_ratio_per_sd)
        yield f"Per standard deviation of the score, the {measure} is {ratios}"
    if risk := models.risk_groups:
        ratios = _format_crude_and_adjusted(risk.hazard_ratio, risk.adjusted_hazard_ratio)
        comparison = f" Against the other {risk.low:,}, their {measure} is {ratios}" * bool(
            risk.high and risk.low
        )
        yield (
            f"At or above {format_score(risk.cutoff)} ({risk.cutoff_source}), {risk.high:,} are at high "
            f"risk.{comparison}"
        )
    multivariable = _get_multivariable_model(models)
    adjusted = {term.label: term.hazard_ratio for term in (multivariable.terms if multivariable else ())}
    # With a score, the covariates only adjust it, and are left to the tables.
    terms = [term for term in _list_terms(models.univariable) if not crude or term.variable == "score"]
    for term in terms[:MAX_TERMS_IN_SUMMARY]:
        yield (
            f"{term.label}: {measure} "
            f"{_format_crude_and_adjusted(term.hazard_ratio, adjusted.get(term.label))}"
        )
    if multivariable:
        yield from describe_interactions(multivariable, measure)


def describe_model_checks(models: HazardModels) -> Iterator[str]:
    """Yield sentences on the hazards of `models` that are not proportional, and on infinite ratios."""
    checked = _list_checked_models(models)
    checks = [check for model in checked for check in model.proportional_hazards.items()]
    if time_varying := [name for name, check in checks if is_significant(check.p_value)]:
        yield f"The hazard ratio appears to change over time for: {', '.join(time_varying)}."
    if infinite := [term.label for model in checked for term in model.terms if term.coefficient is None]:
        yield f"No finite hazard ratio, as when one side has no events, for {'; '.join(infinite)}."


def build_models_section(
    models: HazardModels, score_sd: float | None, measure: str, figure_name: str, plot_all: bool = True
) -> Iterator[Part]:
    """Yield forest plots and a table of `models`.

    Args:
        models: The regressions of one hazard.
        score_sd: The standard deviation of the score, if there is one.
        measure: The name of the ratios, for the axis.
        figure_name: The start of the figures' names.
        plot_all: Plot every model, and not only the last. The table always has them all.
    """
    per_sd, by_risk, risk = f"score, per SD ({score_sd or 0:.3g})", "high vs low risk", models.risk_groups
    blocks: dict[str, tuple[dict[str, Estimate | None], Sequence[CoxModel]]] = {
        "Univariable": (
            {per_sd: models.hazard_ratio_per_sd, by_risk: risk.hazard_ratio if risk else None},
            models.univariable,
        )
    }
    if multivariable := _get_multivariable_model(models):
        blocks["Multivariable"] = {per_sd: models.adjusted_hazard_ratio_per_sd}, [multivariable]
    if risk and risk.multivariable:
        blocks["Multivariable by risk group"] = {by_risk: risk.adjusted_hazard_ratio}, [risk.multivariable]
    if not any(model.terms for model in models.univariable):
        return

    columns = {}
    for title, (score_ratios, block_models) in blocks.items():
        leading = {label: ratio for label, ratio in score_ratios.items() if ratio}
        terms = [(term, term.hazard_ratio) for term in _list_terms(block_models)]
        columns[title] = leading | {term.label: ratio for term, ratio in terms}
        if plot_all or title == ("Multivariable" if multivariable else "Univariable"):
            [first, *others] = block_models
            patients = "" if others else f", in {first.cases:,} patients with {first.events:,} events"
            name = f"{figure_name}-{title.lower().replace(' ', '-')}"
            yield build_ratio_forest(name, f"{title}{patients}.", measure, list(leading.items()), terms)
    yield build_ratio_table(columns)
    if multivariable:
        yield from build_joint_tests_section(multivariable, measure, figure_name)


def build_proportional_hazards_section(models: HazardModels) -> Iterator[Part]:
    """Yield the table of the tests of proportional hazards of `models`, if there are any."""
    checked = _list_checked_models(models)
    checks = {name: check for model in checked for name, check in model.proportional_hazards.items()}
    if len(checked) == 1 and len(checks) > 1 and (overall := checked[0].proportional_hazards_global):
        checks["All together"] = overall
    if checks:
        yield build_tests_table("Variable", checks)


def _format_crude_and_adjusted(crude: Estimate, adjusted: Estimate | None) -> str:
    return f"{format_ratio(crude)}{f'; adjusted, {format_ratio(adjusted)}' if adjusted else ''}."


def _get_multivariable_model(models: HazardModels) -> CoxModel | None:
    """A model of a single covariate only repeats the univariable one."""
    return None if models.multivariable in models.univariable[:1] else models.multivariable


def _list_checked_models(models: HazardModels) -> Sequence[CoxModel]:
    return [models.multivariable] if models.multivariable else models.univariable


def _list_terms(models: Sequence[CoxModel]) -> list[HazardTerm]:
    """The score is shown per standard deviation, and as a term only if the user gave its unit."""
    return [term for model in models for term in model.terms if term.variable != "score" or term.per]
