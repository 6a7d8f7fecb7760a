"""Covariances of random effects between the user's units and the conditioned ones."""

from collections.abc import Sized
from typing import Any

import numpy as np

from jaxmix.data.params import Params, numbers
from jaxmix.errors import ModelError, suggestion
from jaxmix.mixed.covariance.correlated import Correlated
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.lanes import along_diagonal, diagonal, matmul, transpose

_ROUNDING = 1e-8
_OFF_STRUCTURE = 1e-6


def read_factor(design: MixedDesign, params: Params, prefix: str = "") -> Floats:
    """Return a square root, K × K, of the conditioned covariances that `params` state under "sd", "cor" and "cov".

    Those keys begin with the `prefix`.
    """
    by_columns = {frozenset(grouping.name.split(":")): grouping for grouping in design.groupings}
    stated: dict[str, dict[str, Any]] = {grouping.name: {} for grouping in design.groupings}
    for kind in ("sd", "cov", "cor"):
        table = params.get(prefix + kind, {})
        if not hasattr(table, "items"):
            raise ModelError(f"params['{prefix}{kind}'] must be a dict from grouping factor to value, not {table!r}.")
        for name, value in table.items():
            grouping = by_columns.get(frozenset(str(name).split(":")))
            if grouping is None:
                raise ModelError(f"params['{prefix}{kind}'] has the unknown group '{name}'. {suggestion(name, stated)}")
            if (own := stated[grouping.name]) and (kind != "cor" or list(own) != ["sd"]):
                raise ModelError(f"params state the group '{name}' twice. Give its 'cov', or its 'sd' with any 'cor'.")
            own[kind] = value
    factor = np.zeros(design.covariance.pattern.shape)
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        if not (own := stated[grouping.name]).keys() - {"cor"}:
            raise ModelError(f"params lack the group '{grouping.name}'. State it under '{prefix}sd' or '{prefix}cov'.")
        where = {kind: f"params['{prefix}{kind}']['{grouping.name}']" for kind in own}
        if "cov" in own:
            cov = numbers(own["cov"], where["cov"], (grouping.width, grouping.width))
        else:
            deviations = _deviations(grouping, own["sd"], where["sd"])
            correlations = _correlations(grouping, own["cor"], where["cor"]) if "cor" in own else np.eye(grouping.width)
            cov = np.outer(deviations, deviations) * correlations
        factor[span, span] = np.linalg.solve(grouping.to_user, _root(grouping, cov, " with ".join(where.values())))
    return factor


def _deviations(grouping: Grouping, value: Any, where: str) -> Floats:
    """One standard deviation for each effect, or for each that the formula leaves free."""
    is_free = [(i, i) in grouping.covariance.entries for i in range(grouping.width)]
    if (length := len(value) if isinstance(value, Sized) and getattr(value, "ndim", True) else None) == grouping.width:
        return numbers(value, where, (grouping.width,), least=0)
    shape = (sum(is_free),) if sum(is_free) > 1 or length is not None else ()
    return numbers(value, where, shape, least=0).reshape(-1)[np.cumsum(is_free) - 1]


def _correlations(grouping: Grouping, value: Any, where: str) -> Floats:
    """The matrix from one number for each correlation that a fit reports, in that order."""
    pairs = [(i, j) for i, j in grouping.covariance.entries if i != j]
    if not pairs:
        raise ModelError(f"{where} correlates effects that the formula keeps independent.")
    shape, matrix = (len(pairs),) if len(pairs) > 1 or isinstance(value, list | tuple) else (), np.eye(grouping.width)
    for (i, j), rho in zip(pairs, numbers(value, where, shape).reshape(-1), strict=True):
        matrix[i, j] = matrix[j, i] = rho
        for block, span in grouping.covariance.placed:
            if isinstance(block, Correlated) and span.start <= i < span.stop:
                matrix[span, span] = block.correlations(rho[None])[..., 0]
    return matrix


def _root(grouping: Grouping, cov: Floats, where: str) -> Floats:
    sd = np.sqrt(np.abs(np.diagonal(cov)))
    correlation = cov / np.outer(*2 * [np.where(sd == 0, 1.0, sd)])
    values, axes = np.linalg.eigh(correlation)
    if values[0] < -_ROUNDING or np.abs(correlation - correlation.T).max() > _ROUNDING:
        raise ModelError(f"{where} must be symmetric and positive semi-definite, as a covariance matrix is.")
    if np.abs(correlation[~grouping.covariance.pattern]).max(initial=0) > _ROUNDING:
        raise ModelError(f"{where} correlates effects that the formula keeps independent.")
    for block, span in grouping.covariance.placed:
        own = cov[span, span]
        if not block.may_rotate and np.abs(block.nearest(own) - own).max() > _OFF_STRUCTURE * own.max():
            raise ModelError(f"{where} lacks the structure that the formula gives these effects.")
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
