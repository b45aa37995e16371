"""Simulated readers, who take a study through the HTTP interface of the reading page."""

import re
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http import HTTPStatus
from threading import Event
from typing import Any

import httpx

from caselock.errors import CaselockError
from caselock.schemas.reading import Answer

_REQUEST_TIMEOUT_S = 30
_OUTAGE_TIMEOUT_S = 120
_RETRY_INTERVAL_S = 0.2


class SimulatedReader:
    """One reader's HTTP session with `client`. Like the page, it repeats a request until it is answered."""

    def __init__(self, client: httpx.Client) -> None:
        self.client = client
        self._window_id = secrets.token_hex(8)
        self._is_interrupted = False

    def sign_in(self, account: str, password: str) -> None:
        """Sign in with the form. Raise `CaselockError` if that fails."""
        self._load_csrf_token("/sign-in")
        self.send_request("POST", "/sign-in", data={"name": account, "password": password})
        self._load_csrf_token("/reading")
        self.client.headers["X-Requested-With"] = "fetch"

    def take_study(
        self, name: str, answers: Mapping[str, Answer], on_answer: Callable[[str], None], stopped: Event
    ) -> None:
        """Read every case of the study `name`, and wait through its washout.

        Args:
            name: The study.
            answers: The answer to give, by read token.
            on_answer: Called with each token whose answer the server has acknowledged.
            stopped: Ends the reading early.
        """
        position: dict[str, Any] = {"stage": "washout"}
        while position["stage"] in ("reading", "washout") and not stopped.is_set():
            if position["stage"] == "washout":
                position = self.send_request("GET", f"/reading/{name}/position").json()
                stopped.wait(_RETRY_INTERVAL_S * (position["stage"] == "washout"))
                continue
            token = position["read"]["token"]
            position = self._read_case(position["read"], answers[token])
            on_answer(token)

    def _read_case(self, read: Mapping[str, Any], answer: Answer) -> dict[str, Any]:
        path, self._is_interrupted = f"/reads/{read['token']}", False
        self.send_request("GET", f"{path}/slides/0/tiles/0/0/0")
        self.send_request("POST", f"{path}/start", json={"window_id": self._window_id})
        if read["is_assisted"]:
            # After an outage the read may be paused, and then has no overlay.
            self.send_request("GET", f"{path}/slides/0/overlay", accepted_status=HTTPStatus.FORBIDDEN)
        body = {"answer": answer.model_dump(), "is_interrupted": self._is_interrupted}
        position: dict[str, Any] = self.send_request("POST", f"{path}/answer", json=body).json()["position"]
        return position

    def _load_csrf_token(self, path: str) -> None:
        match = re.search(r'name="csrf-token" content="(\w+)"', self.send_request("GET", path).text)
        if match is None:
            raise CaselockError(f"{self.client.base_url} is not this workspace's web application.")
        self.client.headers["X-CSRF-Token"] = match[1]

    def send_request(
        self, method: str, path: str, accepted_status: int = 0, **options: Any
    ) -> httpx.Response:
        """Return the response. Raise `CaselockError` for an error status other than `accepted_status`."""
        deadline = time.monotonic() + _OUTAGE_TIMEOUT_S
        while True:
            try:
                response = self.client.request(method, path, **options)
                break
            except httpx.TransportError as error:
                if time.monotonic() > deadline or "X-CSRF-Token" not in self.client.headers:
                    raise CaselockError(
                        f"{self.client.base_url} does not answer: {type(error).__name__}."
                    ) from None
                self._is_interrupted = True
                time.sleep(_RETRY_INTERVAL_S)
        if response.is_error and response.status_code != accepted_status:
            is_json = response.headers.get("content-type") == "application/json"
            detail = response.json().get("detail") if is_json else response.reason_phrase
            raise CaselockError(
                f"A simulated reader's request failed with status {response.status_code}: {detail}"
            )
        return response


def run_simulated_readers(
    url: str,
    name: str,
    passwords: Mapping[str, str],
    answers: Mapping[str, Answer],
    on_answer: Callable[[str], None],
) -> None:
    """Take the study `name` at `url` with all the readers in `passwords` at once.

    `answers` and `on_answer` are as in `SimulatedReader.take_study`.

    Raises:
        CaselockError: The server refuses a request, or does not answer for two minutes.
    """
    stopped = Event()
    with ExitStack() as stack:
        readers = []
        for account, password in passwords.items():
            client = stack.enter_context(
                httpx.Client(base_url=url, timeout=_REQUEST_TIMEOUT_S, trust_env=False)
            )
            readers.append(SimulatedReader(client))
            readers[-1].sign_in(account, password)
        pool = stack.enter_context(ThreadPoolExecutor(len(readers)))
        stack.callback(stopped.set)
        for future in [
            pool.submit(reader.take_study, name, answers, on_answer, stopped) for reader in readers
        ]:
            future.result()
