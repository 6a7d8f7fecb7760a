"""What the summary of a generalized model says of its family and of its parts beside the mean."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.distributions.families import find_family
from jaxmix.distributions.links import LOGIT
from jaxmix.mixed.base.report import random_table
from jaxmix.mixed.generalized.values import Values
from jaxmix.numerics.arrays import Floats
from jaxmix.results.reported import Block

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.estimates import GLMMEstimates

_VALID = "That is a valid estimate"
_VAST_LOGIT = 8.0


def family_facts(fit: "GLMMEstimates") -> dict[str, Any]:
    family, model = fit.family, fit.model
    outcome, dispersion = model.outcome, family.dispersion
    facts: dict[str, Any] = {"Family": f"{family.name.replace('_', ' ')} with the {family.link.name} link"}
    if outcome.levels:
        facts["Success"] = f"'{outcome.levels[1]}', against '{outcome.levels[0]}'"
    if family.categories:
        facts |= {
            "Categories": " < ".join(family.labels),
            "Model": f"{family.link.name} P({outcome.name} ≤ k) = cutpoint k - x'β, so a positive coefficient favours "
            "higher categories",
            "Sign": "that of R's clmm and polr, and the opposite of that in the marginalized model, mrem",
        }
    if family.zero:
        facts["Hurdle" if family.hurdle else "Zero inflation"] = model.zero
    if dispersion and model.dispersion:
        facts[f"Dispersion {dispersion.name} ({dispersion.meaning})"] = model.dispersion
    elif dispersion:
        facts[f"{dispersion.name.capitalize()} ({dispersion.meaning})"] = float(np.exp(fit.values.dispersion[0]))
    return facts


def part_blocks(fit: "GLMMEstimates", level: float = 0.95, **options: Any) -> list[Block]:
    """The tables of the parts beside the mean. Zero is no value of interest for a cutpoint, so it has no test."""
    family, blocks, table_of = fit.family, [], partial(fit.part_table, level=level, **options)
    if family.zero:
        title = f"Logit of the probability of {'a' if family.hurdle else 'an extra'} zero"
        blocks.append(Block(title, table_of(part="zero"), LOGIT.ratio))
    if family.dispersion and fit.model.dispersion:
        blocks.append(Block(f"Log of {family.dispersion.name}", table_of(part="dispersion"), "ratio"))
    if family.shape:
        table = table_of(part=family.shape.key).drop(columns=["statistic", "p"])
        # Wald's interval could leave the range of a shape parameter.
        shape = Block("Shape", table.assign(lower=np.nan, upper=np.nan))
        blocks.append(Block("Cut-points", table) if family.shape.key == "cutpoints" else shape)
    return blocks


def part_tables(fit: "GLMMEstimates", **options: Any) -> dict[str, pd.DataFrame]:
    tables = {block.title: block.table for block in part_blocks(fit, **options)}
    if "Shape" in tables:
        tables["Shape"] = tables["Shape"][["estimate", "se"]]
    if not fit.zero_varcorr:
        return tables
    return {"Random effects of the zero part": random_table(fit.model.parts["zero"], fit.zero_varcorr, None), **tables}


def plain_parts(fit: "GLMMEstimates") -> dict[str, Any]:
    """The estimates beside the mean's that the fit has, as plain values under their attributes' names."""
    estimates = ("zero_coef", "dispersion_coef", "cutpoints", "shape")
    names = [name for own in estimates for name in (own, f"{own.removesuffix('_coef')}_se")]
    plain = {name: part.to_dict() for name in names if (part := getattr(fit, name)) is not None}
    if fit.zero_varcorr:
        plain["zero_varcorr"] = {name: cov.to_dict() for name, cov in fit.zero_varcorr.items()}
    return plain | ({"theta": fit.theta} if "theta" in fit.params else {})


def limit_notes(fit: "GLMMEstimates") -> list[str]:
    """Say which parts ran to a limit, and what simpler model the data support."""
    family, model, notes = fit.family, fit.model, []
    if "zero" in fit.boundaries and np.isinf(fit.values.zero).all():
        notes.append(
            f"the probability of an extra zero is estimated as zero, since the family explains all the zeros. "
            f"{_VALID}, and the model without zero= gives the same fit."
        )
    elif "zero" in fit.boundaries:
        logits = model.others(fit.values)["zero"]
        ends = ["zero"] * bool(logits.min() < -_VAST_LOGIT) + ["one"] * bool(logits.max() > _VAST_LOGIT)
        notes.append(
            f"the probability of an extra zero runs to {' or '.join(ends or ['zero'])} in some rows. {_VALID}, but the "
            "coefficients that take it there have no finite value, so test them with jaxmix.lrt and not by their "
            "standard errors."
        )
    if "dispersion" in fit.boundaries and (own := family.dispersion):
        limit = f"{own.name} is {'infinite' if own.power < 0 else 'zero'}{' in some rows' * bool(model.dispersion)}"
        same = "" if model.dispersion else f", and family='{own.limit}' gives the same fit"
        plain = str(own.limit).replace("_", " ").replace("poisson", "Poisson")
        notes.append(f"{limit}, since the counts vary no more than {plain} counts. {_VALID}{same}.")
    if "shape" in fit.boundaries and family.shape:
        notes.append(family.shape.bound_note)
    return [f"Singular fit: {note}" for note in notes]


@np.errstate(all="ignore")
def latent_variance(model: Any, values: Values, mean_response: Floats) -> Floats:
    """A typical row's own variance on the scale of η, without extra zeros, for `values` with the fits first."""
    family, link, others = model.family, model.family.link, model.others(values)
    others = {name: own.mean(-1) if name != "zero" else LOGIT.mean(own).mean(-1) for name, own in others.items()}
    eta = link.apply(mean_response / (1 - others.pop("zero", 0.0)))
    if not link.is_share:
        plain = find_family(family.name, link.name)
        return link.latent_variance(plain.mean(mean=eta, **others), plain.variance(1.0, mean=eta, **others))
    own = np.full(np.shape(eta), link.latent_variance(0.5, 0.25) * family.discrete)
    if not family.dispersion:
        return own
    # A probability that follows a beta distribution, by the delta method.
    p, alpha = link.mean(eta), others["dispersion"]
    return own + p * (1 - p) * alpha / (1 + alpha) / link.slope(eta) ** 2
