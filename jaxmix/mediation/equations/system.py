"""A mediation model as a set of equations over numbered columns.

Nothing here has a name or a unit, so models of one shape share their compiled code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxmix.distributions.families import find_family
from jaxmix.distributions.record import Family
from jaxmix.numerics.arrays import AnyArray, Ints, namespace

DISCRETE = {
    "logit": find_family("binomial", "logit"),
    "probit": find_family("binomial", "probit"),
    "poisson": find_family("poisson"),
    "negative_binomial": find_family("negative_binomial"),
}
FAMILIES = ("gaussian", *DISCRETE)
RANDOM_EFFECTS = ("a", "b", "direct", "intercept_m", "intercept_y")


class Equation(NamedTuple):
    """A regression. Several responses share their predictors and have correlated residuals."""

    responses: tuple[int, ...]
    predictors: tuple[int, ...]
    family: str = "gaussian"

    @property
    def discrete(self) -> bool:
        """Whether the response is binary or a count."""
        return self.family in DISCRETE

    @property
    def distribution(self) -> Family:
        return DISCRETE[self.family]


@dataclass(frozen=True)
class System:
    """The equations in causal order, the outcome's last.

    Column 0 is the constant, the columns up to `variables` are single variables, and the rest are the `products`
    of two of them. Coefficients are laid out by response and then by predictor. The origin of the `uncentred`
    variables has a meaning, so standardizing only scales them.

    With slopes that vary by group, `random` gives the positions of those coefficients, in the order of
    `RANDOM_EFFECTS`, and `blocks` the sizes of the runs of them that are correlated. Columns of different blocks are
    orthogonal within a group.

    The `incomplete` variables may be missing from a row, and those that are predictors have `auxiliary` equations of
    their own. In a `latent` model the equations hold between the groups' true means, and the `auxiliary` ones within
    the groups. `errors` is "model", or the sandwich "hc0", "hc3" or "cluster".

    Where a person may lack one of two conditions, `halves` has the variables of each response: its difference, its
    average, and the slope ±1/2 of the average in a difference that is missing.
    """

    equations: tuple[Equation, ...]
    variables: int
    products: tuple[tuple[int, int], ...] = ()
    covariates: tuple[int, ...] = ()
    uncentred: tuple[int, ...] = ()
    random: tuple[int, ...] = ()
    blocks: tuple[int, ...] = ()
    incomplete: tuple[int, ...] = ()
    halves: tuple[tuple[int, int, int], ...] = ()
    latent: bool = False
    auxiliary: "System | None" = None
    errors: str = "model"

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

    @cached_property
    def scaled(self) -> Ints:
        """The responses that have a σ: Gaussian ones, and negative binomial ones, whose variance is μ + σ²μ²."""
        return np.flatnonzero([family == "gaussian" or bool(DISCRETE[family].dispersion) for family in self.families])

    @cached_property
    def may_vanish(self) -> Ints:
        """Those of `scaled`, by their place in it, whose σ can well be zero."""
        return np.flatnonzero(self.latent | ~np.isin(self.scaled, self.gaussian))

    @property
    def discrete(self) -> bool:
        """Whether any response is binary or a count, so that the rows cannot be reduced to their cross-products."""
        return any(equation.discrete for equation in self.equations)

    @property
    def spread_moves_mean(self) -> bool:
        """Whether the effects have the error of the mediators' σ.

        They do where Gaussian mediators act on a count, or a negative binomial one on a binary or count outcome.
        """
        first, outcome = self.equations[0], self.equations[-1]
        if len(self.equations) == 1 or not outcome.discrete:
            return False
        return bool(first.distribution.dispersion) if first.discrete else not outcome.distribution.bounded

    @property
    def pooled(self) -> bool:
        """Whether the likelihood reads cross-products pooled by pattern: of missing values, or of group size."""
        return bool(self.incomplete or self.latent)

    @property
    def needs_rows(self) -> bool:
        return self.discrete or self.errors != "model"

    @property
    def separable(self) -> bool:
        """Whether the equations' estimates are independent, and each one's covariance a Kronecker product."""
        return not (self.random or self.pooled) and self.errors == "model"

    @cached_property
    def plain(self) -> "System":
        """The same equations for complete, independent rows."""
        return replace(self, incomplete=(), halves=(), latent=False, auxiliary=None, errors="model")

    @property
    def correlated(self) -> int:
        """The number of responses in the first equation, which is the only one that may have several."""
        return len(self.equations[0].responses)

    @property
    def serial(self) -> bool:
        return len(self.equations) > 2

    @cached_property
    def sizes(self) -> Ints:
        """The number of coefficients of each response."""
        return np.array([len(equation.predictors) for equation in self.equations for _ in equation.responses])

    @cached_property
    def column_of(self) -> Ints:
        """The column that each coefficient multiplies."""
        return np.array([column for eq in self.equations for _ in eq.responses for column in eq.predictors], int)

    @cached_property
    def response_of(self) -> Ints:
        """The response, counted from 0, that each coefficient explains."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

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
        pairs = self.correlated * (self.correlated - 1) // 2 + sum(q * (q + 1) // 2 for q in self.blocks)
        return len(self.column_of) + len(self.scaled) + pairs + (self.auxiliary.npar if self.auxiliary else 0)

    def factors(self, column: int) -> tuple[int, ...]:
        """The variables whose product a column is."""
        return (column,) if column < self.variables else self.products[column - self.variables]

    def spans(self) -> Iterator[tuple[Equation, slice]]:
        """Each equation with the place of its responses among all responses."""
        sizes = [len(equation.responses) for equation in self.equations]
        return zip(self.equations, runs(sizes), strict=True)

    def expand(self, variables: AnyArray) -> AnyArray:
        """Append the products to variables of shape (..., variables, rows)."""
        if not self.products:
            return variables
        left, right = np.transpose(self.products)
        products = variables[..., left, :] * variables[..., right, :]
        return namespace(variables).concatenate([variables, products], axis=-2)


def runs(sizes: Sequence[int]) -> list[slice]:
    """Consecutive slices of the given sizes."""
    return [slice(int(end) - size, int(end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
