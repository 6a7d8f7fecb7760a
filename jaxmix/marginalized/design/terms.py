"""The regressions of a model, and their columns at every step.

θ holds coefficients of orthogonal columns with unit mean square, so that no answer depends on a covariate's units.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.conditioning import orthonormalize, report_aliased
from jaxmix.errors import DataError, ModelError
from jaxmix.formula.design import Design, build_design, evaluate
from jaxmix.formula.parser import Formula
from jaxmix.marginalized.design.panel import Panel
from jaxmix.numerics.arrays import Floats, Ints

LAG = "lag"
_FAR_OUT = 5


@dataclass(frozen=True)
class Regression:
    """A design, less its aliased columns. The coefficients of `names` are `transform @ θ`.

    With `adds_constant`, a column of ones goes before the design's own.
    """

    design: Design
    adds_constant: bool
    kept: Ints
    names: tuple[str, ...]
    term_of: tuple[str, ...]
    transform: Floats

    def raw(self, frame: pd.DataFrame) -> Floats:
        """The columns of `names` for other rows."""
        return _with_constant(self.design.matrix(frame), self.adds_constant)[:, self.kept]


def _with_constant(matrix: Floats, wanted: bool) -> Floats:
    return np.column_stack([np.ones(len(matrix)), matrix]) if wanted else matrix


def _regression(formula: Formula, frame: pd.DataFrame, needs_constant: bool) -> tuple[Regression, Floats, list[str]]:
    design, matrix = build_design(formula.fixed, frame)
    adds_constant = needs_constant and design.names[:1] != ("Intercept",)
    matrix = _with_constant(matrix, adds_constant)
    names = ["Intercept"] * adds_constant + list(design.names)
    term_of = ["Intercept"] * adds_constant + [term.name for term in design.terms for _ in term.columns]
    basis = orthonormalize(matrix)
    if not len(basis.kept):
        raise ModelError(f"The formula '{formula.text}' has no terms. Write '~ 1' for a constant.")
    notes = report_aliased(names, basis)[1]
    names_kept, terms_kept = (tuple(labels[i] for i in basis.kept) for labels in (names, term_of))
    scale = np.sqrt(len(matrix))
    regression = Regression(design, adds_constant, basis.kept, names_kept, terms_kept, basis.r_inverse * scale)
    return regression, basis.q * scale, notes


def _subject_columns_first(regression: Regression, matrix: Floats, panel: Panel) -> tuple[Regression, Floats]:
    """Turn the orthogonal columns so that the first ones span the covariates that are constant within subjects.

    Those then stay constant, and share one evaluation of the likelihood for their information.
    """
    own = np.linalg.inv(regression.transform)
    own /= np.linalg.norm(own, axis=0)
    varies = panel.changes((matrix @ own)[panel.nearest_row]).any(axis=0)
    turn, triangle = np.linalg.qr(own[:, np.argsort(varies, kind="stable")])
    turn *= np.where(np.diagonal(triangle) < 0, -1.0, 1.0)
    if np.max(matrix**2) > len(matrix) / 16:
        turn = turn @ _without_outliers(matrix @ turn, matrix @ own)
    return replace(regression, transform=regression.transform @ turn), matrix @ turn


def _without_outliers(matrix: Floats, covariates: Floats) -> Floats:
    """The upper triangle that makes the columns orthogonal once the rows far out in some covariate are weighted down.

    Such a row's response is all but certain and carries no information, so it must not set the scale of θ.
    """
    low, middle, high = np.quantile(covariates, [0.1, 0.5, 0.9], axis=0)
    is_spread = high - low > 1e-9 * np.abs(covariates).max(axis=0)
    distance = np.abs(covariates - middle)[:, is_spread] / (high - low)[is_spread]
    weights = 1 / np.max(distance / _FAR_OUT, axis=1, initial=1.0) ** 2
    return np.linalg.inv(np.linalg.cholesky((matrix.T * weights) @ matrix / weights.sum()).T)


class Columns(NamedTuple):
    """The conditioned columns of each regression, of shape (datasets, steps, columns), and the offset.

    A `garp` that uses `lag` has the shape (datasets, lags, steps, columns).
    """

    by_slot: dict[str, Floats]
    offset: Floats


class Terms:
    """The marginal regression and those of the dependence, built once on the model's own rows."""

    def __init__(
        self,
        formula: Formula,
        dependence: Mapping[str, Formula],
        family: str,
        order: int,
        panel: Panel,
        used: pd.DataFrame,
        whole: pd.DataFrame,
    ) -> None:
        self.formula, self.panel, self.order = formula, panel, order
        self.shared_garp = "garp" in dependence and LAG in dependence["garp"].predictor_columns
        self.steps, carried = panel.steps_frame(used, whole, dependence_columns(dependence))
        self.notes = [
            f"At visits that a subject missed, the covariance takes '{name}' from the subject's visit before. "
            "To give other values, add those rows with an empty response."
            for name in carried
        ]
        self.regressions: dict[str, Regression] = {}
        by_slot = {}
        for slot, each in {"mean": formula, **dependence}.items():
            needs_constant = (family, slot) in [("ordinal", "mean"), ("nominal", "log_sd")]
            frame = self._frame_for(slot, used, self.steps)
            self.regressions[slot], matrix, notes = _regression(each, frame, needs_constant)
            if slot == "mean":
                self.regressions[slot], matrix = _subject_columns_first(self.regressions[slot], matrix, panel)
            by_slot[slot] = self._by_step(slot, matrix, 1)
            self.notes += notes
        self._fitted = used
        self.columns = Columns(by_slot, self._by_step("mean", self.offset(used)[:, None], 1))

    def offset(self, frame: pd.DataFrame) -> Floats:
        return sum((evaluate(each, frame, self._fitted) for each in self.formula.offsets), np.zeros(len(frame)))

    def varied(self, used: pd.DataFrame, covariates: Mapping[str, Any]) -> Columns:
        """The columns of datasets whose `covariates`, each of shape (datasets, rows), replace those in `used`."""
        datasets = len(next(iter(covariates.values())))

        def repeated(frame: pd.DataFrame, rows: Any) -> pd.DataFrame:
            changed = {name: values[:, rows].ravel() for name, values in covariates.items() if name in frame}
            return frame.iloc[np.tile(np.arange(len(frame)), datasets)].assign(**changed)

        rows, steps = repeated(used, slice(None)), repeated(self.steps, self.panel.nearest_row)
        by_slot = {
            slot: self._by_step(slot, each.raw(self._frame_for(slot, rows, steps)) @ each.transform, datasets)
            for slot, each in self.regressions.items()
        }
        return Columns(by_slot, self._by_step("mean", self.offset(rows)[:, None], datasets))

    def refuse_varying_sd(self, columns: Columns) -> None:
        """A shared intercept has one standard deviation for each subject."""
        where = np.argwhere(self.panel.changes(columns.by_slot["log_sd"]))
        if len(where):
            subject, column = self.panel.name(self.panel.subject[where[0, 1]]), where[0, 2]
            raise DataError(
                f"The log_sd term '{self.regressions['log_sd'].term_of[column]}' varies within subject "
                f"'{subject}' of '{self.panel.group}', but a random intercept has one standard deviation for all of "
                "a subject's visits. Use its value at the first visit, or use AR1."
            )

    def _frame_for(self, slot: str, rows: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
        if slot == "garp" and self.shared_garp:
            stacked = steps.iloc[np.tile(np.arange(len(steps)), self.order)]
            return stacked.assign(**{LAG: np.repeat(np.arange(1, self.order + 1), len(steps))})
        return rows if slot == "mean" else steps

    def _by_step(self, slot: str, matrix: Floats, datasets: int) -> Floats:
        if slot == "garp" and self.shared_garp:
            return matrix.reshape(self.order, datasets, -1, matrix.shape[1]).swapaxes(0, 1)
        matrix = matrix.reshape(datasets, -1, matrix.shape[1])
        return matrix[:, self.panel.nearest_row] if slot == "mean" else matrix


def dependence_columns(formulas: Mapping[str, Formula]) -> list[str]:
    """The columns of the data that the regressions of a dependence model use."""
    names = [
        name for slot, each in formulas.items() for name in each.predictor_columns if (slot, name) != ("garp", LAG)
    ]
    return list(dict.fromkeys(names))
