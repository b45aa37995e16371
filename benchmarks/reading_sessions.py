"""The time from a reader's answer until the next case is drawn, while many readers use the server."""

import shutil
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.reading_load import run_reading_load
from benchmarks.reading_workspace import NAME, WebServer, create_locked_study
from benchmarks.timing import Row, Run, build_row
from caselock.schemas.reading import ReadingTask
from caselock.tasks.reading.drafts import get_study_record
from caselock.tasks.reading.rehearsal import enable_simulated_accounts

_MAX_READERS, _ROWS_PER_READER, _ANSWER_COUNT = 20, 50_000, 20
_READING_TIME_S = (1.5, 2.5)
_READER_SCRIPT = """async ([answerCount, [minimumS, maximumS]]) => {
  const root = document.getElementById("reading");
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  const pressKey = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  // An overloaded server makes the page hide the slide, and it then ignores keys until the read is resumed.
  async function waitUntilReading() {
    while (root.dataset.phase !== "reading") {
      const button = document.getElementById("cover-action");
      if (root.dataset.phase === "covered" && !button.hidden) button.click();
      await sleep(50);
    }
  }
  const delays = [];
  while (delays.length < answerCount) {
    await waitUntilReading();
    await sleep(1000 * (minimumS + (maximumS - minimumS) * Math.random()));
    await waitUntilReading();
    const drawn = new Promise((resolve) => {
      root.addEventListener("slide-drawn", () => resolve(performance.now()), { once: true });
    });
    const start = performance.now();
    ["1", "8", "Enter"].forEach(pressKey);
    await waitUntilReading();
    delays.push(((await drawn) - start) / 1000);
  }
  return delays;
}"""


def reading_sessions(scratch: Path, rows: int) -> Iterator[Row]:
    """Compare a reader among 20 with a reader alone. Below 1,000,000 `rows` there are fewer readers.

    The measured reader uses Chromium. The others send the page's requests over HTTP, because each would draw
    on a computer of their own, and twenty browsers on two cores would measure only their software rendering.
    """
    from playwright.sync_api import sync_playwright

    reader_count = max(min(rows // _ROWS_PER_READER, _MAX_READERS), 2)
    task = ReadingTask(name="biopsy", cases=2 * _ANSWER_COUNT)
    study, _ = create_locked_study(scratch / "study", [task], reader_count + 1, size_px=4096)
    accounts = list(get_study_record(study.workspace, NAME).protocol.readers)
    with (
        enable_simulated_accounts(study.workspace, accounts, "benchmark") as passwords,
        closing(WebServer(study)) as server,
        sync_playwright() as playwright,
    ):
        executable = shutil.which("chromium") or shutil.which("chromium-browser")
        arguments = ["--disable-background-networking", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=executable, args=arguments)
        alone = _measure_delays(browser, server.url, accounts[0], passwords[accounts[0]])
        with run_reading_load(server.url, {account: passwords[account] for account in accounts[2:]}):
            together = _measure_delays(browser, server.url, accounts[1], passwords[accounts[1]])
        peak_mb = _read_peak_mb(server.process.pid)
    for label, index in (("median", 9), ("95th percentile", 18)):
        ours, baseline = (
            Run(statistics.quantiles(delays, n=20, method="inclusive")[index], peak_mb)
            for delays in (together, alone)
        )
        yield build_row(f"next case, {reader_count} readers against 1, {label}", [ours], [baseline])


def _measure_delays(browser: Any, url: str, account: str, password: str) -> list[float]:
    with closing(browser.new_context(base_url=url, viewport={"width": 1440, "height": 900})) as context:
        page = context.new_page()
        page.goto(f"/sign-in?next=/reading/{NAME}")
        page.fill("#name", account)
        page.fill("#password", password)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Show the case").wait_for()
        return list(page.evaluate(_READER_SCRIPT, [_ANSWER_COUNT, _READING_TIME_S]))


def _read_peak_mb(process_id: int) -> float:
    """Return the server's peak resident memory, or 0 on a system without /proc."""
    status = Path(f"/proc/{process_id}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0.0)
