"""What a linear model does when its residuals have parameters beyond σ, or it has no random term."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from jaxmix.data.params import Params
from jaxmix.errors import DataError, ModelError, listed
from jaxmix.mixed.base.simulation import Predictor
from jaxmix.mixed.base.variances import heritabilities
from jaxmix.mixed.design.parameters import named_components
from jaxmix.mixed.linear.gls.estimator import Estimates, Estimator
from jaxmix.mixed.linear.gls.likelihood import Solved
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.linear.gls.reduction import Reduced, reduce
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.mixed.linear.gls.sampler import SerialSampler
from jaxmix.mixed.linear.gls.stating import named_residuals, read_residuals, residual_keys, residual_names
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Datasets, Source

_LARGEST_UNTHREADED = 400


class GLS:
    """Serves an `LMM`, which has the `design`, the `residuals` and the checks of the user's input."""

    def __init__(self, model: Any) -> None:
        self.model, self.design = model, model.design
        self.residuals: Residuals = model.residuals

    @cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.model.nesting, self.residuals, self.model.held, self.model.reml)

    def blas(self) -> AbstractContextManager[None]:
        """Even a small triangle wakes BLAS's threads, which only large dense matrices repay."""
        is_large = self.estimator.layout.largest_matrix > _LARGEST_UNTHREADED
        return nullcontext() if is_large else single_threaded_blas()

    @np.errstate(all="ignore")
    def reduce(self, source: Source) -> Reduced:
        return reduce(self.estimator.layout, self.model.columns(source.varied), source.tile(0, source.count))

    def fit(self, response: Floats) -> Estimates:
        with self.blas():
            reduced = self.reduce(Datasets(response[None]))
            found = self.estimator.fit(reduced)
        if found.failure[0] == Failure.UNIDENTIFIED:
            raise DataError(
                "The rows that the fixed effects leave cannot tell the parameters of the residuals apart. Use fewer "
                "of those parameters, or fewer fixed effects."
            )
        if found.failure[0] == Failure.NO_RESIDUAL and not reduced.failure[0]:
            lacking = self.estimator.lacks_variance(*reduced.moments(self.estimator.cells))[0]
            names = np.reshape(residual_names(self.residuals), (len(lacking), -1))[:, : lacking.shape[1]][lacking]
            raise DataError(
                f"The model fits some rows exactly, so {listed(names)} is zero and the likelihood has no maximum. "
                "Leave out a visit at which the response is constant, as a change from baseline is at baseline, or "
                "which too few subjects have."
            )
        return found

    def read(self, params: Params) -> tuple[Floats, Stated]:
        coef, factor = self.model.read_effects(params, residual_keys(self.residuals))
        return coef, read_residuals(self.residuals, params, factor)

    def named(self, stated: Stated) -> dict[str, Floats]:
        named = named_components(self.design, stated.factor) | named_residuals(self.residuals, stated)
        if self.design.has_related:
            named |= heritabilities(self.design, stated.factor, self.residuals.mean_variance(stated))
        return named

    def true_values(self, params: Params) -> dict[str, float]:
        coef, stated = self.read(params)
        values = {**dict(zip(self.design.names, coef, strict=True)), **self.named(stated)}
        return {name: float(value) for name, value in values.items()}

    def sampler(self, params: Params, varied: Collection[str]) -> SerialSampler:
        (coef, stated), residuals = self.read(params), self.residuals
        predictor = Predictor.of(self.design, self.model.columns(varied), coef, stated.factor)
        sd = residuals.own_sd(stated._replace(log_sd=0 * stated.log_sd))[:, None]
        return SerialSampler(predictor, sd, stated.log_sd, residuals.root(stated) if residuals.is_correlated else None)

    @np.errstate(all="ignore")
    def loglik(self, params: Params, response: Floats) -> float:
        (coef, stated), estimator, reduced = self.read(params), self.estimator, self.reduce(Datasets(response[None]))
        point = estimator.parameters.point(Stated(*(part[None] for part in stated)), reduced.unit)
        solved = Solved(reduced.stacks, estimator.layout.outer, point, estimator.reml)
        if not np.isfinite(deviance := solved.deviance).all():
            raise ModelError("The residuals must have variances above zero for the likelihood to exist.")
        if not estimator.reml:
            gap = (self.design.basis.r @ coef - reduced.least_squares[0]) / reduced.unit - solved.coef[0]
            deviance = deviance + gap @ np.linalg.solve(solved.vcov[0], gap)
        return float(estimator.loglik(reduced, deviance)[0])
