"""What the routes to a linear mixed model's criterion have in common."""

from typing import Any, NamedTuple

from jaxmix.numerics.arrays import Floats


class Responses(NamedTuple):
    """Weighted responses as `rows`, (rows, datasets), to be reduced as if they were their least-squares residuals.

    `fit` has the least-squares coordinates that `rows` still holds, or is None for true residuals. `squares` is the
    residuals' sum of squares, and statistics are those of the residuals times `scale`. Unless `exact`, a route may
    subtract one sum of squares from another, which saves passes over the rows but loses digits.
    """

    rows: Floats
    fit: Floats | None
    squares: Floats
    scale: Floats
    exact: bool


class Reduced(NamedTuple):
    """What a route keeps of `Responses`, with the datasets on the last axis.

    `guess` is a moment estimate of the covariances relative to σ², (K, K, datasets). `unexplained` is the sum of
    squares that the route finds no effect to take; where it is zero the likelihood has no maximum. `step`, if any,
    leads from least squares to coordinates whose residuals cost fewer digits.
    """

    statistics: Any
    guess: Floats
    unexplained: Floats
    step: Floats | None = None


class Readout:
    """Reads the coefficients off a `Solution`, in which X may have been padded with further columns."""

    def __init__(self, to_coef: Floats) -> None:
        self._to_coef, self._columns = to_coef, len(to_coef)

    def shift(self, shift: Any) -> Floats:
        """The step from least squares on the orthonormal basis of X, (columns, datasets)."""
        return shift[: self._columns]

    def spread(self, spread: Any) -> Floats:
        """(X'V⁻¹X)⁻¹ on the orthonormal basis of X, (datasets, columns, columns)."""
        return spread[: self._columns, : self._columns].transpose(2, 0, 1)

    def variances(self, spread: Any) -> Floats:
        """The variances of the coefficients over σ², (datasets, columns)."""
        columns, datasets = self._columns, spread.shape[-1]
        half = self._to_coef.dot(spread[:columns, :columns].reshape(columns, columns * datasets))
        return (self._to_coef[:, None] @ half.reshape(columns, columns, datasets))[:, 0].T
