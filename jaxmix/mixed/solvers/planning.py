"""Choosing the order of elimination and the factorization for a design, by the work and memory that each would need."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from jaxmix.errors import SizeLimitError, listed
from jaxmix.mixed.design.matrices import Grouping
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.factorization import Dense
from jaxmix.mixed.elimination.pairs import RUN
from jaxmix.mixed.elimination.pattern import Pattern, Term
from jaxmix.mixed.elimination.sparse import Host, Sparse
from jaxmix.mixed.solvers.related import dense_factorization, may_lead
from jaxmix.numerics.arrays import Floats, bucket
from jaxmix.numerics.random import generator

MOST_BYTES = 12e9

# What a sparse multiply-add costs, in those of a dense matrix product.
FLOPS_PER_PAIR = 60
_FEW_ROWS = 5000
_FEW_EFFECTS = 32
_FEW_BYTES = 2e8
# Below this, listing pairs saves less than it adds to the compilation.
_FEW_FLOPS = 2e7
_BYTES_PER_VALUE = 64
_BYTES_PER_PAIR = 48
_COPIES_FROM_ROWS = 1.5
_FEWEST_SPARSE = 400
_FLOPS_WORTH_ANALYSIS = 3000.0
_PROBES = 6
_FILLED_SHARE = 0.5
# A dense block has two threads and no analysis, so a sparse factor must save this much of its work.
_LEAST_SAVING = 2.0


class Plan(NamedTuple):
    """In the chain's first `sparse_levels`, a group meets so few crossed effects that their pairs are listed."""

    flops: float
    memory: float
    order: Order
    sparse_levels: int

    @property
    def sparse(self) -> Sparse:
        assert isinstance(self.order.factorization, Sparse)
        return self.order.factorization


# A sparse plan's `Host` lives as long as its design.
_sparse_plans: WeakKeyDictionary[Nesting, tuple[Plan | None, Host | None]] = WeakKeyDictionary()


def roomy_width(nesting: Nesting, columns: int) -> int:
    """Leave room for further covariates. With few rows, idle columns cost a thousandth of a compilation."""
    if len(nesting.design.basis.q) <= _FEW_ROWS and columns <= 16:
        return bucket(columns, steps=1)
    return bucket(columns, smallest=4)


def is_dense_cheaper(left: sparse.csr_array, right: sparse.csr_array) -> bool:
    """Whether left'right is less work in dense arithmetic."""
    pairs = float(np.vdot(np.diff(left.indptr).astype(float), np.diff(right.indptr)))
    return FLOPS_PER_PAIR * pairs >= left.shape[0] * left.shape[1] * right.shape[1]


def choose_order(nesting: Nesting) -> Order:
    """The order of elimination with its factorization, for what is asked of a fit afterwards."""
    plan = plan_sparse(nesting)
    if plan:
        return plan.order
    design, order = nesting.design, nesting.order()
    return replace(order, factorization=dense_factorization(design, order.crossed) if design.has_related else Dense())


def plan_sparse(nesting: Nesting) -> Plan | None:
    """The plan that gives all the effects to a sparse factor, or None where a dense block is less work."""
    if nesting not in _sparse_plans:
        # Of two threads that get here, both must take the plan that is kept.
        _sparse_plans.setdefault(nesting, _weigh_sparse(nesting))
    return _sparse_plans[nesting][0]


def _weigh_sparse(nesting: Nesting) -> tuple[Plan | None, Host | None]:
    design, order, groupings = nesting.design, nesting.order(), nesting.design.groupings
    related = [grouping.relatedness for grouping in groupings if grouping.relatedness]
    size = nesting.crossed_effects(order) + sum(own.levels - own.count for own in related)
    if size < _FEWEST_SPARSE or not all(own.is_pedigree for own in related):
        return None, None
    plans = _chained_plans(nesting, len(design.names) + 1)
    dense = min((plan.flops for plan in plans if _COPIES_FROM_ROWS * plan.memory <= MOST_BYTES), default=np.inf)
    if not related and _is_plainly_dense(nesting, order, dense):
        return None, None
    pattern = Pattern([_term(grouping) for grouping in groupings], MOST_BYTES)
    flops, memory = pattern.analysis.flops, pattern.analysis.memory
    if (least := min(memory, *(plan.memory for plan in plans))) > MOST_BYTES:
        names = listed(grouping.name for grouping in groupings)
        cause, dispensable = ("The pedigree with", "distant ancestors") if related else ("Crossing", "a crossed term")
        raise _refusal(f"{cause} {names} joins so many levels that a sparse factor fills in", least, dispensable)
    if memory > MOST_BYTES or _LEAST_SAVING * flops > dense:
        return None, None
    host, by_rows = Host(pattern), len(design.source.rows) * (design.covariance.size + len(design.names))
    order = Order((), tuple(range(len(groupings))), tuple(grouping.levels for grouping in groupings), Sparse.of(host))
    return Plan(flops, memory + _BYTES_PER_VALUE * by_rows, order, 0), host


def _term(grouping: Grouping) -> Term:
    prior = grouping.relatedness.inverse if grouping.relatedness else ()
    return Term(grouping.codes, grouping.levels, grouping.width, *prior)


def _is_plainly_dense(nesting: Nesting, order: Order, flops: float) -> bool:
    """Whether to spare an analysis that would take a good part of the dense block's `flops`, and find no sparsity.

    There is none where a few typical levels of the largest crossed grouping are joined to those of most rows.
    """
    met = _effects_met(nesting, order.nested[0], order)
    if flops > _FLOPS_WORTH_ANALYSIS * float(met @ met):
        return False
    leading, crossed = (nesting.design.groupings[index] for index in (order.nested[0], order.crossed[0]))
    is_reached, is_joined = np.zeros(crossed.count, bool), np.zeros(leading.count, bool)
    is_reached[crossed.codes[generator(0).integers(len(crossed.codes), size=_PROBES)]] = True
    is_joined[leading.codes[is_reached[crossed.codes]]] = True
    is_reached[crossed.codes[is_joined[leading.codes]]] = True
    return bool(is_reached[crossed.codes].mean() > _FILLED_SHARE)


def plan_elimination(nesting: Nesting, fixed: int) -> Plan:
    """Return the cheapest plan for a design with `fixed` columns of X, or refuse a design that is too large."""
    chained, alone = nesting.order(), nesting.order(chained=False)
    if (design := nesting.design).has_related:
        leading = tuple(index for index in nesting.by_size if may_lead(design, design.groupings[index]))[:1]
        order = Order(leading, tuple(index for index in nesting.by_size if index not in leading), alone.counts)
        return _cheapest(nesting, [_plan(nesting, order, fixed, 0)], fixed)
    if nesting.crossed_effects(alone) <= _FEW_EFFECTS:
        # Without a chain, groups of equal design can be pooled, which those with one effect nearly always are.
        plan, is_scalar = _plan(nesting, alone, fixed, 0), nesting.design.groupings[alone.nested[0]].width == 1
        if plan.memory <= (MOST_BYTES if is_scalar else _FEW_BYTES):
            return plan
    plans = _chained_plans(nesting, fixed)
    return _cheapest(nesting, [*plans, _plan(nesting, alone, fixed, 1)] if chained.crossed else plans, fixed)


def plan_from_rows(nesting: Nesting, fixed: int) -> Plan:
    """The same for a model that forms its products from the rows in compiled code, as `products` does."""
    plans = _chained_plans(nesting, fixed)
    cheapest = _cheapest(nesting, [plan._replace(memory=_COPIES_FROM_ROWS * plan.memory) for plan in plans], fixed)
    # The rows count towards what a fit needs, but not towards the limit, which is on what outgrows the data.
    by_rows = _BYTES_PER_VALUE * len(nesting.design.source.rows) * max(nesting.design.covariance.size, 1)
    return cheapest._replace(memory=cheapest.memory + by_rows)


def _chained_plans(nesting: Nesting, fixed: int) -> list[Plan]:
    """The plan without pairs, and then those with pairs at more and more levels."""
    order = nesting.order()
    dense = _plan(nesting, order, fixed, 0)
    most = len(order.nested) if order.crossed and dense.flops > _FEW_FLOPS and not nesting.design.has_related else 0
    return [dense, *(_plan(nesting, order, fixed, levels + 1) for levels in range(most))]


def _cheapest(nesting: Nesting, plans: list[Plan], fixed: int) -> Plan:
    if affordable := [plan for plan in plans if plan.memory <= MOST_BYTES]:
        return min(affordable, key=lambda plan: plan.flops)
    groupings, order = nesting.design.groupings, nesting.order()
    if order.crossed:
        names = listed(groupings[index].name for index in (*order.nested[:1], *order.crossed))
        cause = f"Crossing {names} leaves a dense block of {nesting.crossed_effects(order):,} effects"
    else:
        leading = groupings[order.nested[0]]
        cause = f"Each of the {leading.count:,} levels of '{leading.name}' has a block of about {fixed:,} columns"
    raise _refusal(
        cause, min(plan.memory for plan in plans), "a crossed term" if order.crossed else "some fixed columns"
    )


def _refusal(cause: str, memory: float, dispensable: str) -> SizeLimitError:
    return SizeLimitError(
        f"{cause}. The fit would need about {memory / 1e9:,.0f} GB of memory, past the limit of "
        f"{MOST_BYTES / 1e9:.0f} GB. Fit a subset of the levels, or leave out {dispensable}."
    )


def _plan(nesting: Nesting, order: Order, fixed: int, sparse_levels: int) -> Plan:
    groupings, size = nesting.design.groupings, float(fixed + nesting.crossed_effects(order))
    order = replace(order, factorization=Dense())
    (flops, values), listed_pairs = order.factorization.cost(size), 0.0
    nested = sum(groupings[index].width for index in order.nested)
    for level, index in enumerate(order.nested):
        grouping, columns = groupings[index], fixed if level < sparse_levels else size
        flops += 6 * grouping.size * columns**2
        values += nested * grouping.count * (nested + columns) / 2
        if level < sparse_levels:
            # An entry pairs with half of its group's runs. Each run also meets the columns of X and y, as one vector.
            met = _effects_met(nesting, index, order)
            runs = np.ceil(met / RUN)
            pairs, by_run = float(met @ (runs + 1)) / 2, float(runs.sum()) * (RUN * nested + grouping.width * fixed)
            flops += 3 * FLOPS_PER_PAIR * (RUN * grouping.width * pairs + by_run)
            values, listed_pairs = values + by_run / 2, listed_pairs + pairs
        nested -= grouping.width
    return Plan(flops, _BYTES_PER_VALUE * values + _BYTES_PER_PAIR * listed_pairs, order, sparse_levels)


def _effects_met(nesting: Nesting, index: int, order: Order) -> Floats:
    """At most how many crossed effects each group of a grouping meets."""
    groupings = nesting.design.groupings
    rows, met = np.bincount(groupings[index].codes), np.zeros(groupings[index].count)
    for other in order.crossed:
        levels = 1 if (index, other) in nesting.parents else groupings[other].count
        met += groupings[other].width * np.minimum(rows, levels)
    return met
