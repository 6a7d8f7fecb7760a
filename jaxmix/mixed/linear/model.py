"""The linear mixed model: formula and frame in, labelled fit out."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.data.params import Params, numbers
from jaxmix.errors import ConvergenceWarning, DataError, FormulaError, ModelError, warn
from jaxmix.formula.design import evaluate
from jaxmix.formula.residual import LinearFormula, ResidualTerm, parse_linear, split_residual
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square, chi_square_mixture
from jaxmix.mixed.base import containment
from jaxmix.mixed.base.batch import MixedBatch
from jaxmix.mixed.base.model import MixedModel
from jaxmix.mixed.base.simulation import Predictor
from jaxmix.mixed.base.variances import heritabilities
from jaxmix.mixed.covariance.residual import Independent
from jaxmix.mixed.design.identification import check_identified
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.source import read_source
from jaxmix.mixed.design.visits import read_visits
from jaxmix.mixed.linear.batch import LMMBatch
from jaxmix.mixed.linear.estimator import Estimator, coordinates
from jaxmix.mixed.linear.fit import LMMFit
from jaxmix.mixed.linear.gls.batch import GLSBatch
from jaxmix.mixed.linear.gls.containment import lost_parameters
from jaxmix.mixed.linear.gls.fit import GLSFit
from jaxmix.mixed.linear.gls.identification import check_estimable
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.mixed.linear.reduction import Prepared, SharedReduction
from jaxmix.mixed.linear.sampler import NormalSampler
from jaxmix.mixed.linear.varying import SparseVaryingRoute, VaryingReduction, VaryingRoute
from jaxmix.mixed.linear.varying_related import TurnedRoute, gaps_to_allow
from jaxmix.mixed.solvers.blocked import BlockedRoute
from jaxmix.mixed.solvers.sparse import SparseRoute
from jaxmix.mixed.solvers.strata import StrataRoute
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import blas_for
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.numerics.stages import Placed
from jaxmix.results.datasets import Datasets, Sampler, Source
from jaxmix.results.model import Model
from jaxmix.results.response import Pairing, ResponseForm

_SMALL_SIGMA = 1e-4
_SETTLED = 0.01


class LMM(MixedModel):
    """y = Xβ + Zb + e, with normal random effects b and errors of variance σ² / weight.

    The formula is written as for lme4, and needs no random term. The response column may be absent, for planning a
    study. `residual`, such as "ar1(visit | id)", correlates a subject's errors as R's mmrm does. `log_sd`, such as
    "~ sex", is a regression for the log of their sd. `known` gives groups a matrix of relationships or a pedigree, and
    `sigma` holds σ fixed.
    """

    def __init__(
        self,
        formula: str,
        data: Data,
        reml: bool = True,
        weights: str | ArrayLike | None = None,
        *,
        residual: str | None = None,
        log_sd: str | None = None,
        known: Mapping[str, Any] | None = None,
        sigma: float | None = None,
        contrasts: Any = None,
    ) -> None:
        if not isinstance(reml, bool | np.bool_):
            raise ModelError(f"reml must be True or False, not {reml!r}.")
        source = (
            read_source(parse_linear(formula, residual, log_sd), data, weights).coded(contrasts).given(known, sigma)
        )
        if len(source.formula.response) != 1:
            raise FormulaError("A linear model has one response column. For cbind(successes, failures), use glmer.")
        design = MixedDesign(source, Independent.of(source.weights))
        super().__init__(formula, design)
        self.reml, self.residual, self.log_sd = bool(reml), residual, log_sd
        if sigma is not None and design.log_sd and design.log_sd.has_intercept:
            raise ModelError(
                "log_sd can scale all the rows alike, which would undo the fixed sigma. Leave out sigma, or give "
                "log_sd no intercept and no factor with all its levels."
            )
        self.visits = read_visits(self.residual_term, self.rows, data) if self.residual_term else None
        if self.residual_options:
            check_estimable(self.residuals, self.residual_term)
        self.held, notes = check_identified(self.nesting)
        design.notes.extend([*notes, *(self.visits.notes if self.visits else ())])

    def __repr__(self) -> str:
        options = "".join(f", {name}={text!r}" for name, text in self.residual_options.items())
        return f"LMM({self.formula!r}, {self.nobs} rows, reml={self.reml}{options})"

    @property
    def sigma(self) -> float | None:
        """The residual sd, where that is held fixed."""
        return self.design.source.sigma

    @property
    def residual_options(self) -> dict[str, str]:
        return {name: text for name in ("residual", "log_sd") if (text := getattr(self, name)) is not None}

    @property
    def residual_term(self) -> ResidualTerm | None:
        formula = self.design.source.formula
        return formula.residual if isinstance(formula, LinearFormula) else None

    @cached_property
    def residuals(self) -> Residuals:
        kind = self.residual_term.kind if self.residual_term else None
        return Residuals.of(self.design, kind, self.visits, self.sigma)

    @cached_property
    def gls(self) -> GLS | None:
        """What fits the model, unless it has random terms and independent errors of one variance."""
        return GLS(self) if self.residual_options or not self.design.groupings else None

    @property
    def marginal_scale(self) -> tuple[str, str]:
        return "gaussian", "identity"

    @property
    def npar(self) -> int:
        return (
            len(self.names)
            + self.design.covariance_parameters
            + (self.residuals.size if self.gls else self.sigma is None)
        )

    @property
    def _may_vary(self) -> set[str]:
        return super()._may_vary - set(self.residual_term.columns if self.residual_term else ())

    def rebuilt(self, change: str | None = None, **arguments: Any) -> Self:
        twin = super().rebuilt(change, **arguments)
        if twin.origin.places is not None and self.visits and twin.visits:
            # The rows in use do not show a visit that every subject missed.
            twin.__dict__["visits"] = twin.visits.placed_among(self.visits)
            twin.__dict__.pop("residuals", None)
        return twin

    def _shared(self, batch: bool) -> tuple[Estimator, Placed[SharedReduction]]:
        with blas_for(self.design.basis.q.size):
            special = StrataRoute.detect(self.design) or SparseRoute.detect(self.nesting, batch)
            route = special or BlockedRoute(self.nesting, roomy=not batch)
            estimator = Estimator(self.nesting, route, self.reml, self.held, batch)
        return estimator, Placed(SharedReduction.of(self.design, route.reducer, self.reml))

    @cached_property
    def _single(self) -> tuple[Estimator, Placed[SharedReduction]]:
        return self._shared(batch=False)

    @cached_property
    def _pipelines(self) -> dict[tuple[frozenset[str] | None, int], tuple[Estimator, Placed[Any]]]:
        return {}

    def pipeline(self, varied: frozenset[str] | None, gaps: int = 0) -> tuple[Estimator, Placed[Any]]:
        """The estimator and the reduction for batches: on one design, or where rows and the `varied` columns differ."""
        if (key := (varied, gaps)) not in self._pipelines:
            if varied is None:
                self._pipelines[key] = self._shared(batch=True)
            else:
                special = SparseVaryingRoute.detect(self.nesting) or TurnedRoute.detect(self.design, gaps)
                route = special or VaryingRoute(self.nesting)
                reduction = VaryingReduction.of(self.design, route, self.columns(varied), self.reml)
                self._pipelines[key] = Estimator(self.nesting, route, self.reml, self.held, True), Placed(reduction)
        return self._pipelines[key]

    @property
    def estimator(self) -> Estimator:
        return self._single[0]

    @cached_property
    def response(self) -> Floats:
        """The data's own response."""
        self._require_response()
        return evaluate(self.design.source.formula.response[0], self.rows.frame)

    @in_float64
    def fit(self, y: ArrayLike | None = None) -> LMMFit:
        response = self.response if y is None else self._one_response(y)
        if self.gls:
            fit: LMMFit = GLSFit(self, response, self._usable(self.gls.fit(response), response))
        else:
            found, solution = self.estimator.fit(self.prepare(response), 1)
            fit = LMMFit(self, response, self._usable(found, response), self.estimator.readout.vcov(solution)[..., 0])
        if not fit.converged:
            warn(fit.notes[-1], ConvergenceWarning)
        return fit

    def _usable(self, found: Any, response: Floats) -> Any:
        if not math.isfinite(found.loglik[0]):
            raise DataError(self._why_unusable(response))
        return found

    def prepare(self, response: Floats) -> Prepared:
        """Reduce one response for `estimator`, or say why it cannot be fitted."""
        prepared = self.estimator.prepare(self._single[1], Datasets(response[None]))
        if prepared.failure[0]:
            raise DataError(self._why_unusable(response))
        return prepared

    def _why_unusable(self, response: Floats) -> str:
        name = self.design.source.formula.response[0]
        if response.min() == response.max():
            return f"The response '{name}' is constant at {response[0]:g}, so there is nothing to fit."
        if not 1e-140 < np.abs(response).max() < 1e140:
            return f"The squares of the response '{name}' are outside double precision. Change its units."
        if self.design.has_related and not self.reml:
            return (
                f"The ML likelihood of '{name}' rises without limit as σ goes to zero, as it can where a singular "
                "matrix and the fixed effects together fit every row. Use REML, with its tests, rlrt, heritability and "
                "confint('wald') or confint('bootstrap')."
            )
        return (
            f"The model fits the response '{name}' exactly, up to rounding, so the residual variance is zero and the "
            "likelihood has no maximum. If the response is constant within groups, keep one row per group and drop "
            "that term."
        )

    def fit_as_given(self, source: Source, on_device: bool) -> MixedBatch:
        if self.gls:
            return GLSBatch(self.gls, source, on_device)
        varied = self._used(source.varied)
        pipeline = self.pipeline(varied if varied or source.lacks_rows else None, gaps_to_allow(self.design, source))
        return LMMBatch(self, *pipeline, source, on_device and (not varied or self.columns(varied).on_device))

    def read_effects(self, params: Params, others: Sequence[str]) -> tuple[Floats, Floats]:
        if self.sigma and isinstance(params, Mapping) and "sigma" in params:
            if not math.isclose(numbers(params["sigma"], "params['sigma']"), self.sigma):
                raise ModelError(f"The model holds sigma at {self.sigma:g}, and params state another. Leave it out.")
            params = {key: value for key, value in params.items() if key != "sigma"}
        return super().read_effects(params, others)

    def _read(self, params: Params) -> tuple[Floats, Floats, float]:
        """Return the coefficients, a square root of the conditioned covariances, and σ."""
        coef, factor = self.read_effects(params, ["sigma"] * (self.sigma is None))
        return coef, factor, self.sigma or float(numbers(params["sigma"], "params['sigma']", least=0))

    def sampler(self, params: Params, varied: Collection[str] = ()) -> Sampler:
        if self.gls:
            return self.gls.sampler(params, varied)
        coef, factor, sigma = self._read(params)
        predictor = Predictor.of(self.design, self.columns(varied), coef, factor)
        return NormalSampler(predictor, np.float64(sigma), self.design.residual)

    def true_values(self, params: Params) -> dict[str, float]:
        if self.gls:
            return self.gls.true_values(params)
        coef, factor, sigma = self._read(params)
        shares = heritabilities(self.design, factor, sigma**2 * self.design.residual.mean_variance)
        return {
            **self._named_effects(coef, factor),
            "sigma": sigma,
            **{name: float(own) for name, own in shares.items()},
        }

    @in_float64
    def loglik(self, params: Params) -> float:
        """The log-likelihood at stated parameters. Under REML it is the restricted one, which ignores "coef"."""
        if self.gls:
            return self.gls.loglik(params, self.response)
        coef, factor, sigma = self._read(params)
        if sigma:
            return self._loglik(coef, factor, sigma)
        # The likelihood has a limit at zero if the random effects can fit every row, and there it is linear in σ².
        if small := _SMALL_SIGMA * float(np.abs(factor).max()):
            far, near = (self._loglik(coef, factor, own) for own in (2 * small, small))
            if abs(near - far) < _SETTLED:
                return near + (near - far) / 3
        raise ModelError("params['sigma'] must be above zero for the likelihood to exist.")

    def _loglik(self, coef: Floats, factor: Floats, sigma: float) -> float:
        estimator, prepared = self.estimator, self.prepare(self.response)
        spectrum = estimator.search.information.covariance.spectrum_of_root(factor[..., None] / sigma)
        deviance, _, solution = estimator.evaluate(prepared, *estimator.search.information.chart(spectrum)[:2])
        ratio = (prepared.sigma(solution)[0] / sigma) ** 2
        loglik = prepared.loglik(deviance)[0] - prepared.df[0] * (ratio - 1 - np.log(ratio)) / 2
        if not self.reml:
            gap = self.design.basis.r @ coef - coordinates(estimator.readout, prepared, solution)[:, 0]
            loglik -= gap @ np.linalg.solve(estimator.readout.vcov(solution)[..., 0], gap) / (2 * sigma**2)
        return float(loglik)

    @cached_property
    def by_ml(self) -> Self:
        """This model, fitted by maximum likelihood."""
        return self._by(reml=False)

    @cached_property
    def by_reml(self) -> Self:
        return self._by(reml=True)

    def _by(self, reml: bool) -> Self:
        if self.reml == reml:
            return self
        twin = self.twin(reml=reml)
        twin.__dict__["reml"] = reml
        return twin

    @property
    def response_form(self) -> ResponseForm:
        # σ takes up a factor that all the weights share.
        weights = self.design.source.weights
        return ResponseForm(weights=None if weights is None else weights / weights.max())

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, LMM) or not (self.gls or smaller.residual_options):
            super().check_contains(smaller, pairing)
            if (
                self.sigma
                and isinstance(smaller, LMM)
                and not math.isclose(self._fixed_variance, smaller._fixed_variance)
            ):
                raise ModelError(
                    "The larger model holds sigma fixed, and the smaller one estimates it or holds it at another "
                    "value, so the models are not nested. Use jaxmix.compare."
                )
        else:
            containment.check_fixed_part(self.design, smaller.design, pairing)
            self._lost_parameters(smaller, pairing)

    @property
    def _fixed_variance(self) -> float:
        return (self.sigma or np.nan) ** 2 * self.design.residual.mean_variance

    def _lost_parameters(self, smaller: "LMM", pairing: Pairing) -> int:
        return lost_parameters((self.residuals, self.held), (smaller.residuals, smaller.held), pairing.order)

    def null_distribution(self, smaller: "LMM", pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        if not (self.gls or smaller.residual_options):
            return containment.null_distribution(self.design, smaller.design, pairing.order, df, seed, self.reml)
        lost = self._lost_parameters(smaller, pairing)
        return None if lost > 1 else chi_square_mixture(df) if lost else chi_square(df)

    def comparable_with(self, models: Sequence[Model]) -> tuple[Model, str | None]:
        super().comparable_with(models)
        if not self.reml or all(
            isinstance(other, LMM) and other.reml and containment.same_fixed(self.design, other.design)
            for other in models
        ):
            return self, None
        return self.by_ml, (
            "REML fits were refitted by ML, because restricted likelihoods compare only REML fits with the same "
            "fixed effects."
        )


def lmer(
    formula: str,
    data: Data,
    reml: bool = True,
    weights: str | ArrayLike | None = None,
    *,
    residual: str | None = None,
    log_sd: str | None = None,
    known: Mapping[str, Any] | None = None,
    sigma: float | None = None,
    contrasts: Any = None,
) -> LMMFit:
    """Fit a linear mixed model, as in `lmer("Reaction ~ Days + (Days | Subject)", data)`. See `LMM`."""
    options: dict[str, Any] = {"residual": residual, "log_sd": log_sd, "known": known, "sigma": sigma}
    return LMM(formula, data, reml, weights, contrasts=contrasts, **options).fit()


def mmrm(formula: str, data: Data, reml: bool = True, weights: str | ArrayLike | None = None, **options: Any) -> LMMFit:
    """Fit a model for repeated measures, as in `mmrm("chg ~ base + arm * visit + us(visit | id)", data)`.

    This is `lmer`, with its `residual` written as a term of the formula.
    """
    rest, residual = split_residual(formula)
    if (residual is None) == ("residual" not in options):
        raise FormulaError("mmrm takes one covariance term in its formula, such as '+ us(visit | subject)'.")
    return lmer(rest, data, reml, weights, **{"residual": residual, **options})
