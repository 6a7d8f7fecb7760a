"""Sentences on how the runs that were made depart from a definitive screening design."""

import numpy as np

from jaxmix.errors import DataError, listed
from jaxmix.results.summary import format_value
from jaxmix.screening.experiment.factors import planned_ends
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.experiment.split import mirror_sets

_MOST_NAMED = 4
_ROUNDING = 1e-6


def off_level_notes(runs: Runs) -> list[str]:
    """Name the few settings that miss their planned level, since one may be a slip, or else their factors."""
    cells, scattered = [], []
    for index in np.flatnonzero((runs.coded % 1).any(axis=0)).tolist():
        factor, coded = runs.factors[index], runs.coded[:, index]
        if ends := planned_ends(coded):
            rows = np.flatnonzero(np.abs(coded[:, None] - np.linspace(*ends, 3)).min(axis=1) > _ROUNDING).tolist()
            scattered += [factor.name] if rows else []
            cells += [
                f"'{factor.name}' is {format_value(factor.setting(coded[row]), 10)} in {runs.name_of(row)}"
                for row in rows[: _MOST_NAMED + 1]
            ]
    if not cells:
        return []
    where = "; ".join(cells) if len(cells) <= _MOST_NAMED else f"those of {listed(scattered)}"
    return [f"Some settings are off their levels: {where}. The actual settings were used, coded by their range."]


def why_no_fold_over(runs: Runs) -> str:
    """Say which runs or factors keep the design from being split."""
    unmatched, at_fault = _unmatched(runs)
    if not unmatched:
        return "some runs are in another block than their mirror image"
    if (runs.coded % 1).any():
        return "some are off their levels"
    if len(unmatched) > _MOST_NAMED:
        return f"{len(unmatched)} of them have no mirror image of their own"
    named = ", ".join(map(runs.name_of, unmatched))
    suspect = f", so check the settings of {listed(at_fault)}" if at_fault else ""
    return f"there is no mirror image {'for each of' if unmatched[1:] else 'of'} {named}{suspect}"


def check_no_stray_factor(runs: Runs) -> None:
    """Refuse a column that was taken for a factor unasked, if it alone keeps most runs from their mirror images."""
    unmatched, at_fault = _unmatched(runs)
    at_fault = [
        factor.name
        for factor, coded in zip(runs.factors, runs.coded.T, strict=True)
        if factor.name in at_fault and not (coded % 1).any()
    ]
    if at_fault and len(unmatched) > max(len(runs.rows) / 2, _MOST_NAMED):
        raise DataError(
            f"The runs pair up without {listed(at_fault)}, so that may be no factor. If it holds the blocks, name it "
            "with `block`. Otherwise name the factors with `factors`."
        )


def _unmatched(runs: Runs) -> tuple[list[int], list[str]]:
    """The runs that outnumber their mirror images, and the factors without which none would."""
    main = runs.columns[runs.terms.main]
    others = [np.delete(main, j, 0) for j in range(len(main))] if len(main) > 2 else []
    at_fault = [
        factor.name for factor, rest in zip(runs.factors, others, strict=False) if not mirror_sets(rest)[1].any()
    ]
    return np.flatnonzero(mirror_sets(main)[1]).tolist(), at_fault
