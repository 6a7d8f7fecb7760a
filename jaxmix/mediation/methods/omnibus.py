"""Tests of all the levels of an exposure at once."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.inference.uncertainty import f_tail
from jaxmix.mediation.design.estimands import Estimands
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.effects import Scenarios, chains_of
from jaxmix.mediation.equations.estimate import estimate
from jaxmix.mediation.equations.records import Estimate, Sample
from jaxmix.mediation.equations.system import Equation, System
from jaxmix.mediation.methods.kernels import delta
from jaxmix.mediation.methods.problem import residual_df
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.linalg import solve


@dataclass(frozen=True)
class Hypotheses:
    """Sets of coefficients that may all be zero, and after them the total effects.

    Those are tested as the exposure's coefficients in the `total` regression where there is one, and otherwise as the
    effects `totals`, by the delta method.
    """

    sets: tuple[tuple[int, ...], ...]
    total: System | None
    totals: tuple[int, ...]


def total_regression(design: Design) -> System | None:
    """The regression of the outcome without the mediators, where its coefficients are the total effects."""
    roles, system = design.roles, design.system
    if not roles.m or not roles.linear or roles.moderation or roles.group or system.pooled:
        return None
    if len(set(map(frozenset, roles.adjusted_for))) > 1:
        return None
    return replace(system, equations=(Equation(system.responses[-1:], system.equations[0].predictors),))


def wald_statistics(
    system: System, hypotheses: Hypotheses, fitted: Estimate, sample: Sample, scenarios: Scenarios
) -> Array:
    """b'V⁻¹b for each hypothesis."""

    def statistic(coef: Array, vcov: Array, chosen: tuple[int, ...]) -> Array:
        own = np.array(chosen)
        scale = jnp.sqrt(jnp.diagonal(vcov)[own])
        z = coef[own] / scale
        return jnp.sum(z * solve(vcov[own[:, None], own] / jnp.outer(scale, scale), z))

    found = [statistic(fitted.parameters.coef, fitted.vcov, own) for own in hypotheses.sets]
    if hypotheses.total is not None:
        total = estimate(hypotheses.total, sample)
        found.append(statistic(total.parameters.coef, total.vcov, hypotheses.totals))
    elif hypotheses.totals:
        values, vcov = delta(system, fitted, sample, scenarios)
        found.append(statistic(values, vcov, hypotheses.totals))
    return jnp.stack(found)


compiled_statistics = compiled(wald_statistics, static=["system", "hypotheses"], many_small=True)


class Omnibus:
    """An F test of each arrow, with every term that holds its cause, and of the total effect.

    An indirect path is zero if any of its arrows is, so its p-value is the largest of theirs: joint significance.
    """

    def __init__(self, estimands: Estimands) -> None:
        design = estimands.design
        roles, self._system, columns = design.roles, design.system, design.columns
        causes = {roles.x: columns.exposure, **{m: [own] for m, own in zip(roles.m, columns.mediators, strict=True)}}
        arrows: dict[tuple[str, str], list[int]] = {}
        for term, (own, column) in enumerate(zip(self._system.response_of, self._system.column_of, strict=True)):
            for cause in (name for name in causes if set(causes[name]) & set(self._system.factors(column))):
                arrows.setdefault((cause, roles.responses[own]), []).append(term)
        total, effects = total_regression(design), estimands.effects.values()
        totals = tuple(own for own, effect in enumerate(effects) if effect.part == "total" and not roles.moderation)
        totals = totals if total is None else tuple(total.position[0, columns.exposure].tolist())
        self.hypotheses = Hypotheses(tuple(map(tuple, arrows.values())), total, totals)
        self._num_df = np.array([len(own) for own in (*self.hypotheses.sets, totals) if own])
        self._response = [roles.responses.index(response) for _, response in arrows]
        chains = chains_of(len(roles.m), roles.serial) or [(0,)] * len(roles.m)
        paths = [[roles.m[own] for own in chain] for chain in sorted(chains, key=lambda chain: (len(chain), chain))]
        self._steps = [[list(arrows).index(pair) for pair in pairwise([roles.x, *path, roles.y])] for path in paths]
        self.names = (
            *("direct" if pair == (roles.x, roles.y) else f"{pair[1]} ~ {pair[0]}" for pair in arrows),
            *["total"] * bool(totals),
            *("indirect" + f":{'>'.join(path)}" * (len(paths) > 1) for path in paths),
        )

    def tests(self, statistics: Floats, rows: Any, clusters: Any) -> dict[str, Floats]:
        """The columns of the table, with a last axis along `names`."""
        den_df, total = residual_df(self._system, rows, clusters)[..., self._response], self.hypotheses.total
        if self.hypotheses.totals:
            by_delta = np.full((*den_df.shape[:-1], 1), np.inf) if self._system.errors != "cluster" else den_df[..., :1]
            den_df = np.concatenate(
                [den_df, by_delta if total is None else residual_df(total, rows, clusters)], axis=-1
            )
        num_df, den_df, f = np.broadcast_arrays(1.0 * self._num_df, den_df, statistics / self._num_df)
        p, blank = (
            np.stack([f_tail(*(v[..., own] for v in (num_df, den_df, f))) for own in range(f.shape[-1])], -1),
            np.full((*f.shape[:-1], len(self._steps)), np.nan),
        )
        joint = [p[..., steps].max(axis=-1, keepdims=True) for steps in self._steps]
        columns = {"num_df": num_df, "den_df": den_df, "f": f}
        return {name: np.concatenate([own, blank], -1) for name, own in columns.items()} | {
            "p": np.concatenate([p, *joint], -1)
        }
