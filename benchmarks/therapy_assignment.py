"""False preferences and interval coverage when care followed a rule over several features.

The plans are equal, so every clear preference is false. Each cohort has 400 patients and 8 features.
"""

from dataclasses import replace

import click
import numpy as np

from benchmarks.therapy_coverage import check_coverage
from benchmarks.therapy_simulation import FRAILTY_RULES, Simulation, simulate_cohort
from caselock.schemas.therapy import Method
from caselock.stats.policy.analysis import MAX_CROSS_FITS
from caselock.stats.policy.doubly_robust import CrossFit
from caselock.stats.policy.runs import count_splits
from caselock.stats.wald import build_wald_estimate
from caselock.tabular.blas_threads import limit_blas_threads
from caselock.tabular.therapy import Recommender

_POPULATION_SEED, _NEW_PATIENTS = 10**9, 300


def simulate_population(rule: str, patient_count: int = 100_000) -> Simulation:
    """Return the new patients from whom the true value under `rule` is computed."""
    return simulate_cohort(patient_count, "frailty", _POPULATION_SEED, frailty_rule=rule)


def measure_false_preferences(simulation: Simulation, population: Simulation) -> float:
    """Return the fraction of new patients for whom a recommender fitted to `simulation` prefers a plan."""
    new_patients = population.cohort[np.arange(_NEW_PATIENTS)]
    recommender = Recommender(simulation.cohort, Method(learner="shrinkage"))
    bases = recommender.recommend_plans(new_patients.features, new_patients.allowed).bases
    return bases.count("preferred") / _NEW_PATIENTS


def check_standard_coverage(
    simulation: Simulation, population: Simulation, split_count: int = MAX_CROSS_FITS
) -> float:
    """Return whether the interval of the standard policy's mean RCB contains its true value."""
    cohort = replace(simulation.cohort, outcomes={"rcb": simulation.cohort.outcomes["rcb"]})
    fit = CrossFit.fit(cohort, split_count=count_splits(len(cohort), split_count))
    interval = build_wald_estimate(*fit.estimate_mean(fit.compute_score_weights(simulation.standard), "rcb"))
    return check_coverage(interval, population.compute_value(population.standard, "rcb"))


@click.command(help=__doc__)
@click.option("--cohorts", default=60, show_default=True)
@click.option("--first-seed", default=1_000, show_default=True)
@click.option("--rule", "rules", multiple=True, type=click.Choice(list(FRAILTY_RULES)))
def main(cohorts: int, first_seed: int, rules: tuple[str, ...]) -> None:
    for rule in rules or FRAILTY_RULES:
        population, results = simulate_population(rule), []
        for seed in range(first_seed, first_seed + cohorts):
            simulation = simulate_cohort(400, "frailty", seed, frailty_rule=rule)
            with limit_blas_threads():
                results.append(
                    (
                        measure_false_preferences(simulation, population),
                        check_standard_coverage(simulation, population),
                    )
                )
        false_fraction, coverage = np.mean(results, axis=0)
        click.echo(f"{rule}: false preference {false_fraction:.1%}, interval covers in {coverage:.1%}")


if __name__ == "__main__":
    main()
