"""Cutting a study into chunks, and running them."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Future,
    wait,
)
from itertools import chain, islice
from pickle import PicklingError
from typing import Any, NamedTuple

import jax

from jaxmix.errors import JaxmixError, ModelError
from jaxmix.numerics.batching import as_worker, chosen_device, chunk_size, most_per_chunk, on_accelerator, power_of_four
from jaxmix.numerics.stages import worth_compiling
from jaxmix.studies.analysis import Chunk
from jaxmix.studies.scenario import Scenario, Setup
from jaxmix.studies.specification import Specification
from jaxmix.studies.storage import Span
from jaxmix.studies.tally import Tally, tally
from jaxmix.studies.workers import THREADS, Workers, device_number

_SETUPS_KEPT = 64
_CHUNKS_PER_WORKER = 4
_COMPILED_CHUNKS_PER_WORKER = 2
_LEAST_CHUNKS = 12
_CPU_CHUNK_BYTES = 1 << 24

_setups: OrderedDict[tuple[str, str], Setup] = OrderedDict()
_setups_lock = threading.Lock()


def setup_for(run: str, scenario: Scenario) -> Setup:
    """Return the scenario's models, which each process builds once in a run."""
    key = run, scenario.setup_key
    with _setups_lock:
        if key not in _setups:
            _setups[key] = Setup(scenario)
            if len(_setups) > _SETUPS_KEPT:
                _setups.popitem(last=False)
        _setups.move_to_end(key)
        return _setups[key]


def forget(run: str) -> None:
    with _setups_lock:
        for key in [key for key in _setups if key[0] == run]:
            del _setups[key]


class Task(NamedTuple):
    """A span to compute. `drawn` is its length, or more where that spares compiling for another shape.

    A `compiled` one is drawn and fitted on the device.
    """

    span: Span
    drawn: int
    compiled: bool = False
    device: Any = None


def run_task(run: str, scenario: Scenario, task: Task) -> Chunk:
    """Simulate and fit one chunk. Each thread keeps to one device."""
    with as_worker(device_number(), task.device):
        setup = setup_for(run, scenario)
        draw = setup.replicates if task.compiled else setup.draw
        chunk = setup.fit(scenario, draw(scenario, task.span.start, task.drawn))
    return chunk._replace(values=chunk.values[:, : task.span.stop - task.span.start])


class Finished(NamedTuple):
    span: Span
    chunk: Chunk
    tally: Tally


def _run_and_tally(run: str, scenario: Scenario, task: Task) -> Finished:
    """The worker tallies its own chunk, since one thread cannot keep up with many."""
    chunk = run_task(run, scenario, task)
    return Finished(task.span, chunk, tally(chunk, scenario.analysis.alpha))


def chunk_length(replicates: int, scenarios: int, bytes_each: int, workers: int) -> int:
    """Replicates per chunk: as many as suit the device's memory, yet few enough to keep every worker busy."""
    fitting = chunk_size(replicates, bytes_each)
    if on_accelerator():
        return min(fitting, chunk_size(-(-replicates * scenarios // workers), bytes_each))
    # A dozen chunks give a slow model a moving progress bar. Many more would cost a fast one more than its fits.
    share = max(16, replicates * scenarios // max(_LEAST_CHUNKS, _CHUNKS_PER_WORKER * workers))
    most = min(share, max(fitting, _CPU_CHUNK_BYTES // bytes_each), 4 * fitting)
    return 4 ** ((most.bit_length() - 1) // 2) if most == share else 1 << most.bit_length() - 1


def compiled_chunk_length(replicates: int, scenarios: int, bytes_each: int, workers: int) -> int:
    """The same where only the datasets' statistics are stored, so that chunks can be long."""
    # An accelerator runs one kernel at a time, however many threads feed it.
    workers = jax.local_device_count() if on_accelerator() else workers
    share = max(16, replicates * scenarios // (_COMPILED_CHUNKS_PER_WORKER * workers))
    return power_of_four(min(share, most_per_chunk(bytes_each)) + 1) // 4


def tasks_between(scenario: int, start: int, stop: int, length: int, replicates: int, compiled: bool) -> Iterator[Task]:
    """Cut a gap into tasks. A batch is padded to a power of four, so a short last one would compile again."""
    least = power_of_four(min(length, replicates, length if compiled else 1024)) // 4 + 1
    for first in range(start, stop, length):
        last = min(first + length, stop)
        yield Task(Span(scenario, first, last), max(last - first, least if last - first < length else 0), compiled)


def _tasks(
    run: str, study: Specification, rows: Sequence[int], gaps: list[Span], workers: int, chunk: int | None
) -> Iterator[Task]:
    """Start with one task of each design, so that they compile side by side and a fault in any shows early."""
    by_setup, sharing = defaultdict(list), Counter(scenario.setup_key for scenario in study.scenarios)
    for gap in gaps:
        scenario = study.scenarios[gap.scenario]
        is_large = worth_compiling(study.replicates, sharing[scenario.setup_key])
        if compiled := is_large and setup_for(run, scenario).compiles(scenario):
            # A dataset with its own rows or covariates has statistics as large as itself, and any other a few sums.
            bytes_each = rows[gap.scenario] * (12 if scenario.covariates or scenario.missing else 1)
            length = compiled_chunk_length(study.replicates, len(study.scenarios), bytes_each, workers)
        else:
            bytes_each = 8 * rows[gap.scenario] * (1 + len(scenario.covariates))
            length = chunk_length(study.replicates, len(study.scenarios), bytes_each, workers)
        by_setup[scenario.setup_key].append(tasks_between(*gap, chunk or length, study.replicates, compiled))
    queues = [chain.from_iterable(cuts) for cuts in by_setup.values()]
    return chain(*(islice(queue, 1) for queue in queues), *queues)


def compute(
    workers: Workers, run: str, study: Specification, rows: Sequence[int], gaps: list[Span], chunk: int | None = None
) -> Generator[Finished]:
    """Yield the gaps' chunks as they finish. Only a few per worker are under way at once, so memory stays flat."""
    waiting, scenarios = _tasks(run, study, rows, gaps, workers.size(), chunk), study.scenarios
    if isinstance(workers.executor, THREADS):  # Threads do not inherit `with jax.default_device(...)`.
        waiting = (task._replace(device=chosen_device()) for task in waiting)
    running: set[Future[Finished]] = set()
    try:
        while True:
            for task in islice(waiting, max(_CHUNKS_PER_WORKER * workers.size() - len(running), 0)):
                running.add(workers.submit(_run_and_tally, run, scenarios[task.span.scenario], task))
            if not running:
                return
            done = wait(running, workers.seconds_between_counts, return_when=FIRST_COMPLETED).done
            # Chunks that succeeded come first, so that they are kept when another has raised.
            for future in sorted(done, key=lambda future: future.cancelled() or future.exception() is not None):
                running.remove(future)
                yield _result(future, workers)
    finally:
        for future in running:
            future.cancel()


def _result(future: Future[Finished], workers: Workers) -> Finished:
    try:
        return future.result()
    except Exception as error:
        if isinstance(error, PicklingError) or (isinstance(error, AttributeError) and "local object" in str(error)):
            raise ModelError(f"A process pool needs functions defined at the top of a module: {error}") from error
        is_lost = isinstance(error, BrokenExecutor) or type(error).__module__.startswith("distributed")
        workers.check_versions()
        if is_lost or future.cancelled():
            raise JaxmixError(
                f"The workers were lost ({type(error).__name__}: {error}). With an output folder, the finished chunks "
                "are kept, and the same command goes on from them."
            ) from error
        raise
