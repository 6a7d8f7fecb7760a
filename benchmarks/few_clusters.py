"""How often the tests of generalized and marginalized models reject a true null at 5%, with few clusters.

    python -m benchmarks.few_clusters [--datasets N] [trials] [designs] [sandwiches]

Rows that share a mean are added up into one binomial or Poisson row, which changes no estimate and no test.
"""

import argparse
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import jaxmix as jm
from jaxmix.results.coefficient_ratio import CoefficientRatio
from jaxmix.results.comparison import batch_likelihood_ratio
from jaxmix.results.response import Pairing

SIZES = {"equal": [20] * 8, "unequal": [6, 36, 28, 8, 12, 24, 32, 14], "lopsided": [4, 4, 8, 8, 16, 16, 70, 60]}
FAMILIES = {"binary": ("binomial", "cbind(y, n - y) ~ ", -0.5), "count": ("poisson", "y ~ offset(log(n)) + ", 0.0)}


def trial(clusters: int, sizes: str) -> pd.DataFrame:
    """`arm` differs between the clusters, and `period` within them."""
    cluster, period = np.divmod(np.arange(2 * clusters), 2)
    n = np.resize(SIZES[sizes], clusters)[cluster] // 2
    return pd.DataFrame({"cluster": cluster, "arm": cluster % 2, "period": period - 0.5, "n": n})


def glmm(response: str, terms: str, data: pd.DataFrame) -> Any:
    family, left, _ = FAMILIES[response]
    return jm.GLMM(left + terms, data, family)


def draw(model: Any, response: str, sd: dict[str, Any], datasets: int, seed: int) -> Any:
    coef = dict.fromkeys(model.names, 0.0) | {"Intercept": FAMILIES[response][2]}
    return model.simulate({"coef": coef, "sd": sd}, n=datasets, seed=seed)


def rejected(p: Any, converged: Any) -> str:
    return f"{np.mean(np.asarray(p)[converged] < 0.05):.3f}"


def rates(batch: Any, name: str) -> list[str]:
    """By the default test, and by the large-sample one."""
    return [rejected(batch.tests(df=df).p[:, batch.names.index(name)], batch.converged) for df in (None, "asymptotic")]


def trials(datasets: int) -> Iterator[list[Any]]:
    yield ["Clusters", "Response", "Sizes", "sd", "Between", "Asymptotic", "Within", "`lrt`", "Chi-square", "Failed"]
    for seed, (clusters, response, sizes) in enumerate(product([8, 16, 40], FAMILIES, ["equal", "unequal"])):
        data = trial(clusters, sizes)
        larger, smaller = (glmm(response, f"{terms} + (1 | cluster)", data) for terms in ("arm + period", "period"))
        ratio: Any = CoefficientRatio.between(larger, smaller, Pairing(np.arange(len(data))), 1)
        for sd in (0.0, 0.5):
            responses = draw(larger, response, {"cluster": sd}, datasets, seed)
            batch = larger.fit_many(responses)
            statistic = batch_likelihood_ratio(smaller.fit_many(responses), batch)
            tested = ~np.isnan(statistic)
            by_ratio = (
                rejected(ratio.of_batch(batch, None, statistic), tested),
                f"{np.mean(statistic[tested] > 3.8415):.3f}",
            )
            tests = *rates(batch, "arm"), rates(batch, "period")[0], *by_ratio
            yield [clusters, response, sizes, f"{sd:g}", *tests, (~tested).sum()]


def _designs() -> Iterator[tuple[str, Any, dict[str, Any], str]]:
    data, slopes = trial(8, "unequal"), "arm + period + (period | cluster)"
    yield "8 unequal clusters, sd 0.2", glmm("count", "arm + period + (1 | cluster)", data), {"cluster": 0.2}, "arm"
    yield "8 unequal clusters, sd 1", glmm("binary", "arm + period + (1 | cluster)", data), {"cluster": 1.0}, "arm"
    data = trial(10, "unequal").assign(u=lambda d: np.sin(d["cluster"]), v=lambda d: d["cluster"] ** 2 / 100)
    model = glmm("binary", "arm + u + v + (1 | cluster)", data)
    yield "10 unequal clusters, two more covariates of theirs", model, {"cluster": 0.5}, "arm"
    site, member = np.divmod(np.arange(32), 4)
    data = pd.DataFrame({"site": site, "member": member, "arm": site % 2, "n": 8})
    model = glmm("count", "arm + (1 | site / member)", data).with_nagq(1)
    yield "8 sites of 4 classes, by Laplace", model, {"site": 0.3, "site:member": 0.3}, "arm"
    subject, item = np.divmod(np.arange(80), 8)
    data = pd.DataFrame({"subject": subject, "item": item, "kind": item % 2, "n": 4})
    model = glmm("binary", "kind + (1 | subject) + (1 | item)", data).with_nagq(1)
    yield "10 subjects × 8 items, an effect of items, by Laplace", model, {"subject": 0.6, "item": 0.4}, "kind"
    model = glmm("count", slopes, trial(8, "unequal")).with_nagq(1)
    for sd in (0.0, 0.4):
        yield f"8 unequal clusters, a random slope of sd {sd:g}, by Laplace", model, {"cluster": [0.5, sd]}, "period"
    for response in FAMILIES:
        model = glmm(response, "arm + period + (1 | cluster)", trial(8, "lopsided"))
        yield "8 clusters of 4 to 70 members, sd 0", model, {"cluster": 0.0}, "arm"


def panel(subjects: int, visits: int, datasets: int) -> tuple[Any, Any]:
    subject, visit = np.divmod(np.arange(subjects * visits), visits)
    model = jm.MREM("y ~ arm + time", {"subject": subject, "arm": subject % 2, "time": visit / visits}, "subject")
    params = {"coef": {"Intercept": -0.3, "arm": 0.0, "time": 0.0}, "dependence": {"log_sd": {"Intercept": -0.3}}}
    return model, model.simulate(params, n=datasets, seed=1)


def designs(datasets: int) -> Iterator[list[Any]]:
    yield ["Design", "Model", "Default", "Asymptotic", "Failed"]
    for seed, (name, model, sd, tested) in enumerate(_designs()):
        response = "binary" if model.family.name == "binomial" else "count"
        batch = model.fit_many(draw(model, response, sd, datasets, seed))
        yield [name, response.capitalize(), *rates(batch, tested), (~batch.converged).sum()]
    model, responses = panel(9, 12, datasets)
    batch = model.fit_many(responses)
    yield ["9 subjects of 12 visits", "Marginalized", *rates(batch, "arm"), (~batch.converged).sum()]


def sandwiches(datasets: int) -> Iterator[list[Any]]:
    """These are single fits, and so a quarter as many."""
    yield ["Design", "Effect", "Corrected", "Plain"]
    data = trial(8, "unequal")
    truth, model = (glmm("count", f"arm + period + ({own} | cluster)", data) for own in ("period", "1"))
    responses = draw(truth, "count", {"cluster": [0.5, 0.4]}, datasets // 4, 1)
    cases = [
        ("GLMM of 8 unequal clusters that lacks their random slope", model, responses, {"cluster": "cluster"}),
        ("Marginalized model of 9 subjects", *panel(9, 12, datasets // 4), {"robust": True}),
    ]
    for name, model, responses, options in cases:
        fits = [fit for fit in map(model.fit, responses) if fit.converged]
        p = np.array([[fit.table(df, **options)["p"] for df in (None, "asymptotic")] for fit in fits])
        for index, effect in enumerate(["Between", "Within"], 1):
            yield [name, effect, *(f"{rate:.3f}" for rate in np.mean(p[:, :, index] < 0.05, axis=0))]


def main() -> None:
    tables = {"trials": trials, "designs": designs, "sandwiches": sandwiches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=tables)
    parser.add_argument("--datasets", type=int, default=4000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.tables or tables:
        for index, row in enumerate(tables[name](arguments.datasets)):
            print("|", " | ".join(map(str, row)), "|" + f"\n|{' --- |' * len(row)}" * (not index), flush=True)
        print()


if __name__ == "__main__":
    main()
