"""The suspensions that a return to an earlier lock brings back."""

from caselock.schemas.lock import StoredLock
from caselock.schemas.safety import Suspension
from caselock.storage.locks import resolve_locks
from caselock.tasks.governance.gate_harm import includes_zone
from caselock.tasks.monitoring.snapshot import Snapshot


def list_uncleared_suspensions(moment: Snapshot, stored: StoredLock) -> list[Suspension]:
    """Return the ended suspensions of a site or scanner whose harm still counts against the lock `stored`.

    The harm was found under its model with a zone no wider, and only a different or stricter lock has been
    shown to be safe there since. The gate itself refuses a lock that was harmful on all cases.
    """
    endpoint, uncleared = stored.lock.endpoint, {}

    def get_current_lock(event: int) -> StoredLock | None:
        locks = [other for other in moment.locks if other.event < event]
        roles = resolve_locks(locks, moment.controls.truncate_before(event)).get(endpoint)
        return roles.current if roles else None

    for change in moment.controls.changes:
        if (change.kind, change.endpoint) != ("resume", endpoint) or not change.scope.values:
            continue
        for ended in moment.controls.truncate_before(change.event).get_suspensions(endpoint):
            if ended.zone == "all" or (ended.zone, ended.scope) != (change.value, change.scope):
                continue
            harmful, cleared = get_current_lock(ended.event), get_current_lock(change.event)
            if harmful and includes_zone(stored.lock, harmful.lock, ended.zone):
                uncleared[ended.zone, ended.scope] = ended
                if cleared and includes_zone(cleared.lock, harmful.lock, ended.zone):
                    del uncleared[ended.zone, ended.scope]
    standing = {(s.zone, s.scope) for s in moment.controls.get_suspensions(endpoint)}
    return [suspension for key, suspension in uncleared.items() if key not in standing]
