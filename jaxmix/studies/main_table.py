"""The table that answers a study's question, for `jaxmix.table`."""

import pandas as pd

from jaxmix.studies.report import separating
from jaxmix.studies.summary import Study
from jaxmix.studies.tables import LABEL_COLUMNS

_SHOWN = {
    "power": ["power", "mcse", "power_lower", "power_upper", "failed"],
    "selection": ["share", "mcse"],
    "estimates": ["true", "mean_estimate", "bias", "bias_mcse", "rmse", "coverage", "failed"],
}


def main_table(result: Study) -> pd.DataFrame:
    """The power or, without tests, the shares selected or the estimates. The longest axis of the grid runs down."""
    name = next((name for name in _SHOWN if len(result.wide(name))), "estimates")
    table, manifest = result.wide(name), result.manifest
    given = [label for label in ("criterion", "term") if label in table]
    axes = [label for label in result.labels_of(name) if label not in LABEL_COLUMNS]
    axes = sorted(separating(table, given, ["model", *axes]), key=lambda label: table[label].nunique())
    shown = _SHOWN[name] + ["kind"] * bool(name == "power" and (table["kind"] != "power").any())
    main = table.set_index([*given, *axes])[shown]
    main.attrs["level"] = 0.95
    main.attrs["notes"] = [
        f"{manifest['replicates']:,} replicates of each scenario. MCSE is the Monte Carlo standard error.",
        *[f"Tests at alpha = {manifest['alpha']:g}, with Wilson's limits for the rate."] * (name == "power"),
        *["Rates are among the fits that succeeded."] * bool(result.wide("fits")["failed"].any()),
        *["The study is unfinished, and these are its results so far."] * (not result.complete),
    ]
    return main
