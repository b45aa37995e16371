"""Merged patient ids and cancelled orders."""

from datetime import UTC, datetime

import polars as pl
import pytest

from caselock import Study
from caselock.errors import CaselockError
from caselock.storage.merges import read_merges
from caselock.tasks.governance import export
from caselock.tasks.ingestion.identifiers import UnknownIdError
from tests.lab import format_now
from tests.tasks.ingestion.test_partial_rows import assert_reconciled
from tests.tasks.scoring.test_live import read_outbox

SIGNATURE = {"by": "data manager", "reason": "the laboratory system says so"}
OPTIONS = ("--by", "data manager", "--reason", "the laboratory system says so", "--json")


def list_outbox_ids(lab):
    return [[row["case_id"] for row in read_outbox(lab, name)] for name in ("ruled-out.csv", "worklist.csv")]


def test_statistics_count_merged_ids_once_from_the_merge_on(locked, cli):
    locked.edit("audit_rate = 0.1", "audit_rate = 0.5")
    locked.set_mode("live")
    locked.ingest_cases(*(f"a{n},p{n},{format_now()},0.1" for n in range(12)))
    locked.score()
    before = datetime.now(UTC)
    assert cli("-w", locked.root, "merge-patients", "p1", "P0", *OPTIONS)["cases"] == 2
    study = Study.open(locked.root)
    for old, new in [("p0", "new"), ("p2", "p1"), ("new", "p2"), ("p3", "p4"), ("p4", "cal0")]:
        study.merge_patients(old, new, **SIGNATURE)
    with study.workspace.ledger(read_only=True) as ledger:
        assert read_merges(ledger).surviving_ids == dict.fromkeys(["P0", "P1", "P2"], "NEW") | {
            "P3": "CAL0",
            "P4": "CAL0",
        }
    period, earlier = locked.get_period(), locked.get_period(as_of=before)
    assert (period.safety[0].patients, period.development_patients) == (8, 2)
    assert (earlier.safety[0].patients, earlier.development_patients) == (12, 0)

    batch = locked.ingest_cases("a0,0.1,p2", "a1,0.1,new", header="case_id,score,patient_id")
    assert (batch.repeated, locked.ingest_cases(f"b,p3,{format_now()},0.1").accepted) == (2, 1)
    scoring = locked.score()
    assert (scoring.decided, scoring.development_patients) == (1, 1)
    assert study.withdraw("p1", **SIGNATURE).to_dict()["cases"] == 3
    study.merge_patients("p5", "p0", **SIGNATURE)
    assert sorted(locked.read_zones()) == sorted(["a3", "a4", "b", *(f"a{n}" for n in range(6, 12))])
    assert assert_reconciled(locked).deviations["Patients withdrawn"] == 1


def test_a_merge_resolves_a_row_that_was_quarantined_for_its_patient(locked):
    locked.ingest_cases("a,old,2026-05-01,0.1")
    assert locked.ingest_cases("a,new,2026-05-01,0.1").quarantined == 1
    Study.open(locked.root).merge_patients("old", "new", **SIGNATURE)
    assert locked.ingest_cases("a,new,2026-05-01,0.1").released == 1
    locked.score()
    assert locked.read_decisions().select("patient_id", "zone").rows() == [("NEW", "rule_out")]


def test_a_merge_of_a_training_and_a_calibration_patient_raises_an_alarm_and_prevents_a_lock(locked):
    def list_alarm_messages(**options):
        return [alarm.message for alarm in locked.monitor(**options).alarms if alarm.kind == "calibration"]

    study = Study.open(locked.root)
    locked.ingest_cases("t,trained,2025-01-01,0.5", cohort="training")
    study.merge_patients("cal1", "cal2", **SIGNATURE)
    before_merge = datetime.now(UTC)
    study.merge_patients("trained", "cal7", **SIGNATURE)
    [message] = list_alarm_messages()
    assert "1 patient" in message
    assert list_alarm_messages(as_of=before_merge) == []
    with pytest.raises(CaselockError, match="both the training and the calibration cohort: 1"):
        locked.lock()


def test_unknown_or_blank_arguments_record_nothing(locked):
    study, head = Study.open(locked.root), locked.verify().head
    with pytest.raises(UnknownIdError, match="either"):
        study.merge_patients("x", "y", **SIGNATURE)
    with pytest.raises(UnknownIdError, match="number 2"):
        study.cancel_case(["c1", "x"], **SIGNATURE)
    with pytest.raises(CaselockError, match="patient_id must have"):
        study.merge_patients("cal1", " ", **SIGNATURE)
    with pytest.raises(CaselockError, match="a name and a reason"):
        study.cancel_case("c1", by=" ", reason="none")
    assert locked.verify().head == head


def test_a_cancelled_case_leaves_every_list_and_its_miss_still_counts(live, cli):
    live.ingest_scores(missed=0.1, released=0.1, review=0.5)
    live.score()
    live.ingest_scores(undecided=0.1, invalid=7)
    live.ingest_cases("early,0.1", header="case_id,score")
    case_ids = ["missed", "released", "review", "undecided", "invalid", "EARLY"]
    assert cli("-w", live.root, "cancel-case", *case_ids, *OPTIONS)["cancelled"] == 6
    assert Study.open(live.root).cancel_case("review", **SIGNATURE).to_dict()["cancelled"] == 0
    assert "Cancelled, and so not decided: 1 case" in live.ingest_scores(review=0.1).notes[0]
    live.ingest_labels(missed="malignant")
    assert (live.score().decided, list_outbox_ids(live)) == (0, [[], []])
    assert export.list_waiting_cases(live.study).is_empty()
    [endpoint] = assert_reconciled(live).endpoints
    [period] = endpoint.periods
    assert (endpoint.cancelled, endpoint.waiting, period.pending, period.missed_positives) == (3, 0, 0, 1)
    assert period.safety[0].patients == 1

    assert cli("-w", live.root, "reinstate-case", "released", "undecided", *OPTIONS)["reinstated"] == 2
    live.ingest_scores(undecided=0.1)
    live.score()
    assert list_outbox_ids(live) == [["undecided"], ["released"]]
    history = pl.Series([entry["what"] for entry in export.list_case_history(live.study, "released")])
    assert (history == "cancellation").sum() == 2
    assert_reconciled(live)
