"""How a model writes its response, so that the same data are known in another form."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Floats, Ints

Recode = Callable[[Floats], Floats]


class ResponseForm(NamedTuple):
    """What a model's array of responses does not say itself.

    `trials` are those of a binomial response, and ones for a binary one. `categories` has the number that stands for
    each label, in the model's order, and `columns` names the last axis of a response that has several.
    """

    trials: Any = None
    weights: Floats | None = None
    is_proportion: bool = False
    categories: Mapping[str, float] | None = None
    columns: tuple[str, ...] = ()

    def to_counts(self, responses: Any) -> Floats:
        """Turn proportions into successes. Any other response stays as it is."""
        return np.rint(responses * self.trials) if self.is_proportion else np.asarray(responses, float)

    def from_counts(self, counts: Floats) -> Floats:
        return counts / self.trials if self.is_proportion else counts


class Pairing(NamedTuple):
    """How one model's data stand to another's: `recode(counts)[order]` of the second are the counts of the first.

    `sign` is −1 where the two take the outcomes in opposite directions, as when one counts the other's failures.
    """

    order: Ints
    recode: Recode = np.asarray
    sign: int = 1


def recodings(source: ResponseForm, target: ResponseForm) -> Iterator[tuple[Recode, int]]:
    """The ways in which the counts of `source` may be those of `target` written otherwise, each with its sign."""
    if source.columns != target.columns and sorted(source.columns) == sorted(target.columns):
        yield (lambda counts: counts[..., [source.columns.index(name) for name in target.columns]]), 1
    if source.categories and target.categories and len(source.categories) == len(target.categories):
        own, wanted = (np.array(list(each.values())) for each in (source.categories, target.categories))
        ranks = np.argsort(own)

        def to(numbers: Any) -> Recode:
            return lambda counts: np.asarray(numbers, float)[ranks[np.searchsorted(own[ranks], counts)]]

        if set(source.categories) == set(target.categories):
            is_reversed = list(source.categories) == list(target.categories)[::-1]
            yield to([target.categories[label] for label in source.categories]), -1 if is_reversed else 1
        yield to(wanted), 1
        yield to(wanted[::-1]), -1
    yield np.asarray, 1
    if source.trials is not None and target.trials is not None:
        yield (lambda counts: source.trials - counts), -1
