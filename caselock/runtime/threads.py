"""A parallel map over the threads of this process."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREADS = 16


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = 0
) -> Generator[Result]:
    """Yield `work(item)` for each of `items`, in order, on `threads` threads (by default one for each core).

    At most two results for each thread are computed ahead of the consumer, so memory stays bounded.
    """
    threads = threads or min(count_cores(), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads)
    try:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(work, item))
            if len(futures) > 2 * threads:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
