"""An experiment with a method for choosing its terms."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from jaxmix.errors import DataError, ModelError
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.model import Model
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.experiment.split import Split, orthonormal, split_design, why_no_split
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.responses import Responses
from jaxmix.screening.selection.search import Chosen, select_forward, select_two_stage


class Selector(Model):
    """The `runs` and the `options`. `given` holds the positions of terms that are fitted without selection."""

    def __init__(self, runs: Runs, options: Options, terms: Sequence[str] | None) -> None:
        self.runs, self.rows, self.options = runs, runs.rows, options
        if options.method == "main_effects":
            terms = self.factors
        self.given = None if terms is None else self._estimable(terms)

    @property
    def factors(self) -> list[str]:
        """The names of the factors."""
        return [factor.name for factor in self.runs.factors]

    @property
    def method(self) -> str:
        """The method, which is `given` where other terms than the main effects were named."""
        if self.given is None:
            return self.options.method
        return "main_effects" if self.given.tolist() == list(range(self.runs.terms.second.start)) else "given"

    @cached_property
    def split(self) -> Split:
        """The parts of the response that the two-stage method works on."""
        split = split_design(self.runs.columns, self.runs.terms)
        if split is None:
            cause = why_no_split(self.runs.columns, self.runs.terms, self.rows.frame.index)
            raise DataError(" ".join([cause, *self.rows.notes]))
        return split

    def with_terms(self, terms: Sequence[str]) -> Self:
        """The same runs with a model of the named terms."""
        model = copy(self)
        vars(model)["given"] = self._estimable(terms)
        return model

    def _estimable(self, terms: Sequence[str]) -> Ints:
        positions = self.runs.terms.positions(terms)
        if len(positions) >= self.nobs:
            raise ModelError(f"Too few runs: {len(positions)} coefficients need more than the {self.nobs} there are.")
        for size in range(2, len(positions) + 1):
            if len(orthonormal(self.runs.columns[positions[:size]])) < size:
                raise ModelError(
                    f"These runs cannot tell '{self.runs.terms.names[positions[size - 1]]}' from the terms before it. "
                    "Fit fewer terms, or let the method 'forward' choose among them."
                )
        return positions

    def choose(self, data: Responses, columns: Floats | None = None, go_on: bool = False) -> Chosen:
        """Run the method on scaled responses. `columns` gives each dataset a design of its own."""
        terms, total = self.runs.terms, len(data.y)
        if self.given is not None:
            return Chosen(np.tile(self.given, (total, 1)), np.ones(total, bool))
        if self.method == "forward":
            return select_forward(self.runs.columns if columns is None else columns, data, terms, self.options)
        if columns is None:
            return select_two_stage(self.split, data, terms, self.options, go_on)
        splits, possible = self._splits(columns)
        if splits is None:
            return Chosen(np.full((total, 1), -1), np.ones(total, bool))
        chosen = select_two_stage(splits, data, terms, self.options)
        return chosen._replace(positions=np.where(possible[:, None], chosen.positions, -1))

    def _splits(self, columns: Floats) -> tuple[Split | None, Bools]:
        """Split each distinct design once. Another's split stands in where there is none."""
        keys = [design[: self.runs.terms.second.start].tobytes() for design in columns]
        distinct = dict(zip(keys, columns, strict=True))
        splits = {key: split for key, design in distinct.items() if (split := split_design(design, self.runs.terms))}
        possible = np.array([key in splits for key in keys])
        if not splits:
            return None, possible
        stand_in = next(iter(splits.values()))
        return Split(*map(np.array, zip(*(splits.get(key, stand_in) for key in keys), strict=True))), possible
