"""Merged patient ids. Stored rows keep their id, and readers resolve it."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from caselock.schemas.lock import StoredLock
from caselock.schemas.records import DEVELOPMENT_COHORTS
from caselock.storage.ledger import Ledger


@dataclass(frozen=True)
class PatientMerges:
    """The merges as of one event. `surviving_ids` maps each merged id to its surviving id, in upper case."""

    surviving_ids: dict[str, str]

    def resolve_ids(self, patient_ids: pl.Expr) -> pl.Expr:
        """Return `patient_ids` with each merged id, in any letter case, replaced by its surviving id."""
        if not self.surviving_ids:
            return patient_ids
        return patient_ids.str.to_uppercase().replace_strict(
            self.surviving_ids, default=patient_ids, return_dtype=pl.String
        )

    def resolve_patients(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` with `resolve_ids` applied to their `patient_id`."""
        return rows.with_columns(self.resolve_ids(pl.col("patient_id"))) if self.surviving_ids else rows

    def get_surviving_id(self, patient_id: str) -> str:
        """Return the upper-case id under which the patient `patient_id` is counted."""
        return self.surviving_ids.get(patient_id.upper(), patient_id.upper())

    def expand_ids(self, patient_ids: pl.Series) -> pl.Series:
        """Return the upper-case `patient_ids` together with every other id of the same patients."""
        if not self.surviving_ids:
            return patient_ids
        survivors = patient_ids.cast(pl.String).replace(self.surviving_ids)
        merged = pl.Series(list(self.surviving_ids))
        aliases = merged.filter(merged.replace(self.surviving_ids).is_in(survivors.implode()))
        return pl.concat([survivors, aliases]).unique(maintain_order=True)


def read_merges(ledger: Ledger, until_event: int | None = None) -> PatientMerges:
    """Return the merges as of `until_event`, or of now."""
    if not ledger.has_rows("patient_merges"):
        return PatientMerges({})
    sql = """SELECT merged_id, surviving_id FROM patient_merges WHERE event <= coalesce($until, event)
             ORDER BY key"""
    return PatientMerges(dict(ledger.query(sql, until=until_event).iter_rows()))


def _read_merged_development_patients(ledger: Ledger, digests: Sequence[str], until_event: int) -> pl.Series:
    """Return every id of the merged patients who, as of `until_event`, are development patients.

    Those are in the training or calibration cohort, or are members of a model or lock with one of `digests`.
    """
    merges = read_merges(ledger, until_event)
    patient_ids = ledger.query(
        f"""SELECT DISTINCT upper(patient_id) FROM cases
            WHERE event <= $until AND upper(patient_id) IN (FROM requested) AND (
                cohort IN {DEVELOPMENT_COHORTS}
                AND key NOT IN (SELECT replaces FROM cases WHERE replaces IS NOT NULL AND event <= $until)
                OR key IN (SELECT case_key FROM members WHERE event IN (
                    SELECT event FROM (FROM models UNION ALL BY NAME FROM locks)
                    WHERE list_contains($digests, digest)
                )))""",
        requested=merges.expand_ids(pl.Series(list(merges.surviving_ids), dtype=pl.String)).to_frame("id"),
        digests=list(digests),
        until=until_event,
    ).to_series()
    return merges.expand_ids(patient_ids)


def count_merged_calibration_patients(ledger: Ledger, stored: StoredLock, until_event: int) -> int:
    """Count the merged patients who are in both the calibration and the training of the lock `stored`.

    Training is the members of its model, and the training cohort as of `until_event`.
    """
    merges = read_merges(ledger, until_event)
    if not merges.surviving_ids:
        return 0
    cases = ledger.query(
        """SELECT upper(patient_id) AS patient_id,
               cohort = 'calibration' AND key IN (SELECT case_key FROM members WHERE event = $lock_event)
                   AS in_calibration,
               cohort = 'training'
               AND key NOT IN (SELECT replaces FROM cases WHERE replaces IS NOT NULL AND event <= $until)
               OR key IN (SELECT case_key FROM members WHERE event IN (
                   SELECT event FROM models WHERE digest = $digest
               )) AS in_training
           FROM cases WHERE event <= $until AND upper(patient_id) IN (FROM requested)""",
        requested=merges.expand_ids(pl.Series(list(merges.surviving_ids), dtype=pl.String)).to_frame("id"),
        lock_event=stored.event,
        digest=stored.lock.model.digest if stored.lock.model else "",
        until=until_event,
    )
    patients = merges.resolve_patients(cases).group_by("patient_id").agg(pl.all().any())
    return patients.filter("in_calibration", "in_training").height


def apply_merges(
    ledger: Ledger, decisions: pl.DataFrame, stored: StoredLock, until_event: int
) -> pl.DataFrame:
    """Return the `decisions` of the lock `stored` under the merges as of `until_event`.

    Merged patients get one `patient` number, and any `patient_id` becomes the surviving id.
    `development_patient` becomes true where a merge shows it.
    """
    merges = read_merges(ledger, until_event)
    if not merges.surviving_ids:
        return decisions
    digests = [stored.lock_id, *([stored.lock.model.digest] if stored.lock.model else [])]
    development_ids = _read_merged_development_patients(ledger, digests, until_event)
    patients = ledger.query(
        """SELECT upper(patient_id) AS id, min(key) AS number FROM cases
           WHERE upper(patient_id) IN (FROM requested) GROUP BY ALL""",
        requested=pl.DataFrame({"id": [*merges.surviving_ids, *merges.surviving_ids.values()]}),
    ).with_columns(merged_number=pl.min("number").over(merges.resolve_ids(pl.col("id"))))
    development = patients.filter(pl.col("id").is_in(development_ids.implode()))["number"]
    decisions = decisions.with_columns(
        pl.col("development_patient") | pl.col("patient").is_in(development.implode()),
        pl.col("patient").replace(patients["number"], patients["merged_number"]),
    )
    return merges.resolve_patients(decisions) if "patient_id" in decisions else decisions


def add_merge(ledger: Ledger, merged_ids: pl.Series, surviving_id: str, by: str, reason: str) -> None:
    """Record that the person `by` merged `merged_ids` into `surviving_id`, all in upper case, for `reason`.

    If any of the ids is withdrawn, the same event withdraws the others.
    """
    merges = merged_ids.to_frame("merged_id").with_columns(
        surviving_id=pl.lit(surviving_id), reason=pl.lit(reason)
    )
    withdrawals = ledger.query(
        """SELECT patient_id, 'Merged with a withdrawn patient.' AS reason FROM requested
           ANTI JOIN withdrawals USING (patient_id)
           WHERE EXISTS (FROM withdrawals SEMI JOIN requested USING (patient_id)) ORDER BY patient_id""",
        requested=pl.DataFrame({"patient_id": [*merged_ids, surviving_id]}),
    )
    ledger.append("merge patients", {"patient_merges": merges, "withdrawals": withdrawals}, actor=by)


def count_cases_of_patients(ledger: Ledger, patient_ids: pl.Series) -> int:
    """Count the stored, quarantined or not yet accessioned cases with one of the upper-case `patient_ids`."""
    sql = """SELECT count(DISTINCT coalesce(match_id, '')) FROM (
                 SELECT match_id, patient_id FROM cases
                 UNION ALL SELECT match_id, patient_id FROM early_inputs
                 UNION ALL SELECT match_id, patient_id FROM quarantine
                 UNION ALL SELECT match_id, cells ->> 'patient_id' FROM quarantine
             ) WHERE upper(patient_id) IN (FROM requested)"""
    return int(ledger.value(sql, requested=patient_ids.to_frame("patient_id")))
