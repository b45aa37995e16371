"""How much the gain of the leading plan on GSE41998 depends on the seed. TABLE is FDR's GSE41998.csv.

`therapy compare` gives the same estimate for that policy as `therapy evaluate`, without the slow refits.
"""

from pathlib import Path

import click
import numpy as np

import caselock
from caselock.tabular.therapy.evaluation import MAX_REPEATS


@click.command(help=__doc__)
@click.argument("table", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--seeds", default=10, show_default=True)
@click.option("--repeats", default=MAX_REPEATS, show_default=True)
def main(table: Path, seeds: int, repeats: int) -> None:
    gains = []
    for seed in range(seeds):
        result = caselock.compare_therapy(
            table,
            plan=["Ixabepilone", "Paclitaxel"],
            feature_set={"clinical": ["Age", "Basetms..Her2stat", "Mnssl"]},
            randomised=True,
            learner="shrinkage",
            repeats=repeats,
            seed=seed,
        )
        gain = result.cells[0].leading_difference
        gains.append(gain.estimate)
        interval = f"{gain.lower:+.4f} to {gain.upper:+.4f}"
        click.echo(f"seed {seed}: {gain.estimate:+.4f} ({interval}), p = {gain.p_value:.3f}")
    click.echo(f"mean {np.mean(gains):+.4f}, SD over seeds {np.std(gains, ddof=1):.4f}")


if __name__ == "__main__":
    main()
