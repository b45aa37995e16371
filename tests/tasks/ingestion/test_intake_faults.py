"""Truncated files, reused case ids and unmatched outcomes, in live mode."""

import csv
import io
import os
import time
import zipfile
from datetime import datetime, timedelta

import openpyxl
import polars as pl
import pytest

from caselock.errors import FileError
from caselock.storage.clock import read_uptime
from caselock.storage.engine import Database
from caselock.storage.id_index import read_id_index
from caselock.tasks.governance import control, export
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.ingest_cases import ingest_cases
from caselock.tasks.ingestion import archive, inbox
from caselock.tasks.ingestion.alarms import find_intake_alarms
from caselock.tasks.ingestion.outcomes import dismiss_outcomes
from caselock.tasks.ingestion.withheld import list_withheld_cases
from caselock.tasks.monitoring.snapshot import take_snapshot
from tests.lab import CASES, OUTCOMES

HEADER = "case_id,patient_id,name,accessioned_at,score\n"
CONTENT = HEADER + "".join(
    f'{case},p-{case},"MARKER, Jane",2026-05-01,{score}\n'
    for case, score in {"B-10": "0.01", "B-11": "0.97", "B-12": "0.02"}.items()
)
ZONES = {"B-10": "rule_out", "B-11": "rule_in", "B-12": "rule_out"}
INTAKE_ALARMS = {"incomplete-file", "reused-id", "unmatched-outcome", "quarantined-outcome", "rejected-file"}


@pytest.fixture
def live(live, monkeypatch):
    monkeypatch.setattr(inbox, "_wait_until_settled", lambda *_: None)
    return live


def run_inbox(lab):
    summary = inbox.ingest_inbox(lab.study)
    lab.score()
    return summary


def read_outbox(lab, name, column="case_id"):
    with (lab.root / "outbox" / name).open(encoding="utf-8-sig") as file:
        return sorted(row[column] for row in csv.DictReader(file))


def get_alarm_kinds(lab):
    return {alarm.kind for alarm in lab.monitor().alarms} & INTAKE_ALARMS


def split_after(marker, content=CONTENT):
    index = content.index(marker) + len(marker)
    return content[:index], content[index:]


def set_age(path, age_s):
    os.utime(path, (time.time() - age_s,) * 2)


def find_marked_files(lab):
    return [path for path in lab.root.rglob("*") if path.is_file() and b"MARKER" in path.read_bytes()]


def test_an_open_file_is_not_read_even_if_it_ends_with_a_complete_row(live):
    start, remainder = split_after("0.01\n")
    path = live.root / "inbox" / "cases.csv"
    with path.open("w") as file:
        print(start, end="", file=file, flush=True)
        set_age(path, 86_400)
        assert (run_inbox(live).incomplete_files, get_alarm_kinds(live)) == (1, {"incomplete-file"})
        with pytest.raises(FileError, match="open for writing"):
            ingest_cases(live.study, path)
        assert live.read_zones() == {}
        file.write(remainder)
    run_inbox(live)
    assert (live.read_zones(), get_alarm_kinds(live), find_marked_files(live)) == (ZONES, set(), [])


def test_a_visibly_truncated_file_waits_for_its_remainder(live):
    start, remainder = split_after('B-11,"MARKER, Jane",2026-05-01,0')
    (path := live.root / "inbox" / "cases.csv").write_text(start)
    assert (run_inbox(live).incomplete_files, live.read_zones()) == (1, {})
    path.write_text(start + remainder)
    run_inbox(live)
    assert live.read_zones() == ZONES


@pytest.mark.parametrize(
    ("marker", "keeps_descriptor"),
    [
        ('B-11,"MARKER, Jane",2026-05-01,0', True),
        ('B-11,"MARKER, Jane",2026-05-01,0', False),
        ("0.01\nB-1", False),
        ("0.01\n", True),
        ("0.01\n", False),
    ],
)
def test_bytes_that_arrive_after_archiving_complete_the_file(live, monkeypatch, marker, keeps_descriptor):
    monkeypatch.setattr(inbox, "find_open_files", lambda _: set())  # as for a sender on another machine
    monkeypatch.setattr("caselock.intake.table.find_open_files", lambda _: set())
    start, remainder = split_after(marker)
    path = live.root / "inbox" / "cases.csv"
    with path.open("w") as file:
        print(start, end="", file=file, flush=True)
        set_age(path, 3600)
        assert run_inbox(live).files == 1
        if not start.endswith("\n"):
            assert (read_outbox(live, "ruled-out.csv"), get_alarm_kinds(live)) == ([], {"incomplete-file"})
        (file.write if keeps_descriptor else path.write_text)(remainder)
    run_inbox(live)
    assert (live.read_zones(), read_outbox(live, "ruled-out.csv")) == (ZONES, ["B-10", "B-12"])
    assert (get_alarm_kinds(live), find_marked_files(live), run_inbox(live).files) == (set(), [], 0)


def test_a_complete_file_without_a_final_line_break_is_ingested_at_once(live):
    (live.root / "inbox" / "cases.csv").write_text(CONTENT.strip())
    assert (run_inbox(live).accepted, live.read_zones()) == (3, ZONES)
    assert (read_outbox(live, "ruled-out.csv"), get_alarm_kinds(live)) == (["B-10", "B-12"], set())


@pytest.mark.parametrize(
    ("header", "rows", "released"),
    [
        (CASES, ["a,p,2026-05-01,0.01"], ["a"]),
        (CASES, ["a,p,2026-05-01,0.0123456789012", "b,q,2026-05-01,0.19999999"], ["a", "b"]),
        (CASES, ["a,p,2026-05-01,0.01", "b,q,2026-05-01,1"], ["a"]),
        (CASES, [*(f"{case},p,2026-05-01,0.512" for case in "abc"), "d,q,2026-05-01,0.0"], []),
        (f"{CASES},site", ["a,p,2026-05-01,0.01,North"], ["a"]),
        ("case_id,patient_id,score,accessioned_at", ["a,p,0.01,3/31/2026", "b,q,0.01,4/1/2026"], ["a", "b"]),
        ("case_id,score,accessioned_at,patient_id", ["a,0.01,2026-05-01,P-1"], []),
    ],
)
def test_an_unterminated_last_row_is_withheld_only_if_lost_characters_could_matter(
    live, header, rows, released
):
    (path := live.write_file()).write_text("\n".join([header, *rows]))
    assert ingest_cases(live.study, path).accepted == len(rows)
    live.score()
    assert read_outbox(live, "ruled-out.csv") == released


def test_a_last_score_that_may_exceed_the_threshold_is_withheld_until_it_is_confirmed(live):
    content = CONTENT.replace("0.02", "0.2")
    (path := live.root / "inbox" / "cases.csv").write_text(content.strip())
    assert (run_inbox(live).accepted, live.read_zones()) == (3, ZONES)
    assert read_outbox(live, "ruled-out.csv") == ["B-10"]
    assert (read_outbox(live, "worklist.csv"), get_alarm_kinds(live)) == (
        ["B-11", "B-12"],
        {"incomplete-file"},
    )
    path.write_text(content)
    run_inbox(live)
    assert (read_outbox(live, "ruled-out.csv"), get_alarm_kinds(live)) == (["B-10", "B-12"], set())
    assert build_audit(live.study).ok


@pytest.mark.skipif(read_uptime() is None, reason="needs the time since boot")
def test_a_run_under_a_fast_clock_neither_expires_nor_reorders_the_spool(live, monkeypatch):
    class FastDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=365)

    (live.root / "inbox" / "first.csv").write_text(CONTENT)
    run_inbox(live)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "datetime", FastDatetime)
        (live.root / "inbox" / "second.csv").write_text(CONTENT)
        run_inbox(live)
    (live.root / "inbox" / "third.csv").write_text(CONTENT)
    run_inbox(live)
    names = [receipt.inbox_name for receipt in archive.load_receipts(live.study.workspace)]
    assert names == ["first.csv", "second.csv", "third.csv"]


def test_a_workbook_is_archived_without_its_undeclared_columns(live):
    workbook = openpyxl.Workbook()
    for row in csv.reader(CONTENT.splitlines()):
        workbook.active.append(row)
    workbook.save(buffer := io.BytesIO())
    (path := live.root / "inbox" / "cases.xlsx").write_bytes(buffer.getvalue()[:2000])
    assert run_inbox(live).incomplete_files == 1
    path.write_bytes(buffer.getvalue())
    run_inbox(live)
    [copy] = live.root.glob("archive/processed/*/*")
    assert copy.read_text().splitlines()[:2] == [CASES, "B-10,p-B-10,2026-05-01,0.01"]
    assert not any(zipfile.is_zipfile(path) for path in live.root.glob("spool/*"))


def test_a_malformed_row_leaks_no_undeclared_cell_and_a_linked_original_is_untouched(live, tmp_path):
    content = CONTENT + "B-13,p,MARKER, MARKER,2026-05-01,0.1\n"
    (original := tmp_path / "original.csv").write_text(content)
    (live.root / "inbox" / "cases.csv").hardlink_to(original)
    assert run_inbox(live).quarantined == 1
    assert live.quarantine().select("case_id", "code").rows() == [("B-13", "malformed-row")]
    assert "MARKER" not in live.quarantine().write_csv()
    assert (find_marked_files(live), original.read_text()) == ([], content)


@pytest.mark.parametrize(("cohort", "score"), [(None, 0.02), ("prospective", 0.02), (None, "high")])
def test_two_patients_under_one_case_id_both_stay_on_the_worklist(live, cohort, score):
    first = "a,first,2026-05-01,0.01"
    live.ingest_cases(first)
    live.score()
    assert live.ingest_cases(f"a,second,2026-05-02,{score}", cohort=cohort).quarantined == 1
    live.ingest_cases(first, "z,other,2026-05-02,0.01")  # a cumulative export
    assert live.ingest_labels(a="benign").quarantined == 1
    live.score()
    assert read_outbox(live, "worklist.csv", "patient_id") == ["first", "second"]
    assert read_outbox(live, "ruled-out.csv") == ["z"]
    assert get_alarm_kinds(live) == {"reused-id", "quarantined-outcome"}


def test_resending_one_of_two_conflicting_patients_leaves_the_other_in_quarantine(live):
    live.ingest_cases("a,first,2026-05-01,0.01", "a,second,2026-05-01,0.02")
    live.ingest_cases("a,first,2026-05-01,0.01")
    live.score()
    assert read_outbox(live, "worklist.csv", "patient_id") == ["first", "second"]
    assert live.ingest_cases("b,second,2026-05-01,0.02").released == 1
    live.score()
    assert (read_outbox(live, "ruled-out.csv"), get_alarm_kinds(live)) == (["a", "b"], set())


def test_a_mistyped_patient_id_can_be_corrected(live, cli):
    live.ingest_cases("a,typo,2026-05-01,0.01")
    path = live.write_file(CASES, "a,patient,2026-05-01,0.01")
    assert ingest_cases(live.study, path).quarantined == 1
    assert cli("-w", live.root, "ingest", "cases", path, "--correct-patient-ids", "--json")["released"] == 1
    live.score()
    assert (read_outbox(live, "ruled-out.csv", "patient_id"), get_alarm_kinds(live)) == (["patient"], set())


def test_a_positive_outcome_that_lost_its_zeros_recalls_the_likely_case(live, cli, tmp_path):
    live.ingest_scores(**{"000123": 0.01, "000124": 0.01})
    live.score()
    assert live.ingest_labels(**{"123": "malignant", "124": "benign"}).unmatched_outcomes == 2
    assert (read_outbox(live, "worklist.csv"), read_outbox(live, "ruled-out.csv")) == (["000123"], ["000124"])
    assert (get_alarm_kinds(live), live.get_period().missed_positives) == ({"unmatched-outcome"}, 0)
    cli("-w", live.root, "export", "unmatched", tmp_path / "unmatched.csv")
    rows = pl.read_csv(tmp_path / "unmatched.csv", infer_schema=False)
    assert rows.select("case_id", "likely_matches").rows() == [
        ("123", "000123; c123"),
        ("124", "000124; c124"),
    ]
    live.ingest_labels(**{"000123": "malignant"})
    cli(
        "-w",
        live.root,
        "dismiss-outcomes",
        rows["outcome_id"][1],
        "--by",
        "data manager",
        "--reason",
        "other study",
    )
    assert (get_alarm_kinds(live), live.get_period().missed_positives, live.verify().ok) == (set(), 1, True)


def test_a_quarantined_outcome_in_scientific_notation_recalls_the_likely_case(live):
    live.ingest_scores(**{"123456789012": 0.01, "223456789012": 0.01})
    live.score()
    live.ingest_outcomes("1.23457E+11,malignancy,malignant,2026-05-02", header=OUTCOMES)
    assert export.list_unmatched(live.study)["likely_matches"].to_list() == ["123456789012"]
    assert read_outbox(live, "ruled-out.csv") == ["223456789012"]
    control.dismiss_quarantined_rows(live.study, [1], "data manager", "another study")
    assert len(read_outbox(live, "ruled-out.csv")) == 2


def test_the_alarm_for_an_early_outcome_clears_when_its_case_arrives(live):
    live.ingest_labels(a="benign", b="benign")
    live.ingest_scores(a=0.5)
    assert export.list_unmatched(live.study)["case_id"].to_list() == ["b"]
    assert (dismiss_outcomes(live.study, None, "data manager", "another study"), get_alarm_kinds(live)) == (
        1,
        set(),
    )


def test_a_study_without_faults_costs_one_query_for_each_check(locked, monkeypatch):
    study, queries, run_statements = locked.study, [], Database._run_statements

    def record_query(database, sql, *arguments):
        if "duckdb_tables()" not in sql:  # the tables' sizes are cached
            queries.append(sql)
        return run_statements(database, sql, *arguments)

    with study.workspace.ledger(read_only=True) as ledger:
        moment = take_snapshot(study, ledger, None)
        read_id_index(ledger)  # every reader of the ledger shares it
        monkeypatch.setattr(Database, "_run_statements", record_query)
        assert (list_withheld_cases(study, ledger).height, len(queries)) == (0, 1)
        # The alarms are as of an event, so they also look up that event's last case.
        assert (list(find_intake_alarms(ledger, moment)), len(queries)) == ([], 3)
