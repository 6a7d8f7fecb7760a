"""Linear and generalized linear mixed models. Each is imported on first use, so neither waits for the other."""

from importlib import import_module
from typing import Any

_MODULES = {
    **dict.fromkeys(["LMM", "lmer", "mmrm"], "linear.model"),
    **dict.fromkeys(["GLMM", "glmer"], "generalized.model"),
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxmix.mixed' has no attribute {name!r}")
    return getattr(import_module(f"jaxmix.mixed.{_MODULES[name]}"), name)
