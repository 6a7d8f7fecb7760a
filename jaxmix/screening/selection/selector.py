"""An experiment with a method for choosing its terms."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from jaxmix.numerics.arrays import Ints
from jaxmix.results.model import Model
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.experiment.split import Split, is_balanced, split_design
from jaxmix.screening.selection.datasets import Chosen, Datasets
from jaxmix.screening.selection.forward import select_forward
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.two_stage import select_two_stage


class Selector(Model):
    """The `runs` and the `options`. `given` holds the positions of terms that are fitted without selection."""

    def __init__(self, runs: Runs, options: Options, terms: Sequence[str] | None) -> None:
        self.runs, self.rows, self.options = runs, runs.rows, options
        if options.method == "main_effects":
            terms = self.factors
        self.given = None if terms is None else runs.estimable(terms)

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
    def split(self) -> Split | None:
        """The parts of the response that the two-stage method works on, if the runs are a fold-over."""
        return split_design(self.runs.columns, self.runs.terms)

    def with_terms(self, terms: Sequence[str]) -> Self:
        """The same runs with a model of the named terms."""
        model = copy(self)
        vars(model)["given"] = self.runs.estimable(terms)
        return model

    def without_runs(self, numbers: int | Sequence[int]) -> Self:
        """The same method on the other runs."""
        model, runs = copy(self), self.runs.without(numbers)
        vars(model).update(runs=runs, rows=runs.rows)
        return (
            model
            if self.given is None
            else model.with_terms(self.runs.terms.label(self.given[self.runs.terms.forced :]))
        )

    def choose(self, data: Datasets, go_on: bool = False) -> Chosen:
        """Run the method. `select_two_stage` describes `go_on`."""
        terms, total = self.runs.terms, len(data.y)
        if self.given is not None:
            selected = np.tile(np.isin(np.arange(len(terms)), self.given), (total, 1))
            return Chosen(selected, np.ones(total, bool), self.given)
        if self.method == "forward":
            return select_forward(data, terms, self.options)
        if data.observed is None and data.columns.ndim == 2:
            return select_two_stage(data, self.split, terms, self.options, go_on)
        chosen = Chosen(np.zeros((total, len(terms)), bool), np.ones(total, bool))
        for rows, split in self._by_kind_of_design(data):
            part = select_two_stage(data.take(rows), split, terms, self.options)
            chosen.selected[rows], chosen.exhaustive[rows] = part.selected, part.exhaustive
        return chosen

    def _by_kind_of_design(self, data: Datasets) -> Iterator[tuple[Ints, Split | None]]:
        """The fold-overs with an error and those without, each with its split, then the other datasets."""
        terms = self.runs.terms
        observed = np.ones(data.y.shape, bool) if data.observed is None else data.observed
        first_order = data.columns[..., : terms.second.start, :] * observed[:, None]
        known: dict[bytes, Split | None] = {}
        splits = {}
        for row in np.flatnonzero(is_balanced(first_order, terms)).tolist():
            if (key := first_order[row].tobytes()) not in known:
                columns = data.columns[row] if data.columns.ndim == 3 else data.columns
                known[key] = split_design(columns * observed[row], terms)
            if split := known[key]:
                splits[row] = split
        for has_error in (True, False):
            if own := {row: split for row, split in splits.items() if bool(split.error_df) == has_error}:
                yield np.array(list(own)), Split(*map(np.array, zip(*own.values(), strict=True)))
        if len(splits) < len(observed):
            yield np.setdiff1d(np.arange(len(observed)), list(splits)), None
