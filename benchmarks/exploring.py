"""How often an afternoon's sequence of models compiles, and whether memory stays bounded over many.

Run as `python -m benchmarks.exploring [MODELS]`.
"""

import resource
import sys
import time

import jax
import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks import layouts
from benchmarks.timing import SEED, Ratio, print_ratios

STEPS = [
    ("y ~ (1 | id)", 0),
    ("y ~ time + (1 | id)", 0),
    ("y ~ time + arm + (1 | id)", 0),
    ("y ~ time * arm + (1 | id)", 0),
    ("y ~ time * arm + (1 | id)", 3),
    ("y ~ time * arm + age + (1 | id)", 3),
    ("y ~ time * arm + age + sex + (1 | id)", 3),
    ("log(y) ~ time * arm + age + sex + (1 | id)", 3),
    ("y ~ time * arm + age + (time | id)", 3),
    ("y ~ time * arm + age + sex + (time | id)", 3),
    ("y ~ time * arm + age + sex + (time | id)", 7),
    ("y ~ time * arm + age + sex + I(time^2) + (time | id)", 7),
    ("y ~ ns(time, 3) + arm + age + (time | id)", 7),
    ("score ~ time * arm + age + (time | id)", 7),
    ("score ~ time * arm + age + (time | id) + (1 | site)", 7),
    ("score ~ time * arm + age + sex + (time | id) + (1 | site)", 7),
    ("y ~ time * arm + age + sex + (time | id) + (1 | site)", 7),
    ("y ~ time * arm + age + sex + (time | id) + (1 | site)", 12),
    ("y ~ time * arm + poly(age, 2) + (time | id) + (1 | site)", 12),
    ("y ~ time * arm + (time | id) + (1 | site)", 12),
]


def trial(seed: int = 0) -> pd.DataFrame:
    rng, subject = np.random.default_rng(seed), np.repeat(np.arange(70), 6)
    data = pd.DataFrame({"id": subject, "site": subject % 7, "time": np.tile(np.arange(6.0), 70)})
    data = data.assign(arm=subject % 2, sex=rng.integers(2, size=70)[subject], age=rng.normal(50, 9, 70)[subject])
    level = 50 + 3 * rng.normal(size=70)[subject] + rng.normal(size=70)[subject] * data["time"] + data["site"]
    data = data.assign(y=level + 2 * rng.normal(size=420), score=level / 2 + rng.normal(size=420))
    return data.sample(frac=0.93, random_state=seed)


def ratios(models: int = 200) -> list[Ratio]:
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compilations.append(seconds) if event.endswith("backend_compile_duration") else None
    )
    data, total = trial(SEED), 0.0
    for formula, dropped in STEPS:
        before, start = len(compilations), time.perf_counter()
        jm.lmer(formula, data.iloc[dropped:]).summary()
        seconds = time.perf_counter() - start
        total += seconds
        print(f"{len(compilations) - before} compiled {seconds:6.3f} s  {dropped:2} rows dropped  {formula}")
    print(f"{len(compilations)} compilations for {len(STEPS)} models")

    for index in range(1, models + 1):
        case = layouts.unbalanced_crossed(400, 2 + index, 3000, seed=index)
        jm.lmer(case.formula, case.with_response())
        if index % (models // 5) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"after {index} models of different shapes, {len(compilations)} compilations: peak {peak:.2f} GB")
    return [Ratio(f"exploring {len(STEPS)} models, with summaries", total)]


if __name__ == "__main__":
    print_ratios(ratios(*map(int, sys.argv[1:])))
