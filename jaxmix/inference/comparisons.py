"""The usual families of contrasts among some means, as weights with labels."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmix.data.label_order import order_of_text
from jaxmix.errors import ModelError, SizeLimitError, check_choice, listed
from jaxmix.inference.contrasts import read_contrasts
from jaxmix.numerics.arrays import Ints

MOST_CONTRASTS = 200_000

METHODS = ("pairs", "dunnett", "consecutive", "poly")

_SYNONYMS = {"pairwise": "pairs", "control": "dunnett", "trt.vs.ctrl": "dunnett", "consec": "consecutive"}
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


class Comparisons(NamedTuple):
    """`weights` has a row for each of `labels`, and a column for each mean."""

    labels: list[str]
    weights: sparse.csr_array


def method_name(method: Any) -> str:
    name = _SYNONYMS.get(str(method).lower(), str(method).lower())
    check_choice("contrast", name, [*METHODS, "interaction"])
    return name


def level_name(level: Any) -> str:
    """A level as text, so that 2, 2.0 and "2" name the same one. Those of several factors are joined by ':'."""
    if isinstance(level, tuple):
        return ":".join(map(level_name, level))
    if isinstance(level, pd.Timestamp):
        return str(level).removesuffix(" 00:00:00")
    return f"{level:.12g}" if isinstance(level, float | np.floating) else str(level)


def check_count(count: int) -> None:
    if count > MOST_CONTRASTS:
        raise SizeLimitError(f"{count:,} pairs are past the limit of {MOST_CONTRASTS:,}. Choose some levels with at=.")


def differences(first: Ints, second: Ints, size: int) -> sparse.csr_array:
    """The weights of each `first` mean minus its `second`."""
    identity = sparse.eye_array(size, format="csr")
    return identity[first] - identity[second]


def among(names: Sequence[str], method: str, ref: str | None, sign: str) -> Comparisons:
    """One of `METHODS`. A difference reads later minus earlier, and `ref` counts as the first level."""
    size = len(names)
    order = order_of_text(names) if method in ("poly", "consecutive") else np.arange(size)
    if method == "poly":
        return Comparisons(list(_DEGREES[: size - 1]), sparse.csr_array(_polynomials(size)[:, np.argsort(order)]))
    order = order[np.argsort([names[index] != ref for index in order], kind="stable")]
    if method == "pairs":
        check_count(math.comb(size, 2))
        earlier, later = np.triu_indices(size, 1)
    else:
        later = np.arange(1, size)
        earlier = later - 1 if method == "consecutive" else 0 * later
    earlier, later = order[earlier], order[later]
    labels = [
        f"{names[one]} {sign} {names[other]}" for one, other in zip(later.tolist(), earlier.tolist(), strict=True)
    ]
    return Comparisons(labels, differences(later, earlier, size))


def interaction(cells: pd.MultiIndex, methods: Sequence[str], refs: Mapping[str, str], sign: str) -> Comparisons:
    """The products of one contrast for each factor of `cells`, which must be crossed."""
    levels = [[level_name(level) for level in cells.unique(name)] for name in cells.names]
    if math.prod(map(len, levels)) != len(cells):
        raise ModelError(f"{listed(cells.names)} are nested, so they have no interaction. Compare within by=.")
    parts = [among(*own, sign) for own in zip(levels, methods, map(refs.get, cells.names), strict=True)]
    check_count(math.prod(len(part.labels) for part in parts))
    labels = [":".join(f"({label})" for label in own) for own in product(*(part.labels for part in parts))]
    weights = sparse.csr_array(reduce(sparse.kron, (part.weights for part in parts)))
    weights.eliminate_zeros()
    return Comparisons(labels, weights)


def custom(names: Sequence[str], weights: Any) -> Comparisons:
    """Weights by level or in the levels' order, for one contrast or for several by label."""

    def by_name(own: Any) -> Any:
        if isinstance(own, Mapping | pd.Series):
            return {level_name(key): by_name(value) for key, value in own.items()}
        return [by_name(entry) for entry in own] if isinstance(own, list | tuple) else own

    given = weights.rename(columns=level_name) if isinstance(weights, pd.DataFrame) else by_name(weights)
    labels, rows = read_contrasts(names, given, noun="compared level")
    return Comparisons(labels, sparse.csr_array(rows))


def _polynomials(size: int) -> Any:
    """The orthogonal polynomials on equally spaced levels, in the smallest whole numbers, as tables print them."""
    x = np.array([Fraction(2 * index - size + 1, 2) for index in range(size)])
    rows = [0 * x + 1, x]
    for degree in range(1, min(size - 1, len(_DEGREES))):
        rows.append(x * rows[-1] - Fraction(degree**2 * (size**2 - degree**2), 4 * (4 * degree**2 - 1)) * rows[-2])
    whole = [row * math.lcm(*(value.denominator for value in row)) for row in rows[1:size]]
    return np.array([row / math.gcd(*map(int, row)) for row in whole], float).reshape(-1, size)
