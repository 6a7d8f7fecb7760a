"""What the routes to a linear mixed model's criterion have in common.

A route is built once on the host. It is a tree of arrays whose methods take NumPy or JAX arrays, with the lanes last.
"""

from typing import Any, NamedTuple, Protocol

from jaxmix.mixed.likelihood import Solution
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.packing import static, tree_of_arrays


class Reduced(NamedTuple):
    """What a route keeps of the residuals.

    `statistics` are those of the residuals scaled to a mean square of one, from a sum of `squares`. `guess` is a moment
    estimate of the covariances relative to σ², (K, K, lanes). `within` is the sum of squares that neither X nor the
    groups explain; where it is zero the likelihood has no maximum. `step` is what the route added to the coefficients
    of least squares, for residuals that cost fewer digits.
    """

    statistics: Any
    guess: AnyArray
    squares: AnyArray
    within: AnyArray
    step: AnyArray = 0.0


class Reducer(Protocol):
    def reduce(self, residuals: AnyArray, q: AnyArray) -> Reduced:
        """Reduce weighted residuals, (rows, lanes), from the orthonormal basis `q` of X."""


@tree_of_arrays
class Readout:
    """Reads the coefficients off a `Solution`, in which X may be padded to `width` columns.

    `to_coef` turns coefficients on the orthonormal basis of X into the user's.
    """

    to_coef: AnyArray
    width: int = static()

    def blank(self, like: AnyArray) -> Solution:
        """A solution of zeros, for the lanes of `like`."""
        xp = namespace(like)
        return Solution(*(xp.zeros((*[self.width] * order, like.shape[-1])) for order in range(3)))

    def shift(self, solution: Solution) -> AnyArray:
        """The step from least squares on the orthonormal basis of X, (columns, lanes)."""
        return solution.shift[: len(self.to_coef)]

    def vcov(self, solution: Solution) -> AnyArray:
        """(X'V⁻¹X)⁻¹ on the orthonormal basis of X, (columns, columns, lanes)."""
        return solution.vcov[: len(self.to_coef), : len(self.to_coef)]

    def variances(self, solution: Solution) -> AnyArray:
        """The variances of the coefficients over σ², (columns, lanes)."""
        vcov = self.vcov(solution)
        half = self.to_coef.dot(vcov.reshape(len(vcov), vcov.shape[1] * vcov.shape[2])).reshape(vcov.shape)
        return (half * self.to_coef[:, :, None]).sum(1)


class Route(Protocol):
    """`lanes` datasets suit one call of the criterion, and one fit needs about `memory` bytes."""

    lanes: int
    memory: float

    @property
    def readout(self) -> Readout: ...

    def structure(self, reml: bool) -> Any:
        """What the datasets share: a `likelihood.Structure`, or a `SparseStructure`."""
