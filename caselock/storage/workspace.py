"""The paths of a workspace, and its locks."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from caselock.errors import LockTimeoutError
from caselock.storage.connection import open_ledger, report_stall
from caselock.storage.faults import clear_fault
from caselock.storage.file_lock import acquire_lock, get_timeouts
from caselock.storage.ledger import Ledger


@dataclass(frozen=True)
class Workspace:
    """The directory `root` of one study. docs/ledger.md describes what each path holds."""

    root: Path

    @property
    def slug(self) -> str:
        """A name that distinguishes this workspace from others on a shared Prefect server."""
        name = re.sub(r"[^a-z0-9]+", "-", self.root.name.lower()).strip("-")
        return f"{name or 'study'}-{hashlib.sha256(bytes(self.root)).hexdigest()[:6]}"

    @property
    def settings_file(self) -> Path:
        return self.root / "caselock.toml"

    @property
    def inbox(self) -> Path:
        return self.root / "inbox"

    @property
    def outbox(self) -> Path:
        return self.root / "outbox"

    @property
    def archive(self) -> Path:
        return self.root / "archive"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def profiles(self) -> Path:
        return self.root / "profiles"

    @property
    def adapters(self) -> Path:
        return self.models / "adapters"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def heatmaps(self) -> Path:
        return self.root / "heatmaps"

    @property
    def reports(self) -> Path:
        return self.root / "reports"

    @property
    def prefect_home(self) -> Path:
        return self.root / "prefect"

    @property
    def failures(self) -> Path:
        return self.root / "failures"

    @property
    def databases(self) -> Path:
        """The SQLite databases that cannot be recomputed: accounts, messages and readers' answers."""
        return self.root / "databases"

    @property
    def ledger_file(self) -> Path:
        return self.root / "ledger.duckdb"

    @property
    def head_file(self) -> Path:
        return self.root / "ledger.head"

    @property
    def state(self) -> Path:
        """What must be known while the ledger is locked or damaged. It is not backed up."""
        return self.root / "state"

    @property
    def head_copy_file(self) -> Path:
        """A second head, which exposes an older ledger that was put back together with its own head."""
        return self.state / "head"

    @property
    def fingerprint_file(self) -> Path:
        return self.state / "fingerprint"

    @property
    def verification_time_file(self) -> Path:
        """Touched by each complete verification that succeeds."""
        return self.state / "last-verification"

    @property
    def mode_file(self) -> Path:
        """The mode at the last refresh of the outbox."""
        return self.state / "mode"

    @property
    def lock_holders(self) -> Path:
        return self.state / "holders"

    @property
    def outbox_deferral_file(self) -> Path:
        """The file that a process locks while it defers a refresh of the outbox."""
        return self.state / "outbox.lock"

    @property
    def outbox_commit_file(self) -> Path:
        """The file that a process locks from a commit that outdates the outbox until it closes the ledger."""
        return self.state / "outbox-commit.lock"

    @contextmanager
    def lock_inbox(self) -> Iterator[None]:
        """Hold the inbox while files move from it to the archive. Acquire it before the ledger.

        Raises:
            LockTimeoutError: Another process held it too long. Every release has been recalled.
        """
        with ExitStack() as stack:
            try:
                stack.enter_context(acquire_lock(self.root / "inbox.lock", self.lock_holders, get_timeouts()))
            except LockTimeoutError as error:
                report_stall(self, "inbox-lock", error)
                raise
            clear_fault(self, "inbox-lock")
            yield

    def lock_archive(self, shared: bool) -> AbstractContextManager[None]:
        """Keep an erasure apart from backups, which hold this lock `shared`. Acquire it before the inbox.

        Raises:
            LockTimeoutError: Another process held it too long.
        """
        return acquire_lock(self.root / "archive.lock", self.lock_holders, get_timeouts(), shared)

    def ledger(
        self, read_only: bool = False, allow_damaged: bool = False, max_wait_s: float = float("inf")
    ) -> AbstractContextManager[Ledger]:
        """Lock, verify and open the ledger, as a context manager.

        Args:
            read_only: Share the ledger with other readers. Nothing can be appended.
            allow_damaged: Open a readable ledger that fails verification, in order to report on it.
            max_wait_s: A limit, in seconds, below the usual timeouts.

        Raises:
            IntegrityError: The ledger fails verification. Every release has been recalled.
            LockTimeoutError: Another process held it too long. Unless `read_only`, every release has been
                recalled.
        """
        return open_ledger(self, read_only, allow_damaged, get_timeouts(max_wait_s))

    def create_directories(self) -> None:
        """Create the standard directories, accessible to their owner only."""
        if self.root.is_dir() and not any(self.root.iterdir()):
            self.root.chmod(0o700)
        for directory in (self.root, self.inbox, self.outbox, self.models, self.reports, self.state):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
