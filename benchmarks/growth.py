"""Large and wide linear mixed models, each in a fresh process: first call, warm time and peak memory.

Run as `python -m benchmarks.growth [CASE ...]`.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks import layouts
from benchmarks.timing import Ratio, fresh_process, print_ratios

CASES = {
    "tenth": lambda: layouts.hierarchy(200_000, (20_000, 2_500, 500), slopes=3),
    "nested": lambda: layouts.hierarchy(2_000_000, (200_000, 25_000, 5_000), slopes=3),
    "ratings": lambda: layouts.ratings(6_000, 3_700, 1_000_000),
    "columns": lambda: layouts.wide(200, 1),
    "slopes": lambda: layouts.wide(8, 8),
}
# lme4 needs far longer for the ratings, and is stopped at this multiple of our first call.
_PATIENCE = 5
_MEMORY_CAP = 4 << 30


def measure(name: str, file: str) -> None:
    case = CASES[name]()
    data, times = case.with_response(), []
    for _ in range(2):
        start = time.perf_counter()
        converged = jm.lmer(case.formula, data).converged
        times.append(time.perf_counter() - start)
        assert converged
    if name == "ratings":
        data.to_csv(file, index=False)
    print(case.name, case.formula, *times, sep="\t")


def refuse() -> None:
    """Print how long it takes, under a cap on memory, to refuse two crossed factors of 200,000 levels."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    rng, lmer = np.random.default_rng(0), jm.lmer
    data = pd.DataFrame({"y": rng.normal(size=10**6), **{name: rng.integers(200_000, size=10**6) for name in "ab"}})
    start = time.perf_counter()
    try:
        lmer("y ~ (1 | a) + (1 | b)", data)
    except jm.SizeLimitError as error:
        print(time.perf_counter() - start, error, sep="\t")


def _apart(call: str) -> tuple[list[str], float]:
    run = fresh_process([sys.executable, "-c", f"from benchmarks import growth; growth.{call}"])
    return run.output.strip().split("\t"), run.peak_gb


def _case(name: str, file: str) -> list[Ratio]:
    (work, formula, first, warm), peak_gb = _apart(f"measure({name!r}, {file!r})")
    rows = [Ratio(f"{work}, {kind}", float(t), peak_gb=peak_gb) for kind, t in [("first call", first), ("warm", warm)]]
    if name != "ratings":
        return rows
    run = fresh_process(["Rscript", "-e", f"lme4::lmer({formula}, read.csv('{file}'))"], limit=_PATIENCE * rows[0].ours)
    return [row._replace(peer="lme4", theirs=run.seconds, target=2, stopped=not run.finished) for row in rows]


def ratios(names: tuple[str, ...] = (*CASES, "refusal")) -> list[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in names if name in CASES for row in _case(name, Path(folder, "data.csv").as_posix())]
    if "refusal" in names:
        (seconds, message), peak_gb = _apart("refuse()")
        print(message)
        rows.append(Ratio("refusing 200,000 × 200,000 crossed levels", float(seconds), peak_gb=peak_gb))
    return rows


if __name__ == "__main__":
    print_ratios(ratios(tuple(sys.argv[1:])) if sys.argv[1:] else ratios())
