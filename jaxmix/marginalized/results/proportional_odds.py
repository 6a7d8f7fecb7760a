"""The likelihood-ratio test that a term has one odds ratio at all the cut-points."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.errors import DataError, ModelError, SizeLimitError, listed, silenced
from jaxmix.inference.likelihood_ratio import chi_square, likelihood_ratio
from jaxmix.marginalized.fitting.refine import fit_datasets
from jaxmix.marginalized.results.prediction import crossing
from jaxmix.results.comparison import lrt
from jaxmix.results.noted import NotedTable


def proportional_odds_test(fit: Any) -> NotedTable:
    """See `MREMFit.proportional_odds_test`."""
    marginal = fit.model.parameters.marginal
    if len(marginal.cutpoints) < 2:
        raise ModelError("The test of proportional odds needs an ordinal response with three or more categories.")
    term_of = np.array(fit.model.terms.regressions["mean"].term_of)
    free, tested = (
        list(dict.fromkeys(term_of[own].tolist())) for own in (marginal.nonproportional, ~marginal.is_split)
    )
    if not tested:
        raise ModelError("The model has no term with proportional odds, so there is nothing to test.")
    rows, notes = (
        {},
        ["Each row frees a term to have a coefficient at each cut-point. A small p speaks against proportional odds."],
    )
    limits: list[str] = []
    for name, terms in ({term: [term] for term in tested} | ({"all": tested} if len(tested) > 1 else {})).items():
        df = int(np.isin(term_of, terms).sum()) * (len(marginal.cutpoints) - 1)
        try:
            statistic, p, is_limit = _test(fit, f"~ {' + '.join([*free, *terms])}", df)
            rows[name] = df, statistic, p
            limits += [name] * is_limit
        except (DataError, ModelError, SizeLimitError) as error:
            rows[name] = df, np.nan, np.nan
            notes.append(f"No test of '{name}'. {error}")
    if limits:
        notes.append(
            f"For {listed(limits)} some level has no response beyond a cut-point, so a coefficient is infinite. The "
            "test takes the limit of the likelihood, and its chi-square is rough."
        )
    table = NotedTable(list(rows.values()), pd.Index(list(rows), name="term"), ["df", "statistic", "p"])
    table.attrs["notes"] = notes
    return table


def _test(fit: Any, terms: str, df: int) -> tuple[float, float, bool]:
    """The statistic, its p-value, and whether the larger model has its maximum at infinity."""
    if not fit.converged:
        raise ModelError("The fit did not converge.")
    with silenced():
        model = fit.model.rebuilt(nonproportional=terms)
        try:
            larger = model.fit(fit.response)
        except DataError:
            statistic = float(likelihood_ratio(fit.loglik, _supremum(model, fit.response)))
            return statistic, float(chi_square(df).p(statistic)), True
    if not larger.converged:
        raise ModelError("The larger model did not converge.")
    test = lrt(fit, larger)
    return test.statistic, test.p, False


def _supremum(model: Any, response: NDArray[Any]) -> float:
    """The limit of the log-likelihood of separated data."""
    parameters = model.parameters
    steps = model.panel.by_step(parameters.categories.code(response))
    found = fit_datasets(model.integrator, model.terms.columns, steps[None])
    if not np.isfinite(found.loglik[0]) or crossing(parameters, parameters.natural(found.theta[0]), model.rows.frame):
        raise ModelError("Some level has no response in a middle category, or too few. Merge categories.")
    return float(found.loglik[0])
