"""Models and locks: records named by their digest, checked whenever they are read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from caselock.errors import IntegrityError
from caselock.schemas.lock import Lock, StoredLock, TrainedModel
from caselock.storage.controls import Controls, read_controls
from caselock.storage.files import load_by_digest
from caselock.storage.ledger import Ledger


@dataclass(frozen=True)
class Activation:
    """The event at which `stored` became its endpoint's current lock, by being made or by a release."""

    stored: StoredLock
    event: int
    at: datetime


@dataclass(frozen=True)
class EndpointLocks:
    """The roles of one endpoint's locks at some moment.

    Attributes:
        activations: The last activation of each lock that has been current, oldest first.
        shadow: The newest lock, if it is neither current nor retired.
        shadow_event: The event since which `shadow` has decided in silence.
    """

    activations: tuple[Activation, ...] = ()
    shadow: StoredLock | None = None
    shadow_event: int = 0

    @property
    def current(self) -> StoredLock | None:
        """The lock whose decisions count: the released one, or in a silent study the newest."""
        return self.activations[-1].stored if self.activations else None


def resolve_locks(locks: Sequence[StoredLock], controls: Controls) -> dict[str, EndpointLocks]:
    """Return the roles of `locks`, which are oldest first, by endpoint, after the releases in `controls`."""
    roles = {}
    for endpoint in dict.fromkeys(stored.lock.endpoint for stored in locks):
        by_id = {stored.lock_id: stored for stored in locks if stored.lock.endpoint == endpoint}
        changes = [change for change in controls.changes if change.endpoint == endpoint]
        activations = [
            Activation(s, s.event, s.lock.locked_at) for s in by_id.values() if not s.made_as_shadow
        ]
        activations += [Activation(by_id[c.value], c.event, c.at) for c in changes if c.kind == "release"]
        activations.sort(key=lambda activation: activation.event)
        latest = {activation.stored.key: activation for activation in activations}
        *_, newest = by_id.values()
        index = max((i for i, a in enumerate(activations) if a.stored.key == newest.key), default=None)
        # After a return to an earlier lock, the newest one is in shadow again.
        following = [] if index is None else activations[index + 1 :]
        shadow_event = following[0].event if following else newest.event
        is_retired = any(c.kind == "retire" and c.event > shadow_event for c in changes)
        is_shadow = (index is None or bool(following)) and not is_retired
        roles[endpoint] = EndpointLocks(
            tuple(sorted(latest.values(), key=lambda activation: activation.event)),
            newest if is_shadow else None,
            shadow_event,
        )
    return roles


def find_locks_by_prefix(locks: Sequence[StoredLock], prefix: str) -> list[StoredLock]:
    """Return the `locks` whose id starts with `prefix`, in any letter case. A blank `prefix` matches none."""
    prefix = prefix.strip().lower()
    return [stored for stored in locks if prefix and stored.lock_id.startswith(prefix)]


def load_model_file(directory: Path, digest: str) -> bytes:
    """Return the model file `digest` of `directory`.

    Raises:
        IntegrityError: It is missing or changed.
    """
    return load_by_digest(directory, digest, "model file", "train and lock again")


def add_model(ledger: Ledger, model: TrainedModel, members: pl.DataFrame) -> None:
    """Record `model` with `members`, the case versions and outcomes on which it was trained."""
    row = {"endpoint": model.endpoint, "digest": model.digest, "record": model.model_dump_json()}
    ledger.append("train", {"models": pl.DataFrame([row]), "members": members})


def read_latest_model(ledger: Ledger, endpoint: str) -> TrainedModel | None:
    """Return the model last trained for `endpoint`, if any."""
    rows = ledger.query("FROM models WHERE endpoint = $endpoint ORDER BY key DESC LIMIT 1", endpoint=endpoint)
    return TrainedModel.model_validate_json(rows["record"].item()) if rows.height else None


def add_lock(ledger: Ledger, lock: Lock, members: pl.DataFrame) -> StoredLock:
    """Record `lock` with `members`, its calibration cases, and return it. In a live study it is a shadow."""
    record = lock.model_dump_json()
    rows = pl.DataFrame([{"endpoint": lock.endpoint, "digest": _digest_record(record), "record": record}])
    rows = rows.with_columns(shadow=pl.lit(read_controls(ledger).has_releases or None, pl.Boolean))
    ledger.append("lock", {"locks": rows, "members": members}, actor=lock.locked_by)
    return read_all_locks(ledger)[-1]


def read_all_locks(ledger: Ledger, until_event: int | None = None) -> list[StoredLock]:
    """Return the locks up to `until_event`, oldest first.

    Raises:
        IntegrityError: A lock's record differs from its digest.
    """
    rows = ledger.query(
        """SELECT key, event, digest, record, coalesce(shadow, false) FROM locks
           WHERE event <= coalesce($until, event) ORDER BY key""",
        until=until_event,
    )
    return [_parse_lock(ledger, *row) for row in rows.iter_rows()]


def read_lock_roles(ledger: Ledger) -> dict[str, EndpointLocks]:
    """Return the present roles of each endpoint's locks."""
    return resolve_locks(read_all_locks(ledger), read_controls(ledger))


def read_current_locks(ledger: Ledger) -> dict[str, StoredLock]:
    """Return each endpoint's released lock, or in a silent study its newest."""
    return {name: roles.current for name, roles in read_lock_roles(ledger).items() if roles.current}


def read_active_locks(ledger: Ledger) -> list[StoredLock]:
    """Return the locks that decide new cases: the current ones, and then any shadow locks."""
    roles = read_lock_roles(ledger).values()
    return [stored for stored in (*(r.current for r in roles), *(r.shadow for r in roles)) if stored]


def _parse_lock(ledger: Ledger, key: int, event: int, digest: str, record: str, shadow: bool) -> StoredLock:
    if _digest_record(record) != digest:
        raise IntegrityError(f"Lock {digest[:12]} has been changed.\nRestore the workspace from a backup.")
    lock = Lock.model_validate_json(record)
    if corrected_time := ledger.get_corrected_time(event):
        lock = lock.model_copy(update={"locked_at": corrected_time})
    return StoredLock(lock_id=digest, event=event, key=key, lock=lock, made_as_shadow=shadow)


def _digest_record(record: str) -> str:
    return hashlib.sha256(record.encode()).hexdigest()
