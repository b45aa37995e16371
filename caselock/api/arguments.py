"""Conversion of the API's arguments to what the steps take, and the keywords that functions share."""

from __future__ import annotations

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args, get_origin

from caselock.errors import CaselockError

if TYPE_CHECKING:
    from caselock.intake.frames import TableInput
    from caselock.schemas.frozen import Frozen
    from caselock.tasks.ingestion.source import Source

type PathInput = str | os.PathLike[str]
type Names = str | Iterable[str]
"""One name, or several."""
type Numbers = float | Iterable[float]
type LabelSpellings = str | int | Iterable[str | int]
type Data = TableInput | Source
"""A file's path, a pandas or polars frame, or a `Source`."""

_KEYWORDS_BY_FLAG = {"column": "columns", "from": "start", "to": "end", "all": "include_closed"}


class FormatOptions(TypedDict, total=False):
    """How to read a table's cells.

    Attributes:
        positive: The spellings of the positive class, or of an event, such as "malignant" or [2, 3].
        negative: The spellings of the negative class, or of censoring.
        decimal: The decimal mark of a text file, if it is ambiguous.
        sheet: The sheet of a workbook.
        patient_id_pattern: A regular expression whose first group is the patient within `patient_id`.
    """

    positive: LabelSpellings | None
    negative: LabelSpellings | None
    decimal: Literal[".", ","] | None
    sheet: str | None
    patient_id_pattern: str | None


class TableOptions(FormatOptions, total=False):
    """How to read a table.

    Attributes:
        columns: The table's header for each of caselock's column names, such as {"truth": "label"}.
    """

    columns: Mapping[str, str] | None


def resolve_path(path: PathInput) -> Path:
    """Return `path` as a `Path`. A leading ~ in a string is expanded, as a shell would."""
    return Path(os.path.expanduser(path) if isinstance(path, str) else path)  # noqa: PTH111 (never raises)


def resolve_optional_path(path: PathInput | None) -> Path | None:
    """Return `resolve_path(path)`, or None without a path."""
    return None if path is None else resolve_path(path)


def resolve_input(table: TableInput) -> Path:
    """Return the path from which the steps read `table`, which is a path or a frame."""
    from caselock.intake.frames import resolve_table

    return resolve_table(resolve_path(table) if isinstance(table, str) else table)


def resolve_matrix(matrix: TableInput) -> Path:
    """Return `resolve_input(matrix)`, but read an unnamed pandas index as the matrix's row labels."""
    index: Any = getattr(matrix, "index", None)
    if getattr(index, "names", None) == [None] and type(index).__name__ != "RangeIndex":
        matrix = matrix.rename_axis("id")  # type: ignore[union-attr]
    return resolve_input(matrix)


def convert_to_tuple(values: Any) -> tuple[Any, ...]:
    """Return the members of `values`. None has none, and a string, number, path or frame is one member."""
    if values is None:
        return ()
    is_single = (
        isinstance(values, str) or hasattr(type(values), "columns") or not isinstance(values, Iterable)
    )
    return (values,) if is_single else tuple(values)


def convert_to_names(values: Any) -> tuple[str, ...]:
    """Return the members of `values` as text, spelt as the same values in a frame's cells are read.

    The members of a mapping are "KEY=VALUE", as on the command line.
    """
    from caselock.intake.cells import format_cell

    if isinstance(values, Mapping):
        return tuple("=".join(convert_to_names(pair)) for pair in values.items())
    return tuple(
        value if isinstance(value, str) else str(format_cell(value, "number"))
        for value in convert_to_tuple(values)
    )


def normalise_options(model: type[Frozen], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not None, with a tuple for each repeatable field of `model`."""
    normalised = {name: value for name, value in options.items() if value is not None}
    for name in normalised.keys() & model.model_fields.keys():
        annotation = model.model_fields[name].annotation
        if get_origin(annotation) is tuple:
            convert = convert_to_names if get_args(annotation)[0] is str else convert_to_tuple
            normalised[name] = convert(normalised[name])
    return normalised


def validate_options[Model: Frozen](model: type[Model], **options: Any) -> Model:
    """Return `model` with the `options` that are not None, and its own defaults for the others.

    Raises:
        CaselockError: An option is unknown or invalid.
    """
    return model.from_user(normalise_options(model, options), "options")


def build_source(data: Data, options: Mapping[str, Any]) -> Source:
    """Return `data` as a `Source` that is read with the `TableOptions` among `options`.

    Raises:
        CaselockError: An option is invalid, or `data` is neither a path nor a frame.
    """
    from caselock.schemas.columns import Labels
    from caselock.schemas.settings import Conventions
    from caselock.tasks.ingestion.source import Source

    def select_options(*names: str) -> dict[str, Any]:
        return {name: options[name] for name in names if options.get(name) is not None}

    source = data if isinstance(data, Source) else Source(resolve_input(data))
    if columns := options.get("columns"):
        if not isinstance(columns, Mapping):
            raise CaselockError(
                f'columns is {columns!r}.\nPass a mapping, as in columns={{"truth": "label"}}.'
            )
        source = replace(source, mapping={name: str(header) for name, header in columns.items()})
    if spellings := select_options("positive", "negative"):
        spellings = {name: convert_to_names(values) for name, values in spellings.items()}
        source = replace(source, labels=Labels.from_user(spellings, "--positive and --negative"))
    if conventions := select_options("decimal", "sheet", "patient_id_pattern"):
        source = replace(source, conventions=Conventions.from_user(conventions, "options"))
    return source


def add_keyword_note(error: CaselockError, function: Callable[..., Any]) -> None:
    """Add a note to `error` that gives the parameter of `function` for each flag in its message."""
    parameters = inspect.signature(function).parameters
    keywords = {
        flag: _KEYWORDS_BY_FLAG.get(flag, flag.replace("-", "_"))
        for flag in re.findall(r"(?<![\w-])--([a-z][a-z-]*)", str(error))
    }
    pairs = [f"--{flag} is {keyword}=" for flag, keyword in keywords.items() if keyword in parameters]
    if pairs and not hasattr(error, "__notes__"):
        error.add_note(f"In Python, {', '.join(pairs)}")


def expand_keywords[**Parameters, Return](
    shared_options: Any,
) -> Callable[[Callable[Parameters, Return]], Callable[Parameters, Return]]:
    """Return a decorator for a function that takes `**options: Unpack[shared_options]`.

    The keys of that `TypedDict` become parameters of the function's signature and docstring, where `help` and
    a notebook's completion find them. Any other keyword raises `TypeError`.
    """

    def decorate(function: Callable[Parameters, Return]) -> Callable[Parameters, Return]:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint.__forward_arg__
            )
            for name, hint in shared_options.__annotations__.items()
        ]
        signature = signature.replace(parameters=parameters)

        @wraps(function)
        def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Return:
            for name in kwargs.keys() - signature.parameters.keys():
                from caselock.schemas.frozen import suggest_close_match

                hint = suggest_close_match(name, list(signature.parameters))
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}{hint}")
            try:
                return function(*args, **kwargs)
            except CaselockError as error:
                add_keyword_note(error, call_function)
                raise

        call_function.__signature__ = signature  # type: ignore[attr-defined]
        call_function.__doc__ = re.sub(
            r"(?m)^ +\*\*options: .*\n",
            lambda _: _collect_attribute_docs(shared_options),
            function.__doc__ or "",
        )
        return call_function

    return decorate


def _collect_attribute_docs(options: Any) -> str:
    bases = (base for base in options.__orig_bases__ if base is not TypedDict)
    attributes = textwrap.dedent((options.__doc__ or "").partition("Attributes:\n")[2])
    return "".join(map(_collect_attribute_docs, bases)) + textwrap.indent(attributes, "    ")
