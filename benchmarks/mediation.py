"""Mediation beside plain NumPyro, pyprocessmacro and lavaan. Run as `python -m benchmarks.mediation`."""

import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import Ratio, best_time, fresh_process, print_ratios

ROLES = {"x": "sepal_length", "m": "sepal_width", "y": "petal_length"}


def plain_numpyro(iris, progress_bar):
    """The article's model with NumPyro's defaults, so in one chain. Returns a function from a seed to draws of ab."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    def model(x, m, y):
        a, b, c = (numpyro.sample(name, dist.Normal(0, 1000)) for name in "abc")
        variance_m, variance_y = (numpyro.sample(name, dist.Gamma(0.001, 0.001)) for name in ["vm", "vy"])
        numpyro.sample("m", dist.Normal(a * x, variance_m**0.5), obs=m)
        numpyro.sample("y", dist.Normal(b * m + c * x, variance_y**0.5), obs=y)

    columns = [(iris[name] - iris[name].mean()).to_numpy() for name in ROLES.values()]
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=progress_bar)

    def run(seed):
        mcmc.run(jax.random.key(seed), *columns)
        draws = mcmc.get_samples(group_by_chain=True)
        return np.asarray(draws["a"], float) * np.asarray(draws["b"], float)

    return run


def two_runs(who):
    """In a fresh process, with JAX, NumPyro and pandas imported: print what `Timing` holds."""
    import numpyro  # noqa: F401

    iris = jm.dataset("iris")

    def ours(seed):
        return jm.mediate(iris, **ROLES, seed=seed).draws["indirect"].to_numpy().reshape(4, -1)

    start = time.perf_counter()
    run = ours if who == "jaxmix" else plain_numpyro(iris, progress_bar=who == "default")
    run(0)
    middle = time.perf_counter()
    draws = run(1)
    warm = time.perf_counter() - middle
    from jaxmix.mediation.bayes.diagnostics import diagnose

    print(middle - start, warm / diagnose(draws[None]).ess_bulk[0], draws.mean(), draws.std())


class Timing(NamedTuple):
    first_run: float
    effective_draw: float
    mean: float
    sd: float


def bayes():
    """NumPyro compiles differently without its progress bar, so the faster of the two ways is the peer."""
    ours, *peers = (
        Timing(*map(float, fresh_process([sys.executable, "-m", "benchmarks.mediation", who]).output.split()))
        for who in ["jaxmix", "default", "no_progress_bar"]
    )
    for peer in peers:
        np.testing.assert_allclose([ours.mean, ours.sd], [peer.mean, peer.sd], atol=0.01)
    theirs = Timing(*np.min(peers, axis=0))
    return [
        Ratio("Bayesian mediation of iris, first run", ours.first_run, "NumPyro", theirs.first_run, 2),
        Ratio("an effective draw of ab, warm", ours.effective_draw, "NumPyro", theirs.effective_draw, 10),
    ]


def simulated(rows, seed=0):
    x, m, y = np.random.default_rng(seed).standard_normal((3, rows))
    return pd.DataFrame({"x": x, "m": 0.4 * x + m, "y": 0.2 * x + 0.4 * (0.4 * x + m) + y})


def in_turns(*works, turns=3):
    """The best time of each work. Taking turns spreads a slow spell of the machine over all of them."""
    return np.min([[best_time(work, 1, 0.2) for work in works] for _ in range(turns)], axis=0)


def bootstrap():
    from pyprocessmacro import Process

    def theirs(data, roles, draws):
        options = {"x": roles["x"], "m": [roles["m"]], "y": roles["y"], "percent": True, "suppr_init": True}
        return Process(data, model=4, boot=draws, **options).indirect_model.estimation_results

    def ours(data, roles, draws):
        return jm.mediate(data, **roles, method="bootstrap", draws=draws).effects

    plain, found = {name: name for name in "xmy"}, []
    iris = jm.dataset("iris")[list(ROLES.values())]
    for data, roles, draws in [(iris, ROLES, 1000), (simulated(5000), plain, 2000)]:
        peer, own = theirs(data, roles, draws), ours(data, roles, draws).loc["indirect"]
        np.testing.assert_allclose(own["estimate"], peer["effect"][0], rtol=1e-8)
        np.testing.assert_allclose(own["se"], peer["se"][0], rtol=0.1)
        times = in_turns(partial(ours, data, roles, draws), partial(theirs, data, roles, draws))
        found.append(Ratio(f"{draws:,} resamples of {len(data):,} rows, warm", times[0], "pyprocessmacro", times[1], 2))
    data = simulated(150)
    model = jm.Mediation(data, **plain, method="bootstrap", draws=1000)
    responses = model.simulate(model.fit().params, 256)
    batch_time, peer_time = in_turns(lambda: model.fit_many(responses).tests(), lambda: theirs(data, plain, 1000))
    each = batch_time / len(responses)
    return [*found, Ratio("1,000 resamples of 150 rows, each of a batch", each, "pyprocessmacro", peer_time, 10)]


LAVAAN = """
suppressMessages(library(lavaan))
model <- "m ~ a*x; y ~ x + b*m; indirect := a*b"
fit <- sem(model, read.csv(file("stdin")), missing = "fiml", fixed.x = FALSE)
time <- system.time(bootstrapLavaan(fit, R = 50))[["elapsed"]]
cat(time / 50, logLik(fit), tail(parameterEstimates(fit)$est, 1))
"""


def missing_data():
    """lavaan's time for 50 resamples is scaled up, and leaves out its first fit."""
    data = simulated(300).mask(np.random.default_rng(1).random((300, 3)) < 0.15).dropna(how="all")

    def ours():
        return jm.mediate(data, "x", "m", "y", missing="fiml", method="bootstrap")

    peer = subprocess.run(["Rscript", "-e", LAVAAN], input=data.to_csv(), capture_output=True, text=True, check=True)
    (each, *theirs), fit = map(float, peer.stdout.split()), ours()
    np.testing.assert_allclose([fit.loglik, fit.coef["indirect"]], theirs, rtol=1e-4)
    return [Ratio("5,000 FIML resamples of 300 rows, warm", best_time(ours, 2, 0.2), "lavaan", 5000 * each, 50)]


def many_rows():
    """Sampling sees only cross-products. The whole fit also reads the rows once."""
    from jaxmix.mediation.methods.dispatch import infer
    from jaxmix.mediation.methods.problem import fit_equations
    from jaxmix.numerics.precision import in_float64

    @in_float64
    def sampling(data):
        model = jm.Mediation(data, "x", "m", "y")
        problem, units = model._pose(data[["m", "y"]].to_numpy())
        return partial(in_float64(infer), model.method, problem, units, fit_equations(problem), 0)

    datasets = [simulated(1_000_000), simulated(1000)]
    large, small = in_turns(*map(sampling, datasets), turns=5)
    whole = in_turns(*(partial(jm.mediate, data, "x", "m", "y") for data in datasets))
    return [
        Ratio("sampling on 1,000,000 rows", large, "jaxmix on 1,000 rows", small, 0.9),
        Ratio("the whole fit on 1,000,000 rows", whole[0], "jaxmix on 1,000 rows", whole[1]),
    ]


def ratios() -> list[Ratio]:
    return [*bayes(), *bootstrap(), *missing_data(), *many_rows()]


if __name__ == "__main__":
    two_runs(sys.argv[1]) if len(sys.argv) > 1 else print_ratios(ratios())
