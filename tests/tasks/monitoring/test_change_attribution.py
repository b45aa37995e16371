from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.tasks.governance import control
from caselock.tasks.governance.audit import write_audit
from caselock.tasks.monitoring.change_attribution import Baseline, attribute_changes, list_changed_cases
from tests.lab import Lab


def assert_agrees(figures, period):
    assert (figures.cases, figures.pending) == (period.cases, period.pending)
    assert figures.missed_positives == period.missed_positives
    assert {kind: dict(rates) for kind, rates in figures.rates.items()} == {
        entry.evidence: {
            name: getattr(entry, name) for name in ("npv", "ppv", "sensitivity", "specificity", "coverage")
        }
        for entry in period.performance
    }


def test_each_cause_is_named_with_what_it_did(locked):
    locked.ingest_scores(same=0.1, amended=0.1, doubted=0.1, late=0.1, again=0.1, gone=0.1)
    locked.score()
    locked.ingest_labels(same=0, amended=0, doubted=0, gone=1)
    earlier = Baseline(as_of=datetime.now(UTC))
    locked.ingest_labels(same=0, amended=1, doubted="unclear", late=0)
    locked.ingest_scores(again=0.9, new=0.1)
    locked.score()
    locked.ingest_labels(new=0)
    control.withdraw_patient(locked.study, "p-gone", "research nurse", "consent withdrawn")

    [lock] = attribute_changes(locked.study, earlier).endpoints[0].locks
    assert [
        (
            step.cause,
            step.cases,
            step.figures.missed_positives,
            step.figures.rates["prospective"].npv.estimate,
        )
        for step in lock.steps
    ] == [
        ("amended_outcomes", 1, 2, 2 / 4),
        ("outcomes_in_doubt", 1, 2, 1 / 3),
        ("late_outcomes", 1, 2, 2 / 4),
        ("decided_again", 1, 2, 2 / 4),
        ("withdrawals", 1, 1, 2 / 3),
        ("new_cases", 1, 1, 3 / 4),
    ]
    assert list(list_changed_cases(locked.study, earlier)["case_id"]) == [
        "amended",
        "doubted",
        "late",
        "again",
        "new",
    ]
    assert locked.execute_sql("SELECT value FROM changes") == [("export of changes",)]


ACTS = st.tuples(
    st.sampled_from("abc"), st.sampled_from([0.1, 0.9, "benign", "malignant", "unclear", "early"])
)


@given(st.lists(ACTS, max_size=3), st.lists(ACTS, min_size=1, max_size=3))
@settings(max_examples=4)
def test_the_steps_lead_from_one_monitoring_report_to_the_other(
    _locked_once, tmp_path_factory, first, second
):
    lab = _locked_once.copy(tmp_path_factory.mktemp("moved") / "study")
    lab.ingest_scores(a=0.1, b=0.1, c=0.9)
    reports = []
    for acts in (first, second):
        for case, act in acts:
            if isinstance(act, float):
                lab.ingest_scores(**{case: act})
            else:
                lab.ingest_labels(
                    *(["2026-05-02"] if act == "early" else []), **{case: 0 if act == "early" else act}
                )
        lab.score()
        reports.append(lab.monitor())
    [lock] = attribute_changes(lab.study, Baseline(as_of=reports[0].as_of)).endpoints[0].locks
    assert_agrees(lock.before, reports[0].endpoints[0].periods[0])
    assert_agrees([lock.before, *(step.figures for step in lock.steps)][-1], lab.get_period())


def test_an_audit_report_brings_its_period_and_must_be_of_this_ledger(locked, cli, tmp_path):
    locked.ingest_scores(a=0.1)
    locked.score()
    _, page = write_audit(locked.study, end=datetime.now(UTC))
    locked.ingest_scores(later=0.1)
    locked.score()
    locked.ingest_labels(a=1, later=1)
    locked.lock()
    output = cli("-w", locked.root, "report", "changes", "--since", page)
    assert "Missed positives went from 0 to 1." in output
    assert "1 late outcome: missed positives +1" in output
    assert "New since: lock" in output
    other = Lab(tmp_path / "other").root
    assert "not made from this" in cli("-w", other, "report", "changes", "--since", page, exit_code=1)
    for since, cause in (("2099-01-01", "later of the two"), ("none.json", "is not the JSON")):
        assert cause in cli("-w", locked.root, "report", "changes", "--since", since, exit_code=1)
