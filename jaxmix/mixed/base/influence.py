"""How much each group moves the estimates, by refitting without it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import positions
from jaxmix.errors import ModelError, SizeLimitError, listed
from jaxmix.mixed.base.new_rows import find_grouping
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.solvers.planning import plan_sparse
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.progress import in_steps
from jaxmix.results.noted import NotedTable

if TYPE_CHECKING:
    from jaxmix.mixed.base.fit import MixedFit

MOST_VALUES = 5e9

_VALUES_AT_ONCE = 1 << 24


class Units(NamedTuple):
    """What is left out in turn: each row's code, and the codes' labels. A refit handles about `cost` numbers."""

    codes: Ints
    labels: pd.Index
    cost: float


def groups_of(nesting: Nesting, group: str | None) -> Units:
    design = nesting.design
    index = int(np.argmin(nesting.order().counts)) if group is None else find_grouping(design, group)
    order = nesting.order()
    dense = len(design.names) + nesting.crossed_effects(order)
    cost = len(design.source.rows) + (sum(design.groupings[own].size for own in order.nested[:1]) + dense) * dense
    if plan := plan_sparse(nesting):
        cost = int(plan.memory) // 8
    return Units(design.groupings[index].codes, design.labels[index], cost)


def influence(fit: "MixedFit", standardize: Floats, units: Units, levels: Sequence[Any] | None) -> NotedTable:
    """See `LMMFit.influence`. `standardize` takes a change of the coefficients to independent standard errors."""
    design, (codes, labels, each) = fit.design, units
    chosen: Ints = np.arange(len(labels))
    if levels is not None:
        asked = pd.Index(np.atleast_1d(np.asarray(levels, object)).tolist())
        chosen = positions(asked, labels)
        if (chosen < 0).any() or not len(chosen):
            raise ModelError(f"'{labels.name}' has no level {listed(asked[chosen < 0])}. It has {listed(labels)}.")
    if len(chosen) * each > MOST_VALUES:
        raise SizeLimitError(
            f"Refitting this model without each of {len(chosen):,} levels of '{labels.name}' is past the limit of "
            f"{int(MOST_VALUES // each):,} refits at its size. Name those of interest with levels=, guided by ranef."
        )
    step, parts = max(1, _VALUES_AT_ONCE // len(fit.response)), []
    for own in in_steps(len(chosen), step, "refits"):
        left_out = chosen[own]
        observed = codes != left_out[:, None]
        batch = fit.model.fit_many(np.broadcast_to(fit.response, observed.shape), observed=observed)
        change = np.where(batch.estimable, fit.coef.to_numpy() - batch.coef, np.nan)
        distance = ((change @ standardize.T) ** 2).sum(1) / max(len(standardize), 1)
        dfbetas = {f"dfbetas[{name}]": column for name, column in zip(design.names, (change / batch.se).T, strict=True)}
        measures = pd.DataFrame({"cooks_distance": distance, **dfbetas, **batch.parameters})
        measures.loc[~batch.converged] = np.nan
        measures.insert(0, "rows", (~observed).sum(1))
        parts.append(measures.assign(converged=batch.converged))
    table = NotedTable(pd.concat(parts).set_axis(labels[chosen]))
    table.attrs["notes"] = []
    if failed := listed(table.index[~table["converged"]]):
        table.attrs["notes"].append(f"The model cannot be fitted without {failed}.")
    if needed := listed(table.index[table["converged"] & table["cooks_distance"].isna()]):
        table.attrs["notes"].append(
            f"Some coefficients cannot be estimated without {needed}, so their change is blank."
        )
    return table
