import json

import numpy as np
import polars as pl
import pytest

import caselock
from benchmarks.therapy_simulation import simulate_cohort
from caselock.errors import CaselockError, IntegrityError
from caselock.scorers import therapy
from caselock.tabular.therapy import Recommender
from caselock.tabular.therapy.counterfactuals import Runtime
from caselock.tabular.therapy.inputs import Inputs
from caselock.tasks.governance.audit import write_audit
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.locking.train import train_model
from caselock.tasks.study import read_template
from tests.lab import Lab, format_now
from tests.tasks.therapy.cohorts import (
    build_settings,
    simulate_table,
    single_cross_fit,  # noqa: F401 (an autouse fixture)
    write_table,
)
from tests.tiny_tabpfn import write_checkpoint

HEADER = "case_id,patient_id,her2_status,x1,x2,x3"
OUTCOMES = "case_id,response,received,rcb"
EXAMPLE_CASES = (
    "strong,a,negative,0,0,2",
    "weak,b,POS,0,0,-1.5",
    "even,c,negative,0,0,0.3",
    "<i>blank,d,,0,0,0",
    "unclear,e,equivocal,0,0,0",
)


def train_and_lock(root, frame, text):
    lab, file = Lab(root / "study", text), write_table(frame, root / "training.csv")
    ingest_cases(lab.study, file, cohort="training")
    ingest_outcomes(lab.study, file)
    train_model(lab.study, "therapy")
    lab.lock("therapy")
    return lab


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    return train_and_lock(tmp_path_factory.mktemp("therapy"), simulate_table(500), build_settings())


@pytest.fixture
def lab(_trained, tmp_path):
    return _trained.copy(tmp_path / "study")


def score_example_cases(lab):
    lab.ingest_cases(*EXAMPLE_CASES, header=HEADER)
    return lab.score()


def test_advice_is_recorded_and_always_goes_to_review(lab):
    scoring = score_example_cases(lab)
    assert (scoring.recommended, scoring.no_clear_preference, scoring.unscored) == (2, 1, 2)
    assert lab.read_decisions().select("case_id", "zone", "recommended", "reason").rows() == [
        ("strong", "review", "TP4", "recommends TP4"),
        ("weak", "review", "TP1", "recommends TP1"),
        ("even", "review", None, "no clear preference"),
        ("<i>blank", "review", None, "her2_status is missing"),
        ("unclear", "review", None, "her2_status is neither positive nor negative"),
    ]
    plans = json.loads(lab.read_decisions()["details"][0])["plans"]
    assert [plan["excluded"] for plan in plans] == ["ineligible", None, "ineligible", None]
    assert plans[3]["predicted"]["estimate"] < plans[3]["predicted"]["upper"] < plans[1]["predicted"]["lower"]
    assert (lab.score().decided, list(lab.study.workspace.outbox.iterdir())) == (0, [])
    assert write_audit(lab.study, None, None, None)[0].ok


def test_an_exported_model_repeats_the_decisions_of_its_workspace(lab, cli, tmp_path):
    score_example_cases(lab)
    path, study, decisions = tmp_path / "model.caselock", caselock.Study.open(lab.root), lab.read_decisions()
    assert cli("-w", lab.root, "export", "model", path, "--json")["training_rows"] == 500
    assert ("export of a model",) in lab.execute_sql("SELECT value FROM changes WHERE kind = 'unblinding'")
    patients = caselock.load_model(path).predict(lab.write_file(HEADER, *EXAMPLE_CASES)).raw.result.patients
    assert [(p.id, p.score, p.recommended) for p in patients] == decisions.select(
        "case_id", "score", "recommended"
    ).rows()
    assert patients[0].advice.model_dump_json(exclude_defaults=True) == decisions["details"][0]
    assert [patient.failure for patient in patients[3:]] == decisions["reason"][3:].to_list()
    study.withdraw("p1", by="data manager", reason="consent was withdrawn")
    with pytest.raises(CaselockError, match="withdrawn or erased patients: 1"):
        study.export_model(path)
    lab.set_mode("suspended")
    with pytest.raises(CaselockError, match="is suspended"):
        study.export_model(path)


def test_before_any_outcome_there_is_a_model_card_but_no_policy_report(lab, cli):
    score_example_cases(lab)
    assert "cross-validation, following its advice" in cli("-w", lab.root, "report", "model-card")
    assert "has an outcome yet" in cli("-w", lab.root, "report", "policy", exit_code=1)
    assert "cannot be a feature" in cli("-w", lab.root, "report", "policy", "--adjust", "rcb", exit_code=1)


def test_the_audit_notices_a_changed_recommendation(lab):
    score_example_cases(lab)
    lab.execute_sql("UPDATE decisions SET recommended = 'TP1' WHERE recommended = 'TP4'")
    report = write_audit(lab.study, None, None, None)[0]
    assert '"differing":1' in report.model_dump_json()


def test_the_board_page_gives_the_answer_and_is_logged(lab, cli, assert_log_omits):
    score_example_cases(lab)
    result = cli("-w", lab.root, "report", "board", "STRONG", "--json")
    page = (lab.root / result["report"]).read_text()
    assert "Recommended: TP4 (Taxane alone)." in page
    assert "It requires her2_status to be positive." in page
    assert "leads in 10 of 10 refits" in page
    undecided = cli("-w", lab.root, "report", "board", "even")
    assert "No clear preference between TP2 and TP4" in undecided
    assert "TP2 and TP4 have overlap" in undecided
    assert (
        "<i>"
        not in (lab.root / cli("-w", lab.root, "report", "board", "<i>blank", "--json")["report"]).read_text()
    )
    assert lab.execute_sql("SELECT count(*) FROM changes WHERE kind = 'unblinding'") == [(3,)]
    assert "No recommender has decided" in cli("-w", lab.root, "report", "board", "P1", exit_code=1)
    assert_log_omits("report board", "strong", "weak", "blank", "equivocal", "TP4", "P1")


def test_only_live_advice_is_released_and_a_suspension_withdraws_it(lab, cli):
    outbox = lab.study.workspace.outbox
    lab.ingest_cases("silent,s,negative,0,0,2", header=HEADER)
    lab.score()
    lab.set_mode("live")
    score_example_cases(lab)
    listed = pl.read_csv(outbox / "recommendations.csv")
    assert listed["recommended"].to_list() == ["TP4", "TP1", None, None, None]
    assert "Recommended: TP1" in (outbox / listed["page"][1]).read_text()
    assert (pl.read_csv(outbox / "worklist.csv").height, pl.read_csv(outbox / "ruled-out.csv").height) == (
        5,
        0,
    )
    lab.ingest_outcomes("strong,1,TP4,0", header=OUTCOMES)
    assert len(list((outbox / "board").iterdir())) == 4

    lab.set_mode("suspended")
    lab.ingest_cases("held,h,negative,0,0,2", header=HEADER)
    assert lab.score().recommended == 0
    assert not (outbox / "board").exists()
    assert not (outbox / "recommendations.csv").exists()
    assert cli("-w", lab.root, "report", "board", "held", "--json")["advice"] is None


def test_monitoring_counts_followed_and_not_followed_and_the_policy_can_be_judged(lab, cli, tmp_path):
    new = simulate_table(300, seed=5, prefix="N")
    ingest_cases(lab.study, write_table(new, tmp_path / "new.csv"))
    lab.score()
    new = new.with_columns(reported_at=pl.lit(format_now()))
    new[0, "received"] = "Other"
    ingest_outcomes(lab.study, write_table(new.head(290), tmp_path / "outcomes.csv"))
    known = new.head(290).join(lab.read_decisions(), on="case_id")
    followed, others = (
        known.filter((pl.col("received") == pl.col("recommended")) == same) for same in (True, False)
    )

    report = cli("-w", lab.root, "report", "monitoring", "--json")
    period = report["endpoints"][0]["periods"][0]
    comparison = period["recommendations"]["outcomes"]["prospective"]
    assert (comparison["following"]["patients"], comparison["not_following"]["patients"]) == (
        followed.height,
        others.height,
    )
    assert comparison["following"]["pcr"]["estimate"] == pytest.approx(followed["response"].mean())
    assert comparison["not_following"]["rcb"]["estimate"] == pytest.approx(others["rcb"].mean())
    assert (period["pending"], period["missed_positives"], report["alarms"]) == (10, 0, [])
    assert "Followed and not followed: prospective" in (lab.root / report["report"]).read_text()

    analysis = cli("-w", lab.root, "report", "policy", "--json")
    assert (analysis["outcome"], analysis["verdict"], analysis["cau"]) == ("rcb", "better", comparison["cau"])
    assert (
        "advises the tumour board"
        in (lab.root / cli("-w", lab.root, "report", "model-card", "--json")["report"]).read_text()
    )


def test_an_outcome_needs_a_known_plan_and_a_score_that_agrees_with_it(lab, cli):
    rows = ["a,pCR,tp1,0", "b,0,TP2,", "c,0,TP7,1", "d,1,TP2,1.5", "e,0,,1", "f,0,TP2,-1"]
    assert lab.ingest_outcomes(*rows, header=OUTCOMES).accepted == 2
    assert lab.quarantine()["case_id"].to_list() == ["c", "d", "e", "f"]
    assert lab.ingest_outcomes("a,1,TP3,0", header=OUTCOMES).amended == 1
    marked = lab.ingest_outcomes("g,0,0,1,0,0", "h,0,1,1,0,0", header="case_id,response,TP1,TP2,TP3,TP4")
    assert (marked.accepted, marked.quarantined) == (1, 1)
    assert "received TP2" in cli("-w", lab.root, "history", "g")
    assert lab.execute_sql("SELECT received FROM outcomes WHERE case_id = 'g'") == [("TP2",)]


def test_a_changed_rule_needs_training_and_a_lock(lab):
    lab.edit('requires = { her2_status = "negative" }', "")
    with pytest.raises(IntegrityError, match="differs from the lock"):
        lab.score()
    with pytest.raises(CaselockError, match="trained with other scorer settings"):
        lab.lock("therapy")


def test_a_model_file_without_a_revision_keeps_the_first_method():
    """Revision 1 has no distance limit, so it still finds similar patients for an outlier."""
    cohort = simulate_cohort(150, "interaction", 0, features=4).cohort
    scorer = therapy.TherapyScorer(
        kind="therapy",
        learner="shrinkage",
        plans={plan: {} for plan in cohort.plans},
        features=tuple("abcd"),
    )
    fields = {
        "inputs": Inputs(plans=scorer.plans, statuses={}, others=scorer.columns),
        "features": cohort.features,
        "eligible": cohort.allowed.tolist(),
        "received": cohort.received.tolist(),
        "outcome": cohort.outcomes["rcb"],
        "weights_sha256": None,
        "typical_error": None,
    }
    similar_counts = []
    for revision, excluded in ((1, {"revision"}), (2, set())):
        check = Recommender(cohort, scorer, revision=revision).predict(cohort.features[:5])
        content = therapy.TherapyModelFile(**fields, check=check, revision=revision).model_dump_json(
            exclude=excluded
        )
        recommender = therapy._restore_recommender(content.encode(), scorer.model_dump_json(), Runtime())
        choices = recommender.choose_plans(
            np.array([[0, 9.0, 9.0, 9.0]]), np.array([[False, True, False, True]])
        )
        similar_counts.append(choices.support.similar[0])
    assert similar_counts == [60, 0]


def test_a_learner_that_has_changed_recommends_nothing(lab, monkeypatch):
    therapy._restore_recommender.cache_clear()
    monkeypatch.setattr("caselock.stats.policy.shrinkage._ITERATIONS", 1)
    with pytest.raises(IntegrityError, match="no longer gives the predictions"):
        score_example_cases(lab)
    assert lab.read_decisions().is_empty()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[endpoints.therapy.scorer]", "targets.npv = 0.98\n[endpoints.therapy.scorer]", "takes no targets"),
        ('"er_allred"', '"Chemo.NumCycles"', "cannot be a feature"),
        ('# case_id = "Trial.ID"', 'er_allred = "resp.Chemosensitive"', "cannot be a feature"),
        ("plans.TP4]", "plans.tp3]", "must differ"),
    ],
)
def test_unsafe_settings_are_refused(tmp_path, old, new, message):
    with pytest.raises(CaselockError, match=message):
        Lab(tmp_path / "study", read_template("therapy").replace(old, new, 1))


def test_tabpfn_is_fitted_once_is_independent_of_the_batch_and_pins_its_weights(tmp_path, monkeypatch):
    weights = write_checkpoint(tmp_path, "regressor")
    monkeypatch.setattr(therapy, "FOLDS", 2)
    lab = train_and_lock(
        tmp_path, simulate_table(90), build_settings("tabpfn", f'members = 2\nweights = "{weights}"')
    )
    score_example_cases(lab)
    monkeypatch.setattr("caselock.tabular.tabpfn.fit", None)
    lab.ingest_cases("again,z,negative,0,0,2", header=HEADER)
    lab.score()
    first, *_, again = lab.read_decisions()["details"]
    assert first == again
    assert json.loads(first)["plans"][1]["predicted"]["estimate"] > 0
    write_checkpoint(tmp_path, "regressor", seed=1)
    with pytest.raises(IntegrityError, match="not those that the model was trained with"):
        lab.score()
