"""Parameters of the residuals that the design cannot determine, whatever the response."""

import numpy as np

from jaxmix.data.columns import parents_of
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.formula.residual import ResidualTerm
from jaxmix.mixed.covariance.correlations import Cells, General, Toeplitz
from jaxmix.mixed.design.matrices import MOST_COVARIANCE_PARAMETERS
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.mixed.linear.gls.stating import residual_names
from jaxmix.numerics.arrays import Floats, Ints

_STEP = 1e-5
_DEPENDENT = 1e-7
_INVOLVED = 1e-3
_SUBJECTS = 200
_SCATTER = 1_000_003


def check_estimable(residuals: Residuals, term: ResidualTerm | None) -> None:
    """Refuse parameters of the residuals that the rows say nothing of, or that a random term duplicates."""
    if residuals.size > MOST_COVARIANCE_PARAMETERS:
        raise SizeLimitError(
            f"The residuals have {residuals.size:,} parameters among {len(residuals.visits.labels):,} visits, past the "
            f"limit of {MOST_COVARIANCE_PARAMETERS}. ar1, cs and sp_exp take any number of visits."
        )
    if term is not None:
        _check_pairs(residuals, term)
        _check_random_terms(residuals, term)


def _check_random_terms(residuals: Residuals, term: ResidualTerm) -> None:
    """Only effects within a subject can pass for its residuals. Related ones show their variance between subjects."""
    design, subject = residuals.design, residuals.visits.subject
    inside = [
        (grouping, span)
        for grouping, span in zip(design.groupings, design.spans, strict=True)
        if not grouping.relatedness and parents_of(grouping.codes, subject) is not None
    ]
    if not inside:
        return
    # Two processes of one kind could change places, even where each is determined near its estimate.
    twin = term.kind.removesuffix("h"), set(term.subject), term.visit[0].variables
    for random in design.source.formula.random:
        is_related = frozenset(random.group) in design.source.known
        if (random.structure, set(random.group), random.effects.variables) == twin and not is_related:
            raise _duplicates(term, [":".join(random.group)])
    (one, other), tangents = _some_pairs(residuals), design.covariance.tangents(design.covariance.typical())
    of_residuals, of_effects = _residual_slopes(residuals, one, other), np.zeros((len(tangents), len(one)))
    for grouping, span in inside:
        products = (tangents[:, span, span] @ grouping.values[:, one] * grouping.values[:, other]).sum(1)
        of_effects += products * (grouping.codes[one] == grouping.codes[other])
    null = _null_space(np.vstack([of_residuals, of_effects]))
    # Among random terms alone, a dependence has its own remedy.
    involved = abs(null[len(of_residuals) :] @ null[: len(of_residuals)].T).max(1) > _INVOLVED
    if involved.any():
        raise _duplicates(term, [grouping.name for grouping, span in inside if tangents[involved, span].any()])


def _some_pairs(residuals: Residuals) -> tuple[Ints, Ints]:
    """Pairs of rows of one subject: of enough subjects, and far enough apart, to show every parameter."""
    subject, visit = residuals.visits.subject, residuals.visits.visit
    rows = np.flatnonzero(subject * _SCATTER % (subject.max() + 1) < _SUBJECTS)
    order = rows[np.lexsort([visit[rows], subject[rows]])]
    lags = range(
        min(residuals.size + residuals.design.covariance_parameters + 1, int(np.bincount(subject[rows]).max()))
    )
    one, other = np.hstack([[order[: len(order) - lag], order[lag:]] for lag in lags])
    return one[subject[one] == subject[other]], other[subject[one] == subject[other]]


def _residual_slopes(residuals: Residuals, one: Ints, other: Ints) -> Floats:
    """The derivatives of those pairs' covariances in the residuals' parameters, at typical values."""
    visits, parameters = residuals.visits, residuals.parameters(held=np.ones(residuals.design.covariance.size, bool))
    steps = _STEP * np.eye(parameters.size)
    stated = parameters.stated(parameters.typical(1.0) + np.vstack([steps, -steps]), np.ones(1))
    first, second = visits.visit[one], visits.visit[other]
    covariances = residuals.own_sd(stated, one) * residuals.own_sd(stated, other)
    for arm in range(residuals.arms):
        own = residuals.covariance.correlation.at(stated.rho[:, arm], Cells(first, second, visits.gap(first, second)))
        covariances *= np.where(visits.arm[one] == arm, own, 1.0)
    of_weights = residuals.design.residual.unwhiten(np.ones(len(visits.arm)))
    return (covariances[: len(steps)] - covariances[len(steps) :]) * of_weights[one] * of_weights[other]


def _duplicates(term: ResidualTerm, groups: list[str]) -> ModelError:
    return ModelError(
        f"The random term of {listed(groups)} duplicates the residual covariance {term.text}: both describe the same "
        "correlation within a subject, so their shares cannot be told apart. Leave out one of them."
    )


def _check_pairs(residuals: Residuals, term: ResidualTerm) -> None:
    visits, covariance = residuals.visits, residuals.covariance
    correlation, labels = covariance.correlation, visits.labels
    for arm in range(residuals.arms):
        own, where = visits.arm == arm, "" if visits.arms is None else f" in the arm '{visits.arms[arm]}'"
        if np.bincount(visits.subject[own]).max() < 2:
            raise DataError(
                f"No subject{where} has more than one row, so {term.text} has no correlation to estimate there."
            )
        if covariance.size <= 2 and covariance.is_stationary and not isinstance(correlation, Toeplitz):
            continue
        seen = np.zeros((visits.subject.max() + 1, len(labels)), np.float32)
        seen[visits.subject[own], visits.visit[own]] = 1
        together, simpler = seen.T @ seen > 0, "Use a structure with fewer parameters, such as ar1 or cs."
        if covariance.sds > 1 and not together.diagonal().all():
            absent = listed(labels[~together.diagonal()])
            raise DataError(
                f"No subject{where} has the visit {absent}, so {term.text} cannot estimate its variance. {simpler}"
            )
        if together.all() and not isinstance(correlation, Toeplitz):
            continue
        if isinstance(correlation, General):
            one, other = labels[np.argwhere(~together)[0]]
            raise DataError(
                f"The visits '{one}' and '{other}' are never seen together in a subject{where}, so {term.text} cannot "
                f"estimate their covariance. {simpler}"
            )
        first, second = np.nonzero(np.triu(together))
        cells, count = Cells(first, second, visits.gap(first, second)), covariance.size - covariance.sds
        ahead, behind = (correlation.at(0.9 + sign * _STEP * np.eye(count), cells) for sign in (1, -1))
        if len(lost := np.flatnonzero(abs(_null_space(ahead - behind)).max(1, initial=0) > _INVOLVED)):
            names = residual_names(residuals)[arm * covariance.size + covariance.sds :]
            raise DataError(
                f"The visits that are seen together in a subject{where} do not determine "
                f"{listed(names[i] for i in lost)} of {term.text}. {simpler}"
            )


def _null_space(slopes: Floats) -> Floats:
    """The combinations of some rows that vanish, as columns."""
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
    triangle = np.linalg.qr((slopes / np.where(lengths > 0, lengths, 1.0)).T, mode="r")
    _, sizes, axes = np.linalg.svd(triangle)
    return axes[np.count_nonzero(sizes > _DEPENDENT) :].T
