"""Predictions of a generalized mixed model: for a group, at an effect of zero, or averaged over the population."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from jaxmix.data.frames import Data, as_frame
from jaxmix.errors import DataError, ModelError
from jaxmix.formula.design import evaluate
from jaxmix.inference.prediction import COLUMNS, through_link
from jaxmix.inference.uncertainty import quadratic
from jaxmix.mixed.base.new_rows import NewRows, Random, chosen_groupings, find_grouping, read_rows
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.quantities import (
    Linear,
    Quantity,
    factor_of,
    linear_predictors,
    parameter_slopes,
)
from jaxmix.mixed.generalized.simulation import to_predictors
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed, generator
from jaxmix.numerics.streams import stream_key, substream
from jaxmix.numerics.variates import Variates
from jaxmix.progress import in_steps

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.estimates import GLMMEstimates

_STEP = 1e-5
_VALUES_AT_ONCE = 1 << 19
_DRAWS_IN_ALL, _FEWEST_DRAWS, _MOST_DRAWS = 10_000_000, 1000, 40_000

type Column = str | ArrayLike | None


def effects_of(fit: "GLMMEstimates", name: str) -> tuple[Equations, Floats]:
    """The equations of the random effects of "mean" or "zero", and their conditional modes."""
    return (fit.equations, fit.modes) if name == "mean" else (fit.zero_equations, fit.zero_modes)


class Request(NamedTuple):
    """The rows that are complete for every predictor, as each one's design codes them, and the groupings `used`."""

    fit: "GLMMEstimates"
    designs: dict[str, MixedDesign]
    coded: dict[str, NewRows]
    used: dict[str, list[int]]

    @classmethod
    def of(
        cls,
        fit: "GLMMEstimates",
        needed: Mapping[str, MixedDesign | None],
        newdata: Data | None,
        random: Random,
        offset: Column,
        with_unseen: bool,
    ) -> Self:
        """`with_unseen` also reads the effects that are not used, whose variance is then known."""
        designs = {name: design for name, design in needed.items() if design} or {"mean": fit.design}
        used = _used(fit, designs, random)
        coded = {
            name: read_rows(design, newdata, used[name], chosen_groupings(design, with_unseen))
            for name, design in designs.items()
        }
        kept = reduce(np.intersect1d, [rows.kept for rows in coded.values()])
        coded = {name: _only(rows, np.isin(rows.kept, kept)) for name, rows in coded.items()}
        if rows := coded.get("mean") if "mean" in needed else None:
            coded["mean"] = rows._replace(offset=rows.offset + _offset(fit, newdata, rows, offset))
        return cls(fit, designs, coded, used)

    @property
    def rows(self) -> NewRows:
        return next(iter(self.coded.values()))

    def linear(self, name: str, average: bool) -> Linear:
        if name not in self.coded:
            return Linear(np.ones((len(self.rows.kept), 1)))
        rows, design = self.coded[name], self.designs[name]
        rest = rows.offset
        if any(seen.any() for seen in rows.seen):
            equations, modes = effects_of(self.fit, name)
            rest = rest + equations.rows(rows.codes, rows.seen_values) @ modes
        every = chosen_groupings(design, True)
        return Linear(rows.x, rest, partial(rows.unseen_variance, design, among=every) if average and every else None)

    def unseen_variance(self, name: str, among: list[int]) -> Floats | float:
        """That of new groups' effects, and of those that are left out."""
        if not among:
            return 0.0
        return self.coded[name].unseen_variance(self.designs[name], factor_of(self.fit.values, name), among)

    def error_of_modes(self, name: str) -> tuple[Floats | float, Floats | float]:
        """The gradient of the fitted effects' part of a predictor in the parameters, and its variance given those.

        The modes give way when the coefficients move, so the two errors partly cancel.
        """
        rows = self.coded.get(name)
        if rows is None or not any(seen.any() for seen in rows.seen):
            return 0.0, 0.0
        equations, design = effects_of(self.fit, name)[0], self.designs[name]
        fitted = equations.rows([own.codes for own in design.groupings], [own.values for own in design.groupings])
        loadings = equations.rows(rows.codes, rows.seen_values)
        return loadings @ equations.solve(fitted.T @ _score_slopes(self.fit, name)), equations.variances(loadings)

    def errors(
        self, quantity: Quantity, average: bool, shift: Floats | float = 0.0, df: str | None = "asymptotic"
    ) -> tuple[Floats, Floats, Floats | None]:
        """The value, standard error and degrees of freedom on the link scale. `shift` is added to the gradient."""
        value, slopes, gradient = quantity.linearize({name: self.linear(name, average) for name in quantity.designs})
        variance = np.zeros(value.shape)
        for name, slope in slopes.items():
            change, own = self.error_of_modes(name)
            # The mean of a new group is uncertain by the whole variance of its effects.
            own = own + (0.0 if average else self.unseen_variance(name, self.used.get(name, [])))
            gradient, variance = gradient + slope[..., None] * change, variance + slope**2 * own
        flat = (gradient + shift).reshape(-1, gradient.shape[-1])
        local, tests = self.fit.local, self.fit.uncertainty(df).of_parameters(self.fit.local.x)
        total = local.variance_of(flat) + variance.ravel()
        if (degrees := tests.df(flat)) is not None:
            total += quadratic(flat, tests.vcov - local.vcov)
            # The variance of the effects is taken as known, so only the parameters' share of the total is in doubt.
            share = np.minimum(tests.se(flat) ** 2 / total, 1.0)
            degrees = np.where(share > 0, degrees / np.maximum(share, 1e-3) ** 2, np.inf).reshape(value.shape).T
        return value, np.sqrt(total).reshape(value.shape), degrees


def _score_slopes(fit: "GLMMEstimates", name: str) -> Floats:
    """The gradient of each fitted row's score in "mean" or "zero", through their coefficients and any cutpoints."""
    changes, shape, place = parameter_slopes(fit), fit.family.shape, int(name == "zero")

    def slope(moved: str, axis: Floats | float = 1.0) -> Floats:
        if moved == name:
            return -(fit.zero_weights if place else fit.working[1])
        up, down = (fit.row_derivatives(moved, sign * _STEP * axis)[0][place] for sign in (1, -1))
        return (up - down) / (2 * _STEP)

    total = slope("mean")[:, None] * (fit.design.x @ changes.coef.T)
    if fit.family.zero:
        total += slope("zero")[:, None] * (fit.model.parts["zero"].x @ changes.zero.T)
    if shape and shape.key == "cutpoints":
        total += np.column_stack([slope("shape", axis[:, None]) for axis in np.eye(shape.size)]) @ changes.shape.T
    return total


def mean_cutpoint(fit: "GLMMEstimates") -> tuple[float, Floats]:
    """With its gradient. η less this is the latent mean, whatever the coding of the factors."""
    shape: Any = fit.family.shape
    free, change = fit.values.shape[:, None], _STEP * parameter_slopes(fit).shape.T
    return shape.values(free).mean(), (shape.values(free + change) - shape.values(free - change)).mean(0) / (2 * _STEP)


def _used(fit: "GLMMEstimates", designs: Mapping[str, MixedDesign], random: Random) -> dict[str, list[int]]:
    """A grouping factor that is named stands for its effects in every predictor."""
    if isinstance(random, bool | np.bool_):
        return {name: chosen_groupings(design, random) for name, design in designs.items()}
    joint = fit.model.joint
    chosen = [set(joint.groupings[index].columns) for index in chosen_groupings(joint, random)]
    return {
        name: [find_grouping(design, own.name) for own in design.groupings if set(own.columns) in chosen]
        for name, design in designs.items()
    }


def _only(rows: NewRows, mask: Any) -> NewRows:
    if mask.all():
        return rows
    by_grouping: Any = ([part[..., mask] for part in parts] for parts in rows[4:])
    return NewRows(rows.index, rows.kept[mask], rows.x[mask], rows.offset[mask], *by_grouping)


def predict(
    request: Request, quantity: Quantity, average: bool, scale: str, level: float | None, df: str | None
) -> Any:
    """See `GLMMFit.predict`. Intervals are formed on the link scale, so they stay within the range of the mean."""
    rows, link, labels = request.rows, quantity.link, request.fit.family.labels
    if level is None:
        value = quantity.value({name: request.linear(name, average) for name in quantity.designs})
        value = value if scale == "link" else link.mean(value)
        if quantity.part == "categories":
            return pd.DataFrame(dict(zip(labels, map(rows.expand, value), strict=True)), index=rows.index)
        return pd.Series(rows.expand(value), index=rows.index, name="estimate")

    def inverse(eta: Floats) -> tuple[Floats, Floats]:
        return (eta, np.ones_like(eta)) if scale == "link" else (link.mean(eta), link.slope(eta))

    value, se, degrees = request.errors(quantity, average, df=df)
    columns, index = np.full((len(rows.index), *value.shape[:-1], len(COLUMNS)), np.nan), rows.index
    columns[rows.kept] = through_link(value.T, se.T, level, inverse, degrees)
    if quantity.part == "categories":
        index = pd.MultiIndex.from_product([index, labels], names=[index.name, request.fit.model.outcome.name])
    return pd.DataFrame(columns.reshape(-1, len(COLUMNS)), index=index, columns=COLUMNS)


def prediction_intervals(request: Request, trials: Floats, level: float, seed: Seed) -> pd.DataFrame:
    """The `se`, `lower` and `upper` of a new response of each row, from draws of its predictors and then of itself.

    Each η is drawn with the error of its estimate and the variance of every effect that is not used, and the logit of
    an extra zero with the latter. The dispersion and shape are taken as known.
    """
    fit, rows = request.fit, request.rows
    family, numbers = fit.family, fit.model.outcome.numbers
    every = request._replace(used={name: chosen_groupings(own, True) for name, own in request.designs.items()})
    names = ["mean", *["zero"] * bool(family.zero), *["dispersion"] * bool(family.dispersion)]
    centres = linear_predictors({name: request.linear(name, False) for name in names}, fit.values)
    shift = -mean_cutpoint(fit)[1] if family.categories else 0.0
    spreads = {"mean": every.errors(Quantity(fit, "predictor"), False, shift)[1]}
    if family.zero == "random":
        spreads["zero"] = np.sqrt(every.error_of_modes("zero")[1] + every.unseen_variance("zero", every.used["zero"]))
    draws = int(np.clip(_DRAWS_IN_ALL // max(len(rows.kept), 1), _FEWEST_DRAWS, _MOST_DRAWS))
    quantiles, rng = special.ndtri((np.arange(draws) + 0.5) / draws), generator(seed, 0, 4)
    normals = {name: rng.permutation(quantiles) for name in spreads}
    shape = {"shape": fit.values.shape} if family.shape else {}
    found, key = np.empty((3, len(rows.kept))), stream_key(seed, 0, 5)
    for own in in_steps(len(rows.kept), max(1, _VALUES_AT_ONCE // draws), "rows"):
        linear = {name: centre[own, None] for name, centre in centres.items()}
        linear |= {name: linear[name] + spread[own, None] * normals[name] for name, spread in spreads.items()}
        variates = Variates(substream(key, own.start), 0, *linear["mean"].shape)
        with np.errstate(all="ignore"):
            drawn = family.draw(variates, trials[own, None], **to_predictors(family, linear), **shape)
            if numbers:
                drawn = 0 * drawn + np.take(numbers, np.nan_to_num(drawn).astype(int) - 1)
            drawn = drawn / trials[own, None] + 0 * linear["mean"]
            ends = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2], axis=1, method="inverted_cdf")
            found[:, own] = drawn.std(1), *ends
    return pd.DataFrame(dict(zip(COLUMNS[1:], map(rows.expand, found), strict=True)), index=rows.index)


def read_trials(fit: "GLMMEstimates", newdata: Data | None, rows: NewRows, trials: Column) -> Floats:
    """Those of each new response. By default they are read as the model's own were."""
    outcome, source = fit.model.outcome, fit.design.source
    if trials is not None and not fit.family.bounded:
        raise ModelError(f"A response of the {fit.family.name} family has no trials.")
    if trials is None and (newdata is None or outcome.is_bernoulli or not fit.family.bounded):
        return outcome.trials if newdata is None else np.ones(len(rows.kept))
    frame = source.rows.frame if newdata is None else as_frame(newdata)
    if trials is None and outcome.is_cbind and all(name in frame for name in source.formula.response_columns):
        own = frame[list(source.formula.response_columns)]
        complete, sums = own.notna().all(axis=1).to_numpy(), np.full(len(own), np.nan)
        sums[complete] = sum(evaluate(part, own[complete]) for part in source.formula.response)
        trials = sums
    elif trials is None and outcome.is_proportion and source.roles.get("weights") in frame:
        trials = source.roles["weights"]
    if trials is None:
        raise DataError(
            "A new proportion varies with its trials. Give trials=, as a column name, an array or a number."
        )
    values = rows.numbers(frame, trials, "trials")
    if ((values < 1) | (values % 1 > 0)).any():
        raise DataError("trials must be whole numbers above zero.")
    return values


def _offset(fit: "GLMMEstimates", newdata: Data | None, rows: NewRows, offset: Column) -> Floats | float:
    """The part of the offset that was an argument of the model, and so is not in the formula."""
    if newdata is None:
        if offset is not None:
            raise ModelError("The fitted rows keep their own offset. To predict at another, pass them as newdata.")
        return 0.0
    offset = fit.model.offset_column if offset is None else offset
    if offset is None and fit.model.has_offset:
        raise DataError(
            "The model has an offset. Give offset= for the new rows, as a column name, an array or a number."
        )
    return 0.0 if offset is None else rows.numbers(newdata, offset, "offset")
