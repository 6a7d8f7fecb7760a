"""Contrasts of marginal means, within each level of `by`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmix.errors import ModelError, check_choice, listed, suggestion
from jaxmix.inference import comparisons, simultaneous
from jaxmix.inference.adjustments import adjusted
from jaxmix.inference.alternatives import Alternative
from jaxmix.inference.comparisons import Comparisons, level_name
from jaxmix.inference.means import Linearized, Means
from jaxmix.numerics.arrays import Floats, Ints

_CONTRASTS_AT_ONCE = 2048
_DEFAULT_ADJUSTMENTS = {"pairs": "tukey", "dunnett": "mvt", "consecutive": "mvt"}
_SINGLE_MEAN = "There is a single mean to compare. Give two or more values in at=."


def contrast_table(
    means: Means, method: Any, ref: Any, scale: str, adjust: str | None, claim: tuple[Any, Any, Any], level: float
) -> pd.DataFrame:
    """See `MarginalMeans.contrast`. `claim` has the arguments of `Alternative.read`."""
    means, ratio = means.on_scale(scale)
    alternative, (kind, methods) = Alternative.read(*claim, ratios=bool(ratio)), _read_method(method)
    if kind == "interaction" and means.cells.nlevels - means.by < max(len(methods), 2):
        means = means._replace(by=means.cells.nlevels - max(len(methods), 2))
        if means.by < 0:
            raise ModelError("An interaction needs the means of each of its factors, as from emmeans('arm:visit').")
    if adjust is None:
        adjust = _DEFAULT_ADJUSTMENTS.get(kind, "none")
        adjust = adjust if adjust == "none" or alternative.tails == 2 else "mvt"
        adjust = "holm" if adjust == "mvt" and alternative.kind == "equivalence" else adjust
    adjust = simultaneous.read_method(adjust, alternative, kind == "pairs")
    families = _comparisons(means, kind, methods or method, ref, "/" if ratio else "-")
    tables = [family_table(means, cells, own.weights, alternative, adjust, level) for cells, own in families]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    if ratio:
        with np.errstate(over="ignore"):
            columns |= {name: np.exp(columns[name]) for name in ("estimate", "lower", "upper")}
        columns["se"] *= columns["estimate"]
    columns = {"contrast": np.array([label for _, own in families for label in own.labels], object)} | columns
    first = np.repeat([cells[0] for cells, _ in families], [len(own.labels) for _, own in families])
    table = pd.DataFrame(_by_columns(means, first, columns) | columns)
    within = f", within each {' and '.join(map(str, means.cells.names[: means.by]))}" * bool(means.by)
    table.attrs |= {"level": alternative.coverage(level), "ratio": ratio}
    table.attrs["notes"] = [
        *[f"The estimates are {ratio}s, tested on the log scale."] * bool(ratio),
        *["The estimates are differences on the response scale."] * (scale in ("difference", "response")),
        *["The polynomials take the levels as equally spaced."] * ("poly" in [kind, *methods]),
        *alternative.sentence(bool(ratio)),
        simultaneous.sentence(adjust, alternative, level, within),
        *["A blank contrast needs a combination of levels that the data do not have."]
        * bool(table["estimate"].isna().any()),
        *["The model fixes a contrast whose standard error is zero, so it has no test."]
        * bool((table["se"] == 0).any()),
    ]
    return table


def family_table(
    means: Means, cells: Ints, weights: sparse.csr_array, claim: Alternative, adjust: str, level: float
) -> dict[str, Floats]:
    """Estimate and test the contrasts with these weights on the `cells` of one family."""
    own, uncertainty = Linearized(*(part[cells] for part in means.linear)), means.uncertainty
    chunks = (weights[first : first + _CONTRASTS_AT_ONCE] for first in range(0, weights.shape[0], _CONTRASTS_AT_ONCE))
    estimate, se, df = np.hstack([own.combined(chunk).errors(uncertainty) for chunk in chunks])
    compared = len(np.unique(weights[np.flatnonzero(~np.isnan(estimate))].indices))

    def vcov(rows: Ints) -> Floats:
        return own.combined(weights[rows]).vcov(uncertainty)

    return simultaneous.family_tests(estimate, se, df, vcov, claim, adjust, level, compared)


def pair_table(means: Means, level: float) -> pd.DataFrame:
    """Each earlier mean `a` minus each later one `b`, by itself and by Tukey's and Holm's methods."""
    comparisons.check_count(pair_count(means))
    tables, places, claim = [], [], Alternative()
    for cells in (cells for cells in means.families if len(cells) > 1):
        pairs = np.triu_indices(len(cells), 1)
        found = family_table(
            means, cells, comparisons.differences(pairs[0], pairs[1], len(cells)), claim, "tukey", level
        )
        alone = claim.test(found["estimate"], found["se"], found["df"], level)._asdict()
        together = {"p_tukey": found["p_adjusted"], "p_holm": adjusted(found["p"], "holm")}
        together |= {f"{end}_tukey": found[end] for end in ("lower", "upper")}
        tables.append({name: found[name] for name in ("estimate", "se", "df")} | alone | together)
        places.append(cells[np.array(pairs)])
    if not tables:
        raise ModelError(_SINGLE_MEAN)
    (first, second), names = np.hstack(places), means.cells.droplevel(list(range(means.by)))
    labels = pd.Index([":".join(map(str, own)) for own in names]) if names.nlevels > 1 else names.get_level_values(0)
    columns = {"a": labels[first], "b": labels[second]}
    columns |= {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    table = pd.DataFrame(_by_columns(means, first, columns) | columns)
    return table.drop(columns="df") if means.uncertainty.is_asymptotic else table


def pair_count(means: Means) -> int:
    return sum(len(cells) * (len(cells) - 1) // 2 for cells in means.families)


def _by_columns(means: Means, cells: Ints, taken: Mapping[str, Any]) -> dict[Any, Any]:
    names = means.cells.names[: means.by]
    return {f"by_{name}" if name in taken else name: means.cells.get_level_values(name)[cells] for name in names}


def _read_method(method: Any) -> tuple[str, list[str]]:
    """The kind of contrasts and, for an interaction that lists them, the method of each factor."""
    if isinstance(method, str):
        return comparisons.method_name(method), []
    if isinstance(method, list | tuple) and method and all(isinstance(entry, str) for entry in method):
        methods = list(map(comparisons.method_name, method))
        for name in methods:
            check_choice("contrast", name, comparisons.METHODS)
        return ("interaction", methods) if len(methods) > 1 else (methods[0], [])
    return "custom", []


def _comparisons(means: Means, kind: str, method: Any, ref: Any, sign: str) -> list[tuple[Ints, Comparisons]]:
    """Each family that has any contrasts, with those."""
    if ref is not None and kind not in ("pairs", "dunnett", "interaction"):
        raise ModelError(f"ref= names the control of 'dunnett', 'pairs' or 'interaction', and not of {kind} contrasts.")
    cells, found = means.cells.droplevel(list(range(means.by))), []
    names = [level_name(cell) for cell in cells]
    control = None if ref is None or kind == "interaction" else _level(ref, names)
    comparisons.check_count(pair_count(means) * (kind == "pairs"))
    for family in means.families:
        own = [names[cell] for cell in family]
        if kind == "custom":
            found.append((family, comparisons.custom(own, method)))
        elif kind == "interaction":
            refs = _controls(cells, ref)
            methods = method if isinstance(method, list) else ["dunnett" if n in refs else "pairs" for n in cells.names]
            if len(methods) != cells.nlevels:
                raise ModelError(f"Give one method for each of {listed(cells.names)}, not {len(methods)}.")
            found.append((family, comparisons.interaction(cells[family], methods, refs, sign)))
        elif control is None or control in own or kind == "pairs":
            found.append((family, comparisons.among(own, kind, control, sign)))
    if not (found := [(family, own) for family, own in found if own.labels]):
        raise ModelError(_SINGLE_MEAN)
    return found


def _level(ref: Any, names: Sequence[str]) -> str:
    if (name := level_name(ref)) not in names:
        raise ModelError(f"ref={ref!r} is none of the levels that are compared. {suggestion(name, names)}")
    return name


def _controls(cells: pd.MultiIndex, ref: Any) -> dict[Any, str]:
    """The control of each factor that has one, from a dict by factor or from a level that only one factor has."""
    levels = {name: [level_name(level) for level in cells.unique(name)] for name in cells.names}
    if ref is not None and not isinstance(ref, Mapping):
        _level(ref, [level for own in levels.values() for level in own])
        if len(ref := {name: ref for name, own in levels.items() if level_name(ref) in own}) > 1:
            raise ModelError(f"{listed(ref)} all have that level, so give ref= as a dict from factor to level.")
    for name in ref or ():
        check_choice("factor in ref=", name, levels)
    return {name: _level(level, levels[name]) for name, level in (ref or {}).items()}
