"""Distribution of a scorer's jobs to Dask workers, as `cluster` under [compute] requests.

Workers run plain functions, not Prefect tasks. They therefore need no access to the Prefect server, which
learns nothing about individual slides.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from caselock.errors import CaselockError
from caselock.runtime.extras import require_extra
from caselock.runtime.threads import count_cores

if TYPE_CHECKING:  # every worker imports this module
    from caselock.tasks.study import Study

_RESULT_TIMEOUT_S = 120
_JOBS_PER_WORKER = 3


@contextmanager
def attach_cluster(study: Study) -> Iterator[Study]:
    """Yield `study` with its configured cluster, whose workers are started or contacted on the first job."""
    if study.settings.compute.cluster is None:
        yield study
        return
    require_extra("cluster")
    with ExitStack() as stack:
        yield replace(study, cluster=_DaskMap(study, stack))


class _DaskMap:
    def __init__(self, study: Study, stack: ExitStack) -> None:
        self.study, self.stack = study, stack
        cluster_setting = study.settings.compute.cluster
        self.local_workers = cluster_setting if isinstance(cluster_setting, int) else None

    def __call__[Job, Result](
        self, work: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[Result | None]:
        """Yield the result of each of `jobs` in order, or None for one that kills the workers that run it.

        Only a few jobs are submitted ahead, so that results do not accumulate in the workers' memory.

        Raises:
            CaselockError: The scheduler cannot be reached, or has no workers.
        """
        from distributed import KilledWorker
        from distributed.client import ClosedClientError

        def submit_job(job: Job) -> Any:
            return self.client.submit(_run_job, work, job, self.local_workers, pure=False)

        unsubmitted, submitted = deque(jobs), deque[tuple[Job, Any]]()
        try:
            while unsubmitted or submitted:
                if unsubmitted:
                    free_count = _JOBS_PER_WORKER * max(len(self.client.nthreads()), 1) - len(submitted)
                    for _ in range(min(free_count, len(unsubmitted))):
                        submitted.append((job := unsubmitted.popleft(), submit_job(job)))
                job, future = submitted.popleft()
                try:
                    result = self._wait_for_result(future)
                except KilledWorker:
                    # Dask blames a worker's death on every job in its queue, so this one runs again alone.
                    for _, other_future in submitted:
                        with suppress(KilledWorker):
                            self._wait_for_result(other_future)
                    result = None
                    with suppress(KilledWorker):
                        result = self._wait_for_result(submit_job(job))
                yield result
        except CancelledError, ClosedClientError, OSError:
            raise CaselockError(
                "The connection to the Dask scheduler was lost. Finished slides are cached.\n"
                "Check the scheduler, and run again."
            ) from None

    @cached_property
    def client(self) -> Any:
        """The Dask client, connected on first use."""
        import dask.config
        from prefect_dask.task_runners import DaskTaskRunner

        if self.local_workers is None:
            runner = DaskTaskRunner(address=str(self.study.settings.compute.cluster))
        else:
            # Even without its dashboard, Dask would serve pages to anyone on the machine.
            disabled_routes: dict[str, Any] = {
                f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")
            }
            self.stack.enter_context(dask.config.set(disabled_routes))
            cluster_options = {
                "n_workers": self.local_workers,
                "threads_per_worker": 1,
                "host": "127.0.0.1",
                # Without these throwaway TLS keys, any user of the machine could run code in a worker.
                "security": True,
                "dashboard_address": None,
                "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
                "memory_limit": 0,
                "local_directory": str(self.study.workspace.cache / "dask"),
                "silence_logs": logging.CRITICAL,
            }
            runner = DaskTaskRunner(cluster_kwargs=cluster_options)
        try:
            return self.stack.enter_context(runner).client
        except (OSError, ValueError) as error:
            raise CaselockError(
                f"The Dask cluster cannot be used: {error}\nCheck cluster under [compute] in caselock.toml."
            ) from None

    def _wait_for_result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(_RESULT_TIMEOUT_S)
            except TimeoutError:
                if not self.client.nthreads():
                    raise CaselockError(
                        "The Dask cluster has no workers.\nStart one, and run again."
                    ) from None


def _run_job[Job, Result](function: Callable[[Job], Result], job: Job, local_workers: int | None) -> Result:
    """Run `function(job)`, dividing this machine's cores and GPUs among `local_workers`."""
    if local_workers:
        import torch
        from distributed import get_worker

        torch.set_num_threads(max(count_cores() // local_workers, 1))
        if torch.cuda.is_available():
            torch.cuda.set_device(int(str(get_worker().name)) % torch.cuda.device_count())
    return function(job)
