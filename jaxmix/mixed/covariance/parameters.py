"""Covariances of random effects between the user's units and the conditioned ones."""

from typing import Any

import numpy as np

from jaxmix.data.params import Params, numbers
from jaxmix.errors import ModelError, suggestion
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.numerics.arrays import Floats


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
        return np.diag(numbers(value, where, (width,) if width > 1 or np.ndim(value) else (), least=0).reshape(-1))
    cov = numbers(value, where, (width, width))
    sd = np.sqrt(np.abs(np.diagonal(cov)))
    sd[sd == 0] = 1.0
    correlation = cov / np.outer(sd, sd)
    values, axes = np.linalg.eigh(correlation)
    if values[0] < -1e-8 or np.abs(correlation - correlation.T).max() > 1e-8:
        raise ModelError(f"{where} must be symmetric and positive semi-definite, as a covariance matrix is.")
    block = np.repeat(np.arange(len(grouping.blocks)), grouping.blocks)
    if np.abs(correlation[block[:, None] != block]).max(initial=0) > 1e-8:
        raise ModelError(f"{where} correlates effects that the formula keeps independent.")
    return sd[:, None] * (axes * np.sqrt(np.maximum(values, 0))) @ axes.T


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


def named_components(design: MixedDesign, factor: Floats) -> dict[str, Floats]:
    """Standard deviations and correlations, named `sd[g]` for a lone intercept, `sd[x|g]` and `cor[Intercept,x|g]`."""
    components = {}
    for grouping, cov in zip(design.groupings, user_covariances(design, factor), strict=True):
        effects, sd = grouping.effects, np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
        for i, effect in enumerate(effects):
            components[f"sd[{grouping.name}]" if effects == ("Intercept",) else f"sd[{effect}|{grouping.name}]"] = sd[
                ..., i
            ]
        block = np.repeat(np.arange(len(grouping.blocks)), grouping.blocks)
        for i, j in zip(*np.nonzero(np.triu(block[:, None] == block, 1)), strict=True):
            with np.errstate(invalid="ignore", divide="ignore"):
                correlation = np.clip(cov[..., i, j] / (sd[..., i] * sd[..., j]), -1, 1)
            components[f"cor[{effects[i]},{effects[j]}|{grouping.name}]"] = correlation
    return components
