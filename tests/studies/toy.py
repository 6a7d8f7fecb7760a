"""A least-squares model in plain NumPy, whose every result a test can work out by hand and which compiles nothing."""

import os
import time
from pathlib import Path

import numpy as np

from jaxmix.data.frames import complete_rows
from jaxmix.data.params import check_keys
from jaxmix.numerics.batching import current_device
from jaxmix.numerics.random import draw_replicates
from jaxmix.results.batch import BatchFit
from jaxmix.results.model import Model


class Line(Model):
    """y = slope · x + noise. A fit fails where the first response is above `fails_above`."""

    def __init__(self, data, fails_above=np.inf, with_slope=True):
        self.rows = complete_rows(data, ["x"])
        self.fails_above, self.with_slope = fails_above, with_slope

    def _x(self, n, covariates):
        return (covariates or {}).get("x", np.tile(self.rows.frame["x"].to_numpy(), (n, 1)))

    def fit(self, y=None):
        raise AssertionError("A study fits in batches.")

    def simulate(self, params, n=1, seed=0, *, start=0, covariates=None):
        noise = draw_replicates(lambda rng, count: rng.standard_normal((count, self.nobs)), n, seed, start, self.nobs)
        return params["slope"] * self._x(n, covariates) + noise

    def true_values(self, params):
        check_keys(params, "params", ["slope"])
        return {"x": params["slope"], "sigma": 1.0}

    def fit_many(self, Y, *, covariates=None, observed=None):
        used = np.ones(Y.shape, bool) if observed is None else observed
        x, y, n = self._x(len(Y), covariates) * used, Y * used, used.sum(1)
        slope = (x * y).sum(1) / (x * x).sum(1) * self.with_slope
        rss = ((y - slope[:, None] * x) ** 2).sum(1)
        sigma = np.sqrt(rss / (n - self.with_slope))
        columns = slice(int(self.with_slope))
        return BatchFit(
            ["x"][columns],
            slope[:, None][:, columns],
            (sigma / np.sqrt((x * x).sum(1)))[:, None][:, columns],
            loglik=-n / 2 * (np.log(2 * np.pi * rss / n) + 1),
            npar=1 + self.with_slope,
            nobs=n,
            converged=Y[:, 0] <= self.fails_above,
            singular=Y[:, 1] > 1,
            parameters={"sigma": sigma},
            df=(n - 1.0)[:, None],
        )


class Meeting(Line):
    """Fits nothing until two processes are at it, and reports the process and the device of each fit."""

    def __init__(self, data, folder):
        super().__init__(data)
        self.folder = Path(folder)

    def fit_many(self, Y, **variation):
        (self.folder / f"{os.getpid()}.pid").touch()
        deadline = time.monotonic() + 120
        while len(list(self.folder.glob("*.pid"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        batch = super().fit_many(Y, **variation)
        batch.parameters |= {"pid": np.full(len(Y), os.getpid()), "device": np.full(len(Y), current_device().id)}
        return batch


def line_study(**changes):
    return {
        "design": {"layout": "independent", "rows": "$n", "between": {"x": [-1, 1]}},
        "model": {"type": Line},
        "params": {"slope": "$slope"},
        "grid": {"slope": [0.0, 0.5], "n": [10, 30]},
        "replicates": 300,
        "seed": 3,
        **changes,
    }


SMALL_LMM = """
replicates = 2400
seed = 5
tests = ["treated"]
grid = { effect = [0.0, 0.5] }
design = { layout = "longitudinal", subjects = 12, times = 4, between = { treated = [0, 1] } }
model = "y ~ treated + (1 | subject)"
params = { coef = { Intercept = 0, treated = "$effect" }, sd = { subject = 1.0 }, sigma = 1.0 }
"""
