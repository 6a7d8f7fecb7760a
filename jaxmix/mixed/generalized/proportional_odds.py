"""The test of proportional odds: whether a term also changes the gaps between the cutpoints.

In the larger model, the logarithm of each gap is linear in the term, and the mean cutpoint stays. For a factor, that
gives each level its own cutpoints. Unlike a coefficient at each cutpoint, it keeps them in order for any covariate.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import linalg, optimize, special

from jaxmix.distributions.ordinal import cutpoints
from jaxmix.errors import ModelError, listed
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.likelihood import Columns, Structure
from jaxmix.numerics.arrays import AnyArray, Floats, pad
from jaxmix.progress import counted
from jaxmix.results.noted import NotedTable

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.estimates import GLMMEstimates

_BESIDE_BOUNDARY = 0.2
_FLAT_ENOUGH = 1e-2
_LARGEST_LOG_GAP = 6.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class _WithDepartures(Layout):
    """The last parameters are the coefficients of each gap's logarithm in turn."""

    def predictors(self, others: AnyArray, parts: Mapping[str, Any]) -> dict[str, AnyArray]:
        common, departures = (others[span] for span in self.spans.values())
        slopes = departures.reshape(len(common), -1, others.shape[1])
        log_gaps = jnp.stack(
            [gap + parts["departures"].fixed_part(own) for gap, own in zip(common, slopes, strict=True)]
        )
        log_gaps = jnp.minimum(log_gaps, _LARGEST_LOG_GAP)
        before, after = (cutpoints(jnp.concatenate([0 * own[:1], own])).mean(0) for own in (common, log_gaps))
        return {"shape": jnp.concatenate([(before - after)[None], log_gaps])}


def proportional_odds_test(fit: "GLMMEstimates", objective: Callable[..., Any]) -> NotedTable:
    """See `GLMMFit.proportional_odds_test`. `objective` gives the fit's deviance under a change of its structure."""
    design, gaps = fit.design, fit.family.categories - 2
    if gaps < 1:
        raise ModelError("The test of proportional odds needs an ordinal response with three or more categories.")
    if not design.names:
        raise ModelError("The model has no term with proportional odds, so there is nothing to test.")
    tested = {term.name: np.isin(design.basis.kept, term.columns) for term in design.fixed.terms}
    tested = {name: columns for name, columns in tested.items() if columns.any()}
    tested |= {"all": np.ones(len(design.names), bool)} if len(tested) > 1 else {}
    rows = {}
    for name, columns in counted(list(tested.items()), "tests"):
        df, statistic = int(columns.sum()) * gaps, _statistic(fit, objective, design.x[:, columns], gaps)
        rows[name] = df, statistic, special.chdtrc(df, statistic)
    table = NotedTable(list(rows.values()), pd.Index(list(rows), name="term"), ["df", "statistic", "p"])
    failed = listed(table.index[table["p"].isna()])
    table.attrs["notes"] = [
        "Each row is the likelihood-ratio test that a term changes the gaps between the cutpoints. A small p speaks "
        f"against {'proportional odds' if fit.family.link.ratio else 'parallel curves'}.",
        *[f"A fit did not converge, so there is no test of {failed}."] * bool(failed),
    ]
    return table


def _statistic(fit: "GLMMEstimates", objective: Callable[..., Any], x: Floats, gaps: int) -> float:
    """Every term's columns are padded to the model's, so that all share one compilation."""
    local, width = fit.local, len(fit.design.names)
    columns = pad(np.linalg.qr(x - x.mean(0))[0].T * np.sqrt(len(x)), width)

    def with_departures(structure: Structure) -> Structure:
        layout, tiled = structure.layout, columns[:, fit.model.estimator.tiling.source, None]
        return structure._replace(
            layout=_WithDepartures(layout.family, (*layout.sizes, ("departures", gaps * width))),
            columns=structure.columns._replace(parts={"departures": Columns(tiled, (), 0.0)}),
        )

    deviance, centre = objective(with_departures), pad(local.x, len(local.x) + gaps * width)
    # In these coordinates the Hessian is near the identity. A variance of zero is stationary, so it starts beside that.
    on_boundary = np.diagonal(local.vcov) == 0
    variances, axes, flat = local.errors()
    root = local.scale[:, None] * axes * np.sqrt(np.where(flat | (variances < 1e-13), 1.0, variances))
    root = linalg.block_diag(root, np.kron(np.linalg.qr(root[-gaps:].T)[1].T, np.eye(width)[:, : x.shape[1]]))
    start = centre + pad(_BESIDE_BOUNDARY * local.scale * on_boundary, len(centre))

    def halved(z: Floats) -> tuple[float, Floats]:
        value, gradient = deviance(start + root @ z)
        return ((value - smaller) / 2, gradient @ root / 2) if np.isfinite(value + gradient.sum()) else (np.inf, 0 * z)

    smaller = deviance(centre)[0]
    with np.errstate(all="ignore"):
        found = optimize.minimize(halved, np.zeros(root.shape[1]), jac=True, method="BFGS", options={"gtol": 1e-4})
    return (
        max(-2 * found.fun, 0.0)
        if fit.converged and abs(found.jac).max() < _FLAT_ENOUGH and found.fun < 1e-3
        else np.nan
    )
