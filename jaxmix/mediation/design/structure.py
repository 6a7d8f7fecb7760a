"""The numbered equations that the roles imply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxmix.mediation.design.groups import Layout
from jaxmix.mediation.design.roles import Roles
from jaxmix.mediation.equations.system import Equation, System


class Columns(NamedTuple):
    """The numbers of the variables by their role.

    `mediators` are the responses as they predict later ones, which with random slopes is their part within groups,
    and `mediator_means` go with them. `moderators` and `covariates` are by the user's column, and `within` has the
    covariates' parts within groups, for a model of latent means. See `System` for the `halves`.
    """

    variables: int
    exposure: list[int]
    responses: list[int]
    mediators: list[int]
    mediator_means: list[int]
    moderators: Mapping[str, list[int]]
    covariates: Mapping[str, list[int]]
    within: Mapping[str, list[int]]
    halves: tuple[tuple[int, int, int], ...]


def equations_of(roles: Roles, layout: Layout, columns: Columns) -> System:
    x, m, responses = columns.exposure, columns.mediators, columns.responses
    products: dict[tuple[int, int], int] = {}

    def times(left: list[int], right: list[int]) -> list[int]:
        return [products.setdefault((i, j), columns.variables + len(products)) for j in right for i in left]

    def predictors(own: int, paths: Mapping[str, list[int]], extra: list[int]) -> tuple[int, ...]:
        acting = [(path, name) for path in paths for name in roles.moderation.get(path, ()) if paths[path]]
        moderators = [column for _, name in acting for column in columns.moderators[name]]
        moderated = [column for path, name in acting for column in times(paths[path], columns.moderators[name])]
        by_name = {**columns.moderators, **columns.covariates}
        covariates = [column for name in (roles.x, *roles.adjusted_for[own]) for column in by_name.get(name, [])]
        causes = [column for own_columns in paths.values() for column in own_columns]
        return tuple(dict.fromkeys([0, *causes, *moderators, *moderated, *extra, *covariates]))

    sets = [(column,) for column in responses[:-1]] if roles.serial else [tuple(responses[:-1])] * bool(m)
    equations = [
        Equation(own, predictors(j, {"a": x, "d": m[:j]}, columns.mediator_means[:j]), roles.mediator_family)
        for j, own in enumerate(sets)
    ]
    extra = [*(times(x, m) if roles.interaction else []), *columns.mediator_means]
    equations.append(Equation((responses[-1],), predictors(-1, {"direct": x, "b": m}, extra), roles.family))
    covariates = tuple(column for own in columns.covariates.values() for column in own)
    uncentred = tuple(eq.responses[0] for eq in equations if eq.discrete)
    system = System(tuple(equations), columns.variables, tuple(products), covariates)
    if layout is Layout.PAIRS:
        return replace(system, uncentred=(*responses, *covariates))
    if layout is Layout.SLOPES:
        first = len(equations[0].predictors)
        # Beside the mediator's group mean, a correlation of the two intercepts would not be identified.
        return replace(system, random=(1, first + 2, first + 1, 0, first), blocks=(3, 1, 1) if roles.separate else (5,))
    return replace(system, uncentred=uncentred, errors="cluster" if roles.cluster else roles.se)


def with_latent_means(system: System, roles: Roles, columns: Columns, varying: Sequence[int]) -> System:
    """Within groups, each of the `varying` responses depends on its covariates and on those before it."""
    equations = []
    for place, own in enumerate(varying):
        covariates = [column for name in roles.adjusted_for[own] for column in columns.within.get(name, [])]
        earlier = [columns.responses[before] for before in varying[:place]]
        equations.append(Equation((columns.responses[own],), (*earlier, *covariates)))
    return replace(system, latent=True, auxiliary=System(tuple(equations), system.variables, system.products))


def with_gaps(system: System, incomplete: Collection[int]) -> System:
    """Incomplete predictors are jointly normal given the complete ones: each depends on those and the ones before."""
    predictors = sorted(set(incomplete) - set(system.responses))
    complete = [column for column in range(system.width) if set(system.factors(column)).isdisjoint(incomplete)]
    equations = tuple(Equation((own,), (*complete, *predictors[:place])) for place, own in enumerate(predictors))
    auxiliary = System(equations, system.variables, system.products) if equations else system.auxiliary
    return replace(system, incomplete=tuple(sorted(incomplete)), auxiliary=auxiliary)


def with_lost_conditions(system: System, columns: Columns) -> System:
    """Each response's average depends on all that comes before it, so that one value of a person informs the other."""
    differences, averages, _ = zip(*columns.halves, strict=True)
    equations = tuple(
        Equation((own,), (0, *system.covariates, *differences[: max(place + 1, system.correlated)], *averages[:place]))
        for place, own in enumerate(averages)
    )
    return replace(
        system,
        incomplete=tuple(sorted([*differences, *averages])),
        halves=columns.halves,
        auxiliary=System(equations, system.variables),
    )
