"""Coverage, ranking and regret in simulated cohorts: `python -m benchmarks.therapy_coverage`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

import click
import numpy as np

from benchmarks.therapy_simulation import Scenario, Simulation, simulate_cohort
from caselock.schemas.estimates import Estimate
from caselock.schemas.policy import Outcome
from caselock.schemas.therapy import Learner, Method
from caselock.stats.policy import NO_PLAN, Run, analyse_policy
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.therapy import Recommender
from caselock.tabular.therapy.evaluation import FOLDS, HeldOut, evaluate_choices

Findings = Iterator[tuple[str, float]]
Truths = dict[tuple[str, Outcome], float]
_POPULATION_SEED, _FIRST_SEED, _NEW_PATIENTS_PER_FOLD = 10**9, 1_000, 500


def check_coverage(interval: Estimate, truth: float) -> float:
    """Return whether `interval` contains `truth`, or NaN if the analysis gave no interval."""
    return (
        np.nan
        if interval.lower is None or interval.upper is None
        else interval.lower <= truth <= interval.upper
    )


def compute_true_values(population: Simulation) -> Truths:
    """Return the value in `population` of each fixed policy and of observed care, by outcome."""
    policies = {name: getattr(population, name) for name in ("harmful", "standard", "best")}
    policies["observed"] = np.array(NO_PLAN)
    return {
        (name, outcome): population.compute_value(policy, outcome)
        for name, policy in policies.items()
        for outcome in get_args(Outcome)
    }


def measure_fixed_policies(simulation: Simulation, truths: Truths) -> Findings:
    """Yield named metrics of the fixed policies in `simulation`, evaluated as by `analyze policy`."""
    others = {"standard": simulation.standard, "best": simulation.best}
    analysis = analyse_policy(
        [Run(simulation.cohort, simulation.harmful, others)], "rcb", made_elsewhere=True
    )
    for name, policy in zip(("harmful", *others), analysis.policies, strict=False):
        for outcome in get_args(Outcome):
            yield (
                f"{name} policy, {outcome}: covered",
                check_coverage(getattr(policy, outcome).value, truths[name, outcome]),
            )
    if not truths["harmful", "rcb"] > truths["standard", "rcb"] == truths["best", "rcb"]:
        return  # its plan is not the wrong one for everybody
    harmful, standard = (policy.pcr.value.estimate or 0 for policy in analysis.policies[:2])
    by_rcb = [policy.rcb.value.estimate or 0 for policy in analysis.policies[:2] if policy.rcb]
    yield "harmful ranks below standard, by pcr", harmful < standard
    yield "harmful ranks below standard, by rcb", by_rcb[0] > by_rcb[1]
    yield "harmful ranks below observed care, by rcb", (analysis.difference.estimate or 0) > 0
    yield "harmful is called better than observed care", analysis.verdict == "better"
    yield "harmful has a CAU above 0", (analysis.cau.estimate or 0) > 0
    yield "harmful: CAU", analysis.cau.estimate or 0


def measure_learnt_policy(
    simulation: Simulation, population: Simulation, truths: Truths, method: Method, seed: int
) -> Findings:
    """Yield named metrics of a recommender cross-validated in `simulation`, as by `therapy evaluate`.

    The true values come from applying each fold's recommender to new patients of `population`.
    """
    cohort, rng = simulation.cohort, np.random.default_rng(seed)
    fold, parts = cohort.assign_folds(FOLDS, rng), []
    new_indices = rng.choice(len(population.cohort), (FOLDS, _NEW_PATIENTS_PER_FOLD), replace=False)
    choices = []
    for fold_index, rows in enumerate(new_indices):
        test = np.flatnonzero(fold == fold_index)
        recommender = Recommender(cohort[fold != fold_index], method)
        parts.append((test, recommender.choose_plans(cohort.features[test], cohort.allowed[test])))
        choices.append(
            recommender.choose_plans(population.cohort.features[rows], population.cohort.allowed[rows])
        )
    analysis = evaluate_choices(cohort, [HeldOut(parts, {})], method, cross_validated=True)

    new, outcome = population[new_indices.ravel()], method.outcome
    policies = {
        key: np.concatenate([getattr(fold_choices, key) for fold_choices in choices])
        for key in ("recommended", "leading", "plain")
    }
    policies["observed"] = np.full(new_indices.size, NO_PLAN)
    values = {name: new.compute_value(policy, outcome) for name, policy in policies.items()}
    gain = values["recommended"] - values["observed"]
    yield "value: covered", check_coverage(analysis.policy_value, truths["observed", outcome] + gain)
    yield "difference: covered", check_coverage(analysis.difference, gain)
    yield "called better than observed care", analysis.verdict == "better"
    for name, policy in policies.items():
        yield f"regret: {name}", abs(values[name] - new.compute_value(new.best, outcome))
        yield (
            f"ineligible: {name}",
            ((policy != NO_PLAN) & ~new.cohort.allowed[np.arange(new_indices.size), policy]).mean(),
        )
    yield (
        "regret: standard",
        abs(new.compute_value(new.standard, outcome) - new.compute_value(new.best, outcome)),
    )
    preferred = (policies["recommended"] != NO_PLAN) & np.concatenate(
        [fold_choices.contested for fold_choices in choices]
    )
    yield "clear preference", preferred.mean()
    yield (
        "clear preference is the best plan",
        (policies["recommended"] == new.best)[preferred].mean() if preferred.any() else np.nan,
    )
    errors = np.abs(np.concatenate([fold_choices.predicted for fold_choices in choices]) - new.truth[outcome])
    half_width, available = (
        np.concatenate([getattr(fold_choices, key) for fold_choices in choices])
        for key in ("half_width", "available")
    )
    yield "a patient's interval: covered", (errors <= half_width)[available].mean()


@click.command(help=__doc__)
@click.option("--cohorts", default=200, show_default=True)
@click.option("--patients", default=400, show_default=True)
@click.option("--features", default=8, show_default=True)
@click.option("--scenario", "scenarios", multiple=True, type=click.Choice(get_args(Scenario)))
@click.option("--learner", type=click.Choice(get_args(Learner)[1:]), help="Without it, fixed policies.")
@click.option("--strategy", type=click.Choice(["single", "per_plan"]), default="single")
def main(
    cohorts: int,
    patients: int,
    features: int,
    scenarios: tuple[Scenario, ...],
    learner: Learner | None,
    strategy: str,
) -> None:
    for scenario in scenarios or get_args(Scenario):
        population = simulate_cohort(400_000, scenario, _POPULATION_SEED, features)
        findings, truths = defaultdict(list), compute_true_values(population)
        for seed in range(_FIRST_SEED, _FIRST_SEED + cohorts):
            simulation = simulate_cohort(patients, scenario, seed, features)
            with limit_blas_threads():
                if learner:
                    method = Method.model_validate({"learner": learner, "strategy": strategy, "seed": seed})
                    metrics = dict(measure_learnt_policy(simulation, population, truths, method, seed))
                else:
                    metrics = dict(measure_fixed_policies(simulation, truths))
            for name, value in metrics.items():
                findings[name].append(value)
        unanswered = np.isnan([values for name, values in findings.items() if "covered" in name]).mean()
        means = {name: round(float(np.nanmean(values)), 3) for name, values in findings.items()}
        click.echo(json.dumps({"scenario": scenario, **means, "no interval": unanswered}, indent=1))


if __name__ == "__main__":
    main()
