"""Which column plays which part, and which combinations of options make a model."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxmix.distributions.families import find_family
from jaxmix.errors import ModelError, SizeLimitError, check_choice, listed, suggestion
from jaxmix.mediation.equations.system import DISCRETE, FAMILIES

MOST_PARALLEL = 20
MOST_SERIAL = 8
PATHS = ("a", "b", "direct", "d")

Names = str | Iterable[str] | None


def as_names(value: Names, argument: str) -> tuple[str, ...]:
    """Read one name, several or none."""
    names: tuple[Any, ...] = () if value is None else (value,)
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise ModelError(f"{argument} takes a name or a list of names, not {type(value).__name__} values.")
    return names


def read_family(name: str, argument: str) -> str:
    """One of `FAMILIES`, which may also be spelled as for `glmer`."""
    if name not in FAMILIES:
        with suppress(ModelError, StopIteration):
            found = find_family(name)
            return next(key for key, family in DISCRETE.items() if family is found)
    check_choice(argument, name, FAMILIES)
    return name


def read_moderation(
    moderator: Names | Mapping[str, Names], moderates: Names, mediated: bool
) -> dict[str, tuple[str, ...]]:
    """The moderators of each path that has any."""
    paths = as_names(moderates, "moderates")
    for path in paths:
        check_choice("path in moderates", path, PATHS)
    if isinstance(moderator, Mapping):
        if paths not in [(), ("a",)]:
            raise ModelError("moderator names its paths already, so leave moderates out.")
        for path in moderator:
            check_choice("path in moderator", path, PATHS)
        found = {path: as_names(names, "moderator") for path, names in moderator.items()}
    elif names := as_names(moderator, "moderator"):
        if moderates is not None and not paths:
            raise ModelError(f"Name the paths that {listed(names)} moderates: any of 'a', 'b' and 'direct'.")
        found = dict.fromkeys(paths or ["a" if mediated else "direct"], names)
    elif paths not in [(), ("a",)]:
        raise ModelError(f"moderates names {listed(paths)}, but no moderator is given.")
    else:
        found = {}
    for names in found.values():
        _check_once(names, "a moderator")
    return {path: names for path, names in found.items() if names}


def read_covariates(given: Names | Mapping[str, Names], m: tuple[str, ...], y: Any) -> tuple[tuple[str, ...], ...]:
    """The covariates of each response. The keys of a dict are responses, or 'm' for every mediator and 'y'."""
    if not isinstance(given, Mapping):
        return (_check_once(as_names(given, "covariates"), "a covariate"),) * (len(m) + 1)
    responses = (*m, y)
    meaning = {name: [name] for name in responses} | ({"y": [y]} if "y" not in m else {})
    # A mediator that is called 'm' means only itself where another mediator is named too.
    if m and y != "m" and not ("m" in m and len(given.keys() & set(m)) > 1):
        meaning["m"] = list(m)
    found: dict[str, dict[str, None]] = {name: {} for name in responses}
    for key, names in given.items():
        if key not in meaning:
            raise ModelError(f"covariates has the key '{key}', which is no equation. {suggestion(key, meaning)}")
        for response in meaning[key]:
            found[response] |= dict.fromkeys(_check_once(as_names(names, "covariates"), "a covariate"))
    return tuple(tuple(found[name]) for name in responses)


@dataclass(frozen=True)
class Roles:
    """The options of `Mediation` that decide its equations. `adjusted_for` has the covariates of each response."""

    x: str
    m: tuple[str, ...]
    y: str
    adjusted_for: tuple[tuple[str, ...], ...]
    serial: bool
    moderation: dict[str, tuple[str, ...]]
    interaction: bool
    family: str
    mediator_family: str
    group: str | None
    separate: bool
    group_level: tuple[str, ...]
    cluster: str | None
    missing: str
    se: str

    def __post_init__(self) -> None:
        self._check_columns()
        self._check_paths()
        self._check_sampling()

    @property
    def responses(self) -> tuple[str, ...]:
        return (*self.m, self.y)

    @property
    def families(self) -> tuple[str, ...]:
        return (*[self.mediator_family] * len(self.m), self.family)

    @property
    def moderators(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in self.moderation.values() for name in names))

    @property
    def covariates(self) -> tuple[str, ...]:
        """Those of any equation, unless they are moderators."""
        return tuple({name: None for names in self.adjusted_for for name in names if name not in self.moderators})

    @property
    def predictors(self) -> tuple[str, ...]:
        return (self.x, *self.moderators, *self.covariates)

    @property
    def grouping(self) -> str | None:
        return self.group or self.cluster

    @property
    def may_be_missing(self) -> tuple[str, ...]:
        """The columns whose gaps keep their row. One factor of every product must be known, for it to be normal.

        A multilevel model is one of the responses given the predictors, so it needs them all.
        """
        known = self.predictors if self.group else (*self.moderators, *([self.x] if self.interaction else []))
        return tuple(
            name for name in (*self.predictors, *self.responses) if self.missing == "fiml" and name not in known
        )

    @property
    def natural(self) -> bool:
        """Whether the indirect effect differs between control and treatment."""
        return self.interaction or self.family != "gaussian"

    @property
    def linear(self) -> bool:
        """Whether every effect is proportional to the change in the exposure."""
        return not self.natural and self.mediator_family == "gaussian"

    def moderated_by(self, name: str) -> set[str]:
        return {path for path, names in self.moderation.items() if name in names}

    def _check_columns(self) -> None:
        for argument in ["x", "y", "group", "cluster"]:
            value = getattr(self, argument)
            if not isinstance(value, str) and (value is not None or argument in "xy"):
                raise ModelError(f"{argument} must be the name of one column, not a {type(value).__name__}.")
        if not self.m and not self.moderation:
            raise ModelError("m must name at least one mediator, unless there is a moderator.")
        if self.group is not None and self.cluster is not None:
            raise ModelError("Give group= to model the groups, or cluster= to correct the errors, but not both.")
        # A moderator may be a covariate of an equation in which it moderates nothing.
        everywhere = set.intersection(*map(set, self.adjusted_for))
        parts = [
            ("the exposure x", self.x),
            *(("a mediator", name) for name in self.m),
            ("the outcome y", self.y),
            *(("the moderator", name) for name in self.moderators),
            ("the group", self.group),
            ("the cluster", self.cluster),
            *(("a covariate", name) for name in (*self.covariates, *sorted(everywhere & set(self.moderators)))),
        ]
        seen: dict[str, str] = {}
        for role, name in parts:
            if name in seen:
                raise _two_roles(
                    name, f"twice as {role}" if seen[name] == role else f"both as {seen[name]} and as {role}"
                )
            if name is not None:
                seen[name] = role

    def _check_paths(self) -> None:
        if len(self.moderators) > 2:
            raise ModelError(f"A model has at most two moderators, not {listed(self.moderators)}.")
        if not self.m:
            needing = {f"Moderating the path '{path}'": path != "direct" for path in self.moderation}
            needing |= {"interaction=True": self.interaction, "mediator_family": self.mediator_family != "gaussian"}
            for what in filter(needing.get, needing):
                raise ModelError(f"{what} needs a mediator, but m names none.")
        if self.serial and len(self.m) < 2:
            raise ModelError("serial=True needs two or more mediators, in their causal order.")
        if "d" in self.moderation and not self.serial:
            raise ModelError("The path 'd' runs from one mediator to the next, so it needs serial=True.")
        most = MOST_SERIAL if self.serial else MOST_PARALLEL
        if len(self.m) > most:
            raise SizeLimitError(f"{len(self.m)} mediators are past the limit of {most} for this kind of model.")
        if self.mediator_family != "gaussian" and len(self.m) > 1:
            raise ModelError("A binary or count mediator is supported only as the single mediator. Fit one at a time.")
        if not self.serial and len(set(map(frozenset, self.adjusted_for[:-1]))) > 1:
            raise ModelError("Parallel mediators share their covariates. List them all under the key 'm'.")

    def _check_sampling(self) -> None:
        check_choice("missing", self.missing, ["drop", "fiml"])
        check_choice("se", self.se, ["model", "hc0", "hc3"])
        if self.group is None and not self.separate:
            raise ModelError("separate=False is about effects within and between groups, but no group is given.")
        if self.group is None and self.group_level:
            raise ModelError("group_level names columns that are measured once for each group, but no group is given.")
        for name in self.group_level:
            check_choice("response in group_level", name, self.responses)
        if self.missing == "fiml" and set(self.families) != {"gaussian"}:
            raise ModelError("missing='fiml' is not supported with a binary or count response. It needs Gaussian ones.")
        if self.se == "hc3" and self.missing == "fiml":
            raise ModelError("se='hc3' is not supported with missing='fiml', where a row has no leverage. Use 'hc0'.")
        if self.se != "model" and self.cluster is not None:
            raise ModelError("The errors under cluster= allow for unequal variances already. Leave se out.")


def _check_once(names: tuple[str, ...], role: str) -> tuple[str, ...]:
    for name in names:
        if names.count(name) > 1:
            raise _two_roles(name, f"twice as {role}")
    return names


def _two_roles(name: str, how: str) -> ModelError:
    return ModelError(f"Column '{name}' is given {how}. A column can have one role only.")
