"""The design matrix of a regression, with its reference levels, units and interactions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caselock.errors import CaselockError
from caselock.runtime.names import join_names
from caselock.schemas.columns import Labels, normalize_category
from caselock.schemas.evidence.association import PRODUCT_SIGN
from caselock.stats.arrays import Floats
from caselock.stats.evidence.covariates import (
    LARGEST_NUMBER,
    Covariates,
    check_level_count,
    encode_groups,
    is_numeric,
)

EVENTS_PER_TERM = 10
MAX_INTERACTION_COLUMNS = 100
type TermKey = tuple[str, str | None, str | None]
"""A column's variable, and for a category its level and the reference level."""


@dataclass(frozen=True)
class Formula:
    """How the variables enter a regression.

    Attributes:
        reference: The reference level of a category, by name. Default: its most frequent level.
        per: The change in a numeric variable that its ratio refers to, by name. Default: 1.
        interactions: Pairs of a variable and the variable that may modify its effect.
    """

    reference: Mapping[str, str] = field(default_factory=dict)
    per: Mapping[str, float] = field(default_factory=dict)
    interactions: Sequence[tuple[str, str]] = ()

    def check_names(self, variables: Collection[str]) -> None:
        """Raise `CaselockError` if this formula repeats a pair, or names a variable not among `variables`."""
        for name in (*self.reference, *self.per, *(name for pair in self.interactions for name in pair)):
            if name not in variables:
                raise CaselockError(
                    f'"{name}" is not a variable of the model.\n'
                    "Add it with --adjust, or remove it from --reference, --per and --interaction."
                )
        if "score" in self.reference:
            raise CaselockError(
                "The score is a number, which has no reference level.\nRemove it from --reference."
            )
        if len({frozenset(pair) for pair in self.interactions if pair[0] != pair[1]}) < len(
            self.interactions
        ):
            raise CaselockError(
                "An interaction is repeated, or names one variable twice.\nGive each pair once."
            )

    def has_interaction(self, name: str) -> bool:
        """Return whether the variable `name` is part of an interaction."""
        return any(name in pair for pair in self.interactions)


@dataclass(frozen=True)
class Contrasts:
    """The effects of `variable` at each value of `modifier`, as weights on the columns of a design."""

    variable: str
    modifier: str
    weights: list[tuple[int, str, Floats | None]]
    """A column of `variable`, a value of `modifier`, and the weights, or None if they are not estimable."""

    @property
    def name(self) -> str:
        """The `variable` of the interaction's terms."""
        return f"{self.variable}{PRODUCT_SIGN}{self.modifier}"


@dataclass(frozen=True)
class Design:
    """A full-rank design matrix without an intercept, and notes on the columns that were omitted."""

    terms: list[TermKey]
    matrix: Floats
    notes: list[str]
    units: Mapping[str, float]
    interactions: list[Contrasts]

    def describe_column(self, column: int) -> dict[str, Any]:
        """Return the fields of `Term` that identify the column with index `column`."""
        variable, level, reference = self.terms[column]
        return {"variable": variable, "level": level, "reference": reference, "per": self.units.get(variable)}

    def group_columns(self) -> dict[str, list[int]]:
        """Return the column indices of each variable and interaction."""
        columns: dict[str, list[int]] = {}
        for column, (variable, _, _) in enumerate(self.terms):
            columns.setdefault(variable, []).append(column)
        return columns

    def standardise_matrix(self) -> tuple[Floats, Floats]:
        """Return the matrix with mean 0 and variance 1 in each column, and the standard deviations."""
        scale = self.matrix.std(axis=0)
        return (self.matrix - self.matrix.mean(axis=0)) / scale, scale

    def warn_if_few_events(self, event_count: int) -> list[str]:
        """Return a note if `event_count` is under `EVENTS_PER_TERM` for each term."""
        if event_count >= EVENTS_PER_TERM * len(self.terms):
            return []
        return [
            f"The model has {event_count / len(self.terms):.1f} events for each term. With fewer than "
            f"{EVENTS_PER_TERM}, ratios tend to be exaggerated."
        ]


@dataclass(frozen=True)
class _Encoding:
    """One variable's columns, and how they enter a product."""

    columns: dict[TermKey, Floats]
    origin: float
    origin_label: str
    """The value at which the variable's factors in a product, its columns minus `origin`, are 0."""
    factors_by_value: dict[str, Sequence[float]]
    """Those factors at each level, or at the quartiles of a measurement."""


def build_design(covariates: Covariates, size: int, formula: Formula | None = None) -> Design:
    """Build the design matrix of `covariates`, each of which has `size` values and none missing.

    A constant or collinear column is omitted, and named in the notes. An interaction of `formula` is
    included if both its variables are. In a product, a measurement is centred at its median.

    Raises:
        CaselockError: A number is not finite or is extreme, a category has too many levels, or a reference
            level or unit does not suit its variable.
    """
    formula = formula or Formula()
    pairs = [pair for pair in formula.interactions if covariates.keys() >= set(pair)]
    encodings = {name: _encode_covariate(name, values, size, formula) for name, values in covariates.items()}
    candidates = {key: column for encoding in encodings.values() for key, column in encoding.columns.items()}
    units, notes = dict(formula.per), []
    for names in pairs:
        first, second = (encodings[name] for name in names)
        if len(first.columns) * len(second.columns) > MAX_INTERACTION_COLUMNS:
            raise CaselockError(
                f"The interaction of {names[0]} and {names[1]} has over {MAX_INTERACTION_COLUMNS} terms.\n"
                "Merge some levels."
            )
        for (first_key, left), (second_key, right) in product(first.columns.items(), second.columns.items()):
            candidates[_multiply_terms(first_key, second_key)] = (left - first.origin) * (
                right - second.origin
            )
        if any(name in formula.per for name in names):
            units[PRODUCT_SIGN.join(names)] = formula.per.get(names[0], 1) * formula.per.get(names[1], 1)
        notes.append(
            f"With their interaction, the adjusted ratio for {names[0]} holds where {names[1]} is "
            f"{second.origin_label}, and that for {names[1]} where {names[0]} is {first.origin_label}."
        )

    terms, basis = [], [np.full(size, size**-0.5)]
    for key, column in candidates.items():
        residual = column - column.mean()
        centred_norm = np.linalg.norm(residual)
        for direction in basis:
            residual -= (residual @ direction) * direction
        if np.linalg.norm(residual) <= 1e-7 * centred_norm:
            cause = "follows from the terms before it" if np.ptp(column) else "is the same for everyone"
            notes.append(f"{key[0] if key[1] is None else f'{key[0]}: {key[1]}'} {cause}, and is left out.")
            continue
        basis.append(residual / np.linalg.norm(residual))
        terms.append(key)
    matrix = np.array([candidates[key] for key in terms]).T if terms else np.empty((size, 0))
    contrasts = [_build_contrasts(names, encodings, candidates, terms, matrix) for names in pairs if terms]
    return Design(terms, matrix, notes, units, contrasts)


def _multiply_terms(first: TermKey, second: TermKey) -> TermKey:
    def join_parts(index: int) -> str:
        return PRODUCT_SIGN.join(part for key in (first, second) if (part := key[index]) is not None)

    return join_parts(0), join_parts(1) or None, join_parts(2) or None


def _build_contrasts(
    names: tuple[str, str],
    encodings: Mapping[str, _Encoding],
    candidates: Mapping[TermKey, Floats],
    terms: Sequence[TermKey],
    matrix: Floats,
) -> Contrasts:
    """A contrast is estimable if it gives each omitted column the weight that the retained ones imply."""
    variable, modifier = (encodings[name] for name in names)
    scale = matrix.std(axis=0)
    aliases = {
        key: np.linalg.lstsq((matrix - matrix.mean(axis=0)) / scale, column - column.mean())[0] / scale
        for key, column in candidates.items()
        if key not in terms
    }
    contrasts: list[tuple[int, str, Floats | None]] = []
    for key in (key for key in variable.columns if key in terms):
        for value, factors in modifier.factors_by_value.items():
            product_keys = [_multiply_terms(key, other) for other in modifier.columns]
            weight_by_key = {key: 1.0} | dict(zip(product_keys, factors, strict=True))
            weights = np.array([weight_by_key.get(term, 0.0) for term in terms])
            is_estimable = all(
                np.isclose(weights @ alias, weight_by_key.get(omitted, 0), atol=1e-6)
                for omitted, alias in aliases.items()
            )
            contrasts.append((terms.index(key), value, weights if is_estimable else None))
    return Contrasts(*names, contrasts)


def _encode_covariate(name: str, values: ArrayLike, size: int, formula: Formula) -> _Encoding:
    if is_numeric(values) and name not in formula.reference:
        return _encode_numbers(name, np.asarray(values, dtype=np.float64), size, formula)
    if name in formula.per:
        raise CaselockError(f"{name} is a category, which has no unit.\nRemove it from --per.")
    levels, codes = encode_groups(values, size, name)
    check_level_count(levels, name)
    reference = int(np.bincount(codes).argmax())
    if name in formula.reference:
        reference = _find_level(name, levels, formula.reference[name])
    if len(levels) == 1:
        return _Encoding({(name, None, None): np.zeros(size)}, 0, levels[0], {levels[0]: [0]})
    others = [code for code in range(len(levels)) if code != reference]
    return _Encoding(
        {(name, levels[code], levels[reference]): (codes == code).astype(np.float64) for code in others},
        0,
        levels[reference],
        {level: [float(code == other) for other in others] for code, level in enumerate(levels)},
    )


def _encode_numbers(name: str, numbers: Floats, size: int, formula: Formula) -> _Encoding:
    if numbers.shape != (size,) or not np.isfinite(numbers).all():
        raise CaselockError(f"{name} must hold one finite number for each case.")
    if not 1 / LARGEST_NUMBER < (per := formula.per.get(name, 1)) < LARGEST_NUMBER:
        raise CaselockError(f"The unit of {name} is {per:g}.\nGive a positive number, as in --per age=10.")
    if (
        largest := float(np.abs(numbers).max(initial=0)) / per
    ) and not 1 / LARGEST_NUMBER < largest < LARGEST_NUMBER:
        raise CaselockError(f"{name} reaches {largest:g}, which no model can be fitted to.\nRescale it.")
    values, origin = np.empty(0), 0.0
    if formula.has_interaction(name):
        origin = (values := np.unique(numbers))[0]
        if values.size > 2:
            _, origin, _ = values = np.quantile(numbers, [0.25, 0.5, 0.75])
    return _Encoding(
        {(name, None, None): numbers / per},
        origin / per,
        f"{origin:g}",
        {f"{value:g}": [(value - origin) / per] for value in values},
    )


def _find_level(name: str, levels: Sequence[str], requested: object) -> int:
    """Match `requested` regardless of case and spacing, or else as a synonym such as "neg" for "Negative"."""
    spelling, truth = normalize_category(requested), Labels().truth
    spellings = [normalize_category(level) for level in levels]
    if spelling in spellings:
        return spellings.index(spelling)
    classes = [truth.get(level) for level in spellings]
    if spelling in truth and classes in ([True, False], [False, True]):
        return classes.index(truth[spelling])
    raise CaselockError(
        f'No analysed patient has "{requested}" in {name}. There are: {join_names(list(levels))}.\n'
        "Give one of those as the reference level."
    )
