"""Marginal probabilities with their intervals. They depend on the marginal regression alone."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.frames import Data, as_frame, complete_rows, select
from jaxmix.inference.wald import check_level
from jaxmix.numerics.arrays import Floats

if TYPE_CHECKING:
    from jaxmix.marginalized.model import MREM

_COLUMNS = ["estimate", "se", "lower", "upper"]


def probabilities(model: "MREM", estimates: Floats, frame: pd.DataFrame) -> Floats:
    """P(y = k), of shape (rows, categories)."""
    return _from_logits(model, _logits(model, estimates, frame)[0])[0]


def probabilities_and_gradient(model: "MREM", estimates: Floats, frame: pd.DataFrame) -> tuple[Floats, Floats]:
    """P(y = k), and its gradient in the coefficients and cut-points, of shape (rows, categories, parameters)."""
    logits, x = _logits(model, estimates, frame)
    p, slopes = _from_logits(model, logits)
    if model.family == "ordinal":
        return p, np.concatenate([slopes.sum(axis=-1, keepdims=True) * x[:, None], slopes], axis=-1)
    return p, (slopes[..., None] * x[:, None, None]).reshape(*p.shape, -1)


def _logits(model: "MREM", estimates: Floats, frame: pd.DataFrame) -> tuple[Floats, Floats]:
    groups = model.parameters.groups(estimates)
    x = model.terms.regressions["mean"].raw(frame)[:, int(model.family == "ordinal") :]
    coef = groups["coef"].reshape(model.parameters.structure.axes, x.shape[1])
    return x @ coef.T + groups.get("cutpoints", 0.0) + model.terms.offset(frame)[:, None], x


def _from_logits(model: "MREM", logits: Floats) -> tuple[Floats, Floats]:
    """The probabilities, and their derivatives in the logits, of shape (rows, categories, categories − 1)."""
    size = logits.shape[1]
    if model.family == "ordinal":
        below = special.expit(logits)
        slopes = (np.eye(size + 1, size) - np.eye(size + 1, size, -1)) * (below * (1 - below))[:, None]
        return np.diff(below, axis=1, prepend=0.0, append=1.0), slopes
    position = np.eye(size + 1, size, -1 if model.family == "binary" else 0)
    p = special.softmax(logits @ position.T, axis=1)
    return p, p[..., None] * (position - (p @ position)[:, None])


def intervals(p: Floats, gradient: Floats, covariance: Floats, level: float) -> Floats:
    """Estimate, se, lower and upper on a last axis. The interval is symmetric on the logit scale."""
    check_level(level)
    size = gradient.shape[-1]
    se = np.sqrt(np.maximum(((gradient @ covariance[:size, :size]) * gradient).sum(axis=-1), 0.0))
    inside = np.clip(p, 1e-300, 1 - 1e-16)
    logit, reach = special.logit(inside), special.ndtri((1 + level) / 2) * se / (inside * (1 - inside))
    return np.stack([p, se, special.expit(logit - reach), special.expit(logit + reach)], axis=-1)


def predict(
    model: "MREM", estimates: Floats, covariance: Floats | None, newdata: Data | None, level: float
) -> pd.Series | pd.DataFrame:
    """Label the probabilities, with intervals if there is a `covariance`."""
    whole = model.rows.frame if newdata is None else as_frame(newdata)
    names, labels = model.formula.predictor_columns, list(model.parameters.categories.labels)
    values = np.full((len(whole), len(labels), 1 if covariance is None else len(_COLUMNS)), np.nan)
    select(whole, names)
    if whole[list(names)].notna().all(axis=1).any():
        rows = complete_rows(whole, names)
        if covariance is None:
            values[rows.kept, :, 0] = probabilities(model, estimates, rows.frame)
        else:
            values[rows.kept] = intervals(*probabilities_and_gradient(model, estimates, rows.frame), covariance, level)
    if covariance is None:
        if model.family == "binary":
            return pd.Series(values[:, 1, 0], index=whole.index, name="probability")
        return pd.DataFrame(values[..., 0], index=whole.index, columns=pd.Index(labels, name=model.response_name))
    if model.family == "binary":
        return pd.DataFrame(values[:, 1], index=whole.index, columns=_COLUMNS)
    index = pd.MultiIndex.from_product([whole.index.to_flat_index(), labels], names=["row", "category"])
    return pd.DataFrame(values.reshape(len(index), -1), index=index, columns=_COLUMNS)
