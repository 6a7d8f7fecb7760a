"""The vector θ that the optimizer sees, its wiring to the predictors, and the parameters that users see."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxmix.data.categories import Categories, label
from jaxmix.data.params import Params, check_keys, coefficients, named_values, numbers
from jaxmix.errors import ModelError, SizeLimitError
from jaxmix.marginalized.design.marginal import MarginalLogits
from jaxmix.marginalized.design.terms import Columns, Terms
from jaxmix.marginalized.integration.structure import Structure, Wiring
from jaxmix.numerics.arrays import Floats, Ints, bucket, pad

MOST_PARAMETERS = 500
MOST_CELLS = 200_000_000


class Parameters:
    """θ runs over the structure's slots, and `spans` gives the place of each.

    The natural parameters are as many. `labels` names them by group: `coef`, `cutpoints`, then the dependence.
    """

    def __init__(self, structure: Structure, terms: Terms, categories: Categories, marginal: MarginalLogits) -> None:
        self.structure, self.terms, self.categories, self.marginal = structure, terms, categories, marginal
        self.marginal_count = marginal.count
        self._is_nominal, self._has_cov = structure.family == "nominal", "factor" in structure.slots
        self.spans: dict[str, slice] = {}
        parameter_of, slot_of, used, slots_used = [], [], 0, 0
        for slot, width in structure.slots.items():
            each = self._columns(terms.columns, slot).shape[-1]
            is_shared = slot == "garp" and terms.shared_garp
            self.spans[slot] = slice(used, used + each * (1 if is_shared else width))
            parameter_of += [used + (index % each if is_shared else index) for index in range(each * width)]
            slot_of += [slots_used + index // each for index in range(each * width)]
            used, slots_used = self.spans[slot].stop, slots_used + width
        self.count, self.size = used, bucket(len(slot_of) + 1, 16)
        if self.count > MOST_PARAMETERS or self.size * len(terms.panel) > MOST_CELLS:
            raise SizeLimitError(
                f"The model has {self.count:,} parameters for {len(terms.panel):,} visits, past the limit of "
                f"{MOST_PARAMETERS} parameters or {MOST_CELLS:,} parameters × visits."
            )
        # The column after the parameters' own is the offset, which enters the first slot with a coefficient of one.
        identity = np.eye(self.size)
        slot_matrix = pad(np.eye(slots_used)[[*slot_of, 0]], self.size)
        self.wiring = Wiring(pad(identity[parameter_of], self.size), identity[len(slot_of)], slot_matrix)
        self.labels = self._labels()

    @cached_property
    def _departure(self) -> tuple[Floats, Floats]:
        """Orthonormal, centred columns that span the nonproportional terms, as weights on the conditioned X and on X.

        Centring puts the distances between the cut-points at the average row, where they are surely positive.
        """
        transform, x = self.terms.regressions["mean"].transform, self.terms.columns.by_slot["mean"][0]
        chosen = np.append(0, np.flatnonzero(self.marginal.nonproportional))
        own = np.linalg.inv(transform)[:, chosen]
        turn = np.linalg.inv(np.linalg.qr(x @ own, mode="r"))[:, 1:] * np.sqrt(len(x))
        return own @ turn, np.eye(len(transform))[:, chosen] @ turn

    def _columns(self, columns: Columns, slot: str) -> Floats:
        if slot == "departure":
            return columns.by_slot["mean"] @ self._departure[0]
        if slot not in columns.by_slot:
            return np.ones_like(columns.offset)
        # A nominal model's covariance holds the constant part of log σ.
        return columns.by_slot[slot][..., int(self._is_nominal and slot == "log_sd") :]

    def matrix(self, columns: Columns) -> Floats:
        """All columns side by side, (datasets, steps + 1, size). The last row is zero, and serves the padding."""
        parts = []
        for slot, width in self.structure.slots.items():
            block = self._columns(columns, slot)
            parts += list(block.swapaxes(0, 1)) if block.ndim == 4 else [block] * width
        joined = np.concatenate([*parts, columns.offset], axis=-1)
        return pad(joined, len(joined), joined.shape[1] + 1, self.size)

    def leaders(self, matrix: Floats) -> Ints:
        """For each dataset and parameter, the parameter whose probe gives its information; −1 for the padding of θ.

        The intercept of a predictor leads the covariates that are constant within subjects. Any other leads itself.
        """
        placement, steps = self.wiring.placement[:, : self.count], matrix[:, :-1]
        column, is_single = placement.argmax(axis=0), placement.sum(axis=0) == 1
        follows = is_single & ~self.terms.panel.changes(steps[..., column]).any(axis=1)
        is_intercept = follows & (np.abs(steps - 1).max(axis=1) < 1e-12)[:, column]
        slot = self.wiring.slot[column].argmax(axis=1)
        can_lead = follows[:, :, None] & is_intercept[:, None] & (slot[:, None] == slot)
        leader = np.where(can_lead.any(axis=2), can_lead.argmax(axis=2), np.arange(self.count))
        return pad(leader, len(matrix), self.size, fill=-1)

    def _labels(self) -> dict[str, list[str]]:
        names = {slot: list(each.names) for slot, each in self.terms.regressions.items() if slot != "mean"}
        levels = self.categories.labels
        labels = {"coef": self.marginal.names}
        if self.marginal.cutpoints:
            labels["cutpoints"] = self.marginal.cutpoints
        if "garp" in names and not self.terms.shared_garp:
            suffixes = ["" if name == "Intercept" else f":{name}" for name in names["garp"]]
            names["garp"] = [f"lag{j + 1}{suffix}" for j in range(self.structure.order) for suffix in suffixes]
        if self._has_cov:
            names["log_sd"] = names["log_sd"][1:]
            names["cov"] = [f"{levels[k]},{levels[j]}" for k, j in zip(*self._triangle, strict=True)]
        if self.structure.kind == "ar1":
            names["rho"] = [""]
        return labels | {group: each for group, each in names.items() if each}

    @property
    def _triangle(self) -> tuple[Any, Any]:
        return np.tril_indices(self.structure.axes)

    @property
    def names(self) -> list[str]:
        """One name for each natural parameter, such as `sex`, `cutpoints[1|2]`, `log_sd[Intercept]` or `rho`."""
        return [
            name if group == "coef" else f"{group}[{name}]" if name else group
            for group, each in self.labels.items()
            for name in each
        ]

    def groups(self, values: Any) -> dict[str, Any]:
        """Cut the last axis of natural parameters into their groups."""
        ends = np.cumsum([len(each) for each in self.labels.values()])
        return dict(zip(self.labels, np.split(values, ends[:-1], axis=-1), strict=True))

    def factor(self, theta: Any) -> Any:
        """L in Σ = L L' of a nominal model, at the average of the covariates of log σ."""
        factor = np.zeros((*theta.shape[:-1], self.structure.axes, self.structure.axes), theta.dtype)
        factor[(..., *self._triangle)] = theta[..., self.spans["factor"]]
        return factor

    def natural(self, theta: Any) -> Any:
        """Map θ, of shape (..., count), to the natural parameters. It may be complex, for `jacobian`."""
        values = {slot: theta[..., span] for slot, span in self.spans.items()}
        lead = theta.shape[:-1]
        if self._has_cov:
            values["log_sd"] = np.concatenate([np.zeros((*lead, 1)), values["log_sd"]], axis=-1)
        for slot, each in self.terms.regressions.items():
            values[slot] = (values[slot].reshape(*lead, -1, len(each.names)) @ each.transform.T).reshape(*lead, -1)
        values["coef"] = values["mean"]
        if self.structure.family == "ordinal":
            values["coef"], values["cutpoints"] = self._ordinal_estimates(values)
        if self._has_cov:
            factor = self.factor(theta) * np.exp(values["log_sd"][..., :1, None])
            values["cov"], values["log_sd"] = (factor @ factor.mT)[(..., *self._triangle)], values["log_sd"][..., 1:]
        if "rho" in values:
            per_unit = self.structure.rho(np.sin(values["rho"]))
            sign = np.where(per_unit.real < 0, -1.0, 1.0)
            values["rho"] = sign * (sign * per_unit + 1e-300) ** (1 / self.terms.panel.unit)
        return np.concatenate([values[group] for group in self.labels], axis=-1)

    def _ordinal_estimates(self, values: Mapping[str, Any]) -> list[Any]:
        """The coefficients and the cut-points, from the first logit's coefficients and the other slots of θ."""
        mean, marginal = values["mean"], self.marginal
        estimates = mean[..., marginal.column]
        if "log_spacing" in values:
            estimates[..., marginal.owner[1:, 0]] += np.exp(values["log_spacing"]).cumsum(axis=-1)
        if "departure" in values:
            departures = values["departure"].reshape(*mean.shape[:-1], len(marginal.owner) - 1, -1)
            estimates[..., marginal.owner[1:, marginal.is_split]] += (
                departures @ self._departure[1][marginal.is_split].T
            )
        return np.split(estimates, [len(marginal.names)], axis=-1)

    def jacobian(self, theta: Floats) -> Floats:
        """∂ natural / ∂θ, by a complex step, which is exact to rounding."""
        return self.natural(theta[..., None, :] + 1e-40j * np.eye(self.count)).imag.mT * 1e40

    def as_dict(self, natural: Floats) -> dict[str, Any]:
        """Natural parameters, or their standard errors, as the plain nested dict `params`."""
        groups = self.groups(natural)
        nested: dict[str, Any] = {g: dict(zip(self.labels[g], v.tolist(), strict=True)) for g, v in groups.items()}
        if self._is_nominal:
            names, rows = self.terms.regressions["mean"].names, groups["coef"].reshape(self.structure.axes, -1)
            by_term = [dict(zip(names, row, strict=True)) for row in rows.tolist()]
            nested["coef"] = dict(zip(self.categories.labels, by_term, strict=False))
        if self._has_cov:
            cov = np.zeros((self.structure.axes,) * 2)
            cov[self._triangle] = cov.T[self._triangle] = groups["cov"]
            nested["cov"] = cov.tolist()
        if "rho" in groups:
            nested["rho"] = float(groups["rho"][0])
        cutpoints = {"cutpoints": list(nested.pop("cutpoints").values())} if "cutpoints" in nested else {}
        return {"coef": nested.pop("coef"), **cutpoints, "dependence": nested}

    def read(self, params: Params) -> Floats:
        """Check `params`, and return θ."""
        marginal = [group for group in self.labels if group in ("coef", "cutpoints")]
        check_keys(params, "params", marginal + ["dependence"] * (self.count > self.marginal_count), ["dependence"])
        stated, where = params.get("dependence", {}), "params['dependence']"
        check_keys(stated, where, [group for group in self.labels if group not in marginal])
        regressed = [slot for slot in self.terms.regressions if slot in self.labels]
        values = {slot: named_values(stated[slot], self.labels[slot], f"{where}['{slot}']") for slot in regressed}
        values.update(self._marginal_slots(self._read_marginal(params)))
        if self._has_cov:
            values["log_sd"] = np.append(0.0, values.get("log_sd", []))
        for slot, each in self.terms.regressions.items():
            values[slot] = np.linalg.solve(each.transform, values[slot].reshape(-1, len(each.names)).T).T.ravel()
        if self._has_cov:
            factor = _square_root(numbers(stated["cov"], f"{where}['cov']", (self.structure.axes,) * 2))
            values["factor"] = factor[self._triangle] * np.exp(values["log_sd"][0])
            values["log_sd"] = values["log_sd"][1:]
        if "rho" in self.spans:
            values["rho"] = self._read_rho(float(numbers(stated["rho"], f"{where}['rho']")))
        return np.concatenate([values[slot] for slot in self.spans])

    def flatten(self, params: Params) -> Floats:
        """Check `params`, and return its values exactly as stated, in the order of `names`."""
        self.read(params)
        coef = self._read_marginal(params)[: len(self.marginal.names)]
        values = {"coef": coef, "cutpoints": params.get("cutpoints"), **params.get("dependence", {})}
        for group in self.terms.regressions.keys() & self.labels.keys():
            values[group] = named_values(values[group], self.labels[group], group)
        if self._has_cov:
            values["cov"] = np.asarray(values["cov"], float)[self._triangle]
        return np.concatenate([np.ravel(np.asarray(values[group], float)) for group in self.labels])

    def _read_marginal(self, params: Params) -> Floats:
        """The coefficients, and then any cut-points."""
        coef = params["coef"]
        if self._is_nominal:
            coef = {label(key): value for key, value in coef.items()} if isinstance(coef, Mapping) else coef
            levels, names = self.categories.labels[:-1], self.terms.regressions["mean"].names
            check_keys(coef, "params['coef']", levels)
            return np.concatenate([coefficients(coef[k], names, f"params['coef']['{k}']") for k in levels])
        slopes = coefficients(coef, self.labels["coef"], "params['coef']")
        if self.structure.family == "binary":
            return slopes
        cutpoints = numbers(params["cutpoints"], "params['cutpoints']", (len(self.categories) - 1,))
        return np.append(slopes, cutpoints)

    def _marginal_slots(self, estimates: Floats) -> dict[str, Floats]:
        """The inverse of `_ordinal_estimates`."""
        if self.structure.family != "ordinal":
            return {"mean": estimates}
        by_logit, chosen = estimates[self.marginal.owner], self.marginal.nonproportional
        later, slots = by_logit[1:] - by_logit[0], {"mean": by_logit[0]}
        if self.marginal.is_partial:
            departures = np.linalg.solve(self._departure[1][chosen], later[:, chosen].T).T
            later, slots["departure"] = later - departures @ self._departure[1].T, departures.ravel()
        spacing = np.diff(later[:, 0], prepend=0.0)
        if (spacing <= 0).any():
            where = " at the mean of the nonproportional terms" * self.marginal.is_partial
            raise ModelError(f"params['cutpoints'] must increase{where}, not {by_logit[:, 0].tolist()}.")
        return slots | {"log_spacing": np.log(spacing)}

    def _read_rho(self, rho: float) -> Floats:
        if abs(rho) > 1:
            raise ModelError(f"rho is a correlation, so it must lie between −1 and 1, not {rho}.")
        if rho < 0 and not self.structure.negative:
            raise ModelError(f"rho cannot be {rho}: a negative rho needs '{self.terms.panel.time}' to count in ones.")
        per_unit = np.sign(rho) * abs(rho) ** self.terms.panel.unit
        return np.arcsin([per_unit if self.structure.negative else 2 * per_unit - 1])


def _square_root(cov: Floats) -> Floats:
    """A lower triangular L with L L' = cov, which may be singular."""
    variances, axes = np.linalg.eigh(cov)
    if not np.allclose(cov, cov.T) or variances[0] < -1e-10 * variances[-1]:
        raise ModelError(f"cov must be a symmetric matrix with no negative eigenvalue, not {cov.tolist()}.")
    return np.linalg.qr((axes * np.sqrt(np.maximum(variances, 0.0))).T).R.T
