"""Which column plays which part, and which combinations of options make a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxmix.errors import ModelError, SizeLimitError, check_choice, listed
from jaxmix.mediation.equations.system import FAMILIES

MOST_PARALLEL = 20
MOST_SERIAL = 8


def as_names(value: str | Iterable[str] | None, argument: str) -> tuple[str, ...]:
    """Read one name, several or none."""
    names: tuple[Any, ...] = () if value is None else (value,)
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise ModelError(f"{argument} takes a name or a list of names, not {type(value).__name__} values.")
    return names


@dataclass(frozen=True)
class Roles:
    """The options of `Mediation` that decide its equations."""

    x: str
    m: tuple[str, ...]
    y: str
    covariates: tuple[str, ...]
    serial: bool
    moderator: str | None
    moderates: tuple[str, ...]
    interaction: bool
    family: str
    mediator_family: str
    group: str | None
    separate: bool

    def __post_init__(self) -> None:
        self._check_columns()
        self._check_paths()
        if self.group is not None:
            self._check_multilevel()

    @property
    def responses(self) -> tuple[str, ...]:
        return (*self.m, self.y)

    @property
    def predictors(self) -> tuple[str, ...]:
        return (self.x, *([] if self.moderator is None else [self.moderator]), *self.covariates)

    @property
    def moderated(self) -> tuple[str, ...]:
        """The paths that the moderator acts on, if there is one."""
        return () if self.moderator is None else self.moderates

    @property
    def natural(self) -> bool:
        """Whether the indirect effect differs between control and treatment."""
        return self.interaction or self.family != "gaussian"

    @property
    def linear(self) -> bool:
        """Whether every effect is proportional to the change in the exposure."""
        return not self.natural and self.mediator_family == "gaussian"

    def _check_columns(self) -> None:
        for argument in ["x", "y", "moderator", "group"]:
            value = getattr(self, argument)
            if not isinstance(value, str) and (value is not None or argument in "xy"):
                raise ModelError(f"{argument} must be the name of one column, not a {type(value).__name__}.")
        if not self.m:
            raise ModelError("m must name at least one mediator.")
        parts = [
            ("the exposure x", self.x),
            *(("a mediator", name) for name in self.m),
            ("the outcome y", self.y),
            ("the moderator", self.moderator),
            ("the group", self.group),
            *(("a covariate", name) for name in self.covariates),
        ]
        seen: dict[str, str] = {}
        for role, name in parts:
            if name in seen:
                twice = f"twice as {role}" if seen[name] == role else f"both as {seen[name]} and as {role}"
                raise ModelError(f"Column '{name}' is given {twice}. A column can have one role only.")
            if name is not None:
                seen[name] = role

    def _check_paths(self) -> None:
        check_choice("family", self.family, FAMILIES)
        check_choice("mediator_family", self.mediator_family, FAMILIES)
        for path in self.moderates:
            check_choice("path in moderates", path, ["a", "b", "direct", "d"])
        if self.moderator is None and self.moderates not in [(), ("a",)]:
            raise ModelError(f"moderates names {listed(self.moderates)}, but no moderator is given.")
        if self.moderator is not None and not self.moderates:
            raise ModelError(f"Name the paths that '{self.moderator}' moderates: any of 'a', 'b' and 'direct'.")
        if self.group is None and not self.separate:
            raise ModelError("separate=False is about effects within and between groups, but no group is given.")
        if self.serial and len(self.m) < 2:
            raise ModelError("serial=True needs two or more mediators, in their causal order.")
        if "d" in self.moderated and not self.serial:
            raise ModelError("The path 'd' runs from one mediator to the next, so it needs serial=True.")
        most = MOST_SERIAL if self.serial else MOST_PARALLEL
        if len(self.m) > most:
            raise SizeLimitError(f"{len(self.m)} mediators are past the limit of {most} for this kind of model.")
        if self.mediator_family != "gaussian" and len(self.m) > 1:
            raise ModelError("A binary mediator is supported only as the single mediator. Fit one at a time.")

    def _check_multilevel(self) -> None:
        unsupported = {
            "several mediators": len(self.m) > 1,
            "a moderator": self.moderator is not None,
            "interaction=True": self.interaction,
            "a binary outcome": self.family != "gaussian",
            "a binary mediator": self.mediator_family != "gaussian",
        }
        for what, asked in unsupported.items():
            if asked:
                raise ModelError(
                    f"A multilevel model (group='{self.group}') is not supported with {what}. "
                    "It takes one Gaussian mediator, a Gaussian outcome and covariates."
                )
