"""What a design can detect, known before any run: power, prediction variance, and the correlations between terms."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.arguments import probability
from jaxmix.data.frames import Data
from jaxmix.data.params import numbers
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import generator
from jaxmix.results.summary import Summary
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.experiment.split import orthonormal, split_design, without

Effect = float | Mapping[str, float]

_POINTS = 10_000


def power(runs: Runs, effect: Effect, sigma: float, alpha: float, model: Sequence[str] | None = None) -> pd.DataFrame:
    """The power of the two-sided t test of each term, from the noncentral F with λ = (effect / se)².

    `power` holds for the `model` that is stated, by its terms or by a dict of effects. Without one, it holds for a
    model of all main effects and, for a second-order term, that term too. `power_stage_one` is for the first stage of
    the two-stage method, whose error has fewer degrees of freedom but holds whatever second-order effects there are.
    It is NaN where the design gives no such error.
    """
    sd, alpha, terms = float(numbers(sigma, "sigma")), probability("alpha", alpha), runs.terms
    if sd <= 0:
        raise ModelError(f"sigma must be above zero, not {sigma!r}.")
    model, sizes = _stated(runs, effect, model)
    first_order = runs.columns[: terms.second.start]
    basis = orthonormal(first_order)
    information, df = np.full(len(terms), np.nan), np.full(len(terms), len(runs.rows) - len(basis))
    if len(basis) == len(first_order):
        information[: len(basis)] = 1 / np.diagonal(np.linalg.inv(first_order @ first_order.T))
    elif model is None:
        raise ModelError("These runs cannot tell all the main effects apart, so they have no power to compute.")
    in_stage_one = _t_test_power(sizes * np.sqrt(information) / sd, np.full(len(terms), _error_df(runs)), alpha)
    if model is None:
        shown: Ints = np.arange(terms.forced, len(terms))
        information[terms.second] = (without(runs.columns[terms.second], basis) ** 2).sum(axis=1)
        df[terms.second] -= 1
    else:
        positions = runs.estimable(model)
        information[positions] = 1 / np.diagonal(_unscaled_covariance(runs, positions))
        shown, df[:] = positions[terms.forced :], len(runs.rows) - len(positions)
    se = sd / np.sqrt(np.where(information > 1e-9, information, np.nan))[shown]
    columns = {
        "kind": np.array(terms.kinds)[shown - terms.forced].tolist(),
        "se": se,
        "df": df[shown],
        "power": _t_test_power(sizes[shown] / se, df[shown], alpha),
        "power_stage_one": in_stage_one[shown],
    }
    return pd.DataFrame(columns, index=pd.Index(terms.label(shown), name="term"))


def _stated(runs: Runs, effect: Effect, model: Sequence[str] | None) -> tuple[Sequence[str] | None, Floats]:
    """The model's terms, and the coefficient of every term of the design. A dict leaves the others at zero."""
    terms = runs.terms
    if not isinstance(effect, Mapping | pd.Series):
        return model, np.full(len(terms), numbers(effect, "effect"))
    named, sizes = dict(effect), np.zeros(len(terms))
    for name, value in named.items():
        sizes[terms.position(name)] = numbers(value, f"effect['{name}']")
    return [*([model] if isinstance(model, str) else () if model is None else model), *named], sizes


def _unscaled_covariance(runs: Runs, positions: Ints) -> Floats:
    return np.linalg.inv(runs.columns[positions] @ runs.columns[positions].T)


def _positions(runs: Runs, model: Sequence[str] | None) -> Ints:
    return runs.estimable(runs.terms.main_names if model is None else model)


def _variances(runs: Runs, positions: Ints, columns: Floats) -> Floats:
    return ((_unscaled_covariance(runs, positions) @ columns) * columns).sum(axis=0)


def prediction_variance(runs: Runs, at: Data | None, model: Sequence[str] | None) -> pd.Series:
    """f'(X'X)⁻¹f, the variance of the predicted mean over that of the noise, at some settings or at the runs."""
    positions = _positions(runs, model)
    columns, index = (runs.columns[positions], runs.rows.frame.index) if at is None else runs.columns_at(at, positions)
    return pd.Series(_variances(runs, positions, columns), index, name="prediction variance")


def variances_in_region(runs: Runs, model: Sequence[str] | None) -> Floats:
    """The prediction variance at random settings throughout the region, for the average block."""
    coded = generator(0).uniform(-1, 1, (_POINTS, len(runs.factors)))
    coded = np.where([factor.two_level for factor in runs.factors], np.sign(coded), coded)
    positions, blocks = _positions(runs, model), np.full((_POINTS, runs.terms.forced - 1), 1 / runs.terms.forced)
    return _variances(runs, positions, runs.terms.some_columns(positions, coded, blocks))


def _error_df(runs: Runs) -> int:
    split = split_design(runs.columns, runs.terms)
    return int(split.error_df) if split else 0


def _t_test_power(shift: Floats, df: np.ndarray, alpha: float) -> Floats:
    degrees = np.maximum(df, 1)
    missed = special.ncfdtr(1, degrees, shift**2, special.fdtri(1, degrees, 1 - alpha))
    # SciPy gives NaN where the chance of a miss is too small to hold.
    return np.where((df > 0) & np.isfinite(shift), 1 - np.nan_to_num(missed), np.nan)


def correlations(runs: Runs) -> pd.DataFrame:
    """The correlations between the main effects, interactions and squares."""
    columns = runs.columns[runs.terms.forced :]
    centred = columns - columns.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    unit = centred / np.where(lengths > 0, lengths, np.nan)
    names = list(runs.terms.names[runs.terms.forced :])
    return pd.DataFrame((unit @ unit.T).round(12) + 0.0, index=names, columns=names)


def summary(runs: Runs, effect: Effect, sigma: float, alpha: float, model: Sequence[str] | None = None) -> Summary:
    """The power of each term of a stated model, or its range by kind of term, and the largest correlations."""
    table, error_df = power(runs, effect, sigma, alpha, model), _error_df(runs)
    model, between = _stated(runs, effect, model)[0], correlations(runs).abs()
    between = between if model is None else between.loc[table.index, table.index]
    table["correlation"] = (between - np.eye(len(table))).max()
    if model is None:
        columns = {"terms": ("kind", "size"), "least power": ("power", "min"), "greatest power": ("power", "max")}
        columns |= {"in stage one": ("power_stage_one", "min")} if error_df else {}
        table = table.groupby("kind", sort=False).agg(**columns, **{"largest correlation": ("correlation", "max")})
    else:
        names = {"power_stage_one": "in stage one", "correlation": "largest correlation"}
        table = table.drop(columns="kind").dropna(axis=1, how="all").rename(columns=names)
    blocks = {"Blocks": len(runs.block_levels)} if len(runs.block_levels) > 1 else {}
    facts: dict[str, object] = {
        "Factors": len(runs.factors),
        "Runs": len(runs.rows),
        **blocks,
        "Degrees of freedom for error": error_df,
    }
    notes = ["The power is that of a t test in the model of all main effects and the one term tested."]
    if model is not None:
        facts["Average prediction variance"] = f"{variances_in_region(runs, model).mean():.2g} times that of the noise"
        notes = ["The power is that of a t test in the stated model, if that is the one fitted."]
    if error_df < 2:
        notes.append(
            "Stage one of the analysis needs an estimate of the error. Two fake factors give one, in four runs."
        )
    size = (
        "the stated coefficients" if isinstance(effect, Mapping | pd.Series) else f"a coded coefficient of {effect:g}"
    )
    title = f"Power at level {alpha:g} for {size}, where the noise has an sd of {sigma:g}"
    return Summary.of("Definitive screening design", facts, {title: table.rename_axis(None).round(3)}, notes)
