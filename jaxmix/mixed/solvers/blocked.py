"""The route for any design: the sums that blocked elimination needs, in the form that makes it cheapest."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.mixed.design.matrices import MixedDesign, effects_matrix
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.likelihood import Structure
from jaxmix.mixed.solvers.forms import (
    ClassSums,
    EntrywiseForm,
    GroupedForm,
    GroupSums,
    PooledForm,
    equal_roots,
    gram,
)
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.mixed.solvers.moments import Moments
from jaxmix.mixed.solvers.planning import plan_elimination, roomy_width
from jaxmix.mixed.solvers.related import Related
from jaxmix.mixed.solvers.route import Readout, Reduced
from jaxmix.numerics.arrays import AnyArray, bucket, namespace, pad
from jaxmix.numerics.control import if_any
from jaxmix.numerics.entrywise import LARGEST_ENTRYWISE, LOGARITHM_SHARING
from jaxmix.numerics.lanes import sum_squares
from jaxmix.numerics.linear_maps import is_small
from jaxmix.numerics.packing import static, tree_of_arrays

_LARGEST_DENSE_OUTER = 1 << 21
_VALUES_PER_CALL = 24_000
_GROUPS_PER_CLASS = 6
_ROOMY_CLASSES = 64
_MANY_GROUPS = 1000
_VARIES_WITHIN = 1e-8
_DWARFS = 1e4


@tree_of_arrays
class _BlockedReducer:
    """`to_groups` is the leading grouping's Q', and `to_rows` its Q. `crossed` is the crossed effects' Z', or None.

    `fixed_within` is X' within the leading groups, and `within_root` makes that orthonormal. It is None where those
    two leave no residual. X has `padding` further columns.
    """

    to_groups: Any
    to_rows: Any
    crossed: Any
    fixed_within: AnyArray
    within_root: AnyArray
    sums: ClassSums | GroupSums
    moments: Moments
    effects: int = static()
    padding: int = static()

    def reduce(self, residuals: AnyArray, q: AnyArray) -> Reduced:
        xp, lanes, parts = namespace(residuals), residuals.shape[1], self._split(residuals)
        step = xp.zeros((q.shape[1], lanes))
        if self.within_root is not None:
            # Under a huge group variance, least squares errs by far more than σ, and the fit within groups does not.
            explained = sum_squares(parts.fit)
            dwarfed = explained > _DWARFS * (parts.within - explained)

            def refit() -> tuple[AnyArray, _Split]:
                step = self.within_root.dot(parts.fit * dwarfed)
                return step, self._split(residuals - q.dot(step))

            step, parts = if_any(dwarfed, refit, (step, parts))
        residuals, between, inside, fixed, fit, within = parts
        squares = within + sum_squares(between)
        scale = xp.sqrt(len(residuals) / squares)
        crossed = [] if self.crossed is None else [self.crossed @ inside]
        products = scale * xp.concatenate([*crossed, fixed, xp.zeros((self.padding, lanes)), (within * scale)[None]])
        sums = self.sums((between * scale).reshape(self.effects, -1, lanes), inside, scale)
        guess = self.moments.guess(residuals, between, squares, within)
        return Reduced((*sums, products), guess, squares, squares if fit is None else within - sum_squares(fit), step)

    def _split(self, residuals: AnyArray) -> "_Split":
        between = self.to_groups @ residuals
        # What varies within groups may be far smaller than the rounding error of a product with whole rows.
        inside = residuals - self.to_rows @ between
        fixed = self.fixed_within.dot(inside)
        fit = None if self.within_root is None else self.within_root.T.dot(fixed)
        return _Split(residuals, between, inside, fixed, fit, sum_squares(inside))


class _Split(NamedTuple):
    """Residuals; their parts between and inside the leading groups; and of the latter, the products with X, the
    coordinates of the fit on X, and the sum of squares."""

    residuals: AnyArray
    between: AnyArray
    inside: AnyArray
    fixed: AnyArray
    fit: AnyArray
    within: AnyArray


class BlockedRoute:
    """The leading grouping is split off by its `GroupBasis`. What is left are the outer nested effects, and m dense
    columns: the crossed effects and X.

    With `roomy`, sizes are padded generously, so that the models of an exploration share their compiled code.
    """

    def __init__(self, nesting: Nesting, roomy: bool) -> None:
        self._design = design = nesting.design
        columns = len(design.names)
        fixed = (roomy_width(nesting, columns + 1) if roomy else bucket(columns + 1, smallest=2)) - 1
        plan = plan_elimination(nesting, fixed)
        order, related = plan.order, Related(design, plan.order)
        self.memory, self.readout = plan.memory, Readout(design.to_coef, fixed)
        bases = [GroupBasis(group.codes, design.whitened_values(group), group.count) for group in design.groupings]
        leading = bases[order.nested[0]] if order.nested else _without_rows(design, order.crossed[0])
        self.order = order = replace(order, nested=order.nested or order.crossed[:1])

        fixed_between, fixed_within = leading.split(np.ascontiguousarray(design.basis.q))
        # A padded column of X is a unit vector that is orthogonal to everything else.
        self._within = np.eye(fixed)
        self._within[:columns, :columns] = fixed_within.T @ fixed_within
        variances, axes = np.linalg.eigh(self._within[:columns, :columns])
        within_root = axes[:, variances > _VARIES_WITHIN] / np.sqrt(variances[variances > _VARIES_WITHIN])
        crossed = _stacked_effects(design, order.crossed)
        if order.crossed:
            crossed_between = leading.sparse.T.tocsr() @ crossed
            side = pad(crossed.T @ fixed_within, crossed.shape[1], fixed)
            corner = (crossed.T @ crossed).toarray() - gram(crossed_between)
            self._within = related.within(np.block([[corner, side], [side.T, self._within]]))
            crossed_between = related.crossed_between(crossed_between) if design.has_related else crossed_between

        leading, coupling = related.leading(leading), pad(related.between(fixed_between), len(fixed_between), fixed)
        width, size = len(leading.root), len(self._within)
        classes, examples = equal_roots(leading.root)
        pooling_pays = _GROUPS_PER_CLASS * len(examples) <= leading.count or (
            width == 1 and bool(order.crossed) and not design.has_related
        )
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
            self._form = GroupedForm(nesting, plan, leading, coupling, crossed, fixed_within, slots)
        else:
            if order.crossed:
                coupling = np.hstack([crossed_between.toarray(), coupling])
            if single and width <= LARGEST_ENTRYWISE and (width * size) ** 2 * slots <= _LARGEST_DENSE_OUTER:
                self._form = EntrywiseForm(leading, coupling, slots)
            else:
                self._form = GroupedForm(nesting, plan, leading, coupling, crossed, fixed_within, slots)
        fitting = _VALUES_PER_CALL // self._form.values
        self.lanes = 1 << min(9, max(fitting.bit_length() - 1, 3 if fitting else 0))
        self.reducer = _BlockedReducer(
            leading.transposed,
            leading.matrix,
            related.crossed(crossed.T.toarray() if is_small(*crossed.shape) else crossed.T) if order.crossed else None,
            np.ascontiguousarray(fixed_within.T),
            within_root if leading.rank + within_root.shape[1] < len(fixed_within) else None,
            related.sums(self._form.sums),
            Moments.of(nesting, bases),
            width,
            fixed - columns,
        )

    def structure(self, reml: bool) -> Structure:
        # The leading count fixes no shape, so it is left out lest it cause a compilation.
        counts = tuple(
            0 if index == self.order.nested[0] and index not in self.order.crossed else count
            for index, count in enumerate(self.order.counts)
        )
        scalars = np.float64(reml), np.float64(len(self._design.source.rows) - reml * len(self._design.names))
        structure: type = self._form.structure
        return structure(replace(self.order, counts=counts), *self._form.arrays, self._within, *scalars)


def _without_rows(design: MixedDesign, index: int) -> GroupBasis:
    """Where no grouping can lead, one more group of a crossed one does, which has no rows and so changes nothing."""
    return GroupBasis(0 * design.groupings[index].codes, 0 * design.groupings[index].values, 1)


def _stacked_effects(design: MixedDesign, indices: tuple[int, ...]) -> sparse.csr_array:
    groupings = [design.groupings[index] for index in indices]
    blocks = [effects_matrix(group.codes, design.whitened_values(group), group.count) for group in groupings]
    return sparse.hstack(blocks, format="csr") if blocks else sparse.csr_array((len(design.source.rows), 0))
