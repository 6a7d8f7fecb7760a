"""Null distributions of the likelihood-ratio statistic when a variance is zero.

For one variance, Crainiceanu and Ruppert's form needs only the eigenvalues μ of Z'(I − H)Z. With independent
chi-squares w, one for each residual dimension and with μ = 0 outside Z, the statistic is distributed as

    max over λ ≥ 0 of   N log(Σ w / Σ w / (1 + λμ)) − Σ log(1 + λξ)

where ξ = μ and N = rows − columns under REML, and ξ are the eigenvalues of Z'Z and N = rows under ML.
Where σ is known, the first term is Σ w λμ / (1 + λμ).
"""

from functools import cache
from typing import Any

import numpy as np

from jaxmix.inference.likelihood_ratio import ROUNDING, NullDistribution, chi_square_mixture, simulated_p
from jaxmix.mixed.design.matrices import MixedDesign, effects_matrix
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed, generator

DRAWS = 100_000

_MOST_EIGENVALUES = 3000
_POOLED_WITHIN = 0.01
_LOG_RATIO_STEP = 0.1
_DRAWS_AT_ONCE = 2000


def variance_null(design: MixedDesign, effect: int, reml: bool, n: int, seed: Seed) -> tuple[NullDistribution, bool]:
    """The null distribution for the variance of one of the K effects, from `n` draws, and whether it is exact.

    With other variances in the model, the distribution is that of the model without them, as an approximation.
    """
    spectrum = _spectrum(design, effect)
    if spectrum is None:
        return chi_square_mixture(1), False
    exact = design.covariance_parameters == 1
    method = (
        f"{'exact' if exact else 'approximate'} null distribution of the {'restricted ' * reml}likelihood ratio "
        f"(Crainiceanu and Ruppert), {n:,} draws"
    )
    rows = len(design.source.rows) if design.source.sigma is None else None
    draws = cache(lambda: _draw(*spectrum, rows, len(design.names), reml, n, seed))

    def p(statistic: Any) -> Floats:
        if np.all(statistic < ROUNDING) or not len(spectrum[0]):
            return np.where(np.isnan(statistic), np.nan, 1.0)
        return simulated_p(draws(), statistic)

    return NullDistribution(p, method), exact


def _draw(mu: Floats, xi: Floats, rows: int | None, columns: int, reml: bool, n: int, seed: Seed) -> Floats:
    """`n` sorted draws of the statistic. `rows` is None where σ is known."""
    mu, counts = _pooled(mu)
    xi, xi_counts = (mu, counts) if reml else _pooled(xi)
    ratios = np.exp(np.arange(np.log(1e-3 / (mu.max() * counts.sum() ** 0.5)), np.log(1e6 / mu.min()), _LOG_RATIO_STEP))
    penalty, shrinkage = xi_counts @ np.log1p(np.outer(xi, ratios)), 1 / (1 + np.outer([*mu, 0.0], ratios))
    random, shapes = generator(seed), np.array([*counts, rows - columns - counts.sum() if rows else 0]) / 2
    parts = (
        random.standard_gamma(shapes, (min(_DRAWS_AT_ONCE, n - first), len(shapes)))
        for first in range(0, n, _DRAWS_AT_ONCE)
    )
    if rows is None:
        return np.sort(np.concatenate([(2 * w @ (1 - shrinkage) - penalty).max(1, initial=0.0) for w in parts]))
    size = rows - columns * reml
    # With the penalty inside the logarithm, the best λ is that with the least of some linear forms in w.
    forms = np.exp(penalty / size) * shrinkage
    forms = forms[:, forms.min(0) < 1].T
    gains = [w.sum(1) / (forms @ w.T).min(0, initial=np.inf) for w in parts]
    return np.sort(size * np.log(np.maximum(np.concatenate(gains), 1)))


def _spectrum(design: MixedDesign, effect: int) -> tuple[Floats, Floats] | None:
    """The positive eigenvalues of Z'(I − H)Z and of Z'Z, or None if that needs too large a matrix.

    Z'Z is diagonal, and among groups of one size X disturbs no more directions than it has columns.
    """
    grouping, span = next(pair for pair in zip(design.groupings, design.spans, strict=True) if effect < pair[1].stop)
    values = design.whitened_values(grouping)[effect - span.start]
    sizes = np.bincount(grouping.codes, values * values).astype(float)
    overlap = effects_matrix(grouping.codes, values[None], grouping.count).T @ design.basis.q
    if grouping.relatedness is not None:
        if grouping.count > _MOST_EIGENVALUES:
            return None
        root = grouping.relatedness.root
        sizes, axes = np.linalg.eigh(root.T * sizes @ root)
        sizes, overlap = sizes * (sizes > 1e-10 * sizes[-1]), axes.T @ (root.T @ overlap)
    _, classes, members = np.unique((sizes / sizes.max()).round(11), return_inverse=True, return_counts=True)
    if np.minimum(members, overlap.shape[1]).sum() > _MOST_EIGENVALUES:
        return None
    disturbed, roots, untouched = [], [], []
    for groups in np.split(np.argsort(classes), np.cumsum(members)[:-1]):
        roots.append(np.linalg.qr(overlap[groups], mode="r"))
        disturbed.append(sizes[groups[: len(roots[-1])]])
        untouched.append(sizes[groups[len(roots[-1]) :]])
    root = np.vstack(roots)
    mu = np.concatenate([np.linalg.eigvalsh(np.diag(np.concatenate(disturbed)) - root @ root.T), *untouched])
    return mu[mu > 1e-10 * sizes.max()], sizes[sizes > 0]


def _pooled(values: Floats) -> tuple[Floats, Ints]:
    """Replace nearly equal eigenvalues by their mean, so that one chi-square serves them all."""
    _, classes, counts = np.unique(np.rint(np.log(values) / _POOLED_WITHIN), return_inverse=True, return_counts=True)
    return np.bincount(classes, values) / counts, counts
