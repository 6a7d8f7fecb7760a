"""Responses to what the search starts from, and which datasets have no maximum to search for."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxmix.data.separation import is_separated, signed_rows
from jaxmix.mixed.base.simulation import varied_columns
from jaxmix.mixed.design.matrices import MixedDesign, effects_matrix
from jaxmix.mixed.generalized.likelihood import Observations, Structure
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.mixed.generalized.tiling import Tiling
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.datasets import Datasets

_ALIASED = 1e-10


class Flaw(IntEnum):
    """Why a dataset cannot be fitted. A `CONSTANT` response is at one end of its range in every row.

    `UNMIXED` plus i means that no group of grouping i has both outcomes.
    """

    NONE = 0
    INVALID = 1
    CONSTANT = 2
    ALIASED = 3
    SEPARATED = 4
    UNMIXED = 5


class Arranged(NamedTuple):
    """Datasets in tiles, and by rows: `y` and `present`, (datasets, rows), and X, (datasets or 1, rows, columns)."""

    data: Observations
    y: Floats
    present: Bools
    x: Floats
    flaws: Ints


class Preparation:
    """X is conditioned to orthogonal columns with a mean square of one, and β is `to_coef` times their coefficients."""

    def __init__(self, design: MixedDesign, outcome: Outcome, tiling: Tiling) -> None:
        self._design, self._outcome, self._tiling = design, outcome, tiling
        rows, offset = len(design.source.rows), design.source.offset
        self.to_coef, self._x = design.to_coef * np.sqrt(rows), design.basis.q[None] * np.sqrt(rows)
        values = [grouping.values[:, None] for grouping in design.groupings]
        self.columns = tiling.columns(
            self._x.transpose(2, 0, 1), values, np.zeros((1, rows)) if offset is None else offset[None]
        )
        trials = 1.0 if (outcome.trials == 1).all() else tiling.arrange(outcome.trials[None])
        self.structure = Structure(outcome.density, tiling.groups, self.columns, None, trials)
        self._members = {
            index: effects_matrix(grouping.codes, np.ones((1, rows)), grouping.count).T.tocsr()
            for index, grouping in enumerate(design.groupings)
            if outcome.family.bounded and "Intercept" in grouping.effects
        }

    def arrange(self, datasets: Datasets) -> Arranged:
        outcome, tiling, responses = self._outcome, self._tiling, datasets.responses
        present = np.ones(responses.shape, bool) if datasets.observed is None else datasets.observed
        x, columns, flaws = self._x, None, np.zeros(len(responses), int)
        if datasets.covariates:
            x, values, offset = varied_columns(self._design, datasets.covariates)
            x = x @ self.to_coef
            columns = tiling.columns(x.transpose(2, 0, 1), values, offset)
        with np.errstate(invalid="ignore"):
            invalid = outcome.invalid(responses)
            y = np.where(present & ~invalid, outcome.to_y(responses), 0.0)
        for index, members in self._members.items():
            mixed = (members @ y.T > 0) & (members @ (present & (y < 1)).T > 0)
            flaws[~mixed.any(0)] = Flaw.UNMIXED + index
        if (datasets.covariates or datasets.observed is not None) and x.size:
            eigenvalues = np.linalg.eigvalsh((x * present[:, :, None]).mT @ x)
            flaws[eigenvalues[:, 0] <= _ALIASED * eigenvalues[:, -1]] = Flaw.ALIASED
        # Any other constant has a maximum, which offsets and trials can even make an informative one.
        flaws[(y == 0).all(1) | (outcome.family.bounded & ((y == 1) | ~present).all(1))] = Flaw.CONSTANT
        flaws[(invalid & present).any(1)] = Flaw.INVALID

        # Half a success and half a failure keep the start finite.
        mean = (y * outcome.trials + 0.5) / (outcome.trials + outcome.family.bounded)
        rows = np.stack([y, present * outcome.prior, present * outcome.constant(y), outcome.family.link.apply(mean)])
        y_tiled, weight, constant, start = tiling.arrange(rows)
        data = Observations(y_tiled, weight * tiling.real, constant * tiling.real, start, columns)
        return Arranged(data, y, present, x, flaws)

    def signed(self, x: NDArray[Any], y: Floats) -> NDArray[Any]:
        """The signed matrix of `separation`. A mean count cannot grow without limit, so every row is also a failure."""
        return signed_rows(x, y, 1 - y if self._outcome.family.bounded else np.ones_like(y))

    def flag_separated(self, arranged: Arranged, doubtful: Bools) -> None:
        for dataset in np.flatnonzero(doubtful & (arranged.flaws == Flaw.NONE)):
            present, x = arranged.present[dataset], arranged.x[dataset % len(arranged.x)]
            if is_separated(self.signed(x[present], arranged.y[dataset, present])):
                arranged.flaws[dataset] = Flaw.SEPARATED
