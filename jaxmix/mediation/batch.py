"""Many datasets of one design, for power and coverage studies."""

from functools import cache
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmix.data.columns import compact
from jaxmix.inference.wald import Wald
from jaxmix.mediation.design import checks
from jaxmix.mediation.design.comparison import Comparison
from jaxmix.mediation.design.estimands import Estimands
from jaxmix.mediation.design.groups import Groups, Layout
from jaxmix.mediation.design.simulation import Template
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.estimate import is_singular
from jaxmix.mediation.equations.records import Status
from jaxmix.mediation.methods import pipeline
from jaxmix.mediation.methods.averages import with_error_of_centring
from jaxmix.mediation.methods.dispatch import MOST_FAILED_SHARE, closed_form, infer
from jaxmix.mediation.methods.draws import bartlett_polynomials
from jaxmix.mediation.methods.intervals import GRID, bca_curve, percentile_curve, read_tests
from jaxmix.mediation.methods.omnibus import Omnibus, compiled_statistics
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import fit_equations, pose, residual_df
from jaxmix.mediation.methods.resampling import Weigher, bootstrap_weights, jackknife_weights
from jaxmix.numerics.arrays import Bools, Floats, Ints, pad
from jaxmix.numerics.batching import chunk_size, map_chunks, on_accelerator
from jaxmix.numerics.stages import Placed
from jaxmix.numerics.streams import stream_key
from jaxmix.results.batch import BatchFit, Failure
from jaxmix.results.datasets import Datasets, Source

_DATASETS_A_TASK = 4
_MOST_KEPT_WEIGHTS = 1 << 24
_MOST_RESAMPLED_VALUES = 1 << 22
_FEWEST_REDUCED_ON_DEVICE = 1024
_VALUES_A_TILE = 1 << 15


class MediationBatch(BatchFit):
    """A batch whose `coef` and `se` are those of the effects, and whose tests are the method's own."""

    def __init__(self, estimands: Comparison, *arrays: Floats, curve: Floats | None, draws: int, **rest: Any) -> None:
        super().__init__(estimands.names, *arrays, **rest)
        self.notes = (estimands.note,)
        self._curve, self._draws = curve, draws

    def put(self, which: Ints, refit: Self, estimable: Bools | None = None) -> None:
        super().put(which, refit, estimable)
        self._place_by_key("joint_tests", which, refit.joint_tests)
        for name in ("_curve", "_df"):
            if getattr(refit, name) is not None:
                self._place(name, which, self._by_name(refit, getattr(refit, name)))

    def tests(self, level: float = 0.95) -> Wald:
        """The method's interval of every effect, and the p-value at whose level that interval reaches zero."""
        return read_tests(self.coef, self.se, self._curve, self._draws, level, self.df)


class _Results(NamedTuple):
    """By dataset. `rows` counts what the equations were fitted to."""

    coef: Any
    se: Any
    loglik: Any
    failure: Any
    singular: Any
    rows: Any
    curve: Any
    statistics: Any


def omnibus_of(estimands: Comparison) -> Omnibus | None:
    """The tests that a batch adds where the exposure has more than two levels."""
    several = len(estimands.design.columns.exposure) > 1
    return Omnibus(estimands) if several and isinstance(estimands, Estimands) else None


def fits_together(design: Design, method: Method, lacks_rows: bool) -> bool:
    """Whether the stages of `pipeline` serve. Otherwise each dataset is fitted alone."""
    system, rows = design.system, len(design.values[design.roles.x])
    if design.layout is not Layout.ROWS or system.pooled or method.runs_chains_in_a_batch(system):
        return False
    is_small = (
        rows * method.draws <= _MOST_KEPT_WEIGHTS
        and system.width**2 * max(method.draws, rows) <= _MOST_RESAMPLED_VALUES
    )
    return method.name != "bootstrap" or (is_small and not system.discrete and not lacks_rows)


def fit_batch(estimands: Comparison, method: Method, source: Source) -> MediationBatch:
    """Fit responses of shape (datasets, rows, responses), whose covariates are encoded as in `Design.values`."""
    design, system, omnibus = estimands.design, estimands.design.system, omnibus_of(estimands)
    with np.errstate(all="ignore"):
        if isinstance(estimands, Estimands) and fits_together(design, method, source.lacks_rows):
            found = _together(estimands, method, omnibus, source)
        else:
            assert isinstance(source, Datasets)
            found = _one_by_one(estimands, method, omnibus, source)
    failure, clusters = np.where(found.rows < checks.least_rows(system), Failure.TOO_FEW_ROWS, found.failure), 0
    if design.groups is not None:
        clusters = design.groups.count
        if isinstance(source, Datasets) and source.lacks_rows and design.pairs is None:
            sizes = design.groups.sums(1.0 * source.observed).astype(int)
            failure[[checks.shortage(design, own) is not None for own in sizes]] = Failure.TOO_FEW_ROWS
            clusters = np.count_nonzero(sizes, axis=1)
    failure[(failure == Failure.NONE) & ~np.isfinite(found.se).all(axis=1)] = Failure.NOT_FINITE
    for values in jax.tree.leaves([found.coef, found.se, found.loglik, found.curve, found.statistics]):
        values[(failure != Failure.NONE) & (failure != Failure.POOR_DRAWS)] = np.nan
    nobs = np.rint(found.rows).astype(int)
    if design.pairs is not None:
        present = source.observed if isinstance(source, Datasets) else None
        nobs = 0 * nobs + _paired_rows(design, present).sum(axis=(-2, -1))
    df = None if design.roles.m else residual_df(system, found.rows, clusters) + 0 * found.se
    facts = {"loglik": found.loglik, "npar": system.npar, "nobs": nobs, "failure": failure, "singular": found.singular}
    batch = MediationBatch(
        estimands, found.coef, found.se, curve=found.curve, draws=method.draws, df=df, converged=failure == 0, **facts
    )
    if omnibus is not None:
        p = omnibus.tests(found.statistics, found.rows, clusters)["p"]
        batch.joint_tests = dict(zip(joint_names(omnibus), p.T, strict=True))
    return batch


def joint_names(omnibus: Omnibus | None) -> tuple[str, ...]:
    return () if omnibus is None else tuple(f"omnibus:{name}" for name in omnibus.names)


def _failures(design: Design, status: Any) -> Ints:
    undetermined = Failure.UNIDENTIFIED if design.system.latent else Failure.TOO_FEW_ROWS
    named = {"CONVERGED": Failure.NONE, "UNDETERMINED": undetermined}
    return np.array([named[own.name] if own.name in named else Failure[own.name] for own in Status])[status]


def _together(estimands: Estimands, method: Method, omnibus: Omnibus | None, source: Source) -> _Results:
    design, system, effects = estimands.design, estimands.design.system, len(estimands.names)
    count, resampled = 0 if method.name == "sobel" else method.draws, method.name == "bootstrap"
    job, template = (
        pipeline.Job(system, count, resampled, omnibus.hypotheses if omnibus else None),
        Template.of(design, source.varied),
    )
    rows, on_device = template.fixed.shape[1], source.count >= _FEWEST_REDUCED_ON_DEVICE or on_accelerator()
    on_device |= not isinstance(source, Datasets)
    each = rows * (system.width if system.needs_rows or resampled or not on_device else 1) + len(system.column_of) ** 2
    each += count * (effects + (rows if system.discrete and system.covariates else 1))
    size = chunk_size(source.count, 8 * each)
    lanes = (
        size if on_accelerator() else min(size, 1 << max(_VALUES_A_TILE // (rows * system.width), 1).bit_length() - 1)
    )
    weights, key = Placed(_resampling_weights(design, method) if resampled else None), stream_key(method.seed)

    @np.errstate(all="ignore")
    def work(chunk: slice) -> _Results:
        datasets = source.take(chunk).on_device(size)
        if on_device:
            sample, scaling, flaw = pipeline.reduce_tiles(job, template, datasets, size, lanes)
        else:
            sample, scaling, flaw = pipeline.reduce_tile(job, template, datasets.tile(0, size))
        nobs = np.asarray(sample.gram)[:, 0, 0]
        chi = bartlett_polynomials(system, nobs) if method.name == "bayes" else None
        cluster = None if design.groups is None else pad(design.groups.codes, sample.weights.shape[1])
        shared = pipeline.Shared(estimands.plan, key, cluster, weights.device if resampled else None)
        coef, se, loglik, status, singular, draws, statistics = jax.device_get(
            pipeline.answer(job, shared, sample, scaling, chi)
        )
        failure, curve = np.where(flaw, flaw, _failures(design, status)), None
        if count:
            # XLA sorts many times more slowly than NumPy.
            own, jackknife = np.split(draws.reshape(size * effects, -1).T, [count])
            curve = bca_curve(own, coef.ravel(), jackknife) if len(jackknife) else percentile_curve(own)
            curve = curve.reshape(size, effects, len(GRID))
        if resampled:
            failure[(failure == Failure.NONE) & (np.isnan(draws[:, 0, :count]).mean(axis=1) > MOST_FAILED_SHARE)] = (
                Failure.POOR_DRAWS
            )
        return _Results(coef, se, loglik, failure, singular, nobs, curve, statistics)

    return map_chunks(work, source.count, size)


def _resampling_weights(design: Design, method: Method) -> Floats:
    units = len(design.values[design.roles.x]) if design.groups is None else design.groups.count
    weights = bootstrap_weights(units, method.seed)(0, method.draws)
    if method.interval == "bca":
        weigh, count = jackknife_weights(units, method.seed)
        weights = np.vstack([weights, weigh(0, count)])
    return np.ascontiguousarray(weights.T) if design.groups is None else weights.T[design.groups.codes]


def _one_by_one(estimands: Comparison, method: Method, omnibus: Omnibus | None, datasets: Datasets) -> _Results:
    @cache
    def resamples(units: int) -> Weigher:
        weigh = bootstrap_weights(units, method.seed)
        return cache(weigh) if not datasets.lacks_rows and units * method.draws <= _MOST_KEPT_WEIGHTS else weigh

    @np.errstate(all="ignore")
    def work(chunk: slice) -> _Results:
        own = [
            _fit_one(estimands, method, omnibus, datasets.take(index), resamples)
            for index in range(chunk.start, chunk.stop)
        ]
        return jax.tree.map(lambda *parts: np.array(parts), *own)

    return map_chunks(work, datasets.count, _DATASETS_A_TASK)


def _paired_rows(design: Design, present: Bools | None) -> Bools:
    """Which of the `pairs` of rows are fitted, (..., 2, persons). Only FIML without covariates takes one alone."""
    assert design.pairs is not None
    has = (design.pairs >= 0) & (True if present is None else present[..., design.pairs])
    return has if design.system.halves and not design.roles.covariates else has & has.all(axis=-2, keepdims=True)


def _variables(design: Design, dataset: Datasets) -> tuple[Floats, Groups | None, Failure]:
    """One dataset's variables and groups, without the rows that it lacks, and any flaw that they show."""
    used, groups = dataset.observed, design.groups
    values = {
        **design.values,
        **dataset.covariates,
        **dict(zip(design.roles.responses, dataset.responses.T, strict=True)),
    }
    absent = 0 if design.pairs is None else np.nan
    values = values if used is None else {name: np.where(used, own, absent) for name, own in values.items()}
    weights = None if used is None else 1.0 * used
    variables = design.matrix(values, weights)
    if used is not None:
        variables = variables[:, used if design.pairs is None else _paired_rows(design, used).any(axis=0)]
        groups = Groups(compact(groups.codes[used], groups.count)[0]) if groups is not None and used.any() else None
    flaw = Failure(
        pipeline.flaw_of(design.system, variables, ~np.isnan(variables) if design.system.incomplete else None)
    )
    if variables.shape[1] < checks.least_rows(design.system):
        flaw = Failure.TOO_FEW_ROWS
    elif not flaw and checks.wrong_level(design, values, weights):
        flaw = Failure.WRONG_LEVEL
    return variables, groups, flaw


def _fit_one(
    estimands: Comparison, method: Method, omnibus: Omnibus | None, dataset: Datasets, resamples: Any
) -> _Results:
    design, system = estimands.design, estimands.design.system
    variables, groups, flaw = _variables(design, dataset)
    blank = np.full((len(estimands.names), len(GRID)), np.nan)
    statistics = omnibus and np.full(len(omnibus.hypotheses.sets) + bool(omnibus.hypotheses.totals), np.nan)
    curve = None if method.name == "sobel" else blank
    failed = _Results(blank[:, 0], blank[:, 0], np.nan, flaw, False, variables.shape[1], curve, statistics)
    if flaw:
        return failed
    problem, units = pose(estimands, variables, groups)
    fitted = fit_equations(problem)
    if fitted.status != Status.CONVERGED:
        return failed._replace(failure=_failures(design, fitted.status))
    problem, seed = problem.completed(fitted), method.seed
    if method.name != "bootstrap":
        seed = [*np.atleast_1d(seed).tolist(), *pipeline.stream_name(fitted).tolist()]
    if method.name == "bayes" and not method.runs_chains_in_a_batch(system):
        result = closed_form(problem, fitted, seed, method.draws, posterior=True)
    else:
        result = infer(method, problem, units, fitted, seed, resamples(units.count))
    result = with_error_of_centring(problem, fitted, result, seed)
    if omnibus is not None:
        statistics = np.asarray(
            compiled_statistics(system, omnibus.hypotheses, fitted, problem.sample, problem.scenarios)
        )
    return _Results(
        result.estimate,
        np.sqrt(np.diagonal(result.vcov)),
        problem.in_units(fitted.loglik),
        Failure.NONE if result.trusted else Failure.POOR_DRAWS,
        is_singular(system, fitted.parameters),
        failed.rows,
        curve if result.curve is None else result.curve,
        statistics,
    )
