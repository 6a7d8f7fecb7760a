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
_BYTES_PER_VALUE = 64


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
    affordable = [plan for plan in plans if plan.memory <= MOST_BYTES]
    if not affordable:
        names = listed(nesting.design.groupings[index].name for index in (chained.nested[0], *chained.crossed))
        raise SizeLimitError(
            f"The effects of {names} leave a dense block of {_dense_columns(nesting, chained, fixed):,} columns. "
            f"Fitting them would need about {min(plan.memory for plan in plans) / 1e9:,.0f} GB of memory, past the "
            f"limit of {MOST_BYTES / 1e9:.0f} GB. Fit a subset of the levels, or leave out a crossed term."
        )
    return min(affordable, key=lambda plan: plan.flops)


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
    runs = leading.width * np.ceil(met / RUN)
    pairs = float(np.sum(leading.width * met * (runs + 1))) * RUN / 2
    beside = float(np.sum(runs)) * (fixed + 1)
    flops = 3 * FLOPS_PER_PAIR * (pairs + 2 * beside) + 6 * leading.size * fixed**2 + size**3
    return Plan(flops, _BYTES_PER_VALUE * (pairs / RUN + beside + size**2), order, True)
