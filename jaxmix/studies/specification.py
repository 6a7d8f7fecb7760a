"""Reading and checking what a study is to do, from a TOML file or from arguments."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.io.files import read_relationships, read_table
from jaxmix.results.fit import Fit
from jaxmix.results.model import Model
from jaxmix.studies import keys, recipes
from jaxmix.studies.analysis import Analysis, read_analysis
from jaxmix.studies.description import digest
from jaxmix.studies.grid import Grid, Point, substitute
from jaxmix.studies.scenario import Scenario
from jaxmix.studies.tables import RESERVED_NAMES

MOST_DATASETS = 10_000_000_000

_SETUP = ("design", "covariates", "missing", "model", "candidates")
_PER_SCENARIO = (*_SETUP, "params", "generator", "truth")
COMPUTED = ("seed", "grid", "derived", "pilot", *_PER_SCENARIO, "criteria", "tests", "alpha", "lrt")
KEYS = ("title", "replicates", *COMPUTED, "df", "report")


@dataclass(frozen=True)
class Specification:
    """A checked study. `files` are the data that it read, and `labels` the grid values of each scenario."""

    stated: dict[str, Any]
    folder: Path
    files: list[pd.DataFrame]
    pilot_response: Any
    replicates: int
    seed: int
    axes: dict[str, list[str]]
    analysis: Analysis
    scenarios: list[Scenario]
    labels: list[dict[str, Any]]

    def with_df(self, df: str) -> Self:
        analysis = self.analysis._replace(df=df)
        return replace(self, analysis=analysis, scenarios=[replace(one, analysis=analysis) for one in self.scenarios])


def specify(stated: Mapping[str, Any], folder: Path) -> Specification:
    """Check every key, read the files, fit the pilot, and list the distinct scenarios."""
    stated = {key: value for key, value in keys.table(stated, "", optional=KEYS).items() if value is not None}
    keys.text(stated.get("title", ""), "title")
    replicates = keys.whole(stated.get("replicates", 1000), "replicates")
    seed = keys.whole(stated.get("seed", 0), "seed", least=0)
    grid = Grid(stated.get("grid", {}), stated.get("derived", {}), RESERVED_NAMES)
    files = _Files(folder)
    model, pilot = _model_and_pilot(stated, grid, files)
    template = _template(stated, grid, model, pilot)
    analysis = read_analysis(stated, list(template["candidates"]))

    used = {key: grid.variables_in(template[key], key) for key in _PER_SCENARIO}
    in_setup, in_scenario = (set().union(*(used[key] for key in part)) for part in (_SETUP, _PER_SCENARIO))
    grid.check_used(in_scenario)
    distinct: dict[str, Point] = {}
    for point in grid.points:
        distinct.setdefault(grid.signature(point, in_scenario), point)
    if len(distinct) * replicates > MOST_DATASETS:
        raise SizeLimitError(f"The study has {len(distinct) * replicates:,} datasets; the limit is {MOST_DATASETS:,}.")

    scenarios = []
    for number, point in enumerate(distinct.values()):
        parts = substitute(template, point)
        parts["design"] = _completed_design(parts, files)
        parts["model"] = parts["model"] and files.with_known(parts["model"], "model")
        parts["candidates"] = {
            name: files.with_known(own, f"candidates.{name}") for name, own in parts["candidates"].items()
        }
        parts["params"] = _true_params(*parts["params"])
        # A scenario's stream depends on its own values alone, so adding others to the grid leaves its datasets alone.
        stream = int(digest(grid.signature(point, grid.stated))[:16], 16)
        scenarios.append(Scenario(number, point, (seed, stream), grid.signature(point, in_setup), analysis, **parts))

    frames, labels = list(files.frames.values()), [grid.labels(scenario.point) for scenario in scenarios]
    response = None if pilot is None else pilot.response
    return Specification(stated, folder, frames, response, replicates, seed, grid.axes, analysis, scenarios, labels)


class _Files:
    """The data files that a study names, each read once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.frames: dict[str, pd.DataFrame] = {}

    def read(self, value: Any, key: str, labels: list[str], reader: Callable[..., Any] = read_table) -> Any:
        """Read a path, or a table with a `file` and the options of `read_table`. Data in memory pass through."""
        value = {"file": value} if isinstance(value, str | os.PathLike) else value
        if not isinstance(value, Mapping) or not isinstance(value.get("file"), str | os.PathLike):
            return value
        options = dict(value)
        path = self._folder / Path(options.pop("file")).expanduser()
        keys.arguments(read_table, options, key, given=["source"])
        options.setdefault("labels", labels or None)
        if (name := digest([path, options])) not in self.frames:
            with keys.at_key(key):
                try:
                    self.frames[name] = reader(path, **options)
                except DataError as error:
                    raise DataError(_in_study_terms(str(error), path.name)) from error
        return self.frames[name]

    def with_known(self, recipe: recipes.Recipe, key: str) -> recipes.Recipe:
        """Read a model's matrices and pedigrees."""
        if not isinstance(recipe.get("known"), Mapping):
            return recipe
        files = recipe["known"].items()
        return recipe | {
            "known": {name: self.read(own, f"{key}.known.{name}", [], read_relationships) for name, own in files}
        }


def _in_study_terms(message: str, file: str) -> str:
    """A study keeps the reader's options beside each file, since they decide its results."""
    examples = {"encoding": "cp1252", "decimal": ",", "sheet": "Sheet1"}
    return re.sub(
        r"with --(encoding|decimal|sheet)\b[^()]*\(in Python, \w+=\)",
        lambda found: f'beside the file, as in {{ file = "{file}", {found[1]} = "{examples[found[1]]}" }}',
        message,
    )


def _model_and_pilot(stated: Mapping[str, Any], grid: Grid, files: _Files) -> tuple[recipes.Recipe | None, Fit | None]:
    """The true model, which may come from the pilot, and the pilot's fit, which may be that model's."""
    pilot, given = stated.get("pilot"), stated.get("model")
    given = recipes.pilot_recipe(pilot) if given is None and isinstance(pilot, Fit) else given
    model = None if given is None else recipes.model_recipe(given, "model")
    if model is None and (pilot is not None or "generator" not in stated or "candidates" not in stated):
        raise ModelError("The key 'model' is missing. It names the model that generates the data.")
    if pilot is not None and not isinstance(pilot, Fit):
        assert model is not None
        if grid.variables_in(model, "model"):
            raise ModelError("model is fitted once to the pilot, so it cannot refer to the grid. Use candidates.")
        labels = recipes.label_columns({"model": model})
        built = recipes.build_model(files.with_known(model, "model"), files.read(pilot, "pilot", labels), "model")
        with keys.at_key("pilot"):
            pilot = built.fit()
    if pilot is not None and not pilot.converged:
        raise ModelError("pilot: The fit did not converge, so its estimates cannot serve as true parameters.")
    if pilot is None and "params" not in stated and "generator" not in stated:
        raise ModelError("The key 'params' is missing. State the true parameters, or give a pilot.")
    return model, pilot


def _template(stated: Mapping[str, Any], grid: Grid, model: recipes.Recipe | None, pilot: Fit | None) -> dict[str, Any]:
    """Bring each part to its one standard form, in which grid variables are still references."""

    def with_arguments(key: str, skip: int = 0) -> tuple[Any, dict[str, str]]:
        value = stated.get(key)
        return value, grid.references(value, key, skip) if callable(value) else {}

    if "generator" in stated and not callable(stated["generator"]):
        raise ModelError("generator must be a Python function, which a TOML file cannot hold. Use jaxmix.study.")
    own_rows = pilot.model if pilot is not None else stated["model"] if isinstance(stated.get("model"), Model) else None
    return {
        "design": _design_recipe(*with_arguments("design"), own_rows),
        "covariates": keys.table(stated.get("covariates", {}), "covariates"),
        "missing": keys.table(stated.get("missing", {}), "missing"),
        "model": model,
        "candidates": _candidates(stated.get("candidates"), model),
        "params": [None if pilot is None else pilot.params, *with_arguments("params")],
        "generator": with_arguments("generator", skip=2) if "generator" in stated else None,
        "truth": keys.table(stated.get("truth", {}), "truth"),
    }


def _design_recipe(design: Any, arguments: dict[str, str], pilot: Model | None) -> recipes.Recipe:
    if design is None and pilot is None:
        raise ModelError(f"The key 'design' is missing. Give data, or a layout: {listed(recipes.LAYOUTS)}.")
    if callable(design):
        return {"layout": design, **arguments}
    is_recipe = isinstance(design, Mapping) and ("layout" in design or "data" in design)
    if isinstance(design, Mapping) and not is_recipe and not all(len(keys.as_list(v)) > 1 for v in design.values()):
        raise ModelError(f"design needs the key 'data', or the key 'layout' with one of {listed(recipes.LAYOUTS)}.")
    recipe = dict(design) if is_recipe else {} if design is None else {"data": design}
    if pilot is not None and recipe.get("layout", "extend") == "extend":
        recipe.setdefault("data", pilot.rows.frame)
    return recipe


def _completed_design(parts: Mapping[str, Any], files: _Files) -> recipes.Recipe:
    """Give a design its data, and what only the models know about them: which columns are labels and groups."""
    design = parts["design"]
    if "data" not in design:
        return design
    models = {"model": parts["model"] or {}} | {f"candidates.{name}": r for name, r in parts["candidates"].items()}
    along = list(design["size"]) if isinstance(design.get("size"), Mapping) else design.get("along")
    groups = {"groups": recipes.pure_groups(models, along)} if design.get("layout") == "extend" else {}
    return {**groups, **design, "data": files.read(design["data"], "design.data", recipes.label_columns(models))}


def _candidates(stated: Any, model: recipes.Recipe | None) -> dict[str, recipes.Recipe]:
    if stated is None:
        assert model is not None
        return {"fitted": model}
    named = stated if isinstance(stated, Mapping) else {text: text for text in keys.texts(stated, "candidates")}
    if not keys.table(named, "candidates"):
        raise ModelError("candidates names no model. Leave the key out to fit the true model.")
    return {name: recipes.model_recipe(value, f"candidates.{name}", model) for name, value in named.items()}


def _true_params(from_pilot: Any, params: Any, arguments: dict[str, Any]) -> Any:
    """The pilot's estimates, with the stated parameters in place of their namesakes."""
    if callable(params):
        with keys.at_key("params"):
            params = params(**arguments)
    return from_pilot if params is None else _merged(from_pilot, keys.table(params, "params"))


def _merged(base: Any, changes: Any) -> Any:
    if not isinstance(base, Mapping) or not isinstance(changes, Mapping):
        return changes
    merged = {**base, **{name: _merged(base.get(name), value) for name, value in changes.items()}}
    # A group is stated under one of these two keys, so a change under either replaces the pilot's under the other.
    for key, other in [("sd", "cov"), ("cov", "sd"), ("zero_sd", "zero_cov"), ("zero_cov", "zero_sd")]:
        if isinstance(changes.get(key), Mapping) and isinstance(merged.get(other), Mapping):
            replaced = set(changes[key]) - set(changes.get(other, ()))
            merged[other] = {group: value for group, value in merged[other].items() if group not in replaced}
    if "phi" in changes or "theta" in changes:
        return {key: value for key, value in merged.items() if key != "dispersion_coef" or key in changes}
    return merged
