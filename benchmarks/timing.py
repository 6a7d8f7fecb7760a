"""What the benchmarks share: clocks, fresh processes, R, and the table of ratios."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

GENERAL_TARGET = 2.0
SEED = int(os.environ.get("BENCHMARK_SEED", "0"))
"""Shifts the seeds of the inputs, so that a run can use ones that nothing was tuned to."""


class Run(NamedTuple):
    seconds: float
    peak_gb: float
    output: str
    finished: bool = True


def best_time(work: Callable[[], object], repeats: int = 5, seconds: float = 0.0) -> float:
    """The shortest of at least `repeats` calls, going on for `seconds`, after one call to warm up."""
    work()
    times: list[float] = []
    while len(times) < repeats or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def fresh_process(command: Sequence[str], cache: str | None = None, limit: float = threading.TIMEOUT_MAX) -> Run:
    """Time a command and take its peak memory. Without `cache`, jaxmix starts with an empty compilation cache.

    It is stopped after `limit` seconds. Linux counts what the calling process holds towards the peak.
    """
    with (
        tempfile.TemporaryDirectory() as empty,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as log,
    ):
        # An installed package has its bytecode, and so must this one.
        environment = {**os.environ, "JAXMIX_CACHE": cache or empty, "PYTHONDONTWRITEBYTECODE": ""}
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=log, env=environment)
        stopper = threading.Timer(limit, os.kill, [process.pid, signal.SIGKILL])
        stopper.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        stopper.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        log.seek(0)
        if process.returncode and seconds < limit:
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()}")
        return Run(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), out.read(), seconds < limit)


def run_r(code: str) -> list[float]:
    """Run R code and return the numbers that it prints with `cat`."""
    return [float(word) for word in fresh_process(["Rscript", "-e", code]).output.split()]


class Ratio(NamedTuple):
    """One comparison. Times are in seconds, and `target` is the least wanted ratio of the peer's time to ours.

    `theirs` is None where there is no peer, and a lower bound where the peer was `stopped`.
    """

    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None
    peak_gb: float | None = None
    stopped: bool = False

    @property
    def margin(self) -> float:
        """The ratio over its target, or over the general one."""
        return float("inf") if self.theirs is None else self.theirs / self.ours / (self.target or GENERAL_TARGET)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def print_ratios(ratios: Sequence[Ratio]) -> None:
    rows = [
        {
            "work": ratio.work,
            "jaxmix": duration(ratio.ours),
            "peak": "" if ratio.peak_gb is None else f"{ratio.peak_gb:.2f} GB",
            "peer": ratio.peer,
            "peer's time": "" if ratio.theirs is None else ">" * ratio.stopped + duration(ratio.theirs),
            "ratio": "" if ratio.theirs is None else ">" * ratio.stopped + f"{ratio.theirs / ratio.ours:.3g}",
            "target": "" if ratio.target is None else f"{ratio.target:.3g}",
            "met": "" if ratio.target is None else "yes" if ratio.margin >= 1 else "NO",
        }
        for ratio in ratios
    ]
    print(pd.DataFrame(rows).to_string(index=False), flush=True)
