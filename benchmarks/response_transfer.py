"""The comparison of response models on left-out cohorts, which chose the transfer learner's settings.

python -m benchmarks.response_transfer [DATA_DIRECTORY] [CANDIDATE ...]

The candidates and the rule were fixed before the first run. The winner has the highest unweighted mean AUC
over all splits, among the eligible candidates whose common calibration slope is from 0.8 to 1.2. If none
has such a slope, it has the highest mean among all eligible ones.

"transfer" won. The learner uses "best-penalty", which is 0.001 behind it, because the winner is
miscalibrated on simulated patients with a strong signal.
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
from scipy.special import logit

from benchmarks.response_cohorts import Split, iter_splits
from caselock.schemas.response import ResponsePlan
from caselock.stats.arrays import Flags, Floats
from caselock.stats.ridge import solve_ridge_logistic
from caselock.stats.sweep import compute_auc
from caselock.tabular.response import Cohort, infer_layer, problem, train_response, transfer
from caselock.tabular.response.external import align_columns

BASELINE = "logistic"
_BASE = transfer.Shrinkage(effect_sd=0.2, tolerance_se=1.0, preselected_sd=0.2)


@dataclass(frozen=True)
class Candidate:
    """The transfer learner's settings, or with no `shrinkage` the logistic learner."""

    shrinkage: transfer.Shrinkage | None
    uses_ranks: bool = True
    is_eligible: bool = True
    """False for one that only shows what a component contributes."""


CANDIDATES = {
    BASELINE: Candidate(None),
    "transfer": Candidate(_BASE),
    "tight-priors": Candidate(replace(_BASE, effect_sd=0.1)),
    "best-penalty": Candidate(replace(_BASE, tolerance_se=0)),
    "always-tuned": Candidate(replace(_BASE, preselected_sd=None)),
    "no-ranks": Candidate(_BASE, uses_ranks=False),
    "no-priors": Candidate(replace(_BASE, effect_scale=0), is_eligible=False),
    "priors-only": Candidate(replace(_BASE, residual_sds=(1e-4,), preselected_sd=None), is_eligible=False),
}


def score_split(candidate: Candidate, split: Split) -> tuple[Floats, Flags]:
    """Train `candidate` on `split`, and return the left-out patients' log odds and outcomes."""
    layers = {name: infer_layer(name) for name in split.train.columns if name not in ("pCR", "cohort")}
    with ExitStack() as stack:
        if candidate.shrinkage:
            stack.enter_context(patch.object(transfer, "SHRINKAGE", candidate.shrinkage))
        if not candidate.uses_ranks:
            stack.enter_context(patch.object(problem, "find_gene_columns", return_value={}))
        model = train_response(
            Cohort(split.train),
            split.train["pCR"],
            layers,
            ResponsePlan(learner="transfer" if candidate.shrinkage else "logistic", beside=(), repeats=2),
            cohorts=split.train["cohort"] if candidate.shrinkage else None,
        ).model
    predictions = model.predict(Cohort(align_columns(model.inputs, split.test, model.ranked_columns)[0]))
    probabilities = np.array([prediction.probability for prediction in predictions], np.float64)
    # Every candidate is compared on the same patients, so an unscored one gets the training response rate.
    probabilities[np.isnan(probabilities)] = split.train["pCR"].to_numpy().mean()
    return logit(probabilities), split.test["pCR"].to_numpy() == 1


def compute_common_slope(results: Sequence[tuple[Floats, Flags]]) -> float:
    """Return the calibration slope over `results`, with an intercept for each."""
    splits = np.repeat(np.arange(len(results)), [truth.size for _, truth in results])
    log_odds, truth = (np.concatenate(parts) for parts in zip(*results, strict=True))
    design = np.column_stack([np.ones(truth.size), log_odds, splits[:, None] == np.arange(1, len(results))])
    return float(solve_ridge_logistic(design, truth, 1e-6, np.zeros(design.shape[1]))[1])


def compare_candidates(data: Path, names: Sequence[str]) -> None:
    """Print the AUC of the candidates `names` in each split under `data`, their means, and their slopes."""
    splits = list(iter_splits(data))
    results = {name: [score_split(CANDIDATES[name], split) for split in splits] for name in names}
    aucs = {name: np.array([compute_auc(*result) for result in results[name]]) for name in names}
    table = pl.DataFrame(
        [(s.design, s.study, s.subtype, s.test.height) for s in splits],
        ["design", "study", "subtype", "patients"],
        orient="row",
    )
    print(table.with_columns(**aucs).write_csv(separator="\t", float_precision=3))
    for design in (*table["design"].unique(maintain_order=True), None):
        rows = [index for index, split in enumerate(splits) if design in (None, split.design)]
        for name in names:
            slope = compute_common_slope([results[name][row] for row in rows])
            print(f"{design or 'all':9}{name:13} mean AUC {aucs[name][rows].mean():.3f}, slope {slope:.2f}")
    if BASELINE not in names:
        return
    studies, eligible = table["study"].to_numpy(), [name for name in names if CANDIDATES[name].is_eligible]
    # Choosing without each study in turn removes the optimism of having chosen among several candidates.
    gains = {name: aucs[name] - aucs[BASELINE] for name in eligible}
    gains["chosen without the study"] = np.array(
        [
            gains[max(eligible, key=lambda name: aucs[name][studies != study].mean())][index]
            for index, study in enumerate(studies)
        ]
    )
    codes = np.unique(studies, return_inverse=True)[1]
    counts = np.random.default_rng(0).multinomial(
        codes.max() + 1, np.ones(codes.max() + 1) / (codes.max() + 1), 2000
    )
    for name, gain in gains.items():
        lower, upper = np.quantile(counts[:, codes] @ gain / counts[:, codes].sum(1), [0.025, 0.975])
        print(f"{name}: gain {gain.mean():.3f} ({lower:.3f} to {upper:.3f}, resampling the studies)")


if __name__ == "__main__":
    compare_candidates(
        Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data/tabular"), sys.argv[2:] or [*CANDIDATES]
    )
