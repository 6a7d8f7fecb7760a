"""Many datasets of one design, for power and coverage studies."""

import zlib
from collections.abc import Mapping
from functools import cache
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxmix.inference.wald import Wald
from jaxmix.mediation.design.checks import least_groups, least_rows
from jaxmix.mediation.design.estimands import Comparison
from jaxmix.mediation.equations.estimate import Status, is_singular
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.dispatch import Method, fit_equations, infer, pose
from jaxmix.mediation.methods.draws import bartlett_polynomials
from jaxmix.mediation.methods.intervals import GRID, percentile_curve, read_tests
from jaxmix.mediation.methods.resampling import Weigher, bootstrap_weights
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.batching import chunk_size, map_chunks, take_chunk
from jaxmix.numerics.streams import stream_key
from jaxmix.results.batch import BatchFit, Failure

_DATASETS_A_TASK = 4
_MOST_KEPT_WEIGHTS = 1 << 24
_FAILURES = np.array([Failure[status.name] if status else Failure.NONE for status in Status])


class MediationBatch(BatchFit):
    """A batch whose `coef` and `se` are those of the effects, and whose tests are the method's own."""

    def __init__(self, estimands: Comparison, *arrays: Floats, curve: Floats | None, draws: int, **rest: Any) -> None:
        super().__init__(estimands.names, *arrays, **rest)
        self.notes = (estimands.note,)
        self._curve, self._draws = curve, draws

    def put(self, which: Ints, refit: Self, estimable: Bools | None = None) -> None:
        super().put(which, refit, estimable)
        if refit._curve is not None:
            self._place("_curve", which, self._by_name(refit, refit._curve))

    def tests(self, level: float = 0.95) -> Wald:
        """The method's interval of every effect, and the p-value at whose level that interval reaches zero."""
        return read_tests(self.coef, self.se, self._curve, self._draws, level)


def fit_batch(
    estimands: Comparison,
    method: Method,
    responses: Floats,
    covariates: Mapping[str, NDArray[Any]],
    observed: Bools | None,
) -> MediationBatch:
    """Fit responses of shape (datasets, rows, responses). `covariates` are encoded as in `Design.values`."""
    design, total = estimands.design, len(responses)
    system, rows = design.system, responses.shape[1]
    nobs = np.full(total, rows) if observed is None else observed.sum(axis=1)
    varying = {**covariates, **{name: responses[..., own] for own, name in enumerate(design.roles.responses)}}
    flaw = np.zeros(total, int)
    for name, values in varying.items():
        absent = False if observed is None else ~observed
        if name in design.roles.responses and system.families[design.roles.responses.index(name)] != "gaussian":
            flaw[~((values == 0) | (values == 1) | absent).all(axis=1)] = Failure.IMPOSSIBLE_VALUE
        else:
            flaw[~(np.isfinite(values) | absent).all(axis=1)] = Failure.NOT_FINITE
    flaw[nobs < least_rows(design)] = Failure.TOO_FEW_ROWS
    if design.groups is not None and observed is not None:
        groups = np.array([len(np.unique(design.groups.codes[present])) for present in observed])
        flaw[(groups < least_groups(design)) | (nobs <= 2 * groups)] = Failure.TOO_FEW_ROWS

    shared = observed is None and rows * method.draws <= _MOST_KEPT_WEIGHTS
    resamples = cache(bootstrap_weights(rows, method.seed)) if shared else None

    def variables_of(take: Any) -> tuple[Floats, Floats | None]:
        used = None if observed is None else take(observed)
        own = {name: take(v) if used is None else np.where(used, take(v), 0) for name, v in varying.items()}
        weights = None if used is None else used.astype(float)
        return design.matrix({**design.values, **own}, weights), weights

    @np.errstate(all="ignore")
    def together(chunk: slice) -> tuple[Any, ...]:
        variables, weights = variables_of(lambda array: take_chunk(array, chunk, size))
        streams = []
        if count:
            chi = bartlett_polynomials(system, take_chunk(nobs, chunk, size)) if method.name == "bayes" else None
            streams = [stream_key(method.seed) ^ _checksums(variables), chi]
        problem, _ = pose(estimands, variables, weights)
        coef, se, loglik, status, draws = kernels.fit_many(system, count, problem.sample, problem.scenarios, *streams)
        # XLA sorts many times more slowly than NumPy.
        curve = percentile_curve(np.asarray(draws).reshape(-1, count).T).reshape(size, -1, len(GRID)) if count else None
        return (
            coef,
            se,
            problem.in_units(np.asarray(loglik)),
            _FAILURES[np.asarray(status)],
            np.zeros(size, bool),
            curve,
        )

    def one_by_one(chunk: slice) -> tuple[Any, ...]:
        results = []
        for index in range(chunk.start, chunk.stop):
            with np.errstate(all="ignore"):
                variables, weights = variables_of(itemgetter(index))
            results.append(_fit_one(estimands, method, variables, weights, flaw[index], resamples))
        return tuple(np.array(part) for part in zip(*results, strict=True))

    chains = method.name == "bayes" and bool(system.binary or system.random or method.priors)
    iterates, count = chains or method.name == "bootstrap", 0 if method.name == "sobel" else method.draws
    each = 2 * rows * system.width + len(system.column_of) ** 2
    each += count * (len(estimands.names) + (rows if system.binary and system.covariates else 1))
    size = _DATASETS_A_TASK if iterates else chunk_size(total, 8 * each)
    coef, se, loglik, failure, singular, curve = map_chunks(one_by_one if iterates else together, total, size)
    failure = np.where(flaw, flaw, failure)
    failure[(failure == Failure.NONE) & ~np.isfinite(se).all(axis=1)] = Failure.NOT_FINITE
    for values in [coef, se, loglik, *([] if curve is None else [curve])]:
        values[(failure != Failure.NONE) & (failure != Failure.POOR_DRAWS)] = np.nan
    facts = {"loglik": loglik, "npar": system.npar, "nobs": nobs, "failure": failure, "singular": singular}
    return MediationBatch(estimands, coef, se, curve=curve, draws=method.draws, converged=failure == 0, **facts)


def _checksums(variables: Floats) -> NDArray[np.uint32]:
    """Name each dataset's stream by its own bytes, so that it is independent of the others and of a study's chunks.

    Shared random numbers would give every dataset the same Monte Carlo error, which no study averages away.
    """
    return np.array([[zlib.crc32(one.data), 0] for one in variables], np.uint32)


def _fit_one(
    estimands: Comparison,
    method: Method,
    variables: Floats,
    weights: Floats | None,
    flaw: int,
    resamples: Weigher | None,
) -> tuple[Floats, Floats, float, int, bool, Floats]:
    system, count = estimands.design.system, len(estimands.names)
    blank = np.full((count, len(GRID)), np.nan)
    if flaw:
        return blank[:, 0], blank[:, 0], np.nan, flaw, False, blank
    if weights is not None and not system.random:
        variables, weights = np.ascontiguousarray(variables[:, weights > 0]), None
    seed = method.seed
    if method.name != "bootstrap":
        seed = [*np.atleast_1d(seed).tolist(), _checksums(variables[None])[0, 0]]
    with np.errstate(all="ignore"):
        problem, columns = pose(estimands, variables, weights)
    fitted = fit_equations(problem)
    if fitted.status != Status.CONVERGED:
        return blank[:, 0], blank[:, 0], np.nan, _FAILURES[fitted.status], False, blank
    result = infer(method, problem, columns, fitted, seed, resamples)
    curve = blank if result.curve is None else result.curve
    se, loglik = np.sqrt(np.diagonal(result.vcov)), problem.in_units(fitted.loglik)
    return (
        result.estimate,
        se,
        loglik,
        0 if result.trusted else Failure.POOR_DRAWS,
        is_singular(fitted.parameters),
        curve,
    )
