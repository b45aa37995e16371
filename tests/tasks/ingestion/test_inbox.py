import pytest

from caselock.intake import table
from caselock.tasks.ingestion import inbox
from tests.lab import CASES, OUTCOMES


@pytest.fixture(autouse=True)
def _disable_settling(locked):
    locked.edit("[intake]", "[intake]\nsettle_seconds = 0")


def write_inbox_file(lab, name, *lines):
    path = lab.root / "inbox" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines))
    return path


def test_files_are_classified_by_their_columns_and_all_are_archived(locked):
    write_inbox_file(locked, "a.csv", OUTCOMES, "a,malignancy,1,2026-05-02")
    write_inbox_file(locked, "lab/a.csv", CASES, "a,p,2026-05-01,0.1", "b,p,2026-05-01,x")
    write_inbox_file(locked, "both.csv", CASES + ",label,reported_at", "c,p,2026-05-01,0.1,0,2026-05-02")
    write_inbox_file(locked, "wrong.csv", "case_id,patient_id,accessioned_at,prob")
    write_inbox_file(locked, "notes.docx", "hello")
    untouched = [write_inbox_file(locked, name, "x") for name in ("~$a.xlsx", ".hidden", "b.csv.part")]

    summary = inbox.ingest_inbox(locked.study)
    assert (summary.files, summary.rejected_files, summary.accepted, summary.quarantined) == (5, 2, 4, 1)
    assert sorted(path for path in (locked.root / "inbox").rglob("*") if path.is_file()) == sorted(untouched)
    assert len(list(locked.root.glob("archive/*/*/*"))) == 5
    assert any("no column score" in path.read_text() for path in locked.root.glob("archive/rejected/*.txt"))
    assert locked.monitor().rejected_files == 2
    assert locked.verify().ok


def test_a_file_that_is_still_growing_is_left_alone(locked, monkeypatch):
    path = write_inbox_file(locked, "a.csv", CASES, "a,p,2026-05-01,0.")
    monkeypatch.setattr(inbox.time, "sleep", lambda _: path.write_text(path.read_text() + "9"))
    summary = inbox.ingest_inbox(locked.study)
    assert (summary.files, summary.still_being_written, path.exists()) == (0, 1, True)


@pytest.mark.parametrize("dated", ["report date", "reported_at"])
def test_unreadable_outcome_columns_reject_the_file_and_raise_an_alarm(locked, dated):
    write_inbox_file(locked, "both.csv", f"{CASES},label,{dated}", "c,p,2026-05-01,0.1,malignant,03/04/2026")
    summary = inbox.ingest_inbox(locked.study)
    assert (summary.accepted, summary.rejected_files) == (1, 1)
    [reason] = locked.root.glob("archive/rejected/*.txt")
    assert reason.read_text().startswith("Its cases were taken, but not its outcomes.")
    assert [alarm.kind for alarm in locked.monitor().alarms] == ["rejected-file"]


def test_a_file_that_breaks_the_reader_does_not_stop_the_files_behind_it(locked, monkeypatch):
    monkeypatch.setitem(table.READERS, ".tsv", lambda *_: 1 / 0)
    write_inbox_file(locked, "a.tsv", "x")
    write_inbox_file(locked, "b.csv", CASES, "b,p,2026-05-01,0.1")
    summary = inbox.ingest_inbox(locked.study)
    assert (summary.rejected_files, summary.accepted) == (1, 1)
