"""Starting values. A marginal model's coefficients are those of a regression that ignores the dependence."""

import numpy as np
from scipy import special

from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.terms import Columns
from jaxmix.marginalized.tabulated.layout import Totals
from jaxmix.marginalized.tabulated.patterns import distinct, distinct_rows
from jaxmix.numerics.arrays import Bools, Floats, Ints

_NEWTON_STEPS = 4
_LOGISTIC_VARIANCE = np.pi**2 / 3


def starting_values(parameters: Parameters, columns: Columns, codes: Ints) -> tuple[Floats, Floats]:
    """Return θ and the σ that the first rule must suit. `codes` is (datasets, steps), with −1 where unobserved."""
    structure, panel = parameters.structure, parameters.terms.panel
    x, offset, seen = columns.by_slot["mean"], columns.offset[..., 0], codes >= 0
    last = structure.categories - 1
    values: dict[str, Floats] = {}
    if structure.family == "nominal":
        fits = [_logistic(x, offset, codes == k, (codes == k) | (codes == last)) for k in range(last)]
        values["mean"] = np.concatenate([coef for coef, _ in fits], axis=1)
        residuals = np.stack([each for _, each in fits], axis=1)
    else:
        shares = np.stack([((codes <= k) & seen).sum(1) for k in range(last)], axis=1) / seen.sum(1, keepdims=True)
        middle = np.abs(shares - 0.5).argmin(axis=1)[:, None]
        event = codes == 1 if structure.family == "binary" else codes <= middle
        values["mean"], each = _logistic(x, offset, event, seen)
        residuals = each[:, None]
        if structure.family == "ordinal":
            stretch = np.sqrt(1 + 0.346 * np.sum(values["mean"][:, 1:] ** 2, axis=1, keepdims=True))
            cuts = special.logit(shares) * stretch
            values["mean"][:, :1] += cuts[:, :1] - np.take_along_axis(cuts, middle, axis=1)
            values["log_spacing"] = np.log(np.diff(cuts, axis=1))
            values["departure"] = np.zeros((len(codes), (last - 1) * parameters.marginal.nonproportional.sum()))

    near, far = (_latent_correlation(residuals, panel.position, lag) for lag in (1, 2))
    # The search cannot leave ρ = 1, so it starts no closer than the data can tell apart.
    most = max(0.95, 1 - 2 / np.sqrt(len(panel)))
    rho = np.clip(far / np.maximum(near, 0.1), 0.4, most) if panel.lengths.max() > 2 else np.full_like(near, 0.7)
    share = np.clip(
        np.abs(near) / rho if structure.is_serial else (near + far) / 2 if panel.lengths.max() > 2 else near, 0.15, 0.88
    )
    sd = np.sqrt(_LOGISTIC_VARIANCE * share / (1 - share))
    rho = np.where((near < -0.1) & structure.negative, -rho, rho)
    if structure.kind == "transition_intercept":
        sd *= 0.6

    def constant(slot: str, value: Floats) -> Floats:
        return columns.by_slot[slot].mean(axis=1) * value[:, None]

    if "factor" in structure.slots:
        # Each logit holds the baseline's effect, which correlates them by a half.
        factor = np.linalg.cholesky((np.eye(last) + 1) / 2)[np.tril_indices(last)]
        values["factor"], values["log_sd"] = sd[:, None] * factor, constant("log_sd", 0 * sd)[:, 1:]
    elif "log_sd" in structure.slots:
        values["log_sd"] = constant("log_sd", np.log(sd))
    if "transition" in structure.slots:
        values["transition"] = constant("transition", near * (1.5 if structure.is_shared else 3.0))
    if structure.kind == "ar1":
        per_unit = np.sign(rho) * np.abs(rho) ** (1 / np.median(panel.gap[panel.position > 0]))
        values["rho"] = np.arcsin(per_unit if structure.negative else 2 * per_unit - 1)[:, None]
    if structure.kind == "cholesky":
        garp, first_lag = columns.by_slot["garp"], np.arange(structure.order) == 0
        if garp.ndim == 4:
            values["garp"] = garp[:, 0].mean(axis=1) * rho[:, None] / structure.order
        else:
            values["garp"] = np.kron(first_lag, constant("garp", rho))
        values["log_innovation_variance"] = constant("log_innovation_variance", np.log(0.4 * sd**2))
    # Near ρ = 1 all visits narrow one effect, which takes closer nodes.
    scale = np.where(structure.is_serial & (rho > 0.97), 1.25 * sd, sd)
    return np.concatenate([values[slot] for slot in parameters.spans], axis=1), scale


def _logistic(x: Floats, offset: Floats, event: Bools, used: Bools) -> tuple[Floats, Floats]:
    """A few Newton steps of a logistic regression, held finite by a weak ridge. Also return its residuals."""
    successes, trials, row = (used & event).astype(float), used.astype(float), np.arange(x.shape[1])
    coef = -np.ones((len(event), 1)) * (offset[:, None] @ x)[:, 0] / x.shape[1]
    if len(x) == 1:
        row, example = distinct(distinct_rows(np.column_stack([x[0], offset[0]])))
        x, offset, totals = x[:, example], offset[:, example], Totals(row, len(example))
        successes, trials = totals(successes.T).T, totals(trials.T).T
    for _ in range(_NEWTON_STEPS):
        p = special.expit(np.matvec(x, coef) + offset)
        curvature = (x.mT * (trials * p * (1 - p))[:, None]) @ x + 0.1 * np.eye(x.shape[-1])
        coef = coef + np.linalg.solve(curvature, x.mT @ (successes - trials * p)[..., None])[..., 0]
    return coef, used * (event - special.expit(np.matvec(x, coef) + offset).take(row, axis=1))


def _latent_correlation(residuals: Floats, position: Ints, lag: int) -> Floats:
    """Roughly the correlation of the latent responses `lag` steps apart, from that of their signs."""
    later, earlier = residuals[..., lag:] * (position[lag:] >= lag), residuals[..., :-lag]
    products = later * earlier
    squares = np.vecdot(later**2 + earlier**2, products != 0).sum(axis=1) / 2
    return np.sin(np.pi / 2 * products.sum(axis=(1, 2)) / np.maximum(squares, 1e-12))
