"""The parameters that a search moves besides the covariances, and the predictors that they give.

In this order they are the mean's coefficients, the family's shape, the coefficients of logit π and those of log φ. All
coefficients are on conditioned columns. Where a lone intercept can run to a limit, the search takes the square root of
the odds or of α instead. As for a standard deviation, the limit is then an ordinary minimum, at zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import jax
import numpy as np

from jaxmix.distributions.record import Family
from jaxmix.formula.parts import is_constant
from jaxmix.mixed.design.joint import JointDesign
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import AnyArray, Floats, namespace

_LEAST_ODDS = 1e-200
_LARGEST_LOGARITHM = 230.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The "others" are the parameters after the mean's coefficients, of which each part has its `sizes`.

    Parts with `regressions` have columns of their own, and those with `roots` are searched as square roots. Where
    cutpoints replace the intercept, the search keeps the intercept and holds the first cutpoint at zero. `members`
    and `in_zero` describe a `JointDesign`: what each grouping is made of, and which effects are the zero part's.
    """

    family: Family
    sizes: tuple[tuple[str, int], ...] = ()
    regressions: tuple[str, ...] = ()
    roots: tuple[str, ...] = ()
    members: tuple[tuple[int, ...], ...] = ()
    in_zero: tuple[bool, ...] = ()

    @classmethod
    def of(cls, family: Family, joint: MixedDesign) -> Self:
        shape, dispersion, parts = family.shape, family.dispersion, joint.parts
        present = {"zero": family.zero, "dispersion": dispersion}
        sizes = {"shape": shape.size - shape.replaces_intercept} if shape else {}
        sizes |= {name: len(parts[name].names) if name in parts else 1 for name in present if present[name]}
        regressions = tuple(name for name, part in parts.items() if not is_constant(part.source.formula))
        has_limit = {"zero": family.zero, "dispersion": dispersion and dispersion.limit}
        roots = tuple(name for name in has_limit if has_limit[name] and name not in regressions)
        own = cls(family, tuple(sizes.items()), regressions, roots)
        if not isinstance(joint, JointDesign):
            return own
        first = len(joint.places) - parts["zero"].covariance.size
        return replace(own, members=joint.members, in_zero=tuple((joint.places.argsort() >= first).tolist()))

    @cached_property
    def spans(self) -> dict[str, slice]:
        ends = [0, *accumulate(size for _, size in self.sizes)]
        return {name: slice(*ends[index : index + 2]) for index, (name, _) in enumerate(self.sizes)}

    @cached_property
    def size(self) -> int:
        return sum(size for _, size in self.sizes)

    @property
    def has_location(self) -> bool:
        """Whether the first column of X stands for the first cutpoint."""
        return self.family.shape is not None and self.family.shape.replaces_intercept

    @property
    def power(self) -> int:
        return self.family.dispersion.power if self.family.dispersion else 0

    @cached_property
    def logarithmic(self) -> Self:
        """The same without square roots."""
        return replace(self, roots=())

    @cached_property
    def signs(self) -> Floats:
        """A root is exp(sign × coefficient / 2), and the other parameters have a sign of zero: (others, 1)."""
        return self.marking("zero") * ("zero" in self.roots) + (
            self.power * self.marking("dispersion") * ("dispersion" in self.roots)
        )

    def marking(self, *names: str) -> Floats:
        """One for the others that belong to these parts: (others, 1)."""
        return np.array([name in names for name, size in self.sizes for _ in range(size)], float)[:, None]

    def split(self, free: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The mean's coefficients and the others."""
        return free[: len(free) - self.size], free[len(free) - self.size :]

    def to_roots(self, coefficients: AnyArray) -> AnyArray:
        """The others as the search takes them, from those of `logarithmic`, (others, lanes)."""
        xp, is_root = namespace(coefficients), self.signs != 0
        return xp.where(is_root, xp.exp(self.signs * xp.where(is_root, coefficients, 0.0) / 2), coefficients)

    def from_roots(self, others: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.where(self.signs != 0, 2 * self.signs * np.log(np.where(self.signs, abs(others), 1.0)), others)

    def predictors(self, others: AnyArray, parts: Mapping[str, Any]) -> dict[str, AnyArray]:
        """The family's predictors besides η, without random effects. `parts` has the columns of the regressions."""
        xp, own = namespace(others), {name: others[span] for name, span in self.spans.items()}

        def linear(name: str) -> AnyArray:
            values = parts[name].fixed_part(own[name]) if name in self.regressions else own[name][0]
            return xp.clip(values, -_LARGEST_LOGARITHM, _LARGEST_LOGARITHM)

        found = {}
        if "shape" in own:
            location = [xp.zeros((1, others.shape[1]))] * self.has_location
            found["shape"] = xp.concatenate([*location, own["shape"]])
        if "zero" in own:
            found["zero"] = xp.log(own["zero"][0] ** 2 + _LEAST_ODDS) if "zero" in self.roots else linear("zero")
        if "dispersion" in own:
            is_root = "dispersion" in self.roots
            found["dispersion"] = own["dispersion"][0] ** 2 if is_root else xp.exp(self.power * linear("dispersion"))
        return found
