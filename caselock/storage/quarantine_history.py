"""Queries on the quarantine's open and closed rows, which read only the rows that are asked for."""

import polars as pl

from caselock.storage.batches import QUARANTINE_CODE
from caselock.storage.ledger import Ledger

_IS_OPEN = "q.key NOT IN (SELECT quarantine_key FROM releases)"


def read_quarantine_history(
    ledger: Ledger, only_open: bool = False, quarantine_ids: pl.Series | None = None
) -> pl.DataFrame:
    """Return quarantined rows with their file, cause and status, oldest first.

    Args:
        ledger: The ledger.
        only_open: Omit the closed rows.
        quarantine_ids: Return only these rows. Default: all.
    """
    requested = {} if quarantine_ids is None else {"requested": quarantine_ids.cast(pl.Int64).to_frame("key")}
    return ledger.query(
        f"""SELECT q.key AS quarantine_id, q.kind, cohort, q.event AS batch, file_name AS file,
               file_row AS row, case_id, endpoint, reason, coalesce(status, 'open') AS status, note,
               received.recorded_at AS quarantined_at, closed.recorded_at AS closed_at, cells,
               {QUARANTINE_CODE} AS code
           FROM (
               FROM quarantine q {"SEMI JOIN requested USING (key)" if requested else ""}
               WHERE {_IS_OPEN if only_open else "true"}
           ) q
           JOIN batches USING (event)
           JOIN audit received USING (event)
           LEFT JOIN releases r ON r.quarantine_key = q.key
           LEFT JOIN audit closed ON closed.event = r.event
           ORDER BY q.key""",
        **requested,
    )


def search_quarantine(ledger: Ledger, is_open: bool, code: str = "", text: str = "") -> pl.DataFrame:
    """Return the `quarantine_id` of the open or the closed rows, those of the newest batch first.

    Args:
        ledger: The ledger.
        is_open: Whether to return the open rows.
        code: Return only rows with this cause, unless it is empty.
        text: Return only rows whose case id or file name contains this, in any letter case.
    """
    conditions = {
        "code": f"{QUARANTINE_CODE} = $code",
        "text": """(contains(upper(case_id), upper($text))
            OR event IN (SELECT event FROM batches WHERE contains(upper(file_name), upper($text))))""",
    }
    filters = {name: value for name, value in {"code": code, "text": text}.items() if value}
    predicate = " AND ".join(
        [_IS_OPEN if is_open else f"NOT ({_IS_OPEN})", *map(conditions.__getitem__, filters)]
    )
    sql = f"SELECT key AS quarantine_id FROM quarantine q WHERE {predicate} ORDER BY event DESC, file_row"
    return ledger.query(sql, **filters)
