"""The numerator relationship matrix of a pedigree, without forming it.

With P holding a half at each animal's parents, and D the variances of Mendelian sampling,

    A = T D T',    T = (I − P)⁻¹,    A⁻¹ = (I − P)' D⁻¹ (I − P)

Animals are numbered by generation, so T is lower triangular and acts on one generation at a time.
"""

from itertools import pairwise

import numpy as np
from scipy import sparse

from jaxmix.numerics.arrays import Floats, Ints

_MOST_ANCESTRIES = 10_000_000
_SIRES_AT_ONCE = 32


class GeneFlow:
    """`parents`, (2, animals), has −1 for an unknown one. `generation` is sorted, and above those of the parents."""

    def __init__(self, parents: Ints, generation: Ints) -> None:
        size, (role, child) = len(generation), np.nonzero(parents >= 0)
        self.halves = sparse.csr_array((np.full(len(child), 0.5), (child, parents[role, child])), (size, size))
        bounds = np.searchsorted(generation, np.arange(generation.max(initial=0) + 2)).tolist()
        self.generations = [slice(*pair) for pair in pairwise(bounds)]
        children = self.halves.T.tocsr()
        self._from_parents = [self.halves[own] for own in self.generations]
        self._from_children = [children[own] for own in self.generations]

    def descend(self, columns: Floats, generations: int | None = None) -> Floats:
        """Overwrite the columns with T times them, in the first `generations`."""
        for own, halves in zip(self.generations[1:generations], self._from_parents[1:], strict=False):
            columns[own] += halves @ columns
        return columns

    def ascend(self, columns: Floats, generations: int | None = None) -> Floats:
        """Overwrite the columns, which are zero after the first `generations`, with T' times them."""
        for own, halves in reversed([*zip(self.generations[:generations], self._from_children, strict=False)][:-1]):
            columns[own] += halves @ columns
        return columns


def inbreeding(parents: Ints, generation: Ints) -> tuple[Floats, Floats]:
    """Each animal's inbreeding F = A[sire, dam] / 2, and its Mendelian variance 1 − Σ (1 + F of a parent) / 4.

    A[sire, dam] is a product of two rows of T while those are sparse. In a deep pedigree, where they fill in, it is
    read from A times the sires' unit vectors (Colleau 2002).
    """
    is_parent = np.isin(np.arange(len(generation)), parents)
    place = np.append(np.cumsum(is_parent) - 1, -1)
    flow, size = GeneFlow(place[parents[:, is_parent]], generation[is_parent]), int(is_parent.sum())
    coefficients, variances = np.zeros((2, len(generation)))
    ancestries: sparse.csr_array | None = sparse.csr_array((0, size))
    for number, own in enumerate(np.split(np.arange(len(generation)), np.flatnonzero(np.diff(generation)) + 1)):
        known = parents[:, own] >= 0
        variances[own] = 1 - (known * (1 + coefficients[parents[:, own]])).sum(0) / 4
        if len(mated := own[known.all(0)]):
            sires, dams = place[parents[:, mated]]
            if ancestries is None:
                coefficients[mated] = _relationships(flow, variances[is_parent], sires, dams, number) / 2
            else:
                coefficients[mated] = _overlaps(ancestries, variances[is_parent], sires, dams) / 2
        if ancestries is not None and number < len(flow.generations) and size:
            ancestries = _with_generation(ancestries, flow.halves, flow.generations[number])
    return coefficients, variances


def _with_generation(ancestries: sparse.csr_array, halves: sparse.csr_array, own: slice) -> sparse.csr_array | None:
    """Add a generation's rows to those of T, or give up once they are too many."""
    halves = halves[own, : own.start]
    if ancestries.nnz + np.diff(ancestries.indptr)[halves.indices].sum() > _MOST_ANCESTRIES:
        return None
    rows = halves @ ancestries + sparse.eye_array(own.stop - own.start, ancestries.shape[1], k=own.start)
    return sparse.vstack([ancestries, rows], format="csr")


def _overlaps(ancestries: sparse.csr_array, variances: Floats, sires: Ints, dams: Ints) -> Floats:
    parts = -(-int(np.diff(ancestries.indptr)[[sires, dams]].sum()) // _MOST_ANCESTRIES)
    matings = zip(np.array_split(sires, parts), np.array_split(dams, parts), strict=True)
    return np.concatenate([ancestries[one].multiply(ancestries[other]) @ variances for one, other in matings])


def _relationships(flow: GeneFlow, variances: Floats, sires: Ints, dams: Ints, generations: int) -> Floats:
    if len(np.unique(sires)) > len(np.unique(dams)):
        sires, dams = dams, sires
    (distinct, column), found = np.unique(sires, return_inverse=True), np.empty(len(sires))
    reached = slice(flow.generations[generations - 1].stop)
    columns = np.zeros((len(variances), _SIRES_AT_ONCE))
    for first in range(0, len(distinct), _SIRES_AT_ONCE):
        own, mated = distinct[first : first + _SIRES_AT_ONCE], column // _SIRES_AT_ONCE == first // _SIRES_AT_ONCE
        columns[reached] = 0.0
        columns[own, np.arange(len(own))] = 1.0
        flow.ascend(columns, generations)[reached] *= variances[reached, None]
        found[mated] = flow.descend(columns, generations)[dams[mated], column[mated] - first]
    return found
