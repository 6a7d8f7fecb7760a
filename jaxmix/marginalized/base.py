"""What a fit needs to know of its marginalized model."""

from abc import abstractmethod

from jaxmix.data.params import Params
from jaxmix.formula.parser import Formula
from jaxmix.marginalized.design.dependence import Dependence
from jaxmix.marginalized.design.panel import Panel
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.terms import Terms
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.numerics.arrays import Floats
from jaxmix.results.model import Model


class PanelModel(Model):
    formula: Formula
    family: str
    group: str
    dependence: Dependence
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

    @abstractmethod
    def delta(self, params: Params) -> Floats:
        """The conditional intercepts Δ."""
