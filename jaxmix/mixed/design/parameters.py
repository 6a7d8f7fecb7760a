"""Covariances of random effects between the user's units and the conditioned ones."""

from typing import Any

import numpy as np

from jaxmix.data.params import Params, numbers
from jaxmix.errors import ModelError, suggestion
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.lanes import along_diagonal, diagonal, matmul, transpose

_ROUNDING = 1e-8


def read_factor(design: MixedDesign, params: Params) -> Floats:
    """Return a square root, K × K, of the conditioned covariances that `params` state under "sd" and "cov"."""
    by_columns = {frozenset(grouping.name.split(":")): grouping for grouping in design.groupings}
    roots: dict[str, Floats] = {}
    for kind in ("sd", "cov"):
        table = params.get(kind, {})
        if not hasattr(table, "items"):
            raise ModelError(f"params['{kind}'] must be a dict from grouping factor to value, not {table!r}.")
        for name, value in table.items():
            grouping = by_columns.get(frozenset(str(name).split(":")))
            if grouping is None:
                known = [grouping.name for grouping in design.groupings]
                raise ModelError(f"params['{kind}'] has the unknown group '{name}'. {suggestion(name, known)}")
            if grouping.name in roots:
                raise ModelError(f"params state the group '{name}' twice.")
            roots[grouping.name] = _root(grouping, kind, value, f"params['{kind}']['{name}']")
    factor = np.zeros(2 * [design.spans[-1].stop])
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        if grouping.name not in roots:
            raise ModelError(f"params lack the group '{grouping.name}'. State it under 'sd' or 'cov'.")
        factor[span, span] = np.linalg.solve(grouping.to_user, roots[grouping.name])
    return factor


def _root(grouping: Grouping, kind: str, value: Any, where: str) -> Floats:
    width = grouping.width
    if kind == "sd":
        root = np.diag(numbers(value, where, (width,) if width > 1 or np.ndim(value) else (), least=0).reshape(-1))
    else:
        cov = numbers(value, where, (width, width))
        sd = np.sqrt(np.abs(np.diagonal(cov)))
        sd[sd == 0] = 1.0
        correlation = cov / np.outer(sd, sd)
        values, axes = np.linalg.eigh(correlation)
        if values[0] < -_ROUNDING or np.abs(correlation - correlation.T).max() > _ROUNDING:
            raise ModelError(f"{where} must be symmetric and positive semi-definite, as a covariance matrix is.")
        if np.abs(correlation[~grouping.covariance.pattern]).max(initial=0) > _ROUNDING:
            raise ModelError(f"{where} correlates effects that the formula keeps independent.")
        root = sd[:, None] * (axes * np.sqrt(np.maximum(values, 0))) @ axes.T
    for block, span in grouping.covariance.placed:
        own = root[span] @ root[span].T
        if not block.may_rotate and np.abs(block.nearest(own) - own).max() > _ROUNDING * own.max():
            raise ModelError(f"{where} lacks the structure that the formula gives these effects.")
    return root


def user_covariances(design: MixedDesign, factor: Floats) -> list[Floats]:
    """Each grouping's covariance in the user's units, from conditioned square roots of shape (..., K, K)."""
    roots = [
        group.to_user @ factor[..., span, span] for group, span in zip(design.groupings, design.spans, strict=True)
    ]
    return [root @ root.mT for root in roots]


def write_covariances(design: MixedDesign, factor: Floats) -> dict[str, Any]:
    """The inverse of `read_factor`."""
    params: dict[str, Any] = {}
    for grouping, cov in zip(design.groupings, user_covariances(design, factor), strict=True):
        kind, value = ("sd", float(np.sqrt(cov[0, 0]))) if grouping.width == 1 else ("cov", cov.tolist())
        params.setdefault(kind, {})[grouping.name] = value
    return params


def to_user_units(design: MixedDesign) -> Floats:
    """The matrix that takes conditioned effects to the user's, (K, K, 1)."""
    return along_diagonal([grouping.to_user[:, :, None] for grouping in design.groupings])


def deviations_and_correlations(root: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Of covariances with square roots of shape (K, K, ...). A correlation with a constant effect is NaN."""
    xp, covariance = namespace(root), matmul(root, transpose(root))
    deviations = xp.sqrt(diagonal(covariance))
    return deviations, xp.clip(covariance / (deviations[:, None] * deviations), -1, 1)


def name_components(design: MixedDesign, deviations: Floats, correlations: Floats) -> dict[str, Floats]:
    """Name the parameters `sd[g]` for a lone intercept, `sd[x|g]` and `cor[Intercept,x|g]`."""
    components = {}
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        for i, j in grouping.covariance.entries:
            kind, values = ("sd", deviations[span][i]) if i == j else ("cor", correlations[span, span][i, j])
            components[f"{kind}[{grouping.label(i, j)}]"] = values
    return components


def named_components(design: MixedDesign, factor: Floats) -> dict[str, Floats]:
    """The standard deviations and correlations by name, from conditioned square roots of shape (..., K, K)."""
    root = np.moveaxis(to_user_units(design)[..., 0] @ factor, (-2, -1), (0, 1))
    with np.errstate(invalid="ignore", divide="ignore"):
        return name_components(design, *deviations_and_correlations(root))
