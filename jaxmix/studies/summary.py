"""The printed summary of a study."""

import math
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jaxmix.results.summary import Summary
from jaxmix.studies.report import cross_table, separating
from jaxmix.studies.tables import LABEL_COLUMNS

MOST_ROWS = 48

_RATES = ("power", "mcse", "power_lower", "power_upper", "power_least", "power_most", "coverage", "coverage_mcse")


class Study(Protocol):
    """What the summary reads of a `StudyResult`."""

    title: str
    complete: bool
    manifest: dict[str, Any]
    scenarios: pd.DataFrame

    @property
    def reasons(self) -> pd.DataFrame: ...

    def wide(self, table: str) -> pd.DataFrame: ...

    def labels_of(self, table: str) -> list[str]: ...

    def sample_size(self, power: float = 0.8) -> pd.DataFrame: ...


def summarize(result: Study) -> Summary:
    fits = result.wide("fits")
    notes = [*result.manifest["notes"], *result.manifest.get("notes_on_format", ())]
    facts = {
        "Scenarios": f"{len(result.scenarios):,}",
        "Replicates of each": f"{result.manifest['replicates']:,}",
        "Seed": result.manifest["seed"],
        "Fits": "{:,}, of which {:,} failed and {:,} are singular".format(
            *fits[["datasets", "failed", "singular"]].sum()
        ),
    }
    if isinstance(candidates := result.manifest["specification"].get("candidates"), dict):
        facts |= {f"Model {name}": formula for name, formula in candidates.items() if isinstance(formula, str)}
    if not result.complete:
        facts["Unfinished"] = "these are the results so far. Run the study again to go on"
    report = result.manifest["report"]
    tables = {
        view["title"]: cross_table(result.wide(view["table"]), view, result.labels_of(view["table"]))
        for view in report["tables"]
    } or _main_tables(result)
    if report["sample_size"] is not None:
        sizes = result.sample_size(**report["sample_size"])
        title = f"Smallest sample with power {report['sample_size'].get('power', 0.8):g}"
        labelled = sizes.set_index(list(sizes.columns[: sizes.columns.get_loc("term") + 1]))
        tables[title] = _written(labelled.drop(columns="reason"), result.manifest["replicates"])
        notes += sizes.attrs.get("notes", [])
        blank = labelled["reason"][labelled["reason"] != ""].head(MOST_ROWS)
        notes += [f"For {', '.join(map(str, labels))}, {reason}." for labels, reason in blank.items()]
        notes.append(
            "The smallest sample is a size on the grid. Where none has the power it is blank, and the power shown is "
            "that of the largest. 'interpolated' lies between two sizes on the grid, and 'lower' and 'upper' are its "
            "95% Monte Carlo limits."
        )
    if (largest := result.wide("selection")["mcse"].max()) > 0:
        notes.append(f"The shares selected have Monte Carlo standard errors of up to {100 * largest:.2g} points.")
    tables |= _fit_tables(result, fits) | {"Why fits failed": result.reasons.set_index(["model", "reason"])}
    notes += _failure_notes(fits, result.wide("power"))
    for title, table in list(tables.items()):
        if len(table) > MOST_ROWS:
            tables[title] = table.head(MOST_ROWS)
            notes.append(f"'{title}' shows the first {MOST_ROWS} of its {len(table):,} rows.")
    return Summary.of(result.title, facts, {title: table for title, table in tables.items() if table.size}, notes)


def _failure_notes(fits: pd.DataFrame, power: pd.DataFrame) -> list[str]:
    notes = []
    if fits["failed"].any() or fits["undecided"].any() or power["failed"].any():
        notes.append(
            "Failed fits count neither as rejections nor as non-rejections: every rate is among the fits that "
            "succeeded, and shares are among the datasets that all candidates fitted. power_least and power_most "
            "are the power if none or all of the failed fits had rejected."
        )
    if (power["failed"].to_numpy() > power.merge(fits, "left", ["scenario", "model"])["failed_y"]).any():
        notes.append(
            "A test fails also where its model was fitted but cannot answer it, as when an empty cell leaves a "
            "coefficient without an estimate."
        )
    for lost in fits[fits["failed"] == fits["datasets"]].drop_duplicates("model").itertuples():
        notes.append(
            f"Every fit of '{lost.model}' failed in scenario {lost.scenario}. To see why, fit that model by itself to "
            f"the result's dataset({lost.scenario}, 0)."
        )
    return notes


def _main_tables(result: Study) -> dict[str, pd.DataFrame]:
    alpha = result.manifest["alpha"]
    power, estimates, selection = (result.wide(name) for name in ["power", "estimates", "selection"])
    tables = {}
    if len(power):
        bounds = ["power_least", "power_most"] if power["failed"].any() else []
        columns = ["true", "kind", "power", "mcse", "power_lower", "power_upper", *bounds, "failed"]
        tables[f"Rejections at alpha = {alpha:g}"] = _labelled(result, "power", power, columns)
    if len(selection):
        order = {"criterion": list(selection["criterion"].unique())}
        view = {"where": order, "value": "share", "percent": True, "rows": ["criterion"], "columns": ["model"]}
        tables["Selected, in percent"] = cross_table(selection, view, result.labels_of("selection"))
    if isinstance(tests := result.manifest["specification"].get("tests"), list | str | dict) and tests:
        estimates = estimates[estimates["term"].isin(power["term"])]
    columns = ["true", "mean_estimate", "bias", "bias_mcse", "rmse", "coverage", "coverage_mcse"]
    title = f"Estimates, with the coverage of {100 * (1 - alpha):.4g}% intervals" if len(power) else "Estimates"
    return tables | {title: _labelled(result, "estimates", estimates, columns)}


def _fit_tables(result: Study, fits: pd.DataFrame) -> dict[str, pd.DataFrame]:
    columns = ["datasets", "failed", "singular"]
    if len(fits) <= MOST_ROWS:
        return {"Fits": _labelled(result, "fits", fits, columns)}
    failing = fits[fits["failed"] > 0].sort_values("failed", ascending=False, kind="stable")
    return {
        "Fits of all scenarios": fits.groupby("model", sort=False)[columns].sum(),
        "Scenarios with failed fits": failing.set_index(result.labels_of("fits"))[columns],
    }


def _labelled(result: Study, name: str, table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Index a table by the labels that tell its rows apart, with the curves of one term standing together."""
    given = ["term"] if "term" in table else []
    labels = [label for label in result.labels_of(name) if label not in LABEL_COLUMNS]
    index = [*given, *separating(table, given, ["model", *labels])] or ["model"]
    ranks = {f"rank of {label}": pd.factorize(table[label])[0] for label in index}
    ordered = table.assign(**ranks).sort_values(list(ranks))
    return _written(ordered.set_index(index)[columns].dropna(axis="columns", how="all"), result.manifest["replicates"])


def _written(table: pd.DataFrame, replicates: int) -> pd.DataFrame:
    """Write no more digits than a simulation can vouch for: about two of a value's Monte Carlo standard error."""
    rate_places = max(3, math.ceil(1 + math.log10(replicates) / 2))
    errors = table["bias_mcse"] if "bias_mcse" in table else pd.Series(np.nan, table.index)
    places = 1 - np.floor(np.log10(errors.where(errors > 0).groupby(level=0, sort=False).transform("median")))

    def written(name: str, value: float, decimals: float) -> str:
        if pd.isna(value):
            return ""
        if name in _RATES:
            return f"{value:.{rate_places}f}"
        if name != "true" and 0 <= decimals <= 7:
            return f"{value:.{int(decimals)}f}"
        return f"{value:.{4 if abs(value) < 1e4 else 7}g}"

    floats = [name for name in table if table[name].dtype.kind == "f"]
    cells = {name: [written(name, *pair) for pair in zip(table[name], places, strict=True)] for name in floats}
    return table.assign(**cells)
