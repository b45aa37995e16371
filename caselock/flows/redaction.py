"""Redacting exceptions: Prefect stores their text, and a message of ours may quote a cell."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from caselock.errors import CaselockError
from caselock.runtime.log_handlers import log_to_workspace
from caselock.runtime.step_logging import log_event
from caselock.storage.files import write_private
from caselock.storage.workspace import Workspace
from caselock.tasks.study import Study


class StepFailedError(Exception):
    """A step's failure, which names only the file `details` that holds the message."""

    def __init__(self, details: Path, exit_code: int) -> None:
        super().__init__(details, exit_code)
        self.details = details
        self.exit_code = exit_code

    def __str__(self) -> str:
        return f"The step failed. The cause is in {self.details}"

    def read_message(self) -> str:
        """Return the original message, for the user's terminal."""
        if self.details.exists():
            return self.details.read_text("utf-8")
        return f"The step failed, and {self.details} could not be written.\nCheck the free disk space."


def redact_exceptions[Result](workspace: str, step: Callable[[Study], Result]) -> Result:
    """Open the study in the directory `workspace`, and return the result of `step` on it.

    The step's log lines are appended to the workspace's log file.

    Raises:
        StepFailedError: Anything failed. The message is in the workspace's failures/ directory.
    """
    with log_to_workspace(Path(workspace)):
        try:
            return step(Study.open(workspace))
        except CaselockError as error:
            message, exit_code, error_type = str(error), error.exit_code, type(error).__name__
        except Exception as error:
            message, exit_code, error_type = traceback.format_exc(), 1, type(error).__name__
        details = Workspace(Path(workspace)).failures / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ.txt")
        with suppress(OSError):
            write_private(details, message.encode(errors="replace"))
        log_event("flow step failed", logging.ERROR, error=error_type, details=f"failures/{details.name}")
    # Raised outside the except block, so that __context__ does not link to the original exception.
    raise StepFailedError(details, exit_code)
