"""`caselock report` on a workspace, and its flow."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.special import expit

from benchmarks.evidence_coverage import simulate_binormal, simulate_follow_up
from caselock.stats import c_index, compute_auc, survival_analysis
from caselock.tasks.governance import control
from caselock.tasks.locking.train import train_model
from tests.lab import CASES, Lab, format_now
from tests.samples import write_table

SETTINGS = """
    [study]
    data_note = "Simulated"
    [intake]
    subgroups = ["age", "deferred", "surgery"]
    [endpoints.malignancy]
    intended_use = "Core biopsies of <adults>."
    targets = { npv = 0.9, sensitivity = 0.85 }
    second_review = {}
    testing = { rate = 0.2 }
"""


TRAINED = """
    [endpoints.malignancy]
    scorer = { kind = "tabular", features = ["a"] }
    targets = { npv = 0.7, sensitivity = 0.7 }
    [endpoints.other]
    scorer = { kind = "tabular", features = ["a", "b"] }
"""


def ingest_cohort(lab, prefix, size, cohort, seed=0, labelled=True):
    rng = np.random.default_rng(seed)
    scores, truth = simulate_binormal(rng, size // 3, size - size // 3, 0.92)
    ids = [f"{prefix}{n:04}" for n in range(size)]
    table = {
        "score": expit(scores - 1).round(6),
        "initial": (truth & (rng.random(size) < 0.8)) * 1,
        "age": rng.integers(30, 80, size),
        "deferred": rng.choice(["yes", "no"], size),
        "site": ["MARKER-rare", *rng.choice(["MARKER-north", "MARKER-south"], size - 1)],
    }
    table["surgery"] = np.resize(["mastectomy", "excision"], size)
    rows = zip(ids, ids, ["2026-01-01"] * size, *table.values(), strict=True)
    lab.ingest_cases(
        *(",".join(map(str, row)) for row in rows),
        header=f"{CASES},initial,age,deferred,site,surgery",
        cohort=cohort,
    )
    if labelled:
        lab.ingest_labels(**dict(zip(ids, truth * 1, strict=True)))
    return ids, table | {"truth": truth * 1}


@pytest.fixture(scope="module")
def _template_study(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("evidence") / "study", SETTINGS)
    ingest_cohort(lab, "c", 400, "calibration", seed=1)
    lab.lock()
    return lab, ingest_cohort(lab, "e", 150, "external", seed=2)[1]


@pytest.fixture
def study(_template_study, tmp_path):
    lab = _template_study[0].copy(tmp_path / "study")
    lab.external = _template_study[1]
    return lab


@pytest.fixture
def report(cli, study):
    return lambda *words, **options: cli("-w", study.root, "report", *words, **options)


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ("validation", ["auc", "auc_bootstrap", "calibration"]),
        ("subgroups --subgroup deferred", ["auc"]),
        ("concordance --threshold 0.3", ["kappa", "table", "model"]),
        ("association --adjust age --adjust surgery --correlate age", ["logistic", "correlations"]),
    ],
)
def test_a_workspace_and_a_table_of_its_cohort_agree(
    cli, study, report, tmp_path, arguments, keys, assert_log_omits
):
    kind, *options = arguments.split()
    from_ledger = report(kind, *options, "--json")
    table = study.external | ({"surgery": study.external["truth"]} if kind == "concordance" else {})
    from_table = cli("analyze", kind, write_table(tmp_path / "t.csv", **table), *options, "--json")
    assert [from_ledger[key] for key in keys] == [from_table[key] for key in keys]
    html = (study.root / "reports" / f"{kind}.html").read_text()
    assert "Simulated" in html
    assert not any(text in html for text in ("e0001", "E0001", "MARKER-rare"))
    assert_log_omits("analyze", "e000", "MARKER", "mastectomy", "t.csv")


def test_no_subtraction_reveals_a_site_with_one_patient(study, report):
    north, south = (study.external["site"].count(f"MARKER-{name}") for name in ("north", "south"))
    sites = report("validation", "--json")["sites"]
    assert [site["cases"] for site in sites] == [max(north, south), min(north, south) + 1]
    assert sites[1]["name"] == "smaller groups"


def test_the_locked_thresholds_are_the_ones_applied(study, report):
    study.score()
    decided = study.read_decisions().sort("case_id")
    ruled_out, truth = (decided["zone"] == "rule_out").to_numpy(), study.external["truth"] == 1
    assert (
        report("validation", "--json")["at_thresholds"]["missed_positives"] == (ruled_out & truth).sum() > 0
    )
    deferred = report("subgroups", "--json")["deferred"]
    assert deferred["safe_rescues"] == (ruled_out & ~truth & (study.external["deferred"] == "yes")).sum()
    [external] = report("prioritization", "--clinical", "age", "--json")["external"]
    assert external["model"]["at_threshold"]["tested"] == decided["prioritized"].sum()


def test_a_past_report_is_unchanged_by_amendments_withdrawals_and_new_locks(study, report):
    before, report_time = report("validation", "--json"), format_now()
    study.ingest_labels(e0000=0)
    control.withdraw_patient(study.study, "e0001", "coordinator", "consent withdrawn")
    ingest_cohort(study, "d", 60, "calibration", seed=3)
    study.lock()
    past, today = report("validation", "--as-of", report_time, "--json"), report("validation", "--json")
    assert past | {"ledger": 0, "report": 0} == before | {"ledger": 0, "report": 0}
    assert past["ledger"]["head"] == before["ledger"]["head"]
    assert (today["cases"], today["positives"], today["cohorts"][0]["cases"]) == (149, 48, 460)


def test_only_a_decision_before_the_outcome_is_prospective(study, report):
    def ingest_rows(*rows):
        study.ingest_cases(
            *(f"{row},2026-05-01,1,50,no," for row in rows),
            header="case_id,patient_id,score,accessioned_at,initial,age,deferred,surgery",
        )

    ingest_rows("early,a,0.9", "pending,b,0.1", "again,c0001,0.9")
    study.score()
    study.ingest_labels(early=1, again=1, late=0)
    ingest_rows("late,c,0.1", "early,a,0.01")
    study.score()
    result = report("validation", "--json")
    cohorts = {cohort["name"]: cohort for cohort in result["cohorts"]}
    assert (cohorts["prospective"]["cases"], cohorts["replay"]["cases"]) == (1, 1)
    assert cohorts["prospective"]["at_thresholds"]["missed_positives"] == 0
    assert result["dropped"] == {
        "the patient helped to make the model or its thresholds": 1,
        "it has no outcome yet": 1,
    }


def test_live_cases_are_sampled_alike_in_every_zone(study, report):
    study.edit("testing = { rate = 0.2 }", "[monitoring]\naudit_rate = 0.5")
    study.lock()
    study.set_mode("live")
    ids, table = ingest_cohort(study, "p", 900, "prospective", labelled=False)
    study.score()
    read = study.read_decisions().filter(cohort="prospective").sort("case_id")["audited"].fill_null(True)
    study.ingest_labels(
        **{case: label for case, label, seen in zip(ids, table["truth"], read, strict=True) if seen}
    )
    result = report("validation", "--cohort", "prospective", "--json")
    assert 350 < result["cases"] < 550
    assert result["at_thresholds"]["coverage"]["estimate"] == pytest.approx(
        study.get_period().zones[0].cases / study.get_period().cases, abs=0.09
    )
    assert "it has no outcome yet" not in result["dropped"]


def test_a_candidate_is_compared_with_the_current_lock_and_not_stored(study, report):
    assert "nothing to compare" in report("compare", exit_code=1)
    study.edit("npv = 0.9, sensitivity = 0.85", "npv = 0.8, sensitivity = 0.6")
    candidate, current = report("compare", "--json")["decisions"]
    extra_misses = (
        candidate["at_thresholds"]["missed_positives"] - current["at_thresholds"]["missed_positives"]
    )
    assert (candidate["model"], current["model"]) == ("candidate", "current")
    assert candidate["missed_by_this_alone"] == extra_misses > 0
    assert study.execute_sql("SELECT count(*) FROM locks") == [(1,)]

    study.lock()
    after = report("compare", "--json")["decisions"]
    assert [(decisions["model"], decisions["at_thresholds"]) for decisions in after] == [
        ("current", candidate["at_thresholds"]),
        ("previous", current["at_thresholds"]),
    ]
    by_age = report("compare", "--model", "age", "--json")["models"][0]
    assert by_age["mean_auc"] == pytest.approx(compute_auc(study.external["age"], study.external["truth"]))


def test_a_candidate_is_not_judged_on_patients_that_joined_its_calibration(study, report):
    study.score()
    study.ingest_cases(
        "more,e0003,2026-01-01,0.5,1,50,no,",
        header=f"{CASES},initial,age,deferred,surgery",
        cohort="calibration",
    )
    assert report("compare", "--model", "candidate", "--json")["cases"] == 149


def test_patients_that_the_segmenter_was_trained_on_are_dropped(report, monkeypatch):
    inputs = Mock(
        find_training_patients=lambda patient_ids: [name for name in patient_ids if name.startswith("E000")]
    )
    monkeypatch.setattr(
        "caselock.tasks.evidence.ledger_data.BiomarkerInputs", Mock(from_lock=lambda *_: inputs)
    )
    result = report("validation", "--bootstraps", 0, "--json")
    assert result["dropped"] == {"the segmenter or detector was trained on the patient": 10}
    assert result["cases"] == 140


def test_the_model_card_lists_cohorts_and_limits(study, report):
    card = report("model-card", "--json")
    assert [(cohort["name"], cohort["cases"]) for cohort in card["cohorts"]] == [
        ("calibration", 400),
        ("external", 150),
    ]
    html = (study.root / "reports" / f"model-card-{card['lock_id'][:12]}.html").read_text()
    for text in (
        "Core biopsies of &lt;adults&gt;.",
        "not been tested on cases decided before",
        "only 50 positive",
    ):
        assert text in html
    assert "not been tested on an external" not in html
    assert "prevalence of 33.2%" in html
    assert "no sensitivity target" not in html


def test_the_model_card_gives_the_expected_prevalence_and_a_missing_sensitivity_target(study, report):
    study.edit("sensitivity = 0.85", 'prevalence = 0.4, method = "empirical"')
    study.lock()
    html = Path(report("model-card", "--json")["report"]).read_text()
    assert "set for the expected prevalence of 40.0%" in html
    assert "no sensitivity target" in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("survival", "not a time to an event"),
        ("association --adjust grade", "Add it to subgroups"),
        ("validation --lock ffffffff", "exactly one lock"),
        ("validation --endpoint her2", "There are: malignancy"),
        ("compare --model site", "holds text"),
    ],
)
def test_invalid_options_give_an_explanatory_error(report, arguments, message):
    assert message in report(*arguments.split(), exit_code=1)


def test_survival_uses_the_locks_cut_off_on_the_other_cohort(cli, tmp_path):
    lab = Lab(tmp_path / "study", '[endpoints.os.survival]\ntime_unit = "years"')
    time, event, scores = simulate_follow_up(np.random.default_rng(0), 200)
    scores = expit(scores)
    for cohort, part in (("calibration", range(100)), ("external", range(100, 200))):
        lab.ingest_cases(*(f"s{n},p{n},2020-01-01,{scores[n]}" for n in part), cohort=cohort)
    rows = (f"s{n},os,{int(event[n])},{time[n]:.8f},2026-01-01" for n in range(200))
    lab.ingest_outcomes(*rows, header="case_id,endpoint,label,time,reported_at")
    cutoff = lab.lock("os").lock.risk.threshold
    lab.score()

    result = cli("-w", lab.root, "report", "survival", "--json")
    held_out = time[100:], event[100:], scores[100:]
    assert result["c_index"] == c_index(*held_out).model_dump()
    table = result["characteristics"]
    assert [group["patients"] for group in table["groups"]] == [200, 100, 100]
    assert table["variables"][0]["summaries"][2]["levels"][1]["count"] == event[100:].sum()
    assert "Cohort characteristics" in Path(result["report"]).read_text()
    assert cli("-w", lab.root, "report", "characteristics", "--json")["variables"] == table["variables"]
    expected = survival_analysis(*held_out, cutoff=cutoff, resamples=0).risk_groups
    assert result["risk_groups"]["hazard_ratio"]["estimate"] == pytest.approx(expected.hazard_ratio.estimate)
    assert cli("-w", lab.root, "report", "model-card", "--json")["survival"]["c_index"] == result["c_index"]
    assert "report survival" in cli("-w", lab.root, "report", "validation", exit_code=1)

    lab.lock("os")
    current, previous = cli("-w", lab.root, "report", "compare", "--json")["models"]
    assert current["c_index"] == previous["c_index"] == result["c_index"]
    assert previous["c_index_difference"]["estimate"] == 0


def test_a_multi_class_endpoint_gets_its_macro_auc_and_its_zones(cli, tmp_path):
    settings = """
        [endpoints.mass]
        labels = { classes = ["fa", "udh", "idc"], positive_class = "idc" }
        scorer = { class_columns = { fa = "fa", udh = "udh", idc = "score" } }
        targets = { npv = 0.9, sensitivity = 0.9 }
    """
    lab = Lab(tmp_path / "study", settings)
    rows = [("fa", "0.1,0.8,0.1"), ("udh", "0.2,0.3,0.1"), ("idc", "0.9,0.05,0.05")] * 30
    cases = (f"c{n},p{n},2025-01-01,{scores}" for n, (_, scores) in enumerate(rows))
    lab.ingest_cases(*cases, header=f"{CASES},fa,udh", cohort="calibration")
    lab.ingest_outcomes(*(f"c{n},mass,{name},2025-01-09" for n, (name, _) in enumerate(rows)))
    lab.lock("mass")
    result = cli("-w", lab.root, "report", "model-card", "--json")["validation"]
    assert [class_result["auc"]["estimate"] for class_result in result["classes"]] == [1, 0.75, 1]
    assert (result["internal"], result["at_thresholds"]["coverage"]["count"]) == (True, 60)


def test_a_retrained_model_is_scored_on_the_current_locks_cases(cli, tmp_path):
    lab = Lab(tmp_path / "study", TRAINED)

    def ingest_features(prefix, cohort, seed, sign=1):
        values, truth = simulate_binormal(np.random.default_rng(seed), 30, 30, 0.85)
        rows = (
            f"{prefix}{n},{prefix}{n},2025-01-01,{value:.6f},{sign * value:.6f}"
            for n, value in enumerate(values)
        )
        lab.ingest_cases(*rows, header="case_id,patient_id,accessioned_at,a,b", cohort=cohort)
        lab.ingest_labels(**{f"{prefix}{n}": label for n, label in enumerate(truth * 1)})
        return values, truth

    ingest_features("t", "training", 1)
    ingest_features("c", "calibration", 2)
    values, truth = ingest_features("e", "external", 3, sign=0)
    train_model(lab.study, "malignancy")
    lab.lock()
    lab.score()
    lab.edit('["a"]', '["b"]')
    train_model(lab.study, "malignancy")
    candidate, current = cli("-w", lab.root, "report", "compare", "--json")["cohorts"][0]["models"]
    assert [candidate["auc"]["estimate"], current["auc"]["estimate"]] == pytest.approx(
        [0.5, compute_auc(values, truth)]
    )
    assert (
        "logistic regression"
        in cli("-w", lab.root, "report", "model-card", "--json")["lock"]["model"]["description"]
    )


def test_the_flow_writes_the_report_and_sends_no_case_data_to_prefect(study, copy_prefect_database):
    copy_prefect_database(study)
    script = """if True:
        import sys
        from caselock.deployments.server import start_local_server
        from caselock.tasks.study import Study
        with start_local_server(Study.open(sys.argv[1]).workspace):
            from caselock.flows.evidence import evidence
            evidence(sys.argv[1], "subgroups", {"subgroup": ["site"]})
            evidence(sys.argv[1], "subgroups", {"subgroup": ["site=west"]}, return_state=True)
    """
    process = subprocess.run(
        [sys.executable, "-c", script, study.root], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    assert study.execute_prefect_sql("SELECT state_type FROM flow_run ORDER BY created") == [
        "COMPLETED",
        "FAILED",
    ]
    assert "Cases analysed: 150" in study.execute_prefect_sql("SELECT data FROM artifact")[0]
    assert "site: MARKER-" in (study.root / "reports" / "subgroups-figures" / "subgroups-auc.svg").read_text()
    assert not any(
        b"MARKER" in path.read_bytes() for path in (study.root / "prefect").rglob("*") if path.is_file()
    )
