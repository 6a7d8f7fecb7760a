"""What the pure functions need to know about a model, and the arrays that describe its visits."""

from typing import Any, NamedTuple


class Structure(NamedTuple):
    """The part of a model that is fixed at compile time.

    `family` is binary, ordinal or nominal. `kind` is intercept, ar1, cholesky, transition, transition_intercept or
    independence. `order` is that of a Cholesky model. `negative` says whether the times allow an AR(1) correlation
    below zero, and `partial` whether an ordinal model's odds are only partly proportional.
    """

    family: str = "binary"
    kind: str = "intercept"
    categories: int = 2
    order: int = 0
    negative: bool = True
    partial: bool = False

    @property
    def has_effects(self) -> bool:
        """Whether there is a random effect to integrate out."""
        return self.kind not in ("transition", "independence")

    @property
    def axes(self) -> int:
        """The number of random effects at one visit."""
        return self.categories - 1 if self.family == "nominal" else 1

    @property
    def is_shared(self) -> bool:
        """Whether one random effect serves all of a subject's visits."""
        return self.kind in ("intercept", "transition_intercept")

    @property
    def is_serial(self) -> bool:
        """Whether each visit has a random effect of its own."""
        return self.kind in ("ar1", "cholesky")

    @property
    def marginal_width(self) -> int:
        """How many of the predictors, which stand first, belong to the marginal model."""
        return sum(self.slots.get(name, 0) for name in ("mean", "log_spacing", "departure"))

    @property
    def dimensions(self) -> int:
        """How many random effects a filter follows at once. Beyond one, each finer rule costs several times more."""
        return max(self.axes, self.order)

    @property
    def slots(self) -> dict[str, int]:
        """The linear predictors that each visit has, with the number of each."""
        widths = {
            "mean": self.axes,
            "log_spacing": self.categories - 2 if self.family == "ordinal" else 0,
            "departure": self.categories - 2 if self.partial else 0,
            "transition": self.kind.startswith("transition"),
            "garp": self.order,
            "log_innovation_variance": self.kind == "cholesky",
            "log_sd": self.is_shared or self.kind == "ar1",
            "factor": self.axes * (self.axes + 1) // 2 if self.family == "nominal" and self.has_effects else 0,
            "rho": self.kind == "ar1",
        }
        return {name: int(width) for name, width in widths.items() if width}

    def split(self, predictors: Any) -> dict[str, Any]:
        """Name the parts of an array whose last axis runs over all the slots."""
        parts, used = {}, 0
        for name, width in self.slots.items():
            parts[name], used = predictors[..., used : used + width], used + width
        return parts

    def rho(self, sine: Any) -> Any:
        """The correlation, given the sine of its predictor. A sine makes each end an ordinary stationary point."""
        return sine if self.negative else (1 + sine) / 2


class Visits(NamedTuple):
    """Arrays of shape (visits, lanes). A lane holds one or more subjects end to end, each in the order of time.

    `response` counts categories from 0, and is −1 where nothing was observed. `first` marks each subject's first
    visit. AR(1) needs `gap`, the time since the visit before. Cholesky models above order 2 need `draw`, each
    visit's row in the tables of the rule.
    """

    response: Any
    first: Any
    gap: Any = None
    draw: Any = None


class Wiring(NamedTuple):
    """The predictors are `columns @ ((placement @ θ + fixed)[:, None] * slot)`."""

    placement: Any
    fixed: Any
    slot: Any

    def coefficients(self, theta: Any) -> Any:
        return (self.placement @ theta + self.fixed)[:, None] * self.slot
