"""Do batch fits reach the best optimum? Small, unbalanced designs, where local optima are, against two references.

The references are the `glmm` peer, which has no uncorrelated slopes, and the best of many random starts of our own
optimizer. Run as `python -m benchmarks.optimum [SEED]`.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.layouts import Case
from benchmarks.peers import glmm_logliks
from jaxmix.results.datasets import Datasets

DATASETS = 200
DESIGNS_PER_FORMULA = 6
RANDOM_STARTS = 24
ALLOWED = 1e-3

FORMULAS = {
    "one-way": "y ~ x + (1 | a)",
    "nested": "y ~ x + (1 | a) + (1 | ab)",
    "crossed": "y ~ x + (1 | a) + (1 | b)",
    "crossed with cells": "y ~ 1 + (1 | a) + (1 | b) + (1 | ab)",
    "slope": "y ~ x + (1 + x | a)",
    "slope, common times": "y ~ t + w + (1 + t | a)",
    "uncorrelated slope": "y ~ x + (1 | a) + (0 + x | a)",
    "uncorrelated slope in years": "y ~ year + (1 | a) + (0 + year | a)",
    "slope in age": "y ~ age + (1 + age | a)",
    "two slopes": "y ~ x + z + (1 + x + z | a)",
    "crossed slopes": "y ~ x + (1 + x | a) + (1 + x | b)",
}


def random_cases(rng: np.random.Generator) -> Iterator[Case]:
    for name, formula in FORMULAS.items():
        for index in range(DESIGNS_PER_FORMULA):
            groups, inner = int(rng.choice([4, 8, 16])), 4
            if index % 3 == 0 or "common" in name:
                a = np.repeat(np.arange(groups), 8)
                b = np.arange(len(a)) % inner
            else:
                sizes = np.ceil(rng.lognormal(1.5, [0.6, 1.8][index % 3 - 1], groups)).astype(int)
                a = np.repeat(np.arange(groups), np.minimum(sizes, 200) + 5 * (np.arange(groups) < 3))
                b = rng.permutation(np.resize([0, 1, 2, 3, 0, 1, 0], len(a)))
            w = rng.normal(size=groups)[a]
            x = rng.normal(size=len(a)) + rng.choice([0, 1]) * w + rng.choice([0, 2])
            columns = {"a": a, "b": b, "ab": a * inner + b, "x": x, "z": rng.normal(size=len(a)), "w": w}
            t = np.arange(len(a)) % 8.0
            yield Case(name, formula, pd.DataFrame({**columns, "t": t, "year": 2010 + t, "age": 50 + 15 * w + t}), {})


def responses(model: jm.LMM, rng: np.random.Generator) -> np.ndarray:
    """Datasets whose standard deviations range from zero to several times the residual one."""
    parts = []
    for part in range(10):
        sd = {g.name: rng.choice([0, 0.1, 0.3, 0.6, 1, 4], g.width).tolist() for g in model.design.groupings}
        params = {"coef": dict.fromkeys(model.names, 1.0), "sd": sd, "sigma": 1.0}
        seed, frame = (int(rng.integers(1 << 30)), part), model.rows.frame
        # Half of the slopes in years and ages turn about each group's own mean, and not about zero.
        centred = {
            name: np.tile(frame[name] - frame.groupby("a")[name].transform("mean"), (DATASETS // 10, 1))
            for name in ("year", "age")
            if name in frame and part % 2
        }
        parts.append(model.simulate(params, DATASETS // 10, seed, covariates=centred))
    return np.concatenate(parts)


def best_of_random_starts(model: jm.LMM, Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    engine, size = model.batch_engine, model.design.spans[-1].stop
    # A search on a finer scale lets starts lie closer to zero than those of a fit do.
    information = engine.search.information
    search = replace(engine.search, multimodal=False, information=replace(information, noise=information.noise / 100))
    with jax.enable_x64(True):
        prepared = engine.prepare(Datasets(np.repeat(Y, RANDOM_STARTS, axis=0)))
        roots = rng.normal(size=(len(prepared.unit), size, size)) * rng.lognormal(
            -1.5, 2, (len(prepared.unit), 1, size)
        )
        roots[1::3] *= np.sqrt(information.inflation)[:, None]
        found, _ = search.run(prepared.statistics, roots @ roots.mT)
    return np.nanmax(prepared.loglik(found.minimum.unpack().value).reshape(len(Y), -1), axis=1)


def main(seed: int = 0) -> None:
    rng, rows = np.random.default_rng(seed), []
    for index, case in enumerate(random_cases(rng)):
        model = jm.LMM(case.formula, case.data, reml=index % 2 == 0)
        Y = responses(model, rng)
        batch = model.fit_many(Y)
        starts = best_of_random_starts(model, Y, rng) - batch.loglik
        peer = np.empty(0) if "uncorrelated" in case.name else glmm_logliks(case, Y, model.reml) - batch.loglik
        counts = {
            "datasets": len(Y),
            "singular": batch.singular.sum(),
            "failed": (~batch.converged).sum(),
            "below random starts": (starts > ALLOWED).sum(),
            "fitted by glmm": np.isfinite(peer).sum(),
            "below glmm": (peer > ALLOWED).sum(),
            "above glmm": (peer < -ALLOWED).sum(),
        }
        rows.append({"design": case.name, **counts})
    table = pd.DataFrame(rows).groupby("design", sort=False).sum()
    print(pd.concat([table, table.sum().to_frame("all").T]).to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
