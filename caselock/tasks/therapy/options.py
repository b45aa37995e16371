"""The options of `therapy evaluate`, and their resolution to settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from caselock.errors import CaselockError
from caselock.intake.headers import normalize_header
from caselock.schemas.frozen import Frozen
from caselock.schemas.therapy import Learner, TherapySettings
from caselock.tabular.therapy.evaluation import FOLDS
from caselock.tasks.ingestion.source import Source
from caselock.tasks.omics.feature_table import match_columns
from caselock.tasks.therapy.tables import HER2, load_scorer_settings, map_column_aliases, read_source_headers


class Options(Frozen):
    """Options that override the `settings` file, or the therapy template if there is none."""

    settings: Path | None = None
    external: Path | None = None
    plan: tuple[str, ...] = ()
    feature: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    signed: tuple[str, ...] = ()
    method: dict[str, Any] = Field(default_factory=dict)
    compare: tuple[Learner, ...] = ()
    folds: int = Field(FOLDS, ge=2, le=20)
    randomised: bool = False
    device: str = "auto"
    save_model: Path | None = None


def resolve_settings(source: Source, options: Options) -> tuple[TherapySettings, Mapping[str, str]]:
    """Merge `options` with the settings file, expanding column patterns against the headers of `source`.

    Returns:
        The settings, and the settings file's header for each renamed column.

    Raises:
        CaselockError: If a pattern matches no column, or the merged settings are invalid.
    """
    scorer, headers = load_scorer_settings(options.settings)
    if options.plan:
        # The template's rules are for tables like the paper's: another study's TP1 is another plan.
        use_rules = options.settings or normalize_header(HER2) in map(
            normalize_header, read_source_headers(source)
        )
        declared = scorer["plans"] if use_rules else {}
        known = {name.casefold(): plan for name, plan in declared.items()}
        scorer["plans"] = {name: known.get(name.casefold(), {}) for name in options.plan}
    if not options.settings:
        columns = {
            *map_column_aliases(source, ["rcb"])[0].mapping,
            *map(normalize_header, read_source_headers(source)),
        }
        scorer["outcome"] = "rcb" if "rcb" in columns else "pcr"
    settings = TherapySettings.from_user(scorer | options.method, str(options.settings or "options"))
    if not (options.feature or options.categorical):
        if options.exclude or options.signed:
            raise CaselockError(
                "--exclude and --signed choose among the columns of --feature.\nGive that too."
            )
        return settings, headers

    # A rule's column is a feature already, under the rule's name for it.
    rule_columns = [*settings.statuses, *settings.bounded_columns]
    mapping = {**headers, **map_column_aliases(source, rule_columns)[0].mapping}
    excluded_keys = {
        normalize_header(name) for column in rule_columns for name in (column, mapping.get(column, column))
    }
    excluded_keys |= set(map(normalize_header, expand_column_patterns(options.exclude, source)))
    categories, numbers, signed = (
        [
            name
            for name in expand_column_patterns(patterns, source)
            if normalize_header(name) not in excluded_keys
        ]
        for patterns in (options.categorical, options.feature, options.signed)
    )
    numbers = [name for name in numbers if name not in categories]
    inputs = {
        "features": numbers,
        "categorical": categories,
        "signed": [name for name in signed if name in numbers],
    }
    return TherapySettings.from_user(settings.model_dump() | inputs, "options"), headers


def expand_column_patterns(patterns: Sequence[str], source: Source, option: str = "--feature") -> list[str]:
    """Return the headers of `source` that match `patterns`, which the user gave as `option`.

    A pattern is a name, a name with *, or FIRST..LAST for the columns from one to the other.
    """
    headers, names = read_source_headers(source), []
    for pattern in patterns:
        if pattern in source.mapping:
            names.append(pattern)
        elif ".." in pattern and pattern not in headers:
            ends = [headers.index(match_columns([end], headers, option)[0]) for end in pattern.split("..", 1)]
            names += headers[min(ends) : max(ends) + 1]
        else:
            names += match_columns([pattern], headers, option)
    return list(dict.fromkeys(names))
