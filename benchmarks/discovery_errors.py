"""The false discovery rate and the power of `omics discover`, by simulation.

python -m benchmarks.discovery_errors [RUNS] [PATIENTS.csv MATRIX GMT]

With files, it shuffles their pCR column instead of simulating.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.discovery_cohort import simulate_cohort
from caselock.intake.gene_sets import read_gene_sets
from caselock.tabular.omics.discovery import DiscoveryPlan, discover
from caselock.tasks.omics.expression import MatrixReader

_SIZE = 40
_ADJUSTED = ("q_value", "q_value_deseq2", "q_value_preranked", "holm_hypergeometric")
Tables = Mapping[str, pl.DataFrame]


def _score_families(tables: Tables, effect: bool) -> Iterator[tuple[str, float, float]]:
    """Yield each family of tests, with its false discovery proportion and its power."""
    planted = ["SET0", *(f"G{index}" for index in range(_SIZE))] * effect
    for kind, full_table in tables.items():
        for table in full_table.partition_by("layer") if "layer" in full_table else [full_table]:
            layer = table["layer"][0] if "layer" in table else ""
            names = table["pathway" if "pathway" in table else "gene"]
            is_planted = names.is_in(planted[1:2] if layer == "mutation" else planted).to_numpy()
            for column in (name for name in _ADJUSTED if name in table):
                is_discovery = table[column].to_numpy() <= 0.05
                power = is_discovery[is_planted].mean() if is_planted.any() else np.nan
                yield (
                    f"{kind} {layer} {column}",
                    (is_discovery & ~is_planted).sum() / max(is_discovery.sum(), 1),
                    power,
                )


def _print_rates(title: str, runs: Iterator[Tables], effect: bool) -> None:
    results = defaultdict(list)
    for tables in runs:
        for name, *rates in _score_families(tables, effect):
            results[name].append(rates)
    print(title)
    for name, family_rates in results.items():
        fdr, power = np.mean(family_rates, axis=0)
        print(f"  {name:45} FDR {fdr:6.1%}" + f"   power {power:6.1%}" * effect, flush=True)


def _run_all_layers(runs: int, effect: float) -> Iterator[Tables]:
    for seed in range(runs):
        cohort, plan = (
            simulate_cohort(55, 600, 12, _SIZE, effect, seed),
            DiscoveryPlan(permutations=500, seed=seed),
        )
        yield discover(cohort.layers, cohort.responded, gene_sets=cohort.gene_sets, plan=plan).tables


def _run_counts(runs: int, patients: int, effect: float) -> Iterator[Tables]:
    for seed in range(runs):
        cohort = simulate_cohort(patients, 1000, 12, _SIZE, effect, seed)
        yield discover({"rna": cohort.counts}, cohort.responded).tables


def _run_shuffled(runs: int, table: Path, matrix: Path, gmt: Path) -> Iterator[Tables]:
    sets = read_gene_sets(gmt)
    rna = MatrixReader().read_expression(matrix, genes=set().union(*sets.values()))
    for seed in range(runs):
        outcome = np.random.default_rng(seed).permutation(pl.read_csv(table)["pCR"].to_numpy())
        yield discover({"rna": rna}, outcome, gene_sets=sets, plan=DiscoveryPlan(seed=seed + runs)).tables


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    if sys.argv[2:]:
        _print_rates("Shuffled outcomes", _run_shuffled(count, *map(Path, sys.argv[2:])), effect=False)
    else:
        for shift in (0, 1.5):
            _print_rates(f"55 patients, effect {shift}", _run_all_layers(count, shift), bool(shift))
            for size in (14, 22, 55):
                _print_rates(
                    f"Counts of {size}, effect {shift}", _run_counts(count, size, shift), bool(shift)
                )
