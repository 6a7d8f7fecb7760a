"""The responses of one fit or of a batch, read a chunk at a time."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxmix.data.conditioning import null_projector
from jaxmix.data.separation import is_separated, signed_rows
from jaxmix.marginalized.gee.base import EquationsModel
from jaxmix.marginalized.gee.equations import Datasets, Solution
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.batch import Failure

_VALUES_AT_ONCE = 1 << 17
_EXACT = 1e-26


class Responses(NamedTuple):
    """`y`, each of the `covariates` and `observed` have the shape (datasets, rows)."""

    model: EquationsModel
    y: Floats
    covariates: Mapping[str, NDArray[Any]] = {}
    observed: Bools | None = None

    def chunks(self, which: Ints) -> Iterator[tuple[Ints, Datasets]]:
        """Some of the datasets, in chunks that stay in the cache."""
        row, size = self.model.panel.row, max(1, _VALUES_AT_ONCE // (self.model.nobs * (len(self.model.names) + 1)))
        for first in range(0, len(which), size):
            now = which[first : first + size]
            columns, y = self.model.columns_for(self.covariates, now), self.y[now].take(row, axis=1)
            seen = None if self.observed is None else self.observed[now].take(row, axis=1)
            x = np.ascontiguousarray(columns.by_slot["mean"].mT)
            yield now, Datasets(x, columns.offset[..., 0], y if seen is None else np.where(seen, y, 0.0), seen)

    def unusable(self) -> Ints:
        """The `Failure` of each dataset whose values alone rule out a fit."""
        present, failure = True if self.observed is None else self.observed, np.zeros(len(self.y), int)
        failure[self.y.max(1, initial=-np.inf, where=present) == self.y.min(1, initial=np.inf, where=present)] = (
            Failure.NO_RESIDUAL
        )
        if self.observed is not None:
            working = self.model.equations.working
            visits = working.visits(self.observed.take(self.model.panel.row, axis=1))
            failure[((visits > 0).sum(axis=1) < 2) | (visits.max(axis=1) < 2)] = Failure.TOO_FEW_ROWS
        failure[self.model.equations.moments.impossible(self.y).any(axis=1, where=present)] = Failure.IMPOSSIBLE_VALUE
        failure[np.isinf(self.y).any(axis=1, where=present)] = Failure.NOT_FINITE
        for values in (own for own in self.covariates.values() if own.dtype.kind == "f"):
            failure[np.isinf(values).any(axis=1)] = Failure.NOT_FINITE
        return failure


def is_aliased(data: Datasets) -> Bools:
    x = data.x if data.seen is None else data.x * data.seen[:, None]
    return np.broadcast_to(null_projector(x.mT).any(axis=(1, 2)), len(data.y))


def failures(family: str, data: Datasets, solution: Solution) -> Ints:
    """Why each dataset's solution is none."""
    failure = np.where(solution.converged, Failure.NONE, Failure.NOT_CONVERGED)
    for own in np.flatnonzero(~solution.converged) if family != "gaussian" else ():
        seen = slice(None) if data.seen is None else data.seen[own]
        if is_separated(signed(family, data.x[own % len(data.x)].T[seen], data.y[own, seen])):
            failure[own] = Failure.SEPARATED
    size = np.vecdot(data.y, data.y) / data.nobs if family == "gaussian" else 1.0
    return np.where((solution.scale <= _EXACT * size) & (failure != Failure.SEPARATED), Failure.NO_RESIDUAL, failure)


def signed(family: str, x: NDArray[Any], y: Floats) -> NDArray[Any]:
    """The inequalities of separation. The mean of any count can be too high, and that of one above zero too low."""
    return signed_rows(x, y, 1 - y if family == "binary" else np.ones_like(y))
