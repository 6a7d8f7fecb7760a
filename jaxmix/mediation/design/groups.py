"""Rows in groups, and the multilevel model that the exposure's pattern over the groups calls for."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.errors import DataError, ModelError
from jaxmix.mediation.design.roles import Roles
from jaxmix.numerics.arrays import Floats, Ints


class Groups:
    """Sums and means by group, along the last axis."""

    def __init__(self, codes: Ints) -> None:
        from scipy import sparse

        self.codes, self.count, self.sizes = codes, int(codes.max()) + 1, np.bincount(codes)
        self._indicator = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))

    def sums(self, values: Floats) -> Floats:
        return (self._indicator @ values.reshape(-1, values.shape[-1]).T).T.reshape(*values.shape[:-1], self.count)

    def means(self, values: Floats, weights: Floats | None = None) -> Floats:
        """Give each row the mean of its group."""
        weights = np.ones(len(self.codes)) if weights is None else weights
        return (self.sums(values * weights) / np.maximum(self.sums(weights), 1))[..., self.codes]

    def known_means(self, values: Floats) -> Floats:
        """Give each row the mean of the values that its group has, or NaN if it has none."""
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return (self.sums(np.where(known, values, 0.0)) / self.sums(1.0 * known))[..., self.codes]

    def vary(self, values: Floats) -> bool:
        """Whether a column's known values differ within any group, by more than rounding."""
        known = ~np.isnan(values := np.asarray(values, float))
        own = values - values[known.argmax()]
        return bool(known.any() and np.std((own - self.known_means(own))[known]) > 1e-9 * np.std(own[known]))


class Layout(Enum):
    """How the rows are modelled. The value names it in a sentence."""

    ROWS = "A single-level model"
    SLOPES = "A multilevel model of an exposure that varies within groups"
    LATENT = "A multilevel model of an exposure between groups"
    PAIRS = "The two-condition within-person model"


def layout_of(roles: Roles, groups: Groups | None, exposure: NDArray[Any]) -> Layout:
    if roles.group is None or groups is None:
        return Layout.ROWS
    if not groups.vary(exposure):
        return Layout.LATENT
    return Layout.PAIRS if groups.sizes.max() == 2 and len(np.unique(exposure)) == 2 else Layout.SLOPES


def check_supported(roles: Roles, layout: Layout, exposure_levels: int) -> None:
    """Refuse the options that a layout does not take."""
    if layout is Layout.ROWS:
        return
    slopes, latent = layout is Layout.SLOPES, layout is Layout.LATENT
    refused = {
        "no mediator": not roles.m,
        "several mediators": slopes and len(roles.m) > 1,
        "a moderator": not latent and bool(roles.moderation),
        "a moderator of a mediator's effect": bool({"b", "d"} & roles.moderation.keys()),
        "interaction=True": roles.interaction,
        "a binary or count outcome": roles.family != "gaussian",
        "a binary or count mediator": roles.mediator_family != "gaussian",
        "an exposure of more than two levels": slopes and exposure_levels > 2,
        "missing='fiml'": slopes and roles.missing == "fiml",
        f"se='{roles.se}'": roles.se != "model",
        "separate=False": not slopes and not roles.separate,
        "group_level": not latent and bool(roles.group_level),
    }
    for what in filter(refused.get, refused):
        raise ModelError(
            f"{layout.value} (group='{roles.group}') is not supported with {what}. "
            f"A single-level model with cluster='{roles.group}' has fewer limits."
        )


def pair_rows(roles: Roles, groups: Groups, treated: Ints) -> Ints:
    """The row of each person under control and under treatment, (2, persons), or −1 where there is none."""
    if twice := np.sum((groups.sums(1.0 * treated) != 1) & (groups.sizes == 2)):
        raise DataError(
            f"With two rows for each '{roles.group}', each must have both values of '{roles.x}', but "
            f"{twice} have one of them twice. Correct them, or use cluster=."
        )
    rows = np.full((2, groups.count), -1)
    rows[treated, groups.codes] = np.arange(len(treated))
    return rows


def paired_part(part: str, values: Floats, pairs: Ints) -> Floats:
    """Each person's "difference", "average", or the "slope" of the average in a difference that is missing.

    The average of a person with one value is that value: what it would be if the difference were zero.
    """
    control, treated = (np.where(rows < 0, np.nan, values[..., rows]) for rows in pairs)
    if part == "difference":
        return treated - control
    if part == "slope":
        return 0.5 * np.isnan(treated) - 0.5 * np.isnan(control)
    return (np.fmin(control, treated) + np.fmax(control, treated)) / 2
