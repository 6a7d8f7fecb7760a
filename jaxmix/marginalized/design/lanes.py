"""Laying sequences of unequal length end to end in lanes of one length, so that few cells are padding."""

import numpy as np

from jaxmix.numerics.arrays import Ints, bucket

_SHORTEST_LANE = 12
_FULL_ENOUGH = 0.85


def pack(starts: Ints, lengths: Ints) -> Ints:
    """Return an array of shape (lanes, length) that holds each `range(start, start + length)` unbroken, and −1."""
    longest = int(lengths.max())
    options = [bucket(longest, _SHORTEST_LANE)]
    while options[-1] < 3 * longest and _fill(lengths, options[-1]) < _FULL_ENOUGH:
        options.append(bucket(options[-1] + 1))
    capacity = max(options, key=lambda option: _fill(lengths, option))

    waiting = {int(length): starts[lengths == length] for length in np.unique(lengths)}
    lanes = []
    for pattern, repeats in _patterns(lengths, capacity):
        cells, used = np.full((repeats, capacity), -1), 0
        for length, count in pattern.items():
            taken, waiting[length] = np.split(waiting[length], [repeats * count])
            cells[:, used : used + count * length] = (taken[:, None] + np.arange(length)).reshape(repeats, -1)
            used += count * length
        lanes.append(cells)
    return np.concatenate(lanes)


def _fill(lengths: Ints, capacity: int) -> float:
    return lengths.sum() / (capacity * sum(repeats for _, repeats in _patterns(lengths, capacity)))


def _patterns(lengths: Ints, capacity: int) -> list[tuple[dict[int, int], int]]:
    """First fit, longest first: how many sequences of each length a lane holds, and how many lanes are like it."""
    left = {length: count for length, count in reversed(list(enumerate(np.bincount(lengths).tolist()))) if count}
    patterns = []
    while left:
        pattern, room = {}, capacity
        for length, count in left.items():
            if length <= room:
                pattern[length] = min(count, room // length)
                room -= pattern[length] * length
        repeats = min(left[length] // count for length, count in pattern.items())
        left = {length: rest for length, count in left.items() if (rest := count - repeats * pattern.get(length, 0))}
        patterns.append((pattern, repeats))
    return patterns
