"""Zero-inflated, ordinal, gamma and beta models beside glmmTMB, clmm and gpboost, all by Laplace's approximation.

    python -m benchmarks.families [zeros] [ratings] [amounts] [salamanders] [crossed]

Both sides compute standard errors. Each batch is also timed with the default quadrature, which no peer has.
"""

import io
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.peers import Timed, check_not_below, timed
from benchmarks.timing import SEED, Ratio, best_time, fresh_process, print_ratios, run_r

_DATASETS = 1024
_PEER_DATASETS = 8
_FORMULA = "y ~ x + treated + (1 | g)"
_TRUTH = {"coef": {"x": 0.4, "treated": 0.5}, "sd": {"g": 0.6}}


def trial(groups: int, size: int) -> pd.DataFrame:
    rng, group = np.random.default_rng(SEED), np.repeat(np.arange(groups), size)
    return pd.DataFrame({"g": group, "x": rng.normal(size=len(group)), "treated": group % 2 * 1.0})


def in_r(package: str, call: str, data: pd.DataFrame, responses: np.ndarray, warm: bool = True) -> Timed:
    """The mean processor time of `call` on each response, as the column y of the frame d."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder, "data.csv"), index=False)
        np.savetxt(Path(folder, "Y.txt"), responses)
        seconds, *loglik = run_r(
            f"suppressMessages(library({package})); d <- read.csv('{folder}/data.csv');"
            f"Y <- as.matrix(read.table('{folder}/Y.txt'));"
            f"fit <- function(y) {{ d$y <- y; m <- suppressWarnings({call}); c(logLik(m)) }};"
            f"{'invisible(fit(Y[1, ]));' * warm} t <- system.time(value <- apply(Y, 1, fit))[['user.self']];"
            "cat(format(c(t, ifelse(is.na(value), -1e300, value)), digits = 15))"
        )
    return Timed(seconds / len(responses), np.array(loglik))


def in_gpboost(likelihood: str, x: np.ndarray, groups: np.ndarray, responses: np.ndarray) -> Timed:
    import gpboost

    def fit(y: np.ndarray) -> float:
        model = gpboost.GPModel(group_data=groups, likelihood=likelihood, num_parallel_threads=1)
        model.fit(y=y, X=x)
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    found = timed(lambda: [fit(y) for y in responses], 1.0)
    return found._replace(seconds=found.seconds / len(responses))


def _batch(work: str, model: Any, params: dict[str, Any], peer: str, run: Callable[..., Timed], target: float) -> list:
    responses = model.simulate(params, _DATASETS, seed=SEED)
    theirs, batch = run(responses[:_PEER_DATASETS]), model.fit_many(responses)
    if not batch.converged.all():
        raise AssertionError(f"{work}: {' '.join(batch.failure_notes)}")
    # clmm's Laplace value for a lone intercept is a little off, so it is only a check that the model is the same.
    check_not_below(batch.loglik[:_PEER_DATASETS] + 0.05 * (peer == "clmm"), theirs, work)
    ours, exact = (
        best_time(lambda own=own: own.fit_many(responses), 2) / _DATASETS for own in (model, model.with_nagq(None))
    )
    return [
        Ratio(f"fit_many, {work}", ours, peer, theirs.seconds, target),
        Ratio(f"fit_many, {work}, quadrature", exact, peer, theirs.seconds),
    ]


def _with_intercept(intercept: float) -> dict[str, Any]:
    return {**_TRUTH, "coef": {"Intercept": intercept, **_TRUTH["coef"]}}


def zeros() -> list[Ratio]:
    data, call = trial(30, 12), f"glmmTMB({_FORMULA}, d, family = nbinom2, ziformula = ~1)"
    model = jm.GLMM(_FORMULA, data, "negative_binomial", nagq=1, zero="~ 1")
    params = {**_with_intercept(1.0), "theta": 2.0, "zero_coef": {"Intercept": -1.0}}
    work = "zero-inflated negative binomial, 30 × 12"
    return _batch(work, model, params, "glmmTMB", lambda Y: in_r("glmmTMB", call, data, Y), 300)


def ratings() -> list[Ratio]:
    data, call = trial(30, 12), "clmm(ordered(y) ~ x + treated + (1 | g), data = transform(d, g = factor(g)))"
    model = jm.GLMM(_FORMULA, data, "ordinal", nagq=1, categories=[1, 2, 3, 4, 5])
    params = {**_TRUTH, "sd": {"g": 1.0}, "cutpoints": [-1.5, -0.3, 0.8, 2.0]}
    return _batch("ordinal, 30 × 12", model, params, "clmm", lambda Y: in_r("ordinal", call, data, Y), 200)


def amounts() -> list[Ratio]:
    data = trial(40, 8)
    x, groups = np.column_stack([np.ones(len(data)), data[["x", "treated"]]]), data["g"].to_numpy()
    return [
        ratio
        for family, phi in [("gamma", 4.0), ("beta", 10.0)]
        for ratio in _batch(
            f"{family}, 40 × 8",
            jm.GLMM(_FORMULA, data, family, nagq=1),
            {**_with_intercept(-0.3), "phi": phi},
            "gpboost",
            lambda Y, family=family: in_gpboost(family, x, groups, Y),
            10,
        )
    ]


def salamanders() -> list[Ratio]:
    """The counts of Price et al. (2016), from glmmTMB's own data."""
    text = fresh_process(["Rscript", "-e", "write.csv(glmmTMB::Salamanders, row.names = FALSE)"]).output
    data, formula = pd.read_csv(io.StringIO(text)), "y ~ spp + mined + (1 | site)"
    data = data.assign(y=data["count"] * 1.0)

    def fit() -> Any:
        return jm.glmer(formula, data, "negative_binomial", nagq=1, zero="~ 1")

    y, first = data["y"].to_numpy()[None], fit()
    peers = {
        "gpboost": in_gpboost("zero_inflated_negative_binomial", first.design.x, pd.factorize(data["site"])[0], y),
        "glmmTMB": in_r("glmmTMB", f"glmmTMB({formula}, d, family = nbinom2, ziformula = ~1)", data, y),
    }
    ours, work = best_time(fit, seconds=1.0), "glmer, zero-inflated negative binomial, Salamanders"
    for theirs in peers.values():
        check_not_below(first.loglik, theirs, work)
    return [Ratio(work, ours, name, theirs.seconds, 2) for name, theirs in peers.items()]


def crossed() -> list[Ratio]:
    subject, item = np.divmod(np.arange(2400), 40)
    data, terms = pd.DataFrame({"s": subject, "i": item, "x": (subject + item) % 2 - 0.5}), "x + (x | s) + (x | i)"
    params = {"coef": {"x": 0.6}, "sd": {"s": [1.0, 0.6], "i": [0.7, 0.4]}, "cutpoints": [-2.0, -0.8, 0.3, 1.6]}
    responses = jm.GLMM(f"y ~ {terms}", data, "ordinal", categories=[1, 2, 3, 4, 5]).simulate(params, seed=SEED)
    call = f"clmm(ordered(y) ~ {terms}, data = transform(d, s = factor(s), i = factor(i)))"
    theirs, work = in_r("ordinal", call, data, responses, warm=False), "glmer, ordinal, 60 × 40 crossed with slopes"

    def fit() -> Any:
        return jm.glmer(f"y ~ {terms}", data.assign(y=responses[0]), "ordinal", nagq=1)

    check_not_below(fit().loglik, theirs, work)
    return [Ratio(work, best_time(fit, 3), "clmm", theirs.seconds, 20)]


_PARTS = {own.__name__: own for own in (zeros, ratings, amounts, salamanders, crossed)}


def ratios(*names: str) -> list[Ratio]:
    return [ratio for name in names or _PARTS for ratio in _PARTS[name]()]


if __name__ == "__main__":
    print_ratios(ratios(*sys.argv[1:]))
