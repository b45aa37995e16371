"""The training and external cohorts of a recommender, from tables, with every row accounted for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.schemas.evidence.report import Report
from caselock.schemas.frozen import Frozen
from caselock.schemas.policy import Outcome
from caselock.schemas.therapy import TherapySettings
from caselock.stats.arrays import Ints
from caselock.stats.policy import Cohort
from caselock.tabular.leakage import find_matching_rows
from caselock.tabular.therapy.evaluation import MIN_PATIENTS
from caselock.tabular.therapy.inputs import Inputs
from caselock.tasks.evidence.rows import Rows
from caselock.tasks.ingestion.source import Source
from caselock.tasks.scoring.inference import build_input_failures
from caselock.tasks.therapy.options import Options, resolve_settings
from caselock.tasks.therapy.patients import Patients, read_patients
from caselock.tasks.therapy.tables import HER2, build_group_masks

_MIN_IDENTIFYING_COLUMNS = 2


@dataclass(frozen=True)
class CohortTable:
    """The usable rows of the table `name`, as a `frame` and as a `cohort`."""

    name: str
    frame: pl.DataFrame
    cohort: Cohort
    failures: pl.Series
    """For each row, null or why its inputs are outside what the training table allows."""

    @property
    def accepted_indices(self) -> Ints:
        """The indices of the rows without a failure."""
        return np.flatnonzero(self.failures.is_null())


@dataclass(frozen=True)
class Cohorts:
    """The tables of one evaluation, with the `settings` and the `inputs` that were resolved from them."""

    settings: TherapySettings
    inputs: Inputs
    training: CohortTable
    external: CohortTable | None
    rows: Rows
    """The account of the training table's rows, with remarks on both tables."""
    headers: dict[str, str]
    data_note: str | None

    def build_report(self, kind: str, result: Frozen, remarks: Iterable[str]) -> Report:
        """Return `result` as a report of `kind` on these tables, with further `remarks`."""
        names = " + ".join(table.name for table in (self.training, self.external) if table)
        return Report(
            kind=kind,
            result=result,
            source=names,
            ledger=None,
            data_note=self.data_note,
            **self.rows.add_remarks(*remarks).summarise_counts(),
        )


def read_cohorts(source: Source, options: Options) -> Cohorts:
    """Read the training table `source`, and `options.external` if that is given.

    Raises:
        CaselockError: If a column is missing, a feature leaks the outcome, or too few patients are usable.
    """
    settings, headers = resolve_settings(source, options)
    training = read_patients(source, settings, headers, typed=False)
    settings = _declare_text_as_categorical(settings, training.rows.frame)
    if training.unlisted_her2:  # it decides the plan, so it is a feature even without a rule
        settings = settings.model_copy(update={"categorical": (*settings.categorical, HER2)})
    inputs = Inputs.fit(settings, training.rows.frame)
    rows = _drop_unusable_rows(training.rows, inputs)
    if rows.frame.height < MIN_PATIENTS <= rows.received:
        causes = "; ".join(f"{count:,} because {reason}" for reason, count in rows.dropped.items())
        raise CaselockError(
            f"Only {rows.frame.height} patients are left. Left out: {causes}.\nCorrect those rows."
        )
    training_table = _build_cohort_table(training, rows, inputs)
    external, notes = None, [training.origin["data_note"]]
    if options.external:
        patients = read_patients(replace(source, path=options.external), settings, headers, typed=True)
        external_rows = _drop_training_patients(_drop_unusable_rows(patients.rows, inputs), rows, inputs)
        external = _build_cohort_table(patients, external_rows, inputs)
        rows = rows.add_remarks(
            *(
                f"Left out of {external.name}: {count:,} because {reason}."
                for reason, count in external_rows.dropped.items()
            ),
        )
        notes.append(patients.origin["data_note"])
    data_note = " ".join(dict.fromkeys(filter(None, notes))) or None
    return Cohorts(settings, inputs, training_table, external, rows, training.headers, data_note)


def _declare_text_as_categorical(settings: TherapySettings, frame: pl.DataFrame) -> TherapySettings:
    text_columns = [name for name in settings.features if frame[name].dtype == pl.String]
    numeric_columns = tuple(name for name in settings.features if name not in text_columns)
    return settings.model_copy(
        update={
            "features": numeric_columns,
            "categorical": (*settings.categorical, *text_columns),
            "signed": tuple(name for name in settings.signed if name in numeric_columns),
        }
    )


def _drop_unusable_rows(rows: Rows, inputs: Inputs) -> Rows:
    for cause in rows.frame.select(inputs.failure).to_series().drop_nulls().unique().sort():
        rows = rows.drop(inputs.failure.eq_missing(cause), cause)
    return rows


def _drop_training_patients(external: Rows, training: Rows, inputs: Inputs) -> Rows:
    """Match by features. Two cohorts may reuse IDs, and a few coarse features may be equal by chance."""
    training_features, external_features = (
        pl.DataFrame(inputs.encode_features(rows.frame), orient="row").with_columns(
            rows.frame["response"].cast(pl.Int8)
        )
        for rows in (training, external)
    )
    pairs, identifying_columns = find_matching_rows(training_features, external_features)
    ids, other_ids = (rows.frame["patient_id"].to_list() for rows in (training, external))
    certain = identifying_columns >= _MIN_IDENTIFYING_COLUMNS
    if not certain and len({external_row for _, external_row in pairs}) > 0.9 * external_features.height:
        certain = training_features.n_unique() > 0.8 * training_features.height
    shared = [
        external_row
        for row, external_row in pairs
        if certain or (ids[row] is not None and ids[row] == other_ids[external_row])
    ]
    is_duplicate = pl.int_range(pl.len()).is_in(pl.Series(shared, dtype=pl.Int64).implode())
    return external.drop(is_duplicate, "the patient is in the training table too")


def _build_cohort_table(patients: Patients, rows: Rows, inputs: Inputs) -> CohortTable:
    columns: dict[Outcome, str] = {"pcr": "response", "rcb": "rcb"}
    cohort = inputs.build_cohort(
        rows.frame, {name: column for name, column in columns.items() if column in rows}
    )
    if not cohort.groups and HER2 in rows:
        cohort = replace(cohort, groups=build_group_masks(rows.frame[HER2]), grouped_by=HER2)
    failures = rows.frame.select(pl.coalesce(inputs.failure, *build_input_failures(inputs.columns)))
    return CohortTable(patients.origin["source"], rows.frame, cohort, failures.to_series())
