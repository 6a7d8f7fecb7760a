"""Comparing fits by GEE, which have a quasi-likelihood alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import ConvergenceWarning, warn
from jaxmix.results.alignment import pair_data
from jaxmix.results.comparison import Comparison


def compare_by_qic(fits: Sequence[Any], names: Sequence[str] | None) -> Comparison:
    """QIC, and its penalty CIC. The fits must be of one family, and to the same rows."""
    for fit in fits[1:]:
        pair_data(fits[0], fit)
    notes = [
        "GEE has no likelihood, so there is no AIC or BIC. Choose terms by QIC, and among working correlations for the "
        "same terms by CIC."
    ]
    scale = 1.0 if fits[0].model.family == "binary" else min(fit.scale for fit in fits)
    if scale != 1:
        notes.append(
            f"The quasi-likelihoods are divided by the least scale, {scale:.4g}, so that neither the response's unit "
            "nor overdispersion favours more terms. A fit's own qic, like geepack's, leaves them undivided."
        )
    for fit in (fit for fit in fits if not fit.converged):
        notes.append(f"'{fit.label}' did not converge, so its QIC may be wrong.")
        warn(notes[-1], ConvergenceWarning)
    quasi, cic = np.array([(fit.quasi_loglik / scale, fit.cic) for fit in fits]).T
    qic = 2 * (cic - quasi)
    columns = {"parameters": [fit.npar for fit in fits], "quasi_loglik": quasi, "QIC": qic, "CIC": cic}
    table = Comparison(
        {**columns, "delta_QIC": qic - np.fmin.reduce(qic), "singular": [fit.singular for fit in fits]},
        index=pd.Index([fit.label for fit in fits] if names is None else names, name="model"),
    )
    table.attrs["notes"] = notes
    return table
