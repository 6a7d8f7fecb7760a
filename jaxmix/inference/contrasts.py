"""Linear contrasts of the coefficients, as users write them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, suggestion
from jaxmix.inference import simultaneous
from jaxmix.inference.alternatives import Alternative
from jaxmix.inference.means import Linearized
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.numerics.arrays import Floats, Ints


def each_contrast(
    uncertainty: Uncertainty,
    labels: list[Any],
    rows: Floats,
    value: Any,
    claim: Alternative,
    adjust: str | None,
    level: float,
) -> pd.DataFrame:
    """Estimate and test each contrast minus its `value`."""
    method = simultaneous.read_method(adjust, claim)
    found = Linearized(rows @ uncertainty.coef - _values(value, len(rows)), rows, rows[:, :0])

    def vcov(own: Ints) -> Floats:
        return Linearized(*(part[own] for part in found)).vcov(uncertainty)

    table = pd.DataFrame(simultaneous.family_tests(*found.errors(uncertainty), vcov, claim, method, level), labels)
    df, adjusted = ["df"] * (not uncertainty.is_asymptotic), ["p_adjusted"] * (adjust is not None)
    return table[["estimate", "se", *df, "statistic", "p", "lower", "upper", *adjusted]]


def independent_rows(rows: Floats, value: Any = 0.0) -> tuple[Floats, Floats]:
    """The hypothesis that the contrasts equal `value`, without those that follow from the others."""
    length, values = np.linalg.norm(rows, axis=1), _values(value, len(rows))
    unit, scaled = rows / length[:, None], values / length
    axes, sizes, _ = np.linalg.svd(unit, full_matrices=False)
    axes = axes[:, sizes > 1e-10 * sizes[0]]
    if np.abs(scaled - axes @ (axes.T @ scaled)).max() > 1e-8 * np.abs(scaled).max():
        raise ModelError("The hypothesis contradicts itself: some contrasts follow from others, but not their values.")
    return (axes.T @ unit, axes.T @ scaled) if axes.shape[1] < len(rows) else (rows, values)


def read_contrasts(
    names: Sequence[str], weights: Any, aliased: Collection[str] = (), noun: str = "coefficient"
) -> tuple[list[Any], Floats]:
    """Return labels and rows of weights from a name, a dict from `names` to weights or a row of numbers, or from
    several of them in a list, a dict by label or a DataFrame."""
    if isinstance(weights, pd.DataFrame):
        labelled: list[tuple[Any, Any]] = list(weights.iterrows())
    elif _is_single(weights):
        labelled = [(None, weights)]
    else:
        labelled = list(weights.items()) if isinstance(weights, Mapping) else [(None, row) for row in weights]
    rows = [_row(names, aliased, noun, row) for _, row in labelled]
    pairs = zip(labelled, rows, strict=True)
    return [_label(names, row) if label is None else label for (label, _), row in pairs], np.array(rows)


def _is_single(weights: Any) -> bool:
    if isinstance(weights, str) or not np.iterable(weights):
        return True
    entries = weights.values() if isinstance(weights, Mapping) else weights
    return not any(np.iterable(entry) for entry in entries)


def _row(names: Sequence[str], aliased: Collection[str], noun: str, weights: Any) -> Floats:
    if isinstance(weights, str):
        weights = {weights: 1.0}
    if isinstance(weights, Mapping | pd.Series):
        weights = dict(weights)
        for name in weights:
            if name in aliased:
                raise ModelError(f"'{name}' was dropped as aliased with earlier columns, so it has no estimate.")
            if name not in names:
                raise ModelError(f"The model has no {noun} '{name}'. {suggestion(name, names)}")
        weights = [weights.get(name, 0.0) for name in names]
    row = _finite(weights, "The weights of a contrast")
    if row.shape != (len(names),):
        raise ModelError(f"A contrast needs a weight for each of the {len(names)} {noun}s, or a dict by name.")
    if not row.any():
        raise ModelError("A contrast needs at least one weight that is not zero.")
    return row


def _label(names: Sequence[str], row: Floats) -> str:
    parts = [
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):.4g} '}{name}"
        for name, weight in sorted(zip(names, row, strict=True), key=lambda pair: bool(pair[1] < 0))
        if weight
    ]
    return " ".join(parts).removeprefix("+ ")


def _values(value: Any, count: int) -> Floats:
    values = _finite(value, "value")
    if values.shape not in [(), (count,)]:
        raise ModelError(f"value must be one number, or one for each of the {count} contrasts.")
    return np.broadcast_to(values, count)


def _finite(values: Any, what: str) -> Floats:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all():
        raise ModelError(f"{what} must be finite numbers, not {values!r}.")
    return array
