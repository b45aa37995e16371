import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.errors import CaselockError, FileError
from caselock.intake import validation
from caselock.tasks.governance.control import dismiss_quarantined_rows
from caselock.tasks.ingest_cases import ingest_cases
from tests.lab import CASES, Lab, format_now


def get_counts(batch):
    assert batch.received == batch.accepted + batch.repeated + batch.quarantined
    return batch.accepted, batch.repeated, batch.quarantined


def test_bad_rows_are_quarantined_with_their_number_and_reason_and_good_rows_go_on(locked):
    batch = locked.ingest_cases(
        "a,p1,2026-05-01,0.1",
        "b,p2,2026-05-01,",
        "c,p3,2026-05-01,-0.1",
        "d,,2026-05-32,0.1",
        "e,p5,2026-05-01,0,9",
        "f,p6,2026-05-01,NaN",
    )
    assert get_counts(batch) == (1, 0, 5)
    reasons = dict(locked.quarantine().select("row", "reason").iter_rows())
    assert reasons[3] == reasons[7] == "score is missing."
    assert reasons[4] == '"-0.1" in score is outside its range, 0 to 1.'
    assert reasons[5] == '"2026-05-32" in accessioned_at is not a date. patient_id is missing.'
    assert "wrong columns" in reasons[6]
    locked.score()
    assert locked.read_zones() == {"a": "rule_out"}


def test_every_failing_row_is_caught_however_many(lab):
    assert get_counts(lab.ingest_scores(**{f"c{n}": 2 if n % 2 else 0.5 for n in range(3000)})) == (
        1500,
        0,
        1500,
    )


def test_a_corrected_row_releases_the_bad_one(locked):
    locked.ingest_cases("a,p1,2026-05-01,high", ",p2,2026-05-01,0.1", "c,p3,2026-05-01,9")
    assert (
        locked.ingest_cases("A,p1,2026-05-01,0.9", "b,p2,2026-05-01,0.1", "c,p3,2026-05-01,8").released == 2
    )
    assert locked.quarantine(include_closed=True)["status"].to_list() == [
        "corrected",
        "corrected",
        "quarantined again",
        "open",
    ]
    locked.score()
    assert locked.read_zones() == {"A": "rule_in", "b": "rule_out"}


def test_a_row_that_will_not_be_corrected_can_be_dismissed(lab):
    lab.ingest_cases("Total,,,17")
    assert (
        dismiss_quarantined_rows(lab.study, lab.quarantine()["quarantine_id"], "data manager", "a totals row")
        == 1
    )
    assert lab.quarantine().is_empty()
    with pytest.raises(CaselockError, match="No open"):
        dismiss_quarantined_rows(lab.study, [1], "data manager", "again")


def test_the_same_file_twice_changes_nothing_even_after_an_amendment(locked):
    first = locked.write_file(CASES, "a,p-a,2026-05-01,0.1", "b,p-b,2026-05-01,bad")
    ingest_cases(locked.study, first)
    assert locked.ingest_scores(a=0.9).amended == 1
    head = locked.verify().head
    assert get_counts(ingest_cases(locked.study, first)) == (0, 2, 0)
    assert locked.verify().head == head
    locked.score()
    assert locked.read_zones() == {"a": "rule_in"}


def test_the_same_file_is_read_again_once_a_setting_resolves_it(lab):
    file = lab.write_file(CASES, "a,p,2026-05-01,0.1", "b,p,2026-05-01,0.1", "c,p,03/04/2026,0.1")
    assert get_counts(ingest_cases(lab.study, file)) == (2, 0, 1)
    lab.edit("# date_order", "date_order")
    assert get_counts(ingest_cases(lab.study, file)) == (1, 2, 0)
    assert lab.quarantine().is_empty()


def test_another_spelling_of_a_row_is_no_change(lab):
    lab.ingest_cases("a1,p1,2026-05-01,0.10,Main", header=CASES + ",site")
    assert get_counts(
        lab.ingest_cases(" A1 ;P1;1 May 2026;0,1;MAIN;x", header=CASES.replace(",", ";") + ";site;note")
    ) == (0, 1, 0)


def test_excels_rounding_is_no_change(lab):
    lab.ingest_scores(a=0.10000000000000049, b=0.1)
    assert get_counts(lab.ingest_scores(a=0.1, b=0.1000000000001)) == (1, 1, 0)


def test_conflicting_rows_are_both_quarantined_and_identical_ones_count_once(lab):
    rows = ["a,p,2026-05-01,0.1", "A,p,2026-05-01,0.9", "b,p,2026-05-01,0.1", "b,p,2026-05-01,0.10"]
    assert get_counts(lab.ingest_cases(*rows, "c,p,2026-05-01,0.1", "c,p,2026-05-01,0.1,9")) == (1, 1, 4)
    assert "Rows 2, 3 say different things" in lab.quarantine()["reason"][0]


def test_a_quarantined_resend_takes_a_case_out_of_rule_out_until_it_is_corrected(locked):
    locked.ingest_scores(a=0.1)
    locked.score()
    locked.ingest_scores(b=0.1)
    locked.ingest_scores(a="9.5", b="")
    locked.score()
    assert locked.read_zones() == {"a": "review", "b": "review"}
    locked.ingest_scores(a=0.1, b=0.95)
    locked.score()
    assert locked.read_zones() == {"a": "rule_out", "b": "rule_in"}


def test_a_case_changes_cohort_only_with_move(lab):
    row = "a,p,2026-05-01,0.1"
    lab.ingest_cases(row, cohort="training")
    assert get_counts(lab.ingest_cases(row, "b,q,2026-05-01,0.1")) == (1, 1, 0)
    with pytest.raises(FileError, match="already in the training cohort"):
        lab.ingest_cases(row, cohort="calibration")
    assert lab.ingest_cases(row, cohort="calibration", move=True).amended == 1


def test_an_expectation_that_errors_fails_the_batch(lab, monkeypatch):
    run_suite = validation.run_suite
    monkeypatch.setattr(
        validation, "run_suite", lambda values, checks: run_suite(values.cast({"score": str}), checks)
    )
    head = lab.verify().head
    with pytest.raises(FileError, match='"score is in range" could not be run'):
        lab.ingest_scores(a=0.1)
    assert lab.verify().head == head


def test_a_file_without_rows_is_an_empty_batch(lab):
    assert get_counts(lab.ingest_cases()) == get_counts(lab.ingest_outcomes()) == (0, 0, 0)


def test_labels_are_mapped_and_an_unknown_one_is_never_negative(lab):
    batch = lab.ingest_outcomes(
        "a,Malignancy,MALIGNANT.,2026-05-02",
        "b,malignancy, Benign ,2026-05-02",
        "c,malignancy,1.0,2026-05-02",
        "d,malignancy,pending,2026-05-02",
        "e,malignancy,,2026-05-02",
        "f,grade,1,2026-05-02",
        "g,malignancy,1,2026-05-02",
        "g,malignancy,0,2026-05-03",
    )
    assert get_counts(batch) == (3, 0, 5)
    assert lab.execute_sql("SELECT case_id, label FROM outcomes") == [("a", True), ("b", False), ("c", True)]
    assert '"pending" in label is not one of' in lab.quarantine()["reason"][0]
    assert lab.ingest_labels(d="benign", f="benign").released == 2


def test_the_latest_report_stands_whatever_the_order_of_files(locked):
    locked.ingest_labels("2026-05-09", a="malignant")  # before its case, too
    locked.ingest_scores(a=0.1)
    locked.score()
    locked.ingest_labels("2026-05-02", a="benign")
    assert locked.get_period().missed_positives == 1
    assert locked.ingest_labels("2026-05-09", a="benign").amended == 1
    assert locked.get_period().missed_positives == 0


def test_a_mistyped_year_does_not_block_later_amendments(locked):
    locked.ingest_scores(a=0.1)
    locked.score()
    locked.ingest_labels("2062-05-02", a="benign")
    locked.ingest_labels(format_now()[:10], a="malignant")
    assert locked.get_period().missed_positives == 1


def test_a_bare_date_amends_a_timed_report_of_the_same_day(locked):
    locked.ingest_scores(a=0.1)
    locked.score()
    locked.ingest_labels("2026-05-02 09:30", a="benign")
    locked.ingest_labels("2026-05-02", a="malignant")
    locked.ingest_labels("2026-05-02 08:00", a="benign")
    assert locked.get_period().missed_positives == 1


def test_a_negative_with_a_quarantined_amendment_is_pending_until_that_is_answered(locked):
    locked.ingest_scores(a=0.1, b=0.1)
    locked.score()
    locked.ingest_labels("2026-05-02", a="benign", b="malignant")
    locked.ingest_labels("2026-05-09", a="invasive carcinoma", b="unclear")
    assert locked.ingest_labels("2026-05-02", a="Benign").released == 0
    assert (locked.get_period().pending, locked.get_period().missed_positives) == (1, 1)
    assert locked.ingest_labels("2026-05-09", a="malignant").released == 1
    assert (locked.get_period().pending, locked.get_period().missed_positives) == (0, 2)


def test_a_row_that_new_settings_show_to_be_invalid_is_held(locked):
    file = locked.write_file(CASES + ",v2", "a,p,2026-05-01,0.01,FAILED")
    ingest_cases(locked.study, file)
    locked.edit('# case_id = "Accession number"', 'score = "v2"')
    locked.calibrate(header=CASES.replace("score", "v2"))
    locked.lock()
    assert get_counts(ingest_cases(locked.study, file)) == (0, 0, 1)
    locked.score()
    assert locked.read_zones() == {"a": "review"}


def test_plus_and_minus_can_be_labels(lab):
    lab.edit('"malignant"]', '"+"]')
    lab.edit('"benign"]', '"-"]')
    assert get_counts(lab.ingest_labels(a="+", b="-")) == (2, 0, 0)


files = st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["0.1", "0.5", "0.9", "x"])), max_size=4)


@given(st.lists(st.tuples(files, st.booleans()), min_size=1, max_size=4))
@settings(max_examples=8)
def test_the_ledger_agrees_with_a_plain_model(_locked_once, tmp_path_factory, history):
    lab = _locked_once.copy(tmp_path_factory.mktemp("model") / "study")
    zones, seen = {}, []
    for rows, score_now in history:
        get_counts(lab.ingest_cases(*(f"{case},p,2026-05-01,{score}" for case, score in rows)))
        for case in {case for case, _ in rows if rows not in seen}:
            scores = {score for other, score in rows if other == case}
            if len(scores) == 1 and scores != {"x"}:
                zones[case] = {"0.1": "rule_out", "0.5": "review", "0.9": "rule_in"}[scores.pop()]
            elif case in zones:
                zones[case] = "review"
        seen.append(rows)
        if score_now:
            lab.score()
    lab.score()
    assert lab.read_zones() == zones
    report = lab.monitor()
    [fates] = report.endpoints
    assert report.cases.accepted == fates.development + fates.decided + fates.replaced
    assert lab.verify().ok


def test_one_endpoints_missing_score_does_not_hold_up_another(tmp_path):
    lab = Lab(
        tmp_path / "study",
        """
        [endpoints.malignancy]
        targets = { npv = 1.0, method = "empirical" }
        [endpoints.er_status]
        scorer = { column = "ER score" }
        targets = { npv = 1.0, method = "empirical" }
        """,
    )
    header = CASES + ",er_score"
    lab.ingest_cases("n,n,2026-01-01,0.2,0.2", "y,y,2026-01-01,0.8,0.8", header=header, cohort="calibration")
    for endpoint in ("malignancy", "ER status"):
        lab.ingest_outcomes(f"n,{endpoint},0,2026-01-02", f"y,{endpoint},1,2026-01-02")
    lab.lock()
    lab.lock("er_status")
    lab.ingest_cases("a,a,2026-05-01,0.1,", header=header)
    lab.score()
    assert lab.read_decisions().select("endpoint", "zone", "reason").rows() == [
        ("malignancy", "rule_out", "at or below the rule-out threshold"),
        ("er_status", "review", "ER score is missing"),
    ]
