"""Textbook formulas with the n × n covariance of the rows, which share no code with the package."""

import numpy as np
from scipy import optimize


def same(labels):
    return np.equal.outer(*2 * [np.asarray(labels, str)]).astype(float)


def projection(x, v):
    """P, and the covariance of the coefficients."""
    inverse = np.linalg.inv(v)
    vcov = np.linalg.inv(x.T @ inverse @ x)
    return inverse - inverse @ x @ vcov @ x.T @ inverse, vcov


def loglik(x, y, v, reml=True):
    p, vcov = projection(x, v)
    logdet = np.linalg.slogdet(2 * np.pi * v)[1] - reml * np.linalg.slogdet(2 * np.pi * vcov)[1]
    return -(logdet + y @ p @ y) / 2


def maximum(x, y, covariance, start, reml=True):
    """The largest log-likelihood, and the parameters of the `covariance` that reach it.

    Those that `start` below one are correlations, and the others standard deviations.
    """
    best = optimize.minimize(
        lambda own: -loglik(x, y, covariance(own), reml),
        start,
        method="SLSQP",
        bounds=[(-0.99 if own < 1 else 0.01, 0.99 if own < 1 else 10) for own in start],
        tol=1e-12,
    )
    return -best.fun, best.x


def slopes(function, point, step=1e-4):
    return np.array([(function(point + own) - function(point - own)) / (2 * step) for own in step * np.eye(len(point))])


def satterthwaite(x, y, covariance, point):
    hessian = slopes(lambda own: slopes(lambda at: loglik(x, y, covariance(at)), own), point)
    changes = slopes(lambda own: np.log(np.diagonal(projection(x, covariance(own))[1])), point)
    return 2 / (changes * np.linalg.solve(-hessian, changes)).sum(0)


def kenward_roger(x, covariance, point):
    """The standard errors under the expected information, without second derivatives of the covariance."""
    v, changes = covariance(point), slopes(covariance, point)
    p, vcov = projection(x, v)
    weights = np.linalg.inv(np.einsum("aij,bji->ab", p @ changes, p @ changes) / 2)
    moved = changes @ np.linalg.solve(v, x) @ vcov
    return np.sqrt(np.diagonal(vcov + 2 * np.einsum("ab,aij,bik->jk", weights, moved, p @ moved)))
