"""The categories of a response, in order, and the coding of its values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import place
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.numerics.arrays import Floats, Ints

FAMILIES = ("binary", "ordinal", "nominal")
MOST_ORDINAL_CATEGORIES = 200
# Each category but one has a random effect, and a product rule integrates over them all.
MOST_NOMINAL_CATEGORIES = 6


@dataclass(frozen=True)
class Categories:
    """The `labels` of a response in their order. The last is a binary response's event and a nominal one's baseline."""

    family: str
    response: str
    labels: tuple[str, ...]

    def __post_init__(self) -> None:
        count, has = len(self.labels), f"The response '{self.response}' has"
        if len(set(self.labels)) < count:
            raise ModelError(f"The categories {listed(self.labels)} name one category twice.")
        if count < 2:
            raise DataError(f"{has} the single category {listed(self.labels)}, so there is nothing to estimate.")
        if self.family == "binary" and count > 2:
            raise DataError(
                f"{has} the {count} values {listed(self.labels)}, but a binary response has two. "
                "Correct them, or choose the family 'ordinal' or 'nominal'."
            )
        most = MOST_NOMINAL_CATEGORIES if self.family == "nominal" else MOST_ORDINAL_CATEGORIES
        if count > most:
            raise SizeLimitError(f"{has} {count} categories, past the {self.family} limit of {most}. Merge some.")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def numbers(self) -> NDArray[Any]:
        """The code of each category in arrays: 0 and 1 if binary, a number itself, and for text 1, 2, ..."""
        if self.family == "binary":
            return np.arange(2)
        own = pd.to_numeric(np.array(self.labels, object), errors="coerce")
        return own if np.isfinite(own).all() else np.arange(1, len(self) + 1)

    def code(self, values: NDArray[Any], stand_ins: bool = True) -> Ints:
        """Number labels from 0, or else their `numbers`; −1 marks a value that is no category."""
        codes, distinct = pd.factorize(values.ravel())
        places = {name: index for index, name in enumerate(self.labels)}
        positions = np.array([places.get(label(value), -1) for value in distinct], int)
        if stand_ins and values.dtype.kind in "biuf":
            as_numbers = pd.Index(self.numbers).get_indexer(distinct.astype(float))
            positions = as_numbers if (as_numbers >= 0).sum() >= (positions >= 0).sum() else positions
        return np.append(positions, -1).astype(np.int16)[codes].reshape(values.shape)

    def checked_code(self, values: NDArray[Any], index: pd.Index, stand_ins: bool = True) -> Ints:
        """Code one dataset, or name the first value that is no category."""
        codes = self.code(values, stand_ins)
        if (codes < 0).any():
            row = int(codes.argmin())
            raise DataError(
                f"The response '{self.response}' is '{values[row]}' in {place(index, row)}, which is not one of "
                f"its categories {listed(self.labels)}."
            )
        return codes

    def refuse_empty(self, codes: Ints) -> None:
        counts = np.bincount(codes, minlength=len(self))
        if not counts.all():
            empty = [name for name, count in zip(self.labels, counts, strict=True) if not count]
            remedy = "" if self.family == "binary" else " Leave it out of the categories, or merge it with another."
            raise DataError(
                f"The category {listed(empty)} of '{self.response}' is empty: no row has it, so its probability "
                f"cannot be estimated.{remedy}"
            )

    @property
    def convention(self) -> dict[str, str]:
        """The order of the categories and the meaning of a coefficient's sign, for the summary."""
        y, last = self.response, self.labels[-1]
        if self.family == "binary":
            return {"Model": f"logit P({y} = {last}) = x'β, against {y} = {self.labels[0]}"}
        if self.family == "ordinal":
            return {
                "Categories": " < ".join(self.labels),
                "Model": f"logit P({y} ≤ k) = cut-point k + x'β, so a positive coefficient favours lower categories",
                "Sign": """the opposite of that in R's clmm and polr, and in glmer(family="ordinal")""",
            }
        model = f"log P({y} = k) / P({y} = {last}) = x'β_k, so a positive coefficient favours k over {last}"
        return {"Categories": f"{', '.join(self.labels)} (the baseline)", "Model": model}


def label(value: Any) -> str:
    """Write a category so that 2, 2.0 and "2" are the same."""
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else str(value)
    return str(value)


def declared_categories(
    family: str, response: str, categories: Sequence[Any], values: NDArray[Any] | None
) -> Categories:
    """The categories that the caller lists. Text may spell the numbers or booleans of the data."""
    if isinstance(categories, str | Mapping | set) or not hasattr(categories, "__iter__"):
        raise ModelError(f"categories must be a list, in order, such as ['low', 'high'], not {categories!r}.")
    labels = [label(each) for each in categories]
    if values is not None and values.dtype.kind == "b":
        labels = [each.capitalize() for each in labels]
    elif values is not None and values.dtype.kind in "iuf":
        parsed: Floats = pd.to_numeric(np.array(labels, object), errors="coerce")
        labels = [label(number) if np.isfinite(number) else text for number, text in zip(parsed, labels, strict=True)]
    return Categories(family, response, tuple(labels))


def found_categories(family: str, response: str, values: NDArray[Any], dtype: Any = None) -> Categories:
    """The categories that a column's type declares, or else its sorted values."""
    is_categorical = isinstance(dtype, pd.CategoricalDtype)
    is_ordered = is_categorical and dtype.ordered
    levels = pd.factorize(values.ravel(), sort=True)[1]
    if family == "ordinal" and not is_ordered and values.dtype.kind not in "biuf":
        raise DataError(
            f"The response '{response}' holds the text {listed(levels)}, which has no order. List the categories "
            "from lowest to highest in `categories`, or make the column an ordered categorical."
        )
    if is_categorical and (family != "ordinal" or is_ordered):
        keep_unused = family != "binary" or len(dtype.categories) == 2
        levels = dtype.categories if keep_unused else dtype.categories[dtype.categories.isin(levels)]
    elif family == "binary" and values.dtype.kind in "biuf" and np.isin(levels, [0, 1]).all():
        levels = np.arange(2).astype(values.dtype)
    return Categories(family, response, tuple(label(level) for level in levels))


def implied_categories(family: str, response: str, params: Any) -> Categories:
    """Categories 1, 2, ... for a planned model, as many as its parameters call for."""
    stated = params.get("cutpoints" if family == "ordinal" else "coef") if isinstance(params, Mapping) else None
    if not hasattr(stated, "__len__") or not len(stated):  # type: ignore[arg-type]
        raise ModelError(f"The data have no column '{response}', so list its `categories`.")
    return Categories(family, response, tuple(str(k + 1) for k in range(len(stated) + 1)))  # type: ignore[arg-type]
