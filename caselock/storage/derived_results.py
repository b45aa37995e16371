"""Derived files that hold only until the next event, a change of their inputs, or their time of expiry."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib.metadata import version

from caselock.storage.derived_files import is_caching_enabled, read_derived_file, write_derived_file
from caselock.storage.ledger import Ledger
from caselock.storage.outcomes import get_last_event

MAX_AGE = timedelta(hours=1)


@dataclass(frozen=True)
class DerivedResult:
    """The result `name` of `ledger` at `time`. `inputs` is whatever else it depends on, such as settings."""

    ledger: Ledger
    name: str
    inputs: str
    time: datetime

    def read(self) -> bytes | None:
        """Return the stored content if it holds at `time` for these events and `inputs`, or else None."""
        if (stored := read_derived_file(self.ledger, self.name)) is None:
            return None
        digest, computed_at, expires_at, content = stored.split(b" ", 3)
        is_fresh = float(computed_at) <= self.time.timestamp() < float(expires_at)
        return content if is_fresh and digest == self._digest_inputs() else None

    def write(self, content: bytes, expires_at: datetime) -> None:
        """Store `content` as of the last event. It holds before `expires_at`, and for at most `MAX_AGE`."""
        if is_caching_enabled(self.ledger):
            times = self.time.timestamp(), min(expires_at, self.time + MAX_AGE).timestamp()
            write_derived_file(
                self.ledger, self.name, b"%s %r %r %s" % (self._digest_inputs(), *times, content)
            )

    def _digest_inputs(self) -> bytes:
        event = get_last_event(self.ledger)
        corrections = [item for item in self.ledger.timeline.corrections.items() if item[0] < event]
        inputs = repr((version("caselock"), event, corrections, self.inputs))
        return hashlib.sha256(inputs.encode()).hexdigest().encode()
