"""Grids for expectations over a standard normal, and the bases in which Gaussian steps on them are diagonal.

A density f is held as f/√φ. In that scaling a step z' = ρ z + √(1 − ρ²) e multiplies the k-th Hermite function by
ρᵏ (Mehler's formula), which holds up to and at ρ = ±1, where a sampled normal kernel fails.
"""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Floats


class Grid(NamedTuple):
    """E g(Z) ≈ Σ weights g(nodes). A step of correlation ρ > 0 is `modes diag(ρ^rates) modes'`.

    `modes` is orthogonal, its first column is √weights, and its columns are even and odd in turn.
    """

    nodes: Floats
    weights: Floats
    modes: Floats | None = None
    rates: Floats | None = None


def trapezoid(size: int, spacing: float, with_modes: bool = False) -> Grid:
    """Equally spaced nodes about zero. The error falls like exp(−2π a / spacing) for a pole a off the real line.

    The modes are the eigenvectors of −d²/dz² + z²/4 − 1/2 among functions that the grid can represent.
    """
    nodes = (np.arange(size) - (size - 1) / 2) * spacing
    if not with_modes:
        density = np.exp(-(nodes**2) / 2)
        return Grid(nodes, density / density.sum())
    curvature = _curvature(np.subtract.outer(np.arange(size), np.arange(size)), spacing)
    rates, modes = np.linalg.eigh(curvature + np.diag(nodes**2 / 4))
    modes[:, 0] = np.abs(modes[:, 0])
    return Grid(nodes, modes[:, 0] ** 2, modes, rates - rates[0])


def mirrored_trapezoid(size: int, spacing: float, centred: bool) -> Grid:
    """The trapezoid rule with the nodes [z, −z]. With `centred`, z starts at zero, whose two copies share its weight.

    `modes` and `rates` have a first axis for the even and the odd functions, which are given on z alone.
    """
    k = np.arange(size // 2) + (0.0 if centred else 0.5)
    direct, mirror = (_curvature(k[:, None] + sign * k, spacing) for sign in (-1, 1))
    share, potential = np.where(k == 0, np.sqrt(0.5), 1.0), np.diag((k * spacing) ** 2 / 4)
    # No odd function lives at zero, so that place gets a mode that dies at once.
    blocks = [(direct + mirror) * np.outer(share, share), direct - mirror + np.diag(k == 0) * direct[0, 0]]
    rates, modes = np.linalg.eigh(np.stack(blocks) + potential)
    modes[0, :, 0] = np.abs(modes[0, :, 0])
    return Grid(np.concatenate([k, -k]) * spacing, np.tile(modes[0, :, 0] ** 2 / 2, 2), modes, rates - rates[0, 0])


def _curvature(apart: Floats, spacing: float) -> Floats:
    """−d²/dz² between nodes a whole number of steps apart, for functions that the grid can represent."""
    return np.where(apart == 0, np.pi**2 / 3, 2 * (-1.0) ** apart / np.maximum(apart**2, 1)) / spacing**2


def gauss_hermite(size: int) -> Grid:
    """The Gauss-Hermite rule, which is the better one where only a few nodes can be afforded."""
    nodes, vectors = np.linalg.eigh(np.diag(np.sqrt(np.arange(1.0, size)), -1))
    modes = (vectors * np.sign(vectors[0])).T
    return Grid(nodes, modes[:, 0] ** 2, modes, np.arange(size, dtype=float))


def hermite_functions(grid: Grid, count: int) -> Floats:
    """Return √weights He_k(nodes) / √k! for k below `count`, of shape (nodes, count)."""
    columns = [np.zeros_like(grid.nodes), np.sqrt(grid.weights)]
    for k in range(1, count):
        columns.append((grid.nodes * columns[-1] - np.sqrt(k - 1) * columns[-2]) / np.sqrt(k))
    return np.column_stack(columns[1:])


class Rotation(NamedTuple):
    """Turning the plane by θ keeps the total degree k of a product of Hermite functions, of degrees k − j and j.

    On the coefficients c[j] of degree k it is `basis[k] (cos(θ speeds[k]) a) + turned[k] (sin(θ speeds[k]) a)`,
    with a = basis[k]' c.
    """

    basis: Floats
    turned: Floats
    speeds: Floats


def plane_rotation(count: int) -> Rotation:
    """The change to the coordinates (x cos θ + y sin θ, y cos θ − x sin θ), for total degrees below `count`."""
    basis, turned, speeds = np.zeros((count,) * 3), np.zeros((count,) * 3), np.zeros((count, count))
    for k in range(count):
        generator = rotation_generator(k)
        squares, vectors = np.linalg.eigh(generator.T @ generator)
        speeds[k, : k + 1] = np.sqrt(np.abs(squares)).round()
        basis[k, : k + 1, : k + 1] = vectors
        turned[k, : k + 1, : k + 1] = generator @ vectors / np.maximum(speeds[k, : k + 1], 1)
    return Rotation(basis, turned, speeds)


def rotation_generator(degree: int) -> Floats:
    """The G for which exp(θ G) turns the coefficients of one total degree by θ."""
    j = np.arange(1, degree + 1)
    lowering = np.diag(np.sqrt(j * (degree + 1.0 - j)), 1)
    return lowering - lowering.T
