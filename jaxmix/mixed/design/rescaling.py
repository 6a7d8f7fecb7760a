"""Datasets of a batch whose covariates or weights lie on another scale than the model's, as years do beside 0 to 4.

The search takes its steps and its threshold for a zero variance from the design's conditioning, so they need their own.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxmix.data.frames import complete_rows
from jaxmix.errors import DataError, FormulaError, silenced
from jaxmix.mixed.covariance.residual import Independent
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.datasets import Datasets

# In powers of ten. A column of X alone only costs digits, so it may lie further off than one of Z or the weights.
_FAR, _FAR_IN_X = 1.0, 2.5


def rescaled_designs(design: MixedDesign, datasets: Datasets) -> Iterator[tuple[Ints, MixedDesign]]:
    """Group the datasets that are far from the design by their scale, and condition it on the first of each group."""
    source, present = design.source, True if datasets.observed is None else np.asarray(datasets.observed)
    is_weighted = isinstance(design.residual, Independent) and design.residual.scale is not None
    weights = source.roles.get("weights") if is_weighted else None
    formulas = [source.formula, *(part.source.formula for part in design.parts.values())]
    limits = {name: _FAR_IN_X for own in formulas for name in own.fixed.variables}
    limits |= {name: _FAR for own in formulas for term in own.random for name in term.effects.variables}
    classes, means = {}, {}
    for name, values in datasets.covariates.items():
        if (name in limits or name == weights) and source.rows.frame[name].dtype.kind in "iuf":
            column, kept = source.rows.frame[name].to_numpy(float), np.broadcast_to(present, values.shape)
            with np.errstate(all="ignore"):
                mean = means[name] = np.einsum("ij,ij->i", values, kept) / kept.sum(1)
                if name == weights:
                    scale, shift, limit = np.log10(mean / column.mean()) / 2, 0 * mean, _FAR
                else:
                    centred, limit = (values - mean[:, None]) * kept, limits[name]
                    sd = np.sqrt(np.einsum("ij,ij->i", centred, centred) / kept.sum(1))
                    scale = np.where(sd > 1e-12 * abs(mean), np.log10(sd / column.std()), np.nan)
                    shift = (mean - column.mean()) / column.std() / 10 ** (scale.round() + limit)
            # A column that is constant in a dataset has no scale, and is left to the check for aliasing.
            classes[name] = np.where(np.isfinite(scale + shift), np.trunc([scale / limit, shift]), 0.0)
    if not classes or not len(far := np.flatnonzero(np.vstack(list(classes.values())).any(0))):
        return
    groups = np.unique(np.vstack(list(classes.values()))[:, far], axis=1, return_inverse=True)[1].ravel()
    for own in (far[groups == group] for group in range(groups.max() + 1)):
        first, columns = own[0], {}
        for name in (name for name in classes if classes[name][:, first].any()):
            values, mean = datasets.covariates[name][first], means[name][first]
            kept = np.broadcast_to(present, datasets.responses.shape)[first] & ((values > 0) | (name != weights))
            columns[name] = np.where(kept, values, mean)
        if (twin := _conditioned_on(design, columns, weights)) is not None:
            yield own, twin


def _conditioned_on(design: MixedDesign, columns: Mapping[str, Floats], weights: str | None) -> MixedDesign | None:
    """The design with other values in some columns, if it then has the same terms. Splines and scaling stay."""
    frame = design.source.rows.frame.assign(**columns)
    source, residual = design.source._replace(rows=complete_rows(frame, list(frame))), design.residual
    if weights is not None and weights in columns:
        source, residual = source._replace(weights=columns[weights]), Independent.of(columns[weights])
    try:
        with silenced():
            twin = MixedDesign(source, residual, design.states)
    except (DataError, FormulaError):
        return None
    return twin if _terms(design) == _terms(twin) else None


def _terms(design: MixedDesign) -> list[object]:
    effects = [grouping.effects for grouping in design.groupings]
    return [design.fixed.names, design.names, effects, *map(_terms, design.parts.values())]
