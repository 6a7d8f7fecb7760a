"""Do batch fits reach the best optimum? Small, unbalanced designs, where local optima are, against two references.

The references are the `glmm` peer, which has no uncorrelated slopes, and the best of many random starts of our own
optimizer. Half of the designs are fitted again with dropout. Run as `python -m benchmarks.optimum [SEED]`.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.layouts import Case
from benchmarks.peers import glmm_logliks
from jaxmix.mixed.fitting.optimum import Search, Start
from jaxmix.numerics.precision import own_settings
from jaxmix.numerics.tiles import take_lanes
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Datasets

DATASETS = 200
DESIGNS_PER_FORMULA = 6
DESIGNS_WITH_DROPOUT = 3
RANDOM_STARTS = 24
ALLOWED = 1e-3
_LEAST_RESIDUAL = 1e-9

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


def best_of_random_starts(model: jm.LMM, Y: np.ndarray, observed: Any, rng: np.random.Generator) -> np.ndarray:
    estimator, reduction = model.pipeline(None if observed is None else frozenset())
    information, size = estimator.search.information, model.design.spans[-1].stop
    # A search on a finer scale lets starts lie closer to zero than those of a fit do.
    finer = information._replace(noise=information.noise / 100)
    facts = {"multimodal": False, "may_saturate": False}
    search = Search.plan(estimator.search.criterion, finer, estimator.search.tolerance, model.held, **facts)
    count = len(Y) * RANDOM_STARTS
    roots = rng.normal(size=(count, size, size)) * rng.lognormal(-1.5, 2, (count, 1, size))
    roots[1::3] *= np.sqrt(information.inflation)
    with own_settings(), np.errstate(all="ignore"):
        prepared = take_lanes(
            estimator.prepare(reduction, Datasets(Y, {}, observed)), np.arange(count) // RANDOM_STARTS
        )
        start = Start((roots @ roots.mT).transpose(1, 2, 0), estimator.readout.blank(prepared.unit))
        best = search.run(prepared.statistics, start, count)
        # With σ at zero an ML likelihood may have no maximum, and a fit rightly keeps its interior optimum.
        loglik = np.where(best.aux.rss > _LEAST_RESIDUAL * prepared.nobs, prepared.loglik(best.deviance), -np.inf)
    return np.fmax.reduce(loglik.reshape(len(Y), -1), axis=1)


def dropout(data: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """After each of its rows, a group of `a` leaves with a chance that keeps about three rows in four."""
    groups = data.groupby("a")["a"]
    survival = 0.55 ** (groups.cumcount() / groups.transform("size")).to_numpy()
    return rng.random((DATASETS, data["a"].max() + 1))[:, data["a"]] < survival


def compare(case: Case, model: jm.LMM, Y: np.ndarray, observed: Any, rng: np.random.Generator) -> dict[str, Any]:
    batch = model.fit_many(Y, observed=observed)
    # A dataset that has lost a coefficient or a variance is fitted by another model.
    same_model = (batch.npar == model.npar) & batch.converged
    starts = (best_of_random_starts(model, Y, observed, rng) - batch.loglik)[same_model]
    peer = np.empty(0)
    if "uncorrelated" not in case.name:
        peer = glmm_logliks(case, Y[same_model], model.reml, observed if observed is None else observed[same_model])
        peer -= batch.loglik[same_model]
    return {
        "design": case.name + ", with dropout" * (observed is not None),
        "datasets": len(Y),
        "singular": batch.singular.sum(),
        "failed": (batch.failure == Failure.NOT_CONVERGED).sum(),
        "unidentified": (~same_model & (batch.failure != Failure.NOT_CONVERGED)).sum(),
        "below random starts": (starts > ALLOWED).sum(),
        "fitted by glmm": np.isfinite(peer).sum(),
        "below glmm": (peer > ALLOWED).sum(),
        "above glmm": (peer < -ALLOWED).sum(),
    }


def main(seed: int = 0) -> None:
    rng, rows = np.random.default_rng(seed), []
    for index, case in enumerate(random_cases(rng)):
        model = jm.LMM(case.formula, case.data, reml=index % 2 == 0)
        Y = responses(model, rng)
        rows.append(compare(case, model, Y, None, rng))
        if index % DESIGNS_PER_FORMULA < DESIGNS_WITH_DROPOUT:
            rows.append(compare(case, model, Y, dropout(case.data, rng), rng))
    table = pd.DataFrame(rows).groupby("design", sort=False).sum()
    print(pd.concat([table, table.sum().to_frame("all").T]).to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
