"""Simulated data, and lavaan's models of them. Run as a script, this stores lavaan's answers in lavaan.json."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

ANSWERS = Path(__file__).with_suffix(".json")

_SIMPLE = "m ~ a*x + c; y ~ d*x + b*m + c; indirect := a*b; direct := d; total := a*b + d"
_PARALLEL = (
    "m ~ a*x; m2 ~ e*x; m ~~ m2; y ~ d*x + b*m + f*m2; indirect := a*b + e*f; direct := d; contrast := a*b - e*f"
)
_BETWEEN = "level: 2\n m ~ a*x; y ~ d*x + b*m; indirect := a*b; direct := d; total := a*b + d"
_FIML = "missing='fiml', fixed.x=FALSE"
# With the exposure held fixed, lavaan 0.6 stops 1e-6 short of the maximum, and its errors are off by 0.2%.
_LEVELS = "cluster='g', fixed.x=FALSE"

# The data, lavaan's model and options, and ours.
CASES = {
    "missing": ("gaps", _SIMPLE, _FIML, {"covariates": "c", "missing": "fiml"}),
    "missing_parallel": ("gaps", _PARALLEL, _FIML, {"m": ["m", "m2"], "missing": "fiml"}),
    "missing_clusters": (
        "gaps",
        _SIMPLE,
        f"{_FIML}, cluster='g'",
        {"covariates": "c", "missing": "fiml", "cluster": "g"},
    ),
    "clusters": ("schools", _SIMPLE, "cluster='g'", {"covariates": "c", "cluster": "g"}),
    "2-1-1": ("schools", f"level: 1\n y ~ m\n {_BETWEEN}", _LEVELS, {"group": "g"}),
    "2-1-1 missing": (
        "school_gaps",
        f"level: 1\n y ~ m\n {_BETWEEN}",
        f"cluster='g', {_FIML}",
        {"group": "g", "missing": "fiml"},
    ),
    "2-2-1": ("teachers", f"level: 1\n y ~~ y\n {_BETWEEN}", _LEVELS, {"group": "g"}),
}


def schools():
    """An exposure between 60 groups of 2 to 9, whose mediator acts more strongly between them than within."""
    rng = np.random.default_rng(5)
    g = np.repeat(np.arange(60), rng.integers(2, 10, 60))
    (x, u, v), (c, e, f, h) = rng.normal(size=(3, 60))[:, g], rng.normal(size=(4, len(g)))
    between = 0.5 * x + 0.8 * u
    y = 10 + 0.2 * x + 0.7 * between + 0.6 * v + 0.2 * e + 0.3 * c + f
    return pd.DataFrame({"g": g, "x": x, "c": 3 * c, "m": 5 + between + e, "m2": 0.3 * x + 0.5 * e + h, "y": y})


def teachers():
    data = schools()
    return data.assign(m=data.groupby("g")["m"].transform("first"))


def gaps():
    """The exposure and the covariate lack values by chance, and the mediators more often where the outcome is high."""
    data, chance = schools(), np.random.default_rng(6).random((5, len(schools())))
    rates = {"x": 0.15, "c": 0.1, "m": 0.3 * (data.y > 10), "m2": 0.2 * (data.y > 10), "y": 0.1}
    return data.assign(**{name: data[name].mask(own < rates[name]) for name, own in zip(rates, chance, strict=True)})


def school_gaps():
    """lavaan does not converge where a row has neither response."""
    return gaps().assign(x=schools().x, c=schools().c).dropna(subset=["m", "y"], how="all")


DATA = {"school_gaps": school_gaps, "schools": schools, "teachers": teachers, "gaps": gaps}

_SCRIPT = """
suppressMessages(library(lavaan))
fit <- sem("{model}", read.csv("{path}"), {options})
table <- parameterEstimates(fit)
scaled <- standardizedSolution(fit)
cat(jsonlite::toJSON(list(
  version = as.character(packageVersion("lavaan")),
  loglik = as.numeric(logLik(fit)),
  r2 = as.list(unlist(lavInspect(fit, "r2"))),
  effects = table[table$op == ":=", c("lhs", "est", "se")],
  standardized = scaled$est.std[scaled$op == ":="],
  paths = table[table$op == "~", c("lhs", "rhs", "est", "se")]
), digits = 9, auto_unbox = TRUE, dataframe = "values"))
"""

if __name__ == "__main__":
    answers = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (data, model, options, _) in CASES.items():
            DATA[data]().to_csv(path := Path(folder) / "data.csv", index=False)
            (script := Path(folder) / "fit.R").write_text(_SCRIPT.format(model=model, path=path, options=options))
            answers[name] = json.loads(subprocess.run(["Rscript", script], stdout=subprocess.PIPE, check=True).stdout)
    lines = [f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items()]
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
