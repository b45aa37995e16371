"""The ROC curves of the biomarkers report."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_curve

from caselock import analyze_biomarkers


def test_each_cohort_of_each_subtype_has_scikit_learns_curve():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"truth": np.arange(120) % 2, "subtype": np.repeat(["her2", "tnbc"], 60)})
    table["cohort"] = table["centre"] = np.tile(np.repeat(["north", "south"], 30), 2)
    table["ltr"] = (rng.random(120) / 2 + table["truth"] / 4).round(1)
    table.loc[90:, "truth"] = 0
    result = analyze_biomarkers(table)
    assert [group.label for group in result.subtypes[0].groups] == ["All", "north", "south"]
    assert [name for name in result.figure_names if name.startswith("roc")] == [
        *("roc-1-1", "roc-1-2", "roc-1-3", "roc-2-1", "roc-2-2")
    ]
    points = result.to_frame("curves").query("subtype == 'tnbc' and group == 'north'")
    expected = roc_curve(table["truth"][60:90], table["ltr"][60:90], drop_intermediate=False)
    assert [0, *points["false_positive_rate"]] == pytest.approx(expected[0])
    assert [0, *points["sensitivity"]] == pytest.approx(expected[1])
