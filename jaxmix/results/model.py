"""What every model offers, so that comparisons and studies need no branch per family."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike, NDArray

from jaxmix.data.frames import Rows, present_rows
from jaxmix.data.params import Params
from jaxmix.errors import DataError, ModelError, suggestion
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square
from jaxmix.numerics.arrays import Bools
from jaxmix.numerics.precision import InFloat64
from jaxmix.numerics.random import Seed
from jaxmix.results.batch import BatchFit
from jaxmix.results.datasets import Sampler, Source
from jaxmix.results.response import Pairing, ResponseForm

Covariates = Mapping[str, ArrayLike]

NO_LIKELIHOOD = (
    "GEE has no likelihood, so it has no likelihood-ratio test, AIC or BIC. Test its terms with anova() or "
    "joint_test(). jaxmix.compare gives the QIC if all the fits are by GEE, and of one family."
)


class Immutable(InFloat64):
    """Attributes are set once. What `cached_property` computed is left out of a pickle and computed again."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise AttributeError(f"{type(self).__name__}.{name} cannot be changed. Build a new model instead.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        cached = {name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in self.__dict__.items() if name not in cached}


class Model(Immutable, ABC):
    """A design, prepared once, to which any number of responses can be fitted."""

    rows: Rows
    discrete = False
    """Whether the response is a count or a category, so that the likelihood is a probability."""
    has_likelihood = True

    atoms: tuple[float, ...] = ()
    """The values that have a probability, in a response that otherwise has a density."""

    @property
    def nobs(self) -> int:
        """The number of rows that the model uses."""
        return len(self.rows)

    @property
    def estimand_notes(self) -> tuple[str, ...]:
        """What a reader of a study must know of the quantities that this model estimates."""
        return ()

    @property
    def marginal_scale(self) -> tuple[str, str] | None:
        """The family and link on which the coefficients are population averages, and so shared with other models."""
        return None

    @property
    def joint_tests(self) -> tuple[str, ...]:
        """The names of the tests of several estimates at once that a batch gives, and a study's `tests` may list."""
        return ()

    @abstractmethod
    def fit(self, y: ArrayLike | None = None) -> Any:
        """Fit the data's response, or a new one, and return a `Fit`."""

    @abstractmethod
    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> BatchFit:
        """Fit every row of `Y`, of shape (datasets, rows). A bad dataset is flagged and spoils no other.

        `covariates` gives predictor columns that differ between datasets, and `observed` the rows that each
        dataset has. Both have the shape (datasets, rows).
        """

    @abstractmethod
    def simulate(
        self, params: Params, n: int = 1, seed: Seed = 0, *, start: int = 0, covariates: Covariates | None = None
    ) -> NDArray[Any]:
        """Draw datasets `start` to `start + n - 1` of a seed, as an array of shape (n, rows)."""

    def has_pipeline(self, varied: Mapping[str, Any]) -> bool:
        """Whether `sampler` and `fit_source` exist, and can be compiled where the `varied` columns differ.

        Each of those comes with the labels that its codes stand for, or with None for numbers.
        """
        return False

    def sampler(self, params: Params, varied: Collection[str] = ()) -> Sampler:
        """The model as a tree of arrays that draws what `simulate` does, in NumPy or in compiled code."""
        raise NotImplementedError

    def fit_source(self, source: Source, on_device: bool) -> "BatchFit":
        """`fit_many` for checked datasets: in NumPy around compiled descents, or wholly `on_device`."""
        raise NotImplementedError

    @abstractmethod
    def true_values(self, params: Params) -> dict[str, float]:
        """What a batch fit estimates when `params` generate the data, under the batch fit's names."""

    @property
    def response_form(self) -> ResponseForm:
        """The trials, weights and coding of the response."""
        return ResponseForm()

    def check_same_measure(self, other: "Model") -> None:
        """Refuse to set a density beside a probability, or either beside no likelihood."""
        if not (self.has_likelihood and other.has_likelihood):
            raise ModelError(NO_LIKELIHOOD)
        if other.discrete != self.discrete:
            raise ModelError(
                "The likelihood of a linear model, or of one for amounts or proportions, is a density, and that of a "
                "model for counts or categories is a probability, so they cannot be compared. Judge each by its "
                "residuals."
            )
        for value in (*self.atoms, *other.atoms):
            if self.has_density_at(value) or other.has_density_at(value):
                raise ModelError(
                    f"One model gives a response of {value:g} a probability, and the other gives it a density, so "
                    "their likelihoods cannot be compared. Judge each by its residuals."
                )

    def has_density_at(self, value: float) -> bool:
        """Whether a response can take this value, which is none of the `atoms`."""
        return value not in self.atoms

    def comparable_with(self, models: Sequence["Model"]) -> tuple["Model", str | None]:
        """Return a model whose likelihood can be set beside those of `models`, and a note if it is another one."""
        for model in models:
            self.check_same_measure(model)
        return self, None

    def check_contains(self, smaller: "Model", pairing: Pairing) -> None:
        """Raise `ModelError` where `smaller` is known not to be a special case of this model."""
        return

    def null_distribution(self, smaller: Any, pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        """That of the likelihood ratio against a model that this one contains, or None if it needs a bootstrap."""
        return chi_square(df)

    def _variation(
        self, datasets: int, covariates: Covariates | None, observed: ArrayLike | None = None
    ) -> tuple[dict[str, NDArray[Any]], Bools | None]:
        """Check the `covariates` and `observed` of a batch, and cut them to the rows in use."""

        def per_dataset(values: ArrayLike, what: str, dtype: Any) -> NDArray[Any]:
            array = self.rows.align(values, what, leading=1, dtype=dtype)
            if array.shape != (datasets, self.nobs):
                raise DataError(f"{what} must have shape {(datasets, self.nobs)}, not {array.shape}.")
            return array

        for name in covariates or {}:
            if name not in self.rows.frame:
                raise DataError(f"The model uses no column '{name}'. {suggestion(name, self.rows.frame)}")
        checked = {name: per_dataset(v, f"covariates['{name}']", None) for name, v in (covariates or {}).items()}
        return checked, None if observed is None else present_rows(per_dataset(observed, "observed", None))
