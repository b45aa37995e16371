"""The page of the biomarkers report."""

from collections.abc import Iterator
from dataclasses import replace

from caselock.reports.evidence.components import AUC_METHOD, build_roc_chart, is_above_chance
from caselock.reports.formats import format_count, format_fixed, format_p_value, format_with_ci
from caselock.reports.page import (
    Cell,
    Chart,
    Forest,
    Page,
    Panels,
    Part,
    Table,
    format_estimate_cell,
    format_proportion_cell,
)
from caselock.schemas.biomarkers import TITLES
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.biomarkers import BiomarkerEvaluation, OddsRatios, Subtype

_TITLES = TITLES | {"vtils": "Visual TILs"}


def build_page(result: BiomarkerEvaluation) -> Page:
    """Describe the page for `result`, with a section for each subtype."""
    return Page(
        title="H&E biomarkers",
        headline=_build_headline(result),
        sentences=[*(line for subtype in result.subtypes for line in _build_summary(subtype)), *result.notes],
        sections={
            subtype.subtype or "All patients": list(
                _build_subtype_section(number, subtype, result.adjusted_for)
            )
            for number, subtype in enumerate(result.subtypes, 1)
        },
        method=[
            "Each patient counts once, and subtypes are analysed apart. A patient in whom a biomarker is not "
            "evaluable is left out of that biomarker's figures alone. Nothing is corrected for the number "
            "of comparisons, so the best of several biomarkers looks better than it is.",
            AUC_METHOD,
            "The specificity at 100% sensitivity is the share of non-responders below every responder here, "
            "who could be spared the therapy. New responders will fall below that threshold at times: "
            "certify one before acting on it.",
            "The odds ratio per standard deviation is adjusted for every covariate. PROACTING splits at the "
            "median, and keeps each covariate that changes the odds ratio by 10% or more. That loses "
            "information and its interval ignores the selection, so it is shown for comparison.",
        ],
    )


def _build_headline(result: BiomarkerEvaluation) -> str:
    predictive_names = [
        name
        for subtype in result.subtypes
        for name, discrimination in subtype.groups[0].biomarkers.items()
        if is_above_chance(discrimination.auc)
    ]
    subtype_count = len(result.subtypes)
    descriptions = [
        title + f" in {predictive_names.count(name)} of {subtype_count} subtypes" * (subtype_count > 1)
        for name, title in TITLES.items()
        if name in predictive_names
    ]
    if not descriptions:
        return "No biomarker is shown to predict response."
    return f"Response is predicted better than chance by {', '.join(descriptions)}."


def _build_summary(subtype: Subtype) -> Iterator[str]:
    all_patients = subtype.groups[0]
    aucs = [
        f"{_TITLES[name]} {format_with_ci(discrimination.auc)}"
        + (f" in {discrimination.patients:,}" * (discrimination.patients < all_patients.patients))
        for name, discrimination in all_patients.biomarkers.items()
    ]
    yield (
        f"{subtype.subtype or 'All'}, {format_count(all_patients.patients, 'patient')}. AUC: "
        f"{'; '.join(aucs)}."
    )
    if agreement := subtype.visual.get("ctils"):
        yield f"cTILs against the visual score there: Spearman {format_with_ci(agreement.spearman)}."


def _build_subtype_section(number: int, subtype: Subtype, adjusted_for: tuple[str, ...]) -> Iterator[Part]:
    rows: list[tuple[str, Estimate | None]] = []
    for name in subtype.groups[0].biomarkers:
        rows += [(_TITLES[name], None)] * (len(subtype.groups) > 1)
        for group in subtype.groups:
            discrimination = group.biomarkers[name]
            label = group.label if len(subtype.groups) > 1 else _TITLES[name]
            rows.append(
                (
                    f"{label} ({discrimination.responders:,} of {discrimination.patients:,})",
                    discrimination.auc,
                )
            )
    caption = "AUC for response. In brackets are the responders among the evaluable patients."
    if any(auc and auc.estimate is not None for _, auc in rows):
        yield Forest(f"auc-{number}", caption, "AUC", rows, 0.5)
    if charts := list(_build_roc_charts(number, subtype)):
        yield Panels(charts)

    yield (
        f"Odds ratios, adjusted for {', '.join(adjusted_for)}."
        if adjusted_for
        else "Odds ratios, unadjusted."
    )
    yield Table(
        [
            "Biomarker",
            "Patients",
            "Per SD",
            "p",
            "Above the median",
            "With confounders",
            "Specificity at 100% sensitivity",
        ],
        [
            [
                _TITLES[name],
                *_format_odds_cells(odds),
                format_proportion_cell(subtype.groups[0].biomarkers[name].spared),
            ]
            for name, odds in subtype.odds.items()
        ],
    )
    yield from dict.fromkeys(note for odds in subtype.odds.values() for note in odds.notes)
    if penalised := [_TITLES[name] for name, odds in subtype.odds.items() if _is_penalised(odds)]:
        yield f"The classes are separated, so Firth's penalised fit was used for: {', '.join(penalised)}."
    if subtype.visual:
        yield Table(
            [
                "Against the visual score",
                "Patients",
                "Spearman",
                "AUC minus the visual one",
                "ICC",
                "Mean difference",
            ],
            [
                [
                    _TITLES[name],
                    format_count(agreement.patients),
                    format_estimate_cell(agreement.spearman),
                    format_estimate_cell(agreement.auc_difference),
                    format_estimate_cell(agreement.icc) if agreement.icc else "",
                    ""
                    if agreement.mean_difference is None
                    else f"{format_fixed(100 * agreement.mean_difference, 1)} points",
                ]
                for name, agreement in subtype.visual.items()
            ],
        )
    if subtype.between_readers:
        yield f"The first two visual scores correlate at {format_with_ci(subtype.between_readers)}."


def _build_roc_charts(number: int, subtype: Subtype) -> Iterator[Chart]:
    """Yield a chart for each group of `subtype` that has curves, with a curve for each biomarker."""
    for index, group in enumerate(subtype.groups, 1):
        curves = [
            (_TITLES[name], discrimination.auc.estimate, discrimination.curves)
            for name, discrimination in group.biomarkers.items()
            if discrimination.curves
        ]
        if curves:
            label = ", ".join(filter(None, [subtype.subtype, group.label if index > 1 else "all patients"]))
            caption = f"ROC curves for response: {label} (n = {group.patients:,})."
            yield replace(build_roc_chart(curves), name=f"roc-{number}-{index}", caption=caption)


def _is_penalised(odds: OddsRatios) -> bool:
    return any(model and model.penalised for model in (odds.logistic, odds.median_split))


def _format_odds_cells(odds: OddsRatios) -> list[Cell]:
    model, split = odds.logistic, odds.median_split
    cells: list[Cell] = ["n/a"] * 5
    if model:
        p_value_text = format_p_value(model.odds_ratio_per_sd.p_value)
        cells[:3] = format_count(model.cases), format_estimate_cell(model.odds_ratio_per_sd, 2), p_value_text
    if split:
        cells[3:] = (
            format_estimate_cell(split.crude_odds_ratio, 2),
            format_estimate_cell(split.adjusted_odds_ratio, 2),
        )
    return cells
