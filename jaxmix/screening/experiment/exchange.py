"""Bayesian D-optimal runs in a new block, by coordinate exchange from many starts."""

from collections.abc import Sequence

import numpy as np

from jaxmix.numerics.arrays import Floats, Ints

_STARTS, _LEAST_STARTS, _COORDINATES_IN_ALL = 48, 2, 1 << 14
_MOST_PASSES = 12
_BETTER = 1 + 1e-7


def optimal_runs(
    information: Floats, factors_of: Ints, levels: Sequence[Floats], runs: int, rng: np.random.Generator
) -> Floats:
    """Return the coded runs, (runs, factors), that maximize det(information + F'F).

    Column j of F multiplies the two factors `factors_of[j]`, where −1 stands for a one. `levels` has each factor's.
    Of the runs that could take the place of one, the best has the largest variance f'(the rest)⁻¹f.
    """
    starts = int(np.clip(_COORDINATES_IN_ALL // (runs * len(levels)), _LEAST_STARTS, _STARTS))
    design = np.stack([rng.choice(own, (starts, runs)) for own in [*levels, np.ones(1)]], axis=-1)

    def terms_at(points: Floats) -> Floats:
        return points[..., factors_of[:, 0]] * points[..., factors_of[:, 1]]

    def informations() -> Floats:
        rows = terms_at(design)
        return information + rows.swapaxes(1, 2) @ rows

    for _ in range(_MOST_PASSES):
        before, covariance = design.copy(), np.linalg.inv(informations())
        for run in range(runs):
            covariance = _with_run(covariance, terms_at(design[:, run]), -1)
            for factor, own in enumerate(levels):
                trials = np.repeat(design[:, run, None], len(own) + 1, axis=1)
                trials[:, 1:, factor] = own
                rows = terms_at(trials)
                variance = ((rows @ covariance) * rows).sum(axis=2)
                variance[:, 0] *= _BETTER
                design[:, run] = trials[np.arange(starts), variance.argmax(axis=1)]
            covariance = _with_run(covariance, terms_at(design[:, run]), 1)
        if (design == before).all():
            break
    return design[np.linalg.slogdet(informations())[1].round(8).argmax(), :, :-1]


def _with_run(covariance: Floats, row: Floats, sign: int) -> Floats:
    """(M + sign · ff')⁻¹ from M⁻¹."""
    along = covariance @ row[:, :, None]
    return covariance - sign * along * along.swapaxes(1, 2) / (1 + sign * row[:, None] @ along)
