"""The law of the random effects at each link, from the predictors of the dependence.

Links are few, so their derivatives come from a complex step in each parameter. Arrays have those first, then the links.
"""

from typing import Any

import numpy as np

from jaxmix.marginalized.integration.formulas import lattice_step
from jaxmix.marginalized.integration.structure import Structure
from jaxmix.marginalized.tabulated.layout import Layout
from jaxmix.numerics.arrays import Floats

_NEAR_ZERO = 1e-10


def describe_effects(structure: Structure, predictors: dict[str, Any], gap: Floats, layout: Layout) -> dict[str, Any]:
    """What the structure's emission and filter read. A nominal response has an `sd` for each logit."""
    values = {name: predictors[name][..., 0] for name in ["transition"] if name in predictors}
    if structure.kind == "cholesky":
        return _autoregression(predictors["garp"], np.exp(predictors["log_innovation_variance"][..., 0]), layout)
    if "log_sd" in predictors:
        values["sd"] = np.exp(predictors["log_sd"][..., 0])
    if "factor" in predictors:
        factor = np.zeros((*values["sd"].shape, structure.axes, structure.axes), complex)
        factor[..., *np.tril_indices(structure.axes)] = predictors["factor"] * values["sd"][..., None]
        values = {"factor": factor, "sd": np.sqrt(np.sum(factor**2, axis=-1) + 1e-300)}
    if "rho" in predictors:
        values |= _correlation(structure.rho(np.sin(predictors["rho"][..., 0])), gap)
    return values


def _correlation(rho: Any, gap: Any) -> dict[str, Any]:
    """The logarithm of the size of ρ^gap, and its sign. Zero has no logarithm, and the shift keeps the derivative."""
    rho = np.where(np.abs(rho.real) < _NEAR_ZERO, rho + 2 * _NEAR_ZERO, rho)
    sign = np.where(rho.real < 0, -1.0, 1.0)
    return {"log_size": gap * np.log(sign * rho), "sign": np.where(gap % 2 == 1, sign, 1.0)}


def _autoregression(garp: Any, innovation: Any, layout: Layout) -> dict[str, Any]:
    order, found = garp.shape[-1], []
    state = [np.zeros((*garp.shape[:2], order, order))] if order > 2 else [np.zeros(garp.shape[:2])] * 3
    for span, parent in layout.generations:
        state = [each[:, parent.index] for each in state]
        if order > 2:
            step = companion(garp[:, span])
            state = [step @ state[0] @ step.mT]
            state[0][..., 0, 0] += innovation[:, span]
            found.append([np.sqrt(state[0][..., 0, 0])])
        else:
            state, outcome = lattice_step(state, garp[:, span], innovation[:, span])
            found.append([state[0], *outcome])
    sd, *others = (np.concatenate(each, axis=1) for each in zip(*found, strict=True))
    if order > 2:
        return {"sd": sd, "garp": garp, "innovation": innovation}
    carried, fresh, partial = others
    if order == 1:
        return {"sd": sd, **_correlation(carried / sd, 1)}
    turn = (carried.real * fresh.imag - fresh.real * carried.imag) / sd.real**2
    return {"sd": sd, "angle": np.arctan2(fresh.real, carried.real) + 1j * turn, "partial": partial}


def companion(garp: Any) -> Any:
    """The matrix that moves the last p effects on by one visit, before the innovation."""
    step = np.zeros((*garp.shape, garp.shape[-1]), garp.dtype) + np.eye(garp.shape[-1], k=-1)
    step[..., 0, :] = garp
    return step
