"""How far unmeasured confounding of the mediator and the outcome would move the indirect effect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.params import numbers
from jaxmix.errors import ModelError, listed
from jaxmix.inference.wald import check_level
from jaxmix.mediation.design.roles import Roles
from jaxmix.mediation.equations.records import Estimate, Parameters
from jaxmix.mediation.methods.dispatch import Inference, closed_form, with_uncertain_sigma
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import Problem
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import Summarized, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Sensitivity(Summarized):
    """`table` has each indirect effect at each `rho`, and `rho_at_zero` the correlation that explains it away."""

    table: pd.DataFrame
    rho_at_zero: pd.Series
    level: float
    comparison: str

    def summary(self) -> Summary:
        tables = {
            f"{name} (zero at rho = {rho:.3f})": _by_rho(self.table.loc[name]) for name, rho in self.rho_at_zero.items()
        }
        note = (
            "Each row assumes that the errors of the mediator and the outcome have the correlation rho. The data "
            f"cannot tell rho, and the main analysis assumes that it is zero. Intervals are {100 * self.level:g}%."
        )
        return Summary.of("Sensitivity to mediator-outcome confounding", {"Exposure": self.comparison}, tables, [note])

    def plot(self, *, ax: Any = None) -> "Figure":
        """Draw each indirect effect with its interval against rho."""
        from jaxmix.mediation.results.plots import sensitivity_curves

        return sensitivity_curves(self.table, self.rho_at_zero, self.level, ax)

    def to_dict(self) -> dict[str, Any]:
        return {"rho_at_zero": self.rho_at_zero.to_dict(), "table": self.table.reset_index().to_dict("records")}


def check_sensitivity(roles: Roles) -> None:
    """Refuse a model in which one correlation does not say all that confounding does."""
    if len(roles.m) != 1 or roles.group is not None or {roles.family, roles.mediator_family} != {"gaussian"}:
        raise ModelError(
            "Sensitivity analysis needs a single-level model with one Gaussian mediator and a Gaussian outcome."
        )
    if lacking := set(roles.adjusted_for[0]) - {*roles.adjusted_for[1], *roles.moderation.get("direct", ())}:
        raise ModelError(
            f"Under confounding, the mediator's covariates show in the outcome's equation too. For a sensitivity "
            f"analysis, give the outcome {listed(sorted(lacking))} as well."
        )
    if set(roles.moderation.get("a", ())) - set(roles.moderation.get("direct", ())):
        raise ModelError(
            "Under confounding, moderation of 'a' shows in the outcome's equation too. "
            "For a sensitivity analysis, add 'direct' to moderates."
        )


def sensitivity(
    method: Method, problem: Problem, fitted: Estimate, inference: Inference, rho: ArrayLike | None, level: float
) -> Sensitivity:
    """With errors correlated by ρ, the outcome's regression has taken up t σ_y / σ_m of the mediator's error.

    Here t = ρ / √(1 − ρ²). Giving that back is linear in t, so the effects at t = 0 and t = 1 give all others.
    """
    check_sensitivity(problem.estimands.design.roles)
    check_level(level)
    rhos = np.arange(-9, 10) / 10 if rho is None else np.atleast_1d(numbers(rho, "rho", np.shape(rho)[:1]))
    if not len(rhos) or np.abs(rhos).max() >= 1:
        raise ModelError(f"rho must hold correlations strictly between -1 and 1, not {rho!r}.")
    names = problem.estimands.names
    chosen = [index for index, name in enumerate(names) if name.startswith(("indirect", "index"))]

    def line(draws: Parameters) -> tuple[Floats, Floats]:
        at_zero = problem.effects_of(draws)[:, chosen]
        return at_zero, problem.effects_of(_deconfounded(problem, draws))[:, chosen] - at_zero

    draws = inference.parameters
    if draws is None or method.name == "monte_carlo":
        # These methods hold the residual standard deviations fixed, but their ratio matters here.
        draws = closed_form(problem, fitted, method.seed, method.draws, posterior=problem.system.separable).parameters
        assert draws is not None
        draws = draws if problem.system.separable else with_uncertain_sigma(problem, fitted, draws, method.seed)
    start, slope = line(draws)
    point = (start, slope) if method.name == "bayes" else line(fitted.parameters.at(None))
    mean_start, mean_slope = (part.mean(axis=0) for part in point)
    rows = []
    for t in rhos / np.sqrt(1 - rhos**2):
        values = start + t * slope
        ends = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=0)
        rows.append([mean_start + t * mean_slope, values.std(axis=0, ddof=1), *ends])
    labels = [names[index] for index in chosen]
    index = pd.MultiIndex.from_product([labels, rhos], names=["effect", "rho"])
    table = pd.DataFrame(np.transpose(rows, (2, 0, 1)).reshape(-1, 4), index, ["estimate", "se", "lower", "upper"])
    # A difference between values of a moderator of b alone does not move with ρ.
    moves = np.abs(mean_slope) > 1e-9 * np.abs(mean_start)
    zero = -mean_start * np.sign(mean_slope) / np.where(moves, np.hypot(mean_start, mean_slope), np.nan)
    kept = [label for label, own in zip(labels, moves, strict=True) if own]
    rho_at_zero = pd.Series(zero[moves], kept, name="rho_at_zero")
    return Sensitivity(table.loc[kept], rho_at_zero, level, problem.estimands.comparison)


def _deconfounded(problem: Problem, draws: Parameters) -> Parameters:
    """The structural coefficients at t = 1: the outcome's, less σ_y / σ_m times the mediator's residual."""
    system = problem.system
    df = problem.sample.gram[0, 0] - system.sizes * (not system.pooled)
    ratio = draws.sigma[:, 1:] / draws.sigma[:, :1] * np.sqrt(df[1] / df[0])
    coef, predictors = draws.coef.copy(), list(system.equations[0].predictors)
    coef[:, system.position[1, predictors]] += ratio * draws.coef[:, system.position[0, predictors]]
    coef[:, system.position[1, [system.responses[0]]]] -= ratio
    return draws._replace(coef=coef)


def _by_rho(table: Any) -> pd.DataFrame:
    return table.rename(index=lambda rho: f"{rho + 0.0: .3g}").rename_axis(index=None, columns="rho")
