"""What linear and generalized mixed models share: the design, and reading parameters and batches against it."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxmix.arguments import whole_number
from jaxmix.data.columns import finite
from jaxmix.data.params import Params, check_keys, coefficients
from jaxmix.errors import DataError, ModelError, SizeLimitError, silenced, suggestion
from jaxmix.formula.parser import Expression
from jaxmix.formula.varying import coded_levels, encode_covariates
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.mixed.base import containment
from jaxmix.mixed.base.batch import MixedBatch
from jaxmix.mixed.base.new_rows import fixed_effects
from jaxmix.mixed.base.second_pass import fit_again
from jaxmix.mixed.design.columns import Columns, formula_parts
from jaxmix.mixed.design.identification import Rows
from jaxmix.mixed.design.lost_rows import RecodedDesign, most_rows_in_doubt
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.design.parameters import named_components, read_factor
from jaxmix.mixed.design.rescaling import rescaled_designs
from jaxmix.mixed.design.source import distinct_visits
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.batching import map_chunks
from jaxmix.numerics.random import Seed
from jaxmix.numerics.stages import worth_compiling
from jaxmix.numerics.streams import MOST_REPLICATES, stream_key
from jaxmix.results.batch import BatchFit
from jaxmix.results.datasets import Datasets, Source
from jaxmix.results.model import Covariates, Model
from jaxmix.results.regression_model import RegressionModel
from jaxmix.results.response import Pairing

_VALUES_PER_DRAW = 1 << 17


class MixedModel(RegressionModel):
    """A model whose linear predictor is offset + Xβ + Zb, with normal random effects b.

    The variances of the `held` effects stay at zero.
    """

    held: Bools
    row_kind: Rows = "normal"

    def __init__(self, formula: str, design: MixedDesign) -> None:
        self.formula, self.design, self.rows = formula, design, design.source.rows
        self.nesting = Nesting(design)

    @property
    def names(self) -> tuple[str, ...]:
        return self.design.names

    @property
    def fixed_effects(self) -> FixedEffects:
        return fixed_effects(self.design.own if isinstance(self.design, RecodedDesign) else self.design)

    @property
    def offsets(self) -> tuple[Expression, ...]:
        return self.design.source.formula.offsets

    @property
    def known(self) -> dict[str, Any] | None:
        """The checked relationships of the groups that have them."""
        return {own.name: own.relatedness.source for own in self.design.groupings if own.relatedness} or None

    def rebuilt(self, change: str | None = None, **arguments: Any) -> Self:
        twin = super().rebuilt(change, **arguments)
        source, data = twin.design.source, twin.origin.data
        if "data" in arguments or not source.visits:
            return twin
        # The rows in use do not show a visit that every group missed.
        given = {} if data is None else distinct_visits(source.formula, data)
        source = source._replace(visits={**source.visits, **given, **self.design.source.visits})
        with silenced():
            design = MixedDesign(source, twin.design.residual, twin.design.states)
        design.notes[:] = [note for note in twin.design.notes if note not in twin.design.term_notes] + design.term_notes
        return twin.with_design(design, twin.held)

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

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> BatchFit:
        datasets = self._datasets(Y, covariates, observed)
        if isinstance(Y, jax.Array) or np.isnan(datasets.responses[:: 1 + datasets.count // 32]).any(1).mean() <= 0.5:
            batch = self.fit_source(datasets, isinstance(Y, jax.Array) or worth_compiling(datasets.count))
        else:
            batch = self._fit_with_gaps(datasets)
        for which, design in rescaled_designs(self.design, datasets) if datasets.covariates else ():
            own = jax.tree.map(np.asarray, datasets.take(which))
            batch.put(which, self.with_design(design, self.held).fit_source(own, worth_compiling(len(which))))
        return batch

    def _fit_with_gaps(self, datasets: Datasets) -> MixedBatch:
        """Where most datasets have missing responses, it is the complete ones that get the second pass."""
        gaps = np.isnan(datasets.responses)
        observed = ~gaps if datasets.observed is None else datasets.observed & ~gaps
        batch = self.fit_source(datasets._replace(observed=observed), worth_compiling(datasets.count))
        if datasets.observed is None and len(complete := np.flatnonzero(~gaps.any(1))):
            batch.put(complete, self.fit_source(datasets.take(complete), worth_compiling(len(complete))))
        return batch

    def fit_source(self, source: Source, on_device: bool) -> MixedBatch:
        return fit_again(self.first_pass(source, on_device), source)

    def first_pass(self, source: Source, on_device: bool) -> MixedBatch:
        """`fit_as_given`, with the batch told of its datasets."""
        batch = self.fit_as_given(source, on_device)
        batch.source, batch.shares_design = source, not source.lacks_rows and not self._used(source.varied)
        return batch

    def fit_as_given(self, source: Source, on_device: bool) -> MixedBatch:
        """Fit every dataset with all of this model's terms. One that has a NaN or cannot estimate a term fails."""
        raise NotImplementedError

    def without_empty_rows(self, datasets: Datasets) -> Datasets:
        """The same, where rows that the covariates leave without a response to give count as not observed."""
        return datasets

    @cached_property
    def most_rows_in_doubt(self) -> int:
        return most_rows_in_doubt(self.design)

    def with_design(self, design: MixedDesign, held: Bools) -> Self:
        twin = copy.copy(self)
        twin.__dict__.update(design=design, nesting=Nesting(design), held=held)
        return twin

    def simulate(
        self, params: Params, n: int = 1, seed: Seed = 0, *, start: int = 0, covariates: Covariates | None = None
    ) -> Floats:
        if whole_number("The number of datasets", n, 1) + whole_number("start", start) > MOST_REPLICATES:
            raise SizeLimitError(f"A seed has {MOST_REPLICATES:,} datasets. Take further ones from another seed.")
        varied, key = self.encode(self._variation(n, covariates)[0]), stream_key(seed)
        sampler, step = self.sampler(params, varied), max(1, min(_VALUES_PER_DRAW // self.nobs, 256))

        def draw(own: slice) -> Floats:
            given = {name: values[own].T for name, values in varied.items()}
            with np.errstate(all="ignore"):
                return sampler.draw(key, start + own.start, own.stop - own.start, given).T

        return np.ascontiguousarray(map_chunks(draw, n, 1 << step.bit_length() - 1))

    def has_pipeline(self, varied: Mapping[str, Any]) -> bool:
        used = self.columns(varied).names
        levels = coded_levels(formula_parts(self.design), self.rows.frame) if used else {}
        labels = {name: list(varied[name]) for name in used if varied[name] is not None}
        same_codes = labels == {name: list(levels[name]) for name in used if name in levels}
        return same_codes and self.columns(varied).on_device

    @cached_property
    def _columns(self) -> dict[frozenset[str], Columns]:
        return {}

    def _used(self, names: Collection[str]) -> frozenset[str]:
        return frozenset(name for name in names if name in self.rows.frame)

    def columns(self, varied: Collection[str]) -> Columns:
        """The design's columns as a function of those of the `varied` ones that it uses."""
        if (names := self._used(varied)) not in self._columns:
            source = self.design.source
            for name in names:
                if name in source.formula.group_columns or name not in self._may_vary:
                    raise DataError(
                        f"covariates can vary predictors, weights, offsets and the n of cbind(y, n - y), but not "
                        f"'{name}': the datasets of a batch share their groups. Build a model for each."
                    )
            self._columns[names] = Columns.of(self.design, names)
        return self._columns[names]

    @property
    def _may_vary(self) -> set[str]:
        """In `cbind(y, n - y)`, n states the trials whatever the successes are."""
        source = self.design.source
        sides = [set(part.variables) for part in source.formula.response]
        trials = sides[0] ^ sides[1] if len(sides) == 2 and sides[0] & sides[1] else set()
        allowed = {*source.formula.predictor_columns, *source.roles.values(), *trials}
        return allowed - (set(source.formula.response_columns) - trials if len(sides) == 2 else set())

    def encode(self, covariates: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Turn columns of shape (datasets, rows) into the numbers and level codes that `columns` takes."""
        if not self.columns(covariates).names:
            return {}
        encoded = encode_covariates(formula_parts(self.design), self.rows.frame, covariates)
        return {name: values.T for name, values in encoded.items()}

    def _datasets(self, Y: ArrayLike, covariates: Covariates | None, observed: ArrayLike | None) -> Datasets:
        responses = self.rows.align(Y, "Y", leading=1, keep_jax=True)
        if responses.ndim != 2:
            raise DataError(f"Y must have shape (datasets, {self.nobs}), not {responses.shape}.")
        given, present = self._variation(len(responses), covariates, observed)
        varied = self.encode(given)
        for name, values in varied.items():
            if (missing := np.isnan(values) if values.dtype.kind == "f" else values < 0).any():
                # A row with a gap is dropped, as in a single fit. Any usable value may stand in for the gap.
                varied[name] = np.where(
                    missing, self.encode({name: self.rows.frame[name].to_numpy()[None]})[name], values
                )
                present = ~missing if present is None else present & ~missing
        return Datasets(responses, varied, present)

    def read_effects(self, params: Params, others: Sequence[str]) -> tuple[Floats, Floats]:
        """Return the coefficients and a square root of the conditioned covariances. `others` are further keys."""
        check_keys(params, "params", [*others, *(["coef"] if self.names else [])], ["coef", "sd", "cor", "cov"])
        return coefficients(params.get("coef", {}), self.names, "params['coef']"), read_factor(self.design, params)

    def _named_effects(self, coef: Floats, factor: Floats) -> dict[str, float]:
        values = {**dict(zip(self.names, coef, strict=True)), **named_components(self.design, factor)}
        return {name: float(value) for name, value in values.items()}
