"""The `report` section of a study: checking it, and choosing the rows that its tables and figures show."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, listed
from jaxmix.io.files import read_table
from jaxmix.studies import keys
from jaxmix.studies.description import describe
from jaxmix.studies.sample_size import size_variable
from jaxmix.studies.specification import Specification
from jaxmix.studies.tables import COLUMNS, LABEL_COLUMNS, MAIN_VALUE

_FILE_NAME = re.compile(r"\w[\w.\- ]{0,80}")


def read_report(specification: Specification, scenarios: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Check the section against the scenarios, and return it with its defaults and its published values."""
    stated = specification.stated.get("report", {})
    report = keys.table(stated, "report", optional=["labels", "tables", "figures", "sample_size"])
    frame = pd.DataFrame(scenarios).rename_axis("scenario").reset_index()
    default = ["scenario", *frame.columns[2:], "n_obs"]
    labels = _columns(report.get("labels", default), "report.labels", list(frame))
    if not labels or frame.duplicated(labels).any():
        raise ModelError(f"report.labels must tell all the scenarios apart. Add to it from {listed(frame)}.")

    analysis = specification.analysis
    known = {**frame.to_dict("list"), "model": list(specification.scenarios[0].candidates)}
    known["criterion"] = list(analysis.criteria)
    present = {"fits": True, "estimates": True, "power": analysis.tests or analysis.lrt, "selection": analysis.criteria}
    tables = [name for name in COLUMNS if present[name]]
    checked: dict[str, Any] = {"labels": labels, "tables": [], "figures": [], "sample_size": None}
    for index, view in enumerate(keys.as_list(report.get("tables", []))):
        checked["tables"].append(_table(view, f"report.tables[{index}]", known, tables, specification))
    for index, view in enumerate(keys.as_list(report.get("figures", []))):
        checked["figures"].append(_figure(view, f"report.figures[{index}]", known, tables))
    for part, key in [("tables", "title"), ("figures", "name")]:
        if len({view[key].casefold() for view in checked[part]}) < len(checked[part]):
            raise ModelError(f"Each of report.{part} needs a {key} of its own.")
    if "sample_size" in report:
        wanted = keys.table(report["sample_size"], "report.sample_size", optional=["power", "along", "term"])
        keys.probability(wanted.get("power", 0.8), "report.sample_size.power")
        with keys.at_key("report.sample_size"):
            keys.choice("power", "The table", tables)
            size_variable(frame, specification.axes, wanted.get("along"))
        checked["sample_size"] = wanted
    return describe(checked)


def terms_in(report: Mapping[str, Any]) -> dict[str, list[str]]:
    """The terms that a checked report names, by key. Only a first fit can tell whether they exist."""
    places = {
        f"report.{part}[{index}].where.term": view["where"]
        for part in ["tables", "figures"]
        for index, view in enumerate(report[part])
    }
    places["report.sample_size.term"] = report["sample_size"] or {}
    return {key: keys.as_list(place["term"]) for key, place in places.items() if "term" in place}


def _view(view: dict[str, Any], key: str, known: Mapping[str, list], tables: list[str]) -> tuple[list[str], list[str]]:
    """Check `table` and `where`, and return the columns that label that table's rows and those that hold values."""
    own = COLUMNS[keys.choice(view["table"], f"{key}.table", tables)]
    labels = [*(name for name in known if name not in LABEL_COLUMNS), *(n for n in own if n in LABEL_COLUMNS)]
    where = keys.table(view.get("where", {}), f"{key}.where", optional=labels)
    view["where"] = {name: keys.as_list(values) for name, values in where.items()}
    for name, values in view["where"].items():
        for value in values:
            if name not in known:
                keys.text(value, f"{key}.where.{name}")
            elif value not in known[name]:
                options = listed(dict.fromkeys(known[name]), 12)
                raise ModelError(f"{key}.where.{name} cannot be {value!r}. Choose from {options}.")
    return labels, [name for name in own if name not in LABEL_COLUMNS]


def _columns(value: Any, key: str, options: list[str]) -> list[str]:
    return [keys.choice(name, key, options) for name in keys.texts(value, key)]


def _table(view: Any, key: str, known: Mapping[str, list], tables: list[str], study: Specification) -> dict[str, Any]:
    view = keys.table(view, key, ["title", "table", "rows", "columns"], ["where", "value", "percent", "published"])
    labels, values = _view(view, key, known, tables)
    keys.text(view["title"], f"{key}.title")
    view["value"] = keys.choice(view.get("value", MAIN_VALUE[view["table"]]), f"{key}.value", values)
    view["percent"] = keys.flag(view.get("percent", False), f"{key}.percent")
    view["rows"] = _columns(view["rows"], f"{key}.rows", labels)
    view["columns"] = _columns(view["columns"], f"{key}.columns", [n for n in labels if n not in view["rows"]])
    if not view["rows"] or not view["columns"]:
        raise ModelError(f"{key} needs at least one name in rows and one in columns.")
    if "published" in view:
        path = study.folder / keys.text(view["published"], f"{key}.published")
        with keys.at_key(f"{key}.published"):
            published = read_table(path).dropna().to_dict("list")
        view["published"] = keys.table(published, f"{key}.published", [view["value"]], labels)
        for value in published[view["value"]]:
            keys.number(value, f"{key}.published: '{view['value']}'")
    return view


def _figure(view: Any, key: str, known: Mapping[str, list], tables: list[str]) -> dict[str, Any]:
    texts = ["title", "x_label", "y_label"]
    view = keys.table(view, key, ["name", "table"], ["where", "x", "y", "lines", "panels", *texts])
    labels, values = _view(view, key, known, tables)
    if not _FILE_NAME.fullmatch(keys.text(view["name"], f"{key}.name")):
        raise ModelError(f"{key}.name must be a plain file name without a folder, not {view['name']!r}.")
    for name in set(view).intersection(texts):
        keys.text(view[name], f"{key}.{name}")
    for name, options in [("x", labels), ("y", values)]:
        if name in view:
            keys.choice(view[name], f"{key}.{name}", options)
    return view | {name: _columns(view[name], f"{key}.{name}", labels) for name in ["lines", "panels"] if name in view}


def choose_rows(table: pd.DataFrame, where: Mapping[str, Any]) -> pd.DataFrame:
    """Keep the rows with one of the listed values in each column, in the order in which the values are listed."""
    ranks = []
    for name, values in where.items():
        rank = {value: index for index, value in enumerate(keys.as_list(values))}
        ranks.append(np.array([rank.get(value, -1) for value in table[keys.choice(name, "where", table.columns)]]))
    order = np.lexsort([np.arange(len(table)), *reversed(ranks)])
    return table.iloc[order[np.all([rank[order] >= 0 for rank in ranks], axis=0)] if ranks else order]


def separating(table: pd.DataFrame, given: Sequence[str], labels: Sequence[str]) -> list[str]:
    """The labels that must be added to `given` to tell the rows apart."""
    added: list[str] = []
    for name in labels:
        before = len(table.drop_duplicates([*given, *added])) if given or added else 1
        if name not in given and len(table.drop_duplicates([*given, *added, name])) > before:
            added.append(name)
    return added


def cross_table(table: pd.DataFrame, view: Mapping[str, Any], labels: Sequence[str]) -> pd.DataFrame:
    """Lay a table's values out as text, with the published ones in brackets."""
    rows = choose_rows(table, view["where"])
    value, columns = view["value"], view["columns"]
    index = [*view["rows"], *separating(rows, [*view["rows"], *columns], labels)]

    def written(number: float) -> str:
        return "" if pd.isna(number) else f"{100 * number:.1f}" if view["percent"] else f"{number:.4g}"

    cells = [written(number) for number in rows[value]]
    if "published" in view:
        shared = [name for name in view["published"] if name != value]
        found = zip(*(view["published"][name] for name in shared), strict=True)
        published = dict(zip(found, view["published"][value], strict=False))
        beside = [published.get(key) for key in rows[shared].itertuples(index=False, name=None)]
        cells = [a + ("" if b is None else f"({written(b)})".rjust(7)) for a, b in zip(cells, beside, strict=True)]
    wide = rows[[*index, *columns]].assign(**{value: cells}).pivot(index=index, columns=columns, values=value)
    in_order = [rows.set_index(names).index.unique() for names in (index, columns)]
    return wide.reindex(index=in_order[0], columns=in_order[1]).fillna("")
