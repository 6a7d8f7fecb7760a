"""A marginalized model's working linear model, from which its tests learn what few subjects cost.

The Pearson residuals are taken for noise plus effects of the subject, which have about the fitted model's correlations.
Only the proportions of the result are used, so a long series may share one effect among neighbouring visits.
"""

__lazy_modules__ = ["jaxmix.numerics.lanes"]

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxmix.inference.sandwich import Sandwich
from jaxmix.inference.small_sample import Adjustment, adjust, both_sides
from jaxmix.inference.working_model import Sums, Term, information_by_group, scores_at_modes, working_model
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.terms import Columns
from jaxmix.numerics.arrays import Bools, Floats, Ints, pad
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.eigen import principal_axes_of_root
from jaxmix.numerics.lanes import identity, matmul, transpose

_MOST_PERIODS = 8
# The degrees of freedom that so many effects leave are as good as infinite.
_ENOUGH_EFFECTS = 128
_NO_VARIANCE = 1e-4
_LEAST_NOISE = 0.01
_NOISE_OF_TRANSITIONS = 0.1
_LEAST_CORRELATION = 0.05
_TINY = 1e-12


def adjustment(parameters: Parameters, columns: Columns, codes: Ints, theta: Floats, vcov: Floats) -> Adjustment:
    """Of θ, (datasets, count), and its plain covariance. `codes` has the shape (datasets, steps)."""
    with single_threaded_blas(), np.errstate(all="ignore"):
        sums, term, x, weights, residuals = _Linear.of(parameters, columns, codes, theta)
        working = working_model(sums, [term], x, weights, scores_at_modes(sums, term, weights, residuals))
        if "transition" in parameters.spans:
            is_variance = np.arange(len(working.score))[:, None] >= columns.by_slot["transition"].shape[-1]
            working = working._replace(score=working.score * is_variance)
        # A binary response's square says nothing of the variance of effects that are its own.
        working = working.with_scale() if parameters.structure.kind in ("ar1", "cholesky") else working
        rows = _regression(parameters, theta)
        return adjust(both_sides(rows, vcov.T), working).widened(vcov.T, rows)


def sandwich(parameters: Parameters, codes: Ints, theta: Floats, vcov: Floats, scores: Floats) -> Sandwich:
    """Of one fit's θ, from its subjects' `scores`."""
    with np.errstate(all="ignore"):
        sums, term, x, weights, _ = _Linear.of(parameters, parameters.terms.columns, codes[None], theta[None])
        informations = information_by_group(sums, term, x, weights)[..., 0].T
    rows = _regression(parameters, theta[None])[..., 0]
    return Sandwich(theta, vcov, np.eye(len(theta)), scores, informations, rows)


def _regression(parameters: Parameters, theta: Floats) -> Floats:
    """The working model's coefficients as weights on θ. Those of an ordinal model are of the average logit."""
    if parameters.structure.family != "ordinal":
        return identity(parameters.count)[parameters.spans["mean"]]
    average = parameters.jacobian(theta)[:, parameters.marginal.owner].mean(1)
    return np.linalg.solve(parameters.terms.regressions["mean"].transform, average).transpose(1, 2, 0)


class _Linear(NamedTuple):
    """A visit has a row for each of its random effects, and a missed one has no weight."""

    sums: Sums
    term: Term
    x: Floats
    weights: Floats
    residuals: Floats

    @classmethod
    def of(cls, parameters: Parameters, columns: Columns, codes: Ints, theta: Floats) -> "_Linear":
        structure, panel, lanes = parameters.structure, parameters.terms.panel, len(codes)
        coefficients = parameters.wiring.coefficients
        predictors = parameters.matrix(columns)[:, :-1] @ np.array(
            [coefficients(own) for own in pad(theta, lanes, parameters.size)]
        )
        predictors = {slot: own.T for slot, own in structure.split(predictors).items()}
        root, residuals = (_nominal if structure.family == "nominal" else _ordered)(
            structure.family, predictors, codes.T
        )
        periods = _Periods(parameters, codes.T >= 0)
        dependence = _transitions if "transition" in predictors else _effects
        term, noise = dependence(parameters, columns, theta, predictors, root, periods)

        def by_row(values: Floats) -> Floats:
            """(axes, ..., steps, lanes) to (steps × axes, ..., lanes)."""
            return np.moveaxis(values, -2, 0).reshape(len(panel) * structure.axes, -1, lanes)

        x = by_row(transpose(root)[:, :, None] * np.nan_to_num(columns.by_slot["mean"]).T)
        values = by_row(periods.members[:, None] * term.values[:, None])
        weights = np.repeat(periods.present / noise, structure.axes, axis=0)
        sums = Sums.of([np.repeat(panel.subject, structure.axes)])
        return cls(sums, term._replace(values=values), x, weights, by_row(residuals)[:, 0])


def _ordered(family: str, predictors: dict[str, Floats], codes: Ints) -> tuple[Floats, Floats]:
    """The root of each visit's information on a shift of its logits, and its standardized score."""
    logits = predictors["mean"]
    if family == "binary":
        p = special.expit(logits)
        root = np.sqrt(p * (1 - p) + _TINY)
        return root[None], (codes - p) / root
    if "log_spacing" in predictors:
        later = logits + np.exp(predictors["log_spacing"]).cumsum(0) + predictors.get("departure", 0.0)
        logits = np.concatenate([logits, later])
    below = np.concatenate([0 * logits[:1], special.expit(logits), 1 + 0 * logits[:1]])
    root = np.sqrt(np.maximum((1 - (np.diff(below, axis=0) ** 3).sum(0)) / 3, _TINY))
    return root[None, None], np.take_along_axis(1 - below[1:] - below[:-1], np.maximum(codes, 0)[None], 0) / root


def _nominal(_: str, predictors: dict[str, Floats], codes: Ints) -> tuple[Floats, Floats]:
    """The same for each logit: a response is a sequence of choices between a category and all the later ones."""
    logits = predictors["mean"]
    p, index = special.softmax(np.concatenate([logits, 0 * logits[:1]]), axis=0) + _TINY, np.arange(len(logits))
    onward = p[::-1].cumsum(0)[::-1]
    share, index = p[:-1] / onward[:-1], index[:, None, None]
    own = np.sqrt(share * onward[1:])
    root = own * np.where(index[:, None] == index, 1.0, -p[:-1, None] / onward[1:] * (index[:, None] > index))
    return root, ((codes == index) - (codes >= index) * share) / own


class _Periods:
    """Runs of a subject's observed visits that share their effects. `members` is (periods, steps, lanes)."""

    def __init__(self, parameters: Parameters, present: Bools) -> None:
        self.panel = panel = parameters.terms.panel
        structure, longest = parameters.structure, int(panel.lengths.max())
        wanted = max(2, min(_MOST_PERIODS, _ENOUGH_EFFECTS // len(panel.lengths)) // structure.axes)
        is_serial = structure.kind not in ("intercept", "independence")
        self.count, self.present = min(wanted, longest) if is_serial else 1, present
        before = present.cumsum(0) - present
        self.lengths = np.add.reduceat(present, panel.starts, axis=0, dtype=int)
        position = before - before[panel.starts][panel.subject]
        period = position * self.count // np.maximum(self.lengths[panel.subject], self.count)
        self.members = 1.0 * ((period == np.arange(self.count)[:, None, None]) & present)

    def overall(self, values: Floats) -> Floats:
        """(steps, lanes) to the mean of the observed visits."""
        return np.where(self.present, values, 0.0).sum(0) / self.present.sum(0)

    def mean(self, values: Floats) -> Floats:
        """(steps, lanes) to (periods, subjects, lanes)."""
        totals, counts = (np.add.reduceat(self.members * own, self.panel.starts, axis=1) for own in (values, 1.0))
        return totals / np.maximum(counts, 1.0)

    def autoregression(self, rho: Floats, gaps: Floats) -> tuple[Floats, Floats]:
        """A root of ρ^distance between the periods, (periods, periods, subjects, lanes), and those distances."""
        times = np.maximum.accumulate(self.mean(np.cumsum(gaps)[:, None]))
        distance, size = times[:, None] - times, np.clip(np.abs(rho), _LEAST_CORRELATION, 1.0)
        sign = np.where(rho < 0, -1.0, 1.0) ** np.diff(times, axis=0, prepend=times[:1]).round().cumsum(0)
        fresh = np.sqrt(1 - size ** (2 * np.diff(times, axis=0, prepend=times[:1])))
        fresh[0], distance = 1.0, np.abs(distance)
        return np.tri(self.count)[..., None, None] * sign[:, None] * sign * size**distance * fresh, distance

    def each(self, regression: Floats) -> list[Floats]:
        """For each column of a regression of the dependence, its mean in each pair of periods."""
        means = (self.mean(column) for column in np.nan_to_num(regression).T)
        return [(own[:, None] + own) / 2 for own in means]


def _effects(
    parameters: Parameters,
    columns: Columns,
    theta: Floats,
    predictors: dict[str, Floats],
    root: Floats,
    periods: _Periods,
) -> tuple[Term, Floats]:
    """Visits share r of their variance, where r = (1 − r)² times the information on an effect times its variance."""
    structure, panel, slots = parameters.structure, periods.panel, columns.by_slot
    shape = parameters.factor(theta).transpose(1, 2, 0) if "factor" in predictors else identity(structure.axes)
    across, distance, orders = np.ones((1, 1, 1, 1)), np.zeros(()), 0
    if structure.kind == "cholesky":
        rho, orders = np.clip(periods.overall(predictors["garp"].sum(0)), -1, 1), min(structure.order, 2)
        visits = periods.lengths.sum(0) / np.count_nonzero(periods.lengths, axis=0)
        sd = np.sqrt(np.exp(predictors["log_innovation_variance"][0]) / np.maximum(1 - rho**2, 2 / (1 + visits)))
        across, distance = periods.autoregression(rho, np.ones(len(panel)))
    else:
        sd = np.exp(predictors["log_sd"][0]) if structure.has_effects else np.zeros(root.shape[2:])
    if structure.kind == "ar1":
        (across, distance), orders = (
            periods.autoregression(structure.rho(np.sin(predictors["rho"][0, 0])), panel.gap),
            1,
        )
    ratio = sd**2 * (matmul(transpose(root), shape[:, :, None]) ** 2).sum((0, 1)) / structure.axes
    noise = np.maximum(2 / (1 + np.sqrt(1 + 4 * ratio)), _LEAST_NOISE)
    sd = periods.mean(np.minimum(sd, sd * np.sqrt((1 - noise) / (ratio + _TINY * _TINY)) / noise))

    correlation, (variances, axes) = matmul(across, transpose(across)), principal_axes_of_root(shape)
    covariance = matmul(shape, transpose(shape)) + _NO_VARIANCE * identity(structure.axes)
    covariance = (covariance / np.trace(covariance))[:, :, None]
    regression = slots.get("log_sd", slots.get("log_innovation_variance", np.zeros((1, len(panel), 0))))
    along = [
        *(own * correlation for own in periods.each(regression)),
        *(correlation * distance**n for n in range(1, orders + 1)),
    ]
    tangents = [_kron(own, covariance) for own in along]
    if structure.axes > 1:
        entries = [
            np.eye(structure.axes)[i, :, None] * np.eye(structure.axes)[j]
            for i, j in zip(*np.tril_indices(structure.axes), strict=True)
        ]
        tangents = [*(_kron(correlation, (own + own.T)[..., None, None]) for own in entries), *tangents[1:]]
    is_zero = sd[:, None] ** 2 * variances[:, None] < _NO_VARIANCE
    edge = np.einsum("ab,ikl,akgl,jkl->aibjgl", np.eye(periods.count), axes, is_zero, axes)
    whole = _kron(sd[:, None] * across, shape[:, :, None])
    return Term(transpose(root) * noise, whole, _stacked(tangents, whole), edge.reshape(whole.shape)), noise


def _transitions(
    parameters: Parameters, columns: Columns, _: Floats, predictors: dict[str, Floats], root: Floats, periods: _Periods
) -> tuple[Term, Floats]:
    """The responses themselves are an autoregression, around any effect of the subject."""
    information = periods.overall(root[0, 0] ** 2)
    rho = np.tanh(periods.overall(predictors["transition"][0]) * information)
    across, distance = periods.autoregression(rho, periods.panel.gap)
    serial = matmul(across, transpose(across)) * distance
    tangents = [own * serial for own in periods.each(columns.by_slot["transition"])]
    variance = periods.overall(np.exp(2 * predictors["log_sd"][0])) if "log_sd" in predictors else 0 * information
    own = np.maximum(2 / (1 + np.sqrt(1 + 4 * information * variance)), _LEAST_NOISE)
    tangents += periods.each(columns.by_slot["log_sd"]) if "log_sd" in predictors else []
    whole = np.concatenate(
        [np.sqrt(own * (1 - _NOISE_OF_TRANSITIONS)) * across, np.sqrt(1 - own) + 0 * across[:, :1]], 1
    )
    filled = periods.mean(np.ones(1))
    edge = (variance < _NO_VARIANCE) * filled[:, None] * filled / np.maximum(filled.sum(0), 1.0)
    term = Term(np.ones_like(root), whole, _stacked(tangents, across), edge)
    return term, own * _NOISE_OF_TRANSITIONS + 0 * root[0, 0]


def _kron(left: Floats, right: Floats) -> Floats:
    product = left[:, None, :, None] * right[:, None]
    return product.reshape(len(left) * len(right), -1, *product.shape[4:])


def _stacked(tangents: list[Floats], like: Floats) -> Floats:
    return np.array([np.broadcast_to(own, like.shape) for own in tangents]).reshape(-1, *like.shape)
