"""Skipping the garbage collection at exit, which takes a large part of a short command."""

import gc
import sys


def skip_final_collection() -> None:
    """Freeze all objects, unless torch has loaded Triton, which would print each of its own as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
