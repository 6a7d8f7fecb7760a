"""The profiled ML and REML criteria of a linear mixed model, as pure JAX functions.

For y ~ N(Xβ, σ²V) with V = I + ZΛΛ'Z', the coefficients and σ have closed forms, which leaves

    −2 log L = log det V + [log det X'V⁻¹X] + df (1 + log(2π rss / df)),    rss = min over β of (y − Xβ)'V⁻¹(y − Xβ)

with the bracket and df = rows − columns under REML, and df = rows under ML. The data enter through a few sums,
whose form depends on the design. Arrays have their matrix axes first and one last axis of lanes, one per dataset.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.effects import Order, Products, eliminate_effects, sum_groups, weigh_groups
from jaxmix.mixed.elimination.lone_grouping import eliminate_lone_grouping
from jaxmix.mixed.elimination.pairs import Pairs, SparseCoupling
from jaxmix.numerics.arrays import namespace
from jaxmix.numerics.entrywise import invert, symmetric, times, total
from jaxmix.numerics.lanes import Swept, across, extended, matmul, sum_products, sweep, transpose
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.numerics.precision import pure


class Solution(NamedTuple):
    """What the criterion finds on its way: the penalized sum of squares, and the coefficients with their covariance.

    `shift` is the step from least squares, on the orthonormal basis of X. `vcov` is (X'V⁻¹X)⁻¹ on that basis, or
    for strata, where `shift` is empty, the variance of each stratum relative to σ².
    """

    rss: Array
    shift: Array
    vcov: Array


class KnownVariance(NamedTuple):
    """A structure's statistics where σ² is not estimated, but held at a `variance` in each lane."""

    statistics: Any
    variance: Any

    def criterion(self, logdet: Any, df: Any, solution: Solution) -> tuple[Any, Solution]:
        """The solution gets the `rss` that would have this σ² as its estimate."""
        value = logdet + solution.rss / self.variance + df * namespace(self.variance).log(2 * np.pi * self.variance)
        return value, solution._replace(rss=df * self.variance)


class Strata(NamedTuple):
    """A design in which V has one eigenvalue per stratum, 1 + `replication` @ variances, whatever the variances.

    Its statistics are the strata's sums of squares, (strata, lanes). `weight` is each stratum's dimension, less
    under REML the part that X takes.
    """

    replication: Any
    weight: Any
    df: Array

    def solve(self, factors: Sequence[Array], squares: Array) -> tuple[Array, Array, Solution]:
        deviations = [factor[i, i] for factor in factors for i in range(len(factor))]
        variance = sum((self.replication[:, k, None] * sd**2 for k, sd in enumerate(deviations)), jnp.ones(()))
        solution = Solution(jnp.sum(squares / variance, axis=0), squares[:0], variance)
        return jnp.sum(self.weight[:, None] * jnp.log(variance), axis=0), self.df, solution


class Pooled(NamedTuple):
    """A design in which many groups of the leading factor have the same R in Z_g = Q_g R_g, and form one class.

    With C_g = Q_g'[crossed effects, X] and M = (I + RΛΛ'R')⁻¹, eliminating that factor leaves `within` + Σ C_g'M C_g.
    `outer` maps the classes' M, flattened from (k, k, classes), to that sum, flattened from (m, m).
    The statistics are Σ C_g ⊗ Q_g'y, (k, k, classes, m, lanes); Σ Q_g'y ⊗ Q_g'y, (k, k, classes, lanes); and the
    products of y with [crossed effects, X, y] within groups, (m + 1, lanes).
    """

    order: Order
    root: Array
    members: Array
    outer: Array
    within: Array
    reml: Array
    df: Array

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, Array, Array]) -> tuple[Array, Array, Solution]:
        cross, squares, within = statistics
        leading = _invert_leading(self.root, factors[self.order.nested[0]])
        weight = leading.inverse
        column = jnp.sum(cross * weight[:, :, :, None], axis=(0, 1, 2))
        corner = jnp.sum(squares * weight, axis=(0, 1, 2))
        dense = _bordered(self.within, within, self.outer @ weight.reshape(-1, weight.shape[-1]), column, corner)
        return _eliminate_rest(self, factors, Products(dense), jnp.sum(self.members[:, None] * leading.logdet, axis=0))


class Entrywise(NamedTuple):
    """One factor of at most three effects whose groups differ, with a small remainder: `Pooled` without pooling.

    For each entry j ≤ i of a k × k matrix, `growth[i][j]` maps ΛΛ', flattened, to that entry of RΛΛ'R' in every
    group, and `outer[i][j]` maps that entry of every M to Σ C_g'M C_g. `coupling[i]` is row i of C_g, (m, groups).
    The statistics are those of `Grouped`.
    """

    order: Order
    growth: list[list[Array]]
    outer: list[list[Array]]
    coupling: list[Array]
    within: Array
    reml: Array
    df: Array

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, Array, Array]) -> tuple[Array, Array, Solution]:
        between, within = list(statistics[0]), statistics[2]
        factor = factors[self.order.nested[0]]
        covariance = matmul(factor, transpose(factor)).reshape(len(factor) ** 2, -1)
        weight, leading_logdet = invert(symmetric(len(factor), lambda i, j: self.growth[i][j] @ covariance + (i == j)))
        weighted = times(weight, between)
        block = total(outer @ weight[i][j] for i, row in enumerate(self.outer) for j, outer in enumerate(row))
        column = total(coupling @ entry for coupling, entry in zip(self.coupling, weighted, strict=True))
        corner = jnp.sum(times([weighted], between)[0], axis=0)
        dense = _bordered(self.within, within, block, column, corner)
        return _eliminate_rest(self, factors, Products(dense), leading_logdet)


class Grouped(NamedTuple):
    """Any design, group by group. `coupling` is C_g = Q_g'[outer nested effects, crossed effects, X].

    Its shape is (k, a + m, groups). `upper` has the products within leading groups of the outer nested effects with
    those columns, added up by the second factor: (a, a + m, its groups).

    Where each leading group meets few of the crossed effects, those two lack their columns. `sparse` then holds them
    for C_g, and `sparse_upper` has, in the same runs, their products within each group with the outer nested effects.
    The statistics are Q_g'y, (k, groups, lanes), and y's counterparts of `upper` and `within`.
    """

    order: Order
    parents: tuple[Array, ...]
    root: Array
    coupling: Array
    upper: Array
    sparse: SparseCoupling | None
    sparse_upper: Any
    within: Array
    reml: Array
    df: Array

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, Array, Array]) -> tuple[Array, Array, Solution]:
        between, upper_y, within = statistics
        nested = len(self.upper)
        leading = _invert_leading(self.root, factors[self.order.nested[0]])
        dense, chain, sparse = self._weigh(leading.inverse, between, within)
        products = Products(dense)
        if nested:
            chain = sum_groups(chain, self.parents[0], self.upper.shape[2]) + _with_y(self.upper, upper_y)
            if sparse:
                crossed = len(self.within) + nested - self.upper.shape[1]
                chain, sparse = sparse._replace(values=sparse.values + self.sparse_upper).pass_up(chain, crossed)
            products = Products(dense, chain, sparse)
        return _eliminate_rest(self, factors, products, jnp.sum(leading.logdet, axis=0), self.parents[1:])

    def _weigh(self, weight: Array, between: Array, within: Array) -> Products:
        """`weigh_groups` for [C_g, Q_g'y], with the products within groups added to the dense part."""
        nested = len(self.upper)
        if self.sparse:
            weighed = weigh_groups(_with_y(self.coupling, between), weight, nested, self.sparse, len(within))
            inside = extended(jnp.broadcast_to(self.within[..., None], (*self.within.shape, within.shape[-1])), within)
            return weighed._replace(dense=inside + weighed.dense)
        # Keeping y apart spares a copy of the wide C_g for each lane.
        weighted = matmul(weight, between[:, None])
        block, upper, _ = weigh_groups(self.coupling[..., None], weight, nested)
        column = jnp.einsum("aig,agl->il", self.coupling[:, nested:], weighted[:, 0])
        dense = _bordered(self.within, within, block, column, jnp.sum(between * weighted[:, 0], axis=(0, 1)))
        upper_column = matmul(transpose(self.coupling[:, :nested, :, None]), weighted)
        return Products(dense, jnp.concatenate([upper, upper_column], 1))


class Varying(NamedTuple):
    """A design that differs between datasets. The statistics are the arrays of its `Products`, and df."""

    order: Order
    parents: tuple[Any, ...]
    pairs: Pairs | None
    reml: Any

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, ...]) -> tuple[Array, Array, Solution]:
        dense, chain, sparse, df = statistics
        products = Products(dense, chain, self.pairs and SparseCoupling(self.pairs, sparse))
        return _profile(*eliminate_effects(factors, self.order, self.parents, products), self.reml, df)


class VaryingGroups(NamedTuple):
    """`Varying` for a lone grouping. The statistics are R, C', the products within groups, and df."""

    reml: Any

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, ...]) -> tuple[Array, Array, Solution]:
        root, coupling, within, df = statistics
        between, logdet = eliminate_lone_grouping(matmul(factors[0], transpose(factors[0])), root, coupling)
        return _profile(within + between, logdet, self.reml, df)


class VaryingSizes(NamedTuple):
    """`Varying` for a leading intercept, whose groups of 1, 2, ... rows each form one class, as in `Pooled`.

    With s_g the sums of [crossed effects, X, y] in a group, the statistics are those columns' products, each class's
    Σ s_g s_g' and number of groups, and df.
    """

    order: Order
    reml: Any

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, ...]) -> tuple[Array, Array, Solution]:
        (dense, outer, members, df), variance = statistics, factors[self.order.nested[0]][0, 0] ** 2
        growth = 1 + np.arange(1, len(outer) + 1)[:, None] * variance
        left = dense - total(own * gain for own, gain in zip(outer, variance / growth, strict=True))
        border, logdet = eliminate_effects(factors, replace(self.order, nested=()), (), Products(left))
        return _profile(border, logdet + jnp.sum(members * jnp.log(growth), axis=0), self.reml, df)


@tree_of_arrays
class Turned:
    """`Varying` for a lone effect of related groups, on the eigenvectors of their ZKZ'.

    The statistics are its eigenvalues, (groups, lanes); the columns' coordinates, (m, groups, lanes); their products
    within groups; and df. The first `gaps` columns are indicators E of absent rows. Eliminating them leaves V⁻¹ of the
    other rows, whose log det V is that of all the rows plus log det E'V⁻¹E.
    """

    reml: Any
    gaps: int = static()

    def solve(self, factors: Sequence[Array], statistics: tuple[Array, ...]) -> tuple[Array, Array, Solution]:
        sizes, coupling, within, df = statistics
        variances = 1 + sizes * factors[0][0, 0] ** 2
        border, logdet = within + sum_products(coupling, coupling / variances), jnp.sum(jnp.log(variances), axis=0)
        if self.gaps:
            swept = sweep(border, self.gaps)
            border, logdet = swept.schur, logdet + swept.logdet
        return _profile(border, logdet, self.reml, df)


VaryingStructure = Varying | VaryingGroups | VaryingSizes | Turned
Structure = Strata | Pooled | Entrywise | Grouped | VaryingStructure


@pure
def deviance(factors: Sequence[Array], structure: Structure, statistics: Any) -> tuple[Array, Solution]:
    """Return the profiled −2 log L of each lane, and its solution.

    `factors` has one square root Λ of each grouping's covariance relative to σ², of shape (k, k, lanes).
    """
    if isinstance(statistics, KnownVariance):
        return statistics.criterion(*structure.solve(factors, statistics.statistics))
    logdet, df, solution = structure.solve(factors, statistics)
    return logdet + df * (1 + jnp.log(2 * np.pi * solution.rss / df)), solution


def _invert_leading(root: Array, factor: Array) -> Swept:
    """Invert I + RΛΛ'R'. Only sums of positive terms follow from this, so a huge variance costs no digits."""
    half = matmul(root[..., None], factor[:, :, None])
    return sweep(matmul(half, transpose(half)) + across(np.eye(len(root)), half), len(root))


def _eliminate_rest(
    structure: Pooled | Entrywise | Grouped,
    factors: Sequence[Array],
    products: Products,
    leading_logdet: Array,
    parents: Sequence[Array] = (),
) -> tuple[Array, Array, Solution]:
    """Finish from the products that the leading grouping leaves. `parents` are those of the outer nested factors."""
    rest = replace(structure.order, nested=structure.order.nested[1:])
    border, logdet = eliminate_effects(factors, rest, parents, products)
    return _profile(border, logdet + leading_logdet, structure.reml, structure.df)


def _with_y(shared: Array, y: Array) -> Array:
    """Set y's products, (k, groups, lanes), beside those that all lanes share, (k, columns, groups)."""
    return jnp.concatenate([jnp.broadcast_to(shared[..., None], (*shared.shape, y.shape[-1])), y[:, None]], axis=1)


def _bordered(within: Array, within_y: Array, block: Array, column: Array, corner: Array) -> Array:
    """Add the products within and between the leading groups, and set y's beside those of the other columns."""
    block = block.reshape(*within.shape, -1) + within[:, :, None]
    return extended(block, jnp.concatenate([column, corner[None]]) + within_y)


def _profile(border: Array, logdet: Array, reml: Array, df: Array) -> tuple[Array, Array, Solution]:
    """Eliminate X from [X y]'V⁻¹[X y]."""
    swept = sweep(border, len(border) - 1)
    return logdet + reml * swept.logdet, df, Solution(swept.schur[0, 0], swept.solution[:, 0], swept.inverse)
