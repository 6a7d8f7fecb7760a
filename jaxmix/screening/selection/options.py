"""The options of an analysis, checked."""

from dataclasses import dataclass
from typing import Any

from jaxmix.arguments import probability, whole_number
from jaxmix.errors import ModelError, SizeLimitError, check_choice, listed
from jaxmix.screening.experiment.terms import PARENTS_NEEDED

MOST_SUBSETS = 10**10

_USED_BY = {
    "two_stage": {"heredity", "alpha_main", "alpha_second", "stop", "max_terms", "max_subsets"},
    "forward": {"heredity", "criterion", "max_terms"},
    "main_effects": set(),
}


@dataclass(frozen=True)
class Options:
    """How terms are chosen. `Screening` describes the fields."""

    method: str = "two_stage"
    heredity: str = "none"
    criterion: str = "AICc"
    alpha_main: float = 0.05
    alpha_second: float = 0.2
    stop: str = "f_test"
    max_terms: int | None = None
    max_subsets: int = 1_000_000

    @classmethod
    def of(cls, names_terms: bool, **options: Any) -> "Options":
        """Fill in the options that are None, and refuse those that would have no effect."""
        given = {name: value for name, value in options.items() if value is not None}
        method = given.get("method", cls.method)
        checked = cls(**{"heredity": "strong" if method == "two_stage" else "none", **given})
        if names_terms and given:
            raise ModelError(f"The named terms are fitted without selection, so leave out {listed(given)}.")
        for name in sorted(given.keys() - _USED_BY[method] - {"method"}):
            users = listed(other for other, used in _USED_BY.items() if name in used)
            raise ModelError(f"The method '{method}' has no use for {name}, which belongs to {users}. Leave it out.")
        if checked.stop == "rmse" and "alpha_second" in given:
            raise ModelError("With stop='rmse', stage two makes no test and has no use for alpha_second. Leave it out.")
        return checked

    def __post_init__(self) -> None:
        check_choice("method", self.method, _USED_BY)
        check_choice("heredity", self.heredity, PARENTS_NEEDED)
        check_choice("criterion", self.criterion, ["AICc", "AIC", "BIC"])
        check_choice("stop", self.stop, ["f_test", "rmse"])
        probability("alpha_main", self.alpha_main)
        probability("alpha_second", self.alpha_second)
        if self.max_terms is not None:
            whole_number("max_terms", self.max_terms)
        if whole_number("max_subsets", self.max_subsets, 1) > MOST_SUBSETS:
            raise SizeLimitError(f"max_subsets can be at most {MOST_SUBSETS:,}, not {self.max_subsets:,}.")
