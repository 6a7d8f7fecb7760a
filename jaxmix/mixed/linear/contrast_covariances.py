"""The covariances of contrasts in a batch of linear fits, with the slopes that Satterthwaite's method needs."""

from typing import Any

import numpy as np

from jaxmix.inference.many_tests import Covariances, Pairs
from jaxmix.mixed.fitting.optimum import Search
from jaxmix.mixed.linear.curvature import measure_curvature
from jaxmix.mixed.linear.estimator import Estimates, Estimator
from jaxmix.mixed.linear.reduction import Prepared
from jaxmix.mixed.solvers.route import Readout
from jaxmix.numerics.arrays import AnyArray, namespace, pad
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.stages import to_host
from jaxmix.numerics.tiles import map_tiles, tile_of


def _relative(search: Search, readout: Readout, prepared: Prepared, factor: AnyArray, pairs: Pairs) -> Covariances:
    """The covariances over σ²."""
    found = measure_curvature(search, readout, prepared, factor, lambda solution: pairs.of(readout.vcov(solution)))
    return Covariances(found.centre, found.tracked + found.log_dispersion[:, None] * found.centre, found.df)


def _in_tiles(search: Search, readout: Readout, datasets: Any, pairs: Pairs, count: AnyArray) -> Covariances:
    def compute(first: AnyArray, lanes: int) -> Covariances:
        prepared, factor = tile_of(datasets, first, lanes)
        return _relative(search, readout, prepared, factor, pairs)

    return map_tiles(compute, count, datasets[1].shape[-1], search.criterion.lanes)


_compiled = compiled(_in_tiles, many_small=True, one_thread=True)


def contrast_covariances(estimator: Estimator, prepared: Prepared, found: Estimates, pairs: Pairs) -> Covariances:
    """In NumPy or on the device, wherever the datasets were reduced."""
    count = len(found.sigma)
    if namespace(prepared.unit) is np:
        with np.errstate(all="ignore"):
            values, slopes, df = _relative(estimator.search, estimator.readout, prepared, found.factor, pairs)
    else:
        search, reading = estimator.placed.device
        datasets = prepared, pad(found.factor, *found.factor.shape[:-1], len(prepared.unit))
        values, slopes, df = to_host(_compiled(search, reading.readout, datasets, pairs, np.int32(count)), count)
    return Covariances(found.sigma**2 * values, found.sigma**2 * slopes, df)
