"""Where a study's chunks run: on threads, in a pool of processes, or on a Dask cluster that may grow."""

import math
import multiprocessing
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

import jax

import jaxmix
from jaxmix.errors import JaxmixError, ModelError, import_extra
from jaxmix.numerics.batching import worker_count
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.threads import Pool

_SECONDS_TO_CONNECT = 10
_SECONDS_BETWEEN_COUNTS = 1.0

THREADS = (Pool, ThreadPoolExecutor)

_process = {"rank": 0, "peers": 1}
_thread = threading.local()
_thread_numbers = count()


def device_number() -> int:
    """The device of this thread. The worker processes of a machine share out its devices, and then their threads."""
    if not hasattr(_thread, "number"):
        _thread.number = next(_thread_numbers)
    rank, peers = _process["rank"], _process["peers"]
    return rank + peers * (_thread.number % max(jax.local_device_count() // peers, 1))


def _take_place(rank: int, peers: int) -> None:
    # JAX would otherwise reserve most of every GPU for the first process that starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _process.update(rank=rank, peers=peers)


def _check_version(worker: str, theirs: str, ours: str) -> None:
    if theirs != ours:
        raise JaxmixError(
            f"{worker} has jaxmix {theirs}, and this program {ours}, so their replicates could differ. Install the "
            "same version everywhere. With an output folder, the finished chunks are kept."
        )


def _in_other_process(version: str, pool_size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    _check_version("A worker", jaxmix.__version__, version)
    if pool_size and (number := re.search(r"\d+$", multiprocessing.current_process().name)):
        _take_place((int(number[0]) - 1) % pool_size, pool_size)
    elif multiprocessing.parent_process():
        _take_place(**_process)
    return function(*arguments)


class Workers:
    """An executor of a fixed size."""

    seconds_between_counts: float | None = None

    def __init__(self, executor: Executor) -> None:
        self.executor, self._size = executor, getattr(executor, "_max_workers", None) or 16

    def size(self) -> int:
        """The number of tasks that can run at once."""
        return self._size

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if isinstance(self.executor, THREADS):
            return self.executor.submit(function, *arguments)
        pool_size = getattr(self.executor, "_max_workers", 0)
        return self.executor.submit(_in_other_process, jaxmix.__version__, pool_size, function, *arguments)

    def check_versions(self) -> None:
        """Refuse workers of another jaxmix, where they can be asked. One that is too old cannot even read a task."""


class _Cluster(Workers):
    """A Dask cluster, whose workers are counted again as the study runs."""

    seconds_between_counts = _SECONDS_BETWEEN_COUNTS

    def __init__(self, client: Any) -> None:
        # Each task runs once, so Dask need not hash its arguments to find a twin.
        super().__init__(client.get_executor(pure=False))
        self._client, self._counted = client, -math.inf
        self._processes: dict[str, tuple[str, int]] = {}

    def size(self) -> int:
        if time.monotonic() - self._counted >= _SECONDS_BETWEEN_COUNTS:
            self.check_versions()
        return self._size

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        # A task that a worker cannot unpickle would restart it without end. Unpickled inside the task, it raises.
        def unpack_and_run(packed: bytes) -> Any:
            import pickle

            function, *arguments = pickle.loads(packed)
            return function(*arguments)

        task = (_in_other_process, jaxmix.__version__, 0, function, *arguments)
        return self.executor.submit(unpack_and_run, import_extra("cloudpickle", "dask").dumps(task))

    def check_versions(self) -> None:
        # A lost scheduler cannot be asked. Its tasks fail, and tell of that.
        with suppress(OSError):
            if self._client.status == "running":
                self._enrol()

    def _enrol(self) -> None:
        """Count the workers, and give those that have joined their devices."""

        # Dask sends an inner function by value, so any worker can run it.
        def introduce() -> tuple[str, str, int]:
            import os
            import socket

            import jaxmix

            return jaxmix.__version__, socket.gethostname(), os.getpid()

        threads = self._client.nthreads()
        self._size, self._counted = max(sum(threads.values()), 1), time.monotonic()
        self._processes = {address: process for address, process in self._processes.items() if address in threads}
        if joined := [address for address in threads if address not in self._processes]:
            for address, answer in self._client.run(introduce, workers=joined, on_error="return").items():
                if isinstance(answer, ImportError):
                    raise JaxmixError(f"The Dask worker {address} cannot import jaxmix: {answer}")
                if not isinstance(answer, Exception):
                    _check_version(f"The Dask worker {address}", answer[0], jaxmix.__version__)
                    self._processes[address] = answer[1:]
            self._deal_devices()

    def _deal_devices(self) -> None:
        by_host = defaultdict(list)
        for host, pid in dict.fromkeys(self._processes.values()):
            by_host[host].append(pid)
        places = {a: (by_host[host].index(pid), len(by_host[host])) for a, (host, pid) in self._processes.items()}
        self._client.run(_take_dealt_place, places, workers=list(places), on_error="ignore")


def _take_dealt_place(places: dict[str, tuple[int, int]], dask_worker: Any) -> None:
    _take_place(*places[dask_worker.address])


@contextmanager
def workers_for(executor: Any, scheduler: str | None) -> Iterator[Workers]:
    """Give the user's executor, a Dask cluster, or else a thread for each core or device."""
    with ExitStack() as stack:
        if scheduler is not None:
            if executor is not None:
                raise ModelError("Give an executor or a scheduler, not both.")
            executor = stack.enter_context(_connect(scheduler))
        if executor is None:
            executor = stack.enter_context(Pool(worker_count()))
        if hasattr(executor, "get_executor"):
            yield _Cluster(executor)
            return
        _check_executor(executor)
        if isinstance(executor, THREADS):
            stack.enter_context(single_threaded_blas())
        yield Workers(executor)


def _connect(address: str) -> Any:
    distributed = import_extra("distributed", "dask")
    try:
        return distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise JaxmixError(f"Cannot reach a Dask scheduler at '{address}': {error}") from error


def _check_executor(executor: Any) -> None:
    if not isinstance(executor, Executor):
        raise ModelError(f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}.")
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise ModelError(
            "JAX hangs in a forked process. Make the pool with "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )
