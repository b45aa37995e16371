"""Reading outcomes, and finding the event at a given time."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from caselock.storage.id_index import CASE_NUMBER, gather_by_key, read_id_index
from caselock.storage.ledger import Ledger

# No outcome was reported later than it arrived, and an undated one may have been known all along.
_KNOWN_AT = "CASE WHEN reported_at IS NULL THEN to_timestamp(0) ELSE least(reported_at, recorded_at) END"
# A negative with a quarantined re-send is in doubt, and so pending. A positive stands until it is amended.
# An erasure closes the re-send without resolving the doubt.
_STANDING_TEMPLATE = f"""
    SELECT match_id, endpoint, standing.key AS outcome_key, standing.event AS outcome_event, first_known_at,
        CASE WHEN standing.label OR disputed IS NULL THEN standing.label END AS label,
        CASE WHEN standing.label OR disputed IS NULL THEN standing.label_class END AS label_class,
        CASE WHEN standing.label OR disputed IS NULL THEN standing.time END AS time,
        standing.received, standing.rcb
    FROM (
        SELECT match_id, endpoint,
            arg_max(struct_pack(key, event, label, label_class, time, received, rcb), (ranked_at, event))
                AS standing,
            min({_KNOWN_AT}) AS first_known_at
        FROM {{outcomes}} JOIN audit USING (event) WHERE event <= $until GROUP BY match_id, endpoint
    ) LEFT JOIN (
        SELECT DISTINCT match_id, coalesce(endpoint, $endpoint) AS endpoint, true AS disputed FROM quarantine
        WHERE kind = 'outcomes' AND event <= $until
            AND key NOT IN (SELECT quarantine_key FROM releases WHERE event <= $until AND status <> 'erased')
    ) USING (match_id, endpoint)
"""
STANDING_OUTCOMES = _STANDING_TEMPLATE.format(outcomes="outcomes")
_REQUESTED_STANDING_OUTCOMES = _STANDING_TEMPLATE.format(
    outcomes="(FROM outcomes SEMI JOIN requested USING (key))"
)
_CASE = pl.col(CASE_NUMBER)


def read_standing_outcomes(
    ledger: Ledger, endpoint: str, until_event: int, further_columns: Sequence[str]
) -> pl.DataFrame:
    """Return the `STANDING_OUTCOMES` of `endpoint` that have a case, as of `until_event`.

    The columns are `CASE_NUMBER`, `outcome_event`, `#first_known_at`, `label` and `further_columns`.
    """
    values = ", ".join(["label", *further_columns])
    arguments, numbers = {"endpoint": endpoint, "until": until_event}, read_id_index(ledger).outcomes

    def add_case_numbers(outcomes: pl.DataFrame) -> pl.DataFrame:
        return gather_by_key(numbers, outcomes["key"]).drop("key").hstack(outcomes).filter(_CASE > 0)

    rows = add_case_numbers(
        ledger.query(
            f"""SELECT key, event AS outcome_event, {_KNOWN_AT} AS "#first_known_at", {values}
                FROM outcomes JOIN audit USING (event) WHERE endpoint = $endpoint AND event <= $until""",
            **arguments,
        )
    ).sort(CASE_NUMBER)
    # A case's only report stands unless it is disputed, so just the others need to be grouped by their text.
    is_contested = _CASE.eq_missing(_CASE.shift(1)) | _CASE.eq_missing(_CASE.shift(-1))
    if ledger.has_rows("quarantine"):
        disputed = ledger.query(
            """SELECT key FROM outcomes
               WHERE match_id IN (SELECT match_id FROM quarantine WHERE kind = 'outcomes')"""
        )
        is_contested |= pl.col("key").is_in(disputed["key"].implode())
    if (contested := rows.filter(is_contested)).height:
        resolved = ledger.query(
            f"""SELECT outcome_key AS key, outcome_event, first_known_at AS "#first_known_at", {values}
                FROM ({_REQUESTED_STANDING_OUTCOMES})""",
            requested=contested.select("key"),
            **arguments,
        )
        rows = pl.concat([rows.filter(~is_contested), add_case_numbers(resolved)])
    return rows.drop("key")


def list_possibly_open_versions(ledger: Ledger, endpoint: str) -> pl.DataFrame:
    """Return the `key` of each prospective version that has no outcome for `endpoint`, or only early ones.

    An early outcome is ranked over a day before the accession. `#reported` is the latest such time, or null.
    """
    index = read_id_index(ledger)
    outcomes = ledger.query("SELECT key, ranked_at FROM outcomes WHERE endpoint = $name", name=endpoint)
    cases = ledger.query("SELECT key, accessioned_at FROM cases WHERE cohort = 'prospective'")
    missing_us = np.iinfo(np.int64).min
    latest_us = np.full(index.cases.height + 1, missing_us)
    outcome_numbers = gather_by_key(index.outcomes, outcomes["key"])[CASE_NUMBER].to_numpy()
    np.maximum.at(latest_us, outcome_numbers, outcomes["ranked_at"].dt.epoch("us").to_numpy())
    reported_us = pl.lit(
        pl.Series(latest_us[gather_by_key(index.cases, cases["key"])[CASE_NUMBER].to_numpy()])
    )
    reported = pl.when(reported_us != missing_us).then(reported_us).cast(cases.schema["accessioned_at"])
    return (
        cases.with_columns(reported.alias("#reported"))
        .filter(
            pl.col("#reported").is_null() | (pl.col("#reported") < pl.col("accessioned_at") - timedelta(1))
        )
        .drop("accessioned_at")
    )


def get_last_event(ledger: Ledger, as_of: datetime | None = None) -> int:
    """Return the last event recorded by `as_of`, or by now; 0 if there is none."""
    sql = "SELECT coalesce(max(event), 0) FROM audit WHERE recorded_at <= coalesce($as_of, recorded_at)"
    return int(ledger.value(sql, as_of=as_of))


def get_event_time(ledger: Ledger, event: int) -> datetime | None:
    """Return the time of `event`, or None if there is no such event."""
    time: datetime | None = ledger.value("SELECT min(recorded_at) FROM audit WHERE event = $n", n=event)
    return time


def read_outcome_versions(ledger: Ledger, match_ids: pl.Series) -> pl.DataFrame:
    """Return every stored version of the outcomes of `match_ids`, oldest first."""
    return ledger.query(
        """SELECT event, match_id, endpoint, reported_at, ranked_at, label, label_class, time, received, rcb
           FROM outcomes SEMI JOIN wanted USING (match_id) ORDER BY key""",
        wanted=match_ids.to_frame("match_id"),
    )


def has_outcomes_since_last_scoring(ledger: Ledger, endpoint: str) -> bool:
    """Return whether any outcome was recorded after the last decision for `endpoint`."""
    sql = """SELECT (SELECT max(event) FROM outcomes) > (
                 SELECT max(event) FROM decisions
                 WHERE lock_key IN (SELECT key FROM locks WHERE endpoint = $endpoint))"""
    return bool(ledger.value(sql, endpoint=endpoint))


def has_any_outcome(ledger: Ledger, match_ids: pl.Series) -> bool:
    """Return whether any of `match_ids` has an outcome."""
    sql = "SELECT EXISTS (FROM outcomes SEMI JOIN wanted USING (match_id))"
    return bool(ledger.value(sql, wanted=match_ids.to_frame("match_id")))


def count_amended_members(ledger: Ledger, lock_event: int, endpoint: str, until_event: int) -> int:
    """Count the calibration cases of the lock at `lock_event` whose label has changed by `until_event`."""
    outcomes = read_id_index(ledger).outcomes
    used = ledger.query("SELECT outcome_key FROM members WHERE event = $event", event=lock_event).to_series()
    reports = outcomes.filter(_CASE.is_in(gather_by_key(outcomes, used)[CASE_NUMBER].implode()))
    if reports.height == used.len():
        return 0
    sql = f"""SELECT count(*) FROM members JOIN outcomes used ON used.key = members.outcome_key
              JOIN ({_REQUESTED_STANDING_OUTCOMES}) now USING (match_id, endpoint)
              WHERE members.event = $event AND now.label <> used.label"""
    requested = reports.select("key")
    return int(ledger.value(sql, requested=requested, event=lock_event, endpoint=endpoint, until=until_event))
