"""What a fit and a batch need to know of their GEE model."""

from jaxmix.data.categories import Categories
from jaxmix.marginalized.base import MarginalModel
from jaxmix.marginalized.gee.equations import Equations
from jaxmix.numerics.arrays import Floats


class EquationsModel(MarginalModel):
    has_likelihood = False
    equations: Equations
    categories: Categories | tuple[()]
    """Those of a binary response. Any other has none."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.terms.regressions["mean"].names

    @property
    def to_coef(self) -> Floats:
        """The coefficients are this times those of the conditioned columns."""
        return self.terms.regressions["mean"].transform
