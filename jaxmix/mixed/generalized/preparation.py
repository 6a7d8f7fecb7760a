"""A tile of datasets to the rows that the likelihood takes, and which datasets have no maximum to search for."""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmix.data.separation import is_separated
from jaxmix.distributions.record import Family
from jaxmix.mixed.design import columns as design_columns
from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.divergence import is_one_sided, needs_mixed_groups, signed, within_groups
from jaxmix.mixed.generalized.integration.rules import Rule
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.likelihood import Columns, Observations, Structure, own_columns
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.mixed.generalized.rows import stacked
from jaxmix.mixed.generalized.tiling import Tiling
from jaxmix.mixed.generalized.values import Conversion
from jaxmix.numerics.arrays import AnyArray, namespace, pad
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import diagonal, sum_products
from jaxmix.numerics.linear_maps import linear_map
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile

_ALIASED = 1e-10


class Arranged(NamedTuple):
    """`overlaps` marks datasets that are known not to be separated."""

    data: Observations
    nobs: AnyArray
    failure: AnyArray
    overlaps: AnyArray


class Preparation(NamedTuple):
    """`source` and `real` are those of the `Tiling`. `members` sum the rows of each group that must have two outcomes.

    Each X is conditioned to orthogonal columns with a mean square of one. `centring` is that of the `Conversion`.
    """

    outcome: Outcome
    columns: design_columns.Columns
    layout: Layout
    centring: AnyArray
    source: AnyArray
    real: AnyArray
    members: list[Any]

    @classmethod
    def of(
        cls, design: MixedDesign, outcome: Outcome, columns: design_columns.Columns, tiling: Tiling, to: Conversion
    ) -> Self:
        """The `outcome` is in lanes."""
        rows = np.arange(len(design.source.rows))
        members = [
            linear_map(np.ones(1), grouping.codes, rows, (grouping.count, len(rows)))
            for grouping in design.groupings
            if needs_mixed_groups(outcome.family) and "Intercept" in grouping.effects and not grouping.relatedness
        ]
        return cls(outcome, columns, to.layout, to.centring, tiling.source, tiling.real, members)

    def structure(self, design: MixedDesign, tiling: Tiling, rule: Rule | None) -> Structure:
        """What the datasets share, unless they have their own."""
        outcome, columns = self.outcome, self._conditioned(_rows_of(design))
        columns = self._in_tiles(columns._replace(x=pad(columns.x, tiling.width)))
        trials = 1.0 if (outcome.trials == 1).all() else self._tiled(outcome.trials)
        return Structure(self.layout, tiling.groups, columns, rule, trials, self._tiled(outcome.prior) * self.real)

    def _tiled(self, values: AnyArray) -> AnyArray:
        """(..., rows, lanes) becomes (..., depth, tiles, lanes)."""
        return values[..., self.source, :]

    def _conditioned(self, rows: RowValues) -> Columns:
        """The values of Z are the mean's and then the zero part's."""
        xp, root, values = namespace(rows.x), np.sqrt(len(rows.offset)), tuple(rows.values)
        parts = {
            name: Columns(root * rows.parts[name].x, (), rows.parts[name].offset) for name in self.layout.regressions
        }
        x = root * rows.x
        if self.centring is not None:
            x = xp.tensordot(self.centring, xp.concatenate([xp.ones((1, *x.shape[1:])), x]), (0, 0))
        return Columns(
            x, values + (tuple(rows.parts["zero"].values) if self.layout.members else ()), rows.offset, parts
        )

    def _in_tiles(self, columns: Columns) -> Columns:
        x, values, offset, parts = tiled = jax.tree.map(self._tiled, columns)
        if not self.layout.members:
            return tiled
        own = len(self.columns.values)

        def merged(members: tuple[int, ...]) -> AnyArray:
            blocks = [stacked(values[index], in_zero=index >= own) for index in members]
            xp, lanes = namespace(*blocks), max(block.shape[-1] for block in blocks)
            return xp.concatenate([xp.broadcast_to(block, (*block.shape[:-1], lanes)) for block in blocks])

        values = tuple(None if values[members[0]] is None else merged(members) for members in self.layout.members)
        return Columns(jax.tree.map(stacked, x), values, jax.tree.map(stacked, offset), parts)

    def arrange(self, tile: Tile) -> Arranged:
        xp, responses, outcome = namespace(tile.responses), tile.responses, self.outcome.at(tile.covariates)
        family, present = outcome.family, xp.ones(responses.shape, bool) if tile.observed is None else tile.observed
        lacks_rows = tile.observed is not None or bool(outcome.terms)
        if outcome.terms:
            present = present & (outcome.trials != 0) & (outcome.prior != 0)
        invalid = outcome.invalid(responses) | xp.isnan(outcome.trials * outcome.prior)
        y = xp.where(present & ~invalid, outcome.to_y(responses), family.filler)
        trials = xp.where(present, outcome.trials, 1.0) if "trials" in outcome.terms else outcome.trials
        weight = xp.where(present, outcome.prior, 0.0)

        no, columns, total = present[0] & False, None, 0.0
        aliased = overlaps = no
        if lacks_rows or self.columns.names or family.hurdle or not family.concave:
            rows = self._conditioned(self.columns.at(tile.covariates))
            aliased, overlaps = self._ranks(rows, y, present, lacks_rows)
            if lacks_rows or self.columns.names:
                columns = self._own_columns(rows, present)
                total = sum(leaf.reshape(-1, leaf.shape[-1]).sum(0) for leaf in jax.tree.leaves(columns))

        unmixed, empty, counted = no, no, xp.where(present, y, 0.0)
        for members in self.members:
            unmixed = unmixed | ~(within_groups(family, members.__matmul__, counted, present) > 0).any(0)
        for kind in family.needs(y).values():
            empty = empty | ~(kind & present).any(0)
        causes = {
            Failure.NOT_FINITE: ~xp.isfinite(total + 0 * xp.where(present, responses, 0.0).sum(0)),
            Failure.IMPOSSIBLE_VALUE: (invalid & present).any(0),
            Failure.TOO_FEW_ROWS: ~present.any(0),
            Failure.NO_RESIDUAL: _is_degenerate(family, y, present),
            Failure.EMPTY_CATEGORY: empty,
            Failure.ALIASED: aliased,
            Failure.SEPARATED: unmixed,
        }
        failure = xp.zeros(y.shape[1], np.int32)
        for cause, holds in reversed(causes.items()):
            failure = xp.where(holds, np.int32(cause), failure)

        if outcome.is_bernoulli:
            start, constant = xp.where(y > 0, family.link.apply(0.75), family.link.apply(0.25)), 0 * y[0]
        else:
            start, constant = family.start(y, trials), (weight * outcome.density.constant(y, trials)).sum(0)
        own_weight = self._tiled(weight) * self.real if lacks_rows else None
        own_trials = self._tiled(trials) if "trials" in outcome.terms else None
        start = stacked(self._tiled(start)) if self.layout.members else self._tiled(start)
        data = Observations(self._tiled(y), constant, start, own_weight, own_trials, columns)
        return Arranged(data, present.sum(0), failure, overlaps)

    def _ranks(self, rows: Columns, y: AnyArray, present: AnyArray, lacks_rows: bool) -> tuple[AnyArray, AnyArray]:
        """Whether some X is aliased, and whether the rows that hold η from both sides rule out separation."""
        family, recipes, aliased = self.outcome.family, {"mean": self.columns, **self.columns.parts}, present[0] & False
        informative = present & (y != 0) if family.hurdle else present
        for name, own in {"mean": rows, **rows.parts}.items():
            if lacks_rows or recipes[name].x.matrices or (family.hurdle and name != "zero"):
                aliased = aliased | _is_aliased(own.x, present if name == "zero" else informative)
        if family.concave or family.lowest is None:
            return aliased, aliased & False
        return aliased, ~_is_aliased(rows.x, informative & ~is_one_sided(family, y))

    def _own_columns(self, rows: Columns, present: AnyArray) -> Columns:
        """The columns that vary, in tiles."""
        xp, recipe = namespace(present), self.columns

        def own(values: AnyArray, varies: Any) -> AnyArray:
            return xp.where(present, values, 0.0) if varies else None

        def fixed(rows: Columns, recipe: design_columns.Columns) -> Columns:
            return Columns(own(rows.x, recipe.x.matrices), (), own(rows.offset, recipe.offsets or recipe.offset_name))

        varies = [bool(part.matrices) for part in recipe.values]
        if self.layout.members:
            varies = [any(varies) or any(part.matrices for part in recipe.parts["zero"].values)] * len(rows.values)
        parts = {name: fixed(part, recipe.parts[name]) for name, part in rows.parts.items()}
        return self._in_tiles(fixed(rows, recipe)._replace(values=tuple(map(own, rows.values, varies)), parts=parts))


def _rows_of(design: MixedDesign) -> RowValues:
    offset = np.zeros(len(design.source.rows)) if design.source.offset is None else design.source.offset
    values = [grouping.values[..., None] for grouping in design.groupings]
    parts = {name: _rows_of(part) for name, part in design.parts.items()}
    return RowValues(design.basis.q.T[..., None], values, offset[:, None], None, parts=parts)


def _is_aliased(x: AnyArray, among: AnyArray) -> AnyArray:
    if not len(x):
        return among[0] & False
    seen = namespace(among).where(among, x, 0.0)
    gram = sum_products(seen, seen)
    return (inverse_root(gram, _ALIASED)[1] <= _ALIASED * diagonal(gram).max(0)).any(0)


def _is_degenerate(family: Family, y: AnyArray, present: AnyArray) -> AnyArray:
    """Whether y keeps to an end of its range or, as a measurement, to one value.

    Any other constant count has a maximum, which offsets and trials can even make an informative one.
    """
    xp, ends = namespace(y), (family.lowest, family.highest, 0.0 if family.zero else None)
    if not family.discrete:
        return xp.where(present, y, np.inf).min(0) == xp.where(present, y, -np.inf).max(0)
    return reduce(or_, (~(present & (y != end)).any(0) for end in ends if end is not None))


def predictors_separate(structure: Structure, data: Observations) -> bool:
    """Decide by a linear program, for NumPy arrays with one lane."""
    present = np.asarray(structure.weight if data.weight is None else data.weight) > 0
    x = np.asarray(own_columns(structure, data).x)[:, : len(present)][:, present].T
    return is_separated(signed(structure.family, x, data.y[present])[0])
