"""Every public feature as a library call and as a command, on a small and a large input, with its peers' calls.

The inputs are drawn with NumPy alone, and their shapes vary with the seed too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator


class Call(NamedTuple):
    """An expression in `data`, after `setup`, in "python" or "R"."""

    name: str
    setup: str
    expression: str
    language: str = "python"


class Feature(NamedTuple):
    """`draw` makes an input of about one of the `sizes`. In `command`, FILE stands for it.

    A fresh process is set beside the first of the `peers`, and a warm call beside the fastest.
    """

    name: str
    draw: Callable[[Generator, int], pd.DataFrame]
    sizes: tuple[int, int]
    library: str
    command: list[str]
    peers: tuple[Call, ...] = ()


def _panel(rng: Generator, rows: int) -> pd.DataFrame:
    """Subjects with three to eight visits and raters who see many of them, with a response of every kind."""
    visits = rng.integers(3, 9, rows // 5)
    g, raters = np.repeat(np.arange(len(visits)), visits), int(np.sqrt(rows) / 2)
    time, rater = np.arange(len(g)) - np.repeat(np.cumsum(visits) - visits, visits), rng.integers(raters, size=len(g))
    x, (own, slope) = rng.normal(size=len(g)).round(3), rng.normal(size=(2, len(visits)))[:, g]
    linear = 0.5 * x + 0.1 * time + own + 0.4 * rng.normal(size=raters)[rater]
    latent = linear + rng.logistic(size=len(g))
    utilities = np.array([linear, 0.5 * slope - 0.3 * x, 0 * x]) + rng.gumbel(size=(3, len(g)))
    responses = {
        "y": (linear + 0.3 * slope * time + rng.normal(size=len(g))).round(4),
        "sick": (latent > 0.5).astype(int),
        "count": rng.poisson(np.exp(linear / 2)),
        "grade": np.digitize(latent, [-1, 0.5, 2]),
        "choice": np.array(["bus", "car", "walk"])[utilities.argmax(0)],
    }
    return pd.DataFrame({"g": g, "rater": rater, "time": time, "x": x, **responses})


def _paths(rng: Generator, rows: int) -> pd.DataFrame:
    g = np.arange(rows) // 20
    x, m, y = rng.normal(size=(3, rows)) + 0.5 * rng.normal(size=(3, g[-1] + 1))[:, g]
    m += 0.4 * x
    y += 0.2 * x + 0.4 * m
    return pd.DataFrame({"g": g, "x": x, "m": m, "y": y, "sick": (y > 0).astype(int)}).round(4)


def _experiment(rng: Generator, factors: int) -> pd.DataFrame:
    from jaxmix import dsd

    design = pd.DataFrame(dsd(factors, fake=2))
    active = design.to_numpy(float)[:, rng.choice(factors, 2 + factors // 4, replace=False)]
    mean = 3 * active.sum(1) + 2 * active[:, 0] * active[:, 1] - 3 * active[:, -1] ** 2
    return design.assign(Y=mean + rng.normal(0, 0.4, len(mean)))


def _mixed(name: str, formula: str, family: str = "gaussian", large: int = 100_000, nodes: int = 1) -> Feature:
    """With one grouping factor our default is converged quadrature, so glmm is given `nodes`. lme4 uses Laplace."""
    linear = family == "gaussian"
    ours = f"jm.lmer('{formula}', data)" if linear else f"jm.glmer('{formula}', data, '{family}')"
    theirs = f"lmer({formula}, data)" if linear else f"glmer({formula}, data, {family})"
    columns = (
        "{n: pd.Categorical(c) if n in ('g', 'rater') else c.to_numpy(float) for n, c in data.iloc[:, :7].items()}"
    )
    fast = f"glmm.fit(columns, '{formula}', '{family}', satterthwaite={linear}, nagq={nodes}).summary_object().text()"
    peers = (
        Call("lme4", "suppressMessages(library(lme4))", f"summary({theirs})", "R"),
        Call("glmm", f"import glmm; columns = {columns}", fast),
    )
    return Feature(name, _panel, (300, large), f"{ours}.summary()", ["fit", "FILE", formula, "--family", family], peers)


def _marginalized(response: str, family: str, dependence: str, large: int, *peers: Call) -> Feature:
    formula = f"{response} ~ x + time"
    library = f"jm.mrem('{formula}', data, 'g', 'time', '{family}', {{'kind': '{dependence}'}}).summary()"
    options = ["--group", "g", "--time", "time", "--family", family, "--dependence", dependence]
    name = f"mrem, {family}, {dependence}"
    return Feature(name, _panel, (600, large), library, ["fit", "FILE", formula, *options], peers)


def _mediation(name: str, large: int, *peers: Call, **options: str) -> Feature:
    options = {"x": "x", "m": "m", "y": "y", **options}
    words = [word for key, value in options.items() for word in (f"--{key}", value)]
    library = f"jm.mediate(data, **{options}).summary()"
    return Feature(f"mediate, {name}", _paths, (200, large), library, ["mediate", "FILE", *words], peers)


def _screening(method: str, *peers: Call) -> Feature:
    library = f"jm.screen(data, 'Y', method='{method}').summary()"
    return Feature(f"screen, {method}", _experiment, (6, 20), library, ["screen", "FILE", "--method", method], peers)


_ADAPTIVE = "summary(glmer(sick ~ x + time + (1 | g), data, binomial, nAGQ = 25))"
_OMARS = "analyze_omars(data.drop(columns='Y'), data['Y'], quadratic_heredity='strong', interaction_heredity='strong')"
_NUMPYRO = "from benchmarks.mediation import *; run = plain_numpyro(data.rename(columns=ROLES), progress_bar=False)"
_PROCESS = "Process(data, model=4, x='x', m=['m'], y='y', boot=5000, percent=True, suppr_init=True)"

FEATURES = [
    _mixed("lmer, random slopes", "y ~ x + time + (1 + time | g)"),
    _mixed("lmer, crossed", "y ~ x + time + (1 | g) + (1 | rater)"),
    _mixed("glmer, binomial", "sick ~ x + time + (1 | g)", "binomial", large=30_000, nodes=15),
    _mixed("glmer, Poisson, crossed", "count ~ x + time + (1 | g) + (1 | rater)", "poisson", large=10_000),
    _marginalized("sick", "binary", "intercept", 20_000, Call("glmer", "library(lme4)", _ADAPTIVE, "R")),
    _marginalized("grade", "ordinal", "ar1", 10_000),
    _marginalized("choice", "nominal", "intercept", 5_000),
    _screening("two_stage", Call("process-improve", "from process_improve.experiments.omars import *", _OMARS)),
    _screening("forward"),
    _mediation("Bayesian", 200_000, Call("NumPyro", _NUMPYRO, "run(call)")),
    _mediation(
        "bootstrap", 20_000, Call("pyprocessmacro", "from pyprocessmacro import Process", _PROCESS), method="bootstrap"
    ),
    _mediation("logit outcome", 3_000, y="sick", family="logit"),
    _mediation("multilevel", 3_000, group="g"),
    Feature(
        "dsd", _experiment, (6, 40), "jm.dsd(data.shape[1] - 1, fake=2).summary()", ["design", "COUNT", "--fake", "2"]
    ),
    Feature(
        "read_table", _panel, (300, 1_000_000), "jm.read_table(file)", [], (Call("pandas", "", "pd.read_csv(file)"),)
    ),
]
