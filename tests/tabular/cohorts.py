"""Simulated patients whose response follows one pathway, one methylation region and their grade."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from caselock.tabular.omics.genes import Expression
from caselock.tabular.response.priors import SIGNATURES

GENES = [f"G{index}" for index in range(80)]
SETS = {"GROWTH": GENES[:20], "IMMUNE": GENES[20:40], "OTHER": GENES[40:60]}


@dataclass
class SimulatedPatients:
    table: pl.DataFrame
    rna: Expression
    methylation: Expression

    @property
    def truth(self):
        return self.table["pCR"].to_numpy()


def simulate_patients(size, seed, prefix="P", signal=1.0):
    random, ids = np.random.default_rng(seed), [f"{prefix}{index}" for index in range(size)]
    growth, immune, grade = random.normal(size=size), random.normal(size=size), random.integers(1, 4, size)
    logs = np.linspace(3, 9, 80)[np.random.default_rng(0).permutation(80)] + random.normal(0, 0.6, (size, 80))
    logs[:, :20] += growth[:, None] * 0.6
    logs[:, 20:40] += immune[:, None] * 0.6
    # The first region follows the immune genes, so RNA can impute it. The others follow nothing.
    betas = 1 / (1 + np.exp(-np.c_[immune + random.normal(0, 0.3, size), random.normal(size=(size, 3))]))
    odds = signal * (2 * growth + 1.5 * immune + 0.7 * (grade - 2))
    table = pl.DataFrame(
        {
            "id": ids,
            "pCR": (random.logistic(size=size) < odds).astype(int),
            "er": random.choice(["pos", "neg"], size),
            "grade": grade,
            "meth_A": betas[:, 0],
            "meth_B": betas[:, 1],
            "rna_growth": growth + random.normal(0, 0.2, size),
            "rna_immune": immune + random.normal(0, 0.2, size),
        }
    )
    return SimulatedPatients(table, Expression(ids, GENES, 2**logs), Expression(ids, list("ABCD"), betas))


def write_matrix(path, matrix, samples_in_rows=False):
    rows, columns, values = (
        (matrix.samples, matrix.genes, matrix.values)
        if samples_in_rows
        else (matrix.genes, matrix.samples, matrix.values.T)
    )
    path.parent.mkdir(exist_ok=True)
    pl.DataFrame(values, columns, orient="row").insert_column(0, pl.Series("name", rows)).write_csv(path)
    return path


def write_sets(path):
    path.write_text("".join("\t".join([name, "", *genes]) + "\n" for name, genes in SETS.items()))
    return path


PLATFORM_GENES = [*(gene for prior in SIGNATURES for gene in prior.genes), *GENES]


def simulate_platform(size, seed, prefix="P", probe_sd=0.0):
    """Return log2 RNA whose published signatures drive response. `probe_sd` biases each gene's probe."""
    random, ids = np.random.default_rng(seed), [f"{prefix}{index}" for index in range(size)]
    baseline = np.random.default_rng(0).uniform(3, 12, len(PLATFORM_GENES))
    logs = baseline + random.normal(0, probe_sd, baseline.size) + random.normal(0, 0.6, (size, baseline.size))
    activity, grade = random.normal(size=(size, len(SIGNATURES))), random.integers(1, 4, size)
    for prior, values in zip(SIGNATURES, activity.T, strict=True):
        logs[:, np.isin(PLATFORM_GENES, prior.genes)] += values[:, None]
    responded = random.logistic(size=size) < activity @ [0.9, 0.7, -0.7, 0.3] + 0.4 * (grade - 3)
    table = pl.DataFrame({"id": ids, "pCR": responded.astype(int), "grade": grade})
    return table, Expression(ids, PLATFORM_GENES, logs)
