"""The conditional modes of the random effects, in pure JAX.

With b = Λu and A = ZΛ, the modes maximize h(u) = log p(y | η₀ + Au) − u'u / 2, whose curvature is H = A'WA + I.
Rows lie in tiles (see `products`), so an array over rows has shape (depth, tiles, lanes). `loadings` holds each
grouping's columns of A, (effects, depth, tiles, lanes), and `Effects` each grouping's u, (effects, groups, lanes).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.effects import Order, Products, eliminate_effects, identities, inverse_form
from jaxmix.mixed.elimination.products import Cells, sum_rows, tiled_products, to_rows
from jaxmix.mixed.generalized.rows import DEEPEST_FUSED, Response
from jaxmix.numerics.lanes import across, extended, matmul, sweep, transpose
from jaxmix.numerics.precision import broadcasting

Effects = list[Array]

# The step δ that ends the search is still taken. It leaves an error of δ²/2 in η, and so of Wδ⁴/4 in the deviance.
_LAST_STEP = 4e-4
_LAST_ERROR = 1e-10
# Where effects are confounded, a solve misplaces them by the rounding of W times its change in η.
_EXACT_SOLVE = 1e7
_MOST_STEPS = 80
_MOST_SAFEGUARDED_STEPS = 150
_SHORTER = 0.3
_LOST_IN_ROUNDING = 1e-10


class Groups(NamedTuple):
    """Each grouping's `codes`, and for each outer nested one, its group and a share of it for each innermost group.

    `cells` is given where each innermost group meets few of the crossed effects.
    """

    order: Order
    codes: tuple[Any, ...]
    parents: tuple[Any, ...]
    ancestors: tuple[tuple[Any, Any], ...]
    cells: Cells | None

    def random_part(self, loadings: Sequence[Array], effects: Effects) -> Array:
        """Au"""
        terms = [jnp.sum(a * to_rows(u, codes), 0) for a, u, codes in zip(loadings, effects, self.codes, strict=True)]
        return sum(terms[1:], terms[0]) if terms else jnp.zeros(())

    def collect(self, loadings: Sequence[Array], rows: Array) -> Effects:
        """A' times a vector over the rows."""
        return [sum_rows(a * rows, c, n) for a, c, n in zip(loadings, self.codes, self.order.counts, strict=True)]

    def penalized(self, effects: Effects) -> Effects:
        """The precision of u times the effects. That is the identity here, and for a pedigree its sparse inverse."""
        return effects

    def products(self, loadings: Sequence[Array], weights: Array, border: Array | None = None) -> Products:
        """The cross-products of [A border] under the weights."""
        border = weights[None][:0] if border is None else border
        return tiled_products(self.order, self.codes, loadings, border, weights, self.cells)

    def with_column(self, products: Products, right: Effects, *border: Array) -> Products:
        """Add a last column, whose products with A are `right`, with the border `border`, and with itself zero."""
        dense, chain, _ = products
        corner = jnp.zeros((1, dense.shape[-1]), dense.dtype)
        column = jnp.concatenate(
            [*(right[i].reshape(-1, dense.shape[-1]) for i in self.order.crossed), *border, corner]
        )
        if self.order.nested:
            inner, *outer = self.order.nested
            shares = [right[i][:, group] * share for i, (group, share) in zip(outer, self.ancestors, strict=True)]
            chain = jnp.concatenate([chain, jnp.concatenate([right[inner], *shares])[:, None]], axis=1)
        return products._replace(chain=chain, dense=extended(dense, column))

    def eliminate(self, factors: Sequence[Array], products: Products) -> tuple[Array, Array]:
        """The Schur complement of the border, and log det H."""
        return eliminate_effects(factors, self.order, self.parents, products)

    @jax.jit
    def solve(self, products: Products, right: Effects) -> Effects:
        """H⁻¹r. Forward elimination gives r'H⁻¹r, whose gradient is the back-substitution."""
        return jax.grad(lambda r: 0.5 * jnp.sum(inverse_form(self.order, self.parents, products, r)))(right)


def sum_lanes(rows: Array) -> Array:
    """Each lane's sum over the rows."""
    parts = jnp.sum(rows, axis=0) if len(rows) <= DEEPEST_FUSED else rows.reshape(-1, rows.shape[-1])
    return jnp.ones(len(parts), rows.dtype) @ parts


def load(factors: Sequence[Array], values: Sequence[Array]) -> list[Array]:
    """A = ZΛ from each grouping's Λ, (k, k, lanes), and its columns of Z, (k, depth, tiles, lanes or 1)."""
    return [
        matmul(transpose(factor)[:, :, None, None], columns[:, None])[:, 0]
        for factor, columns in zip(factors, values, strict=True)
    ]


def approach(predictor: Array, target: Array, patience: Any = 1.0) -> Array:
    """Move each row's η towards Newton's target, but no further than its quadratic model can be trusted."""
    reach = (1.5 + 0.25 * jnp.abs(predictor)) * patience
    return predictor + jnp.clip(target - predictor, -reach, reach)


@jax.custom_jvp
def conditional_modes(groups: Groups, response: Response, fixed: Array, loadings: list[Array], start: Array) -> Effects:
    """Find u by penalized weighted least squares from a guess `start` at η. NaN in a lane that does not settle.

    Derivatives of every order come from differentiating ∂h/∂u = 0, not the iteration.
    """
    zeros = [
        jnp.zeros((len(a), count, start.shape[-1]), start.dtype)
        for a, count in zip(loadings, groups.order.counts, strict=True)
    ]
    search = _newton if response.family.concave else _safeguarded_newton
    effects, moving = search(groups, response, fixed, loadings, start, zeros)
    return [jnp.where(moving, jnp.nan, u) for u in effects]


def _newton(
    groups: Groups, response: Response, fixed: Array, loadings: list[Array], start: Array, zeros: Effects
) -> tuple[Effects, Array]:
    """For a concave h, which it never has to evaluate. Return the effects and the lanes that have not settled."""

    def iterate(state: tuple[Array, Effects, Array, Array]) -> tuple[Array, Effects, Array, Array]:
        predictor, previous, moving, count = state
        score, curvature = response.derivatives(predictor)
        # Solving for the change in u, not for u, lets each step correct the rounding of the one before.
        current = fixed + groups.random_part(loadings, base := previous if can_be_confounded else zeros)
        pull = groups.collect(loadings, curvature * (predictor - current) + score)
        changes = groups.solve(
            groups.products(loadings, curvature), jax.tree.map(jnp.subtract, pull, groups.penalized(base))
        )
        # A lane that has settled stays as it is, so that no dataset's result depends on its neighbours.
        effects = jax.tree.map(lambda u, change, old: jnp.where(moving, u + change, old), base, changes, previous)
        target = fixed + groups.random_part(loadings, effects)
        squares = jnp.where(response.present, target - predictor, 0.0) ** 2
        errors = squares * (_LAST_STEP**-2 + curvature * squares / _LAST_ERROR)
        if can_be_confounded:
            errors += (curvature * (target - current) / _EXACT_SOLVE) ** 2
        moving &= sum_lanes(errors) > 1
        # A reach that shrinks in the end breaks any cycle.
        return approach(predictor, target, jnp.minimum(1.0, 20 / (count + 1))), effects, moving, count + 1

    lanes, can_be_confounded = start.shape[-1], sum(map(len, loadings)) > 1
    state = (start, zeros, jnp.ones(lanes, bool), jnp.zeros((), start.dtype))
    return jax.lax.while_loop(lambda s: jnp.any(s[2]) & (s[3] < _MOST_STEPS), iterate, state)[1:3]


class _Blocks(NamedTuple):
    """The sets of effects whose modes do not depend on each other: the groups of a lone factor, or else all at once.

    An array over them has shape (blocks, lanes).
    """

    groups: Groups
    are_groups: bool

    def sum_rows(self, rows: Array) -> Array:
        groups = self.groups
        return sum_rows(rows, groups.codes[0], groups.order.counts[0]) if self.are_groups else sum_lanes(rows)[None]

    def to_rows(self, values: Array) -> Array:
        return to_rows(values, self.groups.codes[0]) if self.are_groups else values

    def squares(self, effects: Effects) -> Array:
        """u'u"""
        products = [jnp.sum(u * own, axis=0) for u, own in zip(effects, self.groups.penalized(effects), strict=True)]
        return products[0] if self.are_groups else jnp.sum(jnp.concatenate(products), axis=0, keepdims=True)

    def is_definite(self, products: Products, loadings: list[Array]) -> Array:
        if not self.are_groups:
            return jnp.isfinite(self.groups.eliminate(identities(loadings), products)[1])[None]
        precision = products.chain + across(np.eye(width := len(products.chain)), products.chain)
        return precision[0, 0] > 0 if width == 1 else jnp.isfinite(sweep(precision, width).logdet)


class _Ascent(NamedTuple):
    """`best` are the effects at the greatest `height` of h so far, and `trial` those at the `predictor`.

    A `fresh` block has only its starting η. A `cautious` one has just met an H that is not positive definite.
    """

    predictor: Array
    trial: Effects
    best: Effects
    height: Array
    fresh: Array
    cautious: Array
    moving: Array
    steps: Array


def _safeguarded_newton(
    groups: Groups, response: Response, fixed: Array, loadings: list[Array], start: Array, zeros: Effects
) -> tuple[Effects, Array]:
    """For rows of negative curvature. A step that lowers h is shortened, and where H is not positive definite, the
    step leaves those rows out of it. Only a full step from a positive definite H can end the search.
    """
    blocks, lanes = _Blocks(groups, len(loadings) == 1 and not groups.order.crossed), start.shape[-1]

    def iterate(old: _Ascent) -> _Ascent:
        rows, score, observed = response.expansion(old.predictor, (0, 1, 2))
        height = blocks.sum_rows(rows) - blocks.squares(old.trial) / 2
        risen = old.fresh | (height >= old.height - _LOST_IN_ROUNDING * (1 + jnp.abs(old.height)))
        curvature = jnp.where(blocks.to_rows(old.cautious), jnp.maximum(observed, 0.0), observed)
        products = groups.products(loadings, curvature)
        steps = risen & (old.cautious | blocks.is_definite(products, loadings))
        pull = groups.collect(
            loadings, jnp.where(blocks.to_rows(old.fresh), curvature * (old.predictor - fixed), 0.0) + score
        )
        changes = groups.solve(products, jax.tree.map(jnp.subtract, pull, groups.penalized(old.trial)))

        def move(trial: Array, change: Array, best: Array) -> Array:
            otherwise = jnp.where(risen, trial, best + _SHORTER * (trial - best))
            return jnp.where(old.moving, jnp.where(steps, trial + change, otherwise), trial)

        trial, fresh = jax.tree.map(move, old.trial, changes, old.best), old.fresh & ~steps
        target = jnp.where(blocks.to_rows(fresh), old.predictor, fixed + groups.random_part(loadings, trial))
        # In units of the rows' own errors, since η may have the units of the response.
        errors = sum_lanes(jnp.abs(observed) * (target - old.predictor) ** 2) * (2 / _LAST_STEP) ** 2
        unsettled = (errors > 1) | jnp.any(~steps | old.cautious, axis=0)
        return _Ascent(
            target,
            trial,
            jax.tree.map(lambda new, best: jnp.where(risen, new, best), old.trial, old.best),
            jnp.where(risen & ~old.fresh, height, old.height),
            fresh,
            risen & ~steps,
            old.moving & unsettled & jnp.all(jnp.isfinite(blocks.squares(trial)), axis=0),
            old.steps + 1,
        )

    no = jnp.zeros((groups.order.counts[0] if blocks.are_groups else 1, lanes), bool)
    first = _Ascent(
        start, zeros, zeros, jnp.full(no.shape, -np.inf, start.dtype), ~no, no, ~no[0], jnp.zeros((), np.int32)
    )
    last = jax.lax.while_loop(lambda s: jnp.any(s.moving) & (s.steps < _MOST_SAFEGUARDED_STEPS), iterate, first)
    return last.trial, last.moving


@conditional_modes.defjvp
@broadcasting
def _conditional_modes_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Effects, Effects]:
    """du = H⁻¹ d(A's), with u held fixed on the right."""
    groups, response, fixed, loadings, _ = primals
    effects = conditional_modes(*primals)

    def pull(others: dict[str, Array], fixed: Array, loadings: list[Array]) -> Effects:
        score = response._replace(others=others).score(fixed + groups.random_part(loadings, effects))
        return groups.collect(loadings, score)

    def multiply(u: Effects) -> Effects:
        return jax.tree.map(
            jnp.add, groups.penalized(u), groups.collect(loadings, curvature * groups.random_part(loadings, u))
        )

    _, change = jax.jvp(pull, (response.others, fixed, loadings), (tangents[1].others, *tangents[2:4]))
    _, curvature = response.derivatives(fixed + groups.random_part(loadings, effects))
    products = groups.products(loadings, curvature)
    return effects, jax.lax.custom_linear_solve(
        multiply, change, lambda _, r: groups.solve(products, r), symmetric=True
    )
