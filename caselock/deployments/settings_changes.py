"""Noticing, in a process that runs for months, that caselock.toml has changed."""

from caselock.errors import CaselockError
from caselock.storage.workspace import Workspace
from caselock.tasks.study import Study


class SettingsMonitor:
    """Remembers the contents of the settings file of `workspace` that it last read."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._contents: bytes | None = None

    def read_if_changed(self) -> Study | None:
        """Return the study on the first call and after each change. Invalid settings give None."""
        try:
            previous, self._contents = self._contents, self._workspace.settings_file.read_bytes()
            return Study.open(self._workspace.root) if self._contents != previous else None
        except CaselockError, OSError:  # the next run fails with the cause
            return None
