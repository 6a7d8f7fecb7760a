"""Marginal probabilities with their intervals. They depend on the marginal regression alone."""

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError
from jaxmix.inference.means import expit
from jaxmix.inference.prediction import COLUMNS, rows_to_predict, through_link
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.numerics.arrays import Floats


def probabilities(parameters: Parameters, estimates: Floats, frame: pd.DataFrame) -> Floats:
    """P(y = k), of shape (rows, categories)."""
    x, offset = _rows(parameters, frame)
    return _from_logits(parameters, parameters.marginal.logits(estimates, x) + offset[:, None])[0]


def probabilities_and_gradient(parameters: Parameters, estimates: Floats, frame: pd.DataFrame) -> tuple[Floats, Floats]:
    """P(y = k), and its gradient in the coefficients and cut-points, of shape (rows, categories, parameters)."""
    return probabilities_at(parameters, estimates, *_rows(parameters, frame))


def probabilities_at(parameters: Parameters, estimates: Floats, x: Floats, offset: Floats) -> tuple[Floats, Floats]:
    """The same for rows of X."""
    p, slopes = _from_logits(parameters, parameters.marginal.logits(estimates, x) + offset[:, None])
    return p, parameters.marginal.gradient(slopes, x)


def crossing(parameters: Parameters, estimates: Floats, frame: pd.DataFrame) -> str | None:
    """A sentence on the rows whose cumulative logits are out of order, if there are any."""
    count = np.isnan(probabilities(parameters, estimates, frame)[:, 0]).sum() if parameters.marginal.is_partial else 0
    if not count:
        return None
    return (
        f"The cumulative logits cross in {count:,} of {len(frame):,} rows, where a category would have a negative "
        "probability, so those rows have no prediction. Make fewer terms nonproportional, or merge categories."
    )


def refuse_crossing(parameters: Parameters, theta: Floats, frame: pd.DataFrame) -> None:
    if reason := crossing(parameters, parameters.natural(theta), frame):
        raise ModelError(f"These parameters cannot be simulated from. {reason}")


def _rows(parameters: Parameters, frame: pd.DataFrame) -> tuple[Floats, Floats]:
    return parameters.terms.regressions["mean"].raw(frame), parameters.terms.offset(frame)


def _from_logits(parameters: Parameters, logits: Floats) -> tuple[Floats, Floats]:
    """The probabilities, and their derivatives in the logits, of shape (rows, categories, categories − 1)."""
    size = logits.shape[1]
    if parameters.structure.family == "ordinal":
        # Where the logits of nonproportional terms cross, the model gives no distribution.
        below = np.where((np.diff(logits, axis=1) < 0).any(axis=1, keepdims=True), np.nan, special.expit(logits))
        slopes = (np.eye(size + 1, size) - np.eye(size + 1, size, -1)) * (below * (1 - below))[:, None]
        return np.diff(below, axis=1, prepend=0.0, append=1.0), slopes
    position = np.eye(size + 1, size, -1 if parameters.structure.family == "binary" else 0)
    p = special.softmax(logits @ position.T, axis=1)
    return p, p[..., None] * (position - (p @ position)[:, None])


def intervals(p: Floats, gradient: Floats, uncertainty: Uncertainty, level: float) -> Floats:
    """Estimate, se, lower and upper on a last axis. The interval is symmetric on the logit scale."""
    rows, inside = gradient.reshape(p.size, -1), np.clip(p, 1e-300, 1 - 1e-16)
    se, df = uncertainty.se(rows).reshape(p.shape), uncertainty.df(rows)
    # A probability of exactly 0 or 1 has no error, and so no degrees of freedom.
    df = None if df is None else np.where(se > 0, df.reshape(p.shape), np.inf)
    table = through_link(special.logit(inside), se / (inside * (1 - inside)), level, expit, df)
    table[..., 0], table[..., 1] = p, se
    return table


def predict(
    parameters: Parameters,
    estimates: Floats,
    uncertainty: Uncertainty | None,
    newdata: Data,
    response: str,
    level: float,
) -> pd.Series | pd.DataFrame:
    """Label the probabilities, with intervals if there is an `uncertainty`."""
    index, rows = rows_to_predict(newdata, parameters.terms.formula.predictor_columns)
    labels = list(parameters.categories.labels)
    values = np.full((len(index), len(labels), 1 if uncertainty is None else len(COLUMNS)), np.nan)
    if rows is not None:
        if uncertainty is None:
            values[rows.kept, :, 0] = probabilities(parameters, estimates, rows.frame)
        else:
            values[rows.kept] = intervals(
                *probabilities_and_gradient(parameters, estimates, rows.frame), uncertainty, level
            )
    if uncertainty is None:
        if parameters.structure.family == "binary":
            return pd.Series(values[:, 1, 0], index=index, name="probability")
        return pd.DataFrame(values[..., 0], index=index, columns=pd.Index(labels, name=response))
    if parameters.structure.family == "binary":
        return pd.DataFrame(values[:, 1], index=index, columns=COLUMNS)
    index = pd.MultiIndex.from_product([index.to_flat_index(), labels], names=["row", "category"])
    return pd.DataFrame(values.reshape(len(index), -1), index=index, columns=COLUMNS)
