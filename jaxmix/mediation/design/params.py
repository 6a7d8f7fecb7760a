"""Parameters as the plain nested dict that users write, and data drawn from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from jaxmix.data.params import Params, check_keys, named_values, numbers
from jaxmix.errors import ModelError
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.likelihood import Parameters
from jaxmix.mediation.equations.system import RANDOM_EFFECTS, System, runs
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed, draw_replicates


def read_params(design: Design, params: Params) -> Parameters:
    """Check a dict of `coef`, `sigma`, `sd` and `correlation`. Intercepts and the last two default to zero."""
    system, responses = design.system, design.roles.responses
    gaussian, pairs = [responses[own] for own in system.gaussian], correlation_pairs(design)
    optional = ["sigma"] * (not gaussian) + ["sd"] * bool(system.random) + ["correlation"] * bool(pairs)
    check_keys(params, "params", ["coef", *["sigma"] * bool(gaussian)], optional)
    check_keys(params["coef"], "params['coef']", responses)
    coef = []
    for own, response in enumerate(responses):
        given = params["coef"][response]
        complete = {"Intercept": 0.0, **given} if hasattr(given, "keys") else given
        coef.append(named_values(complete, design.terms(own), f"params['coef']['{response}']"))
    sigma, sigmas = np.ones(len(responses)), params.get("sigma", {})
    sigmas = sigmas if hasattr(sigmas, "keys") else dict.fromkeys(gaussian, sigmas)
    sigma[system.gaussian] = named_values(sigmas, gaussian, "params['sigma']")
    if (sigma <= 0).any():
        raise ModelError(f"params['sigma'] must be positive, not {params['sigma']!r}.")
    correlation = np.eye(len(system.random) or system.correlated)
    for (i, j), value in zip(pairs.values(), _optional_values(params, "correlation", list(pairs)), strict=True):
        correlation[i, j] = correlation[j, i] = value
    values, vectors = np.linalg.eigh(correlation)
    if values[0] < -1e-9:
        raise ModelError(f"params['correlation'] is no possible set of correlations: {params['correlation']!r}.")
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    if not system.random:
        return Parameters(np.concatenate(coef), sigma, root, np.zeros((0, 0)))
    sd = _optional_values(params, "sd", RANDOM_EFFECTS, least=0)
    return Parameters(np.concatenate(coef), sigma, np.ones((1, 1)), sd[:, None] * root)


def write_params(design: Design, draws: Parameters) -> dict[str, Any]:
    """The dict of the mean of some draws, or of a single set of parameters."""
    system, responses = design.system, design.roles.responses
    stacked = draws if draws.coef.ndim > 1 else Parameters(*(value[None] for value in draws))
    coef, sigma = stacked.coef.mean(axis=0), stacked.sigma.mean(axis=0)
    params: dict[str, Any] = {
        "coef": {
            response: dict(zip(design.terms(own), coef[system.response_of == own].tolist(), strict=True))
            for own, response in enumerate(responses)
        }
    }
    if len(system.gaussian):
        params["sigma"] = {responses[own]: float(sigma[own]) for own in system.gaussian}
    factor = stacked.random if system.random else stacked.correlation
    sd = np.linalg.norm(factor, axis=-1, keepdims=True)
    if system.random:
        params["sd"] = dict(zip(RANDOM_EFFECTS, sd.mean(axis=0).ravel().tolist(), strict=True))
    if pairs := correlation_pairs(design):
        unit = np.divide(factor, sd, out=np.zeros_like(factor), where=sd > 0)
        correlation = (unit @ unit.swapaxes(1, 2)).mean(axis=0)
        params["correlation"] = {name: float(correlation[place]) for name, place in pairs.items()}
    return params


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


def simulate(
    design: Design, parameters: Parameters, values: Mapping[str, NDArray[Any]], n: int, seed: Seed, start: int
) -> Floats:
    """Draw each response in causal order, given the predictors' `values`. The shape is (n, rows, responses)."""
    system, groups, responses = design.system, design.groups, design.roles.responses
    rows, count = len(design.values[design.roles.x]), 0 if groups is None else groups.count
    size = len(responses) * rows + len(system.random) * count
    normal = draw_replicates(lambda rng, block: rng.standard_normal((block, size)), n, seed, start, size)
    noise = normal[:, : len(responses) * rows].reshape(n, len(responses), rows)
    if system.correlated > 1:
        noise[:, : system.correlated] = parameters.correlation @ noise[:, : system.correlated]
    by_group = parameters.random @ normal[:, len(responses) * rows :].reshape(n, len(system.random), count)
    known = dict(values)
    for equation, span in system.spans():
        columns = system.expand(design.matrix(known))
        for own in range(span.start, span.stop):
            mean = linear_predictor(system, parameters.coef, columns, own)
            for effect, term in enumerate(system.random):
                if groups is not None and system.response_of[term] == own:
                    mean = mean + by_group[:, effect, groups.codes] * columns[..., system.column_of[term], :]
            known[responses[own]] = _observe(equation.family, mean, parameters.sigma[own] * noise[:, own])
    return np.stack([known[name] for name in responses], axis=-1)


def linear_predictor(system: System, coef: Floats, columns: Floats, response: int) -> Floats:
    return np.append(coef, 0)[system.position[response]] @ columns


def inverse_link(family: str, eta: Floats) -> Floats:
    return eta if family == "gaussian" else special.expit(eta) if family == "logit" else special.ndtr(eta)


def _observe(family: str, eta: Floats, normal: Floats) -> Floats:
    return eta + normal if family == "gaussian" else 1.0 * (inverse_link("probit", normal) < inverse_link(family, eta))


def _optional_values(params: Params, key: str, names: Sequence[str], least: float = -np.inf) -> Floats:
    given = params.get(key, {})
    check_keys(given, f"params['{key}']", [], names)
    return np.array([numbers(given.get(name, 0.0), f"params['{key}']['{name}']", least=least) for name in names])
