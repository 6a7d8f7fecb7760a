"""A generalized model's parameters in the user's units: from `params` and back, and from the search and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from jaxmix.data.conditioning import orthonormalize
from jaxmix.data.params import Params, check_keys, coefficients, named_values, numbers
from jaxmix.distributions.record import Family, Shape
from jaxmix.errors import ModelError, listed
from jaxmix.mixed.design.joint import JointDesign
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.parameters import named_components, read_factor, to_user_units, write_covariances
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.numerics.arrays import Floats, pad

_KINDS = ("sd", "cor", "cov")
_SMALL_STEP = 1e-5


class Values(NamedTuple):
    """`zero` and `dispersion` are the coefficients of logit π and log φ, and `shape` is free of constraints.

    The factors are square roots of conditioned covariances. A part that the model lacks is empty. Any axis of points
    comes first.
    """

    coef: Floats
    factor: Floats
    zero: Floats
    zero_factor: Floats
    dispersion: Floats
    shape: Floats


def part_names(family: Family, design: MixedDesign, part: str) -> tuple[str, ...]:
    """Those of the coefficients of "zero" or "dispersion"."""
    return design.parts[part].names if part in design.parts else ("Intercept",) * bool(getattr(family, part))


def has_theta(family: Family, design: MixedDesign) -> bool:
    """Whether the dispersion goes by its usual name, and not by its logarithm."""
    return family.dispersion is not None and family.dispersion.name == "theta" and "dispersion" not in design.parts


def read_params(family: Family, design: MixedDesign, params: Params) -> Values:
    zero, shape, dispersion = design.parts.get("zero"), family.shape, family.dispersion
    is_plain = dispersion is not None and "dispersion" not in design.parts
    stated_plainly = dispersion and is_plain and not (isinstance(params, Mapping) and "dispersion_coef" in params)
    required = ["coef"] * bool(design.names) + ["zero_coef"] * bool(zero) + ([shape.key] if shape else [])
    required += [dispersion.name if stated_plainly else "dispersion_coef"] if dispersion else []
    in_zero = [f"zero_{kind}" for kind in _KINDS] if zero and zero.groupings else []
    check_keys(params, "params", required, ["coef", *_KINDS, *in_zero])

    log_phi, limit = np.zeros(0), -np.inf * dispersion.power if dispersion and dispersion.limit else None
    if dispersion and stated_plainly:
        log_phi = _read_logarithm(params[dispersion.name], f"params['{dispersion.name}']", limit)
    elif dispersion:
        log_phi = _read_part(params, "dispersion", part_names(family, design, "dispersion"), limit)
    return Values(
        coefficients(params.get("coef", {}), design.names, "params['coef']"),
        read_factor(design, params),
        _read_part(params, "zero", zero.names, -np.inf) if zero else np.zeros(0),
        read_factor(zero, params, "zero_") if zero else np.zeros((0, 0)),
        log_phi,
        _read_shape(shape, params[shape.key]) if shape else np.zeros(0),
    )


def _read_logarithm(value: Any, where: str, limit: float | None) -> Floats:
    if limit is not None and isinstance(value, float | int) and value == np.exp(limit):
        return np.array([limit])
    if numbers(value, where) <= 0:
        raise ModelError(f"{where} must be above zero, not {value!r}.")
    return np.log([float(value)])


def _read_part(params: Params, part: str, names: tuple[str, ...], limit: float | None) -> Floats:
    """A lone intercept may be at its `limit`."""
    table = params[f"{part}_coef"]
    if names == ("Intercept",) and hasattr(table, "items") and dict(table.items()) == {"Intercept": limit}:
        return np.array([limit], float)
    return coefficients(table, names, f"params['{part}_coef']")


def _read_shape(shape: Shape, stated: Any) -> Floats:
    """By name, or as a list in the order of the names."""
    where = f"params['{shape.key}']"
    if hasattr(stated, "items"):
        check_keys(table := dict(stated.items()), where, shape.names)
        infinite = {name: value for name, value in table.items() if isinstance(value, float) and np.isinf(value)}
        values = named_values(table | dict.fromkeys(infinite, 0.0), shape.names, where)
        values += [infinite.get(name, 0.0) for name in shape.names]
    else:
        values = numbers(stated, where, (shape.size,))
    with np.errstate(all="ignore"):
        free = shape.free(values)
    if not np.isfinite(free).all():
        raise ModelError(f"In {where}, {listed(shape.names)} must be {shape.rule}, not {values.tolist()}.")
    return free


def write_params(family: Family, design: MixedDesign, values: Values) -> dict[str, Any]:
    """The inverse of `read_params`."""

    def by_name(names: tuple[str, ...], numbers: Floats) -> dict[str, float]:
        return dict(zip(names, numbers.tolist(), strict=True))

    params = {"coef": by_name(design.names, values.coef), **write_covariances(design, values.factor)}
    if zero := design.parts.get("zero"):
        params["zero_coef"] = by_name(zero.names, values.zero)
        params |= {f"zero_{kind}": own for kind, own in write_covariances(zero, values.zero_factor).items()}
    if has_theta(family, design):
        params["theta"] = float(np.exp(values.dispersion[0]))
    elif family.dispersion:
        params["dispersion_coef"] = by_name(part_names(family, design, "dispersion"), values.dispersion)
    if family.shape:
        params[family.shape.key] = by_name(family.shape.names, family.shape.values(values.shape))
    return params


def reported(family: Family, values: Values) -> dict[str, Floats]:
    """Each part's estimates on the scale of their standard errors, with any points first."""
    shape = {family.shape.key: family.shape.values(values.shape.T).T} if family.shape else {}
    return {part: getattr(values, part) for part in ("zero", "dispersion") if getattr(family, part)} | shape


def labels(family: Family, design: MixedDesign, part: str) -> tuple[str, ...]:
    """The names of a part of `reported`."""
    return family.shape.names if family.shape and part == family.shape.key else part_names(family, design, part)


def flat_names(family: Family, design: MixedDesign, by_part: Mapping[str, Floats]) -> dict[str, Floats]:
    """Name the entries of `reported`, or their errors, as in `zero[x]`, `cutpoint[1|2]` and `df`."""
    return {
        name if part == "shape" else f"{part.removesuffix('s')}[{name}]": values[..., index]
        for part, values in by_part.items()
        for index, name in enumerate(labels(family, design, part))
    }


def named_others(family: Family, design: MixedDesign, values: Values) -> dict[str, Floats]:
    """The zero part's coefficients, the dispersion and the shape, under their names in `true_values`."""
    named = flat_names(family, design, reported(family, values))
    if has_theta(family, design):
        named["theta"] = np.exp(named.pop("dispersion[Intercept]"))
    return named


def named_parameters(family: Family, design: MixedDesign, values: Values) -> dict[str, Floats]:
    """All the parameters but the mean's coefficients."""
    zero = design.parts.get("zero")
    theirs = named_components(zero, values.zero_factor) if zero and zero.groupings else {}
    own = named_components(design, values.factor) | {f"zero_{name}": own for name, own in theirs.items()}
    return own | named_others(family, design, values)


class Conversion:
    """Between `Values` and the search's joint Λ and free parameters, of which `width` are for the mean.

    The search's X is [1, X] `centring` where cutpoints replace the intercept. β is `to_coef` times the free
    parameters in `coef_span`. `to_user` takes the joint effects to the mean's and then the zero part's.
    """

    def __init__(self, design: MixedDesign, joint: MixedDesign, layout: Layout, width: int) -> None:
        rows, size = len(design.source.rows), len(design.names)
        self.layout, self.width, self.coef_span = layout, width, slice(layout.has_location, layout.has_location + size)
        self.to_coef, self.centring = design.to_coef * np.sqrt(rows), None
        if layout.has_location:
            self.centring = orthonormalize(np.column_stack([np.full(rows, rows**-0.5), design.basis.q])).r_inverse
            self.to_coef = self.to_coef @ self.centring[1:, 1:]
        self._to_part = {name: part.to_coef * np.sqrt(rows) for name, part in design.parts.items()}
        self._own = design.covariance.size
        self._places = joint.places if isinstance(joint, JointDesign) else np.arange(self._own)
        self.to_user = to_user_units(joint)[self._places]

    def values(self, factor: Floats, free: Floats) -> Values:
        """From Λ, (points, K, K), and free parameters, (points, n)."""
        layout, own = self.layout, self._own
        others = layout.from_roots(free[:, self.width :].T).T
        parts = {name: others[:, layout.spans.get(name, slice(0))] for name in ("zero", "dispersion", "shape")}
        parts |= {name: parts[name] @ self._to_part[name].T for name in layout.regressions}
        if self.centring is not None:
            parts["shape"] = np.column_stack([-free[:, : self.coef_span.stop] @ self.centring[0], parts["shape"]])
        factor, coef = factor[:, self._places][:, :, self._places], free[:, self.coef_span] @ self.to_coef.T
        return Values(coef, factor[:, :own, :own], zero_factor=factor[:, own:, own:], **parts)

    def parameters(self, values: Values) -> tuple[Floats, Floats]:
        """The inverse of `values`, for one point."""
        layout, coef = self.layout, np.linalg.solve(self.to_coef, values.coef)
        parts = {name: getattr(values, name) for name in layout.spans}
        parts |= {name: np.linalg.solve(self._to_part[name], parts[name]) for name in layout.regressions}
        if self.centring is not None:
            location, parts["shape"] = -values.shape[0] - self.centring[0, 1:] @ coef, values.shape[1:]
            coef = np.concatenate([[location / self.centring[0, 0]], coef])
        others = layout.to_roots(np.concatenate([np.zeros(0), *parts.values()])[:, None])[:, 0]
        back, factor = self._places.argsort(), np.zeros(2 * self._places.shape)
        if len(back):
            factor = linalg.block_diag(values.factor, values.zero_factor)[back][:, back]
        return factor, np.concatenate([pad(coef, self.width), others])

    def without_factors(self, free: Floats) -> Values:
        return self.values(np.zeros((1, *2 * self._places.shape)), free)

    @np.errstate(invalid="ignore")
    def slopes(self, free: Floats, vcov: Floats) -> dict[str, Floats]:
        """The derivatives of `reported` in the last free parameters, on which it depends: (points, those, entries)."""
        family, (points, size) = self.layout.family, free.shape
        moved = np.arange(self.width * (self.centring is None), size)
        steps = _SMALL_STEP * np.sqrt(np.clip(np.diagonal(vcov, 0, 1, 2)[:, moved], 1e-16, 1.0))
        shifted = free[:, None] + np.multiply.outer([1, -1], steps[:, :, None] * np.eye(size)[moved])
        slopes = {}
        for part, own in reported(family, self.without_factors(shifted.reshape(-1, size))).items():
            up, down = own.reshape(2, points, len(moved), own.shape[1])
            slopes[part] = (up - down) / (2 * steps[:, :, None])
        return slopes

    @np.errstate(invalid="ignore")
    def errors(self, free: Floats, vcov: Floats) -> dict[str, Floats]:
        """The delta method's errors of `reported`, from the free parameters' covariance, (points, n, n).

        An estimate at a limit has none.
        """
        errors = {}
        for part, slopes in self.slopes(free, vcov).items():
            last = slice(free.shape[1] - slopes.shape[1], None)
            error = np.sqrt(((vcov[:, last, last] @ slopes) * slopes).sum(1))
            errors[part] = np.where(error > 0, error, np.nan)
        return errors
