"""What a fit says of how its random effects were integrated out."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.integration.rules import Kind, Method

# The measured shift is a bound, and about twice what the estimates are found to be off by.
_NOTED_SHIFT = 0.5


class Integration(NamedTuple):
    """`place` is the method's on its ladder, with the rung. `error` is None where nothing measured it.

    `is_unsettled` says that the finest rule was not fine enough. `shift` bounds what the method's own error does to an
    estimate, in standard errors.
    """

    method: Method
    place: tuple[int, int]
    error: float | None
    is_unsettled: bool
    fell_back: bool
    shift: float

    @classmethod
    def of(cls, ladder: Ladder, estimates: Any, state: Any) -> Self:
        """That of the first dataset."""
        place = int(estimates.method[0]), int(estimates.rung[0])
        method, fell_back = ladder[place[0]], bool(state.choice.fell_back[0])
        is_measured = method.is_exact or (len(ladder) > 1 and not fell_back)
        error = float(estimates.integration_error[0]) if is_measured else None
        is_unsettled = bool(abs(state.change[0]) / 2 >= method.largest_error)
        return cls(method, place, error, is_unsettled, fell_back, float(state.choice.shift[0]))

    @property
    def nagq(self) -> int:
        return self.method.nodes_at(self.place[1])[0] if self.method.scheme.levels else 1

    def describe(self, design: MixedDesign) -> str:
        kind, groupings = self.method.kind, [design.groupings[index] for index in self.method.scheme.levels]
        estimated = "" if self.error is None else f", estimated error {float(f'{self.error:.1g}'):g}"
        if not groupings:
            return kind.value + estimated if design.groupings else "none"
        counts = self.method.nodes_at(self.place[1])
        nodes = [" × ".join([str(count)] * own.width) + " nodes" for count, own in zip(counts, groupings, strict=True)]
        if len(design.groupings) > 1:
            nodes = [f"{count} for {own.name}" for count, own in zip(nodes, groupings, strict=True)]
        name = "adaptive quadrature" if self.method.wide else "adaptive Gauss-Hermite quadrature"
        rule = f"{'nested ' * (len(nodes) > 1)}{name} with {' and '.join(nodes)}"
        if kind is Kind.HYBRID:
            return f"{rule}, and Laplace for the rest{estimated}"
        return rule if self.error is None else f"{rule}, error {max(self.error, 1e-9):.0e}"

    def notes(self, model: Any) -> list[str]:
        if self.fell_back:
            return [
                "These are Laplace's estimates, although its error is large here: the more exact method could not be "
                "computed. Simplify the random effects, or state nagq=1 to accept them."
            ]
        if self.is_unsettled:
            return [
                "Even the finest quadrature did not settle. The random effects are so large that they predict nearly "
                "every response, and their variance may be infinite."
            ]
        if self.shift > _NOTED_SHIFT:
            return [
                "No exact method applies to these random effects, and the estimates may be a quarter of a standard "
                "error or more from the exact ones. Large variances are then typically underrated."
            ]
        is_stated_laplace = self.method.kind is Kind.LAPLACE and self.error is None
        if is_stated_laplace and model.design.has_related and model.row_kind == "binary":
            return [
                "With few binary responses to a level, Laplace's approximation underrates the variance of related "
                "levels. Leave out nagq to have that corrected."
            ]
        return []


def method_names(ladder: Ladder, design: MixedDesign) -> NDArray[Any]:
    """A name for each method. Likelihoods under one name can be compared."""

    def name(method: Method) -> str:
        if method.kind is Kind.HYBRID:
            text = f"quadrature over {design.groupings[method.scheme.levels[0]].name}"
        else:
            text = method.kind.value if design.groupings else "none"
        return f"{text} with {method.counts[0][0]} nodes" if method.scheme.levels and not method.is_refined else text

    return np.array(list(map(name, ladder)), object)
