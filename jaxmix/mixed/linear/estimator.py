"""Datasets to estimates of a linear mixed model, in stages: reduce, search, read out.

Each stage is one function of NumPy or JAX arrays. A small job runs them in NumPy around one compiled descent. A large
one compiles each, and its arrays stay on the device from the first stage to the last.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmix.mixed import likelihood
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.design.parameters import deviations_and_correlations, to_user_units
from jaxmix.mixed.fitting.average_information import AverageInformation
from jaxmix.mixed.fitting.criterion import Criterion
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.fitting.optimum import Optimum, Search, Start
from jaxmix.mixed.likelihood import Solution, Strata
from jaxmix.mixed.linear.curvature import coefficient_df
from jaxmix.mixed.linear.reduction import Prepared
from jaxmix.mixed.solvers.route import Readout, Route
from jaxmix.mixed.solvers.sparse import SparseStructure
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, namespace, pad
from jaxmix.numerics.batching import widened
from jaxmix.numerics.blas import blas_for
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.control import if_any
from jaxmix.numerics.lanes import matmul
from jaxmix.numerics.packing import Packed, pack
from jaxmix.numerics.stages import Placed, place_unless_small, to_host
from jaxmix.numerics.tiles import map_tiles, tile_of
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Source, Tile

# The tolerance is in deviance. Per group, it leaves a standard deviation a relative error of at most 3e-5, and ten
# times less on strata, where evaluations cost little. Per row, it stays above the deviance's rounding error.
_TOLERANCE_PER_GROUP = 2e-9
_TOLERANCE_PER_ROW = 1e-11
_LOOSEST_TOLERANCE = 1e-6
_LEAST_RESIDUAL_SHARE = 1e-13
_VALUES_PER_TILE = 1 << 15


class Estimates(NamedTuple):
    """Arrays with the datasets last, and NaN where a dataset could not be fitted.

    `factor` is a square root of the conditioned covariances over σ². `deviations` and `correlations` are those of the
    random effects in the user's units.
    """

    coef: AnyArray
    se: AnyArray
    sigma: AnyArray
    factor: AnyArray
    deviations: AnyArray
    correlations: AnyArray
    loglik: AnyArray
    nobs: AnyArray
    singular: AnyArray
    sigma_at_zero: AnyArray
    failure: AnyArray
    fingerprint: AnyArray

    @property
    def converged(self) -> Bools:
        return self.failure == Failure.NONE.value


class _Reading(NamedTuple):
    """A fit whose penalized sum of squares is below `least_rss` a row has only rounding error left."""

    readout: Readout
    to_user: AnyArray
    least_rss: AnyArray
    information: Information


def _deviance(factors: list[Any], free: Any, structure: Any, statistics: Any, aux: Any) -> tuple[Any, Solution]:
    """The coefficients are profiled out, so there are no parameters besides the covariances'."""
    return likelihood.deviance(factors, structure, statistics)


def coordinates(readout: Readout, prepared: Prepared, solution: Solution) -> AnyArray:
    """The coefficients on the orthonormal basis of X, (columns, datasets)."""
    return prepared.least_squares + prepared.unit * readout.shift(solution)


def _reduce(reduction: Callable[[Tile], Prepared], source: Source, count: AnyArray, size: int, lanes: int) -> Prepared:
    return map_tiles(lambda first, lanes: reduction(source.tile(first, lanes)), count, size, lanes)


def _search(search: Search, readout: Readout, prepared: Prepared, count: AnyArray) -> Optimum:
    return search.run(prepared.statistics, Start(prepared.guess, readout.blank(prepared.unit)), count)


def _read(reading: _Reading, prepared: Prepared, best: Optimum) -> Estimates:
    xp, readout = namespace(prepared.unit), reading.readout
    factor = reading.information.root_in_structure(best.spectrum._replace(variances=best.variances))
    failure, unit = prepared.failure, prepared.unit
    fitted = (best.deviance < np.inf) & (best.aux.rss >= reading.least_rss * prepared.nobs)

    def with_failures() -> tuple[AnyArray, AnyArray]:
        own = xp.where(best.converged, Failure.NONE.value, Failure.NOT_CONVERGED.value)
        own = xp.where(
            fitted, own, xp.where(best.deviance < np.inf, Failure.NO_RESIDUAL.value, Failure.NOT_FINITE.value)
        )
        return xp.where(failure == Failure.NONE.value, own, failure), xp.where(fitted, unit, np.nan)

    failure, unit = if_any(~(fitted & best.converged), with_failures, (failure, unit))
    fingerprint, prepared = None if reading.to_user is None else prepared.fingerprint, prepared._replace(unit=unit)
    sigma = prepared.sigma(best.aux)
    components = None, None
    if reading.to_user is not None:
        components = deviations_and_correlations(matmul(reading.to_user, factor * sigma))
    return Estimates(
        readout.to_coef.dot(coordinates(readout, prepared, best.aux)),
        sigma * xp.sqrt(readout.variances(best.aux)),
        sigma,
        factor,
        *components,
        prepared.loglik(best.deviance),
        prepared.nobs,
        best.singular & fitted,
        best.sigma_at_zero,
        failure,
        fingerprint,
    )


def _satterthwaite(search: Search, readout: Readout, prepared: Prepared, found: Packed, count: AnyArray) -> AnyArray:
    def compute(first: AnyArray, lanes: int) -> AnyArray:
        own, (factor, variances) = tile_of((prepared, found.unpack()), first, lanes)
        return coefficient_df(search, readout, own, factor, variances)

    return map_tiles(compute, count, len(prepared.unit), search.criterion.lanes)


@compiled
def _with_slopes(
    criterion: Criterion, readout: Readout, prepared: Prepared, basis: AnyArray, theta: AnyArray, contrast: AnyArray
) -> tuple[AnyArray, tuple[AnyArray, Solution]]:
    def at(theta: AnyArray) -> tuple[AnyArray, tuple[AnyArray, Solution]]:
        deviance, solution = criterion.objective(prepared.statistics, basis)(theta, readout.blank(theta))
        estimate = contrast @ coordinates(readout, prepared, solution)
        variance = jnp.einsum("i,ijl,j->l", contrast, readout.vcov(solution), contrast)
        return jnp.concatenate([deviance, prepared.sigma(solution), estimate, variance]), (deviance, solution)

    values, pull_back, found = jax.vjp(at, theta, has_aux=True)

    def add_slope(index: AnyArray, slopes: AnyArray) -> AnyArray:
        return slopes.at[index].set(pull_back(jnp.eye(len(values))[index])[0])

    # A contrast of zeros spares the passes for its two slopes.
    return jax.lax.fori_loop(0, 2 + 2 * contrast.any(), add_slope, jnp.zeros((len(values), *theta.shape))), found


_compiled_reduce = compiled(_reduce, static=["size", "lanes"], many_small=True, one_thread=True)
_compiled_search = compiled(_search, many_small=True, one_thread=True)
_compiled_read = compiled(lambda *arguments: pack(_read(*arguments)), many_small=True, one_thread=True)
_compiled_satterthwaite = compiled(_satterthwaite, many_small=True, one_thread=True)


class Estimator:
    """A route with its search, sized for one dataset at a time or, with `batch`, for many. `held` effects stay zero."""

    def __init__(self, nesting: Nesting, route: Route, reml: bool, held: Bools, batch: bool) -> None:
        self.design, self.route, self.readout = nesting.design, route, route.readout
        self.rows, structure, information = len(self.design.source.rows), route.structure(reml), Information.of(nesting)
        self._widening = widened(1)
        self.lanes = route.lanes * self._widening if batch and route.lanes > 1 else 1
        on_strata = isinstance(structure, Strata)
        tolerance = _TOLERANCE_PER_GROUP * information.groups.min() * (0.01 if on_strata else 1)
        tolerance = min(max(tolerance, _TOLERANCE_PER_ROW * self.rows), _LOOSEST_TOLERANCE)
        self._bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(structure))
        structure = place_unless_small(structure, batch)
        self.on_host = isinstance(structure, SparseStructure)
        criterion = (AverageInformation if self.on_host else Criterion)(
            structure, _deviance, information.covariance, self.lanes
        )
        effects = sum(grouping.size for grouping in self.design.groupings) + len(self.design.names)
        self.varies = isinstance(structure, likelihood.VaryingStructure)
        self.varies |= self.on_host and structure.shared is None
        may_saturate = (effects >= self.rows or self.varies) and self.design.source.sigma is None
        is_kinship = self.design.has_related and len(held) == 1 and not self.on_host
        self.search = Search.plan(
            criterion,
            information,
            tolerance,
            held,
            multimodal=not on_strata,
            may_saturate=may_saturate,
            is_kinship=is_kinship,
        )
        if self.design.has_related and not reml:
            # A centred kinship and the intercept together can fit every row.
            self.search = self.search.avoiding_pole()
        # Elimination subtracts from a sum of squares of one a row, so a far smaller remainder is only rounding.
        least_rss = np.float64(0.0 if on_strata else _LEAST_RESIDUAL_SHARE)
        self._reading = _Reading(self.readout, to_user_units(self.design) if batch else None, least_rss, information)

    @cached_property
    def placed(self) -> Placed[tuple[Search, _Reading]]:
        return Placed((self.search, self._reading))

    def prepare(self, reduction: Placed[Any], source: Source, size: int | None = None) -> Prepared:
        """Reduce the datasets in NumPy or, padded to `size`, on the device."""
        count, lanes = source.count, 1 << max(_VALUES_PER_TILE * self._widening // self.rows, 1).bit_length() - 1
        if size is None:
            with np.errstate(all="ignore"), blas_for(self.design.basis.q.size):
                return _reduce(reduction.host, source, count, count, max(2 * lanes, min(16, self.lanes)))
        lanes = min(max(lanes, min(8, self.lanes)), 256 * self._widening, size)
        return _compiled_reduce(reduction.device, source.on_device(size), np.int32(count), size=size, lanes=lanes)

    def fit(self, prepared: Prepared, count: int) -> tuple[Estimates, Solution]:
        """Search the first `count` datasets. The estimates are NumPy arrays wherever the work is done."""
        if namespace(prepared.unit) is np:
            with np.errstate(all="ignore"), blas_for(self._bytes // 8 if self.lanes == 1 else 0):
                best = _search(self.search, self.readout, prepared, count)
                estimates = _read(self._reading, prepared, best)
        else:
            search, reading = self.placed.device
            best = _compiled_search(search, reading.readout, prepared, np.int32(count))
            estimates = to_host(_compiled_read(reading, prepared, best), count).unpack()
        (unconverged,) = (estimates.failure == Failure.NOT_CONVERGED.value).nonzero()
        if len(unconverged):
            prepared, best = to_host((prepared, best), count)
            with np.errstate(all="ignore"):
                best = self.search.second_try(best, prepared.statistics, Start(None, best.aux), unconverged)
                estimates = _read(self._reading, prepared, best)
        return estimates, best.aux

    def satterthwaite(self, prepared: Prepared, found: Estimates) -> Floats:
        """The degrees of freedom of the coefficients, (columns, datasets)."""
        count, variances = len(found.sigma), (found.se / found.sigma) ** 2
        if namespace(prepared.unit) is np:
            with np.errstate(all="ignore"):
                return coefficient_df(self.search, self.readout, prepared, found.factor, variances)
        (search, reading), given = self.placed.device, pack((found.factor, variances))
        padded = Packed(pad(given.matrix, len(given.matrix), len(prepared.unit)), given.layout)
        return to_host(_compiled_satterthwaite(search, reading.readout, prepared, padded, np.int32(count)), count)

    def evaluate(self, prepared: Prepared, basis: Floats, theta: Floats) -> tuple[Floats, Floats, Solution]:
        """One dataset's deviance, gradient and solution at several points, whose bases and θ have the points last."""
        statistics = prepared.statistics.take(np.zeros(theta.shape[1], int))
        return self.search.criterion.evaluate(statistics, basis, theta, self.readout.blank(theta))

    def evaluate_with_slopes(
        self, prepared: Prepared, basis: Floats, theta: Floats, contrast: Floats
    ) -> tuple[Floats, Floats, Solution]:
        """`evaluate` at one point. After the deviance's gradient come those of σ, of a contrast on the orthonormal
        basis of X, and of its variance over σ²."""
        found = _with_slopes(self.search.criterion, self.readout, prepared, basis, theta, contrast)
        slopes, (deviance, solution) = jax.tree.map(np.asarray, found)
        return deviance, slopes, solution
