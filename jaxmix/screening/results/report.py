"""The summary of a screening fit."""

import pandas as pd
from scipy import special

from jaxmix.results.summary import Summary, format_value
from jaxmix.screening.results.paths import Selection
from jaxmix.screening.results.rivals import MOST_RIVALS
from jaxmix.screening.selection.responses import Responses
from jaxmix.screening.selection.search import Chosen
from jaxmix.screening.selection.selector import Selector

_CLOSE = 2.0
_CLEAR_LACK_OF_FIT = 0.01
_RIVALS_SHOWN = 8
_TERMS_IN_A_CELL = 6


def notes(model: Selector, scaled: Responses, chosen: Chosen, rss: float) -> list[str]:
    """What a reader must know to judge a fit that leaves this `rss` of the scaled response."""
    sentences, exact = list(model.rows.notes), rss <= scaled.floor[0]
    if exact:
        sentences.append("The model fits exactly, so the standard errors and tests reflect only rounding.")
    if model.method == "two_stage":
        if not model.split.error_df:
            sentences.append(
                "The design has no fake factors or repeated centre runs, so each main effect was tested against the "
                "smaller ones. That keeps the largest and drops the smallest, whether they are real or not. "
                "Where most factors may matter, compare the methods 'main_effects' and 'forward'."
            )
        elif chosen.steps.main.error_ss[0] <= scaled.floor[0] and not exact:
            sentences.append("The design's error is zero, so every main effect other than zero counts as active.")
        if _lacks_fit(model, chosen, rss):
            sentences.append(
                f"The chosen terms leave curvature or interaction unexplained (p < {_CLEAR_LACK_OF_FIT:g}). It may "
                "belong to a factor without a main effect, or take more terms: see heredity and max_terms."
            )
    if not chosen.exhaustive[0]:
        sentences.append(
            f"There were more than {model.options.max_subsets:,} subsets of second-order terms, so the search was "
            "bounded: it exchanged terms from many starts, and a better subset may exist. See max_subsets."
        )
    if model.given is None:
        sentences.append(
            "The terms were chosen on these data, so the p-values are optimistic and the intervals too narrow. "
            "Confirm the findings with new runs."
        )
    return sentences


def _lacks_fit(model: Selector, chosen: Chosen, rss: float) -> bool:
    """Whether stage two ran out of terms long before its F test was satisfied."""
    main, split = chosen.steps.main, model.split
    df = split.even_df - (chosen.positions >= model.runs.terms.second.start).sum()
    pooled_df = split.error_df + (~main.active).sum()
    return bool(
        df and special.fdtrc(df, pooled_df, (rss / main.pooled_ss[0] - 1) * pooled_df / df) < _CLEAR_LACK_OF_FIT
    )


def summary(fit: Selection) -> Summary:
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
    tables: dict[str, pd.DataFrame] = {}
    if model.method == "two_stage":
        against = _describe_error(fit.error) if fit.error["df"] else "the smaller effects"
        first = fit.stage_one.dropna(axis=1, how="all").assign(active=_marks(fit.stage_one["active"]))
        tables[f"Stage one: main effects, against {against}"] = first
        path = fit.path
        second = path[["rss", "df", "F", "p"]].assign(chosen=_marks(path["chosen"]), ties=_counts(path["ties"]))
        title = f"Stage two: lack of fit of the best subset of each size, against {_describe_error(fit.pooled_error)}"
        tables[title] = second.assign(terms=path["terms"].map(_joined))
    elif model.method == "forward":
        path = fit.path
        steps = path[["term", "rss", model.options.criterion.lower()]]
        tables["Path"] = steps.assign(accepted=_marks(path["accepted"], "no"), ties=path["ties"].map(_joined))
    tables = {name: table.loc[:, (table != "").any()] for name, table in tables.items()}
    tables["Coefficients, in coded units"] = fit.table().drop(columns="df")
    closing = [f"In coded units: {fit.equation()}"]
    if any((factor.low, factor.high) != (-1, 1) for factor in runs.factors):
        ends = [[format_value(factor.setting(end), 10) for end in (-1, 1)] for factor in runs.factors]
        tables["Coding"] = pd.DataFrame(ends, index=model.factors, columns=["-1", "+1"])
        labels = any(runs.factors[index].categorical for index in runs.terms.factors_in(fit.positions))
        closing.append(f"In natural units{', with labels as -1 and +1' if labels else ''}: {fit.equation('natural')}")
    rivals = fit.rivals(_CLOSE) if model.given is None else pd.DataFrame()
    if len(rivals):
        shown = rivals[["drops", "adds"]].map(_joined).assign(delta_aicc=rivals["delta_aicc"].map("{:z.2f}".format))
        tables[f"Rival models of the same size, within {_CLOSE:g} of this AICc"] = shown.head(_RIVALS_SHOWN)
        if len(rivals) > _RIVALS_SHOWN:
            closing.append(f"The table shows {_RIVALS_SHOWN} of {_count(len(rivals))} rival models.")
        tied = len(fit.rivals())
        if tied:
            closing.append(
                f"{_count(tied)} other model{'s fit' if tied > 1 else ' fits'} exactly as well. These runs cannot "
                "decide among them: that takes knowledge of the subject, or further runs."
            )
    tables = {name: table.rename_axis(index=None, columns=table.index.name) for name, table in tables.items()}
    return Summary.of(f"Screening analysis of {fit.name}", facts, tables, [*closing, *fit.notes])


def _describe_method(model: Selector) -> str:
    options = model.options
    heredity = f"{options.heredity.replace('none', 'no')} heredity"
    second = "the first F below 1" if options.stop == "rmse" else f"level {options.alpha_second:g}"
    return {
        "two_stage": f"two stages, with {heredity}; level {options.alpha_main:g}, then {second}",
        "forward": f"forward selection by {options.criterion}, with {heredity}",
        "main_effects": "all main effects",
        "given": "the terms that were named",
    }[model.method]


def _describe_error(error: dict[str, float]) -> str:
    return f"an error sd of {format_value(error['sigma'], 4)} on {error['df']} df"


def _marks(flags: pd.Series, otherwise: str = "") -> list[str]:
    return ["yes" if flag else otherwise for flag in flags]


def _count(found: int) -> str:
    return f"{MOST_RIVALS} or more" if found >= MOST_RIVALS else str(found)


def _counts(ties: pd.Series) -> list[str]:
    return [_count(len(tied)) if tied else "" for tied in ties]


def _joined(terms: list[str]) -> str:
    more = len(terms) - _TERMS_IN_A_CELL
    return ", ".join(terms[:_TERMS_IN_A_CELL]) + (f" and {more} more" if more > 0 else "")
