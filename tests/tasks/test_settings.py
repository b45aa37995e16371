import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.errors import CaselockError
from caselock.tasks.governance import export
from caselock.tasks.study import Study, read_template
from tests.lab import CASES

TEMPLATES = ["imported", "tabular", "response", "therapy", "biomarkers", "post-operative"]
VALUES = ["0", "-1", "1e999", "nan", "true", '""', '"\\u0000"', "2026-01-01", "[]", "[[]]", "[1, {}]", "{}"]
VALUES += ["{ a = 1 }", "{ a = [] }", "{ kind = [] }", '["a", "A"]', "9" * 5_000, "[" * 2_000]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("npv = 0.98", "nvp = 0.98", 'targets.nvp: unknown key .did you mean "npv"'),
        ("npv = 0.98", "npv = 98", "targets.npv: .* less than or equal to 1"),
        ("npv = 0.98", "npv = ", r"at line \d+"),
        ('column = "score"', 'colum = "score"', "scorer.colum: unknown key"),
        ('column = "score"', 'column = "label"', "cannot name an input"),
        ('kind = "imported"', 'kind = "magic"', "not one of imported, tabular"),
        ("# case_id = ", "caseid = ", 'intake.cases.caseid: unknown key .did you mean "case_id"'),
        ('"UTC"', '"Paris"', "not a time zone"),
        ('"benign"]', '"benign", "Yes"]', "both a positive and a negative"),
    ],
)
def test_a_mistake_in_the_settings_is_named(lab, old, new, message):
    lab.edit(old, new)
    with pytest.raises(CaselockError, match=message):
        lab.verify()


@given(st.sampled_from(TEMPLATES), st.data())
@settings(max_examples=150)
def test_any_value_of_any_key_is_taken_or_refused(tmp_path_factory, name, data):
    lines = re.sub(r"(?m)^# (?=\[[a-z_.]+\]$)", "", read_template(name)).splitlines()
    index = data.draw(st.sampled_from([n for n, line in enumerate(lines) if re.match(r"(# )?\w+ = ", line)]))
    lines[index] = lines[index].removeprefix("# ").split("=")[0] + "= " + data.draw(st.sampled_from(VALUES))
    directory = tmp_path_factory.mktemp("settings")
    (directory / "caselock.toml").write_text("\n".join(lines))
    with suppress(CaselockError):
        study = Study.open(directory)
        assert all(
            study.get_endpoint(name).scorer and study.policies[name].question for name in study.scorers
        )


def test_a_column_named_like_a_field_of_the_history_hides_nothing(lab):
    lab.edit('# subgroups = ["specimen_type"]', 'subgroups = ["by"]')
    lab.ingest_cases("a,p,2026-05-01,0.1,core needle", header=CASES + ",by")
    [entry] = export.list_case_history(lab.study, "a")
    assert (entry["score"], entry["text:by"], entry["by"]) == (
        0.1,
        "core needle",
        export.list_audit_events(lab.study)["actor"][0],
    )
