"""Many datasets of one design, for power and coverage studies."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.inference.wald import Wald
from jaxmix.mediation.design.checks import least_rows
from jaxmix.mediation.design.estimands import Estimands, MultilevelEstimands
from jaxmix.mediation.equations.estimate import Status, is_singular
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.dispatch import Method, exact_posterior, fit_equations, infer, pose
from jaxmix.mediation.methods.intervals import GRID, read_tests
from jaxmix.mediation.methods.resampling import Weigher, bootstrap_weights
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.batching import chunk_size, map_chunks, take_chunk
from jaxmix.results.batch import BatchFit

_DATASETS_A_TASK = 4
_MOST_KEPT_WEIGHTS = 1 << 24


class MediationBatch(BatchFit):
    """A batch whose `coef` and `se` are those of the effects, and whose tests are the method's own."""

    def __init__(self, names: Sequence[str], *arrays: Floats, curve: Floats | None, draws: int, **rest: Any) -> None:
        super().__init__(names, *arrays, **rest)
        self._curve, self._draws = curve, draws

    def tests(self, level: float = 0.95) -> Wald:
        """The method's interval of every effect, and the p-value at whose level that interval reaches zero."""
        return read_tests(self.coef, self.se, self._curve, self._draws, level)


def fit_batch(
    estimands: Estimands | MultilevelEstimands,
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
    usable = nobs >= least_rows(design)
    for name, family in zip(design.roles.responses, system.families, strict=True):
        if family != "gaussian":
            usable &= ((varying[name] == 0) | (varying[name] == 1) | (False if observed is None else ~observed)).all(1)

    shared = observed is None and rows * method.draws <= _MOST_KEPT_WEIGHTS
    resamples = cache(bootstrap_weights(rows, method.seed)) if shared else None

    def variables_of(take: Any) -> tuple[Floats, Floats | None]:
        used = None if observed is None else take(observed)
        own = {name: take(v) if used is None else np.where(used, take(v), 0) for name, v in varying.items()}
        weights = None if used is None else used.astype(float)
        with np.errstate(all="ignore"):
            return design.matrix({**design.values, **own}, weights), weights

    def sobel(chunk: slice) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            problem, _ = pose(estimands, *variables_of(lambda array: take_chunk(array, chunk, size)))
            coef, se, loglik, status = kernels.sobel_many(system, problem.sample, problem.scenarios)
            converged = np.asarray(status) == Status.CONVERGED
            return coef, se, problem.in_units(np.asarray(loglik)), converged, np.zeros_like(converged), None

    def one_by_one(chunk: slice) -> tuple[Any, ...]:
        results = [
            _fit_one(
                estimands, method, *variables_of(lambda array, index=index: array[index]), usable[index], resamples
            )
            for index in range(chunk.start, chunk.stop)
        ]
        return tuple(np.array(part) for part in zip(*results, strict=True))

    size = chunk_size(total, 16 * rows * system.width) if method.name == "sobel" else _DATASETS_A_TASK
    work = sobel if method.name == "sobel" else one_by_one
    coef, se, loglik, converged, singular, curve = map_chunks(work, total, size)
    if method.name == "sobel":
        converged &= usable & np.isfinite(se).all(axis=1)
        coef[~converged] = se[~converged] = loglik[~converged] = np.nan
    facts = {"loglik": loglik, "npar": system.npar, "nobs": nobs, "converged": converged, "singular": singular}
    return MediationBatch(estimands.names, coef, se, curve=curve, draws=method.draws, **facts)


def _fit_one(
    estimands: Estimands | MultilevelEstimands,
    method: Method,
    variables: Floats,
    weights: Floats | None,
    usable: bool,
    resamples: Weigher | None,
) -> tuple[Floats, Floats, float, bool, bool, Floats]:
    system, count = estimands.design.system, len(estimands.names)
    blank = np.full((count, len(GRID)), np.nan)
    failed = (blank[:, 0], blank[:, 0], np.nan, False, False, blank)
    if not usable:
        return failed
    if weights is not None and not system.random:
        variables, weights = np.ascontiguousarray(variables[:, weights > 0]), None
    # Shared random numbers would give every dataset the same Monte Carlo error, which no study averages away.
    # A stream named by the dataset's own bytes is independent of the others and of how a study is split up.
    seed = method.seed
    if method.name != "bootstrap":
        seed = [*np.atleast_1d(seed).tolist(), zlib.crc32(variables)]  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        problem, columns = pose(estimands, variables, weights)
    fitted = fit_equations(problem)
    if fitted.status != Status.CONVERGED:
        return failed
    if method.name == "bayes" and not (system.binary or system.random or method.priors):
        result = exact_posterior(problem, fitted, seed, method.draws)
    else:
        result = infer(method, problem, columns, fitted, seed, resamples)
    curve = blank if result.curve is None else result.curve
    se, loglik = np.sqrt(np.diagonal(result.vcov)), problem.in_units(fitted.loglik)
    return result.estimate, se, loglik, result.trusted, is_singular(fitted.parameters), curve
