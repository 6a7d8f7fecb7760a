"""The generalized linear mixed model: formula and frame in, labelled fit out."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.data.params import Params, numbers
from jaxmix.data.separation import refuse_separation
from jaxmix.distributions.counts import LARGEST_COUNT
from jaxmix.distributions.families import find_family
from jaxmix.errors import ConvergenceWarning, DataError, ModelError, warn
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square_mixture
from jaxmix.mixed.base import containment
from jaxmix.mixed.base.model import MixedModel
from jaxmix.mixed.base.simulation import Predictor
from jaxmix.mixed.design.identification import check_identified
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.batch import GLMMBatch
from jaxmix.mixed.generalized.divergence import unmixed_groupings
from jaxmix.mixed.generalized.estimator import Estimator
from jaxmix.mixed.generalized.fit import GLMMFit
from jaxmix.mixed.generalized.integration.footing import on_one_footing
from jaxmix.mixed.generalized.integration.ladders import Ladder, Shape, choose_ladder
from jaxmix.mixed.generalized.preparation import signed
from jaxmix.mixed.generalized.response import Outcome, read_outcome
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, Floats
from jaxmix.numerics.blas import blas_for
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.numerics.variates import Variates
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Datasets, Source
from jaxmix.results.model import Model
from jaxmix.results.response import Pairing, ResponseForm


class GLMM(MixedModel):
    """link(E y) = offset + Xβ + Zb, with normal random effects b, and binomial or count responses given b.

    The formula is written as for lme4. The response may be absent, for planning a study. `nagq` is the number of
    quadrature nodes per effect: 1 is Laplace, and None chooses the method and its nodes by their measured errors.
    With no random term the model is a GLM. `known` relates the levels of some groups, as in `LMM`.
    """

    discrete = True

    def __init__(
        self,
        formula: str,
        data: Data,
        family: str = "binomial",
        link: str | None = None,
        weights: str | ArrayLike | None = None,
        offset: str | ArrayLike | None = None,
        nagq: int | None = None,
        *,
        known: Mapping[str, Any] | None = None,
        contrasts: Any = None,
    ) -> None:
        self.family = find_family(family, link)
        if self.family.name not in ("binomial", "poisson", "negative_binomial"):
            raise ModelError(f"The {self.family.name} family cannot be fitted yet.")
        source, self.outcome = read_outcome(self.family, formula, data, weights, offset)
        super().__init__(formula, MixedDesign(source.coded(contrasts).given(known)))
        self.offset_column, self.has_offset = offset if isinstance(offset, str) else None, offset is not None
        self.ladder = self.ladder_for(nagq)
        self.row_kind = "binary" if self.outcome.is_bernoulli else "counts"
        self.held, notes = check_identified(self.nesting, self.row_kind)
        self.notes = tuple(notes)

    def __repr__(self) -> str:
        return f"GLMM({self.formula!r}, {self.nobs} rows, family={self.family.name!r}, link={self.family.link.name!r})"

    @property
    def npar(self) -> int:
        return len(self.names) + self.design.covariance_parameters + bool(self.family.dispersion)

    @cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.nesting, self.outcome, self.columns(()), self.ladder, self.held, batch=False)

    @cached_property
    def _pipelines(self) -> dict[frozenset[str], Estimator]:
        return {}

    def pipeline(self, varied: frozenset[str]) -> Estimator:
        """For batches of datasets in which the `varied` columns differ."""
        if varied not in self._pipelines:
            columns = self.columns(varied)
            self._pipelines[varied] = Estimator(self.nesting, self.outcome, columns, self.ladder, self.held, batch=True)
        return self._pipelines[varied]

    @cached_property
    def response(self) -> Floats:
        """The data's own response: counts, proportions, or with `cbind` the successes."""
        self._require_response()
        return self.outcome.read(self.design.source)

    @in_float64
    def fit(self, y: ArrayLike | None = None) -> GLMMFit:
        response = self.response if y is None else self._one_response(self.outcome.from_labels(y))
        with blas_for(self.design.basis.q.size):
            datasets = Datasets(response[None])
            estimates, state = self.estimator.fit(datasets, None, lambda failure: self._refuse(response, failure[0]))
        if not np.isfinite(estimates.loglik[0]):
            raise DataError(
                f"The likelihood of '{self.outcome.name}' could not be computed. Check that the offset is on the "
                f"{self.family.link.name} scale, as in log(exposure), and that no predictor has wild outliers."
            )
        fit = GLMMFit(self, response, estimates, state)
        if not fit.converged:
            warn(
                " ".join(note for note in fit.notes if note not in (*self.design.notes, *self.notes)),
                ConvergenceWarning,
            )
        return fit

    def _refuse(self, response: Floats, failure: int) -> None:
        if failure in (Failure.NONE, Failure.NOT_FINITE):
            return
        outcome, design = self.outcome, self.design
        outcome.check(response, self.rows.frame.index)
        y = outcome.to_y(response)
        if failure == Failure.NO_RESIDUAL:
            value = f"'{outcome.levels[int(y[0])]}'" if outcome.levels else f"{y[0]:g}"
            kind = "proportion" if outcome.is_cbind else "value"
            raise DataError(
                f"The response '{outcome.name}' takes the single {kind} {value}, so there is nothing to fit."
            )
        terms = {column: term.name for term in design.fixed.terms for column in term.columns}
        labels = [terms[column] for column in design.basis.kept]
        rows = np.abs(signed(np.arange(self.nobs), y, self.family.bounded))
        refuse_separation(signed(design.x, y, self.family.bounded), labels, outcome.name, self.rows.frame.iloc[rows])
        for name in unmixed_groupings(design, y) if self.family.bounded else ():
            raise DataError(
                f"The data are separated by '{name}': none of its levels has both outcomes of '{outcome.name}', so "
                "its variance has no finite estimate. Keep one row per level and drop the term."
            )

    def fit_as_given(self, source: Source, on_device: bool) -> GLMMBatch:
        varied = self._used(source.varied)
        return GLMMBatch(self, self.pipeline(varied), source, on_device and self.columns(varied).on_device)

    def without_empty_rows(self, datasets: Datasets) -> Datasets:
        outcome = self.outcome.in_lanes(self.design.source, datasets.varied)
        has_trials = outcome.at(datasets.tile(0, datasets.count).covariates).trials.T != 0
        observed = has_trials if datasets.observed is None else has_trials & datasets.observed
        return datasets._replace(observed=np.broadcast_to(observed, datasets.responses.shape))

    def _read(self, params: Params) -> tuple[Floats, Floats, float]:
        """Return the coefficients, a square root of the conditioned covariances, and α = 1/θ, or zero."""
        coef, factor = self.read_effects(params, ["theta"] * bool(self.family.dispersion))
        theta = params.get("theta", np.inf)
        if isinstance(theta, float) and theta == np.inf:
            return coef, factor, 0.0
        if numbers(theta, "params['theta']") <= 0:
            raise ModelError(f"params['theta'] must be above zero, not {theta!r}.")
        return coef, factor, 1 / float(theta)

    def sampler(self, params: Params, varied: Collection[str] = ()) -> "_Sampler":
        """It draws responses in the form of the model's own, with new random effects in every dataset."""
        columns = self.columns(varied)
        outcome = self.outcome.in_lanes(self.design.source, columns.names)
        if (outcome.prior != 1).any() or "prior" in outcome.terms:
            raise ModelError(
                "Weights that multiply the log-likelihood belong to no distribution, so this model cannot be simulated "
                "or bootstrapped. Use Wald or profile intervals, or repeat each row as often as its weight says."
            )
        coef, factor, dispersion = self._read(params)
        self._check_scale(coef)
        return _Sampler(Predictor.of(self.design, columns, coef, factor), outcome, np.float64(dispersion))

    def _check_scale(self, coef: Floats) -> None:
        """Random effects may take a few draws past any count. Coefficients that do so alone are a slip."""
        offset = self.design.source.offset
        largest = self.family.link.mean(self.design.x @ coef + (0.0 if offset is None else offset)).max()
        if largest > LARGEST_COUNT:
            raise ModelError(f"The coefficients give a mean count of {largest:.3g}. They belong on the log scale.")

    def named_shape(self, dispersion: Floats) -> dict[str, Floats]:
        """The θ of many fits under its name in `true_values`, where the family has one."""
        with np.errstate(divide="ignore"):
            return {"theta": 1 / dispersion} if self.family.dispersion else {}

    def true_values(self, params: Params) -> dict[str, float]:
        coef, factor, _ = self._read(params)
        return {**self._named_effects(coef, factor), **({"theta": float(params["theta"])} if "theta" in params else {})}

    @in_float64
    def loglik(self, params: Params) -> float:
        """The log-likelihood at stated parameters, with all constants, under the model's approximation."""
        self.outcome.check(self.response, self.rows.frame.index)
        return self.estimator.loglik(self.response, *self._read(params))

    @property
    def integration_shape(self) -> Shape:
        return Shape(self.family.concave, getattr(self.family, "heavy_tails", False), self.family.zero != "random")

    def ladder_for(self, nagq: int | None) -> Ladder:
        """The methods of integration that this argument stands for."""
        return choose_ladder(self.nesting, nagq, self.integration_shape)

    def with_nagq(self, nagq: int | None) -> Self:
        """This model under another approximation."""
        return self.with_ladder(self.ladder_for(nagq), nagq=nagq)

    def with_ladder(self, ladder: Ladder, **arguments: Any) -> Self:
        if ladder == self.ladder:
            return self
        twin = self.twin(**arguments)
        twin.__dict__["ladder"] = ladder
        return twin

    @property
    def response_form(self) -> ResponseForm:
        outcome = self.outcome
        return ResponseForm(outcome.trials if self.family.bounded else None, outcome.prior, outcome.is_proportion)

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if isinstance(smaller, GLMM):
            ours, theirs = self.family, smaller.family
            # A family with a dispersion contains the one without it that has the same link.
            if ours.link is not theirs.link or (theirs.dispersion and ours is not theirs):
                raise ModelError(
                    f"A {theirs.name} model with the {theirs.link.name} link is not a special case of a {ours.name} "
                    f"model with the {ours.link.name} link, so the models are not nested. Use jaxmix.compare."
                )
            if pairing.sign < 0 and ours.link.name not in ("logit", "probit"):
                raise ModelError(
                    f"One model's successes are the other's failures, and the {ours.link.name} link is not "
                    "symmetric, so the models are not nested. Use jaxmix.compare."
                )
        super().check_contains(smaller, pairing)

    def null_distribution(self, smaller: "GLMM", pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        if smaller.family is self.family:
            return containment.null_distribution(self.design, smaller.design, pairing.order, df, seed)
        if containment.lost_directions(self.design, smaller.design, pairing.order):
            return None
        return chi_square_mixture(df, "the overdispersion is zero")

    def comparable_with(self, models: Sequence[Model]) -> tuple[Model, str | None]:
        super().comparable_with(models)
        peers = [model for model in models if isinstance(model, GLMM) and model.design.groupings]
        return on_one_footing(self, peers, len(peers) < len(models)) if self.design.groupings else (self, None)


class _Sampler(NamedTuple):
    predictor: Predictor
    outcome: Outcome
    dispersion: AnyArray

    def draw(self, key: AnyArray, first: AnyArray, lanes: int, covariates: Mapping[str, AnyArray]) -> AnyArray:
        normals = streams.normal(key, first, max(self.predictor.effects, 1), lanes)
        predictor = self.predictor.draw(normals, self.predictor.columns.at(covariates))
        others = self.outcome.family.others(self.dispersion)
        return self.outcome.at(covariates).draw(Variates(key, first, *predictor.shape), mean=predictor, **others)


def glmer(
    formula: str,
    data: Data,
    family: str = "binomial",
    link: str | None = None,
    weights: str | ArrayLike | None = None,
    offset: str | ArrayLike | None = None,
    nagq: int | None = None,
    *,
    known: Mapping[str, Any] | None = None,
    contrasts: Any = None,
) -> GLMMFit:
    """Fit a generalized linear mixed model, as in `glmer("cbind(sick, well) ~ period + (1 | herd)", data)`."""
    return GLMM(formula, data, family, link, weights, offset, nagq, known=known, contrasts=contrasts).fit()
