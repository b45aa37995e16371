"""Every derived file must give the result that the ledger alone gives."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from caselock import Study
from caselock.storage import derived_files, derived_results
from caselock.storage.id_index import CASE_NUMBER, read_id_index
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import STANDING_OUTCOMES, get_last_event, read_standing_outcomes
from caselock.tasks.monitoring import report, stopping_rule
from caselock.tasks.monitoring.endpoint_cache import Detail
from caselock.tasks.monitoring.snapshot import take_snapshot
from caselock.tasks.scoring import worklist
from tests.lab import format_now

SIGNATURE = {"by": "clinical lead", "reason": "as agreed"}


@pytest.fixture(autouse=True)
def _store_for_any_size(monkeypatch):
    monkeypatch.setattr(derived_files, "MIN_CASE_COUNT", 0)


@pytest.fixture(scope="module")
def _live_once(_locked_once, tmp_path_factory):
    lab = _locked_once.copy(tmp_path_factory.mktemp("derived") / "study")
    lab.edit("audit_rate = 0.1", "audit_rate = 1")
    lab.set_mode("live")
    scores = [0.1] * 250 + [0.5] * 10 + [0.9] * 10
    lab.ingest_cases(*(f"S-{n},P{n % 265},{format_now()},{score}" for n, score in enumerate(scores)))
    lab.score()
    lab.ingest_labels(**{f"S-{n}": int(score > 0.5) for n, score in enumerate(scores) if n >= 9})
    return lab


@pytest.fixture
def live(_live_once, tmp_path):
    """A live study in which the rule-outs S-0 to S-8 have no outcome."""
    return _live_once.copy(tmp_path / "study")


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(name) or function(*a, **k))
    return calls


def build_report(lab, time, detail=Detail.SUMMARY, as_of=None, is_cached=True):
    with pytest.MonkeyPatch.context() as patch, lab.study.workspace.ledger(read_only=True) as ledger:
        patch.setattr(derived_files, "MIN_CASE_COUNT", 0 if is_cached else 10**9)
        moment = replace(take_snapshot(lab.study, ledger, as_of), time=time)
        return report.build_monitoring(ledger, moment, detail=detail)


def assert_report_is_uncached(lab, time=None, **options):
    time = time or datetime.now(UTC)
    cached = build_report(lab, time, **options)
    assert cached == build_report(lab, time, is_cached=False, **options)
    return cached


def assert_outcomes_match_sql(lab):
    """The reference joins by the text of the ids."""
    with lab.study.workspace.ledger(read_only=True) as ledger:
        until = get_last_event(ledger)
        expected = ledger.query(
            f"""SELECT min(key), outcome_event, first_known_at, label FROM ({STANDING_OUTCOMES})
                JOIN cases USING (match_id) GROUP BY match_id, 2, 3, 4 ORDER BY 1""",
            endpoint="malignancy",
            until=until,
        )
        standing = read_standing_outcomes(ledger, "malignancy", until, [])
        assert standing.sort(CASE_NUMBER).rows() == expected.rows()
        patients = ledger.query(
            "SELECT min(key) OVER (PARTITION BY upper(patient_id)) FROM cases ORDER BY key"
        )
        assert read_id_index(ledger).cases["patient"].to_list() == patients.to_series().to_list()


def test_the_figures_follow_every_kind_of_change(live):
    study, start = Study.open(live.root), datetime.now(UTC)
    earlier_report = assert_report_is_uncached(live, start, as_of=start)
    steps = [
        lambda: live.ingest_labels(**{"S-0": 1, "S-20": 1, "S-21": "unreadable", "S-900": 1, "901": 1}),
        lambda: live.ingest_cases(*(f"S-{n},p1,{format_now()},0.9" for n in (1, 900, 901))),
        live.score,
        lambda: study.merge_patients("P2", "P30", **SIGNATURE),
        lambda: study.withdraw("P31", **SIGNATURE),
        lambda: study.erase("P0", **SIGNATURE),
        lambda: live.edit("overdue_days = 14", "overdue_days = 0.000001"),
    ]
    reports = []
    for step in steps:
        step()
        reports.append(assert_report_is_uncached(live))
        assert_outcomes_match_sql(live)
        if step is live.score:
            assert assert_report_is_uncached(live, start, as_of=start) == earlier_report
    assert [report.missed_positives for report in reports] == [2] * len(steps)
    unmatched = [a.message for report in reports[:2] for a in report.alarms if a.kind == "unmatched-outcome"]
    assert ["0 resemble" in unmatched[0], "1 resemble" in unmatched[1]] == [True, True]
    assert reports[-1].endpoints[0].periods[0].overdue > 0


def test_a_stored_report_serves_every_detail_until_time_changes_a_figure(live, monkeypatch):
    monkeypatch.setattr(derived_results, "MAX_AGE", timedelta(days=1000))
    live.ingest_scores(waiting=0.5)
    start, calls = datetime.now(UTC), count_calls(monkeypatch, report, "monitor_endpoint")
    build_report(live, start, Detail.TIMELINE)
    for detail in Detail:
        assert_report_is_uncached(live, start + timedelta(minutes=15), detail=detail)
    assert len(calls) == 1 + len(Detail)  # the uncached ones

    with live.study.workspace.ledger(read_only=True) as ledger:
        moment = take_snapshot(live.study, ledger, None)
        report.build_monitoring(ledger, replace(moment, time=start - timedelta(seconds=1)))
    assert len(calls) == 2 + len(Detail)  # the clock has gone back
    # Each second time is just after a threshold, and the one before it has stored a result just before.
    waiting_days = live.study.settings.monitoring.waiting_hours / 24
    for days in (waiting_days, 14):
        before = assert_report_is_uncached(live, start + timedelta(days, hours=-2))
        assert assert_report_is_uncached(live, start + timedelta(days, hours=2)).endpoints != before.endpoints


def test_a_stored_acceptable_verdict_lapses(live, monkeypatch):
    monkeypatch.setattr(derived_results, "MAX_AGE", timedelta(days=1000))
    live.ingest_labels(**{f"S-{n}": 0 for n in range(9)})
    times = [datetime.now(UTC) + timedelta(days) for days in (89, 91)]
    verdicts = [build_report(live, time).endpoints[0].periods[0].safety[0].verdict for time in times]
    assert verdicts == ["acceptable", "insufficient_evidence"]


def test_a_damaged_or_foreign_file_is_ignored_and_harm_suspends_at_once(live, tmp_path, monkeypatch):
    other = live.copy(tmp_path / "other")
    for lab, case_ids in ((live, "ab"), (other, "ba")):
        lab.ingest_cases(*(f"{case},{case},{format_now()},0.5" for case in case_ids))
        lab.ingest_labels(a=int(lab is live))
    calls = count_calls(monkeypatch, stopping_rule, "read_counted_decisions")
    for lab in (live, other):
        lab.score()
        assert_report_is_uncached(lab)
    assert len(calls) == 2  # before its decisions, scoring reuses the check of the outcome file

    files = list((live.root / "cache" / "ledger").iterdir())
    assert {"endpoints", "id-index-1", "outbox", "stopping-rule-malignancy"} <= {path.name for path in files}
    for replace_content in (
        lambda path: (other.root / path.relative_to(live.root)).read_bytes(),
        lambda path: path.read_bytes()[:-4] + bytes(4),
    ):
        for path in files:
            path.write_bytes(replace_content(path))
        assert_outcomes_match_sql(live)
        assert_report_is_uncached(live)
    live.ingest_labels(**{f"S-{n}": 1 for n in range(30)})
    assert live.execute_sql("SELECT value FROM changes WHERE kind = 'suspend'") == [("rule_out",)]

    Study.open(live.root).erase("P0", **SIGNATURE)
    assert not (live.root / "cache" / "ledger" / "endpoints").exists()


def test_the_outbox_is_rewritten_only_if_a_list_or_an_overdue_flag_would_change(live, monkeypatch):
    monkeypatch.setattr(derived_results, "MAX_AGE", timedelta(days=1000))
    path, calls = live.root / "outbox" / "worklist.csv", count_calls(monkeypatch, worklist, "_write_lists")

    def refresh_outbox():
        with live.study.workspace.ledger() as ledger:
            worklist.refresh_outbox(live.study, ledger)
        return path.read_text(), len(calls)

    content, _ = refresh_outbox()
    assert refresh_outbox() == (content, 1)
    path.write_text(content.replace("S-1", "S-X"))
    assert refresh_outbox() == (content, 2)
    monkeypatch.setattr(Ledger, "get_current_time", lambda _: datetime.now(UTC) + timedelta(days=15))
    assert refresh_outbox() == (content.replace("false", "true"), 3)
