"""Large sparse crossings and pedigrees, each in a fresh process, beside glmm.

Run as `python -m benchmarks.crossings [CASE ...]`. Both sides work on one core, so the times are processor times.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from io import StringIO
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, fresh_process, print_ratios

FORMULA = "y ~ year + (1|pupil) + (1|teacher) + (1|school)"
_PUPILS, _YEARS, _TEACHERS, _NEAREST, _MOVING = 60, 4, 3, 6, 0.1


def _destinations(schools: int, moves: str, rng: np.random.Generator) -> np.ndarray:
    """The schools that each school's pupils may move to."""
    own = np.arange(schools)[:, None]
    if moves == "ring":
        return (own + np.array([-3, -2, -1, 1, 2, 3])) % schools
    if moves == "plane":
        places = rng.random((schools, 2))
        return KDTree(places).query(places, _NEAREST + 1)[1][:, 1:]
    if moves == "districts":
        return own // 20 * 20 + (own + np.arange(1, 20)) % 20
    return (own + np.arange(1, schools)) % schools


def pupils(schools: int, moves: str = "ring", shuffled: bool = False, binary: bool = False) -> pd.DataFrame:
    """Each year a tenth of the pupils move: along a "ring", in a "plane", within "districts", or "anywhere"."""
    rng = np.random.default_rng(SEED)
    destinations, attended = _destinations(schools, moves, rng), [np.arange(schools).repeat(_PUPILS)]
    for _ in range(_YEARS - 1):
        now = attended[-1]
        chosen = destinations[now, rng.integers(destinations.shape[1], size=len(now))]
        attended.append(np.where(rng.random(len(now)) < _MOVING, chosen, now))
    school = np.ravel(attended, "F")
    pupil, year = np.divmod(np.arange(len(school)), _YEARS)
    teacher = (school * _YEARS + year) * _TEACHERS + rng.integers(_TEACHERS, size=len(school))
    groups = {"pupil": pupil, "teacher": teacher, "school": school}
    y = 0.2 * year - 0.3
    for codes, sd in zip(groups.values(), (1.0, 0.5, 0.4), strict=True):
        y = y + sd * rng.normal(size=codes.max() + 1)[codes]
    y = (y + rng.logistic(size=len(y)) > 0).astype(float) if binary else y + 0.8 * rng.normal(size=len(y))
    if shuffled:
        groups = {name: rng.permutation(codes.max() + 1)[codes] for name, codes in groups.items()}
    data = pd.DataFrame({"y": y, "year": year.astype(float), **{k: pd.Categorical(v) for k, v in groups.items()}})
    return data.iloc[rng.permutation(len(data))].reset_index(drop=True) if shuffled else data


def herd(animals: int, generations: int = 10, sires: int = 200) -> pd.DataFrame:
    """A pedigree with one record each, of heritability 0.3. Each generation has `sires` fathers and any mother."""
    rng, size = np.random.default_rng(SEED), animals // generations
    parents, merit = np.full((2, animals), np.nan), rng.normal(size=animals)
    for first in range(size, animals, size):
        own = first - size + np.array([rng.integers(sires, size=size), rng.integers(size // 2, size, size)])
        parents[:, first : first + size] = own
        merit[first : first + size] = merit[own].mean(0) + merit[first : first + size] / np.sqrt(2)
    x = rng.normal(size=animals)
    y = 0.5 * x + np.sqrt(0.3) * merit + np.sqrt(0.7) * rng.normal(size=animals)
    return pd.DataFrame({"id": np.arange(animals), "sire": parents[0], "dam": parents[1], "x": x, "y": y})


def _timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def _warm(work: Callable[[], Any]) -> tuple[float, Any]:
    """The shortest of the calls in two seconds after a first one."""
    times = [_timed(work)[0]]
    while len(times) < 2 or sum(times[1:]) < 2:
        fit = None
        seconds, fit = _timed(work)
        times.append(seconds)
    assert fit.converged
    return min(times), fit


def _beside_glmm(schools: int, moves: str, shuffled: bool = False, binary: bool = False) -> list[Ratio]:
    import glmm

    data = pupils(schools, moves, shuffled, binary)
    ours, fit = _warm(partial(jm.glmer if binary else jm.lmer, FORMULA, data))
    options = {"family": "binomial"} if binary else {"reml": True}
    theirs, peer = _timed(lambda: glmm.fit(data, FORMULA, satterthwaite=False, **options))
    assert fit.loglik > peer.loglik - 1e-3
    work = f"{len(data):,} {'binary ' * binary}rows, {moves}{', shuffled' * shuffled}"
    return [Ratio(work, ours, "glmm", theirs, 2)]


def _questions(name: str, formula: str, data: pd.DataFrame) -> list[Ratio]:
    """Each question is put to a fit of its own, so that none gains from another."""
    seconds, fit = _warm(partial(jm.lmer, formula, data))
    questions = {
        "summary": lambda own: own.summary(),
        "anova": lambda own: own.anova(),
        "ranef with its sd": lambda own: (own.ranef, own.ranef_sd),
        "prediction intervals": lambda own: own.predict(interval="prediction"),
    }
    times = {question: _timed(partial(ask, fit.model.fit()))[0] for question, ask in questions.items()}
    return [Ratio(f"{name}: {question}", own, "the fit", seconds, 1 / 3) for question, own in times.items()]


def _star() -> list[Ratio]:
    table = fresh_process(["Rscript", "-e", "write.csv(mlmRev::star, row.names = FALSE)"]).output
    formula = "math ~ gr + sx * eth + cltype + (yrs | id) + (1 | tch) + (yrs | sch)"
    return _questions("star", formula, pd.read_csv(StringIO(table)))


def _tenfold() -> list[Ratio]:
    larger = _warm(partial(jm.lmer, FORMULA, pupils(2000)))[0]
    seconds, fit = _timed(partial(jm.lmer, FORMULA, pupils(20_000)))
    assert fit.converged
    return [Ratio("4,800,000 rows, ring", seconds, "a tenth of them", larger, 1 / 20)]


def _animals(sires: int) -> list[Ratio]:
    data = herd(100_000, sires=sires)
    seconds, fit = _timed(lambda: jm.lmer("y ~ x + (1 | id)", data, known={"id": jm.pedigree(data)}))
    assert fit.converged
    return [Ratio(f"100,000 animals, {sires:,} sires a generation, first call", seconds, "a minute", 60, 1)]


CASES = {
    "smaller": partial(_beside_glmm, 300, "ring"),
    "smaller_plane": partial(_beside_glmm, 300, "plane", shuffled=True),
    "smaller_districts": partial(_beside_glmm, 300, "districts"),
    "smaller_anywhere": partial(_beside_glmm, 300, "anywhere"),
    "larger": partial(_beside_glmm, 2000, "ring"),
    "larger_plane": partial(_beside_glmm, 2000, "plane", shuffled=True),
    "binary": partial(_beside_glmm, 300, "ring", binary=True),
    "tenfold": _tenfold,
    "questions": lambda: _questions("72,000 rows", FORMULA, pupils(300)),
    "star": _star,
    "animals": partial(_animals, 200),
}


def measure(name: str) -> None:
    with warnings.catch_warnings(action="ignore"):
        print(json.dumps(CASES[name]()))


def ratios(names: tuple[str, ...] = tuple(CASES)) -> list[Ratio]:
    rows = []
    for name in names:
        run = fresh_process([sys.executable, "-c", f"from benchmarks import crossings; crossings.measure({name!r})"])
        rows += [Ratio(*fields)._replace(peak_gb=run.peak_gb) for fields in json.loads(run.output)]
    return rows


if __name__ == "__main__":
    print_ratios(ratios(tuple(sys.argv[1:]) or tuple(CASES)))
