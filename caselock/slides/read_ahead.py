"""Starting the next slide's tile stream in the background, so that the encoder need not wait for it."""

import threading
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Stream = Generator[Any]


@dataclass(frozen=True)
class StreamRequest:
    """A way to open a stream, and the `key` that identifies its items: the file's state and the settings."""

    key: Hashable
    open_stream: Callable[[], Stream]


@dataclass(frozen=True)
class _StartedStream:
    key: Hashable
    first_item: object
    stream: Stream


_lock = threading.Lock()
_pending: dict[Path, Future[_StartedStream | None]] = {}


def start_stream(path: Path, build_request: Callable[[], StreamRequest | None]) -> None:
    """Open the stream of the slide `path` in a thread, and receive its first item.

    At most one stream is read ahead. A failure is dropped, so that `resume_stream` meets and reports it.

    Args:
        path: The slide.
        build_request: Called in that thread. It returns None if the slide need not be read.
    """
    future: Future[_StartedStream | None] = Future()

    def receive_first_item() -> None:
        started = None
        try:
            with suppress(Exception):
                if request := build_request():
                    stream = request.open_stream()
                    started = _StartedStream(request.key, next(stream), stream)
        finally:
            future.set_result(started)

    with _lock:
        for unused in _pending.values():
            unused.add_done_callback(_close_stream)
        _pending.clear()
        _pending[path] = future
    threading.Thread(target=receive_first_item, daemon=True).start()


def resume_stream(path: Path, request: StreamRequest) -> Stream:
    """Yield the items of `request`, from the stream that was started for `path` if it has the same key."""
    with _lock:
        future = _pending.pop(path, None)
    if future and (started := future.result()):
        with closing(started.stream):
            if started.key == request.key:
                yield started.first_item
                yield from started.stream
                return
    yield from request.open_stream()


def _close_stream(future: Future[_StartedStream | None]) -> None:
    if started := future.result():
        started.stream.close()
