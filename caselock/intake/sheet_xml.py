"""Tokenising of a workbook's sheets and shared strings, in blocks of many cells.

openpyxl builds several Python objects for each cell. Here vectorised string operations split the markup that
spreadsheet programs write, and an XML parser reads, or refuses, whatever they do not match exactly.
calamine is not used, because it reports neither number formats nor formulas without a result.
"""

import re
from collections.abc import Callable, Iterator
from typing import IO, Any
from xml.etree.ElementTree import fromstring
from xml.parsers import expat

import polars as pl

from caselock.intake.cells import ROW
from caselock.runtime.threads import map_in_threads

PartOpener = Callable[[], IO[bytes]]
CELL_SCHEMA = {
    ROW: pl.Int64,
    "position": pl.Int64,
    "style": pl.Int64,
    "type": pl.String,
    "value": pl.String,
    "inline_text": pl.String,
    "has_formula": pl.Boolean,
}
"""`position` is the zero-based column. `value` and `inline_text` are null if their element is absent."""

_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_BLOCK_BYTES = 1 << 21
_MAX_ELEMENT_BYTES = 16 << 20
_BLOCK_CELLS = 20_000
_UTF8_DECLARATION = re.compile(
    rb"(?i)(?:\xef\xbb\xbf)?<\?xml version=.1\.0.(?: encoding=.utf-8.)?(?: standalone=.\w+.)? ?\?>"
)
_WHITESPACE = " \t\r\n"
# References, line ends that XML normalises, and what it forbids in text.
_NEEDS_PARSER = r"[&\x00-\x08\x0b-\x1f\x{fffe}\x{ffff}]|\]\]>"
_FORMULA = r'^<{0}f(?: \w+="[\w:$]*")* ?(?:/>|>(?:[^<&\x00-\x08]|&(?:amp|lt|gt|quot|apos);)*</{0}f>)'


class _UnusualMarkupError(Exception):
    """The XML may be valid, but only a complete parser can read it."""


def iterate_cell_blocks(open_part: PartOpener) -> Iterator[pl.DataFrame]:
    """Yield the cells of a sheet in frames of `CELL_SCHEMA`, each of which holds complete rows.

    Raises:
        Exception: The XML is damaged, or its rows are not in ascending order. The type varies.
    """
    last_row = -1
    try:
        with open_part() as stream:
            blocks = _split_blocks(stream, "sheetData", "row")
            for cells in map_in_threads(lambda block: _match_cells(*block), blocks):
                if cells.height:
                    if cells[ROW][0] <= last_row:
                        raise _UnusualMarkupError
                    last_row = cells[ROW][-1]
                    yield cells
    except _UnusualMarkupError:
        with open_part() as stream:
            yield from (cells.filter(pl.col(ROW) > last_row) for cells in _parse_cells(stream))


def read_shared_strings(open_part: PartOpener) -> list[str]:
    """Return the shared strings of a workbook without their formatting, as openpyxl does."""
    from openpyxl.reader.strings import read_string_table

    strings: list[str] = []
    try:
        with open_part() as stream:
            for text, prefix in _split_blocks(stream, "sst", "si"):
                leading_text, items = _split_before_tag(pl.Series([text]), f"<{prefix}si>")
                contents = _remove_tags(items, "", f"</{prefix}si>")
                if leading_text or contents.has_nulls():
                    raise _UnusualMarkupError
                strings += (
                    _extract_text(contents, prefix).str.replace_all("x005F_", "", literal=True).to_list()
                )
    except _UnusualMarkupError:
        with open_part() as stream:
            return list(read_string_table(stream))
    return strings


def _split_blocks(stream: IO[bytes], parent: str, child: str) -> Iterator[tuple[str, str]]:
    """Yield the content of the element `parent` in runs of complete `child` elements, with its tag prefix."""
    buffer = stream.read(_BLOCK_BYTES)
    declaration = _UTF8_DECLARATION.match(buffer)
    start = re.search(rb"<(\w+:)?%b(?:\s[^<>]*[^/<>])?>" % parent.encode(), buffer)
    if not start:
        raise _UnusualMarkupError
    head, prefix = buffer[declaration.end() if declaration else 0 : start.end()], (start[1] or b"").decode()
    namespaces = re.findall(rb"xmlns%b\s*=\s*.([^\"']*)" % f":{prefix}"[:-1].encode(), head)
    if namespaces != [_NAMESPACE.encode()] or b"<!" in head or b"<?" in head:
        raise _UnusualMarkupError

    prologue, buffer = buffer[: start.end()], buffer[start.end() :]
    parent_end, child_end = (f"</{prefix}{name}>".encode() for name in (parent, child))
    while (end := buffer.find(parent_end)) < 0:
        complete, separator, buffer = buffer.rpartition(child_end)
        yield (complete + separator).decode(), prefix
        if len(buffer) > _MAX_ELEMENT_BYTES or not (chunk := stream.read(_BLOCK_BYTES)):
            raise _UnusualMarkupError
        buffer += chunk
    yield buffer[:end].decode(), prefix
    epilogue = buffer[end:] + stream.read()
    if re.search(rb"[<:]%b[\s/>]" % child.encode(), epilogue):
        raise _UnusualMarkupError
    expat.ParserCreate(namespace_separator="}").Parse(prologue + epilogue, True)


def _split_before_tag(text: pl.Series, tag: str) -> tuple[str, pl.Series]:
    """Return what precedes the first `tag` in the one string of `text`, and what follows each `tag`."""
    parts = text.str.split(tag)[0].str.strip_chars_end(_WHITESPACE)
    return parts[0], parts[1:]


def _remove_tags(texts: pl.Series, start_tag: str, end_tag: str) -> pl.Series:
    """Return what lies between `start_tag` and `end_tag` in each of `texts`, or null if either is absent."""
    text = pl.first()
    is_enclosed = text.str.starts_with(start_tag) & text.str.ends_with(end_tag)
    inner = text.str.strip_prefix(start_tag).str.strip_suffix(end_tag)
    return texts.to_frame().select(pl.when(is_enclosed).then(inner)).to_series()


def _match_cells(text: str, prefix: str) -> pl.DataFrame:
    """Return the cells of the rows in `text`, in a frame of `CELL_SCHEMA`."""
    tokens = _split_tokens(text, prefix)
    rows, cells = tokens.filter("is_row"), tokens.filter(~pl.col("is_row"))
    numbers = rows["reference"].cast(pl.Int64, strict=False)
    if numbers.has_nulls() or (numbers.diff() <= 0).any() or (rows["content"] != "").any():
        raise _UnusualMarkupError
    _parse_attributes(rows["attributes"])
    attributes = _parse_attributes(cells["attributes"])

    def map_attribute(name: str, default: str) -> pl.Series:
        values = {markup: parsed.get(name, default) for markup, parsed in attributes.items()}
        return cells["attributes"].replace_strict(values, return_dtype=pl.String)

    contents = cells["content"].str.replace(_FORMULA.format(prefix), "")
    values = _unescape(_remove_tags(contents, f"<{prefix}v>", f"</{prefix}v></{prefix}c>"))
    values.scatter(contents.is_in([f"<{prefix}v{end}</{prefix}c>" for end in ("/>", " />")]).arg_true(), "")
    inline_texts = _extract_text(
        _remove_tags(contents, f"<{prefix}is>", f"</{prefix}is></{prefix}c>"), prefix
    )
    is_matched = values.is_not_null() | inline_texts.is_not_null() | (contents == f"</{prefix}c>")
    if not (cells["content"] == "").zip_with(cells["is_empty"], is_matched).all():
        raise _UnusualMarkupError

    letters = cells["reference"].str.strip_chars_end("0123456789")
    positions = {name: _get_position(name) for name in letters.unique()}
    columns = [
        numbers.gather(cells["row_index"]),
        letters.replace_strict(positions, return_dtype=pl.Int64),
        map_attribute("s", "0").replace("", "0").cast(pl.Int64),
        map_attribute("t", "n"),
        values,
        inline_texts,
        contents != cells["content"],
    ]
    return pl.DataFrame(dict(zip(CELL_SCHEMA, columns, strict=True)))


def _split_tokens(text: str, prefix: str) -> pl.DataFrame:
    """Return the `reference`, other `attributes` and `content` of each row tag and cell tag in `text`."""
    row_end, part, is_row = f"</{prefix}row>", pl.col("part"), pl.col("is_row")
    marked = pl.Series([text]).str.replace_all(f"<{prefix}row ", f"<{prefix}c #", literal=True)
    leading_text, parts = _split_before_tag(marked, f"<{prefix}c ")
    tokens = (
        pl.DataFrame({"part": parts})
        .select(
            part.str.strip_suffix(row_end)
            .str.strip_chars_end(_WHITESPACE)
            .str.splitn('"', 3)
            .struct.rename_fields(["first_name", "reference", "remainder"]),
            is_row=part.str.starts_with("#"),
            has_row_end=part.str.ends_with(row_end),
        )
        .unnest("part")
        .with_columns(pl.col("remainder").str.splitn(">", 2).struct.rename_fields(["attributes", "content"]))
        .unnest("remainder")
        .with_columns(is_empty=pl.col("attributes").str.ends_with("/"), row_index=is_row.cum_sum() - 1)
    )
    end_count = pl.col("has_row_end").cast(pl.Int8) + (is_row & pl.col("is_empty")).cast(pl.Int8)
    is_regular = (
        pl.col("first_name").is_in(["r=", "#r="])
        & pl.col("content").is_not_null()
        & (is_row.shift(-1, fill_value=True).cast(pl.Int8) == end_count)
    )
    if leading_text or not tokens.select(is_regular.all(ignore_nulls=False) & is_row.head(1).all()).item():
        raise _UnusualMarkupError
    return tokens


def _parse_attributes(markups: pl.Series) -> dict[str, dict[str, str]]:
    """Parse each distinct one of `markups`, which follow a tag's reference. A sheet has few."""
    parsed: list[dict[str, str]] = []
    distinct = markups.unique().to_list()
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda _, attributes: parsed.append(attributes)
    tags = "".join(f'<c r=""{markup.removesuffix("/")}/>' for markup in distinct)
    try:
        parser.Parse(f"<row>{tags}</row>", True)
    except expat.ExpatError:
        raise _UnusualMarkupError from None
    if "xmlns" in tags:
        raise _UnusualMarkupError
    return dict(zip(distinct, parsed[1:], strict=True))


def _extract_text(contents: pl.Series, prefix: str) -> pl.Series:
    """Return the text in each of `contents`, which is the inner XML of a shared or inline string."""
    start_tag = f"<{prefix}t>"
    unmarked = contents.str.replace(f'^<{prefix}t xml:space="preserve">', start_tag)
    texts = _unescape(_remove_tags(unmarked, start_tag, f"</{prefix}t>"))
    root_tag = f'<si xmlns{f":{prefix}"[:-1]}="{_NAMESPACE}">'
    indices = (texts.is_null() & contents.is_not_null()).arg_true()
    rich_texts = [_join_runs(_parse_fragment(f"{root_tag}{content}</si>")) for content in contents[indices]]
    return texts.scatter(indices, pl.Series(rich_texts, dtype=pl.String))


def _unescape(texts: pl.Series) -> pl.Series:
    """Return the characters that the XML `texts` stand for, or null for one that contains a tag."""
    texts = texts.clone().scatter(texts.str.contains("<", literal=True).arg_true(), None)
    indices = texts.str.contains(_NEEDS_PARSER).arg_true()
    resolved = [_parse_fragment(f"<t>{text}</t>").text for text in texts[indices]]
    return texts.scatter(indices, pl.Series(resolved, dtype=pl.String))


def _parse_fragment(xml: str) -> Any:
    try:
        return fromstring(xml)  # within an element, no entity can be declared
    except SyntaxError:  # it may use a prefix that the root element declares
        raise _UnusualMarkupError from None


def _join_runs(element: Any) -> str:
    """Return the text of a string `element`, without any phonetic guide."""
    return "".join(node.text or "" for path in ("{*}t", "{*}r/{*}t") for node in element.iterfind(path))


def _get_position(reference: str) -> int:
    from openpyxl.utils import column_index_from_string

    return column_index_from_string(reference.rstrip("0123456789")) - 1


def _parse_cells(stream: IO[bytes]) -> Iterator[pl.DataFrame]:
    records: list[tuple[object, ...]] = []
    for row in _parse_rows(stream):
        records += row
        if len(records) >= _BLOCK_CELLS:
            yield pl.DataFrame(records, CELL_SCHEMA, orient="row")
            records = []
    yield pl.DataFrame(records, CELL_SCHEMA, orient="row")


def _parse_rows(stream: IO[bytes]) -> Iterator[list[tuple[object, ...]]]:
    from defusedxml.ElementTree import iterparse

    row_tag, value_tag, inline_tag, formula_tag = (
        f"{{{_NAMESPACE}}}{tag}" for tag in ("row", "v", "is", "f")
    )
    last_number: int | None = None
    for row in (element for _, element in iterparse(stream) if element.tag == row_tag):
        number = float(row.get("r", (last_number or 0) + 1))
        if not number.is_integer() or (last_number is not None and number <= last_number):
            raise ValueError("The row numbers are not ascending integers.")
        last_number, position = int(number), -1
        records: list[tuple[object, ...]] = []
        for cell in row:
            position = _get_position(cell.get("r")) if cell.get("r") else position + 1
            inline = cell.find(inline_tag)
            records.append(
                (
                    last_number,
                    position,
                    int(cell.get("s") or 0),
                    cell.get("t", "n"),
                    cell.findtext(value_tag),
                    None if inline is None else _join_runs(inline),
                    cell.find(formula_tag) is not None,
                )
            )
        row.clear()
        yield records
