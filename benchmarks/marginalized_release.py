"""Marginalized fits and batches beside an earlier release, each in a fresh process, by processor time.

    [JAXMIX_RELEASE=FOLDER] python -m benchmarks.marginalized_release

The folder holds the other release's `jaxmix`; version 0.2.0 takes about a quarter of an hour. Wine, soup and ohio are
fitted where `JAXMIX_REFERENCE` names the reference answers. Run it with `JAXMIX_THREADS=1` to time one core.
"""

import os
import sys
import time
from pathlib import Path

from benchmarks.timing import Ratio, fresh_process, print_ratios

FITS = {
    "Soup, 4 categories": ("families/data/soup.csv", "sureness ~ product", "respondent", 4),
    "Wine, 5 categories": ("families/data/wine.csv", "rating ~ contact", "judge", 5),
    "Soup, 6 categories": ("families/data/soup.csv", "sureness ~ product", "respondent", 6),
    "Ohio, Cholesky of order 2": ("marginalized/data/ohio.csv", "resp ~ age * smoke", "id", 2),
    "Ohio, Cholesky of order 3": ("marginalized/data/ohio.csv", "resp ~ age * smoke", "id", 3),
}
# As many datasets as version 0.2.0 fits in some seconds.
BATCHES = {
    "binary-intercept": 400,
    "binary-transition": 2000,
    "binary-transition-intercept": 400,
    "binary-ar1": 100,
    "binary-cholesky-1": 100,
    "binary-cholesky-2": 30,
    "ordinal-intercept": 300,
    "ordinal-ar1": 100,
    "ordinal-cholesky-1": 100,
    "ordinal-cholesky-2": 20,
    "nominal-intercept": 40,
    "nominal-ar1": 12,
}


def fit(name: str) -> list[float]:
    """The time of the whole process, the log-likelihood and its integration error."""
    import pandas as pd

    import jaxmix as jm

    file, formula, group, size = FITS[name]
    data = pd.read_csv(Path(os.environ["JAXMIX_REFERENCE"]) / file)
    if "Cholesky" in name:
        result = jm.mrem(formula, data, group, "age", dependence=jm.Cholesky(size))
    else:
        response = data[formula.split()[0]]
        merged = data.assign(**{response.name: response.clip(lower=response.max() + 1 - size)})
        result = jm.mrem(formula, merged, group, family="nominal")
    assert result.converged and (result.se > 0).all()
    return [time.process_time(), result.loglik, result.integration_error]


def batch(name: str) -> list[float]:
    """The time to simulate and fit, at the first call and the second."""
    from benchmarks.marginalized_coverage import simulated

    times = []
    for _ in range(2):
        start = time.process_time()
        simulated(name, BATCHES[name])
        times.append(time.process_time() - start)
    return times


def measured(job: str, name: str, folder: str | None) -> list[float]:
    chosen = f"sys.path.insert(0, {folder!r}); " if folder else ""
    code = f"import sys, benchmarks.marginalized_release as own; {chosen}print(*own.{job}({name!r}))"
    return [float(word) for word in fresh_process([sys.executable, "-c", code]).output.split()]


def ratios() -> list[Ratio]:
    folder, found = os.environ.get("JAXMIX_RELEASE"), []
    peer = "earlier release" if folder else ""
    for name in FITS if "JAXMIX_REFERENCE" in os.environ else ():
        ours, theirs = measured("fit", name, None), measured("fit", name, folder) if folder else None
        print(name, *(f"{each[1]:.4f} ± {each[2]:.1g}" for each in (ours, theirs) if each), sep="; ", flush=True)
        found.append(Ratio(name, ours[0], peer, theirs and theirs[0], theirs and 5))
    for name, datasets in BATCHES.items():
        ours, theirs = measured("batch", name, None), measured("batch", name, folder) if folder else None
        target = 3 if name.split("-", 1)[1] in ("intercept", "ar1") else 10
        for call, label in enumerate(["first call", "second call"]):
            work = f"{name}, {datasets:,} datasets, {label}"
            found.append(Ratio(work, ours[call], peer, theirs and theirs[call], theirs and target))
    return found


if __name__ == "__main__":
    print_ratios(ratios())
