"""Why batches have their own BFGS loop: it beside Optax's L-BFGS under `vmap`, on balanced REML criteria.

And why a fit with very many parameters still begins with it.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxmix as jm
from benchmarks.timing import Ratio, best_time, print_ratios
from jaxmix.mixed.fitting.criterion import Run
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.optimize import begin_descent, minimize, minimize_lbfgs

DF = np.array([256.0, 56.0, 7.0])
REPLICATION = np.array([[0.0, 0.0], [5.0, 0.0], [5.0, 40.0]])
DATASETS = 8192


def deviance(sd: jax.Array, squares: jax.Array) -> jax.Array:
    variance = 1 + jnp.sum(REPLICATION * sd**2, axis=1)
    return jnp.sum(DF * jnp.log(variance)) + DF.sum() * jnp.log(jnp.sum(squares / variance))


def many_parameters(effects: int, groups: int = 150, size: int = 45) -> Ratio:
    """Both from the same start, on a linear model with a wide unstructured covariance."""
    rng, names = np.random.default_rng(0), [f"x{k}" for k in range(effects - 1)]
    data = {"g": np.arange(groups * size) // size, **{name: rng.normal(size=groups * size) for name in names}}
    model = jm.LMM(f"y ~ 1 + ({' + '.join(names)} | g)", data)
    y = model.simulate({"coef": {"Intercept": 0}, "sd": {"g": rng.uniform(0.3, 1, effects)}, "sigma": 1})[0]
    search, prepared = model.estimator.search, model.prepare(y)
    basis, theta, curvature, _ = search.information.chart(search.information.covariance.spectrum(prepared.guess), 0.03)
    criterion, statistics, blank = search.criterion, prepared.statistics, model.estimator.readout.blank(theta)
    descent = begin_descent(theta, np.eye(len(theta))[..., None] / curvature, blank)
    run = Run(descent, basis, *np.array([[1e-9], [2000], [4]]))
    bfgs, lbfgs = (
        partial(criterion.descend, run, statistics),
        partial(criterion.second_try, statistics, basis, theta, blank),
    )
    assert bfgs().descent.best.value < criterion.evaluate(statistics, basis, lbfgs(), blank)[0] + 1e-6
    return Ratio(f"{len(theta)} parameters", best_time(bfgs, 3), "optax.lbfgs", best_time(lbfgs, 3))


def in_a_batch() -> list[Ratio]:
    squares = np.random.default_rng(0).chisquare(DF, (DATASETS, 3)) * (1 + REPLICATION @ [0.25, 1.0])
    solvers = [
        lambda own: minimize(lambda sd: deviance(sd, own), jnp.ones(2), max_step=0.7).value,
        lambda own: deviance(minimize_lbfgs(lambda sd: deviance(sd, own), jnp.ones(2)), own),
    ]
    first, warm, values = [], [], []
    with jax.enable_x64(True):
        for solver in solvers:
            run, start = jax.jit(lambda batch, solver=solver: map_lanes(solver, batch, 64)), time.perf_counter()
            values.append(np.asarray(run(squares)))
            first.append(time.perf_counter() - start)
            warm.append(best_time(lambda run=run: run(squares).block_until_ready()) / DATASETS)
    assert (values[0] < values[1] + 1e-6).all()
    return [Ratio("first call", first[0], "optax.lbfgs", first[1]), Ratio("per fit", warm[0], "optax.lbfgs", warm[1])]


def ratios() -> list[Ratio]:
    return [*in_a_batch(), many_parameters(14), many_parameters(30)]


if __name__ == "__main__":
    print_ratios(ratios())
