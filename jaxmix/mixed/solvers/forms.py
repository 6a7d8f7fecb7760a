"""The arrays of each form of blocked elimination in `likelihood`, and the statistics that go with them.

Every form starts from the leading grouping's `GroupBasis` and from `coupling`, which is Q'[crossed effects, X] with
shape (k × groups, m). `values` is about how many numbers an evaluation works on for each dataset.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.mixed.design.matrices import effects_matrix
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.pairs import Pairs, SparseCoupling
from jaxmix.mixed.likelihood import Entrywise, Grouped, Pooled
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.mixed.solvers.planning import Plan, is_dense_cheaper
from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace, pad
from jaxmix.numerics.linear_maps import apply_each, linear_map
from jaxmix.numerics.packing import static, tree_of_arrays

# A product for each class pays where it replaces more sparse multiply-adds than this.
_WORK_PER_CLASS = 300_000


def gram(matrix: Floats | sparse.csr_array) -> Floats:
    """matrix'matrix, by sparse or dense arithmetic, whichever is less work."""
    if not isinstance(matrix, np.ndarray):
        if not is_dense_cheaper(matrix, matrix):
            return (matrix.T @ matrix).toarray()
        matrix = matrix.toarray()
    return matrix.T @ matrix


def equal_roots(root: Floats) -> tuple[Ints, Ints]:
    """Return each group's class, in which R is equal up to rounding, and one group of each class."""
    flat = root.reshape(-1, root.shape[2])
    order = np.argsort(np.sqrt(np.arange(2.0, len(flat) + 2)) @ flat)
    ranked = flat.take(order, axis=1)
    new = np.abs(np.diff(ranked, prepend=np.inf)).max(0) > 1e-13 * np.abs(ranked).max(0)
    classes = np.empty(len(order), int)
    classes[order] = np.cumsum(new) - 1
    return classes, order[new]


class ClassSums(NamedTuple):
    """The statistics of `Pooled`. `coupled` maps the groups to Σ C_g in each class, and `members` to their classes."""

    coupled: Any
    members: Any

    def __call__(self, between: AnyArray, inside: AnyArray, scale: AnyArray) -> tuple[AnyArray, AnyArray]:
        width, count, lanes = between.shape
        squares = apply_each(self.members, (between[:, None] * between).reshape(-1, count, lanes))
        cross = apply_each(self.coupled, between).reshape(width, width, squares.shape[1], -1, lanes)
        return cross.swapaxes(0, 1), squares.reshape(width, width, -1, lanes)


@tree_of_arrays
class GroupSums:
    """The statistics of the other forms. `upper` maps the rows to the `nested` outer effects, where there are any."""

    upper: Any
    nested: int = static()
    slots: int = static()

    def __call__(self, between: AnyArray, inside: AnyArray, scale: AnyArray) -> tuple[AnyArray, AnyArray]:
        xp, (width, count, lanes) = namespace(between), between.shape
        upper = inside[:0] if self.upper is None else (self.upper @ inside * scale).reshape(self.nested, -1, lanes)
        return xp.concatenate([between, xp.zeros((width, self.slots - count, lanes))], axis=1), upper


class PooledForm:
    """Groups in `classes`, each with one of `examples`, padded to `slots` classes."""

    structure = Pooled

    def __init__(self, leading: GroupBasis, coupling: Any, classes: Ints, examples: Ints, slots: int) -> None:
        width, count, size = len(leading.root), leading.count, coupling.shape[1]
        if sparse.issparse(coupling):
            (effect, group), column, value = np.divmod(coupling.row, count), coupling.col, coupling.data
        else:
            (effect, column, group), value = (
                np.indices((width, size, count), sparse=True),
                coupling.reshape(width, count, size).mT,
            )
        coupled = linear_map(
            value, (effect * slots + classes[group]) * size + column, group, (width * slots * size, count)
        )
        self.sums = ClassSums(coupled, linear_map(np.ones(1), classes, np.arange(count), (slots, count)))
        if (value.size + count) * width * size > _WORK_PER_CLASS * len(examples):
            products = pad(_products_by_class(coupling, width, classes), width, width, slots)
        else:
            dense = (coupling.toarray() if sparse.issparse(coupling) else coupling).reshape(width, count, size)
            products = apply_each(coupled, dense).reshape(width, width, slots, size * size)
        outer = np.ascontiguousarray(products.transpose(3, 1, 0, 2)).reshape(size * size, -1)
        members = np.bincount(classes, minlength=slots).astype(float)
        self.arrays = (pad(leading.root[:, :, examples], width, width, slots), members, outer)
        self.values = size * size + width * width * slots * (size + width)


def _products_by_class(coupling: Any, width: int, classes: Ints) -> Floats:
    """The sum over each class of row i of C_g times row j, (k, k, classes, m²)."""
    count, size = len(classes), coupling.shape[1]
    rows, join = (coupling.tocsr(), sparse.hstack) if sparse.issparse(coupling) else (coupling, np.hstack)
    members = np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1])
    grams = np.array([gram(join([rows[own + effect * count] for effect in range(width)])) for own in members])
    return grams.reshape(-1, width, size, width, size).transpose(3, 1, 0, 2, 4).reshape(width, width, len(members), -1)


class EntrywiseForm:
    """Groups padded to `slots`."""

    structure = Entrywise

    def __init__(self, leading: GroupBasis, coupling: Floats, slots: int) -> None:
        width, size = len(leading.root), coupling.shape[1]
        root = pad(leading.root, width, width, slots)
        rows = pad(coupling.reshape(width, leading.count, size).transpose(0, 2, 1), width, size, slots)

        def outer(i: int, j: int) -> Floats:
            half = rows[i][:, None] * rows[j]
            return (half if i == j else half + half.transpose(1, 0, 2)).reshape(size * size, slots)

        growth = [[(root[i][:, None] * root[j]).reshape(-1, slots).T for j in range(i + 1)] for i in range(width)]
        self.arrays = (growth, [[outer(i, j) for j in range(i + 1)] for i in range(width)], list(rows))
        self.values = size * size + 2 * width * slots
        self.sums = GroupSums(None, 0, slots)


class GroupedForm:
    """Groups padded to `slots`. `crossed` is the crossed effects' Z, and `fixed_within` is X within leading groups.

    Where the plan lists pairs, the crossed effects are kept in runs, and `coupling` lacks their columns.
    """

    structure = Grouped

    def __init__(
        self,
        nesting: Nesting,
        plan: Plan,
        leading: GroupBasis,
        coupling: Floats,
        crossed: sparse.csr_array,
        fixed_within: Floats,
        slots: int,
    ) -> None:
        design, order, width, size = nesting.design, plan.order, len(leading.root), coupling.shape[1]
        chain = [design.groupings[index] for index in order.nested[1:]]
        nested, parents = sum(grouping.width for grouping in chain), nesting.chain_parents(order)
        upper, to_upper = np.zeros((0, size, 0)), None
        within: Floats = np.zeros((len(leading.codes), 0))
        if chain:
            values = np.hstack([design.whitened_values(grouping).T for grouping in chain])
            between, within = leading.split(np.ascontiguousarray(values))
            coupling = np.hstack([between, coupling])
            to_upper = effects_matrix(chain[0].codes, within.T, chain[0].count).T
            by_crossed = [(to_upper @ crossed).toarray()] if order.crossed and not plan.sparse_levels else []
            upper = np.hstack([to_upper @ within, *by_crossed, to_upper @ fixed_within])
            upper = pad(upper, len(upper), nested + size).reshape(nested, chain[0].count, -1).transpose(0, 2, 1)
            parents = (pad(parents[0], slots), *parents[1:])
        coupling = coupling.reshape(width, leading.count, nested + size).transpose(0, 2, 1)
        coupling = pad(coupling, width, nested + size, slots)
        self.values = size * size + slots * (width + nested) * (width + nested + size)
        self.sums = GroupSums(to_upper, nested, slots)
        runs: tuple[Any, Any] = None, None
        if plan.sparse_levels:
            pairs, places = nesting.crossed_pairs(order, plan.sparse_levels)
            effects = np.vstack([design.whitened_values(design.groupings[index]) for index in order.crossed])
            own, outer = (_in_runs(columns, effects, pairs, places) for columns in (leading.values, within.T))
            runs = SparseCoupling(pairs, own), outer
            self.values += nesting.crossed_effects(order) ** 2 + pairs.columns.size * (width + nested)
        self.arrays = (parents, pad(leading.root, width, width, slots), coupling, upper, *runs)


def _in_runs(columns: Floats, crossed: Floats, pairs: Pairs, places: Ints) -> Floats:
    """The products within leading groups of some columns with the crossed effects, as `SparseCoupling.values`."""
    sums = np.empty((pairs.columns.size, len(columns)))
    for index, column in enumerate(columns):
        sums[:, index] = np.bincount(places.ravel(), (column * crossed).ravel(), len(sums))
    return sums.reshape(*pairs.columns.shape, len(columns), 1)
