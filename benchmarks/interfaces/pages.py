"""The pages and the JSON API of `caselock web`, for one user at a time."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import httpx

from benchmarks.interfaces.workload import Job, Workload, build_job
from benchmarks.reading_workspace import WebServer
from benchmarks.web_server import list_case_urls, sign_in
from caselock.schemas.accounts import Role
from caselock.storage.accounts import open_accounts
from caselock.tasks.accounts.access import Actor
from caselock.tasks.accounts.tokens import create_token
from caselock.tasks.study import Study

_TIMEOUT_S = 600
_POLL_INTERVAL_S = 0.05
_PAGES = {
    Role.PATHOLOGIST: ("/worklist", "/worklist/next"),
    Role.CLINICAL_LEAD: (
        *("/dashboard", "/dashboard/endpoints/malignancy", "/dashboard/suspend", "/reports"),
        *("/reports/new/validation", "/services/content", "/reader-studies"),
    ),
    Role.DATA_SCIENTIST: ("/data", "/data/quarantine", "/data/quarantine/1", "/data/unmatched"),
    Role.AUDITOR: ("/access-log",),
    Role.ADMINISTRATOR: ("/users", "/system", "/health"),
}


class _Session:
    """A signed-in user with `role`, who also has an API token."""

    def __init__(self, stack: ExitStack, workload: Workload, url: str, role: Role) -> None:
        def open_client(headers: dict[str, str]) -> httpx.Client:
            client = httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT_S, trust_env=False)
            return stack.enter_context(client)

        workspace = workload.workspace
        self._client = open_client({"Cookie": sign_in(workspace, role, role)})
        self._client.headers["X-CSRF-Token"] = _find_value(self.send("/account"), 'name="csrf-token" content')
        with open_accounts(workspace) as accounts:
            user = accounts.find_user("match_name", role)
        assert user is not None
        _, secret = create_token(workspace, user, "benchmark", 1, Actor("benchmark"))
        self._api = open_client({"Authorization": f"Bearer {secret}"})

    def send(self, path: str, **body: Any) -> httpx.Response:
        """Get `path`, or post any `body` to it. Follow redirects, and wait until the page has its data."""
        response = self._client.request("POST" if body else "GET", path, **body)
        if response.is_redirect:
            return self.send(response.headers["location"])
        if 'class="loading"' in response.raise_for_status().text:
            time.sleep(_POLL_INTERVAL_S)
            return self.send(path)
        return response

    def call_api(self, path: str, body: object = None) -> None:
        """Get the API's `path`, or post any JSON `body` to it."""
        self._api.request("POST" if body else "GET", path, json=body).raise_for_status()

    def run_report(self, kind: str) -> None:
        """Request the report `kind`, and download it once it is finished."""
        path = self.send(f"/reports/new/{kind}", data={"endpoint": "malignancy"}).url.path
        while "X-Poll" not in self.send(f"{path}/progress").headers:
            time.sleep(4 * _POLL_INTERVAL_S)
        self.send(f"{path}/download/html")


def iterate_jobs(workload: Workload) -> Iterator[Job]:
    """Start a server on the workspace of `workload`, and yield a job for each page and action."""
    with ExitStack() as stack:
        server = stack.enter_context(closing(WebServer(Study.open(workload.root))))
        sessions = {role: _Session(stack, workload, server.url, role) for role in _PAGES}
        for role, paths in _PAGES.items():
            yield from (build_job(f"GET {path}", partial(sessions[role].send, path)) for path in paths)
        yield from _iterate_case_jobs(workload, sessions[Role.PATHOLOGIST])
        yield from _iterate_data_jobs(workload, sessions[Role.DATA_SCIENTIST])
        auditor, lead = sessions[Role.AUDITOR], sessions[Role.CLINICAL_LEAD]
        for path in ("/api/v1/decisions", "/api/v1/status", "/metrics"):
            yield build_job(f"GET {path}", partial(lead.call_api, path))
        last_month = {"first_day": time.strftime("%F", time.gmtime(time.time() - 30 * 86_400))}
        first_month = {"last_day": time.strftime("%F", time.gmtime(time.time() - 335 * 86_400))}
        for name, path, form in (
            ("search the access log", "/access-log", first_month),
            ("export a month of the access log", "/access-log/export", last_month),
            ("verify the access log", "/access-log/verify", last_month),
        ):
            yield build_job(name, partial(auditor.send, path, data=form))
        for kind in ("monitoring", "validation"):
            yield build_job(f"run the {kind} report", partial(lead.run_report, kind))


def _iterate_case_jobs(workload: Workload, pathologist: _Session) -> Iterator[Job]:
    def take_url() -> str:
        return list_case_urls(workload.workspace, [workload.take_open_case()["case_id"]])[0]

    def search_worklist(case: dict[str, str]) -> None:
        pathologist.send("/worklist", data={"term": case["case_id"]})

    def claim_case(url: str) -> None:
        pathologist.send("/worklist/claims", data={"claim": url.removeprefix("/cases/")})

    def enter_diagnosis(page: httpx.Response) -> None:
        form = {"name": "malignancy", "revision": _find_value(page, 'name="revision" value')}
        pathologist.send(f"{page.url.path}/diagnosis", data=form | {"label": "benign", "next": "yes"})

    yield build_job("open a case", pathologist.send, take_url)
    yield build_job("search the worklist", search_worklist, workload.take_open_case)
    yield build_job("claim a case", claim_case, take_url)
    yield build_job(
        "save a diagnosis, and open the next case", enter_diagnosis, lambda: pathologist.send(take_url())
    )


def _iterate_data_jobs(workload: Workload, scientist: _Session) -> Iterator[Job]:
    def upload_file(content: str) -> httpx.Response:
        return scientist.send(
            "/data/uploads", data={"kind": "cases"}, files={"file": ("a.csv", content.encode())}
        )

    def create_file() -> str:
        return workload.create_cases().write_csv()

    def ingest_upload(preview: httpx.Response) -> None:
        form = {"fingerprint": _find_value(preview, 'name="fingerprint" value')}
        scientist.send(f"{preview.url.path}/ingest", data=form)

    yield build_job("upload and preview a file", upload_file, create_file)
    yield build_job("ingest an upload", ingest_upload, lambda: upload_file(create_file()))
    for kind, create_rows in (("cases", workload.create_cases), ("outcomes", workload.create_outcomes)):
        path = f"/api/v1/{kind}"
        yield build_job(
            f"POST {path}",
            lambda rows, path=path: scientist.call_api(path, {"rows": rows.to_dicts()}),
            create_rows,
        )


def _find_value(page: httpx.Response, attribute: str) -> str:
    return str(re.findall(rf'{attribute}="([^"]*)"', page.text)[0])
