"""Parsing of dates and times to UTC."""

import polars as pl

UTC_TIME = pl.Datetime("us", "UTC")
_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_MONTH_NUMBERS = {name: number for number, month in enumerate(_MONTHS, 1) for name in (month, month[:3])} | {
    "sept": 9
}
_YEARS = (1900, 2100)
_SERIAL_EPOCH = pl.datetime(1899, 12, 30)

_PART = r"(?:\d{1,2}|[a-z]{3,9})"
_CLOCK = (
    r"(?:(?:t|,? ?| at )(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d)(?:[.,](?<fraction>\d{1,9}))?)?"
    r" ?(?<half>[ap]\.?m\.?)?)?"
)
_ZONE = r" ?(?<utc>z|utc|gmt)?(?:(?<sign>[+-])(?<zone_hour>[01]\d)(?::?(?<zone_minute>[0-5]\d))?)?"
_DATE_AND_TIME = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<a>\d{{4}}|{_PART})(?<mark>[-/., ]) ?(?<b>{_PART})"
    rf"[-/., ]{{1,2}}(?<c>\d{{4}}|\d{{1,2}})\b{{end}}\.?{_CLOCK}{_ZONE}$"
)
_ISO_FORMATS = {10: "%Y-%m-%d", 16: "%Y-%m-%d{}%H:%M", 19: "%Y-%m-%d{}%H:%M:%S", 20: "%Y-%m-%d{}%H:%M:%SZ"}


def parse_times(text: pl.Series, time_zone: str, date_order: str | None) -> pl.DataFrame:
    """Parse `text` as times in UTC.

    Args:
        text: The cells.
        time_zone: The zone of a time without an offset.
        date_order: "dmy", "mdy" or "ymd". If None, the other cells determine the order, provided that they
            agree.

    Returns:
        `value` and, where that is null, a `complaint` and whether the cell is `ambiguous`.
    """
    frame = pl.DataFrame({"text": text, "value": _parse_iso(text, time_zone)})
    remaining_text = frame.filter(pl.col("value").is_null())["text"].drop_nulls().unique()
    if remaining_text.is_empty():
        return frame.select("value", complaint=pl.lit(None, pl.String), ambiguous=False)
    return frame.join(
        _parse_any_format(remaining_text, time_zone, date_order), on="text", how="left", maintain_order="left"
    ).select(pl.coalesce("value", "value_right"), "complaint", pl.col("ambiguous").fill_null(False))


def _parse_iso(text: pl.Series, time_zone: str) -> pl.Series:
    """Parse the cells that have the first cell's ISO 8601 format, which is ten times faster. Others are
    null.
    """
    first = text.first(ignore_nulls=True)
    if not isinstance(first, str) or len(first) not in _ISO_FORMATS:
        return pl.repeat(None, text.len(), dtype=UTC_TIME, eager=True)
    time_format = _ISO_FORMATS[len(first)].format("T" if "T" in first else " ")
    local = pl.col("text").str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    plausible = local.is_between(pl.datetime(_YEARS[0], 1, 1), pl.datetime(_YEARS[1], 1, 1), closed="left")
    zone = "UTC" if time_format.endswith("Z") else time_zone
    return text.to_frame("text").select(_convert_to_utc(pl.when(plausible).then(local), zone)).to_series()


def _convert_to_utc(local: pl.Expr, time_zone: str, ambiguous: str = "null") -> pl.Expr:
    zoned = local.dt.replace_time_zone(time_zone, ambiguous=pl.lit(ambiguous), non_existent="null")
    return zoned.dt.convert_time_zone("UTC")


def _cast_integer(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Int64, strict=False)


def _build_date(year: str, month: str, day: str) -> pl.Expr:
    digits = pl.col(year).str.len_chars()
    century = (
        pl.when(digits == 4)
        .then(0)
        .when(digits == 2)
        .then(pl.when(_cast_integer(year) < 69).then(2000).otherwise(1900))
    )
    named = pl.col(month).replace_strict(_MONTH_NUMBERS, default=None, return_dtype=pl.Int64)
    iso = pl.format(
        "{}-{}-{}",
        _cast_integer(year) + century,
        pl.coalesce(named, _cast_integer(month)),
        _cast_integer(day),
    )
    return iso.str.to_date("%Y-%m-%d", strict=False)


def _parse_any_format(text: pl.Series, time_zone: str, date_order: str | None) -> pl.DataFrame:
    normalized = (
        pl.col("text")
        .str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all(r"\s+", " ")
        .str.replace(r"(\d)(?:st|nd|rd|th)\b", "${1}")
        # 20260314, 202603140930 (HL7) and 14MAR2026 (SAS)
        .str.replace(r"^(\d{4})(\d\d)(\d\d)t?(\d\d)(\d\d)(\d\d)", "${1}-${2}-${3} ${4}:${5}:${6}")
        .str.replace(r"^(\d{4})(\d\d)(\d\d)t?(\d\d)(\d\d)", "${1}-${2}-${3} ${4}:${5}")
        .str.replace(r"^(\d{4})(\d\d)(\d\d)$", "${1}-${2}-${3}")
        .str.replace(r"^(\d\d)([a-z]{3})(\d{4}):?", "${1}-${2}-${3} ")
        .str.replace(r"(\d)t(\d)", "${1} ${2}")
    )
    parts = (
        text.to_frame("text")
        .with_columns(normalized.str.extract_groups(_DATE_AND_TIME).struct.unnest())
        .with_columns(
            dmy=_build_date("c", "b", "a"), mdy=_build_date("c", "a", "b"), ymd=_build_date("a", "b", "c")
        )
    )
    parts = parts.with_columns(day=_resolve_date(parts, date_order), clock=_parse_time_of_day())

    serial = pl.col("text").str.extract(r"^([1-7]\d{4}(?:[.,]\d+)?)$").str.replace(",", ".").cast(pl.Float64)
    from_serial = _SERIAL_EPOCH + pl.duration(seconds=(serial * 86_400).round().cast(pl.Int64))
    parts = parts.with_columns(
        local=pl.coalesce(pl.col("day").cast(pl.Datetime("us")) + pl.col("clock"), from_serial)
    )
    local = pl.when(pl.col("local").dt.year().is_between(*_YEARS, closed="left")).then("local")

    minutes = _cast_integer("zone_hour").fill_null(0) * 60 + _cast_integer("zone_minute").fill_null(0)
    offset = pl.duration(minutes=pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes))
    # Where the clocks change at midnight, a date still means the start of that day.
    start_of_day = pl.coalesce(
        _convert_to_utc(local + pl.duration(hours=hours), time_zone, "earliest") for hours in (0, 1)
    )
    value = (
        pl.when(pl.col("utc").is_not_null() | pl.col("sign").is_not_null())
        .then(pl.when(pl.col("hour").is_not_null()).then(_convert_to_utc(local - offset, "UTC")))
        .when(pl.col("hour").is_null() & (local == local.dt.truncate("1d")))
        .then(start_of_day)
        .otherwise(_convert_to_utc(local, time_zone))
    )
    readings = pl.concat_list(pl.col(order).dt.to_string("%-d %B %Y") for order in ("dmy", "mdy"))
    readings = (
        pl.when(_may_start_with_year())
        .then(readings.list.concat(pl.col("ymd").dt.to_string("%-d %B %Y")))
        .otherwise(readings)
    )
    readings = readings.list.drop_nulls().list.unique(maintain_order=True)
    ambiguous = pl.col("day").is_null() & (readings.list.len() > 1) & pl.lit(date_order is None)
    complaint = (
        pl.when(ambiguous)
        .then("could be " + readings.list.join(" or "))
        .when(local.is_not_null() & pl.col("hour").is_not_null())
        .then(pl.lit(f"was skipped or came twice when the clocks changed in {time_zone}; add its UTC offset"))
        .otherwise(pl.lit("is not a date" + (f" in {date_order} order" if date_order else "")))
    )
    return parts.with_columns(value=value).select(
        "text", "value", complaint=pl.when(pl.col("value").is_null()).then(complaint), ambiguous=ambiguous
    )


def _may_start_with_year() -> pl.Expr:
    """26-03-14 is as likely to start with the year as to end with it."""
    return (pl.col("c").str.len_chars() <= 2) & (pl.col("mark") == "-") & _cast_integer("b").is_not_null()


def _resolve_date(parts: pl.DataFrame, date_order: str | None) -> pl.Expr:
    dmy, mdy, ymd = pl.col("dmy"), pl.col("mdy"), pl.col("ymd")
    year_first = pl.col("a").str.len_chars() == 4
    numeric = _cast_integer("a").is_not_null() & _cast_integer("b").is_not_null() & ~year_first
    if date_order is not None:
        by_order = pl.col(date_order)
    else:
        day_first, month_first = (
            parts.filter(numeric)
            .select(
                day_first=(dmy.is_not_null() & mdy.is_null()).any(),
                month_first=(mdy.is_not_null() & dmy.is_null()).any(),
            )
            .row(0)
        )
        if day_first != month_first:
            by_column = dmy if day_first else mdy
        else:
            # No country writes the month first with dots.
            by_column = pl.when((pl.col("mark") == ".") & pl.lit(not month_first)).then(dmy)
        one_reading = dmy.is_null() | mdy.is_null() | (dmy == mdy)
        by_order = (
            pl.when(_may_start_with_year() & ymd.is_not_null() & pl.coalesce(dmy, mdy).is_not_null())
            .then(None)
            .when(one_reading)
            .then(pl.coalesce(dmy, mdy))
            .otherwise(by_column)
        )
    return pl.when(year_first).then(ymd).when(numeric).then(by_order).otherwise(pl.coalesce(dmy, mdy))


def _parse_time_of_day() -> pl.Expr:
    """The time since midnight, or null for an impossible one."""
    hour, minute, second = (_cast_integer(name).fill_null(0) for name in ("hour", "minute", "second"))
    half = pl.col("half")
    possible = (hour <= pl.when(half.is_null()).then(23).otherwise(12)) & (minute < 60) & (second < 60)
    hour = (
        pl.when(half.is_null())
        .then(hour)
        .otherwise(hour % 12 + half.str.starts_with("p").cast(pl.Int64) * 12)
    )
    microseconds = (
        pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64, strict=False).fill_null(0)
    )
    return pl.when(possible).then(
        pl.duration(hours=hour, minutes=minute, seconds=second, microseconds=microseconds)
    )
