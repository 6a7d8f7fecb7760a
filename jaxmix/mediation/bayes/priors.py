"""Priors: weak ones on the standardized scale by default, or the user's own in the data's units."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.errors import ModelError, suggestion
from jaxmix.mediation.bayes.coordinates import layout
from jaxmix.mediation.design.scaling import Scaling, lost_to_centring
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.likelihood import Sample
from jaxmix.mediation.equations.system import RANDOM_EFFECTS, System
from jaxmix.numerics.arrays import Floats

Priors = str | Mapping[str, Any] | None

_WEAK_SD = 10.0
_GROUP_SD = 2.0
_UNBOUNDED = 1e100


class Given(NamedTuple):
    """A NumPyro distribution for each of `matrix @ vector + offset`, or for its exponential if `logged` is 1."""

    distribution: Any
    matrix: Any
    offset: Any
    logged: Any


class Walls(NamedTuple):
    """Bounds on `matrix @ vector`. Moving along `direction` changes each of these values alone, by one."""

    matrix: Any
    lower: Any
    upper: Any
    softness: Any
    direction: Any


class Prior(NamedTuple):
    """`default` multiplies each coordinate's default log density; it is 0 where a distribution is `given`.

    `lost` is the power of each residual standard deviation that makes up for `scaling.lost_to_centring`.
    """

    default: Any
    lost: Any
    given: tuple[Given, ...] = ()
    walls: Walls | None = None


def log_prior(system: System, prior: Prior, vector: Array) -> Array:
    """The log density of all coordinates but the correlations, up to a constant."""
    places = layout(system)
    normal = slice(places.log_sigma.stop)
    total = -0.5 * jnp.sum(prior.default[normal] * (vector[normal] / _WEAK_SD) ** 2)
    if system.random:
        log_sd = vector[places.log_sd]
        total += jnp.sum(prior.default[places.log_sd] * (log_sd - 0.5 * (jnp.exp(log_sd) / _GROUP_SD) ** 2))
        total += jnp.sum(prior.lost * vector[places.log_sigma])
    for given in prior.given:
        value = given.matrix @ vector + given.offset
        log_slope = value * given.logged
        total += jnp.sum(given.distribution.log_prob(jnp.where(given.logged, jnp.exp(log_slope), value)) + log_slope)
    return total


def confine(walls: Walls, vector: Array) -> tuple[Array, Array]:
    """Bend a vector smoothly into the priors' support, and give the log Jacobian. Far inside, nothing changes."""
    value = walls.matrix @ vector
    below, above = (walls.lower - value) / walls.softness, (value - walls.upper) / walls.softness
    up, down = jax.nn.softplus(below), jax.nn.softplus(above)
    return vector + walls.direction @ (walls.softness * (up - down)), -jnp.sum(up + down)


def assign(design: Design, priors: Priors) -> list[tuple[Any, list[int]]]:
    """Check the `priors` option. Return each distribution with the coordinates that it is for."""
    if priors is None or (isinstance(priors, str) and priors == "weak"):
        return []
    import numpyro.distributions as dist

    if isinstance(priors, str) and priors == "diffuse":
        sigma = dist.TransformedDistribution(dist.Gamma(0.001, 0.001), dist.transforms.PowerTransform(0.5))
        priors = {"slopes": dist.Normal(0.0, 1000.0), **({"sigma": sigma} if len(design.system.gaussian) else {})}
    if not isinstance(priors, Mapping):
        raise ModelError(f"priors must be 'weak', 'diffuse' or a dict of NumPyro distributions, not {priors!r}.")
    targets, owner = _targets(design), {}
    for name, distribution in priors.items():
        if name not in targets:
            raise ModelError(f"priors has the unknown key '{name}'. {suggestion(name, targets)}")
        scalar = isinstance(distribution, dist.Distribution) and distribution.shape() == ()
        if not scalar or distribution.support.is_discrete:
            raise ModelError(f"priors['{name}'] must be a NumPyro distribution of one continuous number.")
        if name.startswith(("sigma", "sd")) and _support(distribution)[1] <= 0:
            raise ModelError(f"priors['{name}'] is for a standard deviation, so it must allow positive values.")
    for name in targets:
        owner.update(dict.fromkeys(targets[name] if name in priors else [], name))
    chosen = {name: [index for index in owner if owner[index] == name] for name in priors}
    return [(priors[name], indices) for name, indices in chosen.items() if indices]


def build_prior(
    system: System,
    assigned: list[tuple[Any, list[int]]],
    scaling: Scaling,
    sample: Sample,
    centre: Floats,
    root: Floats,
) -> tuple[Prior, Floats]:
    """State the priors on the standardized coordinates, whose posterior is about N(centre, root root').

    Also return the centre, moved into the priors' support.
    """
    places = layout(system)
    default, lost = np.ones(places.size), lost_to_centring(system, sample)
    default[places.coef] = _own_share(system, sample.gram)
    if not assigned:
        return Prior(default, lost), centre
    matrix, offset = np.eye(places.size), np.zeros(places.size)
    matrix[places.coef, places.coef], offset[places.coef] = scaling.coefficient_map(system)
    offset[places.log_sigma] = np.log(scaling.scale[list(system.responses)][system.gaussian])
    offset[places.log_sd] = np.log(np.diagonal(matrix)[list(system.random)])
    logged = np.arange(places.size) >= places.coef.stop
    bounds = np.full((2, places.size), [[-np.inf], [np.inf]])
    for distribution, indices in assigned:
        default[indices] = 0
        bounds[:, indices] = np.array(_support(distribution))[:, None]
    with np.errstate(divide="ignore"):
        bounds[:, logged] = np.log(np.maximum(bounds[:, logged], 0))
    given = tuple(Given(distribution, matrix[at], offset[at], 1.0 * logged[at]) for distribution, at in assigned)
    bounded = np.isfinite(bounds).any(axis=0)
    if not bounded.any():
        return Prior(default, lost, given), centre
    spread = np.linalg.norm(matrix[bounded] @ root, axis=1)
    rows = matrix[bounded] / spread[:, None]
    lower, upper = np.clip((bounds - offset)[:, bounded] / spread, -_UNBOUNDED, _UNBOUNDED)
    direction = root @ np.linalg.pinv(rows @ root)
    walls = Walls(rows, lower, upper, np.minimum(1, (upper - lower) / 4), direction)
    return Prior(default, lost, given, walls), centre + direction @ (
        np.clip(rows @ centre, lower, upper) - rows @ centre
    )


def _own_share(system: System, gram: Floats) -> Floats:
    """The variance of each term that the equation's other terms leave.

    A standardized slope cannot exceed one over its root, so a prior on that scale stays weak under collinearity.
    """
    shares = []
    for equation in system.equations:
        inverse = np.linalg.inv(gram[np.ix_(equation.predictors, equation.predictors)])
        shares += [1 / (gram[0, 0] * np.diagonal(inverse))] * len(equation.responses)
    return np.concatenate(shares)


def _support(distribution: Any) -> tuple[float, float]:
    support = distribution.support
    return float(getattr(support, "lower_bound", -np.inf)), float(getattr(support, "upper_bound", np.inf))


def _targets(design: Design) -> dict[str, list[int]]:
    """The coordinates that each key of `priors` stands for. A later, narrower key overrides an earlier one."""
    system, responses, places = design.system, design.roles.responses, layout(design.system)
    x, m = design.index(design.exposure), design.index(design.mediators)
    sigmas = {responses[own]: index for index, own in enumerate(system.gaussian, places.log_sigma.start)}
    sds = {name: index for index, name in enumerate(RANDOM_EFFECTS[:3], places.log_sd.start) if system.random}
    terms = zip(system.response_of, system.column_of, strict=True)
    targets = {
        "slopes": np.flatnonzero(system.column_of).tolist(),
        "a": system.position[:-1, x].ravel().tolist(),
        "b": system.position[-1, m].tolist(),
        "direct": system.position[-1, x].tolist(),
        "sigma": list(sigmas.values()),
        "sigma_m": [index for name, index in sigmas.items() if name != design.roles.y],
        "sigma_y": [index for name, index in sigmas.items() if name == design.roles.y],
        "sd": list(sds.values()),
        **{f"sd_{name}": [index] for name, index in sds.items()},
        **{f"sigma[{name}]": [index] for name, index in sigmas.items()},
        **{f"{responses[own]} ~ {design.names[column]}": [index] for index, (own, column) in enumerate(terms)},
    }
    return {name: indices for name, indices in targets.items() if indices}
