"""Kenward and Roger's small-sample covariance of the coefficients, and its t and F tests.

With Φ = (X'V⁻¹X)⁻¹ and G = V⁻¹X, the covariance is σ²[Φ + 2Φ Σ_r (V_r G)'P(V_r G) Φ], where V_r is the change in V
from one independent error of the variances under their expected information. That information, tr(P V_i P V_j) / 2,
is what remains of the deviance's Hessian in the variances themselves once the terms in y are taken away.
"""

from collections.abc import Callable

import numpy as np

from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.covariance.structures import Spectrum
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.linear.curvature import FLAT, Curvature
from jaxmix.mixed.linear.inference.estimates import Criterion, LinearEstimates
from jaxmix.mixed.linear.inference.operators import RowCovariance
from jaxmix.mixed.linear.inference.satterthwaite import Satterthwaite
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.eigen import inverse_root

_STEP = 1e-6


class KenwardRoger(Satterthwaite):
    """A single contrast has Satterthwaite's degrees of freedom under the expected information."""

    def __init__(self, fit: LinearEstimates, criterion: Criterion, in_factor: Callable[[Floats], Floats]) -> None:
        design, vcov, information = fit.design, fit.unscaled_vcov, fit.information
        spectrum = information.covariance.spectrum_of_root(fit.factor[..., None])
        chart = information.chart(spectrum)
        values = [design.whitened_values(grouping)[:, :, None] for grouping in design.groupings]
        covariance = RowCovariance(fit.nesting, fit.factor[None], values)
        weighted = covariance.solve(design.basis.q[:, None])[:, 0]

        def project(vectors: Floats) -> Floats:
            return covariance.solve(vectors[:, None])[:, 0] - weighted @ (vcov @ (weighted.T @ vectors))

        directions, gradient, hessian = _linear_derivatives(criterion, in_factor, information, spectrum)
        residuals = project(fit.marginal_residuals)
        changed = np.array([covariance.derivative(direction[None], residuals / fit.sigma) for direction in directions])
        squares = changed @ residuals / fit.sigma
        df = len(fit.response) - len(vcov) if design.source.sigma is None else np.inf
        products, traces = (
            2 * changed @ project(changed.T) - np.outer(squares, squares) / df - hessian,
            gradient + squares,
        )
        errors = inverse_root((products + products.T - 2 * np.outer(traces, traces) / df)[..., None] / 4, FLAT)[0][
            ..., 0
        ]

        slopes, inflation = [], np.zeros_like(vcov)
        for direction in np.tensordot(errors.T, directions, 1):
            moved = covariance.derivative(direction[None], weighted @ vcov)
            slopes.append((vcov @ (weighted.T @ moved)).ravel())
            inflation += moved.T @ project(moved)
        curvature = Curvature(
            information, chart, *(np.asarray(part)[..., None] for part in (errors, -traces @ errors / df, slopes, df))
        )
        super().__init__(fit.coef, vcov, fit.sigma, design.to_coef, curvature)
        self.vcov = self.vcov + fit.sigma**2 * (inflation + inflation.T)

    def _denominator(self, rows: Floats) -> tuple[float, float]:
        """Scale F and choose its denominator df to match its first two moments."""
        q, curvature, root = len(rows), self._curvature, np.linalg.cholesky(self._unscaled_vcov)
        rows = np.linalg.solve(root.T, np.linalg.qr((rows @ root).T)[0]).T
        changes = rows @ curvature.tracked.reshape(-1, *root.shape) @ rows.T
        changes += curvature.log_dispersion[..., None] * np.eye(q)
        a1 = (np.trace(changes, axis1=1, axis2=2) ** 2).sum() + 2 * q * q / curvature.df[0]
        a2 = (changes**2).sum() + 2 * q / curvature.df[0]
        if not a2:
            return np.inf, 1.0
        if a1 > (1 - 1e-7) * q * a2:
            # All the contrasts have one error term. The formulas below reduce to this, but are 0 / 0 at 2 df.
            return 2 * q / a2, 1.0
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        rho = ((1 - a2 / q) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (1 - c3 * b) / q
        df = 4 + (q + 2) / (q * rho - 1)
        scale = df * (1 - a2 / q) / (df - 2)
        return (df, scale) if scale > 0 else (np.nan, np.nan)


def _linear_derivatives(
    criterion: Criterion, in_factor: Callable[[Floats], Floats], information: Information, spectrum: Spectrum
) -> tuple[Floats, Floats, Floats]:
    """Changes in Ψ that span its structure at the estimates, and the deviance's gradient and Hessian along those lines.

    They are taken in S, where Ψ = basis S basis'. At Ψ = (basis L) TT' (basis L)' with T = I, the gradient in T is
    2 L'(∂/∂S)L. A linear structure stays on those lines, and its `criterion` gives the lower triangle of that. Any
    other needs the gradient `in_factor`, which takes a compilation.
    """
    structure, total = information.covariance, spectrum.variances + information.error_variance(spectrum.variances)
    basis, centre = (spectrum.axes * np.sqrt(total))[..., 0], np.maximum(spectrum.variances / total, 2 * _STEP)[:, 0]
    entries = structure.patterns if structure.is_linear else _tangents(structure, spectrum.root[..., 0], basis)

    def in_triangle(factors: Floats) -> Floats:
        if not structure.is_linear:
            return np.tril([factor.T @ in_factor(factor[..., None])[..., 0] for factor in factors])
        identity = np.tile(structure.is_scale[:, None], len(factors)).astype(float)
        # A parameter that fills several entries of T has the sum of their derivatives.
        shared = np.tril(entries).sum((1, 2))[:, None]
        return structure.root(criterion(factors.transpose(1, 2, 0), identity).gradient / shared).transpose(2, 0, 1)

    gradients = []
    for entry in entries:
        roots = np.linalg.cholesky(np.diag(centre) + _STEP * np.array([entry, -entry]))
        lower, inverse = in_triangle(basis @ roots), np.linalg.inv(roots)
        in_s = inverse.mT @ (lower + np.tril(lower, -1).mT) @ inverse / 2
        gradients.append(np.tensordot(entries, in_s, ([1, 2], [1, 2])))
    ahead, behind = np.transpose(gradients, (2, 0, 1))
    return basis @ entries @ basis.T, (ahead[0] + behind[0]) / 2, (ahead - behind) / (2 * _STEP)


def _tangents(structure: BlockDiagonal, root: Floats, basis: Floats) -> Floats:
    """Orthonormal changes in S. A correlation of effects without variance has none."""
    inverse = np.linalg.inv(basis)
    changes = (inverse @ structure.tangents(root @ root.T) @ inverse.T).reshape(-1, basis.size)
    lengths = np.linalg.norm(changes, axis=1, keepdims=True)
    _, sizes, axes = np.linalg.svd(changes / np.where(lengths > 0, lengths, 1.0), full_matrices=False)
    return axes[sizes > FLAT].reshape(-1, *basis.shape)
