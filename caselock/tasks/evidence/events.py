"""Classification of the codes in a table's `event` column as censoring, the event or a competing event."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import polars as pl

from caselock.errors import CaselockError, FileError
from caselock.intake.missing import mask_missing_values
from caselock.intake.table import Table, quote_cell, select_problems
from caselock.runtime.names import join_names
from caselock.schemas.columns import Labels, normalize_category
from caselock.tasks.ingestion.source import raise_first_problem

_EVENT_SYNONYMS = (
    ("1", "true", "yes", "event"),
    ("dead", "died", "death", "deceased"),
    ("recurred", "recurrence", "relapsed", "relapse", "progressed", "progression", "recurred/progressed"),
)
"""Each tuple spells one type of event. Two types in a column are never merged by default."""
_CENSORING = (
    *("0", "false", "no", "none", "no event", "censor", "censored", "alive", "living"),
    *("diseasefree", "disease-free", "disease free", "event-free", "event free", "ned"),
)
_DEFAULT_SPELLINGS = {"positive": sum(_EVENT_SYNONYMS, ()), "negative": _CENSORING}
_NUMBERED_CODE = re.compile(r"(\d+) ?: ?(\D.*)")


class Status(IntEnum):
    """How a patient's follow-up ended."""

    CENSORED = 0
    EVENT = 1
    COMPETING = 2


@dataclass(frozen=True)
class EventCodes:
    """What the user declared about the column `header`: its `labels`, and its `competing` codes."""

    header: str
    labels: Labels
    competing: Sequence[str] = ()

    def classify_events(self, table: Table) -> Table:
        """Return `table` with its `event` column as `Status` values.

        Raises:
            CaselockError: A code is unknown or has two meanings, a competing code does not occur, or the
                column has two types of event and the user has not said how to treat them.
        """
        declared = self._get_declared_statuses()
        truth = self.labels.fill_defaults(_DEFAULT_SPELLINGS).truth
        defaults = {spelling: Status(is_event) for spelling, is_event in truth.items()}
        for synonyms in _EVENT_SYNONYMS[1:]:
            if any(declared.get(spelling) == Status.COMPETING for spelling in synonyms):
                defaults |= dict.fromkeys(synonyms, Status.COMPETING)
        cells = mask_missing_values(table.values["event"], defaults | declared)
        codes = cells.drop_nulls().unique().sort().to_list()
        if "+" in codes:
            defaults |= {"+": Status.EVENT, "-": Status.CENSORED}
        statuses = {
            code: status for code in codes if (status := _find_status(code, declared, defaults)) is not None
        }
        self._check_competing_codes(table.name, codes, statuses)

        unknown, notes = [code for code in codes if code not in statuses], list(table.notes)
        is_event_declared = "positive" in self.labels.model_fields_set
        if (
            len(unknown) == 1
            and set(statuses.values()) == {Status.CENSORED, Status.COMPETING}
            and not is_event_declared
        ):
            statuses[unknown[0]] = Status.EVENT
        values = cells.replace_strict(statuses, default=None, return_dtype=pl.Int8)
        advice = (
            "is neither the event nor censoring.\nIf it is a competing event, name it with --competing-event "
            "in analyze survival. Otherwise give the spellings with --positive and --negative."
        )
        is_unknown = pl.lit(cells.is_not_null() & values.is_null())
        reason = quote_cell(pl.col("event"), "event") + pl.lit(advice)
        raise_first_problem(table.name, [select_problems(table.values, is_unknown, "event", "", reason)])

        censoring, events, competing = (
            [code for code in codes if statuses[code] == status] for status in Status
        )
        if not is_event_declared and len({_find_event_type(code) for code in events}) > 1:
            raise FileError(
                f"{table.name}: {self.header} has several types of event: {join_names(events)}.\n"
                "Name the one that precludes the other with --competing-event in analyze survival, or give "
                "each with --positive to count whichever comes first."
            )
        if competing:
            notes.append(
                f"In {self.header}, the event is {join_names(events) or 'absent'}, the competing event is "
                f"{join_names(competing)}, and censoring is {join_names(censoring) or 'absent'}."
            )
        elif len(censoring) > 1 and not set(censoring) <= set(_CENSORING):
            notes.append(
                f"In {self.header}, {join_names(censoring)} all count as censoring. If one of them precludes "
                "the event, the curves overstate the risk: name it with --competing-event instead."
            )
        return replace(table, values=table.values.with_columns(values), notes=tuple(notes))

    def _get_declared_statuses(self) -> dict[str, Status]:
        sides = self.labels.model_fields_set
        if re.search("(?i)censor(ed|ship)", self.header) and not sides:
            raise CaselockError(
                f'"{self.header}" may mark the patients who had no event.\n'
                "Say which value is an event, as in --positive 0 --negative 1."
            )
        declared = {
            spelling: status
            for side, status in (("positive", Status.EVENT), ("negative", Status.CENSORED))
            for spelling in (getattr(self.labels, side) if side in sides else ())
        }
        competing = dict.fromkeys(map(normalize_category, self.competing), Status.COMPETING)
        for code in competing:
            if code in declared or (code in _CENSORING and "negative" not in sides):
                meaning = "the event" if declared.get(code) == Status.EVENT else "censoring"
                raise CaselockError(
                    f'"{code}" is both the competing event and {meaning}.\n'
                    "Give different codes to --competing-event, --positive and --negative."
                )
        return declared | competing

    def _check_competing_codes(
        self, file_name: str, codes: Sequence[str], statuses: dict[str, Status]
    ) -> None:
        """A misspelt code, or the wrong column, would give one minus Kaplan-Meier as the incidence."""
        if self.competing and Status.COMPETING not in statuses.values():
            raise FileError(
                f"{file_name}: no row has the competing event {join_names(self.competing)} in {self.header}. "
                f"It has: {join_names([code[:40] for code in codes])}.\n"
                "Give one of those codes to --competing-event, or name another column with --column "
                "event=NAME."
            )


def _find_status(code: str, declared: dict[str, Status], defaults: dict[str, Status]) -> Status | None:
    """A code such as "1:recurred" has the status of a declared part, or else of its number."""
    if code in declared or not (match := _NUMBERED_CODE.fullmatch(code)):
        return declared.get(code, defaults.get(code))
    number, text = match.groups()
    statuses = {declared[part] for part in (number, text) if part in declared}
    if not statuses and number in defaults:
        statuses = {defaults[number], defaults.get(text, defaults[number])}
    return statuses.pop() if len(statuses) == 1 else None


def _find_event_type(code: str) -> int:
    text = match[2] if (match := _NUMBERED_CODE.fullmatch(code)) else code
    return next((index for index, synonyms in enumerate(_EVENT_SYNONYMS) if text in synonyms), 0)
