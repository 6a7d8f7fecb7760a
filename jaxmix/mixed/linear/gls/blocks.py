"""The diagonal blocks of V, and the sums over them that `likelihood` needs.

    B = s s' ∘ Σ + zGz',    s = exp(Lλ)

Rows are multiplied by the roots of their weights beforehand. A place without a row has s = 0 and a one on the diagonal.
Arrays are NumPy's or JAX's. The first axis runs over the datasets, or has length one where they all share an array.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.stacks import add_at, inverse_and_logdet, merged

_MOST_VISITS_BY_CELL = 48
WORST_CONDITION = 1e12


class Point(NamedTuple):
    """The cells of Σ in all arms, the entries of the random effects' covariances, and λ: each (datasets, values).

    The first two end in a zero, for the independent pairs. As tangents they are (datasets, parameters, values).
    """

    residual: AnyArray
    random: AnyArray
    log_sd: AnyArray


class Stack(NamedTuple):
    """Blocks of T places. Each stands for `members` subjects, whose sums of products its `depth` copies of A share.

    - `columns`, (datasets, blocks, T, depth, m), is A, of whose outer effects a block has those in `outer`.
    - `members` is (datasets, blocks), and `present` (datasets, blocks, T).
    - `cell`, (blocks or 1, T, T), finds Σ in a `Point`, and `entry`, (1, effects, effects), finds G.
      Where the blocks are of `low_rank`, `cell` is only the diagonal, (1, T).
    - `z` is (datasets, blocks, T, effects), and `log_sd` is L, (datasets, blocks, T, columns).
    """

    columns: AnyArray
    members: AnyArray
    present: AnyArray
    z: AnyArray
    log_sd: AnyArray
    cell: AnyArray
    entry: AnyArray
    outer: AnyArray

    @property
    def is_low_rank(self) -> bool:
        return self.cell.ndim == 2

    def take(self, lanes: Any) -> "Stack":
        return Stack._make((*(part if len(part) == 1 else part[lanes] for part in self[:5]), *self[5:]))


class Inverse(ABC):
    """A stack at a point, with log det B. Matrices over A's columns are (datasets, blocks or 1, m, m)."""

    stack: Stack
    logdet: AnyArray

    @abstractmethod
    def products(self) -> AnyArray:
        """A'WA."""

    @abstractmethod
    def derivatives(
        self, tangents: Point, errors: AnyArray, traced: AnyArray, sign: AnyArray, exact: bool
    ) -> tuple[AnyArray, ...]:
        """tr(V_j slope); tr(V_j W V_k weight); the terms in λ of tr(V_jk slope); and the slope in Σ and in G.

        With E = WA `errors` `errors`' A'W and F = WA `traced` A'W,

            slope = W − E − F,    weight = sign (W − (1 + exact) F) + (1 − sign) E
        """

    @abstractmethod
    def changes(self, tangents: Point) -> AnyArray:
        """A'W V_j WA for each parameter."""

    @abstractmethod
    def second_changes(self, tangents: Point, mixing: AnyArray) -> AnyArray:
        """Σ_r A'W V_r W V_r WA, where the V_r are `mixing`, (1, r, parameters), times the V_j."""

    @property
    def _has_outer(self) -> bool:
        return self.stack.outer.shape[1] > 0

    def _by_owner(self, columns: AnyArray) -> AnyArray:
        """(..., blocks, T, depth, m) as matrices of m columns: one for each block that has its own, or one in all."""
        return merged(columns, -3, -1) if self._has_outer else merged(columns, -4, -1)[..., None, :, :]

    def _gram(self, left: AnyArray, right: AnyArray) -> AnyArray:
        return self._by_owner(left).mT @ self._by_owner(right)


class Dense(Inverse):
    """Derivatives are summed by cell where Σ has more parameters than visits and is all of B."""

    def __init__(self, stack: Stack, point: Point) -> None:
        self.stack, self.xp, size = stack, namespace(point.residual), stack.present.shape[-1]
        self.has_effects, self.has_log_sd = stack.z.shape[-1] > 0, stack.log_sd.shape[-1] > 0
        self._sizes, scale = (point.residual.shape[1], point.random.shape[1]), stack.present
        if self.has_log_sd:
            scale = scale * self.xp.exp((stack.log_sd * point.log_sd[:, None, None]).sum(-1))
        self.scales = scale[..., :, None] * scale[..., None, :]
        self.residual = self.scales * self.xp.take(point.residual, stack.cell, 1)
        absent = (1 - stack.present)[..., None] * np.eye(size)
        block = self.residual + absent
        if self.has_effects:
            block = block + stack.z @ point.random[:, stack.entry] @ stack.z.mT
        inverse, logdet = inverse_and_logdet(block)
        # Beside a pole of the likelihood, an inverse without digits can give any deviance at all.
        logdet = self.xp.where((inverse * block).max((-2, -1)) < WORST_CONDITION, logdet, np.nan)
        self.inverse, self.logdet = inverse - absent, (stack.members * logdet).sum(1)
        self.counted = stack.members[..., None, None] * self.inverse
        self.weighted = self._times(self.inverse, stack.columns)
        self._tangents: AnyArray = None

    def products(self) -> AnyArray:
        return self._gram(self.stack.columns, self.weighted)

    def _spread(self, matrix: AnyArray) -> AnyArray:
        """WA `matrix` A'W in each block."""
        half = (self._by_owner(self.weighted) @ matrix).reshape(self.weighted.shape)
        return merged(half, 3) @ merged(self.weighted, 3).mT

    def _outer_product(self, vector: AnyArray) -> AnyArray:
        """`_spread` for the matrix vv', given v of shape (datasets, blocks or 1, m, 1)."""
        image = (self._by_owner(self.weighted) @ vector).reshape(self.weighted.shape[:-1])
        return image * image.mT if image.shape[-1] == 1 else image @ image.mT

    def derivatives(
        self, tangents: Point, errors: AnyArray, traced: AnyArray, sign: AnyArray, exact: bool
    ) -> tuple[AnyArray, ...]:
        of_errors, of_traced, each = self._outer_product(errors), self._spread(traced), sign[..., None]
        slope = self.counted - of_errors - of_traced
        weight = each * (self.counted - (1 + exact) * of_traced) + (1 - each) * of_errors
        stack, xp, (lanes, _, size, _) = self.stack, self.xp, slope.shape
        in_cells, in_entries = add_at(slope * self.scales, stack.cell, self._sizes[0]), 0.0
        if self._is_by_cell(tangents):
            moves = merged(tangents.residual[..., stack.cell], 2)
            pairs = (merged(self.inverse, 2).mT @ merged(weight, 2)).reshape(lanes, size, size, size, size)
            pairs = moves @ pairs.transpose(0, 4, 1, 2, 3).reshape(lanes, size**2, size**2) @ moves.mT
            return (tangents.residual @ in_cells[..., None])[..., 0], pairs, 0.0, in_cells, in_entries
        moves, curvature = self._moves(tangents), 0.0
        pairs = merged(self.inverse[:, None] @ moves, 2) @ merged(moves @ weight[:, None], 2).mT
        if self.has_effects:
            in_entries = add_at(stack.z.mT @ slope @ stack.z, stack.entry, self._sizes[1])
        if self.has_log_sd:
            # Of the V_j only the residual ones change with λ, by V_j ∘ (l1' + 1l').
            counts = [tangents.residual.shape[1], tangents.random.shape[1], stack.log_sd.shape[-1]]
            shares = np.repeat([2.0, 0.0, 1.0], counts)[:, None]
            half = shares * (merged((moves * slope[:, None]).sum(-1), 2) @ merged(stack.log_sd, 1, 3))
            half = xp.concatenate([xp.zeros((*half.shape[:2], sum(counts[:2]))), half], -1)
            curvature = half + half.mT
        return (merged(moves, 2) @ merged(slope, 1)[..., None])[..., 0], pairs, curvature, in_cells, in_entries

    def changes(self, tangents: Point) -> AnyArray:
        if not self._is_by_cell(tangents):
            return self._gram(self.weighted[:, None], self._times(self._moves(tangents), self.weighted[:, None]))
        lanes, _, size, _, width = self.weighted.shape
        rows = merged(merged(self.weighted.swapaxes(2, 3), 3), 1, 3)
        by_cell = (rows.mT @ rows).reshape(lanes, size, width, size, width).swapaxes(2, 3)
        moves = merged(tangents.residual[..., self.stack.cell], 2)
        return (moves @ by_cell.reshape(lanes, size**2, width**2)).reshape(lanes, -1, 1, width, width)

    def second_changes(self, tangents: Point, mixing: AnyArray) -> AnyArray:
        if self._is_by_cell(tangents):
            moves = (mixing @ tangents.residual)[0][:, self.stack.cell[0]]
            middle = np.tensordot(self.inverse, np.tensordot(moves, moves, (0, 0)), ((2, 3), (1, 2)))
        else:
            moves = np.tensordot(mixing, self._moves(tangents)[0], 1)
            middle = (moves @ self.inverse[:, None] @ moves).sum(1)
        return self._gram(self.weighted, self._times(middle, self.weighted))

    def _is_by_cell(self, tangents: Point) -> bool:
        is_plain = len(self.stack.cell) == 1 and not (tangents.random.shape[1] or self.has_log_sd or self._has_outer)
        return is_plain and self.inverse.shape[-1] < min(tangents.residual.shape[1], _MOST_VISITS_BY_CELL + 1)

    def _moves(self, tangents: Point) -> AnyArray:
        """V_j, (datasets, parameters, blocks, T, T)."""
        if self._tangents is None:
            stack, xp = self.stack, self.xp
            parts = [self.scales[:, None] * xp.take(tangents.residual, stack.cell, 2)]
            if tangents.random.shape[1]:
                parts.append(stack.z[:, None] @ tangents.random[..., stack.entry] @ stack.z.mT[:, None])
            if self.has_log_sd:
                columns = xp.moveaxis(stack.log_sd, -1, 1)
                parts.append(self.residual[:, None] * (columns[..., :, None] + columns[..., None, :]))
            lanes = len(self.inverse)
            parts = [own if len(own) == lanes else xp.repeat(own, lanes, 0) for own in parts]
            self._tangents = xp.concatenate(parts, 1) if parts[1:] else parts[0]
        return self._tangents

    @staticmethod
    def _times(matrices: AnyArray, columns: AnyArray) -> AnyArray:
        flat = merged(columns, -2)
        product = matrices * flat if matrices.shape[-1] == 1 else matrices @ flat
        return product.reshape(*product.shape[:-1], *columns.shape[-2:])
