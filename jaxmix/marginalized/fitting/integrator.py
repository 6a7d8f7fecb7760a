"""Running the compiled kernels on a model's datasets, with a rule of a given fineness."""

__lazy_modules__ = ["jaxmix.marginalized.fitting.estimate"]

from typing import Any, NamedTuple

import numpy as np

from jaxmix.errors import SizeLimitError
from jaxmix.marginalized.design.panel import Lanes
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.fitting.estimate import Dataset, Tier, estimate_kernel, second_try_kernel
from jaxmix.marginalized.fitting.records import Controls, Estimate
from jaxmix.marginalized.integration import rules
from jaxmix.marginalized.integration.rules import Rung
from jaxmix.marginalized.tabulated.intercepts import conditional_intercepts
from jaxmix.numerics.arrays import Floats, Ints, pad
from jaxmix.numerics.batching import chunk_size, map_chunks, on_accelerator, take_chunk
from jaxmix.numerics.blas import single_threaded_blas

MOST_VALUES_PER_LANE = 1 << 24
MOST_SAMPLED_VISITS = 2000

# Grids on several axes grow so fast that refinement must stop at some cost per evaluation.
_MOST_VALUES_TO_REFINE = 1 << 27
# Below this many steps compiling costs more than computing, so fewer rungs are used.
_SMALL = 10_000
_CAUTION = 1.6
# A guess at σ can be twice too large, and in several dimensions a needlessly fine rule costs more than a second one.
_MOST_TRUSTED_GUESS = 2.15


class _Prepared(NamedTuple):
    """For each tier its blocks of steps and its arrays on the device; and each subject's place in the output."""

    cells: list[Ints]
    tiers: list[Any]
    places: Ints


class Integrator:
    """The ladder of rules that a model can afford. A `level` is a position on it."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.structure, self.panel = parameters, parameters.structure, parameters.terms.panel
        structure, longest = self.structure, int(self.panel.lengths.max())
        ladder = self._affordable(self.panel.tiers[0])
        if not self._affordable(self.panel.tiers[-1]) or (structure.order > 2 and longest > MOST_SAMPLED_VISITS):
            raise SizeLimitError(
                f"A subject has {longest:,} visits, which is past the limit for this family and dependence. "
                "Choose a simpler dependence or fewer categories, or split the series."
            )
        is_small = len(self.panel) < _SMALL
        if structure.dimensions > 1:
            cost = [len(self.panel) * rules.values_per_visit(structure, rung) for rung in ladder]
            ladder = ladder[: max(2, int(np.searchsorted(cost, _MOST_VALUES_TO_REFINE)))]
            if is_small and structure.dimensions == 2:
                ladder = ladder[1:] or ladder
        elif is_small:
            ladder = ladder[1::2] or ladder
        self.ladder = ladder
        self.tolerance = rules.tolerance(structure, len(self.panel.labels))
        self.tolerances = np.full(len(ladder), self.tolerance)
        self._prepared: dict[int, _Prepared] = {}

    def _affordable(self, lanes: Lanes) -> tuple[Rung, ...]:
        most = MOST_VALUES_PER_LANE // lanes.cells.shape[1]
        return tuple(r for r in rules.ladder(self.structure) if rules.values_per_visit(self.structure, r) <= most)

    def describe(self, level: int) -> str:
        return rules.describe(self.structure, self.ladder[level])

    def first_level(self, sd: Floats) -> Ints:
        """The spacing times σ that usually meets the tolerance is about constant for each filter."""
        structure = self.structure
        if structure.order > 1:
            product = 0.65 if structure.order == 2 else 1.5
        elif structure.axes > 1:
            product = 1.3 if structure.axes == 2 else 2.4
        else:
            product = min(0.7, 1.7 / np.sqrt(self.panel.tiers[0].longest)) if structure.is_shared else 0.9
        # A second rule costs a small job far more in compiling than a finer first rule costs in computing.
        sd = sd * (_CAUTION if len(sd) * len(self.panel) < _SMALL // 2 and structure.axes <= 2 else 1.0)
        return rules.first_as_fine(
            self.ladder, product / (np.minimum(sd, _MOST_TRUSTED_GUESS) if structure.dimensions > 1 else sd)
        )

    def _prepare(self, level: int) -> _Prepared:
        if level in self._prepared:
            return self._prepared[level]
        panel, prepared, used = self.panel, _Prepared([], [], np.empty(len(self.panel.labels), int)), 0
        for lanes in panel.tiers:
            # What a subject's visits say about a shared effect narrows with the root of their number.
            narrowing = (
                np.sqrt(min(1, max(panel.tiers[0].longest, 8) / lanes.longest)) if self.structure.is_shared else 1
            )
            options = self._affordable(lanes)
            rung = options[int(rules.first_as_fine(options, self.ladder[level].spacing * narrowing))]
            # A filter on pairs is mostly matrix products, which gain more from many lanes than they lose to the cache.
            share = 4 if self.structure.order == 2 else 1
            cells, blocks = lanes.blocked(rules.values_per_visit(self.structure, rung) // share)
            members, subject = np.unique(panel.subject[cells[cells >= 0]], return_inverse=True)
            numbered = np.full(cells.shape, cells.size - 1, np.int32)
            numbered[cells >= 0] = subject
            longest = lanes.longest if self.structure.order > 2 else 1
            position = np.where(cells >= 0, panel.position[cells], 0)
            draw = (numbered % rules.scramblings(longest) * longest + position).astype(np.int32)
            pair = rules.paired_rules(self.structure, rung, longest)
            prepared.cells.append(cells)
            prepared.tiers.append(Tier(position == 0, panel.gap[cells], draw, numbered, blocks, pair))
            prepared.places[members] = used + np.arange(len(members))
            used += cells.size
        return self._prepared.setdefault(level, prepared)

    def run(
        self, level: int, controls: Controls, matrix: Floats, codes: Ints, start: Floats, curvature: Floats
    ) -> Estimate:
        """Estimate each dataset. `matrix` is from `Parameters.matrix`, for each dataset or one for all."""
        cells, tiers, places = self._prepare(level)
        count, size, total = self.parameters.count, self.parameters.size, len(codes)
        codes = pad(codes.astype(np.int16), total, codes.shape[1] + 1, fill=-1)
        start, curvature = pad(start, total, size), pad(curvature, total, size, size)
        leader = np.broadcast_to(self.parameters.leaders(matrix), start.shape)
        shared = [matrix[:, each] for each in cells] if len(matrix) == 1 else None
        # One dataset fills a processor's vector units, so there a batch shares the single fit's compiled code.
        values = max(each[0].size for each in cells) * rules.values_per_visit(self.structure, self.ladder[level])
        chunk = chunk_size(total, 8 * (20 * values + 4 * matrix[0].size)) if on_accelerator() else 1

        def work(rows: slice) -> Estimate:
            response, *others = (take_chunk(each, rows, chunk) for each in (codes, start, curvature, leader))
            if shared is None:
                columns = [take_chunk(matrix, rows, chunk)[:, each] for each in cells]
            else:
                columns = [np.broadcast_to(each, (chunk, *each.shape[1:])) for each in shared]
            datasets = Dataset(columns, [response[:, each] for each in cells], *others)
            found = estimate_kernel(self.structure, tiers, self.parameters.wiring, controls, datasets)
            found = Estimate._make(np.asarray(each) for each in found)
            vectors = {name: getattr(found, name)[:, :count] for name in ["theta", "score", "score_error"]}
            matrices = {"information": found.information[:, :count, :count]}
            matrices["subject_scores"] = found.subject_scores[:, places, :count]
            return found._replace(subject_logliks=found.subject_logliks[:, places], **vectors, **matrices)

        return map_chunks(work, total, chunk)

    def second_try(
        self, level: int, controls: Controls, matrix: Floats, codes: Ints, start: Floats, curvature: Floats
    ) -> Floats:
        """Where L-BFGS ends on one dataset."""
        cells, tiers, _ = self._prepare(level)
        codes, size = pad(codes.astype(np.int16), len(codes) + 1, fill=-1), self.parameters.size
        columns, response = [matrix[each] for each in cells], [codes[each] for each in cells]
        dataset = Dataset(columns, response, pad(start, size), pad(curvature, size, size), None)
        theta = second_try_kernel(self.structure, tiers, self.parameters.wiring, controls, dataset)
        return np.asarray(theta)[: self.parameters.count]

    def predictors(self, matrix: Floats, theta: Floats) -> Floats:
        """The linear predictors, of shape (datasets, steps + 1, slots)."""
        return matrix @ self.parameters.wiring.coefficients(pad(theta, self.parameters.size))

    def delta_and_sd(self, predictors: Floats) -> tuple[Floats, Floats]:
        """Δ and sd(b) at every step of each dataset, on a grid that is fine enough for the largest sd."""
        steps, lengths = predictors[:, :-1], np.tile(self.panel.lengths, len(predictors))
        with single_threaded_blas():
            delta, sd = conditional_intercepts(self.structure, steps.reshape(-1, steps.shape[-1]), lengths)
        return delta.reshape(*steps.shape[:2], -1), sd.reshape(*steps.shape[:2], -1)
