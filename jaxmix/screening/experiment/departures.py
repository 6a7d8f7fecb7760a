"""Sentences on how the runs that were made depart from a definitive screening design."""

import numpy as np

from jaxmix.errors import listed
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
    main, names = runs.columns[runs.terms.main], [factor.name for factor in runs.factors]
    unmatched = np.flatnonzero(mirror_sets(main)[1]).tolist()
    if not unmatched:
        return "some runs are in another block than their mirror image"
    if (main % 1).any():
        return "some are off their levels"
    at_fault = [
        name for j, name in enumerate(names) if len(names) > 1 and not mirror_sets(np.delete(main, j, 0))[1].any()
    ]
    if at_fault and 2 * len(unmatched) > main.shape[1]:
        return f"they pair up only without {listed(at_fault)}, which if it holds the blocks must be named with `block`"
    if len(unmatched) > _MOST_NAMED:
        return f"{len(unmatched)} of them have no mirror image of their own"
    suspect = f", so check the settings of {listed(at_fault)}" if at_fault else ""
    return f"there is no mirror image {'for each of' if unmatched[1:] else 'of'} " + (
        ", ".join(map(runs.name_of, unmatched)) + suspect
    )
