import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxmix as jm


@pytest.fixture(scope="session")
def visits():
    """72 sites with 6 visits each, and responses of several kinds."""
    rng, site, time = np.random.default_rng(5), np.repeat(np.arange(72), 6), np.tile(np.arange(6.0), 72)
    arm, age, exposure = np.where(site % 3, "drug", "placebo"), rng.normal(50, 10, 432), rng.uniform(1, 9, 432)
    eta = -1 + 0.3 * time + 0.5 * (arm == "drug") + rng.normal(0, 0.7, 72)[site]
    return pd.DataFrame(
        {
            "site": [f"site {own}" for own in site],
            "time": time,
            "arm": arm,
            "age": age,
            "exposure": exposure,
            "y": eta + 0.02 * age + rng.normal(size=432),
            "m": 0.4 * time + rng.normal(size=432),
            "event": rng.binomial(1, special.expit(eta)),
            "count": rng.poisson(exposure * np.exp(eta / 3)),
            "grade": np.digitize(eta + rng.logistic(size=432), [-1, 1]),
        }
    )


@pytest.fixture(scope="session")
def linear(visits):
    return jm.lmer("y ~ time * arm + age + (1 | site)", visits)


@pytest.fixture(scope="session")
def logistic(visits):
    return jm.glmer("event ~ time + arm", visits, family="binomial")


@pytest.fixture(scope="session")
def ordinal(visits):
    return jm.mrem("grade ~ time + arm", visits, "site", "time", family="ordinal", dependence="independence")


@pytest.fixture(scope="session")
def mediation(visits):
    return jm.mediate(visits, "time", "m", "y", moderator="arm", covariates=["age"], method="sobel")


@pytest.fixture(scope="session")
def screening():
    runs = pd.DataFrame(jm.dsd({"heat": (150, 170), "speed": (1, 3), "ph": (5, 7), "catalyst": ["old", "new"]}))
    noise = np.random.default_rng(1).normal(0, 0.3, len(runs))
    runs["Y"] = 0.4 * runs["heat"] + 2 * runs["speed"] ** 2 + 2 * (runs["catalyst"] == "new") + noise
    return jm.Screening(runs, "Y", terms=["heat", "speed", "catalyst", "speed^2"]).fit()
