"""Blocks of independent residuals and a few random effects, at a cost that is linear in their rows.

With each row divided by its residual sd, Woodbury's identity gives

    B = I + zGz',    W = I − zMz',    M = (I + Gz'z)⁻¹G

V_j is zG_jz' for a parameter of the effects, and diag(2l) for the coefficient of a column l of `log_sd`.
"""

import numpy as np

from jaxmix.mixed.linear.gls.blocks import WORST_CONDITION, Inverse, Point, Stack
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.stacks import add_at, merged


class LowRank(Inverse):
    def __init__(self, stack: Stack, point: Point) -> None:
        self.stack, self.point, self.xp = stack, point, (xp := namespace(point.residual))
        log_sd = (stack.log_sd * point.log_sd[:, None, None]).sum(-1) + xp.log(point.residual[:, :1, None]) / 2
        scale = (stack.present * xp.exp(-log_sd))[..., None]
        self.z, self.columns = scale * stack.z, scale * stack.columns[..., 0, :]
        covariance, identity = point.random[:, stack.entry], np.eye(stack.z.shape[-1])
        system = identity + covariance @ (self.z.mT @ self.z)
        has_digits = abs(system).max((-2, -1)) < WORST_CONDITION
        system = xp.where(has_digits[..., None, None], system, identity)
        self.shrinkage = xp.linalg.inv(system)
        self.middle = self.shrinkage @ covariance
        logdet = xp.linalg.slogdet(system)[1] + 2 * (stack.present * log_sd).sum(-1)
        self.logdet = xp.where(has_digits, logdet, np.nan).sum(1)
        self.weighted = self._solve(self.columns[:, None])[:, 0]
        # The diagonals of the V_j for `log_sd`, (datasets, columns, blocks, T).
        self._diagonals = 2 * xp.moveaxis(stack.log_sd, -1, 1)
        self._moved: AnyArray = None

    def products(self) -> AnyArray:
        return self._gram(self.columns[..., None, :], self.weighted[..., None, :])

    def derivatives(
        self, tangents: Point, errors: AnyArray, traced: AnyArray, sign: AnyArray, exact: bool
    ) -> tuple[AnyArray, ...]:
        xp, z, weighted, diagonals = self.xp, self.z, self.weighted, merged(self._diagonals, 2)
        squares, each = errors @ errors.mT, sign[..., None]
        of_slope, of_weight = squares + traced, (1 - each) * squares - each * (1 + exact) * traced
        leverage, weighted_z, side = (z @ self.middle * z).sum(-1), z @ self.shrinkage, z.mT @ weighted
        on_diagonal = merged(self.stack.present - leverage - (weighted @ of_slope * weighted).sum(-1), 1)[:, None]
        in_effects = z.mT @ weighted_z - side @ of_slope @ side.mT
        in_entries = add_at(in_effects, self.stack.entry, self.point.random.shape[1])
        gradient = xp.concatenate(
            [(tangents.random * in_entries[:, None]).sum(-1), (diagonals * on_diagonal).sum(-1)], 1
        )
        moved = self._moves(tangents)
        pairs = merged(self._solve(moved), 2) @ merged(moved @ of_weight[:, None], 2).mT
        pairs = pairs + sign * self._traces(tangents, weighted_z, leverage)
        curvature = xp.pad(diagonals * on_diagonal @ diagonals.mT, [(0, 0), *2 * [(tangents.random.shape[1], 0)]])
        return gradient, pairs, curvature, xp.zeros(self.point.residual.shape), in_entries

    def changes(self, tangents: Point) -> AnyArray:
        return self._gram(self.weighted[:, None, ..., None, :], self._moves(tangents)[..., None, :])

    def second_changes(self, tangents: Point, mixing: AnyArray) -> AnyArray:
        moved = np.tensordot(mixing, self._moves(tangents)[0], 1)
        return self._gram(moved[..., None, :], self._solve(moved)[..., None, :]).sum(1)

    def _traces(self, tangents: Point, weighted_z: AnyArray, leverage: AnyArray) -> AnyArray:
        """tr(V_j W V_k W)."""
        slopes, z, diagonals = tangents.random[..., self.stack.entry], self.z[:, None], self._diagonals[..., None]
        of_effects = slopes @ (self.z.mT @ weighted_z)[:, None]
        crossed = merged(slopes, 2) @ merged((weighted_z.mT[:, None] @ (diagonals * weighted_z[:, None])).sum(2), 2).mT
        of_sds, flat = self.middle[:, None] @ (z.mT @ (diagonals * z)), merged(diagonals, 2)
        by_row = flat * merged(self.stack.present - 2 * leverage, 1)[:, None] @ flat.mT
        first, last = (merged(own, 2) @ merged(own.mT, 2).mT for own in (of_effects, of_sds))
        return self.xp.block([[first, crossed], [crossed.mT, last + by_row]])

    def _moves(self, tangents: Point) -> AnyArray:
        """V_j WA, (datasets, parameters, blocks, T, m)."""
        if self._moved is None:
            z, weighted = self.z[:, None], self.weighted[:, None]
            of_effects = z @ (tangents.random[..., self.stack.entry] @ (z.mT @ weighted))
            self._moved = self.xp.concatenate([of_effects, self._diagonals[..., None] * weighted], 1)
        return self._moved

    def _solve(self, columns: AnyArray) -> AnyArray:
        """W times columns of shape (datasets, any, blocks, T, m)."""
        return columns - self.z[:, None] @ (self.middle[:, None] @ (self.z.mT[:, None] @ columns))
