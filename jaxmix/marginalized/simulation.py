"""Drawing responses from a marginalized model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError
from jaxmix.marginalized.design.terms import Columns
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed, draw_replicates

_VALUES_AT_ONCE = 1 << 20


def simulate(
    integrator: Integrator, theta: Floats, columns: Columns | Callable[[slice], Columns], n: int, seed: Seed, start: int
) -> NDArray[Any]:
    """Draw the categories' codes, (n, rows). `columns` may be those of each chunk."""
    parameters = integrator.parameters
    steps, axes = len(integrator.panel), integrator.structure.axes
    size = steps * (axes + 1)

    def draw(rng: np.random.Generator, count: int) -> Floats:
        return np.concatenate([rng.standard_normal((count, steps, axes)), rng.random((count, steps, 1))], axis=-1)

    whole_number("The number of datasets", n, 1)
    codes = np.empty((n, len(integrator.panel.step_of_row)), np.int16)
    chunk = max(1, _VALUES_AT_ONCE // size)
    for first in range(0, n, chunk):
        rows = slice(first, min(first + chunk, n))
        if callable(columns) or not first:
            predictors = integrator.predictors(
                parameters.matrix(columns(rows) if callable(columns) else columns), theta
            )
            delta = integrator.delta_and_sd(predictors)[0]
            if not np.isfinite(delta).all():
                raise ModelError("The parameters are too extreme to simulate from. Check the units of the covariates.")
            parts = integrator.structure.split(predictors[:, :-1])
        noise = draw_replicates(draw, rows.stop - first, seed, start + first, size)
        logits = delta + _effects(integrator, parts, noise[..., :-1])
        codes[rows] = _responses(integrator, parts, logits, noise[..., -1:])[:, integrator.panel.step_of_row]
    return parameters.categories.numbers[codes]


def _later_steps(integrator: Integrator) -> Sequence[Ints]:
    """The second step of every subject that has one, then the third, and so on."""
    position = integrator.panel.position
    return np.split(np.argsort(position, kind="stable"), np.cumsum(np.bincount(position))[:-1])[1:]


def _effects(integrator: Integrator, parts: dict[str, Floats], normal: Floats) -> Floats:
    """The random effects, of shape (datasets, steps, axes)."""
    structure, panel = integrator.structure, integrator.panel
    if not structure.has_effects:
        return np.zeros_like(normal)
    if structure.kind == "cholesky":
        effect = normal * np.exp(parts["log_innovation_variance"] / 2)
        for position, steps in enumerate(_later_steps(integrator), start=1):
            for lag in range(min(position, structure.order)):
                effect[:, steps] += parts["garp"][:, steps, lag, None] * effect[:, steps - lag - 1]
        return effect
    if structure.is_shared:
        effect = normal[:, panel.starts[panel.subject]]
    else:
        effect, correlation = normal.copy(), structure.rho(np.sin(parts["rho"])) ** panel.gap[:, None]
        for steps in _later_steps(integrator):
            carried = correlation[:, steps]
            effect[:, steps] = carried * effect[:, steps - 1] + np.sqrt(1 - carried**2) * normal[:, steps]
    if structure.family == "nominal":
        factor = np.zeros((structure.axes, structure.axes))
        factor[np.tril_indices(structure.axes)] = parts["factor"][0, 0]
        effect = effect @ factor.T
    return effect * np.exp(parts["log_sd"])


def _responses(integrator: Integrator, parts: dict[str, Floats], logits: Floats, uniform: Floats) -> Ints:
    family = integrator.structure.family
    if family == "ordinal":
        return (uniform > special.expit(logits)).sum(axis=-1)
    if family == "nominal":
        probability = special.softmax(np.concatenate([logits, np.zeros_like(uniform)], axis=-1), axis=-1)
        return (uniform > probability.cumsum(axis=-1)[..., :-1]).sum(axis=-1)
    margin = (logits - special.logit(uniform))[..., 0]
    if "transition" in parts:
        for steps in _later_steps(integrator):
            margin[:, steps] += parts["transition"][:, steps, 0] * (margin[:, steps - 1] > 0)
    return (margin > 0).astype(np.int16)
