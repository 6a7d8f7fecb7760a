"""Cluster-robust inference with Bell and McCaffrey's bias reduction (CR2), with the fit as the working model.

    vcov = Φ [Σ_j T_j'e_j e_j'T_j] Φ,    T_j = A_j V_j⁻¹X_j,    A_j (V_j − X_j Φ X_j') A_j = V_j

for the residuals e = y − Xβ of each cluster j. A_j is the identity outside the span of the cluster's Z and X, so a
QR decomposition first reduces each cluster to that span.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from jaxmix.errors import ModelError, SizeLimitError
from jaxmix.formula.design import MOST_CELLS
from jaxmix.inference.sandwich import FULL_LEVERAGE, Robust
from jaxmix.mixed.base.clusters import cluster_codes
from jaxmix.mixed.linear.inference.estimates import LinearEstimates
from jaxmix.mixed.solvers.planning import choose_order
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.random import generator

MOST_EFFECTS_IN_A_CLUSTER = 3000

_UNRELATED = 1e-8


class ClusterRobust(Robust):
    """`effects` is ZΛ, whitened."""

    def __init__(self, fit: LinearEstimates, effects: sparse.csr_array, cluster: Any) -> None:
        self._root = np.linalg.cholesky(fit.unscaled_vcov)
        codes = cluster_codes(fit.design, fit.units, cluster)
        effects = _of_independent_effects(fit, effects, codes) if fit.design.has_related else effects
        # Threads only wait for each other on so many small decompositions, and on a busy machine they wait long.
        with single_threaded_blas():
            parts = [_adjust(reduced, self._root) for reduced in _reduce(fit, effects, codes)]
        self._blocks = [(x, adjusted) for x, adjusted, _ in parts]
        score = np.vstack([(adjusted * residuals).sum(1) for _, adjusted, residuals in parts]) @ self._root.T
        super().__init__(fit.coef, score.T @ score, fit.design.to_coef)

    def _moments(self, rows: Floats) -> tuple[Floats, Floats]:
        weights = [adjusted @ (rows @ self._root).T for _, adjusted in self._blocks]
        shared = np.concatenate([x.mT @ own for (x, _), own in zip(self._blocks, weights, strict=True)])
        return np.concatenate([own.mT @ own for own in weights]), shared


def _adjust(reduced: Floats, root: Floats) -> tuple[Floats, Floats, Floats]:
    """The whitened X, its bias-reduced counterpart and the whitened residuals of clusters from `_reduce`."""
    size = len(root)
    z, x, residuals = reduced[:, :, : -size - 1], reduced[:, :, -size - 1 : -1] @ root, reduced[:, :, -1:]
    # In the eigenvectors of V_j, with deviations d, A_j = D (D² (I − XX') D²)^(−1/2) D for the whitened X.
    axes, sizes, _ = np.linalg.svd(z)
    variance = np.ones(axes.shape[:2])
    variance[:, : sizes.shape[1]] += sizes**2
    x, residuals = (axes.mT @ part / np.sqrt(variance)[:, :, None] for part in (x, residuals))
    return x, variance[:, :, None] * (_inverse_root(x, variance) @ x), residuals


def _inverse_root(x: Floats, variance: Floats) -> Floats:
    """The symmetric inverse root of diag(variance) (I − xx') diag(variance), on the directions that it has.

    It comes from a factor of that matrix, whose singular values keep their digits when the variances differ widely.
    """
    values, axes = np.linalg.eigh(np.eye(x.shape[1]) - x @ x.mT)
    present = values > FULL_LEVERAGE
    left, sizes, _ = np.linalg.svd(variance[:, :, None] * axes * np.sqrt(np.where(present, values, 0.0))[:, None])
    return (left / np.where(present[:, ::-1], sizes, np.inf)[:, None]) @ left.mT


def _of_independent_effects(fit: LinearEstimates, effects: sparse.csr_array, codes: Ints) -> sparse.csr_array:
    """ZΛ times a root of the relationships, which may join only levels of one cluster, as those of a family."""
    order, roots = choose_order(fit.nesting), []
    for grouping in (fit.design.groupings[index] for index in (*order.nested, *order.crossed)):
        root = sparse.eye_array(grouping.levels)
        if (related := grouping.relatedness) is not None:
            cluster, probe = np.zeros(grouping.count), generator(0).standard_normal(grouping.count)
            cluster[grouping.codes] = generator(1).random(codes.max() + 1)[codes]
            mixed, plain = related.times(np.column_stack([cluster * probe, probe])).T
            if abs(mixed - cluster * plain).max() > _UNRELATED:
                raise ModelError(
                    f"Levels of '{grouping.name}' in different clusters are related, so those are not independent and "
                    "cluster-robust errors have no meaning. Cluster by families that are unrelated."
                )
            root = sparse.csr_array(related.symmetric_root * (cluster[:, None] == cluster))
            root.resize(grouping.levels, grouping.count)
        roots += [root] * grouping.width
    return effects @ sparse.block_diag(roots, format="csr")


def _reduce(fit: LinearEstimates, effects: sparse.csr_array, codes: Ints) -> Iterator[Floats]:
    """Yield the R of each cluster's [ZΛ, X, y − Xβ], stacked for the clusters of one shape."""
    border = np.column_stack([fit.whitened_x, fit.marginal_residuals])
    entries, owner = effects.tocoo(), np.full(effects.shape[1], codes.max() + 1)
    owner[entries.col] = codes[entries.row]
    shapes = np.column_stack([np.bincount(codes), np.bincount(owner, minlength=codes.max() + 1)[: codes.max() + 1]])
    local = sparse.csr_array((entries.data, (entries.row, _rank_within(owner)[entries.col])), effects.shape)
    if shapes[:, 1].max() > MOST_EFFECTS_IN_A_CLUSTER or shapes.prod(1).sum() > MOST_CELLS:
        raise SizeLimitError(
            f"The clusters hold up to {shapes[:, 1].max():,} random effects each, past the limit of "
            f"{min(MOST_EFFECTS_IN_A_CLUSTER, MOST_CELLS // len(codes)):,} for these rows. Use smaller clusters."
        )
    distinct, kind = np.unique(shapes, axis=0, return_inverse=True)
    order = np.lexsort([codes, kind.ravel()[codes]])
    for (height, width), rows in zip(
        distinct, np.split(order, np.cumsum(np.bincount(kind.ravel()[codes]))), strict=False
    ):
        stacked = np.hstack([local[rows][:, :width].toarray(), border[rows]])
        stacked = stacked.reshape(len(rows) // height, height, stacked.shape[1])
        yield np.asarray(np.linalg.qr(stacked, mode="r"))


def _rank_within(codes: Ints) -> Ints:
    """Number the members of each code from zero."""
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    ranks = np.empty(len(codes), int)
    ranks[order] = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks
