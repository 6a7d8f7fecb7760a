"""The sentences with which a fit describes its dependence, its boundary and its doubts."""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import listed
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.fitting.refine import Boundary, Fitted

# An integration error matters once it moves an estimate by this share of a standard error.
_NOTICEABLE_SHIFT = 0.25


def short_name(dependence: Any) -> str:
    """The call that builds a dependence model, without its defaults."""
    stated = [(field.name, getattr(dependence, field.name), field.default) for field in fields(dependence)]
    arguments = ", ".join(f"{name}={value!r}" for name, value, default in stated if value != default)
    return f"{type(dependence).__name__}({arguments})"


def long_name(parameters: Parameters, dependence: Any) -> str:
    kind, panel, order = dependence.kind, parameters.terms.panel, parameters.terms.order
    schedule = "" if panel.schedule is None else listed(panel.schedule).replace("'", "")
    text = {
        "intercept": "a random vector for each subject"
        if parameters.structure.family == "nominal"
        else "random intercept",
        "independence": "none: the visits are taken as independent",
        "ar1": f"AR(1), with correlation rho^|t − s| in '{panel.time}'",
        "cholesky": f"modified Cholesky of order {order}, with lags in steps of the schedule {schedule}",
        "transition": "transition from the previous response",
        "transition_intercept": "transition from the previous response, and a random intercept",
    }[kind]
    regressions = [(slot, each) for slot, each in dependence.formulas.items() if each.predictor_columns]
    return "; ".join([text, *(f"{slot} ~ {each.fixed}" for slot, each in regressions)])


def on_design(parameters: Parameters) -> list[str]:
    panel, notes = parameters.terms.panel, list(parameters.terms.notes)
    if parameters.structure.kind.startswith("transition"):
        slots = np.searchsorted(np.unique(panel.times), panel.times)
        if (np.diff(slots)[panel.position[1:] > 0] > 1).any():
            notes.append("Where a subject skips a time, the transition is from its last observed response.")
    return notes


def on_correlation(parameters: Parameters, fitted: Fitted, frame: pd.DataFrame) -> list[str]:
    """Per second or per century, rho prints as 1 or 0. The correlation between two visits can always be read."""
    panel = parameters.terms.panel
    gap = np.quantile(panel.gap[panel.position > 0], 0.5, method="lower")
    if "rho" not in parameters.spans or 0.5 < gap * panel.unit < 2 or fitted.boundary == Boundary.CORRELATION:
        return []
    index = parameters.spans["rho"].start
    if fitted.flat[index, index] > 0.5:
        return []
    # A complex step gives the slope for the delta method.
    value = parameters.structure.rho(np.sin(fitted.theta[index] + 1e-20j))
    slope = gap * value.real ** (gap - 1) * value.imag * 1e20
    unit = "day" if frame[panel.time].dtype.kind in "Mm" else "unit"
    return [
        f"rho is per {unit} of '{panel.time}'. Over {gap * panel.unit:.4g} {unit}s, the median time between visits, "
        f"the correlation is {value.real**gap:.3f} (se {abs(slope) * fitted.inverse[index, index] ** 0.5:.3f})."
    ]


def on_boundary(parameters: Parameters, fitted: Fitted) -> list[str]:
    """Say in plain words why a fit is singular, and what still holds."""
    least, greatest = fitted.sd_range
    who = "" if least > greatest / 2 or greatest < 0.1 else " for some subjects or visits"
    if fitted.boundary == Boundary.NONE:
        return []
    if fitted.boundary == Boundary.INFINITE_SD:
        cause = (
            f"The likelihood keeps rising as the standard deviation of the random effect grows{who}, so it was held at "
            f"{greatest:.3g}. The random effect all but decides the responses, and its size cannot be estimated"
        )
    elif fitted.boundary == Boundary.ZERO_SD:
        cause = f"The standard deviation of the random effect is estimated as zero{who}: the data show no need for it"
    elif fitted.boundary == Boundary.CORRELATION:
        rho = round(parameters.structure.rho(np.sin(fitted.theta[parameters.spans["rho"].start])))
        simpler = ": the random effect does not change over time, so RandomIntercept fits as well" * (rho == 1)
        cause = f"The correlation rho is estimated as {rho}, the end of its range{simpler}"
    elif fitted.boundary == Boundary.SINGULAR_COVARIANCE:
        cause = "The covariance of the categories' random effects has a zero variance or a perfect correlation"
    else:
        slot = next(slot for slot, span in parameters.spans.items() if fitted.loosest < span.stop)
        cause = (
            f"The likelihood is flat in a parameter of '{'cov' if slot == 'factor' else slot}', which runs to a limit "
            "or is not determined by these data. A simpler dependence fits as well"
        )
    return [
        f"The fit is singular. {cause}. The marginal coefficients and their standard errors can be used. A parameter "
        "at the boundary has no standard error or interval."
    ]


def doubts(fitted: Fitted) -> list[str]:
    """The reasons, if any, not to trust a fit."""
    if not fitted.converged:
        return ["The fit did not converge, so its estimates may be wrong. Try a simpler dependence or fewer terms."]
    if fitted.shift > _NOTICEABLE_SHIFT:
        return [
            f"The finest affordable integration rule may move an estimate by {fitted.shift:.2g} standard errors. "
            "Fewer categories or a lower order would be more exact."
        ]
    return []
