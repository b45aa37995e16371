"""Simulated tables for every analysis, and the translation of keywords to command-line flags."""

import numpy as np
import pandas as pd

from caselock.stats.readers import simulate_readers
from caselock.stats.readers.presets import make_model


def simulate_patients(patient_count=240, seed=0):
    """Return a table that has the columns of every analysis. A third of it is a training cohort."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(0, 2, patient_count)
    score = (1 / (1 + np.exp(-rng.normal(3 * truth - 1.5)))).round(4)
    return pd.DataFrame(
        {
            "patient_id": [f"p{seed}-{index}" for index in range(patient_count)],
            "cohort": np.where(np.arange(patient_count) % 3, "external", "training"),
            "score": score,
            "other_score": (score + rng.normal(0, 0.3, patient_count)).round(4),
            "truth": truth,
            "initial": truth * rng.integers(0, 2, patient_count),
            "age": rng.integers(35, 80, patient_count),
            "histology": rng.choice(["ductal", "lobular"], patient_count),
            "time": rng.exponential(60 / np.exp(score)).round(2) + 0.25,
            "event": (rng.random(patient_count) < 0.7).astype(int),
            "received": rng.choice(["A", "B"], patient_count),
            "recommended": rng.choice(["A", "B"], patient_count),
            "response": rng.integers(0, 2, patient_count),
            "ctils": (0.5 * score).round(4),
        }
    )


def simulate_genes(patient_count=60, seed=0):
    """Return patients with pCR and eight genes, of which the first differs with response."""
    rng = np.random.default_rng(seed)
    response = np.arange(patient_count) % 2
    genes = {f"rna_G{index}": rng.normal(2.0 * response * (index == 0) + 8).round(4) for index in range(8)}
    return pd.DataFrame(
        {"patient_id": [f"p{seed}-{index}" for index in range(patient_count)], "pCR": response, **genes}
    )


def simulate_reads():
    """Return the reads of a small crossover study."""
    return simulate_readers(make_model("panel", {"readers": 4, "cases": 30}), seed=1).to_pandas()


def build_flags(options):
    """Return the command-line arguments that mean the keyword arguments `options`."""
    arguments = []
    for name, value in options.items():
        flag = "--column" if name == "columns" else f"--{name.replace('_', '-')}"
        values = [f"{key}={member}" for key, member in value.items()] if isinstance(value, dict) else value
        for member in values if isinstance(values, list) else [values]:
            arguments += [flag] if member is True else [flag, member]
    return arguments
