"""What the models share whose mean is a regression on the terms of a formula."""

from abc import abstractmethod
from functools import cached_property
from itertools import permutations

from jaxmix.errors import check_choice
from jaxmix.formula.parser import Expression
from jaxmix.inference.anova import TermHypotheses, term_hypotheses
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.numerics.arrays import Floats
from jaxmix.results.model import Model


class RegressionModel(Model):
    """A model whose batch is a `RegressionBatch`."""

    @property
    @abstractmethod
    def fixed_effects(self) -> FixedEffects: ...

    @property
    @abstractmethod
    def offsets(self) -> tuple[Expression, ...]:
        """Those of the formula."""

    def on_coefficients(self, rows: Floats) -> Floats:
        """A hypothesis on the columns of `fixed_effects`, as weights on the coefficients."""
        return rows

    @cached_property
    def _hypotheses(self) -> dict[bool, TermHypotheses]:
        return {}

    def hypotheses(self, type: int | str = 3) -> TermHypotheses:
        """What a type II or III test of each term sets to zero."""
        check_choice("type", type, [2, 3, "II", "III"])
        if (third := type in (3, "III")) not in self._hypotheses:
            rows, notes = term_hypotheses(self.fixed_effects, third)
            self._hypotheses[third] = TermHypotheses({term: self.on_coefficients(r) for term, r in rows.items()}, notes)
        return self._hypotheses[third]

    @property
    def has_interactions(self) -> bool:
        """Whether any term is contained in another."""
        terms = [set(term.factors) for term in self.fixed_effects.design.terms if term.factors]
        return any(one < other for one, other in permutations(terms, 2))
