"""The endpoints' figures of a large study, stored until an event or the passage of time can change one."""

from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from caselock.schemas.frozen import Frozen
from caselock.schemas.monitoring import EndpointMonitoring, Presentation
from caselock.schemas.safety import Stratum
from caselock.storage.derived_files import is_caching_enabled
from caselock.storage.derived_results import DerivedResult
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import get_last_event
from caselock.tasks.monitoring.snapshot import Snapshot

type Endpoints = tuple[EndpointMonitoring, ...]


class Detail(IntEnum):
    """How much of a report is computed. Each level includes the lower ones."""

    SUMMARY = 0
    BREAKDOWNS = 1
    """The trade-off curve, and the figures by subgroup and month."""
    TIMELINE = 2


class _Entry(Frozen):
    """`presentations` and `named_strata` are the fields that an endpoint's JSON omits."""

    detail: Detail
    endpoints: Endpoints
    presentations: list[list[Presentation]]
    named_strata: list[tuple[Stratum, ...]]

    def restore_endpoints(self, detail: Detail) -> Endpoints:
        """Return the endpoints as they are computed at `detail`, which is at most the stored level."""
        omitted = {"trade_off": None, "slices": ()} if detail < Detail.BREAKDOWNS else {}
        endpoints = []
        for endpoint, presentations, strata in zip(
            self.endpoints, self.presentations, self.named_strata, strict=True
        ):
            periods = tuple(
                period.model_copy(
                    update={
                        "presentation": presentation,
                        "performance": tuple(p.model_copy(update=omitted) for p in period.performance),
                    }
                )
                for period, presentation in zip(endpoint.periods, presentations, strict=True)
            )
            timeline = endpoint.timeline if detail == Detail.TIMELINE else None
            endpoints.append(
                endpoint.model_copy(update={"periods": periods, "named_strata": strata, "timeline": timeline})
            )
        return tuple(endpoints)


def read_or_compute_endpoints(
    ledger: Ledger, moment: Snapshot, detail: Detail, compute_endpoints: Callable[[], Endpoints]
) -> Endpoints:
    """Return the result of `compute_endpoints`, which monitors `moment` at `detail` and limits its expiry.

    A stored result is used only if it has the same last event, settings and clock corrections, and has not
    expired. A past `moment` is always computed.
    """
    if not (moment.is_current and is_caching_enabled(ledger) and moment.event == get_last_event(ledger)):
        return compute_endpoints()
    result = DerivedResult(ledger, "endpoints", moment.study.settings.model_dump_json(), moment.time)
    with suppress(ValueError):
        if (content := result.read()) and (entry := _Entry.model_validate_json(content)).detail >= detail:
            return entry.restore_endpoints(detail)

    endpoints = compute_endpoints()
    content = (
        _Entry(
            detail=detail,
            endpoints=endpoints,
            presentations=[[period.presentation for period in endpoint.periods] for endpoint in endpoints],
            named_strata=[endpoint.named_strata for endpoint in endpoints],
        )
        .model_dump_json()
        .encode()
    )
    with suppress(ValueError):  # JSON has no infinity or NaN
        if _Entry.model_validate_json(content).restore_endpoints(detail) == endpoints:
            result.write(content, moment.expiry.time)
    return endpoints
