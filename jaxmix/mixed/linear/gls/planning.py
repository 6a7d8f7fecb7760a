"""Choosing which random effects go inside the blocks of V, by the work and memory that each choice would need."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.data.columns import combine, parents_of
from jaxmix.errors import SizeLimitError, listed
from jaxmix.mixed.covariance.correlations import Uncorrelated, VisitCovariance
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.visits import Visits
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Ints

MOST_WORK = 2e12
MOST_OUTER_EFFECTS = 3000
FEW_VISITS = 32

_COST_OF_A_VALUE = 40
_MOST_DENSE_ROWS = 8


class Plan(NamedTuple):
    """The multiply-adds of one evaluation, the numbers that it holds, the `inner` groupings and each row's `block`."""

    work: float
    values: float
    inner: list[int]
    block: Ints


def choose_blocks(design: MixedDesign, visits: Visits, covariance: VisitCovariance) -> Plan:
    """A grouping that goes inside merges the subjects that it links. One outside is dense in its effects."""
    groupings, block = design.groupings, visits.subject
    free = [i for i in np.argsort([-own.count for own in groupings]).tolist() if not groupings[i].relatedness]
    inner = [index for index in free if parents_of(groupings[index].codes, block) is not None]
    plans = [_plan(design, visits, covariance, inner, block)]
    for index in (index for index in free if index not in plans[0].inner):
        inner, block = [*inner, index], _linked(block, groupings[index].codes)
        plans.append(_plan(design, visits, covariance, inner, block))
    best = min(plans, key=lambda plan: (8 * plan.values > MOST_BYTES, plan.work))
    outer = [own for index, own in enumerate(groupings) if index not in best.inner]
    if (effects := sum(own.size for own in outer)) > MOST_OUTER_EFFECTS:
        raise SizeLimitError(
            "Beside residual= or log_sd=, the random effects that link subjects form a dense block, however sparse "
            f"the design. There are {effects:,} of {listed(own.name for own in outer)}, past the limit of "
            f"{MOST_OUTER_EFFECTS:,}. Fit fewer levels, or leave out residual= and log_sd=. Known variances can be "
            "given as weights= instead."
        )
    if best.work <= MOST_WORK and 8 * best.values <= MOST_BYTES:
        return best
    cause = f"Up to {np.bincount(best.block).max():,} rows are correlated in a block"
    if outer:
        cause += f", and {effects:,} effects of {listed(own.name for own in outer)} link those"
    raise SizeLimitError(
        f"{cause}. A step would take {best.work:.0e} operations and {8 * best.values / 1e9:,.0f} GB, past the limits "
        f"of {MOST_WORK:.0e} and {MOST_BYTES / 1e9:.0f} GB. Fit fewer visits or levels, or leave out residual= and "
        "log_sd=."
    )


def most_dense_rows(design: MixedDesign, covariance: VisitCovariance) -> int:
    """Larger blocks are of `low_rank`. Small ones gain nothing by that, and would lose digits as an sd nears zero."""
    is_diagonal = isinstance(covariance.correlation, Uncorrelated) and design.log_sd is not None
    return _MOST_DENSE_ROWS if is_diagonal else len(design.source.rows)


def _plan(design: MixedDesign, visits: Visits, covariance: VisitCovariance, inner: list[int], block: Ints) -> Plan:
    sizes, count = np.bincount(block).astype(float), len(visits.labels)
    k = (visits.arm.max() + 1) * covariance.size + design.covariance_parameters
    outer = [grouping for index, grouping in enumerate(design.groupings) if index not in inner]
    widths = sum((own.width * _met(block, own.codes) for own in outer), np.full(len(sizes), len(design.names) + 1.0))
    dense = float(len(design.names) + 1 + sum(own.size for own in outer))
    is_by_cell = not design.groupings and design.log_sd is None and count < min(k, FEW_VISITS)
    moves, is_differenced = 1 if is_by_cell else k, covariance.size > 2 and not covariance.is_linear
    effects = sum(design.groupings[index].width * _met(block, design.groupings[index].codes) for index in inner)
    # The side of the matrices that a block inverts, and the columns that each V_j multiplies.
    is_low_rank = sizes > most_dense_rows(design, covariance)
    ranks = np.where(is_low_rank, effects, sizes)
    values = (8 + 2 * moves) * (ranks @ (sizes + ranks * is_low_rank))
    values += (4 + moves + 2 * moves * is_low_rank) * sizes @ widths + (6 + 3 * k) * dense**2
    values += (k + 2) * (widths @ widths) * bool(outer) + 3.0 * (covariance.size * count) ** 2 * is_differenced
    work = (2 + 2 * moves) * (sizes @ ranks**2) + moves * sizes @ (moves * ranks + widths * (ranks + widths))
    return Plan(work + (4 + 3 * k) * dense**3 + _COST_OF_A_VALUE * values, values, inner, block)


def _met(block: Ints, codes: Ints) -> Ints:
    """How many groups each block meets."""
    return np.bincount(block[np.unique(combine([block, codes]), return_index=True)[1]])


def _linked(block: Ints, codes: Ints) -> Ints:
    """Merge the blocks that share a group."""
    from scipy.sparse.csgraph import connected_components

    size = block.max() + codes.max() + 2
    links = sparse.coo_array((np.ones(len(block)), (block, block.max() + 1 + codes)), (size, size))
    return connected_components(links, directed=False)[1][block].astype(int)
