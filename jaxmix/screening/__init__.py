"""Definitive screening designs: planning the runs, choosing a model, and finding the best settings."""

from jaxmix.screening.batch import ScreeningBatch
from jaxmix.screening.design import Design, dsd
from jaxmix.screening.fit import ScreeningFit
from jaxmix.screening.model import Screening, screen
from jaxmix.screening.results.settings import BestSettings, best_settings

__all__ = ["BestSettings", "Design", "Screening", "ScreeningBatch", "ScreeningFit", "best_settings", "dsd", "screen"]
