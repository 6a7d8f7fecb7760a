"""The terms of the full quadratic model: their names, their parents and their columns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations, product

import numpy as np

from jaxmix.errors import ModelError, suggestion
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints
from jaxmix.screening.experiment.factors import Coding

PARENTS_NEEDED = {"none": 0, "weak": 1, "strong": 2}


def admitted(active: AnyArray, parents: AnyArray, needed: AnyArray) -> AnyArray:
    """The second-order terms of which `needed` parents are active, for NumPy or JAX arrays."""
    return active[..., parents[:, 0]].astype(np.int8) + active[..., parents[:, 1]] >= needed


class Terms:
    """The intercept and blocks, which are in every model, then main effects, interactions and squares.

    `main` and `second` are the positions of the main effects and of the second-order terms. `parents`, of shape
    (second-order terms, 2), holds the two factors that each of those multiplies. A two-level factor has no square.
    A categorical factor's terms name the label that is coded +1, since their signs depend on it.
    """

    def __init__(self, factors: Sequence[Coding], block_names: Sequence[str] = ()) -> None:
        self._factors = factors
        self.main_names = labels = [f"{f.name}[{f.high}]" if f.categorical else f.name for f in factors]
        pairs = [*combinations(range(len(labels)), 2), *((i, i) for i, f in enumerate(factors) if not f.two_level)]
        second = [f"{labels[i]}^2" if i == j else f"{labels[i]}:{labels[j]}" for i, j in pairs]
        self.names = ("Intercept", *block_names, *labels, *second)
        self.forced = 1 + len(block_names)
        self.main = slice(self.forced, self.forced + len(labels))
        self.second = slice(self.main.stop, len(self.names))
        self.parents = np.array(pairs, int).reshape(-1, 2)
        self._positions = {name: position for position, name in enumerate(self.names)}
        if len(self._positions) < len(self.names):
            twice = Counter(self.names).most_common(1)[0][0]
            raise ModelError(f"Two terms would be named '{twice}'. Name each factor once, or rename that column.")

    def __len__(self) -> int:
        return len(self.names)

    @property
    def kinds(self) -> list[str]:
        """Whether each term after the blocks is a main effect, an interaction or a quadratic effect."""
        second = ["quadratic" if i == j else "interaction" for i, j in self.parents]
        return ["main"] * (self.main.stop - self.main.start) + second

    @cached_property
    def incidence(self) -> Floats:
        """(factors, second-order terms): one where a term multiplies a factor."""
        return 1.0 * (self.parents == np.arange(len(self.main_names))[:, None, None]).any(axis=2)

    def locate(self, name: object) -> tuple[int, int]:
        """Where a term stands, and the sign that turns a coefficient under this name into that term's."""
        if str(name) in self._positions:
            return self._positions[str(name)], 1
        if str(name) not in self._other_names:
            raise ModelError(f"The design has no term '{name}'. {suggestion(name, self.names)}")
        return self._other_names[str(name)]

    def position(self, name: object) -> int:
        return self.locate(name)[0]

    @cached_property
    def _other_names(self) -> dict[str, tuple[int, int]]:
        """`B:A` is `A:B`. A categorical factor may go without its label, or with the other label and the other sign."""
        signs = [
            {f.name: 1, **({f"{f.name}[{f.high}]": 1, f"{f.name}[{f.low}]": -1} if f.categorical else {})}
            for f in self._factors
        ]
        names = {name: (at, own[name]) for at, own in enumerate(signs, self.main.start) for name in own}
        for at, (i, j) in enumerate(self.parents, self.second.start):
            for left, right in product(signs[i], signs[j]) if i != j else ():
                names[f"{left}:{right}"] = names[f"{right}:{left}"] = at, signs[i][left] * signs[j][right]
        return names

    def positions(self, names: Iterable[str]) -> Ints:
        """The positions of a model: the intercept and blocks, then the named terms, each once."""
        named = [names] if isinstance(names, str) else names
        return np.array(list(dict.fromkeys([*range(self.forced), *map(self.position, named)])))

    def label(self, positions: Iterable[int]) -> list[str]:
        """The names at some positions."""
        return [self.names[position] for position in positions]

    def columns(self, coded: Floats, blocks: Floats) -> Floats:
        """One row for each term: (..., runs, factors) and (runs, blocks − 1) give (..., terms, runs)."""
        main = np.swapaxes(coded, -1, -2)
        forced = np.vstack([np.ones(len(blocks)), blocks.T])
        second = main[..., self.parents[:, 0], :] * main[..., self.parents[:, 1], :]
        return np.concatenate([np.broadcast_to(forced, (*main.shape[:-2], *forced.shape)), main, second], axis=-2)

    def some_columns(self, positions: Ints, coded: Floats, blocks: Floats) -> Floats:
        """The rows of `columns` at some positions, without building the others."""
        first_order = np.vstack([np.ones(len(blocks)), blocks.T, coded.T])
        alone = np.column_stack([np.arange(self.second.start), np.zeros(self.second.start, int)])
        left, right = np.vstack([alone, self.parents + self.main.start])[positions].T
        return first_order[left] * first_order[right]

    def admitted(self, active: Bools, heredity: str) -> Bools:
        """The second-order terms that the active factors allow: (..., factors) gives (..., second-order terms)."""
        return admitted(active, self.parents, PARENTS_NEEDED[heredity])

    def factors_in(self, positions: Ints) -> Ints:
        """The factors that some terms depend on."""
        main = positions[(positions >= self.main.start) & (positions < self.main.stop)] - self.main.start
        return np.union1d(main, self.parents[positions[positions >= self.second.start] - self.second.start])
