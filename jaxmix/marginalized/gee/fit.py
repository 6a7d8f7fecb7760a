"""The result of one fit by GEE."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxmix.data.frames import Data
from jaxmix.errors import ConvergenceWarning, ModelError, check_choice, listed, warn
from jaxmix.inference.means import Link
from jaxmix.inference.prediction import COLUMNS, rows_to_predict, through_link
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.marginalized.gee.base import EquationsModel
from jaxmix.marginalized.gee.comparison import compare_by_qic
from jaxmix.marginalized.gee.correlations import LARGEST, Independent
from jaxmix.marginalized.gee.equations import Datasets, Solution
from jaxmix.numerics.arrays import Floats
from jaxmix.results.comparison import Comparison
from jaxmix.results.model import NO_LIKELIHOOD
from jaxmix.results.regression_fit import RegressionFit
from jaxmix.results.reported import Reported
from jaxmix.results.summary import Summary


class GEEFit(RegressionFit):
    """Population-averaged coefficients, with the working correlation `alpha` and the `scale` of the variance.

    `se` and `vcov` are those of the plain sandwich, and `naive_se` trusts the working correlation. `uncertainty` says
    what the tests rest on. There is no likelihood, so `loglik`, `aic` and `bic` are NaN.
    """

    model: EquationsModel

    def __init__(self, model: EquationsModel, response: Floats, data: Datasets, solution: Solution) -> None:
        self._data, self._solution, to_coef = data, solution, model.to_coef
        self._linearized = model.equations.linearized(data, solution)
        self._sandwich, self._bread = (each[0] for each in self._linearized.covariances())
        self.alpha, self.scale = float(solution.alpha[0]), float(solution.scale[0])
        doubts = [] if solution.converged[0] else [_not_converged(model)]
        super().__init__(
            model,
            response,
            model.names,
            to_coef @ solution.theta[0],
            to_coef @ self._sandwich @ to_coef.T,
            loglik=np.nan,
            npar=len(model.names),
            converged=solution.converged[0],
            singular=solution.singular[0],
            notes=[*model.notes, *model.terms.notes, *[_held(self.alpha)] * bool(solution.singular[0]), *doubts],
        )
        for doubt in doubts:
            warn(doubt, ConvergenceWarning)

    @cached_property
    def _corrected(self) -> Uncertainty:
        return self._linearized.uncertainty(0, self._coef, self.model.to_coef)

    def uncertainty(self, df: str | None = None, robust: bool = True) -> Uncertainty:
        """By default the sandwich with its bias reduced, and Satterthwaite's degrees of freedom.

        `df="asymptotic"` takes the plain sandwich and the normal, as geepack does. `robust=False` takes `naive_se` and
        the normal. Every method that tests takes these two arguments and passes them here.
        """
        check_choice("df", "satterthwaite" if df is None else df, ["satterthwaite", "asymptotic"])
        if not robust and df == "satterthwaite":
            raise ModelError("Satterthwaite's degrees of freedom are those of the sandwich, so they need robust=True.")
        if robust and df != "asymptotic":
            return self._corrected
        return Uncertainty(self._coef, self._sandwich if robust else self._bread, self.model.to_coef)

    def table(self, df: str | None = None, *, level: float = 0.95, robust: bool = True) -> pd.DataFrame:
        """Each coefficient with its standard error, test and interval. `uncertainty` explains `df` and `robust`."""
        return self.uncertainty(df, robust).table(list(self._names), np.eye(len(self._coef)), level)

    @property
    def robust_se(self) -> pd.Series:
        """`se`, under the name that a marginalized fit gives its sandwich."""
        return self.se.rename("robust_se")

    @cached_property
    def naive_se(self) -> pd.Series:
        return pd.Series(self.uncertainty(robust=False).se(np.eye(len(self._coef))), self.coef.index, name="naive_se")

    @property
    def ngroups(self) -> dict[str, int]:
        return self.model.ngroups

    @property
    def params(self) -> dict[str, Any]:
        correlation = {} if self._correlation == Independent.name else {"alpha": self.alpha}
        return {"coef": self.coef.to_dict(), **correlation, "scale": self.scale}

    @property
    def _correlation(self) -> str:
        return self.model.equations.working.name

    @property
    def label(self) -> str:
        family, link = self.model.equations.moments
        return f"{self.model.formula.text}, GEE {family} ({link}), {self._correlation}"

    def inverse_link(self, linear: Floats) -> tuple[Floats, Floats]:
        link = self.model.equations.moments.link
        return link.mean(linear), link.slope(linear)

    @property
    def _link(self) -> Link:
        moments = self.model.equations.moments
        return super()._link._replace(ratio=moments.ratio, is_probability=moments.family == "binary")

    @cached_property
    def fitted(self) -> pd.Series:
        """The marginal means of the rows that were used."""
        means = self.model.equations.moments.mean(self._data.linear(self._solution.theta))[0]
        return pd.Series(means[self.model.panel.step_of_row], self.model.rows.frame.index, name="fitted")

    @cached_property
    def residuals(self) -> pd.Series:
        """Pearson residuals, whose mean square is `scale`."""
        variance = self.model.equations.moments.variance(self.fitted.to_numpy())
        return ((self.response - self.fitted) / np.sqrt(variance)).rename("residuals")

    @cached_property
    def quasi_loglik(self) -> float:
        """The quasi-likelihood of independent responses with a scale of one."""
        return self.model.equations.moments.quasi_loglik(self.response, self.fitted.to_numpy())

    @cached_property
    def cic(self) -> float:
        """The trace of the sandwich over the naive covariance of the fit under independence, which is QIC's penalty."""
        equations = self.model.equations._replace(working=Independent(self.model.panel))
        naive = equations.linearized(self._data, equations.solve(self._data)).covariances()[1][0]
        return float(np.trace(np.linalg.solve(naive, self._sandwich)))

    @property
    def qic(self) -> float:
        """Pan's criterion as geepack has it, with a scale of one in the quasi-likelihood."""
        return 2 * (self.cic - self.quasi_loglik)

    def compare_without_likelihood(self, fits: Sequence[Any], names: Sequence[str] | None) -> Comparison:
        return compare_by_qic(fits, names)

    def drop1(self, method: str = "auto") -> NoReturn:
        raise ModelError(NO_LIKELIHOOD)

    def predict(
        self, newdata: Data | None = None, *, interval: str | bool | None = None, level: float = 0.95, **options: Any
    ) -> pd.Series | pd.DataFrame:
        """The marginal mean of each row. A row with a missing covariate gives NaN.

        With `interval="confidence"`, or true, the columns are `estimate`, `se`, `lower` and `upper`.
        """
        if isinstance(interval, str):
            check_choice("interval", interval, ["confidence"])
        model, uncertainty = self.model, self.uncertainty(**options) if interval or options else None
        index, rows = rows_to_predict(model.rows.frame if newdata is None else newdata, model.formula.predictor_columns)
        values = np.full((len(index), len(COLUMNS)), np.nan)
        if rows is not None:
            x, estimable = model.fixed_effects.estimable(model.fixed_effects.design.matrix(rows.frame))
            linear = np.where(estimable, x @ self._coef + model.terms.offset(rows.frame), np.nan)
            if uncertainty is None:
                values[rows.kept, 0] = self.inverse_link(linear)[0]
            else:
                distinct, inverse = np.unique(x, axis=0, return_inverse=True)
                df = None if (each := uncertainty.df(distinct)) is None else each[inverse.ravel()]
                values[rows.kept] = through_link(linear, uncertainty.se(x), level, self.inverse_link, df)
        name = "probability" if model.family == "binary" else "mean"
        return pd.DataFrame(values, index, COLUMNS) if interval else pd.Series(values[:, 0], index, name=name)

    def _tests(self, df: str | None = None, robust: bool = True) -> str:
        if not robust:
            return "Wald z tests with standard errors that trust the working correlation"
        if self.uncertainty(df).is_asymptotic:
            return "Wald z tests with sandwich standard errors"
        return "t tests with bias-reduced sandwich standard errors and Satterthwaite's degrees of freedom"

    def _label_on(self, scale: str) -> str:
        categories = self.model.categories if scale == "response" else None
        return super()._label_on(scale) + (f" = {categories.labels[1]}" if categories else "")

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        reported = super()._reported(level, options)
        return reported._replace(summary=self.summary(**options), criteria={"QIC": self.qic}, notes=())

    def summary(self, df: str | None = None, *, robust: bool = True) -> Summary:
        """A report of the fit. `uncertainty` explains `df` and `robust`."""
        model, moments = self.model, self.model.equations.moments
        y = model.response_name
        mean = f"P({y} = {model.categories.labels[1]})" if model.categories else f"E({y})"
        steps = f" per step among the values of '{model.time}'" * (self._correlation == "ar1")
        facts = {
            "Formula": model.formula.text,
            "Model": f"{moments.link_name} {mean} = x'β".removeprefix("identity "),
            "Working correlation": self._correlation + f", alpha = {self.alpha:.4g}{steps}" * ("alpha" in self.params),
            "Scale": f"{self.scale:.4g}",
            "Rows": model.layout,
            "QIC": self.qic,
            "Tests": self._tests(df, robust),
        }
        tables = {"Marginal coefficients": (table := self.table(df, robust=robust))}
        if moments.ratio and (slopes := self.coef.index != "Intercept").any():
            ratios = self.ratios(df=df, robust=robust).drop(columns="p").rename_axis(columns=None)
            tables[f"{moments.ratio.capitalize()}s"] = ratios[slopes]
        untested = self.coef.index[table["p"].isna()]
        notes = [
            *self.notes,
            *[f"A sandwich cannot test {listed(untested)}: one subject alone determines a part."] * bool(len(untested)),
        ]
        return Summary.of(f"Generalized estimating equations, {model.family} response", facts, tables, notes)

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ["qic", "cic", "ngroups"]}
        return {**super().to_dict(), "naive_se": self.naive_se.to_dict(), "table": self.table().to_dict("index"), **own}


def _held(alpha: float) -> str:
    cause = (
        f"The working correlation reached the end of its range, and was held at {alpha:g}"
        if abs(alpha) >= LARGEST
        else "The estimated correlation is so negative that the subjects with most visits would outweigh the rest, so "
        "zero was used"
    )
    return f"The fit is singular. {cause}. The coefficients and their sandwich errors can be used."


def _not_converged(model: EquationsModel) -> str:
    family, link = model.equations.moments
    advice = (
        'For risk ratios, family="poisson" is safer.'
        if (family, link) == ("binary", "log")
        else "Try a simpler working correlation, another link or fewer terms."
    )
    return f"The fit did not converge, so its estimates may be wrong. {advice}"
