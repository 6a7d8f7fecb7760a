import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmix.numerics.optimize import Status, begin_descent, descend, minimize, minimize_lbfgs, with_gradient

pytestmark = pytest.mark.usefixtures("float64")
STARTS = np.random.default_rng(0).normal(size=(3, 8))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2, axis=0)


def test_lanes_and_vmap_both_reach_the_minimum():
    in_lanes = jax.jit(lambda x: minimize(rosenbrock, x, tolerance=1e-14))(STARTS)
    mapped = jax.jit(jax.vmap(lambda x: minimize(rosenbrock, x, tolerance=1e-14)))(STARTS.T)
    assert (in_lanes.status == Status.CONVERGED).all() and (mapped.status == Status.CONVERGED).all()
    np.testing.assert_allclose(in_lanes.x, 1, atol=1e-5)
    np.testing.assert_allclose(mapped.x, 1, atol=1e-5)


def test_failure_is_a_status_that_spares_the_other_lanes():
    run = jax.jit(lambda x, most: minimize(rosenbrock, x, max_evaluations=most))
    starts = STARTS.copy()
    starts[0, 0] = np.nan
    assert run(starts, 500).status.tolist() == [Status.NOT_FINITE] + 7 * [Status.CONVERGED]
    assert (run(STARTS, 3).status == Status.OUT_OF_EVALUATIONS).all()


def test_a_descent_can_leave_its_slowest_lanes_running():
    first = begin_descent(STARTS, np.eye(len(STARTS))[:, :, None] * np.ones_like(STARTS), None)
    ended = descend(with_gradient(lambda x, aux: (rosenbrock(x), aux)), first, 1e-9, 500, np.inf, stragglers=4)
    assert 0 < (ended.best.status == Status.RUNNING).sum() <= 4


def test_a_step_out_of_the_domain_is_shortened():
    minimum = jax.jit(lambda x: minimize(lambda x: jnp.sum(50 * x - jnp.log(x)), x))(np.ones(1))
    assert minimum.x[0] == pytest.approx(0.02, rel=1e-4)


def test_lbfgs_reaches_the_minimum():
    np.testing.assert_allclose(jax.jit(lambda x: minimize_lbfgs(rosenbrock, x))(np.zeros(3)), 1, atol=1e-4)
