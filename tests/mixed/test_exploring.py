"""The models of an exploration share their compiled code."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmix as jm


@pytest.mark.parametrize("random", ["(1 | g)", "(time | g)"])
def test_more_covariates_fewer_rows_and_another_response_compile_nothing(random):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(40), 6)
    data = pd.DataFrame(rng.normal(size=(240, 7)), columns=[*"abcde", "y", "z"]).assign(g=g, time=np.arange(240) % 6)
    data[["y", "z"]] += (2 * rng.normal(size=40)[g] + rng.normal(size=40)[g] * data["time"]).to_numpy()[:, None]
    jm.lmer(f"y ~ time + {random}", data.iloc[1:]).table()
    with jax.no_tracing(True):
        for count in range(1, 6):
            rows = data.drop(rng.choice(240, 3 * count, replace=False))
            fit = jm.lmer(f"z ~ time + {' + '.join('abcde'[:count])} + {random}", rows)
            assert fit.converged and len(fit.table()) == count + 2
