"""Rules for a vector of normal effects: the points of a body-centred lattice inside a ball.

A product grid spends most nodes in its corners, where no weight is, and as many along a direction of no variance as
along the largest. This lattice suits smooth integrands in three to five dimensions, where its dual is the densest
lattice packing. Its axes are those of a typical subject's posterior, and its spacings follow that one's width.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Floats

# The ball cuts off exp(−radius² / 2), and the lattice misses exp(−4π² / spacing²), so their product is fixed.
_RADIUS_BY_SPACING, _LEAST_RADIUS = 9.8, 3.0
_COMPANION_REACH = 0.9
# What one response says about the effects, in units of the information at equal probabilities of two categories.
_INFORMATION = 0.3


class Lattice(NamedTuple):
    """The size of a rule."""

    points: int
    axes: int

    @property
    def spacing(self) -> float:
        """That of a product grid which is about as exact."""
        return float(5 / self.points ** (1 / self.axes))


def posterior_lattice(size: Lattice, factor: Floats, visits: float, companion: bool) -> tuple[Floats, Floats]:
    """Nodes (axes, points) and weights for z, where b = `factor` z and a subject has about so many `visits`.

    The `companion` lies between the rule's own nodes, in a smaller ball. A few weights may be zero.
    """
    (points, axes), factor = size, np.nan_to_num(factor).clip(-1e3, 1e3)
    centred = np.eye(axes) - 1 / (axes + 1)
    precisions, directions = np.linalg.eigh(np.eye(axes) + _INFORMATION * (visits + 2) * factor.T @ centred @ factor)
    ball, product = np.pi ** (axes / 2) / math.gamma(axes / 2 + 1), _RADIUS_BY_SPACING * _COMPANION_REACH**companion
    room = points * product**axes / (2 * ball)
    # Too few points cannot follow a narrow posterior and still cover the prior, and the prior comes first.
    precisions **= min(1.0, 2 * np.log(room / _LEAST_RADIUS ** (2 * axes)) / max(np.log(precisions).sum(), 1e-9))
    radius = (room / np.sqrt(precisions).prod()) ** (0.5 / axes)
    spacings = product / radius / np.sqrt(precisions)
    # A shift by half a step along the finest axis changes the sign of the largest terms of the error.
    shift = 0.5 * companion * (np.arange(axes) == axes - 1)
    while True:
        nodes = np.concatenate([_inside(spacings, (shift + half) % 1, 1.1 * radius) for half in (0.0, 0.5)], axis=1)
        if nodes.shape[1] > points:
            break
        radius *= 1.1
    squares = np.einsum("ij,ij->j", nodes, nodes)
    nearest = np.argpartition(squares, points)
    # Only whole shells count, so that the rule stays symmetric along each axis.
    edge, nodes, squares = squares[nearest[points]], nodes[:, nearest[:points]], squares[nearest[:points]]
    weights = np.exp(-squares / 2) * (squares < edge * (1 - 1e-9))
    weights /= weights.sum()
    return directions @ (nodes / np.sqrt(nodes**2 @ weights)[:, None]), weights


def _inside(spacings: Floats, offsets: Floats, radius: float) -> Floats:
    """The points (whole numbers + offsets) × spacings within the radius, as columns."""
    nodes, squares = np.zeros((0, 1)), np.zeros(1)
    for spacing, offset in zip(spacings, offsets, strict=True):
        reach = int(radius / spacing) + 1
        line = (np.arange(-reach, reach + 1) + offset) * spacing
        old, new = np.nonzero(squares[:, None] + line**2 < radius**2)
        nodes, squares = np.vstack([nodes[:, old], line[new]]), squares[old] + line[new] ** 2
    return nodes
