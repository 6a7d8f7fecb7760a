"""The deviance of some datasets as a function of their parameters: its minimum, its curvature and its precision."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxmix.mixed.fitting.estimate import Start
from jaxmix.mixed.fitting.search import Found, Free, Search
from jaxmix.mixed.generalized.estimate import estimate, kernel
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.packing import Packed, pack

INTEGRATION_TOLERANCE = 1e-4

# So small a step lets the modes settle in one iteration.
_STEP = 3e-5
# The derivative in a dispersion is a difference of terms as large as the counts, and needs a longer one.
_DISPERSION_STEP = 3e-3
_LONGEST_STEP = 0.3
_ZERO = 1e-6
_ROUNDING = 1e-15
_ROUNDING_OF_RULES = 30.0
_FLAT = 1e-7
_SADDLE = -1e-2
_NEAR_MINIMUM = 1e-3
# A √α this many times the least that counts is about three standard errors from zero in α.
_WEAK_DISPERSION = 45.0
_LARGEST_START = 10.0
_INVOLVED = 0.05


@dataclass(frozen=True, kw_only=True)
class ProbingSearch(Search):
    """A search over `size` parameters, whose compiled code also probes the gradient around a point."""

    size: int
    # `Surface.examine` takes up a search that failed, and unlike L-BFGS needs no further compilation.
    tries_twice = False

    def run(self, statistics: Packed, guess: Floats, free: Free | None = None) -> tuple[Found, Bools]:
        """Where further starts are not the rule, a fit that ends on a boundary still gets them."""
        found, singular = super().run(statistics, guess, free)
        again = np.flatnonzero(singular & np.isfinite(found.minimum.unpack().value))
        if not self.multimodal and len(again) and free is not None:
            ended = Free(found.minimum.unpack().x[-free.x.shape[1] :].T[again], free.inverse_hessian[again])
            factor, thorough = found.factor[again], replace(self, multimodal=True)
            other, singular[again] = thorough.run(statistics.take(again), factor @ factor.mT, ended)
            found.put(again, other, np.ones(len(again), bool))
        return found, singular

    def call(self, statistics: Packed, start: Packed, controls: Floats) -> Packed:
        return self._call(statistics, start, controls, np.zeros((self.size, self.size, self.lanes)))[0]

    def _call(self, statistics: Packed, start: Packed, controls: Floats, steps: Floats) -> tuple[Packed, Floats]:
        # Searches and probes must agree in every shape, or each is compiled anew.
        run = kernel(estimate, self.lanes > 1)
        return run(self.information.pattern, self.structure, statistics, start, controls[:3], steps)

    def probe(self, statistics: Packed, datasets: Ints, basis: Floats, x: Floats, steps: Floats) -> Floats:
        """The deviance and gradient at x, and moved by each row of `steps`: (datasets, 1 + n, 1 + n)."""
        start = pack(Start(basis.transpose(1, 2, 0), x.T, np.zeros((x.shape[1], *x.T.shape))))
        controls, records = np.array([self.tolerance, 1, 0]), []
        for first in range(0, len(x), self.lanes):
            tile = np.arange(first, first + self.lanes) % len(x)
            arguments = (statistics.take(datasets[tile]), start.take(tile), controls, steps[tile].transpose(1, 2, 0))
            records.append(np.asarray(self._call(*arguments)[1]))
        return np.concatenate(records, axis=2).transpose(2, 0, 1)[: len(x)]


class Point(NamedTuple):
    """For each dataset, the square root of the covariances that the search sees, and the free parameters.

    `rounding` is the error of the deviance there. It matters with vast counts.
    """

    factor: Floats
    free: Floats
    singular: Bools
    rounding: Floats


class Local(NamedTuple):
    """The minimum of each dataset in the parameters x of `covariance.Pattern` and then the free ones.

    `spread` is their covariance, twice the inverse Hessian of the deviance. It is zero for those on a boundary,
    vast along a direction without curvature, and NaN at a saddle.
    `scale` is a rough standard error of every one.
    """

    basis: Floats
    x: Floats
    spread: Floats
    scale: Floats
    deviance: Floats
    converged: Bools


@dataclass(frozen=True)
class Surface:
    """`searches` has one search for each number of nodes, coarsest first. `free` gives the start and scale of the
    free parameters, of which those that are not `active` are padding. One below `least` in size is on its boundary.
    `rivals` marks the effects that can stand in for a dispersion.
    """

    searches: dict[int, ProbingSearch]
    statistics: Packed
    free: Free
    active: Bools
    least: Floats
    rivals: Bools

    def minimize(self, nodes: int, datasets: Ints, point: Point) -> None:
        """Move `point` to the minimum under one rule, and leave η̂ in the statistics for what follows."""
        factor, free = point.factor[datasets], Free(point.free[datasets], self.free.inverse_hessian[datasets])
        search, statistics = self.searches[nodes], self.statistics.take(datasets)
        found, singular = search.run(statistics, factor @ factor.mT, free)
        if self.least[datasets, -1].any():
            self._try_contained_models(search, statistics, datasets, found, singular)
        minimum = found.minimum.unpack()
        point.factor[datasets], point.singular[datasets] = found.factor, singular
        point.free[datasets] = minimum.x[-free.x.shape[1] :].T
        # Between confounded effects, the determinant is a small difference of the rows' whole curvature.
        variances, information = (found.factor**2).sum(2), search.information
        cancelled = variances @ (information.groups / information.noise) * (variances.shape[1] > 1)
        point.rounding[datasets] = np.nan_to_num(_ROUNDING * (np.abs(minimum.value) + cancelled), posinf=0.0)
        self.statistics.unpack().data.start[..., datasets] = minimum.aux

    def _try_contained_models(
        self, search: ProbingSearch, statistics: Packed, datasets: Ints, found: Found, singular: Bools
    ) -> None:
        """A dispersion and the effects of small groups explain the same variance, each at an optimum of its own.

        So the search starts again from the model without the one, and from that without the other, and the best is
        kept. Zero is a stationary point, at which a search stays until `examine` finds that it is no minimum.
        """
        minimum, covariance = found.minimum.unpack(), found.factor @ found.factor.mT
        ended = minimum.x[-self.free.x.shape[1] :].T.copy()
        alpha, rivals = ended[:, -1] ** 2, self.rivals
        weak = np.abs(ended[:, -1]) < _WEAK_DISPERSION * self.least[datasets, -1]
        starts = [(covariance + np.log1p(alpha)[:, None, None] * np.diag(rivals), 0 * alpha, search.held)]
        if rivals.any():
            rest = np.maximum(alpha + np.einsum("dii->di", covariance) @ rivals, self.free.x[datasets, -1] ** 2)
            without = rivals if search.held is None else rivals | search.held
            starts.append((covariance * np.outer(~rivals, ~rivals), np.minimum(rest, _LARGEST_START), without))
        again = np.flatnonzero((weak | rivals.any()) & np.isfinite(minimum.value))
        for guess, dispersion, held in starts if len(again) else ():
            x = np.column_stack([ended[:, :-1], np.sqrt(dispersion)])
            free = Free(x[again], self.free.inverse_hessian[datasets[again]])
            other, at_zero = replace(search, held=held).run(statistics.take(again), guess[again], free)
            better = other.minimum.unpack().value < minimum.value[again] - search.tolerance
            found.put(again, other, better)
            singular[again[better]] = at_zero[better]

    def refine(self, point: Point, refit: bool = True) -> tuple[Ints, Floats]:
        """Find the coarsest rule that the next one confirms at its own minimum, or without `refit`, at the point.

        Return each dataset's nodes, and what the next rule adds to its deviance.
        """
        ladder, pending = list(self.searches), np.arange(len(point.free))
        chosen, change = np.full(len(pending), ladder[0]), np.zeros(len(pending))
        if refit:
            self.minimize(ladder[0], pending, point)
        for nodes, finer in pairwise(ladder):
            chosen[pending] = nodes
            change[pending], stands = self._compare(nodes, finer, pending, point)
            again = stands | (finer == ladder[-1])
            if refit and nodes != ladder[0] and again.any():
                self.minimize(nodes, pending[again], point)
                change[pending[again]], stands[again] = self._compare(nodes, finer, pending[again], point)
            pending = pending[~stands]
            if not len(pending):
                break
        return chosen, change

    def _compare(self, nodes: int, finer: int, datasets: Ints, point: Point) -> tuple[Floats, Bools]:
        """A rule stands if the finer one changes neither the log-likelihood nor, to first order, the estimates."""
        basis, x, scale = self._coordinates(datasets, point)
        one, other = (self.searches[n].evaluate(self.statistics, datasets, basis, x) for n in (nodes, finer))
        with np.errstate(invalid="ignore"):
            change, shift = other.value - one.value, np.abs((other.gradient - one.gradient).T * scale).max(1)
        noise = _ROUNDING_OF_RULES * point.rounding[datasets]
        # A dataset that cannot be evaluated needs no finer rule.
        settled = ~((np.abs(change) > 2 * INTEGRATION_TOLERANCE + noise) | (shift > 20 * INTEGRATION_TOLERANCE + noise))
        return np.where(np.abs(change) < noise, 0.0, change), settled

    def deviance(self, nodes: int, datasets: Ints, point: Point) -> Floats:
        basis, x, _ = self._coordinates(datasets, point)
        return np.asarray(self.searches[nodes].evaluate(self.statistics, datasets, basis, x).value)

    def _coordinates(self, datasets: Ints, point: Point) -> tuple[Floats, Floats, Floats]:
        """Return a basis, the point's parameters in it, and roughly their standard errors."""
        information, factor = next(iter(self.searches.values())).information, point.factor[datasets]
        basis, x, inverse, _ = information.coordinates(*information.pattern.principal_axes(factor @ factor.mT), 0.0)
        inverse = np.hstack([inverse, np.diagonal(self.free.inverse_hessian[datasets], axis1=1, axis2=2)])
        return basis, np.hstack([np.where(x < _ZERO, 0.0, x), point.free[datasets]]), np.sqrt(2 * inverse)

    def _directions(self, datasets: Ints, scale: Floats) -> Floats:
        """Rows along which the deviance should be round, and rise by one.

        With large counts, contrasts within groups are known thousands of times better than those between them. A
        step in one coefficient would mix the two, and its truncation error would drown the weaker curvature.
        """
        count, size = self.free.x.shape[1], scale.shape[1]
        own = scale[:, size - count :]
        values, axes = np.linalg.eigh(2 * self.free.inverse_hessian[datasets] / (own[:, :, None] * own[:, None]))
        root = np.tile(np.eye(size), (len(scale), 1, 1))
        root[:, size - count :, size - count :] = (axes * np.sqrt(np.maximum(values, _ROUNDING))[:, None]) @ axes.mT
        return root * scale[:, None]

    def examine(self, nodes: int, datasets: Ints, point: Point, retry: bool = True) -> Local:
        """Take the full Hessian, and with it one more Newton step. Where it shows no minimum, search once more.

        The Hessian is a difference of exact gradients, since the search's compiled code gives those.
        """
        search, pattern = self.searches[nodes], self.searches[nodes].information.pattern
        at_zero = np.abs(point.free[datasets]) < self.least[datasets]
        point.free[datasets] *= ~at_zero
        point.singular[datasets] |= at_zero.any(1)
        basis, x, scale = self._coordinates(datasets, point)
        pinned = np.hstack([~pattern.triangle(x)[:, :, pattern.entries[1]].any(1), at_zero])
        active = np.append(np.ones(len(pattern.on_diagonal), bool), self.active)
        moving = active & ~pinned
        inside = moving[:, :, None] & moving[:, None]
        directions = self._directions(datasets, scale) * (inside | np.diag(active))
        lengths = np.full((*x.shape, 1), _STEP)
        lengths[:, -len(self.active) :][self.least[datasets] > 0] = _DISPERSION_STEP
        lengths = np.maximum(lengths, np.minimum(np.sqrt(point.rounding[datasets]), _LONGEST_STEP)[:, None, None])
        records = search.probe(self.statistics, datasets, basis, x, lengths * directions)
        finite = np.isfinite(records.sum((1, 2)))
        records[~finite] = 0.0
        value, gradients = records[:, 0, 0], records[:, :, 1:] @ directions.mT
        gradient, hessian = gradients[:, :1], (gradients[:, 1:] - gradients[:, :1]) / lengths
        # The dispersion comes last, so the lower triangle takes its noisy derivative only once.
        curvatures, axes = np.linalg.eigh(inside * hessian, UPLO="L")
        # Along a flat direction, such as a ridge between two variances, the others' errors are still defined.
        inverse = inside * ((axes / np.where(curvatures > _FLAT, curvatures, np.inf)[:, None]) @ axes.mT)
        step = gradient @ inverse
        gain = (step * gradient).sum((1, 2)) / 2
        if search.held is not None:
            pinned[:, : len(pattern.on_diagonal)] &= ~search.held[pattern.entries[0]]
        inward = pinned & (np.diagonal(hessian, axis1=1, axis2=2) < _SADDLE)
        saddle = curvatures[:, 0] < _SADDLE
        converged = finite & ~saddle & ~inward.any(1) & (gain < _NEAR_MINIMUM)
        # The parameters that do move along it are not known, but all but undetermined.
        flat = (axes * (curvatures <= _FLAT)[:, None]) @ axes.mT * inside
        involved = np.diagonal(flat, axis1=1, axis2=2) > _INVOLVED**2
        vague = inverse + flat * (involved[:, :, None] & involved[:, None]) / _FLAT
        spread = np.where((finite & ~saddle)[:, None, None], 2 * directions.mT @ vague @ directions, np.nan)
        polished = x - converged[:, None] * (step @ directions)[:, 0]
        local = Local(basis, polished, spread, scale, np.where(finite, value - converged * gain, np.nan), converged)
        stuck = np.flatnonzero(finite & ~converged)
        if retry and len(stuck):
            away = (inward + saddle[:, None] * axes[:, :, 0])[:, None] - np.clip(step, -1, 1)
            escape = (x + (away @ directions)[:, 0])[stuck]
            point.factor[datasets[stuck]] = basis[stuck] @ pattern.triangle(escape)
            point.free[datasets[stuck]] = escape[:, len(pattern.on_diagonal) :]
            self.minimize(nodes, datasets[stuck], point)
            for field, again in zip(local, self.examine(nodes, datasets[stuck], point, retry=False), strict=True):
                field[stuck] = again
        return local
