"""The stages of a pipeline that stays on the device: what they are given once, and how their results come back."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxmix.numerics.batching import current_device, on_accelerator
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.linear_maps import to_device

FEWEST_COMPILED = 8192

_FEWEST_IN_ALL = 1 << 18
_SMALL_BYTES = 1 << 19


class Placed[T]:
    """A tree of arrays on the `host`, with a copy for each `device` that asks for one."""

    def __init__(self, host: T) -> None:
        self.host = host
        self._copies: dict[Any, T] = {}

    @property
    def device(self) -> T:
        if (device := current_device()) not in self._copies:
            self._copies[device] = to_device(self.host)
        return self._copies[device]


def place_unless_small[T](tree: T, batch: bool) -> T:
    """Placing arrays on the device takes longer than a small single fit, which therefore passes them in each call."""
    is_small = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree)) <= _SMALL_BYTES
    return tree if is_small and not batch else jax.device_put(tree)


def stage[T](function: Callable[..., T]) -> Callable[..., T]:
    """Run a function in NumPy or, where the datasets in its second argument are on the device, compiled."""
    kernel = compiled(function, many_small=True, one_thread=True)

    @wraps(function)
    def call(shared: Any, datasets: Any, *others: Any) -> T:
        on_host = isinstance(jax.tree.leaves(datasets)[0], np.ndarray)
        return (function if on_host else kernel)(shared, datasets, *others)

    return call


def worth_compiling(datasets: int, scenarios: int = 0) -> bool:
    """Whether a batch, or each of a study's `scenarios`, runs wholly on the device.

    A small job is done before that has compiled. A batch gains less than a study, whose drawing is compiled too.
    """
    is_large = datasets >= FEWEST_COMPILED * (1 if scenarios else 2) or datasets * scenarios >= _FEWEST_IN_ALL
    return is_large or (datasets > 1 and on_accelerator())


def to_host[T](tree: T, count: int) -> T:
    """The first `count` lanes of a stage's result, as NumPy arrays."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[..., :count], tree)
