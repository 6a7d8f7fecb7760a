"""The ML and REML criteria of y ~ N(Xβ, V), with their first and second derivatives.

    −2 log L = log det V + [log det X'V⁻¹X] + y'Py,    V = B + ZGZ'

B is block diagonal, and holds the residuals and the random effects that stay inside a block. Z has the outer effects,
which reach across blocks. With W = B⁻¹ and A = [Z X y], everything follows from sums over the blocks:

    P = W − WAΩA'W,    Py = WAe,    C = A'WA,    C_j = A'W V_j WA,    tr(V_j W V_k Y)

where V_j = ∂V/∂φ_j. The Hessian is 2 y'P V_j P V_k Py − tr(P V_j P V_k) + tr((P − Pyy'P) V_jk), where ML has V⁻¹ for P
in the traces. It is written out because autodiff would need a pass for each of some hundred parameters, and a
compilation for each design. Arrays are NumPy's or JAX's, with the datasets first.
"""

from typing import NamedTuple

import numpy as np

from jaxmix.mixed.linear.gls.blocks import Dense, Inverse, Point, Stack
from jaxmix.mixed.linear.gls.low_rank import LowRank
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.stacks import add_at, inverse_and_logdet, merged


class Outer(NamedTuple):
    """G of the q outer effects is `relation` times the entries of the covariances at `entry`, both (q, q)."""

    entry: AnyArray
    relation: AnyArray


class Derivatives(NamedTuple):
    """The terms in V_jk are left to the caller, who gets the deviance's `slope` in a `Point`.

    `coef_slopes`, (datasets, k, p), and `vcov_slopes`, (datasets, k, p, p), are the derivatives of the estimates.
    """

    gradient: AnyArray
    hessian: AnyArray
    slope: Point
    coef_slopes: AnyArray = None
    vcov_slopes: AnyArray = None


class Evaluated(NamedTuple):
    deviance: AnyArray
    coef: AnyArray
    vcov: AnyArray
    derivatives: Derivatives


def evaluate(
    stacks: list[Stack], outer: Outer | None, point: Point, tangents: Point, observed: AnyArray, reml: bool, exact: bool
) -> Evaluated:
    """See `Solved` and its `differentiate`."""
    solved = Solved(stacks, outer, point, reml)
    return Evaluated(solved.deviance, solved.coef, solved.vcov, solved.differentiate(tangents, observed, exact))


class Solved:
    """The criterion at a point. `deviance` lacks the constants, and `vcov` is (X'V⁻¹X)⁻¹."""

    def __init__(self, stacks: list[Stack], outer: Outer | None, point: Point, reml: bool) -> None:
        self.point, self.outer, self.reml, self.xp = point, outer, reml, namespace(point.residual)
        self.effects = 0 if outer is None else len(outer.entry)
        self.width = self.effects + stacks[0].columns.shape[-1] - stacks[0].outer.shape[1]
        self.blocks = [(LowRank if stack.is_low_rank else Dense)(stack, point) for stack in stacks]
        self.products: AnyArray = sum(self._gathered(own, own.products()) for own in self.blocks)
        self._eliminate(sum(own.logdet for own in self.blocks))

    def _eliminate(self, logdet: AnyArray) -> None:
        xp, q, products = self.xp, self.effects, self.products
        lanes, p = len(products), self.width - q - 1
        # `columns` are the combinations of A's that W turns into V⁻¹[X y].
        columns, border = xp.eye(p + 1) + xp.zeros((lanes, 1, 1)), products
        of_effects: AnyArray = 0.0
        if self.outer is not None:
            covariance = self.point.random[:, self.outer.entry] * self.outer.relation
            system = np.eye(q) + covariance @ products[:, :q, :q]
            system[~np.isfinite(system).all((1, 2))] = np.eye(q)
            of_effects = np.zeros(products.shape)
            # Products with the first part of the solution would lose twice the digits where G is large.
            right = [covariance, np.eye(q) + 0 * covariance, covariance @ products[:, :q, q:]]
            of_effects[:, :q, :q], self._shrinkage, modes = np.split(
                np.linalg.solve(system, np.concatenate(right, 2)), [q, 2 * q], 2
            )
            columns = np.concatenate([-modes, columns], 1)
            border, logdet = products[:, q:] @ columns, logdet + np.linalg.slogdet(system)[1]
        self.vcov, of_fixed = inverse_and_logdet(border[:, :p, :p])
        self.coef = (self.vcov @ border[:, :p, p:])[..., 0]
        self.deviance = logdet + self.reml * of_fixed + border[:, p, p] - (self.coef * border[:, p, :p]).sum(1)
        self.errors = columns[..., p:] - columns[..., :p] @ self.coef[..., None]
        self.to_coef = columns[..., :p] @ self.vcov
        self.omega = self.to_coef @ columns[..., :p].mT + of_effects
        self.traced = self.omega if self.reml else of_effects + 0 * self.omega

    def differentiate(self, tangents: Point, observed: AnyArray, exact: bool) -> Derivatives:
        """The Hessian is the expected one where `observed`, (datasets,), is 0, and the observed one where it is 1.

        Unless `exact`, it leaves out the products of the C_j, which cost the most and are smaller by the share of the
        subjects that X takes. That is for models without outer effects.
        """
        sign = (1 - 2 * observed)[:, None, None]
        parts = [
            own.derivatives(tangents, self._local(own, self.errors), self._local(own, self.traced), sign, exact)
            for own in self.blocks
        ]
        gradient, hessian, curvature, in_cells, in_entries = (sum(own) for own in zip(*parts, strict=True))
        found = Derivatives(gradient, hessian + observed[:, None, None] * curvature, Point(in_cells, in_entries, None))
        if not exact:
            return found
        changes = sum(self._gathered(own, own.changes(tangents)) for own in self.blocks)
        moved, traced = (changes @ self.errors[:, None])[..., 0], self.traced[:, None] @ changes
        products = sign * (merged(traced, 2) @ merged(traced.mT, 2).mT) - (1 - sign) * (moved @ self.omega @ moved.mT)
        found = found._replace(
            hessian=found.hessian + products,
            coef_slopes=-moved @ self.to_coef,
            vcov_slopes=self.to_coef.mT[:, None] @ changes @ self.to_coef[:, None],
        )
        return found if self.outer is None else self._with_outer(found, changes, tangents, sign)

    def _with_outer(self, found: Derivatives, changes: AnyArray, tangents: Point, sign: AnyArray) -> Derivatives:
        """Add what V_j = Z G_j Z' gives.

        PZ is formed first. Expanding it in the products would lose twice the digits where G is large.
        """
        assert self.outer is not None
        side, (which, moves) = self.products[..., : self.effects].mT, self._outer_tangents(tangents)
        projected, traced = self._projected(reml=True), self._projected(self.reml)
        errors, to_coef, among = side @ self.errors, side @ self.to_coef, side @ traced
        slope, moved, half = among - errors @ errors.mT, np.matvec(moves, errors.mT), moves @ among[:, None]
        with_inner = sign * (merged(traced[:, None] @ moves @ traced.mT[:, None], 2) @ merged(changes, 2).mT)
        with_inner += (1 - sign) * (moved @ projected.mT @ np.matvec(changes, self.errors.mT).mT)
        with_outer = sign * (merged(half, 2) @ merged(half.mT, 2).mT)
        with_outer += (1 - sign) * (moved @ side @ projected @ moved.mT)
        found.gradient[:, which] += np.matvec(merged(moves, 2), merged(slope, 1))
        found.hessian[:, which] += with_inner
        found.hessian[..., which] += with_inner.mT
        found.hessian[:, which[:, None], which] += with_outer
        found.coef_slopes[:, which] -= moved @ to_coef
        found.vcov_slopes[:, which] += to_coef.mT[:, None] @ moves @ to_coef[:, None]
        random = found.slope.random + add_at(slope * self.outer.relation, self.outer.entry, self.point.random.shape[1])
        return found._replace(slope=found.slope._replace(random=random))

    def _projected(self, reml: bool) -> AnyArray:
        """The combinations of A's columns that W turns into PZ or, unless `reml`, into V⁻¹Z."""
        own = np.pad(self._shrinkage, [(0, 0), (0, self.width - self.effects), (0, 0)])
        return own - self.to_coef @ (self.products[:, self.effects : -1] @ own) if reml else own

    def _outer_tangents(self, tangents: Point) -> tuple[AnyArray, AnyArray]:
        """The parameters that move G, with its derivatives in them."""
        assert self.outer is not None
        own = np.flatnonzero(tangents.random[..., np.unique(self.outer.entry)].any((0, 2)))
        return tangents.residual.shape[1] + own, tangents.random[:, own][..., self.outer.entry] * self.outer.relation

    def inflation(self, tangents: Point, errors: AnyArray) -> AnyArray:
        """Kenward and Roger's Φ Σ_r X'V⁻¹V_r P V_r V⁻¹X Φ, for one dataset whose φ has the independent `errors`."""
        mixed = errors.T[None]
        changes = sum(self._gathered(own, own.changes(tangents)) for own in self.blocks)
        changes = (mixed @ merged(changes, 2)).reshape(1, -1, self.width, self.width)
        total = sum(self._gathered(own, own.second_changes(tangents, mixed)) for own in self.blocks)
        moved = changes @ self.to_coef[:, None]
        total = self.to_coef.mT @ total @ self.to_coef - (moved.mT @ self.omega[:, None] @ moved).sum(1)
        if self.outer is not None:
            side, (which, moves) = self.products[..., : self.effects].mT, self._outer_tangents(tangents)
            outer = np.tensordot(mixed[0][:, which], (moves @ (side @ self.to_coef)[:, None])[0], 1)
            crossed = ((self._projected(reml=True) @ outer).mT @ (moved + side.mT @ outer / 2)).sum(1)
            total = total + crossed + crossed.mT
        return total[0]

    def _columns(self, own: Inverse) -> AnyArray:
        """The places of each block's own columns among A's, (blocks, m)."""
        outer = own.stack.outer
        shared = np.broadcast_to(np.arange(self.effects, self.width), (len(outer), self.width - self.effects))
        return np.concatenate([outer, shared], 1)

    def _gathered(self, own: Inverse, products: AnyArray) -> AnyArray:
        if self.outer is None:
            return products[..., 0, :, :]
        places = self._columns(own)[:, :, None] * self.width + self._columns(own)[:, None]
        return add_at(products, places, self.width**2).reshape(*products.shape[:-3], self.width, self.width)

    def _local(self, own: Inverse, matrix: AnyArray) -> AnyArray:
        """Each block's part of a square matrix, or of a column, over A's columns."""
        if self.outer is None:
            return matrix[:, None]
        columns = self._columns(own)
        return matrix[:, columns] if matrix.shape[2] == 1 else matrix[:, columns[:, :, None], columns[:, None]]
