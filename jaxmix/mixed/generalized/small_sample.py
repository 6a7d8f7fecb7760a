"""Adjusting the covariance of generalized fits for few clusters, where they were made: in NumPy or in compiled code."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmix.inference.small_sample import Adjustment
from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.design.joint import JointDesign
from jaxmix.mixed.generalized.curvature import Local
from jaxmix.mixed.generalized.estimator import Estimator
from jaxmix.mixed.generalized.likelihood import Structure, own_columns
from jaxmix.mixed.generalized.readout import State
from jaxmix.mixed.generalized.search import response_at
from jaxmix.mixed.generalized.working_model import WorkingModel
from jaxmix.numerics.arrays import AnyArray, namespace, pad
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.lanes import matmul
from jaxmix.numerics.packing import Packed
from jaxmix.numerics.stages import Placed, to_host
from jaxmix.numerics.tiles import map_tiles, take_lanes, tile_of

_VALUES_AT_ONCE = 1 << 18


class _Shared(NamedTuple):
    """`places` are those of the rows in the tiles, and `effects` those of the mean's among the joint `covariance`."""

    working: WorkingModel
    places: AnyArray
    effects: AnyArray
    covariance: BlockDiagonal


class _Fits(NamedTuple):
    """`vcov` is that of the coefficients of the search's X."""

    statistics: Packed
    free: AnyArray
    predictor: AnyArray
    basis: AnyArray
    theta: AnyArray
    vcov: AnyArray


class Adjuster:
    """The parameters in `span` are the coefficients of the working model. They include an ordinal one's location."""

    def __init__(self, model: Any, estimator: Estimator, working: WorkingModel, lanes: int) -> None:
        joint, size = model.joint, model.design.covariance.size
        effects = joint.places[:size] if isinstance(joint, JointDesign) else np.arange(size)
        self._shared = Placed(_Shared(working, estimator.tiling.places, effects, joint.covariance))
        self._estimator, self._lanes = estimator, lanes
        self.span = slice(joint.covariance_parameters, estimator.coef_span.stop)

    @classmethod
    def of(cls, model: Any, estimator: Estimator, batch: bool) -> Self | None:
        """None where no variance bears on any coefficient's test."""
        working = WorkingModel.of(model.design, bool(model.family.dispersion))
        if working is None or estimator.coef_span.stop == model.joint.covariance_parameters:
            return None
        lanes = max(estimator.lanes, _VALUES_AT_ONCE // working.values_per_dataset) if batch else 1
        return cls(model, estimator, working, lanes)

    def of_coefficients(self, state: State, count: int) -> Adjustment:
        """For the first `count` datasets of a chunk."""
        found = self.adjust(state.prepared.statistics, state.best.aux.predictor, state.local, count)
        own = slice(self._estimator.coef_span.start - self.span.start, None)
        return Adjustment(found.vcov[own, own], found.slopes[:, own, own], found.bias)

    def adjust(self, statistics: Packed, predictor: AnyArray, local: Local, count: int) -> Adjustment:
        structure, span = self._estimator.structure, self.span
        fits = _Fits(statistics, local.x[span.start :], predictor, local.basis, local.x, local.vcov[span, span])
        if namespace(local.x) is not np:
            found = _compiled_tiles(structure, self._shared.device, fits, np.int32(count), self._estimator.lanes)
            return to_host(found, count)

        def compute(first: int, lanes: int) -> Adjustment:
            own = take_lanes(fits, slice(first, first + lanes))
            padded = jax.tree.map(lambda leaf: pad(leaf, *leaf.shape[:-1], self._lanes), own[:3])
            return _adjust(self._shared.host, own, to_host(rows_at_modes(structure, *padded), lanes))

        with single_threaded_blas():
            return map_tiles(compute, count, count, self._lanes)


@compiled
def rows_at_modes(structure: Structure, statistics: Packed, free: AnyArray, predictor: AnyArray) -> Any:
    """X, each grouping's Z, and each row's score and curvature in η. `in_order` takes them out of their tiles."""
    data = statistics.unpack()[0]
    columns, response = own_columns(structure, data), response_at(structure, data, free)
    score, curvature = response.derivatives(predictor)
    if response.is_stacked:
        curvature = response.of_rows(curvature) + response.of_rows(curvature[::-1])[::-1]
    return columns.x, columns.values, (score, curvature)


def in_order(tiled: AnyArray, places: AnyArray) -> AnyArray:
    """(..., depth, tiles, lanes) to (rows, ..., lanes)."""
    flat = tiled.reshape(*tiled.shape[:-3], -1, tiled.shape[-1])
    return namespace(flat).moveaxis(flat, -2, 0)[places]


def _adjust(shared: _Shared, fits: _Fits, rows: Any) -> Adjustment:
    x, values, derivatives = jax.tree.map(lambda tiled: in_order(tiled, shared.places), rows)
    values = [own[:, : covariance.size] for own, covariance in zip(values, shared.working.covariances, strict=False)]
    factor = matmul(fits.basis, shared.covariance.root(fits.theta))[shared.effects][:, shared.effects]
    return shared.working.adjust(fits.vcov, x[:, : len(fits.vcov)], values, factor, derivatives)


def _adjust_tiles(structure: Structure, shared: _Shared, fits: _Fits, count: AnyArray, lanes: int) -> Adjustment:
    def compute(first: AnyArray, lanes: int) -> Adjustment:
        own = tile_of(fits, first, lanes)
        return _adjust(shared, own, rows_at_modes(structure, *own[:3]))

    return map_tiles(compute, count, fits.free.shape[-1], lanes)


_compiled_tiles = compiled(_adjust_tiles, static=["lanes"], many_small=True, one_thread=True)
