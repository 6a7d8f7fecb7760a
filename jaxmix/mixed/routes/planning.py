"""Choosing the order of elimination for a design by the work and memory that each would need."""

from typing import NamedTuple

import numpy as np

from jaxmix.errors import SizeLimitError, listed
from jaxmix.mixed.elimination import Order
from jaxmix.mixed.nesting import Nesting
from jaxmix.mixed.pairs import RUN

MOST_BYTES = 12e9
FLOPS_PER_PAIR = 60
"""What a sparse multiply-add costs, in those of a dense matrix product."""

_FEW_EFFECTS = 32
# Below this, listing pairs saves less than it adds to the compilation.
_FEW_FLOPS = 2e7
_BYTES_PER_VALUE = 64
_BYTES_PER_PAIR = 48
_COPIES_FROM_ROWS = 1.5


class Plan(NamedTuple):
    """With `sparse_pairs`, each leading group meets so few crossed effects that their pairs are listed."""

    flops: float
    memory: float
    order: Order
    sparse_pairs: bool


def plan_elimination(nesting: Nesting, fixed: int) -> Plan:
    """Return the cheapest plan for a design with `fixed` columns of X, or refuse a design that is too large."""
    chained, alone = nesting.order(), nesting.order(chained=False)
    if _dense_columns(nesting, alone, 0) <= _FEW_EFFECTS:
        plans = [_by_groups(nesting, alone, fixed)]
    else:
        plans = [_by_groups(nesting, chained, fixed), *([_by_pairs(nesting, alone, fixed)] if chained.crossed else [])]
    return _cheapest(nesting, plans, fixed)


def plan_from_rows(nesting: Nesting, fixed: int, may_pair: bool) -> Plan:
    """The same for a model that forms its products from the rows in compiled code, as `products` does."""
    chained = nesting.order()
    plans = [_by_groups(nesting, chained, fixed)]
    if may_pair and chained.crossed and plans[0].flops > _FEW_FLOPS:
        plans.append(_by_pairs(nesting, nesting.order(chained=False), fixed))
    cheapest = _cheapest(nesting, [plan._replace(memory=_COPIES_FROM_ROWS * plan.memory) for plan in plans], fixed)
    # The rows count towards what a fit needs, but not towards the limit, which is on what outgrows the data.
    by_rows = _BYTES_PER_VALUE * len(nesting.design.source.rows) * nesting.design.spans[-1].stop
    return cheapest._replace(memory=cheapest.memory + by_rows)


def _cheapest(nesting: Nesting, plans: list[Plan], fixed: int) -> Plan:
    if affordable := [plan for plan in plans if plan.memory <= MOST_BYTES]:
        return min(affordable, key=lambda plan: plan.flops)
    groupings, order = nesting.design.groupings, nesting.order()
    leading = groupings[order.nested[0]]
    if order.crossed:
        names = listed(groupings[index].name for index in (order.nested[0], *order.crossed))
        cause = f"Crossing {names} leaves a dense block of {_dense_columns(nesting, order, 0):,} effects"
    else:
        cause = f"Each of the {leading.count:,} levels of '{leading.name}' has a block of about {fixed:,} columns"
    raise SizeLimitError(
        f"{cause}. The fit would need about {min(plan.memory for plan in plans) / 1e9:,.0f} GB of memory, past the "
        f"limit of {MOST_BYTES / 1e9:.0f} GB. Fit a subset of the levels, or leave out "
        f"{'a crossed term' if order.crossed else 'some fixed columns'}."
    )


def _dense_columns(nesting: Nesting, order: Order, fixed: int) -> int:
    return fixed + sum(nesting.design.groupings[index].size for index in order.crossed)


def _by_groups(nesting: Nesting, order: Order, fixed: int) -> Plan:
    groupings, size = nesting.design.groupings, float(_dense_columns(nesting, order, fixed))
    leading, nested = groupings[order.nested[0]], sum(groupings[index].width for index in order.nested)
    values = nested * leading.count * (nested + size) / 2 + size**2
    return Plan(6 * leading.size * size**2 + size**3, _BYTES_PER_VALUE * values, order, False)


def _by_pairs(nesting: Nesting, order: Order, fixed: int) -> Plan:
    groupings, size = nesting.design.groupings, float(_dense_columns(nesting, order, fixed))
    leading = groupings[order.nested[0]]
    rows = np.bincount(leading.codes).astype(float)
    met = sum(groupings[index].width * np.minimum(rows, groupings[index].count) for index in order.crossed)
    # An entry pairs with half of its group's runs. Each run also meets the columns of X and y, as one vector.
    runs = np.ceil(met / RUN)
    listed_pairs = float(np.sum(met * (runs + 1))) / 2
    by_run = leading.width * float(np.sum(runs)) * (RUN + fixed)
    flops = 3 * FLOPS_PER_PAIR * (RUN * leading.width * listed_pairs + by_run) + 6 * leading.size * fixed**2 + size**3
    return Plan(flops, _BYTES_PER_PAIR * listed_pairs + _BYTES_PER_VALUE * (by_run + size**2), order, True)
