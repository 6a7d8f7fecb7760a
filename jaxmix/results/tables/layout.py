"""`jaxmix.table`: what it takes, and the labels of its rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.numerics.precision import in_float64
from jaxmix.results.fit import Fit
from jaxmix.results.tables.fits import side_by_side
from jaxmix.results.tables.formats import Table
from jaxmix.results.tables.frames import written
from jaxmix.results.tables.numbers import Style

_NAME = re.compile(r"[^:|,=/\s](?:[^:|,=/]*[^:|,=/\s])?")
_LEVEL = re.compile(r"(.+?)\[(?:T\.)?(.+)\]")


@in_float64
def table(
    results: Any,
    *others: Fit,
    names: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    title: str | None = None,
    notes: str | Sequence[str] | None = None,
    digits: int | None = None,
    stars: bool = False,
    leading_zero: bool = True,
    show: Sequence[str] | None = None,
    **options: Any,
) -> Table:
    """A table for a paper, which prints and gives LaTeX, Markdown, HTML and Word.

    `results` is a fit, a list of fits or a dict of them by name, a study, or any DataFrame of results, such as means
    and contrasts. `labels` renames rows, `notes` replaces the notes below them, and `show` chooses the columns beside
    the estimates. Fits also take `ratios`, `terms`, `components`, `criteria`, `level` and the options of their `table`.
    """
    style = Style(None if digits is None else whole_number("digits", digits), bool(stars), bool(leading_zero))
    results = [results, *others] if others else results
    if isinstance(results, list | tuple) and len(results) == 1 and not isinstance(results[0], Fit):
        results = results[0]
    if hasattr(results, "_for_table"):
        results = results._for_table()
    if isinstance(results, pd.DataFrame | pd.Series):
        if given := [*options, *["names"] * (names is not None)]:
            raise ModelError(f"{listed(given)} is for fits. Give a level or a scale to the call that made this table.")
        cells, own = written(results.to_frame() if isinstance(results, pd.Series) else results, style, show)
    else:
        fits = _named(results, names)
        cells, own = side_by_side(fits, style, show=show, **options)
        if len(fits) == 1 and names is None and not isinstance(results, Mapping):
            cells = cells.droplevel(0, axis=1)
        elif cells.shape[1] == len(fits):
            cells.columns = [name + f": {heading}" * (heading != "Estimate") for name, heading in cells.columns]
    own = own if notes is None else [notes] if isinstance(notes, str) else list(notes)
    return Table(cells.set_axis(_relabelled(cells.index, labels or {})), title, own)


def _named(results: Any, names: Sequence[str] | None) -> dict[str, Fit]:
    """Without names, the fits are numbered, and named by their responses where those differ."""
    if isinstance(results, Mapping):
        names, results = list(results) if names is None else names, list(results.values())
    fits = list(results) if isinstance(results, list | tuple) else [results]
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        found = next((type(fit).__name__ for fit in fits if not isinstance(fit, Fit)), "an empty list")
        raise ModelError(f"jaxmix.table takes fits, or else one study or DataFrame of results, but not {found}.")
    if names is None:
        responses = [fit._response_name for fit in fits]
        names = [f"({number})" + f" {name}" * (len(set(responses)) > 1) for number, name in enumerate(responses, 1)]
    names = [names] if isinstance(names, str) else [" ".join(str(name).split()) for name in names]
    if len(names) != len(fits) or len(set(names)) < len(names):
        raise ModelError(f"Give each of the {len(fits)} fits a name of its own, not {listed(names)}.")
    return dict(zip(names, fits, strict=True))


def _relabelled(index: pd.Index, labels: Mapping[str, str]) -> pd.Index:
    """A key is a whole label, or a part of one: `arm[T.b]:time` has `arm[T.b]`, `arm`, `b` and `time`."""
    if not isinstance(labels, Mapping):
        raise ModelError(f"labels must be a dict from a row's name to its label, not {type(labels).__name__}.")
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    labels = {str(name): str(label) for name, label in labels.items()}
    texts = [*(text for level in levels for text in level), *filter(None, index.names)]
    parts = [part for text in texts for part in _NAME.findall(text)]
    coded = {part: found.groups() for part in parts if (found := _LEVEL.fullmatch(part))}
    known = dict.fromkeys([*texts, *parts, *(name for pair in coded.values() for name in pair)])
    for name in labels:
        check_choice("row in labels", name, known)

    for part, pair in coded.items():
        if not labels.keys().isdisjoint(pair):
            labels.setdefault(part, "{} ({})".format(*(labels.get(name, name) for name in pair)))

    def label(text: str) -> str:
        return labels[text] if text in labels else _NAME.sub(lambda part: labels.get(part[0], part[0]), text)

    arrays, names = [level.map(label) for level in levels], [name and label(name) for name in index.names]
    return pd.MultiIndex.from_arrays(arrays, names=names) if len(arrays) > 1 else arrays[0].rename(names[0])
