"""One evidence job in its own process: caselock's, or the script that an analyst would write instead.

python -m benchmarks.evidence_peers simulate FILE ROWS | JOB FILE
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_SAMPLE_S = 1.0


@dataclass
class Clock:
    """Times the work after the imports."""

    start: float = 0.0
    skipped_s: float = 0.0

    def start_timing(self) -> None:
        """Start the measurement."""
        self.start = time.perf_counter()

    def time_resampling(self, statistic: Callable[[Any], object], size: int, resamples: int) -> None:
        """Run `statistic` on resamples of `size` rows for one second, and extrapolate to `resamples`."""
        rng, start, completed = np.random.default_rng(0), time.perf_counter(), 0
        while completed < resamples and (completed < 3 or time.perf_counter() - start < _SAMPLE_S):
            statistic(rng.integers(size, size=size))
            completed += 1
        self.skipped_s += (time.perf_counter() - start) / completed * (resamples - completed)


def simulate_table(path: str, size: int) -> None:
    """Write a simulated cohort of `size` cases to the CSV file `path`."""
    rng = np.random.default_rng(size)
    truth = rng.random(size) < 0.3
    linear = rng.normal(size=size) + 1.5 * truth - 1
    event_time, censoring_time = rng.exponential(1500 * np.exp(-0.6 * linear)), rng.uniform(0, 2600, size)
    columns = {
        "score": 1 / (1 + np.exp(-linear)),
        "rival": linear + rng.normal(size=size),
        "truth": truth * 1,
        "initial": (truth ^ (rng.random(size) < 0.1)) * 1,
        "time": np.ceil(np.minimum(event_time, censoring_time)).astype(int),
        "event": (event_time < censoring_time) * 1,
        "age": rng.integers(30, 85, size),
        "stage": rng.choice(["I", "II", "III"], size),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def run_c_index(cases: Any, clock: Clock) -> float | None:
    """Bootstrap the C-index of `cases` with caselock."""
    from caselock import stats

    clock.start_timing()
    return stats.c_index(cases.time, cases.event, cases.score).estimate


def run_c_index_loop(cases: Any, clock: Clock) -> float:
    """Bootstrap the C-index of `cases` with lifelines."""
    from lifelines.utils import concordance_index

    times, events, scores = cases.time.to_numpy(), cases.event.to_numpy(), -cases.score.to_numpy()
    clock.start_timing()
    clock.time_resampling(
        lambda indices: concordance_index(times[indices], scores[indices], events[indices]), len(cases), 5000
    )
    return float(concordance_index(times, scores, events))


def run_auc(cases: Any, clock: Clock) -> float | None:
    """Bootstrap the AUC of `cases` with caselock."""
    from caselock import stats

    clock.start_timing()
    return stats.bootstrap_auc(cases.score, cases.truth).estimate


def run_auc_loop(cases: Any, clock: Clock) -> float:
    """Bootstrap the AUC of `cases` with scikit-learn."""
    from sklearn.metrics import roc_auc_score

    truth, scores = cases.truth.to_numpy(), cases.score.to_numpy()
    clock.start_timing()
    clock.time_resampling(lambda indices: roc_auc_score(truth[indices], scores[indices]), len(cases), 2000)
    return float(roc_auc_score(truth, scores))


def run_validation(cases: Any, clock: Clock) -> float:
    """Compute the curves and bootstrap of `cases` with scikit-learn, and return the AUC."""
    from sklearn import calibration, metrics

    for curve in (metrics.roc_curve, metrics.precision_recall_curve, calibration.calibration_curve):
        curve(cases.truth, cases.score)
    return run_auc_loop(cases, clock)


def _compute_placements(scores: Any, truth: Any) -> list[Any]:
    """The fast DeLong method (Sun and Xu 2014), which analysts implement themselves for lack of a library."""
    from scipy.stats import rankdata

    ranks, positive = rankdata(scores), truth.to_numpy() == 1
    return [(ranks[side] - rankdata(scores[side])) / (~side).sum() for side in (positive, ~positive)]


def run_subgroups(cases: Any, _: Clock) -> float:
    """Compare each stage of `cases` with the rest, and return the first stage's AUC."""
    from scipy.stats import ks_2samp

    aucs = []
    for stage in sorted(cases.stage.unique()):
        inside, rest = cases[cases.stage == stage], cases[cases.stage != stage]
        aucs += [_compute_placements(side.score, side.truth)[0].mean() for side in (inside, rest)]
        for label in (0, 1):
            for other in (rest, cases):
                ks_2samp(inside.score[inside.truth == label], other.score[other.truth == label])
    return float(aucs[0])


def run_concordance(cases: Any, _: Clock) -> float:
    """Compute the agreement statistics of `cases` with statsmodels, and return kappa."""
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score
    from statsmodels.stats.contingency_tables import mcnemar
    from statsmodels.stats.inter_rater import cohens_kappa

    table = pd.crosstab(cases.initial, cases.truth).to_numpy()
    mcnemar(table)
    roc_auc_score(cases.truth, cases.score)
    for calls in (cases.initial, cases.score >= 0.5):
        balanced_accuracy_score(cases.truth, calls)
    return float(cohens_kappa(table).kappa)


def _encode_covariates(cases: Any) -> Any:
    return pd.get_dummies(cases[["score", "age", "stage"]], drop_first=True, dtype=float)


def _predict_out_of_fold(cases: Any) -> list[Any]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model, full = make_pipeline(StandardScaler(), LogisticRegression()), _encode_covariates(cases)
    return [
        cross_val_predict(model, x, cases.truth, method="predict_proba")[:, 1]
        for x in (full.iloc[:, 1:], full)
    ]


def run_prioritization(cases: Any, _: Clock) -> float:
    """Compute the PPVs of three rankings of `cases`, and return the model's at a rate of 20%."""
    orders = (np.argsort(-ranking) for ranking in (cases.score.to_numpy(), *_predict_out_of_fold(cases)))
    ppv = [
        [cases.truth.to_numpy()[order[: len(cases) * tenths // 10]].mean() for tenths in range(1, 10)]
        for order in orders
    ]
    return float(ppv[0][1])


def run_association(cases: Any, _: Clock) -> float:
    """Fit the logistic regressions of `cases` with statsmodels, and return the score's coefficient."""
    from scipy.stats import spearmanr
    from statsmodels.api import Logit, add_constant

    spearmanr(cases.score, cases.age)
    _predict_out_of_fold(cases)
    full = add_constant(_encode_covariates(cases))
    for other in (full.drop(columns="score"), full.assign(score=(full.score > full.score.median()) * 1.0)):
        Logit(cases.truth, other).fit(disp=0)
    return float(Logit(cases.truth, full).fit(disp=0).params["score"])


def run_compare(cases: Any, _: Clock) -> float:
    """Compute DeLong's covariances for the two models of `cases`, and return the second one's AUC."""
    first, second = (_compute_placements(cases[model], cases.truth) for model in ("score", "rival"))
    for ours, theirs in zip(first, second, strict=True):
        np.cov(ours, theirs)
    return float(second[0].mean())


def run_survival(cases: Any, clock: Clock) -> float:
    """Run the survival analyses of `cases` with lifelines, and return the score's Cox coefficient."""
    from lifelines import CoxPHFitter, KaplanMeierFitter, statistics

    high, full = cases.score >= 0.5, _encode_covariates(cases).join(cases[["time", "event"]])
    for _, group in cases.groupby(high):
        KaplanMeierFitter().fit(group.time, group.event)
    statistics.multivariate_logrank_test(cases.time, high, cases.event)
    for columns in (["score"], ["age"], ["stage_II", "stage_III"]):
        CoxPHFitter().fit(full[[*columns, "time", "event"]], "time", "event")
    model = CoxPHFitter().fit(full, "time", "event")
    statistics.proportional_hazard_test(model, full, time_transform="km")
    run_c_index_loop(cases, clock)
    return float(model.params_["score"])


def main(job: str, path: str, *size: str) -> None:
    """Run `job` on the table at `path`, and print its estimate and duration as JSON."""
    if job == "simulate":
        simulate_table(path, int(*size))
        return
    clock = Clock()
    estimate = globals()[f"run_{job}"](pd.read_csv(path), clock)
    seconds = time.perf_counter() - clock.start + clock.skipped_s
    print(json.dumps({"estimate": estimate, "seconds": seconds, "skipped_s": clock.skipped_s}))


if __name__ == "__main__":
    main(*sys.argv[1:])
