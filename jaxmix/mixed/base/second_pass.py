"""Fitting again those datasets of a batch that a single fit would treat otherwise than the model does.

The first pass looks for nothing, so a complete dataset costs no more for its neighbours' gaps.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmix.data.conditioning import is_estimable
from jaxmix.data.frames import without_missing
from jaxmix.errors import DataError, FormulaError, silenced
from jaxmix.mixed.base.batch import MixedBatch
from jaxmix.mixed.design.identification import check_identified
from jaxmix.mixed.design.lost_rows import RecodedDesign, Remains, own_design
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.numerics.arrays import Ints
from jaxmix.numerics.stages import worth_compiling
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Datasets, Source

_VALUES_AT_ONCE = 1 << 23
_DRAWN_AT_ONCE = 64
_SAME_NULL_DIGITS = 8


def fit_again(batch: MixedBatch, source: Source) -> MixedBatch:
    """Put in their places the fits of the datasets with missing responses, empty cells or too few groups or rows."""
    model, done = batch.model, np.zeros(len(batch), bool)
    for which, datasets in _gathered(source, np.flatnonzero(~batch.converged), model.nobs):
        missing = np.isnan(datasets.responses) & (True if datasets.observed is None else datasets.observed)
        if len(gaps := np.flatnonzero(missing.any(1))):
            own = datasets.take(gaps)
            own = own._replace(observed=without_missing(own.observed, own.responses))
            batch.put(which[gaps], model.fit_source(own, worth_compiling(len(gaps))))
            done[which[gaps]] = True
    if not source.lacks_rows and not model.columns(source.varied).names:
        return batch
    few_rows = (batch.nobs <= model.most_rows_in_doubt) & (batch.nobs > 0) & (batch.failure != Failure.NOT_FINITE)
    doubtful = np.flatnonzero((few_rows | (batch.failure == Failure.ALIASED)) & ~done)
    for which, datasets in _gathered(source, doubtful, model.nobs * (len(model.names) + 1)):
        _fit_own_designs(batch, which, datasets)
    return batch


def _gathered(source: Source, which: Ints, values_each: int) -> Iterator[tuple[Ints, Datasets]]:
    """Some of a source's datasets as NumPy arrays, in parts of bounded size."""
    step = max(1, _VALUES_AT_ONCE // values_each)
    for own in (which[first : first + step] for first in range(0, len(which), step)):
        if isinstance(source, Datasets):
            yield own, jax.tree.map(np.asarray, source.take(own))
        else:
            runs = np.split(own, np.flatnonzero(np.diff(own // _DRAWN_AT_ONCE)) + 1)
            with np.errstate(all="ignore"):
                parts = [Datasets.read_from(source.take(slice(run[0], run[-1] + 1))).take(run - run[0]) for run in runs]
            yield own, jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _fit_own_designs(batch: MixedBatch, which: Ints, datasets: Datasets) -> None:
    """Datasets that lack the same coefficients share a design. One whose variances are in doubt has its own."""
    model, alike = batch.model, defaultdict(list)
    columns = model.columns(datasets.varied)
    datasets = datasets._replace(covariates={name: datasets.covariates[name] for name in columns.names})
    remains = Remains.of(model.design, columns, model.without_empty_rows(datasets))
    for index in np.flatnonzero(remains.in_doubt | remains.null.any((1, 2))).tolist():
        # Adding zero turns −0 into 0.
        null = (remains.null[index].round(_SAME_NULL_DIGITS) + 0.0).tobytes()
        alike[null, index if remains.in_doubt[index] else None].append(index)
    for own in alike.values():
        first = own[0]
        try:
            twin = _twin(model, {name: values[first] for name, values in datasets.covariates.items()}, remains, first)
        except (DataError, FormulaError):
            unnamed = np.isin(batch.failure[which[own]], [Failure.NONE, Failure.NOT_CONVERGED, Failure.NO_RESIDUAL])
            batch.fail(which[own][unnamed], Failure.UNIDENTIFIED)
            continue
        if twin is not model:
            refit = twin.first_pass(datasets.take(np.array(own)), worth_compiling(len(own)))
            batch.put(which[own], refit, is_estimable(model.design.to_coef, remains.null[first]))


def _twin(model: Any, covariates: dict[str, Any], remains: Remains, index: int) -> Any:
    """The model with the fixed columns and the held variances of one dataset's single fit, or that fit's error."""
    design, present = model.design, remains.present[index]
    with silenced():
        own = own_design(design, covariates, present)
        held = check_identified(Nesting(own), model.row_kind)[0]
    if [grouping.effects for grouping in own.groupings] != [grouping.effects for grouping in design.groupings]:
        raise DataError("A level with a random effect of its own is absent.")
    if remains.null[index].any():
        recoding = np.linalg.lstsq(remains.x[index, present], own.x, rcond=1e-5)[0]
        design = RecodedDesign(design, recoding, own)
        if len(own.names) != len(model.names) - round(np.trace(remains.null[index])):
            raise DataError("The predictors are too nearly aliased for the model's conditioning.")
    return model if design is model.design and np.array_equal(held, model.held) else model.with_design(design, held)
