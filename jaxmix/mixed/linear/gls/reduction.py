"""From some datasets to the stacks of blocks that the likelihood takes. Arrays have the datasets first."""

from typing import Any, NamedTuple

import numpy as np

from jaxmix.mixed.design.columns import Columns
from jaxmix.mixed.linear.gls.blocks import Stack
from jaxmix.mixed.linear.gls.device import Placed
from jaxmix.mixed.linear.gls.layout import Blocks, Layout, Slots
from jaxmix.mixed.linear.gls.pooling import pool
from jaxmix.mixed.linear.reduction import failure_of
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.stacks import add_at, cholesky, lower_inverse, merged
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile

_ALIASED = 1e-10


class Reduced(NamedTuple):
    """The stacks hold the residuals from `least_squares`, over their root mean square `unit`.

    `log_weights` is the sum of the logs of the weights. A dataset with a `failure` has no rows in the stacks.
    They may also be `placed` on the device.
    """

    stacks: list[Stack]
    least_squares: Floats
    unit: Floats
    nobs: Ints
    log_weights: Floats
    failure: Ints
    placed: Placed | None = None

    def moments(self, cells: int) -> tuple[Floats, Floats]:
        """The sum of the products of the residuals in each cell of Σ, and their count."""
        sums = counts = np.zeros((len(self.unit), cells))
        for stack in self.stacks:
            residuals, seen = stack.columns[..., -1], stack.present * stack.members[..., None]
            if stack.is_low_rank:
                products = residuals[..., 0] ** 2, seen
            elif len(stack.cell) == 1:
                flat = merged(residuals.swapaxes(1, 2), 2)
                products = (flat @ flat.mT)[:, None], (seen.mT @ stack.present)[:, None]
            else:
                products = residuals @ residuals.mT, seen[..., None] * stack.present[..., None, :]
            sums, counts = (
                total + add_at(own, stack.cell, cells) for total, own in zip((sums, counts), products, strict=True)
            )
        return sums, counts


def reduce(layout: Layout, columns: Columns, tile: Tile) -> Reduced:
    """A missing response is a lost row, as is one with a weight of zero."""
    rows = columns.at(tile.covariates)
    weights, y = rows.weights.T, (tile.responses - rows.offset).T
    present = ~np.isnan(tile.responses.T) & (weights != 0) & (True if tile.observed is None else tile.observed.T)
    present, root = present[:1] if (present == present[0]).all() else present, np.sqrt(weights)
    x, y, *values = (
        _kept(own * root[..., None], present) for own in (rows.x.T, y[..., None], *(v.T for v in rows.values))
    )
    log_sd = np.zeros((1, y.shape[1], 0)) if rows.log_sd is None else _kept(rows.log_sd.T, present)
    least_squares, residuals, failure = _least_squares(x, y[..., 0], present)
    for own in (*values, log_sd):
        failure = np.where(np.isfinite(own).all((1, 2)), failure, Failure.NOT_FINITE.value)
    nobs = np.broadcast_to(present.sum(1), failure.shape)
    unit, log_weights = np.sqrt(np.vecdot(residuals, residuals) / nobs), np.where(present, np.log(weights), 0.0).sum(1)
    residuals /= unit[:, None]
    if failure.any():
        present = present & (failure == Failure.NONE.value)[:, None]
        x, residuals = _kept(x, present), np.where(present, residuals, 0.0)
    stacks = [own for blocks in layout.stacks for own in _stacks(blocks, present, x, residuals, values, log_sd)]
    return Reduced(stacks, least_squares, unit, nobs, log_weights + 0 * unit, failure)


def _kept(columns: Floats, present: Bools) -> Floats:
    """Zeros in the lost rows, unless the datasets share the columns and not the rows."""
    return columns if len(columns) < len(present) or present.all() else np.where(present[..., None], columns, 0.0)


def _least_squares(x: Floats, y: Floats, present: Bools) -> tuple[Floats, Floats, Ints]:
    if len(x) < len(present) and x.shape[2] <= len(present):
        gram = (present @ merged(x[0, :, :, None] * x[0, :, None], 1)).reshape(len(present), *2 * [x.shape[2]])
    else:
        gram = (x * present[..., None]).mT @ x
    root, total = cholesky(gram), np.vecdot(y, y) + 0 * gram.sum((1, 2))
    sizes = gram.diagonal(0, 1, 2).max(1, keepdims=True, initial=0.0)
    is_aliased = ~(root.diagonal(0, 1, 2) ** 2 > _ALIASED * sizes).all(1)
    inverse = lower_inverse(np.where(is_aliased[:, None, None], np.eye(x.shape[2]), root))
    coef = np.vecmat(np.matvec(inverse, y @ x[0] if len(x) == 1 else np.vecmat(y, x)), inverse)
    residuals = (y - (coef @ x[0].T if len(x) == 1 else np.matvec(x, coef))) * present
    failure = failure_of(np.vecdot(residuals, residuals), total)
    failure = np.where(is_aliased & np.isfinite(total), Failure.ALIASED.value, failure)
    return coef, residuals, np.where(present.sum(1) <= x.shape[2], Failure.TOO_FEW_ROWS.value, failure)


def _stacks(blocks: Blocks, present: Bools, x: Floats, y: Floats, values: list[Floats], log_sd: Floats) -> list[Stack]:
    """The blocks that `pool` can join, and the others."""
    rows, is_row = blocks.rows, blocks.rows >= 0

    def placed(columns: Floats) -> Floats:
        return columns[:, rows] if is_row.all() else columns[:, rows] * is_row[..., None]

    def effects(slots: list[Slots]) -> Floats:
        return _joined([np.zeros((1, *rows.shape, 0)), *(own.spread(placed(values[own.grouping])) for own in slots)])

    present, x, y = present[:, rows] & is_row, placed(x), placed(y[..., None])
    z, log_sd, outer, stacks = effects(blocks.inner_slots), placed(log_sd), effects(blocks.outer_slots), []
    shared: Any = blocks.cell, blocks.entry, blocks.outer
    is_alike = len(blocks.cell) == 1 and not log_sd.size and not outer.size
    if is_alike and (common := _common(z, present)) is not None and (pooled := pool(present, x, y[..., 0])):
        seen = pooled.patterns[None].astype(float)
        stacks.append(
            Stack(pooled.columns, pooled.members, seen, common * seen[..., None], seen[..., None][..., :0], *shared)
        )
        if not pooled.left.any():
            return stacks
        order = np.argsort(~pooled.left, 1, kind="stable")[:, : pooled.left.sum(1).max()]
        parts: list[Any] = [present & pooled.left[..., None], x, y, z, log_sd, outer]
        present, x, y, z, log_sd, outer = (
            own[0][order] if len(own) == 1 else own[np.arange(len(own))[:, None], order] for own in parts
        )
    columns, seen = _joined([outer, x, y]) * present[..., None], present.astype(float)
    return [
        *stacks,
        Stack(columns[..., None, :], np.ones((1, seen.shape[1])), seen, z * seen[..., None], log_sd, *shared),
    ]


def _common(z: Floats, present: Bools) -> Floats | None:
    """The values of the effects at each visit, where those are the same for all subjects."""
    seen = present.any(0)[..., None]
    common = (z[0] * seen).sum(0) / np.maximum(seen.sum(0), 1)
    return common if not z.size or (len(z) == 1 and abs((z[0] - common) * seen).max() < 1e-12) else None


def _joined(parts: list[Floats]) -> Floats:
    lanes = max(map(len, parts))
    return np.concatenate([np.broadcast_to(part, (lanes, *part.shape[1:])) for part in parts], -1)
