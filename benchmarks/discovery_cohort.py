"""A simulated cohort with every omics layer, in which the genes of each pathway are correlated."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from caselock.schemas.layers import Layer
from caselock.stats.arrays import Flags, Floats
from caselock.tabular.omics.genes import Expression


@dataclass(frozen=True)
class SimulatedCohort:
    """The outcomes, layers, read counts and gene sets of a simulated cohort."""

    responded: Flags
    layers: dict[Layer, Expression]
    counts: Expression
    gene_sets: dict[str, list[str]]


def simulate_cohort(
    patients: int, genes: int, sets: int, size: int, effect: float = 0, seed: int = 0, responders: float = 0.4
) -> SimulatedCohort:
    """Simulate a cohort in which responders overexpress SET0, and more often have G0 mutated.

    Each gene has a methylation region "A" that opposes its expression, and a region "B" that is noise. Half
    the genes have a protein, which a tenth of the patients lack. Counts have log-normal noise.

    Args:
        patients: The number of patients.
        genes: The number of genes.
        sets: The number of gene sets.
        size: The number of genes in each set.
        effect: The shift of SET0 in responders, in standard deviations.
        seed: The random seed.
        responders: The fraction of patients who respond.
    """
    rng = np.random.default_rng(seed)
    responded = rng.permutation(patients) < round(responders * patients)
    names, ids = [f"G{index}" for index in range(genes)], [f"P{index}" for index in range(patients)]

    def draw_noise() -> Floats:
        return rng.normal(size=(patients, genes))

    activity = draw_noise()
    activity[:, : sets * size] += 0.5 * np.repeat(rng.normal(size=(patients, sets)), size, axis=1)
    activity[responded, :size] += effect
    protein = (0.6 * activity + 0.8 * draw_noise())[:, ::2]
    protein[rng.random(patients) < 0.1] = np.nan
    mutated = rng.random((patients, genes)) < rng.beta(1, 12, genes)
    mutated[:, 0] |= responded & (rng.random(patients) < effect / 2)
    depth = np.exp(rng.normal(0, 0.3, (patients, 1)) + rng.normal(4.5, 2, genes))
    counts = rng.poisson(depth * np.exp(activity * np.exp(rng.normal(-0.8, 0.3, genes))))
    betas = expit(np.hstack([-0.7 * activity + 0.7 * draw_noise(), draw_noise()]))
    layers: dict[Layer, Expression] = {
        "rna": Expression(ids, names, 8 + activity),
        "methylation": Expression(ids, [f"{name}@{region}" for region in "AB" for name in names], betas),
        "protein": Expression(ids, names[::2], protein),
        "phosphoprotein": Expression(ids, names[::4], (0.5 * activity + draw_noise())[:, ::4]),
        "copy_number": Expression(ids, names, np.trunc(0.2 * activity + 0.7 * draw_noise())),
        "mutation": Expression(ids, names, mutated.astype(float)),
    }
    gene_sets = {f"SET{index}": names[index * size : (index + 1) * size] for index in range(sets)}
    return SimulatedCohort(responded, layers, Expression(ids, names, counts.astype(float)), gene_sets)
