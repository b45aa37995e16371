"""A limit of one BLAS thread, which is faster for small models and makes results independent of cores."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits = ExitStack()
_limited_controllers: list[Any] = []
_user_count = 0


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """Limit the loaded BLAS libraries to one thread, until the last thread that is in such a block leaves."""
    global _user_count
    with _lock:
        controller = _get_controller("scipy.linalg" in sys.modules)
        if controller not in _limited_controllers:
            _limits.enter_context(controller.limit(limits=1, user_api="blas"))
            _limited_controllers.append(controller)
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _limits.close()
                _limited_controllers.clear()


@cache
def _get_controller(_is_scipy_loaded: bool) -> Any:
    """Scanning the loaded libraries takes longer than a small fit. SciPy brings a second BLAS."""
    return ThreadpoolController()
