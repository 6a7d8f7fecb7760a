"""A table of animals and their parents to their additive relationships."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmix.data.columns import factor, place, positions
from jaxmix.data.conversion import standard
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.data.spelling import folded, tidy, without_zero_decimals
from jaxmix.errors import DataError, DataWarning, SizeLimitError, listed, warn
from jaxmix.mixed.relatedness.gene_flow import GeneFlow, inbreeding
from jaxmix.numerics.arrays import Floats, Ints

MOST_GENERATIONS = 1000
MOST_IN_A_MATRIX = 25_000

_CODES_FOR_UNKNOWN = frozenset(["0", "-1", "-9", "-99", "-999", "*", ".", "-", "?", "na", "nan", "none", "unknown"])
_COLUMNS_AT_ONCE = 256


class Pedigree:
    """The numerator relationship matrix A of the animals in `labels`, in which parents come before their offspring.

    `parents`, (2, animals), has the positions of the sires and the dams, and −1 for an unknown one.
    """

    notes: tuple[str, ...] = ()

    def __init__(self, labels: pd.Index, parents: Ints, generation: Ints) -> None:
        self.labels, self.parents, self._flow = labels, parents, GeneFlow(parents, generation)
        self._inbreeding, self.mendelian_variances = inbreeding(parents, generation)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        founders, inbred = (self.parents < 0).all(0).sum(), np.count_nonzero(self._inbreeding)
        return f"Pedigree({len(self):,} animals, {founders:,} founders, {inbred:,} inbred)"

    @property
    def inbreeding(self) -> pd.Series:
        """Each animal's coefficient of inbreeding."""
        return pd.Series(self._inbreeding, index=self.labels, name="inbreeding", copy=True)

    @property
    def generations(self) -> list[slice]:
        return self._flow.generations

    @property
    def diagonal(self) -> Floats:
        return 1 + self._inbreeding

    @property
    def logdet(self) -> float:
        """log det A."""
        return float(np.log(self.mendelian_variances).sum())

    @cached_property
    def inverse(self) -> sparse.csr_array:
        """A⁻¹, by Henderson's rules."""
        deviations = sparse.eye_array(len(self), format="csr") - self._flow.halves
        return (deviations.T @ sparse.diags_array(1 / self.mendelian_variances) @ deviations).tocsr()

    def times(self, columns: Floats) -> Floats:
        """A times columns of shape (animals, n)."""
        gathered = self._flow.ascend(np.array(columns, float, order="C"))
        return self._flow.descend(gathered * self.mendelian_variances[:, None])

    def between(self, rows: Ints, columns: Ints) -> Floats:
        """The entries of A at some positions."""
        if len(rows) * len(columns) > MOST_IN_A_MATRIX**2:
            raise SizeLimitError(
                f"The relationships of {len(rows):,} with {len(columns):,} animals are past the limit of "
                f"{MOST_IN_A_MATRIX:,} squared for a dense matrix. Name the animals of interest, or use `inverse`."
            )
        matrix = np.empty((len(rows), len(columns)))
        for first in range(0, len(columns) * bool(len(rows)), _COLUMNS_AT_ONCE):
            own = columns[first : first + _COLUMNS_AT_ONCE]
            units = np.zeros((len(self), len(own)))
            units[own, np.arange(len(own))] = 1.0
            matrix[:, first : first + len(own)] = self.times(units)[rows]
        return matrix

    def matrix(self, ids: Sequence[Any] | None = None) -> pd.DataFrame:
        """A as a table, among all the animals or some."""
        asked = self.labels if ids is None else pd.Index(ids)
        if ((found := positions(asked, self.labels)) < 0).any():
            raise DataError(f"The pedigree has no animal {listed(asked[found < 0])}.")
        return pd.DataFrame(self.between(found, found), index=asked, columns=asked, copy=False)


def pedigree(data: Data, id: str = "id", sire: str = "sire", dam: str = "dam") -> Pedigree:
    """Read a pedigree, for `known={"animal": pedigree(frame)}`. Its lines may come in any order.

    An empty parent is unknown, and a parent without a line of its own is a founder.
    """
    frame = as_frame(data, [id, sire, dam])
    if len({id, sire, dam}) < 3:
        raise DataError("The id, the sire and the dam must be three different columns.")
    columns = [
        pd.Series(standard(name, own), frame.index, name=name) for name, own in select(frame, [id, sire, dam]).items()
    ]
    if not len(frame):
        raise DataError("The pedigree has no lines.")
    animals, labels = factor(columns[0])
    labels, given = _with_parents(labels, columns[1:])
    parents = np.full((2, len(labels)), -1)
    parents[:, animals] = given
    if (differs := (parents[:, animals] != given).any(0)).any():
        row = int(differs.argmax())
        raise DataError(
            f"The pedigree gives '{labels[animals[row]]}' other parents in {place(frame.index, row)} than in a later "
            "line. Keep one line for each animal."
        )
    generation = _generations(labels, parents)
    order = np.argsort(generation, kind="stable")
    return Pedigree(labels[order].rename(id), np.append(np.argsort(order), -1)[parents[:, order]], generation[order])


def _with_parents(labels: pd.Index, columns: Sequence[pd.Series]) -> tuple[pd.Index, Ints]:
    """Add the parents that have no line to the labels, and find each line's two among them."""
    present = np.array([column.notna().to_numpy() for column in columns])
    factors = [factor(column[own]) for column, own in zip(columns, present, strict=True)]
    lineless = [own.levels[positions(own.levels, labels) < 0] for own in factors]
    words = [_plain(own) for own in lineless]
    _check_spelling(labels, lineless, words)
    codes = [_CODES_FOR_UNKNOWN.intersection(own) for own in words]
    # No animal is both a sire and a dam of others without having a line, so such a code stands for an unknown one.
    unknown = (codes[0] & codes[1]) | (codes[0] | codes[1]) - {"0"}
    if "0" in (codes[0] | codes[1]) - unknown and present.all():
        warn(
            "The parent '0' has no line, and is taken for a founder. If it means unknown, leave it empty.", DataWarning
        )
    parents = np.full(present.shape, -1)
    for role, (own, added) in enumerate(zip(factors, lineless, strict=True)):
        added = added[np.array([word not in unknown for word in words[role]], bool)]
        if len(added := added[positions(added, labels) < 0]):
            labels = labels.append(added)
        parents[role, present[role]] = positions(own.levels, labels)[own.codes]
    return labels, parents


def _plain(labels: pd.Index) -> list[str]:
    words = without_zero_decimals(tidy([str(label) for label in labels.tolist()]))
    return [plain or word for word, plain in zip(words, folded(words), strict=False)]


def _check_spelling(labels: pd.Index, lineless: Sequence[pd.Index], words: Sequence[list[str]]) -> None:
    """A misspelt parent would pass for a founder, and cut its offspring off from their relatives."""
    if not any(words) or all(own.dtype.kind in "iu" for own in (labels, *lineless)):
        return
    with_line = dict(zip(_plain(labels), labels.tolist(), strict=True))
    for parents, own in zip(lineless, words, strict=True):
        for parent, word in zip(parents.tolist(), own, strict=True):
            if word in with_line:
                raise DataError(
                    f"The parent {parent!r} has no line, and differs from the animal {with_line[word]!r} only by case, "
                    "spaces or a full stop. Spell them alike or, if they differ, give the parent a line."
                )


def _generations(labels: pd.Index, parents: Ints) -> Ints:
    """Zero for a founder, and otherwise one more than the later parent's."""
    generation, waiting = np.zeros(len(labels), int), np.arange(len(labels))
    is_placed = np.arange(len(labels) + 1) == len(labels)
    for number in range(MOST_GENERATIONS):
        ready = is_placed[parents[:, waiting]].all(0)
        if not ready.any():
            loop = " → ".join(f"'{label}'" for label in labels[_loop(parents, is_placed, int(waiting[0]))][:12])
            raise DataError(
                f"The pedigree has a loop, in which an animal is its own ancestor: {loop}. Correct a parent."
            )
        generation[waiting[ready]], is_placed[waiting[ready]] = number, True
        if not len(waiting := waiting[~ready]):
            return generation
    raise SizeLimitError(f"The pedigree is more than {MOST_GENERATIONS:,} generations deep. Leave out the earliest.")


def _loop(parents: Ints, is_placed: Any, animal: int) -> list[int]:
    """Follow parents that could not be placed until one comes up again."""
    path: dict[int, None] = {}
    while animal not in path:
        path[animal] = None
        animal = next(parent for parent in parents[:, animal].tolist() if not is_placed[parent])
    return [*list(path)[list(path).index(animal) :], animal]
