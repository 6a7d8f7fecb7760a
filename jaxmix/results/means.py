"""Marginal means as a table that prints with its differences, and makes their contrasts."""

import re
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, check_choice
from jaxmix.inference import comparisons, simultaneous
from jaxmix.inference.alternatives import Alternative
from jaxmix.inference.letters import compact_letters
from jaxmix.inference.mean_contrasts import contrast_table, family_table, pair_count, pair_table
from jaxmix.inference.means import Means
from jaxmix.results.noted import NotedTable, at_level
from jaxmix.results.summary import Summarized, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PAIRS_SHOWN = 45
_LEAST_FOR_A_CURVE = 8


class Contrasts(Summarized, pd.DataFrame):
    """A DataFrame that prints by its labels, with the sentences in `attrs["notes"]` below."""

    def summary(self) -> Summary:
        return Summary.of("Contrasts", tables={"Estimates": _labelled(self)}, notes=self.attrs.get("notes", ()))

    def plot(self, *, ax: Any = None) -> "Figure":
        """Draw each contrast with its interval. Ratios stand on a logarithmic axis."""
        from jaxmix.results.forest_plot import plot_forest

        table = _labelled(self)
        within = table.index.names[:-1]
        rows = table.index.to_frame().itertuples(index=False)
        labels = [", ".join([*map("{} = {}".format, within, row), row[-1]]) for row in rows]
        interval = f"{100 * self.attrs['level']:g}% interval"
        notes = [re.sub(r"^(p_adjusted|The p-values).* and the", "The", note) for note in self.attrs["notes"]]
        return plot_forest(table.set_axis(labels), self.attrs["ratio"], interval, notes, ax)


def _labelled(contrasts: pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(contrasts)
    labels = list(table.columns[: table.columns.get_loc("estimate")]) if "estimate" in table else []
    hidden = ["df"] * bool("df" in table and not np.isfinite(table["df"]).any())
    return table.drop(columns=hidden).set_index(labels) if labels else table


class MarginalMeans(Summarized, pd.DataFrame):
    """The means or slopes, one row per level. Their differences print below them."""

    _metadata: ClassVar[list[str]] = ["_means", "_on_response", "_level", "_notes", "_label"]
    _means: Means
    _on_response: bool
    _level: float
    _notes: list[str]
    _label: str

    @classmethod
    def of(cls, means: Means, on_response: bool, level: float, notes: list[str], label: str) -> Self:
        result = cls(means.table(level, on_response))
        blank = ["A blank mean needs a combination of levels that the data do not have."]
        result._means, result._on_response, result._level, result._label = means, on_response, level, label
        result._notes = notes + blank * bool(result["estimate"].isna().any())
        return result

    @property
    def means(self) -> pd.DataFrame:
        return pd.DataFrame(self)

    @property
    def conditions(self) -> list[str]:
        """The notes that say what was held fixed and averaged over, without advice or the differences."""
        return [note.partition(" Give ")[0] for note in self._notes if "differences" not in note]

    def _for_table(self) -> pd.DataFrame:
        table = self.means
        table.attrs = {
            "level": self._level,
            "notes": [f"{self._label}: estimated marginal {self._kind}.", *self.conditions],
        }
        return table

    @property
    def _kind(self) -> str:
        return "means" if self._means.link else "slopes"

    def plot(self, x: str | None = None, *, ax: Any = None) -> "Figure":
        """Draw the means with their intervals along `x`, by default the factor with the most levels.

        The other factors give the series or, where the categories of the response do, the panels.
        """
        from jaxmix.results.curves import plot_curves

        first = int(self._on_response and self._means.categories is not None)
        values = {name: self.index.unique(name) for name in self.index.names[first:]}
        x = max(reversed(values), key=lambda name: len(values[name])) if x is None else x
        check_choice("x", x, values)
        place = self.index.names.index(x)
        return plot_curves(
            self.means,
            place,
            [0] if first else [level for level in range(self.index.nlevels) if level != place],
            is_line=values[x].dtype.kind in "iufmM" and len(values[x]) >= _LEAST_FOR_A_CURVE,
            label=self._label,
            notes=[f"Estimated marginal {self._kind} with {100 * self._level:g}% intervals.", *self.conditions],
            reference=None if self._means.link else 0.0,
            ax=ax,
        )

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance of the means, on their own scale."""
        own = self._means.on_scale("difference" if self._on_response else "link")[0]
        return pd.DataFrame(own.linear.vcov(own.uncertainty), own.index, own.index)

    @property
    def pairs(self) -> pd.DataFrame:
        """Each difference `a` − `b` with its own `p` and interval, and with those that allow for the other pairs."""
        return at_level(pair_table(self._means, self._level), self._level)

    def contrast(
        self,
        method: Any = "pairs",
        *,
        ref: Any = None,
        scale: str = "link",
        adjust: str | None = None,
        alternative: str | None = None,
        null: float | None = None,
        margin: Any = None,
        level: float | None = None,
    ) -> pd.DataFrame:
        """Estimate and test contrasts of the means, within each level of `by`.

        `method` is "pairs", "dunnett", "consecutive", "poly", "interaction", a list of one of those for each factor,
        or weights. A difference reads later level minus earlier, and the control `ref` counts as the first.
        `scale` is "link", "difference" for the response scale, "ratio", "odds_ratio", "risk_ratio" or "rate_ratio".
        `alternative` is "two-sided", "greater", "less" or "equivalence", which needs a `margin`, around `null`.
        `adjust` applies to `p_adjusted` and to the intervals.
        """
        claim, level = (alternative, null, margin), self._level if level is None else level
        found = contrast_table(self._means, method, ref, scale, adjust, claim, level)
        table = Contrasts(found)
        table.attrs = found.attrs
        if scale == "link" and any("differences" in note for note in self._notes):
            table.attrs["notes"].insert(0, "The estimates are differences on the scale of the linear predictor.")
        return table

    def letters(self, alpha: float = 0.05, adjust: str = "tukey") -> pd.DataFrame:
        """The means with compact letters. Two that share none differ at `alpha`, within a level of `by`."""
        if not isinstance(alpha, float) or not 0 < alpha < 1:
            raise ModelError(f"alpha must lie between 0 and 1, as in 0.05, not {alpha!r}.")
        means, claim = self._compared, Alternative()
        method, letters = simultaneous.read_method(adjust, claim, True), np.full(len(means.cells), "", object)
        comparisons.check_count(pair_count(means))
        for family in means.families:
            cells = family[means.linear.estimable[family]]
            cells = cells[np.argsort(means.linear.value[cells], kind="stable")]
            pairs, differ = np.array(np.triu_indices(len(cells), 1)), np.zeros(0, bool)
            if len(cells) > 1:
                weights = comparisons.differences(pairs[0], pairs[1], len(cells))
                differ = family_table(means, cells, weights, claim, method, 1 - alpha)["p_adjusted"] < alpha
            letters[cells] = compact_letters(len(cells), pairs.T[differ].tolist())
        table = NotedTable(self.means.assign(letters=pd.Series(letters, means.index)))
        adjusted = f", by {simultaneous.NAMES[method]}" * (method != "none")
        table.attrs["notes"] = [
            f"Means that share no letter differ at {alpha:g}{adjusted}. A shared letter does not show equality."
        ]
        return at_level(table, self._level)

    @property
    def _compared(self) -> Means:
        """The table's own cells, on the scale on which their pairs are printed."""
        has_categories = self._on_response and self._means.categories is not None
        return self._means.on_scale("difference" if has_categories else "link")[0]

    def summary(self) -> Summary:
        name = "Means" if self._means.link else "Slopes"
        tables, notes, count = {name: self.means}, list(self._notes), pair_count(self._compared)
        if count > _MOST_PAIRS_SHOWN:
            notes.append(f"The {count:,} differences are in `.contrast('pairs')`.")
        elif count:
            pairs = contrast_table(self._compared, "pairs", None, "link", None, (None,) * 3, self._level)
            tables["Differences"] = _labelled(pairs).drop(columns="statistic")
            notes += pairs.attrs["notes"]
        return Summary.of(f"Estimated marginal {name.lower()}", tables=tables, notes=notes)
