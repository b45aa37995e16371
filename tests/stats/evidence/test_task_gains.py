"""The gain in AUC by task, against scikit-learn and a bootstrap."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from caselock import analyze_compare
from caselock.stats import compare_aucs, compare_models


def compute_aucs(scores, truth):
    """Return the AUC of each row, by the rank-sum formula."""
    positives = truth.sum(-1)
    wins = (rankdata(scores, axis=-1) * truth).sum(-1) - positives * (positives + 1) / 2
    return wins / positives / (~truth).sum(-1)


def test_a_multi_class_task_has_the_gain_in_macro_auc_and_a_bootstraps_standard_error():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 300)
    truth = labels == np.arange(3)[:, None]
    base = truth + rng.normal(size=truth.shape)
    adapted = base + 0.5 * truth + 0.7 * rng.normal(size=truth.shape)
    base, adapted = base - base.mean(0), adapted - adapted.mean(0)  # so that the classes' AUCs correlate
    [row] = compare_models(
        {"adapted": adapted.ravel(), "base": base.ravel()},
        truth.ravel(),
        np.tile(np.arange(300), 3),
        cohorts=np.repeat(["a", "b", "c"], 300),
        tasks=["subtype"] * 900,
    ).task_gains
    assert row.gain.estimate == pytest.approx(
        roc_auc_score(truth.T, adapted.T) - roc_auc_score(truth.T, base.T)
    )
    draws = rng.integers(0, 300, (600, 300))
    gains = compute_aucs(adapted[:, draws], truth[:, draws]) - compute_aucs(base[:, draws], truth[:, draws])
    assert row.gain.se == pytest.approx(gains.mean(0).std(), rel=0.08)


def test_published_aucs_give_gains_without_intervals_and_omit_internal_cohorts():
    aucs = {"new": [0.99, 0.8, 0.9, 0.6], "old": [0.5, 0.7, 0.7, 0.65]}
    result = compare_aucs(aucs, ["internal", "H1", "H2", "H1"], ["ER", "ER", "ER", "PR"])
    assert [(row.task, row.cohorts, row.gain.estimate, row.gain.lower) for row in result.task_gains] == [
        ("ER", 2, pytest.approx(0.15), None),
        ("PR", 1, pytest.approx(-0.05), None),
    ]


def test_the_report_counts_the_tasks_with_a_significant_gain():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"task": np.repeat(["better", "equal", "worse"], 200), "truth": np.arange(600) % 2})
    table["old"] = table["truth"] + rng.normal(size=600)
    table["new"] = table["old"] + table["truth"] * np.repeat([1, 0, -1], 200)
    result = analyze_compare(table, model=["new", "old"])
    assert "new is better than old in 1 of 3 tasks, and worse in 1." in result.to_html()
    assert "task-gains-1" in result.figure_names
    assert np.sign(result.to_frame("task_gains")["gain"]).tolist() == [1, 0, -1]
