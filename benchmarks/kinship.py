"""One kinship matrix beside glimix-core, and an AR(1) term beside glmmTMB.

    python -m benchmarks.kinship

The peer decomposes the matrix once for all its traits, as we do. Its dependency liknorm is not needed, and may not
build: `pip install --no-deps glimix-core brent-search ndarray-listener numpy-sugar optimix`.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, best_time, print_ratios, run_r

LINES, MARKERS, FAMILIES, TRAITS = 2000, 3000, 20, 1000
FORMULA = "y ~ x + (1 | line)"
_TIMED_BY_THE_PEER = 3
_SCANNED = 500


def population() -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray, np.ndarray]:
    """Lines in families, their kinship, their markers, and traits whose heritabilities run from 0.05 to 0.9."""
    rng = np.random.default_rng(SEED)
    markers = rng.binomial(2, rng.beta(4, 4, (FAMILIES, MARKERS))[rng.integers(FAMILIES, size=LINES)]).astype(float)
    markers = (markers - markers.mean(0)) / markers.std(0) / np.sqrt(MARKERS)
    shares, labels = rng.uniform(0.05, 0.9, (TRAITS, 1)), [f"L{index}" for index in range(LINES)]
    genetic, noise = rng.normal(size=(TRAITS, MARKERS)) @ markers.T, rng.normal(size=(TRAITS, LINES))
    traits = np.sqrt(shares) * genetic + np.sqrt(1 - shares) * noise
    data = pd.DataFrame({"y": traits[0], "x": rng.normal(size=LINES), "line": labels})
    return data, pd.DataFrame(markers @ markers.T, labels, labels), markers, traits


def kinship() -> list[Ratio]:
    from glimix_core.lmm import LMM
    from numpy_sugar.linalg import economic_qs

    data, matrix, markers, traits = population()
    x, known = np.column_stack([np.ones(LINES), data["x"]]), {"line": matrix}

    def by_peer(y: np.ndarray, decomposed: tuple, x: np.ndarray = x) -> float:
        model = LMM(y, x, decomposed, restricted=True)
        model.fit(verbose=False)
        return model.lml() - np.linalg.slogdet(x.T @ x)[1] / 2

    one = best_time(lambda: jm.lmer(FORMULA, data, known=known).se, 2)
    theirs = best_time(lambda: by_peer(traits[0], economic_qs(matrix.to_numpy())), 1)
    many = best_time(lambda: jm.LMM(FORMULA, data, known=known).fit_many(traits).se, 2)
    decomposed, model = economic_qs(matrix.to_numpy()), jm.LMM(FORMULA, data, known=known)
    start = time.perf_counter()
    logliks = [by_peer(y, decomposed) for y in traits[:_TIMED_BY_THE_PEER]]
    each = (time.perf_counter() - start) / _TIMED_BY_THE_PEER
    gains = model.fit_many(traits).loglik[:_TIMED_BY_THE_PEER] - logliks
    assert gains.min() > -1e-5 and gains.max() < 1e-2, gains
    scanned, gaps = pd.DataFrame(markers[:, :_SCANNED]).add_prefix("m"), traits[:32].copy()
    gaps[np.random.default_rng(SEED).random(gaps.shape) < 0.02] = np.nan
    return [
        Ratio(f"kinship of {LINES:,} lines, one trait", one, "glimix-core", theirs, 1),
        Ratio(f"each of {TRAITS:,} traits, all told", many / TRAITS, "glimix-core", each + theirs / TRAITS, 20),
        Ratio("each, once decomposed", best_time(lambda: model.fit_many(traits), 2) / TRAITS, "glimix-core", each, 20),
        Ratio(
            "each trait that lacks 2% of its rows",
            best_time(lambda: model.fit_many(gaps), 1) / 32,
            "glimix-core",
            theirs,
        ),
        Ratio(
            "each marker of an exact scan", best_time(lambda: model.scan(scanned), 1) / _SCANNED, "glimix-core", each
        ),
    ]


def autoregressive() -> list[Ratio]:
    formula, ratios = "y ~ x + ar1(0 + visit | id)", []
    who, visit = np.divmod(np.arange(200 * 10), 10)
    design = pd.DataFrame({"id": who, "visit": [f"v{own}" for own in visit], "x": np.sin(who + visit)})
    design = design.sample(frac=0.9, random_state=SEED)
    params = {"coef": {"Intercept": 1, "x": 0.3}, "sd": {"id": 0.8}, "cor": {"id": 0.6}}
    works = [
        ("gaussian", lambda data: jm.LMM(formula, data, reml=False), {"sigma": 0.6}),
        ("poisson", lambda data: jm.GLMM(formula, data, "poisson"), {}),
    ]
    for family, build, others in works:
        data = design.assign(y=build(design).simulate(params | others, 1, SEED)[0])
        with tempfile.TemporaryDirectory() as folder:
            data.to_csv(file := Path(folder) / "data.csv", index=False)
            theirs, loglik = run_r(f"""
                d <- read.csv('{file}', stringsAsFactors = TRUE); d$id <- factor(d$id)
                times <- sapply(1:3, function(i) system.time(fit <<- glmmTMB::glmmTMB({formula}, d, '{family}'))[3])
                cat(format(c(min(times), as.numeric(logLik(fit))), digits = 12))""")
        assert abs(build(data).fit().loglik - loglik) < 1e-3
        ours = best_time(lambda: build(data).fit().se)  # noqa: B023
        ratios.append(Ratio(f"ar1 term, 200 × 10, {family}", ours, "glmmTMB", theirs))
    return ratios


def ratios() -> list[Ratio]:
    return [*kinship(), *autoregressive()]


if __name__ == "__main__":
    print_ratios(ratios())
