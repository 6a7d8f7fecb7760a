"""Work on other threads, which Ctrl-C leaves at once.

Python handles a signal only in the main thread and between its own steps, and XLA can be stopped neither while it
compiles nor while it runs. So the main thread only waits. After an interrupt the others end at their next kernel, and
they never keep the program from exiting.
"""

import threading
from collections.abc import Callable

_SECONDS_A_WAIT = 0.1  # On Windows no signal ends a wait.


class _Thread(threading.local):
    abandoned: threading.Event | None = None


_thread = _Thread()


def is_interruptible() -> bool:
    """Whether this is the thread that Ctrl-C reaches."""
    return threading.current_thread() is threading.main_thread()


def stop_if_abandoned() -> None:
    """End this thread's task if nobody waits for it any more."""
    if _thread.abandoned is not None and _thread.abandoned.is_set():
        raise KeyboardInterrupt


def run_tasks[T](task: Callable[[int], T], count: int, threads: int) -> list[T]:
    """Call `task` on each of `range(count)`. An error ends the rest, and that of the earliest task is raised."""
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    waiting, lock, abandoned = iter(range(count)), threading.Lock(), threading.Event()

    def work() -> None:
        _thread.abandoned = abandoned
        while not errors and not abandoned.is_set():
            with lock:
                index = next(waiting, None)
            if index is None:
                return
            try:
                results[index] = task(index)
            except BaseException as error:
                errors[index] = error

    workers = [threading.Thread(target=work, name="jaxmix", daemon=True) for _ in range(min(threads, count))]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                worker.join(_SECONDS_A_WAIT)
    finally:
        abandoned.set()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(count)]
