"""Endpoints beyond a binary label: classes, time to event, and a testing rate."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caselock.errors import CaselockError
from caselock.policies.cut_offs import select_cut_off
from caselock.storage.cases import read_labelled_cohort
from caselock.tasks.governance import export
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.locking.train import train_model
from caselock.tasks.monitoring.report import write_monitoring
from tests.lab import CASES, Lab, format_now

CLASSES = """
    [endpoints.mass.labels]
    classes = { fibroadenoma = ["FA"], udh = [], idc = ["Invasive ductal carcinoma"] }
    positive_class = "IDC"
    [endpoints.mass.scorer]
    class_columns = { fibroadenoma = "p_fa", udh = "p_udh", idc = "score" }
    [endpoints.mass.targets]
    npv = 0.9
    sensitivity = 0.8
"""
SURVIVAL = """
    [endpoints.os.survival]
    time_unit = "months"
    [endpoints.malignancy.targets]
    npv = 0.98
"""
TIMED = "case_id,endpoint,label,time,reported_at"


def read_stored_outcomes(lab, endpoint, *columns):
    with lab.study.workspace.ledger() as ledger:
        return read_labelled_cohort(ledger, "calibration", endpoint, []).select(columns).rows()


@pytest.fixture
def mass(tmp_path):
    lab = Lab(tmp_path / "study", CLASSES)
    rows = [(0.1, "FA"), (0.2, "UDH "), (0.9, "invasive ductal carcinoma")] * 30
    cases = (f"c{n:02},p{n},2025-01-01,{s},0.05,0.05" for n, (s, _) in enumerate(rows))
    lab.ingest_cases(*cases, header=f"{CASES},p_fa,p_udh", cohort="calibration")
    lab.rows = [f"c{n:02},mass,{name},2025-01-09" for n, (_, name) in enumerate(rows)]
    lab.ingest_outcomes(*lab.rows)
    return lab


def test_the_class_is_stored_and_the_zone_is_set_on_the_named_one(mass):
    first = [(False, "fibroadenoma"), (False, "udh"), (True, "idc")]
    assert read_stored_outcomes(mass, "mass", "label", "label_class")[:3] == first
    amended = mass.ingest_outcomes(
        "c00,mass,udh,2025-01-09", "c01,mass,udh,2025-01-09", "c02,mass,ilc,2025-01-09"
    )
    assert (amended.amended, amended.repeated, amended.quarantined) == (1, 1, 1)
    assert mass.lock("mass").lock.thresholds.rule_out.threshold == 0.2

    mass.ingest_cases("a,a,2026-01-01,0.15,0.8,0.05", header=f"{CASES},p_fa,p_udh")
    assert mass.score().rule_out == 1
    assert json.loads(mass.read_decisions()["details"][0]) == {
        "classes": {"fibroadenoma": 0.8, "udh": 0.05, "idc": 0.15}
    }
    assert build_audit(mass.study).ok


def test_outcomes_for_another_positive_class_are_never_used(mass):
    mass.edit('"IDC"', '"udh"')
    with pytest.raises(CaselockError, match="Ingest their file again"):
        mass.lock("mass")
    mass.edit('class = "udh"', 'class = "idc"')
    mass.lock("mass")
    mass.edit('class = "idc"', 'class = "udh"')
    with pytest.raises(CaselockError, match="endpoint of its own"):
        mass.ingest_outcomes(*mass.rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('[endpoints.a.labels]\nclasses = ["x", "y"]', "positive_class"),
        ('[endpoints.a.labels]\nclasses = { x = ["y"], y = [] }\npositive_class = "x"', "spells two"),
        ('[endpoints.a.labels]\nclasses = 3\npositive_class = "x"', "list of names"),
        ('[endpoints.a]\nsurvival = { time_unit = "days" }\ntargets = { npv = 0.9 }', "censored"),
    ],
)
def test_settings_that_contradict_themselves_are_refused(tmp_path, settings, message):
    with pytest.raises(CaselockError, match=message):
        Lab(tmp_path / "study", settings)


def build_survival_study(tmp_path, sign=1, settings=SURVIVAL, cohorts=("calibration",)):
    lab, rng = Lab(tmp_path / "study", settings), np.random.default_rng(0)
    for cohort in cohorts:
        scores = np.arange(1, 101) / 100
        lifetime, followed = rng.exponential(30 * np.exp(-3 * sign * (scores - 0.5))), rng.uniform(5, 60, 100)
        lab.ingest_cases(
            *(f"{cohort}{n:02},{cohort}{n},2020-01-01,{s}" for n, s in enumerate(scores)), cohort=cohort
        )
        rows = (
            f"{cohort}{n:02},os,{'Dead' if a < b else 'alive'},{min(a, b)},2025-01-01"
            for n, (a, b) in enumerate(zip(lifetime, followed, strict=True))
        )
        lab.ingest_outcomes(*rows, header=TIMED)
    return lab


def test_follow_up_is_validated_and_amended_like_any_outcome(tmp_path):
    lab = Lab(tmp_path / "study", SURVIVAL)
    lab.ingest_cases("a,a,2020-01-01,0.5", cohort="calibration")
    rows = [
        "a,os,0,12",
        "b,os,1,",
        "c,os,1,-3",
        "d,os,0,long",
        "a,malignancy,1,10:30",
        "e,os,0,1",
        "e,os,0,2",
    ]
    batch = lab.ingest_outcomes(*(f"{row},2025-01-01" for row in rows), header=TIMED)
    assert (batch.accepted, batch.quarantined) == (2, 5)
    assert batch.first_problems[0].reason == "time is missing."
    assert lab.ingest_outcomes("a,os,0,12.0,2025-01-01", header=TIMED).repeated == 1
    assert lab.ingest_outcomes("a,os,0,24,2025-01-01", header=TIMED).amended == 1
    assert read_stored_outcomes(lab, "os", "label", "time") == [(False, 24)]
    assert read_stored_outcomes(lab, "malignancy", "label", "time") == [(True, None)]


def test_a_censored_case_is_never_a_negative(tmp_path):
    lab = build_survival_study(tmp_path)
    lock = lab.lock("os").lock
    assert (lock.risk.threshold, lock.risk.above, lock.thresholds.auc) == (0.51, 50, None)
    lab.set_mode("live")
    lab.ingest_scores(a=0.51, b=0.5, c=0.1, d=0.9)
    assert lab.score().high_risk == 2
    ranked = pl.read_csv(lab.root / "outbox" / "ranked.csv")
    assert dict(ranked.select("case_id", "list").rows()) == {
        **dict.fromkeys("ad", "high_risk"),
        **dict.fromkeys("bc", "low_risk"),
    }
    assert "os" not in pl.read_csv(lab.root / "outbox" / "worklist.csv")["endpoint"]

    lab.ingest_outcomes(f"a,os,1,3,{format_now()}", f"b,os,0,7,{format_now()}", header=TIMED)
    report, page = write_monitoring(lab.study)
    [period] = report.endpoints[0].periods
    assert [(g.events, g.censored, g.pending, g.follow_up) for g in period.risk_groups] == [
        (1, 0, 1, 3),
        (0, 1, 1, 7),
    ]
    assert (sum(zone.negative for zone in period.zones), period.performance, period.overdue) == (0, (), 0)
    assert "Risk groups" in page.read_text()
    assert build_audit(lab.study).ok


def test_a_risk_score_that_points_the_wrong_way_is_not_locked(tmp_path):
    with pytest.raises(CaselockError, match="wrong way"):
        build_survival_study(tmp_path, sign=-1).lock("os")


def test_a_tabular_survival_model_is_a_cox_model(tmp_path):
    settings = (
        '[endpoints.os]\nsurvival.time_unit = "months"\nscorer = { kind = "tabular", features = ["score"] }'
    )
    lab = build_survival_study(tmp_path, settings=settings, cohorts=("training", "calibration"))
    with pytest.raises(CaselockError, match='learner = "cox"'):
        train_model(lab.study, "os")
    lab.edit("features =", 'learner = "cox", features =')
    model = train_model(lab.study, "os")
    assert model.cv_auc is None
    assert 0.62 < model.c_index < 0.8
    lab.lock("os")
    lab.ingest_scores(low=0.2, high=0.8)
    lab.score()
    assert dict(lab.read_decisions().select("case_id", "risk_group").rows()) == {"low": "low", "high": "high"}


def test_the_testing_threshold_gives_the_rate_among_all_cases_tested_or_not(tmp_path):
    lab = Lab(tmp_path / "study", "[endpoints.tp53.testing]\nrate = 0.2")
    lab.ingest_cases(*(f"c{n},p{n},2025-01-01,{n / 100}" for n in range(100)), cohort="calibration")
    lab.ingest_outcomes(*(f"c{n},tp53,{int(n > 85)},2025-02-01" for n in range(60, 100)))
    testing = lab.lock("tp53").lock.testing
    assert (testing.threshold, testing.above, testing.positives_above) == (0.8, 20, 14)

    lab.ingest_scores(a=0.8, b=0.79, c=0.95)
    assert lab.score().prioritized == 2
    assert export.list_cases_to_test(lab.study)["case_id"].to_list() == ["c", "a"]
    assert build_audit(lab.study).deviations == {"Unblindings in silent mode": 1}
    lab.ingest_outcomes(f"c,tp53,1,{format_now()}")
    seen = write_monitoring(lab.study)[0].endpoints[0].periods[0].testing
    assert (seen.rate.count, seen.rate.total, seen.ppv.count, seen.ppv.total) == (2, 3, 1, 1)


@given(st.lists(st.integers(0, 8), min_size=1, max_size=30), st.integers(1, 99))
def test_a_cut_off_is_the_lowest_that_does_not_exceed_its_fraction(values, percent):
    allowed = [v for v in values if 100 * sum(other >= v for other in values) <= percent * len(values)]
    arguments = pl.DataFrame({"score": pl.Series(values, dtype=pl.Float64), "label": True}), percent / 100
    if allowed:
        assert select_cut_off(*arguments).threshold == min(allowed)
    else:
        with pytest.raises(CaselockError):
            select_cut_off(*arguments)
