"""Endpoints that were deleted from caselock.toml while the study was live."""

from collections.abc import Mapping

from caselock.storage.controls import Controls, read_settings_history
from caselock.storage.ledger import Ledger
from caselock.storage.locks import EndpointLocks
from caselock.tasks.scoring.rule_out_lists import get_list_name, get_spared
from caselock.tasks.study import Study


def find_removed_vetoes(
    study: Study, ledger: Ledger, controls: Controls, roles: Mapping[str, EndpointLocks]
) -> dict[str, list[str]]:
    """Return, by removed endpoint, the remaining endpoints whose rule-outs it withholds.

    Endpoints that spare the same thing must agree. Deleting one would release cases that it would have sent
    to review, so its veto stands until the study passes the release gate without it.
    """
    removed = [
        name for name, locks in roles.items() if locks.current and name not in study.settings.endpoints
    ]
    if not removed or not controls.has_releases:
        return {}
    live_event = max(c.event for c in controls.changes if (c.kind, c.value) == ("mode", "live"))
    history = read_settings_history(ledger)
    start = max((index for index, (event, _) in enumerate(history) if event < live_event), default=0)
    approved = {name for _, settings in history[start:] for name in settings.endpoints}
    list_names = {
        name: get_list_name(spared)
        for name in (*study.settings.endpoints, *removed)
        if (spared := get_spared(study, roles, name))
    }
    vetoes = {
        name: [other for other in study.settings.endpoints if list_names.get(other) == list_names[name]]
        for name in removed
        if name in approved and name in list_names
    }
    return {name: others for name, others in vetoes.items() if others}
