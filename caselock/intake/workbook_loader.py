"""Opening a workbook with openpyxl, without its two steps whose time grows with the number of rows."""

import io
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.xml.constants import SHARED_STRINGS

from caselock.intake.sheet_xml import read_shared_strings


class _UnsizedSheet(ReadOnlyWorksheet):
    def _get_size(self) -> None:
        """Ignore the stated dimensions: some writers understate them, and others omit them."""


class _WorkbookReader(ExcelReader):
    def read_strings(self) -> None:
        if (part := self.package.find(SHARED_STRINGS)) is not None:  # type: ignore[no-untyped-call]
            self.shared_strings = read_shared_strings(lambda: self.archive.open(part.PartName[1:]))

    def read_worksheets(self) -> None:
        book: Any = self.wb
        entry: Any
        for entry, relationship in self.parser.find_sheets():
            if relationship.target not in self.valid_files:
                continue
            if "chartsheet" in relationship.Type:
                self.read_chartsheet(entry, relationship)
                continue
            sheet: Any = _UnsizedSheet(book, entry.name, relationship.target, self.shared_strings)
            sheet.sheet_state = entry.state
            book._sheets.append(sheet)


def load_workbook(data: bytes) -> Any:
    """Return the workbook `data` in openpyxl's read-only mode, with the results of its formulas."""
    reader = _WorkbookReader(io.BytesIO(data), read_only=True, data_only=True)
    reader.read()
    return reader.wb
