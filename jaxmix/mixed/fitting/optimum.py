"""Finding the best optimum of each dataset, and which of its variances are zero.

Every lane works through the table of `attempts`. When its descent ends, the end point is judged, the best point is
brought up to date, and the lane begins its next descent or is finished. That is one loop with one call of the
criterion, in which no lane's path depends on another's. It runs in NumPy around a compiled descent, or wholly compiled.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmix.mixed.covariance.structures import Spectrum
from jaxmix.mixed.fitting.attempts import EVEN, Attempt, Goal, When, plan_attempts, reach
from jaxmix.mixed.fitting.criterion import Criterion, Run
from jaxmix.mixed.fitting.information import Information
from jaxmix.numerics.arrays import AnyArray, Bools, Ints, namespace
from jaxmix.numerics.control import if_any, select
from jaxmix.numerics.lanes import identity, matmul
from jaxmix.numerics.optimize import begin_descent
from jaxmix.numerics.packing import Packed
from jaxmix.numerics.tiles import drain, put_lanes, take_lanes

_LEAST_START = 0.03
_LONGEST_STEP = 4.0
_ROUNDS = 4
_STALE = 30.0
_NEAR_ZERO = 1e-4
_GOOD_ENOUGH = 1e-5
_ROUGH = 2e-4
_ROUNDING = 1e-15
_WORST_ROUNDING = 1e-3
_CLEARLY_NOT_ZERO = 1e-2
_DWARFS = 30.0
_RESIDUAL_NEAR_ZERO = 1e4
_RESIDUAL_AT_ZERO = 1e7


class Start(NamedTuple):
    """A guess at the covariances, (K, K, lanes), and the aux to begin from.

    Where the deviance has parameters besides θ, `free` is their guess, (n, lanes), with its inverse Hessian.
    """

    covariance: AnyArray
    aux: Any
    free: AnyArray = None
    free_inverse_hessian: AnyArray = None


class Optimum(NamedTuple):
    """The best point of each lane. Its deviance is infinite where none could be computed.

    `zero_below` holds the size below which each principal variance counts as zero. `sigma_at_zero` says that the
    likelihood goes on rising as the variances grow without limit against the residual one.
    """

    spectrum: Spectrum
    free: AnyArray
    deviance: AnyArray
    aux: Any
    converged: AnyArray
    zero_below: AnyArray
    sigma_at_zero: AnyArray

    @property
    def variances(self) -> AnyArray:
        """The principal variances, with exact zeros."""
        return self.spectrum.variances * (self.spectrum.variances >= self.zero_below)

    @property
    def factor(self) -> AnyArray:
        return Spectrum(self.variances, self.spectrum.axes).root

    @property
    def singular(self) -> AnyArray:
        return ((self.spectrum.variances < self.zero_below).any(0) | self.sigma_at_zero) & (self.deviance < np.inf)


class _Lane(NamedTuple):
    """`round` counts the descents of the present attempt. `noise_share` is that of the descent's chart."""

    best: Optimum
    run: Run
    noise_share: AnyArray
    attempt: AnyArray
    round: AnyArray


class Search(NamedTuple):
    """A criterion with its plan. `tolerance` is the gain in deviance below which a descent has converged.

    A variance that is `clear` times its error variance, and below `large`, calls for no attempt after the first.
    """

    criterion: Criterion
    information: Information
    attempts: Attempt
    reach: AnyArray
    clear: AnyArray
    large: AnyArray
    tolerance: AnyArray
    on_boundary: AnyArray = None
    """Marks the attempts that only a fit with a variance of zero gets."""
    pole: AnyArray = None
    """Where the likelihood may rise without limit whatever the response, the variances past which a descent that
    has not converged is falling into that pole."""

    @classmethod
    def plan(
        cls, criterion: Criterion, information: Information, tolerance: float, held: Bools, **design: bool
    ) -> Self:
        """`held` and the facts about the `design` are those of `plan_attempts`."""
        attempts = plan_attempts(information, held, **design)
        later, within_reach = set(attempts.when[1:].tolist()), reach(information, design["may_saturate"])
        # This bounds the ratio at which `distance_from_zero` has come out of reach.
        rise = np.maximum(within_reach * (When.WEAK in later), _CLEARLY_NOT_ZERO) / information.groups
        clear = rise + np.sqrt(rise * (rise + 2)) + (np.inf if When.ALWAYS in later else 0.0)
        large = information.noise * (_DWARFS if When.DWARFS_RESIDUAL in later else np.inf)
        return cls(criterion, information, attempts, within_reach, clear, large, np.float64(tolerance))

    def avoiding_pole(self) -> Self:
        """The same search, in which any true optimum beats a descent into the pole at σ = 0."""
        return self._replace(pole=_RESIDUAL_NEAR_ZERO * self.information.noise)

    def _in_pole(self, point: Optimum) -> AnyArray:
        return np.False_ if self.pole is None else (point.spectrum.variances > self.pole).any(0) & ~point.converged

    def run(self, statistics: Packed, start: Start, count: AnyArray) -> Optimum:
        """Search the first `count` lanes, or those of a mask."""
        xp, guess = namespace(start.covariance), self.information.covariance.spectrum(start.covariance)
        zeros = xp.zeros(start.covariance.shape[2], np.int32)
        no, held = zeros > 0, self.attempts.held[:, :1]
        run, noise_share = self._begin(self.information, guess, _LEAST_START, held, start, zeros + self.tolerance, no)
        nothing = Optimum(guess, start.free, zeros + np.inf, start.aux, no, guess.variances, no)

        def turn(lane: _Lane, constants: tuple[Packed, AnyArray], stragglers: AnyArray) -> tuple[_Lane, AnyArray]:
            lane = lane._replace(run=self.criterion.descend(lane.run, constants[0], stragglers))
            lane = self._after_descent(lane, constants[1])
            return lane, lane.run.running

        first, constants = _Lane(nothing, run, noise_share, zeros, zeros), (statistics, start.free_inverse_hessian)
        return drain(turn, first, constants, count, self.criterion.lanes).best

    def second_try(self, best: Optimum, statistics: Packed, start: Start, lanes: Ints) -> Optimum:
        """Go on by L-BFGS in some lanes of NumPy arrays, and search again from where that ends."""
        for lane in lanes[:, None]:
            own, own_statistics, own_start = take_lanes((best, statistics, start), lane)
            basis, x, *_ = self.information.chart(own.spectrum, _LEAST_START)
            basis, size = basis * ~self.attempts.held[:, :1], len(x)
            x = x if own.free is None else np.concatenate([x, own.free])
            x = self.criterion.second_try(own_statistics, basis, x, own.aux)
            factor, free = self.information.factor(basis, x), None if own.free is None else x[size:]
            resumed = own_start._replace(covariance=matmul(factor, factor.swapaxes(0, 1)), free=free)
            other = self.run(own_statistics, resumed, 1)
            if other.deviance[0] < own.deviance[0] + _GOOD_ENOUGH * other.converged[0]:
                best = put_lanes(best, lane, other)
        return best

    def _begin(
        self,
        information: Information,
        spectrum: Spectrum,
        least: AnyArray,
        held: AnyArray,
        start: Start,
        tolerance: AnyArray,
        only_evaluate: AnyArray,
    ) -> tuple[Run, AnyArray]:
        xp, (basis, x, curvature, noise_share) = namespace(spectrum.axes), information.chart(spectrum, least)
        inverse_hessian = identity(len(x)) / curvature
        if start.free is not None:
            side = xp.zeros((len(x), *start.free.shape))
            rows = [inverse_hessian, side], [side.swapaxes(0, 1), start.free_inverse_hessian]
            x, inverse_hessian = xp.concatenate([x, start.free]), xp.concatenate([xp.concatenate(r, 1) for r in rows])
        evaluations = xp.where(only_evaluate, 1.0, 60.0 + 10 * len(x))
        descent, longest = begin_descent(x, inverse_hessian, start.aux), _LONGEST_STEP * abs(x).max(0, initial=1.0)
        return Run(descent, basis * ~held, tolerance, evaluations, longest), noise_share

    def _after_descent(self, lane: _Lane, free_inverse_hessian: AnyArray) -> _Lane:
        """Take the end of a first descent that leaves nothing to ask, as most do, and weigh the other ends."""
        end, covariance = lane.run.descent.best, self.information.covariance
        size, root, ended = len(covariance.directions), covariance.root(end.x), ~lane.run.running
        spectrum = covariance.spectrum_of_root(matmul(lane.run.basis, root))
        error, squares = self.information.error_variance(spectrum.variances), root * root
        # Far from the guess the first curvature is wrong, and the decrement may be too.
        total = squares.sum(1) + lane.noise_share
        stale, near_zero = (total > _STALE) | (total < 1 / _STALE), squares.sum(0) < _NEAR_ZERO
        unclear = stale | near_zero | (spectrum.variances < self.clear * error) | (spectrum.variances > self.large)
        free, converged = end.x[size:] if len(end.x) > size else None, end.decrement < _GOOD_ENOUGH
        found = Optimum(spectrum, free, end.value, end.aux, converged, 0 * error, lane.best.sigma_at_zero)
        settled = ended & converged & ~unclear.any(0) & (lane.best.deviance == np.inf)

        def weigh() -> _Lane:
            # Zero is a stationary point of every direction's parameters, so look at the derivative in its variance.
            slope = (covariance.members * (end.x * end.gradient)[:size]).sum(1)
            converged = end.decrement < self._rounding(spectrum.variances)
            doubtful = (stale | (near_zero & (slope < 0))).any(0) | ~converged
            judged = found._replace(converged=converged, zero_below=self.information.negligible(error, self.tolerance))
            return self._weigh(lane, judged, doubtful, free_inverse_hessian)

        return if_any(ended & ~settled, weigh, lane._replace(best=select(settled, found, lane.best)))

    def _weigh(self, lane: _Lane, found: Optimum, doubtful: AnyArray, free_inverse_hessian: AnyArray) -> _Lane:
        """Keep the better point, and begin the next descent: `again` from a `doubtful` end, or for another attempt."""
        xp, end, best = namespace(doubtful), lane.run.descent.best, lane.best
        ended, goal = ~lane.run.running, self.attempts.goal[lane.attempt]
        descended, rough = goal < Goal.CHECK_ZEROS.value, (goal == Goal.RESTART.value) & (lane.round == 0)
        best = select(ended, self._better(best, found, goal, rough), best)

        promising = end.value < xp.where(best.converged, best.deviance - _GOOD_ENOUGH, np.inf)
        again = xp.where(rough, promising, doubtful & descended & (lane.round < _ROUNDS - 1)) & (end.value < np.inf)
        weak, wanted = self._wanted(best)
        later = wanted & (np.arange(len(wanted))[:, None] > lane.attempt) & (best.deviance < np.inf)
        lane, going_on = lane._replace(best=best), ended & (again | later.any(0))
        if xp is np and not going_on.any():
            return lane
        number, point = xp.where(again, lane.attempt, later.argmax(0)).astype(np.int32), select(again, found, best)
        start = Start(None, point.aux, point.free, free_inverse_hessian)
        begun = self._next_run(take_lanes(self.attempts, number), again, point, weak, start)
        return select(going_on, _Lane(best, *begun, number, (lane.round + 1) * again), lane)

    def _better(self, best: Optimum, found: Optimum, goal: AnyArray, rough: AnyArray) -> Optimum:
        """A lower deviance wins. So does a converged fit that is as low as one that did not converge, or simpler."""
        xp, rise = namespace(goal), found.deviance - best.deviance
        allowed = xp.where(best.converged, self.tolerance * (goal == Goal.SIMPLIFY.value), _GOOD_ENOUGH)
        fell, had_fallen = self._in_pole(found), self._in_pole(best)
        is_lower = xp.where(fell == had_fallen, rise < allowed * found.converged, had_fallen & found.converged)
        wins = (goal < Goal.CHECK_ZEROS.value) & ~rough & is_lower
        unchanged = rise <= self._rounding(found.spectrum.variances)
        far_out = (best.spectrum.variances > _RESIDUAL_NEAR_ZERO * self.information.noise).any(0)
        checked = (goal == Goal.CHECK_RESIDUAL.value) & (rise < 2 * _WORST_ROUNDING)
        # Where X is needed to fit every row, the ML likelihood has a pole at σ = 0. That beats no true optimum.
        at_zero = checked & unchanged & (far_out | ~best.converged | (rise > -2 * _WORST_ROUNDING))
        found = found._replace(converged=found.converged & ~at_zero | best.converged & at_zero, sigma_at_zero=at_zero)
        seen = (goal == Goal.CHECK_ZEROS.value) & ~unchanged
        best = best._replace(zero_below=xp.where(seen, self._surely_zero, best.zero_below))
        # So far out, rounding can hide the last of the rise, and the point in hand is the more accurate one.
        best = best._replace(sigma_at_zero=best.sigma_at_zero | checked & far_out)
        return select(wins | at_zero | (best.deviance == np.inf), found, best)

    @property
    def _surely_zero(self) -> AnyArray:
        """The variances that not even the largest groups can tell from zero."""
        return self.information.negligible(self.information.noise / self.information.imbalance, self.tolerance)

    def _rounding(self, variances: AnyArray) -> AnyArray:
        """The change in deviance that counts as none. Rounding stalls a line search, and grows with the variances."""
        xp, rounding = namespace(variances), (variances * self.information.groups / self.information.noise).sum(0)
        return xp.minimum(xp.maximum(_ROUNDING * rounding, _GOOD_ENOUGH), _WORST_ROUNDING)

    def _wanted(self, best: Optimum) -> tuple[AnyArray, AnyArray]:
        """Which variances are weak, (K, lanes), and which attempts each lane calls for, (attempts, lanes)."""
        information, variances = self.information, best.spectrum.variances
        xp, error = namespace(variances), information.error_variance(variances)
        weak = information.distance_from_zero(variances, error) < self.reach
        in_largest = error - information.noise + information.noise / information.imbalance
        holds = {
            When.NEVER: weak & False,
            When.ALWAYS: weak | True,
            When.WEAK: weak,
            When.SEEN_BY_LARGEST: weak & (information.imbalance > EVEN) & (variances > in_largest),
            When.FAINT: (variances < best.zero_below) & (variances > self._surely_zero),
            When.DWARFS_RESIDUAL: variances > _DWARFS * information.noise,
        }
        wanted = xp.array([holds[when] for when in When]).any(1)[self.attempts.when]
        if self.on_boundary is not None:
            wanted = wanted & (~self.on_boundary[:, None] | (variances < best.zero_below).any(0))
        return weak, wanted

    def _next_run(
        self, attempt: Attempt, again: AnyArray, point: Optimum, weak: AnyArray, start: Start
    ) -> tuple[Run, AnyArray]:
        """Begin an attempt from the best point or, to go on with it `again`, from the end of its last descent."""
        information, xp, (variances, axes) = self.information, namespace(weak), point.spectrum
        grown = attempt.growth * (variances + information.error_variance(variances))
        changed = Spectrum(xp.where(attempt.reset & weak, grown, variances), axes)
        changed = jax.tree.map(lambda fixed, own: xp.where(attempt.replaced, fixed, own), attempt.fixed, changed)
        checking = attempt.goal >= Goal.CHECK_ZEROS.value
        far = xp.maximum(_RESIDUAL_AT_ZERO / (variances / information.noise + 1).max(0, initial=1.0), 4.0)
        checked = Spectrum(point.variances * xp.where(attempt.goal == Goal.CHECK_RESIDUAL.value, far, 1.0), axes)
        spectrum = select(again, point.spectrum, select(checking, checked, changed))
        shrink = xp.where(attempt.by_largest, information.imbalance, 1.0)
        scales = information._replace(
            noise=information.noise / shrink, groups=xp.maximum(information.groups / shrink, 1)
        )
        tolerance = xp.where((attempt.goal == Goal.RESTART.value) & ~again, _ROUGH, self.tolerance)
        return self._begin(scales, spectrum, _LEAST_START * ~checking, attempt.held, start, tolerance, checking)
