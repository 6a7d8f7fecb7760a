"""How the variances of a linear mixed model bear on the errors of its coefficients, for many datasets at once.

Near its estimates, a model for counts or categories behaves as the linear one with V = W⁻¹ + ZΨZ'. With
Φ = (X'V⁻¹X)⁻¹, P = V⁻¹ − V⁻¹XΦX'V⁻¹ and the change V_k of V along each parameter of Ψ, this gives

    ∂Φ/∂ψ_k = ΦX'V⁻¹V_kV⁻¹XΦ,    REML's information = tr(P V_k P V_l) / 2

The first grouping is eliminated group by group. The effects of any others join X in a dense border. Arrays are
NumPy's or JAX's, with the lanes last.
"""

__lazy_modules__ = ["jaxmix.numerics.lanes", "jaxmix.numerics.linear_maps"]

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.grouped import (
    contract,
    entrywise_products,
    invert,
    stack_like,
    sum_over_groups,
    times,
    times_by_group,
    traces_along,
)
from jaxmix.numerics.lanes import (
    across,
    along_diagonal,
    identity,
    matmul,
    transpose,
)
from jaxmix.numerics.linear_maps import linear_map

_SINGULAR = 1e-14
_UNSEEN = 1e-8
_FEW_EFFECTS = 1e-3
_Z_SQUARED = 3.84


class Term(NamedTuple):
    """One grouping: its columns of Z, (rows, k, lanes); a `root` of its covariance, (k, k, groups, lanes); and the
    `tangents` along which that may change, (parameters, k, k, groups, lanes).

    `edge` projects on the directions in which the estimated variance is zero. Any axis of lanes or of groups may have
    length one, and only the first term's covariance may differ between groups.
    """

    values: AnyArray
    root: AnyArray
    tangents: AnyArray
    edge: AnyArray


class Sums(NamedTuple):
    """Maps that add up rows: by each grouping's `levels`, and by the cells of its `pairs` with the later groupings.

    `related` has a root of the relationships among each grouping's levels, or None.
    """

    levels: list[Any]
    pairs: dict[tuple[int, int], Any]
    related: list[Any]

    @classmethod
    def of(cls, codes: Sequence[Ints], related: Sequence[Floats | None] = (None,)) -> Self:
        def adding(cells: Ints, count: int) -> Any:
            return linear_map(np.ones(1), cells, np.arange(len(cells)), (count, len(cells)))

        counts = [int(own.max()) + 1 for own in codes]
        pairs = {
            (i, j): adding(codes[i].astype(np.int64) * counts[j] + codes[j], counts[i] * counts[j])
            for j in range(1, len(codes))
            for i in range(j + 1)
        }
        return cls(list(map(adding, codes, counts)), pairs, list(related))


class Sensitivity(NamedTuple):
    """Φ as `vcov`, its `slopes`, REML's `information`, the `traces` tr(P V_k), and the `rank` of P."""

    vcov: AnyArray
    slopes: AnyArray
    information: AnyArray
    traces: AnyArray
    rank: AnyArray

    def with_scale(self) -> "Sensitivity":
        """With a last parameter that multiplies all of V, as an estimated dispersion does."""
        xp, traces = namespace(self.vcov), self.traces
        last = xp.concatenate([traces, self.rank[None]])
        information = xp.concatenate([xp.concatenate([self.information, traces[:, None] / 2], 1), last[None] / 2])
        return Sensitivity(self.vcov, xp.concatenate([self.slopes, self.vcov[None]]), information, last, self.rank)


class Working(NamedTuple):
    """The sensitivity `at_estimates`, and that `at_rejection`: where the variances typically lie if a test rejects.

    It does so when they are underestimated, by about z² clusters' worth. `score` is that of the plain likelihood,
    which at its maximum is zero except across a boundary.
    """

    at_estimates: Sensitivity
    at_rejection: Sensitivity
    score: AnyArray

    def with_scale(self) -> "Working":
        score = namespace(self.score).concatenate([self.score, 0 * self.score[:1]])
        return Working(self.at_estimates.with_scale(), self.at_rejection.with_scale(), score)


def working_model(sums: Sums, terms: Sequence[Term], x: AnyArray, weights: AnyArray, scores: AnyArray) -> Working:
    """From X, (rows, columns, lanes), and each row's weight W and score at the conditional modes, (rows, lanes)."""
    xp, products, rank = (
        namespace(weights),
        _cross_products(sums, terms, x, weights),
        (weights > 0).sum(0) - 1.0 * x.shape[1],
    )
    totals = [_sum(level, term.values * scores[:, None]) for level, term in zip(sums.levels, terms, strict=True)]
    totals = [_relate(total, root, 1) for total, root in zip(totals, sums.related, strict=True)]
    counts = [total.shape[1] for total in totals[1:]]
    found, parts = _sensitivity(products, terms, counts, rank)

    precision, of_coefficients = invert(found.vcov)[:, :, None], (x * scores[:, None]).sum(0)[:, None]
    informations = [
        part.projected + times_by_group(part.pull, times_by_group(precision, transpose(part.pull))) for part in parts
    ]
    if counts:
        totals[1:] = [xp.concatenate([each.reshape(-1, 1, each.shape[-1]) for each in totals[1:]])]
    residuals = [total - (part.pull * of_coefficients).sum(1) for total, part in zip(totals, parts, strict=True)]
    score = _score_across_boundaries([part.term for part in parts], residuals, informations)

    by_term, first = [informations[0].sum(2)], 0
    for term, count in zip(terms[1:], counts, strict=True):
        own = slice(first, first := first + len(term.root) * count)
        by_term.append(xp.trace(informations[1][own, own].reshape(*2 * (len(term.root), count), -1), axis1=1, axis2=3))
    raised = [term._replace(root=_raised(term.root, own)) for term, own in zip(terms, by_term, strict=True)]
    return Working(found, _sensitivity(products, raised, counts, rank)[0], score)


def _raised(root: AnyArray, information: AnyArray) -> AnyArray:
    """A root of Ψ + z² (Σ_g Z_g'V⁻¹Z_g)⁻¹."""
    share = inverse_root(information, _UNSEEN)[0]
    covariance = matmul(root, transpose(root)) + _Z_SQUARED * matmul(share, transpose(share))[:, :, None]
    flat = covariance.reshape(*covariance.shape[:2], -1)
    return matmul(flat, inverse_root(flat, _SINGULAR)[0]).reshape(covariance.shape)


def _sensitivity(
    products: tuple[Any, Any, Any], terms: Sequence[Term], counts: Sequence[int], rank: AnyArray
) -> tuple[Sensitivity, list["_Part"]]:
    xp, (own, coupling, border), (lead, *others) = namespace(rank), products, terms
    gain = _gain(lead.root, own, 0)
    taken = matmul(gain, coupling)
    border = border - sum_over_groups(coupling, taken)
    own, coupling = own - matmul(own, matmul(gain, own)), coupling - matmul(own, taken)

    rest = _as_one_group(others, counts) if others else None
    size = len(rest.root) if rest else 0
    columns = len(border) - size
    if rest:
        inverse = _gain(along_diagonal([rest.root[:, :, 0], identity(columns) + 0 * rank]), border, columns)
    else:
        inverse = invert(border)

    flat = transpose(coupling).reshape(len(inverse), -1, len(rank))
    solved = transpose(times(inverse, flat).reshape(transpose(coupling).shape))
    leverage = matmul(coupling, transpose(solved))
    left = stack_like([matmul(own - 2 * leverage, tangent) for tangent in lead.tangents], own)
    right = stack_like([matmul(tangent, own) for tangent in lead.tangents], own)
    spread = stack_like([sum_over_groups(matmul(tangent, solved), coupling) for tangent in lead.tangents], inverse)
    information = entrywise_products(left, right) + entrywise_products(spread, spread.swapaxes(1, 2))
    parts = [_Part(lead, own - leverage, solved[:, size:])]

    if rest:
        left_over = (identity(len(inverse)) - times(inverse, border))[:, :size]
        projected, tangents = times(border[:size], left_over), rest.tangents[:, :, :, 0]
        between = transpose(times(transpose(left_over), flat).reshape(size, *own.shape[1:]))
        through = stack_like(
            [sum_over_groups(between, matmul(tangent, between)) for tangent in lead.tangents], projected
        )
        changed, side = (
            xp.stack([times(projected, tangent) for tangent in tangents]),
            entrywise_products(through, tangents),
        )
        lower = xp.concatenate([transpose(side), entrywise_products(changed, changed.swapaxes(1, 2))], 1)
        information = xp.concatenate([xp.concatenate([information, side], 1), lower])
        parts.append(_Part(rest, projected[:, :, None], -transpose(left_over[size:])[:, :, None]))

    slopes = [
        sum_over_groups(part.pull, times_by_group(tangent, part.pull))
        for part in parts
        for tangent in part.term.tangents
    ]
    traces = xp.concatenate([traces_along(part.term.tangents, part.projected) for part in parts])
    information = (information + transpose(information)) / 4
    return Sensitivity(inverse[size:, size:], xp.stack(slopes), information, traces, rank), parts


def information_by_group(sums: Sums, term: Term, x: Floats, weights: Floats) -> Floats:
    """X'V⁻¹X of each group of a lone grouping, (columns, columns, groups, lanes)."""
    own, coupling, _ = _cross_products(sums, [term], x, weights)
    whole = _sum(sums.levels[0], (x * weights[:, None])[:, :, None] * x[:, None])
    return whole - matmul(transpose(coupling), matmul(_gain(term.root, own, 0), coupling))


def scores_at_modes(sums: Sums, term: Term, weights: Floats, residuals: Floats) -> Floats:
    """V⁻¹ times the residuals from the fixed part, for a lone grouping."""
    weighted = term.values * weights[:, None]
    gain = _gain(term.root, _sum(sums.levels[0], weighted[:, :, None] * term.values[:, None]), 0)
    modes = (gain * _sum(sums.levels[0], weighted * residuals[:, None])).sum(1)
    return weights * residuals - sum(
        own * (sums.levels[0].T @ mode) for own, mode in zip(transpose(weighted), modes, strict=True)
    )


class _Part(NamedTuple):
    """For each group of a term: Z'PZ, and the `pull` Z'V⁻¹XΦ of its effects on the coefficients."""

    term: Term
    projected: AnyArray
    pull: AnyArray


def _score_across_boundaries(
    terms: Sequence[Term], residuals: Sequence[AnyArray], informations: Sequence[AnyArray]
) -> AnyArray:
    """[u'E u − tr(Z'V⁻¹Z E)] / 2 for u = Z'V⁻¹(y − Xβ), along the part E of each tangent that has no variance.

    Conditional modes of sparse responses vary less than the linear model says. Along Ψ itself the true score is zero,
    which tells by how much.
    """
    xp, found = namespace(residuals[0]), []
    for term, u, information in zip(terms, residuals, informations, strict=True):
        outward = [times_by_group(term.edge, times_by_group(tangent, term.edge)) for tangent in term.tangents]
        inside = term.root - times_by_group(term.edge, term.root)
        directions = [times_by_group(inside, transpose(inside)), *outward]
        found.append(
            [xp.concatenate([traces_along(e[None], m) for e in directions]) for m in (u[:, None] * u, information)]
        )
    observed, expected = (sum(each[side][0] for each in found) for side in (0, 1))
    shortfall = xp.maximum((expected + _FEW_EFFECTS) / (observed + _FEW_EFFECTS), 1.0)
    return xp.concatenate([(shortfall * seen[1:] - wanted[1:]) / 2 for seen, wanted in found])


def _cross_products(sums: Sums, terms: Sequence[Term], x: AnyArray, weights: AnyArray) -> tuple[Any, Any, Any]:
    """Under W: the first term's Z with itself and with the border, by group, and the border with itself."""
    xp, last, lanes = namespace(weights), len(terms), weights.shape[1]
    values = [*(term.values for term in terms), x]

    def by_cell(i: int, j: int, cells: Any) -> AnyArray:
        return _sum(cells, (values[i] * weights[:, None])[:, :, None] * values[j][:, None])

    with_x = [by_cell(i, last, level) for i, level in enumerate(sums.levels)]

    def block(i: int, j: int) -> AnyArray:
        """(effects of i, levels of i, the border's columns of j, lanes)"""
        cells = with_x[i] if j == last else by_cell(i, j, sums.pairs[i, j])
        cells = cells.reshape(*with_x[i].shape[:1], cells.shape[1], with_x[i].shape[2], -1, lanes)
        cells = _relate(_relate(cells, sums.related[i], 2), None if j == last else sums.related[j], 3)
        return cells.swapaxes(1, 2).reshape(len(cells), cells.shape[2], -1, lanes)

    inner = range(1, last + 1)
    upper = {(i, j): block(i, j) for i in range(1, last) for j in range(i, last + 1)}
    upper = {key: own.reshape(-1, *own.shape[2:]) for key, own in upper.items()}
    upper[last, last] = contract(transpose(x) * weights, transpose(x))
    rows = [xp.concatenate([upper[i, j] if i <= j else transpose(upper[j, i]) for j in inner], 1) for i in inner]
    coupling = xp.concatenate([block(0, j) for j in inner], 2).swapaxes(1, 2)
    return by_cell(0, 0, sums.levels[0]), coupling, xp.concatenate(rows)


def _as_one_group(terms: Sequence[Term], counts: Sequence[int]) -> Term:
    """Several groupings as one that has all their effects in a single group."""
    xp, lanes = namespace(terms[0].root), terms[0].root.shape[-1]

    def joined(matrices: Sequence[AnyArray]) -> AnyArray:
        blocks = [
            (own[:, None, :, None, 0] * np.eye(count)[:, None, :, None] + xp.zeros(lanes)).reshape(-1, size, lanes)
            for own, count in zip(matrices, counts, strict=True)
            for size in [len(own) * count]
        ]
        return along_diagonal(blocks)[:, :, None]

    tangents = [
        joined([tangent if other is term else 0 * other.root for other in terms])
        for term in terms
        for tangent in term.tangents
    ]
    return Term(None, joined([t.root for t in terms]), xp.stack(tangents), joined([t.edge for t in terms]))


def _sum(cells: Any, rows: AnyArray) -> AnyArray:
    """(rows, ..., lanes) to (..., cells, lanes)."""
    summed = (cells @ rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:])
    return namespace(summed).moveaxis(summed, 0, -2)


def _relate(array: AnyArray, root: AnyArray, axis: int) -> AnyArray:
    xp = namespace(array)
    return array if root is None else xp.moveaxis(xp.tensordot(root, array, (0, axis)), 0, axis)


def _gain(root: AnyArray, products: AnyArray, fixed: int) -> AnyArray:
    """Λ(Λ' products Λ + I)⁻¹Λ', where the last `fixed` columns have no penalty."""
    product = matmul if products.ndim == 4 else times
    penalty = across(np.diag(1.0 * (np.arange(root.shape[1]) < root.shape[1] - fixed)), products)
    return product(root, product(invert(product(transpose(root), product(products, root)) + penalty), transpose(root)))
