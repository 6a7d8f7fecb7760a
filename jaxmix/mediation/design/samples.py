"""Standardized columns to the sums that the likelihood reads, for the whole sample and for any weights on its units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.data.columns import combine
from jaxmix.errors import SizeLimitError
from jaxmix.mediation.design.groups import Groups
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.variables import CENTRED
from jaxmix.mediation.equations.latent import seen_in_groups
from jaxmix.mediation.equations.patterns import missing_in
from jaxmix.mediation.equations.records import Sample
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, bucket, namespace, pad

MOST_POOLED_VALUES = 20_000_000

_MOST_PRODUCTS = 1 << 24


class Units(NamedTuple):
    """What a resample draws: the rows of `columns`, or their `groups` where those are clusters.

    Row i has the pattern `pattern[i]` of `Sample.patterns`. With latent means the columns are those of the groups'
    means, and `deviations` has what is left of the data's rows, which `groups` assigns. If those have gaps, `pattern`
    is that of the data's own `rows`.
    """

    columns: Floats
    groups: Groups | None = None
    pattern: Ints | None = None
    deviations: Floats | None = None
    rows: Floats | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.columns.shape[1] if self.groups is None else self.groups.count

    @property
    def of_row(self) -> Ints | None:
        """The unit of each row of `columns`, or None where that is the row itself."""
        return None if self.groups is None or self.deviations is not None else self.groups.codes


class CrossProducts:
    """Σ w vv' over the rows v of some columns, for weights w on the `unit` of each row, and by `pattern`."""

    def __init__(self, columns: Floats, unit: Ints | None, pattern: Ints | None = None, patterns: int = 0) -> None:
        (width, rows), self._columns, self._unit = columns.shape, columns, unit
        self._shape = (*[patterns] * (pattern is not None), width, width)
        self._pattern, self._by_unit = pattern, None
        # Where they fit in memory, the rows' products give all cross-product matrices in one multiplication.
        if rows * width**2 > _MOST_PRODUCTS:
            return
        products = (columns[:, None] * columns).reshape(-1, rows)
        if pattern is None:
            self._by_unit = (products if unit is None else Groups(unit).sums(products)).T
            return
        from scipy import sparse

        owner = np.broadcast_to(np.arange(rows) if unit is None else unit, products.shape)
        place = pattern * width**2 + np.arange(width**2)[:, None]
        shape = (owner[0].max() + 1, patterns * width**2)
        self._by_unit = sparse.csr_array((products.ravel(), (owner.ravel(), place.ravel())), shape)

    def __call__(self, weights: Floats) -> Floats:
        """From weights of shape (resamples, units) to (resamples, columns, columns), with the patterns last."""
        if self._by_unit is not None:
            sums = weights @ self._by_unit
        else:
            by_row = weights if self._unit is None else (own[self._unit] for own in weights)
            sums = np.stack([_sum_by_pattern(self._columns, self._pattern, self._shape, own) for own in by_row])
        sums = sums.reshape(len(weights), *self._shape)
        return sums if self._pattern is None else np.moveaxis(sums, 1, -1)


def summarize(system: System, columns: Floats, groups: Groups | None, seen: Bools | None) -> tuple[Sample, Units]:
    """Reduce one dataset's columns. `seen` marks the entries of the variables that are not missing."""
    if system.latent and groups is not None:
        return _latent_means(columns, groups) if seen is None else _latent_with_gaps(system, columns, groups, seen)
    sample, units = summarize_rows(system, columns), Units(columns, groups)
    if system.errors == "cluster" and groups is not None:
        sample = sample._replace(cluster=pad(groups.codes, len(sample.weights)))
    if system.random and groups is not None:
        sums = np.stack([groups.sums(columns * columns[z]) for z in system.column_of[list(system.random)]])
        return sample._replace(by_group=pad(sums, *sums.shape[:2], bucket(groups.count, steps=4))), units
    if seen is None:
        return sample, units
    pattern, directions = _missing_patterns(system, columns, seen, system.width)
    sample = sample._replace(pooled=_pool(columns, pattern, directions.shape[-1]), patterns=directions)
    if system.needs_rows:
        sample = sample._replace(pattern=pad(pattern, len(sample.weights)))
    return sample, units._replace(pattern=pattern)


def summarize_rows(system: System, columns: AnyArray) -> Sample:
    """The sample of (..., columns, rows), in NumPy or in compiled code. The constant marks the rows in use."""
    xp, rows = namespace(columns), columns.shape[-1]
    with np.errstate(all="ignore"):
        gram = columns @ columns.mT
    if not system.needs_rows:
        return Sample(gram)
    columns = pad(columns, *columns.shape[:-1], bucket(rows, steps=4)) if xp is np else columns
    return Sample(gram, columns, columns[..., 0, :])


def reweighting(system: System, sample: Sample, units: Units) -> tuple[Callable[[Floats], Sample], Sample]:
    """From weights, (resamples, units), to the fields of the sample that they change; and the fields that stay."""
    patterns, groups = sample.pooled.shape[-1] if system.pooled else 1, units.groups
    products = CrossProducts(units.columns, units.of_row, units.pattern if units.rows is None else None, patterns)
    by_rows = units.deviations if units.rows is None else units.rows
    if by_rows is not None and groups is not None:
        of_rows = CrossProducts(by_rows, groups.codes, None if units.rows is None else units.pattern, patterns)

    def reweight(weights: Floats) -> Sample:
        own = Sample(products(weights))
        if units.rows is not None:
            return own._replace(pooled=of_rows(weights), weights=pad(weights, len(weights), len(sample.weights)))
        if system.pooled:
            return Sample(own.gram.sum(axis=-1), pooled=own.gram, within=of_rows(weights) if system.latent else None)
        if not system.discrete:
            return own
        by_row = weights if units.of_row is None else weights[:, units.of_row]
        return own._replace(weights=pad(by_row, len(weights), len(sample.weights)))

    columns = sample.columns if system.discrete else None
    return reweight, Sample(None, columns, by_group=sample.by_group, patterns=sample.patterns, within=sample.within)


def by_unit(system: System, sample: Sample, units: Units) -> Sample:
    """A sample from which that of each unit can be taken: by `Sample.row`, or for groups along a leading axis."""
    if units.groups is None:
        return Sample(sample.gram, units.columns, units.columns[0], None, units.pattern, patterns=sample.patterns)

    def grams(columns: Floats) -> Floats:
        assert units.groups is not None
        return _sum_by_pattern(columns, units.groups.codes, (units.count, system.width, system.width), 1.0)

    def each_group(values: Floats) -> Floats:
        return np.moveaxis(values, -1, 0)[: units.count, ..., None]

    if units.deviations is None:
        return Sample(grams(units.columns), by_group=each_group(sample.by_group))
    means = units.columns.T[:, :, None] * units.columns.T[:, None]
    if units.rows is None or units.pattern is None:
        sizes = 1.0 * units.groups.sizes[:, None]
        return Sample(means, pooled=means[..., None], patterns=sizes, within=grams(units.deviations))
    count = sample.patterns.shape[-1]
    pooled = _pool(units.rows, units.pattern * units.count + units.groups.codes, count * units.count)
    return Sample(
        means,
        weights=np.ones((units.count, 1)),
        by_group=each_group(sample.by_group),
        pooled=each_group(pooled.reshape(*pooled.shape[:2], count, -1))[..., 0],
        patterns=np.broadcast_to(sample.patterns, (units.count, *sample.patterns.shape)),
    )


def in_units(system: System, sample: Sample, scaling: Scaling, loglik: AnyArray) -> AnyArray:
    """A standardized log-likelihood in the data's units."""
    return loglik - (_counts_by_variable(system, sample) * namespace(scaling.scale).log(scaling.scale)).sum()


def _counts_by_variable(system: System, sample: Sample) -> AnyArray:
    """How many values of each variable the likelihood is a density of."""
    inner, unit = system.auxiliary.responses if system.auxiliary else (), np.eye(system.variables)
    counts = sample.gram[0, 0] * unit[list({*system.responses, *inner})].sum(axis=0)
    if system.latent and system.incomplete:
        rows = (1 - missing_in(system, sample)) @ sample.pooled[0, 0]
        groups = seen_in_groups(system, sample) @ sample.weights
        return namespace(rows).where(np.isin(system.responses, inner), rows, groups) @ unit[list(system.responses)]
    if system.latent:
        return counts + sample.within[0, 0] * unit[list(inner)].sum(axis=0)
    if system.incomplete:
        return counts - missing_in(system, sample) @ sample.pooled[0, 0] @ unit[list(system.incomplete)]
    return counts


def lost_to_centring(system: System, sample: Sample) -> Floats:
    """The degrees of freedom that each response of a multilevel model lost by being centred in groups beforehand.

    Its G group means are then all zero, and no evidence of a small residual variance. They would multiply the
    posterior by σ⁻ᴳ, of which each coefficient between groups and the intercept's spread take back one power.
    """
    lost = np.zeros(len(system.responses))
    if not system.random:
        return lost
    sums = sample.by_group[-1][:, sample.by_group[-1, 0] > 0]
    between = np.sum(sums**2 / sums[0], axis=1) / np.diagonal(sample.gram)
    groups, random = sums.shape[1], list(system.random[:3])
    centred = between < CENTRED**2 * groups / sample.gram[0, 0]
    for own, equation in enumerate(system.equations):
        slopes = system.column_of[random][system.response_of[random] == own]
        if centred[equation.responses[0]] and centred[slopes].all():
            lost[own] = groups - np.isclose(between[list(equation.predictors)], 1).sum() - 1
    return lost


def _split(columns: Floats, groups: Groups) -> tuple[Floats, Floats]:
    """The groups' means, and the rows' deviations from them."""
    means = groups.sums(columns) / groups.sizes
    deviations = columns - means[:, groups.codes]
    # The squares of this column count the degrees of freedom, and it is orthogonal to the others.
    deviations[0] = np.sqrt(1 - 1 / groups.sizes)[groups.codes]
    return means, deviations


def _latent_means(columns: Floats, groups: Groups) -> tuple[Sample, Units]:
    means, deviations = _split(columns, groups)
    sizes, pattern = np.unique(groups.sizes, return_inverse=True)
    sizes = pad(1.0 * sizes, bucket(len(sizes)), fill=1)
    pooled, within = _pool(means, pattern, len(sizes)), deviations @ deviations.T
    sample = Sample(means @ means.T, pooled=pooled, patterns=sizes, within=within)
    return sample, Units(means, groups, pattern, deviations)


def _latent_with_gaps(system: System, columns: Floats, groups: Groups, seen: Bools) -> tuple[Sample, Units]:
    """A response of the whole group is known in all of its rows if one has it."""
    assert system.auxiliary is not None
    filled, seen = columns.copy(), seen.copy()
    for own in system.responses:
        means = groups.known_means(np.where(seen[own], columns[own], np.nan))
        filled[own] = np.where(seen[own], columns[own], np.nan_to_num(means))
        if own not in system.auxiliary.responses:
            columns[own], seen[own] = filled[own], ~np.isnan(means)
    size, (means, deviations) = bucket(groups.count, steps=4), _split(filled, groups)
    pattern, directions = _missing_patterns(system, columns, seen, max(size, system.width))
    count = directions.shape[-1]
    sums = np.stack([np.bincount(pattern * size + groups.codes, own, count * size) for own in columns])
    sample = Sample(
        means @ means.T,
        weights=pad(np.ones(groups.count), size),
        by_group=sums.reshape(-1, count, size),
        pooled=_pool(columns, pattern, count),
        patterns=directions,
        within=deviations @ deviations.T,
    )
    return sample, Units(means, groups, pattern, deviations, columns)


def _missing_patterns(system: System, columns: Floats, seen: Bools, depth: int) -> tuple[Ints, Floats]:
    """Each row's pattern, and `Sample.patterns`. A pattern is to hold `depth` sums of each column.

    A product changes with its missing factor at the rate of its other one, so rows pool only where that is equal too.
    """
    incomplete = list(system.incomplete)
    missing = ~seen[incomplete]
    rates = {(average, incomplete.index(own)): columns[slope] for own, average, slope in system.halves}
    for product, pair in enumerate(system.products, system.variables):
        for own, other in (pair, pair[::-1]):
            if own in incomplete:
                rates[product, incomplete.index(own)] = columns[other] * ~seen[own]
    keys = [*(1 * own for own in missing), *(np.unique(rate, return_inverse=True)[1] for rate in rates.values())]
    _, first, pattern = np.unique(combine(keys), return_index=True, return_inverse=True)
    if len(first) * system.width * depth > MOST_POOLED_VALUES:
        raise SizeLimitError(
            f"The missing values fall into {len(first):,} patterns, and with {system.width} columns that is past the "
            f"limit of {MOST_POOLED_VALUES:,} cross-products. Leave out incomplete covariates, or round the moderator."
        )
    directions = np.zeros((system.width, len(incomplete), bucket(len(first))))
    directions[incomplete, np.arange(len(incomplete)), : len(first)] = missing[:, first]
    for place, rate in rates.items():
        directions[place][: len(first)] = rate[first]
    return pattern, directions


def _pool(columns: Floats, pattern: Ints, patterns: int) -> Floats:
    sums = _sum_by_pattern(columns, pattern, (patterns, len(columns), len(columns)), 1.0)
    return np.ascontiguousarray(np.moveaxis(sums, 0, -1))


def _sum_by_pattern(columns: Floats, pattern: Ints | None, shape: tuple[int, ...], weights: Any) -> Floats:
    weighted = columns * weights
    if pattern is None:
        return weighted @ columns.T
    sums, order = np.zeros(shape), np.argsort(pattern, kind="stable")
    for own, rows in enumerate(np.split(order, np.cumsum(np.bincount(pattern))[:-1])):
        sums[own] = weighted[:, rows] @ columns[:, rows].T
    return sums
