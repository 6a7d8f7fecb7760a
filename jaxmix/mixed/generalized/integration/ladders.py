"""Which methods of integration a design allows."""

from typing import NamedTuple

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.generalized.integration.rules import BASE, LAPLACE, Kind, Method, Scheme
from jaxmix.numerics.arrays import Ints, pad

Ladder = tuple[Method, ...]
"""One method, or Laplace's and then those to which its measured error can send a dataset."""

_MOST_EFFECTS = 4
# The nodes per effect, by the number of effects in a group.
_INNERMOST = {
    1: (9, 15, 25, 41, 67, 109, 177, 287),
    2: (5, 9, 15, 25, 41, 67),
    3: (4, 6, 9, 14, 22, 35),
    4: (4, 6, 9, 14),
}
# Under heavy tails, two coarser rules could agree although neither reaches a group's second mode.
_REACHING_FAR = _INNERMOST[1][3:]
# An outer effect is seen through whole groups, so its posterior is the more nearly normal one.
_OUTER = (3, 5, 7, 11, 17, 27, 43, 69, 111, 177, 287)
_MOST_IN_CHAIN = {2: 287, 3: 69, 4: 25}
_IN_HYBRID = {1: (7, 11, 17, 27, 43, 69, 111, 177), 2: (5, 8, 13, 21, 34, 55)}
_LARGEST_STATED = 100_000
# The slack of two nested rules, of more, and of those that are costly or lie within a method with an error of its own.
_NESTED, _DEEP, _LOOSE = 5.0, 10.0, 50.0

PROPAGATION = Method(Scheme(Kind.PROPAGATION), (_INNERMOST[1][1:],), _LOOSE)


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
    if method.kind is Kind.HYBRID:
        return (LAPLACE, *_hybrids(nesting, shape), *[propagation_for(nesting, shape)] * shape.concave)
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
        scheme, counts = Scheme(Kind.QUADRATURE, order.nested), [_INNERMOST[widths[0]], *[_OUTER] * len(widths[1:])]
        if shape.heavy_tails and widths == [1]:
            counts = [_REACHING_FAR]
        if len(widths) == 1:
            return Method(scheme, tuple(counts), 1.0 if widths[0] <= 2 else _LOOSE, shape.heavy_tails)
        affordable = tuple(tuple(count for count in own if count <= _MOST_IN_CHAIN[sum(widths)]) for own in counts)
        return Method(scheme, affordable, _NESTED if sum(widths) == 2 else _DEEP, shape.heavy_tails)
    most_levels = max(nesting.by_size, key=lambda index: groupings[index].count)
    return _hybrids(nesting, shape)[0] if len(groupings) > 1 and groupings[most_levels].width in _IN_HYBRID else None


def _hybrids(nesting: Nesting, shape: Shape) -> list[Method]:
    """One for each grouping that allows it, from the most levels to the fewest."""
    by_levels = sorted(nesting.by_size, key=lambda index: -nesting.design.groupings[index].count)
    return [method for index in by_levels if (method := hybrid_over(nesting, index, shape))]


def hybrid_over(nesting: Nesting, index: int, shape: Shape) -> Method | None:
    """Quadrature over one grouping and Laplace over the rest, or None if it has too many effects."""
    counts = _IN_HYBRID.get(nesting.design.groupings[index].width)
    return Method(Scheme(Kind.HYBRID, (index,)), (counts,), _LOOSE, shape.heavy_tails) if counts else None


def propagation_for(nesting: Nesting, shape: Shape) -> Method:
    """It is corrected by quadrature where every grouping allows that."""
    counts = _IN_HYBRID.get(max(grouping.width for grouping in nesting.design.groupings))
    if not counts or nesting.design.has_related or not shape.concave:
        return PROPAGATION
    return Method(Scheme(Kind.CORRECTED), (*PROPAGATION.counts, counts), _LOOSE)


def _fixed(nesting: Nesting, method: Method | None, nagq: int) -> Method:
    if method is None:
        raise ModelError(
            f"nagq={nagq} asks for quadrature, which needs independent levels, and at most {_MOST_EFFECTS} effects in "
            f"one grouping factor or in nested ones, or at most {max(_IN_HYBRID)} in the factor with the most levels. "
            "Leave it out to have the method chosen."
        )
    effects = sum(nesting.design.groupings[index].width for index in method.scheme.levels)
    if nagq > (most := min(method.counts[0][-1], int(_LARGEST_STATED ** (1 / effects)))):
        raise ModelError(f"nagq can be at most {most} for this model. Leave it out to have the nodes chosen.")
    return Method(method.scheme, ((nagq,),) * len(method.scheme.levels))


def innermost_nodes(ladder: Ladder, method: Ints, rung: Ints) -> Ints:
    """The nodes per effect at the innermost level of some fits."""
    table = [pad(np.array(own.counts[0] if own.scheme.levels else [1] * BASE), BASE) for own in ladder]
    return np.array(table)[method, rung % BASE]
