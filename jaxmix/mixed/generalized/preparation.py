"""A tile of datasets to the rows that the likelihood takes, and which datasets have no maximum to search for."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from jaxmix.data.separation import is_separated, signed_rows
from jaxmix.mixed.design import columns as design_columns
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.integration.rules import Rule
from jaxmix.mixed.generalized.likelihood import Columns, Observations, Structure, own_columns
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.mixed.generalized.tiling import Tiling
from jaxmix.numerics.arrays import AnyArray, Floats, namespace, pad
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import diagonal, matmul, transpose
from jaxmix.numerics.linear_maps import linear_map
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile

_ALIASED = 1e-10


class Arranged(NamedTuple):
    data: Observations
    nobs: AnyArray
    failure: AnyArray


class Preparation(NamedTuple):
    """`source` and `real` are those of the `Tiling`. `members` sum the rows of each group that must have both outcomes.

    X is conditioned to orthogonal columns with a mean square of one.
    """

    outcome: Outcome
    columns: design_columns.Columns
    source: AnyArray
    real: AnyArray
    members: list[Any]

    @classmethod
    def of(cls, design: MixedDesign, outcome: Outcome, columns: design_columns.Columns, tiling: Tiling) -> Self:
        rows = np.arange(len(design.source.rows))
        members = [
            linear_map(np.ones(1), grouping.codes, rows, (grouping.count, len(rows)))
            for grouping in design.groupings
            if outcome.family.bounded and "Intercept" in grouping.effects and not grouping.relatedness
        ]
        return cls(outcome.in_lanes(design.source, columns.names), columns, tiling.source, tiling.real, members)

    def structure(self, design: MixedDesign, tiling: Tiling, rule: Rule | None) -> Structure:
        """What the datasets share, unless they have their own."""
        outcome, x = self.outcome, design.basis.q.T * np.sqrt(len(design.basis.q))
        offset = np.zeros(x.shape[1]) if design.source.offset is None else design.source.offset
        columns = Columns(pad(x, tiling.width), tuple(grouping.values for grouping in design.groupings), offset)
        columns = jax.tree.map(lambda values: self._tiled(values[..., None]), columns)
        trials = 1.0 if (outcome.trials == 1).all() else self._tiled(outcome.trials)
        return Structure(outcome.density, tiling.groups, columns, rule, trials, self._tiled(outcome.prior) * self.real)

    def _tiled(self, values: AnyArray) -> AnyArray:
        """(..., rows, lanes) becomes (..., depth, tiles, lanes)."""
        return values[..., self.source, :]

    def arrange(self, tile: Tile) -> Arranged:
        xp, responses, outcome = namespace(tile.responses), tile.responses, self.outcome.at(tile.covariates)
        family, present = outcome.family, xp.ones(responses.shape, bool) if tile.observed is None else tile.observed
        lacks_rows = tile.observed is not None or bool(outcome.terms)
        if outcome.terms:
            present = present & (outcome.trials != 0) & (outcome.prior != 0)
        invalid = outcome.invalid(responses) | xp.isnan(outcome.trials * outcome.prior)
        y = xp.where(present & ~invalid, outcome.to_y(responses), 0.0)
        trials = xp.where(present, outcome.trials, 1.0) if "trials" in outcome.terms else outcome.trials
        weight = xp.where(present, outcome.prior, 0.0)
        columns, aliased, total = self._own_columns(tile, present, lacks_rows)

        shortfall, unmixed = xp.where(present, 1 - y, 0.0), aliased & False
        for members in self.members:
            unmixed = unmixed | ~((members @ y) * (members @ shortfall) > 0).any(0)
        causes = {
            Failure.NOT_FINITE: ~xp.isfinite(total + 0 * xp.where(present, responses, 0.0).sum(0)),
            Failure.IMPOSSIBLE_VALUE: (invalid & present).any(0),
            Failure.TOO_FEW_ROWS: ~present.any(0),
            # Any other constant has a maximum, which offsets and trials can even make an informative one.
            Failure.NO_RESIDUAL: (y.sum(0) == 0) | (family.bounded & (shortfall.sum(0) == 0)),
            Failure.ALIASED: aliased,
            Failure.SEPARATED: unmixed,
        }
        failure = xp.zeros(y.shape[1], np.int32)
        for cause, holds in reversed(causes.items()):
            failure = xp.where(holds, np.int32(cause), failure)

        # Half a success and half a failure keep the start finite.
        if outcome.is_bernoulli:
            start, constant = xp.where(y > 0, family.link.apply(0.75), family.link.apply(0.25)), 0 * y[0]
        else:
            start = family.link.apply((y * trials + 0.5) / (trials + family.bounded))
            constant = (weight * outcome.density.constant(y, trials)).sum(0)
        own_weight = self._tiled(weight) * self.real if lacks_rows else None
        own_trials = self._tiled(trials) if "trials" in outcome.terms else None
        data = Observations(self._tiled(y), constant, self._tiled(start), own_weight, own_trials, columns)
        return Arranged(data, present.sum(0), failure)

    def _own_columns(self, tile: Tile, present: AnyArray, lacks_rows: bool) -> tuple[Columns | None, Any, Any]:
        """The columns that vary, whether X is aliased, and a sum that is finite if the columns are."""
        xp, recipe, aliased = namespace(present), self.columns, present[0] & False
        if not lacks_rows and not recipe.names:
            return None, aliased, 0.0
        rows = recipe.at(tile.covariates)
        x = rows.x * np.sqrt(len(present))
        if len(x) and (lacks_rows or recipe.x.matrices):
            seen = xp.where(present, x, 0.0)
            gram = matmul(seen, transpose(seen))
            aliased = (inverse_root(gram, _ALIASED)[1] <= _ALIASED * diagonal(gram).max(0)).any(0)

        def own(values: AnyArray, varies: Any) -> AnyArray:
            return self._tiled(xp.where(present, values, 0.0)) if varies else None

        values = tuple(own(values, part.matrices) for values, part in zip(rows.values, recipe.values, strict=True))
        columns = Columns(own(x, recipe.x.matrices), values, own(rows.offset, recipe.offsets or recipe.offset_name))
        return columns, aliased, sum(leaf.reshape(-1, leaf.shape[-1]).sum(0) for leaf in jax.tree.leaves(columns))


def signed(x: NDArray[Any], y: Floats, bounded: bool) -> NDArray[Any]:
    """The signed matrix of `separation`. A mean count cannot grow without limit, so every row is also a failure."""
    return signed_rows(x, y, 1 - y if bounded else np.ones_like(y))


def predictors_separate(structure: Structure, data: Observations) -> bool:
    """Decide by a linear program, for NumPy arrays with one lane."""
    present = np.asarray(structure.weight if data.weight is None else data.weight) > 0
    x = np.asarray(own_columns(structure, data).x)[:, present].T
    return is_separated(signed(x, data.y[present], structure.family.bounded))
