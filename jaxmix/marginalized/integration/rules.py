"""Integration rules: for each model a ladder of ever finer ones, each with a companion that estimates its error."""

__lazy_modules__ = ["jax"]

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxmix.marginalized.integration.structure import Structure
from jaxmix.numerics.arrays import Floats, Ints, pad
from jaxmix.numerics.normal_grids import (
    Rotation,
    gauss_hermite,
    hermite_functions,
    mirrored_trapezoid,
    plane_rotation,
    trapezoid,
)
from jaxmix.numerics.random import generator

# A filter on pairs, of successive effects or of nominal ones, costs the cube of σ. A fit whose σ runs away would spend
# nearly all its time past 13.
_LARGEST_SD, _LARGEST_SD_OF_PAIRS = 27.0, 13.0
# The nodes that a vector of effects needs grow like σ to the power of its axes.
_LARGEST_SD_BY_AXES = {3: 10.4, 4: 7.0, 5: 5.5}
_MOST_GAUSS_HERMITE = 24
_NODES = (32, 48, 64, 96, 128, 192, 256, 384)
_NODES_FOR_LONG_SERIES = (512, 768, 1024, 1536, 2048, 3072, 4096)
_NODES_PER_AXIS = {2: (16, 24, 32, 48, 64, 96, 128), 3: (8, 12, 16, 24, 32), 4: (6, 8, 10, 12, 16), 5: (5, 6, 8, 9)}
_NODES_AND_DEGREES = ((32, 14), (48, 20), (64, 28), (96, 40), (192, 56), (384, 72))
_NODES_AND_DRAWS = ((96, 256), (192, 1024), (384, 4096))
_TABLE_ROWS = 256


class Rule(NamedTuple):
    """`nodes`, of shape (axes, size), and `weights` integrate over standard normals. The rest serves one filter.

    The tabulated filter reads the `products` of each two Hermite functions at the nodes, and the rotation as `waves`.
    """

    nodes: Any
    weights: Any
    modes: Any = None
    rates: Any = None
    odd: Any = None
    hermite: Any = None
    rotation: Rotation | None = None
    uniforms: Any = None
    noise_variances: Any = None
    products: Any = None
    waves: Any = None


class Rung(NamedTuple):
    """The size of a rule: nodes on each axis, and the Hermite degrees or quasi-random draws of a Cholesky model."""

    nodes: int
    extra: int = 0

    @property
    def spacing(self) -> float:
        """The distance between the central nodes."""
        if self.nodes <= _MOST_GAUSS_HERMITE:
            return np.pi / np.sqrt(self.nodes)
        half_width = 6.0 if self.nodes < 48 else 7.0 if self.nodes < 512 else 9.0
        return 2 * half_width / (self.nodes - 1)


def ladder(structure: Structure) -> tuple[Rung, ...]:
    """The rules that a model can use, coarsest first."""
    if not structure.has_effects:
        return (Rung(1),)
    if structure.order > 1:
        return tuple(Rung(*sizes) for sizes in (_NODES_AND_DEGREES if structure.order == 2 else _NODES_AND_DRAWS))
    if structure.axes > 1:
        return tuple(map(Rung, _NODES_PER_AXIS[structure.axes]))
    return tuple(map(Rung, _NODES + (_NODES_FOR_LONG_SERIES if structure.is_shared else ())))


def first_as_fine(ladder: Sequence[Any], spacing: Any) -> Ints:
    """The first level whose nodes are as close as `spacing`, or else the last."""
    return np.minimum(np.searchsorted([-rung.spacing for rung in ladder], -np.asarray(spacing)), len(ladder) - 1)


def tolerance(structure: Structure, subjects: int) -> float:
    """The error in the total log-likelihood at which refinement stops."""
    if structure.dimensions > 2:
        return 0.005 * np.sqrt(max(subjects, 25))
    if structure.dimensions == 2:
        return 1e-6 * max(subjects, 100)
    return 1e-9 * max(subjects, 2000)


def largest_sd(structure: Structure, rung: Rung) -> float:
    """The standard deviation past which a rule would see the logistic curve as a staircase."""
    filters_pairs = structure.is_serial and structure.dimensions == 2
    most = _LARGEST_SD_OF_PAIRS if filters_pairs else _LARGEST_SD_BY_AXES.get(structure.axes, _LARGEST_SD)
    return min(most, (2.0 if structure.axes == 1 else 4.0) / rung.spacing)


def values_per_visit(structure: Structure, rung: Rung) -> int:
    """The size of the largest array that a filter holds for one visit."""
    per_draw = rung.nodes if structure.order == 2 else structure.order**2
    return max(structure.axes * rung.nodes**structure.axes, rung.extra * per_draw)


def describe(structure: Structure, rung: Rung) -> str:
    """A few words on a rule, for the summary."""
    if structure.order > 1:
        return f"{rung.extra} Hermite degrees" if structure.order == 2 else f"{rung.extra} quasi-random draws"
    return " × ".join([str(rung.nodes)] * structure.axes) + " nodes"


def scramblings(longest: int) -> int:
    """How many independent sets of quasi-random draws the subjects share, so that their errors cancel."""
    return max(1, _TABLE_ROWS // longest)


def make_rule(structure: Structure, rung: Rung, longest: int = 1, companion: bool = False) -> Rule:
    """Build a rule for subjects of up to `longest` visits.

    The `companion` has the same shapes, so it runs in the same compiled code. Its nodes lie between the rule's own, so
    that its error has the opposite sign, and it has fewer degrees or other draws.
    """
    size, axes = rung.nodes, structure.axes
    is_markov = structure.kind == "ar1" or structure.order == 1
    if is_markov and axes == 1:
        grid = mirrored_trapezoid(size, rung.spacing, companion)
        return Rule(grid.nodes[None], grid.weights, grid.modes, grid.rates)
    used = max(size - companion, 1)
    grid = gauss_hermite(used) if size <= _MOST_GAUSS_HERMITE else trapezoid(used, rung.spacing, is_markov)
    nodes = np.stack(np.meshgrid(*[pad(grid.nodes, size)] * axes, indexing="ij")).reshape(axes, -1)
    rule = Rule(nodes, reduce(np.kron, [pad(grid.weights, size)] * axes))
    if is_markov:
        assert grid.modes is not None and grid.rates is not None
        odd = np.einsum("nk,nk->k", grid.modes, grid.modes[::-1]) < 0
        rates, flips = (reduce(np.add.outer, [pad(each, size)] * axes).ravel() for each in (grid.rates, 1 * odd))
        return rule._replace(modes=pad(grid.modes, size, size), rates=rates, odd=flips % 2 == 1)
    if structure.order == 2:
        rotation = (pad(each, *[rung.extra] * each.ndim) for each in plane_rotation(rung.extra - 2 * companion))
        return rule._replace(hermite=pad(hermite_functions(grid, rung.extra), size), rotation=Rotation(*rotation))
    if structure.order > 2:
        uniforms, noise_variances = quasi_random_draws(rung.extra, longest, scramblings(longest), companion)
        return rule._replace(uniforms=uniforms, noise_variances=noise_variances)
    return rule


@lru_cache(maxsize=16)
def paired_rules(structure: Structure, rung: Rung, longest: int) -> Rule:
    """A rule and its companion, stacked along a first axis."""
    return jax.tree.map(lambda *pair: np.stack(pair), *(make_rule(structure, rung, longest, r) for r in (False, True)))


def quasi_random_draws(count: int, longest: int, copies: int, companion: bool) -> tuple[Floats, Floats]:
    """Scrambled Sobol' points: a uniform and a variance (2K)² for each visit, where K has Kolmogorov's law."""
    from scipy.stats import qmc

    bits = count.bit_length() - 1
    sets = [qmc.Sobol(2 * longest, seed=generator(int(companion), i)).random_base2(bits) for i in range(copies)]
    # Centring each point in its stratum makes every one-dimensional margin a midpoint rule.
    points = (np.concatenate([each.T for each in sets]) * count).astype(int)
    middles = (np.arange(count) + 0.5) / count
    return middles[points[0::2]], (2 * special.kolmogi(middles))[points[1::2]] ** 2
