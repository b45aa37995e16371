"""The scheduled flow on two local Dask workers."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from caselock.errors import CaselockError
from caselock.flows.cluster import attach_cluster


def list_workers(process):
    workers = []
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            if any("spawn_main" in word for word in child.cmdline()):
                workers.append(child)
    return workers


def test_a_worker_killed_mid_run_loses_nothing(slide_lab, tmp_path, copy_prefect_database):
    cells = {f"MARKER-{n}": f"MARKER-{n}.tif" for n in range(6)}
    for n, name in enumerate(cells.values()):
        slide_lab.write_slide(name, 600 + n, 0.4 * (n % 2))
    (slide_lab.root / "slides" / "MARKER-5.tif").write_bytes(b"MARKER")
    slide_lab.ingest_slide_cases(**cells)
    local_lab = slide_lab.copy(tmp_path / "alone")
    local_lab.score()
    copy_prefect_database(slide_lab)

    slide_lab.edit("[monitoring]", "[compute]\ncluster = 2\n[monitoring]")
    features = slide_lab.root / "cache" / "features"
    initial_count = len(list(features.glob("*.h5")))
    command = [sys.executable, "-m", "caselock", "-w", slide_lab.root, "run", "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        # A worker starts its file reader once it is working on a slide.
        while run.poll() is None and not any(worker.children() for worker in list_workers(run)):
            time.sleep(0.02)
        workers = sorted(list_workers(run), key=lambda worker: not worker.children())
        assert len(workers) == 2, (run.children(), run.communicate())
        workers[0].kill()
        assert len(list(features.glob("*.h5"))) < initial_count + 5
        sockets = [connection for process in (run, workers[1]) for connection in process.net_connections()]
        assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
        assert 8787 not in {connection.laddr.port for connection in sockets}  # the dashboard's
        output, log = run.communicate(timeout=300)
    assert run.returncode == 0, log

    assert json.loads(output)["scoring"]["endpoints"][0]["decided"] == 6
    ours, expected = (lab.read_decisions().sort("case_id") for lab in (slide_lab, local_lab))
    assert ours.select("zone", "reason").equals(expected.select("zone", "reason"))
    assert ours["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-6)
    assert len(list((slide_lab.root / "heatmaps").glob("*/slide-1.png"))) == 5
    assert slide_lab.verify().ok
    logs = [*(slide_lab.root / "prefect").rglob("*"), *(slide_lab.root / "cache" / "dask").rglob("*")]
    assert [path for path in logs if path.is_file() and b"MARKER" in path.read_bytes()] == []
    assert "MARKER" not in output + log


def test_a_cluster_is_contacted_only_when_there_are_jobs(slide_lab):
    from caselock.tasks.decide import score

    slide_lab.edit("[monitoring]", '[compute]\ncluster = "nonsense://127.0.0.1:1"\n[monitoring]')
    with attach_cluster(slide_lab.study) as study:
        assert score(study).endpoints[0].decided == 0
        slide_lab.write_slide("a.tif")
        slide_lab.ingest_slide_cases(a="a.tif")
        with pytest.raises(CaselockError, match="cluster cannot be used"):
            score(study)
