"""The grid of a study: its points, and the places where `$name` stands for a point's value."""

import inspect
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, SizeLimitError, suggestion
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import parse_formula
from jaxmix.studies import keys
from jaxmix.studies.description import OPAQUE, by_name, describe

MOST_SCENARIOS = 100_000

Point = dict[str, Any]

_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


class Grid:
    """All combinations of the axes' values, the last axis changing fastest, with the derived values beside them.

    An axis is a list of values, or a list of tables that each set several variables at once.
    """

    def __init__(self, axes: Any, derived: Any, reserved: Collection[str]) -> None:
        entries = {name: _axis(name, values) for name, values in keys.table(axes, "grid").items()}
        count = math.prod(map(len, entries.values()))
        if count > MOST_SCENARIOS:
            raise SizeLimitError(f"grid has {count:,} scenarios, past the limit of {MOST_SCENARIOS:,}.")
        self.axes = {name: list(values[0]) for name, values in entries.items()}
        self.stated = [name for names in self.axes.values() for name in names]
        self.names = [*self.stated, *keys.table(derived, "derived")]
        for name in self.names:
            key = f"{'derived' if name in derived else 'grid'}.{name}"
            if name in reserved or self.names.count(name) > 1 or not name.isidentifier():
                raise ModelError(f"{key} needs another name: one word that no other variable or result column has.")
        self.points = [
            {name: value for entry in combination for name, value in entry.items()}
            for combination in itertools.product(*entries.values())
        ]
        self._objects: dict[int, dict[str, Any]] = {}
        describe(list(entries.values()), opaque=self._numbered)
        self._sources = {name: self._derive(name, expression) for name, expression in derived.items()}

    def _numbered(self, value: Any) -> dict[str, Any]:
        """Describe a Python object on the grid by its name, and by its place among those of the same name."""
        if id(value) not in self._objects:
            twins = sum(known[OPAQUE] == by_name(value)[OPAQUE] for known in self._objects.values())
            self._objects[id(value)] = by_name(value) | ({"number": twins + 1} if twins else {})
        return self._objects[id(value)]

    def signature(self, point: Point, names: Collection[str]) -> str:
        """Text that two points share exactly when they agree on the named variables."""
        return json.dumps({name: describe(point[name], True, self._numbered) for name in names}, sort_keys=True)

    def labels(self, point: Point) -> dict[str, Any]:
        """A point's values as cells of a table."""
        return {name: label(value, self._numbered) for name, value in point.items()}

    def _derive(self, name: str, expression: Any) -> tuple[str, ...]:
        """Add a variable to every point, and return those that it is computed from."""
        code = _REFERENCE.sub(r"\1\2", keys.text(expression, f"derived.{name}"))
        with keys.at_key(f"derived.{name}"):
            formula = parse_formula(f"~ offset({code})", response=False)
            if len(formula.offsets) != 1 or formula.random or not formula.offsets[0].variables:
                raise ModelError("Write one expression in the grid's variables, such as '2 * effect'.")
            sources = formula.offsets[0].variables
            for source in sources:
                keys.choice(source, "A variable", list(self.points[0]))
            columns = {source: [keys.number(point[source], source) for point in self.points] for source in sources}
            values = evaluate(formula.offsets[0], pd.DataFrame(columns))
        # Twelve digits turn 0.1 * 3 into the 0.3 that a reader would look for.
        rounded = [float(f"{value:.12g}") for value in values]
        is_whole = all(isinstance(self.points[0][source], int) for source in sources) and not np.any(np.mod(rounded, 1))
        for point, value in zip(self.points, rounded, strict=True):
            point[name] = int(value) if is_whole else value
        return sources

    def variables_in(self, value: Any, key: str) -> set[str]:
        """The variables that a part of the specification refers to."""
        if isinstance(value, Mapping):
            return set().union(*(self.variables_in(item, f"{key}.{name}") for name, item in value.items()))
        if isinstance(value, list | tuple):
            return set().union(*(self.variables_in(item, key) for item in value))
        if not isinstance(value, str):
            return set()
        found = {bare or braced for bare, braced in _REFERENCE.findall(value)}
        if _REFERENCE.fullmatch(value) and not found <= set(self.names):
            hint = suggestion(value[1:], self.names) if self.names else "List its values under grid."
            raise ModelError(f"{key} refers to '{value}', which is not in the grid. {hint}")
        if key.startswith("params.") and found & set(self.names) and not _REFERENCE.fullmatch(value):
            raise ModelError(f"{key} cannot compute '{value}'. Give that a name under derived, and refer to the name.")
        return found & set(self.names)

    def references(self, function: Callable[..., Any], key: str, skip: int = 0) -> dict[str, str]:
        """Refer to each variable that a user's function takes as an argument, after its first `skip` arguments."""
        wanted = {}
        for parameter in list(inspect.signature(function).parameters.values())[skip:]:
            if parameter.kind == parameter.VAR_KEYWORD:
                return {name: f"${name}" for name in self.names}
            if parameter.name in self.names or parameter.default is parameter.empty:
                name = keys.choice(parameter.name, f"An argument of {key} names a grid variable, and", self.names)
                wanted[name] = f"${name}"
        return wanted

    def check_used(self, used: set[str]) -> None:
        """Refuse an axis that changes nothing, which is a slip that would go unseen in the results."""
        used = set(used)
        for name in reversed(self._sources):
            used.update(self._sources[name] if name in used else ())
        for axis, names in self.axes.items():
            if not used.intersection(names):
                raise ModelError(f'grid.{axis} is used nowhere. Write "${names[0]}" where its values belong.')


def _axis(name: str, values: Any) -> list[Point]:
    entries = keys.as_list(values)
    if not entries:
        raise ModelError(f"grid.{name} must list one or more values.")
    if not all(isinstance(entry, Mapping) and entry for entry in entries):
        return [{name: entry} for entry in entries]
    return [keys.table(entry, f"grid.{name}[{index}]", list(entries[0]), ()) for index, entry in enumerate(entries)]


def substitute(value: Any, point: Point) -> Any:
    """Replace each "$name" by the point's value. Inside longer text, such as a formula, the value is written out."""
    if isinstance(value, Mapping):
        return {name: substitute(item, point) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [substitute(item, point) for item in value]
    if not isinstance(value, str):
        return value
    if alone := _REFERENCE.fullmatch(value):
        return point[alone[1] or alone[2]]
    return _REFERENCE.sub(lambda match: str(point.get(match[1] or match[2], match[0])), value)


def label(value: Any, opaque: Callable[[Any], Any] = by_name) -> Any:
    """A grid value as one cell of a table."""
    return (
        value
        if isinstance(value, str | int | float)
        else json.dumps(describe(value, False, opaque), ensure_ascii=False)
    )
