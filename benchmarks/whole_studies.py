"""What a user waits for: datasets simulated, fitted, tested and tallied, warm, beside a loop over glmm.

    [BENCHMARK_SEED=N] python -m benchmarks.whole_studies

The seed chooses the numbers of subjects and visits. glmm gets the study's own datasets ready-made, so its time has no
simulation in it. The share of compiled code comes from a process with one thread, in which every kernel is waited for.
"""

import json
import sys
import time
import warnings
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, best_time, fresh_process, print_ratios

_PEER_DATASETS = 60
_LEAST_SHARE = 0.9


class Case(NamedTuple):
    name: str
    keys: dict[str, Any]
    replicates: int
    target: float

    def run(self, **options: Any) -> Any:
        return jm.study(**{**self.keys, "replicates": self.replicates, "tests": ["time"], "progress": False, **options})


def cases() -> list[Case]:
    rng = np.random.default_rng(SEED)

    def trial(term: str, scale: float, **keys: Any) -> tuple[str, dict[str, Any]]:
        subjects, visits = 2 * int(rng.integers(15, 31)), int(rng.integers(6, 11))
        design = jm.layouts.longitudinal(subjects, np.linspace(0, 1, visits), {"arm": ["a", "b"]})
        coef = {"Intercept": -0.3 * scale, "time": 0.4 * scale, "arm[T.b]": 0.3 * scale}
        model = {"formula": f"y ~ time + arm + {term}", **keys.pop("model", {})}
        return f"{subjects} × {visits}", {
            **keys,
            "design": design,
            "model": model,
            "params": {"coef": coef, **keys["params"]},
        }

    slopes = {"cov": {"subject": [[1.0, 0.2], [0.2, 1.5]]}, "sigma": 1.0}
    logistic = {"type": "glmm", "family": "binomial", "nagq": 1}
    listed = [
        ("balanced", trial("(1 | subject)", 1, params={"sd": {"subject": 1.0}, "sigma": 1.0}), 400_000, 100),
        ("random slopes", trial("(time | subject)", 1, params=slopes), 200_000, 50),
        ("slopes and dropout", trial("(time | subject)", 1, params=slopes, missing={"dropout": 0.08}), 40_000, 15),
        ("logistic, Laplace", trial("(1 | subject)", 1.5, params={"sd": {"subject": 1.0}}, model=logistic), 20_000, 10),
    ]
    return [Case(f"{name}, {size}", keys, replicates, target) for name, (size, keys), replicates, target in listed]


def time_glmm(case: Case) -> float:
    """The time for one dataset, after checking that both sides reach the same log-likelihoods."""
    import glmm

    twin, model = case.run(replicates=_PEER_DATASETS), case.keys["model"]
    options = {"family": model["family"], "satterthwaite": False} if "family" in model else {"satterthwaite": True}
    # These are the forms and the option with which glmm is fastest.
    datasets = [
        {name: pd.Categorical(c.cat.codes) if c.dtype == "category" else c.to_numpy() for name, c in data.items()}
        for data in map(partial(twin.dataset, 0), range(_PEER_DATASETS))
    ]

    def loop() -> list[float]:
        return [glmm.fit(columns, model["formula"], anova_test="Wald", **options).loglik for columns in datasets]

    with warnings.catch_warnings(action="ignore"):
        if (gap := np.max(loop() - twin.replicates()["loglik"])) > 1e-3:
            raise RuntimeError(f"{case.name}: glmm reaches a log-likelihood {gap:.2g} higher.")
        return best_time(loop, 3, seconds=1.0) / _PEER_DATASETS


class _InThisThread(Executor):
    _max_workers = 1

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments, **options))
        return future


def compiled_shares() -> list[float]:
    """The share of each study's time that is spent inside kernels. jaxmix's modules must not have been imported yet."""
    import jax

    inside, jit = [], jax.jit

    def timed_jit(function: Any, **options: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = jax.block_until_ready(kernel(*arguments, **keywords))
            inside.append(time.perf_counter() - start)
            return result

        kernel = jit(function, **options)
        call.clear_cache, call._clear_cache = kernel.clear_cache, kernel._clear_cache
        return call if "compiler_options" in options else kernel

    jax.jit, shares = timed_jit, []
    for case in cases():
        case.run(executor=_InThisThread())
        inside.clear()
        start = time.perf_counter()
        len(case.run(executor=_InThisThread()).power)
        shares.append(sum(inside) / (time.perf_counter() - start))
    return shares


def ratios() -> list[Ratio]:
    code = "import json, benchmarks.whole_studies as module; print(json.dumps(module.compiled_shares()))"
    found, shares = [], json.loads(fresh_process([sys.executable, "-c", code]).output)
    for case, share in zip(cases(), shares, strict=True):
        start = time.perf_counter()
        case.run()
        first, ours = time.perf_counter() - start, best_time(lambda case=case: case.run().power, 3) / case.replicates
        verdict = "" if share >= _LEAST_SHARE else f", NOT the {_LEAST_SHARE:.0%} wanted"
        print(f"{case.name}: {case.replicates:,} datasets, {first:.1f} s at first, {share:.1%} compiled{verdict}")
        found.append(Ratio(f"whole study, {case.name}", ours, "glmm", time_glmm(case), case.target))
    return found


if __name__ == "__main__":
    print_ratios(ratios())
