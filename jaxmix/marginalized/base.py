"""What a fit needs to know of its marginalized model."""

from abc import abstractmethod
from functools import cached_property

from jaxmix.data.conditioning import orthonormalize
from jaxmix.data.params import Params
from jaxmix.formula.parser import Expression, Formula
from jaxmix.inference.contrasts import independent_rows
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.marginalized.design.dependence import Dependence
from jaxmix.marginalized.design.panel import Panel
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.terms import Terms
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.numerics.arrays import Floats
from jaxmix.results.regression_model import RegressionModel


class PanelModel(RegressionModel):
    formula: Formula
    family: str
    group: str
    dependence: Dependence
    nonproportional: str | None
    panel: Panel
    terms: Terms

    @property
    @abstractmethod
    def parameters(self) -> Parameters: ...

    @property
    @abstractmethod
    def integrator(self) -> Integrator: ...

    @property
    def response_name(self) -> str:
        (expression,) = self.formula.response
        return expression.variables[0] if expression.is_column else str(expression)

    @cached_property
    def fixed_effects(self) -> FixedEffects:
        mean, frame = self.terms.regressions["mean"], self.rows.frame
        basis = orthonormalize(mean.raw(frame))._replace(kept=mean.kept)
        return FixedEffects(mean.design, frame, basis, adds_intercept=mean.adds_constant)

    @property
    def offsets(self) -> tuple[Expression, ...]:
        return self.formula.offsets

    def on_coefficients(self, rows: Floats) -> Floats:
        marginal = self.parameters.marginal
        # No term's hypothesis involves the intercept, which an ordinal model has among its cut-points.
        each = marginal.each_logit(rows)[:, : len(marginal.names)]
        if self.family != "ordinal":
            return each
        return independent_rows(each)[0] if marginal.is_partial and len(rows) else each[: len(rows)]

    @abstractmethod
    def delta(self, params: Params) -> Floats:
        """The conditional intercepts Δ."""
