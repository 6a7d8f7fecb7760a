"""Numbers as journals print them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.inference.uncertainty import MOST_DF

_STARS = {0.001: "***", 0.01: "**", 0.05: "*"}
_MOST_DECIMALS, _LARGEST = 7, 1e9


class Style(NamedTuple):
    """`digits` are the decimals, or None to follow the errors. Without `leading_zero`, p is written as in APA style."""

    digits: int | None = None
    stars: bool = False
    leading_zero: bool = True

    def decimals(self, errors: Iterable[float]) -> list[int]:
        """Two decimals for all rows, or three. A row takes more if its error would show fewer than two digits."""
        sizes = np.abs(np.fromiter(errors, float))
        if self.digits is not None:
            return [self.digits] * len(sizes)
        needed = 1 - np.floor(np.log10(np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0)))
        return np.maximum(needed, np.clip(needed.max(initial=2), 2, 3)).astype(int).tolist()

    def number(self, value: Any, decimals: int) -> str:
        if np.isnan(value):
            return ""
        if np.isinf(value):
            return "∞" if value > 0 else "-∞"
        is_extreme = abs(value) >= _LARGEST or (self.digits is None and decimals > _MOST_DECIMALS)
        return f"{value:z.2e}" if is_extreme else f"{value:z.{decimals}f}"

    def ratio(self, value: Any, decimals: int) -> str:
        """A ratio is never rounded to zero."""
        return f"{value:.2g}" if 0 < value < 10.0**-decimals else self.number(value, decimals)

    def interval(self, lower: Any, upper: Any, decimals: int, is_ratio: bool = False) -> str:
        write = self.ratio if is_ratio else self.number
        ends = [write(end, decimals) for end in (lower, upper)]
        return f"[{', '.join(end or 'NA' for end in ends)}]" if any(ends) else ""

    def p(self, value: Any) -> str:
        """Three decimals, or more where rounding would carry a value up to 0.05."""
        if np.isnan(value):
            return ""
        decimals = next((own for own in range(3, 7) if not value < 0.05 <= round(value, own)), 3)
        text = "<0.001" if value < 0.001 else ">0.999" if value > 0.999 else f"{value:.{decimals}f}"
        return text if self.leading_zero else text.replace("0.", ".", 1)

    def marks(self, p: Any) -> str:
        return next((stars for limit, stars in _STARS.items() if self.stars and p < limit), "")

    @property
    def legend(self) -> list[str]:
        zero = "0" * self.leading_zero
        return [f"* p < {zero}.05, ** p < {zero}.01, *** p < {zero}.001."] * self.stars


def degrees(value: Any) -> str:
    """Degrees of freedom. Those of a large-sample test are left blank."""
    return f"{value:.{int(abs(value - round(value)) > 1e-6)}f}" if np.isfinite(value) and value != MOST_DF else ""
