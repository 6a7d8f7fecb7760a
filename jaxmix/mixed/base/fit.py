"""What the fits of linear and generalized mixed models share: covariances, conditional modes and their report."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.new_rows import Random
from jaxmix.mixed.covariance.parameters import named_components, user_covariances, write_covariances
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.inference.estimands import Estimands, Parameters
from jaxmix.mixed.inference.uncertainty import Uncertainty
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed
from jaxmix.results.fit import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.mixed.inference.means import MarginalMeans

Cluster = str | ArrayLike | None


class MixedFit(Fit):
    """`factor` is a square root of the conditioned covariances over `dispersion`², which is σ or one.

    The model has a `design`, a `formula` and a count `npar`. A family refines the tests by overriding
    `uncertainty`, and states its link by overriding `inverse_link`.
    """

    plot_kinds: ClassVar[tuple[str, ...]] = ("coefficients", "caterpillar")

    def __init__(
        self,
        model: Any,
        response: Floats,
        coef: Floats,
        vcov: Floats,
        factor: Floats,
        *,
        dispersion: float,
        loglik: float,
        converged: bool,
        singular: bool,
    ) -> None:
        self.design: MixedDesign = model.design
        self.factor, self.dispersion, self.formula = factor, dispersion, model.formula
        notes = [*self.design.notes, *(_singular_notes(self.design, factor) if singular else ())]
        if not converged:
            notes.append(
                "The optimizer did not converge, so these estimates may not maximize the likelihood. "
                "The data may not support so many random effects: try a simpler random part."
            )
        flags = {"converged": converged, "singular": singular}
        super().__init__(
            model, response, self.design.names, coef, vcov, loglik=loglik, npar=model.npar, notes=notes, **flags
        )

    @property
    def label(self) -> str:
        return self.formula

    @property
    def aliased(self) -> tuple[str, ...]:
        """The columns that were dropped because earlier ones explain them."""
        return self.design.aliased

    @property
    def ngroups(self) -> dict[str, int]:
        return {grouping.name: grouping.count for grouping in self.design.groupings}

    @property
    def params(self) -> dict[str, Any]:
        return {"coef": self.coef.to_dict(), **write_covariances(self.design, self.dispersion * self.factor)}

    @cached_property
    def varcorr(self) -> dict[str, pd.DataFrame]:
        """Each group's covariance matrix, in the units of the data."""
        covariances = user_covariances(self.design, self.dispersion * self.factor)
        return {
            grouping.name: pd.DataFrame(cov, index=list(grouping.effects), columns=list(grouping.effects))
            for grouping, cov in zip(self.design.groupings, covariances, strict=True)
        }

    @property
    @abstractmethod
    def equations(self) -> Equations:
        """The equations of the random effects alone, with the coefficients held at their estimates."""

    @property
    @abstractmethod
    def modes(self) -> Floats:
        """The conditional modes, as the unknowns of `equations`."""

    @cached_property
    def ranef(self) -> dict[str, pd.DataFrame]:
        """Each group's conditional modes: one row per level and one column per effect."""
        return self._by_group(lambda combinations: combinations @ self.modes)

    @cached_property
    def ranef_sd(self) -> dict[str, pd.DataFrame]:
        """The conditional standard deviations that go with `ranef`, given the coefficients."""
        return self._by_group(lambda combinations: self.dispersion * np.sqrt(self.equations.variances(combinations)))

    def _by_group(self, compute: Any) -> dict[str, pd.DataFrame]:
        return {
            grouping.name: pd.DataFrame(
                compute(self.equations.to_effects(index)).reshape(grouping.width, -1).T,
                index=self.design.labels[index],
                columns=list(grouping.effects),
            )
            for index, grouping in enumerate(self.design.groupings)
        }

    @cached_property
    def fixed_part(self) -> Floats:
        """Xβ + offset for the fitted rows."""
        offset = self.design.source.offset
        return self.design.x @ self._coef + (0.0 if offset is None else offset)

    @cached_property
    def linear_predictor(self) -> Floats:
        """Xβ + offset + Zb for the fitted rows."""
        groupings = self.design.groupings
        rows = self.equations.rows([group.codes for group in groupings], [group.values for group in groupings])
        return self.fixed_part + rows @ self.modes

    def uncertainty(self, df: str | None = None, cluster: Cluster = None) -> Uncertainty:
        """What the tests rest on. Every method that tests takes these two arguments and passes them here."""
        check_choice("df", "asymptotic" if df is None else df, ["asymptotic"])
        if cluster is not None:
            raise ModelError("Cluster-robust standard errors exist only for linear mixed models.")
        return Uncertainty(self._coef, self._vcov, np.eye(len(self._coef)))

    def inverse_link(self, linear: Floats) -> tuple[Floats, Floats]:
        """The mean response at values of the linear predictor, and its derivative."""
        return linear, np.ones_like(linear)

    def table(self, df: str | None = None, *, cluster: Cluster = None, level: float = 0.95) -> pd.DataFrame:
        """Each coefficient with its standard error, test and interval. `uncertainty` explains `df` and `cluster`."""
        return self.uncertainty(df, cluster).table(self.coef.index, np.eye(len(self._coef)), level)

    def contrast(
        self, weights: Any, value: Any = 0.0, *, df: str | None = None, cluster: Cluster = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Estimate and test weighted sums of the coefficients, minus `value`.

        A contrast is a dict from names to weights, or a row of numbers. Give several as a list or a dict by label.
        """
        from jaxmix.mixed.inference.contrasts import each_contrast

        return each_contrast(self.uncertainty(df, cluster), self.design, weights, value, level)

    def joint_test(
        self, weights: Any, value: Any = 0.0, *, df: str | None = None, cluster: Cluster = None
    ) -> pd.Series:
        """The F test that several contrasts, or coefficients by name, all equal `value`."""
        from jaxmix.mixed.inference.contrasts import all_contrasts

        return all_contrasts(self.uncertainty(df, cluster), self.design, weights, value)

    def anova(self, type: int | str = 3, *, df: str | None = None, cluster: Cluster = None) -> pd.DataFrame:
        """A type II or III F test of each fixed term, whatever the coding of its factors."""
        from jaxmix.mixed.inference.anova import anova

        return anova(self.design, self.uncertainty(df, cluster), type)

    def emmeans(
        self,
        factor: str | Sequence[str],
        *,
        by: str | Sequence[str] = (),
        at: Mapping[str, Any] | None = None,
        scale: str = "link",
        df: str | None = None,
        cluster: Cluster = None,
        level: float = 0.95,
    ) -> "MarginalMeans":
        """The mean at each level of `factor`, with equal weights on the other factors and covariates at their means.

        `.pairs` of the result compares the levels, within each level of `by`. `at` sets the values of any variable.
        `scale="response"` carries the means back through the link, or through a response's log or square root.
        """
        from jaxmix.mixed.inference.means import marginal_means

        return marginal_means(self, self.uncertainty(df, cluster), factor, by, at or {}, scale, level)

    @cached_property
    def estimands(self) -> Estimands:
        """The estimates for which `confint` gives intervals, each as an array of one value."""
        components = named_components(self.design, self.dispersion * self.factor[None])
        return Estimands(self._names, self._coef[None], components)

    def estimands_of(self, batch: Any) -> Estimands:
        """The counterparts of `estimands` in a batch of this model's fits."""
        return Estimands(self._names, batch.coef, batch.parameters)

    def confint(
        self, method: str = "wald", parameters: Parameters = None, *, level: float = 0.95, n: int = 2000, seed: Seed = 0
    ) -> pd.DataFrame:
        """Wald intervals for the coefficients, or parametric bootstrap ones from `n` refits for any `parameters`."""
        from jaxmix.mixed.inference.intervals import bootstrap_intervals, coefficient_intervals

        check_choice("method", method, ["wald", "bootstrap"])
        check_level(level)
        if method == "bootstrap":
            return bootstrap_intervals(self, self.estimands.choose(parameters), level, n, seed)
        names = self.estimands.coefficients if parameters is None else parameters
        return coefficient_intervals(self, self.estimands.choose(names), level)

    def to_marginaleffects(self, *, random: Random = False, df: str | None = None, cluster: Cluster = None) -> Any:
        """Wrap the fit for the marginaleffects package. `random` names the fitted effects that its predictions add."""
        from jaxmix.mixed.inference.adapter import MarginalEffectsModel

        uncertainty = self.uncertainty(df, cluster)
        return MarginalEffectsModel(self, random, uncertainty.to_coef @ uncertainty.vcov @ uncertainty.to_coef.T)

    def plot(self, kind: str = "coefficients", group: str | None = None) -> "Figure":
        """Draw one of `plot_kinds`. `group` picks one grouping factor for the plots that show random effects."""
        from jaxmix.mixed.base import plots

        check_choice("kind", kind, self.plot_kinds)
        return super().plot() if kind == "coefficients" else getattr(plots, kind)(self, group)

    def to_dict(self) -> dict[str, Any]:
        varcorr = {name: cov.to_dict() for name, cov in self.varcorr.items()}
        return {**super().to_dict(), "varcorr": varcorr, "ngroups": self.ngroups, "aliased": list(self.aliased)}

    def _random_table(self, residual: dict[str, Any] | None = None) -> pd.DataFrame:
        rows, index = [], []
        for grouping in self.design.groupings:
            cov = self.varcorr[grouping.name].to_numpy()
            sd, block = np.sqrt(np.diagonal(cov)), np.repeat(np.arange(len(grouping.blocks)), grouping.blocks)
            for i, effect in enumerate(grouping.effects):
                earlier = [j for j in range(i) if block[j] == block[i]]
                cells = [f"{cov[i, j] / (sd[i] * sd[j]):5.2f}" if sd[i] * sd[j] else "    -" for j in earlier]
                row = {"effect": effect, "levels": "" if i else str(grouping.count), "variance": cov[i, i], "sd": sd[i]}
                rows.append({**row, "correlations": " ".join(cells)} if cells else row)
                index.append("" if i else grouping.name)
        table = pd.DataFrame([*rows, *([residual] if residual else [])], index=index + ["Residual"] * bool(residual))
        if "correlations" in table:
            cells = table["correlations"].fillna("")
            table["correlations"] = cells.str.ljust(cells.str.len().max())
        return table


def _singular_notes(design: MixedDesign, factor: Floats) -> list[str]:
    """Say which term is on the boundary, and what simpler model the data support."""
    notes = []
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        first = 0
        for size in grouping.blocks:
            block, name = slice(first, first + size), grouping.name
            first += size
            rank = int(np.count_nonzero(np.abs(factor[span, span][block, block]).sum(0)))
            effects = ", ".join(grouping.effects[block])
            if rank == 0:
                notes.append(
                    f"Singular fit: the variance of {effects} for '{name}' is estimated as zero. That is a valid "
                    "estimate, and the model without this random effect gives the same fit."
                )
            elif rank < size:
                notes.append(
                    f"Singular fit: the {size} effects of '{name}' ({effects}) vary in only {rank} "
                    f"direction{'s' * (rank > 1)}, as when a correlation is ±1. That is a valid estimate, but the "
                    f"data may not support the full covariance: try '|| {name}', or drop a random slope."
                )
    return notes
