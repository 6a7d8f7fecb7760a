"""Compiling kernels, and keeping compiled code between runs."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import jax

from jaxmix.errors import JaxmixError
from jaxmix.numerics.batching import current_device, on_accelerator

_MOST_SHAPES = 64
_device_locks: dict[Any, threading.RLock] = {}


def compiled(function: Callable[..., Any], static: Sequence[str] = (), many_small: bool = False) -> Callable[..., Any]:
    """Compile a kernel that host code calls, with the named arguments fixed at compile time.

    `many_small` suits a kernel made of many small elementwise steps. It cannot be called from another kernel.
    Each shape's code takes megabytes, so after some dozens of shapes all are dropped and memory stays bounded.
    """
    shapes = 0

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal shapes
        shapes += 1
        return function(*args, **kwargs)

    jitted: Any = jax.jit(
        counted, static_argnames=tuple(static), compiler_options=_small_options() if many_small else None
    )

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal shapes
        if shapes > _MOST_SHAPES:
            shapes = 0
            jitted.clear_cache()
        if not on_accelerator():
            return jitted(*args, **kwargs)
        # XLA replays a GPU kernel from a recorded CUDA graph, and calls from several threads at once were seen to
        # spoil each other's results. A device runs one kernel at a time anyway.
        with _device_locks.setdefault(current_device(), threading.RLock()):
            return jax.block_until_ready(jitted(*args, **kwargs))

    return call


def _small_options() -> dict[str, Any]:
    """XLA refuses options that it does not know, so each is given only to the versions that have it."""
    options: dict[str, Any] = {}
    if jax.__version_info__ < (0, 13):
        # YNNPACK is kept for matrix products alone. It runs short sums several times slower than a fused loop.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if jax.__version_info__ < (0, 11):
        # The older code generator compiles in half the time.
        options["xla_cpu_use_fusion_emitters"] = False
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
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    return path
