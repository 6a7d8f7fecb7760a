"""A command's output files, of which it checks before any work that they can be written and replace nothing."""

from pathlib import Path
from typing import Any

from jaxmix.errors import DataError

_IMAGE_SUFFIXES = (".png", ".pdf", ".svg")


def check_new(path: Path | None) -> None:
    """Refuse a file that exists, since it may hold results, and a folder that does not."""
    if path is None:
        return
    target = path.expanduser()
    if target.is_file() or target.is_dir():
        raise DataError(f"'{path}' already exists and may hold results. Choose another name, or remove it first.")
    if not target.parent.is_dir():
        raise DataError(f"Cannot write '{path}': there is no folder '{path.parent}'.")


def check_new_image(path: Path | None) -> None:
    """Also refuse a name that does not say which kind of image to write."""
    check_new(path)
    if path is not None and path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise DataError(f"Cannot write an image to '{path}'. End its name in {' or '.join(_IMAGE_SUFFIXES)}.")


def save_image(plot: Any, path: Path) -> None:
    plot.savefig(path.expanduser(), dpi=200)
