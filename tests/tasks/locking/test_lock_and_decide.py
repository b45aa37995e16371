import pytest

from caselock.errors import CaselockError, IntegrityError
from tests.lab import CASES, Lab


def test_a_score_on_a_threshold_is_inside_its_zone(locked):
    locked.ingest_scores(a=0.2, b=0.20000000000000004, c=0.7999999999999999, d=0.8)
    locked.score()
    assert locked.read_zones() == {"a": "rule_out", "b": "review", "c": "review", "d": "rule_in"}


def test_each_version_is_decided_once_and_old_decisions_stay(locked):
    locked.ingest_scores(a=0.1, b=0.5)
    assert (locked.score().decided, locked.score().decided) == (2, 0)
    locked.ingest_scores(a=0.9, b=0.5)
    assert locked.score().decided == 1
    assert locked.read_decisions().select("case_id", "zone", "current").rows() == [
        ("a", "rule_out", False),
        ("b", "review", True),
        ("a", "rule_in", True),
    ]


def test_a_new_lock_opens_a_new_period(locked):
    locked.ingest_scores(a=0.1)
    first = locked.score().lock_id
    before = locked.read_decisions()
    locked.edit("npv = 0.98", "npv = 0.999")
    second = locked.lock()
    assert second.lock.thresholds.rule_out is None
    locked.ingest_scores(b=0.1)
    locked.score()
    assert locked.read_decisions().head(1).equals(before)
    assert locked.read_decisions().select("zone", "lock_id").rows() == [
        ("rule_out", first),
        ("review", second.lock_id),
    ]
    assert [period.cases for period in locked.monitor().endpoints[0].periods] == [1, 1]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("npv = 0.98", "npv = 0.9", "targets.npv: locked as 0.98, now 0.9"),
        ('column = "score"', 'column = "other"', "scorer.column"),
        ('# case_id = "Accession number"', 'score = "other"', "intake.cases.score"),
        ('"neg", "benign"', '"neg"', '"benign" was negative'),
    ],
)
def test_score_refuses_a_setting_that_differs_from_the_lock(locked, old, new, named):
    locked.ingest_scores(a=0.1)
    locked.edit(old, new)
    with pytest.raises(IntegrityError, match=named):
        locked.score()
    assert locked.read_decisions().is_empty()


def test_settings_that_decide_nothing_may_change(locked):
    locked.edit('"benign"]', '"benign", "B2"]')
    locked.edit("# date_order", "date_order")
    locked.edit('column = "score"', "maximum = 1.0")
    locked.ingest_scores(a=0.1)
    assert locked.score().rule_out == 1


def test_score_refuses_an_edited_lock(locked):
    locked.execute_sql(
        """UPDATE locks SET record = replace(record, '"threshold":0.2,', '"threshold":0.4,')"""
    )
    with pytest.raises(IntegrityError, match=r"locks: rows of event \d+ have been changed"):
        locked.score()


def test_a_patient_in_training_and_calibration_stops_the_lock(locked):
    locked.ingest_cases("t1,CAL7,2024-01-01,0.5", cohort="training")
    with pytest.raises(CaselockError, match=r"both the training and the calibration cohort: 1 \(CAL7\)"):
        locked.lock()


@pytest.mark.parametrize("saved_id", ["7", "7.0", "0007"])
def test_a_patient_id_that_lost_its_zeros_is_still_a_leak(locked, saved_id):
    locked.ingest_cases("t1,007,2024-01-01,0.5", cohort="training")
    locked.ingest_cases(f"a,{saved_id},2026-05-01,0.1", "b,70,2026-05-01,0.1")
    assert locked.score().development_patients == 1
    locked.ingest_cases(f"extra,{saved_id},2025-01-01,0.5", cohort="calibration")
    locked.ingest_labels(extra="benign")
    with pytest.raises(CaselockError, match="both the training and the calibration cohort: 1 "):
        locked.lock()


def test_a_development_patients_new_case_is_decided_but_not_counted(locked):
    locked.ingest_cases("t1,trained,2024-01-01,0.5", cohort="training")
    locked.ingest_cases("a,Cal7,2026-05-01,0.1", "b,trained,2026-05-01,0.1", "c,new,2026-05-01,0.1")
    assert locked.score().development_patients == 2
    locked.ingest_labels(a="malignant", b="benign", c="benign")
    period = locked.get_period()
    assert (period.performance[0].npv.count, period.performance[0].npv.total) == (1, 1)
    assert [miss.counted_as for miss in period.missed] == ["development_patient"]


def test_calibration_cases_without_an_outcome_are_not_negatives(lab):
    lab.ingest_cases(*(f"c{n},p{n},2025-01-01,{n / 1000}" for n in range(400)), cohort="calibration")
    with pytest.raises(CaselockError, match="has an outcome"):
        lab.lock()
    lab.ingest_labels(c0="benign", c399="malignant")
    lock = lab.lock().lock
    assert (lock.calibration.cases, lock.calibration.without_outcome, lock.thresholds.rule_out) == (
        2,
        398,
        None,
    )


def test_second_review_flags_negative_first_calls(tmp_path):
    lab = Lab(tmp_path / "study", "[endpoints.malignancy.second_review]")
    header = CASES + ",initial"
    rows = [(0.7, 1), (0.6, 1), (0.2, 1), *[(0.3, 0)] * 7]
    lab.ingest_cases(
        *(f"c{n},c{n},2025-01-01,{s},benign" for n, (s, _) in enumerate(rows)),
        header=header,
        cohort="calibration",
    )
    lab.ingest_labels(**{f"c{n}": label for n, (_, label) in enumerate(rows)})
    assert lab.lock().lock.second_review.second_review.threshold == 0.6

    calls = ["0.6,Benign", "0.9,0", "0.59,benign", "0.9,malignant", "0.9,", "0.9,unsure"]
    assert (
        lab.ingest_cases(
            *(f"n{n},n{n},2026-05-01,{call}" for n, call in enumerate(calls)), header=header
        ).quarantined
        == 1
    )
    lab.score()
    assert lab.read_decisions()["second_review"].to_list() == [True, True, False, False, False]
    lab.ingest_labels(n0=1, n1=0, n2=1, n3=1, n4=1)
    review = lab.get_period().performance[0].second_review
    assert (review.rescue_rate.estimate, review.burden.estimate, review.number_needed_to_review) == (
        0.5,
        2 / 3,
        2,
    )
