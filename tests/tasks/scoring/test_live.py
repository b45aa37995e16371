import csv
from datetime import UTC, datetime, timedelta

import numpy as np
import openpyxl
import polars as pl
import pytest

from caselock.errors import CaselockError, IntegrityError
from caselock.tasks.governance import control, export
from caselock.tasks.monitoring import snapshot
from tests.lab import CASES, format_now


def read_outbox(lab, name="worklist.csv"):
    with (lab.root / "outbox" / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def ingest_today(lab, **scores):
    return lab.ingest_cases(*(f"{case},p-{case},{format_now()},{score}" for case, score in scores.items()))


def repeat_value(prefix, number, value):
    return {f"{prefix}{n}": value for n in range(number)}


def test_silent_mode_releases_nothing_and_logs_each_look_as_an_unblinding(locked):
    locked.ingest_scores(a=0.9)
    locked.score()
    assert list((locked.root / "outbox").iterdir()) == []
    export.list_decisions(locked.study, by="statistician", reason="interim look")
    export.list_case_history(locked.study, "A")
    locked.monitor(identifiers=True)
    locked.monitor()
    assert locked.execute_sql("SELECT count(*), min(reason) FROM changes WHERE kind = 'unblinding'") == [
        (3, "interim look")
    ]
    locked.set_mode("live")
    assert read_outbox(locked) == []


def test_a_mode_needs_a_name_a_reason_and_for_live_a_lock(lab):
    with pytest.raises(CaselockError, match="a name and a reason"):
        control.set_mode(lab.study, "suspended", "someone", " ")
    with pytest.raises(CaselockError, match="needs a lock"):
        lab.set_mode("live")


def test_the_worklist(live):
    ingest_today(live, out=0.1, middle=0.5, done=0.5, high=0.9, **{"=cmd()": 0.9, "{=A1}": "bad"})
    live.ingest_scores(old=0.5)
    live.ingest_labels(done=0)
    live.score()
    assert [(row["list"], row["case_id"], row["overdue"]) for row in read_outbox(live)] == [
        ("rule_in", "high", "false"),
        ("rule_in", "'=cmd()", "false"),
        ("review", "old", "true"),
        ("review", "middle", "false"),
        ("quarantined", "{=A1}", ""),
    ]
    assert [row["case_id"] for row in read_outbox(live, "ruled-out.csv")] == ["out"]
    cells = openpyxl.load_workbook(live.root / "outbox" / "worklist.xlsx").active["B"]
    assert [(cell.value, cell.data_type) for cell in (cells[2], cells[5])] == [
        ("=cmd()", "s"),
        ("{=A1}", "s"),
    ]
    live.set_mode("silent")
    assert list((live.root / "outbox").iterdir()) == []


def test_cases_that_cannot_be_scored_are_on_the_worklist(locked):
    locked.set_mode("live")
    ingest_today(locked, a=0.1)
    locked.edit("npv = 0.98", "npv = 0.9")
    with pytest.raises(IntegrityError):
        locked.score()
    assert [(row["list"], row["case_id"]) for row in read_outbox(locked)] == [("not_scored", "a")]


def test_suspended_mode_sends_everything_to_review_and_recalls_recent_rule_outs(locked):
    locked.set_mode("live")
    ingest_today(locked, before=0.1)
    locked.score()
    locked.set_mode("suspended")
    ingest_today(locked, a=0.1, b=0.9)
    locked.score()
    assert locked.read_zones() == {"before": "rule_out", "a": "review", "b": "review"}
    assert [row["list"] for row in read_outbox(locked)] == ["review"] * 3
    assert read_outbox(locked, "ruled-out.csv") == []


def test_the_audit_sample_is_unmarked_unforeseeable_and_weighted(locked, tmp_path):
    twin = locked.copy(tmp_path / "twin")
    drawn = []
    for lab in (locked, twin):
        lab.edit("audit_rate = 0.1", "audit_rate = 0.25")
        lab.set_mode("live")
        lab.ingest_cases(*(f"o{n},p{n},2026-05-01,0.1" for n in range(800)), "r,r,2026-05-01,0.5")
        lab.score()
        drawn.append(set(lab.read_decisions().filter("audited")["case_id"]))
    assert drawn[0] != drawn[1]
    audited = drawn[0]
    assert 130 < len(audited) < 270
    assert set(locked.read_decisions()["audit_probability"]) == {0.25, None}

    rows = read_outbox(locked)
    assert {row["case_id"] for row in rows} == audited | {"r"}
    assert len({tuple(v for k, v in row.items() if not k.endswith("_id")) for row in rows}) == 1

    first, *others = sorted(audited)
    surfaced = min({f"o{n}" for n in range(800)} - audited)
    locked.ingest_labels(**dict.fromkeys(others, 0), **{first: 1, surfaced: 1}, r=1)
    period = locked.get_period()
    [seen] = period.performance
    assert (seen.npv.count, seen.npv.total, seen.sensitivity.estimate) == (len(others), len(audited), 1 / 5)
    assert sorted(miss.counted_as for miss in period.missed) == ["not_audited", "prospective"]
    assert (period.pending, period.zones[0].not_audited) == (0, 800 - len(audited))


def test_harm_suspends_the_zone_until_a_person_resumes_it(locked):
    locked.ingest_scores(**repeat_value("o", 30, 0.1))
    locked.score()
    locked.ingest_labels(**repeat_value("o", 6, "malignant"))
    locked.ingest_scores(next=0.1, high=0.9)
    assert locked.score().suspended_zones == ("rule_out",)
    assert (locked.read_zones()["next"], locked.read_zones()["high"]) == ("review", "rule_in")
    report = locked.monitor()
    assert (report.verdict, report.alarms[0].kind) == ("harmful", "harm")

    locked.ingest_labels(**repeat_value("o", 6, "benign"))
    locked.lock()
    locked.ingest_scores(relocked=0.1)
    locked.score()
    assert (locked.read_zones()["relocked"], locked.monitor().verdict) == ("review", "harmful")

    locked.resume(reason="labels were wrong")
    locked.ingest_scores(after=0.1)
    locked.score()
    assert (locked.read_zones()["after"], locked.monitor().verdict) == ("rule_out", "insufficient_evidence")
    with pytest.raises(CaselockError, match="no suspended"):
        locked.resume()


def test_a_resumed_zone_is_judged_afresh_and_can_be_suspended_again(locked):
    for prefix in "ab":
        locked.ingest_scores(**repeat_value(prefix, 8, 0.9))
        locked.score()
        locked.ingest_labels(**repeat_value(prefix, 8, "benign"))
        assert locked.monitor().endpoints[0].suspended_zones == ("rule_in",)
        locked.clear_zone(f"{prefix}-repaired", score=0.9, label=1)
        locked.resume("rule_in")
        assert locked.monitor().endpoints[0].suspended_zones == ()


def test_a_replay_gets_a_verdict_labelled_so_and_an_external_cohort_suspends_nothing(locked):
    locked.ingest_scores(**repeat_value("o", 250, 0.1), **repeat_value("i", 100, 0.9))
    locked.ingest_cases(*(f"x{n},x{n},2026-05-01,0.1" for n in range(9)), cohort="external")
    locked.ingest_labels(
        "2026-05-02", **repeat_value("o", 250, 0), **repeat_value("i", 100, 1), **repeat_value("x", 9, 1)
    )
    assert locked.score().suspended_zones == ()
    assert locked.monitor().verdict == "acceptable"
    assert [(test.basis, test.verdict) for test in locked.get_period().safety] == [
        ("replay", "acceptable"),
        ("external", "harmful"),
        ("replay", "acceptable"),
    ]


def test_cancers_reported_before_their_decision_still_count_against_the_zone(locked):
    locked.ingest_scores(**repeat_value("benign", 250, 0.1), **repeat_value("cancer", 30, 0.1))
    locked.ingest_labels(**repeat_value("cancer", 30, 1))
    assert locked.score().suspended_zones == ("rule_out",)
    locked.ingest_labels(**repeat_value("benign", 250, 0))
    assert locked.get_period().safety[0].basis == "mixed"


def test_a_withdrawn_patient_leaves_all_later_scoring_and_analysis(locked):
    locked.ingest_scores(a=0.1, b=0.1)
    locked.score()
    locked.ingest_labels(a=1)
    before = datetime.now(UTC)
    for patient in ("P-A", "cal0"):
        assert control.withdraw_patient(locked.study, patient, "research nurse", "consent withdrawn") == 1
    locked.ingest_cases("later,p-a,2026-06-01,0.1")
    assert locked.score().decided == 0
    assert list(locked.read_zones()) == ["b"]
    assert (locked.get_period().missed_positives, locked.get_period(as_of=before).missed_positives) == (0, 1)
    assert (locked.monitor().endpoints[0].withdrawn, locked.lock().lock.calibration.cases) == (1, 339)
    with pytest.raises(CaselockError, match="No stored case"):
        control.withdraw_patient(locked.study, "nobody", "research nurse", "consent withdrawn")


def test_drift_names_the_scanner_and_a_steady_feed_raises_nothing(locked):
    random = np.random.default_rng(0)
    calibration = [score for (score,) in locked.execute_sql("SELECT score FROM members")]

    def feed_scores(scanner, scores):
        rows = (
            f"{scanner}{n},{scanner}{n},{format_now()},{score},{scanner}" for n, score in enumerate(scores)
        )
        locked.ingest_cases(*rows, header=CASES + ",scanner")
        locked.score()
        return {(drift.watched, drift.group) for drift in locked.monitor().endpoints[0].drift}

    assert feed_scores("A", random.choice(calibration, 400)) == set()
    assert {("score", "scanner B"), ("rule-out share", None)} <= feed_scores(
        "B", random.uniform(0.3, 0.6, 100)
    )
    shifts = feed_scores("C", np.where(np.arange(100) % 2, random.choice(calibration, 100), 7))
    assert ("quarantine rate", "scanner C") in shifts
    assert not any(group == "scanner A" for _, group in shifts)


def test_alarms_for_a_quiet_feed_overdue_outcomes_and_amended_calibration(locked, monkeypatch):
    ingest_today(locked, a=0.1)
    locked.score()
    assert locked.monitor().alarms == ()
    locked.ingest_labels(c3="malignant")

    class Later(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.now(tz) + timedelta(days=15)

    monkeypatch.setattr(snapshot, "datetime", Later)
    assert [alarm.kind for alarm in locked.monitor().alarms] == ["quiet-feed", "calibration", "overdue"]


def test_subgroups_and_months_with_small_groups_merged(locked):
    sites = ["North"] * 15 + ["NORTH"] * 15 + ["South"] * 20 + ["East"] * 12 + ["Tiny clinic"] * 2
    rows = (f"s{n},s{n},2026-0{5 + n % 2}-01,0.1,{site}" for n, site in enumerate(sites))
    locked.ingest_cases(*rows, header=CASES + ",site")
    locked.score()
    locked.ingest_labels(**repeat_value("s", 64, 0) | {"s40": 1})
    slices = locked.get_period().performance[0].slices
    assert [(group.name, group.cases, group.missed_positives) for group in slices] == [
        ("North", 30, 0),
        ("South", 20, 1),
        ("smaller groups", 14, 0),
        ("2026-05", 32, 1),
        ("2026-06", 32, 0),
    ]


def test_a_cases_history(locked):
    for step in (
        lambda: locked.ingest_scores(a="x"),
        lambda: locked.ingest_scores(a=0.1),
        locked.score,
        lambda: locked.ingest_labels(a=1),
    ):
        step()
    entries = export.list_case_history(locked.study, " A ")
    assert [entry["what"] for entry in entries] == ["quarantine", "case", "release", "decision", "outcome"]
    assert (entries[1]["score"], entries[3]["zone"]) == (0.1, "rule_out")
    listed = export.list_cases(locked.study, start=datetime(2020, 1, 1, tzinfo=UTC))
    assert listed.select("case_id", "label", pl.col("counted_as").cast(str)).rows() == [
        ("a", True, "prospective")
    ]


def test_a_re_sent_case_leaves_the_ruled_out_list_at_once(live):
    ingest_today(live, a=0.1)
    live.score()
    assert len(read_outbox(live, "ruled-out.csv")) == 1
    ingest_today(live, a="bad")
    assert read_outbox(live, "ruled-out.csv") == []


def test_harm_that_shows_after_a_new_lock_suspends_the_zone_once(locked):
    locked.ingest_scores(**repeat_value("o", 9, 0.1))
    locked.score()
    locked.lock()
    locked.ingest_labels(**repeat_value("o", 9, 1))
    assert locked.score().suspended_zones == ("rule_out",)
    locked.clear_zone("repaired")
    locked.resume()
    assert (locked.score().suspended_zones, locked.monitor().endpoints[0].suspended_zones) == ((), ())


def test_a_recalled_case_stays_on_the_worklist(live):
    ingest_today(live, recent=0.1)
    live.ingest_scores(old=0.1)
    live.score()
    live.set_mode("suspended")
    live.set_mode("live")
    ingest_today(live, after=0.1)
    live.score()
    assert [row["case_id"] for row in read_outbox(live)] == ["recent"]
    assert [row["case_id"] for row in read_outbox(live, "ruled-out.csv")] == ["old", "after"]


def test_a_reused_accession_number_still_reaches_a_reader(locked):
    locked.set_mode("live")
    locked.ingest_labels("2020-01-01", again=0)
    ingest_today(locked, again=0.9, c5=0.9)
    locked.ingest_cases("x,x,2020-01-01,bad", cohort="calibration")
    locked.score()
    assert [(row["list"], row["case_id"]) for row in read_outbox(locked)] == [
        ("rule_in", "again"),
        ("quarantined", "c5"),
    ]
    assert locked.lock().lock.calibration.cases == 340
    control.withdraw_patient(locked.study, "p-c5", "research nurse", "consent withdrawn")
    assert len(read_outbox(locked)) == 1


def test_a_positive_first_call_is_never_released(locked):
    locked.edit("# [endpoints.malignancy.second_review]", "[endpoints.malignancy.second_review]")
    locked.edit("audit_rate = 0.1", "audit_rate = 0.000001")
    locked.lock()
    locked.set_mode("live")
    locked.ingest_cases(
        "seen,p,2026-05-01,0.1,malignant", "clear,q,2026-05-01,0.1,benign", header=CASES + ",initial"
    )
    locked.score()
    assert [(row["list"], row["case_id"]) for row in read_outbox(locked)] == [("review", "seen")]


def test_a_patients_cases_are_audited_together(locked):
    locked.set_mode("live")
    locked.ingest_cases(*(f"o{n},p{n // 4},2026-05-01,0.1" for n in range(800)))
    locked.score()
    assert set(locked.read_decisions().group_by("patient_id").agg(pl.sum("audited"))["audited"]) == {0, 4}


def test_overdue_outcomes_take_back_an_acceptable_verdict(locked):
    locked.ingest_scores(**repeat_value("a", 300, 0.1))
    ingest_today(locked, **repeat_value("b", 100, 0.1))
    locked.score()
    locked.ingest_labels(**repeat_value("a", 300, 0))
    assert locked.get_period().safety[0].verdict == "acceptable"
    locked.ingest_scores(**repeat_value("lost", 100, 0.1))
    locked.score()
    assert locked.get_period().safety[0].verdict == "insufficient_evidence"
    locked.ingest_labels(lost0="DCIS")
    assert "quarantined-outcome" in [alarm.kind for alarm in locked.monitor().alarms]
