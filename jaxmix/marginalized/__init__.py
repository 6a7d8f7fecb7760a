"""Marginalized random-effects models: population-averaged effects for repeated categorical responses."""

from jaxmix.marginalized.design.dependence import AR1, Cholesky, Independence, RandomIntercept, Transition
from jaxmix.marginalized.households import household_panel
from jaxmix.marginalized.model import MREM, mrem

__all__ = ["AR1", "MREM", "Cholesky", "Independence", "RandomIntercept", "Transition", "household_panel", "mrem"]
