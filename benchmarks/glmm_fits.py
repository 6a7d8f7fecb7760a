"""Generalized mixed models beside glmm and lme4, all by Laplace's approximation.

The designs have the shapes of a small trial, of the Contraception survey and of the VerbAgg questionnaire.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import glmm
import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import Ratio, best_time, print_ratios, run_r

_SAME = 1e-3
_DATASETS = 1024
_PEER_DATASETS = 100


def trial() -> pd.DataFrame:
    """40 groups of 8."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(40), 8)
    return pd.DataFrame({"g": pd.Categorical(group), "x": rng.normal(size=320), "treated": group % 2 * 1.0})


def survey() -> pd.DataFrame:
    """1,934 people in 60 districts of very unequal size."""
    rng, rows = np.random.default_rng(1), 1934
    age = rng.normal(0, 0.9, rows)
    return pd.DataFrame(
        {
            "district": pd.Categorical(np.sort(rng.choice(60, rows, p=rng.dirichlet(np.full(60, 2.5))))),
            "age": age,
            "age2": age**2,
            "urban": (rng.random(rows) < 0.3) * 1.0,
            "children": pd.Categorical(rng.choice(list("abcd"), rows)),
        }
    )


def questionnaire() -> pd.DataFrame:
    """316 people crossed with 24 items."""
    rng, (person, item) = np.random.default_rng(2), np.divmod(np.arange(316 * 24), 24)
    columns = {"anger": rng.normal(size=316)[person], "male": (rng.random(316) < 0.25)[person] * 1.0}
    factors = {"person": person, "item": item, "kind": np.array(list("abc"))[item % 3]}
    return pd.DataFrame({**columns, "own": item // 12 * 1.0, **{k: pd.Categorical(v) for k, v in factors.items()}})


def _simulate(model: Any, coef: list[float], n: int, **random: Any) -> Any:
    return model.simulate({"coef": dict(zip(model.names, coef, strict=True)), **random}, n, seed=3)


def _peer(formula: str, data: pd.DataFrame, y: Any, family: str) -> Callable[[], Any]:
    columns = {name: data[name].array if data[name].dtype == "category" else data[name].to_numpy() for name in data}
    return partial(glmm.fit, {**columns, "y": y}, formula, family, satterthwaite=False, anova_test="Wald")


def _check(ours: Any, theirs: Any) -> None:
    if not np.allclose(ours, theirs, rtol=0, atol=_SAME):
        raise RuntimeError(f"The log-likelihoods differ by up to {np.abs(np.subtract(ours, theirs)).max():.2g}.")


def _batch(family: str, target: float | None) -> Ratio:
    formula, data = "y ~ x + treated + (1 | g)", trial()
    model = jm.GLMM(formula, data, family, nagq=1)
    responses = _simulate(model, [-0.3, 0.5, 0.5], _DATASETS, sd={"g": 1.0})
    peers = [_peer(formula, data, y, family) for y in responses[:_PEER_DATASETS]]
    _check(model.fit_many(responses).loglik[:_PEER_DATASETS], [peer().loglik for peer in peers])
    ours = best_time(lambda: model.fit_many(responses), 3) / _DATASETS
    theirs = best_time(lambda: [peer() for peer in peers], 3) / _PEER_DATASETS
    return Ratio(f"fit_many, {family}, 40 × 8", ours, "glmm", theirs, target)


def _survey(term: str, **random: Any) -> Ratio:
    formula, data = f"y ~ age + age2 + urban + children + {term}", survey()
    model = jm.GLMM(formula, data, nagq=1)
    y = _simulate(model, [-1.0, 0.03, -0.45, 0.7, 0.8, 0.9, 0.9], 1, **random)[0]
    peer = _peer(formula, data, y, "binomial")
    _check(model.fit(y).loglik, peer().loglik)
    ours, theirs = (best_time(work, seconds=1.0) for work in (lambda: model.fit(y), peer))
    return Ratio(f"fit(y), survey, {term}", ours, "glmm", theirs, 2)


def _crossed() -> list[Ratio]:
    formula, data = "y ~ anger + male + kind + own + (1 | person) + (1 | item)", questionnaire()
    y = _simulate(jm.GLMM(formula, data), [1.3, 0.3, 0.3, -1.0, -2.1, -1.0], 1, sd={"person": 1.3, "item": 0.5})[0]
    peer, data = _peer(formula, data, y, "binomial"), data.assign(y=y)
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder, "data.csv"), index=False)
        seconds, loglik = run_r(
            f"suppressMessages(library(lme4)); d <- read.csv('{path.as_posix()}');"
            f"t <- system.time(m <- glmer({formula}, d, binomial))[['elapsed']];"
            "cat(t, format(c(logLik(m)), digits=12))"
        )
    _check(jm.glmer(formula, data, nagq=1).loglik, [peer().loglik, loglik])
    ours, work = best_time(lambda: jm.glmer(formula, data)), "glmer, crossed questionnaire"
    return [Ratio(work, ours, "glmm", best_time(peer), 2), Ratio(work, ours, "lme4", seconds, 2)]


def ratios() -> list[Ratio]:
    return [
        _batch("binomial", 3),
        _batch("poisson", 3),
        _survey("(1 | district)", sd={"district": 0.5}),
        _survey("(1 + urban | district)", cov={"district": [[0.38, -0.36], [-0.36, 0.54]]}),
        *_crossed(),
    ]


if __name__ == "__main__":
    print_ratios(ratios())
