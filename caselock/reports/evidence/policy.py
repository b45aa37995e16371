"""The page on recommendations that were made elsewhere, or by a lock."""

from caselock.reports.page import Page
from caselock.reports.therapy import policy
from caselock.reports.therapy.comparisons import describe_comparisons
from caselock.schemas.policy import PolicyAnalysis


def build_page(result: PolicyAnalysis) -> Page:
    """Return the report page of `result`."""
    covariates = ", ".join(
        [*result.adjusted_for, *filter(None, [result.grouped_by]), "the recommendation itself"]
    )
    remedy = "Name what decided the plan with --adjust, or give --randomised."
    undecided = [entry for entry in result.comparisons if entry.lacks_overlap] or result.comparisons
    if result.verdict in ("better", "worse"):
        undecided = ()
    return Page(
        title="Therapy policy",
        headline=policy.build_headline(result),
        sentences=[
            *policy.build_sentences(result),
            *describe_comparisons(undecided, result.outcome),
            *[remedy] * (not result.randomised and not result.adjusted_for),
        ],
        sections={**policy.build_sections(result)},
        method=[
            f"Adjusted for: {covariates}. Recommendations must have been made without the "
            "patient's own outcome.",
            *policy.METHOD,
        ],
        missed=result.verdict == "worse",
    )
