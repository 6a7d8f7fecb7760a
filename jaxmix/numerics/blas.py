"""Holding BLAS to one thread where its idle threads, which spin, would take the cores from ours and from XLA's."""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_UNTHREADED_VALUES = 1 << 13
_REPAYING_VALUES = 1 << 24


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX calls SciPy's LAPACK, which must be loaded to be found.

    return ThreadpoolController()


class _BlasLimit:
    """One limit for all who want it at once. BLAS has a single setting, which the last to leave restores."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._limiter: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._limiter = _blas().limit(limits=1, user_api="blas")
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limiter.restore_original_limits()


_blas_limit = _BlasLimit()


def single_threaded_blas() -> AbstractContextManager[None]:
    return _blas_limit


def blas_for(values: int) -> AbstractContextManager[None]:
    """One thread for work on arrays of this many values, unless they are too few to wake more, or enough to repay."""
    return _blas_limit if _UNTHREADED_VALUES < values < _REPAYING_VALUES else nullcontext()
