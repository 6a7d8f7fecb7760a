"""The line on standard error that shows how far a long call has come, on a terminal or in a notebook.

Every public call is `waiting`, and a loop of known length is also `counting`. A thread of its own draws the line, so
the clock goes on while compiled code runs, and a short call writes nothing.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import copy_context
from typing import Any

QUIET_SECONDS = 2.0
"""How long a call runs before it shows anything. A loop shows its count after half of that."""

_SECONDS_A_DRAW = 0.25
_SECONDS_A_LOGGED_DRAW = 5.0
_BAR = "{desc}{percentage:3.0f}%|{bar:20}| {n:,.0f}/{total:,} {unit}, {elapsed} so far, {remaining} left"


class Count:
    """How many of `total` units are `done`. `under_way` are those that an inner loop is working through."""

    def __init__(self, total: int, unit: str, done: int = 0) -> None:
        self.total, self.unit, self.done, self.under_way = total, unit, done, 0
        self.done_before, self.shown, self.began = done, float(done), time.monotonic()

    def add(self, units: int = 1) -> None:
        with _lock:
            self.done, self.under_way = self.done + units, 0


class _Job:
    """A call, with the loops that it is in, from the outermost. A `kept` line shows at once and stays at the end."""

    def __init__(self, name: str, shown: bool, kept: bool) -> None:
        self.name, self.shown, self.kept, self.began = name, shown, kept, time.monotonic()
        self.counts: list[Count] = []
        self.width, self.due = 0, self.began + (0 if kept else QUIET_SECONDS)
        self.context = copy_context()  # It tells a notebook under which cell to write.

    def draw(self) -> None:
        from tqdm import tqdm

        now, name = time.monotonic(), "" if self.kept else f"{self.name}: "
        self.due = now + (0 if _is_watched() else _SECONDS_A_LOGGED_DRAW)
        lasting = [count for count in self.counts if self.kept or now - count.began > QUIET_SECONDS / 2]
        line = f"{name}{tqdm.format_interval(now - self.began)} so far"
        if lasting and lasting[0].total:
            share = 0.0
            for count in reversed(lasting):
                done = count.done + share * count.under_way
                share = done / max(count.total, 1)
            count.shown = min(max(count.shown, done), count.total)
            has_blocks = "utf" in str(getattr(sys.stderr, "encoding", "")).lower()
            form = {"prefix": name, "unit": count.unit, "ascii": not has_blocks, "bar_format": _BAR}
            line = tqdm.format_meter(count.shown, count.total, now - count.began, initial=count.done_before, **form)
        # A line that wraps could not be written over.
        line = line[: shutil.get_terminal_size((200, 0)).columns - 1]
        _write(f"\r{line:{self.width}}" if self.width else f"\r{line}")
        self.width = len(line)

    def erase(self) -> None:
        if self.width:
            _write(f"\r{' ' * self.width}\r")
        self.width = 0


_lock = threading.RLock()
_job: _Job | None = None
_drawer: threading.Thread | None = None


def waiting(name: str, show: bool | None = None) -> AbstractContextManager[Any]:
    """Show the time that this block has taken, once that is long. `show=False` silences all that runs inside it."""
    if _job is not None or not _is_main() or (show is not False and not _is_watched()):
        return nullcontext()
    return _running(_Job(name, show is not False, kept=False))


@contextmanager
def counting(total: int, unit: str, done: int = 0) -> Iterator[Count]:
    """Show how much of a loop is done. Any thread may add to the count."""
    count = Count(total, unit, done)
    counts = _job.counts if _job is not None and _is_main() else []
    counts.append(count)
    try:
        yield count
    finally:
        counts.remove(count)


def in_steps(total: int, step: int, unit: str) -> Iterator[slice]:
    """Go through `range(total)` in slices of `step`, `counting` it."""
    with counting(total, unit) as count:
        for first in range(0, total, step):
            count.under_way = size = min(step, total - first)
            yield slice(first, first + size)
            count.add(size)


def counted[T](items: Collection[T], unit: str) -> Iterator[T]:
    """Go through the items, `counting` them."""
    return (item for _, item in zip(in_steps(len(items), 1, unit), items, strict=True))


@contextmanager
def kept_bar(total: int, unit: str, done: int, show: bool | None) -> Iterator[Count]:
    """Count a job whose bar shows from the start and stays. `show` overrides whether anyone is watching."""
    shown = _is_watched() if show is None else show
    job = _Job("", shown, kept=True)
    job.counts.append(count := Count(total, unit, done))
    with _running(job) if _is_main() or (shown and _job is None) else nullcontext():
        yield count


def make_room() -> None:
    """Erase the line, so that a message starts at the margin."""
    with _lock:
        if _job is not None:
            _job.erase()


@contextmanager
def _running(job: _Job) -> Iterator[None]:
    global _job, _drawer
    outer = _job
    try:
        with _lock:
            make_room()
            _job = job
            if job.shown and (_drawer is None or not _drawer.is_alive()):
                _drawer = threading.Thread(target=_keep_drawing, name="jaxmix progress", daemon=True)
                _drawer.start()
        yield
    finally:
        with _lock:
            _job = outer
            if job.shown and job.kept:
                job.draw()
                _write("\n")
            else:
                job.erase()


def _keep_drawing() -> None:
    """One thread serves a series of short calls, for which starting one each would be a noticeable cost."""
    global _drawer
    while True:
        time.sleep(_SECONDS_A_DRAW)
        with _lock:
            if _job is None:
                _drawer = None
                return
            if _job.shown and time.monotonic() >= _job.due:
                _job.context.run(_job.draw)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_watched() -> bool:
    with suppress(AttributeError, ValueError):  # A program may have no standard error, or have closed it.
        return ("ipykernel" in sys.modules or sys.stderr.isatty()) and os.environ.get("JAXMIX_PROGRESS") != "0"
    return False


def _write(text: str) -> None:
    with suppress(AttributeError, ValueError, OSError):
        sys.stderr.write(text)
        sys.stderr.flush()
