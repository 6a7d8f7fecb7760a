"""The result of one fit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.wald import wald_table
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed
from jaxmix.results.criteria import information_criterion
from jaxmix.results.model import Immutable, Model
from jaxmix.results.reported import Block, Effect, Grid, Reported
from jaxmix.results.response import Pairing
from jaxmix.results.summary import Summarized, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit(Immutable, Summarized, ABC):
    """Estimates with their labels. The pandas objects are built when they are first asked for.

    `singular` means on a boundary of the parameter space, which is not a failure. `notes` are sentences that the
    summary ends with. `response` holds the values that were fitted, in the order of the model's rows.
    """

    plot_kinds: ClassVar[tuple[str, ...]] = ("coefficients", "effect")

    def __init__(
        self,
        model: Model,
        response: NDArray[Any],
        names: Sequence[str],
        coef: Floats,
        vcov: Floats,
        *,
        loglik: float,
        npar: int,
        converged: bool = True,
        singular: bool = False,
        notes: Sequence[str] = (),
    ) -> None:
        self.model = model
        self.response = response
        self._names, self._coef, self._vcov = tuple(names), coef, vcov
        self.loglik, self.npar = float(loglik), int(npar)
        self.converged, self.singular = bool(converged), bool(singular)
        self.notes = tuple(notes)

    @property
    def nobs(self) -> int:
        return self.model.nobs

    @cached_property
    def coef(self) -> pd.Series:
        return pd.Series(self._coef, index=list(self._names), name="coef", dtype=float, copy=True)

    @cached_property
    def se(self) -> pd.Series:
        return pd.Series(np.sqrt(np.diagonal(self._vcov)), index=list(self._names), name="se", dtype=float)

    @cached_property
    def vcov(self) -> pd.DataFrame:
        return pd.DataFrame(self._vcov, index=list(self._names), columns=list(self._names), copy=True)

    @property
    def sample_size(self) -> int:
        """The n in BIC and the other criteria."""
        return self.nobs

    def criterion(self, name: str) -> float:
        """An information criterion by name: AIC, AICc, BIC or GIC, whose penalty is √n a parameter."""
        return float(information_criterion(name, self.loglik, self.npar, self.sample_size))

    @property
    def aic(self) -> float:
        return self.criterion("AIC")

    @property
    def bic(self) -> float:
        return self.criterion("BIC")

    @property
    @abstractmethod
    def params(self) -> dict[str, Any]:
        """The estimates as the plain nested dict that the model's `simulate` takes."""

    @property
    @abstractmethod
    def label(self) -> str:
        """One line that tells this model from its rivals in a comparison."""

    def table(self, *, level: float = 0.95) -> pd.DataFrame:
        """Each coefficient with its standard error, test and interval."""
        return wald_table(self.coef.index, self._coef, self.se.to_numpy(), level=level)

    @abstractmethod
    def summary(self) -> Summary:
        """A report of the fit."""

    @abstractmethod
    def predict(self, newdata: Data | None = None) -> Any:
        """Predict each row of `newdata`, or of the fitted data."""

    def plot(self, kind: str = "coefficients", *, ax: Any = None, **options: Any) -> "Figure":
        """Draw one of `plot_kinds`, in a new figure or on `ax`.

        "coefficients" takes `ratios`, `intercept` and `terms`. "effect" draws the prediction along `x` for each value
        of `by`, and takes `at` and `data`. Both take `level` and the options of the tests.
        """
        check_choice("kind", kind, self.plot_kinds)
        return (self._plot_effect if kind == "effect" else self._plot_coefficients)(ax=ax, **options)

    def _plot_coefficients(
        self,
        *,
        ratios: bool = False,
        intercept: bool = False,
        terms: Sequence[str] | None = None,
        level: float = 0.95,
        ax: Any = None,
        **options: Any,
    ) -> "Figure":
        from jaxmix.results.forest_plot import plot_coefficients

        blocks = self._blocks(level, options)
        shown = [blocks[0], *(block for block in blocks[1:] if "p" in block.table)]
        return plot_coefficients(shown, level, ratios, intercept, terms, ax)

    def _plot_effect(self, **options: Any) -> "Figure":
        from jaxmix.results.effect_plot import plot_effect

        return plot_effect(self._predictors, self.model.rows.frame, self._effect, **options)

    @property
    def _predictors(self) -> Mapping[str, Sequence[Any] | None]:
        """What an effect plot may run along: each factor with its levels, and each numeric predictor with None."""
        raise ModelError("This model has no effect plot.")

    def _effect(self, grid: Grid, at: Grid, level: float) -> Effect:
        """The mean response in each cell of the `grid`, with other predictors `at` the given values."""
        raise NotImplementedError

    def _blocks(self, level: float, options: Mapping[str, Any]) -> list[Block]:
        """The estimates that have standard errors, with those of `table` first. Untested ones have no `p`."""
        return [Block("Coefficients", self.table(level=level, **options))]

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        """What `jaxmix.table` shows. `options` are those of `table`."""
        groups = {f"Groups: {name}": count for name, count in getattr(self, "ngroups", {}).items()}
        criteria = {"Log-likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic} if np.isfinite(self.loglik) else {}
        return Reported(self._blocks(level, options), self.summary(), {"Observations": self.nobs} | groups, criteria)

    @property
    def _response_name(self) -> str:
        return self.label.partition(" ~ ")[0]

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        """This and the next two let the `ETable` of maketables set a fit beside those of other packages."""
        names = {"estimate": "b", "statistic": "t", "lower": "ci95l", "upper": "ci95u"}
        return self.table().rename(columns=names)

    @property
    def __maketables_depvar__(self) -> str:
        return self._response_name

    def __maketables_stat__(self, key: str) -> float | None:
        return {"N": self.nobs, "ll": self.loglik}.get(key) if key not in ("aic", "bic") else getattr(self, key)

    def simulate(self, n: int = 1, seed: Seed = 0) -> NDArray[Any]:
        """Draw new responses from the fitted model."""
        return self.model.simulate(self.params, n, seed)

    def to_dict(self) -> dict[str, Any]:
        """The main results as plain Python values."""
        return {
            "coef": self.coef.to_dict(),
            "se": self.se.to_dict(),
            **{name: getattr(self, name) for name in ["loglik", "aic", "bic", "nobs", "npar", "converged", "singular"]},
            "params": self.params,
            "notes": list(self.notes),
        }

    @property
    def settled_model(self) -> Model:
        """The model, held to any choice of approximation that this fit made."""
        return self.model

    def model_in_order(self, order: Ints) -> Model:
        """A model with its rows in `order`, where `Model.comparable_with` needs that, and otherwise this fit's own."""
        return self.settled_model

    def compare_without_likelihood(self, fits: Sequence[Any], names: Sequence[str] | None) -> Any:
        """What `compare` gives for `fits` like this one, whose model has no likelihood."""
        raise NotImplementedError

    def check_contains(self, smaller: "Fit", pairing: Pairing) -> None:
        """Raise `ModelError` where `smaller` is known not to be a special case of this fit's model."""
        self.model.check_contains(smaller.model, pairing)
