"""Definitive screening designs: planning the runs, choosing a model, and finding the best settings.

Planning needs no JAX, so each name is imported on first use.
"""

from importlib import import_module
from typing import Any

_MODULE_BY_NAME = {
    **dict.fromkeys(["Design", "dsd"], "design"),
    **dict.fromkeys(["Screening", "screen"], "model"),
    **dict.fromkeys(["BestSettings", "best_settings", "plot_profiles"], "results.settings"),
    "ScreeningBatch": "batch",
    "ScreeningFit": "fit",
}

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module '{__name__}' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
