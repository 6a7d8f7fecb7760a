"""Work on other threads, which Ctrl-C leaves at once.

Python handles a signal only in the main thread and between its own steps, and XLA can be stopped neither while it
compiles nor while it runs. So the main thread only waits. After an interrupt the others end at their next kernel, and
they never keep the program from exiting.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from queue import SimpleQueue
from typing import Any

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


class Pool(Executor):
    """Threads that a program does not wait for at its exit, as it does for those of a `ThreadPoolExecutor`."""

    def __init__(self, threads: int) -> None:
        self._max_workers, self._abandoned = threads, threading.Event()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, lambda: function(*args, **kwargs)))
        if len(self._threads) < self._max_workers:
            (thread := threading.Thread(target=self._work, name="jaxmix", daemon=True)).start()
            self._threads.append(thread)
        return future

    def _work(self) -> None:
        _thread.abandoned = self._abandoned
        while (task := self._tasks.get()) and not self._abandoned.is_set():
            future, function = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Drop the tasks that have not begun. After an interrupt, those under way are not waited for."""
        self._abandoned.set()
        for _ in range(self._max_workers):
            self._tasks.put(None)
        for thread in self._threads if kind is not KeyboardInterrupt else ():
            thread.join()


def run_tasks[T](task: Callable[[int], T], count: int, threads: int) -> list[T]:
    """Call `task` on each of `range(count)`. The error of the earliest task that fails ends the rest."""
    with Pool(threads) as pool:
        return [_awaited(future) for future in [pool.submit(task, index) for index in range(count)]]


def _awaited[T](future: Future[T]) -> T:
    while not future.done():
        wait([future], _SECONDS_A_WAIT)
    return future.result()
