"""One discovery job in its own process, by caselock or by SciPy, gseapy, pydeseq2 and ActivePathways.

python -m benchmarks.discovery_peers JOB ours|peer GENES DIRECTORY
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.discovery_cohort import SimulatedCohort, simulate_cohort

PATIENTS, SETS = 55, 50
Job = Callable[[], Any]


def _compute_mean_differences(cohort: SimulatedCohort) -> Any:
    rna = cohort.layers["rna"]
    return pd.Series(rna.values[cohort.responded].mean(0) - rna.values[~cohort.responded].mean(0), rna.genes)


def _simulate_layer_tests(cohort: SimulatedCohort) -> tuple[Any, Any]:
    from scipy.special import ndtr

    z = (
        _compute_mean_differences(cohort).to_frame().to_numpy() * 2
        + np.random.default_rng(0).normal(size=(len(cohort.counts.genes), 3)) * 0.8
    )
    return pd.DataFrame(2 * ndtr(-np.abs(z)), cohort.counts.genes), pd.DataFrame(z, cohort.counts.genes)


def build_our_job(job: str, cohort: SimulatedCohort) -> Job:
    """Return a function that runs `job` on `cohort` with caselock."""
    from caselock.tabular.omics import discovery
    from caselock.tabular.omics.discovery.deseq2 import run_deseq2

    rna, responded, statistics = (
        cohort.layers["rna"],
        cohort.responded,
        _compute_mean_differences(cohort).to_numpy(),
    )
    p_values, z = (frame.to_numpy() for frame in _simulate_layer_tests(cohort))
    jobs: dict[str, Job] = {
        "rank-sum": lambda: discovery.rank_sum_tests(rna.values, responded)[1],
        "Fisher": lambda: discovery.fisher_tests(cohort.layers["mutation"].values, responded),
        "DESeq2": lambda: run_deseq2(cohort.counts.values, responded)["statistic"],
        "GSEA": lambda: discovery.preranked_gsea(rna.genes, statistics, cohort.gene_sets)["es"],
        "merging": lambda: discovery.merge_p_values(p_values, z, [-1, 1, 1]),
    }
    return jobs[job]


def build_peer_job(job: str, cohort: SimulatedCohort) -> Job:
    """Return a function that runs `job` on `cohort` with the peer library."""
    import activepathways
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats
    from scipy.stats import fisher_exact, mannwhitneyu

    rna, responded, statistics = (
        cohort.layers["rna"].values,
        cohort.responded,
        _compute_mean_differences(cohort),
    )
    mutated, (p_values, z) = cohort.layers["mutation"].values, _simulate_layer_tests(cohort)
    tables = np.stack([(mutated[s] == k).sum(0) for s in (responded, ~responded) for k in (1, 0)], 1)

    def run_pydeseq2() -> Any:
        groups = pd.DataFrame({"pcr": np.where(responded, "yes", "no")}, cohort.counts.samples)
        counts = pd.DataFrame(cohort.counts.values, groups.index, cohort.counts.genes)
        data = DeseqDataSet(counts=counts, metadata=groups, design="~pcr", quiet=True)
        data.deseq2()
        (tests := DeseqStats(data, ["pcr", "yes", "no"], quiet=True)).summary()
        return tests.results_df["stat"]

    jobs: dict[str, Job] = {
        "rank-sum": lambda: mannwhitneyu(rna[responded], rna[~responded]).pvalue,
        "Fisher": lambda: [fisher_exact(table.reshape(2, 2)).pvalue for table in tables],
        "DESeq2": run_pydeseq2,
        "GSEA": lambda: _run_prerank(statistics, cohort.gene_sets).loc[list(cohort.gene_sets), "ES"],
        "merging": lambda: activepathways.merge_p_values(p_values, "DPM", z, [-1, 1, 1]),
    }
    __import__("gseapy")  # imported before the timing starts
    return jobs[job]


def _run_prerank(statistics: Any, gene_sets: Any) -> Any:
    import gseapy

    return gseapy.prerank(statistics, gene_sets, permutation_num=2000, seed=0).res2d.set_index("Term")


def write_files(cohort: SimulatedCohort, directory: Path) -> None:
    """Write the RNA matrix, the outcomes and the gene sets of `cohort` to `directory`."""
    rna = cohort.layers["rna"]
    pd.DataFrame(rna.values.T.round(4), rna.genes, rna.samples).to_csv(directory / "rna.csv")
    pd.DataFrame({"sample": rna.samples, "pCR": cohort.responded * 1}).to_csv(
        directory / "pcr.csv", index=False
    )
    lines = ("\t".join([name, "simulated", *genes]) for name, genes in cohort.gene_sets.items())
    (directory / "sets.gmt").write_text("\n".join(lines))


def run_peer_script(directory: Path) -> float:
    """Do the command's rank-sum tests and both GSEAs on the files in `directory`. Return the lowest
    p-value.
    """
    import gseapy
    from scipy.stats import mannwhitneyu

    rna, responded = (
        pd.read_csv(directory / "rna.csv", index_col=0),
        pd.read_csv(directory / "pcr.csv").pCR == 1,
    )
    tests = mannwhitneyu(rna.values[:, responded], rna.values[:, ~responded], axis=1)
    sets = str(directory / "sets.gmt")
    _run_prerank(pd.Series(tests.statistic - tests.statistic.mean(), rna.index), sets)
    classes = np.where(responded, "pCR", "RD").tolist()
    gseapy.gsea(rna, sets, classes, permutation_type="phenotype", permutation_num=2000, seed=0)
    return float(tests.pvalue.min())


def main(job: str, side: str, genes: str, directory: str) -> None:
    """Run `job` for `side` on a cohort with `genes` genes, and print its time and values as JSON."""
    if job == "script":
        print(json.dumps({"lowest": run_peer_script(Path(directory))}))
        return
    cohort = simulate_cohort(PATIENTS, int(genes), SETS, min(150, int(genes) // SETS), effect=1)
    if job == "files":
        write_files(cohort, Path(directory))
        return
    work = (build_our_job if side == "ours" else build_peer_job)(job, cohort)
    start = time.perf_counter()
    values = np.nan_to_num(np.asarray(work(), np.float64))
    print(json.dumps({"seconds": time.perf_counter() - start, "values": values.tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
