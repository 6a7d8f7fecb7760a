"""The sandwich over few clusters, for any estimating equations.

A fit pulls each cluster's score towards zero, by the cluster's share H_j of the information. Multiplying the
standardized score by (I − H_j)^(−1/2) undoes that, as Kauermann and Carroll's and Bell and McCaffrey's corrections do.
The degrees of freedom are those of the corrected sandwich if the model holds.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxmix.inference.uncertainty import Uncertainty, quadratic
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import single_threaded_blas

FULL_LEVERAGE = 1e-10

_VALUES_AT_ONCE = 1 << 22
_LEAST_LEFT = 1e-8
# A cluster that alone determines an effect, such as the only one in its arm, has no residual to show its variance.
_LEAST_SEEN = 0.9
_MOST_FOR_FORMS = 40
# The binomial series of (1 − h)^(−1/2), whose error is 2e-10 at that leverage.
_SERIES, _LITTLE_LEVERAGE = (1, 1 / 2, 3 / 8, 5 / 16, 35 / 128, 63 / 256), 0.03


class Clusters(NamedTuple):
    """The corrected sandwich `vcov`, and what its degrees of freedom need. Any leading axes run over datasets.

    `root` is one of the bread. In its coordinates each cluster has its `leverage` H_j and its `correction`.
    """

    vcov: Floats
    root: Floats
    leverage: Floats
    correction: Floats

    @classmethod
    def of(cls, bread: Floats, scores: Floats, informations: Floats, regression: Floats | None = None) -> Self:
        """From the inverse information, (..., n, n), and each cluster's score, (..., clusters, n).

        `informations`, (..., clusters, p, p), need only be in the right proportions. They may be those of the
        coefficients alone, which are `regression`, (p, n), times the parameters. The clusters then share equally in the
        information on the others.
        """
        with single_threaded_blas(), np.errstate(all="ignore"):
            errors = np.sqrt(np.maximum(np.diagonal(bread, axis1=-2, axis2=-1), 1e-300))[..., None]
            root = errors * _symmetric(bread / errors / errors.mT, lambda values: np.sqrt(np.maximum(values, 0.0)))
            loadings = root if regression is None else regression @ root
            left, sizes, right = np.linalg.svd(np.nan_to_num(loadings), full_matrices=False)
            own = (left * sizes[..., None, :])[..., None, :, :]
            own, right = own.mT @ informations @ own, right[..., None, :, :]
            shares = _symmetric(own.sum(-3, keepdims=True), lambda values: _inverse_roots(values, 0.0)) @ right
            others = (np.eye(root.shape[-1]) - right.mT @ right) / scores.shape[-2]
            leverage = shares.mT @ own @ shares + others
            correction = _correction(leverage)
            influences = np.matvec(correction, scores @ root) @ root.mT
            vcov = np.where(np.isfinite(bread), influences.mT @ influences, np.nan)
        return cls(vcov, root, leverage, correction)

    def df(self, rows: Floats) -> Floats:
        """Of each row's t test, (..., rows). It is NaN where the sandwich cannot see all of the variance."""
        df = []
        for row in np.moveaxis(rows @ self.root, -2, 0):
            weights = np.matvec(self.correction, row[..., None, :])
            shared = np.matvec(self.leverage, weights)
            overlap = np.vecdot(shared, shared)
            own = np.vecdot(weights, shared) - overlap
            squares = (own**2 - overlap**2).sum(-1) + ((shared.mT @ shared) ** 2).sum((-2, -1))
            df.append(own.sum(-1) ** 2 / np.where(own.sum(-1) > _LEAST_SEEN * np.vecdot(row, row), squares, np.nan))
        return np.stack(df, axis=-1) if df else np.empty((*self.root.shape[:-2], 0))


class Robust(Uncertainty):
    """A sandwich, with Satterthwaite's degrees of freedom and, for several contrasts, Tipton and Pustejovsky's T²."""

    def _df(self, rows: Floats) -> Floats:
        return np.array([wishart_df(*self._moments(row[None])) for row in rows])

    def _denominator(self, rows: Floats) -> tuple[float, float]:
        df = wishart_df(*self._moments(rows))
        return df - len(rows) + 1, (df - len(rows) + 1) / df

    def _moments(self, rows: Floats) -> tuple[Floats, Floats]:
        """The covariance of the corrected scores of clusters i and j is δ_ij within_j − shared_i' shared_j."""
        raise NotImplementedError


class Sandwich(Robust):
    """The tests of one fit. `Clusters.of` explains the arguments."""

    def __init__(
        self,
        coef: Floats,
        bread: Floats,
        to_coef: Floats,
        scores: Floats,
        informations: Floats,
        regression: Floats | None = None,
    ) -> None:
        self.clusters = Clusters.of(bread, scores, informations, regression)
        super().__init__(coef, self.clusters.vcov, to_coef)

    def _df(self, rows: Floats) -> Floats:
        _, root, leverage, correction = self.clusters
        size = len(root)
        if len(rows) <= size**2 or size > _MOST_FOR_FORMS:
            return self.clusters.df(rows)
        # For the many rows of a prediction, the sums over clusters are taken once: as forms in a row's products.
        shared = leverage @ correction
        overlap = shared.mT @ shared
        own, overlap, flat = (each.reshape(len(each), -1) for each in (correction @ shared - overlap, overlap, shared))
        between = (flat.T @ flat).reshape(4 * (size,)).swapaxes(1, 2).reshape(size**2, -1)
        form, df = own.T @ own - overlap.T @ overlap + between.T @ between, []
        for some in np.array_split(rows @ root, len(rows) * size**2 // _VALUES_AT_ONCE + 1):
            products = (some[:, :, None] * some[:, None]).reshape(len(some), -1)
            total = products @ own.sum(0)
            df.append(
                total**2 / np.where(total > _LEAST_SEEN * np.vecdot(some, some), quadratic(products, form), np.nan)
            )
        return np.concatenate(df)

    def _moments(self, rows: Floats) -> tuple[Floats, Floats]:
        weights = self.clusters.correction @ np.linalg.qr((rows @ self.clusters.root).T)[0]
        shared = self.clusters.leverage @ weights
        within = weights.mT @ shared
        seen = np.linalg.eigvalsh(np.nan_to_num((within - shared.mT @ shared).sum(0)))[0]
        return within * (1.0 if seen > _LEAST_SEEN else np.nan), shared


def wishart_df(within: Floats, shared: Floats) -> float:
    """The degrees of freedom of the Wishart whose entries have the total variance of some contrasts' sandwich."""
    values, axes = np.linalg.eigh(np.nan_to_num((within - shared.mT @ shared).sum(0)))
    if not values[0] > FULL_LEVERAGE * values[-1]:
        return np.nan
    standard = axes / np.sqrt(values)
    shared, within = shared @ standard, standard.T @ within @ standard
    overlap, flat = shared.mT @ shared, shared.reshape(len(shared), -1)

    def own_terms(products: Floats) -> float:
        return (products**2).sum() + (np.trace(products, axis1=1, axis2=2) ** 2).sum()

    # The sum over all pairs of clusters needs (coefficients × contrasts)² products, which are taken in slices.
    total, (size, count) = own_terms(within - overlap) - own_terms(overlap), shared.shape[1:]
    step = count * max(1, _VALUES_AT_ONCE // (size * count**2))
    for first in range(0, size * count, step):
        gram = (flat[:, first : first + step].T @ flat).reshape(-1, count, size, count)
        total += np.einsum("asbt,atbs->", gram, gram) + np.vdot(gram, gram)
    return count * (count + 1) / total


def _correction(leverage: Floats) -> Floats:
    """(I − H)^(−1/2). Among many clusters most have little leverage, and a short series is far faster than `eigh`."""
    identity = np.eye(leverage.shape[-1])
    correction = _SERIES[-1] * leverage + _SERIES[-2] * identity
    for coefficient in _SERIES[-3::-1]:
        correction = leverage @ correction + coefficient * identity
    is_large = ~(np.trace(leverage, axis1=-2, axis2=-1) < _LITTLE_LEVERAGE)
    correction[is_large] = _symmetric(leverage[is_large], lambda values: _inverse_roots(1 - values, _LEAST_LEFT))
    return correction


def _symmetric(matrices: Floats, function: Callable[[Floats], Floats]) -> Floats:
    values, axes = np.linalg.eigh(np.where(np.isfinite(matrices), matrices, 0.0))
    return (axes * function(values)[..., None, :]) @ axes.mT


def _inverse_roots(values: Floats, least: float) -> Floats:
    return np.where(values > least, values, np.inf) ** -0.5
