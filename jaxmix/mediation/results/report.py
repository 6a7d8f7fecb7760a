"""A fit in words: its summary, and the warnings about sampling and resampling."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import DataError, listed
from jaxmix.mediation.bayes.diagnostics import LARGEST_RHAT, LEAST_EFFECTIVE
from jaxmix.mediation.bayes.priors import Priors
from jaxmix.mediation.design.groups import Layout
from jaxmix.mediation.design.samples import lost_to_centring
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.records import Estimate, Status
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.mediation.methods.dispatch import Inference, Run
from jaxmix.mediation.results.moderation import simple_slopes
from jaxmix.mediation.results.spread import kind_of_standardizing
from jaxmix.mediation.results.tables import Analysis, Tables, quantities, shares
from jaxmix.results.reported import Reported
from jaxmix.results.summary import Summary, format_value

_FEW_CLUSTERS = 30


def check_finite(model: Analysis, inference: Inference) -> None:
    """Refuse effects that do not exist."""
    if (
        inference.resamples is not None
        and len(inference.resamples.effects) < 2
        and np.isfinite(inference.estimate).all()
    ):
        return
    if model.design.system.discrete and not (
        np.isfinite(inference.estimate).all() and np.isfinite(inference.vcov).all()
    ):
        raise DataError(
            f"The effects have no finite value: under coefficients that the data allow, the mean of '{model.roles.y}' "
            f"over the distribution of {listed(model.roles.m)} is infinite or cannot be computed. A mediator with a "
            "long tail does that to a log link. Transform the mediator, and take it as Gaussian."
        )


def concerns(model: Analysis, fitted: Estimate, inference: Inference) -> list[str]:
    """What makes the result doubtful, in plain words."""
    found = [] if inference.run is None else _sampling_concerns(inference.run, quantities(model))
    if fitted.status != Status.CONVERGED:
        found.append("The search for the maximum likelihood did not converge, so loglik and plug_in may be off.")
    if inference.resamples is not None and not inference.trusted:
        other = "bayes" if model.design.system.errors == "model" else "monte_carlo"
        found.append(
            f"{_failures(inference.resamples.status)} The intervals rest on the others and may be too narrow. "
            f"Use method='{other}', which needs no resampling."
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
        Status.UNDETERMINED: "not identified",
        Status.NOT_FINITE: "without finite effects",
        Status.NOT_CONVERGED: "unconverged",
    }
    counts = [f"{np.sum(status == code):,} {cause}" for code, cause in causes.items() if code in status]
    return f"{np.count_nonzero(status):,} of {len(status):,} resamples could not be fitted ({', '.join(counts)})."


def summary(fit: Tables, standardized: bool | str = False) -> Summary:
    model, design, inference = fit.model, fit.model.design, fit._inference
    roles, params = model.roles, fit.params
    facts: dict[str, object] = {"Rows": f"{fit.nobs:,}"}
    if design.groups is not None:
        facts["Rows"] = f"{fit.nobs:,} in {design.groups.count:,} groups of {roles.grouping}"
    facts |= {"Exposure": model.estimands.comparison, "Method": _method(model)}
    if inference.run is None:
        facts["Errors of the effects"] = fit.effect_errors
        facts["Errors of the equations"] = fit.equation_errors + ", not bootstrapped" * (
            inference.resamples is not None
        )
    if roles.moderators:
        facts["Moderator" + "s" * (len(roles.moderators) > 1)] = "; ".join(
            _points(model, name) for name in roles.moderators
        )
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
    tables = {f"Effects on {roles.y}{_scale(roles.family)}, with 95% intervals": effects}
    if standardized:
        tables[f"{_standardizing(fit, standardized)} standardized effects"] = fit.table(standardized=standardized)[
            columns
        ]
    if len(fit.proportion_mediated):
        tables["Proportion mediated"] = fit.proportion_mediated
    if len(design.columns.exposure) > 1:
        tables[f"Omnibus tests of {roles.x}"] = fit.omnibus().replace(np.inf, np.nan)
    tables |= _equations(fit, params)
    if design.system.products:
        terms = fit.anova()
        products = [
            (response, term)
            for response, term in terms.index
            if term not in (*roles.predictors, *roles.m) and ":" in term
        ]
        tables["Interactions"] = _flat(terms.loc[products], " ~ ")
    if roles.moderators and roles.m:
        tables["Simple slopes"] = _flat(simple_slopes(fit, 0.95)[columns], " @ ")
    if "correlation" in params:
        title = (
            "Correlations of the group effects" if design.system.random else "Correlations of the mediators' residuals"
        )
        tables[title] = pd.DataFrame({"estimate": params["correlation"]})
    return Summary.of(_title(design), facts, tables, [*_explanations(fit), *fit.notes])


def reported(fit: Tables, common: Reported, standardized: bool | str) -> Reported:
    """Add to what a table shows of any fit the groups, the residual sds, and what the effects are."""
    design, roles = fit.model.design, fit.model.roles
    groups = {} if design.groups is None else {f"Groups: {roles.grouping}": design.groups.count}
    levels = {", between groups" * design.system.latent: fit.params, ", within groups": fit.params.get("within", {})}
    sds = {f"sigma[{name}{level}]": sd for level, own in levels.items() for name, sd in own.get("sigma", {}).items()}
    sds = {} if standardized else sds
    notes = [f"The effects are on {roles.y}{_scale(roles.family)}."] * (roles.family in DISCRETE)
    notes += ["Posterior means and standard deviations, with credible intervals."] * (fit._inference.run is not None)
    if standardized:
        notes.append(f"{_standardizing(fit, standardized)} standardized.")
    notes += [note for note in _explanations(fit) if "proportion mediated" not in note]
    return common._replace(sizes={**common.sizes, **groups}, components=sds, criteria={}, notes=notes)


def _standardizing(fit: Tables, standardized: bool | str) -> str:
    return "Fully" if kind_of_standardizing(fit._problem, standardized) == "full" else "Partially"


def _equations(fit: Tables, params: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """Each equation's coefficients, under a title with its R² and F test."""
    roles, equations, tables = fit.model.roles, fit.equations(), {}
    overall = pd.DataFrame() if fit.model.design.system.random else fit.regressions()
    columns = [
        name
        for name in ("estimate", "se", "statistic", "p", "lower", "upper")
        if fit._inference.run is None or name not in ("statistic", "p")
    ]
    details = dict(zip(roles.responses, roles.families, strict=True))
    details |= {
        name: f"negative binomial, theta {format_value(theta)}" for name, theta in params.get("theta", {}).items()
    }
    details |= {name: f"residual sd {format_value(sd)}" for name, sd in params.get("sigma", {}).items()}
    details |= {
        f"{name} (within)": f"residual sd {format_value(sd)}"
        for name, sd in params.get("within", {}).get("sigma", {}).items()
    }
    for name in equations.index.unique("response"):
        facts, own = [details[name]], equations.loc[name]
        if name in overall.index:
            row = overall.loc[name]
            facts += [f"R² {row['r2']:.4f}"] * bool(np.isfinite(row["r2"]))
            facts += [_f_test(row)] * bool(fit._inference.run is None and np.isfinite(row["f"]))
        letter = "t" if "df" in own and np.isfinite(own["df"]).all() else "z"
        tables[f"Equation of {name} ({', '.join(facts)})"] = (
            own[columns].rename(columns={"statistic": letter}).rename_axis(None)
        )
    return tables


def _f_test(row: Any) -> str:
    p = "p < 0.0001" if row["p"] < 1e-4 else f"p = {row['p']:.4f}"
    if np.isinf(row["den_df"]):
        return f"χ²({row['num_df']:.0f}) = {format_value(row['f'] * row['num_df'], 4)}, {p}"
    return f"F({row['num_df']:.0f}, {row['den_df']:.0f}) = {format_value(row['f'], 4)}, {p}"


def _flat(table: pd.DataFrame, joint: str) -> pd.DataFrame:
    return table.set_axis([joint.join(pair) for pair in table.index]).replace(np.inf, np.nan).dropna(axis=1, how="all")


def _scale(family: str) -> str:
    return (
        ""
        if family not in DISCRETE
        else f", as differences in {'probability' if DISCRETE[family].bounded else 'the mean count'}"
    )


def _points(model: Analysis, name: str) -> str:
    if name in model.design.levels:
        return name
    points = model.estimands.points[name].values.items()
    return f"{name} = " + ", ".join(
        model.design.shown(name, value, 5) + f" ({label})" * label.isalpha() for label, value in points
    )


def _title(design: Design) -> str:
    roles = design.roles
    if not roles.m:
        return f"Moderation: {roles.x} → {roles.y}"
    kind = (
        "Within-person m"
        if design.pairs is not None
        else "Multilevel m"
        if roles.group
        else "Moderated m"
        if roles.moderation
        else "M"
    )
    through = (" → " if roles.serial else ", ").join(roles.m)
    return f"{kind}ediation: {roles.x} → {through} → {roles.y}"


def _method(model: Analysis) -> str:
    method = model.method
    return {
        "bayes": f"Bayesian, {method.draws:,} NUTS draws in {method.chains} chains",
        "bootstrap": f"{'BCa' if method.interval == 'bca' else 'percentile'} bootstrap, {method.draws:,} resamples",
        "monte_carlo": f"Monte Carlo, {method.draws:,} normal draws of the coefficients",
        "sobel": "Sobel (delta method)" if model.roles.m else "regression",
    }[method.name]


def _priors(priors: Priors) -> str:
    return priors if isinstance(priors, str) else f"given for {', '.join(priors or ())}; otherwise weak"


def _explanations(fit: Tables) -> list[str]:
    design, roles, resamples = fit.model.design, fit.model.roles, fit._inference.resamples
    notes = []
    if centred := [design.names[own] for own in sorted(fit._centred)]:
        notes.append(
            f"In the equations, {listed(centred)} are measured from their means. The effects do not depend on that."
        )
    if roles.cluster and design.groups is not None and design.groups.count < _FEW_CLUSTERS:
        notes.append(f"With fewer than {_FEW_CLUSTERS} clusters, these intervals tend to be too narrow.")
    if design.layout is Layout.PAIRS:
        notes.append(
            f"The equations are those of each {roles.group}'s differences, treated less control. A mean() term is the "
            "centred average of a mediator's two values, whose slope shows whether its effect differs by condition."
        )
    if design.layout is Layout.LATENT:
        notes.append(
            "The effects are those between the groups' latent means, which allow for the error of a small group's "
            "observed mean. Equations marked 'within' play no part in them."
        )
        notes += ["A residual variance between the groups is estimated as zero."] * fit.singular
    if design.layout is Layout.SLOPES:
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
    obstacles = {obstacle: None for _, _, obstacle in shares(fit.model.estimands, fit.effects).values() if obstacle}
    if obstacles:
        word = "where" if len(fit.proportion_mediated) or len(obstacles) > 1 else "because"
        notes.append(f"No proportion mediated is given {word} {' or '.join(obstacles)}.")
    if resamples is not None and resamples.status.any() and fit.converged:
        notes.append(_failures(resamples.status))
    return notes
