"""The summary of a screening fit."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmix.results.summary import Summary, format_value
from jaxmix.screening.results.diagnostics import Diagnosed
from jaxmix.screening.results.paths import CLOSE
from jaxmix.screening.results.rivals import MOST_RIVALS
from jaxmix.screening.selection.selector import Selector

_RIVALS_SHOWN = 8
_TERMS_IN_A_CELL = 6


def summary(fit: Diagnosed) -> Summary:
    """The steps, the coefficients, the rivals and the equations."""
    model, runs = fit.model, fit.model.runs
    blocks = f" in {len(runs.block_levels)} blocks" if len(runs.block_levels) > 1 else ""
    facts: dict[str, object] = {
        "Method": _describe_method(model),
        "Runs": f"{fit.nobs}{blocks}, with {len(runs.factors)} factors",
        "Terms": ", ".join(fit.terms) or "none",
        "Residual sd": f"{format_value(fit.sigma)} on {fit.df} df",
        "R-squared": format_value(fit.r2),
        "AICc": format_value(fit.aicc),
    }
    if np.isfinite(press := fit.press):
        facts["PRESS"] = f"{format_value(press)}, for a predicted R-squared of {format_value(fit.r2_predicted)}"
    tables = {}
    if model.method == "two_stage":
        against = _describe_error(fit.error) if fit.error["df"] else "the smaller effects"
        first = {name: column.to_numpy() for name, column in fit.stage_one.items()}
        title = f"Stage one: main effects, {'in the working model, with' if fit.split is None else 'against'}"
        tables[f"{title} {against}"] = _shown(first | {"active": _marks(first["active"])}, fit.stage_one.index)
    if fit.by_subsets:
        path = fit.path_taken
        second = {name: path[name].to_numpy() for name in ["rss", "df", "F", "p"]}
        marks = {"chosen": _marks(path["chosen"]), "ties": _counts(path["ties"]), "terms": _cells(path["terms"])}
        title = f"Stage two: lack of fit of the best subset of each size, against {_describe_error(fit.pooled_error)}"
        tables[title] = _shown(second | marks, path.index)
    elif model.given is None:
        path, names = fit.path, ["term", "rss", "p", (model.options.criterion or "").lower()]
        steps = {name: path[name].to_numpy() for name in names if name in path}
        marks = {"accepted": _marks(path["accepted"], "no"), "ties": _cells(path["ties"])}
        tables["Path" if model.method == "forward" else "Stage two: path"] = _shown(steps | marks, path.index)
    tables["Coefficients, in coded units"] = fit.table().drop(columns="df")
    closing = [f"In coded units: {fit.equation()}"]
    if any((factor.low, factor.high) != (-1, 1) for factor in runs.factors):
        ends = [[format_value(factor.setting(end), 10) for end in (-1, 1)] for factor in runs.factors]
        tables["Coding"] = pd.DataFrame(ends, index=model.factors, columns=["-1", "+1"])
        labels = any(runs.factors[index].categorical for index in runs.terms.factors_in(fit.positions))
        closing.append(f"In natural units{', with labels as -1 and +1' if labels else ''}: {fit.equation('natural')}")
    rivals = fit.rivals(CLOSE) if model.given is None else None
    if rivals is not None and len(rivals):
        shown = rivals[["drops", "adds"]].map(_joined).assign(delta_aicc=rivals["delta_aicc"].map("{:z.2f}".format))
        tables[f"Rival models of the same size, within {CLOSE:g} of this AICc"] = shown.head(_RIVALS_SHOWN)
        if len(rivals) > _RIVALS_SHOWN:
            closing.append(f"The table shows {_RIVALS_SHOWN} of {_count(len(rivals))} rival models.")
        tied = int(rivals["tied"].sum())
        if tied:
            closing.append(
                f"{_count(tied)} other model{'s fit' if tied > 1 else ' fits'} exactly as well. These runs cannot "
                "decide among them: that takes knowledge of the subject, or the further runs of `augment`."
            )
    tables = {
        name: table.rename_axis(index=None, columns=table.index.name) if table.index.name else table
        for name, table in tables.items()
    }
    return Summary.of(f"Screening analysis of {fit.name}", facts, tables, [*fit.cautions, *closing, *fit.notes])


def _shown(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    """A table of the columns that are not blank."""
    blank = [name for name, cells in columns.items() if all(cell == "" or cell != cell for cell in cells)]
    return pd.DataFrame({name: np.asarray(cells) for name, cells in columns.items() if name not in blank}, index)


def _describe_method(model: Selector) -> str:
    options = model.options
    heredity = f"{options.heredity.replace('none', 'no')} heredity"
    rules = [f"p below {options.p_enter:g}" if options.p_enter else None, options.criterion]
    forward = f"forward selection by {' and '.join(filter(None, rules))}"
    second = "the first F below 1" if options.stop == "rmse" else f"level {options.alpha_second:g}"
    second = forward if options.second_stage == "forward" else second
    return {
        "two_stage": f"two stages, with {heredity}; level {options.alpha_main:g}, then {second}",
        "forward": f"{forward}, with {heredity}",
        "main_effects": "all main effects",
        "given": "the terms that were named",
    }[model.method]


def _describe_error(error: dict[str, float]) -> str:
    return f"an error sd of {format_value(error['sigma'], 4)} on {error['df']} df"


def _marks(flags: Any, otherwise: str = "") -> list[str]:
    return ["yes" if flag else otherwise for flag in flags]


def _count(found: int) -> str:
    return f"{MOST_RIVALS} or more" if found >= MOST_RIVALS else str(found)


def _counts(ties: pd.Series) -> list[str]:
    return [_count(len(tied)) if tied else "" for tied in ties]


def _cells(column: pd.Series) -> list[str]:
    return [_joined(terms) for terms in column]


def _joined(terms: list[str]) -> str:
    more = len(terms) - _TERMS_IN_A_CELL
    return ", ".join(terms[:_TERMS_IN_A_CELL]) + (f" and {more} more" if more > 0 else "")
