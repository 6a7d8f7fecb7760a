"""Whole studies beside loops over glmm and lmerTest, their memory, and the runner's own cost.

    python -m benchmarks.studies [memory] [layout] [power] [large] [overhead]

Ours is a whole study as a fresh process with an empty cache, tables and figures included. A peer's time is
extrapolated from a sample of the study's own datasets, and leaves out its start-up and the simulation.
"""

import sys
import tempfile
import tomllib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import Ratio, Run, best_time, fresh_process, print_ratios, run_r
from jaxmix.studies.sources import read_source, read_text

SIZES = [15, 25, 40, 60, 85]
FORMULA = "y ~ time + (1 + time | subject)"
POWER_CURVE = f"""
tests = ["time"]
grid = {{ subjects = {SIZES} }}
design = {{ layout = "longitudinal", subjects = "$subjects", times = 8 }}
model = "{FORMULA}"
params = {{ coef = {{ Intercept = 250, time = 2.5 }}, cov = {{ subject = [[600, 10], [10, 35]] }}, sigma = 25 }}
"""
LMERTEST = """
suppressMessages(library(lmerTest))
data <- read.csv("{file}")
one <- function(d) suppressWarnings(suppressMessages(coef(summary(lmer({formula}, d)))["time", "Pr(>|t|)"]))
sets <- split(data, data$set)
invisible(one(sets[[1]]))
seconds <- system.time(p <- sapply(sets, one))[["elapsed"]]
cat(seconds / length(sets), p)
"""
_SAME_LOGLIK, _SAME_P = 1e-3, 2e-3


def run_study(text: str, *options: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "study.toml")
        source.write_text(text)
        return fresh_process([sys.executable, "-m", "jaxmix", "study", str(source), "--out", f"{folder}/out", *options])


def small_twin(text: str) -> Any:
    """The same study with only its first few datasets, for a peer to fit."""
    return jm.study(tomllib.loads(text), replicates=6, report={}, progress=False)


def time_glmm(data: pd.DataFrame, formula: str, **options: Any) -> tuple[float, Any]:
    import glmm

    # These are the forms and the option with which glmm is fastest.
    options["anova_test"] = "Wald"
    columns = {name: pd.Categorical(c.cat.codes) if c.dtype == "category" else c.to_numpy() for name, c in data.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return best_time(lambda: glmm.fit(columns, formula, **options), 2), glmm.fit(columns, formula, **options)


def check_same(ours: Any, theirs: Any, tolerance: float, what: str) -> None:
    if not np.allclose(ours, theirs, rtol=0, atol=tolerance):
        raise RuntimeError(f"The {what} differ by up to {np.abs(np.subtract(ours, theirs)).max():.2g}.")


def layout() -> list[Ratio]:
    """The layout study as shipped, and with other sizes."""
    folder = read_source("layout-selection")[1].as_posix()
    shipped = read_text("layout-selection").replace('published = "', f'published = "{folder}/')
    resized = shipped.replace("[5, 8]", "[6, 9]").replace("125", "180").replace("320", "405")
    ratios = []
    for name, text in [("layout study", shipped), ("layout study, 180 and 405 rows", resized)]:
        run, twin = run_study(text), small_twin(text)
        formulas, times = twin.manifest["specification"]["candidates"], []
        for scenario in range(0, len(twin.scenarios), 3):
            data, ours = twin.dataset(scenario, 0), twin.replicates(scenario).query("replicate == 0")
            seconds, fits = zip(*(time_glmm(data, f, satterthwaite=False) for f in formulas.values()), strict=True)
            check_same(ours["loglik"], [fit.loglik for fit in fits], _SAME_LOGLIK, "log-likelihoods")
            times += seconds
        total = float(np.mean(times)) * 1000 * len(twin.fits)
        ratios.append(Ratio(f"{name} ({run.peak_gb:.2f} GB)", run.seconds, "glmm, extrapolated", total, 25))
    return ratios


def _sample(twin: Any) -> tuple[list[pd.DataFrame], Any]:
    rows = twin.replicates()
    return [twin.dataset(*pair) for pair in zip(rows["scenario"], rows["replicate"], strict=True)], rows


def power() -> list[Ratio]:
    run, twin = run_study(POWER_CURVE), small_twin(POWER_CURVE)
    datasets, ours = _sample(twin)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sample.csv")
        pd.concat([data.assign(set=number) for number, data in enumerate(datasets)]).to_csv(file, index=False)
        each, *p = run_r(LMERTEST.format(file=file.as_posix(), formula=FORMULA))
    regular = ~ours["singular"].to_numpy()
    check_same(ours["p[time]"][regular], np.array(p)[regular], _SAME_P, "p-values")
    return [Ratio("power curve, 5 × 1,000", run.seconds, "lmerTest, extrapolated", each * 5000, 15)]


def large() -> list[Ratio]:
    run, twin = run_study(POWER_CURVE, "--replicates", "100000"), small_twin(POWER_CURVE)
    datasets, ours = _sample(twin)
    seconds, fits = zip(*(time_glmm(data, FORMULA, satterthwaite=True) for data in datasets), strict=True)
    check_same(ours["loglik"], [fit.loglik for fit in fits], _SAME_LOGLIK, "log-likelihoods")
    return [Ratio("power curve, 5 × 100,000", run.seconds, "glmm, extrapolated", float(np.mean(seconds)) * 5e5, 10)]


def overhead() -> list[Ratio]:
    """A warm study against the bare calls that it makes."""
    slopes = {"coef": {"Intercept": 250, "time": 2.5}, "cov": {"subject": [[600, 10], [10, 35]]}, "sigma": 25}
    nested = {"coef": {"Intercept": 0}, "sd": {"a": 1, "b": 0.5}, "sigma": 1}
    cases = [
        ("random slopes with tests", jm.layouts.longitudinal(25, 8), FORMULA, slopes, True, 50_000),
        ("balanced nested", jm.layouts.nested({"a": 7, "b": 6}, 5), "y ~ (1 | a) + (1 | b)", nested, False, 200_000),
    ]
    return [_overhead(*case) for case in cases]


def _overhead(name: str, design: pd.DataFrame, formula: str, params: dict[str, Any], tests: bool, n: int) -> Ratio:
    def bare() -> None:
        model = jm.LMM(formula, design)
        batch = model.fit_many(model.simulate(params, n))
        if tests:
            batch.tests()

    def through_runner() -> None:
        jm.study(design=design, model=formula, params=params, tests=tests, replicates=n, progress=False)

    return Ratio(f"runner, {name}", best_time(through_runner, 2), "simulate and fit_many", best_time(bare, 2), 1 / 1.2)


def memory() -> list[Ratio]:
    """Print the peak memory of a study with a folder, from ten thousand to ten million fits."""
    text = """
        design = { layout = "longitudinal", subjects = 10, times = 4 }
        model = "y ~ 1 + (1 | subject)"
        params = { coef = { Intercept = 0.5 }, sd = { subject = 1 }, sigma = 1 }
    """
    for fits in (10**4, 10**6, 10**7):
        run = run_study(text, "--replicates", str(fits))
        print(f"{fits:>10,} fits: {run.peak_gb:.3f} GB at the peak, {run.seconds:.1f} s", flush=True)
    return []


# Memory comes first, because Linux counts what this process holds towards the peak of its children.
PARTS: dict[str, Callable[[], list[Ratio]]] = {part.__name__: part for part in [memory, layout, power, large, overhead]}


def ratios() -> list[Ratio]:
    return [ratio for part in PARTS.values() for ratio in part()]


if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        if found := PARTS[name]():
            print_ratios(found)
