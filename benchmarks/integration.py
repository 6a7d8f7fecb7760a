"""The default fits of nested and crossed binary models, beside lme4's by Laplace, and beside our own by Laplace.

The survey of Rodríguez and Goldman is timed where `JAXMIX_REFERENCE` names the reference answers.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, best_time, fresh_process, print_ratios, run_r

_DATASETS = 64
_NESTED, _CROSSED = "y ~ x + (1 | site) + (1 | person)", "y ~ x + (1 | person) + (1 | item)"


def _simulated(formula: str, columns: dict[str, Any], sd: dict[str, float], n: int = 1) -> tuple[pd.DataFrame, Any]:
    data = pd.DataFrame(columns).assign(x=lambda own: np.random.default_rng(SEED).normal(size=len(own)))
    responses = jm.GLMM(formula, data).simulate({"coef": {"Intercept": -0.5, "x": 0.7}, "sd": sd}, n, seed=SEED)
    return data.assign(y=responses[0]), responses


def _lme4(formula: str, data: pd.DataFrame) -> float:
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder, "data.csv"), index=False)
        return run_r(
            f"suppressMessages(library(lme4)); d <- read.csv('{path.as_posix()}');"
            f"cat(min(replicate(2, system.time(glmer({formula}, d, binomial))[['elapsed']])))"
        )[0]


def _single(work: str, formula: str, data: pd.DataFrame) -> list[Ratio]:
    print(f"{work}: {jm.glmer(formula, data).approximation}")
    ours, laplace = (best_time(partial(jm.glmer, formula, data, nagq=nagq), 5, 0.3) for nagq in (None, 1))
    return [Ratio(work, ours, "lme4", _lme4(formula, data), 1), Ratio(work, ours, "nagq=1", laplace)]


def survey() -> list[Ratio]:
    if not (reference := os.environ.get("JAXMIX_REFERENCE")):
        return []
    data = pd.read_csv(Path(reference, "families", "data", "rodriguez_goldman.csv"))
    return _single("Nested survey", "y ~ chldcov + famcov + commcov + (1 | community/family)", data)


def ratings() -> list[Ratio]:
    items = np.random.default_rng(SEED).permuted(np.tile(np.arange(40), (300, 1)), axis=1)[:, :4]
    columns = {"person": np.arange(1200) // 4, "item": items.ravel()}
    return _single(
        "300 raters of 4 among 40 items", _CROSSED, _simulated(_CROSSED, columns, {"person": 1.5, "item": 1})[0]
    )


def experiment() -> list[Ratio]:
    """Laplace is accurate here, so the default only has to find that out."""
    person, item = np.divmod(np.arange(40 * 24), 24)
    data = _simulated(_CROSSED, {"person": person, "item": item}, {"person": 1.5, "item": 1.0})[0]
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder, "data.csv"), index=False)
        code = f"import jaxmix as jm, pandas as pd; jm.glmer({_CROSSED!r}, pd.read_csv({path.as_posix()!r}), nagq="
        ours, laplace = (fresh_process([sys.executable, "-c", f"{code}{nagq})"]).seconds for nagq in (None, 1))
    work = "40 subjects × 24 items"
    return [*_single(work, _CROSSED, data), Ratio(f"{work}, fresh process", ours, "nagq=1", laplace)]


def batch() -> list[Ratio]:
    person = np.arange(900) // 3
    data, responses = _simulated(
        _NESTED, {"person": person, "site": person // 15}, {"person": 2, "site": 0.5}, _DATASETS
    )
    ours = best_time(partial(jm.GLMM(_NESTED, data).fit_many, responses), 1) / _DATASETS
    return [Ratio("fit_many, 300 people × 3 in 20 sites", ours, "lme4", _lme4(_NESTED, data), 1)]


def ratios() -> list[Ratio]:
    return [*survey(), *ratings(), *experiment(), *batch()]


if __name__ == "__main__":
    print_ratios(ratios())
