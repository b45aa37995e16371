"""One patient's page for the tumour board."""

from collections.abc import Iterator

from caselock.reports.formats import format_count, format_target
from caselock.reports.frame import render_template
from caselock.reports.therapy.comparisons import describe_missing_evidence
from caselock.reports.therapy.formatting import describe_gain, format_estimate, format_level, format_limits
from caselock.schemas.attribution import list_attributions
from caselock.schemas.therapy import BoardAdvice, BoardPage
from caselock.stats.rcb import RCB_CLASSES, classify_rcb

AXIS_MAXIMA = {"pcr": 1.0, "rcb": 5.0}


def render_board(page: BoardPage) -> str:
    """Return `page` as an HTML document."""
    axis_maximum = AXIS_MAXIMA[page.settings.outcome]
    return render_template(
        "therapy/board.html",
        page.time_zone,
        report=page,
        format_level=format_level,
        format_limits=format_limits,
        headline=build_headline(page),
        sentences=list(build_sentences(page)),
        to_axis_percent=lambda value: round(100 * min(value / axis_maximum, 1), 1),
        axis_maximum=axis_maximum,
        format_rcb_class=lambda score: RCB_CLASSES[max(int(classify_rcb(score)), 1)],
    )


def summarise_board_page(page: BoardPage) -> Iterator[str | tuple[str, str]]:
    """Yield the terminal summary of `page`: sentences, then a label and a value for each plan."""
    yield build_headline(page)
    yield from (f"  {sentence}" for sentence in build_sentences(page))
    for plan in page.advice.plans if page.advice else ():
        yield (
            plan.plan,
            f"Excluded. {plan.reason}"
            if plan.excluded
            else format_estimate(plan.predicted, page.settings.outcome),
        )


def build_headline(page: BoardAdvice) -> str:
    """Return one sentence with the recommendation of `page`, or the reason that there is none."""
    if page.recommended:
        description = page.settings.plans[page.recommended].description
        only_plan = page.advice and page.advice.basis == "only_plan"
        return f"{'Only supported plan' if only_plan else 'Recommended'}: {page.recommended}" + (
            f" ({description})." if description else "."
        )
    if page.advice and page.advice.basis == "no_clear_preference":
        names = [plan.plan for plan in page.advice.plans if not plan.excluded]
        return f"No clear preference between {', '.join(names[:-1])} and {names[-1]}."
    return f"No recommendation: {page.reason}."


def build_sentences(page: BoardAdvice) -> Iterator[str]:
    """Yield the evidence and the cautions that follow the headline of `page`."""
    advice, settings = page.advice, page.settings
    if advice and advice.outside_training:
        yield f"Caution: no training patient had so extreme a value of {', '.join(advice.outside_training)}."
    if advice and advice.basis == "only_plan":
        yield (
            "It is the only eligible plan that enough similar patients received. It was compared with no "
            "other, so this is no evidence that it is the best."
        )
    elif advice and advice.lead and advice.stability is not None:
        size = format_level(advice.lead.estimate, advice.outcome).replace("%", " points")
        effect = "raise the chance of pCR" if advice.outcome == "pcr" else "lower the RCB score"
        yield (
            f"{advice.leading} is predicted to {effect} by {size} against the next plan (95% CI "
            f"{format_limits(advice.lead, advice.outcome, difference=True)})."
        )
        agreeing = round(advice.stability * settings.refits)
        yield f"Stability: it leads in {agreeing} of {settings.refits} refits on half of the patients."
        if not page.recommended:
            required_lead = format_level(settings.required_benefit, advice.outcome).replace("%", " points")
            yield (
                f"A recommendation needs a lead of {required_lead}, with an interval above zero, and "
                f"{format_target(settings.min_stability)} of the refits."
            )
    yield from describe_missing_evidence(page)
    if advice and page.gain:
        tested = f"In the model's cross-validation on {format_count(page.training_patients, 'patient')}"
        yield f"{tested}, {describe_gain(page.gain, advice.outcome)}."
    if page.development_patient:
        yield "The model was trained on this patient, so the predictions reflect their own outcome."
    yield from list_attributions([settings.learner])
