"""Separation in the marginal regression of each family."""

import numpy as np
import pandas as pd

from jaxmix.data.separation import is_separated, refuse_separation, signed_rows
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.numerics.arrays import Floats, Ints


def refuse_separated(parameters: Parameters, codes: Ints, frame: pd.DataFrame) -> None:
    """Name the terms along which every response, of those in `codes` by step, can only become more likely."""
    signed, labels, rows = _signed(parameters, parameters.terms.columns.by_slot["mean"][0], codes)
    refuse_separation(signed, labels, parameters.categories.response, frame.iloc[rows])


def separates(parameters: Parameters, x: Floats, codes: Ints) -> bool:
    """Whether the conditioned columns `x` of a batch's dataset leave its likelihood without a maximum."""
    return is_separated(_signed(parameters, x, codes)[0])


def _signed(parameters: Parameters, x: Floats, codes: Ints) -> tuple[Floats, list[str], Ints]:
    x, y = x[codes >= 0], codes[codes >= 0]
    regression, last = parameters.terms.regressions["mean"], len(parameters.categories) - 1
    # The culprits are named among the user's own columns, not the orthogonal ones.
    x, labels = np.linalg.solve(regression.transform.T, x.T).T, list(regression.term_of)
    rows = parameters.terms.panel.row[codes >= 0]
    if parameters.structure.family == "binary":
        signed, rows = signed_rows(x, y, 1 - y), np.abs(signed_rows(rows, y, 1 - y))
    elif parameters.structure.family == "ordinal":
        # The logit above a response may rise, and the one below it may fall.
        marginal = parameters.marginal
        above, below = (
            marginal.gradient(np.eye(last)[k[kept], None], x[kept])[:, 0] for k, kept in [(y, y < last), (y - 1, y > 0)]
        )
        signed, labels = np.roll(np.concatenate([above, -below]), last, axis=1), ["Intercept"] * last + marginal.terms
        rows = np.concatenate([rows[y < last], rows[y > 0]])
    else:
        # A response's logit may rise against that of each other category.
        logit = np.eye(last + 1, last)
        differences = [
            (logit[y] - logit[(y + shift) % (last + 1)])[:, :, None] * x[:, None] for shift in range(1, last + 1)
        ]
        signed, labels = np.concatenate(differences).reshape(len(x) * last, -1), labels * last
        rows = np.tile(rows, last)
    return signed, labels, rows
