"""What the models share whose mean is a regression on the terms of a formula."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data, as_frame
from jaxmix.errors import DataError, check_choice
from jaxmix.formula.functions import operands
from jaxmix.formula.parser import Expression, parse_formula
from jaxmix.formula.rewriting import updated
from jaxmix.formula.syntax import Node, parse
from jaxmix.inference.anova import TermHypotheses, term_hypotheses
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results import columnwise
from jaxmix.results.model import Model
from jaxmix.results.origin import Origin, snapshot
from jaxmix.results.regression_batch import RegressionBatch

_BY_ROW = ("weights", "offset")
_BY_COLUMN = ("contrasts", "known")


class RegressionModel(Model):
    """A model with a `formula` and `data`, whose batch is a `RegressionBatch`.

    It remembers its arguments, so that it can be built again with changes. A pickle keeps only the columns in use.
    """

    takes_labels = False
    """Whether a batch's responses may be text."""

    _arguments: dict[str, Any]
    __signature__: ClassVar[inspect.Signature]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model, arguments = super().__new__(cls), dict(zip(cls.__signature__.parameters, args, strict=False)) | kwargs
        model.__dict__["_arguments"] = snapshot(arguments)
        return model

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Without this, `inspect` and editors would show the arguments of `__new__`.
        own = inspect.signature(cls.__init__)
        cls.__signature__ = own.replace(parameters=list(own.parameters.values())[1:])

    def __getstate__(self) -> dict[str, Any]:
        arguments = self._on_own_rows(slice(None)) | {"data": None}
        return super().__getstate__() | {"_arguments": arguments, "origin": self.origin._replace(data=None, arrays={})}

    def twin(self, **arguments: Any) -> Self:
        """A copy without what was cached, which still has its data and whose updates get these `arguments`."""
        twin = object.__new__(type(self))
        twin.__dict__.update(super().__getstate__(), _arguments=self._arguments | arguments, origin=self.origin)
        return twin

    @cached_property
    def origin(self) -> Origin:
        """That of a model which was built directly. `rebuilt` hands it on."""
        arrays = {name: self._arguments[name] for name in _arrays_in(self._arguments)}
        return Origin(self._arguments["data"], arrays, self.rows.total)

    @property
    def adjusts_tests(self) -> bool:
        """Whether the tests correct the variances that maximum likelihood estimated."""
        return False

    @property
    def by_reml(self) -> Self | None:
        """This model, fitted by restricted maximum likelihood if it has one."""
        return None

    @property
    def formula_text(self) -> str:
        return self._arguments["formula"]

    @property
    def contrasts(self) -> Any:
        return self._arguments.get("contrasts")

    def _on_own_rows(self, rows: Ints | slice) -> dict[str, Any]:
        """The arguments, with those that are arrays cut to some of the rows in use."""
        frame, arrays = self.rows.frame, _arrays_in(self._arguments)
        return self._arguments | {name: frame[f"({name})"].to_numpy()[rows] for name in arrays}

    def rebuilt(
        self,
        change: str | None = None,
        *,
        rows: Ints | slice = slice(None),
        columns: Mapping[str, ArrayLike] = {},
        **arguments: Any,
    ) -> Self:
        """This model with a `change` of formula and other arguments, on some of its `rows` and with more `columns`.

        Any other new column is taken from the `origin`, and so are all the rows for another response. With `data`,
        the new model has an origin of its own.
        """
        formula = arguments.pop("formula", None) or (
            updated(self.formula_text, change) if change else self.formula_text
        )
        before, named, own = _columns_in(self.formula_text), _columns_in(formula), self._arguments
        responses = [set(parse_formula(text).response_columns) for text in (self.formula_text, formula)]
        origin, kept = self.origin.narrowed(self.rows.kept[rows]), dict[str, Any]()
        for name in (name for name in _BY_COLUMN if isinstance(own.get(name), Mapping)):
            kept[name] = {key: value for key, value in own[name].items() if key in named or key not in before} or None
        for name in [] if "data" in arguments else _arrays_in(arguments):
            origin, arguments[name] = origin.with_array(name, arguments[name])
        starts_again = responses[0] - responses[1] and not columns and isinstance(rows, slice)
        if starts_again and "data" not in arguments and origin.data is not None:
            arguments |= {"data": origin.data} | {name: origin.arrays[name] for name in _arrays_in(own | arguments)}
        if "data" in arguments:
            whole = {name: origin.arrays.get(name, own[name]) for name in _arrays_in(own)}
            return type(self)(**own | whole | kept | arguments | {"formula": formula})
        group = arguments.get("group")
        values = [*arguments.values(), *(group if isinstance(group, list | tuple) else ())]
        texts = [value for value in values if isinstance(value, str)]
        perhaps = [name for text in texts for name in (_columns_in(text) if set(text) & set("~|") else [text])]
        frame = self.rows.frame.assign(**columns).iloc[rows]
        needed = [name for name in named if name not in before and name not in frame]
        frame = frame.assign(**origin.columns(needed, [name for name in [*named, *perhaps] if name not in frame]))
        data = self._data_for(frame, rows)
        model = type(self)(**self._on_own_rows(rows) | kept | arguments | {"formula": formula, "data": data})
        model.__dict__["origin"] = origin if len(data) == len(frame) else self.origin
        return model

    def _data_for(self, frame: pd.DataFrame, rows: Ints | slice) -> pd.DataFrame:
        """The data of a model that is to use `frame`, which holds some of this one's `rows`."""
        return frame

    def without_response(self) -> Self:
        """This model with the rows that it dropped only for lack of a response."""
        name, origin = _columns_in(self.formula_text)[0], self.origin
        if name not in self.rows.incomplete_columns and (origin.data is None or origin.total == self.rows.total):
            return self
        if origin.data is None:
            raise DataError(f"This model was saved without the rows that lack '{name}'. Build it again.")
        return self.rebuilt(data=as_frame(origin.data).drop(columns=name, errors="ignore"))

    def fit_each(self, responses: Data) -> RegressionBatch:
        """Fit each column of a frame that has the data's rows. A missing value takes that row from that fit alone.

        The datasets take the columns' names, and `batch[name]` is a column's full fit.
        """
        return columnwise.fit_each(self, responses)

    def scan(
        self, predictors: Data, y: ArrayLike | None = None, *, adjust: str | None = "fdr", level: float = 0.95
    ) -> pd.DataFrame:
        """Add each column of a frame in turn to the fixed part, fit the whole model again, and test that predictor."""
        return columnwise.scan(self, predictors, y, adjust, level)

    @property
    @abstractmethod
    def fixed_effects(self) -> FixedEffects: ...

    @property
    @abstractmethod
    def offsets(self) -> tuple[Expression, ...]:
        """Those of the formula."""

    def on_coefficients(self, rows: Floats) -> Floats:
        """A hypothesis on the columns of `fixed_effects`, as weights on the coefficients."""
        return rows

    @cached_property
    def _hypotheses(self) -> dict[bool, TermHypotheses]:
        return {}

    def hypotheses(self, type: int | str = 3) -> TermHypotheses:
        """What a type II or III test of each term sets to zero."""
        check_choice("type", type, [2, 3, "II", "III"])
        if (third := type in (3, "III")) not in self._hypotheses:
            rows, notes = term_hypotheses(self.fixed_effects, third)
            self._hypotheses[third] = TermHypotheses({term: self.on_coefficients(r) for term, r in rows.items()}, notes)
        return self._hypotheses[third]


def _arrays_in(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that are given as an array with an entry for each row, and not as a column's name."""
    return [name for name in _BY_ROW if not isinstance(arguments.get(name), str | None)]


def _columns_in(formula: str) -> list[str]:
    def columns(node: Node) -> list[str]:
        return [node.text] if node.kind == "column" else [name for part in operands(node) for name in columns(part)]

    return columns(parse(formula))
