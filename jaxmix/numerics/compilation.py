"""Compiling kernels, and keeping compiled code between runs."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from pathlib import Path
from typing import Any

import jax

from jaxmix.errors import JaxmixError
from jaxmix.numerics.batching import chosen_device, current_device, on_accelerator
from jaxmix.numerics.precision import in_float64, own_settings
from jaxmix.numerics.threads import is_interruptible, run_tasks, stop_if_abandoned

_MOST_SHAPES = 64
_CLOCK_SLACK = 2.0
_SECONDS_THAT_REPAY_A_THREAD = 0.01
_device_locks: dict[Any, threading.RLock] = {}
_tracing = ContextVar("tracing", default=False)


class _NotCompiled(Exception):
    """The main thread has met a new shape, and must leave the compiling to another."""


class MappedRegions:
    """Linux lets a process map 65,530 regions, and XLA crashes when it gets no more. A kernel takes some hundreds."""

    def __init__(self, most: int = 40_000) -> None:
        self.most, self.grew = most, False

    @staticmethod
    def count() -> int:
        with suppress(OSError):  # Other systems have no such file, and no such limit.
            return Path("/proc/self/maps").read_bytes().count(b"\n")
        return 0

    def make_room(self) -> None:
        self.grew = False
        if self.count() > self.most:
            jax.clear_caches()
            gc.collect()
            # Regions that are not ours stay, and must not have every kernel compiled again for each call.
            self.most = max(self.most, self.count() + self.most // 4)


_regions = MappedRegions()


def compiled(
    function: Callable[..., Any], static: Sequence[str] = (), many_small: bool = False, one_thread: bool = False
) -> Callable[..., Any]:
    """Compile a kernel that host code calls, with the named arguments fixed at compile time.

    `many_small` suits a kernel made of many small elementwise steps. Called from another kernel, it is part of that.
    `one_thread` suits one that runs on every core at once, a chunk to each, so that sharing out its steps is waste.
    Each shape's code takes megabytes, so after some dozens of shapes all are dropped and memory stays bounded.

    The main thread runs a kernel itself only if it is compiled and was quick last time, so that Ctrl-C is heard.
    """
    shapes, was_slow = 0, False

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal shapes
        if is_interruptible():
            raise _NotCompiled
        shapes += 1
        _regions.grew = True
        token = _tracing.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            _tracing.reset(token)

    jitted: Any = jax.jit(counted, static_argnames=tuple(static), compiler_options=_options(many_small, one_thread))

    def run(*args: Any, **kwargs: Any) -> Any:
        if not on_accelerator():
            return jitted(*args, **kwargs)
        # Calls of one GPU kernel from several threads at once were seen to spoil each other's results
        # (docs/architecture.md). A device runs one kernel at a time anyway.
        with _device_locks.setdefault(current_device(), threading.RLock()):
            return jax.block_until_ready(jitted(*args, **kwargs))

    def run_interruptibly(*args: Any, **kwargs: Any) -> Any:
        if not was_slow:
            with suppress(_NotCompiled):
                return jax.block_until_ready(run(*args, **kwargs))
            jitted._clear_cache()  # JAX would take its slow path for good with a shape whose tracing raised.
        device, context = chosen_device(), copy_context()

        def aside() -> Any:
            with own_settings(), jax.default_device(device):
                return jax.block_until_ready(run(*args, **kwargs))

        return run_tasks(lambda _: context.run(aside), 1, 1)[0]

    @in_float64
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal shapes, was_slow
        if _tracing.get():
            return function(*args, **kwargs)
        if shapes > _MOST_SHAPES:
            shapes = 0
            jitted.clear_cache()
        if _regions.grew:
            _regions.make_room()
        if not is_interruptible():
            stop_if_abandoned()
            return run(*args, **kwargs)
        began = time.perf_counter()
        try:
            return run_interruptibly(*args, **kwargs)
        finally:
            was_slow = time.perf_counter() - began > _SECONDS_THAT_REPAY_A_THREAD

    return call


def _options(many_small: bool, one_thread: bool) -> dict[str, Any]:
    """XLA refuses options that it does not know, so each is given only to the versions that have it."""
    options: dict[str, Any] = {}
    if one_thread:
        options |= {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
    if jax.__version_info__ < (0, 13):
        # YNNPACK is kept for lone matrix products. Fused with a sum they have been wrong
        # (github.com/jax-ml/jax/issues/39103), and its short sums are several times slower than a fused loop.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if many_small:
        # XLA stops at 256 bits where a processor has more, which makes loops over the lanes up to twice as slow.
        options["xla_cpu_prefer_vector_width"] = 512
    return options


def enable_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled code on disk, so that later runs start faster, and return the folder.

    The folder is `JAXMIX_CACHE` if that is set, and otherwise `jaxmix` in the user's cache folder. Whoever can
    write to it can run code as its owner, so a folder that others can write to is refused.
    """
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(folder or os.environ.get("JAXMIX_CACHE") or home_cache / "jaxmix")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise JaxmixError(f"Other users can write to the cache folder '{path}'. Choose a folder of your own.")
    with suppress(ImportError, OSError):  # A cache that cannot be checked is still of use.
        _drop_damaged_entries(path)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    return path


def _drop_damaged_entries(folder: Path) -> None:
    """Check the entries that changed since the last check.

    JAX writes an entry in place and never overwrites one, so one that a kill or a full disk cut short would stay.
    """
    from jax._src.compilation_cache import decompress_executable

    mark, began = folder / "checked", time.time() - _CLOCK_SLACK
    checked = mark.stat().st_mtime if mark.exists() else 0.0
    for entry in folder.glob("*-cache"):
        try:
            if entry.stat().st_ctime >= checked:
                decompress_executable(entry.read_bytes())
        except Exception:  # Each compression library has its own.
            entry.unlink(missing_ok=True)
    mark.touch()
    os.utime(mark, (began, began))
