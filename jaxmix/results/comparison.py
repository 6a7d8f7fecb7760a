"""Comparing fits to the same rows: information criteria and likelihood-ratio tests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxmix.errors import ConvergenceWarning, ModelError, check_choice, warn
from jaxmix.inference.likelihood_ratio import (
    BOOTSTRAP_DATASETS,
    NullDistribution,
    bootstrap_distribution,
    chi_square,
    likelihood_ratio,
)
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.progress import counted
from jaxmix.results.alignment import pair_data
from jaxmix.results.batch import BatchFit
from jaxmix.results.coefficient_ratio import CoefficientRatio
from jaxmix.results.fit import Fit
from jaxmix.results.resampling import simulate_in_chunks
from jaxmix.results.response import Pairing
from jaxmix.results.summary import Summarized, Summary


class Comparison(Summarized, pd.DataFrame):
    """A DataFrame that prints compactly: the models by number, and the notes in `attrs["notes"]` below."""

    def summary(self) -> Summary:
        legend = {str(number): label for number, label in enumerate(self.index, 1)}
        table = pd.DataFrame(self).set_axis(list(legend))
        for number in table.index[table.pop("singular")] if "singular" in table else ():
            legend[number] = f"{legend[number]} (singular)"
        criteria = [name for name in table if f"delta_{name}" in table and f"weight_{name}" in table]
        standing = pd.DataFrame(index=table.index)
        for name in criteria:
            pairs = zip(table.pop(f"delta_{name}"), table.pop(f"weight_{name}"), strict=True)
            standing[name] = ["" if np.isnan(delta) else f"{delta:.2f} ({weight:.3f})" for delta, weight in pairs]
        tables = {"Smaller is better": table, **({"Distance from the best (weight)": standing} if criteria else {})}
        return Summary.of("Model comparison", legend, tables, self.attrs.get("notes", ()))


@dataclass(frozen=True, repr=False)
class LikelihoodRatioTest(Summarized):
    """Twice the gain in log-likelihood, the number of extra parameters, and the p-value with its method."""

    statistic: float
    df: int
    p: float
    method: str
    smaller: str
    larger: str
    notes: tuple[str, ...]

    def summary(self) -> Summary:
        facts = {"Smaller": self.smaller, "Larger": self.larger, "Method": self.method}
        table = pd.DataFrame({"statistic": [self.statistic], "df": [self.df], "p": [self.p]}, index=[""])
        return Summary.of("Likelihood-ratio test", facts, {"Result": table}, self.notes)


@in_float64
def compare(
    *fits: Fit, names: Sequence[str] | None = None, criteria: Sequence[str] = ("AIC", "AICc", "BIC")
) -> Comparison:
    """Tabulate fits to the same data, in the order given, and mark those that are `singular`.

    The criteria are AIC, AICc, BIC, GIC (whose penalty is √n a parameter) and, for linear mixed models, the
    conditional cAIC. Each comes with `delta_`, its distance from the best, and `weight_`, the share
    exp(−delta / 2) of the total. REML fits with different fixed effects are refitted by ML, and a note says so.
    Fits by GEE have no likelihood, and are compared by QIC in place of the `criteria`.
    """
    if names is not None and len(names) != len(fits):
        raise ModelError(f"Give one name for each of the {len(fits)} fits, not {len(names)}.")
    if fits and all(isinstance(fit, Fit) and not fit.model.has_likelihood for fit in fits):
        return fits[0].compare_without_likelihood(fits, names)
    aligned, notes = _on_equal_terms(fits)
    criteria = [criteria] if isinstance(criteria, str) else criteria
    columns = {"parameters": [fit.npar for fit in aligned], "loglik": [fit.loglik for fit in aligned]}
    values = {name: np.array([fit.criterion(name) for fit in aligned]) for name in criteria}
    with np.errstate(invalid="ignore"):
        deltas = {f"delta_{name}": value - np.fmin.reduce(value) for name, value in values.items()}
        weights = {
            key.replace("delta", "weight"): np.exp(-delta / 2) / np.nansum(np.exp(-delta / 2))
            for key, delta in deltas.items()
        }
    labels = pd.Index([fit.label for fit in fits] if names is None else names, name="model")
    singular = [fit.singular for fit in aligned]
    if "cAIC" in values and np.isnan(values["cAIC"]).any():
        notes.append("A fit whose σ is zero has no cAIC, so the distances and weights are among the others.")
    if any(singular):
        notes.append("A singular fit lies on a boundary, and the criteria still count all its parameters.")
    table = Comparison({**columns, **values, **deltas, **weights, "singular": singular}, index=labels)
    n = aligned[0].sample_size
    table.attrs["notes"] = [
        *notes,
        f"The criteria use n = {n:,}, the number of {'rows' if n == aligned[0].nobs else 'groups'}.",
    ]
    return table


@in_float64
def lrt(
    smaller: Fit, larger: Fit, *, method: str = "auto", n: int = BOOTSTRAP_DATASETS, seed: Seed = 0
) -> LikelihoodRatioTest:
    """Test a model against a larger one that contains it.

    `auto` takes the chi-square, but for coefficients that few clusters determine it takes an F distribution. Where the
    smaller model lies on a boundary of the larger, as when a variance is zero, it takes the null distribution that the
    family knows, or else the bootstrap. `bootstrap` simulates `n` datasets from the smaller fit, and `chi2` is the
    plain chi-square.
    """
    check_choice("method", method, ["auto", "bootstrap", "chi2"])
    restricted = larger if getattr(larger, "reml", False) else None
    (smaller, larger), notes = _on_equal_terms([smaller, larger])
    df = larger.npar - smaller.npar
    if df < 1:
        raise ModelError(
            f"The second model must have more parameters than the first, but has {larger.npar} against "
            f"{smaller.npar}. Give the smaller model first, or use jaxmix.compare for models that are not nested."
        )
    pairing = pair_data(larger, smaller)
    larger.check_contains(smaller, pairing)
    statistic = float(likelihood_ratio(smaller.loglik, larger.loglik))
    if np.isnan(statistic):
        raise ModelError("The larger model fits worse, so it does not contain the smaller one. Use jaxmix.compare.")
    null = chi_square(df) if method == "chi2" else None
    if method == "auto":
        ratio = CoefficientRatio.between(larger.model, smaller.model, pairing, df)
        null = (
            ratio.of_fit(larger, restricted)
            if ratio
            else larger.model.null_distribution(smaller.model, pairing, df, seed)
        )
    null = null or _bootstrap(smaller, larger, pairing, n, seed)
    p = float(null.p(statistic))
    return LikelihoodRatioTest(statistic, df, p, null.method, smaller.label, larger.label, tuple(notes))


def batch_likelihood_ratio(smaller: BatchFit, larger: BatchFit) -> Floats:
    """Each dataset's statistic, or NaN where a fit failed or `lrt` would refuse the pair."""
    usable = smaller.converged & larger.converged & (np.asarray(larger.npar) > smaller.npar) & larger.contains(smaller)
    return np.where(usable, likelihood_ratio(smaller.loglik, larger.loglik), np.nan)


def null_statistics(smaller: BatchFit, larger: BatchFit) -> Floats:
    """The statistics of a bootstrap's datasets. One whose larger model fits worse counts, as it does not reject."""
    return np.where(smaller.converged & larger.converged, 2 * (larger.loglik - smaller.loglik), np.nan)


def _bootstrap(smaller: Fit, larger: Fit, pairing: Pairing, n: int, seed: Seed) -> NullDistribution:
    statistics = []
    for responses in simulate_in_chunks(smaller, n, seed):
        counts = pairing.recode(smaller.model.response_form.to_counts(responses)).take(pairing.order, axis=1)
        recoded = larger.model.response_form.from_counts(counts)
        jobs = [(smaller.settled_model, responses), (larger.settled_model, recoded)]
        statistics.append(null_statistics(*(model.fit_many(own) for model, own in counted(jobs, "models"))))
    return bootstrap_distribution(np.concatenate(statistics))


def _on_equal_terms(fits: Sequence[Fit]) -> tuple[list[Fit], list[str]]:
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise ModelError("Give the fits as separate arguments, as in compare(fit1, fit2).")
    orders = [np.arange(fits[0].nobs), *(pair_data(fits[0], fit).order for fit in fits[1:])]
    aligned, notes = comparable_fits(fits, orders)
    for fit in aligned:
        if not fit.converged:
            notes.append(f"'{fit.label}' did not converge, so its log-likelihood may be too low.")
            warn(notes[-1], ConvergenceWarning)
    return aligned, notes


def comparable_fits(fits: Sequence[Fit], orders: Sequence[Ints]) -> tuple[list[Fit], list[str]]:
    """The fits, redone where their likelihoods cannot be compared, and notes on that. `orders` pair their rows."""
    models = [fit.model_in_order(order) for fit, order in zip(fits, orders, strict=True)]
    aligned, notes = list(fits), []
    for index, fit in enumerate(fits):
        model, note = models[index].comparable_with(models)
        if model is not models[index]:
            in_order = models[index] is fit.settled_model
            aligned[index] = model.fit(fit.response if in_order else fit.response[orders[index]])
        if note and note not in notes:
            notes.append(note)
    return aligned, notes
