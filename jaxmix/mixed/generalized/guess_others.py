"""A guess at the parameters besides the mean's and the covariances, for any family, in pure JAX.

It takes steps of scoring, with the outer products of the rows' scores as the information (Berndt, Hall, Hall and
Hausman). The parameters are those of `Layout.logarithmic`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.links import IDENTITY
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.likelihood import Observations, Structure, own_columns, own_response
from jaxmix.mixed.generalized.modes import sum_lanes
from jaxmix.numerics.arrays import Bools
from jaxmix.numerics.control import unfused
from jaxmix.numerics.lanes import diagonal, identity, matmul, sum_products, sweep, transpose

_LONGEST_STEP, _LONGEST_IN_SHAPE = 2.0, 0.5
_CLOSE_ENOUGH = 0.3
_FAR_OFF = 0.7
_MOST_PER_ROW = 3.0
_RIDGE = 1e-6
# With this variance of its logarithm, an α or a π is hardly a standard error above zero.
_NEAR_LIMIT = 0.3


class Others(NamedTuple):
    """`vcov` is the covariance of the `values`, and the best coefficients of the mean move by `lean` times them."""

    values: Any
    vcov: Any
    lean: Any


class First(NamedTuple):
    """Where to start. η is measured from the `location` of the cutpoints, and in `unit`s of the response, if any."""

    others: Others
    location: Any
    unit: Any


def first_others(structure: Structure, data: Observations) -> First:
    family, layout, columns = structure.family, structure.layout, own_columns(structure, data)
    lanes, weight = data.y.shape[-1], (structure.weight if data.weight is None else data.weight) + 0 * data.y

    def mean(values: Array) -> Array:
        return sum_lanes(weight * values) / sum_lanes(weight)

    def projected(name: str, level: Array) -> Array:
        if name not in layout.regressions:
            return level + jnp.zeros((1, lanes))
        x, _, offset, _ = columns.parts[name]
        rows = (x * weight).reshape(len(x), -1, lanes)
        both = jnp.concatenate([x + 0 * weight, (level - offset + 0 * weight)[None]]).reshape(len(x) + 1, -1, lanes)
        products = sum_products(rows, both)
        return matmul(sweep(products[:, :-1], len(x)).inverse, products[:, -1:])[:, 0]

    values, location = [jnp.zeros((0, lanes))], 0.0
    sd = jnp.sqrt(mean((data.y - mean(data.y)) ** 2))
    if family.shape:
        shape = family.shape.start(data.y, weight)
        values, location = [shape[int(layout.has_location) :]], shape[0] * layout.has_location
    if family.zero:
        share = jnp.clip(mean(data.y == 0) * (1.0 if family.hurdle else 0.4), 0.01, 0.95)
        values.append(projected("zero", jnp.log(share / (1 - share))))
    if family.dispersion:
        alpha = family.dispersion.start(mean(data.y), sd)
        values.append(projected("dispersion", layout.power * jnp.log(alpha)))
    vcov, lean = identity(layout.size) + jnp.zeros(lanes), jnp.zeros((len(columns.x), layout.size, lanes))
    return First(Others(jnp.concatenate(values), vcov, lean), location, sd if family.link is IDENTITY else 1.0)


def improve(
    structure: Structure, data: Observations, old: Others, predictor: Array, residuals: Array, inflation: Array
) -> tuple[Others, Array | None, Array]:
    """Take a step at η. Also return the step of the mean's coefficients that goes with it, and the lanes that are far.

    The fitted η lies too close to the rows, so the variance of their working `residuals` is raised by `inflation`.
    """
    layout, columns, dispersion = (
        structure.layout.logarithmic,
        own_columns(structure, data),
        structure.family.dispersion,
    )
    weight = structure.weight if data.weight is None else data.weight
    if dispersion and dispersion.moments and layout.size == 1 and not layout.regressions:
        before = jnp.exp(layout.power * old.values[0])
        alpha, information = dispersion.moments(data.y, predictor, weight, before, inflation)
        values, vcov = layout.power * jnp.log(alpha)[None], 1 / (information * alpha**2)[None, None]
        return old._replace(values=values, vcov=vcov), None, 2 * alpha < before

    width, size, lanes = len(columns.x), layout.size, data.y.shape[-1]
    scores = _scores(structure, data, old.values, predictor - (jnp.sqrt(inflation) - 1) * residuals)
    products = sum_products(*2 * [scores.reshape(len(scores), -1, lanes)])
    gradient, products = products[-1, :-1], products[:-1, :-1]

    # The ridge serves the columns that pad X, and those along which separated rows have lost their scores.
    ridge = _RIDGE * jnp.max(diagonal(products)[:width], axis=0) + 1e-300
    swept = sweep(products + ridge * identity(width + size) * (np.arange(width + size) < width)[:, None], width)
    lean, information, of_dispersion = -swept.solution, swept.schur, layout.marking("dispersion")
    # Rows far out under too small a dispersion would overstate the information, and stall the steps.
    excess = jnp.max(diagonal(information) * of_dispersion, axis=0) / (_MOST_PER_ROW * sum_lanes(weight + 0 * data.y))
    information, roots = information / jnp.maximum(excess, 1.0), _roots_in_shape(layout)
    # A step of one `scale` changes a variance or the odds by a factor of e. The ridge keeps the errors below that.
    scale = jnp.where(roots, jnp.abs(old.values) / 2, 1.0)
    vcov = sweep(information + identity(size) / scale**2, size).inverse
    step = matmul(vcov, gradient[width:, None] + matmul(transpose(lean), gradient[:width, None]))[:, 0] / scale
    variances = diagonal(vcov) / scale**2

    # Tweedie's φ has the units of y to a power, so it must follow the step that the shape really takes.
    shapes = dict(layout.sizes).get("shape", 0) * bool(dispersion)
    if shapes:
        follows = transpose(sweep(vcov / (scale[:, None] * scale), shapes).solution)
        step = step.at[shapes:].add(-matmul(follows, step[:shapes, None])[:, 0])

    # The shape means little until the dispersion is about right.
    waits = jnp.max(jnp.abs(step) * of_dispersion, axis=0) > _FAR_OFF
    longest = jnp.where(layout.marking("shape") > 0, np.where(roots, 1.0, _LONGEST_IN_SHAPE) * ~waits, _LONGEST_STEP)
    at_limit = ((structure.layout.signs + roots) * step < 0) & (variances > _NEAR_LIMIT)
    step = jnp.where(at_limit, 0.0, jnp.clip(step, -longest, longest))
    far = jnp.any(jnp.abs(step) > _CLOSE_ENOUGH + jnp.sqrt(variances), axis=0)
    if shapes:
        step = step.at[shapes:].add(matmul(follows, step[:shapes, None])[:, 0])
    step = step * scale
    return Others(old.values + step, vcov, lean), matmul(lean, step[:, None])[:, 0], far


def _scores(structure: Structure, data: Observations, values: Array, predictor: Array) -> Array:
    """Each row's derivatives in the mean's coefficients and in the others, and then a one, times its root weight."""
    family, layout, columns = structure.family, structure.layout.logarithmic, own_columns(structure, data)
    predictors = layout.predictors(values, columns.parts)
    _, y, trials, weight, _ = own_response(structure, data, predictors)[0]
    predictors["mean"], root = predictor[: len(y)], jnp.sqrt(weight)
    if layout.members:
        predictors["zero"] += predictor[len(y) : 2 * len(y)]

    def slope(name: str, direction: Array) -> Array:
        total = jax.jvp(
            lambda own: family.total(y, trials, **predictors | {name: own}), [predictors[name]], [direction]
        )
        return root * total[1]

    directions = {
        name: layout.power * own if name == "dispersion" else jnp.ones_like(own) for name, own in predictors.items()
    }
    slopes = {name: slope(name, own)[None] for name, own in directions.items() if name != "shape"}
    if family.shape:
        axes = identity(family.shape.size)[int(layout.has_location) :] * directions["shape"]
        slopes["shape"] = jax.vmap(partial(slope, "shape"))(axes)
    slopes, x = (
        unfused(slopes),
        {name: part.x for name, part in columns.parts.items()} | {"mean": columns.x[:, : len(y)]},
    )
    by_part = [slopes[name] * x.get(name, 1.0) for name in ["mean", *layout.spans]]
    return unfused(jnp.concatenate([*by_part, (root + jnp.zeros_like(y))[None]]))


def _roots_in_shape(layout: Layout) -> Bools:
    """The shape's parameters that have a bound at zero, (others, 1)."""
    shape, marks = layout.family.shape, layout.marking("shape")
    return (marks > 0) & (shape.at_bound(0 * marks) if shape else False)
