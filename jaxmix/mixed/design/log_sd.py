"""The regression for the log of the residual sd."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.conditioning import orthonormalize
from jaxmix.errors import DataError, FormulaError, listed
from jaxmix.formula.bases import State
from jaxmix.formula.design import Design, build_design
from jaxmix.formula.parser import Formula
from jaxmix.formula.residual import LinearFormula
from jaxmix.numerics.arrays import Floats


class LogSD(NamedTuple):
    """`values`, (columns, rows), are orthogonal with mean squares of one. Coefficients λ on them are `to_user` @ λ."""

    recipe: Design
    values: Floats
    to_user: Floats

    @property
    def has_intercept(self) -> bool:
        """Whether the columns span the constant."""
        return bool((self.values.mean(1) ** 2).sum() > 1 - 1e-10)


def read_log_sd(formula: Formula, frame: pd.DataFrame, states: Mapping[str, State]) -> LogSD | None:
    if not isinstance(formula, LinearFormula) or formula.log_sd is None:
        return None
    recipe, matrix = build_design(formula.log_sd, frame, states)
    if not recipe.names:
        raise FormulaError("log_sd has no terms. To fix the residual sd, give sigma=.")
    basis, root = orthonormalize(matrix), np.sqrt(len(frame))
    if lost := [name for index, name in enumerate(recipe.names) if index not in basis.kept]:
        raise DataError(f"In log_sd, {listed(lost)} is aliased with earlier columns. Leave it out.")
    return LogSD(recipe, basis.q.T * root, basis.r_inverse * root)
