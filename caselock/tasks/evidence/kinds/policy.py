"""The `policy` analysis: therapy recommendations against observed care."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.intake.plans import fill_rcb_at_pcr
from caselock.policies import build_policy
from caselock.reports.evidence.policy import build_page
from caselock.runtime.names import join_names
from caselock.schemas.columns import normalize_category
from caselock.schemas.policy import Outcome, PolicyAnalysis
from caselock.schemas.therapy import MAX_PLANS, NO_PREFERENCE, TherapySettings
from caselock.scorers import make_scorer
from caselock.stats.arrays import Flags, Ints
from caselock.stats.evidence.design import build_design
from caselock.stats.policy import NO_PLAN, Cohort, Run, analyse_policy
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.therapy.inputs import MAX_FEATURES, Inputs, refuse_late_names, refuse_outcome_copies
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import PATIENT, CommonOptions, Data, Field, Rows, build_variable_fields
from caselock.tasks.evidence.table_data import TableData
from caselock.tasks.therapy.tables import (
    HER2,
    build_group_masks,
    fold_categories,
    load_scorer_settings,
    map_column_aliases,
)

MAX_RUNS = 100
_NO_RECOMMENDATION = ("none", "review", "-", NO_PREFERENCE)


class Options(CommonOptions):
    """The options of `analyze policy` and `report policy`."""

    adjust: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    by: str | None = None
    randomised: bool = False
    rules: str | None = None
    seed: int = 0


def run(data: Data, options: Options) -> tuple[PolicyAnalysis, Rows]:
    """Analyse the recommendations in `data`, and return the result with the rows used.

    Raises:
        CaselockError: If the endpoint has no plans, the plan names do not match, or a column that is adjusted
            for leaks the outcome.
    """
    adjust, remarks = options.adjust, list[str]()
    if data.lock:
        if not build_policy(data.lock.settings).gives_advice:
            raise CaselockError(f"{data.lock.endpoint} recommends no plan.\nName another with --endpoint.")
        inputs = make_scorer(data.lock.settings.scorer, data.lock.endpoint).columns
        adjust = (*(column.name for column in inputs), *adjust)
    rules = _load_rules(data, options)
    by = options.by or next(iter(rules.statuses if rules else ()), HER2)
    rule_columns = [*rules.statuses, *rules.bounded_columns] if rules else []
    if isinstance(data, TableData):
        names = ("received", "recommended", "response", "rcb", "patient_id", by)
        data.source, remarks = map_column_aliases(data.source, names)
    # Both models adjust for the groups of `by`, so it is checked as a feature.
    refuse_late_names([*options.adjust, by], data.source.mapping if isinstance(data, TableData) else {})
    fields = [
        Field("received", "category"),
        Field("recommended", "category", gaps=True),
        Field("response", "label"),
        Field("rcb", "variable", gaps=True, optional=True),
        Field("run", "category", gaps=True, optional=True),
        *(Field(name, "category", gaps=True) for name in (rules.statuses if rules else ())),
        *build_variable_fields(adjust, options.categorical, gaps=False),
        *build_variable_fields(rule_columns),
        Field(by, "category", gaps=True, optional=not options.by),
    ]
    rows = _normalise_runs(data.read(fields).held_out(options.cohort).add_remarks(*remarks))
    cohort, recommended = _build_cohort(rows, adjust, by, rules)
    refuse_outcome_copies(cohort)
    if rare := [plan for index, plan in enumerate(cohort.plans) if (cohort.received == index).sum() <= 1]:
        rows = rows.add_remarks(f"At most one patient received {join_names(rare)}. Check the spelling.")
    runs = [
        Run(cohort[mask], recommended[mask])
        for mask in build_group_masks(rows.frame["run"], MAX_RUNS).values()
    ]
    outcome: Outcome = "pcr"
    if data.lock and rules and not np.isnan(cohort.outcomes.get(rules.outcome, np.nan)).any():
        outcome = rules.outcome
    with limit_blas_threads():
        return analyse_policy(
            runs, outcome, options.randomised, made_elsewhere=True, seed=abs(options.seed)
        ), rows


def _load_rules(data: Data, options: Options) -> TherapySettings | None:
    if data.lock:
        return TherapySettings.from_scorer(data.lock.settings.scorer)
    if options.rules is None:
        return None
    scorer, _ = load_scorer_settings(None if options.rules == "template" else Path(options.rules))
    return TherapySettings.from_user(scorer, options.rules)


def _normalise_runs(rows: Rows) -> Rows:
    """Ignore the `run` column unless its runs repeat the same patients, and keep one row per patient and
    run.
    """
    frame, repeats = rows.frame, False
    if "run" in rows:
        runs = frame.group_by("run").agg(pl.struct("received", "response").sort().alias("patients"))
        repeats = runs["patients"].n_unique() == 1 or frame[PATIENT].n_unique() < frame.height
    if not repeats:
        rows = replace(rows, frame=frame.with_columns(run=pl.lit("")))
    return rows.drop(~pl.struct("run", PATIENT).is_first_distinct(), "the patient has an earlier row")


def _build_cohort(
    rows: Rows, adjust: tuple[str, ...], by: str, rules: TherapySettings | None
) -> tuple[Cohort, Ints]:
    frame = rows.frame
    spellings = pl.concat(
        [frame["received"].unique().sort(), frame["recommended"].drop_nulls().unique().sort()]
    )
    plan_names = {
        normalize_category(name): name for name in [*reversed(spellings), *(rules.plans if rules else ())]
    }
    received_keys, recommended_keys = fold_categories(frame, ["received", "recommended"]).select(
        "received", "recommended"
    )
    recommended_keys = recommended_keys.replace(_NO_RECOMMENDATION, None)
    keys = sorted({*received_keys, *recommended_keys.drop_nulls()})
    if len(keys) > MAX_PLANS + 1:
        raise CaselockError(
            f"There are {len(keys):,} plans, and the limit is {MAX_PLANS}.\nMerge some of them."
        )
    if recommended_keys.count() and not recommended_keys.is_in(received_keys.implode()).any():
        raise CaselockError(
            f"No recommended plan is among those received: {join_names([plan_names[key] for key in keys])}.\n"
            "Spell the plans alike in both columns."
        )
    plans = tuple(plan_names[key] for key in keys)
    received, recommended = (
        column.replace_strict(keys, range(len(keys)), default=NO_PLAN).to_numpy()
        for column in (received_keys, recommended_keys)
    )

    covariates = build_design({name: rows[name] for name in adjust}, frame.height)
    if len(covariates.terms) > MAX_FEATURES:
        raise CaselockError(f"At most {MAX_FEATURES} terms can be adjusted for.\nUse fewer.")
    outcomes: dict[Outcome, pl.Series] = {"pcr": frame["response"]}
    if "rcb" in rows and frame["rcb"].dtype != pl.String:
        outcomes["rcb"] = frame.select(fill_rcb_at_pcr("response")).to_series()
    cohort = Cohort(
        plans=plans,
        received=received,
        outcomes={name: values.cast(pl.Float64).to_numpy() for name, values in outcomes.items()},
        features=covariates.matrix,
        feature_names=tuple(
            name if level is None else f"{name} = {level}" for name, level, _ in covariates.terms
        ),
        eligible=_compute_eligibility(frame, plans, rules) if rules else None,
        groups=build_group_masks(frame[by]) if by in rows else {},
        grouped_by=by,
    )
    return cohort, recommended


def _compute_eligibility(frame: pl.DataFrame, plans: tuple[str, ...], rules: TherapySettings) -> Flags:
    """Treat a plan without rules as eligible for all, and an unknown status as meeting no rule."""
    if not set(plans) & rules.plans.keys():
        raise CaselockError(
            f"The rules are for {join_names(list(rules.plans))}, and no patient has such a plan."
        )
    frame = fold_categories(frame, rules.statuses)
    inputs = Inputs.fit(rules.model_copy(update={"features": (), "categorical": ()}), frame)
    met = dict(zip(rules.plans, inputs.compute_eligibility(frame).T, strict=True))
    return np.column_stack([met.get(plan, np.ones(frame.height, np.bool_)) for plan in plans])


KIND = Kind(Options, run, build_page)
