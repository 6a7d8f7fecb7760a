"""Variances of a mixed model that its design cannot determine, whatever the response."""

from typing import Literal

import numpy as np

from jaxmix.errors import DataError, DataWarning, listed, warn
from jaxmix.mixed.design.matrices import Grouping, MixedDesign, effects_matrix
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.random import generator

_EQUAL = 1e-12
_PROBES = 4
_MOVES = 1e-6

Rows = Literal["normal", "binary", "counts"]

_Block = tuple[int, slice]
"""A grouping's index, and the place of a block among its effects."""


def check_identified(nesting: Nesting, rows: Rows = "normal") -> tuple[Bools, list[str]]:
    """Refuse a design that leaves no residual, and warn of variances that are aliased.

    Binary `rows` have a latent residual, which only sets the scale and so must be told from the effects as a normal
    one must. Counts have a variance that follows from their mean, and so can show an effect for each row, as
    rows with a known σ can.

    Return the effects, (K,), that add nothing to the model and are to be held at zero, and notes for the summary.
    """
    design = nesting.design
    rows = rows if design.source.sigma is None else "counts"
    if rows != "counts":
        _check_residual(design, rows == "binary")
    if (count := len(design.source.rows)) <= len(design.names) + (rows == "normal" and bool(design.groupings)):
        raise DataError(f"{count} rows are too few to estimate {len(design.names)} coefficients and the variances.")
    notes, held = [], np.zeros(design.covariance.size, bool)
    for (index, block), other in _redundant_blocks(nesting):
        grouping = design.groupings[index]
        held[design.spans[index]][block] = True
        cause = (
            "the fixed effects already give each level its own"
            if other is None
            else f"'{design.groupings[other].name}' has the same groups and takes all of it"
        )
        notes.append(
            f"The variance of {', '.join(grouping.effects[block])} for '{grouping.name}' cannot be estimated and is "
            f"set to zero, because {cause}. Remove one of the two terms."
        )
    for index, (grouping, span) in enumerate(zip(design.groupings, design.spans, strict=True)):
        absorbed = [name for k, name in enumerate(grouping.effects) if _is_absorbed(design, (index, slice(k, k + 1)))]
        if absorbed and not held[span].any():
            notes.append(
                f"The fixed effects already give each level of '{grouping.name}' its own {listed(absorbed)}, so that "
                "variance and the standard errors of those coefficients are arbitrary. Leave it out of the random term."
            )
        if not held[span].any() and (arbitrary := arbitrary_entries(grouping)).any():
            effects = listed([name for name, own in zip(grouping.effects, arbitrary, strict=True) if own.any()])
            notes.append(
                f"The effects {effects} do not vary enough within the levels of '{grouping.name}' to be told apart, so "
                "some of their variances or correlations are arbitrary. Leave out a slope that is constant in each."
            )
    notes += _indistinct_relatedness(design, held)
    if rows != "counts" and _mimics_residual(design, held):
        notes.append(
            "The random effects can stand in for the residual, so the split of the variance between them is "
            "arbitrary. Remove the random term whose groups have no repeated rows."
        )
    for note in notes:
        warn(note, DataWarning)
    return held, notes


def arbitrary_entries(grouping: Grouping) -> Bools:
    """The entries of a grouping's covariance that can change, (effects, effects), while ZΣZ' stays the same."""
    values, width = grouping.values, grouping.width
    if width == 1 or np.linalg.matrix_rank(values[:, grouping.codes == grouping.codes[0]]) == width:
        return np.zeros((width, width), bool)
    tangents = grouping.covariance.tangents(grouping.covariance.typical())
    sizes, axes = np.linalg.eigh(_products_of_changes(grouping, tangents))
    changes = np.tensordot(axes.T[sizes < _EQUAL * sizes[-1]], tangents, 1)
    to_user = grouping.to_user / np.linalg.norm(grouping.to_user, axis=1)[:, None]
    return (abs(to_user @ changes @ to_user.T) > _MOVES).any(0)


def _products_of_changes(grouping: Grouping, tangents: Floats) -> Floats:
    """The products among the changes ZEZ', or among what they do to random vectors where the levels are related."""
    values, width = grouping.values, grouping.width
    if grouping.relatedness is not None:
        times = grouping.covariance_times(values, generator(0).standard_normal((len(grouping.codes), _PROBES)))
        changed = np.array([times(tangent).ravel() for tangent in tangents])
        return changed @ changed.T
    z = effects_matrix(grouping.codes, values, grouping.count)
    grams = np.ascontiguousarray((z.T @ values.T).reshape(width, -1, width).swapaxes(0, 1))
    grams /= np.maximum(np.trace(grams, axis1=1, axis2=2), _EQUAL)[:, None, None]
    stacked = grams.reshape(-1, width)
    # Σ G E G over the groups' G = Z'Z, whose product with another change is that of the two ZEZ'.
    images = [(stacked @ tangent).reshape(grams.shape).mT.reshape(-1, width).T @ stacked for tangent in tangents]
    return np.tensordot(images, tangents, ([1, 2], [1, 2]))


def _check_residual(design: MixedDesign, is_binary: bool) -> None:
    row, residual = ("binary response", "latent residual") if is_binary else ("row", "residual")
    for grouping in (own for own in design.groupings if own.relatedness is None):
        if grouping.count == len(grouping.codes) and "Intercept" in grouping.effects:
            raise DataError(
                f"The grouping factor '{grouping.name}' has one {row} in every level, so its variance cannot be told "
                f"from the {residual} variance. {design.advice_on_single_rows(grouping)}"
            )
        widest = max((block.size for block in grouping.covariance.blocks if block.may_rotate), default=0)
        if widest > 1 and np.bincount(grouping.codes).max() <= widest:
            raise DataError(
                f"No level of '{grouping.name}' has more {row}s than its {widest} correlated effects, so "
                f"their covariance cannot be told from the {residual} variance. Remove a random slope."
                + " For a covariance among visits, use jaxmix.mmrm, residual= or --residual."
                * (not is_binary)
            )


def _redundant_blocks(nesting: Nesting) -> list[tuple[_Block, int | None]]:
    """The blocks that X spans, each with None, and those that a block on the same groups spans, with its grouping."""
    design, redundant = nesting.design, []
    placed = [(index, *own) for index, grouping in enumerate(design.groupings) for own in grouping.covariance.placed]
    # Of two equal blocks the earlier one is kept, and otherwise the wider.
    placed.sort(key=lambda own: -own[1].size)
    for position, (index, _, span) in enumerate(placed):
        own, earlier = (index, span), [(other, at) for other, block, at in placed[:position] if block.may_rotate]
        covering = [other for other in earlier if _spans(nesting, other, own)]
        if covering or _is_absorbed(design, own):
            redundant.append((own, covering[0][0] if covering else None))
    return redundant


def _spans(nesting: Nesting, wider: _Block, own: _Block) -> bool:
    design, pair = nesting.design, (wider[0], own[0])
    if pair[0] != pair[1] and not (pair in nesting.parents and pair[::-1] in nesting.parents):
        return False
    one, other = (design.whitened_values(design.groupings[index])[block] for index, block in (wider, own))
    rest = other - (other @ one.T / one.shape[1]) @ one
    return bool(np.abs(rest).max() < _EQUAL)


def _is_absorbed(design: MixedDesign, own: _Block) -> bool:
    """Whether X spans the block's columns of Z, which is tested on a random combination of them."""
    grouping, q = design.groupings[own[0]], design.whole_basis.q
    if grouping.count > q.shape[1]:
        return False
    values = design.whitened_values(grouping)[own[1]]
    probe = (values * generator(0).standard_normal((len(values), grouping.count))[:, grouping.codes]).sum(0)
    return bool(((probe @ q) ** 2).sum() > (1 - _EQUAL) * (probe @ probe))


def _mimics_residual(design: MixedDesign, held: Bools) -> bool:
    """Whether I is a combination of the effects' ZZ' once X is removed, which is tested on random vectors."""
    q = design.basis.q
    if sum(grouping.size for grouping in design.groupings) < len(q) - q.shape[1]:
        return False
    probe, images = _images(design, held)
    return _is_combination(probe, [image for own in images for image in own])


def _indistinct_relatedness(design: MixedDesign, held: Bools) -> list[str]:
    """Notes on known relationships that say nothing beyond the fixed effects and the other random terms."""
    notes, images = [], _images(design, held)[1] if design.has_related else []
    for index, grouping in enumerate(design.groupings):
        others = [image for other, own in enumerate(images) if other != index for image in own]
        is_free = grouping.relatedness is not None and not held[design.spans[index]].any()
        if is_free and any(_is_combination(image, others) for image in images[index]):
            notes.append(
                f"The relationships of '{grouping.name}' add nothing to the fixed effects and the other random terms, "
                "so the split of the variance among those is arbitrary. Check that its levels are related."
            )
    return notes


def _images(design: MixedDesign, held: Bools) -> tuple[Floats, list[list[Floats]]]:
    """Random vectors, flattened, and what each variance of each grouping does to them, once X is removed."""
    q = design.basis.q
    probe = generator(0).standard_normal((len(q), _PROBES))
    probe -= q @ (q.T @ probe)
    images = []
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        covariance = grouping.covariance
        times = grouping.covariance_times(design.whitened_values(grouping) * ~held[span, None], probe)
        # The covariances of an unstructured block can add nothing to I.
        counted = np.concatenate([block.is_scale | (not block.is_linear) for block in covariance.blocks])
        changed = map(times, covariance.tangents(covariance.typical())[counted])
        images.append([(image - q @ (q.T @ image)).ravel() for image in changed])
    return probe.ravel(), images


def _is_combination(vector: Floats, others: list[Floats]) -> bool:
    columns = np.reshape(others, (len(others), len(vector))).T
    rest = vector - columns @ np.linalg.lstsq(columns, vector, rcond=_EQUAL)[0]
    return bool(rest @ rest < _EQUAL * len(vector))
