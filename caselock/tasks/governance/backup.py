"""Backing up a workspace, and restoring it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from caselock.errors import CaselockError, IntegrityError
from caselock.runtime.step_logging import log_step
from caselock.schemas.backups import RestoredBackup, WrittenBackup
from caselock.schemas.records import Verification
from caselock.schemas.retention import BackupSettings
from caselock.storage import accounts, audit, hl7_queue, hl7_spool
from caselock.storage.backup import BackupWriter, open_backup, unpack_backup
from caselock.storage.erasures import has_unfinished_erasure
from caselock.storage.ledger_copy import COPY_ERRORS, copy_ledger
from caselock.storage.named_files import EXTERNAL_DIRECTORY, NamedFiles, find_named_files
from caselock.storage.sqlite_copies import check_databases
from caselock.storage.workspace import Workspace
from caselock.tasks.erasure.replay import read_erasure_list, replay_erasures
from caselock.tasks.governance.verify import verify_workspace
from caselock.tasks.scoring.worklist import refresh_outbox
from caselock.tasks.study import Study


@log_step("backup", "ok", "events", "rows", "model_files", "is_encrypted")
def create_backup(
    study: Study, path: Path, recipients: Sequence[str] = (), unencrypted: bool = False
) -> WrittenBackup:
    """Verify the workspace and write it to a new file. Other commands may run meanwhile.

    Args:
        study: The study.
        path: The file.
        recipients: The public keys to encrypt it to. Default: those of the settings, if any.
        unencrypted: Ignore the recipients of the settings.

    Raises:
        CaselockError: `path` exists or is in the inbox, the encryption cannot be as requested, or an
            erasure is not finished.
        IntegrityError: The workspace fails verification.
    """
    if path.exists():
        raise CaselockError(f"{path} exists.\nGive the backup a new name.")
    workspace, file = study.workspace, path.resolve()
    if any(map(file.is_relative_to, (workspace.inbox, workspace.archive, workspace.models))):
        raise CaselockError(f"{path} would itself be backed up or ingested.\nChoose another directory.")
    recipients = _select_recipients(study, path, recipients, unencrypted)
    with open_backup(workspace, file, recipients) as writer:
        with workspace.lock_archive(shared=True):
            verification, named = _add_verified_records(study, writer)
        # An encoder can take minutes to copy, and an erasure need not wait for that. The settings come
        # last, so that a partly extracted backup is not a workspace.
        writer.add_files([*named.public, workspace.settings_file])
    return WrittenBackup(
        **verification.model_dump(),
        file=file,
        sha256=writer.sha256,
        is_encrypted=bool(recipients),
        omitted_secrets=named.secret,
    )


def _add_verified_records(study: Study, writer: BackupWriter) -> tuple[Verification, NamedFiles]:
    """The inbox and the ledger are held only until the ledger is copied, if there is disk space for that."""
    workspace = study.workspace
    with ExitStack() as stack, ExitStack() as locks:
        locks.enter_context(workspace.lock_inbox())
        ledger = locks.enter_context(workspace.ledger())
        if has_unfinished_erasure(workspace):
            raise CaselockError(
                "An erasure is not finished, so a backup would hold some of that patient's data.\n"
                "Run that `caselock erase` command again."
            )
        named = find_named_files(ledger, study.settings)
        ledger.checkpoint()
        records = writer.capture_records(stack, named)
        if copy := copy_ledger(stack, ledger):
            locks.close()
        ledger, ledger_file = copy or (ledger, stack.enter_context(workspace.ledger_file.open("rb")))
        with ThreadPoolExecutor(1) as pool:  # compression releases the GIL, which verification needs
            compression = pool.submit(writer.add_databases, ledger_file, records)
            try:
                verification = _require_intact(audit.verify_ledger(ledger), "The workspace")
            except COPY_ERRORS:
                if not copy:
                    raise
                _require_intact(verify_workspace(study), "The workspace")
                raise CaselockError(
                    "A copy of the ledger does not verify.\nCheck the workspace's disk."
                ) from None
        compression.result()
        writer.add_stored_files(records, named)
    return verification, named


def describe_backup(backup: WrittenBackup) -> list[str]:
    """Return the sentences that report `backup` to a person."""
    return [
        f"Wrote {backup.file}, with head {backup.head}",
        "It is encrypted. Restoring it needs the private key of a recipient."
        if backup.is_encrypted
        else "It holds patient data, unencrypted.",
        *(f"Omitted {path}, which holds a secret." for path in backup.omitted_secrets),
    ]


@log_step("restore", "ok", "events", "rows", "model_files")
def restore_backup(
    path: Path,
    directory: Path,
    identity_file: Path | None = None,
    passphrase: str | None = None,
    erasures_from: Path | None = None,
) -> RestoredBackup:
    """Extract a backup into a directory, which appears only once the contents have verified.

    Args:
        path: The backup.
        directory: A new or empty directory.
        identity_file: The private key of an encrypted backup.
        passphrase: That of `identity_file`, or of `path` itself.
        erasures_from: A workspace or an exported list. Its erasures are replayed before `directory` appears.

    Raises:
        CaselockError: `directory` is not empty, or `path` or `erasures_from` cannot be read.
        IntegrityError: The backup fails verification.
    """
    directory = directory.resolve()
    if directory.exists() and any(directory.iterdir()):
        raise CaselockError(
            f"{directory} is not empty, and a restore replaces nothing.\nName a new directory."
        )
    replayed_count = None
    if erasures_from:
        read_erasure_list(erasures_from)  # fails before a long extraction
    with unpack_backup(path, directory, identity_file, passphrase) as staging:
        with staging.ledger(allow_damaged=True) as ledger:
            verification = _require_intact(audit.verify_ledger(ledger), path.name)
        check_databases(staging)
        _reset_transient_state(staging)
        if erasures_from:
            replayed_count = replay_erasures(Study.open(staging.root), erasures_from).replayed
        if directory.exists():
            directory.rmdir()
        staging.root.rename(directory)
    workspace = Workspace(directory)
    notes = [*_write_outbox(workspace), *_list_remaining_steps(workspace, replayed_count)]
    return RestoredBackup(**verification.model_dump(), erasures_replayed=replayed_count, notes=tuple(notes))


def _select_recipients(
    study: Study, path: Path, recipients: Sequence[str], unencrypted: bool
) -> tuple[str, ...]:
    if recipients and unencrypted:
        raise CaselockError("A backup cannot both have recipients and be unencrypted.\nGive one of the two.")
    settings = (
        BackupSettings.from_user({"recipients": recipients}, "") if recipients else study.settings.backup
    )
    selected = () if unencrypted else settings.recipients
    if path.suffix.lower() == ".age" and not selected:
        raise CaselockError(
            f"{path.name} would not be encrypted, although its name says so.\n"
            "Set recipients under [backup] in caselock.toml, or give --recipient KEY."
        )
    return selected


def _reset_transient_state(workspace: Workspace) -> None:
    """Since the backup, a session may have been ended, and a queued result may have been delivered."""
    if accounts.get_accounts_path(workspace).exists():
        with accounts.open_accounts(workspace) as database:
            database.delete_all_sessions()
    if hl7_queue.get_queue_path(workspace).exists():
        with hl7_queue.open_queue(workspace) as queue:
            hl7_queue.mark_queued_as_attempted(queue)


def _write_outbox(workspace: Workspace) -> list[str]:
    """Return a note if the outbox cannot be written, since the restore itself has succeeded."""
    try:
        study = Study.open(workspace.root)
        with workspace.ledger() as ledger:
            refresh_outbox(study, ledger)
    except CaselockError as error:
        return [f"The outbox was not written. {' '.join(str(error).splitlines())} Then run `caselock score`."]
    return []


def _list_remaining_steps(workspace: Workspace, replayed_count: int | None) -> Iterator[str]:
    if replayed_count is None:
        yield (
            "Erasures were not replayed, so any patient erased since the backup is in this workspace again. "
            "Run `caselock replay-erasures` on it with the old workspace or its exported list."
        )
    else:
        yield f"Erasures replayed: {replayed_count:,}."
    yield "It has the backup's mode. Before you serve it, repeat later suspensions and withdrawals."
    if accounts.get_accounts_path(workspace).exists():
        yield "Everyone must sign in again. Repeat any later change to an account or an API token."
    if hl7_spool.get_spool_path(workspace).exists() or hl7_queue.get_queue_path(workspace).exists():
        yield (
            "Have the laboratory system send its HL7 messages since the backup again. Until then, a "
            "suspension cannot correct the results that were sent since."
        )
    if (workspace.root / EXTERNAL_DIRECTORY).exists():
        yield (
            "The settings name files outside the workspace. If those are lost, copy them back from "
            "external/ in the restored workspace."
        )


def _require_intact(verification: Verification, subject: str) -> Verification:
    if not verification.ok:
        raise IntegrityError(f"{subject} does not verify: {verification.problems[0]}\nUse an earlier backup.")
    return verification
