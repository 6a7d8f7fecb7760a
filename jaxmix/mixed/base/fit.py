"""What the fits of linear and generalized mixed models share: covariances, conditional modes and their report."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.estimands import Estimands, Parameters, Targets
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.new_rows import NewRows, Random, chosen_groupings, needed_columns, read_rows
from jaxmix.mixed.base.report import random_table, singular_notes
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.parameters import named_components, user_covariances, write_covariances
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed
from jaxmix.results.noted import NotedTable, at_level
from jaxmix.results.regression_fit import RegressionFit
from jaxmix.results.reported import Reported

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.inference.bootstrap import Refits

type Cluster = str | ArrayLike | None


class MixedFit(RegressionFit):
    """`factor` is a square root of the conditioned covariances over `dispersion`², which is σ or one.

    The model has a `design`, a `formula` and a count `npar`.
    """

    model: Any
    plot_kinds: ClassVar[tuple[str, ...]] = (*RegressionFit.plot_kinds, "caterpillar")
    not_converged: ClassVar[str] = (
        "The optimizer did not converge, so these estimates may not maximize the likelihood. "
        "The data may not support so many random effects: try a simpler random part."
    )
    _is_exact = True
    """Whether the likelihood needs no approximation."""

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
        notes: Sequence[str] = (),
    ) -> None:
        self.design: MixedDesign = model.design
        self.factor, self.dispersion, self.formula = factor, dispersion, model.formula
        notes = [*self.design.notes, *(singular_notes(self.design, factor, self._is_exact) if singular else ()), *notes]
        if not converged:
            notes.append(self.not_converged)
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

    @cached_property
    def group_coef(self) -> dict[str, pd.DataFrame]:
        """Each group's own coefficients: the fixed ones, with the conditional modes added to their namesakes."""
        tables = {}
        for name, modes in self.ranef.items():
            fixed = self.coef.reindex(self.coef.index.union(modes.columns, sort=False), fill_value=0.0)
            tables[name] = modes.reindex(columns=fixed.index, fill_value=0.0) + fixed
        return tables

    def _by_group(
        self, compute: Any, equations: Equations | None = None, design: MixedDesign | None = None
    ) -> dict[str, pd.DataFrame]:
        design = design or self.design
        return {
            grouping.name: pd.DataFrame(
                compute((equations or self.equations).to_effects(index)).reshape(grouping.width, -1).T,
                index=grouping.relatedness.labels if grouping.relatedness else design.labels[index],
                columns=list(grouping.effects),
            )
            for index, grouping in enumerate(design.groupings)
        }

    @cached_property
    def fixed_part(self) -> Floats:
        """Xβ + offset for the fitted rows."""
        offset = self.design.source.offset
        return self.design.x @ self._coef + (0.0 if offset is None else offset)

    @cached_property
    def linear_predictor(self) -> Floats:
        """Xβ + offset + Zb for the fitted rows."""
        if not (groupings := self.design.groupings):
            return self.fixed_part
        rows = self.equations.rows([group.codes for group in groupings], [group.values for group in groupings])
        return self.fixed_part + rows @ self.modes

    def linear_prediction(self, rows: NewRows) -> Floats:
        """Xβ + offset + Zb for the kept rows, where a group that is new or left out has b = 0."""
        mean = rows.x @ self._coef + rows.offset
        if any(seen.any() for seen in rows.seen):
            mean += self.equations.rows(rows.codes, rows.seen_values) @ self.modes
        return mean

    @abstractmethod
    def uncertainty(self, df: str | None = None, cluster: Cluster = None) -> Uncertainty:
        """What the tests rest on. Every method that tests takes these two arguments and passes them here."""

    def table(self, df: str | None = None, *, cluster: Cluster = None, level: float = 0.95) -> pd.DataFrame:
        """Each coefficient with its standard error, test and interval. `uncertainty` explains `df` and `cluster`."""
        return self.uncertainty(df, cluster).table(self.coef.index, np.eye(len(self._coef)), level)

    @cached_property
    def estimands(self) -> Estimands:
        """The estimates for which `confint` gives intervals, each as an array of one value."""
        components = named_components(self.design, self.dispersion * self.factor[None])
        return Estimands(self._names, self._coef[None], components)

    @abstractmethod
    def _refit(self, responses: Floats) -> "Refits":
        """The counterparts of `estimands` in some simulated datasets."""

    @abstractmethod
    def _profile_intervals(self, targets: Targets, level: float) -> pd.DataFrame: ...

    @abstractmethod
    def _wald_intervals(self, parameters: Parameters, level: float) -> pd.DataFrame: ...

    def confint(
        self, method: str = "wald", parameters: Parameters = None, *, level: float = 0.95, n: int = 2000, seed: Seed = 0
    ) -> pd.DataFrame:
        """Intervals by "wald", by "profile" likelihood, or by a parametric "bootstrap" of `n` refits.

        They cover the coefficients, standard deviations and correlations, or else `parameters`: any of their names,
        or a dict from labels to functions of a dict of all of them.
        """
        from jaxmix.inference.bootstrap import bootstrap_intervals
        from jaxmix.results.resampling import simulate_in_chunks

        check_choice("method", method, ["wald", "profile", "bootstrap"])
        check_level(level)
        if method == "wald":
            table = self._wald_intervals(parameters, level)
        elif method == "profile":
            table = self._profile_intervals(self.estimands.choose(parameters), level)
        else:
            targets, refits = self.estimands.choose(parameters), map(self._refit, simulate_in_chunks(self, n, seed))
            table = bootstrap_intervals(self.estimands, targets, refits, level)
        return at_level(NotedTable.of(table), level)

    def to_marginaleffects(self, *, random: Random = False, df: str | None = None, cluster: Cluster = None) -> Any:
        """Wrap the fit for the marginaleffects package. `random` names the fitted effects that its predictions add."""
        from jaxmix.inference.marginaleffects import MarginalEffectsModel

        design, uncertainty = self.design, self.uncertainty(df, cluster)
        used, response = chosen_groupings(design, random), design.source.formula.response[0]
        groupings = [design.groupings[index] for index in used]
        recipes = [design.fixed, *(recipe for grouping in groupings for recipe in grouping.recipes)]
        labels = {name for own in [*(g.columns for g in groupings), *(r.levels for r in recipes)] for name in own}
        data = design.source.rows.frame[list(dict.fromkeys(needed_columns(design, used, used)))].copy()
        data.insert(0, response.variables[0] if response.is_column else str(response), self.response)
        vcov = uncertainty.to_coef @ uncertainty.vcov @ uncertainty.to_coef.T
        return MarginalEffectsModel(data, labels, self.coef, vcov, partial(self._rows_of_x, used), self.inverse_link)

    def _rows_of_x(self, used: list[int], newdata: pd.DataFrame) -> Floats:
        """X, with a last column for the offset and the effects of the groupings `used`."""
        rows = read_rows(self.design, newdata, used)
        matrix = np.full((len(rows.index), rows.x.shape[1] + 1), np.nan)
        matrix[rows.kept] = np.column_stack([rows.x, self.linear_prediction(rows._replace(x=0 * rows.x))])
        return matrix

    def plot(self, kind: str = "coefficients", group: str | None = None, *, ax: Any = None, **options: Any) -> "Figure":
        """As `Fit.plot`. `group` picks one grouping factor for the plots that show random effects.

        "caterpillar" takes `effect`, one of the group's, and `level`.
        """
        check_choice("kind", kind, self.plot_kinds)
        if kind in RegressionFit.plot_kinds:
            return super().plot(kind, ax=ax, **options)
        if kind != "caterpillar":
            return self._plot(kind, group, ax, **options)
        from jaxmix.mixed.base.plots import caterpillar

        if not self.design.groupings:
            raise ModelError("The model has no random term, and so no caterpillar plot.")
        return caterpillar(self._modes_of(group), self.ranef_sd, ax=ax, **options)

    @abstractmethod
    def _plot(self, kind: str, group: str | None, ax: Any) -> "Figure":
        """Draw one of the family's own `plot_kinds`."""

    def _modes_of(self, group: str | None) -> dict[str, pd.DataFrame]:
        chosen = chosen_groupings(self.design, True if group is None else group)
        return {name: modes for index, (name, modes) in enumerate(self.ranef.items()) if index in chosen}

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        named = {name: float(own[0]) for name, own in self.estimands.items() if name not in self.estimands.coefficients}
        lone = {f"sd[{name}]": f"sd[Intercept|{name}]" for name in self.ngroups}
        components = {lone.get(name, name): value for name, value in named.items() if name != "icc"}
        return super()._reported(level, options)._replace(components=components)

    def to_dict(self) -> dict[str, Any]:
        varcorr = {name: cov.to_dict() for name, cov in self.varcorr.items()}
        return {**super().to_dict(), "varcorr": varcorr, "ngroups": self.ngroups, "aliased": list(self.aliased)}

    @staticmethod
    def _method(df: str | None, cluster: Cluster) -> str:
        """What a summary adds to its title of the coefficients, where their tests are not the default ones."""
        titles = {"kenward_roger": ", by Kenward and Roger's method", "asymptotic": ", with large-sample tests"}
        return titles.get(str(df), "") if cluster is None else ", with cluster-robust errors"

    def _random_table(self, residual: dict[str, Any] | None = None) -> pd.DataFrame:
        return random_table(self.design, self.varcorr, residual)
