"""The association report: a logistic regression, and what any score is correlated with and adds to it."""

from caselock.reports.evidence.association import build_page
from caselock.schemas.evidence.association import Association
from caselock.stats import associate
from caselock.tasks.evidence.kinds import Kind
from caselock.tasks.evidence.regression_options import NO_SCORE_REMARK, SCORE_FIELD, RegressionOptions
from caselock.tasks.evidence.rows import Data, Field, Rows


class Options(RegressionOptions):
    """The options of `analyze association` and `report association`."""

    correlate: tuple[str, ...] = ()


def run_association(data: Data, options: Options) -> tuple[Association, Rows]:
    """Analyse the first row of each held-out patient, and return the result with the rows used."""
    truth = Field(
        "truth",
        "label",
        gaps=bool(options.correlate),
        optional=bool(options.correlate and not options.list_covariates()),
    )
    rows = data.read([SCORE_FIELD, truth, *options.build_fields(options.correlate)])
    rows = rows.held_out(options.select_cohorts(rows)).keep_first_per_patient()
    result = associate(
        rows.get("score"),
        rows.get("truth"),
        correlate={name: rows[name] for name in options.correlate},
        **options.build_arguments(rows),
    )
    return result, rows if "score" in rows else rows.add_remarks(NO_SCORE_REMARK)


KIND = Kind(Options, run_association, build_page)
