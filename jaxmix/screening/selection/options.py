"""The options of an analysis, checked."""

from dataclasses import dataclass
from typing import Any

from jaxmix.arguments import probability, whole_number
from jaxmix.errors import ModelError, SizeLimitError, check_choice, listed
from jaxmix.screening.experiment.terms import PARENTS_NEEDED

MOST_SUBSETS = 10**10

_OF_SUBSETS, _OF_FORWARD = {"alpha_second", "stop", "max_subsets"}, {"criterion", "p_enter"}
_USED_BY = {
    "two_stage": {"heredity", "alpha_main", "second_stage", "max_terms", *_OF_SUBSETS},
    "forward": {"heredity", "max_terms", *_OF_FORWARD},
    "main_effects": set(),
}


@dataclass(frozen=True)
class Options:
    """How terms are chosen. `Screening` describes the fields. `criterion` is None where `p_enter` alone decides."""

    method: str = "two_stage"
    heredity: str = "none"
    criterion: str | None = "AICc"
    p_enter: float | None = None
    alpha_main: float = 0.05
    second_stage: str = "best_subsets"
    alpha_second: float = 0.2
    stop: str = "f_test"
    max_terms: int | None = None
    max_subsets: int = 1_000_000

    @classmethod
    def of(cls, names_terms: bool, **options: Any) -> "Options":
        """Fill in the options that are None, and refuse those that would have no effect."""
        given = {name: value for name, value in options.items() if value is not None}
        method = given.get("method", cls.method)
        defaults: dict[str, Any] = {"heredity": "strong" if method == "two_stage" else "none"}
        if "p_enter" in given:
            defaults["criterion"] = None
        checked = cls(**defaults | given)
        if names_terms and given:
            raise ModelError(f"The named terms are fitted without selection, so leave out {listed(given)}.")
        used = _USED_BY[method]
        if method == "two_stage" and checked.second_stage == "forward":
            for name in sorted(given.keys() & _OF_SUBSETS):
                raise ModelError(f"A second stage by forward selection has no use for {name}. Leave it out.")
            used = used | _OF_FORWARD
        for name in sorted(given.keys() - used - {"method"}):
            users = listed(other for other, own in _USED_BY.items() if name in own)
            users += " and to second_stage='forward'" * (name in _OF_FORWARD)
            raise ModelError(f"The method '{method}' has no use for {name}, which belongs to {users}. Leave it out.")
        if checked.stop == "rmse" and "alpha_second" in given:
            raise ModelError("With stop='rmse', stage two makes no test and has no use for alpha_second. Leave it out.")
        return checked

    def __post_init__(self) -> None:
        check_choice("method", self.method, _USED_BY)
        check_choice("heredity", self.heredity, PARENTS_NEEDED)
        if self.criterion is not None:
            check_choice("criterion", self.criterion, ["AICc", "AIC", "BIC"])
        if self.p_enter is not None:
            probability("p_enter", self.p_enter)
        check_choice("second_stage", self.second_stage, ["best_subsets", "forward"])
        check_choice("stop", self.stop, ["f_test", "rmse"])
        probability("alpha_main", self.alpha_main)
        probability("alpha_second", self.alpha_second)
        if self.max_terms is not None:
            whole_number("max_terms", self.max_terms)
        if whole_number("max_subsets", self.max_subsets, 1) > MOST_SUBSETS:
            raise SizeLimitError(f"max_subsets can be at most {MOST_SUBSETS:,}, not {self.max_subsets:,}.")
