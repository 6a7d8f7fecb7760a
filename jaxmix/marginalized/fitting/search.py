"""Maximum likelihood on the tabulated likelihood, for many datasets in step. It mirrors `estimate`."""

from collections.abc import Iterator

import numpy as np

from jaxmix.marginalized.fitting.records import LONGEST_STEP, PROBE, TOLERANCE, Controls, Estimate
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.tabulated.likelihood import Evaluation, Likelihoods
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.optimize import Descent, Status, advance, begin_descent

# The gain still expected when the rule is checked, so that no search is finished on a rule that is too coarse.
_ROUGH = 2e-3
# A move of θ after which that check is out of date.
_FAR_MOVE = 0.1


class Search:
    """`leader` is as in `Dataset`, and `multiples` holds each pattern's covariate for each parameter that follows.
    `angle` is the place of ρ's angle in θ."""

    def __init__(
        self,
        likelihoods: Likelihoods,
        rules: tuple[Rule, Rule],
        controls: Controls,
        leader: Ints,
        multiples: Floats,
        angle: slice,
    ) -> None:
        self.likelihoods, (self.rule, self.companion), self.controls = likelihoods, rules, controls
        self.leader, self.multiples, self.angle = leader, multiples, angle
        self.leaders = np.flatnonzero(leader == np.arange(len(leader)))

    def _at(self, theta: Floats, wanted: Bools, slopes: bool = True) -> Evaluation:
        return self.likelihoods(theta, self.rule, self.controls.ceiling, wanted, slopes)

    def run(self, start: Floats, curvature: Floats) -> Estimate:
        """Where a finer rule is needed, the information is BFGS's guess at it, and there are no scores."""
        likelihoods, (total, count) = self.likelihoods, start.shape
        everyone = np.ones(total, bool)
        found = self._at(start, everyone)
        self.logliks, self.sd_range = found.logliks, likelihoods.sd_range(found)
        if (unknown := curvature[:, 0, 0] == 0).any():
            curvature = np.where(unknown[:, None, None], self._first_curvature(start, found, unknown), curvature)
        self.descent = begin_descent(start.T, np.moveaxis(curvature, 0, -1), None)
        self._advance(found, everyone)
        self.error, self.score_error = np.zeros(total), np.zeros_like(start)
        self._descend(everyone, _ROUGH)
        self._check(everyone)
        checked = self.descent.best.x
        goes_on = self._is_final() | (self.error <= self.controls.enough_if_held)
        self._descend(goes_on, 0.0)
        self._check(np.abs(self.descent.best.x - checked).max(axis=0) > _FAR_MOVE)

        best, final = self.descent.best, self._is_final() & np.isfinite(self.error)
        guessed = _finite(np.moveaxis(best.inverse_hessian, -1, 0))
        information, scores = np.zeros_like(guessed), np.zeros((*likelihoods.patterns.of_subject.shape, count))
        information[~final] = np.linalg.pinv(guessed[~final], hermitian=True)
        if final.any():
            observed, by_pattern = self._information(best.x.T, np.diagonal(guessed, axis1=1, axis2=2), final)
            information[final], scores[final] = observed[final], likelihoods.by_subject(by_pattern)[final]
        logliks = likelihoods.by_subject(self.logliks)
        errors = self.error, self.score_error, self.sd_range
        return Estimate(best.x.T, logliks, -best.gradient.T, scores, information, *errors, best.evaluations)

    def _is_final(self) -> Bools:
        return self.error <= self.controls.enough_for(self.sd_range[:, 1])

    def _advance(self, found: Evaluation, running: Bools) -> None:
        before, limits = self.descent, (TOLERANCE, self.controls.max_evaluations, LONGEST_STEP)
        after = advance(before, np.where(running, -found.total, np.nan), -found.gradient.T, None, *limits)
        moved, sd_range = running & (after.best.value == -found.total), self.likelihoods.sd_range(found)
        overshot = running & ~moved & (sd_range[:, 1] > self.controls.ceiling)
        length = np.where(overshot, _length_to_wall(before, found, after.length), after.length)
        kept = {
            k: np.where(running, getattr(after.best, k), getattr(before.best, k)) for k in ("status", "evaluations")
        }
        self.descent = Descent(after.best._replace(**kept), after.direction, np.where(running, length, before.length))
        self.logliks = np.where(moved[self.likelihoods.patterns.dataset], found.logliks, self.logliks)
        self.sd_range = np.where(moved[:, None], sd_range, self.sd_range)

    def _descend(self, wanted: Bools, decrement: float) -> None:
        while True:
            best, direction, length = self.descent
            running = wanted & (best.status == Status.RUNNING) & ~(best.decrement < decrement)
            # A fit that reaches a ceiling which a finer rule would lift has no more to gain on this one.
            running &= self.controls.enough_for(self.sd_range[:, 1]) >= 0
            if not running.any():
                return
            self._advance(self._at((best.x + running * length * direction).T, running), running)

    def _check(self, wanted: Bools) -> None:
        """Estimate the integration error. The subjects' errors may cancel by luck, so their norm is a floor."""
        likelihoods, best = self.likelihoods, self.descent.best
        if self.companion is self.rule:
            self.error = np.where(np.isfinite(best.value), 0.0, np.inf)
        elif wanted.any():
            found = likelihoods(best.x.T, self.companion, self.controls.ceiling, wanted)
            errors = found.logliks - self.logliks
            error = np.maximum(np.abs(likelihoods.by_dataset(errors)), np.sqrt(likelihoods.by_dataset(errors**2)))
            error = np.where(np.isfinite(error + best.value + found.gradient.sum(axis=1)), error, np.inf)
            self.error[wanted] = error[wanted] / 2**0.5
            self.score_error[wanted] = (-best.gradient.T - found.gradient)[wanted] / 2**0.5

    def _probes(self, theta: Floats, steps: Floats, wanted: Bools, slopes: bool) -> Iterator[tuple[int, Evaluation]]:
        for index in self.leaders:
            moved = theta.copy()
            moved[:, index] += steps[:, index]
            yield index, self._at(moved, wanted, slopes)

    def _scores(self, changes: Floats, steps: Floats) -> Floats:
        """Each pattern's score, from how the leaders' probes changed its log-likelihood."""
        return (changes.T / steps[self.likelihoods.patterns.dataset])[:, self.leader] * self.multiples

    def _first_curvature(self, theta: Floats, base: Evaluation, wanted: Bools) -> Floats:
        """The inverse of the sum of the subjects' outer products of their scores."""
        steps, changes = np.full(theta.shape, PROBE / 20), np.zeros((theta.shape[1], len(base.logliks)))
        for index, found in self._probes(theta, steps, wanted, slopes=False):
            changes[index] = found.logliks - base.logliks
        scores = self.likelihoods.by_subject(_finite(self._scores(changes, steps)))[wanted]
        # The scores in ρ's angle vanish at ρ = ±1, where the bend of the sine is all the curvature there is.
        ridge = np.ones_like(theta)
        ridge[:, self.angle] += _finite(np.abs(base.gradient * np.tan(theta))[:, self.angle])
        curvature = np.zeros((*theta.shape, theta.shape[1]))
        information = scores.mT @ scores + ridge[wanted, None] * np.eye(theta.shape[1])
        curvature[wanted] = np.linalg.inv(information * (1 + 1e-10 * np.eye(theta.shape[1])))
        return curvature

    def _information(self, theta: Floats, variances: Floats, wanted: Bools) -> tuple[Floats, Floats]:
        """The observed information, by differences of the exact gradient, and the patterns' scores."""
        count = theta.shape[1]
        steps, follows = PROBE * np.sqrt(np.clip(variances, 1e-4, 1.0)), self.leader != np.arange(count)
        gradient = -self.descent.best.gradient.T
        base = self._at(theta, wanted) if follows.any() else None
        information, changes = np.zeros((len(theta), count, count)), np.zeros((count, len(self.logliks)))
        for index, found in self._probes(theta, steps, wanted, slopes=True):
            changes[index] = found.logliks - self.logliks
            information[:, :, index] = (gradient - found.gradient) / steps[:, index, None]
            # A covariate of the subject moves its predictor as the intercept does, times the covariate's value.
            for follower in np.flatnonzero(follows & (self.leader == index)):
                assert base is not None
                for (part, before), (_, after) in zip(base.values, found.values, strict=True):
                    change = part.gradient((before.slopes - after.slopes) * part.covariate(follower))
                    information[part.datasets, :, follower] += change / steps[part.datasets, index, None]
        probed = ~follows[:, None] & follows
        return np.where(probed, information.mT, information), self._scores(changes, steps)


def _length_to_wall(descent: Descent, found: Evaluation, otherwise: Floats) -> Floats:
    """The best length along a step that ran into the penalty, where the objective is a line and then a steep parabola.

    A plain parabola through both ends would stop far short, and creep up to the wall in dozens of steps.
    """
    best, direction, length = descent
    slope, end_slope = (length * np.sum(each * direction, axis=0) for each in (best.gradient, -found.gradient.T))
    beyond = 2 * (-found.total - best.value - slope) / (end_slope - slope)
    share = 1 - beyond * end_slope / (end_slope - slope)
    return np.where((share > 0) & (beyond > 0), length * np.minimum(share, 0.95), otherwise)


def _finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, 0.0)
