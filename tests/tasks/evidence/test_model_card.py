"""The model card's TRIPOD+AI items, and the authors' text for them."""

import re
from pathlib import Path

import pytest

from caselock import CaselockError, Study
from caselock.schemas.evidence.checklist import ITEM_KEYS

SUB_ITEM_COUNTS = {3: 3, 5: 2, 6: 3, 8: 3, 9: 3, 12: 7, 18: 6, 20: 3, 23: 2, 27: 3}


def append_settings(lab, text):
    with (lab.root / "caselock.toml").open("a") as file:
        file.write(f"\n{text}\n")


def test_the_authors_text_fills_open_items_and_survives_a_backup(locked, tmp_path):
    study = Study.open(locked.root)
    before = study.report_model_card()
    items = {item.key: item for item in before.checklist}
    assert [item.number for item in before.checklist] == [
        f"{number}{letter}"
        for number in range(1, 28)
        for letter in "abcdefg"[: SUB_ITEM_COUNTS.get(number, 0)] or [""]
    ]
    assert (items["funding"].status, items["funding"].ledger_text) == ("open", None)
    assert (items["outcome"].status, items["analysis_sizes"].status) == ("open", "ledger")
    assert f"{before.lock.calibration.positives:,} positives" in items["analysis_sizes"].ledger_text

    text = "A <grant>. " * 100
    append_settings(
        locked, f'[model_card.malignancy]\nfunding = "{text}"\noutcome = "Excision."\nethics = " "'
    )
    study.backup(tmp_path / "backup.zip")
    after = Study.restore(tmp_path / "backup.zip", tmp_path / "restored").report_model_card()
    written = after.to_frame("checklist").query("status == 'author'").set_index("key")
    assert written["author_text"].to_dict() == {"outcome": "Excision.", "funding": text.strip()}
    assert written.loc["outcome", "ledger_text"] == items["outcome"].ledger_text
    assert after.lock_id == before.lock_id
    html = Path(after.report).read_text()
    assert "A &lt;grant&gt;." in html
    assert html.count("\u2610") == sum(item.status == "open" for item in before.checklist) - 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[model_card.malignancy]\nfundng = "x"', 'did you mean "funding"'),
        ('[model_card.malignant]\nfunding = "x"', "no such endpoint"),
    ],
)
def test_a_misspelt_key_is_refused(locked, text, message):
    append_settings(locked, text)
    with pytest.raises(CaselockError, match=message):
        Study.open(locked.root)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[3] / "docs/model-card.md").read_text()
    assert tuple(re.findall(r"\d[a-g]? `(\w+)`", manual)) == ITEM_KEYS
