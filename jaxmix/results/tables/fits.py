"""Fits side by side."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.results.alignment import pair_data
from jaxmix.results.fit import Fit
from jaxmix.results.reported import Block, Reported, is_intercept
from jaxmix.results.tables.numbers import Style, degrees

COLUMNS = ("se", "interval", "df", "statistic", "p")

Row = tuple[str, str]
"""A section's title and a row's own name."""

_VARIANCES, _FIT = "Variance components", "Fit"
_WORDS = {"sd": "SD", "cor": "Correlation", "h2": "Heritability", "theta": "Theta", "sigma": "Residual SD"}
_WORDS |= {"rho": "Residual correlation", "range": "Residual range", "log_sd": "Residual log SD"}
_WORDS |= {"zero_sd": "SD in the zero part", "zero_cor": "Correlation in the zero part", "phi": "Phi"}
_AS_VARIANCES = {"zero_sd": "Variance in the zero part", "sd": "Variance", "sigma": "Residual variance"}
_FACTS_IN_ROWS = {"Formula", "Rows", "Subjects", "Runs", "Terms", "AIC", "AICc", "BIC", "QIC", "Integration"}
_FACTS_IN_ROWS |= {"Log-likelihood", "Restricted log-likelihood", "R-squared", "Residual sd", "PRESS"}


def side_by_side(
    fits: Mapping[str, Fit],
    style: Style,
    *,
    show: Sequence[str] | None = None,
    ratios: bool = False,
    terms: Sequence[str] | None = None,
    components: str | None = "variance",
    criteria: Sequence[str] | None = None,
    level: float = 0.95,
    **options: Any,
) -> tuple[pd.DataFrame, list[str]]:
    """The cells, by section and row and by fit and column, and the notes below them."""
    check_choice("components", components or None, ["variance", "sd", None])
    for name, fit in fits.items():
        taken = inspect.signature(fit.table).parameters
        if unknown := [key for key in options if key not in taken]:
            raise ModelError(f"{listed(unknown)} is no option of jaxmix.table, nor of the table of the fit {name}.")
    reports = {name: fit._reported(level, options) for name, fit in fits.items()}
    if ratios and not any(block.ratio for report in reports.values() for block in report.blocks):
        raise ModelError("No fit has coefficients that are the logarithms of ratios. Leave out ratios=True.")
    if show is None:
        show = ["interval", "p"] if ratios else ["se", "p"] if len(fits) > 1 else ["se", "interval", "p"]
    for column in (show := [show] if isinstance(show, str) else list(dict.fromkeys(show))):
        check_choice("column in show", column, COLUMNS)

    estimates = {name: dict(_estimates(report.blocks, ratios)) for name, report in reports.items()}
    rows = _ordered(estimates, terms)
    decimals = _decimals(rows, list(estimates.values()), style)
    columns, others = {}, dict[Row, None]()
    for name, report in reports.items():
        own = {row: _cells(found, decimals[row], style) for row, found in estimates[name].items() if row in decimals}
        plain = {(_VARIANCES, key): text for key, text in _components(report, components, style)}
        plain |= {(_FIT, key): text for key, text in _statistics(fits[name], report, criteria)}
        others |= dict.fromkeys(plain)
        headings = _headings(report.blocks, ratios, level)
        columns[name, headings["estimate"]] = {row: cells["estimate"] for row, cells in own.items()} | plain
        for column in show:
            if any(cells[column] for cells in own.values()):
                columns[name, headings[column]] = {row: cells[column] for row, cells in own.items()}
    sizes = {key for report in reports.values() for key in report.sizes}
    rows += sorted(others, key=lambda row: _rank(row, sizes))
    cells = [[column.get(row, "") for column in columns.values()] for row in rows]
    table = pd.DataFrame(cells, pd.MultiIndex.from_tuples(rows), pd.MultiIndex.from_tuples(list(columns)), object)
    described: dict[str, list[str]] = {}
    for name, report in reports.items():
        described.setdefault(_describe(fits[name], report), []).append(name)
    notes = [f"{', '.join(names)}: " * (len(described) > 1) + text for text, names in described.items()]
    notes += (
        _on_ratios(rows, {row for own in estimates.values() for row, found in own.items() if found["is_ratio"]})
        if ratios
        else []
    )
    return table, [*notes, *_cautions(fits, {row[1] for row in others}), *style.legend]


def _rank(row: Row, sizes: set[str]) -> int:
    """Random terms, residuals, sample sizes, likelihoods and criteria, in that order."""
    section, name = row
    if section == _VARIANCES:
        return int(name.startswith("Residual"))
    return 2 if name in sizes else 3 if name.endswith("likelihood") else 4


def _estimates(blocks: Sequence[Block], ratios: bool) -> Iterator[tuple[Row, dict[str, Any]]]:
    """The column's heading names the ratios of the first block, and the title of any other block names its own."""
    for block in blocks:
        is_ratio = bool(ratios and block.ratio)
        title = block.title + f", as {block.ratio}s" * (is_ratio and block is not blocks[0])
        table = block.as_ratios() if is_ratio else block.table
        for term, values in zip(table.index, table.to_dict("records"), strict=True):
            yield (title, term), values | {"is_ratio": is_ratio}


def _ordered(estimates: Mapping[str, Mapping[Row, Any]], terms: Sequence[str] | None) -> list[Row]:
    """The rows by section, each in its order of first appearance or in that of `terms`."""
    rows = list(dict.fromkeys(row for own in estimates.values() for row in own))
    titles = list(dict.fromkeys(title for title, _ in rows))
    if terms is None:
        return sorted(rows, key=lambda row: (titles.index(row[0]), row[1] != "Intercept"))
    for term in (terms := [terms] if isinstance(terms, str) else list(terms)):
        check_choice("term", term, dict.fromkeys(term for _, term in rows))
    return sorted((row for row in rows if row[1] in terms), key=lambda row: (titles.index(row[0]), terms.index(row[1])))


def _decimals(rows: list[Row], estimates: list[dict[Row, dict[str, Any]]], style: Style) -> dict[Row, int]:
    """A row's smallest error sets its decimals in every fit. A ratio near zero needs no more than two digits."""

    def size(found: dict[str, Any]) -> float:
        error = found["se"] if found["se"] > 0 else abs(found["estimate"]) / 10
        return max(error, abs(found["estimate"] - 1) / 100) if found["is_ratio"] else error

    sizes = (np.fmin.reduce([size(own[row]) for own in estimates if row in own]) for row in rows)
    return dict(zip(rows, style.decimals(sizes), strict=True))


def _cells(found: Mapping[str, Any], decimals: int, style: Style) -> dict[str, str]:
    write: Callable[[Any, int], str] = style.ratio if found["is_ratio"] else style.number
    p = found.get("p", np.nan)
    return {
        "estimate": write(found["estimate"], decimals) + style.marks(p),
        "se": write(found["se"], decimals),
        "interval": style.interval(found["lower"], found["upper"], decimals, found["is_ratio"]),
        "df": degrees(found.get("df", np.nan)),
        "statistic": style.number(found.get("statistic", np.nan), 2),
        "p": style.p(p),
    }


def _headings(blocks: Sequence[Block], ratios: bool, level: float) -> dict[str, str]:
    return {
        "estimate": ((ratios and blocks[0].ratio) or "estimate").capitalize(),
        "se": "SE",
        "interval": f"{100 * level:g}% CI",
        "df": "df",
        "statistic": "t" if any(block.has_df for block in blocks) else "z",
        "p": "p",
    }


def _components(report: Reported, kind: str | None, style: Style) -> Iterator[tuple[str, str]]:
    """The parameters that `confint` names, such as `sd[x|g]`, in words."""
    words = _WORDS | (_AS_VARIANCES if kind == "variance" else {})
    for name, value in report.components.items() if kind else ():
        head, _, inside = name.removesuffix("]").partition("[")
        value = value**2 if head in _AS_VARIANCES and kind == "variance" else value
        inside = (
            re.sub(r",(?! )", ", ", inside.replace("|", " | "))
            if head.endswith(("cor", "rho"))
            else inside.replace("|", " | ")
        )
        label = f"{words[head]}{': ' * bool(inside)}{inside}" if head in words else name
        decimals = style.decimals([1.0 if head.endswith(("cor", "rho")) else value / 10])[0]
        yield label, style.number(value, decimals) or "NA"


def _statistics(fit: Fit, report: Reported, criteria: Sequence[str] | None) -> Iterator[tuple[str, str]]:
    yield from ((name, f"{count:,}") for name, count in report.sizes.items())
    values = dict(report.criteria) if criteria is None else {}
    for name in [criteria] if isinstance(criteria, str) else criteria or ():
        values |= _criterion(fit, report, name)
    for name, value in values.items():
        if not np.isnan(value):
            yield name, Style().number(value, 3 if name.endswith(("R²", "ICC")) else 1)


def _criterion(fit: Any, report: Reported, name: str) -> dict[str, float]:
    """What a fit does not have stays blank."""
    check_choice("criterion", name, ["loglik", "AIC", "AICc", "BIC", "GIC", "cAIC", "QIC", "R2", "ICC"])
    if name == "loglik":
        return {key: value for key, value in report.criteria.items() if key.lower().endswith("log-likelihood")}
    if name in ("R2", "ICC") and callable(getattr(fit, "r2", None)):
        shares = fit.r2()
        if not fit.ngroups:
            return {"R²": shares["marginal"]} if name == "R2" else {}
        both = {"Marginal R²": shares["marginal"], "Conditional R²": shares["conditional"]}
        return both if name == "R2" else {"ICC": shares["icc_adjusted"]}
    if name in ("R2", "ICC", "QIC"):
        return {key: value for key, value in report.criteria.items() if key == name.replace("2", "²")}
    return {name: fit.criterion(name)} if np.isfinite(fit.loglik) else {}


def _describe(fit: Fit, report: Reported) -> str:
    """How the fit was made, from the head of its summary, and what its reader must know."""
    facts = [f"{key}: {value}." for key, value in report.summary.facts.items() if key not in _FACTS_IN_ROWS]
    sentences = [f"{report.summary.heading}.", *facts, *report.notes]
    sentences += ["The fit is singular: a parameter lies on its boundary."] * fit.singular
    sentences += ["The fit did not converge, so its estimates cannot be trusted."] * (not fit.converged)
    return " ".join(sentences)


def _on_ratios(rows: Sequence[Row], ratios: set[Row]) -> list[str]:
    """Say which rows under a heading of ratios are none."""
    titles = {_FIT, *(title for title, _ in ratios)}
    plain = dict.fromkeys(title for title, _ in rows if title not in titles)
    has_intercept = any(is_intercept(row[1]) for row in ratios.intersection(rows))
    sentences = [
        *[f"The rows under {listed(plain)} are not exponentiated."] * bool(plain),
        *["An exponentiated intercept is a baseline, not a ratio."] * has_intercept,
    ]
    return [" ".join(sentences)] * bool(sentences)


def _cautions(fits: Mapping[str, Fit], rows: set[str]) -> list[str]:
    """Where the criteria stand side by side but cannot be compared."""
    rated = [fit for fit in fits.values() if np.isfinite(fit.loglik)]
    if len(rated) < 2 or rows.isdisjoint(["Log-likelihood", "Restricted log-likelihood", "AIC", "AICc", "BIC", "GIC"]):
        return []
    try:
        for fit in rated[1:]:
            pair_data(rated[0], fit)
    except ModelError:
        return [
            "The fits differ in their rows, response or kind of likelihood, so their criteria cannot all be compared."
        ]
    fixed = {tuple(sorted(fit.coef.index)) if getattr(fit, "reml", False) else None for fit in rated}
    return ["Criteria from REML can be compared only among REML fits with the same fixed effects."] * (len(fixed) > 1)
