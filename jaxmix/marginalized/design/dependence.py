"""The ways in which a subject's responses can depend on each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from jaxmix.arguments import whole_number
from jaxmix.data.params import check_keys
from jaxmix.errors import ModelError, SizeLimitError, check_choice
from jaxmix.formula.parser import Formula, parse_formula

MOST_LAGS = 24


class Dependence:
    """The base of the dependence models. Each regression is a one-sided formula, such as `"~ sex"`."""

    def __post_init__(self) -> None:
        for name, formula in self.formulas.items():
            if formula.random or formula.offsets:
                raise ModelError(f"The formula '{formula.text}' for {name} can hold no random term and no offset.")

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def is_serial(self) -> bool:
        """Whether the order of the visits matters."""
        return self.kind not in ("intercept", "independence")

    @property
    def formulas(self) -> dict[str, Formula]:
        """The regressions, by the name that their coefficients have in `params["dependence"]`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Independence(Dependence):
    """No dependence: the ordinary logistic, proportional-odds or multinomial regression, as a baseline."""

    @property
    def kind(self) -> str:
        return "independence"

    @property
    def formulas(self) -> dict[str, Formula]:
        return {}


@dataclass(frozen=True)
class RandomIntercept(Dependence):
    """One normal effect for all of a subject's visits, with log σ linear in covariates of the subject."""

    log_sd: str = "~ 1"

    @property
    def kind(self) -> str:
        return "intercept"

    @property
    def formulas(self) -> dict[str, Formula]:
        return _parsed(log_sd=self.log_sd)


@dataclass(frozen=True)
class AR1(Dependence):
    """A normal effect for each visit, with correlation ρ^|t − s| in the values of `time`."""

    log_sd: str = "~ 1"

    @property
    def kind(self) -> str:
        return "ar1"

    @property
    def formulas(self) -> dict[str, Formula]:
        return _parsed(log_sd=self.log_sd)


@dataclass(frozen=True)
class Cholesky(Dependence):
    """The modified Cholesky model b_t = Σ_j φ_tj b_(t−j) + e_t, over `order` steps of the schedule of visits.

    `garp` gives each lag a regression of its own; if it uses the variable `lag`, it is one regression for all lags.
    `schedule` lists the planned times, by default those that occur in the data.
    """

    order: int = 1
    log_innovation_variance: str = "~ 1"
    garp: str | None = None
    schedule: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        whole_number("The order", self.order, 1)
        if self.order > MOST_LAGS:
            raise SizeLimitError(f"The order {self.order} is past the limit of {MOST_LAGS} lags.")
        if self.schedule is not None:
            if isinstance(self.schedule, str) or not hasattr(self.schedule, "__iter__"):
                raise ModelError(f"The schedule must be a list of times, not {self.schedule!r}.")
            object.__setattr__(self, "schedule", tuple(self.schedule))
        super().__post_init__()

    @property
    def kind(self) -> str:
        return "cholesky"

    @property
    def formulas(self) -> dict[str, Formula]:
        garp = "~ 1" if self.garp is None else self.garp
        return _parsed(garp=garp, log_innovation_variance=self.log_innovation_variance)


@dataclass(frozen=True)
class Transition(Dependence):
    """The previous binary response adds γ to the logit. With `log_sd` there is a random intercept as well."""

    transition: str = "~ 1"
    log_sd: str | None = None

    @property
    def kind(self) -> str:
        return "transition" if self.log_sd is None else "transition_intercept"

    @property
    def formulas(self) -> dict[str, Formula]:
        return _parsed(transition=self.transition, **({} if self.log_sd is None else {"log_sd": self.log_sd}))


_KINDS: dict[str, Any] = {
    "intercept": RandomIntercept,
    "ar1": AR1,
    "cholesky": Cholesky,
    "transition": Transition,
    "independence": Independence,
}


def _parsed(**texts: str) -> dict[str, Formula]:
    return {name: parse_formula(text, response=False) for name, text in texts.items()}


def as_dependence(value: Dependence | Mapping[str, Any] | str | None) -> Dependence:
    """Accept a dependence model, the name of its kind, or a dict such as `{"kind": "ar1", "log_sd": "~ x"}`."""
    if isinstance(value, Dependence):
        return value
    stated = {"kind": "intercept" if value is None else value} if value is None or isinstance(value, str) else value
    if not isinstance(stated, Mapping) or "kind" not in stated:
        raise ModelError(
            "dependence must be RandomIntercept(), AR1(), Cholesky(), Transition() or Independence(), or a dict with a "
            f"'kind' such as {{'kind': 'ar1'}}, not {value!r}."
        )
    check_choice("kind of dependence", stated["kind"], _KINDS)
    model = _KINDS[stated["kind"]]
    check_keys(stated, f"The dependence '{stated['kind']}'", ["kind"], [field.name for field in fields(model)])
    return model(**{key: item for key, item in stated.items() if key != "kind"})
