"""One case's history, in words."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from caselock.reports.formats import format_score

_HIDDEN_FIELDS = ("what", "at", "by", "event", "case_id", "details", "file_name", "file_row")


def describe_entry(entry: Mapping[str, Any], time_zone: str) -> str:
    """Return one `entry` of a case's history as a line. Flags appear only when set, and numbers are
    rounded.
    """
    facts = [
        _describe_field(name, value, time_zone) for name, value in entry.items() if name not in _HIDDEN_FIELDS
    ]
    if "file_name" in entry:
        facts.append(f"from {entry['file_name']}, row {entry['file_row']}")
    return "; ".join(filter(None, facts))


def format_local_time(time: datetime, time_zone: str) -> str:
    """Return `time` in `time_zone`: "2027-01-09 12:00 UTC"."""
    return f"{time.astimezone(ZoneInfo(time_zone)):%Y-%m-%d %H:%M %Z}"


def _describe_field(name: str, value: object, time_zone: str) -> str | None:
    match name, value:
        case "label", _:
            return "positive" if value else "negative"
        case "lock_id", str(digest):
            return f"lock {digest[:12]}"
        case "endpoint" | "zone" | "reason", str(text):
            return text
        case _, bool():
            return name if value else None
        case _, datetime() as time:
            return f"{name} {format_local_time(time, time_zone)}"
        case _, float(number):
            return f"{name} {format_score(number)}"
    return f"{name} {value}"
