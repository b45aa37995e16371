"""The page on a recommender, in cross-validation and on an external cohort."""

from collections.abc import Iterator
from typing import Literal

from caselock.reports.formats import format_fixed, format_target
from caselock.reports.page import Facts, Page, Part
from caselock.reports.therapy import policy
from caselock.reports.therapy.comparisons import describe_comparisons
from caselock.reports.therapy.formatting import format_patient_count
from caselock.schemas.attribution import list_attributions
from caselock.schemas.therapy import Basis, HeldOutAnalysis, TherapyEvaluation

_BASES: dict[Basis | Literal["review"], str] = {
    "preferred": "a clear preference",
    "only_plan": "only one eligible plan that enough similar patients received",
    "no_clear_preference": "no clear preference",
    "no_plan": "no supported plan",
    "review": "an input outside the training data",
}


def build_page(result: TherapyEvaluation) -> Page:
    """Return the report page of `result`, with the external cohort first if there is one."""
    tests = {"External cohort": result.external, "Cross-validation": result.cross_validated}
    (first_name, first), *others = [(name, tested) for name, tested in tests.items() if tested]
    sections: dict[str, list[Part]] = {}
    for name, tested in [(first_name, first), *others]:
        parts = policy.build_sections(tested, "external-" if tested is result.external else "cv-")
        if tested is not first:
            parts["Against observed care"][:0] = _build_sentences(tested)
        sections |= {f"{name}: {title.lower()}": section_parts for title, section_parts in parts.items()}
    method = result.method
    return Page(
        title="Therapy recommender",
        headline=f"{first_name}: {_lowercase_initial(policy.build_headline(first))}",
        sentences=[
            *_build_sentences(first),
            *(f"{name}: {_lowercase_initial(policy.build_headline(tested))}" for name, tested in others),
            *_describe_missing_evidence(result.cross_validated),
            *["No eligibility rule was declared."]
            * (not any(plan.requires for plan in result.plans.values())),
            *list_attributions([method.learner, *result.compared]),
        ],
        sections={**sections, "The recommender": [Facts(list(_list_facts(result)))]},
        method=[
            f"A plan is excluded if a rule forbids it, if fewer than {method.min_similar} similar patients "
            f"received it, or if its chance for the patient is under {format_target(method.min_propensity)}. "
            "The best of the rest is recommended if its lead's interval is above zero, and it leads in "
            f"{format_target(method.min_stability)} of {method.refits} refits on half of the patients. In "
            f"{result.folds}-fold cross-validation all of that is done inside each fold. The paper's plain "
            f"best prediction ignores it all. Splits averaged: {result.cross_validated.runs}.",
            *policy.METHOD,
        ],
        missed=first.verdict == "worse",
    )


def _lowercase_initial(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _build_sentences(tested: HeldOutAnalysis) -> Iterator[str]:
    kinds = [
        f"{format_patient_count(tested.bases[basis])} had {text}"
        for basis, text in _BASES.items()
        if basis in tested.bases
    ]
    mean_note = f", as a mean of {tested.runs} splits into folds" if tested.runs > 1 else ""
    yield f"Of {format_patient_count(tested.patients)} patients{mean_note}, {'; '.join(kinds)}."
    if not tested.bases.keys() & {"preferred", "no_clear_preference"}:
        yield "So the learner chose nothing: the recommendations follow from the rules and from usual care."
    yield from policy.build_sentences(tested)


def _describe_missing_evidence(training: HeldOutAnalysis) -> Iterator[str]:
    """A comparison with overlap is described only if most patients who had a choice got no preference."""
    is_undecided = training.bases.get("no_clear_preference", 0) > training.bases.get("preferred", 0)
    if undecided := [entry for entry in training.comparisons if entry.lacks_overlap or is_undecided]:
        first, *others = describe_comparisons(undecided, training.outcome)
        yield f"In the training cohort, {first}"
        yield from others


def _list_facts(result: TherapyEvaluation) -> Iterator[tuple[str, str]]:
    yield "Learner", f"{result.method.description}."
    if result.weights_sha256:
        yield "Weights", f"SHA-256 {result.weights_sha256}"
    yield "Features", f"{', '.join(result.features)}."
    for name, plan in result.plans.items():
        rules = [
            f"{column} {rule}" if isinstance(rule, str) else f"{column} within limits"
            for column, rule in plan.requires.items()
        ]
        yield name, ". ".join(filter(None, [plan.description, f"For {' and '.join(rules) or 'anyone'}."]))
    for name, tested in (("Cross-validated", result.cross_validated), ("External", result.external)):
        if tested:
            yield (
                name,
                (
                    f"Recommendations that break a rule: {tested.rule_violations:,}. The prediction for "
                    f"the plan received has an AUC of {format_fixed(tested.auc)} for pCR, which measures "
                    "prognosis."
                ),
            )
