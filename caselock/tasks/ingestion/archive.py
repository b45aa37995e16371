"""The archive of inbox files, and the spool in which they are watched for late bytes.

A sender on another machine may still write to a file after it has been read. The file's inode therefore
stays in the spool, with the bytes that were read overwritten by zeros. Later bytes land after them.
"""

import errno
import json
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from caselock.storage.clock import Reading, measure_elapsed_us, read_uptime
from caselock.storage.files import write_private
from caselock.storage.workspace import Workspace

SPOOL_RETENTION = timedelta(days=7)
_STAMP_FORMAT = "%Y%m%dT%H%M%S.%fZ"
_ZEROS = bytes(1 << 20)


@dataclass(frozen=True)
class Receipt:
    """The record of one file in the spool.

    Attributes:
        stamp: The time of archiving, which also names the file's directory in the archive.
        inbox_name: The path at which the file arrived, relative to the inbox.
        archive_name: The name of its archived copy.
        byte_count: How many bytes of the spooled file have been read.
        is_pending: The archiving has not finished, as after a kill.
        uptime: The result of `read_uptime` at the time of archiving.
    """

    workspace: Workspace
    stamp: str
    inbox_name: str
    archive_name: str
    byte_count: int
    is_pending: bool = True
    uptime: str | None = None

    @property
    def record_path(self) -> Path:
        """The JSON file that holds this receipt."""
        return self.workspace.root / "spool" / f"{self.stamp}.json"

    @property
    def inbox_path(self) -> Path:
        """The path at which the file arrived."""
        return self.workspace.inbox / self.inbox_name

    @property
    def archive_path(self) -> Path:
        """The archived copy."""
        return self.workspace.archive / "processed" / self.stamp / self.archive_name

    @property
    def draft_path(self) -> Path:
        """The archived copy, until the original has left the inbox."""
        return self.record_path.with_suffix(".draft")

    @property
    def hidden_path(self) -> Path:
        """The spooled file's location if the inbox is on another file system, which an inode cannot leave."""
        return self.inbox_path.with_name(f".caselock-{self.stamp}")

    @property
    def spool_path(self) -> Path:
        """The original file, which its sender may still have open."""
        return self.hidden_path if self.hidden_path.exists() else self.record_path.with_suffix(".received")

    def write_record(self) -> None:
        """Write the record to `record_path`."""
        fields = {name: value for name, value in vars(self).items() if name != "workspace"}
        write_private(self.record_path, json.dumps(fields).encode())

    def measure_age(self, now: datetime, uptime: str | None) -> timedelta:
        """Return the age by `uptime`, which a wrong clock does not affect, or after a restart by `now`."""
        elapsed_us = measure_elapsed_us(Reading(0, self.uptime), Reading(0, uptime))
        if elapsed_us is not None:
            return timedelta(microseconds=elapsed_us)
        return abs(now - datetime.strptime(self.stamp, _STAMP_FORMAT).replace(tzinfo=UTC))

    def has_late_bytes(self) -> bool:
        """Return whether the spooled file has grown since it was read."""
        try:
            return self.spool_path.stat().st_size > self.byte_count
        except FileNotFoundError:
            return False


def create_stamp() -> str:
    """Return the current time as a name for a directory of the archive."""
    return datetime.now(UTC).strftime(_STAMP_FORMAT)


def archive_file(
    workspace: Workspace,
    path: Path,
    inbox_name: str,
    byte_count: int,
    content: bytes | Path,
    archive_name: str,
) -> None:
    """Archive `content`, and move the received file to the spool.

    Args:
        workspace: The workspace whose inbox lock the caller holds.
        path: The received file, in the inbox or the spool.
        inbox_name: The path at which it arrived, relative to the inbox.
        byte_count: How many of its bytes have been read.
        content: The copy to archive, or a file that holds it.
        archive_name: The name of that copy.
    """
    receipt = Receipt(workspace, create_stamp(), inbox_name, archive_name, byte_count, uptime=read_uptime())
    receipt.write_record()
    write_private(receipt.draft_path, content if isinstance(content, bytes) else content.read_bytes())
    try:
        path.rename(receipt.spool_path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        path.rename(receipt.hidden_path)
    _finish_archiving(receipt)


def archive_rejected_file(workspace: Workspace, path: Path, stamp: str, name: str, reason: str) -> None:
    """Move `path` to archive/rejected/`stamp`/`name`, complete, and write `reason` beside its directory."""
    directory = workspace.archive / "rejected" / stamp
    write_private(directory.with_name(f"{stamp}.txt"), f"{reason}\n".encode())
    directory.mkdir(mode=0o700)
    shutil.move(path, directory / name)
    with suppress(OSError):  # the sender may own the file; the directory is private either way
        (directory / name).chmod(0o600)


def load_receipts(workspace: Workspace) -> list[Receipt]:
    """Finish interrupted archiving, delete expired files, and return the other receipts, oldest first."""
    receipts, now, uptime = [], datetime.now(UTC), read_uptime()
    spool = workspace.root / "spool"
    for draft in spool.glob(".*.tmp"):
        draft.unlink()
    for directory in spool.glob(".joining-*"):
        shutil.rmtree(directory)
    for path in sorted(spool.glob("*.json")):
        receipt = Receipt(workspace, **json.loads(path.read_bytes()))
        if receipt.is_pending and (receipt.spool_path.exists() or receipt.spool_path.is_symlink()):
            receipt = _finish_archiving(receipt)
        age = receipt.measure_age(now, uptime)
        # A receipt that is still pending has left its file in the inbox.
        if receipt.is_pending or (age > SPOOL_RETENTION and not receipt.has_late_bytes()):
            for expired in (receipt.draft_path, receipt.spool_path, path):
                expired.unlink(missing_ok=True)
        else:
            receipts.append(receipt)
    return sorted(receipts, key=lambda receipt: -receipt.measure_age(now, uptime))


def _finish_archiving(receipt: Receipt) -> Receipt:
    if receipt.draft_path.exists():
        receipt.archive_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.move(receipt.draft_path, receipt.archive_path)
    status = receipt.spool_path.lstat()
    if stat.S_ISLNK(status.st_mode) or status.st_nlink > 1:
        receipt.spool_path.unlink()  # zeroing it would destroy the sender's copy
    else:
        with suppress(PermissionError):
            receipt.spool_path.chmod(0o600)
        # Truncating instead would lose any byte that is appended at this instant.
        with suppress(PermissionError), receipt.spool_path.open("r+b") as file:
            for start in range(0, receipt.byte_count, len(_ZEROS)):
                file.write(_ZEROS[: receipt.byte_count - start])
    finished = replace(receipt, is_pending=False)
    finished.write_record()
    return finished
