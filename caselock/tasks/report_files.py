"""Writing a report."""

from pathlib import Path

from caselock.errors import CaselockError
from caselock.schemas.frozen import Frozen
from caselock.storage.files import write_private


def publish_report(page: Path, report: Frozen, html: str, source: Path | None = None) -> Path:
    """Write `html` to `page`, and `report` as JSON beside it. Return `page`.

    With a `source` table the user chose the path, so JSON there is replaced only if it is an earlier
    report's.

    Raises:
        CaselockError: `page` does not end in .html, or the JSON would replace another file.
    """
    if page.suffix.lower() not in (".html", ".htm"):
        raise CaselockError(f"{page.name}: a report is an HTML page.\nEnd its name with .html.")
    json_path = page.with_suffix(".json")
    if source and json_path.exists() and (json_path.resolve() == source.resolve() or not page.exists()):
        raise CaselockError(f"The report's JSON would replace {json_path}.\nGive the report another name.")
    write_private(json_path, report.model_dump_json(indent=1).encode())
    write_private(page, html.encode())
    return page
