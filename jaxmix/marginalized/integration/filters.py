"""Forward filters that integrate out the random effects, one visit at a time.

Arrays have the shape (visits, lanes, ...). A lane holds subjects end to end, and `first` marks where each begins.
Every filter returns P(this response | the subject's earlier ones), of shape (visits, lanes). `emission` is
P(this response | random effect) at each node, and 1 for a visit that was not observed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.marginalized.integration.delta import outer
from jaxmix.marginalized.integration.formulas import lattice_step
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.numerics.precision import broadcasting

_LEAST_TAIL = 1e-13
_LOG_ZERO = -100.0


def shared_filter(emission: Array, first: Array, rule: Rule) -> Array:
    """One random effect for all of a subject's visits."""

    def step(posterior: Array, visit: tuple[Array, Array]) -> tuple[Array, Array]:
        likelihood, begins = visit
        joint = jnp.where(begins[:, None], 1.0, posterior) * likelihood
        probability = joint @ rule.weights
        return joint * (1 / probability)[:, None], probability

    return jax.lax.scan(step, jnp.ones_like(emission[0]), (emission, first))[1]


def markov_filter(emission: Array, first: Array, correlation: Array, gap: Array, rule: Rule) -> Array:
    """Independent standard normal chains, one per axis of the grid, with correlation^gap between two visits.

    The state is kept in the modes of the grid, where a step only rescales each coefficient.
    """
    assert rule.modes is not None
    size, axes = len(rule.modes), len(rule.nodes)

    def transform(values: Array, matrix: Array) -> Array:
        for _ in range(axes):
            values = jnp.swapaxes(values.reshape(len(values), size, -1), 1, 2).reshape(-1, size) @ matrix
            values = values.reshape(first.shape[1], -1)
        return values

    backward = rule.modes.T

    def step(state: Array, visit: tuple[Array, ...]) -> tuple[Array, Array]:
        likelihood, log_size, sign = visit
        predicted = transform(state * _decay(log_size, sign, rule.rates, rule.odd), backward)
        joint = transform(predicted * likelihood, rule.modes)
        # Any scale cancels from the next ratio, so the gradient need not follow this one.
        return joint * jax.lax.stop_gradient(1 / joint[:, :1]), joint[:, 0] / state[:, 0]

    return jax.lax.scan(step, jnp.ones_like(emission[0]), (emission, *_correlations(first, correlation, gap)))[1]


def mirrored_filter(emission: Array, first: Array, correlation: Array, gap: Array, rule: Rule) -> Array:
    """`markov_filter` for one chain. Keeping the even and the odd part of the state apart halves the products."""
    assert rule.modes is not None
    forward, backward = list(rule.modes), [each.T for each in rule.modes]

    def step(state: list[Array], visit: tuple[Array, ...]) -> tuple[list[Array], Array]:
        at_plus, at_minus, log_size, sign = visit
        even, odd = ((state[k] * _decay(log_size, sign, rule.rates[k], k == 1)) @ backward[k] for k in range(2))
        plus, minus = (even + odd) * at_plus, (even - odd) * at_minus
        joint = [(plus + minus) @ forward[0], (plus - minus) @ forward[1]]
        scale = jax.lax.stop_gradient(1 / joint[0][:, :1])
        return [each * scale for each in joint], joint[0][:, 0] / (2 * state[0][:, 0])

    halves = jnp.split(emission, 2, axis=-1)
    return jax.lax.scan(step, [jnp.ones_like(halves[0][0])] * 2, (*halves, *_correlations(first, correlation, gap)))[1]


def _correlations(first: Array, correlation: Array, gap: Array) -> tuple[Array, Array]:
    """The logarithm of the size of correlation^gap, and its sign."""
    # Zero has no logarithm, and the shift keeps the derivative there.
    correlation = jnp.where(jnp.abs(correlation) < 1e-10, correlation + 2e-10, correlation)
    # A subject begins with a correlation of zero, which leaves the first mode alone: the prior.
    log_size = jnp.where(first, _LOG_ZERO, gap * jnp.log(jnp.abs(correlation)))
    return log_size, jnp.where((correlation < 0) & (gap % 2 == 1), -1.0, 1.0)


@jax.custom_jvp
def _decay(log_size: Array, sign: Array, rates: Array, odd: Array) -> Array:
    """ρ^rates for each lane. Its own derivative rule stores one array for the gradient, not two."""
    return jnp.exp(log_size[:, None] * rates) * jnp.where(odd, sign[:, None], 1.0)


@_decay.defjvp
@broadcasting
def _decay_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    decay = _decay(*primals)
    return decay, decay * outer(tangents[0], primals[2])


def lattice(garp: Array, innovation_variance: Array, first: Array) -> tuple[Array, Array, Array]:
    """Describe b_t = φ₁ b_(t−1) + φ₂ b_(t−2) + e_t by its standardized steps. `garp` holds φ₁ and perhaps φ₂.

    Returns sd(b_t), the angle whose cosine is Corr(b_t, b_(t−1)), and Corr(b_t, b_(t−2) | b_(t−1)).
    """

    def step(state: list[Array], visit: tuple[Array, ...]) -> tuple[list[Array], tuple[Array, ...]]:
        phi, innovation, begins = visit
        state, (carried, fresh, partial) = lattice_step(
            [jnp.where(begins, 0.0, each) for each in state], phi, innovation
        )
        return state, (state[0], jnp.arctan2(fresh, carried), partial)

    start = [jnp.zeros_like(innovation_variance[0])] * 3
    sd, angle, partial = jax.lax.scan(step, start, (garp, innovation_variance, first))[1]
    return sd, angle, partial


def pair_filter(emission: Array, first: Array, angle: Array, partial: Array, rule: Rule) -> Array:
    """A second-order chain, from the steps of `lattice`.

    The state is a Hermite series in the current effect and in what the one before adds to it, indexed by
    (total degree, lane, second degree). A step shrinks the second coordinate by `partial` and turns the plane.
    """
    assert rule.rotation is not None and rule.hermite is not None
    (basis, turned, speeds), hermite = rule.rotation, rule.hermite
    count = len(speeds)
    degree = np.arange(count)
    prior = ((degree[:, None] == 0) & (degree == 0))[:, None]
    multiples = angle[..., None] * degree
    waves = jnp.cos(multiples), jnp.sin(multiples)
    powers = jnp.cumprod(jnp.where(degree == 0, 1.0, -partial[..., None]), axis=-1)
    pick = (speeds[:, None, :] == degree[:, None]).astype(float)

    def step(state: Array, visit: tuple[Array, ...]) -> tuple[Array, Array]:
        likelihood, begins, cosine, sine, powers = visit
        along = jnp.where(begins[:, None], prior, state * powers) @ basis
        moved = (along * (cosine @ pick)) @ basis.mT + (along * (sine @ pick)) @ turned.mT
        values = (_shear(moved.transpose(1, 2, 0), 1) @ hermite.T) * likelihood[:, None]
        joint = _shear(values @ hermite, -1).transpose(2, 0, 1)
        return joint * (1 / joint[0, :, :1]), joint[0, :, 0]

    start = jnp.zeros((count, first.shape[1], count))
    return jax.lax.scan(step, start, (emission, first, *waves, powers))[1]


def _shear(square: Array, direction: int) -> Array:
    """Move row j of each lane's square j places to the left, or with a direction of −1 to the right.

    That turns total degrees into those of the current effect, and back. What wraps around lands where the second
    degree exceeds the total, and the rotation's basis is zero there.
    """
    lanes, count, _ = square.shape
    if direction > 0:
        return jnp.pad(square.reshape(lanes, -1), [(0, 0), (0, count)]).reshape(lanes, count, -1)[..., :count]
    return jnp.pad(square, [(0, 0), (0, 0), (0, 1)]).reshape(lanes, -1)[:, : count**2].reshape(square.shape)


def _advance(cov: Array, phi: Array, innovation: Array) -> Array:
    """Move the covariance of the last p effects, of shape (lanes, p, p, draws), on by one visit."""
    cross = jnp.sum(phi[:, :, None, None] * cov, axis=1)
    variance = jnp.sum(phi[:, :, None] * cross, axis=1, keepdims=True) + innovation[:, None, None]
    top = jnp.concatenate([variance, cross[:, :-1]], axis=1)
    return jnp.concatenate([top[:, None], jnp.concatenate([cross[:, :-1, None], cov[:, :-1, :-1]], axis=2)], axis=1)


def autoregressive_sd(garp: Array, innovation_variance: Array, first: Array) -> Array:
    """Return sd(b_t) for b_t = Σ_j φ_j b_(t−j) + e_t of any order."""

    def step(cov: Array, visit: tuple[Array, ...]) -> tuple[Array, Array]:
        phi, innovation, begins = visit
        cov = _advance(jnp.where(begins[:, None, None, None], 0.0, cov), phi, innovation)
        return cov, cov[:, 0, 0, 0]

    start = jnp.zeros((*garp.shape[1:], garp.shape[-1], 1))
    return jnp.sqrt(jax.lax.scan(step, start, (garp, innovation_variance, first))[1])


def _normal_cdf(x: Array) -> Array:
    return jax.lax.erfc(-x / 2**0.5) / 2


def _normal_quantile(p: Array) -> Array:
    """Several times faster than `ndtri`. It is coarse only in tails that carry no weight."""
    return 2**0.5 * jax.lax.erf_inv(2 * jnp.clip(p, _LEAST_TAIL, 1 - _LEAST_TAIL) - 1)


def sampling_filter(
    lower: Array, upper: Array, first: Array, garp: Array, innovation_variance: Array, draw: Array, rule: Rule
) -> Array:
    """A chain of any order, by quasi-Monte Carlo. A response says that logistic noise − b_t is in (lower, upper).

    The logistic is a scale mixture of normals. Given the scales, a Kalman filter integrates the effects exactly, so
    only the latent responses are drawn, each inside its interval (the GHK simulator). The result is smooth in the
    parameters. `draw` picks each visit's row of the rule's tables.
    """
    assert rule.uniforms is not None and rule.noise_variances is not None
    uniforms, noise_variances = rule.uniforms, rule.noise_variances

    def step(state: tuple[Array, ...], visit: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        lower, upper, begins, phi, innovation, row = visit
        mean = jnp.where(begins[:, None, None], 0.0, state[0])
        mean = jnp.concatenate([jnp.sum(phi[:, :, None] * mean, axis=1, keepdims=True), mean[:, :-1]], axis=1)
        cov = _advance(jnp.where(begins[:, None, None, None], 0.0, state[1]), phi, innovation)
        precision = jax.lax.rsqrt(cov[:, 0, 0] + noise_variances[row])

        # Mirror an interval that lies above zero, since the lower tail keeps its digits.
        low, high = (lower[:, None] + mean[:, 0]) * precision, (upper[:, None] + mean[:, 0]) * precision
        mirrored = low + high > 0
        below = _normal_cdf(jnp.where(mirrored, -high, low))
        inside = _normal_cdf(jnp.where(mirrored, -low, high)) - below
        share = jnp.where(mirrored, 1 - uniforms[row], uniforms[row])
        surprise = jnp.where(mirrored, 1.0, -1.0) * _normal_quantile(below + share * inside)

        gain = cov[:, 0] * precision[:, None]
        weight = jnp.where(begins[:, None], 1.0, state[2]) * inside
        probability = weight.mean(axis=1)
        updated = (mean + gain * surprise[:, None], cov - gain[:, :, None] * gain[:, None])
        return (*updated, weight / probability[:, None]), probability

    lanes, order, draws = *garp.shape[1:], uniforms.shape[1]
    mean, cov = jnp.zeros((lanes, order, draws)), jnp.zeros((lanes, order, order, draws))
    start: tuple[Array, ...] = (mean, cov, jnp.ones((lanes, draws)))
    return jax.lax.scan(step, start, (lower, upper, first, garp, innovation_variance, draw))[1]
