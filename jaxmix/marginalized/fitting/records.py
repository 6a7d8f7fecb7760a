"""What the compiled search and the tabulated one are told, and what they return."""

from typing import Any, NamedTuple

from jaxmix.numerics.arrays import namespace

TOLERANCE = 1e-7
LONGEST_STEP = 1.0
PROBE = 1e-5
"""The step of a difference, in standard errors."""


class Controls(NamedTuple):
    """A standard deviation above `ceiling` is penalized. The information is skipped if the error is above `enough`,
    or for a fit that the ceiling holds, above `enough_if_held`."""

    max_evaluations: Any
    ceiling: Any
    enough: Any
    enough_if_held: Any

    def enough_for(self, largest_sd: Any) -> Any:
        return namespace(largest_sd, self.ceiling).where(largest_sd > self.ceiling, self.enough_if_held, self.enough)


class Estimate(NamedTuple):
    """`score` is the gradient at `theta`, and `subject_scores` holds the subjects' shares of it.

    `error` estimates the integration error of the log-likelihood, and `score_error` that of the score.
    `sd_range` holds the least and the greatest standard deviation of a random effect.
    """

    theta: Any
    subject_logliks: Any
    score: Any
    subject_scores: Any
    information: Any
    error: Any
    score_error: Any
    sd_range: Any
    evaluations: Any
