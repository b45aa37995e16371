"""How often the check for preselected columns flags unselected and selected tables.

python -m benchmarks.response_preselection [DATA_DIRECTORY]
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from caselock.stats.arrays import Flags, Floats
from caselock.tabular.response.cohort import FeatureMatrix
from caselock.tabular.response.preselection import check_preselection

_TABLE_COUNT = 500
Table = tuple[Floats, Flags]


def simulate_table(
    random: np.random.Generator, size: int, width: int, correlation: float, effect: float, affected: float
) -> Table:
    """Return `size` patients by `width` columns, and their outcomes.

    All columns have the same `correlation`. The fraction `affected` differs by `effect` SD in responders.
    """
    truth = np.arange(size) < 0.3 * size
    values = np.sqrt(correlation) * random.normal(size=(size, 1))
    values = values + np.sqrt(1 - correlation) * random.normal(size=(size, width))
    return values + effect * truth[:, None] * (np.arange(width) < affected * width), truth


def select_columns(table: Table, count: int) -> Table:
    """Return `table` with the `count` columns that are most correlated with its outcome."""
    values, truth = table
    strength = np.abs((truth - truth.mean()) @ values) / values.std(0)
    return values[:, np.argsort(-strength)[:count]], truth


def is_flagged(table: Table) -> bool:
    """Return whether the check flags `table`."""
    (values, truth), rows = table, np.arange(table[1].size)
    names = [f"x{index}" for index in range(values.shape[1])]
    features = FeatureMatrix(names, np.full(len(names), "rna"), values)
    return check_preselection(features, truth, rows, 0 * rows)[0].flagged


def measure_flag_rates(data: Path) -> None:
    """Print the fraction of tables that are flagged in each scenario. GSE25055 is under `data`."""
    random, directory = np.random.default_rng(0), data / "gse25055_tnbc"
    clinical = pl.read_csv(directory / "clinical.csv").drop_nulls("pCR")
    genes = (
        pl.read_csv(directory / "expression_log2.csv.gz").select(clinical["sample"].to_list()).to_numpy().T
    )

    def sample_genes(count: int) -> Table:
        return genes[:, random.choice(genes.shape[1], count, replace=False)], clinical["pCR"].to_numpy() == 1

    simulate = partial(simulate_table, random)
    scenarios: dict[str, Callable[[], Table]] = {
        "unselected, no signal, independent": lambda: simulate(60, 20, 0, 0, 0),
        "unselected, no signal, correlation 0.5": lambda: simulate(60, 20, 0.5, 0, 0),
        "unselected, no signal, correlation 0.95": lambda: simulate(60, 20, 0.95, 0, 0),
        "unselected, 25% of columns differ by 0.8 SD": lambda: simulate(150, 20, 0.2, 0.8, 0.25),
        "unselected, 50% of columns differ by 0.8 SD": lambda: simulate(150, 20, 0.2, 0.8, 0.5),
        "unselected, all columns differ by 0.8 SD": lambda: simulate(150, 20, 0.2, 0.8, 1),
        "unselected, 20 random genes of GSE25055": lambda: sample_genes(20),
        "best 20 of 1,000 noise columns": lambda: select_columns(simulate(60, 1000, 0, 0, 0), 20),
        "best 20 of 200 noise columns": lambda: select_columns(simulate(60, 200, 0, 0, 0), 20),
        "best 20 of 1,000 genes of GSE25055": lambda: select_columns(sample_genes(1000), 20),
    }
    for name, draw_table in scenarios.items():
        count = sum(is_flagged(draw_table()) for _ in range(_TABLE_COUNT))
        print(f"{name}: {count} of {_TABLE_COUNT} flagged", flush=True)


if __name__ == "__main__":
    measure_flag_rates(Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data/tabular"))
