"""The route for large sparse crossings and pedigrees: the criterion of `likelihood` from a sparse factor, on the host.

With B = [X y], H = Λ'Z'ZΛ + P and U = H⁻¹Λ'Z'B, the residuals R = B − ZΛU are V⁻¹B, and B'V⁻¹B = R'R + U'PU. That is a
sum of squares, so a huge variance costs it no digits. Arrays have no lanes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.pattern import Pattern
from jaxmix.mixed.likelihood import KnownVariance, Solution
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.mixed.solvers.moments import Moments
from jaxmix.mixed.solvers.planning import Plan, plan_sparse
from jaxmix.mixed.solvers.related import may_lead
from jaxmix.mixed.solvers.route import Readout, Reduced
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.lanes import sum_squares

_MOST_DECOMPOSED = 3000
_SATURATED_SHARE = 0.25


class Effects(NamedTuple):
    """Z with each block of Z'Z."""

    pattern: Pattern
    matrix: sparse.csr_array
    products: list[Floats]

    @classmethod
    def of(cls, pattern: Pattern, values: Sequence[Floats]) -> "Effects":
        return cls(pattern, pattern.columns(values), pattern.products(values))

    def scaled(self, factors: Sequence[Floats], columns: Floats) -> Floats:
        """Λ times columns of shape (effects, n)."""
        parts = zip(factors, self.pattern.by_term(columns), strict=True)
        return np.concatenate([factor.dot(own.reshape(len(own), -1)) for factor, own in parts], None).reshape(
            columns.shape
        )


class Dataset(NamedTuple):
    """`border` is B, and `sums` is Z'B."""

    effects: Effects
    border: Floats
    sums: Floats
    reml: bool
    df: float
    known: KnownVariance | None = None


class Evaluation:
    """The profiled deviance of a dataset at each grouping's Λ, with its derivatives. NaN where they do not exist."""

    def __init__(self, dataset: Dataset, factors: Sequence[Floats]) -> None:
        effects, pattern = dataset.effects, dataset.effects.pattern
        self._dataset, self._factors, self._transposed = dataset, factors, [factor.T for factor in factors]
        self._factor = pattern.factor(
            [
                np.kron(factors[block.one], factors[block.other])
                .T.dot(own.reshape(-1, own.shape[2]))
                .reshape(own.shape)
                for block, own in zip(pattern.blocks, effects.products, strict=True)
            ]
        )
        self._modes = modes = self._factor.solve(effects.scaled(self._transposed, dataset.sums))
        self._residuals = residuals = dataset.border - effects.matrix @ effects.scaled(factors, modes)
        penalized = pattern.precision @ modes
        products = residuals.T @ residuals + modes.T @ penalized
        sign, fixed_logdet = np.linalg.slogdet(products[:-1, :-1])
        vcov = np.linalg.inv(products[:-1, :-1]) if sign > 0 else np.nan * products[:-1, :-1]
        shift = vcov @ products[:-1, -1]
        self._contrast = contrast = np.concatenate([-shift, [1.0]])
        rss = sum_squares(residuals @ contrast[:, None])[0] + (modes @ contrast) @ (penalized @ contrast)
        self.solution = Solution(*map(np.asarray, (rss, shift, vcov)))
        logdet = self._factor.logdet + dataset.reml * fixed_logdet
        self.deviance = logdet + dataset.df * (1 + np.log(2 * np.pi * rss / dataset.df))
        if dataset.known is not None:
            self.deviance, self.solution = dataset.known.criterion(logdet, dataset.df, self.solution)

    def gradient(self) -> list[Floats]:
        """In each Λ, from d log det H = 2 tr(H⁻¹Λ'Z'Z dΛ) and d(B'V⁻¹B) = −R'Z dΛ U − its transpose."""
        (effects, *_, reml, df, _), factors, pattern = self._dataset, self._factors, self._dataset.effects.pattern
        weights = np.outer(self._contrast, self._contrast) * df / self.solution.rss
        weights[:-1, :-1] += reml * self.solution.vcov
        pulls = pattern.by_term((effects.matrix.T @ self._residuals) @ weights)
        gradient = [
            -2 * pull.reshape(len(pull), -1) @ modes.reshape(len(pull), -1).T
            for pull, modes in zip(pulls, pattern.by_term(self._modes), strict=True)
        ]
        inverse = self._factor.inverse_blocks()
        for (i, j, *_), products, selected in zip(pattern.blocks, effects.products, inverse, strict=True):
            sums = 2 * np.tensordot(products, selected, (2, 2))
            gradient[i] += np.einsum("abcd,bd->ac", sums, factors[j])
            if i != j:
                gradient[j] += np.einsum("abcd,ac->bd", sums, factors[i])
        return gradient

    def average_information(self, tangents: Sequence[Floats]) -> Floats:
        """The deviance's curvature along changes in each Λ, (k, k, n), after Gilmour, Thompson and Cullis.

        It is F'V⁻¹F / σ² for F = dV V⁻¹(y − Xβ), less the part of F that X and y explain. That takes one solve.
        """
        effects, contrast, (rss, _, vcov) = self._dataset.effects, self._contrast, self.solution
        changes = []
        for factor, tangent, modes in zip(
            self._factors, tangents, effects.pattern.by_term(self._modes @ contrast), strict=True
        ):
            # dV V⁻¹(y − Xβ) is Z dΣ Σ⁻¹ times the modes Λu.
            maps = tangent + np.einsum("ab,cbn,dc->adn", factor, tangent, np.linalg.pinv(factor))
            changes.append((modes.T @ maps).reshape(-1, tangent.shape[2]))
        working = effects.matrix @ np.concatenate(changes)
        half = self._factor.half_solve(effects.scaled(self._transposed, effects.matrix.T @ working))
        cross = working.T @ self._residuals
        explained = cross[:, :-1] @ vcov @ cross[:, :-1].T + np.outer(cross @ contrast, cross @ contrast) / rss * (
            self._dataset.known is None
        )
        return (working.T @ working - half.T @ half - explained) * self._dataset.df / rss


@jax.tree_util.register_static
class SparseStructure:
    """With the `shared` Z, X and df, a dataset's statistics are its response. Without, they are its values of each
    grouping, (k, rows), its B', and df."""

    def __init__(self, pattern: Pattern, reml: bool, shared: tuple[Effects, Floats, float] | None = None) -> None:
        self.pattern, self._reml, self.shared = pattern, reml, shared

    def dataset(self, statistics: Any) -> Dataset:
        if isinstance(statistics, KnownVariance):
            return self.dataset(statistics.statistics)._replace(known=statistics)
        if self.shared is None:
            values, columns, df = statistics
            effects, border = Effects.of(self.pattern, values), np.ascontiguousarray(columns.T)
        else:
            effects, x, df = self.shared
            border = np.column_stack([x, statistics])
        return Dataset(effects, border, effects.matrix.T @ border, self._reml, float(df))


class _SparseReducer(NamedTuple):
    """`leading` is the basis of the grouping with the most effects. With X, it may fit every row."""

    moments: Moments
    leading: GroupBasis
    is_saturated: bool

    def reduce(self, residuals: Floats, q: Floats) -> Reduced:
        between, inside = self.leading.split(residuals)
        squares, within = sum_squares(residuals), sum_squares(inside)
        guess = self.moments.guess(residuals, between, squares, within)
        # With a row to an effect, as in an animal model, moments cannot tell the effects from the residual.
        guess = _SATURATED_SHARE * guess if self.is_saturated else guess
        return Reduced(residuals * np.sqrt(len(q) / squares), guess, squares, squares if self.is_saturated else within)


class SparseRoute:
    lanes = 1

    def __init__(self, nesting: Nesting, plan: Plan) -> None:
        self._design = design = nesting.design
        self.memory, self.readout = plan.memory, Readout(design.to_coef, len(design.names))
        values = [design.whitened_values(grouping) for grouping in design.groupings]
        self._effects = Effects.of(plan.sparse.pattern, values)
        bases = [GroupBasis(group.codes, own, group.count) for group, own in zip(design.groupings, values, strict=True)]
        leading = bases[nesting.by_size[0]]
        is_saturated = leading.rank + len(design.names) >= len(design.source.rows)
        self.reducer = _SparseReducer(Moments.of(nesting, bases), leading, is_saturated)

    @classmethod
    def detect(cls, nesting: Nesting, batch: bool) -> Self | None:
        design, (first, *others) = nesting.design, nesting.design.groupings
        # The datasets of a batch repay the eigenvectors of a lone pedigree, after which each costs next to nothing.
        if batch and not others and first.count <= _MOST_DECOMPOSED and may_lead(design, first):
            return None
        return cls(nesting, plan) if (plan := plan_sparse(nesting)) else None

    def structure(self, reml: bool) -> SparseStructure:
        x = self._design.basis.q
        return SparseStructure(self._effects.pattern, reml, (self._effects, x, len(x) - reml * x.shape[1]))
