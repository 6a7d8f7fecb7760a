"""Finding outliers where a chosen model cannot hide them.

Selection bends a model towards an outlier, so its residuals show little. Here every run's indicator competes with the
terms in one search, and a run's probability is the share of the odds held by the models that set it apart.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import blas_for
from jaxmix.screening.beam import WIDTH, most_probable, search_depth, within_blocks
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.selection.responses import Response

NAMED_FROM, DOUBTED_FROM = 1 / 3, 0.15
# The prior odds that an experiment has an outlier, with 0, 1 and more spare pairs of runs. They are set by simulation
# so that a sound experiment is doubted less than one time in ten: with few runs, chance mimics an outlier more easily.
_ODDS = (0.01, 0.02, 0.03)
_MIRRORED_COST = 60.0
_WIDER, _CONVINCING_ODDS, _FEW_RUNS = 8 * WIDTH, 500.0, 32


class Outliers(NamedTuple):
    """Each run's `probability` of being an outlier and, for those that are named, its `excess` over the prediction."""

    probability: Floats
    excess: Floats


def find_outliers(runs: Runs, response: Response) -> Outliers:
    terms, count = runs.terms, len(response.y)
    df, factors = count - terms.forced, len(runs.factors)
    odds = np.interp(df / 2 - factors, np.arange(len(_ODDS)), _ODDS) / count
    # Two outliers in mirrored runs mimic many main effects of one size, which are far more common.
    settings = runs.coded.round()
    mirrored = (settings @ settings.T == -(settings**2).sum(axis=1)) & settings.any(axis=1)
    costs = -2 * np.log(odds) * np.eye(count) + _MIRRORED_COST * (mirrored & mirrored.T)
    rows = np.vstack([runs.columns[terms.forced :], np.eye(count)])
    candidates, y = (within_blocks(own, runs.columns[: terms.forced]) for own in (rows, response.y))
    depth, excess = search_depth(df, factors + 1), np.full(count, np.nan)
    with blas_for(WIDTH * candidates.size):
        search = partial(most_probable, y=y, df=df, floor=response.floor, incidence=terms.incidence, depth=depth)
        evidence, width = search(candidates, outlier_costs=costs), WIDTH
        is_unclear = evidence.score > -2 * np.log(_CONVINCING_ODDS) and evidence.share[-count:].max() < NAMED_FROM
        if is_unclear and count <= _FEW_RUNS:
            # In few runs, an outlier and the terms that it hides may fit only together, and so drop out of the beam.
            evidence, width = search(candidates, outlier_costs=costs, width=_WIDER), _WIDER
        share = evidence.share[-count:]
        sound = 0.0
        if share.max() >= NAMED_FROM:
            # The indicators may have crowded the best models without any out of the beam.
            sound = search(candidates[:-count], width=width).log_odds
    others = np.maximum(1 - share, np.exp(min(sound - evidence.log_odds, 700)))
    probability = np.minimum(share / (share + others), 1.0)
    if (named := probability >= NAMED_FROM).any():
        model = np.concatenate([evidence.best[:-count], named])
        excess[named] = np.linalg.lstsq(candidates[model].T, y)[0][-named.sum() :] * response.scale
    return Outliers(probability, excess)
