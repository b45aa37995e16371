"""Outcomes that match no case, and the cases that doubtful input keeps from being released as rule-outs."""

import re
from collections.abc import Iterator

import polars as pl

from caselock.intake.id_matching import find_likely_matches
from caselock.schemas.columns import NOT_KNOWN, normalize_category
from caselock.storage import batches, unmatched
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import get_last_event
from caselock.tasks.study import Study


def list_withheld_cases(study: Study, ledger: Ledger) -> pl.DataFrame:
    """Return the `match_id` of each case that must stay on the worklist whatever its decision, and a `note`.

    The list does not depend on decisions, so a note does not show whether a case was ruled out.
    """
    causes = _find_causes(study, ledger, batches.find_intake_faults(ledger))
    frames = (ids.to_frame("match_id").with_columns(note=pl.lit(note)) for note, ids in causes)
    cases = pl.concat([pl.DataFrame(schema={"match_id": pl.String, "note": pl.String}), *frames])
    return cases.drop_nulls().unique("match_id", keep="first", maintain_order=True)


def _find_causes(
    study: Study, ledger: Ledger, faults: batches.IntakeFaults
) -> Iterator[tuple[str, pl.Series]]:
    """Yield each note with its cases, querying only for the `faults` that exist."""
    if not (faults.has_quarantined_rows or faults.has_unmatched_outcomes or faults.has_unconfirmed_values):
        return
    event = get_last_event(ledger)
    if faults.has_quarantined_rows:
        yield "Another patient has the same case_id.", batches.find_reused_ids(ledger, event)
    if faults.has_quarantined_rows or faults.has_unmatched_outcomes:
        outcomes = _read_unattached_outcomes(study, ledger, event).filter("may_be_positive")
        candidates = _add_likely_matches(ledger, outcomes.filter(~pl.col("has_case")), event)["candidates"]
        yield "A report that may be positive matches no case, and may be this one's.", candidates.explode()
        yield "A report that may be positive is in quarantine.", outcomes.filter("has_case")["match_id"]
    if faults.has_quarantined_rows:
        yield "Its file may be incomplete.", batches.find_cases_of_truncated_files(ledger)
    if faults.has_unconfirmed_values:
        yield "Its last value may be truncated.", batches.find_unconfirmed_cases(ledger, event)
        yield "Its matrix may be truncated.", batches.find_unconfirmed_profiles(ledger, event)


def list_unmatched_outcomes(study: Study, ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the stored and the quarantined outcomes that match no case as of `until_event`.

    `candidates` lists the `match_id` of each likely match, prospective cases first. An outcome is left out
    once it is dismissed, or once its only likely match, or only prospective one, has the same label.
    """
    outcomes = _read_unattached_outcomes(study, ledger, until_event).filter(~pl.col("has_case"))
    return _add_likely_matches(ledger, outcomes, until_event)


def _read_unattached_outcomes(study: Study, ledger: Ledger, until_event: int) -> pl.DataFrame:
    """Return the outcomes without a case, and those in quarantine."""
    stored = unmatched.read_unmatched_outcomes(ledger, until_event)
    quarantined = unmatched.read_quarantined_outcomes(ledger, until_event)
    endpoints = study.settings.endpoints

    def is_possibly_positive(endpoint: str | None, label: str | None) -> bool:
        if label is None or re.match(NOT_KNOWN, label):
            return False
        settings = [endpoints[endpoint]] if endpoint in endpoints else endpoints.values()
        return not any(normalize_category(label) in candidate.labels.negative for candidate in settings)

    flags = [is_possibly_positive(*row) for row in quarantined.select("endpoint", "label_text").iter_rows()]
    frames = [
        stored.with_columns(has_case=False, may_be_positive="label"),
        quarantined.with_columns(may_be_positive=pl.Series(flags, dtype=pl.Boolean)),
    ]
    return pl.concat(frames, how="diagonal_relaxed")


def _add_likely_matches(ledger: Ledger, outcomes: pl.DataFrame, until_event: int) -> pl.DataFrame:
    if outcomes.is_empty():
        return outcomes.with_columns(candidates=pl.lit(None, pl.List(pl.String)))
    pairs = unmatched.find_candidate_cases(ledger, outcomes["match_id"], until_event, find_likely_matches)
    is_prospective = pl.col("cohort") == "prospective"
    relevant = pl.col("candidate").filter(is_prospective | ~is_prospective.any())
    matches = pairs.group_by(match_id="id").agg(
        candidates=pl.col("candidate").sort_by(~is_prospective, "candidate"),
        only_candidate=pl.when(relevant.len() == 1).then(relevant.first()),
    )
    outcomes = outcomes.join(matches, on="match_id", how="left", maintain_order="left")
    labels = unmatched.read_standing_labels(ledger, outcomes["only_candidate"], until_event)
    return outcomes.join(
        labels.rename({"match_id": "only_candidate"}),
        on=["only_candidate", "endpoint", "label"],
        how="anti",
        maintain_order="left",
    ).drop("only_candidate")
