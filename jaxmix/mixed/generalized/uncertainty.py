"""What the tests of one generalized fit can rest on. Each kind covers all the parameters of `fit.local`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.errors import ModelError
from jaxmix.inference.sandwich import Sandwich
from jaxmix.inference.small_sample import Adjustment, SmallSample, both_sides, is_small_sample
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.mixed.base.clusters import cluster_codes
from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.design.matrices import effects_matrix
from jaxmix.mixed.elimination.effects import identities
from jaxmix.mixed.generalized.integration.integral import fix_axes
from jaxmix.mixed.generalized.likelihood import Observations, Structure, deviance_at
from jaxmix.mixed.generalized.modes import load
from jaxmix.mixed.generalized.search import statistics_of
from jaxmix.mixed.generalized.small_sample import Adjuster, in_order
from jaxmix.mixed.generalized.working_model import WorkingModel
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.lanes import matmul
from jaxmix.results.datasets import Tile


def asymptotic(fit: Any) -> Uncertainty:
    estimator = fit.model.estimator
    to_coef = estimator.to_coef @ np.eye(len(fit.local.x))[estimator.coef_span]
    return Uncertainty(fit.coef.to_numpy(), fit.local.vcov, to_coef)


@np.errstate(all="ignore")
def small_sample(fit: Any, predictor: Floats) -> Uncertainty:
    """`predictor` is η̂ in tiles."""
    plain, local = asymptotic(fit), jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], fit.local)
    adjuster, (in_zero, zero_rows) = Adjuster.of(fit.model, fit.model.estimator, False), _in_zero_part(fit, local.vcov)
    if not adjuster and not in_zero:
        return plain
    rows = np.eye(len(local.x))[adjuster.span if adjuster else fit.model.estimator.coef_span]
    if adjuster:
        found = adjuster.adjust(statistics_of(_observations(fit), np.ones(1)), predictor, local, 1)
    else:
        # Without random terms of its own, the mean keeps the plain tests that it has in a batch.
        vcov = both_sides(rows[..., None], local.vcov)
        found = Adjustment(vcov, 0 * vcov[None], np.zeros((1, 1)))
    if in_zero:
        has_coefficients, rows = len(rows) > 0, np.concatenate([rows, zero_rows])
        found = found.beside(in_zero, both_sides(rows[..., None], local.vcov)) if has_coefficients else in_zero
    return SmallSample(plain.coef, plain.vcov, plain.to_coef, found.widened(local.vcov, rows))


def _in_zero_part(fit: Any, vcov: Floats) -> tuple[Adjustment | None, Floats]:
    """What the zero part's own random terms ask of its coefficients, and the rows that pick those from all."""
    every, part, layout = np.eye(len(vcov)), fit.model.parts.get("zero"), fit.model.estimator.conversion.layout
    if not (part and part.groupings) or "zero" in fit.boundaries or not (working := WorkingModel.of(part, False)):
        return None, every[:0]
    rows, x = layout.split(every)[1][layout.spans["zero"]], np.sqrt(fit.nobs) * part.basis.q[..., None]
    values = [grouping.values.T[..., None] for grouping in part.groupings]
    derivatives = [own[1][:, None] for own in fit.row_derivatives("mean", 0.0)]
    found = working.adjust(both_sides(rows[..., None], vcov), x, values, fit.values.zero_factor[..., None], derivatives)
    return (found, rows) if all(np.isfinite(own).all() for own in found) else (None, every[:0])


def robust(fit: Any, predictor: Floats, cluster: Any, df: str | None) -> Uncertainty:
    """The sandwich of the clusters' scores in all the parameters: corrected or, with `df="asymptotic"`, plain."""
    estimator, joint, local, plain = fit.model.estimator, fit.model.joint, fit.local, asymptotic(fit)
    is_corrected, (method, rung) = is_small_sample(df), fit.integration.place
    if joint.has_related:
        raise ModelError(
            "Levels that are related by known= are not independent, so they give no cluster-robust errors."
        )
    codes = cluster_codes(joint, {grouping.name: grouping.codes for grouping in joint.groupings}, cluster)
    by_cluster = effects_matrix(codes, np.ones((1, len(codes))), codes.max() + 1).T

    rule = estimator.ladder[method].rule
    structure = estimator.structure._replace(rule=rule and rule._replace(rung=np.full(1, rung, np.int32)))
    data = _observations(fit)._replace(start=predictor)
    tiled = np.asarray(_scores_by_row(structure, data, joint.covariance, local.basis[..., None], local.x[:, None]))
    scores = by_cluster @ in_order(tiled, estimator.tiling.places)[..., 0]
    if not is_corrected:
        influences = scores @ plain.vcov
        return Uncertainty(plain.coef, influences.T @ influences, plain.to_coef)

    span = slice(joint.covariance_parameters, estimator.coef_span.stop)
    x = in_order(np.asarray(structure.columns.x), estimator.tiling.places)[:, : span.stop - span.start, 0]
    x = solved = np.sqrt(fit.working[1])[:, None] * x
    if fit.design.groupings:
        solved = x - fit.equations.matrix @ fit.equations.solve(fit.equations.matrix.T @ x)
    informations = np.stack([by_cluster @ (column[:, None] * solved) for column in x.T], axis=1)
    return Sandwich(plain.coef, plain.vcov, plain.to_coef, scores, informations, np.eye(len(local.x))[span])


def _observations(fit: Any) -> Observations:
    return fit.model.estimator.preparation.arrange(Tile(fit.response[:, None], {}, None)).data


@compiled
def _scores_by_row(
    structure: Structure, data: Observations, covariance: BlockDiagonal, basis: Array, x: Array
) -> Array:
    """Shares of the score, (parameters, depth, tiles, 1), whose sum over an independent cluster is its own score.

    The parameters act only through each row's predictors and loadings, so one gradient in those gives all the shares.
    """
    columns, layout, rows = structure.columns, structure.layout, data.y.shape

    def by_row(x: Array) -> Any:
        coef, others = layout.split(x[len(covariance.directions) :])
        factors = fix_axes(structure.rule, covariance.by_grouping(matmul(basis, covariance.root(x))))
        others = {
            name: own[:, None, None] + jnp.zeros((1, *rows)) if name == "shape" else jnp.broadcast_to(own, rows)
            for name, own in layout.predictors(others, columns.parts).items()
        }
        return columns.fixed_part(coef), tuple(load(factors, columns.values)), others

    def loglik(inputs: Any) -> Array:
        fixed, loadings, others = inputs
        own = structure._replace(columns=columns._replace(values=loadings))
        return -deviance_at(identities(loadings), fixed, others, own, data)[0][0] / 2

    inputs, change = jax.linearize(by_row, x)
    gradient = jax.grad(loglik)(inputs)

    def shares(direction: Array) -> Array:
        terms = jax.tree.leaves(jax.tree.map(jnp.multiply, gradient, change(direction[:, None])))
        return jnp.concatenate([term.reshape(-1, *rows) for term in terms]).sum(0)

    return jax.lax.map(shares, jnp.eye(len(x)))
