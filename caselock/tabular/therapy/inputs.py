"""Conversion of a patient table to features, eligibility and a cohort, with the leakage guards."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Self

import numpy as np
import polars as pl

from caselock.errors import CaselockError
from caselock.schemas.columns import Column
from caselock.schemas.frozen import Frozen
from caselock.schemas.policy import Outcome
from caselock.schemas.therapy import Limits, Plan, TherapySettings
from caselock.stats.arrays import Flags, Floats
from caselock.stats.policy.cohort import Cohort
from caselock.tabular.encoding import encode_columns, fit_column_limits, list_encoded_names
from caselock.tabular.leakage import is_outcome_copy, is_post_treatment_name

MAX_FEATURES = 480
UNKNOWN_PLAN = "the plan received is not one of the plans"
_STATUS_WORDS = dict.fromkeys(("positive", "pos", "+", "true", "yes"), True)
_STATUS_WORDS |= dict.fromkeys(("negative", "neg", "-", "false", "no"), False)
_STATUS_NUMERALS = {"1": True, "+1": True, "0": False, "-1": False}
_TREATMENT_PATTERN = re.compile(
    r"treatment|neoadjuvant|chemo[\W_]|(received|arm|plan|regimen|dose|(n|num)?[\W_]?cycles|anti[\W_]?her2)$"
    r"|(trastuzumab|herceptin|pertuzumab|taxane|paclitaxel|docetaxel|anthracycline|carboplatin)$",
    re.IGNORECASE,
)
_COPY_CORRELATION = 0.9


def list_declared_columns(settings: TherapySettings) -> list[Column]:
    """Return the input columns of `settings`. A rule's column is one too, because it influenced the plan."""
    categories = [*settings.statuses, *settings.categorical]
    names = dict.fromkeys(
        [*settings.statuses, *settings.bounded_columns, *settings.features, *settings.categorical]
    )
    return [Column(name=name, kind="category" if name in categories else "number") for name in names]


def refuse_late_names(
    names: Iterable[str], headers: Mapping[str, str], extra_patterns: Iterable[str] = ()
) -> None:
    """Reject inputs whose names suggest the treatment, an outcome or anything else unknown at diagnosis.

    Args:
        names: The inputs' names.
        headers: The file's header for each renamed input, which is checked too.
        extra_patterns: Further names to reject, as glob patterns.

    Raises:
        CaselockError: If a name or a header matches.
    """
    patterns = [_normalise_name(pattern) for pattern in extra_patterns]
    for input_name in names:
        for name in (input_name, headers.get(input_name, input_name)):
            listed = any(fnmatchcase(_normalise_name(name), pattern) for pattern in patterns)
            if listed or is_post_treatment_name(name) or _TREATMENT_PATTERN.match(name):
                raise CaselockError(
                    f'"{name}" cannot be a feature: by its name it is the treatment, an outcome, or '
                    "otherwise unknown at diagnosis.\nLeave it out. If it is known, rename it in the file."
                )


def refuse_outcome_copies(cohort: Cohort) -> None:
    """Raise `CaselockError` if a feature of `cohort` ranks patients almost as an outcome does."""
    for name, values in zip(cohort.feature_names, cohort.features.T, strict=True):
        if any(is_outcome_copy(values, outcome, _COPY_CORRELATION) for outcome in cohort.outcomes.values()):
            raise CaselockError(
                f'"{name}" cannot be a feature: it is a near-copy of the outcome, so it cannot have been '
                "known at diagnosis.\nLeave it out."
            )


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.casefold())


def infer_status_spellings(name: str, values: pl.Series) -> dict[str, bool]:
    """Return whether each spelling of the status column `name` means positive.

    Only numerals that occur in `values` are included, because 1 is positive as a status but negative as a
    HER2 score.

    Raises:
        CaselockError: If the numerals are ambiguous.
    """
    numerals = {value for value in values.drop_nulls().unique() if re.fullmatch(r"[+-]?\d+\+?", value)}
    if not numerals <= _STATUS_NUMERALS.keys() or {"0", "-1"} <= numerals:
        raise CaselockError(
            f"{name} holds {', '.join(sorted(numerals)[:6])}, so it is not clear which values are positive.\n"
            f'Declare them in the settings: spellings.{name} = {{ positive = ["3"], negative = ["0", "1"] }}'
        )
    return _STATUS_WORDS | {numeral: _STATUS_NUMERALS[numeral] for numeral in sorted(numerals)}


class Inputs(Frozen):
    """The column encoding and rules fixed by training. Categories must be case-folded, as by `read_table`."""

    plans: dict[str, Plan]
    statuses: dict[str, dict[str, bool]]
    """For each status, what each spelling means."""
    others: tuple[Column, ...]

    @classmethod
    def fit(cls, settings: TherapySettings, patients: pl.DataFrame) -> Self:
        """Learn the spellings, levels and ranges of the columns in `settings` from `patients`.

        Raises:
            CaselockError: If an input is unknown at diagnosis by its name, a status is ambiguous, or there
                are over `MAX_FEATURES` features.
        """
        refuse_late_names(
            (column.name for column in list_declared_columns(settings)), {}, settings.never_features
        )
        statuses = {
            name: settings.spellings[name].truth
            if name in settings.spellings
            else infer_status_spellings(name, patients[name])
            for name in settings.statuses
        }
        others = tuple(
            # A required input's absence is quarantined. A rule's goes to review, with the reason.
            fit_column_limits(
                column, patients[column.name], signed=column.name in settings.signed
            ).model_copy(update={"required": column.name not in settings.bounded_columns})
            for column in list_declared_columns(settings)
            if column.name not in statuses
        )
        inputs = cls(plans=settings.plans, statuses=statuses, others=others)
        if len(inputs.names) > MAX_FEATURES:
            raise CaselockError(
                f"There are {len(inputs.names):,} features, counting each level of a category, and the limit "
                f"is {MAX_FEATURES}.\nUse fewer, such as pathway scores in place of genes."
            )
        return inputs

    @property
    def columns(self) -> list[Column]:
        """The input columns, statuses first."""
        return [*(Column(name=name, kind="category") for name in self.statuses), *self.others]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the encoded features, in which a category has a column for each level."""
        return (*self.statuses, *(name for column in self.others for name in list_encoded_names(column)))

    @property
    def failure(self) -> pl.Expr:
        """An expression for why a patient's inputs are unusable, or null. Its text includes no cell value."""
        missing = (
            pl.when(pl.col(column.name).is_null()).then(pl.lit(f"{column.name} is missing"))
            for column in self.columns
        )
        unclear = (
            pl.when(self.parse_status(name).is_null()).then(
                pl.lit(f"{name} is neither positive nor negative")
            )
            for name in self.statuses
        )
        return pl.coalesce(*missing, *unclear).alias("failure")

    def parse_status(self, name: str) -> pl.Expr:
        """Return an expression for whether the column `name` is positive. An unknown spelling gives null."""
        return pl.col(name).replace_strict(self.statuses[name], default=None, return_dtype=pl.Boolean)

    def encode_features(self, patients: pl.DataFrame) -> Floats:
        """Return the feature matrix of `patients`, with the columns in `names`."""
        statuses = patients.with_columns(self.parse_status(name) for name in self.statuses)
        return np.ascontiguousarray(encode_columns(statuses, self.columns))

    def find_broken_rules(self, patients: pl.DataFrame) -> pl.DataFrame:
        """Return a column for each plan, with the first rule that each of `patients` fails, or null."""
        return patients.select(
            pl.coalesce(
                *(
                    pl.when(met).then(None).otherwise(pl.lit(text))
                    for met, text in self._build_rule_checks(plan)
                ),
                pl.repeat(None, pl.len(), dtype=pl.String),
            ).alias(str(index))
            for index, plan in enumerate(self.plans.values())
        )

    def compute_eligibility(self, patients: pl.DataFrame) -> Flags:
        """Return whether each of `patients` meets every rule, by patient and plan."""
        return self.find_broken_rules(patients).select(pl.all().is_null()).to_numpy()

    def build_cohort(self, patients: pl.DataFrame, outcomes: Mapping[Outcome, str]) -> Cohort:
        """Convert `patients` to arrays.

        Args:
            patients: Rows without a `failure`, with a plan name in `received`.
            outcomes: The column of each outcome.

        Raises:
            CaselockError: If a feature is a near-copy of an outcome.
        """
        grouping_names = list(self.statuses)[:1]
        cohort = Cohort(
            plans=tuple(self.plans),
            received=patients["received"].replace_strict(list(self.plans), range(len(self.plans))).to_numpy(),
            outcomes={
                name: patients[column].cast(pl.Float64).to_numpy() for name, column in outcomes.items()
            },
            features=self.encode_features(patients),
            feature_names=self.names,
            eligible=self.compute_eligibility(patients),
            groups={
                label: patients.select(self.parse_status(name) == positive).to_series().to_numpy()
                for name in grouping_names
                for label, positive in (("negative", False), ("positive", True))
            },
            grouped_by="".join(grouping_names),
        )
        refuse_outcome_copies(cohort)
        return cohort

    def _build_rule_checks(self, plan: Plan) -> Iterator[tuple[pl.Expr, str]]:
        for name, rule in plan.requires.items():
            if isinstance(rule, Limits):
                if rule.minimum is not None:
                    yield pl.col(name) >= rule.minimum, f"It requires {name} of at least {rule.minimum:g}."
                if rule.maximum is not None:
                    yield pl.col(name) <= rule.maximum, f"It requires {name} of at most {rule.maximum:g}."
            else:
                yield self.parse_status(name) == (rule == "positive"), f"It requires {name} to be {rule}."
