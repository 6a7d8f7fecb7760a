"""Evaluating the likelihood of a chunk of datasets in compiled code, with their blocks kept on the device."""

import jax
import numpy as np

from jaxmix.mixed.linear.gls import likelihood
from jaxmix.mixed.linear.gls.blocks import Point, Stack
from jaxmix.numerics.arrays import Floats, Ints, bucket
from jaxmix.numerics.compilation import compiled

# Fewer datasets than this share of a chunk, such as those that converge last, are left to NumPy.
LEAST_SHARE = 1 / 8

_evaluate = compiled(likelihood.evaluate, static=["reml", "exact"], many_small=True, one_thread=True)


class Placed:
    """The stacks of a model without outer effects, padded to `size` datasets and to a few counts of blocks."""

    def __init__(self, stacks: list[Stack], count: int, size: int) -> None:
        self.size, lanes = size, np.minimum(np.arange(size), count - 1)
        self._stacks = jax.device_put([_padded(stack.take(lanes)) for stack in stacks])

    def evaluate(
        self, lanes: Ints, point: Point, tangents: Point, observed: Floats, reml: bool, exact: bool
    ) -> likelihood.Evaluated:
        """At the points of some `lanes`. The others are given the first of them."""
        source = np.zeros(self.size, int)
        source[lanes] = np.arange(len(lanes))
        point, observed = jax.tree.map(lambda array: array[source], (point, observed))
        tangents = jax.tree.map(lambda array: array if len(array) == 1 else array[source], tangents)
        found = _evaluate(self._stacks, None, point, tangents, observed, reml=reml, exact=exact)
        return jax.tree.map(lambda array: np.asarray(array)[lanes] if array.ndim else array, found)


def _padded(stack: Stack) -> Stack:
    """Pooling leaves each chunk its own count of blocks. An added one has no rows."""
    if len(stack.cell) > 1:
        return stack
    added = bucket(len(stack.members[0]), smallest=2) - len(stack.members[0])
    parts = (np.pad(part, [(0, 0), (0, added), *[(0, 0)] * (part.ndim - 2)]) for part in stack[:5])
    return Stack._make((*parts, stack.cell, stack.entry, stack.outer[:1]))
