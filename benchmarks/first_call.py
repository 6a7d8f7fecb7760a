"""Every feature of `benchmarks.features` in fresh processes, with peak memory, beside its peers.

    python -m benchmarks.first_call [WORD ...]      only the features whose names have one of the words

Four times are taken: the library's first call from the start of the process, its warm call, and the command with an
empty and with a warm cache.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.features import FEATURES, Call, Feature
from benchmarks.timing import SEED, Ratio, fresh_process, print_ratios

_PYTHON = """
import time, warnings
warnings.simplefilter("ignore")
import pandas as pd
file = {file!r}
data = pd.read_csv(file)
{setup}
spent = 0
for call in range(1000):
    start = time.time()
    {expression}
    end = time.time()
    print(end - start if call else end, flush=True)
    spent += (end - start) * bool(call)
    if spent > 0.3:
        break
"""
_R = """
data <- read.csv('{file}'); {setup}; now <- function() as.numeric(Sys.time()); spent <- 0
for (call in 0:1000) {{
  start <- now(); result <- {expression}; end <- now(); cat(format(end - start * (call > 0), digits = 15), '')
  flush(stdout()); spent <- spent + (end - start) * (call > 0); if (spent > 0.3) break
}}
"""
_PEER_LIMIT = 15.0
# The most that the command may take on a small file, in fresh runs of Rscript with lme4.
_SLOWEST_EMPTY, _SLOWEST_WARM = 3.5, 2.0


class Times(NamedTuple):
    """A time that the limit cut short is a lower bound, and is marked as `stopped`."""

    first: float
    warm: float
    peak_gb: float
    stopped: tuple[bool, bool]


def time_call(call: Call, file: Path, limit: float = 3600) -> Times:
    code = (_R if call.language == "R" else _PYTHON).format(file=file.as_posix(), **call._asdict())
    start = time.time()
    run = fresh_process(["Rscript", "-e", code] if call.language == "R" else [sys.executable, "-c", code], limit=limit)
    end, *warm = [float(word) for word in run.output.split()] or [start + limit]
    # A peer's first call costs little more than a later one, so it stands in where that was cut short.
    least = min(warm, default=max(limit - (end - start), end - start - 2))
    return Times(end - start, least, run.peak_gb, (not run.output, not warm))


def compare(feature: Feature, size: int, folder: Path, is_small: bool) -> Iterator[Ratio]:
    rng = np.random.default_rng([SEED, size])
    data, file = feature.draw(rng, round(size * rng.uniform(0.85, 1.15))), folder / "data.csv"
    data.to_csv(file, index=False)
    work, words = f"{feature.name}, {len(data):,} rows", {"FILE": str(file), "COUNT": str(data.shape[1] - 1)}
    del data
    print(work, file=sys.stderr, flush=True)
    ours = time_call(Call("jaxmix", "import jaxmix as jm", feature.library), file)
    peers = {peer.name: time_call(peer, file, _PEER_LIMIT) for peer in feature.peers}

    def beside(kind: str, seconds: float, peak_gb: float, warm: bool = False, slowest: float | None = None) -> Ratio:
        if not peers:
            return Ratio(f"{work}, {kind}", seconds, peak_gb=peak_gb)
        name = min(peers, key=lambda name: peers[name].warm) if warm else next(iter(peers))
        target = 1 / slowest if slowest and is_small and name == "lme4" else None
        return Ratio(f"{work}, {kind}", seconds, name, peers[name][warm], target, peak_gb, peers[name].stopped[warm])

    yield beside("library, first call", ours.first, ours.peak_gb)
    yield beside("library, warm", ours.warm, ours.peak_gb, warm=True)
    command = [sys.executable, "-m", "jaxmix", *(words.get(word, word) for word in feature.command)]
    for cache, slowest in [("empty", _SLOWEST_EMPTY), ("warm", _SLOWEST_WARM)] if feature.command else []:
        run = fresh_process(command, str(folder / "cache"))
        yield beside(f"command, {cache} cache", run.seconds, run.peak_gb, slowest=slowest)


def ratios(words: Sequence[str] = ("",)) -> list[Ratio]:
    rows = []
    for feature in FEATURES:
        for size in feature.sizes if any(word in feature.name for word in words) else ():
            with tempfile.TemporaryDirectory() as folder:
                rows += compare(feature, size, Path(folder), size == feature.sizes[0])
    return rows


if __name__ == "__main__":
    print_ratios(ratios(sys.argv[1:] or [""]))
