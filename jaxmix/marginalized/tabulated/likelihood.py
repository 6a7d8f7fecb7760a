"""The likelihoods of some datasets on one panel, cut into parts that fit the cache."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.integration.structure import Structure, Wiring
from jaxmix.marginalized.tabulated.part import Part, Value
from jaxmix.marginalized.tabulated.patterns import Steps, find_patterns
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.threads import stop_if_abandoned

# Values in the largest array of a part. A dataset whose subjects share rows is cut up only past the second size.
_VALUES_PER_PART, _VALUES_OF_WHOLE_DATASET = 1 << 18, 1 << 21
_MOST_PATTERNS = 1 << 15
_LARGE_BLOCK = 30 << 20
# Parts are laid out anew once no more than this share of their datasets is still wanted.
_WORTH_A_LAYOUT = 0.5


class Evaluation(NamedTuple):
    """`total` and `gradient` are by dataset, `logliks` by pattern, and `values` by part. The unwanted are void."""

    total: Floats
    gradient: Floats
    logliks: Floats
    values: list[tuple[Part, Value]]


class Likelihoods:
    """`matrix` has one dataset or all. `size` is that of a state, from `grids.values_per_entry`."""

    def __init__(self, structure: Structure, wiring: Wiring, steps: Steps, matrix: Floats, codes: Any, size: int):
        # Freeing one large block has glibc keep freed memory, and not fault in each temporary array anew.
        np.empty(_LARGE_BLOCK, np.uint8)
        self.model, self.total = (structure, wiring, matrix, steps.gap), len(codes)
        self.patterns = patterns = find_patterns(structure, steps, codes)
        has_own_rows = 2 * (steps.rows.max() + 1) > steps.rows.size
        entries = 3 * patterns.lengths if has_own_rows else 3 + patterns.lengths * structure.is_serial
        self._cost = np.maximum(entries * size // 3, _VALUES_PER_PART // _MOST_PATTERNS)
        self._most = _VALUES_PER_PART // 2 if has_own_rows else _VALUES_OF_WHOLE_DATASET
        self._held = np.ones(self.total, bool)
        self._whole = self._parts = self._lay_out(self._held)

    def _lay_out(self, wanted: Bools) -> list[tuple[Any, Part]]:
        chosen = np.flatnonzero(wanted[self.patterns.dataset])
        dataset, cost = self.patterns.dataset[chosen], self._cost[chosen]
        own = np.bincount(dataset, cost).astype(int)
        before, pieces = (np.cumsum(own) - own)[dataset], np.ceil(own / self._most)[dataset]
        piece = (np.cumsum(cost) - cost - before) * pieces // own[dataset]
        breaks = np.flatnonzero((np.diff(before // _VALUES_PER_PART) != 0) | (np.diff(piece) != 0)) + 1
        return [(each, Part(*self.model, self.patterns.select(each))) for each in np.split(chosen, breaks)]

    def _parts_for(self, wanted: Bools) -> Iterable[tuple[Any, Part]]:
        if (wanted & ~self._held).any():
            self._held, self._parts = np.ones(self.total, bool), self._whole
        needed = [each for each in self._parts if wanted[each[1].datasets].any()]
        if wanted.sum() <= _WORTH_A_LAYOUT * len(np.unique(np.concatenate([part.datasets for _, part in needed]))):
            self._held, self._parts = wanted.copy(), self._lay_out(wanted)
            return self._parts
        return needed

    def __call__(self, theta: Floats, rule: Rule, ceiling: float, wanted: Bools, slopes: bool = True) -> Evaluation:
        found = Evaluation(np.zeros(self.total), np.zeros_like(theta), np.zeros(len(self._cost)), [])
        for patterns, part in self._parts_for(wanted):
            stop_if_abandoned()
            value = part(theta, rule, ceiling, slopes)
            found.total[part.datasets] += value.total
            found.logliks[patterns] = value.logliks
            found.values.append((part, value))
            if slopes:
                found.gradient[part.datasets] += value.gradient
        return found

    def by_dataset(self, values: Floats) -> Floats:
        """Add up the patterns' values over the subjects."""
        return np.bincount(self.patterns.dataset, self.patterns.count * values, self.total)

    def by_subject(self, values: Floats) -> Floats:
        """Give each subject its pattern's values, in an array (datasets, subjects, ...)."""
        return np.concatenate([values, np.zeros_like(values[:1])]).take(self.patterns.of_subject, axis=0)

    def sd_range(self, found: Evaluation) -> Floats:
        """The least and the greatest standard deviation at an observed visit, (datasets, 2)."""
        least, greatest = np.full(self.total, np.inf), np.zeros(self.total)
        for part, value in found.values:
            seen = (part.layout.link_count > 0) & (value.sd > 0)
            owner = part.datasets[part.layout.link_dataset[seen]]
            np.minimum.at(least, owner, value.sd[seen])
            np.maximum.at(greatest, owner, value.sd[seen])
        return np.column_stack([least, greatest])
