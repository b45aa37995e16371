"""Slides on Dask workers in separate network namespaces: surviving a killed worker, and the scheduling cost.

The slides are small and generated, and the encoder is a tiny ResNet with random weights. All processes share
this machine's cores, so the cluster is not expected to be faster than one process.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from benchmarks.namespaces import ISOLATE, NamespacedCluster, start_cluster
from benchmarks.timing import Row, Run, build_row, require_agreement, run_module, run_process

_WORKER_COUNT = 3
_TRAINING_CASES, _DEVELOPMENT_CASES = 28, 42
_SLIDE_PX = 768
_BATCH_SIZE = 64  # as in scoring
_FEATURE_WIDTH = 1280  # of ViT-H/14
_TILE_COUNTS = 1, 10_000


def cluster(scratch: Path, rows: int) -> Iterator[Row]:
    """Decide `rows` / 5,000 slides in one process, and on a cluster that loses a busy worker."""
    slide_count, local, distributed = max(rows // 5_000, 20), scratch / "local", scratch / "distributed"
    run_module("cluster", "create_study", local, slide_count)
    shutil.copytree(local, distributed)
    baseline = run_module("cluster", "decide_cases", local)
    ours = _run_isolated("score_and_kill_worker", distributed, slide_count)
    decisions, expected = (
        run_module("cluster", "read_decisions", path).json for path in (distributed, local)
    )
    require_agreement(sum(score is not None for *_, score in expected), slide_count)
    require_agreement(decisions, expected)
    name = f"{slide_count} slides, 1 of {_WORKER_COUNT} workers killed after {ours.json['finished_count']}"
    yield build_row(name, [replace(ours, seconds=ours.json["seconds"])], [baseline])


def cluster_scheduling(scratch: Path, rows: int) -> Iterator[Row]:
    """Yield the seconds per slide of jobs that only return features, against those calls in one process."""
    run = _run_isolated("time_scheduling", scratch, max(rows // 5_000, 20))
    for tile_count, (ours_s, baseline_s) in zip(_TILE_COUNTS, run.json, strict=True):
        name = f"per slide of {tile_count:,} x {_FEATURE_WIDTH:,} features"
        yield build_row(name, [Run(ours_s, run.peak_mb)], [Run(baseline_s, run.peak_mb)])


def _run_isolated(job: str, *arguments: object) -> Run:
    return run_process(*ISOLATE, sys.executable, "-m", "benchmarks.cluster", job, *arguments)


def create_study(directory: str, slide_count: str) -> None:
    """Create a locked study in `directory`, with `slide_count` undecided cases of one slide each."""
    from caselock.demos.slide_data import ENDPOINT, SETTINGS, write_untrained_encoder
    from caselock.slides.generated import generate_slide
    from caselock.tasks.ingest_cases import ingest_cases
    from caselock.tasks.ingestion.outcomes import ingest_outcomes
    from caselock.tasks.locking.lock import lock_endpoint
    from caselock.tasks.locking.train import train_model
    from caselock.tasks.study import Study

    settings = SETTINGS.replace("npv = 0.9", 'npv = 1.0\nmethod = "empirical"')
    study = Study.create(directory, settings.replace("[intake]", "[intake]\nundated = true"))
    write_untrained_encoder(Path(directory, "untrained-encoder"))

    def write_cases(numbers: range) -> Path:
        lines = ["case_id,patient_id,slides,label"]
        for number in numbers:
            tumour_fraction = number % 2 * (0.2 + number % 5 / 10)
            generate_slide(study.context.files / f"{number}.tif", number, tumour_fraction, size_px=_SLIDE_PX)
            lines.append(f"{number},{number},{number}.tif,{number % 2}")
        (path := Path(directory, f"{numbers.start}.csv")).write_text("\n".join([*lines, ""]))
        return path

    for cohort, numbers in (
        ("training", range(_TRAINING_CASES)),
        ("calibration", range(_TRAINING_CASES, _DEVELOPMENT_CASES)),
    ):
        ingest_cases(study, path := write_cases(numbers), cohort)  # type: ignore[arg-type, unused-ignore]
        ingest_outcomes(study, path)
    train_model(study, ENDPOINT)
    lock_endpoint(study, ENDPOINT, "benchmark")
    ingest_cases(study, write_cases(range(_DEVELOPMENT_CASES, _DEVELOPMENT_CASES + int(slide_count))))
    shutil.rmtree(study.workspace.cache)


def decide_cases(directory: str) -> None:
    """Decide the cases in `directory` as the flow's scoring step does, on the cluster if it has one."""
    from caselock.flows.cluster import attach_cluster
    from caselock.tasks.decide import score
    from caselock.tasks.study import Study

    with attach_cluster(Study.open(directory)) as study:
        score(study)


def read_decisions(directory: str) -> list[tuple[Any, ...]]:
    """Return the case, zone, reason and score of every decision in `directory`."""
    from caselock.tasks.governance.export import list_decisions
    from caselock.tasks.study import Study

    return (
        list_decisions(Study.open(directory))
        .select("case_id", "zone", "reason", "score")
        .sort("case_id")
        .rows()
    )


def score_and_kill_worker(directory: str, slide_count: str) -> dict[str, float]:
    """Decide the cases on a new cluster, and kill a busy worker once a quarter of the slides are done."""
    with start_cluster(_WORKER_COUNT, Path(directory).parent) as dask_cluster:
        with Path(directory, "caselock.toml").open("a") as settings:
            settings.write(f'\n[compute]\ncluster = "{dask_cluster.address}"\n')
        start, finished_count = time.perf_counter(), 0
        arguments = [sys.executable, "-m", "benchmarks.cluster", "decide_cases", directory]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as command:
            while finished_count < int(slide_count) // 4 or not _kill_busy_worker(dask_cluster):
                if command.poll() is not None:
                    raise RuntimeError("The command ended before a worker was killed.")
                time.sleep(0.1)
                finished_count = len(list(Path(directory).glob("cache/features/*.h5")))
        require_agreement((command.returncode, len(dask_cluster.client.nthreads())), (0, _WORKER_COUNT - 1))
        return {"seconds": time.perf_counter() - start, "finished_count": finished_count}


def _kill_busy_worker(dask_cluster: NamespacedCluster) -> bool:
    for address, keys in dask_cluster.client.processing().items():
        if keys:
            dask_cluster.workers[str(urlsplit(address).hostname)].kill()
            return True
    return False


def time_scheduling(directory: str, slide_count: str) -> list[tuple[float, float]]:
    """Return the seconds per job on a new cluster and in this process, for each of `_TILE_COUNTS`."""
    from caselock.flows.cluster import attach_cluster
    from caselock.tasks.study import Study

    def create_features(tile_count: int) -> Any:
        return np.random.default_rng(0).random((1, _FEATURE_WIDTH), np.float32).repeat(tile_count, 0)

    def time_jobs(map_jobs: Any, tile_count: int, job_count: int) -> float:
        start = time.perf_counter()
        for first in range(0, job_count, _BATCH_SIZE):
            for features in map_jobs(create_features, [tile_count] * min(_BATCH_SIZE, job_count - first)):
                require_agreement(features.shape, (tile_count, _FEATURE_WIDTH))
        return (time.perf_counter() - start) / job_count

    with start_cluster(_WORKER_COUNT, Path(directory)) as dask_cluster:
        settings = (
            f'compute.cluster = "{dask_cluster.address}"\nendpoints.malignancy.scorer.kind = "slides"\n'
        )
        with attach_cluster(Study.create(Path(directory, "study"), settings)) as study:
            time_jobs(study.cluster, 1, 20)  # the workers' imports
            job_counts = int(slide_count), int(slide_count) // 5
            return [
                (time_jobs(study.cluster, tile_count, job_count), time_jobs(map, tile_count, job_count))
                for tile_count, job_count in zip(_TILE_COUNTS, job_counts, strict=True)
            ]


_JOBS: list[Callable[..., object]] = [
    create_study,
    decide_cases,
    read_decisions,
    score_and_kill_worker,
    time_scheduling,
]

if __name__ == "__main__":
    print(json.dumps({job.__name__: job for job in _JOBS}[sys.argv[1]](*sys.argv[2:])))
