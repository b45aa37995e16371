"""Logging each step's start, counts, duration and failure.

A line holds counts, fixed words and endpoint names. It never holds a step's arguments or an exception's
message, because either may identify a patient.
"""

import logging
import os
import time
from collections.abc import Callable, Sized
from functools import wraps
from operator import attrgetter
from typing import Protocol

STEP_LOGGER_NAME = "caselock.steps"
BATCH_COUNTS = ("received", "accepted", "repeated", "quarantined")
"""The attributes that every ingestion step logs."""

_logger = logging.getLogger(STEP_LOGGER_NAME)
# A failure is also raised, so it is not printed by default. The `caselock` logger itself has no NullHandler,
# so that its warnings reach a program that has not configured logging.
_logger.addHandler(logging.NullHandler())


class _Decorator(Protocol):
    def __call__[**Parameters, Result](
        self, function: Callable[Parameters, Result], /
    ) -> Callable[Parameters, Result]: ...


def log_step(
    step: str, *attributes: str, count_name: str | None = None, skipped_on: tuple[type[Exception], ...] = ()
) -> _Decorator:
    """Return a decorator that logs the start of each call, and its end or failure with the duration.

    Args:
        step: The step's name in the log.
        attributes: The attributes of the result to log, which may be dotted. Of a tuple, the first element
            is used.
        count_name: Log the result itself, or its length, under this name.
        skipped_on: Exceptions that mean that the step does not apply to its input, and are not logged as
            errors.
    """

    def read_fields(result: object) -> dict[str, object]:
        result = result[0] if isinstance(result, tuple) else result
        if result is None:
            return {}
        fields = {name.rpartition(".")[2]: attrgetter(name)(result) for name in attributes}
        if count_name:
            fields[count_name] = len(result) if isinstance(result, Sized) else result
        return fields

    def decorate_function[**Parameters, Result](
        function: Callable[Parameters, Result], /
    ) -> Callable[Parameters, Result]:
        @wraps(function)
        def run_step(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            log_event(f"{step} started")
            start_time = time.perf_counter()
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                duration_s = f"{time.perf_counter() - start_time:.3f}"
                is_skipped = isinstance(error, skipped_on)
                outcome, level = ("skipped", logging.INFO) if is_skipped else ("failed", logging.ERROR)
                log_event(f"{step} {outcome}", level, error=type(error).__name__, duration_s=duration_s)
                raise
            duration_s = f"{time.perf_counter() - start_time:.3f}"
            log_event(f"{step} finished", logging.INFO, **read_fields(result), duration_s=duration_s)
            return result

        return run_step

    return decorate_function


def log_event(event: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Log `event` at `level`, with `fields` as `name=value`. No value may come from a user's file."""
    if _logger.isEnabledFor(level):
        text = " ".join(f"{name}={value}" for name, value in fields.items())
        _logger.log(level, "%s", f"{event}: {text}" if text else event)


def describe_error(error: BaseException) -> str:
    """Return the operating system's fixed text for the `errno` of `error`, or else the name of its type."""
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
