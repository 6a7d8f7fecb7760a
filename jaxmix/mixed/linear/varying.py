"""Batches of a linear mixed model in which each dataset has its own predictors or lacks some of the rows."""

import jax
import numpy as np

from jaxmix.mixed.base.simulation import varied_columns
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.likelihood import Varying
from jaxmix.mixed.linear.engine import ROUNDING, Datasets, Engine, Prepared
from jaxmix.mixed.solvers.planning import plan_from_rows
from jaxmix.mixed.solvers.products import Cells, cross_products
from jaxmix.mixed.solvers.route import Readout
from jaxmix.numerics.arrays import Bools, Floats, pad
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.packing import pack

_VALUES_PER_CALL = 1 << 19
_ALIASED = 1e-10
_GUESS = 0.5

_cross_products = compiled(cross_products)


class VaryingEngine(Engine):
    """Every dataset keeps the model's conditioning, and a row that it lacks has a weight of zero."""

    def __init__(self, nesting: Nesting, reml: bool, held: Bools) -> None:
        design = nesting.design
        plan = plan_from_rows(nesting, len(design.names) + 1)
        self._order = order = plan.order
        nested = sum(design.groupings[index].width for index in order.nested)
        dense = nesting.crossed_effects(order) + len(design.names) + 1
        values = len(design.source.rows) * (len(design.names) + nested + 2)
        self._cells, pairs, coupling = None, None, order.counts[order.nested[0]] * (nested + dense)
        if plan.sparse_levels:
            pairs, places = nesting.crossed_pairs(order, plan.sparse_levels)
            self._cells, coupling = Cells(pairs, places[:, None]), pairs.columns.size
        values += nested * coupling + dense**2
        lanes = 1 << min(7, max(0, (_VALUES_PER_CALL // values).bit_length() - 1))
        structure = Varying(order, nesting.chain_parents(order), pairs, np.float64(reml))
        super().__init__(nesting, reml, held, Readout(design.to_coef), structure, lanes)
        self.memory = plan.memory

    @property
    def _datasets_per_pass(self) -> int:
        return self.lanes

    def _reduce(self, datasets: Datasets) -> Prepared:
        design, (count, rows) = self.design, datasets.responses.shape
        x, values, offset = design.x[None], [group.values[:, None] for group in design.groupings], design.source.offset
        if datasets.covariates:
            x, values, offset = varied_columns(design, datasets.covariates)
        observed = np.ones((count, rows), bool) if datasets.observed is None else datasets.observed
        scale = observed * (1.0 if design.scale is None else design.scale)
        y = np.where(observed, datasets.responses - (0.0 if offset is None else offset), 0.0) * scale
        x = (x @ design.to_coef) * scale[:, :, None]

        gram = x.mT @ x
        eigenvalues = np.linalg.eigvalsh(gram)
        estimable = (eigenvalues[:, :1] > _ALIASED * eigenvalues[:, -1:]).all(1)
        gram[~estimable] = np.eye(x.shape[2])
        least_squares = np.linalg.solve(gram, x.mT @ y[:, :, None])
        residuals = y - (x @ least_squares)[:, :, 0]
        squares, nobs = np.einsum("dr,dr->d", residuals, residuals), observed.sum(1)
        unit = np.sqrt(squares / nobs)
        usable = estimable & (squares > ROUNDING * np.einsum("dr,dr->d", y, y)) & (nobs > x.shape[2] + 1)

        border = np.concatenate([x.T, (residuals.T / unit)[None]])
        scaled = [self._widen((effects * scale).transpose(0, 2, 1)) for effects in values]
        codes = [grouping.codes for grouping in design.groupings]
        dense, chain, sparse = _cross_products(
            self._order, codes, scaled, self._widen(border), np.ones((rows, 1)), self._cells
        )
        products = (dense, chain, sparse and sparse.values)
        df = (nobs - self.reml * x.shape[2]).astype(float)
        statistics = pack((*jax.tree.map(lambda part: np.asarray(part)[..., :count], products), df))
        guess = np.eye(design.spans[-1].stop)[:, :, None] * np.full(count, _GUESS)
        constant = self._conditioning + np.log(np.where(observed, scale, 1.0)).sum(1)
        return Prepared(statistics, guess, least_squares[:, :, 0].T, unit, df, constant, usable)

    def _widen(self, array: Floats) -> Floats:
        return pad(array, *array.shape[:-1], self.lanes)
