"""What a t test sets out to show: a difference, one in a given direction, or equivalence."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.data.params import numbers
from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.wald import Wald, check_level, wald
from jaxmix.numerics.arrays import Floats

_SPELLINGS = {"two_sided": "two-sided", "two.sided": "two-sided", "equivalent": "equivalence"}


class Alternative(NamedTuple):
    """The claim that a value is "greater" than `low`, "less" than `high`, or both, which is "equivalence".

    The "two-sided" claim is that it differs from `low`, which then equals `high`.
    """

    kind: str = "two-sided"
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def read(cls, alternative: str | None, null: Any = None, margin: Any = None, ratios: bool = False) -> Self:
        """A `margin` moves a one-sided test's bound to the unfavourable side. With `ratios` all become logarithms."""
        default = "two-sided" if margin is None else "equivalence"
        kind = _SPELLINGS.get(str(alternative), alternative or default)
        check_choice("alternative", kind, ["two-sided", "greater", "less", "equivalence"])
        if (kind == "equivalence" and margin is None) or (kind == "two-sided" and margin is not None):
            raise ModelError("An equivalence test needs margin=, and a two-sided test takes none.")
        centre = 0.0 if null is None else float(_on_scale(null, "null", (), ratios))
        if margin is None:
            return cls(kind, centre, centre)
        if np.ndim(margin):
            low, high = _on_scale(margin, "margin", (2,), ratios)
        else:
            high = _on_scale(margin, "margin", (), ratios)
            low, high = (-abs(high), abs(high)) if ratios else (-high, high)
        if not low < high:
            raise ModelError(f"margin must be above {int(ratios)}, or a lower and an upper limit, not {margin!r}.")
        return cls(kind, centre + float(low), centre + float(high))

    @property
    def tails(self) -> int:
        return 2 if self.kind == "two-sided" else 1

    def coverage(self, level: float) -> float:
        """The level of the interval that goes with a test at `level`."""
        return 2 * level - 1 if self.kind == "equivalence" else level

    def statistic(self, estimate: Floats, se: Floats) -> Floats:
        """The t statistic. That of equivalence is the distance inside the nearer bound."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.kind == "equivalence":
                return np.minimum(estimate - self.low, self.high - estimate) / se
            return (estimate - (self.high if self.kind == "less" else self.low)) / se

    def evidence(self, statistic: Floats) -> Floats:
        """The statistic, turned so that large values speak for the claim."""
        return np.abs(statistic) if self.kind == "two-sided" else -statistic if self.kind == "less" else statistic

    def limits(self, estimate: Floats, reach: Floats) -> tuple[Floats, Floats]:
        """The interval that goes with the test, which is open on the side of a one-sided claim."""
        lower, upper = estimate - reach, estimate + reach
        return lower - (np.inf if self.kind == "less" else 0), upper + (np.inf if self.kind == "greater" else 0)

    def test(self, estimate: Floats, se: Floats, df: Any, level: float, compiled: bool = False) -> Wald:
        """Each estimate by itself. Equivalence is two one-sided tests, so at 0.95 its interval is that of 90%."""
        check_level(level)
        if self.tails == 1 and level <= 0.5:
            raise ModelError(f"The level of a one-sided test must be above 0.5, as in 0.95, not {level!r}.")
        statistic = self.statistic(estimate, se)
        _, p, _, quantile = wald(statistic, np.ones(()), df, level if self.tails == 2 else 2 * level - 1, compiled)
        if self.tails == 1:
            p = np.where(self.evidence(statistic) > 0, p / 2, 1 - p / 2)
        return Wald(statistic, p, *self.limits(estimate, (quantile - statistic) * se))

    def sentence(self, ratios: bool = False) -> list[str]:
        """What was tested, unless that is the usual."""
        low, high = (f"{np.exp(bound) if ratios else bound:.5g}" for bound in (self.low, self.high))
        sentences = {
            "two-sided": [f"The tests are against {low}."] * bool(self.low),
            "greater": [f"The tests are one-sided, for a value above {low}."],
            "less": [f"The tests are one-sided, for a value below {high}."],
            "equivalence": [f"A small p shows equivalence, a value between {low} and {high}, by two one-sided tests."],
        }
        return sentences[self.kind]


def _on_scale(value: Any, name: str, shape: tuple[int, ...], ratios: bool) -> Floats:
    values = numbers(value, name, shape)
    if ratios and (values <= 0).any():
        raise ModelError(f"For ratios, {name} must be above zero, not {value!r}.")
    return np.log(values) if ratios else values
