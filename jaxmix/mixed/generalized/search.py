"""The stages that find the maximum of a generalized model: its start, further starts, and the quadrature rule.

Each is one function of NumPy or JAX arrays with the lanes last. The free parameters are those of the `Layout`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.covariance.structures import Spectrum
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.fitting.optimum import Optimum, Search, Start
from jaxmix.mixed.generalized.guess import Guess
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.likelihood import Columns, Observations, Structure, deviance_at, own_columns, own_response
from jaxmix.mixed.generalized.preparation import Arranged
from jaxmix.mixed.generalized.rows import Response
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import select
from jaxmix.numerics.lanes import diagonal, matmul, transpose
from jaxmix.numerics.packing import Packed, pack
from jaxmix.numerics.stages import stage
from jaxmix.results.batch import Failure

TOLERANCE = 1e-7

_ROUNDING = 1e-15
# A √α this many times the least that counts is about three standard errors from zero in α.
_WEAK_DISPERSION = 45.0
_LARGEST_START = 10.0


class Aux(NamedTuple):
    """The η̂ from which the next modes start, and each lane's `rung` on the ladder of quadrature rules."""

    predictor: AnyArray
    rung: AnyArray


class Prepared(NamedTuple):
    """The search sees Λ in units of `unit`, the error of one row's working response, as a linear model's is in σ.

    `units` are the same for each row of Λ, where they differ. `free` is the guess at the free parameters. A square
    root among those after the mean's counts as zero below its `least`. `doubtful` is false where the guess proves that
    the data are not separated.
    """

    statistics: Packed
    unit: AnyArray
    units: AnyArray
    free: AnyArray
    inverse_hessian: AnyArray
    least: AnyArray
    nobs: AnyArray
    failure: AnyArray
    doubtful: AnyArray


class Restart(NamedTuple):
    """Where to search from, in the lanes that are `wanted`."""

    covariance: AnyArray
    free: AnyArray
    wanted: AnyArray

    @classmethod
    def at(cls, factor: AnyArray, free: AnyArray, wanted: AnyArray) -> "Restart":
        return cls(matmul(factor, transpose(factor)), free, wanted)


@jax.custom_vjp
def _fixed_part(columns: Columns, coef: Array) -> Array:
    """For columns that all lanes share. Autodiff would form the gradient as r'X, and XLA transpose all of r for it."""
    return columns.fixed_part(coef)


_fixed_part.defvjp(
    lambda columns, coef: (columns.fixed_part(coef), columns.x[..., 0]), lambda x, r: (None, jnp.tensordot(x, r, 2))
)


def criterion(
    factors: list[Array], free: Array, structure: Structure, statistics: tuple[Observations, Array], aux: Aux
) -> tuple[Array, Aux]:
    (data, units), layout = statistics, structure.layout
    columns, (coef, others) = own_columns(structure, data), layout.split(free)
    mean = columns._replace(values=(), parts={})
    fixed = _fixed_part(mean, coef) if mean.x.shape[-1] == 1 else mean.fixed_part(coef)
    structure = structure._replace(rule=structure.rule and structure.rule._replace(rung=aux.rung))
    each = jnp.split(units, np.cumsum([len(own) for own in factors[:-1]])) if units.ndim > 1 else [units] * len(factors)
    factors, data = [unit * own for unit, own in zip(each, factors, strict=True)], data._replace(start=aux.predictor)
    value, predictor = deviance_at(factors, fixed, layout.predictors(others, columns.parts), structure, data)
    return value, Aux(predictor, aux.rung)


def response_at(structure: Structure, data: Observations, free: Array) -> Response:
    """The rows' log-likelihood as a function of η alone."""
    layout = structure.layout
    return own_response(structure, data, layout.predictors(layout.split(free)[1], own_columns(structure, data).parts))[
        0
    ]


def statistics_of(data: Observations, unit: AnyArray) -> Packed:
    return pack((data._replace(start=None), unit))


def begin(layout: Layout, arranged: Arranged, guess: Guess) -> tuple[Prepared, Optimum, Restart]:
    """The guess as a start, and as the best point so far."""
    xp, free, inverse, least = namespace(guess.coef), guess.coef, guess.vcov / 2, None
    if layout.size:
        free, inverse, least = _with_others(layout, guess)
    finite, unflawed = xp.isfinite(inverse.sum((0, 1)) + guess.variances.sum(0)), arranged.failure == Failure.NONE.value
    unit, *in_zero = xp.where(finite, guess.curvature, 1.0) ** -0.5
    by_effect = xp.where(np.array(layout.in_zero)[:, None], in_zero[0], unit) if in_zero else unit
    units, failure = by_effect[:, None] if in_zero else unit, arranged.failure
    failure = xp.where(unflawed & ~finite, np.int32(Failure.NOT_FINITE), failure)
    statistics, doubtful = statistics_of(arranged.data, units), guess.doubtful & unflawed & ~arranged.overlaps
    prepared = Prepared(statistics, unit, units, free, inverse, least, arranged.nobs, failure, doubtful)

    axes, no = np.eye(len(guess.variances))[:, :, None] * xp.ones_like(unit), finite & False
    variances, aux = xp.where(finite, guess.variances / by_effect**2, 1.0), Aux(guess.predictor, xp.zeros_like(failure))
    best = Optimum(Spectrum(variances, axes), free, xp.full_like(unit, np.inf), aux, no, 0 * variances, no)
    return prepared, best, Restart(variances * axes, free, unflawed & finite)


def _with_others(layout: Layout, guess: Guess) -> tuple[AnyArray, AnyArray, AnyArray]:
    """All the free parameters, the deviance's inverse Hessian in them, and the least roots that count."""
    xp, (logarithms, vcov, lean) = namespace(guess.coef), guess.others
    others, is_root = layout.to_roots(logarithms), layout.signs != 0
    slope, leaning = xp.where(is_root, layout.signs * others / 2, 1.0), matmul(lean, vcov)
    upper = xp.concatenate([guess.vcov + matmul(leaning, transpose(lean)), leaning * slope], axis=1)
    lower = xp.concatenate([transpose(leaning * slope), slope[:, None] * vcov * slope], axis=1)
    least = is_root * others * (20 * TOLERANCE * diagonal(vcov)) ** 0.25
    return xp.concatenate([guess.coef, others]), xp.concatenate([upper, lower]) / 2, least


@stage
def minimize(search: Search, prepared: Prepared, best: Optimum, restart: Restart, must_gain: AnyArray) -> Optimum:
    """Replace the best point by the end of a search: always or, with `must_gain`, where that is better."""
    start = Start(restart.covariance, best.aux, restart.free, prepared.inverse_hessian)
    found = search.run(prepared.statistics, start, restart.wanted)
    to_beat = namespace(best.deviance).where(must_gain, best.deviance - search.tolerance, np.inf)
    return select(found.deviance < to_beat, found, best)


@stage
def contained_starts(row_effects: AnyArray, prepared: Prepared, best: Optimum, searched: AnyArray) -> list[Restart]:
    """Starts in the model without a dispersion, and in that without its `row_effects`, the effects of small groups.

    The two explain the same variance, each at an optimum of its own. Zero is a stationary point, at which a search
    stays until `curvature.examine` finds that it is no minimum.
    """
    xp, covariance, alpha = namespace(best.free), matmul(best.factor, transpose(best.factor)), best.free[-1] ** 2
    weak = abs(best.free[-1]) < _WEAK_DISPERSION * prepared.least[-1]
    wanted, among = (weak | row_effects.any()) & searched & (best.deviance < np.inf), row_effects[:, None]
    rest = xp.maximum(alpha + (diagonal(covariance) * among).sum(0), prepared.free[-1] ** 2)
    starts = [
        (covariance + xp.log1p(alpha) * xp.diag(row_effects)[:, :, None], 0 * alpha),
        (covariance * ~(among[:, None] | among), xp.sqrt(xp.minimum(rest, _LARGEST_START))),
    ]
    return [Restart(own, xp.concatenate([best.free[:-1], root[None]]), wanted) for own, root in starts]


class Point(NamedTuple):
    """The best point as parameters `x`, θ in `basis` and then the free ones, with rough standard errors, `scale`.

    `rounding` is the error of the deviance there. It matters with vast counts.
    """

    basis: AnyArray
    x: AnyArray
    scale: AnyArray
    rounding: AnyArray

    @classmethod
    def of(cls, information: Information, prepared: Prepared, best: Optimum) -> "Point":
        xp, variances = namespace(best.free), best.variances
        chart = information.chart(Spectrum(variances, best.spectrum.axes))
        inverse = xp.concatenate([1 / chart.curvature, diagonal(prepared.inverse_hessian)])
        # Between confounded effects, the determinant is a small difference of the rows' whole curvature.
        cancelled = (variances * information.groups / information.noise).sum(0) * (len(variances) > 1)
        rounding = _ROUNDING * xp.where(best.deviance < np.inf, abs(best.deviance) + cancelled, 0.0)
        return cls(chart.basis, xp.concatenate([chart.theta, best.free]), xp.sqrt(2 * inverse), rounding)
