"""Missing data, clusters and two levels, against lavaan's stored answers."""

import json

import numpy as np
import pytest
from scipy import stats

import jaxmix as jm
from tests.mediation.stored.lavaan import ANSWERS, CASES, DATA


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_classical_results_are_lavaans(name):
    (data, _, _, options), theirs = CASES[name], json.loads(ANSWERS.read_text())[name]
    fit = jm.mediate(DATA[data](), **{"x": "x", "m": "m", "y": "y", "method": "sobel", **options})
    effects = [row[0] for row in theirs["effects"]]
    np.testing.assert_allclose(
        fit.effects.loc[effects, ["estimate", "se"]], [r[1:] for r in theirs["effects"]], rtol=1e-4
    )
    np.testing.assert_allclose(fit.table(standardized=True).loc[effects, "estimate"], theirs["standardized"], rtol=1e-4)
    paths = [
        sorted(np.array(rows).tolist())
        for rows in (
            fit.equations().drop("Intercept", level="term")[["estimate", "se"]],
            [r[2:] for r in theirs["paths"]],
        )
    ]
    np.testing.assert_allclose(*paths, rtol=1e-4)
    np.testing.assert_allclose(sorted(fit.regressions()["r2"]), sorted(filter(None, theirs["r2"].values())), rtol=1e-4)
    x = fit.model.rows.frame.groupby("g")["x"].first() if "group" in options else None
    of_exposure = 0 if x is None else stats.norm.logpdf(x, x.mean(), x.std(ddof=0)).sum()
    assert fit.loglik + of_exposure == pytest.approx(theirs["loglik"], abs=1e-6)
