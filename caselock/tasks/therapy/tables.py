"""Column aliases and settings for analysing a table of treated patients without a workspace."""

import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.headers import normalize_header
from caselock.intake.table import load_bytes, read_headers
from caselock.intake.text import decode_text
from caselock.policies import build_policy
from caselock.schemas.columns import normalize_category
from caselock.schemas.settings import PCR_LABELS, Settings
from caselock.schemas.therapy import MAX_PLANS
from caselock.stats.arrays import Flags
from caselock.tasks.ingestion.source import Source

HER2 = "her2_status"
_COLUMN_ALIASES = {
    "received": ("CURRENT_TP", "treatment_arm", "treatment_plan"),
    "recommended": ("REC_TP",),
    "response": ("resp.pCR", "pCR"),
    "rcb": ("RCB.score",),
    "patient_id": ("Trial.ID",),
    HER2: ("HER2stat", "HER2"),
}


def read_source_headers(source: Source) -> list[str]:
    """Return the headers of `source`, using the known column names to locate the header row."""
    known_names = [name for column, aliases in _COLUMN_ALIASES.items() for name in (column, *aliases)]
    return read_headers(source.path, [*known_names, *source.mapping.values()], source.conventions)


def map_column_aliases(source: Source, names: Iterable[str]) -> tuple[Source, list[str]]:
    """Map each of `names` that `source` lacks to a known alias, such as `resp.pCR` for `response`.

    Returns:
        The mapped source, and a remark for the report if any alias was used.
    """
    present = {normalize_header(header): header for header in read_source_headers(source)}
    mapping = {}
    for column in names:
        keys = [key for key in map(normalize_header, _COLUMN_ALIASES.get(column, ())) if key in present]
        if keys and column not in source.mapping and normalize_header(column) not in present:
            mapping[column] = present[keys[0]]
    description = ", ".join(f"{header} as {column}" for column, header in mapping.items())
    mapped = replace(
        source, mapping={**source.mapping, **mapping}, labels=source.labels.fill_defaults(PCR_LABELS)
    )
    return mapped, [f"Read {description}."] if mapping else []


def load_scorer_settings(path: Path | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the therapy scorer table and the column mapping of `path`, or of the template if it is None.

    Raises:
        CaselockError: If the file is invalid, or does not have exactly one therapy endpoint.
    """
    from caselock.tasks.study import read_template

    try:
        document = tomllib.loads(decode_text(load_bytes(path)) if path else read_template("therapy"))
    except (tomllib.TOMLDecodeError, FileError) as error:
        raise CaselockError(f"{path}: {error}") from None
    settings = Settings.from_user(document, str(path))
    scorers = [
        endpoint.scorer for endpoint in settings.endpoints.values() if build_policy(endpoint).gives_advice
    ]
    if len(scorers) != 1:
        raise CaselockError(
            f"{path} needs one endpoint with plans.\n`caselock init DIR --template therapy` writes one."
        )
    scorer = {key: value for key, value in scorers[0].items() if key != "kind"}
    if path and isinstance(weights := scorer.get("weights"), str):
        scorer["weights"] = str(path.parent / Path(weights).expanduser())
    outcome_columns = {"label": "response", "received": "received", "rcb": "rcb"}
    outcomes = {
        outcome_columns[name]: header
        for name, header in settings.intake.outcomes.items()
        if name in outcome_columns
    }
    return scorer, settings.intake.cases | outcomes


def fold_categories(frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return `frame` with the columns `names` case-folded, as the ledger stores them."""
    spellings = {name: frame[name].drop_nulls().unique().to_list() for name in names}
    return frame.with_columns(
        pl.col(name).replace_strict(
            {spelling: normalize_category(spelling) for spelling in values},
            default=None,
            return_dtype=pl.String,
        )
        for name, values in spellings.items()
    )


def build_group_masks(values: pl.Series, max_groups: int = MAX_PLANS) -> dict[str, Flags]:
    """Return a row mask for each distinct value, with nulls as "missing".

    Raises:
        CaselockError: If `values` has more than `max_groups` distinct values.
    """
    values = values.cast(pl.String).str.strip_suffix(".0").fill_null("missing")
    if (levels := values.unique().sort()).len() > max_groups:
        raise CaselockError(
            f"{values.name} has {levels.len():,} values, and the limit is {max_groups}.\nMerge some of them."
        )
    return {level: (values == level).to_numpy() for level in levels}
