"""Datasets to estimates of a generalized mixed model, in stages: prepare, search, refine the rule, examine, read out.

A small job runs them in NumPy around a compiled guess and a compiled descent. A large one compiles each, and its
arrays stay on the device. The host then only learns which datasets need more, and decides the rare hard cases.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxmix.mixed.design.columns import Columns
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.fitting.attempts import Goal
from jaxmix.mixed.fitting.criterion import Criterion
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.fitting.optimum import Optimum, Search, Start
from jaxmix.mixed.generalized.accuracy.choice import Choice, choose
from jaxmix.mixed.generalized.accuracy.error import Fitted, Gauge, Members
from jaxmix.mixed.generalized.accuracy.refinement import refine
from jaxmix.mixed.generalized.curvature import Local, examine
from jaxmix.mixed.generalized.guess import first_guess
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.preparation import Arranged, Preparation, predictors_separate
from jaxmix.mixed.generalized.readout import Estimates, Readout, State, read
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.mixed.generalized.search import (
    TOLERANCE,
    Aux,
    Point,
    Prepared,
    Restart,
    begin,
    contained_starts,
    criterion,
    minimize,
    statistics_of,
)
from jaxmix.mixed.generalized.tiling import Tiling
from jaxmix.mixed.generalized.values import Conversion, Values
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints
from jaxmix.numerics.batching import on_accelerator, widened
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.packing import Packed
from jaxmix.numerics.stages import Placed, place_unless_small, to_host
from jaxmix.numerics.tiles import map_tiles
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Source, Tile, Tiled

# Local optima grow rare as the groups grow many.
_MANY_GROUPS = 30
_FEW_ROWS = 4
_VALUES_PER_CALL = 1 << 14
_MOST_LANES = 32


class _Plan(NamedTuple):
    """`without_row_effects` is the `search` with the `row_effects` held at zero. See `examine` for `active`."""

    search: Search
    without_row_effects: Search
    row_effects: AnyArray
    active: AnyArray
    members: list[Members]
    readout: Readout


def _start(search: Search, arranged: Arranged) -> tuple[State, Restart]:
    structure = search.criterion.structure._replace(rule=None)
    guess = first_guess(structure, arranged.data, search.criterion.lanes)
    prepared, best, restart = begin(structure.layout, arranged, guess)
    local = Local.blank(len(search.information.covariance.directions) + len(best.free), restart)
    return State(prepared, best, local, 0 * prepared.unit, Choice.first(restart.wanted)), restart


def _start_tiles(search: Search, preparation: Preparation, source: Tiled, count: Any, size: int) -> Any:
    def compute(first: AnyArray, lanes: int) -> tuple[State, Restart]:
        return _start(search, preparation.arrange(source.tile(first, lanes)))

    return map_tiles(compute, count, size, search.criterion.lanes)


_compiled_start = compiled(_start_tiles, static=["size"], many_small=True, one_thread=True)


class Estimator:
    """A design with its search. `ladder` has the methods of integration among which each dataset's is chosen.

    It is sized for one dataset at a time or, with `batch`, for `lanes` of them. `nesting` is that of all the random
    effects, of which the `held` ones stay zero. β is `to_coef` times the parameters in `coef_span`.
    """

    def __init__(
        self,
        design: MixedDesign,
        nesting: Nesting,
        outcome: Outcome,
        columns: Columns,
        ladder: Ladder,
        held: Bools,
        batch: bool,
    ) -> None:
        joint, outcome, self.ladder = nesting.design, outcome.in_lanes(design.source, columns.names), ladder
        self.tiling, layout = Tiling(nesting, roomy=not batch), Layout.of(outcome.density, joint)
        self.conversion, information = Conversion(design, joint, layout, self.tiling.width), Information.of(nesting)
        if in_zero := layout.in_zero:
            # Equal columns of different predictors do not stand in for each other.
            information = information._replace(leak=information.leak * np.equal.outer(in_zero, in_zero)[..., None])
        lanes = 1 << min(7, max(0, (_VALUES_PER_CALL // self.tiling.values).bit_length() - 1))
        # Fewer lanes than a vector unit holds would keep it from running along the tiles. Many wait for each other.
        lanes = widened(lanes) if on_accelerator() else min(lanes, _MOST_LANES) if lanes > 4 else 1
        self.lanes, self.to_coef = lanes if batch else 1, self.conversion.to_coef
        first, span = joint.covariance_parameters, self.conversion.coef_span
        self.coef_span = slice(first + span.start, first + span.stop)
        self.preparation = Preparation.of(design, outcome, columns, self.tiling, self.conversion)
        self.structure = place_unless_small(self.preparation.structure(design, self.tiling, ladder[0].rule), batch)

        own = Criterion(self.structure, criterion, information.covariance, self.lanes, queued=False)
        search = Search.plan(own, information, TOLERANCE, held, multimodal=bool(joint.groupings), may_saturate=False)
        if information.groups.min(initial=np.inf) >= _MANY_GROUPS:
            search = search._replace(on_boundary=search.attempts.goal < Goal.CHECK_ZEROS.value)
        # Groupings with so few rows to an effect can stand in for a dispersion.
        row_effects = np.array([len(g.codes) <= _FEW_ROWS * g.size for g in joint.groupings for _ in g.effects], bool)
        row_effects &= ~np.array(in_zero or False)
        without = search._replace(attempts=search.attempts._replace(held=search.attempts.held | row_effects[:, None]))
        active = [*range(self.coef_span.stop), *(first + self.tiling.width + np.arange(layout.size))]
        members = Members.of_each(joint, self.tiling.source) if len(ladder) > 1 else []
        largest_errors = np.array([method.largest_error for method in ladder])
        readout = Readout(information, layout, self.to_coef, self.conversion.to_user, largest_errors)
        self._plan = _Plan(search, without, row_effects, np.array(active), members, readout)

    @cached_property
    def _placed(self) -> Placed[tuple[_Plan, Preparation]]:
        return Placed((self._plan, self.preparation))

    @np.errstate(all="ignore")
    def fit(
        self, source: Source, size: int | None = None, refuse: Callable[[Ints], None] = lambda _: None
    ) -> tuple[Estimates, State]:
        """Fit in NumPy or, padded to `size` datasets, on the device. The estimates are NumPy arrays either way.

        `refuse` sees the failures as soon as they are known, so that an error need not wait for a compilation.
        """
        plan, count = self._plan, source.count
        if size is None:
            arranged = self.preparation.arrange(source.tile(0, count))
            refuse(arranged.failure)
            state, restart = _start(plan.search, arranged)
        else:
            plan, preparation = self._placed.device
            state, restart = _compiled_start(plan.search, preparation, source.on_device(size), np.int32(count), size)
        failure = self._flag_separated(state.prepared, count)
        refuse(failure)
        state = state._replace(prepared=state.prepared._replace(failure=failure))
        state = self._settle(plan, state, restart._replace(wanted=failure == Failure.NONE.value))
        estimates = to_host(read(plan.readout, state), count).unpack()
        if (estimates.failure == Failure.NOT_CONVERGED.value).any():
            state = self._second_try(to_host(self._settle(plan, state, state.local.escape), count))
            estimates = read(self._plan.readout, state).unpack()
        if self.conversion.layout.has_location:
            estimates = self._without_separated(estimates, state.prepared)
            refuse(estimates.failure * (estimates.failure == Failure.SEPARATED.value))
        return estimates, state

    def _without_separated(self, estimates: Estimates, prepared: Prepared) -> Estimates:
        """Cutpoints can drift apart with the coefficients, which the guess does not see. The fit then ends flat."""
        count = len(estimates.failure)
        doubtful = estimates.is_flat & (np.asarray(prepared.failure)[:count] == Failure.NONE.value)
        if not doubtful.any():
            return estimates
        failure = self._flag_separated(prepared._replace(doubtful=doubtful), count)[:count]
        return estimates.failed(failure == Failure.SEPARATED.value, Failure.SEPARATED)

    def _flag_separated(self, prepared: Prepared, count: int) -> Ints:
        """The failures, with those that only a linear program can find. Padding counts as failed."""
        failure, doubtful = np.array(prepared.failure), np.asarray(prepared.doubtful)
        failure[count:] = Failure.NOT_FINITE
        if len(lanes := np.flatnonzero(doubtful[:count])):
            statistics = to_host(prepared.statistics, count)
            for lane in lanes[:, None]:
                if predictors_separate(self.structure, statistics.take(lane).unpack()[0]):
                    failure[lane] = Failure.SEPARATED
        return failure

    def _under(self, method: int, search: Search) -> Search:
        """The same search by one of the ladder's methods."""
        if not method:
            return search
        structure = search.criterion.structure._replace(rule=self.ladder[method].rule)
        return search._replace(criterion=replace(search.criterion, structure=structure))

    def _settle(self, plan: _Plan, state: State, restart: Restart) -> State:
        """Search by each dataset's method, go on by a better one where Laplace's error asks, and examine the end."""
        (prepared, best, local, change, choice), searched = state, np.asarray(restart.wanted)
        for method in range(len(self.ladder)):
            if not (own := searched & (np.asarray(choice.method) == method)).any():
                continue
            best, change = self._search(method, plan, prepared, best, restart._replace(wanted=own), change)
            local = examine(self._under(method, plan.search), prepared, best, local, own, plan.active)
            if not method and len(self.ladder) > 1:
                gauge = Gauge(plan.search, plan.members)
                choice, restart = choose(self.ladder, gauge, Fitted(prepared, best, local), choice, restart, own)
            if method and (lost := own & ~np.isfinite(local.deviance)).any():
                best, change, choice = choice.fall_back(best, change, lost)
                local = examine(plan.search, prepared, best, local, lost, plan.active)
        return State(prepared, best, local, change, choice)

    def _search(
        self, method: int, plan: _Plan, prepared: Prepared, best: Optimum, restart: Restart, change: AnyArray
    ) -> tuple[Optimum, AnyArray]:
        """Search, and again under each finer rule that a dataset turns out to need."""
        searches = [self._under(method, search) for search in plan[:2]]
        while np.asarray(restart.wanted).any():
            best = minimize(searches[0], prepared, best, restart, np.False_)
            if "dispersion" in self.conversion.layout.roots:
                starts = contained_starts(plan.row_effects, prepared, best, restart.wanted)
                for search, start in zip(searches[: 1 + self._plan.row_effects.any()], starts, strict=False):
                    best = minimize(search, prepared, best, start, np.True_)
            if not self.ladder[method].is_refined:
                break
            best, restart, _, change = refine(self.ladder[method], searches[0], prepared, best, restart, change)
        return best, change

    def _second_try(self, state: State) -> State:
        """Go on by L-BFGS where the Hessian still shows no minimum."""
        prepared, best, local, _, choice = state
        if not (failed := local.escape.wanted).any():
            return state
        start = Start(None, best.aux, None, prepared.inverse_hessian)
        for method in np.unique(choice.method[failed]):
            lanes = np.flatnonzero(failed & (choice.method == method))
            best = self._under(method, self._plan.search).second_try(best, prepared.statistics, start, lanes)
        return self._settle(self._plan, state._replace(best=best), Restart.at(best.factor, best.free, failed))

    def values(self, basis: Floats, x: Floats) -> Values:
        """At parameters of shape (points, n)."""
        factor = self._plan.search.information.factor(basis[..., None], x.T).transpose(2, 0, 1)
        return self.conversion.values(factor, x[:, self.coef_span.start - self.conversion.coef_span.start :])

    def boundaries(self, estimates: Estimates, lane: int) -> list[str]:
        """The parts that ran to a limit in one dataset."""
        return [name for name, span in self.conversion.layout.spans.items() if estimates.at_limit[span, lane].any()]

    def restore(self, state: State) -> Floats:
        """η at the modes and then, if it has any, the zero part's random effects: (1 or 2, datasets, rows)."""
        tiled, conversion = np.asarray(state.best.aux.predictor), self.conversion
        found = np.array(
            [self.tiling.restore(own) for own in np.split(tiled, len(tiled) // len(self.tiling.source))[:2]]
        )
        if conversion.layout.has_location:
            found[0] += conversion.without_factors(np.asarray(state.best.free).T).shape[:, :1]
        return found

    @np.errstate(all="ignore")
    def loglik(self, response: Floats, values: Values) -> float:
        """The log-likelihood of one response at stated parameters."""
        search, arranged = self._plan.search, self.preparation.arrange(Tile(response[:, None], {}, None))
        (prepared, best, local, change, choice), restart = _start(search, arranged)
        factor, free = (own[..., None] for own in self.conversion.parameters(values))
        spectrum = search.information.covariance.spectrum_of_root(factor / prepared.units)
        best = best._replace(spectrum=spectrum, free=free, aux=best.aux._replace(predictor=arranged.data.start))
        method, wanted = 0, np.ones(1, bool)
        if len(self.ladder) > 1:
            point = Point.of(search.information, prepared, best)
            value, _, aux = search.criterion.evaluate(prepared.statistics, point.basis, point.x, best.aux)
            best, gauge = best._replace(deviance=value, aux=aux), Gauge(search, self._plan.members)
            local = examine(search, prepared, best, local, wanted, self._plan.active)
            method = choose(self.ladder, gauge, Fitted(prepared, best, local), choice, restart, wanted)[0].method[0]
        search, restart = self._under(method, search), restart._replace(wanted=wanted)
        return -refine(self.ladder[method], search, prepared, best, restart, change).deviance.item() / 2

    def near_fit(self, response: Floats, predictor: Floats, rule: tuple[int, int]) -> tuple[Criterion, Packed, Aux]:
        """The criterion of a fit's method and rung, with what it takes besides the parameters of its `Local`."""
        statistics = statistics_of(self.preparation.arrange(Tile(response[:, None], {}, None)).data, np.ones(1))
        # Away from the minimum the variances may be larger, which asks for a finer rule.
        aux = Aux(predictor, np.full(1, self.ladder[rule[0]].finer(rule[1]), np.int32))
        return self._under(rule[0], self._plan.search).criterion, statistics, aux

    def objective(
        self,
        response: Floats,
        predictor: Floats,
        basis: Floats,
        rule: tuple[int, int],
        change: Callable[[Any], Any] = lambda structure: structure,
    ) -> Callable[[Floats], tuple[float, Floats]]:
        """The deviance of one response with its gradient, as a function of the parameters x near a fit.

        `predictor` is the fit's η̂ in tiles, and `rule` its method and rung. `change` may extend its `Structure`.
        """
        own, statistics, aux = self.near_fit(response, predictor, rule)
        own = replace(own, structure=change(own.structure))

        def evaluate(x: Floats) -> tuple[float, Floats]:
            values, gradients = own.probe(statistics, basis[..., None], x[None, :, None], aux)
            return values.item(), gradients.ravel()

        return evaluate
