"""The values of a sheet's cells, typed as openpyxl types them and formatted as text."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from caselock.intake.cells import AMBIGUOUS_NUMBER, ROW, check_row_count, format_cell
from caselock.intake.formulas import build_uncalculated_test
from caselock.intake.sheet_xml import iterate_cell_blocks
from caselock.schemas.columns import Kind

_FIRST_REGULAR_SERIAL_DATE = 61  # Excel counts 29 February 1900
_LAST_SERIAL_DATE = 73_050
_TYPED = ["n", "b", "d"]  # number, boolean and ISO 8601 date


def iterate_cells(sheet: Any, has_placeholders: bool) -> Iterator[pl.DataFrame]:
    """Yield the cells of a sheet in blocks of complete rows.

    Args:
        sheet: A read-only openpyxl sheet.
        has_placeholders: The workbook asks to be calculated on opening, so a result of 0 is a placeholder.

    Yields:
        `ROW`, `position`, `style`, `type`, `is_uncalculated`, and either the `text` of a string or error, or
        the unparsed `value` of a number, boolean or date. `number` is that value as a float, if it is one.
    """
    shared_strings = pl.Series(sheet._shared_strings, dtype=pl.String)
    cell_type, value = pl.col("type"), pl.when(pl.col("value") != "").then("value")
    index = pl.when(cell_type == "s").then(value.str.strip_chars()).cast(pl.UInt32)
    for block in iterate_cell_blocks(sheet._get_source):
        check_row_count(block[ROW][-1] if block.height else 0)
        cells = block.select(
            ROW,
            "position",
            "style",
            "type",
            is_uncalculated=build_uncalculated_test(has_placeholders),
            value=pl.when(cell_type.is_in(_TYPED)).then(value),
            number=pl.when(cell_type == "n").then(value).cast(pl.Float64, strict=False),
            text=pl.when(cell_type == "s")
            .then(pl.lit(shared_strings).gather(index))
            .when(cell_type == "inlineStr")
            .then("inline_text")
            .when(~cell_type.is_in(_TYPED))
            .then(value),
        )
        # An invalid value in any column means that the workbook is damaged.
        unusual = cells.filter(~pl.col("number").is_finite().fill_null(False), pl.col("value").is_not_null())
        for type_code, unparsed in unusual.select("type", "value").unique().iter_rows():
            _parse_value(type_code, unparsed)
        yield cells


def format_cells(cells: pl.DataFrame, sheet: Any, kind: Kind) -> pl.Series:
    """Return the text of each of `cells`, from `iterate_cells` on `sheet`, for a column of `kind`."""
    texts = cells["text"].clone()
    typed = cells.with_row_index().filter(pl.col("value").is_not_null())
    for (type_code, style), group in typed.group_by("type", "style"):
        if type_code == "n":
            formatted = group.select(_format_usual_numbers(sheet, style, kind)).to_series()
            texts.scatter(group["index"], formatted)
            group = group.filter(formatted.is_null())
        values = [_parse_value(type_code, unparsed) for unparsed in group["value"].to_list()]
        if type_code == "n":
            values = [_apply_number_format(number, sheet, style, kind) for number in values]
        texts.scatter(
            group["index"], pl.Series([format_cell(value, kind) for value in values], dtype=pl.String)
        )
    return texts


def _format_usual_numbers(sheet: Any, style: int, kind: Kind) -> pl.Expr:
    """Vectorise `_apply_number_format` and `format_cell` for usual values. The text of any other is null."""
    number, book = pl.col("number"), sheet.parent
    if style in book._timedelta_formats:
        return pl.when(False).then("value")
    if style in book._date_formats or kind == "time":
        serial = pl.when(number.is_between(_FIRST_REGULAR_SERIAL_DATE, _LAST_SERIAL_DATE)).then(number)
        milliseconds = ((serial - serial.floor()) * 86_400 * 1000).round(mode="half_to_even")
        time = pl.lit(book.epoch) + pl.duration(
            days=serial.cast(pl.Int64), milliseconds=milliseconds.cast(pl.Int64)
        )
        return time.cast(pl.String).str.strip_suffix(".000000").str.replace(" ", "T", literal=True)
    # In this range polars and Python print the same digits, without an exponent.
    text = (
        pl.when(number.abs().is_between(1e-4, 1e15, "left"))
        .then(number)
        .cast(pl.String)
        .str.strip_suffix(".0")
    )
    text = pl.when(pl.col("value") == "0").then("value").otherwise(text)
    if kind == "number":
        return pl.when(text.str.contains(f"^{AMBIGUOUS_NUMBER.pattern}$")).then(text + "0").otherwise(text)
    if kind == "id":
        return pl.when(number == number.floor()).then(text.str.zfill(_count_padded_digits(sheet, style)))
    return text


def _parse_value(type_code: str, unparsed: str) -> Any:
    if type_code == "n":
        return float(unparsed) if "." in unparsed or "e" in unparsed or "E" in unparsed else int(unparsed)
    if type_code == "b":
        return bool(int(unparsed))
    from openpyxl.utils.datetime import from_ISO8601

    return from_ISO8601(unparsed)


def _apply_number_format(number: float, sheet: Any, style: int, kind: Kind) -> object:
    """Return `number` as the date, duration or identifier that the cell format `style` makes of it."""
    from openpyxl.utils.datetime import from_excel

    book = sheet.parent
    if style in book._date_formats or (kind == "time" and 0 < number <= _LAST_SERIAL_DATE):
        try:
            return from_excel(number, book.epoch, timedelta=style in book._timedelta_formats)
        except OverflowError, ValueError:
            return "#VALUE!"
    if kind == "id" and abs(number) >= 1e15:
        return f"{number:.14E}"  # Excel keeps 15 digits, so the id is lost
    if kind == "id" and number == int(number):
        return str(int(number)).zfill(_count_padded_digits(sheet, style))
    return number


def _count_padded_digits(sheet: Any, style: int) -> int:
    """Return the length to which `style` pads an integer with zeros, such as 5 if it shows 101 as 00101."""
    from openpyxl.cell.read_only import ReadOnlyCell

    number_format = ReadOnlyCell(sheet, 0, 0, None, style_id=style).number_format
    return len(number_format) if re.fullmatch("0+", number_format) else 0
