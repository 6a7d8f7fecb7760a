"""The tidy tables of a study, from its tallies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.studies.questions import Test, name_of, null_holds
from jaxmix.studies.tally import Tally

COLUMNS = {
    "fits": ["model", "datasets", "failed", "singular", "undecided"],
    "estimates": [
        *["model", "term", "true", "mean_estimate", "bias", "bias_mcse", "rmse", "rmse_mcse"],
        *["empirical_se", "model_se", "coverage", "coverage_mcse", "coverage_lower", "coverage_upper"],
        *["fits", "failed"],
    ],
    "power": [
        *["model", "term", "true", "kind", "power", "mcse", "power_lower", "power_upper", "power_least", "power_most"],
        *["fits", "failed", "singular"],
    ],
    "selection": ["criterion", "model", "share", "mcse"],
}
LABEL_COLUMNS = ("model", "term", "criterion", "kind")
MAIN_VALUE = {"fits": "failed", "estimates": "bias", "power": "power", "selection": "share"}
RESERVED_NAMES = {"scenario", "n_obs", "replicate", "converged", "loglik", "nobs", "interpolated", "lower", "upper"}
_SHARE_LIMITS = ["share_lower", "share_upper"]
RESERVED_NAMES.update(*COLUMNS.values(), _SHARE_LIMITS)

Z = 1.96
"""Monte Carlo limits have the level 95%."""

Table = dict[str, NDArray[Any]]
"""Columns of one length. In pandas, building the tables would take as long as ten thousand fits."""


def build_tables(tallies: Mapping[int, Tally], tests: Sequence[Test] = ()) -> dict[str, Table]:
    """Return the four tables, each with a `scenario` column before its own."""
    scores = _Scores(tallies)
    with np.errstate(divide="ignore", invalid="ignore"):
        selected = scores.of("selected")
        selection = {"criterion": selected["term"], "share": selected["mean"], **_limits("share", selected)}
        tables = {
            "fits": _fits(scores.of("singular"), selected),
            "estimates": _estimates(scores),
            "power": _power(scores, tests),
            "selection": selected | selection,
        }
    columns = COLUMNS | {"selection": COLUMNS["selection"] + _SHARE_LIMITS}
    return {name: {column: table[column] for column in ["scenario", *columns[name]]} for name, table in tables.items()}


class _Scores:
    """Each score of each scenario, with its mean and that mean's Monte Carlo standard error."""

    def __init__(self, tallies: Mapping[int, Tally]) -> None:
        self._keys = [(number, *score) for number, tally in tallies.items() for score in tally.scores]
        self._row = {key: row for row, key in enumerate(self._keys)}
        scenario, model, self._quantity, term = (np.array(own, object) for own in zip(*self._keys, strict=True))
        fits, total, squares = np.hstack([(tally.fits, tally.total, tally.squares) for tally in tallies.values()])
        self._columns: Table = {
            "scenario": scenario.astype(int),
            "model": model,
            "term": term,
            "datasets": np.array([tallies[number].datasets for number in scenario]),
            "true": np.array([tallies[key[0]].true.get((key[1], key[3]), np.nan) for key in self._keys]),
            "fits": fits.astype(int),
            "total": total,
            "squares": squares,
            "mean": total / np.where(fits > 0, fits, np.nan),
            "mcse": squares**0.5 / np.where(fits > 1, fits, np.nan),
        }

    def of(self, quantity: str) -> Table:
        rows = self._quantity == quantity
        return {name: column[rows] for name, column in self._columns.items()}

    def beside(self, table: Table, quantity: str, by_term: bool = True) -> Table:
        """Another quantity for each row of a table: of its term, or of its model. NaN where there is none."""
        keys = zip(table["scenario"].tolist(), table["model"], table["term"], strict=True)
        rows = np.array([self._row.get((n, model, quantity, term * by_term), -1) for n, model, term in keys], int)
        numbers = {name: self._columns[name][rows] for name in ("fits", "total", "mean", "mcse")}
        return numbers if (rows >= 0).all() else {name: np.where(rows < 0, np.nan, v) for name, v in numbers.items()}


def _limits(name: str, score: Table) -> Table:
    """Wilson's limits, the p with |rate − p| = Z √(p(1 − p)/n). Unlike rate ± Z mcse, they hold near 0 and 1."""
    rate, shift = score["mean"], Z**2 / score["fits"]
    centre, margin = rate + shift / 2, (shift * rate * (1 - rate) + shift**2 / 4) ** 0.5
    return {
        f"{name}_lower": ((centre - margin) / (1 + shift)).clip(0, rate),
        f"{name}_upper": ((centre + margin) / (1 + shift)).clip(rate, 1),
    }


def _fits(singular: Table, selected: Table) -> Table:
    undecided = np.zeros(singular["scenario"].max() + 1, int)
    np.maximum.at(undecided, selected["scenario"], selected["datasets"] - selected["fits"])
    return singular | {
        "failed": singular["datasets"] - singular["fits"],
        "singular": singular["total"].astype(int),
        "undecided": undecided[singular["scenario"]],
    }


def _estimates(scores: _Scores) -> Table:
    estimate = scores.of("estimate")
    squared, se, covered = (scores.beside(estimate, quantity) for quantity in ("squared_error", "se", "covered"))
    fits, rmse = estimate["fits"], squared["mean"] ** 0.5
    converged = scores.beside(estimate, "singular", by_term=False)["fits"]
    deviation = (estimate["squares"] / np.where(fits > 1, fits - 1, np.nan)) ** 0.5
    return estimate | {
        "mean_estimate": estimate["mean"],
        "bias": estimate["mean"] - estimate["true"],
        "bias_mcse": deviation / fits**0.5,
        "rmse": rmse,
        "rmse_mcse": squared["mcse"] / (2 * np.where(rmse > 0, rmse, 1.0)),
        "empirical_se": deviation,
        "model_se": se["mean"],
        "coverage": covered["mean"],
        "coverage_mcse": covered["mcse"],
        **_limits("coverage", covered),
        # A coefficient fails also where a replicate cannot estimate it. A correlation may be undefined in a sound fit.
        "failed": estimate["datasets"] - np.where(np.isnan(se["fits"]), converged, fits),
    }


def _power(scores: _Scores, tests: Sequence[Test]) -> Table:
    rejected = scores.of("rejected")
    failed, true = rejected["datasets"] - rejected["fits"], rejected["true"]
    is_error = true == 0
    for test in (test for test in tests if not isinstance(test, str)):
        own = rejected["term"] == name_of(test)
        is_error[own] = null_holds(test, true[own])
    return rejected | {
        "kind": np.select([is_error, ~np.isnan(true)], ["type I error", "power"], "rejections"),
        "power": rejected["mean"],
        **_limits("power", rejected),
        "power_least": rejected["total"] / rejected["datasets"],
        "power_most": (rejected["total"] + failed) / rejected["datasets"],
        "failed": failed,
        "singular": scores.beside(rejected, "singular", by_term=False)["total"].astype(int),
    }
