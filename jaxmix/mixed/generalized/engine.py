"""Responses to estimates of a generalized mixed model, as arrays. One dataset and a batch take the same steps."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxmix.mixed.covariance.unstructured import Information, Pattern
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.fitting import information as fitting
from jaxmix.mixed.fitting.search import Free
from jaxmix.mixed.generalized.estimate import Guess, Statistics, criterion, first_guess, kernel
from jaxmix.mixed.generalized.likelihood import Observations, Structure
from jaxmix.mixed.generalized.preparation import Flaw, Preparation
from jaxmix.mixed.generalized.quadrature import gauss_hermite_rule
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.mixed.generalized.surface import Local, Point, ProbingSearch, Surface
from jaxmix.mixed.generalized.tiling import Tiling
from jaxmix.numerics.arrays import Bools, Floats, Ints, pad
from jaxmix.numerics.batching import on_accelerator
from jaxmix.numerics.packing import Packed, pack
from jaxmix.results.datasets import Datasets

LARGEST_INTEGRATION_ERROR = 0.01

_TOLERANCE = 1e-7
# Local optima grow rare as the groups grow many.
_MANY_GROUPS = 30
_FEW_ROWS = 4
_VALUES_PER_CALL = 1 << 14
_ACCELERATOR_WIDENING = 64


class Estimates(NamedTuple):
    """One row per dataset, NaN where it has a flaw. `factor` is a square root of the conditioned covariances.

    `integration_error` is what a finer rule than `nodes` changed, and is zero where the rule is fixed.
    """

    coef: Floats
    se: Floats
    factor: Floats
    dispersion: Floats
    loglik: Floats
    converged: Bools
    singular: Bools
    nodes: Ints
    integration_error: Floats
    flaws: Ints


class Details(NamedTuple):
    """What a single fit keeps besides: the minimum with its curvature, and η̂, (datasets, rows)."""

    local: Local
    predictor: Floats


class Engine:
    """A design with its searches, one for each number of nodes in `ladder`, where one node is Laplace.

    It is sized for one dataset at a time or, with `batch`, for `lanes` of them. `held` effects stay zero.
    """

    def __init__(self, nesting: Nesting, outcome: Outcome, ladder: tuple[int, ...], held: Bools, batch: bool) -> None:
        self._nesting, self._family, self._ladder = nesting, outcome.family, ladder
        self._held = held if held.any() else None
        self.tiling = Tiling(nesting, roomy=not batch)
        self.preparation = Preparation(nesting.design, outcome, self.tiling)
        lanes = 1 << min(7, max(0, (_VALUES_PER_CALL // self.tiling.values).bit_length() - 1))
        # Fewer lanes than a vector unit holds would only keep it from running along the tiles.
        self.lanes = (
            1 if not batch else lanes * _ACCELERATOR_WIDENING if on_accelerator() else lanes if lanes > 4 else 1
        )
        self._columns = len(nesting.design.names)
        self._active = (
            np.append(np.arange(self.tiling.width) < self._columns, [True] * bool(self._family.dispersion)) > 0
        )

    @cached_property
    def _rivals(self) -> Bools:
        """The effects of groupings with so few rows to an effect that they can stand in for a dispersion."""
        groupings = self._nesting.design.groupings
        return np.array([len(g.codes) <= _FEW_ROWS * g.size for g in groupings for _ in g.effects])

    @cached_property
    def _shared(self) -> dict[int, ProbingSearch]:
        return self._searches(self.preparation.structure)

    @cached_property
    def _varying(self) -> dict[int, ProbingSearch]:
        return self._searches(self.preparation.structure._replace(columns=None))

    @cached_property
    def _information(self) -> Information:
        groupings, arrays = self._nesting.design.groupings, fitting.Information.of(self._nesting)[1:]
        pattern = Pattern(tuple(tuple(block.size for block in own.covariance.blocks) for own in groupings))
        return Information(pattern, *(array[..., 0] for array in arrays))

    def _searches(self, structure: Structure) -> dict[int, ProbingSearch]:
        structure, effects = jax.device_put(structure), self._nesting.design.groupings[0].width
        rules = {nodes: None if nodes == 1 else gauss_hermite_rule(nodes, effects) for nodes in self._ladder}
        information, size = self._information, self.coef_span.start + len(self._active)
        settings = (information, self.lanes, _TOLERANCE, bool(information.groups.min() < _MANY_GROUPS))
        return {
            nodes: ProbingSearch(criterion, structure._replace(rule=rule), *settings, held=self._held, size=size)
            for nodes, rule in rules.items()
        }

    def fit(self, datasets: Datasets, refuse: Callable[[Ints], None] = lambda _: None) -> tuple[Estimates, Details]:
        """`refuse` sees the flaws as soon as they are known, so that an error need not wait for a compilation."""
        arranged = self.preparation.arrange(datasets)
        refuse(arranged.flaws)
        guess = self._guess(arranged.data)
        self.preparation.flag_separated(arranged, guess.doubtful)
        refuse(arranged.flaws)
        usable = (arranged.flaws == Flaw.NONE) & np.isfinite(guess.spread.sum((0, 1)) + guess.variances.sum(0))
        surface, point, unit = self._start(arranged.data, guess, usable)
        nodes, change = surface.refine(point)
        groups = [np.flatnonzero(nodes == own) for own in np.unique(nodes)]
        parts = [surface.examine(nodes[own[0]], own, point) for own in groups]
        order = np.argsort(np.concatenate(groups))
        local = parts[0] if len(parts) == 1 else Local._make(np.concatenate(f)[order] for f in zip(*parts, strict=True))
        local = local._replace(basis=local.basis * unit[:, None, None], deviance=local.deviance + change)
        found = np.isfinite(local.deviance)
        local.x[~found] = np.nan

        coef, factor, dispersion = self.parameters(local.basis, local.x)
        error = np.abs(change) / 2
        estimates = Estimates(
            coef=coef,
            se=np.sqrt(np.diagonal(self.vcov(local.spread), axis1=1, axis2=2)),
            factor=factor,
            dispersion=dispersion,
            loglik=-local.deviance / 2,
            converged=local.converged & (error < LARGEST_INTEGRATION_ERROR),
            singular=found & point.singular,
            nodes=nodes,
            integration_error=error,
            flaws=arranged.flaws,
        )
        return estimates, Details(local, self.tiling.restore(surface.statistics.unpack().data.start))

    def parameters(self, basis: Floats, x: Floats) -> tuple[Floats, Floats, Floats]:
        """The coefficients, Λ and α at parameters of shape (points, n). α is zero for a family without one."""
        dispersion = x[:, -1] ** 2 if self._family.dispersion else np.zeros(len(x))
        factor = basis @ self._information.pattern.triangle(x)
        return x[:, self.coef_span] @ self.preparation.to_coef.T, factor, dispersion

    @property
    def coef_span(self) -> slice:
        """Where the conditioned coefficients stand among the parameters."""
        first = self._nesting.design.covariance_parameters
        return slice(first, first + self._columns)

    def vcov(self, spread: Floats) -> Floats:
        to_coef = self.preparation.to_coef
        return to_coef @ spread[..., self.coef_span, self.coef_span] @ to_coef.T

    def loglik(self, response: Floats, coef: Floats, factor: Floats, dispersion: float) -> float:
        """The log-likelihood of one response at stated parameters."""
        data = self.preparation.arrange(Datasets(response[None])).data
        guess = self._guess(data)
        surface, point, unit = self._start(data, guess, np.isfinite(guess.spread.sum((0, 1))), fitting=False)
        point.factor[:] = factor / unit
        point.free[0, : self._columns] = self._nesting.design.basis.r @ coef / np.sqrt(len(response))
        if self._family.dispersion:
            point.free[0, -1] = np.sqrt(dispersion)
        nodes, change = surface.refine(point, refit=False)
        return float(-(surface.deviance(nodes[0], np.arange(1), point) + change)[0] / 2)

    def objective(
        self, response: Floats, predictor: Floats, basis: Floats, nodes: int
    ) -> Callable[[Floats], tuple[float, Floats]]:
        """The deviance of one response with its gradient, as a function of the parameters x near a fit."""
        data = self.preparation.arrange(Datasets(response[None])).data
        statistics = pack(Statistics(data._replace(start=self.tiling.arrange(predictor[None])), np.ones(1)))
        # Away from the minimum the variances may be larger, which asks for a finer rule.
        search = self._shared[min((finer for finer in self._ladder if finer > nodes), default=nodes)]

        def evaluate(x: Floats) -> tuple[float, Floats]:
            at = search.evaluate(statistics, np.arange(1), basis, x[None])
            return float(at.value[0]), np.asarray(at.gradient[:, 0])

        return evaluate

    def _guess(self, data: Observations) -> Guess:
        structure = (self._shared if data.columns is None else self._varying)[self._ladder[0]].structure
        packed, count = pack(data), data.y.shape[-1]
        tiles = [np.arange(first, first + self.lanes) % count for first in range(0, count, self.lanes)]
        run = kernel(first_guess, self.lanes > 1)
        parts = [run(structure._replace(rule=None), packed.take(tile)) for tile in tiles]
        return Packed(np.hstack([np.asarray(part.matrix) for part in parts])[:, :count], parts[0].layout).unpack()

    def _start(
        self, data: Observations, guess: Guess, usable: Bools, fitting: bool = True
    ) -> tuple[Surface, Point, Floats]:
        """Return the surface, the guess as a point on it, and the unit of Λ.

        When fitting, a dataset that is not usable gets responses of NaN, which fail at the first evaluation.
        """
        unit = np.where(usable, guess.curvature, 1.0) ** -0.5
        free, inverse = guess.coef.T, guess.spread.transpose(2, 0, 1) / 2
        if self._family.dispersion:
            size = len(self._active)
            free, inverse = np.column_stack([free, np.sqrt(guess.dispersion)]), pad(inverse, len(free), size, size)
            inverse[:, -1, -1] = 1 / np.where(usable, 8 * guess.information * guess.dispersion, 1.0)
        least = np.zeros_like(free)
        if self._family.dispersion:
            # Below this √α, the deviance cannot tell α from zero.
            least[:, -1] = (20 * _TOLERANCE / np.where(usable, guess.information, 1.0)) ** 0.25
        deviations = np.sqrt(guess.variances.T) / unit[:, None]
        data = data._replace(start=guess.predictor if fitting else data.start)
        if not usable.all():
            free[~usable], inverse[~usable], deviations[~usable] = 0.0, np.eye(free.shape[1]), 1.0
            data = data._replace(y=np.where(usable | (not fitting), data.y, np.nan))
        searches = self._shared if data.columns is None else self._varying
        surface = Surface(
            searches, pack(Statistics(data, unit)), Free(free, inverse), self._active, least, self._rivals
        )
        factor = deviations[:, :, None] * np.eye(deviations.shape[1])
        return surface, Point(factor, free.copy(), np.zeros(len(free), bool), np.zeros(len(free))), unit
