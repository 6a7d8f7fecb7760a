"""What a fit shows of its residual covariance."""

import numpy as np
import pandas as pd

from jaxmix.errors import SizeLimitError, listed
from jaxmix.mixed.covariance.correlations import General
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.mixed.linear.gls.stating import named_residuals

MOST_VISITS_SHOWN = 10_000

NOT_CONVERGED = (
    "The optimizer did not converge, so these estimates may not maximize the likelihood. The data may not support so "
    "many variances and correlations: try a residual covariance with fewer parameters, such as toeph, ar1h or cs."
)


def covariance_frames(residuals: Residuals, stated: Stated) -> list[pd.DataFrame]:
    """Σ of each arm among all the visits, or only the correlations where `log_sd` gives the sds."""
    labels, frames = residuals.visits.labels, []
    if len(labels) > MOST_VISITS_SHOWN:
        raise SizeLimitError(
            f"A matrix among {len(labels):,} times is past the limit of {MOST_VISITS_SHOWN:,}. "
            "fit.params['residual'] has its parameters."
        )
    for arm, visits in enumerate([np.arange(len(labels))] * residuals.arms):
        sd = np.ones(len(labels)) if residuals.design.log_sd else residuals.sd(stated, 0 * visits + arm, visits, None)
        frames.append(pd.DataFrame(residuals.among(stated.rho[arm], visits) * np.outer(sd, sd), labels, labels))
    return frames


def residual_tables(residuals: Residuals, stated: Stated) -> dict[str, pd.DataFrame]:
    """The parameters by name or, for `us`, a row for each visit with its correlations with the earlier ones."""
    named, tables = named_residuals(residuals, stated), {}
    if isinstance(residuals.covariance.correlation, General):
        arms, visits = residuals.visits.arms, np.arange(len(residuals.visits.labels))
        for arm in range(residuals.arms):
            correlations = residuals.among(stated.rho[arm], visits)
            cells = [
                " ".join(f"{rho:5.2f}" for rho in row[:i]).ljust(6 * len(visits) - 7)
                for i, row in enumerate(correlations)
            ]
            sds = {"variance": stated.sd[arm] ** 2, "sd": stated.sd[arm]} if residuals.covariance.sds else {}
            title = "Residuals" if arms is None else f"Residuals in {arms[arm]}"
            tables[title] = pd.DataFrame({**sds, "correlations": cells}, index=list(map(str, residuals.visits.labels)))
        named = {name: value for name, value in named.items() if name.startswith("log_sd[")}
    if named:
        tables["Residual sd" if tables else "Residuals"] = pd.DataFrame({"estimate": named}, dtype=float)
    return tables


def scale_notes(residuals: Residuals, kind: str | None) -> list[str]:
    if kind is None or residuals.covariance.sds or not (kind == "us" or kind.endswith("h")):
        return []
    source = "log_sd" if residuals.design.log_sd else "sigma"
    return [f"The residual sd comes from {source}, so {kind} gives only the correlation, and no variance by visit."]


def edge_notes(names: list[str]) -> list[str]:
    if not names:
        return []
    what = "the residual sd of some rows" if all(name.startswith("log_sd[") for name in names) else listed(names)
    return [
        f"Singular fit: {what} has gone to an end of its range. The coefficients and their tests hold, but a simpler "
        "model of the residuals may fit as well."
    ]
