"""Readers that really crash or hang in native code, for a file whose name says so. They run in a child."""

import ctypes
import os
import signal
import time
from pathlib import Path

from caselock.runtime.isolation import report_progress


def trigger_fault(path):
    name = Path(path).stem
    if name == "crash":
        ctypes.string_at(0)
    if name == "hang":
        ctypes.PyDLL(None).pause()  # it holds the interpreter lock, as h5py does
    if name == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def run_slowly(duration_s):
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        report_progress()
        time.sleep(0.01)
    return duration_s


def stream_faulty_tiles(path, *arguments):
    from caselock.slides.preprocessing.streaming import stream_tiles

    for index, message in enumerate(stream_tiles(path, *arguments)):
        yield message
        if index == 1:  # after the first batch of tiles
            trigger_fault(path)


def read_faulty_features(path, *arguments):
    from caselock.slides.formats.features import read_features

    trigger_fault(path)
    return read_features(path, *arguments)


def inspect_faulty_slide(path, *_):
    trigger_fault(path)
