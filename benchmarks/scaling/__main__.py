import json
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import asdict
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.scaling.job import Cost, Job, measure_job

AREAS = ["core", "evidence", "slides", "biomarkers", "tabular", "therapy"]
SCALES = (1, 10)
LINE = (
    "{name:28} {size:40} {seconds:7.2f} s, {imports_s:5.2f} in imports  {cpu_s:7.2f} CPU s  {peak_mb:5.0f} MB"
)


def _measure_jobs(launcher: Executor, area: str, scale: int, only: str) -> Iterator[tuple[Job, Cost]]:
    with TemporaryDirectory() as name:
        for job in import_module(f"benchmarks.scaling.{area}").jobs(Path(name), scale):
            if only in job.name:
                yield job, launcher.submit(measure_job, job, Path(name)).result()


@click.command()
@click.argument("area", type=click.Choice([*AREAS, "all"]))
@click.option("--only", default="", metavar="TEXT", help="Skip the jobs whose names lack this.")
@click.option("--scale", "scales", type=int, multiple=True, default=SCALES, show_default=True)
@click.option("--json", "as_json", is_flag=True)
def main(area: str, only: str, scales: tuple[int, ...], as_json: bool) -> None:
    """Time every command and flow of an area at its usual size, and at ten times that."""
    rows = []
    # A child's peak memory starts at its parent's, so a small process of its own starts the jobs.
    with ProcessPoolExecutor(1, get_context("spawn")) as launcher:
        for area_name in AREAS if area == "all" else [area]:
            for scale in scales:
                for job, cost in _measure_jobs(launcher, area_name, scale, only):
                    rows.append({"name": job.name, "size": job.size, "scale": scale} | asdict(cost))
                    click.echo(LINE.format(**rows[-1]), err=as_json)
    if as_json:
        click.echo(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
