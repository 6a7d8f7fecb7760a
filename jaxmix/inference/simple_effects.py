"""The hypotheses that a term has no effect at one level of other variables, as contrasts of marginal means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from jaxmix.errors import ModelError, listed
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.reference_grid import ReferenceGrid, is_covariate, read_variables
from jaxmix.numerics.arrays import Floats

_RANK = 1e-9
_VALUES_PER_COLUMN = 3


def simple_effects(
    fixed: FixedEffects, by: str | Sequence[str], at: Mapping[str, Any]
) -> tuple[dict[tuple[Any, ...], Floats], list[str], list[str]]:
    """Rows of weights by the level of `by` and the term, with the variables of `by` and notes."""
    by, terms = read_variables(list(fixed.design.variables), by), fixed.term_variables
    sets = {frozenset(own): own for term in terms if (own := [name for name in term if name not in by])}
    if not sets:
        raise ModelError(f"The fixed part has no variable besides {listed(by)}, so there is nothing to test.")
    found: dict[tuple[Any, ...], dict[str, Floats]] = {}
    for key, names in sorted(sets.items(), key=lambda item: len(item[0])):
        values = {name: _spread_values(fixed, name) for name in names if is_covariate(fixed, name)}
        grid = ReferenceGrid(fixed, (), None, names, by, {**values, **at})
        (x, gap), cells = fixed.split(grid.matrix(fixed)), grid.cells.to_frame(index=False)
        for level, own in cells.groupby(by, sort=False, observed=True):
            margins = [own.groupby(sets[other], observed=True).ngroup() for other in sets if other < key]
            lower = np.hstack([np.ones((len(own), 1)), *(pd.get_dummies(margin) for margin in margins)])
            rows = _free_rows(lower, x[own.index], gap[own.index], fixed.basis.r_inverse)
            found.setdefault(level, {})[":".join(names)] = rows
    note = "Each term is tested with equal weights on the levels of the other factors, and covariates at their means."
    return {(*level, term): rows for level, own in found.items() for term, rows in own.items()}, by, [note]


def _spread_values(fixed: FixedEffects, name: str) -> list[Any]:
    """Enough values of a covariate to tell apart all the columns that it enters."""
    pairs = zip(fixed.design.terms, fixed.term_variables, strict=True)
    columns = sum(len(term.columns) for term, variables in pairs if name in variables)
    values = fixed.frame[name].drop_duplicates().sort_values()
    return values.iloc[np.unique(np.linspace(0, len(values) - 1, _VALUES_PER_COLUMN * columns).astype(int))].tolist()


def _free_rows(lower: Floats, x: Floats, gap: Floats, to_coef: Floats) -> Floats:
    """Independent contrasts of the cells that are estimable, orthonormal, and orthogonal to the `lower` margins."""
    size = np.abs(gap).max(0, initial=0)
    contrasts = linalg.null_space(np.hstack([lower, gap[:, size > 1] / size[size > 1]]).T, rcond=_RANK).T
    axes, sizes, _ = np.linalg.svd(contrasts @ x @ to_coef, full_matrices=False)
    return axes[:, sizes > _RANK * np.linalg.norm(x @ to_coef)].T @ contrasts @ x
