"""What a long call shows, and that Ctrl-C ends it."""

import io
import os
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest

import jaxmix as jm
from jaxmix import progress
from jaxmix.errors import warn
from jaxmix.numerics.batching import map_chunks
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.precision import in_float64


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.005)

    def last_line(self):
        line = ""
        for part in self.getvalue().split("\r"):
            line = part + line[len(part) :]
        return line.strip()


@pytest.fixture
def attach(monkeypatch):
    """pytest replaces standard error after the fixtures have run, so each test attaches its own."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(progress, "_SECONDS_A_DRAW", 0.005)
    monkeypatch.delenv("JAXMIX_PROGRESS", raising=False)
    monkeypatch.setenv("COLUMNS", "120")

    def attach(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return attach


def test_a_long_call_shows_its_time_and_leaves_nothing_behind(attach):
    terminal = attach(Terminal())

    @in_float64
    def fit():
        terminal.wait_for("fit: 00:0")

    fit()
    assert terminal.last_line() == ""


def test_an_inner_loop_moves_the_bar_of_the_outer(attach):
    terminal = attach(Terminal())

    def work(rows):
        if rows.start == 3:
            terminal.wait_for("| 175/200 refits")
        return np.zeros(1)

    with progress.waiting("confint"):
        for own in progress.in_steps(200, 100, "refits"):
            if own.start:
                map_chunks(work, 4, 1)
    assert "confint:  88%" in terminal.getvalue()


def test_a_profile_counts_its_intervals(attach):
    fit, terminal = jm.lmer("Yield ~ 1 + (1 | Batch)", jm.dataset("dyestuff")), attach(Terminal())
    calls = []

    def slow(parameters):
        calls.append(None)
        if len(calls) > 1:  # The first only checks the function.
            terminal.wait_for("| 1/2 intervals")
        return parameters["sigma"] ** 2

    assert list(fit.confint("profile", {"sigma": "sigma", "variance": slow}).index) == ["sigma", "variance"]


def test_a_warning_starts_at_the_margin(attach):
    terminal = attach(Terminal())
    with progress.waiting("fit"), pytest.warns(jm.JaxmixWarning):
        terminal.wait_for("so far")
        with progress._lock:
            warn("Look.")
            assert terminal.last_line() == ""


@pytest.mark.parametrize("case", ["file", "switched off", "short", "silenced"])
def test_nothing_is_written(attach, monkeypatch, case):
    stream = attach(io.StringIO() if case == "file" else Terminal())
    monkeypatch.setenv("JAXMIX_PROGRESS", "0" if case == "switched off" else "1")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600.0 * (case == "short"))
    with progress.waiting("study", False if case == "silenced" else None), progress.waiting("fit"):
        for _ in progress.counted(range(3), "datasets"):
            time.sleep(0.1)
    assert stream.getvalue() == ""


def test_a_notebook_is_watched(attach, monkeypatch):
    stream = attach(Terminal())
    monkeypatch.setattr(stream, "isatty", lambda: False)
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    with progress.waiting("fit"):
        stream.wait_for("so far")


@pytest.fixture
def stuck():
    """A function that has Ctrl-C pressed, and then blocks as XLA does, deaf to signals, until the test ends."""
    if sys.platform == "win32":
        pytest.skip("needs POSIX signals")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    released, first, calls = threading.Event(), threading.Lock(), []

    def stuck(*_):
        assert threading.current_thread() is not threading.main_thread()
        calls.append(threading.current_thread())
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        assert released.wait(60)
        return np.zeros(1)

    stuck.calls, stuck.release = calls, released.set
    yield stuck
    released.set()
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_leaves_a_batch_whose_chunks_are_still_running_and_no_more_begin(stuck, monkeypatch):
    monkeypatch.setenv("JAXMIX_THREADS", "1")
    with pytest.raises(KeyboardInterrupt):
        map_chunks(stuck, 100, 1)
    assert stuck.calls[0].is_alive()
    stuck.release()
    stuck.calls[0].join()
    assert len(stuck.calls) == 1


def test_ctrl_c_leaves_a_kernel_that_is_being_compiled_and_it_works_afterwards(stuck):
    kernel = compiled(lambda x: x + stuck())
    with pytest.raises(KeyboardInterrupt):
        kernel(np.ones(1))
    stuck.release()
    assert kernel(np.ones(1)).tolist() == [1.0]


def test_ctrl_c_leaves_a_kernel_that_was_slow_before(stuck):
    def host(seconds):
        return stuck() if seconds == 0 else np.array([time.sleep(float(seconds)) or 0.0])

    kernel = compiled(lambda x: jax.pure_callback(lambda x: np.float32(host(x)), np.zeros(1, np.float32), x))
    kernel(np.float32(0.02))
    kernel(np.float32(0.02))
    with pytest.raises(KeyboardInterrupt):
        kernel(np.float32(0))


def test_a_kernel_compiled_aside_is_called_by_the_fast_path(monkeypatch):
    from jax._src.interpreters.pxla import ExecuteReplicated

    kernel = compiled(lambda x: 2 * x)
    kernel(np.ones(2))
    monkeypatch.setattr(ExecuteReplicated, "__call__", None)
    assert [kernel(np.ones(2)).tolist() for _ in range(3)] == [[2.0, 2.0]] * 3


@pytest.mark.slow
def test_a_chain_in_stretches_has_the_draws_of_an_unbroken_one(monkeypatch):
    from jaxmix.mediation.bayes import sampler

    data = dict(zip("xmy", np.random.default_rng(0).normal(size=(3, 60)).cumsum(0), strict=True))
    whole = jm.mediate(data, "x", "m", "y")
    monkeypatch.setattr(sampler, "_ITERATIONS_AT_ONCE", 333)
    np.testing.assert_allclose(jm.mediate(data, "x", "m", "y").draws, whole.draws, rtol=1e-6, atol=1e-9)


def test_a_program_that_is_interrupted_in_a_study_does_not_wait_for_its_chunks():
    if sys.platform == "win32":
        pytest.skip("needs POSIX signals")
    code = """
import os, signal, time
from jaxmix.studies.workers import workers_for
signal.signal(signal.SIGINT, signal.default_int_handler)
with workers_for(None, None) as workers:
    workers.submit(lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(600))).result()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300).returncode == -signal.SIGINT
