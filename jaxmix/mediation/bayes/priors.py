"""Priors: weak ones on the standardized scale by default, or the user's own in the data's units."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.errors import ModelError, suggestion
from jaxmix.mediation.design.samples import lost_to_centring
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.coordinates import layout
from jaxmix.mediation.equations.records import Sample
from jaxmix.mediation.equations.system import RANDOM_EFFECTS, System
from jaxmix.numerics.arrays import Bools, Floats

Priors = str | Mapping[str, Any] | None

_WEAK_SD = 10.0
_GROUP_SD = 2.0
_UNBOUNDED = 1e100
_LARGEST_LOG = 700.0
_MOST_ATTEMPTS = 200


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
    normal, half_normal = _default_kinds(system)
    total = -0.5 * jnp.sum(prior.default * normal * (vector / _WEAK_SD) ** 2)
    if half_normal.any():
        log_sd = vector[half_normal]
        total += jnp.sum(prior.default[half_normal] * (log_sd - 0.5 * (jnp.exp(log_sd) / _GROUP_SD) ** 2))
    if system.random:
        total += jnp.sum(prior.lost * vector[places.log_sigma])
    for given in prior.given:
        value = given.matrix @ vector + given.offset
        log_slope = value * given.logged
        total += jnp.sum(given.distribution.log_prob(jnp.where(given.logged, jnp.exp(log_slope), value)) + log_slope)
    return total


def draw_prior(system: System, prior: Prior, count: int, rng: np.random.Generator) -> Floats:
    """Independent draws of the coordinates, (count, coordinates)."""
    places, (normal, half_normal) = layout(system), _default_kinds(system)
    z = rng.standard_normal((count, places.size))
    draws = np.where(half_normal, np.log(_GROUP_SD * np.abs(z)), _WEAK_SD * z * normal)
    draws[:, normal] /= np.sqrt(np.where(prior.default > 0, prior.default, 1))[normal]
    for own, size in zip(places.correlations, (system.correlated, *system.blocks), strict=True):
        # Under LKJ(1) the partial correlations are independent, and beta distributed.
        shape = (size - np.tril_indices(size, -1)[1]) / 2
        draws[:, own] = np.arctanh(2 * rng.beta(shape, shape, (count, len(shape))) - 1)
    if prior.given:
        values = []
        for given in prior.given:
            key = jax.random.key(int(rng.integers(1 << 31)), impl="threefry2x32")
            values.append(_draw_given(given, key, count) - given.offset)
        matrix, own = np.vstack([given.matrix for given in prior.given]), prior.default == 0
        rest = np.hstack(values) - draws[:, ~own] @ matrix[:, ~own].T
        draws[:, own] = np.linalg.solve(matrix[:, own], rest.T).T
    return draws


def _draw_given(given: Given, key: Array, count: int) -> Floats:
    """A prior that allows a standard deviation to be negative is cut off at zero, as in the posterior."""
    values = np.full((count, len(given.offset)), np.nan)
    for attempt in range(_MOST_ATTEMPTS):
        drawn = np.asarray(given.distribution.sample(jax.random.fold_in(key, attempt), values.shape), float)
        with np.errstate(divide="ignore", invalid="ignore"):
            values = np.where(np.isnan(values), np.where(given.logged, np.log(drawn), drawn), values)
        if not np.isnan(values).any():
            return np.where(given.logged, np.maximum(values, -_LARGEST_LOG), values)
    raise ModelError("The prior of a standard deviation has hardly any mass above zero, so it cannot be drawn from.")


def _default_kinds(system: System) -> tuple[Bools, Bools]:
    """The coordinates whose default prior is normal, and the logarithms of those whose default is half-normal."""
    places = layout(system)
    normal, half_normal = np.zeros((2, places.size), bool)
    normal[: places.log_sigma.stop] = normal[places.auxiliary] = True
    half_normal[places.log_sd] = half_normal[places.log_sigma.start + system.may_vanish] = True
    return normal & ~half_normal, half_normal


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
    offset[places.log_sigma] = np.log(scaling.scale[list(system.responses)][system.scaled])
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
    x, m = design.columns.exposure, design.columns.mediators
    scales = enumerate(system.scaled, places.log_sigma.start)
    sigmas = {responses[own]: index for index, own in scales if own in system.gaussian}
    sds = {name: index for index, name in enumerate(RANDOM_EFFECTS[:3], places.log_sd.start) if system.random}
    terms = zip(system.response_of, system.column_of, strict=True)
    targets = {
        "slopes": np.flatnonzero(system.column_of).tolist(),
        "a": system.position[:-1, x].ravel().tolist(),
        "b": [system.position[-1, own] for own in m],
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
