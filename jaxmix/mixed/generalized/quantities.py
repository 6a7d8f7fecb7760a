"""What a generalized model says of a row, as a function of its linear predictors, with the delta method's gradient."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from jaxmix.distributions.links import IDENTITY, LOG, LOGIT, Link
from jaxmix.errors import ModelError, check_choice
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.simulation import to_predictors
from jaxmix.mixed.generalized.values import Values
from jaxmix.numerics.arrays import Floats

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.estimates import GLMMEstimates

_STEP = 1e-5
_SPACING = 0.4
_REACH = 8.0
_COEFFICIENTS = {"mean": "coef", "zero": "zero", "dispersion": "dispersion"}
_FACTORS = {"mean": "factor", "zero": "zero_factor"}


class Linear(NamedTuple):
    """One predictor of some rows: `x` times its coefficients, plus the `rest`.

    `variance` maps a square root of its covariances to the variance of the effects that are to be integrated out.
    """

    x: Floats
    rest: Floats | float = 0.0
    variance: Callable[[Floats], Floats] | None = None


Rows = Mapping[str, Linear]
"""By the name of the family's predictor. Here `dispersion` is log φ."""


class Quantity(NamedTuple):
    """`part` is one that `predict` takes, or "predictor" for η. Its interval is symmetric on the scale of `link`."""

    fit: "GLMMEstimates"
    part: str

    @classmethod
    def read(cls, fit: "GLMMEstimates", part: str | None, scale: str) -> "Quantity":
        """By default it is η on the link scale, and on that of the response its categories or its overall mean."""
        family = fit.family
        check_choice("scale", scale, ["response", "link"])
        if part is None:
            return cls(fit, "predictor" if scale == "link" else "categories" if family.categories else "mean")
        check_choice("part", part, ["mean", "conditional", "zero", "dispersion", "categories"])
        if part in ("zero", "dispersion", "categories") and not getattr(family, part):
            raise ModelError(f"This {family.name} model has no part '{part}'.")
        return cls(fit, "predictor" if part == "conditional" and scale == "link" else part)

    @property
    def is_linear(self) -> bool:
        """Whether its link is the mean's linear predictor itself."""
        family = self.fit.family
        with_zeros = self.part == "mean" and family.zero
        return self.part == "predictor" or (self.part in ("mean", "conditional") and family.linked and not with_zeros)

    @property
    def link(self) -> Link:
        family = self.fit.family
        if family.categories and self.part in ("mean", "conditional"):
            return IDENTITY
        return {"zero": LOGIT, "categories": LOGIT, "dispersion": LOG}.get(self.part, family.link)

    @property
    def designs(self) -> dict[str, MixedDesign | None]:
        """Of the predictors on which it depends. A dispersion without a formula has none."""
        family, model = self.fit.family, self.fit.model
        names = [self.part] if self.part in ("zero", "dispersion") else ["mean"]
        if self.part in ("mean", "conditional"):
            names += ["zero"] * bool(family.zero and self.part == "mean")
            names += ["dispersion"] * bool(family.dispersion and not family.linked)
        return {name: model.design if name == "mean" else model.parts.get(name) for name in names}

    def at(self, linear: Mapping[str, Floats], variances: Mapping[str, Floats], shape: Floats) -> Floats:
        """Its value on the scale of `link`, with any categories on a first axis."""
        family, link = self.fit.family, self.link
        if self.part in ("zero", "dispersion"):
            return averaged(link, linear[self.part], variances.get(self.part))
        if self.part == "predictor" and family.categories:
            return linear["mean"]
        if self.part == "predictor" or (family.linked and self.part != "categories"):
            own = averaged(link, linear["mean"], variances.get("mean"))
        else:
            # The zero part is added below, where it takes an integral of its own.
            others = {"dispersion": linear["dispersion"]} if family.dispersion else {}
            others = to_predictors(family, others | {"zero": -np.inf} if family.zero else others)
            others |= {"shape": shape} if family.shape else {}
            function: Any = family.probabilities if self.part == "categories" else self.fit.model.outcome.mean
            own = _inside(
                link, _expected(lambda eta: function(mean=eta, **others), linear["mean"], variances.get("mean"))
            )
        if self.part != "mean" or not family.zero:
            return own
        return _inside(link, link.mean(own) * LOGIT.mean(-averaged(LOGIT, linear["zero"], variances.get("zero"))))

    def value(self, rows: Rows) -> Floats:
        values = self.fit.values
        return self.at(linear_predictors(rows, values), _variances(rows, values), values.shape)

    def linearize(self, rows: Rows) -> tuple[Floats, dict[str, Floats], Floats]:
        """Its value, its slope in each predictor, and its gradient in the parameters of `fit.local`, which are last."""
        values, changes = self.fit.values, parameter_slopes(self.fit)
        linear, variances = linear_predictors(rows, values), _variances(rows, values)
        value = self.at(linear, variances, values.shape)
        local = self.fit.local

        def along_predictor(name: str, step: Floats) -> Floats:
            return self.at({**linear, name: linear[name] + step}, variances, values.shape)

        def along_shape(axis: Floats, step: float) -> Floats:
            return self.at(linear, variances, values.shape + step * axis)

        def along_covariance(axis: Floats, step: float) -> Floats:
            moved = Values._make(part[0] for part in self.fit.values_at(local.x + step * local.scale * axis[None]))
            return self.at(linear, _variances(rows, moved), values.shape)

        gradient, slopes = np.zeros((*value.shape, len(local.x))), {}
        for name, own in rows.items():
            # Under the identity link, η may be of any size.
            step = _STEP * np.maximum(abs(linear[name]) / 100, 1.0) if name == "mean" else _STEP
            slopes[name] = _slope(partial(along_predictor, name), step)
            gradient += slopes[name][..., None] * (own.x @ getattr(changes, _COEFFICIENTS[name]).T)
        for axis, change in zip(np.eye(len(values.shape)), changes.shape.T, strict=True):
            gradient += _slope(partial(along_shape, axis))[..., None] * change
        moves_effects = changes.factor.any((1, 2)) | changes.zero_factor.any((1, 2))
        for axis in np.eye(len(local.x))[moves_effects & bool(variances)]:
            gradient += _slope(partial(along_covariance, axis))[..., None] * axis / local.scale
        return value, slopes, gradient


def linear_predictors(rows: Rows, values: Values) -> dict[str, Floats]:
    return {name: own.x @ getattr(values, _COEFFICIENTS[name]) + own.rest for name, own in rows.items()}


def factor_of(values: Values, name: str) -> Floats:
    return getattr(values, _FACTORS[name])


def _variances(rows: Rows, values: Values) -> dict[str, Floats]:
    return {name: own.variance(factor_of(values, name)) for name, own in rows.items() if own.variance}


def parameter_slopes(fit: "GLMMEstimates") -> Values:
    """The derivatives of `fit.values` in each parameter of `fit.local`, which come first. One at a limit has none."""
    steps = 100 * _STEP * fit.local.scale
    up, down = (fit.values_at(fit.local.x + sign * np.diag(steps)) for sign in (1, -1))
    with np.errstate(invalid="ignore"):
        return Values(
            *(
                np.nan_to_num((one - other).T / (2 * steps), posinf=0, neginf=0).T
                for one, other in zip(up, down, strict=True)
            )
        )


def _slope(function: Callable[[Any], Floats], step: Any = _STEP) -> Floats:
    """A value at an infinite limit has a slope of zero."""
    up, down = function(step), function(-step)
    with np.errstate(invalid="ignore"):
        return np.where(up == down, 0.0, up - down) / (2 * step)


def _inside(link: Link, mean: Floats) -> Floats:
    """The link of a mean that may have been rounded to an end of its range."""
    return link.apply(mean if link is IDENTITY else np.clip(mean, 1e-300, 1 - 1e-16 if link.is_share else np.inf))


def averaged(link: Link, linear: Floats, variance: Floats | None) -> Floats:
    """link(E mean(η + √variance Z)) for a standard normal Z."""
    if variance is None or link is IDENTITY:
        return linear
    return _inside(link, _expected(link.mean, linear, variance)) if link.is_share else linear + variance / 2


def _expected(function: Callable[[Floats], Floats], linear: Floats, variance: Floats | None) -> Floats:
    """E function(η + √variance Z) by the trapezoid rule, whose error is below 1e-9 for a mean that grows as exp η."""
    if variance is None:
        return function(linear)
    sd = np.sqrt(variance)
    largest = sd.max(initial=0.0)
    spacing, reach = _SPACING / max(1.0, largest), _REACH + min(largest, _REACH)
    nodes = spacing * np.arange(-(_REACH // spacing), reach // spacing + 1)
    weights = special.softmax(-(nodes**2) / 2)
    return np.asarray(sum(weight * function(linear + node * sd) for node, weight in zip(nodes, weights, strict=True)))
