"""The result of one mediation analysis."""

from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from jaxmix.errors import check_choice, import_extra
from jaxmix.mediation.results import report
from jaxmix.mediation.results.sensitivity import Sensitivity, sensitivity
from jaxmix.mediation.results.tables import Tables
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MediationFit(Tables):
    """`coef`, `se`, `vcov` and `table()` are those of the effects; `equations()` has the regressions behind them.

    `loglik` is the maximum of the joint log-likelihood of the mediators and the outcome, whatever the method.
    """

    def sensitivity(self, rho: ArrayLike | None = None, *, level: float = 0.95) -> Sensitivity:
        """The indirect effect if the errors of the mediator and the outcome had each correlation in `rho`."""
        return sensitivity(self.model.method, self._problem, self._fitted, self._inference, rho, level)

    def summary(self) -> Summary:
        return report.summary(self)

    def plot(self, kind: str = "paths") -> "Figure":
        """Draw the path diagram, or the `effects` with their intervals, their `posterior` or their `trace`."""
        from jaxmix.mediation.results import plots

        check_choice("kind", kind, ["paths", "effects", "posterior", "trace"])
        if kind == "trace":
            self._run("Trace plots")
        return super().plot() if kind == "effects" else getattr(plots, kind)(self)

    def to_arviz(self) -> Any:
        """The posterior and the sampler's records: an `InferenceData` on ArviZ 0.x, and a `DataTree` on 1.x."""
        run, arviz = self._run("ArviZ exports"), import_extra("arviz", "arviz")
        # xarray reads a slash as a path.
        names = [name.replace("/", "∕") for name in self.draws]
        chains = self.draws.to_numpy().T.reshape(len(names), *run.diverging.shape).copy()
        groups = {
            "posterior": dict(zip(names, chains, strict=True)),
            "sample_stats": {
                "diverging": run.diverging.copy(),
                "energy": run.energy.copy(),
                "n_steps": run.steps.copy(),
            },
        }
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def to_dict(self) -> dict[str, Any]:
        extra: dict[str, Any] = (
            {"failed_resamples": self.failed_resamples} if self.model.method.name == "bootstrap" else {}
        )
        if self._inference.run is not None:
            extra = {"diagnostics": self.diagnostics.to_dict("index"), "divergences": self.divergences}
        return {
            "method": self.model.method.name,
            "exposure": self.model.estimands.comparison,
            "effects": self.table().to_dict("index"),
            "proportion_mediated": self.proportion_mediated.to_dict("index"),
            **super().to_dict(),
            **extra,
        }
