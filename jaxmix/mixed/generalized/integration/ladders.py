"""Which methods of integration a design allows."""

import math
from typing import NamedTuple

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.generalized.integration.rules import LAPLACE, Kind, Method, Scheme
from jaxmix.numerics.arrays import Ints

Ladder = tuple[Method, ...]
"""One method, or Laplace's and then those to which its measured error can send a dataset."""

_MOST_EFFECTS = 4
_MOST_IN_HYBRID = 2
_LARGEST_PRODUCT = 60_000
_ALONE = {
    1: (9, 15, 25, 41, 67, 109, 177, 287),
    2: (5, 9, 15, 25, 41, 67),
    3: (4, 6, 9, 14, 22, 35),
    4: (4, 6, 9, 14),
}
# An outer effect is seen through whole groups, so its posterior is the more nearly normal one.
_INNER, _OUTER = (5, 9, 15, 25, 41, 67, 109, 177, 287), (3, 5, 7, 9, 13, 19, 27, 41, 61)
_IN_HYBRID = {1: (7, 11, 17, 27, 43, 69, 111, 177), 2: (5, 8, 13, 21, 34, 55)}
_IN_PROPAGATION = (15, 25, 41, 67, 109)
# The slack of two nested rules, of more, and of those within a method that has an error of its own.
_NESTED, _COSTLY, _INEXACT = 5.0, 10.0, 50.0

PROPAGATION = Method(Scheme(Kind.PROPAGATION), tuple((count,) for count in _IN_PROPAGATION), _INEXACT)


class Shape(NamedTuple):
    """What the choice takes from the family. Rows are `separable` if each one's density has one random predictor."""

    concave: bool = True
    heavy_tails: bool = False
    separable: bool = True


def choose_ladder(nesting: Nesting, nagq: int | None, shape: Shape) -> Ladder:
    if nagq is not None and (isinstance(nagq, bool) or not isinstance(nagq, int | np.integer) or nagq < 1):
        raise ModelError(f"nagq must be None or a whole number of nodes, where 1 is Laplace, not {nagq!r}.")
    if nagq == 1 or not nesting.design.groupings:
        return (LAPLACE,)
    method = _with_nodes(nesting, shape)
    if nagq is not None:
        return (_fixed(nesting, method, int(nagq)),)
    if not shape.separable:
        return (method or LAPLACE,)
    if method is None:
        return (LAPLACE, PROPAGATION)
    if method.kind is Kind.HYBRID and shape.concave:
        return (LAPLACE, method, PROPAGATION)
    # For one or two effects of a lone factor, quadrature costs little more than finding out that it is needed.
    is_cheap = len(nesting.design.groupings) == 1 and nesting.design.groupings[0].width <= 2
    return (method,) if is_cheap or shape.heavy_tails else (LAPLACE, method)


def _with_nodes(nesting: Nesting, shape: Shape) -> Method | None:
    """Quadrature over every grouping, or else over that with the most levels, or else none."""
    groupings, order = nesting.design.groupings, nesting.order()
    if nesting.design.has_related:
        return None
    widths = [groupings[index].width for index in order.nested]
    if not order.crossed and sum(widths) <= _MOST_EFFECTS:
        scheme = Scheme(Kind.QUADRATURE, order.nested)
        if len(widths) == 1:
            rungs: list[tuple[int, ...]] = [(count,) for count in _ALONE[widths[0]]]
            return Method(scheme, tuple(rungs), 1.0 if widths[0] <= 2 else _INEXACT, shape.heavy_tails)
        rungs = [(inner, *[outer] * (len(widths) - 1)) for inner, outer in zip(_INNER, _OUTER, strict=True)]
        if sum(widths) == 2:
            return Method(scheme, tuple(rungs[1:]), _NESTED, shape.heavy_tails)
        affordable = [own for own in rungs if math.prod(map(pow, own, widths)) <= _LARGEST_PRODUCT]
        return Method(scheme, tuple(affordable), _COSTLY, shape.heavy_tails)
    leading = max(nesting.by_size, key=lambda index: groupings[index].count)
    if len(groupings) == 1 or groupings[leading].width > _MOST_IN_HYBRID:
        return None
    rungs = [(count,) for count in _IN_HYBRID[groupings[leading].width]]
    return Method(Scheme(Kind.HYBRID, (leading,)), tuple(rungs), _INEXACT, shape.heavy_tails)


def _fixed(nesting: Nesting, method: Method | None, nagq: int) -> Method:
    if method is None:
        raise ModelError(
            f"nagq={nagq} asks for quadrature, which needs independent levels, and at most {_MOST_EFFECTS} effects in "
            f"one grouping factor or in nested ones, or at most {_MOST_IN_HYBRID} in the factor with the most levels. "
            "Leave it out to have the method chosen."
        )
    effects = sum(nesting.design.groupings[index].width for index in method.scheme.levels)
    if nagq > (most := min(method.rungs[-1][0], int(_LARGEST_PRODUCT ** (1 / effects)))):
        raise ModelError(f"nagq can be at most {most} for this model. Leave it out to have the nodes chosen.")
    return Method(method.scheme, ((nagq,) * len(method.scheme.levels),))


def innermost_nodes(ladder: Ladder, method: Ints, rung: Ints) -> Ints:
    """The nodes per effect at the innermost level of some fits."""
    firsts = np.cumsum([0, *(len(own.rungs) for own in ladder)])
    return np.array([counts[0] for own in ladder for counts in own.rungs])[firsts[method] + rung]
