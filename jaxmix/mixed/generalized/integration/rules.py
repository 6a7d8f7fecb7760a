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

_MOST_NODES = 287
# A lane's rung is one number, which has a digit in this base for each level.
BASE = 16


class Kind(StrEnum):
    LAPLACE = "Laplace"
    QUADRATURE = "quadrature"
    HYBRID = "quadrature and Laplace"
    PROPAGATION = "expectation propagation"
    CORRECTED = "expectation propagation and quadrature"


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

    def product(self, level: int, effects: int) -> Product:
        rung = self.rung // BASE**level % BASE
        points, log_weights, counts = (table[..., rung] for table in self.nodes[level])
        return Product(points, log_weights, counts, effects * (None,))


@dataclass(frozen=True)
class Method:
    """A scheme with each level's `counts`: the nodes per effect of the rules that are tried in turn.

    `slack` multiplies the tolerance of that refinement. With `wide`, the innermost nodes reach far into the tails.
    """

    scheme: Scheme
    counts: tuple[tuple[int, ...], ...]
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
    def is_refined(self) -> bool:
        return len(self.counts[0]) > 1

    @property
    def is_exact(self) -> bool:
        return self.kind is Kind.QUADRATURE and self.is_refined

    @property
    def propagates(self) -> bool:
        return self.kind in (Kind.PROPAGATION, Kind.CORRECTED)

    def leaves_to_laplace(self, grouping: int) -> bool:
        return self.kind in (Kind.LAPLACE, Kind.HYBRID) and grouping not in self.scheme.levels

    def nodes_at(self, rung: int) -> list[int]:
        return [own[rung // BASE**level % BASE] for level, own in enumerate(self.counts)]

    def finer(self, rung: int) -> int:
        """The next rung at every level that has one."""
        pairs = enumerate(zip(self.nodes_at(rung), self.counts, strict=True))
        return rung + sum(BASE**level for level, (count, own) in pairs if count < own[-1])

    @property
    def rule(self) -> Rule | None:
        if self.kind is Kind.LAPLACE:
            return None
        nodes = tuple(_tables(counts, self.wide and not level) for level, counts in enumerate(self.counts))
        return Rule(self.scheme, nodes, np.zeros(1, np.int32))


LAPLACE = Method(Scheme(Kind.LAPLACE), ((1,),))


@cache
def _tables(counts: tuple[int, ...], wide: bool) -> Nodes:
    points, log_weights = np.zeros((_MOST_NODES, BASE)), np.full((_MOST_NODES, BASE), -np.inf)
    for rung, count in enumerate(counts):
        own, logs = _wide_nodes(count) if wide else _gauss_hermite(count)
        points[:count, rung], log_weights[:count, rung] = own, logs - special.logsumexp(logs - own**2 / 2)
    return Nodes(points, log_weights, np.array(counts + (1,) * (BASE - len(counts)), np.int32))


def _gauss_hermite(count: int) -> tuple[Floats, Floats]:
    points, weights = special.roots_hermitenorm(count)
    return points, np.log(weights) + points**2 / 2


def _wide_nodes(count: int) -> tuple[Floats, Floats]:
    """The trapezoid rule in t, for z = a sinh t. Under heavy tails, a posterior outreaches its curvature by far.

    A fine rule reaches as many standard deviations from the mode as it has nodes, to find any other mode.
    """
    scale, reach = max(2.0, count / 12), count * np.clip(count / 25, 0.5, 1.0)
    t = np.linspace(-1.0, 1.0, count) * np.arcsinh(reach / scale)
    return scale * np.sinh(t), np.log(np.cosh(t))
