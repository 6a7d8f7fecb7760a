"""What follows a linear fit, and the calls of screening, on a small and a large input, in seconds of a first call.

python -m benchmarks.long_calls [small] [crossed] [wide] [tall] [screening]
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import jaxmix as jm

AFTER_A_FIT = [
    "fit.summary()",
    "fit.anova()",
    "fit.anova(2)",
    "fit.anova(df='kenward_roger')",
    "fit.table(cluster='g')",
    "str(fit.emmeans('a'))",
    "str(fit.emmeans(['a', 'b']))",
    "fit.drop1()",
    "fit.predict(data, interval='prediction')",
    "fit.ranef_sd",
    "fit.r2()",
    "fit.caic()",
    "fit.variance_components()",
    "fit.confint()",
    "fit.confint('bootstrap', n=200)",
    "fit.influence()",
]
SCREENING = ["jm.dsd(factors)", "fit.summary()", "fit.diagnostics()", "fit.box_cox()", "jm.best_settings(fit)"]


def trial(rows: int, groups: int, levels: int) -> pd.DataFrame:
    """Two crossed groupings with an intercept and three slopes each, and three factors of some levels."""
    rng, row = np.random.default_rng(0), np.arange(rows)
    g, h, x = row % groups, row // groups % 40, rng.choice([-0.5, 0.5], (3, rows))
    effects = 0.5 * (rng.normal(size=(4, groups))[:, g] + rng.normal(size=(4, 40))[:, h])
    y = effects[0] + (effects[1:] * x).sum(0) + rng.normal(size=rows)
    factors = {name: pd.Categorical(rng.integers(levels, size=rows)) for name in "abc"}
    return pd.DataFrame({"g": g, "h": h, "x1": x[0], "x2": x[1], "x3": x[2], **factors, "y": y})


def experiment(factors: int) -> pd.DataFrame:
    design = pd.DataFrame(jm.dsd(factors))
    x = design.to_numpy(float).T
    noise = np.random.default_rng(0).normal(0, 0.4, len(design))
    return design.assign(Y=50 + 3 * x[: 2 + factors // 4].sum(0) + 2 * x[0] * x[1] - 3 * x[1] ** 2 + noise)


CASES = {
    "small": ((200, 20, 3), "y ~ a * b + x1 + (x1 | g)", AFTER_A_FIT),
    "crossed": ((1600, 40, 2), "y ~ x1 + x2 + x3 + (x1 + x2 + x3 | g) + (x1 + x2 + x3 | h)", ["fit.confint()"]),
    "wide": ((8000, 40, 10), "y ~ a * b * c + (1 | g)", AFTER_A_FIT[:7]),
    "tall": ((200_000, 2000, 5), "y ~ a * b + x1 + (x1 | g)", AFTER_A_FIT[:-1]),
}


def timed(expression: str, names: dict) -> object:
    began = time.perf_counter()
    result = eval(expression, names)
    print(f"{time.perf_counter() - began:8.2f} s  {expression}", flush=True)
    return result


def main(chosen: list[str]) -> None:
    warnings.simplefilter("ignore", jm.JaxmixWarning)
    for case in chosen or [*CASES, "screening"]:
        if case == "screening":
            jobs = [({"data": experiment(k), "factors": k}, "jm.screen(data, 'Y')", SCREENING) for k in (6, 40)]
        else:
            size, formula, calls = CASES[case]
            jobs = [({"data": trial(*size)}, f"jm.lmer({formula!r}, data)", calls)]
        for names, first, calls in jobs:
            print(f"{case}: {len(names['data']):,} rows")
            names["jm"] = jm
            names["fit"] = timed(first, names)
            for call in calls:
                timed(call, names)


if __name__ == "__main__":
    main(sys.argv[1:])
