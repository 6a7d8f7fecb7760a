"""The covariances of GEE's estimates, from the linear model that its last step fits."""

from typing import NamedTuple

import numpy as np

from jaxmix.inference.sandwich import Clusters, Sandwich
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.marginalized.gee.correlations import Independent
from jaxmix.numerics.arrays import Floats

MOST_CORRECTED = 20_000_000
"""Past so many subjects × coefficients², the tests are those of the plain sandwich."""


class Linearization(NamedTuple):
    """`rows` is V^(−1/2) [D, y − μ], of shape (datasets, columns + 1, steps)."""

    rows: Floats
    working: Independent

    @property
    def is_corrected(self) -> bool:
        return len(self.working.panel.starts) * (self.rows.shape[1] - 1) ** 2 <= MOST_CORRECTED

    def _bread_and_scores(self) -> tuple[Floats, Floats]:
        """(D' V⁻¹ D)⁻¹, and each subject's part of the equations, (datasets, subjects, columns)."""
        design = self.rows[:, :-1]
        return np.linalg.inv(regular(design @ design.mT)), self.working.by_subject(design * self.rows[:, -1:]).mT

    def _informations(self) -> Floats:
        """Each subject's D' V⁻¹ D, (datasets, subjects, columns, columns)."""
        design = self.rows[:, :-1]
        return np.stack([self.working.by_subject(design * own[:, None]).mT for own in design.swapaxes(0, 1)], axis=-1)

    def covariances(self) -> tuple[Floats, Floats]:
        """The plain sandwich, and the covariance if the working correlation is the true one."""
        bread, scores = self._bread_and_scores()
        influences = scores @ bread
        return influences.mT @ influences, bread

    def uncertainty(self, dataset: int, coef: Floats, to_coef: Floats) -> Uncertainty:
        """The default tests of one dataset."""
        own = self._replace(rows=self.rows[dataset, None])
        if not self.is_corrected:
            return Uncertainty(coef, own.covariances()[0][0], to_coef)
        bread, scores = own._bread_and_scores()
        return Sandwich(coef, bread[0], to_coef, scores[0], own._informations()[0])

    def t_tests(self, weights: Floats) -> tuple[Floats, Floats]:
        """The same for all datasets: each row's standard error and degrees of freedom, (datasets, rows)."""
        if self.is_corrected:
            clusters = Clusters.of(*self._bread_and_scores(), self._informations())
            vcov, df = clusters.vcov, clusters.df(weights)
        else:
            vcov, df = self.covariances()[0], np.full((len(self.rows), len(weights)), np.inf)
        return np.sqrt(np.maximum(np.vecdot(weights @ vcov, weights), 0.0)), df


def regular(gram: Floats) -> Floats:
    """With a ridge of the size of rounding, so that one singular dataset does not stop a batch."""
    return gram + np.eye(gram.shape[-1]) * (1e-15 * np.trace(gram, axis1=1, axis2=2)[:, None, None] + 1e-300)
