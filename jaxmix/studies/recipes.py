"""Designs and models, built from the tables that describe them."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import pandas as pd

from jaxmix.data.frames import as_frame, complete_rows
from jaxmix.errors import DataError, JaxmixError, ModelError
from jaxmix.formula import design as matrices
from jaxmix.formula.parser import Expression, Formula, parse_formula
from jaxmix.formula.parts import parse_generalized, parts_of
from jaxmix.formula.residual import parse_linear
from jaxmix.numerics.arrays import Floats
from jaxmix.results.fit import Fit
from jaxmix.results.model import Model
from jaxmix.studies import keys, layouts

Recipe = dict[str, Any]
"""A `type` or `layout`, which is a name or a function, and its arguments."""

MODELS = {
    "lmm": "mixed.LMM",
    "glmm": "mixed.GLMM",
    "mrem": "marginalized.MREM",
    "gee": "marginalized.gee.model.GEE",
    "screening": "screening.Screening",
    "mediation": "mediation.Mediation",
}
LAYOUTS = {**{name: f"studies.layouts.{name}" for name in layouts.__all__}, "dsd": "screening.dsd"}


def _function(name: Any, key: str, known: Mapping[str, str]) -> Callable[..., Any]:
    """Look a name up, importing only the family that it belongs to."""
    if callable(name):
        return name
    module, _, attribute = known[keys.choice(name, key, known)].rpartition(".")
    return getattr(import_module(f"jaxmix.{module}"), attribute)


def build_design(recipe: Recipe) -> pd.DataFrame:
    options = dict(recipe)
    if "layout" in options:
        layout = _function(options.pop("layout"), "design.layout", LAYOUTS)
        keys.arguments(layout, options, "design")
    else:
        layout = as_frame
        keys.table(options, "design", ["data"], ["layout"])
    with keys.at_key("design"):
        return as_frame(layout(**options))


def model_recipe(value: Any, key: str, base: Recipe | None = None) -> Recipe:
    """Read a formula, a table, a model or a function of the data. It inherits from a `base` of the same type."""
    if isinstance(value, Model):
        return {"type": _AsBuilt(value)}
    if callable(value):
        return {"type": value}
    own = {"formula": value} if isinstance(value, str) else keys.table(value, key)
    if base is None:
        if "family" in own and "type" not in own:
            raise ModelError(f'{key}.family needs a type beside it, such as type = "glmm" or type = "mrem".')
        return {"type": "lmm", **own}
    kinds = [own.get("type", base["type"]), base["type"]]
    names = {MODELS.get(kind, kind).rpartition(".")[2] if isinstance(kind, str) else _name(kind) for kind in kinds}
    if isinstance(base.get("known"), Mapping) and isinstance(own.get("formula"), str):
        # A formula without a group inherits no relationships for it. One that refers to the grid cannot be read yet.
        with suppress(JaxmixError):
            groups = set(parse_formula(own["formula"]).group_columns)
            base = base | {"known": {k: v for k, v in base["known"].items() if groups >= set(str(k).split(":"))}}
    return {**base, **own} if len(names) == 1 else own


def _name(function: Any) -> str:
    return getattr(function, "__name__", "")


def pilot_recipe(pilot: Fit) -> Recipe:
    """Recover the arguments of a fit's model, so that it can be built on other designs.

    A model keeps only some of them by name, so a twin must first prove that it gives the same fit.
    """
    model = pilot.model
    parameters = [p for p in inspect.signature(type(model)).parameters.values() if p.name != "data"]
    recipe = {"type": type(model), **{p.name: _argument(model, p.name) for p in parameters if hasattr(model, p.name)}}
    # Naming an option that was not used would make a stored folder look like another study's.
    unused = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY and recipe.get(p.name) is None]
    recipe = {name: value for name, value in recipe.items() if name not in unused}
    if all(p.name in recipe or p.default is None for p in parameters):
        with suppress(JaxmixError):
            twin = build_model(recipe, model.rows.frame, "model").fit(pilot.response)
            if math.isclose(twin.loglik, pilot.loglik, rel_tol=1e-9, abs_tol=1e-7):
                return recipe
    return {"type": _AsBuilt(model)}


def _argument(model: Model, name: str) -> Any:
    """A model's attribute as it was given: a formula as its text, categories as labels and a family as its name."""
    value: Any = getattr(model, name, None)
    if name == "categories" and hasattr(value, "labels"):
        return list(value.labels)
    return value.text if isinstance(value, Formula) else getattr(value, "name", value) if name == "family" else value


class _AsBuilt:
    """A model that serves on its own rows alone."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self, data: pd.DataFrame, **options: Any) -> Model:
        own = self.model.rows.frame
        if options or not set(own) <= set(data) or not complete_rows(data, own).frame.equals(own):
            raise ModelError(
                f"This {type(self.model).__name__} cannot be built again with another design or other options. "
                "Give model as a dict of its type and arguments, or as a function of the data."
            )
        return self.model


def build_model(recipe: Recipe, design: pd.DataFrame, key: str) -> Model:
    options = dict(recipe)
    build = _function(options.pop("type"), f"{key}.type", MODELS)
    takes = list(inspect.signature(build).parameters)
    data = "data" if "data" in takes or not takes else takes[0]
    keys.arguments(build, options, key, given=[data])
    with keys.at_key(key):
        model = build(**{data: design}, **options)
    if not isinstance(model, Model):
        raise ModelError(f"{key} must give a jaxmix model, not a {type(model).__name__}.")
    return model


def check_uses_every_row(model: Model, design: pd.DataFrame, key: str) -> None:
    if model.nobs != len(design):
        raise DataError(
            f"{key} uses {model.nobs} of the design's {len(design)} rows. {' '.join(model.rows.notes)} "
            "Take those rows out of the design, so that all models see the same data."
        )


def formula_of(recipe: Recipe, key: str) -> Formula | None:
    if not isinstance(recipe.get("formula"), str):
        return None
    with keys.at_key(f"{key}.formula"):
        formula = parse_formula(recipe["formula"])
    with keys.at_key(key):
        if recipe.get("zero") or recipe.get("dispersion"):
            return parse_generalized(formula.text, recipe.get("zero"), recipe.get("dispersion"), False)
        is_linear = recipe.get("type") == "lmm" or _name(recipe.get("type")) == "LMM"
        return parse_linear(formula.text, recipe.get("residual"), recipe.get("log_sd")) if is_linear else formula


def group_columns(models: Mapping[str, Recipe]) -> list[str]:
    """The columns that the models, by their keys, take as groups."""
    names: list[str] = []
    for key, recipe in models.items():
        formula = formula_of(recipe, key)
        names += [*(formula.group_columns if formula else ()), *_named(recipe, "group", "block")]
    return list(dict.fromkeys(names))


def pure_groups(models: Mapping[str, Recipe], along: Any) -> list[str]:
    """The groups to relabel in a design that is extended `along` some columns. A predictor keeps its values."""
    formulas = [formula for key, recipe in models.items() if (formula := formula_of(recipe, key))]
    predictors = [name for name in keys.as_list(along) if any(name in own.predictor_columns for own in formulas)]
    return [name for name in group_columns(models) if name not in predictors]


def label_columns(models: Mapping[str, Recipe]) -> list[str]:
    """The columns that a file's reader must keep as they are written, since no model computes with them."""
    labels, computed = group_columns(models), set[str]()
    for key, recipe in models.items():
        labels += _named(recipe, "categorical")
        if formula := formula_of(recipe, key):
            labels += formula.label_columns
            computed |= {*formula.response_columns, *formula.predictor_columns} - set(formula.label_columns)
    return [name for name in dict.fromkeys(labels) if name not in computed]


def _named(recipe: Recipe, *arguments: str) -> list[str]:
    return [name for argument in arguments for name in keys.as_list(recipe.get(argument)) if isinstance(name, str)]


def check_suits_any_size(recipe: Recipe, design: pd.DataFrame) -> None:
    """Refuse a true model whose effects would shrink as its design grows, which would flatten a power curve."""
    formula = formula_of(recipe, "model")
    formulas = [own for own in [formula, *parts_of(formula).values()] if "poly" in own.text] if formula else []
    for part in (part for own in formulas for part in [own.fixed, *(term.effects for term in own.random)]):
        for call, learned in matrices.build_design(part, design)[0].states.items():
            if call.startswith("poly(") and learned:
                raise ModelError(
                    f"model: {call} is scaled by the number of rows, so the same parameters would mean a smaller "
                    "effect in a larger design. Add raw = TRUE to it."
                )


def _response(model: Model, recipe: Recipe) -> tuple[Expression, ...]:
    formula = formula_of({"formula": _argument(model, "formula"), **recipe}, "model")
    return () if formula is None else formula.response


def response_scale(model: Model, recipe: Recipe) -> str | None:
    """What the model's formula does to its response, whatever the column's name."""
    response = _response(model, recipe)
    return response[0].code if len(response) == 1 else None


def shares_parameters(one: Recipe, other: Recipe, models: tuple[Model, Model]) -> bool:
    """Whether a coefficient of one model means what its namesake does in the other."""

    def scale(recipe: Recipe, model: Model) -> list[Any]:
        parameters = [p for p in inspect.signature(type(model)).parameters.values() if p.name.endswith("family")]
        families = [getattr(model, p.name, recipe.get(p.name, p.default)) for p in parameters]
        return [(own.name, own.link.name, bool(own.zero)) if hasattr(own, "link") else own for own in families]

    if models[0].marginal_scale is not None and models[0].marginal_scale == models[1].marginal_scale:
        return True
    return type(models[0]) is type(models[1]) and scale(one, models[0]) == scale(other, models[1])


def with_response(design: pd.DataFrame, columns: Floats, model: Model, recipe: Recipe) -> pd.DataFrame:
    """Add the columns that a model simulated to its design, leaving nothing of a response that the design held."""
    parts, count = _response(model, recipe), len(columns)
    names = [part.variables[0] if part.is_column else str(part) for part in parts[:count]]
    # A model without a formula names its columns in its roles, or in its runs.
    names = names or _named(vars(getattr(model, "roles", getattr(model, "runs", model))), "m", "y", "response")
    if len(names) != count:
        names = ["y"] if count == 1 else [f"y{index + 1}" for index in range(count)]
    frame = design.assign(**dict(zip(names, columns, strict=True)))
    if not parts or not all(name in design for part in parts for name in part.variables):
        return frame
    if len(parts) == 2 and parts[1].is_column:
        trials = sum(matrices.evaluate(part, design) for part in parts)
        frame[parts[1].variables[0]] = trials - columns[0]
    return frame if parts[0].is_column else frame.drop(columns=list(parts[0].variables[:1]))
