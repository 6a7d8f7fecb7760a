"""The command line: arguments in, text and files out. Nothing here imports JAX until a command runs."""

import gc
import io
import os
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Any

import typer

from jaxmix.cli import commands
from jaxmix.errors import JaxmixError

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_INTERRUPTED = 130


def build_app() -> typer.Typer:
    """Make one command of each module in `commands`, named after it."""
    app = typer.Typer(
        help="Mixed models, marginalized panel models, screening designs, mediation and simulation studies.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        callback=lambda: None,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one message and status 1."""

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"Warning: {message}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives a redirected result the locale's code page, which lacks most labels and the arrows of a summary.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    # Importing and tracing make millions of lasting objects, which the collector would scan again and again.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            build_app()(arguments, prog_name="jaxmix")
    except (JaxmixError, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: This machine has too little memory for the job.")
    except SystemExit as stop:
        if stop.code != _INTERRUPTED:
            raise
        print("Interrupted.", file=sys.stderr, flush=True)
        # An ordinary exit would wait for the chunks under way, whose results nobody is left to store.
        os._exit(_INTERRUPTED)
    finally:
        gc.freeze()
