"""A mixed model as the marginaleffects package sees it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor, is_numeric, numeric
from jaxmix.errors import ModelError, import_extra
from jaxmix.mixed.base.new_rows import Random, chosen_groupings, needed_columns, read_rows
from jaxmix.mixed.linear.inference.prediction import linear_prediction
from jaxmix.numerics.arrays import Floats

if TYPE_CHECKING:
    from jaxmix.mixed.base.fit import MixedFit

classes: Any = import_extra("marginaleffects.classes", "marginaleffects")
pl: Any = import_extra("polars", "marginaleffects")


class MarginalEffectsModel(classes.ModelAbstract):
    """Predictions on the response scale as a function of the coefficients, with any random effects held fixed."""

    def __init__(self, fit: "MixedFit", random: Random, vcov: Floats) -> None:
        design = fit.design
        self._used = chosen_groupings(design, random)
        groupings = [design.groupings[index] for index in self._used]
        recipes = [design.fixed, *(recipe for grouping in groupings for recipe in grouping.recipes)]
        labels = [name for grouping in groupings for name in grouping.columns]
        labels += [name for recipe in recipes for name in recipe.levels]
        frame = design.source.rows.frame
        columns = {
            name: _column(frame[name], name in labels) for name in needed_columns(design, self._used, self._used)
        }
        response = design.source.formula.response[0]
        outcome = response.variables[0] if response.is_column else str(response)
        # The package reads the variables off a formula, and would misread the bars and functions of the real one.
        vault = classes.ModelVault(
            coef=fit.coef.to_numpy().copy(),
            coefnames=np.array(design.names),
            formula=f"`{outcome}` ~ {' + '.join(['1', *(f'`{name}`' for name in columns)])}",
            modeldata=pl.DataFrame({outcome: np.reshape(fit.response, (fit.nobs, -1))[:, 0], **columns}),
            package="jaxmix",
            vcov=vcov,
            variable_names=[outcome, *columns],
        )
        super().__init__(fit, vault)

    def get_vcov(self, vcov: Any = True) -> Floats | None:
        if not isinstance(vcov, bool):
            raise ModelError(f"vcov={vcov!r} is not available. Use to_marginaleffects(cluster=...) for robust errors.")
        return self.vault.vcov if vcov else None

    def get_exog(self, newdata: Any) -> Floats:
        """The model matrix, with a last column for the part of the linear predictor that has no coefficient."""
        rows = read_rows(self.model.design, newdata, self._used)
        exog = np.full((len(rows.index), rows.x.shape[1] + 1), np.nan)
        exog[rows.kept] = np.column_stack([rows.x, linear_prediction(self.model, rows._replace(x=0 * rows.x))])
        return exog

    def get_predict(self, params: Floats, newdata: Any) -> Any:
        exog = newdata if isinstance(newdata, np.ndarray) else self.get_exog(newdata)
        mean = self.model.inverse_link(exog @ np.append(params, 1.0))[0]
        return pl.DataFrame({"rowid": np.arange(len(mean), dtype=np.int32), "estimate": mean})


def _column(column: pd.Series, is_label: bool) -> Any:
    if column.dtype.kind == "b":
        return column.to_numpy()
    if is_numeric(column) and not is_label:
        return numeric(column)
    codes, levels = factor(column)
    names = [str(level) for level in levels]
    return pl.Series(names, dtype=pl.Enum(names)).gather(codes)
