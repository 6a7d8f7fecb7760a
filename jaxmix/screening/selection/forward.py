"""Forward selection of a batch, from the intercept or as the second of two stages."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.results.criteria import PENALTIES
from jaxmix.screening.estimate import forward
from jaxmix.screening.experiment.terms import PARENTS_NEEDED, Terms
from jaxmix.screening.selection.critical import critical_f
from jaxmix.screening.selection.datasets import Chosen, Dataset, Datasets
from jaxmix.screening.selection.options import Options

_ALWAYS, _NEVER = -1, 3


def select_forward(data: Datasets, terms: Terms, options: Options, active: Bools | None = None) -> Chosen:
    """With `active`, (datasets, factors), those main effects enter first and the others never."""
    runs = data.y.shape[1]
    most = len(terms) if options.max_terms is None else min(options.max_terms, len(terms))
    room = min(runs - 1, len(terms), most + (terms.forced if active is None else terms.second.start))
    counts = np.array([runs]) if data.observed is None else np.maximum(np.arange(runs, -1, -1), 1)
    shared = {
        "penalties": _penalties(counts[:, None], np.arange(1, room + 1), options),
        "parents": np.vstack([np.zeros((terms.second.start, 2), int), terms.parents + terms.main.start]),
        "needed": np.where(np.arange(len(terms)) < terms.second.start, 0, PARENTS_NEEDED[options.heredity]),
        "most": most,
    }
    floats, single = runs * room + 4 * len(terms), data.whole == 1
    selected, order = data.run(
        _forward, shared, {"active": active}, floats, needs_jax=True, forced=terms.forced, keep_order=single
    )
    return Chosen(selected, np.ones(len(selected), bool), order[0][order[0] >= 0] if single else None)


def _penalties(runs: Any, sizes: Any, options: Options) -> tuple[Floats, Floats | None]:
    """The penalty that ends the path and the one, if any, that chooses along it, by number of runs and size.

    A term's F passes f on d degrees of freedom just where n log RSS falls by more than n log(1 + f / d).
    """
    criterion = None
    if options.criterion is not None:
        criterion = np.where(sizes < runs, PENALTIES[options.criterion](sizes + 1, runs), np.inf)
        if options.p_enter is None:
            return criterion, None
    df = np.maximum(runs - sizes, 1)
    steps = runs * np.log1p(critical_f(1, int(runs.max()), options.p_enter)[1, df] / df)
    return np.where(sizes < runs, np.cumsum(steps, axis=1), np.inf), criterion


def _forward(
    one: Dataset,
    penalties: Any,
    parents: Array,
    needed: Array,
    most: Array,
    active: Array | None,
    forced: int,
    keep_order: bool,
) -> tuple[Array, Array | None]:
    response = one.response
    penalty, choice = jax.tree.map(lambda table: table[len(one.y) - response.runs], penalties)
    slots = np.arange(len(penalty))
    if active is not None:
        needed = needed.at[forced : forced + len(active)].set(jnp.where(active, _ALWAYS, _NEVER))
        penalty = jnp.where(slots < forced + active.sum() + most, penalty, jnp.inf)
    found = forward(one.columns(), response.y, response.floor, penalty, parents, needed, forced, choice)
    chosen = jnp.where(slots < found.size, found.order, -1)
    return (chosen[:, None] == np.arange(len(needed))).any(axis=0), found.order if keep_order else None
