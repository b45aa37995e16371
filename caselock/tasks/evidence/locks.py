"""Selection of the lock that a report describes, and of the locks that it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from caselock.errors import CaselockError
from caselock.policies import build_policy
from caselock.runtime.names import join_names
from caselock.schemas.lock import Lock, StoredLock
from caselock.storage.locks import find_locks_by_prefix
from caselock.tasks.evidence.rows import Outcome
from caselock.tasks.locking.lock import draft_lock
from caselock.tasks.monitoring.snapshot import Snapshot

_MIN_ID_PREFIX_LENGTH = 4


@dataclass(frozen=True)
class ComparedLock:
    """A stored or candidate lock in a comparison."""

    lock: Lock
    lock_id: str | None
    """None for a candidate, which is not in the ledger."""


def choose_lock(moment: Snapshot, endpoint: str | None, lock_id: str | None, outcome: Outcome) -> StoredLock:
    """Return the lock whose id starts with `lock_id`, or else the current lock of `endpoint`.

    Only locks whose type of outcome is `outcome` qualify.

    Raises:
        CaselockError: The endpoint is unknown, or there is not exactly one such lock.
    """
    locks = [stored for stored in moment.locks if endpoint in (None, stored.lock.endpoint)]
    if endpoint is not None and endpoint not in moment.group_locks_by_endpoint():
        raise CaselockError(
            f'There is no endpoint "{endpoint}". '
            f"There are: {join_names([*moment.group_locks_by_endpoint()])}."
        )
    if not locks:
        raise CaselockError(
            f"{endpoint or 'The study'} has no lock at that time.\nMake one with `caselock lock ENDPOINT "
            "--by NAME`."
        )
    if lock_id is not None:
        all_locks, locks = locks, find_locks_by_prefix(locks, lock_id)
        if len(locks) != 1:
            ids = join_names([stored.lock_id[:12] for stored in all_locks])
            raise CaselockError(f'"{lock_id}" is not the start of exactly one lock\'s id.\nThere are: {ids}.')
    latest = {stored.lock.endpoint: stored for stored in locks}
    if lock_id is None:
        roles = moment.resolve_lock_roles()
        latest = {name: roles[name].current or stored for name, stored in latest.items()}
    outcomes = {
        name: "time" if build_policy(stored.lock.settings).has_censoring else "class"
        for name, stored in latest.items()
    }
    matching = {name: stored for name, stored in latest.items() if outcome in ("any", outcomes[name])}
    if not matching:
        raise CaselockError(
            f"{join_names([*latest])}: the outcome is "
            + (
                "not a time to an event.\nDeclare such an endpoint with [endpoints.NAME.survival]."
                if outcome == "time"
                else "a time to an event, and a censored case is not a negative.\nUse `report survival`."
            )
        )
    if len(matching) > 1:
        raise CaselockError(
            f"Several endpoints are locked: {join_names([*matching])}.\nName one with --endpoint."
        )
    return next(iter(matching.values()))


def find_compared_locks(
    moment: Snapshot, stored: StoredLock, names: Sequence[str], is_past: bool
) -> dict[str, ComparedLock | None]:
    """Map each of `names` to a lock, or to None if it names a column of the cases.

    A single name is compared with `current`, which is `stored`. Without names, the candidate is compared
    with `current` if it differs, and otherwise `current` with `previous`. `is_past` marks a report as of
    an earlier time, which has no candidate.

    Raises:
        CaselockError: A candidate is requested for the past, or there is no previous lock to compare.
    """
    locks = moment.group_locks_by_endpoint()[stored.lock.endpoint]
    earlier = [endpoint_lock for endpoint_lock in locks if endpoint_lock.event < stored.event]
    lock_by_name = {"current": ComparedLock(stored.lock, stored.lock_id)}
    if earlier:
        lock_by_name["previous"] = ComparedLock(earlier[-1].lock, earlier[-1].lock_id)
    if shadow := moment.resolve_lock_roles()[stored.lock.endpoint].shadow:
        lock_by_name["shadow"] = ComparedLock(shadow.lock, shadow.lock_id)
        names = names or (["shadow"] if shadow != stored else [])
    if "candidate" in names and is_past:
        raise CaselockError("A candidate is made from today's settings and cases.\nLeave out --as-of.")
    if "candidate" in names or (not names and not is_past and stored == locks[-1]):
        draft = draft_lock(moment.study, stored.lock.endpoint, "candidate")[0]
        decision_fields = {"settings", "model", "thresholds"}
        if names or draft.model_dump(include=decision_fields) != stored.lock.model_dump(
            include=decision_fields
        ):
            lock_by_name["candidate"] = ComparedLock(draft, None)
    if not names or "previous" in names:
        if "previous" not in lock_by_name and (names or "candidate" not in lock_by_name):
            raise CaselockError(
                f"{stored.lock.endpoint} has no earlier lock, and nothing to compare.\n"
                "Train again or change its settings to have a candidate, or name a column with --model."
            )
        names = names or (["candidate"] if "candidate" in lock_by_name else ["current", "previous"])
    for name in names:
        if (
            name not in lock_by_name
            and len(name) >= _MIN_ID_PREFIX_LENGTH
            and len(matches := find_locks_by_prefix(locks, name)) == 1
        ):
            lock_by_name[name] = ComparedLock(matches[0].lock, matches[0].lock_id)
    return {name: lock_by_name.get(name) for name in (names if len(set(names)) > 1 else [*names, "current"])}


def get_scored_classes(lock: Lock) -> list[str]:
    """Return the classes of the endpoint of `lock` if its scorer scores each one, and otherwise none."""
    classes = lock.settings.labels.classes
    imported = classes.keys() <= lock.settings.scorer.get("class_columns", {}).keys()
    return list(classes) if imported or (lock.model and lock.model.macro_auc is not None) else []
