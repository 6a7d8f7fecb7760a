"""Model matrices for covariates that differ between datasets, in NumPy or in compiled JAX.

    parts = [fixed_design, *random_effect_designs, *offset_expressions]     # all the parts of one model
    fixed, *others = varying_matrices(parts, frame, names)                  # once, on the host
    covariates = encode_covariates(parts, frame, given)                     # name -> (rows, datasets)
    x = fixed.matrix(covariates)                                            # (columns, rows, datasets)

A `VaryingMatrix` is a pytree, to be passed to a compiled function as an ordinary argument. Its static part compares by
value, so an equal model compiles nothing. An offset gives one column. Unless `on_device`, it takes NumPy arrays only.

A covariate holds integer codes if it is among `coded_levels(parts, frame)`, which gives their order, and otherwise
floats: also for a logical column, a date (in days) and a number inside `C()`.

`matrix` raises nothing. Where a covariate is missing (NaN, or the code -1), or `C()` meets a number that is none of its
levels, the columns that depend on it are NaN. So is `log(-1)`: the caller must look for values that are not finite.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import Factor, is_numeric, numeric, positions, recode
from jaxmix.data.conversion import standard
from jaxmix.formula.bases import State
from jaxmix.formula.coding import UNSTATED, Coded, Contrast, read_contrast
from jaxmix.formula.design import Block, Design, factor_columns, interaction
from jaxmix.formula.evaluation import TRUTHS, Evaluator
from jaxmix.formula.functions import FACTORS, HOST_ONLY, LEARNING, operands
from jaxmix.formula.parser import Expression
from jaxmix.formula.syntax import Node
from jaxmix.formula.terms import parse_terms
from jaxmix.numerics.arrays import Floats, namespace

Part = Design | Expression
"""The recipe for a model matrix, or an offset."""


class _Plan(NamedTuple):
    """What is fixed at compile time. `scalars`, `levels` and `logical` know a node by its text."""

    names: frozenset[str]
    blocks: tuple[Block, ...]
    on_device: bool
    scalars: tuple[tuple[str, float], ...]
    levels: tuple[tuple[str, tuple[Any, ...]], ...]
    logical: frozenset[str]
    contrasts: tuple[tuple[str | None, Contrast], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VaryingMatrix:
    """A model matrix as a function of the covariates that vary.

    `factors` has the columns of the factors that do not vary, of shape (columns, rows, 1), and `operands` the constant
    parts of those that do, of shape (rows, 1). `varies` says of each column whether its term has a varying covariate.
    """

    factors: dict[tuple[str, bool], Floats]
    operands: dict[str, Floats]
    states: dict[str, State]
    varies: tuple[bool, ...] = field(metadata={"static": True})
    plan: _Plan = field(metadata={"static": True})

    @property
    def on_device(self) -> bool:
        """Whether `matrix` can be traced by JAX."""
        return self.plan.on_device

    def matrix(self, covariates: Mapping[str, Any]) -> Any:
        """Return (columns, rows, datasets) for at least one covariate, each of shape (rows, datasets)."""
        xp, shape = namespace(*covariates.values()), next(iter(covariates.values())).shape
        evaluator, columns = _VaryingEvaluator(self, covariates), dict(self.factors)
        blocks = [xp.zeros((0, *shape))]
        for block in self.plan.blocks:
            for node, full in block:
                if (str(node), full) not in columns:
                    columns[str(node), full] = evaluator.columns(node, full)
            products = interaction([columns[str(node), full] for node, full in block])
            blocks.append(xp.broadcast_to(products, (len(products) if block else 1, *shape)))
        return xp.concatenate(blocks)


class _VaryingEvaluator(Evaluator):
    """Computes with arrays whose values cannot be looked at, so what would be an error is NaN."""

    def __init__(self, source: VaryingMatrix, covariates: Mapping[str, Any]) -> None:
        levels = {key: pd.Index(labels) for key, labels in source.plan.levels}
        super().__init__(pd.DataFrame(), levels, dict(source.states))
        self.plan, self.covariates, self.xp = source.plan, covariates, namespace(*covariates.values())
        self.contrasts = source.plan.contrasts
        self.unknown: list[Any] = []
        self.constants = {**source.operands, **dict(source.plan.scalars)}

    def columns(self, node: Node, full: bool) -> Any:
        self.states[f"use of {node}"] = {"use": "logical" if str(node) in self.plan.logical else "numbers"}
        self.unknown = [self.is_missing(leaf) for leaf in _columns(node) if leaf.text in self.plan.names]
        columns = factor_columns(node, self.term_factor(node), full)[1]
        for unknown in self.unknown:
            columns = self.xp.where(unknown[None], np.nan, columns)
        return columns

    def is_missing(self, column: Node) -> Any:
        values = self.covariates[column.text]
        return values < 0 if str(column) in self.levels else self.xp.isnan(values)

    def value(self, node: Node) -> Any:
        if (key := str(node)) in self.constants:
            return self.constants[key]
        if node.kind != "column":
            return super().value(node)
        values = self.covariates[node.text]
        return Coded(Factor(values, self.levels[key])) if key in self.levels else values

    def floats(self, value: Any) -> Any:
        if isinstance(value, Coded):  # Numbers that came as text, and serve as labels too.
            return self.xp.asarray(numeric(value.factor.levels.to_series()))[value.factor.codes]
        return super().floats(value)

    def per_row(self, value: Any, node: Node) -> Floats:
        return self.xp.broadcast_to(self.floats(value), next(iter(self.covariates.values())).shape)

    def truths(self, values: Floats, node: Node) -> Factor:
        self.unknown.append((values != 0) & (values != 1))
        return Factor((values == 1).astype(int), TRUTHS)

    def coded(self, node: Node, x: Any, contrast: Any, order: Any, first: Any) -> Coded:
        levels = self.levels[str(node)]
        if isinstance(x, Coded):
            codes = self.xp.asarray(positions(x.factor.levels, levels))[x.factor.codes]
        else:
            # Compiled arithmetic may round the last bit otherwise than NumPy did when the levels were found.
            numbers, values = numeric(levels.to_series()), self.per_row(x, node)
            distances = abs(values[None] - numbers[:, None, None])
            codes = distances.argmin(axis=0)
            self.unknown.append(~(distances.min(axis=0) <= 1e-14 * abs(values)))
        return Coded(
            Factor(codes, levels), read_contrast(contrast) if isinstance(contrast, list) else contrast or UNSTATED
        )


def varying_matrices(parts: Sequence[Part], frame: pd.DataFrame, names: Collection[str]) -> list[VaryingMatrix]:
    """Prepare each part of a model, fitted to `frame`, for datasets in which the columns `names` are replaced."""
    levels = coded_levels(parts, frame)
    return [_prepare(part, frame, frozenset(names), levels) for part in parts]


def _prepare(part: Part, frame: pd.DataFrame, names: frozenset[str], coded: Mapping[str, pd.Index]) -> VaryingMatrix:
    fitted = _fitted(part, frame)
    factors, constants, states, scalars, levels, logical, calls = {}, {}, {}, {}, {}, set(), set()

    def varies(node: Node) -> bool:
        return any(column.text in names for column in _columns(node))

    def fold(node: Node) -> None:
        key, value = str(node), fitted.value(node)
        if isinstance(value, float | np.bool_):
            scalars[key] = float(value)
        elif isinstance(value, pd.Series | np.ndarray) and not varies(node):
            constants[key] = fitted.floats(value)[:, None]
        elif node.kind == "column" and node.text in coded:
            levels[key] = tuple(coded[node.text])
        else:
            if node.is_call(*FACTORS):
                levels[key] = tuple(value.factor.levels)
            if node.is_call(*LEARNING):
                states[key] = fitted.states[key]
                calls.add(node.text)
            for operand in operands(node):
                fold(operand)

    blocks = part.blocks if isinstance(part, Design) else (((part.tree, False),),)
    with np.errstate(all="ignore"):
        for node, full in dict.fromkeys(factor for block in blocks for factor in block):
            value = fitted.term_factor(node) if isinstance(part, Design) else fitted.numbers(node)
            if not varies(node):
                factors[str(node), full] = factor_columns(node, value, full)[1][..., None]
                continue
            fold(node)
            if isinstance(value, Coded) and value.logical:
                logical.add(str(node))
    if isinstance(part, Design):
        terms = zip(part.terms, parse_terms(part.expression.text), strict=True)
        flags = tuple(any(map(varies, nodes)) for term, nodes in terms for _ in term.columns)
    else:
        flags = (varies(part.tree),)
    on_device = calls.isdisjoint(HOST_ONLY)
    plan = _Plan(
        names, blocks, on_device, tuple(scalars.items()), tuple(levels.items()), frozenset(logical), fitted.contrasts
    )
    return VaryingMatrix(factors, constants, states, flags, plan)


def _columns(node: Node) -> list[Node]:
    return [node] if node.kind == "column" else [column for part in operands(node) for column in _columns(part)]


def _fitted(part: Part, frame: pd.DataFrame) -> Evaluator:
    if isinstance(part, Design):
        evaluator = Evaluator(frame, dict(part.levels), dict(part.states))
        evaluator.contrasts = part.expression.contrasts
        return evaluator
    evaluator = Evaluator(frame, {}, {})
    evaluator.numbers(part.tree)
    return evaluator


def _levels(parts: Sequence[Part], frame: pd.DataFrame) -> dict[str, pd.Index]:
    return {name: levels for part in parts for name, levels in _fitted(part, frame).levels.items()}


def coded_levels(parts: Sequence[Part], frame: pd.DataFrame) -> dict[str, pd.Index]:
    """Return the levels of the columns that are given to `matrix` as codes: those of labels."""
    return {name: levels for name, levels in _levels(parts, frame).items() if not is_numeric(frame[name])}


def encode_covariates(
    parts: Sequence[Part], frame: pd.DataFrame, covariates: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Check arrays of shape (datasets, rows), and return them as `matrix` takes them, of shape (rows, datasets).

    An unknown level and text among numbers are errors. A missing or infinite value becomes NaN, or the code -1.
    """
    levels, encoded = _levels(parts, frame), {}
    for name, values in covariates.items():
        is_coded = name in levels and not is_numeric(frame[name])
        if values.dtype.kind in "biuf" and name not in levels and frame[name].dtype.kind not in "Mm":
            encoded[name] = np.where(np.isfinite(values), values, np.nan).astype(float, copy=False).T
            continue
        column = pd.Series(standard(name, pd.Series(values.ravel())), name=name, copy=False)
        known = np.isfinite(values.ravel()) if values.dtype.kind == "f" else column.notna().to_numpy()
        column = column[known].set_axis(frame.index[np.flatnonzero(known) % len(frame)])
        flat = np.full(values.size, -1, np.int32) if is_coded else np.full(values.size, np.nan)
        if name in levels:
            codes = recode(column, levels[name]).codes
            flat[known] = codes if is_coded else numeric(levels[name].to_series())[codes]
        else:
            flat[known] = numeric(column, frame[name].dtype)
        encoded[name] = flat.reshape(values.shape).T
    return encoded
