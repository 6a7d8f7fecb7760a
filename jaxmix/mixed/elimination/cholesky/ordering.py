"""An order of elimination that keeps the factor sparse.

A graph is a symmetric boolean matrix with a full diagonal. Its nodes are groups, which are joined where they share a
row. Eliminating a node joins all of its neighbours.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import spilu

from jaxmix.numerics.arrays import Ints
from jaxmix.numerics.random import generator

_MOST_NEIGHBOURS = 64
_LEAST_SHARE = 0.1
_FEWEST_NODES = 32
_DENSE_ROW = 10.0
_SMOOTHINGS = 24
_LEAST_GAP = 0.1
_JOINED_SHARE = 2 / 3


class Round(NamedTuple):
    """Nodes that are not joined to each other, and so are eliminated all at once. `neighbours` has a row for each."""

    nodes: Ints
    neighbours: sparse.csr_array


def peel(graph: sparse.csr_array, widths: Ints) -> tuple[list[Round], Ints, sparse.csr_array]:
    """Eliminate the nodes that have fewer neighbours than any of their neighbours, as long as those are many.

    These are pupils, or animals without offspring. Return the rounds, the nodes that are left, and their graph.
    """
    rounds, total = [], graph.shape[0]
    left, tie_break = np.arange(total, dtype=np.int32), generator(0).permutation(total)
    while len(left) >= _FEWEST_NODES:
        degree = graph @ widths[left] - widths[left]
        rank = degree.astype(np.int64) * total + tie_break[left]
        chosen = np.minimum.reduceat(rank.take(graph.indices), graph.indptr[:-1]) == rank
        chosen &= degree <= _MOST_NEIGHBOURS
        if np.count_nonzero(chosen) < max(_LEAST_SHARE * len(left), _FEWEST_NODES):
            break
        to_kept = graph[:, np.flatnonzero(~chosen)]
        coupling, kept = to_kept[np.flatnonzero(chosen)], left[~chosen]
        neighbours = coupling.data, kept.take(coupling.indices), coupling.indptr
        rounds.append(Round(left[chosen], sparse.csr_array(neighbours, (coupling.shape[0], total))))
        graph, left = to_kept[np.flatnonzero(~chosen)] + coupling.T.tocsr() @ coupling, kept
    return rounds, left, graph


def minimum_degree(graph: sparse.csr_array, last: int = 0) -> Ints:
    """The nodes in Liu's multiple minimum degree order. Nodes with very many neighbours would slow it, and go last.

    So do at least the `last` with the most neighbours.
    SciPy offers the order only with a factorization, so it is given an incomplete one that drops every entry.
    """
    degree = np.diff(graph.indptr)
    is_dense = degree > _DENSE_ROW * np.sqrt(len(degree))
    is_dense[np.argsort(-degree, kind="stable")[:last]] = True
    rest, dense = np.flatnonzero(~is_dense), np.flatnonzero(is_dense)
    if len(rest) > 1:
        half = sparse.tril(graph[rest][:, rest] if len(dense) else graph, format="coo")
        nearly_diagonal = sparse.csc_array((np.where(half.row == half.col, 1.0, 1e-9), half.coords), half.shape)
        options = {"SymmetricMode": True, "Equil": False, "RowPerm": "NOROWPERM"}
        incomplete = spilu(nearly_diagonal, 0.5, 1.0, "basic", "MMD_AT_PLUS_A", 0.0, 1, 1, options)
        rest = rest[np.argsort(incomplete.perm_c)]
    return np.concatenate([rest, dense[np.argsort(degree[dense], kind="stable")]])


def inseparable_nodes(graph: sparse.csr_array, most: float) -> float:
    """About how many nodes any order leaves joined to each other, or zero once that is seen to be below `most`.

    Ordering a large graph in which everything is near everything takes minutes, and this tells in a moment. Without its
    hubs, such a graph has no small cut, which shows as a large second eigenvalue λ of its normalized Laplacian
    (Cheeger). In random crossings the hubs and at least ⅔√λ of the other nodes then stay joined.
    """
    if graph.shape[0] <= most:
        return 0.0
    hubs = int(most / 4)
    ordinary = np.sort(np.argsort(-np.diff(graph.indptr), kind="stable")[hubs:])
    graph = graph[ordinary][:, ordinary].astype(np.float32)
    component = connected_components(graph, connection="strong")[1]
    inside = component == np.bincount(component).argmax()
    weight = (np.diff(graph.indptr) * inside).astype(np.float32)
    values, cut = generator(0).standard_normal(len(inside), np.float32) * inside, 0.0
    for _ in range(_SMOOTHINGS):
        values -= inside * (weight @ values / weight.sum())
        averages = graph @ values / np.maximum(weight, 1)
        gap = 1 - float((weight * values) @ averages / max((weight * values) @ values, 1e-30))
        cut = hubs + _JOINED_SHARE * max(gap, 0.0) ** 0.5 * int(inside.sum())
        if gap < _LEAST_GAP or cut < most:
            return 0.0
        values = (values + 3 * averages) / np.abs(averages).max()
    return cut
