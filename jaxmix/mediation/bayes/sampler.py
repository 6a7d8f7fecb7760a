"""NumPyro's NUTS, with warm-up and sampling in one kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.bayes.priors import Prior, confine, log_prior
from jaxmix.mediation.equations.coordinates import layout, starting_point, unpack
from jaxmix.mediation.equations.estimate import covariance_roots
from jaxmix.mediation.equations.likelihood import loglik, times
from jaxmix.mediation.equations.records import Estimate, Parameters, Sample
from jaxmix.mediation.equations.system import System, runs
from jaxmix.numerics.arrays import Floats, pad

_LARGEST_DENSE = 40
_LARGEST_UNFACTORED = 64
_START_ENERGY = 1e30
_ITERATIONS_AT_ONCE = 10_000
_DEAR_ITERATIONS_AT_ONCE = 100


class Chains(NamedTuple):
    """Draws and the sampler's record of each, with the leading axes (chains, draws)."""

    parameters: Parameters
    diverging: Any
    energy: Any
    steps: Any


def approximate_posterior(system: System, fitted: Estimate, sample: Sample) -> tuple[Floats, Floats]:
    """Return c and R for which c + Rz, with z standard normal, is near the posterior under weak priors."""
    # The maximum for latent means may lie on a boundary, far from the posterior's bulk. The observed means do not.
    if (found := fitted.start if system.latent else fitted.end) is not None:
        return found.centre, np.linalg.cholesky((found.covariance + found.covariance.T) / 2)
    centre, spread = starting_point(system, fitted.parameters, sample.gram[0, 0])
    root, coef = np.diag(spread), layout(system).coef
    root[coef, coef] = np.linalg.cholesky(fitted.vcov)
    return centre, root


def adapts(system: System) -> bool:
    """Whether `approximate_posterior` is too rough to sample with as it is, even under the default priors."""
    return bool(system.random or len(system.may_vanish))


def factored(system: System, fitted: Estimate, root: Floats) -> Any:
    """A large R as Kronecker factors by equation and the rest of its diagonal, which multiply far faster."""
    if not system.separable or len(root) <= _LARGEST_UNFACTORED:
        return root
    return covariance_roots(system, fitted), np.diagonal(root)[len(fitted.vcov) :]


def _scale(root: Any, z: Array) -> Array:
    """Rz, for R as `factored` gives it."""
    if not isinstance(root, tuple):
        return times(root, z)
    blocks, rest = root
    places = runs([len(left) * len(right) for left, right in blocks])
    parts = [left @ z[at].reshape(len(left), -1) @ right.T for at, (left, right) in zip(places, blocks, strict=True)]
    return jnp.concatenate([*map(jnp.ravel, parts), rest * z[places[-1].stop :]])


def stretches(system: System, iterations: int) -> tuple[int, int]:
    """A long chain runs in some stretches of one length, between which it shows its progress and can be stopped."""
    is_dear = system.discrete or system.random or system.pooled
    count = -(-iterations // (_DEAR_ITERATIONS_AT_ONCE if is_dear else _ITERATIONS_AT_ONCE))
    return count, -(-iterations // count)


def run_chain(
    system: System,
    prior: Prior,
    sample: Sample,
    approximation: tuple[Array, Any],
    start: Array,
    seed: Array,
    target_accept: Array,
    warmup: int,
    iterations: int,
    state: Any = None,
) -> tuple[Any, Chains | None]:
    """Sample in the coordinates z of `approximate_posterior`, from `start` or else on from the sampler's `state`.

    Returns the new state and the draws of one chain, of which the first `warmup` since its start are for adaptation.

    Where that approximation holds, warm-up has only the step size to find, and scaling the coefficients by their
    residual standard deviation removes the funnel of a small sample. Otherwise it also learns a mass matrix,
    a dense one only for latent means and under the user's priors, which can tilt the posterior in any direction.
    """
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    centre, root = approximation
    places, approximated = layout(system), not (adapts(system) or prior.given)
    # Row i picks the log σ that scales coordinate i.
    scaled_by = pad(1.0 * (system.response_of[:, None] == system.scaled), places.size)

    def locate(z: Array) -> tuple[Array, Array]:
        step = _scale(root, z)
        if approximated:
            log_ratio = times(scaled_by, step[places.log_sigma])
            return centre + step * jnp.exp(log_ratio), jnp.sum(log_ratio)
        return (centre + step, jnp.zeros(())) if prior.walls is None else confine(prior.walls, centre + step)

    def potential(z: Array) -> Array:
        vector, log_jacobian = locate(z)
        parameters, correlations = unpack(system, vector)
        return -(loglik(system, parameters, sample) + log_prior(system, prior, vector) + correlations + log_jacobian)

    begin, advance = hmc(potential, algo="NUTS")

    def transition(state: Any, _: None) -> tuple[Any, tuple[Array, ...]]:
        state = advance(state)
        return state, (state.z, state.diverging, state.energy, state.num_steps)

    # A start of enormous energy is left at the first step, which spares compiling the gradient a second time.
    first = begin(
        ParamInfo(start, jnp.full((), _START_ENERGY), jnp.zeros_like(start)),
        warmup,
        step_size=0.5,
        adapt_mass_matrix=not approximated,
        dense_mass=bool(prior.given or system.latent) and places.size <= _LARGEST_DENSE,
        target_accept_prob=target_accept,
        trajectory_length=None,
        rng_key=jax.random.wrap_key_data(seed, impl="threefry2x32"),
    )
    if not iterations:
        return _strongly_typed(first), None
    state, (z, *records) = jax.lax.scan(transition, first if state is None else state, length=iterations)
    return _strongly_typed(state), Chains(jax.vmap(lambda one: unpack(system, locate(one)[0])[0])(z), *records)


def _strongly_typed(state: Any) -> Any:
    """The state keeps its types from one stretch to the next, so that they share their compiled code."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x, state)
