"""GEE beside geepack's geeglm, from the formula to the table of tests, and the level of its tests with few clusters.

    python -m benchmarks.gee [level]

Both stop at their own default precision, and their coefficients and sandwich errors must agree.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, best_time, fresh_process, print_ratios, run_r

FORMULA = "y ~ arm * t + x"
DATASETS = 1000
CASES = [
    (100, 6, "exchangeable"),
    (500, 4, "independence"),
    (500, 4, "exchangeable"),
    (500, 4, "ar1"),
    (10_000, 6, "ar1"),
    (30, 40, "exchangeable"),
]


def responses(subject: np.ndarray, linear: np.ndarray, count: int, sd: float) -> np.ndarray:
    rng = np.random.default_rng(SEED)
    effects = sd * rng.normal(size=(count, subject.max() + 1))[:, subject]
    return 1 * (rng.logistic(size=effects.shape) < linear + effects)


def panel(subjects: int, visits: int, count: int) -> tuple[pd.DataFrame, np.ndarray]:
    subject, t = np.divmod(np.arange(subjects * visits), visits)
    data = pd.DataFrame({"id": subject, "t": t, "arm": subject % 2})
    data["x"] = np.random.default_rng(SEED + 1).normal(size=len(data))
    drawn = responses(subject, (0.5 * data["arm"] + 0.4 * data["x"] - t / visits).to_numpy(), count, 1.2)
    return data.assign(y=drawn[0]), drawn


def geeglm(path: Path, correlation: str) -> str:
    return (
        f"library(geepack); d <- read.csv('{path.as_posix()}'); "
        f"fit <- function() coef(summary(geeglm({FORMULA}, binomial, d, id = id, waves = t, corstr = '{correlation}')))"
    )


def case(subjects: int, visits: int, correlation: str, path: Path) -> list[Ratio]:
    is_small = subjects * visits <= 2000
    (data, drawn), name = (
        panel(subjects, visits, DATASETS if is_small else 1),
        f"{subjects:,} × {visits}, {correlation}",
    )
    data.to_csv(path, index=False)
    timed = f"min(replicate({5 if is_small else 1}, system.time(found <<- fit())[['elapsed']]))"
    theirs, *found = run_r(f"{geeglm(path, correlation)}; cat({timed}, found[[1]], found[[2]])")
    model = jm.GEE(FORMULA, data, "id", "t", correlation=correlation)
    np.testing.assert_allclose([*model.fit().coef, *model.fit().se], found, atol=2e-4)
    ours = best_time(lambda: jm.gee(FORMULA, data, "id", "t", correlation=correlation).table(), 10 if is_small else 2)
    ratios = [Ratio(name, ours, "geepack", theirs, 2)]
    if correlation == "exchangeable":
        for what, work in {
            "": lambda: model.fit_many(drawn).se,
            ", with tests": lambda: model.fit_many(drawn).p,
        }.items():
            ratios.append(Ratio(f"{name}, each of a batch{what}", best_time(work, 1) / DATASETS, "geepack", theirs, 10))
    return ratios


def ratios() -> list[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "panel.csv"
        found = [ratio for each in CASES for ratio in case(*each, path)]
        panel(500, 4, 1)[0].to_csv(path, index=False)
        options = ["--group", "id", "--time", "t", "--correlation", "ar1"]
        ours = fresh_process([sys.executable, "-m", "jaxmix", "fit", str(path), FORMULA, *options]).seconds
        theirs = fresh_process(["Rscript", "-e", f"{geeglm(path, 'ar1')}; fit()"]).seconds
    return [*found, Ratio("500 × 4, ar1, as a command", ours, "geepack", theirs, 2)]


def levels(count: int = 4000) -> pd.DataFrame:
    """How often each test rejects a true null at 5% in a cluster-randomized trial with a binary response."""
    rows = {}
    for clusters in (8, 12, 20, 40):
        for name, sizes in {"equal": [20] * 4, "unequal": [5, 10, 20, 45]}.items():
            subject = np.repeat(np.arange(clusters), np.tile(np.resize(sizes, clusters // 2), 2))
            model = jm.GEE("y ~ arm", pd.DataFrame({"id": subject, "arm": subject // (clusters // 2)}), "id")
            batch = model.fit_many(responses(subject, np.full(len(subject), -0.5), count, 0.6))
            fitted = batch.converged
            plain = np.abs(batch.coef[fitted, 1]) > 1.959964 * batch.se[fitted, 1]
            rows[clusters, name] = (~fitted).sum(), np.mean(batch.p[fitted, 1] < 0.05), plain.mean()
    return pd.DataFrame(rows, ["failed", "default", "asymptotic"]).T


if __name__ == "__main__":
    print(levels().round(3)) if sys.argv[1:] == ["level"] else print_ratios(ratios())
