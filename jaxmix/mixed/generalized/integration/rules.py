"""The methods of integration, and the nodes and weights that compiled code takes for them.

The number of nodes is data. So a finer rule needs no compilation, and each lane may have its own.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxmix.numerics.arrays import Floats

MOST_NODES = 287

_MOST_RUNGS = 8


class Kind(StrEnum):
    LAPLACE = "Laplace"
    QUADRATURE = "quadrature"
    HYBRID = "quadrature and Laplace"
    PROPAGATION = "expectation propagation"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Scheme:
    """What a kernel is compiled for. Quadrature runs over the `levels`, which are groupings, the innermost first."""

    kind: Kind
    levels: tuple[int, ...] = ()


class Nodes(NamedTuple):
    """One level's rules for a single effect, with the rungs last. `log_weights` are log w + z²/2."""

    points: Any
    log_weights: Any
    counts: Any

    def product(self, effects: int, rung: Array) -> "Product":
        return Product(self.points[:, rung], self.log_weights[:, rung], self.counts[rung], effects * (None,))


class Product(NamedTuple):
    """Each lane's product rule for as many effects as there are `axes`."""

    points: Array
    log_weights: Array
    counts: Array
    axes: tuple[None, ...]

    @property
    def size(self) -> Array:
        return self.counts.max() ** len(self.axes)

    def node(self, index: Array) -> tuple[list[Array], Array]:
        """A node's coordinates and log weight in each lane. A lane that has run out of nodes gives it no weight."""
        if len(self.axes) == 1:
            return [self.points[index]], self.log_weights[index]
        places = [(index // self.counts**axis % self.counts)[None] for axis in range(len(self.axes))]
        log_weight = sum(jnp.take_along_axis(self.log_weights, own, 0)[0] for own in places)
        points = [jnp.take_along_axis(self.points, own, 0)[0] for own in places]
        return points, jnp.where(index < self.counts ** len(self.axes), log_weight, -np.inf)


class Rule(NamedTuple):
    """The `nodes` of each level, and the `rung` that each lane uses."""

    scheme: Scheme
    nodes: tuple[Nodes, ...]
    rung: Any


@dataclass(frozen=True)
class Method:
    """A scheme with its `rungs`: the nodes per effect at each level, in rules that are tried in turn.

    `slack` multiplies the tolerance of that refinement. With `wide`, the innermost nodes reach far into the tails.
    """

    scheme: Scheme
    rungs: tuple[tuple[int, ...], ...]
    slack: float = 1.0
    wide: bool = False

    @property
    def kind(self) -> Kind:
        return self.scheme.kind

    @property
    def largest_error(self) -> float:
        """If the finest rule still changes the log-likelihood by this much, the fit has not converged."""
        return 0.01 * self.slack**0.5

    @property
    def limits(self) -> tuple[np.int32, np.float64]:
        """The finest rung and the slack, as compiled code takes them."""
        return np.int32(len(self.rungs) - 1), np.float64(self.slack)

    @property
    def rule(self) -> Rule | None:
        if self.kind is Kind.LAPLACE:
            return None
        by_level = enumerate(zip(*self.rungs, strict=True))
        nodes = tuple(_tables(counts, self.wide and not level) for level, counts in by_level)
        return Rule(self.scheme, nodes, np.zeros(1, np.int32))


LAPLACE = Method(Scheme(Kind.LAPLACE), ((1,),))


@cache
def _tables(counts: tuple[int, ...], wide: bool) -> Nodes:
    points, log_weights = np.zeros((MOST_NODES, _MOST_RUNGS)), np.full((MOST_NODES, _MOST_RUNGS), -np.inf)
    for rung, count in enumerate(counts):
        own, logs = _wide_nodes(count) if wide else _gauss_hermite(count)
        points[:count, rung], log_weights[:count, rung] = own, logs - special.logsumexp(logs - own**2 / 2)
    return Nodes(points, log_weights, np.array(counts + (1,) * (_MOST_RUNGS - len(counts)), np.int32))


def _gauss_hermite(count: int) -> tuple[Floats, Floats]:
    points, weights = special.roots_hermitenorm(count)
    return points, np.log(weights) + points**2 / 2


def _wide_nodes(count: int) -> tuple[Floats, Floats]:
    """The trapezoid rule in t, for z = 2 sinh t. Under heavy tails, a posterior outreaches its curvature by far."""
    t = np.linspace(-1.0, 1.0, count) * np.arcsinh(count / 4)
    return 2 * np.sinh(t), np.log(np.cosh(t))
