"""Running the tabulated likelihood on a model's datasets, and judging when it beats the compiled one."""

import numpy as np

from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.fitting.records import Controls, Estimate
from jaxmix.marginalized.fitting.search import Search
from jaxmix.marginalized.integration import rules
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.integration.structure import Wiring
from jaxmix.marginalized.tabulated import grids
from jaxmix.marginalized.tabulated.lattices import posterior_lattice
from jaxmix.marginalized.tabulated.likelihood import Likelihoods
from jaxmix.marginalized.tabulated.patterns import Steps, distinct_rows, find_patterns
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.batching import map_chunks, on_accelerator, threads_at_hand
from jaxmix.numerics.blas import single_threaded_blas

# Values in one evaluation of one dataset. Past the first the rule is refined no further. Below the second, doubled for
# each dimension, a rule is cheap enough to be held to a far smaller error.
_MOST_VALUES, _CHEAP_VALUES = 1 << 26, 1 << 17
_STRICTER = 30
# With less work than the second, threads mostly wait for the interpreter's lock.
_VALUES_PER_CHUNK, _VALUES_PER_THREAD = 1 << 23, 1 << 21
# Each position in a series takes a few dozen calls of NumPy.
_LONGEST_CHAIN, _LONGEST_SHARED = 64, 2000
# With so many distinct rows in all, compiling pays for itself where the visits have little in common.
_ROWS_TO_COMPILE = 200_000
_MUCH_SHARING = 4
_DATASETS_FOR_ACCELERATOR = 256


class HostIntegrator:
    """The counterpart of `Integrator`, for so many `datasets` with the columns in `matrix`."""

    def __init__(self, parameters: Parameters, matrix: Floats, datasets: int = 1) -> None:
        self.parameters, self.structure, self.panel = parameters, parameters.structure, parameters.terms.panel
        structure, panel, (placement, fixed, slot) = self.structure, self.panel, parameters.wiring
        self.wiring = Wiring(placement[:, : parameters.count], fixed, slot)
        steps = self.steps(matrix[:1])
        profiles = find_patterns(structure, steps, np.zeros((1, len(panel)), int))
        self.rows = int(steps.rows.max()) + 1
        if structure.is_serial:
            series = float(structure.categories) ** np.minimum(panel.position[profiles.step] + 1, 30)
            entries = np.minimum(np.repeat(profiles.count, profiles.lengths), series).sum()
        else:
            entries = len(panel.labels) + structure.categories * self.rows
        ladder = grids.ladder(structure)
        self.cost = cost = np.array([entries * grids.values_per_entry(structure, rung) for rung in ladder])
        self.ladder = ladder[: max(2, np.count_nonzero(cost < _MOST_VALUES))] if structure.dimensions > 1 else ladder
        self.tolerance = rules.tolerance(structure, len(panel.labels))
        # In two dimensions the tolerance is far below what moves an estimate, which is enough for a batch.
        is_stricter = structure.dimensions > (1 if datasets == 1 else 2) and not self._has_product_grid
        next_is_cheap = np.append(cost[1:] < _CHEAP_VALUES << min(structure.dimensions, 5), False)[: len(self.ladder)]
        # The first lattice, and the first draws, serve only to begin the search.
        next_is_cheap[0] |= structure.dimensions > 2
        self.tolerances, self.datasets = self.tolerance / np.where(next_is_cheap & is_stricter, _STRICTER, 1), datasets

    @property
    def _has_product_grid(self) -> bool:
        """Whether each finer rule has several times the nodes."""
        return self.structure.is_serial and self.structure.axes > 2

    def suits(self) -> bool:
        """Whether this is the faster way to fit them."""
        structure, panel, datasets = self.structure, self.panel, self.datasets
        if datasets >= _DATASETS_FOR_ACCELERATOR and on_accelerator():
            return False
        is_chain = structure.is_serial or "transition" in structure.slots
        if panel.lengths.max() > (_LONGEST_CHAIN if is_chain else _LONGEST_SHARED):
            return False
        if structure.dimensions > 1:
            return True
        is_small = datasets * self.rows < _ROWS_TO_COMPILE
        return len(panel.tiers) == 1 and (is_small or _MUCH_SHARING * self.rows <= len(panel))

    def steps(self, matrix: Floats) -> Steps:
        panel, slot, columns = self.panel, self.wiring.slot, matrix[:, :-1]
        gap = np.broadcast_to((panel.gap * (self.structure.kind == "ar1"))[:, None], (*columns.shape[:2], 1))
        masks = slot.any(axis=1), slot[:, self.structure.marginal_width :].any(axis=1)
        rows, links = (distinct_rows(np.concatenate([columns[..., mask], gap], axis=-1)) for mask in masks)
        return Steps(panel.starts, panel.lengths, panel.gap, rows, links)

    def describe(self, level: int) -> str:
        rung = self.ladder[level]
        return (
            f"{rung.points:,} lattice points"
            if grids.uses_lattice(self.structure)
            else rules.describe(self.structure, rung)
        )

    def first_level(self, sd: Floats) -> Ints:
        """Where a finer rule costs several times more, the search begins on a coarse one."""
        structure, longest = self.structure, self.panel.lengths.max()
        if self._has_product_grid:
            return rules.first_as_fine(self.ladder, 2.4 / np.minimum(sd, 2.15))
        if structure.dimensions > 2 or structure.order == 2:
            return np.zeros(len(sd), int)
        product = 1.8 if structure.axes == 2 else min(0.7, 1.7 / np.sqrt(longest)) if structure.is_shared else 0.9
        return rules.first_as_fine(self.ladder, product / (np.minimum(sd, 2.0) if structure.axes == 2 else sd))

    def _rules(self, level: int, matrix: Floats, theta: Floats) -> tuple[Rule, Rule]:
        structure, rung, lengths = self.structure, self.ladder[level], self.panel.lengths
        if not structure.has_effects:
            return (Rule(np.zeros((structure.axes, 1)), np.ones(1)),) * 2
        if not grids.uses_lattice(structure):
            longest = int(lengths.max()) if structure.order > 2 else 1
            return grids.make_grid(structure, rung, longest, False), grids.make_grid(structure, rung, longest, True)
        factors, visits = self.parameters.factor(theta), np.average(lengths, weights=lengths)
        own, companion = (
            Rule(*map(np.stack, zip(*(posterior_lattice(rung, each, visits, other) for each in factors), strict=True)))
            for other in (False, True)
        )
        return own, companion

    def _likelihoods(self, level: int, steps: Steps, matrix: Floats, codes: Ints) -> Likelihoods:
        size = grids.values_per_entry(self.structure, self.ladder[level])
        return Likelihoods(self.structure, self.wiring, steps, matrix, codes, size)

    def run(
        self, level: int, controls: Controls, matrix: Floats, codes: Ints, start: Floats, curvature: Floats
    ) -> Estimate:
        """Estimate each dataset."""
        parameters, total, count = self.parameters, len(codes), self.parameters.count
        # Only marginal parameters follow, since the rows tell the covariates apart and the links do not.
        leaders = parameters.leaders(matrix)[:, :count]
        agreed = (leaders == leaders[0]).all(axis=0) & (np.arange(count) < parameters.marginal_count)
        leader, column = np.where(agreed, leaders[0], np.arange(count)), self.wiring.placement.argmax(axis=0)
        shared = self.steps(matrix) if len(matrix) == 1 else None

        def work(rows: slice) -> Estimate:
            own = matrix if shared else matrix[rows]
            with single_threaded_blas(), np.errstate(all="ignore"):
                likelihoods = self._likelihoods(level, shared or self.steps(own), own, codes[rows])
                patterns = likelihoods.patterns
                first = own[patterns.dataset % len(own), patterns.step[np.cumsum(patterns.lengths) - patterns.lengths]]
                multiples = np.where(leader == np.arange(count), 1.0, first[:, column])
                pair, angle = self._rules(level, own, start[rows]), parameters.spans.get("rho", slice(0))
                return Search(likelihoods, pair, controls, leader, multiples, angle).run(start[rows], curvature[rows])

        if total == 1:  # This way a single fit never loads JAX.
            return work(slice(1))
        held = 8 * len(self.panel) + getattr(self.ladder[level], "points", 0) * 2 * (self.structure.axes + 1)
        share = max(-(-total // threads_at_hand()), int(_VALUES_PER_THREAD // self.cost[level]))
        return map_chunks(work, total, max(1, min(share, _VALUES_PER_CHUNK // held)))

    def second_try(
        self, level: int, controls: Controls, matrix: Floats, codes: Ints, start: Floats, curvature: Floats
    ) -> Floats:
        """Where L-BFGS ends on one dataset. The root of `curvature` scales its steps."""
        from scipy.optimize import minimize

        likelihoods = self._likelihoods(level, self.steps(matrix[None]), matrix[None], codes[None])
        rule, (variances, axes) = self._rules(level, matrix[None], start[None])[0], np.linalg.eigh(curvature)
        root = axes * np.sqrt(np.clip(variances, 0.0, None))

        def objective(u: Floats) -> tuple[float, Floats]:
            found = likelihoods((start + root @ u)[None], rule, controls.ceiling, np.ones(1, bool))
            is_finite = np.isfinite(found.total[0] + found.gradient.sum())
            return (-found.total[0], -found.gradient[0] @ root) if is_finite else (1e10, np.zeros_like(u))

        with single_threaded_blas(), np.errstate(all="ignore"):
            return start + root @ minimize(objective, 0 * start, jac=True, method="L-BFGS-B", tol=1e-12).x
