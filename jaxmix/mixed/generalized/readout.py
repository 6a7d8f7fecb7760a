"""What the stages know of each dataset of a generalized mixed model, and the estimates that are read from it."""

from typing import NamedTuple

import numpy as np

from jaxmix.mixed.design.parameters import deviations_and_correlations
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.fitting.optimum import Optimum
from jaxmix.mixed.generalized.accuracy.choice import Choice
from jaxmix.mixed.generalized.curvature import Local
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.search import Prepared
from jaxmix.numerics.arrays import AnyArray, Bools, namespace
from jaxmix.numerics.lanes import diagonal, matmul
from jaxmix.numerics.packing import Packed, pack
from jaxmix.numerics.stages import stage
from jaxmix.results.batch import Failure

# The standard error, on a logarithmic scale, of a coefficient that has no finite estimate.
_RUN_AWAY = 50.0


class State(NamedTuple):
    """What is known of each dataset. `change` is what the next finer rule adds to its deviance."""

    prepared: Prepared
    best: Optimum
    local: Local
    change: AnyArray
    choice: Choice


class Estimates(NamedTuple):
    """Arrays with the datasets last, and NaN where a dataset could not be fitted.

    `deviations` and `correlations` are those of the random effects in the user's units. `integration_error` is what a
    finer rule than the `rung` of the `method` changed, plus the estimated error of the method itself.
    The mean's effects come before the zero part's. `vcov` is the covariance of the `free` parameters of the `Layout`.
    `at_limit` marks those after the mean's that are on a boundary, or on their way to one.
    """

    coef: AnyArray
    se: AnyArray
    vcov: AnyArray
    deviations: AnyArray
    correlations: AnyArray
    free: AnyArray
    at_limit: AnyArray
    loglik: AnyArray
    nobs: AnyArray
    singular: AnyArray
    method: AnyArray
    rung: AnyArray
    integration_error: AnyArray
    failure: AnyArray

    @property
    def converged(self) -> Bools:
        return self.failure == Failure.NONE.value

    @property
    def is_flat(self) -> Bools:
        """Which searches failed, or ended with a parameter that has no finite estimate."""
        failed = np.isin(self.failure, [Failure.NOT_CONVERGED, Failure.NOT_FINITE])
        return failed | (diagonal(self.vcov).max(0) > _RUN_AWAY**2)

    def failed(self, lanes: Bools, failure: Failure) -> "Estimates":
        """Take back some of these NumPy arrays' fits."""
        blanks = {np.dtype(float): np.nan, np.dtype(bool): False}
        rest = Estimates._make(np.where(lanes, blanks[own.dtype], own) if own.dtype in blanks else own for own in self)
        return rest._replace(failure=np.where(lanes, np.int32(failure), self.failure))


class Readout(NamedTuple):
    """`to_coef` and `to_user` are those of the `Conversion`. Each method of integration has its `largest_errors`."""

    information: Information
    layout: Layout
    to_coef: AnyArray
    to_user: AnyArray
    largest_errors: AnyArray


def _at_limit(layout: Layout, variances: AnyArray) -> AnyArray:
    """A parameter on a boundary has no variance. A regression has no such point, and runs on until it is flat."""
    dispersion = layout.family.dispersion
    may_run = layout.marking("zero", *["dispersion"] * bool(dispersion and dispersion.limit)) * (layout.signs == 0)
    return (variances == 0) | (may_run * variances > _RUN_AWAY**2)


@stage
def read(readout: Readout, state: State) -> Packed:
    xp, information, layout, local = namespace(state.change), readout.information, readout.layout, state.local
    first, error, to_coef = len(information.covariance.directions), abs(state.change) / 2, readout.to_coef[:, :, None]
    span = slice(first + layout.has_location, first + layout.has_location + len(to_coef))
    at_limit = local.converged & _at_limit(layout, layout.split(diagonal(local.vcov))[1])
    is_exact = (error < readout.largest_errors[state.choice.method]) & ~state.choice.fell_back
    failure = xp.where(local.converged & is_exact, 0, Failure.NOT_CONVERGED.value)
    failure = xp.where(xp.isfinite(local.deviance), failure, Failure.NOT_FINITE.value)
    estimates = Estimates(
        (to_coef * local.x[span]).sum(1),
        xp.sqrt((matmul(to_coef, local.vcov[span, span]) * to_coef).sum(1)),
        local.vcov[first:, first:],
        *deviations_and_correlations(matmul(readout.to_user, information.factor(local.basis, local.x))),
        local.x[first:],
        at_limit,
        -(local.deviance + state.change) / 2,
        state.prepared.nobs,
        local.singular | at_limit.any(0),
        state.choice.method,
        state.best.aux.rung,
        error + state.choice.error,
        xp.where(state.prepared.failure == Failure.NONE.value, failure, state.prepared.failure),
    )
    return pack(estimates)
