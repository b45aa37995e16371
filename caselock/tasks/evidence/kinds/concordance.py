"""The concordance report: biopsy against surgery, and the model against the pathologist."""

import re
from dataclasses import replace

import polars as pl

from caselock.errors import CaselockError
from caselock.reports.evidence.concordance import build_page
from caselock.runtime.names import join_names
from caselock.schemas.columns import normalize_category
from caselock.schemas.evidence.concordance import Concordance
from caselock.schemas.lock import Lock
from caselock.stats import concordance
from caselock.stats.evidence.concordance import BINARY_LABELS, GRADE_PATTERN
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.rows import CommonOptions, Data, Field, Rows
from caselock.tasks.evidence.variables import parse_category


class Options(CommonOptions):
    """The options of `analyze concordance` and `report concordance`."""

    threshold: float | None = None


def run_concordance(data: Data, options: Options) -> tuple[Concordance, Rows]:
    """Analyse the first row of each held-out patient, and return the result with the rows used.

    Raises:
        CaselockError: A stage has no column, or the two stages have no result in common.
    """
    stages = _get_stage_fields(data.lock)
    candidate_fields = [replace(field, gaps=True, optional=True) for stage in stages for field in stage]
    rows = data.read([*candidate_fields, Field("score", "number", gaps=True, optional=True)])
    stage_fields = [next((field for field in stage if field.name in rows), stage[0]) for stage in stages]
    names = [field.name for field in stage_fields]
    if not all(name in rows for name in names):
        data.read(stage_fields)  # raises an error that lists the available columns
        raise CaselockError(f"No case has both {names[0]} and {names[1]}.\nFill in those columns.")
    rows = rows.drop_incomplete(stage_fields).held_out(options.cohort).keep_first_per_patient()

    truth = data.labels.truth | {"true": True, "false": False} if data.lock else data.labels.truth
    all_results = _normalise_results(
        parse_category(pl.concat(rows.frame[name].cast(pl.String) for name in names)), truth
    )
    biopsy, surgery = all_results.to_numpy().reshape(2, -1)
    if all_results.dtype == pl.String:
        rows = rows.add_remarks(*_describe_unmatched_results(set(biopsy), set(surgery)))

    threshold = options.threshold
    if threshold is None and data.lock and data.lock.second_review and data.lock.second_review.second_review:
        threshold = data.lock.second_review.second_review.threshold
    result = concordance(biopsy, surgery, rows.get("score"), threshold)
    compared_count = result.model.cases if result.model else 0
    if "score" in rows and compared_count < result.cases:
        rows = rows.add_remarks(
            "Left out of the model's comparison, which needs a score and a positive or negative result at "
            f"both stages: {result.cases - compared_count:,}."
        )
    return result, rows


def _get_stage_fields(lock: Lock | None) -> tuple[list[Field], list[Field]]:
    """Return the fields that may hold each stage's result, including those of `analyze second-review`."""
    review = lock.settings.second_review if lock else None
    biopsy_fields = [
        Field(name, "category") for name in ([review.column] if review else ["biopsy", "initial"])
    ]
    return biopsy_fields, [Field("truth", "label")] if lock else [
        Field(n, "category") for n in ("surgery", "truth")
    ]


def _normalise_results(results: pl.Series, truth: dict[str, bool]) -> pl.Series:
    """Convert `results` to booleans if possible. Otherwise merge "pos" with "Positive", and "2" with "2+"."""
    normalised = {spelling: normalize_category(spelling) for spelling in results.unique()}
    non_binary = set(normalised.values()) - truth.keys()
    if not non_binary:
        return results.replace_strict({text: truth[word] for text, word in normalised.items()})
    if any(re.fullmatch(GRADE_PATTERN, word) for word in non_binary):  # then 0 and 1 are grades too
        return results.replace(
            {text: f"{word}+" for text, word in normalised.items() if f"{word}+" in non_binary}
        )
    return results.replace(
        {text: BINARY_LABELS[truth[word]] for text, word in normalised.items() if word in truth}
    )


def _describe_unmatched_results(biopsy: set[str], surgery: set[str]) -> list[str]:
    if not biopsy & surgery:
        raise CaselockError(
            f"The stages have no result in common: {join_names(sorted(biopsy))} against "
            f"{join_names(sorted(surgery))}.\nSay which are which with --positive and --negative."
        )
    return [
        f"Found only at {stage}, and so always a disagreement: {join_names(sorted(unmatched))}."
        for stage, unmatched in (("biopsy", biopsy - surgery), ("surgery", surgery - biopsy))
        if unmatched
    ]


KIND = Kind(Options, run_concordance, build_page)
