"""Pooling the subjects who were seen at the same visits, and so have the same covariance.

The likelihood needs only their sums of products of A_i = [X_i y_i]. In a trial, X_i is a combination Σ u_a B_a of a
few matrices, with u holding the arm and the baseline. So with u extended by y_i, and RR' = Σ uu', the few matrices
Σ_a R[a, j] B_a have the sums of products of all those subjects.
"""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats, Ints, pad
from jaxmix.numerics.stacks import cholesky, merged

_MOST_VISITS = 62
_FEWEST_VALUES = 1 << 15
_FEWEST_MEMBERS = 24
_DEPTH_PER_MEMBER = 3
_WORTH_SHARING = 0.75
_SPANNED = 1e-24
# A class with fewer subjects than u has entries has a singular Σ uu', which this much lets Cholesky's method factor.
_RIDGE = 1e-12


class Pooled(NamedTuple):
    """The `columns` and `members` of a `Stack` of classes, their visits, and the subjects that are `left` over."""

    columns: Floats
    members: Floats
    patterns: Bools
    left: Bools


class _Class(NamedTuple):
    pattern: Bools
    is_member: Bools
    basis: Floats
    size: float


def pool(present: Bools, x: Floats, y: Floats) -> Pooled | None:
    """For (datasets, subjects, visits), with the columns of `x` last. None where it does not pay."""
    return _compressed(present, x, y) or _side_by_side(present, x, y)


def _side_by_side(present: Bools, x: Floats, y: Floats) -> Pooled | None:
    """Few subjects with long series keep their own A_i, and share only the work on their covariance."""
    (_, subjects, visits), width = y.shape, x.shape[3] + 1
    if len(present) > 1 or visits < width:
        return None
    known: dict[bytes, int] = {}
    kind = np.array([known.setdefault(pattern.tobytes(), len(known)) for pattern in present[0]])
    members, order = np.bincount(kind), np.argsort(kind, kind="stable")
    if len(members) * (2 * visits + members.max() * width) > _WORTH_SHARING * subjects * (2 * visits + width):
        return None
    starts, columns = np.cumsum(members) - members, np.zeros((len(members), members.max(), len(y), visits, width))
    places = kind[order], np.arange(subjects) - starts[kind[order]]
    columns[(*places, ..., slice(-1))], columns[(*places, ..., -1)] = x.swapaxes(0, 1)[order], y.swapaxes(0, 1)[order]
    patterns = present[0, order[starts]]
    columns = np.ascontiguousarray(columns.transpose(2, 0, 3, 1, 4)) * patterns[..., None, None]
    return Pooled(columns, members[None].astype(float), patterns, np.zeros((1, subjects), bool))


def _compressed(present: Bools, x: Floats, y: Floats) -> Pooled | None:
    lanes, _, visits = y.shape
    if visits > _MOST_VISITS or y.size * (x.shape[3] + 1) < _FEWEST_VALUES:
        return None
    flat, codes = merged(x, 2), present @ (1 << np.arange(visits))
    classes = _classes(codes, flat, visits, lanes)
    if not classes:
        return None
    rank = max(len(own.basis) for own in classes)
    depth, patterns = rank + visits, np.array([own.pattern for own in classes])
    bases = np.array([pad(own.basis, rank) for own in classes])
    sums = np.array([_sums(own.is_member, flat, basis, y) for own, basis in zip(classes, bases, strict=True)]).swapaxes(
        0, 1
    )
    diagonal = sums.diagonal(0, 2, 3)
    root = cholesky(sums + np.where(diagonal > 0, _RIDGE * diagonal, 1.0)[..., None] * np.eye(depth))
    root *= diagonal[..., None] > 0
    matrices = np.zeros((len(classes), visits, depth, x.shape[3] + 1))
    matrices[:, :, :rank, :-1] = bases.reshape(len(classes), rank, visits, x.shape[3]).swapaxes(1, 2)
    matrices[:, :, rank:, -1] = np.eye(visits)
    members = np.array([own.is_member for own in classes])
    return Pooled(
        root.mT[:, :, None] @ matrices, members.sum(2).T.astype(float), patterns, (codes > 0) & ~members.any(0)
    )


def _classes(codes: Ints, x: Floats, visits: int, lanes: int) -> list[_Class]:
    """The patterns of visits that so many subjects have that pooling them saves work."""
    distinct, counts = np.unique(codes[codes > 0], return_counts=True)
    classes, depth = list[_Class](), visits
    for index in np.argsort(-counts, kind="stable"):
        size, is_member = counts[index] / len(codes), codes == distinct[index]
        if size * lanes < _FEWEST_MEMBERS or _DEPTH_PER_MEMBER * size < depth:
            break
        pattern = distinct[index] >> np.arange(visits) & 1 > 0
        own = x[0, is_member.any(0)] if len(x) == 1 else x[np.broadcast_to(is_member, x.shape[:2])]
        most = int(size * (_DEPTH_PER_MEMBER if classes else 1)) - visits
        if (basis := _row_space(own * np.repeat(pattern, x.shape[2] // visits), most)) is None:
            break
        classes.append(_Class(pattern, is_member, basis, size))
        depth = max(depth, len(basis) + visits)
    return classes


def _row_space(rows: Floats, most: int) -> Floats | None:
    """Orthonormal rows that span the given ones, which it overwrites, unless that takes more than `most`."""
    basis, squares = np.zeros((0, rows.shape[1])), np.vecdot(rows, rows)
    least = _SPANNED * squares.max()
    while len(basis) <= most:
        if squares.max() <= least:
            return basis
        row = rows[squares.argmax()]
        row = row - basis @ row @ basis
        basis = np.vstack([basis, row / np.sqrt(row @ row)])
        rows -= (rows @ basis[-1])[:, None] * basis[-1]
        squares = np.vecdot(rows, rows)
    return None


def _sums(is_member: Bools, x: Floats, basis: Floats, y: Floats) -> Floats:
    """Σ uu' over the members, (datasets, depth, depth)."""
    most, lanes = is_member.sum(1).max(), np.arange(len(y))[:, None]
    own = np.argsort(~is_member, 1, kind="stable")[:, :most]
    coordinates = (x[0] @ basis.T)[own] if len(x) == 1 else x[lanes, own] @ basis.T
    u = np.concatenate([np.broadcast_to(coordinates, (len(y), *coordinates.shape[1:])), y[lanes, own]], 2)
    u *= (np.arange(most) < is_member.sum(1, keepdims=True))[..., None]
    return u.mT @ u
