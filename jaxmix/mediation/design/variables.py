"""Named columns to numbered variables."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import factor, numeric, recode
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed, suggestion
from jaxmix.mediation.design import structure
from jaxmix.mediation.design.groups import Groups, Layout, check_supported, layout_of, pair_rows, paired_part
from jaxmix.mediation.design.reading import around_gaps
from jaxmix.mediation.design.roles import Roles
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import AnyArray, Floats, Ints

MOST_COLUMNS = 300
MOST_CELLS = 500_000_000

# Group means below this share of their standard error are what rounding left of a centred column.
CENTRED = 0.01

_PARTS = ("between", "within")


class Variable(NamedTuple):
    """A column, or the indicator of one `level` of it.

    `part` is its "whole", its part "within" or "between" groups, a person's "difference" between the two conditions
    or centred "average" of them, the "slope" of `paired_part`, or the "constant".
    """

    column: str
    level: int | None = None
    part: str = "whole"


class Design:
    """The variables of a model, their names, and its `system` of equations.

    `levels` has the levels of each categorical predictor, and `values` every predictor's numbers or level codes.
    The control comes first among the exposure's levels, so that the equations compare what the effects do.
    In the two-condition design, the variables have an entry for each of the `pairs` of rows, and the constant stands
    for the exposure.
    """

    def __init__(
        self,
        roles: Roles,
        frame: pd.DataFrame,
        categorical: Collection[str],
        responses: Floats | None,
        x_values: Any,
    ) -> None:
        self.roles, self._types = roles, frame.dtypes.to_dict()
        self.groups = None if roles.grouping is None else Groups(factor(frame[roles.grouping]).codes)
        self.levels = {name: _levels(frame[name]) for name in roles.predictors if name in categorical}
        self.layout = layout_of(roles, self.groups, self.encode(roles.x, frame[roles.x]))
        if self.layout is Layout.PAIRS:
            self.levels[roles.x] = _levels(frame[roles.x])
        if roles.x in self.levels:
            levels, control = self.levels[roles.x], self.compared_levels(x_values)[0]
            self.levels[roles.x] = levels[[control, *(code for code in range(len(levels)) if code != control)]]
        self.values = {name: self.encode(name, frame[name]) for name in roles.predictors}
        self._check_size(len(frame))
        check_supported(roles, self.layout, len(self.levels.get(roles.x, ())))
        self.pairs: Ints | None = None
        if self.layout is Layout.PAIRS and self.groups is not None:
            self.pairs = pair_rows(roles, self.groups, self.values[roles.x])
        known = {**self.values, **({} if responses is None else dict(zip(roles.responses, responses.T, strict=True)))}
        self.variables = [Variable("Intercept", part="constant")]
        self.columns = self._number_variables(known)
        self.system = structure.equations_of(roles, self.layout, self.columns)
        if self.layout is Layout.LATENT:
            self.system = structure.with_latent_means(self.system, roles, self.columns, self._varying(known))
        if roles.missing == "fiml":
            self.system = self._with_gaps([name for name, values in self.values.items() if np.isnan(values).any()])
        singles = [self._name(variable) for variable in self.variables]
        if self.pairs is not None:
            singles[0] = self._name(Variable(roles.x, 1)) if roles.x in categorical else roles.x
        self.names = [*singles, *(f"{singles[i]}:{singles[j]}" for i, j in self.system.products)]
        terms = [self.names[column] for column in set(self.system.column_of)]
        if len(set(terms)) < len(terms):
            twice = next(name for name in terms if terms.count(name) > 1)
            raise DataError(f"Two terms of the model would be called '{twice}'. Rename that column.")

    def allowing_gaps(self, predictors: Collection[str]) -> Self:
        """The same design, in which these predictors may be missing too."""
        wider = copy.copy(self)
        wider.system = self._with_gaps([*predictors, *(self.variables[own].column for own in self.system.incomplete)])
        return wider

    def terms(self, response: int, system: System | None = None) -> list[str]:
        """The names of one response's predictors, in the model's own system or in another over its columns."""
        system = system or self.system
        return [self.names[column] for column in system.column_of[system.response_of == response]]

    def term_of(self, variable: int) -> str:
        """The name that a variable shares with the other levels of its column."""
        own = self.variables[variable]
        split = own.part == "between" and own._replace(part="within") in self.variables
        return f"mean({own.column})" if split or own.part == "average" else own.column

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

    def as_given(self, name: str, values: Floats) -> pd.Index:
        """Numbers as what they stand for in a column, which may be dates or durations."""
        if (kind := self._types[name].kind) not in "Mm":
            return pd.Index(values, name=name)
        return (pd.to_datetime if kind == "M" else pd.to_timedelta)(np.rint(values * 86400), unit="s").rename(name)

    def shown(self, name: str, value: float, digits: int) -> str:
        """Write a number as what it stands for in a column, which may be a date or a duration."""
        is_number = self._types[name].kind not in "Mm"
        return f"{value:.{digits}g}" if is_number else str(self.as_given(name, np.array([value]))[0])

    def encode(self, name: str, column: pd.Series) -> NDArray[Any]:
        """A predictor's numbers, or the codes of its levels. NaN is a missing value."""
        if name in self.levels:
            return around_gaps(lambda known: recode(known, self.levels[name]).codes, column)
        return around_gaps(lambda known: numeric(known, self._types.get(name)), column)

    def separately(
        self, values: Mapping[str, NDArray[Any]], weights: Floats | None = None, groups: Groups | None = None
    ) -> list[Any]:
        """The variables, each of the shape of its column's values. One whose column `values` lacks is zero."""
        parts = (self._compute(v, values, weights, groups) if v.column in values else 0.0 for v in self.variables[1:])
        return [1.0, *parts]

    def matrix(
        self, values: Mapping[str, NDArray[Any]], weights: Floats | None = None, groups: Groups | None = None
    ) -> Floats:
        """Stack the variables to the shape (..., variables, rows)."""
        variables = self.separately(values, weights, groups)
        shape = np.broadcast_shapes(*map(np.shape, variables), () if self.pairs is None else self.pairs.shape[1:])
        matrix = np.empty((*shape[:-1], len(variables), shape[-1]))
        for index, variable in enumerate(variables):
            matrix[..., index, :] = variable
        return matrix

    def _compute(
        self, variable: Variable, values: Mapping[str, NDArray[Any]], weights: Floats | None, groups: Groups | None
    ) -> Floats:
        whole = coded(values[variable.column], variable.level)
        if variable.part == "whole":
            return whole
        if self.pairs is not None:
            own = paired_part(variable.part, whole, self.pairs)
            count = np.maximum((~np.isnan(own)).sum(-1, keepdims=True), 1)
            return own - np.nansum(own, -1, keepdims=True) / count if variable.part == "average" else own
        groups = groups or self.groups
        assert groups is not None
        # Centring first keeps the digits of a column with a large constant part.
        first = whole[..., :1]
        means = groups.means(whole - first, weights)
        return means + first if variable.part == "between" else whole - first - means

    def _number_variables(self, known: Mapping[str, NDArray[Any]]) -> structure.Columns:
        """Decide which parts of each column are variables, and add them to `variables`."""
        roles = self.roles
        exposure, responses = self._coded(roles.x), [Variable(name) for name in roles.responses]
        moderators = {name: self._coded(name) for name in roles.moderators}
        covariates = {name: self._coded(name) for name in roles.covariates}
        mediators, means, within = responses[:-1], [], {}
        if self.layout is Layout.PAIRS:
            self._check_level(roles.covariates, known, True, "so it cancels from the differences. Leave it out")
            exposure, means = self.variables[:1], _as("average", mediators)
            responses, mediators = _as("difference", responses), _as("difference", mediators)
            covariates = {name: _as("difference", own) for name, own in covariates.items()}
        elif self.layout is Layout.LATENT:
            self._check_level(
                roles.moderators, known, False, "but it must be measured on the groups, like the exposure"
            )
            self._check_level(roles.group_level, known, False, "although group_level names it")
            split = {name: self._split(own, known) for name, own in covariates.items()}
            covariates, within = ({name: _only(part, own) for name, own in split.items()} for part in _PARTS)
        elif self.layout is Layout.SLOPES and roles.separate:
            covariates = {name: self._split(own, known) for name, own in covariates.items()}
            covariates = {roles.x: _only("between", self._split(exposure, known)), **covariates}
            means = _only("between", self._split(mediators, known))
            exposure, mediators = _as("within", exposure), _as("within", mediators)

        def number(variables: list[Variable]) -> list[int]:
            self.variables += [variable for variable in variables if variable not in self.variables]
            return [self.variables.index(variable) for variable in variables]

        x, w = number(exposure), {name: number(own) for name, own in moderators.items()}
        lists = [number(own) for own in (responses, mediators, means)]
        tables = [{name: number(own) for name, own in table.items()} for table in (covariates, within)]
        may_lack_half = self.layout is Layout.PAIRS and roles.missing == "fiml"
        parts = [number(_as(part, responses)) for part in ("difference", "average", "slope") if may_lack_half]
        halves = tuple(zip(*parts, strict=True))
        return structure.Columns(len(self.variables), x, lists[0], lists[1], lists[2], w, tables[0], tables[1], halves)

    def _check_level(self, names: Collection[str], known: Mapping[str, Any], within: bool, remark: str) -> None:
        for name in names:
            if self.groups is not None and name in known and self.groups.vary(known[name]) != within:
                fact = "is constant within every" if within else "varies within a"
                raise DataError(f"'{name}' {fact} '{self.roles.group}', {remark}.")

    def _varying(self, known: Mapping[str, NDArray[Any]]) -> list[int]:
        """The responses that vary within groups."""
        roles, groups = self.roles, self.groups
        assert groups is not None
        found = [
            groups.vary(known[name]) if name in known else name not in roles.group_level for name in roles.responses
        ]
        if not any(found):
            raise DataError(f"No response varies within '{roles.group}'. Analyse one row for each, without group=.")
        return np.flatnonzero(found).tolist()

    def _with_gaps(self, predictors: Collection[str]) -> System:
        if self.columns.halves:
            return structure.with_lost_conditions(self.system, self.columns)
        names = {*predictors, *self.roles.responses}
        return structure.with_gaps(
            self.system, [own for own, v in enumerate(self.variables) if own and v.column in names]
        )

    def _coded(self, name: str) -> list[Variable]:
        if name not in self.levels:
            return [Variable(name)]
        return [Variable(name, level) for level in range(1, len(self.levels[name]))]

    def _name(self, variable: Variable) -> str:
        name = variable.column
        name += "" if variable.level is None else f"[T.{self.levels[name][variable.level]}]"
        split = variable.part == "between" and variable._replace(part="within") in self.variables
        return f"mean({name})" if split or variable.part == "average" else name

    def _split(self, variables: list[Variable], known: Mapping[str, NDArray[Any]]) -> list[Variable]:
        """The parts within and between groups that vary. Both do in a column that is not yet known."""
        assert self.groups is not None
        parts = []
        for variable in variables:
            within, between = variable._replace(part="within"), variable._replace(part="between")
            if variable.column not in known:
                parts += [within, between]
                continue
            inner, outer = (self._compute(part, known, None, None).std() for part in (within, between))
            has_between = outer > CENTRED * inner * np.sqrt(self.groups.count / len(self.groups.codes))
            parts += [within] * (not has_between or bool(inner > 1e-9 * outer)) + [between] * bool(has_between)
        return parts

    def _check_size(self, rows: int) -> None:
        sizes = {name: len(self.levels[name]) - 1 if name in self.levels else 1 for name in self.roles.predictors}
        x, m = sizes[self.roles.x], len(self.roles.m)
        width = sum(sizes.values()) + m + (x + m) * sum(sizes[name] for name in self.roles.moderators)
        width += x * m * self.roles.interaction
        if width > MOST_COLUMNS or width * rows > MOST_CELLS:
            widest = max(sizes, key=lambda name: sizes[name])
            cause = f" Column '{widest}' has {sizes[widest] + 1:,} levels." if sizes[widest] > 1 else ""
            raise SizeLimitError(
                f"The model has about {width:,} columns for {rows:,} rows, past the limit of {MOST_COLUMNS} columns "
                f"or {MOST_CELLS:,} cells.{cause}"
            )


def _levels(column: pd.Series) -> pd.Index:
    levels = factor(column.dropna() if column.hasnans else column).levels
    if len(levels) < 2:
        raise DataError(f"Column '{column.name}' is constant: it has the single level {listed(levels)}.")
    return levels


def coded(values: AnyArray, level: int | None) -> AnyArray:
    """A column as it is, or the indicator of one of its levels. A gap stays one."""
    if level is None:
        return values
    return 1.0 * (values == level) if values.dtype.kind != "f" else (values == level) + 0 * values


def _as(part: str, variables: list[Variable]) -> list[Variable]:
    return [variable._replace(part=part) for variable in variables]


def _only(part: str, variables: list[Variable]) -> list[Variable]:
    return [variable for variable in variables if variable.part == part]
