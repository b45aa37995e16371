"""A lock's cases in the ledger, as of a given time, as the data of an analysis."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from operator import ge, lt
from typing import Any

import polars as pl

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.policies.matching import build_eligibility_failures, match_ineligible
from caselock.reports.formats import format_time
from caselock.runtime.names import join_names
from caselock.schemas.columns import Column, Labels, normalize_category
from caselock.schemas.evidence.report import LedgerOrigin
from caselock.schemas.evidence.validation import Thresholds
from caselock.schemas.lock import Lock
from caselock.storage.audit import get_head_after
from caselock.storage.cases import match_patients, read_cohort_patients, read_member_patients
from caselock.storage.controls import read_audit_secret
from caselock.storage.evidence import read_cases_not_decided_by, read_verified_fractions
from caselock.storage.ledger import Ledger
from caselock.storage.merges import read_merges
from caselock.tasks.biomarkers.inputs import VARIABLES, BiomarkerInputs
from caselock.tasks.evidence.locks import ComparedLock, choose_lock, find_compared_locks, get_scored_classes
from caselock.tasks.evidence.rows import COHORT, INTERNAL, PATIENT, Field, Outcome, Rows, deduplicate_fields
from caselock.tasks.evidence.scores import get_locked_thresholds
from caselock.tasks.evidence.variables import parse_category, parse_variable
from caselock.tasks.monitoring.counting import read_counted_decisions
from caselock.tasks.monitoring.snapshot import take_snapshot
from caselock.tasks.scoring.decision_rule import draw_audit_numbers
from caselock.tasks.scoring.inference import infer_scores, load_locked_predictor
from caselock.tasks.study import Study

_TREATMENT_COLUMNS = ("received", "rcb", "recommended")
_IS_CALIBRATION = pl.col("cohort") == "calibration"


class LedgerData:
    """Implements `Data`. The cohorts are `calibration` (internal), `external`, `prospective` and `replay`.

    A case that the lock decided keeps its stored score. Any other case is scored now, and is never
    counted as prospective. Outside the calibration cohort, only cases accessioned from `start` and before
    `end` are read.
    """

    def __init__(
        self,
        study: Study,
        endpoint: str | None,
        lock: str | None,
        as_of: datetime | None,
        outcome: Outcome,
        start: datetime | None = None,
        end: datetime | None = None,
    ) -> None:
        self._start, self._end = start, end
        with study.workspace.ledger(read_only=True) as ledger:
            self.moment = take_snapshot(study, ledger, as_of)
            self._head = get_head_after(ledger, self.moment.event)
        self.study, self._is_past = self.moment.study, as_of is not None
        self.stored = choose_lock(self.moment, endpoint, lock, outcome)
        self.lock: Lock = self.stored.lock
        self.labels: Labels = self.lock.settings.labels
        self.min_group_size: int = self.study.settings.monitoring.min_group_size
        self.classes: Sequence[str] = get_scored_classes(self.lock)
        self.subgroups: Sequence[str] = [column.name for column in self.study.group_columns]
        self._models = {"score": ComparedLock(self.lock, self.stored.lock_id)}
        self._cached_rows: dict[tuple[object, ...], Rows] = {}

    @property
    def time_unit(self) -> str | None:
        """The unit of a survival endpoint's `time`."""
        return self.lock.settings.survival.time_unit if self.lock.settings.survival else None

    def list_variables(self, likely: Sequence[str]) -> Sequence[str]:
        """Return the outcome, the site, the scanner, the subgroups and the lock's tabular inputs."""
        inputs = [c.name for c in self.lock.inputs if c.kind in ("number", "category") and not c.from_matrix]
        return list(dict.fromkeys(["event" if self.time_unit else "truth", *self.subgroups, *inputs]))

    def select_models(self, names: Sequence[str]) -> dict[str, Thresholds | None]:
        """Select the locks or columns called `names` for comparison, and return each one's thresholds."""
        candidates = find_compared_locks(self.moment, self.stored, names, self._is_past)
        self._models = {name: model for name, model in candidates.items() if model}
        if not all(model and get_scored_classes(model.lock) == self.classes for model in candidates.values()):
            self.classes = ()
        return {
            name: get_locked_thresholds(model.lock, "as locked" if model.lock_id else "not yet locked")
            if model
            else None
            for name, model in candidates.items()
        }

    def get_origin(self) -> dict[str, Any]:
        """Return the report's `source`, `ledger` and `data_note` fields."""
        settings = self.study.settings.study
        ledger = LedgerOrigin(
            endpoint=self.lock.endpoint,
            lock_id=self.stored.lock_id,
            as_of=self.moment.time,
            time_zone=settings.time_zone,
            mode=self.moment.controls.mode,
            head=self._head,
        )
        return {"source": settings.name, "ledger": ledger, "data_note": settings.data_note}

    def read(self, fields: Sequence[Field], may_be_empty: bool = False) -> Rows:
        """Return `fields` for the cases that the selected models can be evaluated on.

        `may_be_empty` allows a therapy lock none of whose decisions has an outcome yet.

        Raises:
            CaselockError: A required field is not stored or has the wrong type, or no case remains.
        """
        fields = deduplicate_fields(fields)
        inputs = [column for model in self._models.values() for column in model.lock.inputs]
        columns = [*self.study.stored_columns, *inputs, *self.study.list_lock_inputs(self.lock)]
        if any(field.competing for field in fields):
            raise CaselockError(
                "A survival endpoint records one type of event.\n"
                "Run `caselock analyze survival` with --competing-event on a table that has both."
            )
        if (key := (may_be_empty, *self._models)) not in self._cached_rows:
            with self.study.workspace.ledger(read_only=True) as ledger:
                self._cached_rows[key] = self._read_evaluable_cases(ledger, columns, may_be_empty)
        rows = self._cached_rows[key]
        derived_columns = self._get_outcome_columns(rows.frame, fields)
        biomarkers = BiomarkerInputs.from_lock(self.lock, self.study.context)
        if biomarkers and any(field.name in VARIABLES for field in fields):
            derived_columns |= biomarkers.get_report_variables(rows.frame).to_dict()
        for name, model in self._models.items():
            if any(field.name == name or field.name.startswith(f"{name}_") for field in fields):
                derived_columns |= self._compute_score_columns(name, model, rows.frame)
        name_by_key = {normalize_category(column.name): column.name for column in columns}
        values = []
        for field in fields:
            stored = (
                rows.frame[name_by_key[normalize_category(field.name)]]
                if normalize_category(field.name) in name_by_key
                else None
            )
            value = derived_columns.get(field.name, stored)
            if value is None and not field.optional:
                raise CaselockError(
                    f'The ledger has no column "{field.name}". It has: '
                    f"{join_names(list(name_by_key.values()))}.\n"
                    "Add it to subgroups under [intake] in caselock.toml, and ingest the cases again."
                )
            if value is not None and (value.count() or not field.optional):
                values.append(self._convert_column(value.alias(field.name), field))
        frame = rows.frame.select(
            *values,
            pl.col("patient_id").rank("dense").alias(PATIENT),
            pl.col("cohort").alias(COHORT),
            _IS_CALIBRATION.alias(INTERNAL),
        )
        return replace(rows, frame=frame).drop_incomplete(fields)

    def _read_evaluable_cases(self, ledger: Ledger, columns: Sequence[Column], may_be_empty: bool) -> Rows:
        """Return an unbiased sample of the cases with an outcome, without the models' development
        patients.
        """
        until, endpoint = self.moment.event, self.lock.endpoint
        undecided = read_cases_not_decided_by(ledger, self.stored, columns, until)
        if build_policy(self.lock.settings).gives_advice:  # only recorded recommendations are evaluated
            undecided = undecided.clear()
        arrival = pl.when("before_outcome").then(pl.lit("prospective")).otherwise(pl.lit("replay"))
        decided = (
            read_counted_decisions(ledger, self.stored, until, columns)
            .filter(pl.col("counted_as") != "replaced")
            .with_columns(
                cohort=pl.when("external").then(pl.lit("external")).otherwise(arrival),
                held=pl.col("decided_score").is_null(),  # a case that failed scoring is not rescored
            )
            .select(*undecided.columns, "details", *_TREATMENT_COLUMNS)
        )
        frame = pl.concat([decided, undecided], how="diagonal_relaxed").sort("accessioned_at", "match_id")
        rows = self._drop_outside_period(Rows(frame, frame.height))

        if eligibility := self.lock.settings.eligibility:
            is_unknown = pl.coalesce(build_eligibility_failures(eligibility)).is_not_null()
            rows = rows.drop(match_ineligible(eligibility) | is_unknown, "the endpoint does not apply to it")

        models = self._models.values()
        trained = read_member_patients(
            ledger, [model.lock.model.digest for model in models if model.lock.model]
        )
        calibrated = read_member_patients(ledger, [model.lock_id for model in models if model.lock_id])
        if any(model.lock_id is None for model in models):
            calibrated = pl.concat([calibrated, read_cohort_patients(ledger)])
        trained, calibrated = map(read_merges(ledger, until).expand_ids, (trained, calibrated))
        used_in_development = match_patients(pl.col("patient_id"), calibrated) & ~_IS_CALIBRATION
        used_in_development |= match_patients(pl.col("patient_id"), trained) | pl.col("development_patient")
        rows = rows.drop(used_in_development, "the patient helped to make the model or its thresholds")
        for model in models:
            if biomarkers := BiomarkerInputs.from_lock(model.lock, self.study.context):
                patient_ids = rows.frame["patient_id"]
                trained_on = patient_ids.is_in(biomarkers.find_training_patients(patient_ids))
                rows = rows.drop(trained_on, "the segmenter or detector was trained on the patient")

        # In live mode most rule-outs get no outcome. Applying the audit draw to all zones removes that bias.
        live = rows.frame.filter(~_IS_CALIBRATION).join(
            read_verified_fractions(ledger, endpoint, until), on="match_id"
        )
        if secret := read_audit_secret(ledger):
            numbers = draw_audit_numbers(secret, endpoint, live["drawn_id"])
            unsampled_ids = [
                case
                for case, number, verified_fraction in zip(
                    live["match_id"], numbers, live["share"], strict=True
                )
                if number >= verified_fraction
            ]
            is_unsampled = (
                pl.col("match_id").is_in(pl.Series(unsampled_ids, dtype=pl.String).implode())
                & ~_IS_CALIBRATION
            )
            rows = rows.drop(
                is_unsampled, "it was decided live, outside the random sample that is always verified"
            )
        if build_policy(self.lock.settings).gives_advice and not rows.frame["label"].count():
            if not may_be_empty:
                raise CaselockError(
                    "No case that this lock decided has an outcome yet.\nIngest their outcomes."
                )
            return Rows(rows.frame.clear(), 0)
        return rows.drop(pl.col("label").is_null(), "it has no outcome yet")

    def _drop_outside_period(self, rows: Rows) -> Rows:
        accessioned, zone = pl.col("accessioned_at"), self.study.settings.study.time_zone
        if self._start or self._end:
            rows = rows.drop(accessioned.is_null() & ~_IS_CALIBRATION, "it has no accession date")
        for time, is_outside, words in ((self._start, lt, "before"), (self._end, ge, "at or after")):
            if time:
                condition = is_outside(accessioned, time.astimezone(UTC)) & ~_IS_CALIBRATION
                rows = rows.drop(condition, f"it was accessioned {words} {format_time(time, zone)}")
        return rows

    def _get_outcome_columns(self, cases: pl.DataFrame, fields: Sequence[Field]) -> dict[str, pl.Series]:
        """Match fields by kind and not by name, since a covariate may be called `surgery` or `response`."""
        columns = {"truth": cases["label_class"], "time": cases["time"]}
        if self.time_unit:
            columns["event"] = cases["label"].replace_strict(
                {True: "yes", False: "no"}, return_dtype=pl.String
            )
        columns |= {field.name: cases["label"] for field in fields if field.kind in ("label", "event")}
        return columns | {name: cases[name] for name in ("cohort", "accessioned_at", *_TREATMENT_COLUMNS)}

    def _compute_score_columns(
        self, name: str, model: ComparedLock, cases: pl.DataFrame
    ) -> dict[str, pl.Series]:
        """Return the column `name`, and `name_CLASS` for each class. Missing scores are inferred now."""
        scores, details = cases["decided_score"].clone(), cases["details"].cast(pl.String).clone()
        if model.lock_id != self.stored.lock_id:
            scores, details = scores.clear(scores.len()), details.clear(details.len())
        unscored = (details if self.classes else scores).is_null()
        if unscored.any():
            inferred = infer_scores(
                load_locked_predictor(self.study, model.lock), cases.filter(unscored).drop("details")
            )
            scores.scatter(unscored.arg_true(), inferred["score"])
            details.scatter(unscored.arg_true(), inferred["details"].cast(pl.String))
        columns = {name: scores}
        if self.classes:
            details_dtype = pl.Struct({"classes": pl.Struct(dict.fromkeys(self.classes, pl.Float64))})
            class_scores = details.str.json_decode(details_dtype).struct.field("classes").struct.unnest()
            columns |= {f"{name}_{column.name}": column for column in class_scores}
            columns[f"{name}_{self.labels.positive_class}"] = scores  # the score that thresholds apply to
        return columns

    def _convert_column(self, value: pl.Series, field: Field) -> pl.Series:
        if field.kind == "category":
            return parse_category(value)
        if value.dtype != pl.String:
            return value
        typed = parse_variable(value, set(), self.study.settings.intake.decimal, field.strict)
        if field.kind == "number" and typed.dtype == pl.String:
            raise CaselockError(f"{field.name} holds text, where scores are needed.\nName another column.")
        return typed
