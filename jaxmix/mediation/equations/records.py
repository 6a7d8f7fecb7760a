"""The arrays that the pure functions pass each other: parameters, summaries of the data, and estimates."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import AnyArray, namespace


class Parameters(NamedTuple):
    """A model's parameters, or draws of them along leading axes.

    `coef` follows `System.column_of`. `sigma` has an entry for each response, which is 1 unless that is among
    `System.scaled`. `correlation` is a factor C of the correlation matrix CC' of the first equation's residuals, and
    `random` a factor L of the covariance LL' of the group effects. `auxiliary` holds the coefficients of the auxiliary
    equations, and then their log σ.
    """

    coef: Any
    sigma: Any
    correlation: Any
    random: Any = None
    auxiliary: Any = None

    def at(self, index: Any) -> "Parameters":
        """Index the leading axis. `at(None)` makes one draw of a set of parameters."""
        return jax.tree.map(lambda values: values[index], self)


class Sample(NamedTuple):
    """What the likelihood needs of the data. With V the matrix of all columns, `gram` is V'V.

    | Needed by | Fields |
    | A discrete response or a sandwich | `columns` (columns, rows), `weights`, and each row's `cluster` and `pattern` |
    | Random slopes | `by_group` (5, columns, groups): each group's Z'V for the columns Z of `System.random` |
    | Missing values | `pooled` (columns, columns, patterns): V'V by pattern, with zeros for what is missing, and the
        `patterns` (columns, incomplete, patterns): how the columns change with each missing variable |
    | Latent means | `gram` of the groups' means, the same `pooled` by the sizes in `patterns`, and V'V `within` groups,
        whose first entry is its degrees of freedom |
    | Latent means and missing values | `pooled` and `patterns` of the rows' gaps, the sums `by_group` (columns,
        patterns, groups), and the groups' `weights`. `gram` and `within` serve the start |

    Rows of zero weight, and groups and patterns of zeros, are padding.
    """

    gram: Any
    columns: Any = None
    weights: Any = None
    cluster: Any = None
    pattern: Any = None
    by_group: Any = None
    pooled: Any = None
    patterns: Any = None
    within: Any = None
    whole_gram: Any = None

    @property
    def means(self) -> AnyArray:
        """Of the columns, in the whole sample even where this is one of its rows."""
        gram = self.gram if self.whole_gram is None else self.whole_gram
        return gram[0] / gram[0, 0]

    def row(self, index: AnyArray) -> "Sample":
        """The sample of one of the `columns`' rows."""
        values = self.columns[:, index, None]
        own = Sample(values * values.T, values, self.weights[index, None], whole_gram=self.gram)
        if self.pattern is None:
            return own
        return own._replace(pooled=own.gram[..., None], patterns=self.patterns[..., self.pattern[index], None])


class Status(IntEnum):
    """How an estimation ended. Of several failures the one with the largest code is kept."""

    CONVERGED = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2
    UNDETERMINED = 3
    SEPARATED = 4
    COLLINEAR = 5


class Approximation(NamedTuple):
    """A normal distribution of the coordinates."""

    centre: Any
    covariance: Any


class Estimate(NamedTuple):
    """The parameters, the covariance of their `coef`, the maximum of the log-likelihood and a `Status`.

    A pooled likelihood also gives where its search began and where it ended, and with missing values the `gram` that
    the complete data are expected to have.
    """

    parameters: Parameters
    vcov: Any
    loglik: Any
    status: Any
    start: Approximation | None = None
    end: Approximation | None = None
    gram: Any = None

    def completed(self, sample: Sample) -> Sample:
        return sample if self.gram is None else sample._replace(gram=self.gram)


def coefficient_matrix(system: System, coef: AnyArray) -> AnyArray:
    """Spread the coefficients over a matrix of shape (..., responses, columns)."""
    xp = namespace(coef)
    return xp.concatenate([coef, xp.zeros((*coef.shape[:-1], 1))], axis=-1)[..., system.position]


def residual_matrix(system: System, coef: AnyArray) -> AnyArray:
    """The matrix R, of shape (..., responses, columns), that takes the columns to the residuals."""
    return np.eye(system.width)[list(system.responses)] - coefficient_matrix(system, coef)


def auxiliary_of(system: System, parameters: Parameters) -> tuple[System, Parameters]:
    """The auxiliary equations with their own parameters."""
    assert system.auxiliary is not None
    size, xp = len(system.auxiliary.column_of), namespace(parameters.auxiliary)
    coef, log_sigma = parameters.auxiliary[..., :size], parameters.auxiliary[..., size:]
    return system.auxiliary, Parameters(coef, xp.exp(log_sigma), np.ones((1, 1)))
