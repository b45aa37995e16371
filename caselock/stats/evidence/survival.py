"""The analysis of time to an event: curves, tests and regressions, with or without a risk score."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.schemas.estimates import Estimate
from caselock.schemas.evidence.survival import CohortConcordance, CompetingRisks, Survival
from caselock.stats.arrays import Flags, as_flags, as_scores
from caselock.stats.evidence.c_index import c_index, choose_resamples
from caselock.stats.evidence.cohorts import CohortSplit
from caselock.stats.evidence.covariates import (
    Covariates,
    check_level_count,
    encode_groups,
    find_known_values,
)
from caselock.stats.evidence.cumulative_incidence import fit_cumulative_incidence
from caselock.stats.evidence.design import Formula
from caselock.stats.evidence.fine_gray import fit_fine_gray_model
from caselock.stats.evidence.follow_up import FollowUp, RiskTable, validate_entry, validate_follow_up
from caselock.stats.evidence.hazard_models import RISK_GROUP_NAMES, Predictors, fit_hazard_models
from caselock.stats.evidence.kaplan_meier import Grouping, StepEstimate, find_median_time, fit_kaplan_meier
from caselock.stats.evidence.time_axis import choose_time_axis, guess_time_unit

_TERTILE_GROUPING, _TERTILE_NAMES = "third of the score", ["lowest", "middle", "highest"]
_MAX_STRATA = 500
_MAX_SCORE_LEVELS = 5
"""A score with at most this many values, such as a grade, gets one curve for each value."""
_MIN_AT_RISK = 10


def survival_analysis(
    time: ArrayLike,
    event: ArrayLike,
    scores: ArrayLike | None = None,
    *,
    competing: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    adjust: Covariates | None = None,
    reference: Mapping[str, str] | None = None,
    per: Mapping[str, float] | None = None,
    interactions: Sequence[tuple[str, str]] = (),
    cutoff: float | None = None,
    cutoff_source: str = "as given",
    groups: Covariates | None = None,
    score_curves: bool = False,
    strata: ArrayLike | None = None,
    cohorts: ArrayLike | None = None,
    internal: Collection[str] | None = None,
    landmarks: Sequence[float] = (),
    horizon: float | None = None,
    time_unit: str | None = None,
    resamples: int | None = None,
    seed: int = 0,
) -> Survival:
    """Estimate curves, compare groups, fit hazard models and evaluate any score. One row is one patient.

    Args:
        time: The time to the first event of either type, or to censoring.
        event: 1 for the event of interest, otherwise 0.
        scores: Risk scores. A higher score predicts an earlier event.
        competing: 1 for a competing event, otherwise 0. It adds cumulative incidence, Gray's test and
            Fine-Gray models.
        entry: The time at which each patient came under observation, from the same origin as `time`.
        adjust: Covariates by name. A patient who lacks one is excluded only from the models that use it.
        reference: The reference level of a covariate or group, by name. Default: its most frequent level.
        per: The change that a numeric variable's ratio refers to, by name, such as {"age": 10}.
        interactions: Pairs of a variable and its modifier, each a key of `adjust` or "score".
        cutoff: The score at or above which risk is high. It must come from other patients. Without it
            there are no risk groups, and the curves describe tertiles of the score.
        cutoff_source: Where `cutoff` came from, for the report.
        groups: Categories by name, each of which gets its own curves, test and univariable model.
        score_curves: Describe the tertiles of the score even if there are `groups`.
        strata: Each patient's stratum. The C-index, tests and models compare patients within a stratum.
        cohorts: Each patient's cohort. Each cohort gets its own C-index.
        internal: The cohorts used in development, which are excluded if there are others. By default
            they are recognised by name.
        landmarks: The times at which to tabulate the curves. The default is the ticks of the time axis.
        horizon: The landmark that the report leads with.
        time_unit: The unit of all times: days, weeks, months or years give ticks at whole years or months.
        resamples: The number of bootstrap resamples for the C-index, as in `c_index`.
        seed: The seed of the resampling.

    Raises:
        CaselockError: An array is malformed, there is no event, the score is constant, `horizon` is beyond
            the follow-up, or an option names an unknown variable, level or cohort.
    """
    risk = None if scores is None else as_scores(scores)
    size = int(np.size(time)) if risk is None else risk.size
    follow_up = _build_follow_up(time, event, competing, entry, size)
    split = CohortSplit.from_labels(cohorts, internal, size)
    evaluated = split.is_evaluated
    stratum_names, stratum = encode_groups(
        None if strata is None else _select_rows({"strata": strata}, evaluated)["strata"],
        int(evaluated.sum()),
        "strata",
    )
    check_level_count(stratum_names, "strata", _MAX_STRATA)
    follow_up = replace(follow_up.select_patients(evaluated), strata=stratum)
    risk = None if risk is None else risk[evaluated]
    groupings = [_build_grouping(name, values) for name, values in _select_rows(groups, evaluated).items()]
    predictors = Predictors(
        risk,
        _select_rows(adjust, evaluated),
        {grouping.by: np.array([*grouping.names, None])[grouping.indices] for grouping in groupings},
        Formula(reference or {}, per or {}, interactions),
        cutoff,
        cutoff_source,
    )
    _check_inputs(follow_up, predictors, horizon)

    max_time, notes = float(follow_up.time.max()), split.describe_unevaluated_cases()
    if time_unit is None and (time_unit := guess_time_unit(max_time)):
        notes.append(
            f"Time is taken to be in days, since it reaches {max_time:,g}. If not, give --time-unit."
        )
    axis = choose_time_axis(max_time, time_unit)
    times = sorted({*(landmarks or axis.ticks), *([] if horizon is None else [horizon])})
    everyone = Grouping("all", ["all"], np.zeros(follow_up.time.size, np.int64))
    groupings = [*_group_by_score(predictors, score_curves or not groupings), *groupings, everyone]
    any_event = follow_up.replace_event(~follow_up.is_censored)
    curves = [fit_kaplan_meier(any_event, grouping, times, axis.ticks) for grouping in groupings]

    competing_risks = None
    if follow_up.competing is not None:
        incidence = [
            fit_cumulative_incidence(follow_up, grouping, times, axis.ticks) for grouping in groupings
        ]
        swapped = replace(follow_up, event=follow_up.competing, competing=follow_up.event)
        competing_risks = CompetingRisks(
            competing_events=follow_up.competing.sum(),
            at_horizon=None if horizon is None else incidence[-1].groups[0].landmarks[times.index(horizon)],
            cumulative_incidence=incidence,
            fine_gray=fit_hazard_models(follow_up, predictors, fit_fine_gray_model),
            competing_cause_specific=fit_hazard_models(swapped, predictors),
        )

    def estimate_c_index(mask: Flags) -> Estimate | None:
        patients = follow_up.select_patients(mask)
        if risk is None:
            return None
        return c_index(
            patients.time, patients.event, risk[mask], patients.strata, resamples, seed, entry=patients.entry
        )

    masks = {name: mask[evaluated] for name, mask in split.get_masks(evaluated).items()}
    check_level_count(masks, "cohort")
    design, complete = predictors.build_complete_design(follow_up.time.size)
    return Survival(
        **dict(fit_hazard_models(follow_up, predictors)),
        cases=follow_up.time.size,
        events=follow_up.event.sum(),
        time_unit=time_unit,
        time_axis=axis,
        horizon=horizon,
        median_follow_up=find_median_time(
            StepEstimate.from_kaplan_meier(follow_up.replace_event(follow_up.is_censored))
        ),
        c_index=estimate_c_index(everyone.indices == 0),
        cohorts=[
            CohortConcordance(
                name=name,
                cases=mask.sum(),
                events=follow_up.event[mask].sum(),
                c_index=estimate_c_index(mask),
            )
            for name, mask in masks.items()
            if len(masks) > 1 and risk is not None
        ],
        resamples=0 if risk is None else choose_resamples(resamples, risk.size) or 0,
        stratified=len(stratum_names) > 1,
        delayed_entry=entry is not None,
        score_sd=predictors.score_sd,
        kaplan_meier=curves,
        competing_risks=competing_risks,
        missing_covariates=(~complete).sum(),
        notes=[
            *notes,
            *design.notes,
            *design.warn_if_few_events(int(follow_up.event[complete].sum())),
            *_warn_of_early_events(any_event, groupings),
        ],
    )


def _build_follow_up(
    time: ArrayLike, event: ArrayLike, competing: ArrayLike | None, entry: ArrayLike | None, size: int
) -> FollowUp:
    times, events = validate_follow_up(time, event, size)
    is_competing = None if competing is None else as_flags(competing, size, "competing")
    if is_competing is not None and (both_count := (events & is_competing).sum()):
        raise CaselockError(
            f"event and competing are both 1 for {both_count:,} of the patients.\nMark only the first event."
        )
    return FollowUp(times, events, np.zeros(size, np.int64), validate_entry(entry, times), is_competing)


def _check_inputs(follow_up: FollowUp, predictors: Predictors, horizon: float | None) -> None:
    size, scores, formula = follow_up.time.size, predictors.scores, predictors.formula
    if not follow_up.event.any():
        raise CaselockError(f"None of {size:,} patients had the event.\nSurvival analysis needs events.")
    if scores is not None and not np.ptp(scores):
        raise CaselockError(f"All {size:,} patients have the same score.\nGive a score that varies, or none.")
    if scores is None and predictors.cutoff is not None:
        raise CaselockError("A cut-off needs a score.\nName its column with --column score=NAME.")
    formula.check_names([*predictors.variables, *predictors.groups])
    Formula(interactions=formula.interactions).check_names(predictors.variables)
    if horizon is not None and not 0 < horizon <= follow_up.time.max():
        raise CaselockError(
            f"The horizon is {horizon:g}, and the longest follow-up is {follow_up.time.max():g}.\n"
            "Give a horizon within the follow-up, in the unit of time."
        )


def _select_rows(columns: Covariates | None, mask: Flags) -> Covariates:
    return {
        name: find_known_values(values, mask.size, name)[0][mask] for name, values in (columns or {}).items()
    }


def _build_grouping(name: str, values: ArrayLike) -> Grouping:
    column, known = find_known_values(values, int(np.size(values)), name)
    if not known.any():
        raise CaselockError(f"No patient has a value of {name}.\nName another column.")
    indices = np.full(known.size, -1)
    levels, indices[known] = encode_groups(column[known], int(known.sum()), name)
    check_level_count(levels, name)
    return Grouping(name, levels, indices)


def _group_by_score(predictors: Predictors, use_tertiles: bool) -> list[Grouping]:
    if (scores := predictors.scores) is None:
        return []
    if predictors.cutoff is not None:
        return [Grouping("risk group", RISK_GROUP_NAMES, (scores >= predictors.cutoff) * 1)]
    if np.unique(scores).size <= _MAX_SCORE_LEVELS:
        return [_build_grouping("score", scores)]
    tertiles = np.searchsorted(np.quantile(scores, [1 / 3, 2 / 3]), scores)
    return [Grouping(_TERTILE_GROUPING, _TERTILE_NAMES, tertiles)] if use_tertiles else []


def _warn_of_early_events(follow_up: FollowUp, groupings: Sequence[Grouping]) -> Iterator[str]:
    """With delayed entry, an event among the first few entrants lowers the rest of a curve, even to 0."""
    for grouping in groupings if follow_up.entry is not None else ():
        table = RiskTable.from_follow_up(*grouping.select_known(follow_up), len(grouping.names))
        is_before_peak = np.arange(table.time.size)[:, None] < table.at_risk.argmax(axis=0)
        unstable = is_before_peak & (table.events > 0) & (table.at_risk < _MIN_AT_RISK)
        if unstable.any():
            yield (
                f"Up to time {table.time[unstable.any(axis=1)].max():g}, events occurred while a curve had "
                f"fewer than {_MIN_AT_RISK} patients at risk, so it is unreliable from there on. Raise the "
                "earlier entry times to that time."
            )
            return
