"""The questions that can be put to the fit of any regression: contrasts, tests of terms, marginal means and slopes."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.errors import DataError, ModelError, check_choice, listed, silenced
from jaxmix.formula.syntax import parse
from jaxmix.formula.terms import parse_terms
from jaxmix.inference.likelihood_ratio import likelihood_ratio
from jaxmix.inference.uncertainty import JointTest, Uncertainty
from jaxmix.inference.wald import check_level
from jaxmix.numerics.arrays import Floats
from jaxmix.results.coefficient_ratio import CoefficientRatio
from jaxmix.results.comparison import comparable_fits
from jaxmix.results.fit import Fit
from jaxmix.results.noted import NotedTable, at_level
from jaxmix.results.reported import Block, Effect, Grid, Observed, Reported
from jaxmix.results.response import Pairing

if TYPE_CHECKING:
    from jaxmix.inference.back_transform import Inverse
    from jaxmix.inference.fixed_effects import FixedEffects
    from jaxmix.inference.means import Cells, Link, Means
    from jaxmix.inference.reference_grid import ReferenceGrid
    from jaxmix.results.means import MarginalMeans

Names = str | Sequence[str]


class RegressionFit(Fit):
    """The fit of a `RegressionModel`. The `options` of every method go to the family's `uncertainty`.

    A family with a link overrides `inverse_link` and `_link`.
    """

    model: Any
    _default_df = ""

    @abstractmethod
    def uncertainty(self) -> Uncertainty:
        """What the tests of the coefficients rest on."""

    def inverse_link(self, linear: Floats) -> tuple[Floats, Floats]:
        """The mean response at values of the linear predictor, and its derivative."""
        return linear, np.ones_like(linear)

    def ratios(self, *, level: float = 0.95, **options: Any) -> pd.DataFrame:
        """exp(coefficient) with its interval: odds ratios for logit, rate ratios for log, hazard ratios for cloglog."""
        if (name := self._link.ratio) is None:
            raise ModelError("Under this model's link, the coefficients are not the logarithms of ratios.")
        table = self.table(level=level, **options)
        with np.errstate(over="ignore"):
            ratios = np.exp(table[["estimate", "lower", "upper"]]).assign(p=table["p"])
        return at_level(ratios.rename_axis(columns=name), level)

    def contrast(
        self,
        weights: Any,
        value: Any = 0.0,
        *,
        alternative: str | None = None,
        margin: Any = None,
        adjust: str | None = None,
        level: float = 0.95,
        **options: Any,
    ) -> pd.DataFrame:
        """Estimate and test weighted sums of the coefficients, minus `value`.

        A contrast is a dict from names to weights, or a row of numbers. Give several as a list or a dict by label.
        `alternative` and `margin` make the tests one-sided or of equivalence. `adjust` adds `p_adjusted`, and makes
        the intervals hold together.
        """
        from jaxmix.inference.alternatives import Alternative
        from jaxmix.inference.contrasts import each_contrast, read_contrasts

        contrasts = read_contrasts(self._names, weights, self.model.fixed_effects.aliased)
        claim = Alternative.read(alternative, None, margin)
        table = each_contrast(self.uncertainty(**options), *contrasts, value, claim, adjust, level)
        return at_level(table, claim.coverage(level))

    def joint_test(self, weights: Any, value: Any = 0.0, **options: Any) -> pd.Series:
        """The F test that several contrasts, or coefficients by name, all equal `value`."""
        from jaxmix.inference.contrasts import independent_rows, read_contrasts

        rows, values = independent_rows(
            read_contrasts(self._names, weights, self.model.fixed_effects.aliased)[1], value
        )
        return pd.Series(self.uncertainty(**options).joint(rows, -values)._asdict())

    def anova(
        self, type: int | str = 3, *, by: Names = (), at: Mapping[str, Any] | None = None, **options: Any
    ) -> pd.DataFrame:
        """A type II or III F test of each fixed term, whatever the coding of its factors.

        With `by`, the other terms are tested at each of its levels. `at` then sets the values of any variable.
        """
        return self._anova(type, by, at, self.uncertainty(**options).joint)

    def _anova(self, kind: int | str, by: Names, at: Any, test: Callable[[Floats], JointTest]) -> pd.DataFrame:
        from jaxmix.inference.anova import anova
        from jaxmix.inference.simple_effects import simple_effects

        if not by and not at:
            terms = self.model.hypotheses(kind)
            return NotedTable.of(anova(terms.rows, terms.notes, test))
        if not by or kind not in (3, "III"):
            raise ModelError("at= needs by=, and the tests at each level of by= are of type III.")
        rows, names, notes = simple_effects(self.model.fixed_effects, by, at or {})
        table = anova({label: self.model.on_coefficients(own) for label, own in rows.items()}, notes, test)
        table.index.names = [*names, "term"]
        return NotedTable.of(table)

    def update(self, formula: str | None = None, **arguments: Any) -> Self:
        """Fit again with another formula, in which a dot stands for what it had, or with other arguments.

        Without `data`, the fit keeps its own rows, less those that lack a value in a new column. Another response
        starts from all the rows again.
        """
        model = self.model.rebuilt(formula, **arguments)
        responses = {str(parse(own.formula_text).parts[0]) for own in (self.model, model)}
        if "data" in arguments or len(responses) > 1 or self._is_own_response:
            return model.fit()
        is_cut = model.rows.total == self.nobs
        return model.fit(self.response[model.rows.kept if is_cut else np.isin(self.model.rows.kept, model.rows.kept)])

    @property
    def _is_own_response(self) -> bool:
        """Whether the data's response was fitted, and not one that was given to `fit`."""
        with suppress(DataError):
            return np.array_equal(self.model.response, self.response)
        return False

    def drop1(self, method: str = "auto") -> pd.DataFrame:
        """The test by `jaxmix.lrt` of each fixed term that no other contains. `method` may be "chi2"."""
        check_choice("method", method, ["auto", "chi2"])
        was_reml = bool(getattr(self, "reml", False))
        terms = [term for term in parse_terms(self.model.fixed_effects.design.expression.text) if term]
        factors = {":".join(map(str, term)): set(map(str, term)) for term in terms}
        with silenced():
            fits: dict[str, Any] = {"(none)": self.update(reml=False) if was_reml else self}
            for term, own in factors.items():
                if not any(own < other for other in factors.values()):
                    fits[term] = fits["(none)"].update(f". ~ . - {term}")
            aligned, refitted = comparable_fits(list(fits.values()), [np.arange(self.nobs)] * len(fits))
            fits = dict(zip(fits, aligned, strict=True))
        table = pd.DataFrame(
            {name: [getattr(fit, name) for fit in fits.values()] for name in ("npar", "loglik", "aic")}
        )
        df, converged = table["npar"][0] - table.pop("npar"), np.array([fit.converged for fit in fits.values()])
        statistic = np.where(
            (df > 0) & converged & converged[0], likelihood_ratio(table["loglik"], table["loglik"][0]), np.nan
        )
        p, whole, pairing = np.array(special.chdtrc(df, statistic)), fits["(none)"], Pairing(np.arange(self.nobs))
        for index, fit in enumerate(fits.values()):
            is_tested = method == "auto" and not np.isnan(p[index])
            if is_tested and (ratio := CoefficientRatio.between(whole.model, fit.model, pairing, df[index])):
                p[index] = ratio.of_fit(whole, self if was_reml else None).p(statistic[index])
        table = table.assign(df=df, statistic=statistic, p=p)
        table.index = pd.Index(list(fits), name="dropped")
        failed = [name for name, fit in fits.items() if not fit.converged]
        table.attrs["notes"] = [
            *["The models were refitted by ML."] * was_reml,
            *refitted,
            *[f"The fit without {listed(failed)} did not converge, so it gives no test."] * bool(failed),
        ]
        return NotedTable.of(table)

    def emmeans(
        self,
        factor: Names,
        *,
        by: Names = (),
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        offset: float | None = None,
        scale: str = "link",
        average: bool = False,
        level: float = 0.95,
        **options: Any,
    ) -> "MarginalMeans":
        """The mean at each level of `factor`, averaged over the other factors, with covariates at their means.

        `.contrast` of the result compares the levels, within each level of `by`. `at` sets the values of any variable.
        `weights` is "equal" or "proportional". `offset` replaces the mean of the model's own. `scale="response"`
        carries the means back through the link, or through the transformation of the response. `average` integrates
        a generalized model's random effects out.
        """
        from jaxmix.results.means import MarginalMeans

        check_choice("scale", scale, ["link", "response"])
        grid = self._grid(factor, by, at, weights)
        means, notes = self._means_on(grid, offset, average, options)
        notes = [*notes, *self._scale_of_means(scale)[1]]
        return MarginalMeans.of(means, scale == "response", level, notes, self._label_on(scale))

    def emtrends(
        self,
        factor: Names = (),
        *,
        var: str,
        by: Names = (),
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        scale: str = "link",
        average: bool = False,
        level: float = 0.95,
        **options: Any,
    ) -> "MarginalMeans":
        """The slope of `emmeans` in the numeric variable `var`, at its mean or at its values in `at`."""
        from jaxmix.inference.means import slopes
        from jaxmix.inference.reference_grid import slope_step
        from jaxmix.results.means import MarginalMeans

        check_choice("scale", scale, ["link", "response"])
        check_level(level)
        mean, step, length, extent = slope_step(self._variables, var)
        at = {var: mean, **(at or {})} if isinstance(at, Mapping | None) else at
        grid = self._grid(factor or var, by, at, weights)
        links = [self._means_on(grid.moved(var, own), None, average, options)[0] for own in (step, -step)]
        ahead, behind = (means.on_scale(scale)[0] for means in links)
        is_linear = links[0].is_linear and np.array_equal(ahead.linear.gradient, links[0].linear.gradient)
        unit = " for each day" * isinstance(step, pd.Timedelta)
        notes = [f"Slopes in '{var}'{unit}, on the {scale} scale.", *grid.notes()]
        found = slopes(ahead, behind, 2 * length, extent, is_linear)
        return MarginalMeans.of(found, False, level, notes, f"Slope in {var}")

    def _blocks(self, level: float, options: Mapping[str, Any]) -> list[Block]:
        return [Block("Coefficients", self.table(level=level, **options), self._link.ratio)]

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        reported = super()._reported(level, options)
        is_robust = options.get("cluster") is not None or bool(options.get("robust"))
        tests = reported.blocks[0].name_tests(options.get("df") or self._default_df, is_robust, self.se)
        return reported._replace(notes=[tests])

    @property
    def _predictors(self) -> Mapping[str, Sequence[Any] | None]:
        from jaxmix.inference.reference_grid import levels_of

        fixed = self._variables
        return {name: levels_of(fixed, name) for name in fixed.design.variables}

    def _effect(
        self, grid: Grid, at: Grid, level: float, scale: str = "response", weights: str = "proportional", **options: Any
    ) -> Effect:
        """The marginal means of the grid. Weights in proportion to the data's rows keep them among the data."""
        if not grid:
            raise ModelError("The model has no predictors, and so no effect plot.")
        means = self.emmeans(list(grid), at={**grid, **at}, weights=weights, scale=scale, level=level, **options)
        return Effect(means.means, self._label_on(scale), self._observed(scale), means.conditions)

    def _observed(self, scale: str) -> Observed | None:
        """The responses on a scale, if they have a place on it."""
        return None if scale == "link" else Observed.of(self.model.response_form, self.response)

    @property
    def _response_name(self) -> str:
        return str(parse(self.model.formula_text).parts[0]).replace("`", "")

    def _label_on(self, scale: str) -> str:
        """What the means on a scale are means of."""
        form, name = self.model.response_form, self._response_name
        if scale == "link":
            return f"{name}, on the link scale"
        return name if form.trials is None and not form.categories else f"Probability of {name}"

    @property
    def _variables(self) -> "FixedEffects":
        """The terms whose variables a grid of means has."""
        return self.model.fixed_effects

    def _grid(self, factor: Names, by: Names, at: Any, weights: str) -> "ReferenceGrid":
        from jaxmix.inference.reference_grid import ReferenceGrid

        check_choice("weights", weights, ["equal", "proportional"])
        model, at, counted = self.model, {} if at is None else at, weights == "proportional"
        return ReferenceGrid(self._variables, model.offsets, self._offset_column, factor, by, at, counted)

    def _means_on(
        self, grid: "ReferenceGrid", offset: float | None, average: bool, options: Mapping[str, Any]
    ) -> tuple["Means", list[str]]:
        """`average` matters only where a link bends the random effects."""
        from jaxmix.inference.means import Cells

        cells, notes = Cells.of(self.model.fixed_effects, grid, offset)
        return self._means(cells, options), notes

    def _means(self, cells: "Cells", options: Mapping[str, Any]) -> "Means":
        from jaxmix.inference.means import Linearized, Means

        linear = Linearized(cells.x @ self._coef + cells.offset, cells.x, cells.gap)
        return Means(self.uncertainty(**options), cells.index, cells.by, linear, self._link)

    @property
    def _offset_column(self) -> str | None:
        """The column of the model's rows that holds an offset given beside the formula."""
        return None

    @property
    def _link(self) -> "Link":
        from jaxmix.inference.means import Link

        return Link(partial(_inverse, self))

    def _scale_of_means(self, scale: str) -> tuple["Inverse", list[str]]:
        """What carries the linear predictor to the response, and a note on the scales if they differ."""
        return self.inverse_link, [f"The means are on the {scale} scale, and the differences are on the link scale."]


def _inverse(fit: RegressionFit) -> "Inverse":
    return fit._scale_of_means("response")[0]
