"""Holding BLAS to one thread where its idle threads, which spin, would take the cores from ours and from XLA's."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_UNTHREADED_VALUES = 1 << 13
_REPAYING_VALUES = 1 << 24
_limited = threading.Lock()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX calls SciPy's LAPACK, which must be loaded to be found.

    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Set the limit, unless another block holds it already.

    The thread that set it must be the one to lift it: threadpoolctl silently ignores any other.
    """
    if not _limited.acquire(blocking=False):
        yield
        return
    try:
        with _blas().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limited.release()


def blas_for(values: int) -> AbstractContextManager[None]:
    """One thread for work on arrays of this many values, unless they are too few to wake more, or enough to repay."""
    return single_threaded_blas() if _UNTHREADED_VALUES < values < _REPAYING_VALUES else nullcontext()
