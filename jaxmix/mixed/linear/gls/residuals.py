"""The covariance of a model's residuals at stated parameters, row by row."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from jaxmix.mixed.covariance.correlations import CORRELATIONS, Cells, Correlation, Uncorrelated, VisitCovariance
from jaxmix.mixed.covariance.residual import Serial
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.visits import Visits
from jaxmix.mixed.linear.gls.layout import rows_by_block
from jaxmix.mixed.linear.gls.parameters import Parameters, Stated
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.stacks import cholesky, lower_inverse


class Residuals:
    """R = DCD, where C has a block for each subject and D holds the rows' sds.

    Those are the sds of the `covariance` or, where it has none, `scale` × exp(`log_sd`), over the roots of the weights.
    """

    def __init__(self, design: MixedDesign, visits: Visits, covariance: VisitCovariance, scale: float) -> None:
        self.design, self.visits, self.covariance, self.scale = design, visits, covariance, scale
        self.arms = 1 if visits.arms is None else len(visits.arms)

    @classmethod
    def of(cls, design: MixedDesign, kind: str | None, visits: Visits | None, sigma: float | None) -> Self:
        """With `log_sd` or a fixed `sigma`, a structure gives only the correlation."""
        correlation: Correlation = Uncorrelated(1, 0, 1)
        if kind is None or visits is None:
            visits = Visits.independent(len(design.source.rows))
        else:
            order = np.lexsort([visits.visit, visits.subject])
            gaps = visits.gap(visits.visit[order[:-1]], visits.visit[order[1:]])[np.diff(visits.subject[order]) == 0]
            shape = len(visits.labels), int(visits.positions.max()), np.sort(gaps)[(len(gaps) - 1) // 2].item()
            correlation = CORRELATIONS[kind.removesuffix("h")](*shape)
        sds = correlation.visits if kind and (kind == "us" or kind.endswith("h")) else 1
        return cls(
            design, visits, VisitCovariance(correlation, sds * (sigma is None and not design.log_sd)), sigma or 1.0
        )

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.arms * self.covariance.size + (len(self.design.log_sd.values) if self.design.log_sd else 0)

    @property
    def is_correlated(self) -> bool:
        return not isinstance(self.covariance.correlation, Uncorrelated)

    def parameters(self, held: Bools, cells: Cells | None = None) -> Parameters:
        """Only the likelihood needs the `cells`."""
        cells = Cells(*np.zeros((3, 0), int)) if cells is None else cells
        return Parameters(self.design, self.covariance, cells, self.arms, self.scale, held)

    def sd(self, stated: Stated, arm: Ints, visit: Ints, log_sd: Floats | None) -> Floats:
        """At a weight of one, (..., rows), for rows whose conditioned columns of `log_sd` are (columns, rows)."""
        if self.covariance.sds:
            return stated.sd[..., arm, visit * (self.covariance.sds > 1)]
        return self.scale * np.exp(stated.log_sd @ (np.zeros((0, len(arm))) if log_sd is None else log_sd))

    def own_sd(self, stated: Stated, rows: Ints | slice = slice(None)) -> Floats:
        visits, log_sd = self.visits, self.design.log_sd
        return self.sd(stated, visits.arm[rows], visits.visit[rows], log_sd.values[:, rows] if log_sd else None)

    def mean_variance(self, stated: Stated) -> Floats:
        """Over the rows, with their weights."""
        return self._mean_square(stated, self.design.residual.unwhiten(np.ones(len(self.visits.arm))) ** 2)

    def typical_sd(self, stated: Stated) -> Floats:
        """The root of the mean variance at weights of one."""
        return np.sqrt(self._mean_square(stated, np.ones(len(self.visits.arm))))

    def _mean_square(self, stated: Stated, weights: Floats) -> Floats:
        visits = self.visits
        if not (sds := self.covariance.sds):
            return self.own_sd(stated) ** 2 @ weights / len(weights)
        shares = np.bincount(visits.arm * sds + visits.visit * (sds > 1), weights, self.arms * sds) / len(weights)
        return (stated.sd**2 * shares.reshape(self.arms, sds)).sum((-2, -1))

    def among(self, rho: Floats, visits: Ints) -> Floats:
        """One arm's correlations among some visits, (..., T) to (..., T, T)."""
        one, other = visits[..., None], visits[..., None, :]
        cells = Cells(np.minimum(one, other), np.maximum(one, other), self.visits.gap(one, other))
        return self.covariance.correlation.at(rho, cells) + np.zeros(cells.first.shape)

    @cached_property
    def _subjects(self) -> list[tuple[int, Ints]]:
        arm = self.visits.arm
        stacks = rows_by_block(self.visits.subject, self.visits)
        return [(own, rows[arm[rows[:, 0]] == own]) for rows in stacks for own in np.unique(arm[rows[:, 0]]).tolist()]

    def blocks(self, stated: Stated) -> Iterator[tuple[Ints, Floats]]:
        """The rows of some subjects in the order of their visits, with −1 for padding, and their blocks of C."""
        for arm, rows in self._subjects:
            is_pair = (rows >= 0)[..., None] & (rows >= 0)[:, None]
            yield rows, np.where(is_pair, self.among(stated.rho[arm], self.visits.visit[rows]), np.eye(rows.shape[1]))

    def times(self, stated: Stated, columns: Floats) -> Floats:
        """R times columns of shape (rows, n)."""
        sd = self.design.residual.unwhiten(self.own_sd(stated))[:, None]
        scaled, product = sd * columns, np.zeros((len(columns) + 1, columns.shape[1]))
        for rows, block in self.blocks(stated):
            product[rows] = block @ scaled[rows]
        return sd * product[:-1]

    def root(self, stated: Stated, inverse: bool = False) -> sparse.csr_array:
        """Cholesky's root of C, or its inverse, so that a residual depends only on those of earlier visits."""
        parts = []
        for rows, block in self.blocks(stated):
            root, (later, earlier) = cholesky(block), np.tril_indices(rows.shape[1])
            entries = (lower_inverse(root) if inverse else root)[:, later, earlier], rows[:, later], rows[:, earlier]
            parts.append([own[rows[:, later] >= 0] for own in entries])
        values, *places = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_array((values, places), shape=2 * (len(self.visits.arm),))

    def at(self, stated: Stated) -> Serial:
        sd = self.design.residual.unwhiten(self.own_sd(stated))
        return Serial(sd, self.root(stated), self.root(stated, inverse=True), self.visits.subject)
