"""A fit in words: its summary, and the warnings about sampling and resampling."""

from itertools import compress

import numpy as np
import pandas as pd

from jaxmix.errors import listed
from jaxmix.mediation.bayes.diagnostics import LARGEST_RHAT, LEAST_EFFECTIVE
from jaxmix.mediation.bayes.priors import Priors
from jaxmix.mediation.design.scaling import lost_to_centring
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.estimate import Estimate, Status
from jaxmix.mediation.methods.dispatch import Inference, Method, Run
from jaxmix.mediation.results.tables import Analysis, Tables, quantities, shares
from jaxmix.results.summary import Summary, format_value


def concerns(model: Analysis, fitted: Estimate, inference: Inference) -> list[str]:
    """What makes the result doubtful, in plain words."""
    found = [] if inference.run is None else _sampling_concerns(inference.run, quantities(model))
    if fitted.status != Status.CONVERGED:
        found.append("The search for the maximum likelihood did not converge, so loglik and plug_in may be off.")
    if inference.resample_status is not None and not inference.trusted:
        found.append(
            f"{_failures(inference.resample_status)} The intervals rest on the others and may be too narrow. "
            "Use method='bayes', which needs no resampling."
        )
    if isinstance(model.priors, str) and model.priors == "diffuse" and inference.parameters is not None:
        shift = np.abs(inference.parameters.coef.mean(axis=0) - fitted.parameters.coef) / np.sqrt(
            np.diagonal(fitted.vcov)
        )
        shrunk = inference.parameters.sigma.mean(axis=0) < 0.9 * fitted.parameters.sigma
        if shift.max() > 0.5 or shrunk.any():
            found.append(
                "In these columns' units priors='diffuse' is not diffuse, and has pulled the estimates away from the "
                "data. Use the default priors, which follow the units."
            )
    return found


def _sampling_concerns(run: Run, names: list[str]) -> list[str]:
    found, rhat = [], run.diagnostics.rhat
    effective = np.minimum(run.diagnostics.ess_bulk, run.diagnostics.ess_tail)
    if rhat.max() > LARGEST_RHAT:
        found.append(
            f"The chains disagree about '{names[rhat.argmax()]}' (R-hat {rhat.max():.3f}, above {LARGEST_RHAT}), so "
            "the results cannot be trusted yet. Raise draws and warmup."
        )
    if effective.min() < LEAST_EFFECTIVE:
        found.append(
            f"The draws of '{names[effective.argmin()]}' are worth only {effective.min():.0f} independent ones, and "
            f"a stable interval needs {LEAST_EFFECTIVE}. Raise draws."
        )
    if run.diverging.any():
        found.append(
            f"{run.diverging.sum()} of {run.diverging.size:,} draws diverged even with small steps, so the sampler may "
            "have missed part of the posterior. Try more informative priors or a simpler model."
        )
    return found


def _failures(status: np.ndarray) -> str:
    causes = {
        Status.COLLINEAR: "constant or collinear",
        Status.SEPARATED: "separated",
        Status.NOT_CONVERGED: "unconverged",
    }
    counts = [f"{np.sum(status == code):,} {cause}" for code, cause in causes.items() if code in status]
    return f"{np.count_nonzero(status):,} of {len(status):,} resamples could not be fitted ({', '.join(counts)})."


def summary(fit: Tables) -> Summary:
    model, design, inference = fit.model, fit.model.design, fit._inference
    roles, params = model.roles, fit.params
    facts: dict[str, object] = {"Rows": f"{fit.nobs:,}"}
    if design.groups is not None:
        facts["Rows"] = f"{fit.nobs:,} in {design.groups.count:,} groups of {roles.group}"
    facts |= {"Exposure": model.estimands.comparison, "Method": _method(model.method)}
    if model.estimands.w_values and roles.moderator not in design.levels:
        points = (format_value(v) + f" ({k})" * k.isalpha() for k, v in model.estimands.w_values.items())
        facts["Moderator"] = f"{roles.moderator} = {', '.join(points)}"
    elif roles.moderator is not None:
        facts["Moderator"] = roles.moderator
    columns = ["estimate", "se", "lower", "upper"]
    effects = fit.table()[[*columns, "p"]]
    if inference.run is not None:
        checks = fit.diagnostics
        facts["Priors"] = "weak, scaled to the data" if not model.method.priors else _priors(model.priors)
        facts["Sampling"] = (
            f"largest R-hat {checks['rhat'].max():.3f}, smallest effective size "
            f"{checks[['ess_bulk', 'ess_tail']].min(axis=None):,.0f}, {fit.divergences} divergences"
        )
        own = checks.loc[effects.index]
        effects = fit.effects.assign(rhat=own["rhat"].map("{:.3f}".format), **own[["ess_bulk", "ess_tail"]].round())
    else:
        columns = [*columns, "p"]
    scale = "" if roles.family == "gaussian" else ", as differences in probability"
    tables = {f"Effects on {roles.y}{scale}, with 95% intervals": effects}
    if len(fit.proportion_mediated):
        tables["Proportion mediated"] = fit.proportion_mediated
    equations = fit.equations()[columns]
    for name, family in zip(roles.responses, design.system.families, strict=True):
        detail = f"residual sd {format_value(params['sigma'][name])}" if family == "gaussian" else family
        tables[f"Equation of {name} ({detail})"] = equations.loc[name].rename_axis(None)
    if "correlation" in params:
        title = "Correlations of the group effects" if roles.group else "Correlations of the mediators' residuals"
        tables[title] = pd.DataFrame({"estimate": params["correlation"]})
    return Summary.of(_title(design), facts, tables, [*_explanations(fit), *fit.notes])


def _title(design: Design) -> str:
    roles = design.roles
    kind = "Multilevel m" if roles.group else "Moderated m" if roles.moderator else "M"
    through = (" → " if roles.serial else ", ").join(roles.m)
    return f"{kind}ediation: {roles.x} → {through} → {roles.y}"


def _method(method: Method) -> str:
    return {
        "bayes": f"Bayesian, {method.draws:,} NUTS draws in {method.chains} chains",
        "bootstrap": f"{'BCa' if method.interval == 'bca' else 'percentile'} bootstrap, {method.draws:,} resamples",
        "monte_carlo": f"Monte Carlo, {method.draws:,} normal draws of the coefficients",
        "sobel": "Sobel (delta method)",
    }[method.name]


def _priors(priors: Priors) -> str:
    return priors if isinstance(priors, str) else f"given for {', '.join(priors or ())}; otherwise weak"


def _explanations(fit: Tables) -> list[str]:
    design, roles, status = fit.model.design, fit.model.roles, fit._inference.resample_status
    notes = []
    if roles.group is not None:
        notes.append(
            "indirect = a b + cov_ab. "
            + (
                "The effects are those within groups, unless named 'between'; mean() terms carry the differences "
                "between groups."
                if roles.separate
                else "With separate=False the effects blend those within and between groups."
            )
        )
        lost = lost_to_centring(design.system, fit._problem.sample)
        if lost.any():
            notes.append(
                f"The group means of {listed(compress(roles.responses, lost))} were removed beforehand. The posterior "
                "allows for the degrees of freedom that this took."
            )
    obstacles = {obstacle: None for _, _, obstacle in shares(fit.effects).values() if obstacle}
    if obstacles:
        word = "where" if len(fit.proportion_mediated) or len(obstacles) > 1 else "because"
        notes.append(f"No proportion mediated is given {word} {' or '.join(obstacles)}.")
    if status is not None and status.any() and fit.converged:
        notes.append(_failures(status))
    return notes
