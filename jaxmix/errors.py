"""The errors and warnings that users see, and the helpers that word them."""

import difflib
import importlib
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, ModuleType

from jaxmix.progress import make_room


class JaxmixError(Exception):
    """The base of every error that jaxmix raises on purpose."""


class DataError(JaxmixError, ValueError):
    """A file, column or value cannot be used."""


class FormulaError(JaxmixError, ValueError):
    """A formula is malformed, or calls something that formulas may not."""


class ModelError(JaxmixError, ValueError):
    """An argument, or a combination of them, does not describe something that can be estimated."""


class SizeLimitError(JaxmixError):
    """The job is past a stated limit on memory or size."""


class MissingExtraError(JaxmixError, ImportError):
    """An optional package is not installed."""


class JaxmixWarning(UserWarning):
    """The base of every warning that jaxmix gives."""


class ConvergenceWarning(JaxmixWarning):
    """An optimizer or sampler did not reach an answer that can be trusted."""


class DataWarning(JaxmixWarning):
    """The model differs from the one asked for because of what the data hold."""


_silent = ContextVar("silent", default=False)


@contextmanager
def silenced() -> Iterator[None]:
    """Give no warnings in this thread. `warnings.catch_warnings` would change the filters of every thread."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


def warn(message: str, category: type[JaxmixWarning] = JaxmixWarning) -> None:
    """Give a warning that points at the caller's line, however deep in the package it arises."""
    if _silent.get():
        return
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    make_room()
    warnings.warn(message, category, stacklevel=level)


def listed(values: Iterable[object], most: int = 8) -> str:
    """Quote the first few values, for a message."""
    names = [f"'{value}'" for value in values]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the nearest known name, or else lists them."""
    by_folded = {str(option).strip().casefold(): option for option in known}
    near = difflib.get_close_matches(str(name).strip().casefold(), by_folded, n=1)
    return f"Did you mean '{by_folded[near[0]]}'?" if near else f"Choose from {listed(by_folded.values(), 12)}."


def check_choice(argument: str, value: object, options: Collection[object]) -> None:
    """Refuse a value that is not one of the options."""
    if value not in list(options):
        raise ModelError(f"Unknown {argument} {value!r}. {suggestion(value, options)}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs jaxmix's '{extra}' extra ({error}). Install it with: {install_command(module, extra)}"
        ) from error


def install_command(module: str, extra: str) -> str:
    """Name the extra's own packages, which works wherever jaxmix came from, and this very Python."""
    from importlib import metadata, util

    try:
        required = [line.partition(";") for line in metadata.requires("jaxmix") or ()]
    except metadata.PackageNotFoundError:
        required = []
    packages = [package.strip() for package, _, marker in required if re.search(f"extra == .{extra}.", marker)]
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    installer = f"{python} -m pip install" if util.find_spec("pip") else f"uv pip install --python {python}"
    return " ".join([installer, *(f'"{package}"' for package in packages or [module.partition(".")[0]])])
