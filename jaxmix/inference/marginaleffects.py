"""A regression as the marginaleffects package sees it."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor, is_numeric, numeric
from jaxmix.data.frames import as_frame
from jaxmix.errors import DataError, MissingExtraError, ModelError, import_extra, install_command
from jaxmix.inference.back_transform import Inverse
from jaxmix.numerics.arrays import Floats

pl: Any = import_extra("polars", "marginaleffects")
if not (1, 43, 2) <= tuple(map(int, re.findall(r"\d+", pl.__version__)[:3])) < (2,):
    raise MissingExtraError(
        f"The marginaleffects package needs a polars from 1.43.2 to below 2, and this is {pl.__version__}. "
        f"Install one with: {install_command('polars', 'marginaleffects')}"
    )
classes: Any = import_extra("marginaleffects.classes", "marginaleffects")

# No likely code, dose, year or first identifier lies just above this.
_NUMBERS_BEFORE_LABELS = 7_654


class MarginalEffectsModel(classes.ModelAbstract):
    """Predictions on the response scale as a function of the coefficients.

    `data` has the response and then the variables, of which `labels` are factors or groups. `matrix` gives the rows
    of X for new data, with a last column for the part of the linear predictor that has no coefficient.
    """

    def __init__(
        self,
        data: pd.DataFrame,
        labels: Collection[str],
        coef: pd.Series,
        vcov: Floats,
        matrix: Callable[[pd.DataFrame], Floats],
        inverse_link: Inverse,
    ) -> None:
        self._matrix, self._inverse_link = matrix, inverse_link
        self._levels: dict[Any, dict[Any, Any]] = {}
        outcome, *names = data.columns
        self._dates = [name for name in names if data[name].dtype.kind in "Mm"]
        # The package reads the variables off a formula, and would misread the bars and functions of the real one.
        vault = classes.ModelVault(
            coef=coef.to_numpy().copy(),
            coefnames=np.array(coef.index),
            formula=f"`{outcome}` ~ {' + '.join(['1', *(f'`{name}`' for name in names)])}",
            modeldata=pl.DataFrame({name: self._column(column, name in labels) for name, column in data.items()}),
            package="jaxmix",
            vcov=vcov,
            # It cannot step along dates, so they are left out where it goes through all the variables.
            variable_names=[outcome, *(name for name in names if name in labels or name not in self._dates)],
        )
        super().__init__(None, vault)
        for name in names:
            if name in self._dates or (name in labels and data[name].dtype.kind != "b"):
                self.set_variable_type(name, "character")

    def _column(self, column: pd.Series, is_label: bool) -> Any:
        """The package casts new data to these types. An Enum would take a number for a position among its levels, and
        a number would take a date for its microseconds, so numbers and dates keep their own types. Text must be an
        Enum, so its first positions hold their own numbers."""
        if column.dtype.kind in "Mm":
            return pl.from_pandas(column.dt.as_unit("ns" if column.dt.unit == "ns" else "us"))
        if column.dtype.kind == "b":
            return column.to_numpy(bool)
        if is_numeric(column) and not is_label:
            return numeric(column)
        codes, levels = factor(column)
        if levels.dtype.kind in "Mm":
            return self._column(pd.Series(levels[codes]), True)
        names = [str(level) for level in levels]
        numbers = pd.to_numeric(pd.Series(names), errors="coerce")
        if numbers.notna().all() and numbers.is_unique:
            self._levels[column.name] = dict(zip(numbers, levels, strict=True))
            return numbers.to_numpy()[codes]
        unused = _NUMBERS_BEFORE_LABELS
        for number in numbers.dropna().sort_values():
            unused = int(number) + 1 if unused <= number < unused + len(names) else unused
        own = self._levels[column.name] = {f"(number {i})": str(i) for i in range(unused)}
        return pl.Series(names, dtype=pl.Enum([*own, *names])).gather(codes)

    def get_vcov(self, vcov: Any = True) -> Floats | None:
        if not isinstance(vcov, bool):
            raise ModelError(f"vcov={vcov!r} is not available. Use to_marginaleffects(cluster=...) for robust errors.")
        return self.vault.vcov if vcov else None

    def get_exog(self, newdata: Any) -> Floats:
        frame = as_frame(newdata)
        for name in frame.columns.intersection(self._dates):
            if ((days := np.abs(numeric(frame[name].dropna()))) < 1e-5).all() and days.any():
                raise DataError(f"Column '{name}' holds dates or durations in the model, but numbers in newdata.")
        known = {name: own for name, own in self._levels.items() if name in frame}
        labels = {name: _relabelled(frame[name], own) for name, own in known.items()}
        return self._matrix(frame.assign(**labels))

    def get_predict(self, params: Floats, newdata: Any) -> Any:
        exog = newdata if isinstance(newdata, np.ndarray) else self.get_exog(newdata)
        mean = self._inverse_link(exog @ np.append(params, 1.0))[0]
        return pl.DataFrame({"rowid": np.arange(len(mean), dtype=np.int32), "estimate": mean})


def _relabelled(column: pd.Series, labels: dict[Any, Any]) -> pd.Index:
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return pd.Index([labels.get(value, value) for value in values])[codes]
