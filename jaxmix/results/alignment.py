"""Whether two fits are to the same data, and which row of one is which row of the other."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxmix.data.frames import Rows
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.fit import Fit
from jaxmix.results.response import Pairing, ResponseForm, recodings

_ROUNDING = 1e-13


def pair_data(first: Fit, second: Fit) -> Pairing:
    """Say how `second`'s data give `first`'s. Raise `ModelError` if their rows, responses, trials or weights differ."""
    one, other = first.model.rows, second.model.rows
    if len(one) != len(other):
        raise _different_rows(one, other)
    first.model.check_same_measure(second.model)
    target, source = first.model.response_form, second.model.response_form
    sizes = _sizes(target, source, len(one))
    for name, codes in sizes.items():
        if not np.array_equal(*np.sort(codes)):
            raise _different(name) if one.frame.index.equals(other.frame.index) else _different_rows(one, other)
    counts, errors = [target.to_counts(first.response), source.to_counts(second.response)], []
    for recode, sign in recodings(source, target):
        columns = [np.reshape(y, (len(one), -1)).T for y in (counts[0], recode(counts[1]))]
        if len(columns[0]) != len(columns[1]):
            raise _different("responses")
        responses = [_joint_ranks(*pair) for pair in zip(*columns, strict=True)]
        try:
            return Pairing(_match_rows(one, other, np.stack([*responses, *sizes.values()], axis=-1)), recode, sign)
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def check_same_sizes(one: ResponseForm, other: ResponseForm, rows: int) -> None:
    """Refuse two models on the same rows, in the same order, that give them different trials or weights."""
    for name, codes in _sizes(one, other, rows).items():
        if not np.array_equal(*codes):
            raise _different(name)


def _sizes(one: ResponseForm, other: ResponseForm, rows: int) -> dict[str, Ints]:
    """The joint ranks of the trials, where both responses have some, and of the weights."""
    sizes = {}
    if one.trials is not None and other.trials is not None:
        sizes["trials"] = _joint_ranks(one.trials, other.trials)
    if one.weights is not None or other.weights is not None:
        sizes["weights"] = _joint_ranks(*(np.ones(rows) if f.weights is None else f.weights for f in (one, other)))
    return sizes


def _match_rows(one: Rows, other: Rows, responses: Ints) -> Ints:
    """Return the order of `other`'s rows that gives `one`'s, from their responses of shape (2, rows, columns).

    Frames get sorted, subsetted and re-indexed between fits, so rows are matched by their responses and the columns
    that both models use. Where such a column was recoded, the index or the order of the rows decides instead.
    """
    same_labels = one.frame.index.isin(other.frame.index).all() and other.frame.index.isin(one.frame.index).all()
    # Equal counts can hide that each model dropped other rows of one frame.
    dropped_others = one.total == other.total and not same_labels and bool((one.kept != other.kept).any())
    ranked = [np.sort(y, axis=0) for y in responses]
    if not np.array_equal(ranked[0], ranked[1]):
        raise _different("responses") if same_labels else _different_rows(one, other)
    known = list(_known_orders(one, other, same_labels, dropped_others))
    shared = [_joint_codes(one.frame[name], other.frame[name]) for name in one.frame if name in other.frame]
    contents = [np.column_stack([y, *(codes[side] for codes in shared)]) for side, y in enumerate(responses)]
    for order in known:
        if np.array_equal(contents[0], contents[1][order]):
            return order
    match, distinct = _sorted_match(*contents)
    if match is not None and (distinct or not dropped_others or one.incomplete_columns == other.incomplete_columns):
        return match
    for order in known:
        if np.array_equal(responses[0], responses[1][order]):
            return order
    match, distinct = _sorted_match(*responses)
    if match is None or not distinct:
        raise _different_rows(one, other)
    return match


def _known_orders(one: Rows, other: Rows, same_labels: bool, dropped_others: bool) -> Iterator[Ints]:
    if same_labels and other.frame.index.is_unique and one.frame.index.is_unique:
        yield other.frame.index.get_indexer(one.frame.index)
    if not dropped_others:
        yield np.arange(len(one))


def _joint_codes(one: pd.Series, other: pd.Series) -> Ints:
    """Number the values of two columns alike, (2, rows)."""
    return pd.factorize(pd.concat([one, other], ignore_index=True))[0].reshape(2, -1)


def _joint_ranks(one: Floats, other: Floats) -> Ints:
    """Rank the numbers of two arrays together, (2, rows). Those equal but for rounding share a rank, as do gaps."""
    values, codes = np.unique(np.concatenate([one, other]), return_inverse=True)
    ranks = np.cumsum(~(np.diff(values, prepend=values[0]) <= _ROUNDING * np.nanmax(np.abs(values))))
    return ranks[codes].reshape(2, -1)


def _sorted_match(one: Ints, other: Ints) -> tuple[Ints | None, bool]:
    """Return the order of `other`'s rows that gives `one`, if there is one, and whether no two rows are equal."""
    ranks = np.lexsort(one.T)
    order = np.lexsort(other.T)[np.argsort(ranks)]
    distinct = bool(np.diff(one[ranks], axis=0).any(1).all())
    return order if np.array_equal(one, other[order]) else None, distinct


def _different(what: str) -> ModelError:
    return ModelError(
        f"The fits have different {what}, so their likelihoods cannot be compared. "
        "Fit the same rows, with the response on the same scale and the same trials and weights."
    )


def _different_rows(one: Rows, other: Rows) -> ModelError:
    counts = f"{len(one)} and {len(other)}" if len(one) != len(other) else f"{len(one)} each, but not the same ones"
    return ModelError(
        f"The fits use different rows ({counts}), so their likelihoods cannot be compared. "
        "Drop the rows that any of the models lacks, and fit them again."
    )
