"""PROACTING's evaluation of biomarkers, composed of the general analyses. Subtypes are never pooled."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.biomarkers import Definitions
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.biomarkers import (
    BiomarkerEvaluation,
    Discrimination,
    OddsRatios,
    PatientGroup,
    Subtype,
    VisualAgreement,
)
from caselock.stats.arrays import Flags, Floats, as_flags
from caselock.stats.binomial import proportion
from caselock.stats.evidence.association import associate, compute_spearman
from caselock.stats.evidence.covariates import Covariates
from caselock.stats.evidence.curves import compute_precision_recall
from caselock.stats.evidence.delong import auc_difference, auc_interval
from caselock.stats.icc import icc

VISUAL_TILS = "vtils"
_PERCENTAGE_BIOMARKERS = ("ctils", "ltr", "itr", VISUAL_TILS)
_MAX_GROUPS_WITH_CURVES = 12
_NO_AUC = Estimate(estimate=None, note="An AUC needs responders and non-responders.")


def evaluate_biomarkers(
    biomarkers: Mapping[str, ArrayLike],
    truth: ArrayLike,
    *,
    subtypes: ArrayLike | None = None,
    cohorts: ArrayLike | None = None,
    centres: ArrayLike | None = None,
    tumour_mm2: ArrayLike | None = None,
    visual: Sequence[ArrayLike] = (),
    adjust: Covariates | None = None,
) -> BiomarkerEvaluation:
    """Evaluate biomarkers against response, within each subtype. One row is one patient.

    Args:
        biomarkers: Each biomarker's values by name, with NaN where it is not evaluable.
        truth: 1 for a responder and 0 for a non-responder.
        subtypes: Each patient's subtype.
        cohorts: Each patient's cohort. Each cohort gets its own AUCs and ROC curves.
        centres: Each patient's centre. Each centre that is not also a cohort gets its own too.
        tumour_mm2: The tumour area in square millimetres, for AUCs that exclude scant tumours.
        visual: Each pathologist's TIL scores, as fractions or percentages. As in the paper, they are
            averaged over the pathologists where all gave a score.
        adjust: The covariates of the logistic regressions, by name.

    Returns:
        AUCs, ROC curves, odds ratios and agreement with the visual score, for each subtype.

    Raises:
        CaselockError: `truth` is not 0 or 1, or a biomarker is outside its possible range.
    """
    responded = as_flags(truth, np.size(truth), "truth")
    values = {name: _validate_range(name, column) for name, column in biomarkers.items()}
    reader_scores, notes = [_validate_range(VISUAL_TILS, column) for column in visual], []
    if reader_scores:
        values[VISUAL_TILS] = np.mean([_convert_to_fraction(column) for column in reader_scores], 0)
        units = dict.fromkeys(
            "percentages" if _is_percentage(column) else "fractions" for column in reader_scores
        )
        notes.append(f"Visual scores are taken as {' and '.join(units)}.")
    if "ctils" in values:
        values["ctils"] = _convert_to_fraction(values["ctils"])
    subtype_labels = np.full(responded.size, None) if subtypes is None else np.asarray(subtypes)

    def iterate_groups(in_subtype: Flags) -> Iterator[tuple[str, Flags]]:
        yield "All", in_subtype
        by_cohort = dict(_iterate_levels(cohorts, in_subtype))
        yield from by_cohort.items()
        for name, rows in _iterate_levels(centres, in_subtype):
            if not any(np.array_equal(rows, cohort_rows) for cohort_rows in by_cohort.values()):
                yield f"{name} (centre)" if name in by_cohort else name, rows
        if tumour_mm2 is not None:
            not_scant = in_subtype & (
                np.asarray(tumour_mm2, np.float64) >= (minimum_mm2 := Definitions().scant_mm2)
            )
            if 0 < not_scant.sum() < in_subtype.sum():
                yield f"{minimum_mm2:g} mm2 of tumour or more", not_scant

    def evaluate_subtype(name: str | None) -> Subtype:
        in_subtype = subtype_labels == name
        known = {biomarker: in_subtype & ~np.isnan(column) for biomarker, column in values.items()}
        return Subtype(
            subtype=name,
            groups=[
                PatientGroup(
                    label=label,
                    patients=rows.sum(),
                    biomarkers={
                        biomarker: _compute_discrimination(
                            values[biomarker][rows & evaluable],
                            responded[rows & evaluable],
                            include_curves=index < _MAX_GROUPS_WITH_CURVES,
                        )
                        for biomarker, evaluable in known.items()
                    },
                )
                for index, (label, rows) in enumerate(iterate_groups(in_subtype))
            ],
            odds={
                biomarker: _fit_odds_ratios(values[biomarker], responded, adjust or {}, evaluable)
                for biomarker, evaluable in known.items()
            },
            visual={
                biomarker: _compute_visual_agreement(
                    biomarker,
                    values[biomarker],
                    values[VISUAL_TILS],
                    responded,
                    evaluable & known[VISUAL_TILS],
                )
                for biomarker, evaluable in known.items()
                if reader_scores and biomarker != VISUAL_TILS
            },
            between_readers=compute_spearman(*(column[known[VISUAL_TILS]] for column in reader_scores[:2]))
            if reader_scores[1:]
            else None,
        )

    subtype_results = [evaluate_subtype(name) for name in sorted(set(subtype_labels.tolist()), key=str)]
    return BiomarkerEvaluation(subtypes=subtype_results, adjusted_for=list(adjust or {}), notes=notes)


def _iterate_levels(labels: ArrayLike | None, rows: Flags) -> Iterator[tuple[str, Flags]]:
    """Yield each value of `labels` with its mask within `rows`, unless `rows` has only one value."""
    if labels is not None and len(names := set(np.asarray(labels)[rows].tolist())) > 1:
        for name in sorted(names - {None}):
            yield str(name), rows & (np.asarray(labels) == name)


def _validate_range(name: str, raw_values: ArrayLike) -> Floats:
    """Reject a code for "not scorable", such as -1 or 999, which would be ranked as a score."""
    values = np.asarray(raw_values, np.float64)
    if (
        impossible := values[(values < 0) | (values > (100 if name in _PERCENTAGE_BIOMARKERS else np.inf))]
    ).size:
        raise CaselockError(
            f"{impossible[0]:g} is not a possible value of {name}.\nLeave what was not scored empty."
        )
    return values


def _is_percentage(values: Floats) -> bool:
    return bool((values > 1).any())


def _convert_to_fraction(values: Floats) -> Floats:
    return values / 100 if _is_percentage(values) else values


def _compute_discrimination(values: Floats, responded: Flags, include_curves: bool) -> Discrimination:
    has_both_classes = responded.any() and not responded.all()
    return Discrimination(
        patients=values.size,
        responders=responded.sum(),
        auc=auc_interval(values, responded) if has_both_classes else _NO_AUC,
        spared=proportion(values[~responded] < values[responded].min()) if has_both_classes else None,
        curves=compute_precision_recall(values, responded, np.arange(values.size))[0]
        if has_both_classes and include_curves
        else None,
    )


def _fit_odds_ratios(values: Floats, responded: Flags, adjust: Covariates, rows: Flags) -> OddsRatios:
    """Return a failure as a note, so that one subtype too small for a regression stops no other."""
    covariates = {name: np.asarray(column)[rows] for name, column in adjust.items()}
    try:
        association = associate(values[rows], responded[rows], adjust=covariates)
    except CaselockError as error:
        return OddsRatios(notes=[" ".join(str(error).splitlines())])
    return OddsRatios(
        logistic=association.logistic, median_split=association.median_split, notes=association.notes
    )


def _compute_visual_agreement(
    name: str, values: Floats, visual: Floats, responded: Flags, rows: Flags
) -> VisualAgreement:
    values, visual, responded = values[rows], visual[rows], responded[rows]
    has_both_classes, is_same_quantity = (
        responded.any() and not responded.all(),
        name == "ctils" and values.size > 1,
    )
    return VisualAgreement(
        patients=values.size,
        spearman=compute_spearman(values, visual),
        auc_difference=auc_difference(values, visual, responded) if has_both_classes else _NO_AUC,
        icc=icc(np.column_stack([values, visual])).agreement if is_same_quantity else None,
        mean_difference=(values - visual).mean() if is_same_quantity else None,
    )
