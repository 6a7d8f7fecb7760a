"""The generalized linear mixed model: formula and frame in, labelled fit out."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.data.params import Params
from jaxmix.distributions.counts import LARGEST_COUNT
from jaxmix.distributions.families import find_family
from jaxmix.errors import ConvergenceWarning, ModelError, warn
from jaxmix.formula.parts import parse_generalized, parts_of
from jaxmix.inference.likelihood_ratio import NullDistribution
from jaxmix.mixed.base.model import MixedModel
from jaxmix.mixed.design.identification import check_identified
from jaxmix.mixed.design.joint import JointDesign, zero_groupings
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.generalized import special_cases
from jaxmix.mixed.generalized.batch import GLMMBatch
from jaxmix.mixed.generalized.estimator import Estimator
from jaxmix.mixed.generalized.fit import GLMMFit
from jaxmix.mixed.generalized.integration.footing import on_one_footing
from jaxmix.mixed.generalized.integration.ladders import Ladder, Shape, choose_ladder
from jaxmix.mixed.generalized.reading import read_outcome
from jaxmix.mixed.generalized.refusals import refuse, refuse_not_finite
from jaxmix.mixed.generalized.simulation import Sampler, to_predictors
from jaxmix.mixed.generalized.values import Values, named_parameters, part_names, read_params
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import blas_for
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Datasets, Source
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing, ResponseForm


class GLMM(MixedModel):
    """η = offset + Xβ + Zb, with normal random effects b, and responses from a `family` given b.

    The formula is written as for lme4. The response may be absent, for planning a study. `nagq` is the number of
    quadrature nodes per effect: 1 is Laplace, and None chooses the method and its nodes by their measured errors.
    With no random term the model is a GLM. `known` relates the levels of some groups, as in `LMM`.
    `zero` is a formula for the logit of the probability of an extra zero, and `dispersion` one for log φ.
    `categories` lists those of an ordinal response in order.
    """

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
        zero: str | None = None,
        dispersion: str | None = None,
        categories: Sequence[Any] | None = None,
        known: Mapping[str, Any] | None = None,
        contrasts: Any = None,
    ) -> None:
        plain = find_family(family, link)
        parsed = parse_generalized(formula, zero, dispersion, has_cutpoints=bool(plain.categories))
        parts = parts_of(parsed)
        if "dispersion" in parts and not plain.dispersion:
            raise ModelError(
                f"The {plain.name} family has no dispersion for a formula to model. Leave dispersion= out."
            )
        kind = None if "zero" not in parts else "random" if parts["zero"].random else "fixed"
        source, self.outcome = read_outcome(find_family(family, link, kind), parsed, data, weights, offset, categories)
        self.family, self.discrete = self.outcome.family, plain.discrete
        self.atoms, self.takes_labels = self.family.atoms, bool(plain.categories)
        if self.outcome.categories:
            self.categories = self.outcome.categories
        self.zero, self.dispersion = (parts[name].text if name in parts else None for name in ("zero", "dispersion"))
        super().__init__(formula, MixedDesign(source.coded(contrasts).given(known)))
        self.offset_column, self.has_offset = offset if isinstance(offset, str) else None, offset is not None
        self.ladder = self.ladder_for(nagq)
        is_latent = self.outcome.is_bernoulli or self.family.categories
        self.row_kind = "binary" if is_latent else "counts" if self.discrete else "normal"
        self.held, notes = check_identified(self.nesting, self.row_kind)
        self._zero_held, theirs = (
            check_identified(Nesting(self.parts["zero"]), "binary") if kind == "random" else (self.held[:0], [])
        )
        self.notes = (*notes, *(f"In zero: {note}" for note in theirs))

    @property
    def adjusts_tests(self) -> bool:
        return bool(self.design.groupings)

    def __repr__(self) -> str:
        parts = "".join(f", {name}={getattr(self, name)!r}" for name in self.parts)
        family = f"family={self.family.name!r}, link={self.family.link.name!r}"
        return f"GLMM({self.formula!r}, {self.nobs} rows, {family}{parts})"

    @property
    def parts(self) -> dict[str, MixedDesign]:
        """The designs of the formulas `zero` and `dispersion`, where they were given."""
        return self.design.parts

    @cached_property
    def joint_nesting(self) -> Nesting:
        """That of all the random effects, the zero part's included."""
        return Nesting(JointDesign(self.design)) if zero_groupings(self.design) else self.nesting

    @property
    def joint(self) -> MixedDesign:
        return self.joint_nesting.design

    @property
    def npar(self) -> int:
        others = sum(len(part_names(self.family, self.design, part)) for part in ("zero", "dispersion"))
        shape = self.family.shape.size if self.family.shape else 0
        return len(self.names) + self.joint.covariance_parameters + others + shape

    def on_coefficients(self, rows: Floats) -> Floats:
        return rows[..., int(self.design.has_cutpoints) :]

    def _estimator_for(self, varied: Collection[str], batch: bool) -> Estimator:
        held, joint = self.held, self.joint
        if isinstance(joint, JointDesign):
            held = np.concatenate([held, self._zero_held])[joint.places.argsort()]
        return Estimator(self.design, self.joint_nesting, self.outcome, self.columns(varied), self.ladder, held, batch)

    @cached_property
    def estimator(self) -> Estimator:
        return self._estimator_for((), batch=False)

    @cached_property
    def _pipelines(self) -> dict[frozenset[str], Estimator]:
        return {}

    def pipeline(self, varied: frozenset[str]) -> Estimator:
        """For batches of datasets in which the `varied` columns differ."""
        if varied not in self._pipelines:
            self._pipelines[varied] = self._estimator_for(varied, batch=True)
        return self._pipelines[varied]

    @cached_property
    def response(self) -> Floats:
        """The data's own response: counts, proportions, or with `cbind` the successes."""
        self._require_response()
        return self.outcome.read(self.design.source)

    @in_float64
    def fit(self, y: ArrayLike | None = None) -> GLMMFit:
        response = self.response if y is None else self._one_response(self.outcome.from_labels(y))
        if self.family.zero and response.all():
            self._refuse(response, Failure.EMPTY_CATEGORY)
        with blas_for(self.design.basis.q.size):
            datasets = Datasets(response[None])
            estimates, state = self.estimator.fit(datasets, None, lambda failure: self._refuse(response, failure[0]))
        if not np.isfinite(estimates.loglik[0]):
            refuse_not_finite(self.outcome, self.ladder, has_begun=bool(np.isfinite(state.best.deviance[0])))
        fit = GLMMFit(self, response, estimates, state)
        if not fit.converged:
            warn(
                " ".join(note for note in fit.notes if note not in (*self.design.notes, *self.notes)),
                ConvergenceWarning,
            )
        return fit

    def _refuse(self, response: Floats, failure: int) -> None:
        if failure not in (Failure.NONE, Failure.NOT_FINITE):
            refuse(self.design, self.outcome, response, failure)

    def fit_as_given(self, source: Source, on_device: bool) -> GLMMBatch:
        varied = self._used(source.varied)
        return GLMMBatch(self, self.pipeline(varied), source, on_device and self.columns(varied).on_device)

    def without_empty_rows(self, datasets: Datasets) -> Datasets:
        outcome = self.outcome.in_lanes(self.design.source, datasets.varied)
        has_trials = outcome.at(datasets.tile(0, datasets.count).covariates).trials.T != 0
        observed = has_trials if datasets.observed is None else has_trials & datasets.observed
        return datasets._replace(observed=np.broadcast_to(observed, datasets.responses.shape))

    def _read(self, params: Params) -> Values:
        return read_params(self.family, self.design, params)

    def others(
        self, values: Values, x: Mapping[str, Floats] = {}, offsets: Mapping[str, Any] = {}
    ) -> dict[str, Floats]:
        """The family's predictors besides η, without random effects. They have the points of `values`, and then rows.

        Those are the model's own, unless each of its `parts` has an `x`, and perhaps `offsets`.
        """
        linear = {"shape": values.shape.T[..., None]} if self.family.shape else {}
        for name in (name for name in ("zero", "dispersion") if getattr(self.family, name)):
            coef, part = getattr(values, name), self.parts.get(name)
            offset = offsets.get(name) if name in x or not part else part.source.offset
            linear[name] = coef @ x.get(name, part.x).T + (0.0 if offset is None else offset) if part else coef
        return to_predictors(self.family, linear)

    def sampler(self, params: Params, varied: Collection[str] = ()) -> Sampler:
        """It draws responses in the form of the model's own, with new random effects in every dataset."""
        columns = self.columns(varied)
        outcome = self.outcome.in_lanes(self.design.source, columns.names)
        if (outcome.prior != 1).any() or "prior" in outcome.terms:
            raise ModelError(
                "Weights that multiply the log-likelihood belong to no distribution, so this model cannot be simulated "
                "or bootstrapped. Use Wald or profile intervals, or repeat each row as often as its weight says."
            )
        values = self._read(params)
        if self.discrete and not self.family.categories:
            self._check_scale(values.coef)
        return Sampler.of(self.design, columns, outcome, values)

    def _check_scale(self, coef: Floats) -> None:
        """Random effects may take a few draws past any count. Coefficients that do so alone are a slip."""
        offset = self.design.source.offset
        largest = self.family.link.mean(self.design.x @ coef + (0.0 if offset is None else offset)).max()
        if largest > LARGEST_COUNT:
            raise ModelError(f"The coefficients give a mean count of {largest:.3g}. They belong on the log scale.")

    def true_values(self, params: Params) -> dict[str, float]:
        values = self._read(params)
        named = dict(zip(self.names, values.coef, strict=True)) | named_parameters(self.family, self.design, values)
        stated = {"theta": params["theta"]} if "theta" in params else {}
        return {name: float(value) for name, value in (named | stated).items()}

    @in_float64
    def loglik(self, params: Params) -> float:
        """The log-likelihood at stated parameters, with all constants, under the model's approximation."""
        self.outcome.check(self.response, self.rows.frame.index)
        return self.estimator.loglik(self.response, self._read(params))

    @property
    def integration_shape(self) -> Shape:
        return Shape(self.family.concave, self.family.heavy_tails, self.family.zero != "random")

    def ladder_for(self, nagq: int | None) -> Ladder:
        """The methods of integration that this argument stands for."""
        return choose_ladder(self.joint_nesting, nagq, self.integration_shape)

    @property
    def refines_laplace(self) -> bool:
        """Whether a fit starts from Laplace's approximation, and leaves it where its error matters."""
        return len(self.ladder) > 1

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
        categories = dict(zip(own.labels, own.numbers, strict=True)) if (own := outcome.categories) else None
        return ResponseForm(
            outcome.trials if self.family.bounded else None, outcome.prior, outcome.is_proportion, categories
        )

    def check_same_measure(self, other: Model) -> None:
        super().check_same_measure(other)
        if not isinstance(other, GLMM) and not self.discrete and (self.outcome.prior != 1).any():
            raise ModelError(
                "These weights multiply each row's log-likelihood, where those of a linear model divide its variance, "
                "so the likelihoods cannot be compared."
            )

    def has_density_at(self, value: float) -> bool:
        return value not in self.atoms and not self.family.impossible(np.float64(value))

    def _datasets(self, Y: ArrayLike, covariates: Covariates | None, observed: ArrayLike | None) -> Datasets:
        is_text = self.takes_labels and not isinstance(Y, jax.Array)
        return super()._datasets(self.outcome.from_labels(Y) if is_text else Y, covariates, observed)

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if isinstance(smaller, MixedModel):
            special_cases.limits(self, smaller, pairing)
        super().check_contains(smaller, pairing)

    def null_distribution(self, smaller: Any, pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        return special_cases.null_distribution(self, smaller, pairing, df, seed)

    def comparable_with(self, models: Sequence[Model]) -> tuple[Model, str | None]:
        super().comparable_with(models)
        peers = [model for model in models if isinstance(model, GLMM) and model.joint.groupings]
        return on_one_footing(self, peers, len(peers) < len(models)) if self.joint.groupings else (self, None)


def glmer(
    formula: str,
    data: Data,
    family: str = "binomial",
    link: str | None = None,
    weights: str | ArrayLike | None = None,
    offset: str | ArrayLike | None = None,
    nagq: int | None = None,
    *,
    zero: str | None = None,
    dispersion: str | None = None,
    categories: Sequence[Any] | None = None,
    known: Mapping[str, Any] | None = None,
    contrasts: Any = None,
) -> GLMMFit:
    """Fit a generalized linear mixed model, as in `glmer("cbind(sick, well) ~ period + (1 | herd)", data)`."""
    options = {"zero": zero, "dispersion": dispersion, "categories": categories, "known": known, "contrasts": contrasts}
    return GLMM(formula, data, family, link, weights, offset, nagq, **options).fit()
