"""The route for any design: the sums that blocked elimination needs, in the form that makes it cheapest."""

import numpy as np
from scipy import sparse

from jaxmix.mixed.design.matrices import MixedDesign, effects_matrix
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.likelihood import Structure
from jaxmix.mixed.solvers.elimination import Order
from jaxmix.mixed.solvers.forms import EntrywiseForm, GroupedForm, PairedForm, PooledForm, equal_roots, gram
from jaxmix.mixed.solvers.group_basis import GroupBasis, sum_squares
from jaxmix.mixed.solvers.moments import Moments
from jaxmix.mixed.solvers.planning import plan_elimination, roomy_width
from jaxmix.mixed.solvers.route import Readout, Reduced, Responses
from jaxmix.numerics.arrays import bucket, pad
from jaxmix.numerics.entrywise import LARGEST_ENTRYWISE, LOGARITHM_SHARING
from jaxmix.numerics.linear_maps import is_small

_LARGEST_DENSE_OUTER = 1 << 21
_VALUES_PER_CALL = 24_000
_GROUPS_PER_CLASS = 6
_ROOMY_CLASSES = 64
_MANY_GROUPS = 1000
_VARIES_WITHIN = 1e-8
_DWARFS = 1e4


class BlockedRoute(Readout):
    """The leading grouping is split off by its `GroupBasis`. What is left are the outer nested effects, and m dense
    columns: the crossed effects and X.

    With `roomy`, sizes are padded generously, so that the models of an exploration share their compiled code.
    """

    def __init__(self, nesting: Nesting, roomy: bool) -> None:
        self._design = design = nesting.design
        super().__init__(design.to_coef)
        fixed = (roomy_width(nesting, self._columns + 1) if roomy else bucket(self._columns + 1, smallest=2)) - 1
        plan = plan_elimination(nesting, fixed)
        self.order = order = plan.order
        self.memory = plan.memory
        bases = [GroupBasis(group.codes, design.scaled_values(group), group.count) for group in design.groupings]
        self._leading = leading = bases[order.nested[0]]
        self._moments = Moments(nesting, bases)
        self.needs_residuals = len(bases) > 1

        self._fixed_between, fixed_within = leading.split(np.ascontiguousarray(design.basis.q))
        self._fixed_within = np.ascontiguousarray(fixed_within.T)
        # A padded column of X is a unit vector that is orthogonal to everything else.
        self._within = np.eye(fixed)
        self._within[: self._columns, : self._columns] = self._fixed_within @ fixed_within
        spreads, axes = np.linalg.eigh(self._within[: self._columns, : self._columns])
        self._within_root = axes[:, spreads > _VARIES_WITHIN] / np.sqrt(spreads[spreads > _VARIES_WITHIN])
        crossed = _stacked_effects(design, order.crossed)
        self._crossed = crossed.T
        if order.crossed:
            crossed_between = leading.sparse.T.tocsr() @ crossed
            self._crossed_between = crossed_between.T
            side = pad(self._crossed @ fixed_within, crossed.shape[1], fixed)
            corner = (self._crossed @ crossed).toarray() - gram(crossed_between)
            self._within = np.block([[corner, side], [side.T, self._within]])
            if is_small(*crossed.shape):
                self._crossed, self._crossed_between = self._crossed.toarray(), self._crossed_between.toarray()

        coupling = pad(self._fixed_between, len(self._fixed_between), fixed)
        width, size = len(leading.root), len(self._within)
        classes, examples = equal_roots(leading.root)
        pooling_pays = _GROUPS_PER_CLASS * len(examples) <= leading.count or (width == 1 and bool(order.crossed))
        pooling_pays |= roomy and len(examples) <= _ROOMY_CLASSES
        single = len(order.nested) == 1
        small_outer = single and (width * size) ** 2 * len(examples) <= _LARGEST_DENSE_OUTER
        steps = 2 if roomy and leading.count < _MANY_GROUPS else 8
        slots = LOGARITHM_SHARING * bucket(-(-leading.count // LOGARITHM_SHARING), 1, steps)
        self._form: PooledForm | EntrywiseForm | GroupedForm
        if small_outer and (pooling_pays or plan.sparse_levels):
            if order.crossed:
                coupling = sparse.hstack([crossed_between, sparse.csr_array(coupling)], format="coo")
            # Each dropped row can add a class.
            fewest = 8 if order.crossed else _ROOMY_CLASSES // 2
            slots = bucket(len(examples), fewest, steps=1) if roomy else bucket(len(examples), 1, steps=4)
            self._form = PooledForm(leading, coupling, classes, examples, slots)
        elif plan.sparse_levels:
            self._form = PairedForm(nesting, plan, leading, coupling, fixed_within, slots)
        else:
            if order.crossed:
                coupling = np.hstack([crossed_between.toarray(), coupling])
            if single and width <= LARGEST_ENTRYWISE and (width * size) ** 2 * slots <= _LARGEST_DENSE_OUTER:
                self._form = EntrywiseForm(leading, coupling, slots)
            else:
                self._form = GroupedForm(nesting, order, leading, coupling, crossed, fixed_within, slots)
        fitting = _VALUES_PER_CALL // self._form.values
        self.lanes = 1 << min(9, max(fitting.bit_length() - 1, 3 if fitting else 0))

    def structure(self, reml: bool) -> Structure:
        # The leading count fixes no shape, so it is left out lest it cause a compilation.
        counts = tuple(0 if index == self.order.nested[0] else count for index, count in enumerate(self.order.counts))
        scalars = np.float64(reml), np.float64(len(self._design.source.rows) - reml * self._columns)
        structure: type = self._form.structure
        return structure(
            Order(self.order.nested, self.order.crossed, counts), *self._form.arrays, self._within, *scalars
        )

    def reduce(self, responses: Responses) -> Reduced:
        rows, fit, scale = responses.rows, responses.fit, responses.scale
        crossed, datasets = self._crossed.shape[0], len(scale)
        fixed = slice(crossed, crossed + self._columns)
        within = np.zeros((len(self._within) + 1, datasets))
        between = self._leading.transposed @ rows
        # What varies within groups may be far smaller than the rounding error of a product with whole rows.
        inside = rows - self._leading.matrix @ between if responses.exact else rows
        if crossed:
            within[:crossed] = self._crossed @ inside
            if not responses.exact:
                within[:crossed] -= self._crossed_between @ between
        within[fixed] = self._fixed_within.dot(inside)
        if fit is not None:
            between -= self._fixed_between.dot(fit)
            within[:-1] -= self._within[:, fixed].dot(fit)
        within[-1] = sum_squares(inside) if responses.exact else responses.squares - sum_squares(between)
        guess = self._moments.guess(responses, between, within[-1])
        unexplained, step = responses.squares, None
        if self._leading.rank + self._within_root.shape[1] < len(rows):
            # Under a huge group variance, least squares errs by far more than σ, and the fit within groups does not.
            coordinates = self._within_root.T.dot(within[fixed])
            explained = sum_squares(coordinates)
            unexplained = within[-1] - explained
            if np.count_nonzero(dwarfed := explained > _DWARFS * unexplained):
                step = self._within_root.dot(coordinates * dwarfed)
        within *= scale
        within[-1] *= scale
        between = (between * scale).reshape(len(self._leading.root), -1, datasets)
        return Reduced((*self._form.statistics(between, rows, scale), within), guess, unexplained, step)


def _stacked_effects(design: MixedDesign, indices: tuple[int, ...]) -> sparse.csr_array:
    groupings = [design.groupings[index] for index in indices]
    blocks = [effects_matrix(group.codes, design.scaled_values(group), group.count) for group in groupings]
    return sparse.hstack(blocks, format="csr") if blocks else sparse.csr_array((len(design.source.rows), 0))
