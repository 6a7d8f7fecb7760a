"""The elimination tree of an ordered graph, cut into fronts: sets of columns that are factored as one dense matrix.

The fill is counted from the tree alone, before any memory is taken for it. `lower` is the graph's lower triangle with
its diagonal, and a node has `widths` columns.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from jaxmix.numerics.arrays import Floats, Ints

# What a front costs besides its arithmetic, in multiply-adds: the calls, and passing on each entry of its update.
FLOPS_PER_FRONT = 1e6
FLOPS_PER_UPDATE = 80.0
_FLOPS_PER_ENTRY = 400.0


class Fronts(NamedTuple):
    """`nodes` in their order, of which each front has `counts`, with `pivots` columns and `below` further rows."""

    nodes: Ints
    counts: Ints
    pivots: Floats
    below: Floats


def find_fronts(graph: sparse.csr_array, order: Ints, widths: Ints) -> Fronts:
    """Rearrange the order into fronts. That leaves its fill as it is, but for the zeros that the fronts take in."""
    edges = sparse.tril(graph, format="coo").coords
    parent = _elimination_tree(_lower_triangle(edges, order))
    place = _postorder(parent)
    visited = np.argsort(place[:-1])
    order, parent = order[visited], place[parent[visited]]
    below = _column_counts(_lower_triangle(edges, order), parent, widths[order]) - widths[order]
    tops, front = np.unique(_amalgamate(parent, widths[order], below), return_inverse=True)
    by_front = order[np.argsort(front, kind="stable")]
    return Fronts(by_front, np.bincount(front), np.bincount(front, widths[order]), below[tops])


def _lower_triangle(edges: tuple[Ints, ...], order: Ints) -> sparse.csr_array:
    """With each row's columns in ascending order, which passing through the columns gives without a sort."""
    place = np.argsort(order).astype(np.int32)
    one, other = place.take(edges[0]), place.take(edges[1])
    by_column = sparse.coo_array(
        (np.ones(len(one), bool), (np.maximum(one, other), np.minimum(one, other))), (len(order), len(order))
    )
    by_column.has_canonical_format = True
    return by_column.tocsc().tocsr()


def _elimination_tree(lower: sparse.csr_array) -> Ints:
    """Each node's parent, the first later node that it is joined to at its elimination. The last one's is the count.

    A spanning tree whose edges weigh as much as their later node has the same elimination tree, and far fewer edges.
    """
    size = lower.shape[0]
    weights = np.repeat(np.arange(1.0, size + 1), np.diff(lower.indptr))
    spanning = minimum_spanning_tree(sparse.csr_array((weights, lower.indices, lower.indptr), lower.shape)).tocoo()
    parent, ancestor = [size] * size, list(range(size))
    for later, node in zip(spanning.row.tolist(), spanning.col.tolist(), strict=True):
        while (above := ancestor[node]) != node:
            ancestor[node], node = later, above
        parent[node] = ancestor[node] = later
    # Chaining the roots lets small components share a front.
    chained = np.array(parent)
    roots = np.flatnonzero(chained == size)
    chained[roots[:-1]] = roots[1:]
    return chained


def _postorder(parent: Ints) -> Ints:
    """A place for each node, and for the root's parent, such that every subtree takes consecutive places."""
    parents, sizes = parent.tolist(), [1] * (len(parent) + 1)
    for node, above in enumerate(parents):
        sizes[above] += sizes[node]
    place, free = [len(parents)] * len(sizes), [len(parents)] * len(sizes)
    for node in reversed(range(len(parents))):
        above = parents[node]
        place[node] = free[node] = free[above] - 1
        free[above] -= sizes[node]
    return np.array(place, np.int32)


def _column_counts(lower: sparse.csr_array, parent: Ints, widths: Ints) -> Floats:
    """The rows of the factor in each node's columns, for nodes in postorder (Gilbert, Ng and Peyton).

    Row i fills the paths from its entries up to i. So it adds one at each entry, takes one away where two neighbouring
    paths meet and above i, and a column's count is the sum over its subtree.
    """
    size, columns = len(parent), lower.indices
    weights = np.repeat(widths.astype(float), np.diff(lower.indptr))
    # A row ends on the diagonal, and its path leaves through that node's parent.
    ends = np.roll(columns, -1)
    ends[lower.indptr[1:] - 1] = np.arange(1, size + 1)
    meeting = _range_maxima(parent, columns, ends)
    change = np.bincount(columns, weights, size + 1) - np.bincount(meeting, weights, size + 1)
    counts = change.tolist()
    for node, above in enumerate(parent.tolist()):
        counts[above] += counts[node]
    return np.array(counts[:-1])


def _range_maxima(values: Ints, starts: Ints, ends: Ints) -> Ints:
    """max(values[start:end]). Of the parents in postorder, that is the common ancestor of the nodes start and end."""
    table = np.tile(values, (len(values).bit_length(), 1))
    for level in range(1, len(table)):
        half = 1 << level - 1
        np.maximum(table[level - 1, :-half], table[level - 1, half:], out=table[level, :-half])
    levels = np.frexp(ends - starts)[1] - 1
    offsets = levels * np.int64(len(values))
    return np.maximum(table.take(offsets + starts), table.take(offsets + ends - (1 << levels)))


def _amalgamate(parent: Ints, widths: Ints, below: Floats) -> Ints:
    """The last node of each node's front. A child joins its parent while the zeros cost less than another front."""
    pivots, rows, waste = widths.astype(float).tolist(), below.tolist(), [0.0] * len(parent)
    top = list(range(len(parent)))
    for node, above in enumerate(parent[:-1].tolist()):
        own, under, grown = pivots[node], rows[node], pivots[above] + rows[above]
        added = own * (grown - under) * (1.5 * (grown + under + own) + _FLOPS_PER_ENTRY)
        if not added or added + waste[node] < FLOPS_PER_FRONT + FLOPS_PER_UPDATE * under * under:
            top[node] = above
            pivots[above] += own
            waste[above] += added + waste[node]
    for node in reversed(range(len(top))):
        top[node] = top[top[node]]
    return np.array(top)
