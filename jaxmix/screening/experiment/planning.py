"""What a design can detect, known before any run: power, and the correlations between terms."""

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.arguments import probability
from jaxmix.data.params import numbers
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import Summary
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.experiment.split import orthonormal, split_design, without


def power(runs: Runs, effect: float, sigma: float, alpha: float) -> pd.DataFrame:
    """The power of the two-sided t test of each term, from the noncentral F with λ = (effect / se)².

    `power` holds for a model of all main effects and, for a second-order term, that term too. `power_stage_one` is
    for the first stage of the two-stage method, whose error has fewer degrees of freedom but holds whatever
    second-order effects there are. It is NaN where the design gives no such error.
    """
    size, sd = float(numbers(effect, "effect")), float(numbers(sigma, "sigma"))
    if sd <= 0:
        raise ModelError(f"sigma must be above zero, not {sigma!r}.")
    alpha, terms = probability("alpha", alpha), runs.terms
    first_order = runs.columns[: terms.second.start]
    basis = orthonormal(first_order)
    if len(basis) < len(first_order):
        raise ModelError("These runs cannot tell all the main effects apart, so they have no power to compute.")
    main = 1 / np.diagonal(np.linalg.inv(first_order @ first_order.T))[terms.main]
    information = np.concatenate([main, (without(runs.columns[terms.second], basis) ** 2).sum(axis=1)])
    is_main = np.arange(len(information)) < len(main)
    df = len(runs.rows) - len(basis) - np.where(is_main, 0, 1)
    se = sd / np.sqrt(np.where(information > 1e-9, information, np.nan))
    columns = {
        "kind": terms.kinds,
        "se": se,
        "df": df,
        "power": _t_test_power(size / se, df, alpha),
        "power_stage_one": _t_test_power(size / se, np.where(is_main, _error_df(runs), 0), alpha),
    }
    return pd.DataFrame(columns, index=pd.Index(terms.names[terms.forced :], name="term"))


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


def summary(runs: Runs, effect: float, sigma: float, alpha: float) -> Summary:
    """The least and the greatest power of each kind of term, and its largest correlation with another term."""
    table, error_df = power(runs, effect, sigma, alpha), _error_df(runs)
    table["correlation"] = (correlations(runs).abs() - np.eye(len(table))).max()
    columns = {"terms": ("kind", "size"), "least power": ("power", "min"), "greatest power": ("power", "max")}
    columns |= {"in stage one": ("power_stage_one", "min")} if error_df else {}
    by_kind = table.groupby("kind", sort=False).agg(**columns, **{"largest correlation": ("correlation", "max")})
    blocks = {"Blocks": len(runs.block_levels)} if len(runs.block_levels) > 1 else {}
    facts = {"Factors": len(runs.factors), "Runs": len(runs.rows), **blocks, "Degrees of freedom for error": error_df}
    notes = ["The power is that of a t test in the model of all main effects and the one term tested."]
    if error_df < 2:
        notes.append(
            "Stage one of the analysis needs an estimate of the error. Two fake factors give one, in four runs."
        )
    title = f"Power at level {alpha:g} for a coded coefficient of {effect:g}, where the noise has an sd of {sigma:g}"
    return Summary.of("Definitive screening design", facts, {title: by_kind.rename_axis(None).round(3)}, notes)
