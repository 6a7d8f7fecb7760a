"""How the variances of a linear mixed model bear on the errors of its coefficients, for many datasets at once.

Near its estimates, a model for counts or categories behaves as the linear one with V = W⁻¹ + ZΨZ'. With
Φ = (X'V⁻¹X)⁻¹, P = V⁻¹ − V⁻¹XΦX'V⁻¹ and the change V_k of V along each parameter of Ψ, this gives

    ∂Φ/∂ψ_k = ΦX'V⁻¹V_kV⁻¹XΦ,    REML's information = tr(P V_k P V_l) / 2

The first grouping is eliminated group by group. The effects of any others join X in a dense border. Arrays are
NumPy's or JAX's, with the lanes last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import (
    LARGEST_UNROLLED,
    across,
    along_diagonal,
    identity,
    matmul,
    sum_products,
    sweep,
    transpose,
)
from jaxmix.numerics.linear_maps import linear_map

_LARGEST_WITHOUT_BLAS = 36
_SINGULAR = 1e-14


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
    """Φ as `vcov`, its `slopes`, REML's `information`, the `traces` tr(P V_k), and the `rank` of P.

    `score` is that of the plain likelihood. At its maximum that is zero, except across a boundary.
    """

    vcov: AnyArray
    slopes: AnyArray
    information: AnyArray
    traces: AnyArray
    score: AnyArray
    rank: AnyArray

    def with_scale(self) -> "Sensitivity":
        """With a last parameter that multiplies all of V, as an estimated dispersion does."""
        xp, traces = namespace(self.vcov), self.traces
        last = xp.concatenate([traces, self.rank[None]])
        information = xp.concatenate([xp.concatenate([self.information, traces[:, None] / 2], 1), last[None] / 2])
        slopes, score = xp.concatenate([self.slopes, self.vcov[None]]), xp.concatenate([self.score, 0 * last[-1:]])
        return Sensitivity(self.vcov, slopes, information, last, score, self.rank)

    def keeping_variances(self, added: AnyArray) -> "Sensitivity":
        """Where the mean fixes each row's variance: every parameter takes from the scale the share `added` by it."""
        xp, scaled = namespace(self.vcov), self.with_scale()
        turn = xp.concatenate([identity(len(added)) + 0 * added, -added[:, None]], 1)
        return self._replace(
            slopes=self.slopes - added[:, None, None] * self.vcov,
            information=matmul(turn, matmul(scaled.information, transpose(turn))),
            traces=self.traces - added * self.rank,
        )


def sensitivity(sums: Sums, terms: Sequence[Term], x: AnyArray, weights: AnyArray, scores: AnyArray) -> Sensitivity:
    """From X, (rows, columns, lanes), and each row's weight W and score at the conditional modes, (rows, lanes)."""
    xp, (lead, *others), columns = namespace(weights), terms, x.shape[1]
    own, coupling, border = _cross_products(sums, terms, x, weights)
    gain = _gain(lead.root, own, 0)
    taken = matmul(gain, coupling)
    border = border - _inner(coupling, taken)
    own, coupling = own - matmul(own, matmul(gain, own)), coupling - matmul(own, taken)

    totals = [_sum(level, term.values * scores[:, None]) for level, term in zip(sums.levels, terms, strict=True)]
    totals = [_relate(total, root, 1) for total, root in zip(totals, sums.related, strict=True)]
    rest = _as_one_group(others, [total.shape[1] for total in totals[1:]]) if others else None
    root = along_diagonal([*([rest.root[:, :, 0]] if rest else []), identity(columns) + 0 * weights[0]])
    inverse = _gain(root, border, columns) if rest else _inverse(border)
    vcov, size = inverse[-columns:, -columns:], len(inverse) - columns

    flat = transpose(coupling).reshape(len(inverse), -1, weights.shape[1])
    solved = transpose(_times(inverse, flat).reshape(transpose(coupling).shape))
    leverage = matmul(coupling, transpose(solved))
    moved = [matmul(tangent, solved) for tangent in lead.tangents]
    left = _stack([matmul(own - 2 * leverage, tangent) for tangent in lead.tangents], own)
    right = _stack([matmul(tangent, own) for tangent in lead.tangents], own)
    # K F_k, where F_k = C'E_kC for the coupling C, and K is the border's inverse.
    spread = _stack([_inner(each, coupling) for each in moved], inverse)
    information = _traces(left, right) + _traces(spread, spread.swapaxes(1, 2))
    parts = [_Part(lead, own - leverage, solved[:, -columns:], totals[0])]

    if rest:
        left_over = (identity(len(inverse)) - _times(inverse, border))[:, :size]
        projected = _times(border[:size], left_over)
        between = transpose(_times(transpose(left_over), flat).reshape(size, *own.shape[1:]))
        through = _stack([_inner(between, matmul(tangent, between)) for tangent in lead.tangents], projected)
        tangents = rest.tangents[:, :, :, 0]
        changed = _stack([_times(projected, tangent) for tangent in tangents], projected)
        side = _traces(through, tangents)
        lower = xp.concatenate([transpose(side), _traces(changed, changed.swapaxes(1, 2))], 1)
        information = xp.concatenate([xp.concatenate([information, side], 1), lower])
        total = xp.concatenate([each.reshape(-1, 1, each.shape[-1]) for each in totals[1:]])
        parts.append(_Part(rest, projected[:, :, None], -transpose(left_over[-columns:])[:, :, None], total))

    slopes = [_inner(part.pull, matmul(tangent, part.pull)) for part in parts for tangent in part.term.tangents]
    traces = xp.concatenate([_along(part.term.tangents, part.projected) for part in parts])
    score = _score_across_boundaries(parts, _inverse(vcov), (x * scores[:, None]).sum(0))
    rank = (weights > 0).sum(0) - 1.0 * columns
    return Sensitivity(vcov, _stack(slopes, vcov), (information + transpose(information)) / 4, traces, score, rank)


def information_by_group(sums: Sums, term: Term, x: Floats, weights: Floats) -> Floats:
    """X'V⁻¹X of each group of a lone grouping, (columns, columns, groups, lanes)."""
    own, coupling, _ = _cross_products(sums, [term], x, weights)
    whole = _sum(sums.levels[0], (x * weights[:, None])[:, :, None] * x[:, None])
    return whole - matmul(transpose(coupling), matmul(_gain(term.root, own, 0), coupling))


class _Part(NamedTuple):
    """For each group of a term: Z'PZ; the `pull` Z'V⁻¹XΦ of its effects on the coefficients; and Z' times the scores."""

    term: Term
    projected: AnyArray
    pull: AnyArray
    total: AnyArray


def _score_across_boundaries(parts: Sequence[_Part], precision: AnyArray, of_coefficients: AnyArray) -> AnyArray:
    """[u'E u − tr(Z'V⁻¹Z E)] / 2 for u = Z'V⁻¹(y − Xβ), along the part E of each tangent that has no variance.

    Conditional modes of sparse responses vary less than the linear model says. Along Ψ itself the true score is zero,
    which tells by how much.
    """
    xp, found = namespace(precision), []
    for term, projected, pull, total in parts:
        u = total - (pull * of_coefficients[:, None]).sum(1)
        expected = projected + matmul(pull, matmul(precision[:, :, None], transpose(pull)))
        outward = [_on_groups(term.edge, _on_groups(tangent, term.edge)) for tangent in term.tangents]
        directions = [_on_groups(term.root, transpose(term.root)), *outward]
        found.append([xp.concatenate([_along(e[None], m) for e in directions]) for m in (u[:, None] * u, expected)])
    observed, expected = (sum(each[side][0] for each in found) for side in (0, 1))
    shortfall = xp.maximum(expected / xp.where(observed > 0, observed, np.inf), 1.0)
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
    upper[last, last] = _contract(transpose(x) * weights, transpose(x))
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
    times = matmul if products.ndim == 4 else _times
    penalty = across(np.diag(1.0 * (np.arange(len(root)) < len(root) - fixed)), products)
    return times(root, times(_inverse(times(transpose(root), times(products, root)) + penalty), transpose(root)))


def _inverse(matrix: AnyArray) -> AnyArray:
    """Of positive definite matrices. That of any other is of no use, but raises no error."""
    if namespace(matrix) is not np:
        return sweep(matrix, len(matrix)).inverse
    flat = matrix.reshape(*matrix.shape[:2], -1)
    if len(matrix) <= 2 * LARGEST_UNROLLED and flat.shape[2] > len(matrix) ** 2:
        root = inverse_root(flat, _SINGULAR)[0]
        return matmul(root, transpose(root)).reshape(matrix.shape)
    stack = flat.transpose(2, 0, 1)
    try:
        inverse = np.linalg.inv(stack)
    except np.linalg.LinAlgError:
        inverse = np.linalg.pinv(np.where(np.isfinite(stack), stack, 0.0), hermitian=True)
    return inverse.transpose(1, 2, 0).reshape(matrix.shape)


def _contract(left: AnyArray, right: AnyArray) -> AnyArray:
    """left right' for (i, n, lanes) and (j, n, lanes), by BLAS where that pays."""
    if namespace(left, right) is np and len(left) * len(right) > _LARGEST_WITHOUT_BLAS:
        left, right = (np.ascontiguousarray(own.transpose(2, 0, 1)) for own in (left, right))
        return (left @ right.mT).transpose(1, 2, 0)
    return sum_products(left, right)


def _times(left: AnyArray, right: AnyArray) -> AnyArray:
    is_large = namespace(left, right) is np and len(left) * len(right) > _LARGEST_WITHOUT_BLAS
    return _contract(left, transpose(right)) if is_large else matmul(left, right)


def _on_groups(left: AnyArray, right: AnyArray) -> AnyArray:
    """`matmul` for arrays by group, of which a single one may be large."""
    return (
        _times(left[:, :, 0], right[:, :, 0])[:, :, None]
        if left.shape[2] == right.shape[2] == 1
        else matmul(left, right)
    )


def _inner(left: AnyArray, right: AnyArray) -> AnyArray:
    """Σ left_g' right_g for arrays of shape (k, columns, groups, lanes)."""
    return _contract(*(transpose(own).reshape(own.shape[1], -1, own.shape[3]) for own in (left, right)))


def _traces(left: AnyArray, right: AnyArray) -> AnyArray:
    """The sum of the products of the entries of each of `left` with each of `right`, (left, right, lanes)."""
    return _contract(*(own.reshape(len(own), int(np.prod(own.shape[1:-1])), own.shape[-1]) for own in (left, right)))


def _along(tangents: AnyArray, matrix: AnyArray) -> AnyArray:
    """Σ_g tr(tangent_g matrix_g), (tangents, lanes)."""
    matrix = matrix.sum(2, keepdims=True) if tangents.shape[3] == 1 else matrix
    return (tangents * matrix).sum((1, 2, 3))


def _stack(arrays: Sequence[AnyArray], like: AnyArray) -> AnyArray:
    return namespace(like).stack(arrays) if arrays else like[None][:0]
