"""A method and its settings."""

from dataclasses import dataclass
from typing import Any

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError, SizeLimitError, check_choice
from jaxmix.mediation.bayes.sampler import adapts
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.random import Seed, generator

METHODS = ("bayes", "bootstrap", "monte_carlo", "sobel")
MOST_DRAWN_VALUES = 200_000_000

_LEAST_DRAWS = 100


@dataclass(frozen=True)
class Method:
    """A method with its settings. `draws` counts those of all chains together."""

    name: str
    interval: str
    draws: int
    chains: int
    warmup: int
    seed: Seed
    priors: list[tuple[Any, list[int]]]

    def runs_chains_in_a_batch(self, system: System) -> bool:
        """Gaussian equations on complete rows have a posterior that a batch can draw from directly."""
        return self.name == "bayes" and bool(system.discrete or not system.separable or self.priors)

    @classmethod
    def of(
        cls,
        system: System,
        name: str | None,
        interval: str,
        draws: int | None,
        chains: int | None,
        warmup: int | None,
        seed: Seed,
        priors: list[tuple[Any, list[int]]],
    ) -> "Method":
        """Check the options and fill in the defaults."""
        if name is None:
            name = "sobel" if len(system.responses) == 1 else "bayes" if system.errors == "model" else "bootstrap"
        check_choice("method", name, METHODS)
        check_choice("interval", interval, ["percentile", "bca"])
        generator(seed)
        if system.random and name != "bayes":
            raise ModelError(
                f"method='{name}' is for single-level models, and for an exposure between groups. With slopes that "
                "vary by group, use method='bayes', or give cluster= in place of group=."
            )
        if system.errors != "model" and name == "bayes":
            option = "cluster=" if system.errors == "cluster" else f"se='{system.errors}'"
            raise ModelError(
                f"{option} corrects the errors of the classical methods, and has no part in a posterior. "
                "Use method='bootstrap'" + ", or model the clusters with group=." * (system.errors == "cluster")
            )
        if interval == "bca" and name != "bootstrap":
            raise ModelError(f"interval='bca' needs method='bootstrap', not '{name}'.")
        if priors and name != "bayes":
            raise ModelError(f"Priors have no part in method='{name}'. Leave them out, or use method='bayes'.")
        for option, value in {"chains": chains, "warmup": warmup}.items():
            if value is not None and name != "bayes":
                raise ModelError(f"method='{name}' runs no Markov chain and has no use for {option}. Leave it out.")
        chains = 4 if chains is None else chains
        usual = {"bayes": 4000 if system.discrete or system.random else 8000, "bootstrap": 5000}.get(name, 10_000)
        draws = usual if draws is None else draws
        warmup = (700 if priors else 400 if adapts(system) else 200) if warmup is None else warmup
        whole_number("chains", chains, 1)
        whole_number("warmup", warmup, 20)
        whole_number("draws", draws, max(_LEAST_DRAWS, 10 * chains))
        if (draws + chains * warmup) * (system.npar + system.width) > MOST_DRAWN_VALUES:
            raise SizeLimitError(
                f"{draws:,} draws of this model are past the limit of {MOST_DRAWN_VALUES:,} values. Ask for fewer."
            )
        draws = -(-draws // chains) * chains if name == "bayes" else draws
        return cls(name, interval, int(draws), int(chains), int(warmup), seed, priors)
