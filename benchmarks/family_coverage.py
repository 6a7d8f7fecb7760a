"""Bias and coverage of Wald's intervals in each response family, on data from its own `simulate`.

python -m benchmarks.family_coverage [--datasets N] [SCENARIO ...]
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm

GROUPS, SIZE = 60, 10
COUNTS, SHARES = {"Intercept": 1.0, "x": 0.4, "arm": -0.5}, {"Intercept": 0.2, "x": 0.5, "arm": -0.5}
ZERO = {"zero_coef": {"Intercept": -1.0, "x": 0.5}}
RATINGS = {"coef": {"x": 0.5, "arm": -0.5}, "cutpoints": [-1.5, -0.5, 0.4, 1.2]}
CATEGORIES = [1, 2, 3, 4, 5]
# The arguments of the model, and its parameters besides the sd of the groups.
SCENARIOS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "nbinom1": ({"family": "nbinom1"}, {"coef": COUNTS, "phi": 1.5}),
    "truncated_poisson": ({"family": "truncated_poisson"}, {"coef": COUNTS}),
    "truncated_negative_binomial": ({"family": "truncated_negative_binomial"}, {"coef": COUNTS, "theta": 2.0}),
    "beta_binomial": ({"family": "beta_binomial", "weights": "trials"}, {"coef": SHARES, "phi": 6.0}),
    "ordinal-logit": ({"family": "ordinal", "categories": CATEGORIES}, RATINGS),
    "ordinal-probit": ({"family": "ordinal", "link": "probit", "categories": CATEGORIES}, RATINGS),
    "beta": ({"family": "beta"}, {"coef": SHARES, "phi": 8.0}),
    "ordered_beta": ({"family": "ordered_beta"}, {"coef": SHARES, "phi": 8.0, "cutpoints": [-2.0, 1.8]}),
    "gamma": ({"family": "gamma"}, {"coef": COUNTS, "phi": 3.0}),
    "lognormal-dispersion": (
        {"family": "lognormal", "dispersion": "~ x"},
        {"coef": COUNTS, "dispersion_coef": {"Intercept": -0.5, "x": 0.3}},
    ),
    "tweedie": ({"family": "tweedie"}, {"coef": COUNTS, "phi": 1.5, "shape": {"power": 1.4}}),
    "student_t": ({"family": "student_t"}, {"coef": COUNTS, "phi": 0.8, "shape": {"df": 4.0}}),
    "negative_binomial-inflated": ({"family": "nb", "zero": "~ x"}, {"coef": COUNTS, "theta": 3.0, **ZERO}),
    "gamma-hurdle": ({"family": "gamma", "zero": "~ x"}, {"coef": COUNTS, "phi": 3.0, **ZERO}),
    "poisson-inflated-random": (
        {"family": "poisson", "zero": "~ x + (1 | g)"},
        {"coef": COUNTS, "zero_sd": {"g": 0.8}, **ZERO},
    ),
}


def run(name: str, datasets: int) -> dict[str, Any]:
    arguments, stated = SCENARIOS[name]
    group, place = np.divmod(np.arange(GROUPS * SIZE), SIZE)
    design = pd.DataFrame({"g": group, "x": np.linspace(-1.5, 1.5, SIZE)[place], "arm": group % 2, "trials": 12})
    model, params = jm.GLMM("y ~ x + arm + (1 | g)", design, **arguments), {**stated, "sd": {"g": 0.6}}
    batch = model.fit_many(model.simulate(params, datasets, seed=1))

    truth = model.true_values(params)
    estimates, errors = dict(zip(batch.names, batch.coef.T, strict=True)) | batch.parameters, batch.parameter_se
    coef = np.array([truth[term] for term in batch.names])
    covered = (abs(batch.coef - coef) < 1.96 * batch.se)[batch.converged].mean(1)
    if "theta" in truth:
        truth["dispersion[Intercept]"], estimates["dispersion[Intercept]"] = np.log(truth["theta"]), np.log(batch.theta)
    # An estimate at a limit has no error, and counts as a miss.
    others = [(abs(estimates[key] - truth[key]) < 1.96 * se)[batch.converged].mean() for key, se in errors.items()]
    misses = np.array([(estimates[key] - truth[key])[batch.converged] for key in [*batch.names, *errors]])
    return {
        "scenario": name,
        "datasets": datasets,
        "failed": int((~batch.converged).sum()),
        "singular": int(batch.singular.sum()),
        "largest median bias / sd": np.abs(np.median(misses, axis=1) / misses.std(axis=1)).max(),
        "mean sd / true": batch.parameters["sd[g]"][batch.converged].mean() / truth["sd[g]"],
        "coverage of coef": covered.mean(),
        "least of the others": min(others, default=np.nan),
        "most of the others": max(others, default=np.nan),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--datasets", type=int, default=400)
    arguments = parser.parse_args()
    for index, scenario in enumerate(arguments.scenarios):
        row = pd.DataFrame([run(scenario, arguments.datasets)])
        print(row.to_csv(index=False, header=not index, float_format="%.3f"), end="", flush=True)
