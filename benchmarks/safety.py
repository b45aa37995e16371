"""The figures of the safety scenarios in docs/thresholds.md and docs/monitoring.md.

python -m benchmarks.safety [--runs 1000]
"""

from collections.abc import Callable
from functools import partial

import click
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks import safety_scenarios as scenarios


@click.command()
@click.option("--runs", default=1000, show_default=True, help="The slower scenarios take a fifth of them.")
def main(runs: int) -> None:
    """Simulate each scenario with the default settings, and print its figures."""

    def repeat_simulation(simulate: Callable[[Generator], object], run_count: int) -> NDArray[np.float64]:
        random = np.random.default_rng(2027)
        return np.array([simulate(random) for _ in range(run_count)], dtype=np.float64)

    locks = partial(scenarios.simulate_locks, np.random.default_rng(2027), runs)
    for name, (coverage, missed, npv) in {
        "300 cases": locks(300),
        "1,000 cases": locks(1000),
        "3,000 cases": locks(3000),
        "1,000 cases, shift 7": locks(1000, shift=7),
        "3,000 cases, prevalence 0.03": locks(3000, 0.03),
        "10,000 cases, prevalence 0.03": locks(10_000, 0.03),
        "3,000 cases, 0.3 to 0.4, not stated": locks(3000, 0.3, prevalence_in_use=0.4),
        "3,000 cases, 0.3 to 0.4, stated": locks(3000, 0.3, prevalence_in_use=0.4, stated=True),
        "1,000 cases, 0.5 to 0.3, not stated": locks(1000, 0.5, prevalence_in_use=0.3),
        "1,000 cases, 0.5 to 0.3, stated": locks(1000, 0.5, prevalence_in_use=0.3, stated=True),
    }.items():
        click.echo(
            f"{name}: coverage {coverage.mean():.1%}, cancers ruled out {missed.mean():.2%}, sensitivity "
            f"missed in {np.mean(missed > 0.05):.1%} and NPV missed in {np.mean(npv < 0.98):.1%} of runs"
        )
    delays: dict[str, Callable[[Generator], object]] = {
        "Useless score: cancers to alarm": scenarios.simulate_useless_score,
        "Bad scanner: its rule-outs to alarm": scenarios.simulate_bad_scanner,
        "Second review: first-call misses to alarm": scenarios.simulate_failing_second_review,
    }
    for rate in (0.047, 0.1):
        delays[f"Change to {rate}: alarm, withdrawal"] = partial(
            scenarios.simulate_late_change, miss_rate=rate
        )
        delays[f"Live change to {rate}: alarm, audited"] = partial(
            scenarios.simulate_live_change, miss_rate=rate
        )
    for name, simulate in delays.items():
        click.echo(
            f"{name}: median {np.median(repeat_simulation(simulate, runs // 5), axis=0).round(3).tolist()}"
        )
    for audit_rate, pending in ((1.0, (0.0, 0.0)), (0.1, (0.0, 0.0)), (1.0, (0.0, 0.2)), (1.0, (0.2, 0.0))):
        alarms = repeat_simulation(
            partial(scenarios.has_false_alarm, audit_rate=audit_rate, pending_fractions=pending), runs
        )
        click.echo(f"False alarms a year, audit rate {audit_rate}, pending {pending}: {alarms.mean():.1%}")


if __name__ == "__main__":
    main()
