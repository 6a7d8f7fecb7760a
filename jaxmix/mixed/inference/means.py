"""Estimated marginal means, and the differences between them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor, is_numeric, numeric
from jaxmix.errors import ModelError, SizeLimitError, check_choice, listed, suggestion
from jaxmix.formula.design import evaluate
from jaxmix.formula.terms import parse_terms
from jaxmix.inference import studentized_range
from jaxmix.mixed.base.new_rows import without_aliased
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.inference.uncertainty import Uncertainty
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import Summarized, Summary

if TYPE_CHECKING:
    from jaxmix.mixed.base.fit import MixedFit

MOST_PAIRS = 200_000

_PAIRS_AT_ONCE = 2048
_MOST_PAIRS_SHOWN = 45
_Values = dict[str, list[Any]]
_Inverse = Callable[[Floats], tuple[Floats, Floats]]
_INVERSES: dict[str, _Inverse] = {
    "log": lambda x: (np.exp(x), np.exp(x)),
    "log2": lambda x: (2**x, np.log(2) * 2**x),
    "log10": lambda x: (10**x, np.log(10) * 10**x),
    "log1p": lambda x: (np.expm1(x), np.exp(x)),
    "sqrt": lambda x: (np.maximum(x, 0) ** 2, 2 * np.maximum(x, 0)),
}
"""What undoes a transformation of the response, with its derivative."""


class MarginalMeans(Summarized, pd.DataFrame):
    """The means, one row per level. `pairs` compares them, and prints below them."""

    _metadata: ClassVar[list[str]] = ["_compare", "_pair_count", "_notes"]
    _compare: Callable[[], pd.DataFrame]
    _pair_count: int
    _notes: list[str]

    @property
    def means(self) -> pd.DataFrame:
        return pd.DataFrame(self)

    @property
    def pairs(self) -> pd.DataFrame:
        """Each difference `a` − `b` with its own `p` and interval, and with those that allow for the other pairs."""
        return self._compare()

    def summary(self) -> Summary:
        tables, notes = {"Means": self.means}, list(self._notes)
        if self._pair_count > _MOST_PAIRS_SHOWN:
            notes.append(f"The {self._pair_count:,} differences are in `.pairs`.")
        elif self._pair_count:
            pairs = self.pairs
            hidden = ["statistic", "lower", "upper", "lower_tukey", "upper_tukey"]
            labels = list(pairs.columns[: pairs.columns.get_loc("estimate")])
            tables["Differences, a − b"] = pairs.drop(columns=hidden).set_index(labels)
        return Summary.of("Estimated marginal means", tables=tables, notes=notes)


def marginal_means(
    fit: "MixedFit",
    uncertainty: Uncertainty,
    factors: str | Sequence[str],
    by: str | Sequence[str],
    at: Mapping[str, Any],
    scale: str,
    level: float,
) -> MarginalMeans:
    """See `MixedFit.emmeans`."""
    check_choice("scale", scale, ["link", "response"])
    design = fit.design
    compared, within = _variables(design, factors), _variables(design, by)
    focal = [*within, *compared]
    if not compared or len(set(focal)) < len(focal):
        raise ModelError(f"Name one or more factors to compare, and each only once, not {listed(focal) or 'none'}.")
    values = _reference_values(design, at, focal)
    cells = pd.MultiIndex.from_product([values[name] for name in focal], names=focal)
    matrix, offset = _averaged_matrix(design, values, focal), _offset(design, values, focal)
    rows, estimable = without_aliased(design, matrix)
    table = uncertainty.table(cells if len(focal) > 1 else cells.get_level_values(0), rows, level, offset)
    table = table.drop(columns=["statistic", "p"])
    table.loc[~estimable] = np.nan
    notes = _notes(design.source.rows.frame, values, focal, bool(estimable.all()))
    inverse, said = _scale(fit, scale)
    if scale == "response":
        ends = [inverse(table[end].to_numpy())[0] for end in ("lower", "upper")]
        mean, slope = inverse(table["estimate"].to_numpy())
        table = table.assign(estimate=mean, se=table["se"] * abs(slope), lower=np.fmin(*ends), upper=np.fmax(*ends))

    result = MarginalMeans(table)
    size = int(np.prod([len(values[name]) for name in compared]))
    result._compare = partial(_pairs, design, uncertainty, matrix, offset, cells, len(within), size, level)
    result._pair_count, result._notes = len(cells) * (size - 1) // 2, [*notes, *said]
    return result


def _scale(fit: "MixedFit", scale: str) -> tuple[_Inverse, list[str]]:
    """What carries the linear predictor to the response, and a note on the scales if they differ."""
    if not np.array_equal(fit.inverse_link(np.arange(2.0))[0], np.arange(2.0)):
        return fit.inverse_link, [f"The means are on the {scale} scale, and the differences are on the link scale."]
    response = fit.design.source.formula.response[0]
    if response.is_column:
        return fit.inverse_link, []
    if scale == "link":
        return fit.inverse_link, [f"The means and the differences are those of {response}."]
    call = response.tree
    if not call.is_call(*_INVERSES) or len(call.parts) != 1:
        raise ModelError(f"scale='response' undoes {listed(_INVERSES)}, but not {response}. Leave it out.")
    note = f"The means are carried back to {call.parts[0]}, where they are medians. The differences are of {response}."
    return _INVERSES[call.text], [note]


def _variables(design: MixedDesign, names: str | Sequence[str]) -> list[str]:
    """Read a column's name, several joined by ':', or a list of them."""
    known = [*design.fixed.variables, *(name for term in design.source.formula.offsets for name in term.variables)]
    wrapped = {f"{call}({name})": name for name in known for call in ("C", "factor")}
    if isinstance(names, str) or not np.iterable(names):
        names = [names] if names in known else [part.strip() for part in str(names).split(":")]
    chosen = [wrapped.get(name, name) for name in names]
    for name in chosen:
        if name not in known:
            advice = suggestion(name, known) if known else "It has only an intercept."
            raise ModelError(f"The fixed part of the model has no variable '{name}'. {advice}")
    return chosen


def _reference_values(design: MixedDesign, at: Mapping[str, Any], focal: list[str]) -> _Values:
    """All levels of a factor, both values of a two-valued column, and the mean of any other."""
    if not isinstance(at, Mapping):
        raise ModelError(f"at must be a dict from column to values, as in {{'dose': [0, 10]}}, not {at!r}.")
    frame, values = design.source.rows.frame, {}
    for name in design.fixed.variables:
        if name in design.fixed.levels:
            values[name] = list(design.fixed.levels[name])
        elif not is_numeric(frame[name]):
            values[name] = list(factor(frame[name]).levels)
        elif frame[name].nunique() == 2:
            values[name] = sorted(frame[name].unique())
        elif name not in focal:
            values[name] = [numeric(frame[name]).mean()]
    for name, given in zip(_variables(design, list(at)), at.values(), strict=True):
        values[name] = list(dict.fromkeys(given)) if np.iterable(given) and not isinstance(given, str) else [given]
        if not values[name] or pd.isna(values[name]).any():
            raise ModelError(f"at['{name}'] must hold one or more values, and none that is missing.")
    for name in focal:
        if name not in values:
            raise ModelError(
                f"'{name}' is numeric, so say at which values to compare it, as in at={{'{name}': [0, 1]}}."
            )
    return values


def _grid(values: _Values, varied: list[str]) -> pd.DataFrame:
    """All combinations of the `varied` columns, the last changing fastest, with the others at their first value."""
    grid = pd.DataFrame(list(product(*(values[name] for name in varied))), columns=varied)
    return grid.assign(**{name: own[0] for name, own in values.items() if name not in varied})


def _averaged_matrix(design: MixedDesign, values: _Values, focal: list[str]) -> Floats:
    """The model matrix of each focal cell, averaged with equal weights over the other variables.

    Each term is averaged over its own variables alone, since the grid of all of them can be vast.
    """
    fixed, grids = design.fixed, []
    for nodes in parse_terms(fixed.expression.text):
        own = [part.text for node in nodes for part in node.walk() if part.kind == "column" and part.text in values]
        grids.append(_grid(values, list(dict.fromkeys([*focal, *own]))))
    cells = int(np.prod([len(values[name]) for name in focal]))
    blocks = np.split(fixed.matrix(pd.concat(grids)), np.cumsum([len(grid) for grid in grids])[:-1])
    matrix = np.empty((cells, len(fixed.names)))
    for term, block in zip(fixed.terms, blocks, strict=True):
        matrix[:, term.columns] = block[:, term.columns].reshape(cells, len(block) // cells, -1).mean(1)
    return matrix


def _offset(design: MixedDesign, values: _Values, focal: list[str]) -> Floats:
    """The mean offset, in which an offset term follows the reference values where they cover its columns."""
    source, cells = design.source, len(_grid(values, focal))
    offset = np.full(cells, 0.0 if source.offset is None else source.offset.mean())
    for term in source.formula.offsets:
        if all(name in values for name in term.variables):
            grid = _grid(values, list(dict.fromkeys([*focal, *term.variables])))
            offset += evaluate(term, grid).reshape(cells, -1).mean(1) - evaluate(term, source.rows.frame).mean()
    return offset


def _shown(value: Any, column: pd.Series) -> str:
    if not isinstance(value, float):
        return str(value)
    if column.dtype.kind == "M":
        return f"{pd.Timestamp(round(value * 86400), unit='s', tz=column.dt.tz):%Y-%m-%d %H:%M}"
    return f"{value:.5g}" + " days" * (column.dtype.kind == "m")


def _notes(frame: pd.DataFrame, values: _Values, focal: list[str], all_estimable: bool) -> list[str]:
    others = {name: own for name, own in values.items() if name not in focal}
    averaged = [name for name, own in others.items() if len(own) > 1]
    held = [f"{name} = {_shown(own[0], frame[name])}" for name, own in others.items() if len(own) == 1]
    sentences = {
        f"Averaged with equal weights over {listed(averaged)}.": averaged,
        f"At {', '.join(held)}.": held,
        "A blank mean needs a combination of levels that the data do not have.": not all_estimable,
    }
    said = " ".join(sentence for sentence, applies in sentences.items() if applies)
    return [said] if said else []


def _pairs(
    design: MixedDesign,
    uncertainty: Uncertainty,
    matrix: Floats,
    offset: Floats,
    cells: pd.MultiIndex,
    within: int,
    size: int,
    level: float,
) -> pd.DataFrame:
    """Compare the cells in each family of `size`, which share the first `within` levels of their labels."""
    if size < 2:
        raise ModelError("There is a single mean to compare. Give two or more values in at=.")
    if (count := len(cells) * (size - 1) // 2) > MOST_PAIRS:
        raise SizeLimitError(f"{count:,} pairs are past the limit of {MOST_PAIRS:,}. Choose some levels with at=.")
    first, second = ((np.arange(0, len(cells), size)[:, None] + side).ravel() for side in np.triu_indices(size, 1))
    parts = []
    for start in range(0, count, _PAIRS_AT_ONCE):
        a, b = first[start : start + _PAIRS_AT_ONCE], second[start : start + _PAIRS_AT_ONCE]
        rows, estimable = without_aliased(design, matrix[a] - matrix[b])
        table = uncertainty.table(pd.RangeIndex(start, start + len(a)), rows, level, offset[a] - offset[b])
        table.loc[~estimable] = np.nan
        df = table["df"].to_numpy() if "df" in table else np.full(len(a), np.inf)
        table["p_tukey"] = studentized_range.tail(np.sqrt(2) * table["statistic"].abs().to_numpy(), size, df)
        distinct, position = np.unique(df.round(6), return_inverse=True)
        reach = studentized_range.quantile(level, size, distinct)[position] / np.sqrt(2) * table["se"]
        parts.append(table.assign(lower_tukey=table["estimate"] - reach, upper_tukey=table["estimate"] + reach))
    table = pd.concat(parts)
    holm = _holm(table["p"].to_numpy().reshape(len(cells) // size, -1)).ravel()
    table.insert(table.columns.get_loc("p_tukey") + 1, "p_holm", holm)
    names = cells.droplevel(list(range(within)))
    labels = pd.Index([":".join(map(str, cell)) for cell in names]) if names.nlevels > 1 else names.get_level_values(0)
    front = {name: cells.get_level_values(name)[first] for name in cells.names[:within]}
    front = {f"by_{name}" if name in ("a", "b", *table) else name: column for name, column in front.items()}
    return pd.concat([pd.DataFrame({**front, "a": labels[first], "b": labels[second]}), table], axis=1)


def _holm(p: Floats) -> Floats:
    """Holm's step-down adjustment of each row of p-values, among those that exist."""
    order = np.argsort(p, axis=1)
    remaining = np.isfinite(p).sum(1, keepdims=True) - np.arange(p.shape[1])
    adjusted = np.maximum.accumulate(np.take_along_axis(p, order, 1) * remaining, axis=1)
    return np.minimum(np.take_along_axis(adjusted, np.argsort(order, axis=1), 1), 1.0)
