"""Double precision, and the other settings that our code is written for, without touching the host program's.

JAX is slow to import, and planning or analysing one screening experiment does without it. So it is not loaded here.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, wraps
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np

from jaxmix.errors import JaxmixError
from jaxmix.progress import waiting

_TRANSFERS = ("allow", None, "log", "log_explicit")
# For each of JAX's settings, the values that do no harm. The first replaces any other.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "enable_x64": (True,),
    "numpy_rank_promotion": ("allow",),
    "numpy_dtype_promotion": ("standard",),
    "default_matmul_precision": (None,),
    # A failed fit is a NaN or an infinity, with a status.
    "debug_nans": (False,),
    "debug_infs": (False,),
    "disable_jit": (False,),
    "check_tracer_leaks": (False,),
    "debug_key_reuse": (False,),
    "default_prng_impl": ("threefry2x32",),
    "threefry_partitionable": (True,),
    "legacy_prng_key": ("allow",),
    "transfer_guard_host_to_device": _TRANSFERS,
    "transfer_guard_device_to_device": _TRANSFERS,
    "transfer_guard_device_to_host": _TRANSFERS,
}
_NUMPY_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


class _Thread(threading.local):
    inside = False


_thread = _Thread()


@cache
def _jax() -> Any:
    import jax

    return jax


@cache
def _settings() -> tuple[list[str], Callable[[Any], tuple[Any, ...]]]:
    """Those that this version of JAX has, and a reader of their values."""
    names = [name for name in _HARMLESS if hasattr(_jax(), name) and hasattr(_jax().config, f"jax_{name}")]
    return names, attrgetter(*(f"jax_{name}" for name in names))


@cache
def _changes(found: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    pairs = zip(_settings()[0], found, strict=True)
    return [(getattr(_jax(), name), _HARMLESS[name][0]) for name, value in pairs if value not in _HARMLESS[name]]


@contextmanager
def own_settings() -> Iterator[None]:
    """Give this thread double precision, and JAX's and NumPy's defaults wherever the host program is stricter."""
    outer, _thread.inside = _thread.inside, "jax" in sys.modules
    try:
        with ExitStack() as stack:
            for setting, value in _changes(_settings()[1](_jax().config)) if _thread.inside else ():
                stack.enter_context(setting(value))
            if (modes := np.geterr()) != _NUMPY_DEFAULTS:
                strict: Any = {kind: _NUMPY_DEFAULTS[kind] for kind, mode in modes.items() if mode != "ignore"}
                stack.enter_context(np.errstate(**strict))
            yield
    finally:
        _thread.inside = outer


def in_float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run the function under `own_settings`, which only the outermost of such calls pays for.

    That one is the call which the user made, so it is also the one whose progress is shown.
    """
    name = "preparing" if (own := getattr(function, "__name__", "_")).startswith(("_", "<")) else own

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if _thread.inside and _jax().enable_x64.value:
            return function(*args, **kwargs)
        with own_settings(), waiting(name):
            return function(*args, **kwargs)

    return wrapped


class InFloat64:
    """The constructor and the public methods and properties of every subclass run `in_float64`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, member in list(vars(cls).items()):
            if name.startswith("_") and name != "__init__":
                continue
            if isinstance(member, FunctionType):
                setattr(cls, name, in_float64(member))
            elif isinstance(member, cached_property):
                member.func = in_float64(member.func)
            elif isinstance(member, property) and member.fget:
                setattr(cls, name, member.getter(in_float64(member.fget)))


def broadcasting[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Trace the function with NumPy's rules for shapes and types, as a derivative rule needs: JAX calls it later."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with _jax().numpy_rank_promotion("allow"), _jax().numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def pure[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function for the host's own `jit`, `grad` and `vmap`, inside which the precision cannot change.

    It refuses single precision, where differences of log-likelihoods are noise.
    """
    traced = broadcasting(function)

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _jax().enable_x64.value:
            raise JaxmixError("This function needs double precision. Call it inside `with jax.enable_x64(True):`.")
        return traced(*args, **kwargs)

    return wrapped
