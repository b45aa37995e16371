"""The result of an analysis, with the origin and counts of its rows."""

from typing import Any, Self

from pydantic import AwareDatetime, SerializeAsAny, SerializerFunctionWrapHandler, model_serializer

from caselock.schemas.evidence.characteristics import Characteristics
from caselock.schemas.frozen import Frozen
from caselock.schemas.safety import Mode


class LedgerOrigin(Frozen):
    """The lock and the state of the ledger that a report was computed from."""

    endpoint: str
    lock_id: str
    as_of: AwareDatetime
    time_zone: str
    mode: Mode
    head: str


class Report(Frozen):
    """A result with its row counts: `rows = analysed_rows + dropped_rows + other_cohort_rows`.

    In JSON, the keys of `result` are at the top level.
    """

    kind: str
    source: str
    """The files' names, or the study's."""
    ledger: LedgerOrigin | None
    data_note: str | None
    rows: int
    analysed_rows: int
    dropped_rows: int
    dropped: dict[str, int]
    """The number of dropped rows by cause. A row counts under the first cause that applies."""
    other_cohort_rows: int
    analysed_cohorts: tuple[str, ...]
    remarks: tuple[str, ...]
    characteristics: Characteristics | None = None
    """The patients of a workspace's cohorts, in the reports that describe them."""
    result: SerializeAsAny[Frozen]

    @classmethod
    def from_single_cohort(
        cls,
        kind: str,
        result: Frozen,
        source: str,
        data_note: str | None,
        analysed_rows: int,
        dropped: dict[str, int],
    ) -> Self:
        """Build a report without cohorts or a ledger. `dropped` counts the dropped rows by cause."""
        return cls(
            kind=kind,
            source=source,
            ledger=None,
            data_note=data_note,
            rows=analysed_rows + sum(dropped.values()),
            analysed_rows=analysed_rows,
            dropped_rows=sum(dropped.values()),
            dropped=dropped,
            other_cohort_rows=0,
            analysed_cohorts=(),
            remarks=(),
            result=result,
        )

    @model_serializer(mode="wrap")
    def _flatten_result(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields: dict[str, Any] = serialise(self)
        result: dict[str, Any] = fields.pop("result")
        return fields | result
