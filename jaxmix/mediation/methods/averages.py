"""The two-condition design centres the persons' averages at the sample's mean, which has an error of its own."""

import numpy as np

from jaxmix.mediation.equations.records import Estimate, Parameters, coefficient_matrix, residual_matrix
from jaxmix.mediation.methods.dispatch import Inference, delta_method, restate
from jaxmix.mediation.methods.problem import Problem
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed, generator


def with_error_of_centring(problem: Problem, fitted: Estimate, inference: Inference, seed: Seed) -> Inference:
    """Widen the effects' errors, so that the total's is that of the mean difference. Other designs stay as they are."""
    if not _is_centred_in_sample(problem):
        return inference
    if inference.parameters is None:
        return inference if inference.resamples else delta_method(problem, widened(problem, fitted))
    mixing, root = _error_of_intercepts(problem, fitted)

    def evaluate(draws: Parameters, _: Floats | None) -> Floats:
        coef = fitted.parameters.coef + (draws.coef - fitted.parameters.coef) @ mixing.T
        if draws is inference.parameters:
            coef += generator(seed, 0, 5).standard_normal((len(coef), root.shape[1])) @ root.T
        return problem.effects_of(draws._replace(coef=coef))

    wider = restate(inference, fitted, evaluate)
    estimate = wider.estimate if inference.run else inference.estimate
    return inference._replace(estimate=estimate, vcov=wider.vcov, curve=wider.curve, effects=wider.effects)


def widened(problem: Problem, fitted: Estimate) -> Estimate:
    """The estimates with a covariance that includes the error of any centring."""
    if not _is_centred_in_sample(problem):
        return fitted
    mixing, root = _error_of_intercepts(problem, fitted)
    return fitted._replace(vcov=mixing @ fitted.vcov @ mixing.T + root @ root.T)


def _is_centred_in_sample(problem: Problem) -> bool:
    """With gaps, the centre is a parameter of the likelihood instead."""
    return problem.design.pairs is not None and not problem.system.halves


def _error_of_intercepts(problem: Problem, fitted: Estimate) -> tuple[Floats, Floats]:
    """M and R such that an error e of the coefficients becomes Me + Rz, for a standard normal z.

    An error u in the averages' means moves each intercept by its slopes on them times u. Part of u follows the
    errors of the responses' means, as the averages follow the residuals, and the rest is independent of them.
    """
    system, averages, n = problem.system, problem.design.columns.mediator_means, problem.sample.gram[0, 0]
    moments, residual = problem.sample.gram / n, residual_matrix(system, fitted.parameters.coef)
    cross = moments[averages] @ residual.T
    following = np.linalg.solve(residual @ moments @ residual.T, cross.T).T
    rest = np.linalg.cholesky((moments[np.ix_(averages, averages)] - following @ cross.T) / (n - 1))
    slopes = coefficient_matrix(system, fitted.parameters.coef)[system.response_of][:, averages]
    slopes *= (system.column_of == 0)[:, None]
    to_means = following[:, system.response_of] * moments[0, system.column_of]
    return np.eye(len(slopes)) + slopes @ to_means, slopes @ rest
