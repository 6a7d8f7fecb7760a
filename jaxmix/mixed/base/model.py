"""What linear and generalized mixed models share: the design, and reading parameters and batches against it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.columns import finite
from jaxmix.data.params import Params, check_keys, named_values
from jaxmix.errors import DataError, ModelError, suggestion
from jaxmix.mixed.covariance.parameters import named_components, read_factor
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.inference import containment
from jaxmix.mixed.linear.engine import Datasets
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing


class MixedModel(Model):
    """A model whose linear predictor is offset + Xβ + Zb, with normal random effects b."""

    def __init__(self, formula: str, design: MixedDesign) -> None:
        self.formula, self.design, self.rows = formula, design, design.source.rows
        self.nesting = Nesting(design)

    @property
    def names(self) -> tuple[str, ...]:
        return self.design.names

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, MixedModel):
            raise ModelError("The models are of different kinds, so they are not nested. Use jaxmix.compare.")
        containment.check_contains(self.design, smaller.design, pairing)

    def _require_response(self) -> None:
        source = self.design.source
        if not source.has_response:
            name = next(name for name in source.formula.response_columns if name not in self.rows.frame)
            raise DataError(f"The data have no column '{name}'. {suggestion(name, source.columns)}")

    def _one_response(self, y: ArrayLike) -> Floats:
        response = self.rows.align(y, "y")
        if response.ndim != 1:
            raise DataError(f"y must have shape ({self.nobs},), not {response.shape}. For many datasets, use fit_many.")
        return finite(response.copy(), "y", self.rows.frame.index)

    def _datasets(self, Y: ArrayLike, covariates: Covariates | None, observed: ArrayLike | None) -> Datasets:
        responses = self.rows.align(Y, "Y", leading=1)
        if responses.ndim != 2:
            raise DataError(f"Y must have shape (datasets, {self.nobs}), not {responses.shape}.")
        varied, present = self._variation(len(responses), covariates, observed)
        for name, values in varied.items():
            if values.dtype.kind == "f" and not (known := np.isfinite(values)).all():
                # A gap in a predictor counts as one in the response: it flags its dataset, unless the row is absent.
                varied[name] = np.where(known, values, self.rows.frame[name].to_numpy())
                responses = np.where(known, responses, np.nan)
        return Datasets(responses, varied, present)

    def _variation(
        self, datasets: int, covariates: Covariates | None, observed: ArrayLike | None = None
    ) -> tuple[dict[str, NDArray[Any]], Bools | None]:
        varied, present = super()._variation(datasets, covariates, observed)
        formula = self.design.source.formula
        for name in varied:
            if name in formula.group_columns or name not in formula.predictor_columns:
                raise DataError(
                    f"covariates can vary only predictors, and not '{name}': the datasets of a batch share their "
                    "groups and weights. Build a model for each."
                )
        return varied, present

    def _read_effects(self, params: Params, others: Sequence[str]) -> tuple[Floats, Floats]:
        """Return the coefficients and a square root of the conditioned covariances. `others` are further keys."""
        check_keys(params, "params", [*others, *(["coef"] if self.names else [])], ["coef", "sd", "cov"])
        return named_values(params.get("coef", {}), self.names, "params['coef']"), read_factor(self.design, params)

    def _named_effects(self, coef: Floats, factor: Floats) -> dict[str, float]:
        values = {**dict(zip(self.names, coef, strict=True)), **named_components(self.design, factor)}
        return {name: float(value) for name, value in values.items()}
