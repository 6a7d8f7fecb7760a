"""Other executors, several devices, and runs that are cut short."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.numerics import batching
from jaxmix.studies import execution, workers
from jaxmix.studies.specification import specify
from jaxmix.studies.storage import Span
from tests.studies.toy import SMALL_LMM, line_study

CHUNK = 25
CHUNKS = 2 * 2400 // CHUNK

# Tests that run in the background pass on to their children that Ctrl-C is to be ignored.
WITH_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import jaxmix.__main__"

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "study.toml"
    path.write_text(SMALL_LMM)
    return path


@pytest.fixture(autouse=True)
def shared_cache(source, monkeypatch):
    """Let the child processes of these tests compile once between them."""
    monkeypatch.setenv("JAXMIX_CACHE", str(source.parent))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(source.parent))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="module")
def unbroken(source):
    return jm.study(source, chunk=CHUNK)


def assert_same(result, unbroken):
    pd.testing.assert_frame_equal(result.replicates(), unbroken.replicates(), check_exact=True)
    pd.testing.assert_frame_equal(result.estimates, unbroken.estimates, check_exact=True)


def chunks_in(folder):
    return len(list(folder.glob("chunks/*.npz")))


def wait_for_chunks(folder, count, is_running):
    deadline = time.monotonic() + 300
    while chunks_in(folder) < count:
        assert is_running() and time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
@posix_only
def test_the_same_command_resumes_after_ctrl_c_and_after_a_kill(source, unbroken, tmp_path):
    out, arguments = tmp_path / "out", ["study", str(source), "--out", str(tmp_path / "out"), "--chunk", str(CHUNK)]
    for sent in [signal.SIGINT, signal.SIGKILL]:
        with subprocess.Popen(
            [sys.executable, "-c", WITH_CTRL_C, *arguments], stderr=subprocess.PIPE, text=True
        ) as process:
            wait_for_chunks(out, chunks_in(out) + 10, lambda: process.poll() is None)
            process.send_signal(sent)
            errors = process.communicate()[1]
        assert "Traceback" not in errors
        assert sent == signal.SIGKILL or (process.returncode == 130 and "same command" in errors)
        assert chunks_in(out) < CHUNKS
    kept = {path: path.stat().st_mtime_ns for path in out.glob("chunks/*")}
    finished = subprocess.run([sys.executable, "-m", "jaxmix", *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "left" in finished.stderr and "type I error" in finished.stdout
    assert all(path.stat().st_mtime_ns == written for path, written in kept.items())
    assert not list(out.glob(".*"))
    assert_same(jm.load_study(out), unbroken)


@pytest.mark.exhaustive
@pytest.mark.slow
@posix_only
def test_a_dask_worker_can_die_midway(source, unbroken, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "local_directory": tmp_path}
    out = tmp_path / "out"
    with distributed.LocalCluster(n_workers=2, **options) as cluster, ThreadPoolExecutor(1) as background:
        running = background.submit(jm.study, source, out=out, scheduler=cluster.scheduler_address, chunk=CHUNK)
        wait_for_chunks(out, 10, lambda: not running.done())
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        assert chunks_in(out) < CHUNKS
        assert_same(running.result(timeout=300), unbroken)


@pytest.fixture
def local_cluster(tmp_path, monkeypatch):
    """Worker processes on this machine, each of which sees two devices."""
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=0, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield cluster, client


def assert_each_process_has_its_device(result):
    used = result.replicates()[["estimate[pid]", "estimate[device]"]].drop_duplicates()
    assert len(used) == 2 and sorted(used["estimate[device]"]) == [0, 1]


@pytest.fixture
def meeting(tmp_path, monkeypatch):
    """A study that needs two processes, under a module name that they can import."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return line_study(model={"type": import_module("toy").Meeting, "folder": str(tmp_path)})


@pytest.mark.slow
def test_dask_workers_may_join_later_get_their_own_devices_and_must_have_this_version(
    meeting, local_cluster, monkeypatch
):
    cluster, client = local_cluster
    with ThreadPoolExecutor(1) as background:
        running = background.submit(jm.study, meeting, executor=client, chunk=10)
        cluster.scale(2)
        assert running.result(timeout=300).complete
    assert_each_process_has_its_device(jm.study(meeting, executor=client, chunk=10))
    local = ModuleType("only_here")
    exec("def generator(rng, design): pass", vars(local))
    monkeypatch.setitem(sys.modules, "only_here", local)
    with pytest.raises(ModuleNotFoundError, match="only_here"):
        jm.study(meeting, executor=client, generator=local.generator)
    client.run(lambda: setattr(jm, "__version__", "0.0.1"), workers=list(client.nthreads())[:1])
    with pytest.raises(jm.JaxmixError, match=r"has jaxmix 0\.0\.1"):
        jm.study(meeting, executor=client)


def test_the_tasks_under_way_grow_with_the_workers():
    class Growing(workers.Workers):
        seconds_between_counts, submitted, counts = 0.01, 0, iter([1, 1, 1])

        def size(self):
            return next(self.counts, 3)

        def submit(self, function, *arguments):
            self.submitted += 1
            if self.submitted == 12:
                raise InterruptedError
            return Future()

    study = specify(line_study(), Path())
    with pytest.raises(InterruptedError):
        next(execution.compute(Growing(None), "run", study, [10] * 4, [Span(0, 0, 300)], chunk=1))


def test_each_process_of_a_pool_gets_its_own_device(meeting, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert_each_process_has_its_device(jm.study(meeting, executor=pool, chunk=10))


def test_a_process_pool_gives_the_same_results(source, unbroken):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert_same(jm.study(source, executor=pool, chunk=CHUNK), unbroken)
        with pytest.raises(jm.ModelError, match="top of a module"):
            jm.study(source, generator=lambda rng, design: rng.normal(size=len(design)), executor=pool)


@posix_only
def test_a_forking_pool_is_refused_before_it_can_hang():
    pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork"))
    with pool, pytest.raises(jm.ModelError, match="spawn"):
        jm.study(line_study(), executor=pool)


def test_a_malformed_scheduler_address_is_named():
    pytest.importorskip("distributed")
    with pytest.raises(jm.JaxmixError, match="Dask scheduler at 'nonsense://'"):
        jm.study(line_study(), scheduler="nonsense://")


ON_VIRTUAL_DEVICES = """
import sys, jax, jaxmix as jm
fit_many, devices = jm.LMM.fit_many, set()
def recorded(*arguments, **options):
    devices.update(jax.device_put(0.0).devices())
    return fit_many(*arguments, **options)
jm.LMM.fit_many = recorded
jm.study(sys.argv[1], chunk=int(sys.argv[2]), out=sys.argv[3])
print(len(devices))
"""


@pytest.mark.slow
def test_chunks_spread_over_all_devices(source, unbroken, tmp_path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAXMIX_THREADS": "2"}
    command = [sys.executable, "-c", ON_VIRTUAL_DEVICES, source, str(CHUNK), tmp_path]
    assert subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout == "2\n"
    pd.testing.assert_frame_equal(jm.load_study(tmp_path).replicates(), unbroken.replicates())


def test_an_accelerator_gets_chunks_that_fit_its_memory(monkeypatch):
    class Device:
        platform = "gpu"

        def __init__(self, gigabytes):
            self.memory_stats = lambda: {"bytes_limit": gigabytes << 30}

    lengths = []
    monkeypatch.setenv("JAXMIX_THREADS", "4")
    for gigabytes in (4, 64):
        monkeypatch.setattr(batching, "current_device", lambda size=gigabytes: Device(size))
        lengths.append(execution.chunk_length(10**6, 1, bytes_each=1 << 20, workers=4))
        assert 4 * lengths[-1] << 20 < gigabytes << 30
    assert lengths[1] == 16 * lengths[0]
