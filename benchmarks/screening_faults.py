"""How the default analysis fares when an experiment does not go as planned.

    python -m benchmarks.screening_faults [--experiments N] [sheets] [outliers] [noise] [follow_up]

Each table has a row for each design and true model. Its shares are of simulated experiments.
"""

import argparse
from itertools import combinations

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.screening import ScreeningFit

THREE = {"A": 2, "B": -2, "A:B": 1.5}
FIVE = {"A": 3, "B": 2, "C": 1.5, "A:B": 2, "C^2": 3}
SEVEN = {"A": 2, "B": 4, "C": -1, "D": 3, "A:B": -2, "A^2": -2, "C^2": 1}
EIGHT = {"A": 2, "B": 2, "C": -2, "D": 3, "E": 2, "A:B": 2, "C:D": -2, "E^2": 3}
# Arguments of jm.dsd, true coded coefficients, and the sd of the noise.
CASES = [
    ({"factors": 6}, THREE, 1.0),
    ({"factors": 6}, FIVE, 0.5),
    ({"factors": 6}, SEVEN, 0.3),
    ({"factors": 6, "fake": 0}, THREE, 0.5),
    ({"factors": 6, "fake": 0}, FIVE, 0.5),
    ({"factors": 5, "categorical": 1, "blocks": 2}, FIVE, 0.5),
    ({"factors": 8}, SEVEN, 0.3),
    ({"factors": 8}, EIGHT, 0.5),
    ({"factors": 12}, EIGHT, 1.0),
]
# Models whose second-order terms span the same space as some others, so that no response can decide among them.
SIX = dict.fromkeys("ABCDEF", 3)
TIED = [
    ({"factors": 6}, SIX | {"A:C": 2, "A:D": -3, "B:C": 1.5, "E:F": 4}),
    ({"factors": 6, "fake": 0, "extra_centre": 4}, SIX | {"C:F": 3, "D:E": -1.5}),
    ({"factors": 6, "fake": 0, "extra_centre": 4}, SIX | {"B:D": 3, "E:F": -1.5, "E^2": 4}),
]
GROSS, ADDED, NOISE_IN_TIES = 15, 6, 0.5


def label(model: jm.Screening, coef: dict[str, float]) -> str:
    return f"{len(model.factors)} factors, {model.nobs} runs, {len(coef)} terms"


def sheets(experiments: int, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """How often the exact model is found: as planned, and with a run lost, a setting 7.5% off, or a run repeated."""
    rows = {}
    for plan, coef, sigma in CASES:
        design, truth = jm.dsd(**plan), {"coef": coef, "sigma": sigma}
        model = jm.Screening(design)
        responses, each = model.simulate(truth, experiments, rng.integers(1 << 30)), np.arange(experiments)
        lost = responses.copy()
        lost[each, rng.integers(model.nobs, size=experiments)] = np.nan
        off = {"A": np.tile(design["A"].to_numpy(float), (experiments, 1))}
        off["A"][each, rng.integers(model.nobs, size=experiments)] += 0.075
        twice = jm.Screening(pd.concat([design, design[design["A"] != 0].head(1)]))
        batches = {
            "as planned": model.fit_many(responses),
            "run lost": model.fit_many(lost),
            "setting off": model.fit_many(model.simulate(truth, experiments, SEED, covariates=off), covariates=off),
            "run repeated": twice.fit_many(twice.simulate(truth, experiments, SEED)),
        }
        row = {name: batch.found(coef).mean() for name, batch in batches.items()}
        failed = sum((~batch.converged).sum() for batch in batches.values())
        rows[label(model, coef)] = row | {"lost / planned": row["run lost"] / row["as planned"], "failed": failed}
    return rows


def outliers(experiments: int, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """How often a run that is 15 sd off is named, and how often any run of a sound experiment is."""
    rows = {}
    for plan, coef, sigma in [({"factors": 6}, {}, 1.0), *CASES]:
        model, named, alarms = jm.Screening(jm.dsd(**plan), method="main_effects"), [], []
        for y in model.simulate({"coef": coef, "sigma": sigma}, experiments, rng.integers(1 << 30)):
            alarms.append(model.fit(y).diagnostics()["outlier"].any())
            y[run := rng.integers(len(y))] += GROSS * sigma * rng.choice([-1, 1])
            named.append(model.fit(y).diagnostics()["outlier"].iloc[run])
        rows[label(model, coef)] = {"named": np.mean(named), "false alarms": np.mean(alarms)}
    return rows


def noise(experiments: int, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """How often pure noise gives a term with p below 0.05, as planned and with a run lost."""
    rows = {}
    for factors, fake in [(6, 2), (6, 0), (8, 2), (8, 0), (12, 2), (12, 0)]:
        model = jm.Screening(jm.dsd(factors, fake))
        responses = rng.normal(size=(experiments, model.nobs))
        lost = np.where(np.arange(model.nobs) == rng.integers(model.nobs, size=(experiments, 1)), np.nan, responses)
        rows[f"{factors} factors, {fake} fake"] = {
            name: (model.fit_many(own).p[:, 1:] < 0.05).any(axis=1).mean()
            for name, own in [("as planned", responses), ("run lost", lost)]
        }
    return rows


def follow_up(experiments: int, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """Six more runs from `augment`, and six at random, where rivals tie.

    `separation` is the median of the least distance between two tied models, in sds of the noise: the root of the sum
    of squares that one leaves of the other's predictions. `found` is how often the next analysis is exactly right.
    """
    rows = {}
    for plan, coef in TIED:
        design, truth, outcomes = jm.dsd(**plan), {"coef": coef, "sigma": NOISE_IN_TIES}, []
        model = jm.Screening(design)
        for y in model.simulate(truth, experiments // 5, rng.integers(1 << 30)):
            fit = model.fit(y)
            if not len(rivals := fit.rivals()):
                continue
            models, outcome = [fit, *map(fit.refit, rivals["terms"][:5])], {"found before": set(fit.terms) == set(coef)}
            drawn = pd.DataFrame(rng.integers(-1, 2, (ADDED, len(model.factors))), columns=model.factors)
            for name, added in [("augment", fit.augment(ADDED)[model.factors]), ("random", drawn)]:
                both = jm.Screening(pd.concat([design.assign(block=1), added.assign(block=2)], ignore_index=True))
                new = both.simulate(truth, 1, rng.integers(1 << 30))[0, len(y) :] + 1.0
                outcome[f"found, {name}"] = set(both.fit([*y, *new]).terms) == set(coef)
                outcome[f"separation, {name}"] = min(distance(both, *pair) for pair in combinations(models, 2))
            outcomes.append(outcome)
        table = pd.DataFrame(outcomes).sort_index(axis=1)
        summary = {name: own.median() if "separation" in name else own.mean() for name, own in table.items()}
        rows[label(model, coef) + f" ({len(rows) + 1})"] = {"tied": len(table), **summary}
    return rows


def distance(runs: jm.Screening, one: ScreeningFit, other: ScreeningFit) -> float:
    mean = runs.simulate({"coef": one.coef, "sigma": 0})[0]
    return float(np.linalg.norm(runs.with_terms(other.terms).fit(mean).residuals)) / NOISE_IN_TIES


if __name__ == "__main__":
    tables = {table.__name__: table for table in (sheets, outliers, noise, follow_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(tables))
    parser.add_argument("--experiments", type=int, default=250)
    arguments = parser.parse_args()
    for name in arguments.tables or tables:
        with single_threaded_blas():
            found = tables[name](arguments.experiments, np.random.default_rng(SEED))
        print(tables[name].__doc__, pd.DataFrame.from_dict(found, orient="index").round(2).to_string(), "", sep="\n")
