"""The options of an analysis, checked."""

from dataclasses import dataclass

from jaxmix.arguments import probability, whole_number
from jaxmix.errors import SizeLimitError, check_choice
from jaxmix.screening.experiment.terms import PARENTS_NEEDED

MOST_SUBSETS = 10**10


@dataclass(frozen=True)
class Options:
    """How terms are chosen. `Screening` describes the fields."""

    method: str
    heredity: str
    criterion: str
    alpha_main: float
    alpha_second: float
    stop: str
    max_terms: int | None
    max_subsets: int

    def __post_init__(self) -> None:
        check_choice("method", self.method, ["two_stage", "forward", "main_effects"])
        check_choice("heredity", self.heredity, PARENTS_NEEDED)
        check_choice("criterion", self.criterion, ["AICc", "AIC", "BIC"])
        check_choice("stop", self.stop, ["f_test", "rmse"])
        probability("alpha_main", self.alpha_main)
        probability("alpha_second", self.alpha_second)
        if self.max_terms is not None:
            whole_number("max_terms", self.max_terms)
        if whole_number("max_subsets", self.max_subsets, 1) > MOST_SUBSETS:
            raise SizeLimitError(f"max_subsets can be at most {MOST_SUBSETS:,}, not {self.max_subsets:,}.")
