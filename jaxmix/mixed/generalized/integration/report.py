"""What a fit says of how its random effects were integrated out."""

from typing import Any, NamedTuple, Self

from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.integration.rules import Kind, Method


class Integration(NamedTuple):
    """`place` is the method's on its ladder, with the rung. `error` is None where nothing measured it."""

    method: Method
    place: tuple[int, int]
    error: float | None
    fell_back: bool

    @classmethod
    def of(cls, ladder: Ladder, estimates: Any, state: Any) -> Self:
        """That of the first dataset."""
        place = int(estimates.method[0]), int(estimates.rung[0])
        is_measured = len(ladder) > 1 or ladder[0].is_refined
        error = float(estimates.integration_error[0]) if is_measured else None
        return cls(ladder[place[0]], place, error, bool(state.choice.fell_back[0]))

    @property
    def nagq(self) -> int:
        return self.method.nodes_at(self.place[1])[0] if self.method.scheme.levels else 1

    def describe(self, design: MixedDesign) -> str:
        kind, groupings = self.method.kind, [design.groupings[index] for index in self.method.scheme.levels]
        if kind is Kind.LAPLACE and self.error is not None:
            return f"Laplace, estimated error {max(self.error, 1e-9):.1g}"
        if not groupings:
            return kind.value if design.groupings else "none"
        counts = self.method.nodes_at(self.place[1])
        nodes = [" × ".join([str(count)] * own.width) + " nodes" for count, own in zip(counts, groupings, strict=True)]
        if len(design.groupings) > 1:
            nodes = [f"{count} for {own.name}" for count, own in zip(nodes, groupings, strict=True)]
        name = "adaptive quadrature" if self.method.wide else "adaptive Gauss-Hermite quadrature"
        rule = f"{'nested ' * (len(nodes) > 1)}{name} with {' and '.join(nodes)}"
        if kind is Kind.HYBRID:
            return f"{rule}, and Laplace for the rest"
        return rule if self.error is None else f"{rule}, error {max(self.error, 1e-9):.0e}"

    def notes(self, model: Any) -> list[str]:
        if self.fell_back:
            return [
                f"These are Laplace's estimates, although its log-likelihood is off by about {self.error:.2g}: the "
                "more exact method could not be computed. Simplify the random effects, or state nagq=1 to accept them."
            ]
        if self.method.kind is not Kind.LAPLACE and (self.error or 0.0) >= self.method.largest_error:
            return [
                f"The finest quadrature still changed the log-likelihood by {self.error:.2g}. The random "
                "effects are so large that they predict nearly every response, and their variance may be infinite."
            ]
        is_stated_laplace = self.method.kind is Kind.LAPLACE and self.error is None
        if is_stated_laplace and model.design.has_related and model.row_kind == "binary":
            return [
                "With few binary responses to a level, Laplace's approximation underrates the variance of related "
                "levels. Leave out nagq to have that corrected."
            ]
        return []
