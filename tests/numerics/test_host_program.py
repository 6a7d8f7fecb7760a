"""The program that calls jaxmix has settings, devices and threads of its own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxmix as jm
from jaxmix.marginalized import likelihood as marginalized
from jaxmix.numerics.batching import map_chunks
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.compilation import compiled
from jaxmix.screening.estimate import main_effects
from jaxmix.screening.experiment.split import Split

STRICT = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_debug_key_reuse": True,
    "jax_transfer_guard_host_to_device": "disallow_explicit",
    "jax_transfer_guard_device_to_host": "disallow_explicit",
    "jax_disable_jit": True,
    "jax_default_matmul_precision": "bfloat16",
    "jax_default_prng_impl": "rbg",
    "jax_threefry_partitionable": False,
    "jax_legacy_prng_key": "error",
    "jax_check_tracer_leaks": True,
}


def sleep():
    return jm.dataset("sleepstudy").assign(slow=lambda frame: frame["Reaction"] > 300)


def linear():
    fit = jm.lmer("Reaction ~ Days + (Days | Subject)", sleep())
    responses = np.vstack([fit.model.simulate(fit.params, 3), np.full(180, np.inf)])
    return fit.summary(), fit.model.fit_many(responses).tests()


def generalized():
    return jm.glmer("slow ~ Days + (1 | Subject)", sleep(), "binomial").summary()


def marginal():
    return jm.mrem("slow ~ Days", sleep(), group="Subject", time="Days").summary()


def mediation():
    x, m, y = np.random.default_rng(0).normal(size=(3, 60)).cumsum(axis=0)
    return jm.mediate({"x": x, "m": m, "y": y}, x="x", m="m", y="y").summary()


def screen():
    design = jm.dsd(6, seed=0)
    return jm.Screening(design).fit(50 * design["A"] + np.random.default_rng(0).normal(size=len(design))).summary()


def in_threads():
    kernel = compiled(lambda x: jnp.log(x[:, None] * jnp.arange(2) - np.ones(2)))
    return map_chunks(lambda rows: kernel(np.arange(4.0)[rows]), 4, 2)


@pytest.mark.parametrize("job", [linear, generalized, marginal, mediation, screen, in_threads])
def test_strict_settings_change_no_result_and_stay_as_they_were(job):
    before = {name: getattr(jax.config, name) for name in STRICT}
    try:
        for name, value in STRICT.items():
            jax.config.update(name, value)
        with np.errstate(all="raise"):
            strict = job()
            assert set(np.geterr().values()) == {"raise"}
        assert {name: getattr(jax.config, name) for name in STRICT} == STRICT
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    np.testing.assert_equal(strict, job())


def test_a_pure_function_and_its_derivative_rules_accept_strict_promotion(float64):
    structure = marginalized.Structure(family="binary", kind="intercept")
    visits = marginalized.Visits(np.array([[1, 0], [1, 0], [0, -1]]), first=np.arange(3)[:, None] == np.zeros(2))
    rule = marginalized.make_rule(structure, marginalized.Rung(64))

    def total(theta):
        return marginalized.loglik(structure, structure.split(jnp.broadcast_to(theta, (3, 2, 2))), visits, rule)

    theta, total = np.array([0.2, 0.5]), jax.jit(total)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.jit(jax.grad(total))(theta)
        differences = [(total(theta + step) - total(theta - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6)


def test_a_product_followed_by_a_sum_is_not_miscompiled(float64):
    """With JAX 0.10.2, YNNPACK gets these sums wrong from some thousands of rows on."""
    rng = np.random.default_rng(0)
    rows, matrix = rng.normal(size=(16_385, 3)), rng.normal(size=(3, 3))
    squares = compiled(jax.vmap(lambda matrix, row: jnp.sum((matrix @ row) ** 2), (None, 0)))
    expected = np.sum((rows @ matrix.T) ** 2, axis=1)
    np.testing.assert_allclose(squares(matrix, rows), expected)
    np.testing.assert_allclose(compiled(lambda *arrays: 2 * squares(*arrays))(matrix, rows), 2 * expected)
    split = Split(np.eye(3), np.eye(3), np.eye(3), matrix, np.eye(3), 0, 1)
    found = jax.jit(jax.vmap(lambda y: main_effects(split, y, 0.0, 4.0, False, True).error_ss))(rows)
    np.testing.assert_allclose(found, expected)


def test_overlapping_batches_give_blas_its_threads_back():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    entered, may_leave = threading.Event(), threading.Event()

    def outlasting():
        with single_threaded_blas():
            entered.set()
            may_leave.wait(60)

    with single_threaded_blas():
        pass
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as pool:
        with single_threaded_blas():
            second = pool.submit(outlasting)
            entered.wait(60)
            during = threads()
        may_leave.set()
        second.result()
        assert during == {1} and threads() == {3}


def run_python(code, **environment):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    root = Path(jm.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


DEVICES = """
import jax, jax.numpy as jnp, numpy as np, jaxmix as jm
from jaxmix.numerics.batching import map_chunks

def where(*_):
    return np.array([jnp.zeros(1).device.id])

def watched(*arguments, **options):
    seen.update(where())
    return fit_many(*arguments, **options)

fit_many, jm.LMM.fit_many = jm.LMM.fit_many, watched

seen = set()
assert set(map_chunks(where, 6, 1)) == {0, 1, 2}
with jax.default_device(jax.devices()[1]):
    assert set(map_chunks(where, 6, 1)) == {1}
    model = jm.LMM("Yield ~ 1 + (1 | Batch)", jm.dataset("dyestuff"))
    params = {"coef": {"Intercept": 0.0}, "sd": {"Batch": 1.0}, "sigma": 1.0}
    jm.study(model=model, params=params, replicates=64, chunk=16, seed=0)
assert seen == {1}, seen
jax.config.update("jax_default_device", jax.devices()[2])
assert set(map_chunks(where, 6, 1)) == {2}
"""


def test_workers_keep_to_the_default_device():
    run_python(DEVICES, XLA_FLAGS="--xla_force_host_platform_device_count=3", JAXMIX_THREADS="3")


def test_a_truncated_cache_entry_is_replaced(tmp_path):
    code = f"import jax, jaxmix; jaxmix.enable_cache({str(tmp_path)!r}); jax.jit(jax.numpy.sin)(1.0)"
    run_python(code)
    (entry,) = tmp_path.glob("*-cache")
    half = entry.stat().st_size // 2
    os.truncate(entry, half)
    assert "Error reading" not in run_python(code).stderr and entry.stat().st_size > half
