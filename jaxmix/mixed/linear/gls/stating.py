"""The parameters of the residuals by name, and in the dict that `simulate` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import positions
from jaxmix.data.params import Params, check_keys, named_values, numbers
from jaxmix.errors import ModelError, listed
from jaxmix.mixed.covariance.correlations import Exponential, General
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.stacks import cholesky, merged

_OFF_STRUCTURE = 1e-6
_MOST_CHECKED = 1000


def residual_names(residuals: Residuals) -> list[str]:
    """In the order of φ for all but `us`: `sigma` or `sigma[visit]` and `rho` in each arm, then `log_sd[column]`."""
    covariance, visits, log_sd = residuals.covariance, residuals.visits, residuals.design.log_sd
    own = [("sigma", str(visit) * (covariance.sds > 1)) for visit in visits.labels[: covariance.sds]]
    own += [(covariance.correlation.parameter, label) for label in covariance.correlation.labels(visits.labels)]
    places = [(kind, "|".join(filter(None, [label, arm]))) for arm in _arm_names(residuals) for kind, label in own]
    names = [f"{kind}[{place}]" if place else kind for kind, place in places]
    return names + [f"log_sd[{name}]" for name in (log_sd.recipe.names if log_sd else ())]


def named_residuals(residuals: Residuals, stated: Stated) -> dict[str, Floats]:
    log_sd, by_arm = residuals.design.log_sd, np.concatenate([stated.sd, stated.rho], -1)
    flat = merged(by_arm, -2)
    values = np.concatenate([flat, stated.log_sd @ log_sd.to_user.T if log_sd else stated.log_sd], -1)
    return dict(zip(residual_names(residuals), np.moveaxis(values, -1, 0), strict=True))


def residual_keys(residuals: Residuals) -> list[str]:
    """The keys of `params` that state the residuals."""
    own = ["residual"] if residuals.is_correlated else ["sigma"] * residuals.covariance.sds
    return own + ["log_sd"] * bool(residuals.design.log_sd)


def write_residuals(residuals: Residuals, stated: Stated) -> dict[str, Any]:
    params: dict[str, Any] = {}
    if residuals.is_correlated:
        arms = [_write_arm(residuals, *own) for own in zip(stated.sd, stated.rho, strict=True)]
        params["residual"] = (
            arms[0] if residuals.visits.arms is None else dict(zip(_arm_names(residuals), arms, strict=True))
        )
    elif residuals.covariance.sds:
        params["sigma"] = stated.sd.item()
    if log_sd := residuals.design.log_sd:
        params["log_sd"] = dict(zip(log_sd.recipe.names, (log_sd.to_user @ stated.log_sd).tolist(), strict=True))
    return params


def read_residuals(residuals: Residuals, params: Params, factor: Floats) -> Stated:
    """The inverse of `write_residuals`. A covariance may also be stated as a matrix, and one may serve all arms."""
    sd: Floats = np.zeros((1, 0))
    rho, log_sd = np.zeros((1, 0)), np.zeros(0)
    if residuals.is_correlated:
        sd, rho = map(
            np.array, zip(*(_read_arm(residuals, *own) for own in _by_arm(residuals, params["residual"])), strict=True)
        )
    elif residuals.covariance.sds:
        sd = numbers(params["sigma"], "params['sigma']", least=0).reshape(1, 1)
    if own := residuals.design.log_sd:
        log_sd = np.linalg.solve(own.to_user, named_values(params["log_sd"], own.recipe.names, "params['log_sd']"))
    return Stated(sd, rho, factor, log_sd)


def _arm_names(residuals: Residuals) -> list[str]:
    return [""] if residuals.visits.arms is None else [str(arm) for arm in residuals.visits.arms]


def _write_arm(residuals: Residuals, sd: Floats, rho: Floats) -> dict[str, Any]:
    correlation = residuals.covariance.correlation
    if isinstance(correlation, General):
        rho = residuals.among(rho, np.arange(correlation.visits))
    values = {"sd": sd, "range" if isinstance(correlation, Exponential) else "cor": rho}
    return {key: value.item() if value.size == 1 else value.tolist() for key, value in values.items() if value.size}


def _by_arm(residuals: Residuals, table: Any) -> list[tuple[Any, str]]:
    arms, where = residuals.visits.arms, "params['residual']"
    if arms is None or not isinstance(table, Mapping) or not any(isinstance(own, Mapping) for own in table.values()):
        return [(table, where)] * residuals.arms
    found = positions(pd.Index(list(table)), arms)
    if sorted(found) != list(range(len(arms))):
        raise ModelError(f"{where} must state each of the arms {listed(arms)} once, not {listed(table)}.")
    return [(table[key], f"{where}['{key}']") for key in map(list(table).__getitem__, np.argsort(found))]


def _read_arm(residuals: Residuals, table: Any, where: str) -> tuple[Floats, Floats]:
    covariance, correlation = residuals.covariance, residuals.covariance.correlation
    keys = table.keys() if isinstance(table, Mapping) else ()
    if "cov" in keys and covariance.sds and not isinstance(correlation, Exponential):
        check_keys(table, where, ["cov"])
        matrix = _in_order(residuals, table["cov"], f"{where}['cov']")
        with np.errstate(all="ignore"):
            sd = np.sqrt(np.diagonal(matrix))
            rho = _read_matrix(residuals, matrix / np.outer(sd, sd), f"{where}['cov']")
        if covariance.sds == 1 and np.ptp(sd) > _OFF_STRUCTURE * sd[0]:
            raise ModelError(f"{where}['cov'] has unequal variances, and the model's residuals have one.")
        return sd[: covariance.sds], rho
    key = "range" if "range" in keys and isinstance(correlation, Exponential) else "cor"
    check_keys(table, where, [*["sd"] * bool(covariance.sds), key])
    sd = _one_or_each(table["sd"], covariance.sds, f"{where}['sd']", 0.0) if covariance.sds else np.zeros(0)
    return sd, _read_correlation(residuals, key, table[key], f"{where}['{key}']")


def _read_correlation(residuals: Residuals, key: str, value: Any, where: str) -> Floats:
    covariance, correlation = residuals.covariance, residuals.covariance.correlation
    if isinstance(correlation, Exponential):
        if not 0 < (number := numbers(value, where)) < (np.inf if key == "range" else 1):
            raise ModelError(f"{where} must be above zero{' and below one' * (key == 'cor')}, not {value!r}.")
        return (number if key == "range" else -1 / np.log(number))[None]
    if isinstance(value, pd.DataFrame) or np.ndim(np.asarray(value, object)) == 2:
        return _read_matrix(residuals, _in_order(residuals, value, where), where)
    rho = _one_or_each(value, covariance.size - covariance.sds, where, -1.0)
    _check_definite(residuals.among(rho, np.arange(min(correlation.visits, _MOST_CHECKED))), where)
    return rho


def _one_or_each(value: Any, count: int, where: str, least: float) -> Floats:
    return numbers(value, where, (count,) if np.ndim(np.asarray(value, object)) else (), least) * np.ones(count)


def _in_order(residuals: Residuals, matrix: Any, where: str) -> Floats:
    """A DataFrame that is labelled by the visits is read by its labels."""
    labels = residuals.visits.labels
    if isinstance(matrix, pd.DataFrame):
        rows, columns = (positions(labels, axis) for axis in matrix.axes)
        matrix = matrix.iloc[rows, columns] if min(*rows, *columns) >= 0 else matrix
    return numbers(matrix, where, (len(labels), len(labels)))


def _read_matrix(residuals: Residuals, matrix: Floats, where: str) -> Floats:
    _check_definite(matrix, where)
    rho = residuals.covariance.correlation.read_off(matrix, residuals.visits.positions)
    if abs(residuals.among(rho, np.arange(len(matrix))) - matrix).max() > _OFF_STRUCTURE:
        raise ModelError(f"{where} is not symmetric, or lacks the structure of the model's residuals.")
    return rho


def _check_definite(matrix: Floats, where: str) -> None:
    if np.isnan(cholesky(matrix)).any():
        raise ModelError(f"{where} must make the covariance among the visits positive definite.")
