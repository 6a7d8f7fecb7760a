"""Bias and coverage of each family and dependence under dropout at random.

python -m benchmarks.marginalized_coverage [--scale FACTOR] [--subjects N] [SCENARIO ...]
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm

SUBJECTS, VISITS = 100, 6
SLOPES = {"g": 0.6, "t": -0.25}
MARGINAL: dict[str, dict[str, Any]] = {
    "binary": {"coef": {"Intercept": 0.2, **SLOPES}},
    "ordinal": {"coef": SLOPES, "cutpoints": [-0.6, 0.3, 1.2]},
    "nominal": {"coef": {"1": {"Intercept": 0.2, **SLOPES}, "2": {"Intercept": -0.2, "g": -0.4, "t": 0.2}}},
}
LOG_SD, GAMMA, COV = (
    {"log_sd": {"Intercept": 0.5}},
    {"transition": {"Intercept": 1.2}},
    {"cov": [[1.5, 0.6], [0.6, 1.2]]},
)
CHOLESKY = {"garp": {"lag1": 0.6, "lag2": 0.3}, "log_innovation_variance": {"Intercept": 0.3}}
CHOLESKY_1 = {"garp": {"lag1": 0.8}, "log_innovation_variance": {"Intercept": 0.0}}
# Family, dependence, its parameters, and a number of datasets that suits the cost of a fit.
SCENARIOS: dict[str, tuple[str, Any, dict[str, Any], int]] = {
    "binary-intercept": ("binary", jm.RandomIntercept(), LOG_SD, 4000),
    "binary-transition": ("binary", jm.Transition(), GAMMA, 4000),
    "binary-transition-intercept": ("binary", jm.Transition(log_sd="~ 1"), GAMMA | LOG_SD, 4000),
    "binary-ar1": ("binary", jm.AR1(), LOG_SD | {"rho": 0.85}, 1000),
    "binary-cholesky-1": ("binary", jm.Cholesky(1), CHOLESKY_1, 1000),
    "binary-cholesky-2": ("binary", jm.Cholesky(2), CHOLESKY, 500),
    "ordinal-intercept": ("ordinal", jm.RandomIntercept(), LOG_SD, 4000),
    "ordinal-ar1": ("ordinal", jm.AR1(), LOG_SD | {"rho": 0.85}, 1000),
    "ordinal-cholesky-1": ("ordinal", jm.Cholesky(1), CHOLESKY_1, 1000),
    "ordinal-cholesky-2": ("ordinal", jm.Cholesky(2), CHOLESKY, 500),
    "nominal-intercept": ("nominal", jm.RandomIntercept(), COV, 1000),
    "nominal-ar1": ("nominal", jm.AR1(), COV | {"rho": 0.85}, 500),
}


def simulated(name: str, datasets: int, subjects: int = SUBJECTS) -> tuple[Any, dict[str, Any], Any]:
    """A scenario's model, its parameters, and the fits of so many datasets."""
    family, dependence, stated, _ = SCENARIOS[name]
    params = {**MARGINAL[family], "dependence": stated}
    subject, visit = np.divmod(np.arange(subjects * VISITS), VISITS)
    design = pd.DataFrame({"id": subject, "t": visit, "g": subject % 2})
    model = jm.MREM("y ~ g + t", design, "id", "t", family, dependence)
    Y = model.simulate(params, datasets, seed=1)
    # A subject leaves after a visit with probability 0.25 if its response there was 1, and 0.05 if not.
    chance = np.where(Y == 1, 0.25, 0.05).reshape(datasets, subjects, VISITS)
    leaves = np.random.default_rng(2).random(chance.shape) < chance
    return model, params, model.fit_many(Y, observed=(leaves.cumsum(axis=2) == leaves).reshape(datasets, -1))


def run(name: str, scale: float, subjects: int) -> dict[str, Any]:
    datasets = max(2, round(scale * SCENARIOS[name][3]))
    model, params, batch = simulated(name, datasets, subjects)
    truth = model.true_values(params)
    error = (batch.coef - [truth[term] for term in batch.names])[batch.converged]
    se, robust_se = batch.se[batch.converged], batch.robust_se[batch.converged]
    covered = (np.abs(error) < 1.96 * se).mean(axis=1)
    bias = error.mean(axis=0) / error.std(axis=0, ddof=1)
    return {
        "scenario": name,
        "datasets": datasets,
        "failed": int((~batch.converged).sum()),
        "singular": int(batch.singular.sum()),
        "most biased": batch.names[np.abs(bias).argmax()],
        "bias / sd": bias[np.abs(bias).argmax()],
        "bias mcse": len(error) ** -0.5,
        "coverage": covered.mean(),
        "coverage mcse": covered.std(ddof=1) / len(covered) ** 0.5,
        "sandwich coverage": (np.abs(error) < 1.96 * robust_se).mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of datasets")
    parser.add_argument("--subjects", type=int, default=SUBJECTS)
    arguments = parser.parse_args()
    for index, scenario in enumerate(arguments.scenarios):
        row = pd.DataFrame([run(scenario, arguments.scale, arguments.subjects)])
        print(row.to_csv(index=False, header=not index, float_format="%.3f"), end="", flush=True)
