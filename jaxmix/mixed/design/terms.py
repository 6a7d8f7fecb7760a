"""The covariance structure that a random term asks for."""

import numpy as np

from jaxmix.data.columns import positions
from jaxmix.errors import DataWarning, ModelError, warn
from jaxmix.formula.design import Design
from jaxmix.formula.functions import FACTORS
from jaxmix.formula.parser import Expression, RandomTerm
from jaxmix.mixed.covariance.correlated import Autoregressive, CompoundSymmetry
from jaxmix.mixed.covariance.structures import Covariance, Diagonal, Spherical, Unstructured
from jaxmix.mixed.design.source import Source
from jaxmix.mixed.design.visits import visit_positions, visits_in_order


def term_structures(term: RandomTerm, recipe: Design, source: Source, notes: list[str]) -> tuple[Covariance, ...]:
    """The independent blocks of a term's covariance."""
    size = len(recipe.names)
    if term.structure in ("cs", "ar1"):
        _check_columns(term, recipe)
    if size == 1 or (term.structure == "diag" and not term.homogeneous):
        return (Diagonal(1),) * size
    if term.structure == "diag":
        return (Spherical(size),)
    if term.structure == "us" or (size == 2 and not term.homogeneous):
        return (Unstructured(size),)
    if term.structure == "cs":
        return (CompoundSymmetry(size, term.homogeneous),)
    return (Autoregressive(size, term.homogeneous, _times(recipe, source, notes)),)


def _check_columns(term: RandomTerm, recipe: Design) -> None:
    """The usual slips are a visit that is a number, and an intercept beside it."""
    numbers = [name for name in recipe.variables if name not in recipe.levels]
    if len(recipe.names) == len(numbers) == 1:
        raise ModelError(
            f"{term} has the single effect '{recipe.names[0]}', a slope, and so nothing to correlate. For an effect "
            f"at each of its values, write 0 + factor({numbers[0]})."
        )
    if "Intercept" in recipe.names and recipe.levels:
        warn(
            f"{term} gives its structure to an intercept and contrasts. For an effect at each level, begin with '0 +'.",
            DataWarning,
        )


def _times(recipe: Design, source: Source, notes: list[str]) -> tuple[int, ...]:
    """The place of each column in time. That is its own place, unless the columns are visits."""
    factors = [node for block in recipe.blocks for node, _ in block]
    is_one_factor = len(factors) == len(recipe.levels) == 1 and "Intercept" not in recipe.names
    if not is_one_factor or (len(factors[0].parts) > 1 and not factors[0].is_call(*FACTORS)):
        return tuple(range(len(recipe.names)))
    ((name, levels),) = recipe.levels.items()
    visit = Expression(str(factors[0]), (name,))
    in_order = visits_in_order(visit, source.rows.frame, "ar1", notes).levels
    times = visit_positions(visit, in_order, source.visits.get(name), "ar1", notes)
    # Stated levels have put the columns in order already.
    times = times if len(factors[0].parts) > 1 else times[positions(levels, in_order)]
    # Lags that are all even could not show the sign of ρ.
    return tuple((times // np.gcd.reduce(times)).tolist())
