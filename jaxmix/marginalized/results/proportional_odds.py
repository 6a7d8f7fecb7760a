"""The likelihood-ratio test that a term has one odds ratio at all the cut-points."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import DataError, ModelError, SizeLimitError, silenced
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
    for name, terms in ({term: [term] for term in tested} | ({"all": tested} if len(tested) > 1 else {})).items():
        df = int(np.isin(term_of, terms).sum()) * (len(marginal.cutpoints) - 1)
        try:
            rows[name] = df, *_statistic_and_p(fit, " + ".join([*free, *terms]))
        except (DataError, ModelError, SizeLimitError) as error:
            rows[name] = df, np.nan, np.nan
            notes.append(f"No test of '{name}'. {error}")
    table = NotedTable(list(rows.values()), pd.Index(list(rows), name="term"), ["df", "statistic", "p"])
    table.attrs["notes"] = notes
    return table


def _statistic_and_p(fit: Any, terms: str) -> tuple[float, float]:
    with silenced():
        larger = fit.update(nonproportional=f"~ {terms}")
    if not (fit.converged and larger.converged):
        raise ModelError("One of the two fits did not converge.")
    test = lrt(fit, larger)
    return test.statistic, test.p
