"""What a model does for many datasets: checking them, and handing them to a batch."""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.frames import without_missing
from jaxmix.data.params import Params
from jaxmix.errors import DataError, ModelError, listed, silenced
from jaxmix.mediation.batch import MediationBatch, fit_batch
from jaxmix.mediation.design.comparison import Comparison
from jaxmix.mediation.design.params import read_params
from jaxmix.mediation.design.simulation import Sampler, Template
from jaxmix.mediation.results.tables import Analysis
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Datasets, Source
from jaxmix.results.model import Covariates

_EXPOSURES_CHECKED = 256


class Batched(Analysis):
    """`_arguments` are those of the constructor, apart from the data."""

    _arguments: dict[str, Any]

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> MediationBatch:
        """Fit every dataset of `Y`, of shape (datasets, rows, mediators + 1). NaN is a missing value."""
        responses = self._aligned(Y, "Y", leading=1)
        given, used = self._variation(len(responses), covariates, observed)
        varied, optional = self._encoded(given), self.roles.may_be_missing
        required = [values for name, values in varied.items() if name not in optional]
        used = without_missing(used, *required, *([] if optional else [responses]))
        self._check_exposures(varied, used)
        gappy = [name for name in varied if name in optional and np.isnan(varied[name]).any()]
        batch = fit_batch(self._allowing_gaps(gappy), self.method, Datasets(responses, varied, used))
        lacking = (batch.failure == Failure.COLLINEAR) & bool(given or used is not None)
        for index in np.flatnonzero(lacking)[:, None]:
            present = np.ones((1, self.nobs), bool) if used is None else used[index]
            own = {name: values[index] for name, values in given.items()}
            with silenced(), suppress(DataError, ModelError):
                if (twin := self._without_absent_levels(own, present[0])) is not None:
                    own = {name: np.where(present, own[name], twin.rows.frame[name].to_numpy()) for name in own}
                    batch.put(index, twin.fit_many(responses[index], covariates=own, observed=present))
        return batch

    def has_pipeline(self, varied: Mapping[str, Any]) -> bool:
        """Drawing the data is a large share of the work only under the delta method."""
        design, roles = self.design, self.roles
        is_plain = design.groups is None and not design.system.pooled and self.method.name == "sobel"
        numbers = all(levels is None and name not in design.levels for name, levels in varied.items())
        return is_plain and numbers and design.levels.keys().isdisjoint(roles.covariates)

    def sampler(self, params: Params, varied: Collection[str] = ()) -> Sampler:
        return Sampler(
            Template.of(self.design, varied), read_params(self.design, params).parameters, self.design.system
        )

    def fit_source(self, source: Source, on_device: bool) -> MediationBatch:
        if self.roles.x in source.varied:
            self._check_exposures(Datasets.read_from(source.take(slice(_EXPOSURES_CHECKED))).covariates, None)
        return fit_batch(self.estimands, self.method, source)

    def _check_exposures(self, varied: Mapping[str, NDArray[Any]], used: Bools | None) -> None:
        if (x := varied.get(self.roles.x)) is None:
            return
        if self.design.pairs is not None:
            raise ModelError(
                "In the two-condition design the exposure pairs the rows, so it cannot differ between datasets."
            )
        if reason := self.estimands.unsuited(x if used is None else x[used], reach=0):
            raise ModelError(f"The exposures of this batch are unlike those of the model's data. {reason}")

    def _allowing_gaps(self, predictors: list[str]) -> Comparison:
        estimands = copy.copy(self.estimands)
        estimands.design = self.design.allowing_gaps(predictors) if predictors else self.design
        return estimands

    def _without_absent_levels(self, given: Mapping[str, NDArray[Any]], present: Bools) -> Self | None:
        """This model without the covariates' levels that a dataset lacks, if it lacks any.

        Their rows stay under another label, so that the values compared and the compiled shapes are the model's.
        """
        frame, changed = self.rows.frame, {}
        for name in self.design.levels.keys() & self.roles.covariates:
            labels = (given[name][0] if name in given else frame[name].to_numpy())[present]
            if not (seen := frame[name].isin(labels) | frame[name].isna()).all():
                changed[name] = frame[name].where(seen, labels[~pd.isna(labels)][0])
        build: Any = type(self)
        return build(frame.assign(**changed), **self._arguments) if changed else None

    def _aligned(self, values: ArrayLike, what: str, leading: int) -> Floats:
        shape = (*["datasets"] * leading, self.nobs, len(self.roles.responses))
        array = self.rows.align(values, what, leading)
        if array.shape[leading:] != shape[leading:]:
            raise DataError(
                f"{what} must have shape ({', '.join(map(str, shape))}), not {array.shape}. "
                f"Its last axis holds {listed(self.roles.responses)}."
            )
        return array

    def _encoded(self, covariates: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        encoded = {}
        for name, values in covariates.items():
            if name not in self.roles.predictors:
                raise DataError(f"Only {listed(self.roles.predictors)} can differ between datasets, not '{name}'.")
            if name in self.design.levels or values.dtype.kind not in "biuf":
                values = self.design.encode(name, pd.Series(values.ravel(), name=name)).reshape(values.shape)
            encoded[name] = values if name in self.design.levels else values.astype(float, copy=False)
        return encoded
