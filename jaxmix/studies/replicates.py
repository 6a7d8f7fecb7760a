"""A scenario's replicates as a source that draws them on the device, a tile at a time, as they are fitted."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.stages import Placed
from jaxmix.results.datasets import Sampler, Tile
from jaxmix.studies.covariates import ColumnSampler
from jaxmix.studies.loss import Loss


class Samplers(NamedTuple):
    """What draws the covariates, the responses and the lost rows, each with the key of its own stream."""

    covariates: dict[str, tuple[ColumnSampler, AnyArray]]
    responses: tuple[Sampler, AnyArray]
    loss: tuple[Loss, AnyArray] | None


class _Drawing(NamedTuple):
    samplers: Samplers
    start: AnyArray

    def tile(self, first: AnyArray, lanes: int) -> Tile:
        (columns, (sampler, key), loss), first = self.samplers, self.start + first
        covariates = {name: column.draw(own, first, lanes) for name, (column, own) in columns.items()}
        responses = sampler.draw(key, first, lanes, covariates)
        outcome = responses[-1] if responses.ndim > 2 else responses
        return Tile(responses, covariates, loss and loss[0].observed(outcome, loss[1], first))


@dataclass(frozen=True)
class Replicates:
    """`count` replicates from `start` on."""

    samplers: Placed[Samplers]
    start: int
    count: int
    bytes_held = 0

    @property
    def varied(self) -> frozenset[str]:
        return frozenset(self.samplers.host.covariates)

    @property
    def lacks_rows(self) -> bool:
        return self.samplers.host.loss is not None

    def take(self, which: slice) -> Self:
        own = range(self.start, self.start + self.count)[which]
        return replace(self, start=own.start, count=len(own))

    def on_device(self, size: int) -> _Drawing:
        return _Drawing(self.samplers.device, np.int32(self.start))

    def tile(self, first: AnyArray, lanes: int) -> Tile:
        return _Drawing(self.samplers.host, self.start).tile(first, lanes)
