"""Dead workers and a dead scheduler, on a Dask cluster that runs in threads of this process."""

import logging
import time

import dask.config
import pytest
from distributed import LocalCluster, get_worker

from caselock.errors import CaselockError
from caselock.flows.cluster import attach_cluster

clusters = []


@pytest.fixture
def map_jobs(lab):
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        dask.config.set(
            {"distributed.scheduler.allowed-failures": 0, "distributed.comm.timeouts.connect": 1}
        ),
        LocalCluster(
            1, 1, processes=False, dashboard_address=None, silence_logs=logging.CRITICAL, **options
        ) as cluster,
    ):
        clusters[:] = [cluster]
        lab.edit("[monitoring]", f'[compute]\ncluster = "{cluster.scheduler_address}"\n[monitoring]')
        with attach_cluster(lab.study) as study:
            yield study.cluster


def run_job(job):
    """Return `job`, unless it removes its worker, which is then replaced, or closes the scheduler."""
    [cluster] = clusters
    if job == "kill worker":
        time.sleep(0.3)  # the next jobs join this worker's queue
        cluster.sync(cluster.scheduler.remove_worker, get_worker().address, stimulus_id="test")
        cluster.scale(len(cluster.worker_spec) + 1)
    if job == "kill scheduler":
        cluster.sync(cluster.scheduler.close)
    return job


def test_only_the_job_that_kills_workers_has_no_result(map_jobs):
    assert list(map_jobs(run_job, ["kill worker", "a", "b", "c"])) == [None, "a", "b", "c"]


def test_a_lost_scheduler_is_an_error_with_a_remedy(map_jobs):
    with pytest.raises(CaselockError, match="Check the scheduler"):
        list(map_jobs(run_job, ["kill scheduler", "a"]))
