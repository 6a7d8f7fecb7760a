"""Parameters as the plain nested dict that users write."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmix.data.params import Params, check_keys, coefficients, named_values, numbers
from jaxmix.errors import ModelError
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.records import Parameters, auxiliary_of
from jaxmix.mediation.equations.system import RANDOM_EFFECTS, System, runs
from jaxmix.numerics.arrays import Floats


class Population(NamedTuple):
    """All that data are drawn from. By response, `icc` is the share of the residual variance that lies between
    clusters, and `missing` the share of the values that go missing. Either may be None."""

    parameters: Parameters
    icc: Floats | None = None
    missing: Floats | None = None


def read_params(design: Design, params: Params) -> Population:
    """Check a dict of parameters. Coefficients, `sd`, `correlation`, `icc` and `missing` default to zero."""
    system, roles, pairs = design.system, design.roles, correlation_pairs(design)
    optional = {"sd": system.random, "correlation": pairs, "icc": roles.cluster, "missing": roles.missing == "fiml"}
    coef, sigma = _read_equations(
        design, system, params, "params", ["within"] * system.latent, [*filter(optional.get, optional)]
    )
    correlation = np.eye(len(system.random) or system.correlated)
    for (i, j), value in zip(pairs.values(), _optional_values(params, "correlation", list(pairs)), strict=True):
        correlation[i, j] = correlation[j, i] = value
    values, vectors = np.linalg.eigh(correlation)
    if values[0] < -1e-9:
        raise ModelError(f"params['correlation'] is no possible set of correlations: {params['correlation']!r}.")
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    parameters = Parameters(coef, sigma, root)
    if system.random:
        sd = _optional_values(params, "sd", RANDOM_EFFECTS, least=0)
        parameters = Parameters(coef, sigma, np.ones((1, 1)), sd[:, None] * root)
    if system.latent and system.auxiliary:
        coef, sigma = _read_equations(design, system.auxiliary, params["within"], "params['within']", [], [])
        parameters = parameters._replace(auxiliary=np.concatenate([coef, np.log(sigma)]))
    return Population(parameters, *(_shares(design, params, key) for key in ("icc", "missing")))


def write_params(design: Design, draws: Parameters) -> dict[str, Any]:
    """The dict of the mean of some draws, or of a single set of parameters."""
    system, stacked = design.system, draws if draws.coef.ndim > 1 else draws.at(None)
    params = _write_equations(design, system, stacked)
    factor = stacked.random if system.random else stacked.correlation
    sd = np.linalg.norm(factor, axis=-1, keepdims=True)
    if system.random:
        params["sd"] = dict(zip(RANDOM_EFFECTS, sd.mean(axis=0).ravel().tolist(), strict=True))
    if pairs := correlation_pairs(design):
        unit = np.divide(factor, sd, out=np.zeros_like(factor), where=sd > 0)
        correlation = (unit @ unit.swapaxes(1, 2)).mean(axis=0)
        params["correlation"] = {name: float(correlation[place]) for name, place in pairs.items()}
    return params | ({"within": _write_equations(design, *auxiliary_of(system, stacked))} if system.latent else {})


def _scales(design: Design, system: System) -> dict[str, dict[str, int]]:
    """The responses under `sigma`, and those under `theta`, which is 1 / σ², each with its place."""
    found: dict[str, dict[str, int]] = {}
    for own in system.scaled:
        found.setdefault("sigma" if own in system.gaussian else "theta", {})[design.names[system.responses[own]]] = own
    return found


def _read_equations(
    design: Design, system: System, params: Params, where: str, required: list[str], optional: list[str]
) -> tuple[Floats, Floats]:
    responses, scales = [design.names[column] for column in system.responses], _scales(design, system)
    explained = [name for name, size in zip(responses, system.sizes, strict=True) if size]
    check_keys(params, where, [*["coef"] * bool(explained), *scales, *required], ["coef", "sigma", *optional])
    check_keys(params.get("coef", {}), f"{where}['coef']", explained, responses)
    coef, sigma = [], np.ones(len(responses))
    for own, response in enumerate(responses):
        given, terms = params.get("coef", {}).get(response, {}), design.terms(own, system)
        coef.append(coefficients(given, terms, f"{where}['coef']['{response}']"))
    for key, places in scales.items():
        given = params[key] if hasattr(params[key], "keys") else dict.fromkeys(places, params[key])
        if ((values := named_values(given, list(places), f"{where}['{key}']")) <= 0).any():
            raise ModelError(f"{where}['{key}'] must be positive, not {params[key]!r}.")
        sigma[list(places.values())] = values if key == "sigma" else values**-0.5
    return np.concatenate(coef), sigma


def _write_equations(design: Design, system: System, draws: Parameters) -> dict[str, Any]:
    coef, sigma = draws.coef.mean(axis=0), draws.sigma.mean(axis=0)
    by_response = {
        design.names[column]: dict(
            zip(design.terms(own, system), coef[system.response_of == own].tolist(), strict=True)
        )
        for own, column in enumerate(system.responses)
    }
    return {"coef": by_response} | {
        key: {name: float(sigma[own] ** (1 if key == "sigma" else -2)) for name, own in places.items()}
        for key, places in _scales(design, system).items()
    }


def _shares(design: Design, params: Params, key: str) -> Floats | None:
    if key not in params:
        return None
    roles = design.roles
    given = params[key] if hasattr(params[key], "keys") else dict.fromkeys(roles.responses, params[key])
    shares = _optional_values({key: given}, key, roles.responses, least=0)
    if (shares >= 1).any():
        raise ModelError(f"params['{key}'] holds shares, which must be below 1, not {params[key]!r}.")
    return shares


def correlation_pairs(design: Design) -> dict[str, tuple[int, int]]:
    """The free correlations, of the group effects or else of the mediators' residuals, with their places."""
    system = design.system
    names = RANDOM_EFFECTS if system.random else design.roles.m
    blocks = runs(system.blocks or (system.correlated,))
    return {
        f"{names[i]}:{names[j]}": (i, j)
        for block in blocks
        for i in range(block.start, block.stop)
        for j in range(i + 1, block.stop)
    }


def _optional_values(params: Params, key: str, names: Sequence[str], least: float = -np.inf) -> Floats:
    given = params.get(key, {})
    check_keys(given, f"params['{key}']", [], names)
    return np.array([numbers(given.get(name, 0.0), f"params['{key}']['{name}']", least=least) for name in names])
