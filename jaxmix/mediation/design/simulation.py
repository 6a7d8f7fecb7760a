"""Data drawn from the equations, on the host or in compiled code.

Arrays here have the shape (datasets, rows), or one that broadcasts to it. Parameters may differ by dataset.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxmix.distributions.links import PROBIT
from jaxmix.distributions.record import Family
from jaxmix.mediation.design.groups import Layout, paired_part
from jaxmix.mediation.design.params import Population
from jaxmix.mediation.design.variables import Design, coded
from jaxmix.mediation.equations.records import Parameters, auxiliary_of
from jaxmix.mediation.equations.system import DISCRETE, System
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.numerics.variates import Variates

_BETWEEN, _AVERAGES, _GAPS, _PREDICTORS, _COUNTS = range(16, 21)


class Noise(NamedTuple):
    """The random numbers of `lanes` datasets from number `first` on."""

    key: AnyArray
    first: AnyArray
    lanes: int

    def normal(self, count: int, size: int) -> AnyArray:
        """(count, lanes, size)"""
        values = streams.normal(self.key, self.first, count * size, self.lanes)
        return values.reshape(count, size, self.lanes).swapaxes(1, 2)

    def uniform(self, count: int, size: int) -> AnyArray:
        return streams.uniform(self.key, self.first, count * size, self.lanes).reshape(count, size, -1).swapaxes(1, 2)

    def part(self, number: int) -> "Noise":
        return self._replace(key=streams.substream(self.key, number))


@tree_of_arrays
class Template:
    """The variables of a single-level design, (variables, rows), and which of them the `varied` columns replace."""

    fixed: AnyArray
    varied: tuple[tuple[int, str, int | None], ...] = static()

    @classmethod
    def of(cls, design: Design, varied: Any) -> "Template":
        places = ((own, v.column, v.level) for own, v in enumerate(design.variables) if own and v.column in varied)
        return cls(design.matrix(design.values), tuple(places))

    def variables(self, covariates: Mapping[str, AnyArray]) -> list[AnyArray]:
        own = {index: coded(covariates[name], level) for index, name, level in self.varied}
        return [own.get(index, fixed) for index, fixed in enumerate(self.fixed)]


@tree_of_arrays
class Sampler:
    """Draws independent rows as `simulate` does. Its responses have the shape (responses, rows, lanes)."""

    template: Template
    parameters: Parameters
    system: System = static()

    def draw(self, key: AnyArray, first: AnyArray, lanes: int, covariates: Mapping[str, AnyArray]) -> AnyArray:
        noise, rows = Noise(key, first, lanes), self.template.fixed.shape[1]
        variables = self.template.variables({name: values.T for name, values in covariates.items()})
        drawn = respond(self.system, self.parameters, variables, noise.normal(len(self.system.responses), rows), noise)
        return namespace(key).stack([drawn[column].T for column in self.system.responses])


def respond(
    system: System,
    parameters: Parameters,
    variables: list[AnyArray],
    normal: AnyArray,
    noise: Noise,
    slopes: Mapping[int, Floats] = {},
    settle: Callable[[list[AnyArray], int], None] = lambda variables, column: None,
    clustered: bool = False,
) -> list[AnyArray]:
    """Draw each response in causal order, and return the variables with them in place.

    `normal` has a standard normal for each response, dataset and row. `slopes` are added to some coefficients, and
    `settle` may amend the variables after each response. If the normals are `clustered`, the counts follow them too.
    """
    variables, correlation = list(variables), parameters.correlation[..., None]
    for own, (column, family) in enumerate(zip(system.responses, system.families, strict=True)):
        eta, error = 0.0, normal[own]
        for term in np.flatnonzero(system.response_of == own):
            value = parameters.coef[..., term, None] + slopes.get(int(term), 0.0)
            for factor in system.factors(system.column_of[term]):
                value = value * variables[factor]
            eta = eta + value
        if own < system.correlated > 1:
            error = sum(correlation[..., own, other, :] * normal[other] for other in range(system.correlated))
        sigma = parameters.sigma[..., own, None]
        if family == "gaussian":
            variables[column] = eta + sigma * error
        elif clustered or DISCRETE[family].bounded:
            variables[column] = _quantile(DISCRETE[family], eta, sigma**2, error)
        else:
            variables[column] = _counts(DISCRETE[family], eta + 0 * error, sigma**2, noise.part(_COUNTS + own))
        settle(variables, column)
    return variables


def simulate(design: Design, population: Population, values: Mapping[str, NDArray[Any]], noise: Noise) -> Floats:
    """Draw datasets of shape (datasets, rows, responses), given the predictors' `values`.

    The two-condition design keeps each person's average, or only value, where `values` has the responses too.
    """
    drawn = _DRAWS[design.layout](design, population, values, noise)
    if population.missing is not None:
        lost = noise.part(_GAPS).uniform(len(drawn), drawn[0].shape[-1]) < population.missing[:, None, None]
        if design.system.latent and design.groups is not None and (inner := design.system.auxiliary):
            # A response of the whole group is lost from all of its rows.
            whole, codes = ~np.isin(design.system.responses, inner.responses), design.groups.codes
            lost[whole] = lost[whole][..., np.unique(codes, return_index=True)[1][codes]]
        drawn = list(np.where(lost, np.nan, drawn))
    return np.stack(drawn, axis=-1)


def _rows(design: Design, population: Population, values: Mapping[str, Any], noise: Noise) -> list[Floats]:
    system, (parameters, icc, _), variables = design.system, population, design.separately(values)
    count, rows = len(system.responses), len(design.values[design.roles.x])
    if parameters.auxiliary is not None:
        (inner, own), given = auxiliary_of(system, parameters), list(variables)

        def keep_observed(variables: list[Floats], column: int) -> None:
            variables[column] = np.where(np.isnan(given[column]), variables[column], given[column])

        normal = noise.part(_PREDICTORS).normal(len(inner.responses), rows)
        variables = respond(inner, own, variables, normal, noise, settle=keep_observed)
    normal = noise.normal(count, rows)
    if icc is not None and design.groups is not None:
        shared = noise.part(_BETWEEN).normal(count, design.groups.count)[..., design.groups.codes]
        normal = np.sqrt(1 - icc[:, None, None]) * normal + np.sqrt(icc[:, None, None]) * shared
    drawn = respond(system, parameters, variables, normal, noise, clustered=icc is not None)
    return [drawn[column] for column in system.responses]


def _slopes(design: Design, population: Population, values: Mapping[str, Any], noise: Noise) -> list[Floats]:
    system, parameters, groups, mediator = design.system, population.parameters, design.groups, design.roles.m[0]
    assert groups is not None
    effects = parameters.random @ noise.part(_BETWEEN).normal(len(system.random), groups.count).swapaxes(0, 1)
    slopes = {term: effects[:, own, groups.codes] for own, term in enumerate(system.random)}

    def split(variables: list[Floats], column: int) -> None:
        if column == system.responses[0]:
            parts = design.separately({mediator: variables[column]})
            for own in (*design.columns.mediators, *design.columns.mediator_means):
                variables[own] = parts[own]

    drawn = respond(
        system, parameters, design.separately(values), noise.normal(2, len(groups.codes)), noise, slopes, split
    )
    return [drawn[column] for column in system.responses]


def _latent(design: Design, population: Population, values: Mapping[str, Any], noise: Noise) -> list[Floats]:
    system, parameters, groups, variables = (
        design.system,
        population.parameters,
        design.groups,
        design.separately(values),
    )
    assert groups is not None
    normal = noise.part(_BETWEEN).normal(len(system.responses), groups.count)[..., groups.codes]
    between, (inner, own) = respond(system, parameters, variables, normal, noise), auxiliary_of(system, parameters)
    within = respond(inner, own, variables, noise.normal(len(inner.responses), len(groups.codes)), noise)
    return [between[column] + (within[column] if column in inner.responses else 0.0) for column in system.responses]


def _pairs(design: Design, population: Population, values: Mapping[str, Any], noise: Noise) -> list[Floats]:
    system, parameters, pairs, variables = design.system, population.parameters, design.pairs, design.separately(values)
    assert pairs is not None
    shape = (len(system.responses), pairs.shape[1])
    normal = noise.part(_AVERAGES).normal(*shape)
    averages = list(np.moveaxis(np.atleast_2d(parameters.sigma), -1, 0)[..., None] * normal)

    def settle_average(variables: list[Floats], column: int) -> None:
        own = system.responses.index(column)
        if is_kept := (name := design.roles.responses[own]) in values:
            kept, slope = (paired_part(part, values[name], pairs) for part in ("average", "slope"))
            drawn = np.nanmean(kept) + np.nanstd(kept) * normal[own]
            averages[own] = np.where(np.isnan(kept), drawn, kept + slope * variables[column])
        for mean in design.columns.mediator_means[own : own + 1]:
            # Averages that are drawn are centred in their population, and not in each dataset.
            variables[mean] = averages[own] - is_kept * averages[own].mean(-1, keepdims=True)

    differences = respond(system, parameters, variables, noise.normal(*shape), noise, settle=settle_average)
    order = np.argsort(pairs.ravel())[np.sum(pairs < 0) :]
    halves = zip(averages, (differences[column] / 2 for column in system.responses), strict=True)
    return [np.concatenate([average - half, average + half], axis=-1)[:, order] for average, half in halves]


_DRAWS = {Layout.ROWS: _rows, Layout.SLOPES: _slopes, Layout.LATENT: _latent, Layout.PAIRS: _pairs}


def _quantile(family: Family, eta: AnyArray, alpha: AnyArray, normal: AnyArray) -> AnyArray:
    """The response of the same rank as a normal. Clustering the normals leaves each row's distribution as it is."""
    rank, mean = PROBIT.mean(normal), family.link.mean(eta)
    if family.bounded:
        return (rank < mean) + 0 * mean
    from scipy import stats

    return (
        stats.nbinom.ppf(rank, 1 / alpha, 1 / (1 + alpha * mean))
        if family.dispersion
        else stats.poisson.ppf(rank, mean)
    )


def _counts(family: Family, eta: AnyArray, alpha: AnyArray, noise: Noise) -> AnyArray:
    variates = Variates(noise.key, noise.first, eta.shape[1], noise.lanes)
    return family.draw(variates, None, mean=eta.T, **family.others((alpha + 0 * eta).T)).T
