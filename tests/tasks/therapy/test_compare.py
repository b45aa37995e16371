import pytest

import caselock
from caselock.errors import CaselockError
from caselock.tasks.therapy import compare
from tests.tasks.therapy.cohorts import (
    simulate_table,
    single_cross_fit,  # noqa: F401 (an autouse fixture)
    write_table,
)

OPTIONS = {"folds": 2, "repeats": 1}


def test_every_cell_is_reported_and_agrees_with_a_single_evaluation(cli, tmp_path):
    training, external = simulate_table(70), simulate_table(40, seed=1, prefix="E")
    result = cli(
        *("therapy", "compare", write_table(training, tmp_path / "training.csv")),
        *("--external", write_table(external, tmp_path / "external.csv")),
        *("--feature-set", "one=x2", "--feature-set", "all=x1", "--feature-set", "all=x2..x3"),
        *("--learner", "SVR", "--learner", "linear", "--folds", 2, "--repeats", 1, "--json"),
    )
    cells = {(cell["evaluation"], cell["feature_set"], cell["learner"]): cell for cell in result["cells"]}
    assert (len(cells), result["feature_sets"]["one"]) == (16, ["her2_status", "x2"])
    assert [cohort["patients"] for cohort in result["evaluations"].values()] == [70, 40, 110, 40]
    single = caselock.evaluate_therapy(training, external=external, feature="x2", learner="svr", **OPTIONS)
    cell, plain = cells["transfer", "one", "svr"], single.external.policies[2]
    assert (cell["cau"], cell["ineligible_share"]) == (plain.cau, plain.ineligible_share)
    assert cell["auc"] == pytest.approx(single.external.auc)
    assert cell["auc"] != cells["transfer", "all", "svr"]["auc"]


def test_an_unavailable_learner_is_named_and_is_an_error_if_requested(monkeypatch):
    prepare_runtime = compare.prepare_runtime

    def prepare_only_linear(method, device):
        if method.learner != "linear":
            raise CaselockError("It is not installed.")
        return prepare_runtime(method, device=device)

    monkeypatch.setattr(compare, "prepare_runtime", prepare_only_linear)
    result = caselock.compare_therapy(simulate_table(50), feature_set={"all": "x*"}, **OPTIONS)
    assert (result.to_frame()["learner"].tolist(), len(result.not_run)) == (["linear"], 9)
    page = result.to_html()
    assert ("Not run: TabPFN v2" in page, "PriorLabs" in page, page.count("<figure>")) == (True, False, 1)
    with pytest.raises(CaselockError, match="not installed"):
        caselock.compare_therapy(simulate_table(50), feature_set={"all": "x*"}, learner="svr")
    with pytest.raises(CaselockError, match="cannot be a feature"):
        caselock.compare_therapy(simulate_table(50), feature_set={"leak": "x1..rcb"})
