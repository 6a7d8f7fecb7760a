"""Many real responses: a wide frame with missing values, fitted and tested term by term, beside glmm's fits alone.

[BENCHMARK_SEED=N] python -m benchmarks.many_responses

Each case runs in a process of its own, which gives the first call and the peak memory.
"""

import json
import sys
import time
import warnings

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, best_time, fresh_process, print_ratios

RESPONSES, MISSING, TARGET = 20_000, 0.08, 10
FORMULAS = {
    "one grouping": "y ~ arm * visit + age + (1 | subject)",
    "crossed": "y ~ arm + visit + age + (1 | subject) + (1 | plate)",
}

_PEER_RESPONSES = 200


def inputs() -> tuple[pd.DataFrame, pd.DataFrame]:
    """200 rows: 50 subjects at four visits, on eight plates."""
    rng, data = np.random.default_rng(SEED), jm.layouts.crossed({"subject": 50, "visit": 4})
    subject, plate = data["subject"].cat.codes.to_numpy(), rng.permutation(200) % 8
    data = data.assign(arm=pd.Categorical(subject % 2), age=rng.normal(size=50)[subject], plate=pd.Categorical(plate))
    values = rng.normal(size=(200, RESPONSES)) + 0.4 * rng.normal(size=(8, RESPONSES))[plate]
    values += rng.uniform(0, 1.5, RESPONSES) * rng.normal(size=(50, RESPONSES))[subject]
    values[rng.random(values.shape) < MISSING] = np.nan
    return data, pd.DataFrame(values, columns=[f"gene{index}" for index in range(RESPONSES)])


def measure(formula: str) -> list[float]:
    """Our first and warm times, and glmm's for as many fits, after checking that it reaches no higher likelihood."""
    import glmm

    data, genes = inputs()

    def ours() -> np.ndarray:
        batch = jm.LMM(formula, data).fit_each(genes)
        assert batch.anova()["p_adjusted"].notna().mean() > 0.999
        return batch.loglik[:_PEER_RESPONSES]

    def columns(y: np.ndarray) -> dict[str, object]:
        own = data.assign(y=y).dropna().items()
        return {name: pd.Categorical(c.cat.codes) if c.dtype == "category" else c.to_numpy() for name, c in own}

    def theirs() -> list[float]:
        return [glmm.fit(own, formula, satterthwaite=False).loglik for own in datasets]

    datasets, start = [columns(y) for y in genes.to_numpy().T[:_PEER_RESPONSES]], time.perf_counter()
    loglik, first = ours(), time.perf_counter() - start
    with warnings.catch_warnings(action="ignore"):
        if (gap := np.max(theirs() - loglik)) > 1e-3:
            raise RuntimeError(f"{formula}: glmm reaches a log-likelihood {gap:.2g} higher.")
        return [first, best_time(ours, 2), best_time(theirs, 3) * RESPONSES / _PEER_RESPONSES]


def ratios() -> list[Ratio]:
    found = []
    for name, formula in FORMULAS.items():
        run = fresh_process([sys.executable, "-c", f"import {__spec__.name} as own; print(own.measure({formula!r}))"])
        first, warm, theirs = json.loads(run.output)
        print(f"{name}: {first:.1f} s at first")
        found.append(Ratio(f"{RESPONSES:,} responses with F tests, {name}", warm, "glmm", theirs, TARGET, run.peak_gb))
    return found


if __name__ == "__main__":
    print_ratios(ratios())
