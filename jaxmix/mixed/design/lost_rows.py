"""What a dataset of a batch can no longer estimate, for lack of rows or through its own covariates.

Cheap signs pick out the few datasets in question. Their designs are then built and checked as a single fit's is.
"""

from collections.abc import Mapping
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmix.data.conditioning import null_projector, orthonormalize
from jaxmix.data.frames import complete_rows
from jaxmix.formula.varying import coded_levels
from jaxmix.mixed.design.columns import Columns, formula_parts
from jaxmix.mixed.design.matrices import Grouping, MixedDesign, effects_matrix
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.results.datasets import Datasets

_SPANNED = 1e-10


def most_rows_in_doubt(design: MixedDesign) -> int:
    """A dataset with more rows than this, and with X of full rank, can estimate all the model's variances."""
    rows, q, bounds = len(design.source.rows), design.basis.q, [len(design.names) + 1]
    for grouping in design.groupings:
        values = design.whitened_values(grouping)
        if ((values @ q) ** 2).sum() < (1 - _SPANNED) * (values * values).sum():
            return rows
        sizes = np.sort(np.bincount(grouping.codes))[::-1]
        bounds += [np.minimum(sizes, _widest(grouping)).sum(), sizes[:-1][: max(len(design.names), 1)].sum()]
    for one, other in permutations(design.groupings, 2):
        bounds.append(sparse.csr_array((np.ones(rows), (one.codes, other.codes))).max(axis=1).sum())
    return int(max((bound for bound in bounds if bound < rows), default=rows))


class Remains(NamedTuple):
    """The rows `present` in some datasets, and their conditioned `x` there, (datasets, rows, columns).

    `null` projects on the coefficients that a dataset cannot see. `in_doubt` marks one that may lack a variance.
    """

    present: Bools
    x: Floats
    null: Floats
    in_doubt: Bools

    @classmethod
    def of(cls, design: MixedDesign, columns: Columns, datasets: Datasets) -> "Remains":
        tile = datasets.tile(0, datasets.count)
        with np.errstate(all="ignore"):
            rows = columns.at(tile.covariates)
        present = (rows.weights != 0) & (True if tile.observed is None else tile.observed)
        present = np.broadcast_to(present, tile.responses.shape)
        x, *values = (np.where(present, own, 0.0).T for own in (rows.x, *rows.values))
        whole = _group_signs(design, np.ones((len(present), 1), bool))
        in_doubt = (_group_signs(design, present) != whole).any(0) | (present.sum(0) <= len(design.names) + 1)
        for grouping, own in zip(design.groupings, values, strict=True):
            for _, block in grouping.covariance.placed:
                in_doubt |= null_projector(own[..., block]).any((1, 2))
        return cls(present.T, x, null_projector(x), in_doubt)


def _widest(grouping: Grouping) -> int:
    return max(block.size for block in grouping.covariance.blocks)


def _group_signs(design: MixedDesign, present: Bools) -> Floats:
    """Numbers, (signs, datasets), that differ from the whole design's where a rule of identification may apply."""

    def sizes(grouping: Grouping) -> Floats:
        return effects_matrix(grouping.codes, np.ones((1, len(present))), grouping.count).T @ present

    all_sizes = [sizes(grouping) for grouping in design.groupings]
    levels = [np.count_nonzero(own, axis=0) for own in all_sizes]
    few_rows = [np.minimum(own.max(0), _widest(g) + 1) for own, g in zip(all_sizes, design.groupings, strict=True)]
    few_levels = [np.minimum(own, max(len(design.names), 1) + 1) for own in levels]
    return np.array([*few_rows, *few_levels, *(one * (one == other) for one, other in combinations(levels, 2))])


def own_design(design: MixedDesign, covariates: Mapping[str, Floats], present: Bools) -> MixedDesign:
    """The design of one dataset's single fit, from its encoded covariates. Splines and scaling stay the model's."""
    frame, levels = design.source.rows.frame, coded_levels(formula_parts(design), design.source.rows.frame)

    def decoded(name: str, values: Floats) -> pd.Categorical | Floats:
        if name in levels:
            return pd.Categorical.from_codes(values, levels[name])
        if frame[name].dtype.kind in "iub" and np.array_equal(values.astype(frame[name].dtype), values):
            return values.astype(frame[name].dtype)
        return values

    own = frame[present].assign(**{name: decoded(name, values[present]) for name, values in covariates.items()})
    source = design.source._replace(rows=complete_rows(own, list(own)), weights=None, offset=None, zero_weights=0)
    return MixedDesign(source, states=design.states)


class RecodedDesign(MixedDesign):
    """A design whose fixed columns, those of `own`, are another's conditioned ones times `recoding`."""

    _original: MixedDesign
    recoding: Floats
    own: MixedDesign

    def __init__(self, design: MixedDesign, recoding: Floats, own: MixedDesign) -> None:
        basis = orthonormalize(design.basis.q @ recoding)
        self.__dict__.update(design.__getstate__(), basis=basis, whole_basis=basis, names=own.names)
        self.__dict__.update(_original=design, recoding=recoding, own=own)

    @property
    def conditioning(self) -> Floats:
        return (self.recoding @ self.to_coef).T @ self._original.conditioning

    @property
    def x(self) -> Floats:
        return self._original.x @ self._original.to_coef @ self.recoding
