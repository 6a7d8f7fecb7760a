"""Draws of the parameters without a Markov chain: refits to resampled rows, and closed-form distributions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmix.mediation.equations.effects import Scenarios
from jaxmix.mediation.equations.estimate import Estimate, Status
from jaxmix.mediation.equations.likelihood import Parameters, Sample
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels
from jaxmix.numerics.arrays import Floats, Ints, pad
from jaxmix.numerics.batching import chunk_size, map_chunks
from jaxmix.numerics.random import Seed, draw_replicates, generator

_MOST_JACKKNIFE = 1024
_MOST_PRODUCTS = 1 << 24

Weigher = Callable[[int, int], Floats]
"""Gives the row weights, of shape (count, rows), of `count` resamples from number `first` on."""


class Refits(NamedTuple):
    """The parameters and effects of the resamples that could be fitted, and the `Status` of all."""

    parameters: Parameters
    effects: Floats
    status: Ints


def bootstrap_weights(rows: int, seed: Seed) -> Weigher:
    """How often each row is drawn."""

    def counts(rng: np.random.Generator, count: int) -> Floats:
        drawn = rng.integers(rows, size=(count, rows), dtype=np.int32) + rows * np.arange(count)[:, None]
        return np.bincount(drawn.ravel(), minlength=count * rows).reshape(count, rows).astype(float)

    return lambda first, count: draw_replicates(counts, count, seed, first, rows)


def jackknife_weights(rows: int, seed: Seed) -> tuple[Weigher, int]:
    """Leave out each row in turn, or in a large sample each of some random groups; also give their number."""
    count = min(rows, _MOST_JACKKNIFE)
    group = generator(seed, 0, 0).permutation(rows) % count
    return lambda first, size: 1.0 * (group != np.arange(first, first + size)[:, None]), count


def refit(
    system: System, columns: Floats, sample: Sample, whole: Floats, scenarios: Scenarios, weigh: Weigher, total: int
) -> Refits:
    """Fit `total` reweightings of the rows of `columns`, starting from the `whole` sample's coefficients."""
    width, rows = columns.shape
    size = chunk_size(total, 8 * (3 * rows + 4 * width**2))
    # Where they fit in memory, the rows' products give all cross-product matrices in one multiplication.
    products = (columns[:, None] * columns).reshape(-1, rows).T if rows * width**2 <= _MOST_PRODUCTS else None

    def work(chunk: slice) -> tuple[Parameters, Floats, Ints]:
        weights = weigh(chunk.start, size)
        if products is None:
            grams = np.stack([(columns * own) @ columns.T for own in weights])
        else:
            grams = (weights @ products).reshape(size, width, width)
        padded = pad(weights, size, sample.columns.shape[1]) if system.binary else None
        return kernels.refit(system, grams, padded, sample.columns, whole, scenarios)

    parameters, effects, status = map_chunks(work, total, size)
    good = status == Status.CONVERGED
    kept = Parameters._make([*(values[good] for values in parameters[:3]), np.zeros((good.sum(), 0, 0))])
    return Refits(kept, effects[good], status)


def normal_draws(fitted: Estimate, rng: np.random.Generator, count: int) -> Parameters:
    """Draw the coefficients from N(estimate, vcov), and hold the rest at their estimates."""
    noise = rng.standard_normal((count, len(fitted.vcov))) @ np.linalg.cholesky(fitted.vcov).T
    held = (np.broadcast_to(value, (count, *value.shape)) for value in fitted.parameters[1:])
    return Parameters(fitted.parameters.coef + noise, *held)


def exact_draws(system: System, fitted: Estimate, rows: float, rng: np.random.Generator, count: int) -> Parameters:
    """Draw from the posterior of Gaussian equations under flat priors on coefficients and log standard deviations.

    Each equation has Σ ~ inverse Wishart(n − p, E'E), by Bartlett's decomposition, and B ~ N(B̂, Σ ⊗ (X'X)⁻¹).
    """
    coefs, roots = [], []
    for equation, own in system.spans():
        size, p = len(equation.responses), len(equation.predictors)
        first = system.position[own.start, 0]
        sigma = fitted.parameters.sigma[own]
        bartlett = np.zeros((count, size, size))
        (i, j), diagonal = np.tril_indices(size, -1), np.arange(size)
        bartlett[:, i, j] = rng.standard_normal((count, len(i)))
        bartlett[:, diagonal, diagonal] = np.sqrt(rng.chisquare(rows - p - diagonal, (count, size)))
        spread = np.linalg.cholesky(fitted.vcov[first : first + p, first : first + p]) / sigma[0]
        noise = (rng.standard_normal((count * size, p)) @ spread.T).reshape(count, size, p)
        if size == 1:
            roots.append(np.sqrt(rows - p) * sigma / bartlett)
            coefs.append((roots[-1] * noise)[:, 0])
        else:
            residual_root = np.sqrt(rows - p) * sigma[:, None] * fitted.parameters.correlation
            roots.append(residual_root @ np.linalg.inv(bartlett).swapaxes(1, 2))
            coefs.append((roots[-1] @ noise).reshape(count, -1))
    sigmas = [np.sqrt((root**2).sum(axis=-1)) for root in roots]
    coef = fitted.parameters.coef + np.hstack(coefs)
    return Parameters(coef, np.hstack(sigmas), roots[0] / sigmas[0][..., None], np.zeros((count, 0, 0)))
