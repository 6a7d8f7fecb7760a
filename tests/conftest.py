import gc
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import pytest

# Tracing makes millions of lasting objects, which the collector would scan again and again.
gc.set_threshold(200_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Most tests compile for far longer than they compute, so only those marked `optimized` get tuned machine code."""
    rough = not (item.get_closest_marker("optimized") or item.config.getoption("optimized"))
    # The two kinds round differently, so a test must not meet both.
    if jax.config.read("jax_disable_most_optimizations") != rough:
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", rough)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(rough)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if thinned := item.get_closest_marker("thinned"):
            if seen[item.function] % thinned.args[0]:
                item.add_marker("exhaustive")
            seen[item.function] += 1


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test's kernels as a user's are")


@pytest.fixture(scope="session", autouse=True)
def shared_kernels(tmp_path_factory):
    """Compiling is most of the suite's time, so its workers and their child processes share one run's kernels."""
    own = tmp_path_factory.getbasetemp()
    folder = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels")
    jax.config.update("jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="session")
def reference():
    """The folder of reference answers, which is not part of the repository."""
    folder = os.environ.get("JAXMIX_REFERENCE")
    if not folder:
        pytest.skip("JAXMIX_REFERENCE does not name the folder of reference answers")
    return Path(folder)


@pytest.fixture(autouse=True)
def default_precision():
    """Importing marginaleffects switches JAX to double precision for good, which must not reach other tests."""
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def float64():
    """Double precision, for tests that call the pure JAX functions themselves."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def run_cli(tmp_path_factory):
    """Run the command line in a fresh process, with a cache of its own."""
    environment = {**os.environ, "JAXMIX_CACHE": str(tmp_path_factory.mktemp("cache"))}

    def run(*arguments, **options):
        command = [sys.executable, "-m", "jaxmix", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False, **options)

    return run
