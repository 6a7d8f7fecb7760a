"""Running one computation over many datasets: in chunks, so that memory stays flat, on every core or device."""

__lazy_modules__ = ["jax"]

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.precision import in_float64, own_settings
from jaxmix.numerics.threads import run_tasks
from jaxmix.progress import counting

_CPU_CHUNK_BYTES = 1 << 23
_CPU_CHUNK_MOST = 1024
_ACCELERATOR_CHUNK_MOST = 1 << 14
_PIPELINE_MOST = 1 << 14
_PIPELINE_BYTES = 1 << 24
_CHUNK_WIDENING = 16
_LANE_WIDENING = 64
_worker = threading.local()


def chosen_device() -> Any:
    """The device or platform that `jax.default_device` names in this thread, or None."""
    return jax.default_device.value


def current_device() -> Any:
    """The device that this thread's kernels run on."""
    chosen = chosen_device()
    return _first_device(chosen) if chosen is None or isinstance(chosen, str) else chosen


@cache
def _first_device(backend: str | None) -> Any:
    return jax.local_devices(backend=backend)[0]


def on_accelerator() -> bool:
    """Whether this thread computes on something other than the CPU."""
    return bool(current_device().platform != "cpu")


def on_cpu() -> AbstractContextManager[Any]:
    """Compute on the CPU inside this block, unless JAX was told to use an accelerator alone."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0]) if on_accelerator() else nullcontext()
    except RuntimeError:
        return nullcontext()


def worker_count() -> int:
    """The number of threads to use: `JAXMIX_THREADS`, or else the cores that this process may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("JAXMIX_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) > 0 else max(cores, jax.local_device_count())


def chunk_size(total: int, bytes_each: int) -> int:
    """Datasets per chunk, given the working memory of one: cache-sized on a CPU, a share of a GPU's memory.

    It is a power of four, or the most that fits, so that few shapes are compiled.
    """
    if on_accelerator():
        memory = (current_device().memory_stats() or {}).get("bytes_limit", 1 << 32)
        fits = min(_ACCELERATOR_CHUNK_MOST, memory // (8 * worker_count() * bytes_each))
    else:
        fits = min(_CPU_CHUNK_MOST, _CPU_CHUNK_BYTES // bytes_each)
    return min(power_of_four(total), 1 << max(fits, 1).bit_length() - 1)


def power_of_four(count: int) -> int:
    """The least that is no smaller."""
    return int(4 ** -(-(count - 1).bit_length() // 2))


def most_per_chunk(bytes_held: int) -> int:
    """Datasets in one call of a pipeline that works through them in tiles, given the bytes that each is passed as.

    So many make the cost of calling it from Python negligible.
    """
    widening = _CHUNK_WIDENING if on_accelerator() else 1
    return widening * min(_PIPELINE_MOST, _PIPELINE_BYTES // max(bytes_held, 1))


def widened(lanes: int) -> int:
    """The lanes that fill this thread's device, given those that suit a CPU's cache."""
    return lanes * _LANE_WIDENING if on_accelerator() else lanes


def threads_at_hand() -> int:
    """A caller that is itself a worker has no threads to share its work with."""
    return 1 if getattr(_worker, "active", False) else worker_count()


def take_chunk(array: NDArray[Any], rows: slice, size: int) -> NDArray[Any]:
    """Return `array[rows]`, filled up to `size` with copies of its last entry so that every chunk has one shape."""
    chunk = array[rows]
    return chunk if len(chunk) == size else chunk[np.minimum(np.arange(size), len(chunk) - 1)]


def map_lanes[T](function: Callable[[Any], T], batch: Any, lanes: int) -> T:
    """Apply a pure function over the first axis of `batch`, `lanes` at a time on a CPU.

    A few dozen lanes stay in cache and wait less for their slowest fit than one large `vmap`. With one lane
    nothing is vectorized, which suits large problems. An accelerator takes the whole chunk at once.
    """
    size = len(jax.tree.leaves(batch)[0])
    if size == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(jax.tree.map(lambda leaf: leaf[0], batch)))
    if on_accelerator() or size <= lanes:
        return jax.vmap(function)(batch)
    return jax.lax.map(function, batch, batch_size=lanes if lanes > 1 else None)


@contextmanager
def as_worker(index: int = 0, device: Any = None) -> Iterator[None]:
    """Set up this thread as one of several workers: our settings, its own device, and no further threads.

    `device` is the `chosen_device` of the thread that hands out the work. Without one, workers share out all devices.
    """
    devices = jax.local_devices()
    device = device or chosen_device() or (devices[index % len(devices)] if len(devices) > 1 else None)
    outer, _worker.active = getattr(_worker, "active", False), True
    try:
        with own_settings(), jax.default_device(device), single_threaded_blas():
            yield
    finally:
        _worker.active = outer


@in_float64
def map_chunks[T](work: Callable[[slice], T], total: int, size: int, unit: str = "datasets") -> T:
    """Call `work` on slices of `range(total)`, in double precision, and join its results as NumPy arrays.

    `work` returns a tree of arrays with one row per dataset. Rows past the end of its slice are padding.
    `unit` is what the progress bar counts.
    """
    slices = [slice(first, min(first + size, total)) for first in range(0, total, size)]
    if len(slices) == 1:
        return jax.tree.map(lambda leaf: np.require(np.asarray(leaf)[:total], requirements="W"), work(slices[0]))
    joined: list[NDArray[Any]] = []
    structure: list[Any] = []
    lock, device = threading.Lock(), chosen_device()

    def run(rows: slice) -> None:
        leaves, tree = jax.tree.flatten(work(rows))
        leaves = [np.asarray(leaf) for leaf in leaves]
        with lock:
            if not structure:
                structure.append(tree)
                joined.extend(np.empty((total, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        for whole, leaf in zip(joined, leaves, strict=True):
            whole[rows] = leaf[: rows.stop - rows.start]

    def run_as_worker(index: int) -> None:
        with as_worker(index, device):
            run(slices[index])
        count.add(slices[index].stop - slices[index].start)

    if getattr(_worker, "active", False):
        for rows in slices:
            run(rows)
    else:
        with single_threaded_blas(), counting(total, unit) as count:
            run_tasks(run_as_worker, len(slices), worker_count())
    return jax.tree.unflatten(structure[0], joined)
