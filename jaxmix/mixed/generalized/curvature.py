"""The Hessian of a generalized model at its optimum, in NumPy or in compiled code, with the lanes last.

It is a difference of exact gradients, so a small job compiles nothing beyond its descent.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxmix.inference.uncertainty import quadratic
from jaxmix.mixed.fitting.optimum import Optimum, Search
from jaxmix.mixed.generalized.likelihood import Structure
from jaxmix.mixed.generalized.search import Point, Prepared, Restart
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, namespace
from jaxmix.numerics.control import if_any
from jaxmix.numerics.eigen import principal_axes
from jaxmix.numerics.lanes import along_diagonal, diagonal, identity, matmul, transpose
from jaxmix.numerics.stages import stage
from jaxmix.numerics.tiles import drain

# So small a step lets the modes settle in one iteration.
_STEP = 3e-5
# The derivative in a dispersion is a difference of terms as large as the counts, and needs a longer one.
_DISPERSION_STEP = 3e-3
_LONGEST_STEP = 0.3
_LEAST_VARIANCE = 1e-15
_LEAST_EXCESS = 1e-3
_FLAT = 1e-7
_SADDLE = -1e-2
_SADDLE_IN_SD = -0.1
_NEAR_MINIMUM = 1e-3
_INVOLVED = 0.05
_VAST = 0.01 / _FLAT


class Local(NamedTuple):
    """The minimum in the parameters `x`, which are θ in `basis` and then the free ones, with rough errors, `scale`.

    `vcov` is their covariance, twice the inverse Hessian of the deviance. It is zero for those on a boundary,
    vast along a direction without curvature, and NaN at a saddle. `escape` leads away from a point that is no minimum.
    """

    basis: AnyArray
    x: AnyArray
    vcov: AnyArray
    scale: AnyArray
    deviance: AnyArray
    converged: AnyArray
    singular: AnyArray
    escape: Restart

    @classmethod
    def blank(cls, parameters: int, restart: Restart) -> "Local":
        xp, lanes, no = namespace(restart.free), len(restart.wanted), restart.wanted & False
        vcov = xp.full((parameters, parameters, lanes), np.nan, float)
        x = vcov[0]
        return cls(restart.covariance, x, vcov, x, x[0], no, no, restart._replace(wanted=no))

    def errors(self) -> tuple[Floats, Floats, Bools]:
        """A single fit's principal variances in units of `scale`, their axes, and along which of those it is flat."""
        variances, axes = np.linalg.eigh(np.nan_to_num(self.vcov) / np.outer(self.scale, self.scale))
        return variances, axes, variances > _VAST

    def variance_of(self, gradients: Floats) -> Floats:
        """A function that all but keeps its value along a flat direction takes no error from it."""
        variances, axes, flat = self.errors()
        squares = (gradients * self.scale @ axes) ** 2
        keeps = squares @ flat < 4 * _INVOLVED**2 * squares.sum(1)
        return np.where(keeps & flat.any(), squares @ (variances * ~flat), quadratic(gradients, self.vcov))


@stage
def examine(search: Search, prepared: Prepared, best: Optimum, local: Local, wanted: AnyArray, active: Any) -> Local:
    """Take the Hessian in the `active` parameters, of which the rest are padding, and with it one more Newton step."""

    def step(_: Local, constants: tuple[Prepared, Optimum], stragglers: Any) -> tuple[Local, AnyArray]:
        own = _examine(search, *constants, active)
        return own, own.converged & False

    return drain(step, local, (prepared, best), wanted, search.criterion.lanes)


def _directions(prepared: Prepared, scale: AnyArray, pinned: AnyArray) -> AnyArray:
    """Columns along which the deviance should be round, and rise by one.

    With large counts, contrasts within groups are known thousands of times better than those between them. A
    step in one coefficient would mix the two, and its truncation error would drown the weaker curvature. A
    parameter that is `pinned` to a boundary has a column to itself.
    """
    size = len(scale) - len(prepared.free)
    own, joined = scale[size:], ~pinned[size:, None] & ~pinned[size:] | (identity(len(prepared.free)) > 0)
    variances, axes = principal_axes(2 * joined * prepared.inverse_hessian / (own[:, None] * own))
    root = joined * matmul(axes * namespace(own).sqrt(variances.clip(_LEAST_VARIANCE)), transpose(axes))
    return scale[:, None] * along_diagonal([identity(size) + 0 * own[0], root])


def _at_limits(structure: Structure, prepared: Prepared, best: Optimum) -> tuple[AnyArray, AnyArray]:
    """The parameters after the mean's, with exact zeros for the roots that count as zero, and those at a limit."""
    xp, family, layout = namespace(best.free), structure.family, structure.layout
    others = layout.split(best.free)[1]
    at_zero = abs(others) < prepared.least
    if "dispersion" in layout.roots:
        # The guess can underrate what a few vast counts tell, and they show any α that adds to their variance.
        largest = {"mean": best.aux.predictor.max((0, 1)), **({"zero": -np.inf} if family.zero else {})}
        with_it, without = (
            family.variance(xp.max(structure.trials), dispersion=share * others[-1] ** 2, **largest) for share in (1, 0)
        )
        at_zero &= (layout.marking("dispersion") == 0) | ~(with_it > (1 + _LEAST_EXCESS) * without)
    at_bound = family.shape.at_bound(others) & (layout.marking("shape") > 0) if family.shape else False
    return xp.where(at_zero, 0.0, others), at_zero | at_bound


def _examine(search: Search, prepared: Prepared, best: Optimum, active: AnyArray) -> Local:
    xp, information, belongs_to = namespace(best.free), search.information, search.information.covariance.directions
    (basis, x, scale, rounding), size = Point.of(information, prepared, best), len(belongs_to)
    pinned = xp.concatenate([information.covariance.on_boundary(x), xp.zeros(best.free.shape, bool)])
    held = xp.concatenate([search.attempts.held[belongs_to, 0], np.zeros(len(best.free), bool)])
    lengths = np.full((len(x), 1), _STEP)
    if (layout := search.criterion.structure.layout).size:
        others, at_limit = _at_limits(search.criterion.structure, prepared, best)
        pinned, x = xp.concatenate([pinned[: -layout.size], at_limit]), xp.concatenate([x[: -layout.size], others])
        lengths[-1] = _DISPERSION_STEP if "dispersion" in layout.roots else _STEP
    directions, pinned = _directions(prepared, scale, pinned)[:, active], pinned[active]
    lengths = xp.maximum(lengths, xp.minimum(xp.sqrt(rounding), _LONGEST_STEP))[active]

    points = xp.concatenate([x[None], x + transpose(directions * lengths)])
    values, gradients = search.criterion.probe(prepared.statistics, basis, points, best.aux)
    finite = xp.isfinite(values.sum(0) + gradients.sum((0, 1)))
    gradients = xp.where(finite, matmul(gradients, directions), 0.0)
    gradient, hessian = gradients[0], (gradients[1:] - gradients[0]) / lengths[:, None]
    # The dispersion comes last, so the lower triangle takes its noisy derivative only once.
    hessian = xp.where(np.tri(len(hessian), dtype=bool)[:, :, None], hessian, transpose(hessian))

    inside = ~pinned[:, None] & ~pinned
    curvatures, axes = principal_axes(inside * hessian)
    # Along a flat direction, such as a ridge between two variances, the others' errors are still defined.
    inverse = inside * matmul(axes / xp.where(curvatures > _FLAT, curvatures, np.inf), transpose(axes))
    step = (inverse * gradient).sum(1)
    gain, saddle = (step * gradient).sum(0) / 2, curvatures[-1] < _SADDLE
    has_own_sd = np.concatenate([information.covariance.has_own_sd[belongs_to, 0], np.zeros(len(best.free), bool)])
    least = xp.where(xp.asarray(has_own_sd)[active, None], _SADDLE_IN_SD, _SADDLE)
    inward = pinned & ~held[active, None] & (diagonal(hessian) < least)
    curves_up = finite & ~saddle & ~inward.any(0)
    converged = curves_up & (gain < _NEAR_MINIMUM)

    def with_flat() -> AnyArray:
        """The parameters that do move along it are not known, but all but undetermined."""
        flat = inside * matmul(axes * (curvatures <= _FLAT), transpose(axes))
        involved = diagonal(flat) > _INVOLVED**2
        return inverse + flat * (involved[:, None] & involved) / _FLAT

    def leave() -> Restart:
        away = x + (directions * (inward + saddle * axes[:, -1] - xp.clip(step, -1, 1))).sum(1)
        return Restart.at(information.factor(basis, away), away[size:], finite & ~converged)

    vague = if_any(curvatures[-1] <= _FLAT, with_flat, inverse)
    vcov = xp.where(curves_up, 2 * matmul(directions, matmul(vague, transpose(directions))), np.nan)

    polished = xp.where(finite, x - converged * (directions * step).sum(1), np.nan)
    escape = if_any(finite & ~converged, leave, Restart(basis, x[size:], finite & False))
    deviance = xp.where(finite, values[0] - converged * gain, np.nan)
    return Local(basis * prepared.units, polished, vcov, scale, deviance, converged, finite & pinned.any(0), escape)
