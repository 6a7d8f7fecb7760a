"""A regression as the marginaleffects package sees it."""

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
if int(pl.__version__.split(".")[0]) < 2:
    # On Python 3.15, the methods of its Series return None.
    raise MissingExtraError(
        f"to_marginaleffects needs polars 2 or later, and this is {pl.__version__}. "
        f"Install it with: {install_command('polars', 'marginaleffects')}"
    )
classes: Any = import_extra("marginaleffects.classes", "marginaleffects")


def _categories(namespace: Any) -> Any:
    column = pl.Series._from_pyseries(namespace._s)
    return column.dtype.categories if column.dtype == pl.Enum else column.drop_nulls().unique().cast(pl.String).sort()


# marginaleffects 0.6 calls this method on every factor, and polars 2 has removed it.
pl.series.categorical.CatNameSpace.get_categories = _categories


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
        vault.variables_type = {name: _kind(column, name in labels) for name, column in data.items()}
        super().__init__(None, vault)

    def validation(self) -> None:
        """The fit has checked its data. The package's own look at their types fails on polars 2."""
        self.coef, self.formula, self.response_name = self.vault.coef, self.vault.formula, self.find_response()

    def _column(self, column: pd.Series, is_label: bool) -> Any:
        """The package casts new data to these types. An Enum takes only text, and a number would take a date for its
        microseconds, so numbers and dates keep their own types."""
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
        return pl.Series(names, dtype=pl.Enum(names)).gather(codes)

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


def _kind(column: pd.Series, is_label: bool) -> str:
    if column.dtype.kind == "b":
        return "boolean"
    if is_label or not is_numeric(column) or column.dtype.kind in "Mm":
        return "character"
    return "binary" if column.isin([0, 1]).all() else "numeric"


def _relabelled(column: pd.Series, labels: dict[Any, Any]) -> pd.Index:
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return pd.Index([labels.get(value, value) for value in values])[codes]
