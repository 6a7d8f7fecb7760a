"""The regressions behind the effects: their coefficients, R², and tests of their terms."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmix.inference.uncertainty import f_tail
from jaxmix.inference.wald import wald_table
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.equations.coordinates import layout
from jaxmix.mediation.equations.records import Estimate, Parameters, auxiliary_of
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.intervals import percentile_curve, read_tests
from jaxmix.mediation.methods.problem import Problem, residual_df
from jaxmix.mediation.results.spread import covariance_of_columns, implied_covariance
from jaxmix.numerics.arrays import Floats, Ints


class Regressions:
    """A system's standardized coefficients `coef`, their `vcov`, and any `posterior` draws of them.

    `covariance` is that of the columns, and `suffix` marks the responses of a system that is not the model's own.
    """

    def __init__(
        self,
        problem: Problem,
        system: System,
        coef: Floats,
        vcov: Floats,
        posterior: Floats | None,
        covariance: Floats,
        suffix: str = "",
    ) -> None:
        self.problem, self.system, self.coef, self.vcov = problem, system, coef, vcov
        self.posterior, self.covariance = posterior, covariance
        design = problem.design
        self.responses = [design.names[column] + suffix for column in system.responses]
        df = residual_df(system, problem.sample.gram[0, 0], design.groups.count if design.groups else 0)
        self.df = df + np.inf if problem.system.latent else df

    @classmethod
    def of(cls, problem: Problem, fitted: Estimate, posterior: Parameters | None) -> list["Regressions"]:
        """The model's own equations and, with latent means, those within the groups."""
        system, covariance = problem.system, covariance_of_columns(problem, fitted)
        found = [cls(problem, system, fitted.parameters.coef, fitted.vcov, posterior and posterior.coef, covariance)]
        if system.latent and fitted.end is not None:
            inner, own = auxiliary_of(system, fitted.parameters)
            at = layout(system).auxiliary.start + np.arange(len(own.coef))
            drawn, vcov = posterior and auxiliary_of(system, posterior)[1].coef, fitted.end.covariance[np.ix_(at, at)]
            within = implied_covariance(inner, own, problem.sample.within / problem.sample.within[0, 0])
            found.append(cls(problem, inner, own.coef, vcov, drawn, within, " (within)"))
        return found

    def refitted(self, system: System, suffix: str) -> "Regressions":
        """Other equations on the same columns."""
        fitted = jax.tree.map(np.asarray, kernels.point_estimate(system, self.problem.sample))
        return Regressions(self.problem, system, fitted.parameters.coef, fitted.vcov, None, self.covariance, suffix)

    def combinations(self, weights: Floats, offset: Any, response: Any, index: pd.Index, level: float) -> pd.DataFrame:
        """Linear combinations of the coefficients, each of one `response`: their posterior, or else their t tests."""
        if self.posterior is not None:
            draws = self.posterior @ weights.T + offset
            mean, sd = draws.mean(axis=0), draws.std(axis=0, ddof=1)
            tests = read_tests(mean, sd, percentile_curve(draws), len(draws), level)
            return pd.DataFrame({"estimate": mean, "se": sd, **tests._asdict()}, index)
        se = np.sqrt(np.sum(weights @ self.vcov * weights, axis=1))
        return wald_table(index, weights @ self.coef + offset, se, self.df[response], level)

    def coefficients(self, scaling: Scaling, centred: list[int], level: float) -> pd.DataFrame:
        system, names = self.system, self.problem.design.names
        labels = [[self.responses[own] for own in system.response_of], [names[column] for column in system.column_of]]
        index = pd.MultiIndex.from_arrays(labels, names=["response", "term"])
        return self.combinations(*scaling.coefficient_map(system, centred), system.response_of, index, level)

    def overall(self) -> pd.DataFrame:
        """Each equation's R², and the F test of all its slopes."""
        system, rows = self.system, {}
        for own, name in enumerate(self.responses):
            slopes = np.flatnonzero((system.response_of == own) & (system.column_of > 0))
            if len(slopes):
                r2, *test = self._test(own, slopes, np.eye(len(self.coef)))
                n = self.problem.sample.gram[0, 0]
                adjusted = np.nan if self.problem.system.pooled else 1 - (1 - r2) * (n - 1) / (n - system.sizes[own])
                rows[name] = [r2, adjusted, *test]
        return pd.DataFrame(
            list(rows.values()), pd.Index(rows, name="response"), ["r2", "adjusted_r2", *_F_TEST], float
        )

    def terms(self, centred: list[int]) -> pd.DataFrame:
        """The F test of each term, with all the levels of its factors, and the R² that it adds to the others."""
        system, design = self.system, self.problem.design
        members: dict[tuple[int, str], list[int]] = {}
        for place, (own, column) in enumerate(zip(system.response_of, system.column_of, strict=True)):
            if column:
                term = ":".join(design.term_of(factor) for factor in system.factors(column))
                members.setdefault((own, term), []).append(place)
        reported = self.problem.scaling.coefficient_map(system, centred)[0]
        rows = [self._test(own, np.array(places), reported) for (own, _), places in members.items()]
        labels = [[self.responses[own] for own, _ in members], [term for _, term in members]]
        table = pd.DataFrame(
            rows, pd.MultiIndex.from_arrays(labels, names=["response", "term"]), ["r2_change", *_F_TEST], float
        )
        return table[[*_F_TEST, "r2_change"]]

    def _test(self, response: int, places: Ints, matrix: Floats) -> list[float]:
        """That some of `matrix @ coef` are zero: the R² that they explain, and the columns of Wald's F test."""
        system = self.system
        slopes = np.flatnonzero((system.response_of == response) & (system.column_of > 0))
        # An orthonormal basis states the same hypothesis, whatever the units.
        rows = np.linalg.qr((matrix[places][:, slopes] / np.abs(matrix[places]).max(axis=1, keepdims=True)).T)[0].T
        value, vcov = rows @ self.coef[slopes], rows @ self.vcov[np.ix_(slopes, slopes)] @ rows.T
        testable = np.linalg.matrix_rank(vcov, rtol=1e-13, hermitian=True) == len(rows)
        f, r2 = value @ np.linalg.solve(vcov, value) / len(rows) if testable else np.nan, np.nan
        if response in system.gaussian:
            columns, own = system.column_of[slopes], system.responses[response]
            unscaled = rows @ np.linalg.solve(self.covariance[np.ix_(columns, columns)], rows.T)
            r2 = value @ np.linalg.solve(unscaled, value) / self.covariance[own, own]
        return [r2, len(rows), self.df[response], f, float(f_tail(len(rows), self.df[response], f))]


_F_TEST = ["num_df", "den_df", "f", "p"]
