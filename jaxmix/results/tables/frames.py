"""Any table of results: means, contrasts, tests of terms, comparisons and power."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, check_choice
from jaxmix.results.summary import format_value
from jaxmix.results.tables.numbers import Style, degrees

_CRITERIA = ("AIC", "AICc", "BIC", "GIC", "cAIC", "QIC")
_HEADINGS = {
    "estimate": "Estimate",
    "se": "SE",
    "statistic": "Statistic",
    "f": "F",
    "num_df": "Num. df",
    "den_df": "Den. df",
    "p_adjusted": "Adjusted p",
    "p_tukey": "Tukey's p",
    "p_holm": "Holm's p",
    "contrast": "Contrast",
    "power": "Power",
    "mcse": "MCSE",
    "true": "True value",
    "failed": "Failed",
    "singular": "Singular",
    "mean_estimate": "Mean estimate",
    "bias": "Bias",
    "bias_mcse": "MCSE of bias",
    "rmse": "RMSE",
    "coverage": "Coverage",
    "share": "Share",
    "kind": "Kind",
    "loglik": "Log-likelihood",
    "r2": "R²",
    "aic": "AIC",
    "dropped": "Dropped",
    "letters": "Letters",
    "term": "Term",
    "model": "Model",
    "parameters": "Parameters",
}
_HEADINGS |= {f"delta_{name}": f"Δ{name}" for name in _CRITERIA}
_HEADINGS |= {f"weight_{name}": f"{name} weight" for name in _CRITERIA}
_OWN_LABELS = ("contrast", "term", "model", "dropped", "kind")  # Other labels of rows are users' variables.
_P_VALUES = ("p", "p_adjusted", "p_tukey", "p_holm")
_BESIDE_THE_ERROR = ("estimate", "se", "lower", "upper", "lower_tukey", "upper_tukey")
_RATES = ("power", "coverage", "share", "mcse", "weight_", "r2")


def written(frame: pd.DataFrame, style: Style, show: Sequence[str] | None = None) -> tuple[pd.DataFrame, list[str]]:
    """The cells and the notes. The frame's `attrs` may give the `level`, the name of a `ratio` and the `notes`."""
    notes, level, ratio = list(frame.attrs.get("notes", ())), frame.attrs.get("level"), frame.attrs.get("ratio")
    ratio = ratio or (frame.columns.name if str(frame.columns.name).endswith(" ratio") else None)
    table = _indexed(pd.DataFrame(frame))
    if table.empty:
        raise ModelError("The table is empty.")
    errors = table["se"] if _holds_numbers(table, "se") else _half_widths(table)
    decimals, columns = style.decimals(errors), dict[str, tuple[str, list[str]]]()
    for name, column in table.items():
        name = str(name)
        if (
            _holds_numbers(table, name)
            and name != (other := name.replace("lower", "upper"))
            and _holds_numbers(table, other)
        ):
            own = decimals if name in _BESIDE_THE_ERROR else [_places(name, column, style)] * len(table)
            cells = [style.interval(*ends, bool(ratio)) for ends in zip(column, table[other], own, strict=True)]
            of = name.replace("lower", "").strip("_")
            heading = f"{100 * level:g}% CI" if level else "Interval"
            columns[f"{of}_interval".lstrip("_")] = heading + f" ({of})" * bool(of and of != table.columns[0]), cells
        elif "upper" not in name or not _holds_numbers(table, name.replace("upper", "lower")):
            heading = ratio.capitalize() if ratio and name == "estimate" else _HEADINGS.get(name, name)
            heading = name if heading in table else heading
            columns[name] = heading, _cells(name, column, decimals, bool(ratio), style)
    tested = next((name for name in ("p_adjusted", "p") if _holds_numbers(table, name)), None)
    if style.stars and tested:
        heading, cells = columns[marked := "estimate" if "estimate" in columns else tested]
        columns[marked] = heading, [cell + style.marks(p) for cell, p in zip(cells, table[tested], strict=True)]
        notes += [f"{style.legend[0]}{' The stars follow the adjusted p.' * (tested == 'p_adjusted')}"]
    chosen = _chosen(columns, show)
    notes = [note.replace("p_adjusted", "Adjusted p" if "p_adjusted" in chosen else "p") for note in notes]
    cells = np.array([columns[name][1] for name in chosen], object).reshape(len(chosen), len(table)).T
    return pd.DataFrame(cells, _stub(table.index), [columns[name][0] for name in chosen], object), notes


def _chosen(columns: dict[str, tuple[str, list[str]]], show: Sequence[str] | None) -> list[str]:
    """By default, all that are not blank, but for a test statistic and an adjusted p that tell nothing new."""
    if show is not None:
        for name in (show := [show] if isinstance(show, str) else list(show)):
            check_choice("column in show", name, columns)
        return list(dict.fromkeys([*["estimate"] * ("estimate" in columns), *show]))
    needless = {"statistic"} if {"estimate", "se"} <= columns.keys() else set()
    if {"p", "p_adjusted"} <= columns.keys() and columns["p"][1] == columns["p_adjusted"][1]:
        needless.add("p_adjusted")
    names = [name for name, (_, cells) in columns.items() if any(cells) and name not in needless]
    return sorted(names, key=lambda name: "estimate" in columns and name in ("df", *_P_VALUES)) or list(columns)


def _indexed(table: pd.DataFrame) -> pd.DataFrame:
    """Where the rows are only numbered, the columns before the estimates label them, or else the first one."""
    names = [", ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in table.columns]
    if len(set(names)) < len(names):
        raise ModelError("Two columns of the table have the same name.")
    table = table.set_axis(names, axis=1)
    if table.index.dtype.kind != "i" or table.index.name is not None or len(names) < 2:
        return table
    labels = names[
        : names.index("estimate") if "estimate" in names else int(any(own.kind != "f" for own in table.dtypes))
    ]
    return table.set_index(labels) if labels else table


def _stub(index: pd.Index) -> pd.Index:
    """One label for each row, under a section that names the values of the outer levels."""
    names = [_HEADINGS[name] if name in _OWN_LABELS else name or "" for name in index.names]
    rows = [
        [format_value(value, 10).removesuffix(" 00:00:00") for value in row]
        for row in zip(*map(index.get_level_values, range(index.nlevels)), strict=True)
    ]
    if index.nlevels == 1:
        return pd.Index([row[0] for row in rows], object, name=names[0])
    heads = [
        ", ".join(f"{name}: {value}" if name else value for name, value in zip(names, row[:-1], strict=False))
        for row in rows
    ]
    return pd.MultiIndex.from_arrays([heads, [row[-1] for row in rows]], names=[None, names[-1]])


def _holds_numbers(table: pd.DataFrame, name: str) -> bool:
    return name in table and table[name].dtype.kind == "f"


def _half_widths(table: pd.DataFrame) -> Any:
    """What stands in for the standard errors where a table has none."""
    if _holds_numbers(table, "lower") and _holds_numbers(table, "upper"):
        return (table["upper"] - table["lower"]) / 4
    return table["estimate"] / 10 if _holds_numbers(table, "estimate") else np.ones(len(table))


def _cells(name: str, column: pd.Series, decimals: list[int], is_ratio: bool, style: Style) -> list[str]:
    if column.dtype.kind != "f":
        words = column.map({True: "yes", False: "no"}) if column.dtype.kind == "b" else column
        return ["" if value is pd.NA or value is pd.NaT else format_value(value) for value in words]
    values = column.to_numpy(float, na_value=np.nan)
    if name in _P_VALUES:
        return [style.p(value) for value in values]
    if name == "df" or name.endswith("_df"):
        return [degrees(value) for value in values]
    if name in _BESIDE_THE_ERROR:
        write = style.ratio if is_ratio else style.number
        return [write(value, own) for value, own in zip(values, decimals, strict=True)]
    places = _places(name, column, style)
    return [style.number(value, places) for value in values]


def _places(name: str, column: pd.Series, style: Style) -> int:
    """Rates get three decimals, values that were typed keep theirs, and others get those of their typical size."""
    sizes = np.abs(column.to_numpy(float, na_value=np.nan))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if name.startswith(_RATES):
        return 3 if style.digits is None else style.digits
    if name in ("statistic", "f") or not len(sizes):
        return 2
    typed = (own for own in range(5) if np.allclose(sizes.round(own), sizes, rtol=1e-12, atol=0))
    return next(typed, style.decimals([np.median(sizes)])[0])
