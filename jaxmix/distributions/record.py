"""What a response family is. Its functions take its predictors by name, as arrays that broadcast against y.

| Predictor | Is |
| --- | --- |
| `mean` | η, on the scale of the link |
| `dispersion` | α, which grows with the variance. It is the reported φ or its inverse |
| `zero` | The logit of the probability of an extra zero |
| `shape` | Further parameters without constraints, along a first axis |
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import jax
from jax import Array

from jaxmix.distributions.links import Link
from jaxmix.numerics.arrays import AnyArray, Bools, Floats

FIRST_DISPERSION = 0.3

Split = tuple[dict[str, AnyArray], AnyArray]
"""What `log_density` takes besides η, by name, and the term of the log density that is free of η."""


@dataclass(frozen=True)
class Dispersion:
    """φ has this `name` and `meaning`, and α = φ ** `power`.

    Where α can be zero, `limit` names the family that is left. `moments`(y, η, w, α, inflation) improves a guess at α.
    `start`(mean, sd) is the first guess from those of y. An α that has units must take them from there.
    """

    name: str
    meaning: str
    power: int
    limit: str | None = None
    moments: Callable[..., tuple[Array, Array]] | None = None
    start: Callable[[Array, Array], Array | float] = lambda mean, sd: FIRST_DISPERSION


@dataclass(frozen=True)
class Shape:
    """Parameters that all rows share, reported under `key` by `names`. Arrays have them on the first axis.

    `values` maps the free parameters to the reported ones, and `free` maps back, to NaN for values that break the
    `rule`. `start`(y, weight) guesses the free ones of each lane. Where they have ends, those are stationary points,
    which `at_bound` marks, each on its own, and `bound_note` explains. Where they are cutpoints that take the place of
    the intercept, the first free one moves them all.
    """

    key: str
    names: tuple[str, ...]
    rule: str
    values: Callable[[AnyArray], AnyArray]
    free: Callable[[Floats], Floats]
    start: Callable[[AnyArray, AnyArray], AnyArray]
    at_bound: Callable[[AnyArray], AnyArray] = lambda free: (free != free) & False
    bound_note: str = ""
    is_normal_at_bound: bool = False
    replaces_intercept: bool = False

    @property
    def size(self) -> int:
        return len(self.names)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Family:
    """A row's log density is `constant`(y, trials) + term + `log_density`(y, trials, mean=η, **others).

    `split`(y, trials, **predictors) gives `others` and the term from the predictors besides η, so that no loop over
    modes or nodes repeats that work. It and `log_density` are JAX code, whose derivatives come from autodiff. The
    other functions take NumPy or JAX arrays:

    - `mean`(**predictors) and `variance`(trials, **predictors) are those of y.
    - `draw`(variates, trials, **predictors) samples y times the trials, where trials of None are all one.
    - `check`(y times the trials, trials) marks the impossible entries under each cause.
    - `needs`(y) marks, for each kind of value without which a parameter cannot be estimated, the rows that have it.
    - `start`(y, trials) is a finite η that suits each row.
    - `probabilities`(**predictors) are those of a family's categories, whose `labels` are in order, on a first axis.

    `holds` says in words what y may be, and `filler` is one such value, for rows that are absent. `linked` says that η
    is the link of the mean, but for extra zeros. A `bounded` y is a share of its trials, and a `discrete` one times its
    trials is whole. The density of y = `lowest` never falls as η falls, nor that of `highest` as it rises. `has_zeros`
    says whether y = 0 has a probability before any `zero` part, which is "fixed" or "random". Without `concave`, a
    row's curvature in η can be negative, and with `heavy_tails` its likelihood falls only as a power of η. `precise` is
    the same family in a slower form, for vast numbers of trials.
    """

    name: str
    link: Link
    holds: str
    log_density: Callable[..., Array]
    mean: Callable[..., AnyArray]
    variance: Callable[..., AnyArray]
    draw: Callable[..., AnyArray]
    check: Callable[[AnyArray, AnyArray], dict[str, Bools]]
    start: Callable[[AnyArray, AnyArray], AnyArray]
    constant: Callable[[AnyArray, AnyArray], AnyArray] = lambda y, trials: 0 * y
    split: Callable[..., Split] = lambda y, trials: ({}, 0.0)
    needs: Callable[[AnyArray], dict[str, Bools]] = lambda y: {}
    probabilities: Callable[..., AnyArray] | None = None
    dispersion: Dispersion | None = None
    shape: Shape | None = None
    filler: float = 0.0
    lowest: float | None = None
    highest: float | None = None
    linked: bool = True
    bounded: bool = False
    discrete: bool = False
    concave: bool = False
    has_zeros: bool = False
    heavy_tails: bool = False
    labels: tuple[str, ...] = ()
    zero: str | None = None
    precise: "Family | None" = None

    @property
    def hurdle(self) -> bool:
        """Whether all zeros come from the `zero` part, and so say nothing of η."""
        return self.zero is not None and not self.has_zeros

    @property
    def categories(self) -> int:
        return len(self.labels)

    @property
    def atoms(self) -> tuple[float, ...]:
        """The values that have a probability, where the others have a density."""
        if self.discrete:
            return ()
        return (*[0.0] * (self.has_zeros or self.hurdle), *([] if self.highest is None else [self.highest]))

    def impossible(self, counts: AnyArray, trials: AnyArray = 1.0) -> AnyArray:
        """Which entries fail the `check`."""
        return reduce(or_, self.check(counts, trials).values())

    def others(self, dispersion: Any) -> dict[str, Any]:
        """α by name, if this family has one."""
        return {"dispersion": dispersion} if self.dispersion else {}

    def total(self, y: Array, trials: Array, mean: Array, **predictors: Array) -> Array:
        """The log density with all its terms."""
        moving = {"zero": predictors.pop("zero")} if self.zero == "random" else {}
        others, term = self.split(y, trials, **predictors)
        return self.constant(y, trials) + term + self.log_density(y, trials, mean=mean, **moving, **others)
