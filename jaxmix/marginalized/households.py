"""A simulated household panel, shaped like the one in section 4 of Jeon and Lee (2014), whose data are not included."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.arguments import whole_number
from jaxmix.marginalized.design.dependence import AR1, RandomIntercept
from jaxmix.marginalized.model import MREM
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.random import generator

FORMULA = "car ~ sex + log_age + edu2 + edu3 + edu4 + marry1 + marry2 + religion"

# Model 1 of the paper's Table 4.2.
PARAMS: dict[str, Any] = {
    "coef": {
        "Intercept": 1.466,
        "sex": 1.404,
        "log_age": -2.346,
        "edu2": 0.706,
        "edu3": 1.175,
        "edu4": 1.419,
        "marry1": -0.468,
        "marry2": 0.792,
        "religion": 0.031,
    },
    "dependence": {"log_sd": {"Intercept": 0.657, "log_age0": 0.428}},
}

# The paper's shares of the first year's households that are lost in each later year.
_LOST = np.array([0.108, 0.087, 0.048, 0.056, 0.065, 0.035])
_WAVES = len(_LOST) + 1
_FEWEST = 100


def household_panel(households: int = 7072, rho: float = 1.0, seed: int = 0) -> pd.DataFrame:
    """Draw seven yearly waves of car ownership from `PARAMS`, with dropout at random.

    `log_age` is log(age / 10), and `log_age0` its value in the first wave. With `rho` below 1 the random effect is
    AR(1). The paper gives no distribution for the covariates, so the one here is invented.
    """
    whole_number("households", households, _FEWEST)
    rng = generator(seed, 0, 0)
    design = _covariates(rng, households)
    dependence = (RandomIntercept if rho == 1 else AR1)("~ log_age0")
    params = {**PARAMS, "dependence": {**PARAMS["dependence"], **({} if rho == 1 else {"rho": rho})}}
    car = MREM(FORMULA, design, "id", "wave", dependence=dependence).simulate(params, seed=seed)[0]
    design.insert(2, "car", car)
    return design[_stays(rng, car.reshape(households, _WAVES)).ravel()].reset_index(drop=True)


def _covariates(rng: np.random.Generator, households: int) -> pd.DataFrame:
    age = rng.triangular(19, 56, 91, households).round()
    decades = (age - 55) / 10
    male = rng.random(households) < 0.76 - 0.04 * decades
    education = np.digitize(rng.normal(0.5 * male - 0.45 * decades), [0.4, 1.5, 2.8]) + 1
    never_married = rng.random(households) < special.expit(-3 - decades)
    married = ~never_married & (rng.random(households) < 0.15 + 0.7 * male)
    fixed = {
        "sex": male,
        **{f"edu{level}": education == level for level in (2, 3, 4)},
        "marry1": never_married,
        "marry2": married,
    }
    household, year = np.divmod(np.arange(households * _WAVES), _WAVES)
    devotion = rng.beta(0.3, 0.3, households)
    return pd.DataFrame(
        {
            "id": household + 1,
            "wave": year + 1,
            **{name: values[household].astype(int) for name, values in fixed.items()},
            "religion": rng.binomial(1, devotion[household]),
            "log_age": np.log((age[household] + year) / 10),
            "log_age0": np.log(age[household] / 10),
        }
    )


def _stays(rng: np.random.Generator, car: Floats) -> Bools:
    """Owners are half again as likely to leave as others. That depends on observed values alone, so it is at random."""
    hazard = _LOST / (1 - np.cumsum(_LOST) + _LOST)
    risk = 1 + 0.5 * car[:, :-1]
    leaves = rng.random(risk.shape) < hazard * risk / risk.mean(axis=0)
    return np.column_stack([np.ones(len(car), bool), np.cumsum(leaves, axis=1) == 0])
