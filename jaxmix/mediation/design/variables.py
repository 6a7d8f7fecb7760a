"""Named columns to numbered variables, and the equations that the roles imply."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import factor, numeric, recode
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed, suggestion
from jaxmix.mediation.design.roles import Roles
from jaxmix.mediation.equations.system import Equation, System
from jaxmix.numerics.arrays import Floats, Ints

MOST_COLUMNS = 300
MOST_CELLS = 500_000_000

# Group means below this share of their standard error are what rounding left of a centred column.
CENTRED = 0.01


class Variable(NamedTuple):
    """A column, or the indicator of one `level` of it; `part` is its whole, or its part within or between groups."""

    column: str
    level: int | None = None
    part: str = "whole"


class Groups:
    """Sums and means by group, along the last axis."""

    def __init__(self, codes: Ints) -> None:
        from scipy import sparse

        self.codes, self.count = codes, int(codes.max()) + 1
        self._indicator = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))

    def sums(self, values: Floats) -> Floats:
        return (self._indicator @ values.reshape(-1, values.shape[-1]).T).T.reshape(*values.shape[:-1], self.count)

    def means(self, values: Floats, weights: Floats | None = None) -> Floats:
        """Give each row the mean of its group."""
        weights = np.ones(len(self.codes)) if weights is None else weights
        return (self.sums(values * weights) / np.maximum(self.sums(weights), 1))[..., self.codes]


class Design:
    """The variables of a model, their names, and its `system` of equations.

    `levels` has the levels of each categorical predictor, and `values` every predictor's numbers or level codes.
    The control comes first among the exposure's levels, so that the equations compare what the effects do.
    """

    def __init__(
        self,
        roles: Roles,
        frame: pd.DataFrame,
        categorical: Collection[str],
        responses: Floats | None,
        x_values: Any,
    ) -> None:
        self.roles = roles
        self.levels = {name: _levels(frame[name]) for name in roles.predictors if name in categorical}
        if roles.x in self.levels:
            levels, control = self.levels[roles.x], self.compared_levels(x_values)[0]
            self.levels[roles.x] = levels[[control, *(code for code in range(len(levels)) if code != control)]]
        self._types = frame.dtypes.to_dict()
        self.values = {name: self.encode(name, frame[name]) for name in roles.predictors}
        self.groups = None if roles.group is None else Groups(factor(frame[roles.group]).codes)
        self._check_size(len(frame))
        if self.groups is not None and len(self._coded(roles.x)) > 1:
            raise ModelError(
                f"A multilevel model is not supported with an exposure of more than two levels, as '{roles.x}' has. "
                "Keep the rows of two levels at a time."
            )
        covariates = [variable for name in roles.covariates for variable in self._coded(name)]
        self.exposure, mediators = self._coded(roles.x), [Variable(name) for name in roles.m]
        self.moderator = [] if roles.moderator is None else self._coded(roles.moderator)
        self.mediator_means: list[Variable] = []
        if self.groups is not None and roles.separate:
            known = {**self.values, **({} if responses is None else {roles.m[0]: responses[:, 0]})}
            between = [part for part in self._split(self.exposure, known) if part.part == "between"]
            self.mediator_means = [part for part in self._split(mediators, known) if part.part == "between"]
            covariates = [*between, *self._split(covariates, known)]
            self.exposure, mediators = ([v._replace(part="within") for v in vs] for vs in (self.exposure, mediators))
        self.mediators = mediators
        own = [*self.exposure, *self.moderator, *map(Variable, roles.responses), *mediators, *self.mediator_means]
        self.variables = [Variable("Intercept", part="constant"), *dict.fromkeys([*own, *covariates])]
        self.system = self._equations(covariates)
        singles = [self._name(variable) for variable in self.variables]
        self.names = [*singles, *(f"{singles[i]}:{singles[j]}" for i, j in self.system.products)]
        terms = [self.names[column] for column in set(self.system.column_of)]
        if len(set(terms)) < len(terms):
            twice = next(name for name in terms if terms.count(name) > 1)
            raise DataError(f"Two terms of the model would be called '{twice}'. Rename that column.")

    def index(self, variables: list[Variable]) -> list[int]:
        """The column numbers of some variables."""
        return [self.variables.index(variable) for variable in variables]

    def terms(self, response: int) -> list[str]:
        """The names of one response's predictors."""
        return [self.names[column] for column in self.system.column_of[self.system.response_of == response]]

    def level_code(self, column: str, value: Any, argument: str) -> int:
        """The place among a column's levels of a value that the option `argument` gave."""
        levels = self.levels[column]
        for code, level in enumerate(levels):
            if level == value or str(level) == str(value):
                return code
        raise ModelError(f"{argument} names '{value}', which is no level of '{column}'. {suggestion(value, levels)}")

    def compared_levels(self, x_values: Any) -> list[int]:
        """The codes of a categorical exposure's control, and then of the levels to compare with it."""
        x, levels = self.roles.x, self.levels[self.roles.x]
        if x_values is None:
            x_values = 0 if 0 in list(levels) else levels[0]
        given = [x_values] if np.ndim(x_values) == 0 else list(x_values)
        codes = [self.level_code(x, value, "x_values") for value in given]
        if not codes or len(set(codes)) < len(codes):
            raise ModelError(f"x_values must name different levels of '{x}', the control first: {listed(levels)}.")
        return codes if len(codes) > 1 else codes + [code for code in range(len(levels)) if code != codes[0]]

    def in_days(self, name: str, given: Any) -> Any:
        """Values that the user names for a column of dates or durations, as the numbers that stand for them."""
        return self.encode(name, pd.Series(given, name=name)) if self._types[name].kind in "Mm" else given

    def shown(self, name: str, value: float, digits: int) -> str:
        """Write a number as what it stands for in a column, which may be a date or a duration."""
        if (kind := self._types[name].kind) not in "Mm":
            return f"{value:.{digits}g}"
        seconds = round(value * 86400)
        return str(pd.Timestamp(seconds, unit="s") if kind == "M" else pd.Timedelta(seconds=seconds))

    def encode(self, name: str, column: pd.Series) -> NDArray[Any]:
        """A predictor's numbers, or the codes of its levels."""
        return (
            recode(column, self.levels[name]).codes if name in self.levels else numeric(column, self._types.get(name))
        )

    def matrix(
        self, values: Mapping[str, NDArray[Any]], weights: Floats | None = None, groups: Groups | None = None
    ) -> Floats:
        """Stack the variables to the shape (..., variables, rows). A column that `values` lacks is zero."""
        shape = np.broadcast_shapes(*(value.shape for value in values.values()))
        matrix = np.zeros((*shape[:-1], len(self.variables), shape[-1]))
        matrix[..., 0, :] = 1
        for index, variable in enumerate(self.variables[1:], 1):
            if variable.column in values:
                matrix[..., index, :] = _compute(variable, values, weights, groups or self.groups)
        return matrix

    def _coded(self, name: str) -> list[Variable]:
        if name not in self.levels:
            return [Variable(name)]
        return [Variable(name, level) for level in range(1, len(self.levels[name]))]

    def _name(self, variable: Variable) -> str:
        name = variable.column
        name += "" if variable.level is None else f"[T.{self.levels[name][variable.level]}]"
        split = variable.part == "between" and variable._replace(part="within") in self.variables
        return f"mean({name})" if split else name

    def _split(self, variables: list[Variable], known: Mapping[str, NDArray[Any]]) -> list[Variable]:
        """The parts within and between groups that vary. Both do in a column that is not yet known."""
        assert self.groups is not None
        parts = []
        for variable in variables:
            within, between = variable._replace(part="within"), variable._replace(part="between")
            if variable.column not in known:
                parts += [within, between]
                continue
            inner, outer = (_compute(part, known, None, self.groups).std() for part in (within, between))
            has_between = outer > CENTRED * inner * np.sqrt(self.groups.count / len(self.groups.codes))
            parts += [within] * (not has_between or bool(inner > 1e-9 * outer)) + [between] * bool(has_between)
        return parts

    def _equations(self, covariate_variables: list[Variable]) -> System:
        roles = self.roles
        x, w, m = self.index(self.exposure), self.index(self.moderator), self.index(self.mediators)
        covariates, responses = self.index(covariate_variables), self.index(list(map(Variable, roles.responses)))
        products: dict[tuple[int, int], int] = {}

        def times(left: list[int], right: list[int]) -> list[int]:
            return [products.setdefault((i, j), len(self.variables) + len(products)) for j in right for i in left]

        def predictors(paths: Mapping[str, list[int]], extra: list[int]) -> tuple[int, ...]:
            causes = [column for columns in paths.values() for column in columns]
            moderated = [column for path in paths if path in roles.moderated for column in times(paths[path], w)]
            return (0, *causes, *(w if moderated else []), *moderated, *extra, *covariates)

        sets = [(column,) for column in responses[:-1]] if roles.serial else [tuple(responses[:-1])]
        equations = [
            Equation(own, predictors({"a": x, "d": m[:j]}, []), roles.mediator_family) for j, own in enumerate(sets)
        ]
        extra = [*(times(x, m) if roles.interaction else []), *self.index(self.mediator_means)]
        equations.append(Equation((responses[-1],), predictors({"direct": x, "b": m}, extra), roles.family))
        first = len(equations[0].predictors)
        # Beside the mediator's group mean, a correlation of the two intercepts would not be identified.
        blocks = () if self.groups is None else (3, 1, 1) if roles.separate else (5,)
        random = (1, first + 2, first + 1, 0, first) if blocks else ()
        return System(tuple(equations), len(self.variables), tuple(products), tuple(covariates), random, blocks)

    def _check_size(self, rows: int) -> None:
        sizes = {name: len(self.levels[name]) - 1 if name in self.levels else 1 for name in self.roles.predictors}
        x, m = sizes[self.roles.x], len(self.roles.m)
        width = sum(sizes.values()) + m + (x + m) * sizes.get(self.roles.moderator or "", 0)
        width += x * m * self.roles.interaction
        if width > MOST_COLUMNS or width * rows > MOST_CELLS:
            widest = max(sizes, key=lambda name: sizes[name])
            cause = f" Column '{widest}' has {sizes[widest] + 1:,} levels." if sizes[widest] > 1 else ""
            raise SizeLimitError(
                f"The model has about {width:,} columns for {rows:,} rows, past the limit of {MOST_COLUMNS} columns "
                f"or {MOST_CELLS:,} cells.{cause}"
            )


def _levels(column: pd.Series) -> pd.Index:
    levels = factor(column).levels
    if len(levels) < 2:
        raise DataError(f"Column '{column.name}' is constant: it has the single level {listed(levels)}.")
    return levels


def _compute(
    variable: Variable, values: Mapping[str, NDArray[Any]], weights: Floats | None, groups: Groups | None
) -> Floats:
    whole = values[variable.column]
    whole = whole if variable.level is None else (whole == variable.level).astype(float)
    if variable.part == "whole":
        return whole
    assert groups is not None
    # Centring first keeps the digits of a column with a large constant part.
    first = whole[..., :1]
    means = groups.means(whole - first, weights)
    return means + first if variable.part == "between" else whole - first - means
