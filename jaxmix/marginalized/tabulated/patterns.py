"""Finding the subjects that have the same covariates and responses."""

from typing import NamedTuple

import numpy as np

from jaxmix.marginalized.integration.structure import Structure
from jaxmix.numerics.arrays import Bools, Floats, Ints

# Conditioning leaves equal covariates equal only up to rounding.
_RESOLUTION = 2.0**-36
_LARGEST_KEY = 1 << 62
_TABLE_PER_KEY = 16


def distinct(*keys: Ints) -> tuple[Ints, Ints]:
    """Number the distinct tuples of some whole numbers in their sorted order. Also return where one of each stands."""
    key = keys[0].astype(np.int64, copy=False)
    for each in keys[1:]:
        key = _joined(key, each, int(each.max(initial=0)) + 1)
    size = int(key.max(initial=0)) + 1
    if size <= _TABLE_PER_KEY * len(key):
        table = np.full(size, -1)
        table[key] = np.arange(len(key))
        occurring = np.flatnonzero(table >= 0)
        examples, table[occurring] = table[occurring], np.arange(len(occurring))
        return table[key], examples
    values, numbers = np.unique(key, return_inverse=True)
    examples = np.empty(len(values), int)
    examples[numbers] = np.arange(len(key))
    return numbers, examples


def _joined(key: Ints, digit: Ints, base: int) -> Ints:
    if (int(key.max(initial=0)) + 1) * base > _LARGEST_KEY:
        key = distinct(key.ravel())[0].reshape(key.shape)
    return key * base + digit


def distinct_rows(values: Floats) -> Ints:
    """Number the distinct rows of an array (..., columns) whose entries have about unit size."""
    rounded = np.rint(values.reshape(np.prod(values.shape[:-1]), values.shape[-1]).T / _RESOLUTION)
    varying = {column.tobytes(): column for column in rounded if column.min() < column.max()}
    keys = [np.unique(column, return_inverse=True)[1] for column in varying.values()]
    return distinct(np.zeros(rounded.shape[1], int), *keys)[0].reshape(values.shape[:-1])


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Each `range(start, start + length)` in turn."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


class Steps(NamedTuple):
    """A panel's steps, by subject and time. `rows` and `links`, of shape (datasets or 1, steps), number the distinct
    covariates of the whole model and of its dependence."""

    starts: Ints
    lengths: Ints
    gap: Floats
    rows: Ints
    links: Ints


class Patterns(NamedTuple):
    """The distinct subjects of some datasets, in the order of the datasets, and their visits end to end.

    `count` subjects have each pattern, and `of_subject`, of shape (datasets, subjects), says which they have. One that
    was never observed has −1. `step`, `code`, `row` and `link` describe the visits.
    """

    dataset: Ints
    count: Floats
    lengths: Ints
    step: Ints
    code: Ints
    row: Ints
    link: Ints
    of_subject: Ints

    def select(self, chosen: Ints) -> "Patterns":
        visits = ranges((np.cumsum(self.lengths) - self.lengths)[chosen], self.lengths[chosen])
        by_visit = self.step[visits], self.code[visits], self.row[visits], self.link[visits]
        return Patterns(self.dataset[chosen], self.count[chosen], self.lengths[chosen], *by_visit, self.of_subject)


def find_patterns(structure: Structure, steps: Steps, codes: Ints) -> Patterns:
    """`codes` is (datasets, steps), with −1 where nothing was observed."""
    (total, size), subjects = codes.shape, len(steps.starts)
    kept = _informative(structure, steps, codes)
    rows, links = (np.broadcast_to(each, codes.shape) for each in (steps.rows, steps.links))
    token = np.zeros((total, size + 1), np.int64)
    np.multiply(steps.rows * (structure.categories + 1) + 2 + codes, kept, out=token[:, :-1])
    key, base = np.repeat(np.arange(total)[:, None], subjects, axis=1), int(token.max()) + 1
    for position in range(steps.lengths.max()):
        key = _joined(key, token[:, np.where(position < steps.lengths, steps.starts + position, size)], base)
    number, example = distinct(key.ravel())
    dataset, subject = np.divmod(example, subjects)

    step, owner = ranges(steps.starts[subject], steps.lengths[subject]), np.repeat(dataset, steps.lengths[subject])
    is_kept = kept[owner, step]
    lengths = np.add.reduceat(is_kept, np.cumsum(steps.lengths[subject]) - steps.lengths[subject], dtype=int)
    seen, visits = lengths > 0, (owner[is_kept], step[is_kept])
    of_subject = np.where(seen, np.cumsum(seen) - 1, -1)[number].reshape(total, subjects)
    by_visit = visits[1], codes[visits].astype(int), rows[visits], links[visits]
    return Patterns(dataset[seen], np.bincount(number)[seen].astype(float), lengths[seen], *by_visit, of_subject)


def _informative(structure: Structure, steps: Steps, codes: Ints) -> Bools:
    """The observed steps, and those that a chain of effects must cross to reach one."""
    observed = codes >= 0
    if not structure.is_serial:
        return observed
    index = np.arange(codes.shape[1], dtype=np.int32)
    last = np.maximum.reduceat(np.where(observed, index, -1), steps.starts, axis=1)
    return index <= np.repeat(last, steps.lengths, axis=1)
