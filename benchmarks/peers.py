"""Timing the mixed-model peers on a case. Each also gives its log-likelihood, to check that the work is equal."""

import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.layouts import Case
from benchmarks.timing import run_r


class Timed(NamedTuple):
    seconds: float
    loglik: np.ndarray


def glmm_logliks(case: Case, Y: np.ndarray, reml: bool = True, observed: np.ndarray | None = None) -> np.ndarray:
    import glmm

    columns = case.peer_columns()
    datasets = [{**columns, "y": y} for y in Y]
    if observed is not None:
        datasets = [{k: v[rows] for k, v in own.items()} for own, rows in zip(datasets, observed, strict=True)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.array([glmm.fit(own, case.formula, satterthwaite=False, reml=reml).loglik for own in datasets])


def mixedlm_loglik(formula: str, data: pd.DataFrame) -> float:
    import mixedlm

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return float(mixedlm.lmer(formula, data).logLik().value)


def timed(work: Callable[[], object], seconds: float = 0.3) -> Timed:
    """The shortest of the calls that fit in `seconds`. A slow peer is called once, and needs no warming up."""
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        loglik = work()
        times.append(time.perf_counter() - start)
    return Timed(min(times), np.atleast_1d(loglik))


def lme4(formula: str, data: pd.DataFrame, refits: np.ndarray | None = None) -> Timed:
    """The time of one `lmer`, or of one `refit` among those of `refits`."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder) / "data.csv", index=False)
        work = f"logLik(lmer({formula}, data))"
        setup = f"invisible(lmer(Reaction ~ Days + (1 | Subject), sleepstudy)); data <- read.csv('{folder}/data.csv')"
        if refits is not None:
            np.savetxt(Path(folder) / "Y.txt", refits)
            setup += f"; Y <- as.matrix(read.table('{folder}/Y.txt')); first <- lmer({formula}, data)"
            work = "apply(Y, 1, function(y) logLik(refit(first, y)))"
        seconds, *loglik = run_r(
            f"suppressMessages(library(lme4)); {setup}; times <- c(); while (sum(times) < 0.5) {{ start <- Sys.time(); "
            f"value <- {work}; times <- c(times, as.numeric(Sys.time() - start, units = 'secs')) }}; "
            "cat(format(c(min(times), value), digits = 15))"
        )
    return Timed(seconds / (1 if refits is None else len(refits)), np.array(loglik))


def check_not_below(ours: np.ndarray | float, peer: Timed, what: str) -> None:
    if np.max(peer.loglik - ours) > 1e-3:
        raise AssertionError(f"{what}: the peer reaches a log-likelihood {np.max(peer.loglik - ours):.3g} higher.")
