"""The result of fitting a generalized mixed model to many datasets."""

from typing import Any

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.inference.small_sample import Adjustment
from jaxmix.mixed.base.batch import Chunks, MixedBatch
from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.design.joint import zero_groupings
from jaxmix.mixed.design.parameters import name_components, to_user_units
from jaxmix.mixed.generalized.estimator import Estimator
from jaxmix.mixed.generalized.integration.ladders import innermost_nodes
from jaxmix.mixed.generalized.integration.report import method_names
from jaxmix.mixed.generalized.readout import Estimates
from jaxmix.mixed.generalized.report import latent_variance
from jaxmix.mixed.generalized.small_sample import Adjuster
from jaxmix.mixed.generalized.values import Values, flat_names, labels, named_others
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.eigen import principal_axes
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Source

# Every stage passes over the rows of a whole chunk, which should therefore stay in the processor's cache.
_TILES_PER_CHUNK = 32


def _of_part(part: str) -> tuple[property, property]:
    """Its estimates and their standard errors."""
    return property(lambda batch: batch._part(part, False)), property(lambda batch: batch._part(part, True))


class GLMMBatch(MixedBatch):
    """Fits the datasets. `approximation` names each one's method, and `nagq` has its nodes per innermost effect.

    `parameter_se` has the errors of the zero part's coefficients, of those of log φ, and of the shape.
    """

    per_dataset = (*MixedBatch.per_dataset, "approximation", "nagq")
    per_parameter = (*MixedBatch.per_parameter, "parameter_se")
    _weighs_rows = False

    def __init__(self, model: Any, estimator: Estimator, source: Source, on_device: bool) -> None:
        chunks = Chunks(source, estimator.lanes, estimator.tiling.memory, on_device, _TILES_PER_CHUNK)
        adjuster = Adjuster.of(model, estimator, batch=True)

        def fit(own: slice) -> tuple[Estimates, Adjustment | None]:
            estimates, state = estimator.fit(source.take(own), chunks.device_size)
            return estimates, adjuster.of_coefficients(state, own.stop - own.start) if adjuster else None

        found, self._adjustment = chunks.map(fit)
        self.approximation = method_names(estimator.ladder, model.joint)[found.method]
        self.nagq = innermost_nodes(estimator.ladder, found.method, found.rung)
        design, family, conversion = model.design, model.family, estimator.conversion
        self._values = conversion.without_factors(found.free.T)
        first, effects = design.covariance.size, (found.deviations, found.correlations)
        parameters = name_components(design, *effects)
        if zero_groupings(design):
            theirs = name_components(design.parts["zero"], effects[0][first:], effects[1][first:, first:])
            parameters |= {f"zero_{name}": values for name, values in theirs.items()}
        nobs = found.nobs if source.lacks_rows or estimator.preparation.outcome.terms else model.nobs
        super().__init__(model, found, nobs, parameters | named_others(family, design, self._values), on_device)
        errors = conversion.errors(found.free.T, found.vcov.T) if conversion.layout.spans else {}
        self.parameter_se = flat_names(family, design, errors)
        self._vcov, self._to_coef = found.vcov[conversion.coef_span, conversion.coef_span], estimator.to_coef
        self._found = found._replace(deviations=effects[0][:first], correlations=effects[1][:first, :first])
        self._centring = conversion.centring

    def _gram(self, some: slice) -> Floats:
        """Cutpoints take each dataset's own means out of its columns."""
        if (centring := self._centring) is None:
            return super()._gram(some)

        def compute(_: slice, rows: RowValues, __: Floats, present: Floats) -> Floats:
            centred = present * (rows.x - (rows.x * present).sum(1, keepdims=True) / present.sum(0))
            x = np.tensordot(centring[1:, 1:], centred, (0, 0)).T
            return (x.mT @ x).T

        return self._by_rows(some, compute)

    def _components(self, own: slice, rows: RowValues, responses: Floats, present: Floats) -> tuple[Floats, Floats]:
        deviations = self._found.deviations[:, own]
        variances, axes = principal_axes(self._found.correlations[..., own])
        root = deviations[:, None] * axes * np.sqrt(np.maximum(variances, 0.0))
        mean = np.where(present, responses, 0.0).sum(0) / present.sum(0)
        mean = mean / (self.model.outcome.trials.mean() if self.model.outcome.is_cbind else 1.0)
        values = Values._make(part[own] if len(part) == len(self) else part for part in self._values)
        latent = latent_variance(self.model, values, mean)
        return np.tensordot(np.linalg.inv(to_user_units(self.model.design)[..., 0]), root, 1), latent

    @property
    def separated(self) -> Bools:
        """Which datasets have no finite maximum."""
        return np.equal(self.failure, Failure.SEPARATED)

    @property
    def theta(self) -> Floats:
        """The negative binomial's shape. It is infinite for other families."""
        if (own := self.model.family.dispersion) and own.name == "theta" and self.model.dispersion:
            raise ModelError("With a dispersion formula, theta differs between rows. See dispersion_coef.")
        return self.parameters.get("theta", np.full(len(self), np.inf))

    def _part(self, part: str, errors: bool) -> Floats | None:
        """One column for each name that the same attribute of a single fit has."""
        family, found = self.model.family, self.parameter_se if errors else self.parameters
        if not (getattr(family, part) if part in ("zero", "dispersion") else family.shape and family.shape.key == part):
            return None
        if part == "dispersion" and "theta" in found:
            return np.log(found["theta"])[:, None]
        size = len(labels(family, self.model.design, part))
        return np.column_stack([found[name] for name in flat_names(family, self.model.design, {part: np.zeros(size)})])

    zero_coef, zero_se = _of_part("zero")
    dispersion_coef, dispersion_se = _of_part("dispersion")
    cutpoints, cutpoints_se = _of_part("cutpoints")
    shape, shape_se = _of_part("shape")
