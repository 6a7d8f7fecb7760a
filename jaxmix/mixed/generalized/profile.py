"""The likelihood region of a generalized mixed model, for profile intervals."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from jaxmix.inference.estimands import Estimands, Targets
from jaxmix.inference.profile import profile_intervals
from jaxmix.mixed.generalized.curvature import Local
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.numerics.arrays import Floats

_BESIDE_BOUNDARY = 0.2
_FARTHEST = 1000.0
_NO_VARIANCE = 1e-13


class GeneralizedRegion:
    """The parameters x = centre + root z around the estimates in `local`.

    `deviance` gives its value and gradient at one x, and `estimands` names the parameters at several.
    """

    def __init__(
        self, local: Local, deviance: Callable[[Floats], tuple[float, Floats]], estimands: Callable[[Floats], Estimands]
    ) -> None:
        x, scale, (variances, axes, flat) = local.x, local.scale, local.errors()
        self._deviance, self._estimands, self._minimum = deviance, estimands, deviance(x)[0]
        # A direction without a variance is on a boundary or flat, and is no less open to the search for that.
        known = (variances > _NO_VARIANCE * variances.max()) & ~flat
        self._root = scale[:, None] * (axes * np.sqrt(np.where(known, variances, 1.0))) @ axes.T
        # A boundary is a stationary point, so the searches start just beside it.
        self._centre = x + _BESIDE_BOUNDARY * scale * (
            (np.diagonal(local.vcov) == 0) | np.isnan(local.vcov[0]) & (x == 0)
        )

    def limits(self, coefficients: Sequence[int]) -> Floats:
        return np.full(len(self._centre), _FARTHEST)

    def evaluate(self, points: Floats, coefficients: Sequence[int]) -> tuple[Estimands, float, Floats]:
        x = self._centre + points @ self._root.T
        deviance, gradient = self._deviance(x[0])
        return self._estimands(x), deviance - self._minimum, gradient @ self._root


def generalized_intervals(
    layout: Layout,
    local: Local,
    deviance: Callable[[Floats], tuple[float, Floats]],
    estimands: Callable[[Floats], Estimands],
    targets: Targets,
    level: float,
) -> pd.DataFrame:
    """An intercept that can run to a limit is followed as its square root, which reaches it as an sd reaches zero."""
    signs = {f"{part}[Intercept]": layout.signs[layout.spans[part]].item() for part in layout.roots}

    def with_roots(x: Floats) -> Estimands:
        own = estimands(x)
        return own.replaced(
            {f"sd[{name}]": np.exp(sign * own[name] / 2) for name, sign in signs.items() if name in own}
        )

    by_root = {label: target for label, target in targets.items() if isinstance(target, str) and target in signs}
    followed = {**targets, **{label: f"sd[{name}]" for label, name in by_root.items()}}
    table = profile_intervals(
        with_roots(local.x[None]), followed, GeneralizedRegion(local, deviance, with_roots), level
    )
    for label, name in by_root.items():
        with np.errstate(divide="ignore"):
            estimate, *ends = 2 * signs[name] * np.log(table.loc[label].to_numpy(float))
        table.loc[label] = [estimate, *ends[:: int(signs[name])]]
    return table
