"""A mediation model as a set of equations over numbered columns.

Nothing here has a name or a unit, so models of one shape share their compiled code.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Floats, Ints

FAMILIES = ("gaussian", "logit", "probit")
RANDOM_EFFECTS = ("a", "b", "direct", "intercept_m", "intercept_y")


class Equation(NamedTuple):
    """A regression. Several responses share their predictors and have correlated residuals."""

    responses: tuple[int, ...]
    predictors: tuple[int, ...]
    family: str = "gaussian"

    @property
    def binary(self) -> bool:
        return self.family != "gaussian"


@dataclass(frozen=True)
class System:
    """The equations in causal order, the outcome's last.

    Column 0 is the constant, the columns up to `variables` are single variables, and the rest are the `products`
    of two of them. Coefficients are laid out by response and then by predictor. In a multilevel model `random`
    gives the positions of the coefficients that vary by group, in the order of `RANDOM_EFFECTS`, and `blocks`
    the sizes of the runs of them that are correlated. Columns of different blocks are orthogonal within a group.
    """

    equations: tuple[Equation, ...]
    variables: int
    products: tuple[tuple[int, int], ...] = ()
    covariates: tuple[int, ...] = ()
    random: tuple[int, ...] = ()
    blocks: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.variables + len(self.products)

    @cached_property
    def responses(self) -> tuple[int, ...]:
        """The columns of the mediators, and then of the outcome."""
        return tuple(column for equation in self.equations for column in equation.responses)

    @cached_property
    def families(self) -> tuple[str, ...]:
        """The family of each response."""
        return tuple(equation.family for equation in self.equations for _ in equation.responses)

    @cached_property
    def gaussian(self) -> Ints:
        """The responses that have a residual standard deviation."""
        return np.flatnonzero([family == "gaussian" for family in self.families])

    @property
    def binary(self) -> bool:
        """Whether any response is binary, so that the rows cannot be reduced to their cross-products."""
        return any(equation.binary for equation in self.equations)

    @property
    def correlated(self) -> int:
        """The number of responses in the first equation, which is the only one that may have several."""
        return len(self.equations[0].responses)

    @property
    def serial(self) -> bool:
        return len(self.equations) > 2

    @cached_property
    def column_of(self) -> Ints:
        """The column that each coefficient multiplies."""
        return np.concatenate([np.tile(eq.predictors, len(eq.responses)) for eq in self.equations])

    @cached_property
    def response_of(self) -> Ints:
        """The response, counted from 0, that each coefficient explains."""
        return np.cumsum(self.column_of == 0) - 1

    @cached_property
    def position(self) -> Ints:
        """The coefficient of each response (rows) on each column; one past the last where there is none."""
        size = len(self.column_of)
        position = np.full((len(self.responses), self.width), size)
        position[self.response_of, self.column_of] = np.arange(size)
        return position

    @property
    def npar(self) -> int:
        """The number of free parameters."""
        pairs = self.correlated * (self.correlated - 1) // 2
        return len(self.column_of) + len(self.gaussian) + pairs + sum(q * (q + 1) // 2 for q in self.blocks)

    def spans(self) -> Iterator[tuple[Equation, slice]]:
        """Each equation with the place of its responses among all responses."""
        sizes = [len(equation.responses) for equation in self.equations]
        return zip(self.equations, runs(sizes), strict=True)

    def expand(self, variables: Floats) -> Floats:
        """Append the products to variables of shape (..., variables, rows)."""
        if not self.products:
            return variables
        left, right = np.transpose(self.products)
        return np.concatenate([variables, variables[..., left, :] * variables[..., right, :]], axis=-2)


def runs(sizes: tuple[int, ...] | list[int]) -> list[slice]:
    """Consecutive slices of the given sizes."""
    return [slice(int(end) - size, int(end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
