"""Carrying a decision forward when its case is amended in nothing that the decision depends on."""

from collections.abc import Sequence

import polars as pl

from caselock.schemas.columns import Column
from caselock.storage.decisions import find_amended_after_decision
from caselock.storage.ledger import Ledger
from caselock.tasks.ingestion.comparison import OLD, has_changed


def carry_decisions(
    ledger: Ledger, endpoint: str, inputs: Sequence[Column], undecided: pl.Series
) -> pl.Series:
    """The versions, among `undecided`, that an earlier decision now stands for.

    Cancers get further tests, and so more amendments. Decided again, they would leave one safety test or
    enter another by their outcome, and a silent or recalled rule-out would be released.
    """
    same = find_unchanged_versions(ledger, endpoint, inputs, undecided)
    if same.height:
        rows = same.select("decision_key", "case_key", endpoint=pl.lit(endpoint))
        ledger.append("keep decisions", {"carried": rows})
    return same["case_key"]


def find_unchanged_versions(
    ledger: Ledger,
    endpoint: str,
    inputs: Sequence[Column],
    undecided: pl.Series,
    shadow_key: int | None = None,
) -> pl.DataFrame:
    """Return the versions in `undecided` whose `inputs` are those of their case's last decision.

    With `shadow_key`, that is the last shadow decision of that lock.
    """
    versions = find_amended_after_decision(ledger, endpoint, inputs, undecided, OLD, shadow_key)
    if versions.is_empty():
        return versions
    rested_on = ["held", "cohort", "patient_id", *(column.name for column in inputs)]
    return versions.filter(~has_changed(name, versions.schema[name]) for name in rested_on)
