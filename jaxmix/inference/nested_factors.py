"""Fixed factors that are nested in others, and the weight of each combination of their levels in a marginal mean."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import combine, factor, positions
from jaxmix.errors import ModelError, listed
from jaxmix.numerics.arrays import Floats, Ints


class Nest(NamedTuple):
    """The factors that are nested or have others nested in them, outermost first, each with its `parents`.

    `codes` lists the combinations that exist. The levels within the same parents share those parents' weight equally.
    """

    parents: dict[str, list[str]]
    codes: dict[str, Ints]
    weights: Floats


def find_nest(
    frame: pd.DataFrame, levels: Mapping[str, pd.Index], terms: Sequence[Sequence[str]], focal: Sequence[str]
) -> Nest:
    """Find the nesting among factors, whose codes count their chosen `levels`. `terms` has each term's variables.

    A factor is nested in another if its levels determine the other's, or if it has no term without the other.
    """
    codes, chosen = {}, {}
    for name, own in levels.items():
        coded = factor(frame[name])
        if (found := positions(own, coded.levels)).min() >= 0:
            codes[name], chosen[name] = coded.codes, found

    def determines(inner: str, outer: str) -> bool:
        return bool(combine([codes[inner], codes[outer]]).max() == codes[inner].max())

    def only_with(inner: str, outer: str) -> bool:
        return all(outer in term for term in terms if inner in term)

    def is_parent(outer: str, inner: str) -> bool:
        if determines(inner, outer):
            return not determines(outer, inner) or list(codes).index(outer) < list(codes).index(inner)
        # Labels that recur under several parents can be compared only across all of those.
        if inner in focal and outer not in focal:
            return False
        return only_with(inner, outer) and not only_with(outer, inner) and not determines(outer, inner)

    parents = {inner: [outer for outer in codes if outer != inner and is_parent(outer, inner)] for inner in codes}
    involved = {name for inner, outer in parents.items() if outer for name in (inner, *outer)}
    if not involved:
        return Nest({}, {}, np.ones(1))
    return _combinations(pd.DataFrame(codes), chosen, {name: parents[name] for name in codes if name in involved})


def _combinations(data: pd.DataFrame, chosen: Mapping[str, Ints], parents: Mapping[str, list[str]]) -> Nest:
    table, ordered = pd.DataFrame(index=[0]), dict[str, list[str]]()
    while waiting := [name for name in parents if name not in ordered]:
        name = min(waiting, key=lambda name: len(set(parents[name]) - set(ordered)))
        ordered[name] = outer = [parent for parent in parents[name] if parent in ordered]
        present = data[[*outer, name]].drop_duplicates()
        # Parents that never meet are an empty cell, which stays in the grid to blank the means that need it.
        table = table.merge(present, "left", outer) if outer else table.merge(present, "cross")
        table[name] = pd.Index(chosen[name]).get_indexer(table[name].fillna(chosen[name][0]))
        data[name] = pd.Index(chosen[name]).get_indexer(data[name])
        table = table[table[name] >= 0]
    if table.empty:
        raise ModelError(f"The data have none of the combinations of {listed(ordered)} that at= asks for.")
    siblings = [table.groupby(outer)[name].transform("nunique") for name, outer in ordered.items() if outer]
    return Nest(ordered, {name: table[name].to_numpy() for name in ordered}, 1 / np.prod(siblings, axis=0))
