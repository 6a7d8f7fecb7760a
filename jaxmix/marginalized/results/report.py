"""The summary of a marginalized fit."""

from typing import Any

import numpy as np

from jaxmix.marginalized.results import notes
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import Summary


def summary(fit: Any, df: str | None, robust: bool, other_errors: Floats, rule: str) -> Summary:
    """`other_errors` are the plain ones of the kind that the tests do not use. `rule` names that of the integration."""
    model, count = fit.model, len(fit.coef)
    facts = {
        "Formula": model.formula.text,
        **model.parameters.categories.convention,
        "Dependence": notes.long_name(model.parameters, model.dependence),
        "Rows": model.layout,
        "Log-likelihood": fit.loglik,
        "AIC": fit.aic,
        "BIC": f"{fit.bic:.7g} ({fit.npar} parameters, n = {fit.sample_size:,} rows)",
    }
    if model.parameters.structure.has_effects:
        facts["Integration"] = f"{rule}, error of the log-likelihood about {fit.integration_error:.1g}"
    table = fit.table(df, robust=robust, all_parameters=True)
    tested = table.pop("se")
    table.insert(1, "se", other_errors if robust else tested)
    table.insert(2, "robust_se", tested if robust else other_errors)
    cuts = count + len(model.parameters.labels.get("cutpoints", []))
    others = table.drop(columns=["df", "statistic", "p"], errors="ignore")
    ratios = fit.ratios(df=df, robust=robust).drop(columns="p").rename_axis(columns=None)
    tables = {
        f"Marginal coefficients (tests use {'robust_se' if robust else 'se'})": table.iloc[:count],
        "Odds ratios": ratios[np.array(model.parameters.marginal.terms) != "Intercept"],
        "Cut-points": others.iloc[count:cuts].set_axis(model.parameters.labels.get("cutpoints", [])),
        "Dependence": others.iloc[cuts:],
    }
    shown = {name: each for name, each in tables.items() if len(each)}
    return Summary.of(f"Marginalized model, {model.family} response", facts, shown, fit.notes)
