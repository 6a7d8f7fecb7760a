"""The rules of `integration.rules` in the forms that the tabulated filters read, and the ladders of their sizes."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from jaxmix.marginalized.integration import rules
from jaxmix.marginalized.integration.rules import Rule, Rung
from jaxmix.marginalized.integration.structure import Structure
from jaxmix.marginalized.tabulated.lattices import Lattice
from jaxmix.numerics.arrays import Floats, Ints, pad
from jaxmix.numerics.normal_grids import hermite_functions, rotation_generator, trapezoid

# Nothing is compiled for a rule, so the rungs can stand close.
_NODES = (32, 40, 56, 72, 96, 128, 160, 192, 256, 384)
# A chain has a larger cost for each search, whatever its rule.
_NODES_OF_CHAINS = (36, 56, 96, 192, 256, 384)
_NODES_PER_AXIS_OF_TWO = (12, 16, 20, 24, 26, 32, 40, 56, 72, 96, 128)
_NODES_AND_DEGREES = ((32, 12), (40, 16), (56, 20), (64, 26), (80, 32), (96, 40), (128, 48), (192, 56), (384, 72))
_NODES_AND_DRAWS = ((96, 128), (128, 512), (192, 2048), (256, 8192), (384, 32768))
_FEWEST_POINTS = {2: 128, 3: 256, 4: 512, 5: 1024}
_DOUBLINGS = 9
_BLOCK = 40


class Waves(NamedTuple):
    """The basis in which turning the plane by θ multiplies complex coefficients by exp(−i θ `speed`).

    A square of Hermite coefficients is packed by total degree. `in_square` and `in_packed` give each entry's place in
    the other form, and `second` its degree in the second coordinate. The packed array times the diagonal `blocks`
    gives real and imaginary parts in turn. `first_row` takes those to the square's first row, and `imaginary` sums
    the imaginary parts times their speeds.
    """

    degrees: int
    in_square: Ints
    in_packed: Ints
    second: Ints
    speed: Ints
    blocks: list[tuple[slice, Floats]]
    first_row: Floats
    imaginary: Floats


def uses_lattice(structure: Structure) -> bool:
    return structure.is_shared and structure.axes > 1


def ladder(structure: Structure) -> tuple[Any, ...]:
    """The rules that a model can use, coarsest first."""
    if uses_lattice(structure):
        return tuple(Lattice(_FEWEST_POINTS[structure.axes] << k, structure.axes) for k in range(_DOUBLINGS))
    if structure.order > 1:
        return tuple(Rung(*sizes) for sizes in (_NODES_AND_DEGREES if structure.order == 2 else _NODES_AND_DRAWS))
    compiled = rules.ladder(structure)
    if not structure.has_effects or structure.axes > 2:
        return compiled
    nodes = _NODES if structure.is_shared else _NODES_OF_CHAINS if structure.axes == 1 else _NODES_PER_AXIS_OF_TWO
    return (*map(Rung, nodes), *(rung for rung in compiled if rung.nodes > nodes[-1]))


def values_per_entry(structure: Structure, rung: Any) -> int:
    """The size of the state of one node of the tree, or of one pattern's integrand."""
    if uses_lattice(structure):
        return int(rung.points)
    if structure.order > 1:
        return int(rung.extra * (rung.extra if structure.order == 2 else (structure.order + 1) / 2))
    return int(rung.nodes**structure.axes)


@lru_cache(maxsize=24)
def make_grid(structure: Structure, rung: Rung, longest: int, companion: bool) -> Rule:
    """A rule for subjects of up to `longest` visits, or its companion, as in `rules.make_rule`."""
    if structure.order > 1:
        line = trapezoid(rung.nodes - companion, rung.spacing)
        grid = Rule(line.nodes[None], line.weights)
        if structure.order > 2:
            uniforms, noise_variances = rules.quasi_random_draws(rung.extra, longest, 1, companion)
            return grid._replace(uniforms=uniforms, noise_variances=noise_variances)
        hermite = hermite_functions(line, rung.extra - 2 * companion)
        products = (hermite[:, :, None] * hermite[:, None]).reshape(len(hermite), -1)
        return grid._replace(products=products, waves=_waves(hermite.shape[1]))
    rule = rules.make_rule(structure, rung, companion=companion)
    if not structure.is_serial or structure.axes > 1:
        return rule
    (even, odd), order = rule.modes, np.argsort(rule.rates.ravel())
    modes = np.block([[even, odd], [even, -odd]])[:, order] / 2**0.5
    return Rule(rule.nodes, rule.weights, modes, rule.rates.ravel()[order], order >= len(even))


def _waves(degrees: int) -> Waves:
    bases, speeds = zip(*map(_waves_of_degree, range(degrees)), strict=True)
    widths = np.array([len(each) for each in bases])
    starts, total = np.cumsum(widths) - widths, np.repeat(np.arange(degrees), widths)
    second = np.minimum(np.arange(widths.sum()) - starts[total], total)
    j, i = np.indices((degrees, degrees)).reshape(2, -1)
    # Place 1 pads degree zero, and stays zero.
    in_packed = np.where(i + j < degrees, starts[np.minimum(i + j, degrees - 1)] + j, 1)
    groups = [np.flatnonzero(starts // _BLOCK == each) for each in np.unique(starts // _BLOCK)]
    spans = [slice(starts[each[0]], starts[each[-1]] + widths[each[-1]]) for each in groups]
    blocks = [(span, block_diag(*(bases[k] for k in each))) for span, each in zip(spans, groups, strict=True)]
    first_row, speed = block_diag(*(each[:1].T for each in bases)), np.concatenate(speeds)
    in_square, imaginary = second * degrees + total - second, np.kron(speed, [0.0, 1.0])
    return Waves(degrees, in_square, in_packed, second, speed, blocks, first_row, imaginary)


@lru_cache
def _waves_of_degree(degree: int) -> tuple[Floats, Ints]:
    """G v = −i speed v. Each such v stands for its conjugate too, but for the real one of speed zero."""
    speeds, vectors = np.linalg.eigh(1j * rotation_generator(degree))
    speeds, vectors = np.rint(speeds[(degree + 1) // 2 :]).astype(int), vectors[:, (degree + 1) // 2 :]
    if not speeds[0]:
        vectors[:, 0] = (vectors[:, 0] * np.exp(-1j * np.angle(vectors[0, 0]))).real / 2**0.5
    basis = np.ascontiguousarray(2**0.5 * vectors.conj()).view(float)
    return pad(basis, basis.shape[1]), speeds
