"""Coverage and power of each method's 95% interval for the indirect effect.

Run as `python -m benchmarks.mediation_coverage`. It prints the tables of docs/mediation-power.md, or those of
them that are named: gaussian, logit, missing, between, within.
"""

import sys

import numpy as np
import pandas as pd

import jaxmix as jm

METHODS = {
    "sobel": {"method": "sobel"},
    "monte_carlo": {"method": "monte_carlo", "draws": 2000},
    "percentile": {"method": "bootstrap", "draws": 1000},
    "BCa": {"method": "bootstrap", "draws": 1000, "interval": "bca"},
    "bayes": {"method": "bayes", "draws": 2000},
}
SETTINGS = [(50, 0.0, 0.39), (50, 0.39, 0.39), (100, 0.0, 0.0), (100, 0.14, 0.14), (100, 0.14, 0.59), (200, 0.26, 0.26)]
BINARY_SETTINGS = [(100, 0.39, 0.7)]


def cell(model, params, datasets):
    """Coverage / rejection of zero in percent, among the fits that succeeded, and the number that failed."""
    batch = model.fit_many(datasets)
    tests, column, truth = batch.tests(), batch.names.index("indirect"), model.true_values(params)["indirect"]
    lower, upper = tests.lower[batch.converged, column], tests.upper[batch.converged, column]
    coverage, rejection = np.mean((lower <= truth) & (truth <= upper)), np.mean((lower > 0) | (upper < 0))
    failed = len(datasets) - len(lower)
    return f"{100 * coverage:.1f} / {100 * rejection:.1f}" + f" ({failed} failed)" * bool(failed)


def exposure(rows):
    x = np.random.default_rng(rows).standard_normal(rows)
    return pd.DataFrame({"x": (x - x.mean()) / x.std()})


def print_row(labels, params, count, seed, data, spoil=None, **options):
    models = {name: jm.Mediation(data, "x", "m", "y", **options, **METHODS[name]) for name in METHODS}
    datasets = next(iter(models.values())).simulate(params, count, seed)
    datasets = datasets if spoil is None else spoil(datasets)
    cells = [cell(model, params, datasets) for model in models.values()]
    print(f"| {' | '.join(map(str, [*labels, *cells]))} |", flush=True)


def paths(a, b):
    return {"coef": {"m": {"x": a}, "y": {"x": 0.2, "m": b}}, "sigma": 1.0}


def single_level(settings, count, family):
    for seed, (rows, a, b) in enumerate(settings):
        print_row([rows, f"{a:g}", f"{b:g}"], paths(a, b), count, seed, exposure(rows), family=family)


def missing():
    """The mediator is lost from 60% of the rows with a positive outcome, which is missing at random."""

    def spoil(datasets):
        lost = (datasets[..., 1] > 0) & (np.random.default_rng(0).random(datasets.shape[:2]) < 0.6)
        return np.where(lost[..., None] & [True, False], np.nan, datasets)

    for label, option in [("Missing data, complete rows", "drop"), ("Missing data, FIML", "fiml")]:
        print_row([label, 200], paths(0.39, 0.39), 200, 0, exposure(200), spoil=spoil, missing=option)


def between():
    g, within = np.arange(300) // 5, {"coef": {"y": {"m": 0.1}}, "sigma": 1.0}
    params, data = {**paths(0.5, 0.5), "sigma": 0.7, "within": within}, {"g": g, "x": g % 2}
    print_row(["2-1-1", 200], params, 200, 0, data, group="g")


def within():
    g = np.arange(400) // 10
    data = exposure(400).assign(g=g)
    data["x"] -= data.groupby("g")["x"].transform("mean")
    params = paths(0.3, 0.3) | {"sd": dict.fromkeys(["a", "b", "direct", "intercept_m", "intercept_y"], 0.3)}
    params["coef"]["y"]["mean(m)"] = 0.3
    model = jm.Mediation(data, "x", "m", "y", group="g")
    params["correlation"] = {"a:b": 0.5}
    print(f"| 1-1-1 | 100 | | | | | {cell(model, params, model.simulate(params, 100))} |")


TABLES = {
    "gaussian": lambda: single_level(SETTINGS, 1000, "gaussian"),
    "logit": lambda: single_level(BINARY_SETTINGS, 200, "logit"),
    "missing": missing,
    "between": between,
    "within": within,
}

if __name__ == "__main__":
    print(f"Columns: {', '.join(METHODS)}")
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
