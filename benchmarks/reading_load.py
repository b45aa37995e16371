"""Simulated readers who send the requests of the reading page, ten times as often as pathologists would."""

import math
import random
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from threading import Event
from typing import Any

import httpx

from benchmarks.reading_workspace import NAME
from caselock.web.simulated_readers import SimulatedReader

_STEP_S = 3.0  # the page's heartbeat interval
_STEPS_PER_CASE = 5  # the BRAVE study's mean reading time was 158 s
_TILES_PER_STEP = 12
_OPENING_VIEW_PX = 1024
_WINDOW = {"window_id": "benchmark"}


@contextmanager
def run_reading_load(url: str, passwords: Mapping[str, str]) -> Iterator[None]:
    """Keep every account of `passwords` reading at `url` until the block ends, and raise if one fails."""
    stopped = Event()
    with ExitStack() as stack:
        readers = []
        for account, password in passwords.items():
            readers.append(SimulatedReader(stack.enter_context(httpx.Client(base_url=url, trust_env=False))))
            readers[-1].sign_in(account, password)
        pool = stack.enter_context(ThreadPoolExecutor(len(readers)))
        stack.callback(stopped.set)
        futures = [pool.submit(_read_cases, reader, seed, stopped) for seed, reader in enumerate(readers)]
        stopped.wait(_STEP_S)
        yield
    for future in futures:
        future.result()


def _read_cases(reader: SimulatedReader, seed: int, stopped: Event) -> None:
    generator = random.Random(seed)
    stopped.wait(_STEP_S * generator.random())
    position = reader.send_request("GET", f"/reading/{NAME}/position").json()
    step_count = generator.randint(1, _STEPS_PER_CASE)  # so that the readers do not all answer together
    while not stopped.is_set():
        read, path = position["read"], f"/reads/{position['read']['token']}"
        reader.send_request("POST", f"{path}/start", json=_WINDOW)
        if read["is_assisted"]:
            reader.send_request("GET", f"{path}/slides/0/overlay")
        for tile_path in _list_tile_paths(position["following"], _OPENING_VIEW_PX):
            reader.send_request("GET", tile_path)
        for _ in range(step_count):
            if stopped.wait(_STEP_S):
                return
            reader.send_request("POST", f"{path}/heartbeat", json=_WINDOW)
            for tile_path in generator.sample(_list_tile_paths(read, math.inf), _TILES_PER_STEP):
                reader.send_request("GET", tile_path)
        answer = {"answer": {"decision": 0, "confidence": 8}}
        position = reader.send_request("POST", f"{path}/answer", json=answer).json()["position"]
        step_count = _STEPS_PER_CASE


def _list_tile_paths(read: Mapping[str, Any], max_side_px: float) -> list[str]:
    """List the tiles of the first slide of `read`, in the levels whose sides are at most `max_side_px`."""
    info, paths = read["slides"][0], []
    for level in range(info["max_level"] + 1):
        sides_px = [info[side] / 2 ** (info["max_level"] - level) for side in ("width", "height")]
        if max(sides_px) <= max_side_px:
            grid = product(*(range(math.ceil(side_px / info["tile_px"])) for side_px in sides_px))
            paths += [f"/reads/{read['token']}/slides/0/tiles/{level}/{x}/{y}" for x, y in grid]
    return paths
