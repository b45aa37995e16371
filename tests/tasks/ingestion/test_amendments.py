"""What a later file, or a later setting, does to what is already stored."""

import pytest

from caselock.errors import CaselockError
from caselock.tasks import decide
from caselock.tasks.governance import control
from caselock.tasks.governance.audit import build_audit
from caselock.tasks.ingestion.outcomes import ingest_outcomes
from caselock.tasks.monitoring.status import read_status
from tests.lab import CASES, OUTCOMES, format_now
from tests.tasks.scoring.test_live import ingest_today, read_outbox, repeat_value

BENIGN, AMENDED = "a,malignancy,benign,2026-05-02", "a,malignancy,malignant,2026-05-09"
ER = '[endpoints.er]\nscorer = { kind = "imported", column = "er" }\ntargets = { npv = 0.9 }\n'
V2 = CASES.replace("score", "v2")


def get_counts(batch):
    return batch.accepted, batch.repeated, batch.quarantined


@pytest.fixture
def ruled_out(locked):
    locked.ingest_scores(a=0.1)
    locked.score()
    return locked


def test_a_cumulative_export_amends_the_report_that_it_repeats(ruled_out):
    ruled_out.ingest_outcomes(BENIGN)
    assert get_counts(ruled_out.ingest_outcomes(AMENDED, BENIGN)) == (1, 1, 0)
    assert get_counts(ruled_out.ingest_outcomes(BENIGN, AMENDED)) == (0, 2, 0)
    assert ruled_out.get_period().missed_positives == 1


def test_two_new_reports_that_disagree_are_quarantined_until_one_is_sent_by_itself(ruled_out):
    file = ruled_out.write_file(OUTCOMES, BENIGN, AMENDED)
    assert get_counts(ingest_outcomes(ruled_out.study, file)) == (0, 0, 2)
    assert get_counts(ingest_outcomes(ruled_out.study, file)) == (0, 2, 0)
    assert ruled_out.ingest_outcomes(AMENDED).released == 2
    assert get_counts(ruled_out.ingest_outcomes(AMENDED, BENIGN)) == (0, 2, 0)
    report = build_audit(ruled_out.study)
    assert (report.ok, report.missed_positives, report.amendments.outcomes_to_negative) == (True, 1, 0)


@pytest.mark.parametrize("dismissed", [False, True])
def test_the_next_export_does_not_undo_the_report_that_was_chosen(ruled_out, dismissed):
    cancer, later = "a,malignancy,malignant,2026-05-02", "a,malignancy,benign,2026-05-04"
    assert get_counts(ruled_out.ingest_outcomes(cancer, later)) == (0, 0, 2)
    ruled_out.ingest_outcomes(cancer)
    if dismissed:
        control.dismiss_quarantined_rows(ruled_out.study, [2], "data manager", "another specimen")
    assert get_counts(ruled_out.ingest_outcomes(cancer, later, "z,malignancy,benign,2026-05-05")) == (1, 2, 0)
    assert (ruled_out.get_period().missed_positives, ruled_out.quarantine().height) == (1, 1 - dismissed)
    assert get_counts(ruled_out.ingest_outcomes(cancer, later, "a,malignancy,benign,2026-05-20")) == (1, 2, 0)


@pytest.mark.parametrize("first_score", ["", 0.5])
def test_cancers_diagnosed_before_their_scores_were_amended_stay_in_the_safety_test(locked, first_score):
    with (locked.root / "caselock.toml").open("a") as file:
        file.write(ER)
    cases, header = [f"n{index}" for index in range(300)], CASES + ",er"
    locked.ingest_cases(*(f"{case},p{case},2026-05-01,{first_score},0.5" for case in cases), header=header)
    locked.score()
    locked.ingest_labels(**dict.fromkeys(cases[::8], 1))
    locked.ingest_cases(*(f"{case},p{case},2026-05-01,0.1,0.5" for case in cases), header=header)
    locked.score()
    locked.ingest_labels(**{case: 0 for case in cases if case not in cases[::8]})
    period = locked.get_period()
    assert (period.safety[0].errors, period.safety[0].patients) == (38, 300)
    assert period.safety[0].verdict == "harmful"
    missed = {performance.evidence: performance.missed_positives for performance in period.performance}
    assert missed == ({"prospective": 0} if first_score else {"prospective": 0, "replay": 38})


def test_a_cumulative_export_quarantines_a_row_once_and_a_dismissed_one_stays_closed(ruled_out):
    rows = ["b,p,2026-05-01,high", ",q,2026-05-01,0.1", "c,p,2026-05-01,0.1", "c,p,2026-05-01,0.9"]
    assert get_counts(ruled_out.ingest_cases(*rows)) == (0, 0, 4)
    control.dismiss_quarantined_rows(ruled_out.study, [1], "data manager", "a cancelled request")
    assert get_counts(ruled_out.ingest_cases("d,p,2026-05-02,0.1", *rows, "c,p,2026-05-01,0.5")) == (1, 4, 1)
    assert ruled_out.quarantine()["quarantine_id"].to_list() == [2, 3, 4, 5]
    ruled_out.ingest_scores(b=0.1)
    assert get_counts(ruled_out.ingest_cases(rows[0])) == (0, 0, 1)  # now it doubts a stored case
    ruled_out.score()
    assert ruled_out.read_zones()["b"] == "review"


def test_a_cumulative_export_does_not_keep_a_negative_in_doubt(ruled_out):
    rows = ["a,malignancy,pending,2026-05-01", BENIGN]
    for day in range(3):
        ruled_out.ingest_outcomes(*rows, f"z{day},malignancy,benign,2026-05-02")
    assert (ruled_out.get_period().pending, ruled_out.quarantine(include_closed=True).height) == (0, 1)
    rows.append("a,malignacy,malignant,2026-05-02")
    for day in range(2):
        ruled_out.ingest_outcomes(*rows, f"y{day},malignancy,benign,2026-05-02")
        assert ruled_out.get_period().pending == 1


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("a,malignancy,benign,2026-05-09", (2, 0, 0)),
        ("a,malignancy,malignant,2026-05-02", (0, 0, 2)),
        ("a,malignancy,malignant,someday", (0, 0, 2)),
        ("a,malignancy,malignant,2062-05-09", (0, 0, 2)),
    ],
)
def test_which_reports_of_one_case_conflict(lab, other, expected):
    assert get_counts(lab.ingest_outcomes(BENIGN, other)) == expected


@pytest.mark.parametrize("setting", ["mapping", "model"])
def test_scores_from_another_column_or_model_are_neither_locked_on_nor_decided(locked, setting):
    locked.edit('kind = "imported"', 'kind = "imported"\nmodel = "one"')
    locked.ingest_cases("x,x,2025-01-01,0.5", cohort="calibration")
    locked.ingest_scores(old=0.1)
    if setting == "mapping":
        locked.edit('# case_id = "Accession number"', 'score = "v2"')
    else:
        locked.edit('model = "one"', 'model = "two"')
    header = V2 if setting == "mapping" else CASES
    with pytest.raises(CaselockError, match="calibration cases were ingested under another column mapping"):
        locked.lock()
    locked.calibrate(header)
    locked.ingest_cases("x,x,2025-01-01,0.50", header=header, cohort="calibration")
    locked.lock()
    locked.ingest_cases("new,new,2026-05-01,0.1", header=header)
    assert (sum(locked.score().waiting.values()), locked.read_zones()) == (1, {"new": "rule_out"})
    locked.ingest_cases("old,p-old,2026-05-01,0.9", header=header)
    assert (locked.score().waiting, locked.read_zones()["old"]) == ({}, "rule_in")


def test_mapping_a_new_endpoints_column_leaves_stored_cases_usable(locked):
    locked.edit('# case_id = "Accession number"', 'er = "ER model"')
    with (locked.root / "caselock.toml").open("a") as file:
        file.write(ER)
    locked.ingest_cases(
        "x,x,2025-01-01,0.5,0.1", "y,y,2025-01-01,0.5,0.9", header=CASES + ",ER model", cohort="calibration"
    )
    locked.ingest_outcomes("x,er,0,2025-01-09", "y,er,1,2025-01-09")
    assert locked.lock("er").lock.calibration.cases == 2


def test_an_amendment_for_one_endpoint_leaves_the_others_decision_standing(locked):
    with (locked.root / "caselock.toml").open("a") as file:
        file.write(ER)
    header = CASES + ",er,site"
    locked.ingest_cases(*(f"o{n},o{n},2026-05-01,0.1,,A" for n in range(30)), header=header)
    locked.score()
    locked.set_mode("suspended")
    locked.ingest_cases(*(f"o{n},o{n},2026-05-01,0.1,0.7,B" for n in range(12)), header=header)
    scoring = locked.score()
    assert (scoring.decided, scoring.kept, locked.score().kept) == (0, 12, 0)
    assert set(locked.read_zones().values()) == {"rule_out"}
    assert [row for row in read_outbox(locked) if row["endpoint"] == "malignancy"] == []  # they were silent

    locked.ingest_labels(**repeat_value("o", 30, 0) | repeat_value("o", 12, 1))
    report = build_audit(locked.study)
    malignancy = report.endpoints[0]
    [period] = malignancy.periods
    assert (report.ok, malignancy.decided, malignancy.waiting, period.safety[0].errors) == (True, 42, 0, 12)
    by_site = [(site.name, site.missed_positives) for site in period.performance[0].slices][:2]
    assert by_site == [("A", 0), ("B", 12)]

    locked.ingest_cases(
        "o0,o0,2026-05-01,0.9,0.7,B", "o1,other,2026-05-01,0.1,0.7,B", header=header, correct_patient_ids=True
    )
    assert decide.score(locked.study).endpoints[0].decided == 2


def test_a_recalled_rule_out_is_not_released_by_a_corrected_site(live):
    ingest_today(live, a=0.1)
    live.score()
    live.set_mode("suspended")
    live.set_mode("live")
    live.ingest_cases(f"a,p-a,{format_now()},0.1,North", header=CASES + ",site")
    live.score()
    assert [(row["list"], row["case_id"]) for row in read_outbox(live)] == [("review", "a")]


def test_harmful_outcomes_recall_live_rule_outs_as_they_arrive(live):
    ingest_today(live, **repeat_value("o", 30, 0.1))
    live.score()
    live.ingest_labels(**repeat_value("o", 9, 1))
    assert (read_outbox(live, "ruled-out.csv"), len(read_outbox(live))) == ([], 21)


def test_a_miss_that_comes_to_light_after_a_resumption_raises_an_alarm_and_enters_no_test(locked):
    ingest_today(locked, **repeat_value("o", 30, 0.1))
    locked.score()
    locked.ingest_labels(**repeat_value("o", 6, 1))
    assert [alarm.kind for alarm in read_status(locked.study)[0].alarms] == ["harm"]
    locked.score()
    locked.record_change("resume", "rule_out", "malignancy")
    assert locked.monitor().alarms == ()
    locked.ingest_labels(o20=1, o21=0)
    report = locked.monitor()
    assert [(alarm.kind, alarm.subject) for alarm in report.alarms] == [("late-miss", "1")]
    assert report.verdict == "insufficient_evidence"
