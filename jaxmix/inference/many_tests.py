"""The t and F tests of `Uncertainty` for many datasets at once, which are on the last axis of every array.

Only the covariances within each hypothesis are asked of a family, since those of all the coefficients, with their
slopes, can be larger than the data.
"""

__lazy_modules__ = ["jaxmix.numerics.lanes"]

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmix.inference.small_sample import both_sides
from jaxmix.inference.uncertainty import combined_df, hotelling_denominator
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.eigen import inverse_root, principal_axes
from jaxmix.numerics.lanes import identity, matmul, transpose

_SINGULAR = 1e-14


class Pairs(NamedTuple):
    """Which covariances are wanted: those of the `first` and the `second` of some `rows` of weights on γ."""

    rows: AnyArray
    first: AnyArray
    second: AnyArray

    def of(self, vcov: AnyArray) -> AnyArray:
        """Their values, (pairs, datasets), from the covariance of γ, (columns, columns, datasets)."""
        half = self.rows.dot(vcov.reshape(len(vcov), -1)).reshape(len(self.rows), *vcov.shape[1:])
        if len(self.first) == len(self.rows):
            return (half[self.first] * self.rows[self.second][:, :, None]).sum(1)
        return namespace(half).tensordot(self.rows, half, (1, 1))[self.second, self.first]


class Covariances(NamedTuple):
    """The `values` of some `Pairs`. Without `slopes`, the tests are those of large samples.

    `slopes`, (errors, pairs, datasets), are their changes along independent errors of the variance parameters, each
    of unit variance. Beyond those, they share a factor that has the degrees of freedom `df`. Without that, the F tests
    are those of `SmallSample`.
    """

    values: Floats
    slopes: Floats | None = None
    df: Floats | None = None


class Answer(NamedTuple):
    """Of one hypothesis. Only a single contrast has an `estimate` and an `se`. Where there is no test, all are NaN."""

    estimate: Floats
    se: Floats
    num_df: Floats
    den_df: Floats
    f: Floats


class Hypothesis(NamedTuple):
    """Linearly independent rows of weights on the coefficients.

    The first `ignored` are not tested. In a type II test they are the hypotheses of the terms that contain this one,
    and the other rows are made orthogonal to them in each dataset's own X.
    """

    rows: Floats
    ignored: int = 0


class Hypotheses:
    """Some hypotheses on coefficients that are `to_coef` @ γ."""

    def __init__(self, hypotheses: Sequence[Hypothesis], to_coef: Floats) -> None:
        self._hypotheses, sizes = hypotheses, [len(rows) for rows, _ in hypotheses]
        # As in a single fit, orthonormal rows keep the digits that nearly parallel contrasts would lose.
        self._bases = [np.linalg.qr((rows @ to_coef).T) for rows, _ in hypotheses]
        pairs = [
            np.add(np.tril_indices(size), start) for size, start in zip(sizes, np.cumsum([0, *sizes]), strict=False)
        ]
        self._ends = np.cumsum([0, *(own.shape[1] for own in pairs)])
        self.pairs = Pairs(np.vstack([q.T for q, _ in self._bases]), *np.hstack(pairs))

    @np.errstate(all="ignore")
    def answers(self, coef: Floats, covariances: Covariances, gram: Floats | None = None) -> Floats:
        """The fields of `Answer`, (hypotheses, fields, datasets), from coefficients of shape (columns, datasets).

        Rows that are `ignored` need the `gram` matrix X'X of the columns of γ.
        """
        answers = np.full((len(self._hypotheses), len(Answer._fields), coef.shape[1]), np.nan)
        values, slopes, df = covariances
        for index, ((rows, ignored), (q, r)) in enumerate(zip(self._hypotheses, self._bases, strict=True)):
            if len(rows) > ignored:
                place, estimates = self._ends[index] + symmetric_places(len(rows)), np.linalg.inv(r.T) @ (rows @ coef)
                own = Covariances(values[place], None if slopes is None else slopes[:, place], df)
                if ignored and gram is not None:
                    estimates, own = _combined(_orthogonal(q, ignored, gram), estimates, own)
                answers[index] = _answer(estimates, r[ignored:, ignored:], own)
        return answers


def _orthogonal(q: Floats, ignored: int, gram: Floats) -> Floats:
    """Weights that free each later column of q from the `ignored` ones, in the metric (X'X)⁻¹."""
    half = np.tensordot(q.T, inverse_root(gram, _SINGULAR)[0], 1)
    metric = matmul(half, transpose(half))
    root = inverse_root(metric[:ignored, :ignored], _SINGULAR)[0]
    regression = matmul(matmul(metric[ignored:, :ignored], root), transpose(root))
    kept = len(regression)
    return np.hstack([-regression, np.broadcast_to(identity(kept), (kept, kept, gram.shape[-1]))])


def _combined(weights: Floats, estimates: Floats, covariances: Covariances) -> tuple[Floats, Covariances]:
    values, slopes, df = covariances
    own = Covariances(both_sides(weights, values), None if slopes is None else both_sides(weights, slopes), df)
    return np.einsum("ail,il->al", weights, estimates), own


def symmetric_places(size: int) -> AnyArray:
    """Where each entry of a symmetric matrix stands in its lower triangle, row by row."""
    places = np.zeros((size, size), int)
    places[np.tril_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(places, places.T)


def _answer(estimates: Floats, r: Floats, covariances: Covariances) -> Floats:
    """The contrasts are r' times those whose `estimates` and `covariances`, as matrices, are given."""
    vcov, count, blank = covariances.values, len(r), np.full(estimates.shape[1], np.nan)
    root, pivots = inverse_root(vcov, _SINGULAR)
    whitened = np.einsum("ijl,il->jl", root, estimates)
    is_definite = (pivots > _SINGULAR * np.abs(np.diagonal(vcov).T)).all(0)
    f = np.where(is_definite, (whitened**2).sum(0) / count, np.nan)
    single = (r[0, 0] * estimates[0], abs(r[0, 0]) * np.sqrt(vcov[0, 0])) if count == 1 else (blank, blank)
    if covariances.slopes is not None and covariances.df is None:
        den_df, scale = hotelling_denominator(both_sides(transpose(root), covariances.slopes))
        return np.array([*single, np.full_like(f, count), den_df, scale * f])
    return np.array([*single, np.full_like(f, count), _denominator(r, covariances), f])


def _denominator(r: Floats, covariances: Covariances) -> Floats:
    """Satterthwaite's degrees of freedom of the contrasts' principal components, combined."""
    vcov, slopes, df = covariances
    if slopes is None or df is None:
        return np.full(vcov.shape[-1], np.inf)
    both = np.concatenate([vcov[None], slopes])
    if len(r) > 1:
        axes = np.tensordot(r, principal_axes(np.einsum("ia,ijl,jb->abl", r, vcov, r, optimize=True))[1], 1)
        both = np.einsum("eajl,jal->eal", np.einsum("eijl,ial->eajl", both, axes), axes)[:, None]
    return combined_df(1 / (((both[1:, 0] / both[0, 0]) ** 2).sum(0) / 2 + 1 / df))
