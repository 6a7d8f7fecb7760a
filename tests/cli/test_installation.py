"""What jaxmix asks of the program and the environment that it runs in."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmix as jm
from jaxmix.errors import MissingExtraError, import_extra

COMMANDS = ["fit", "study", "design", "screen", "mediate"]


def python(code, **environment):
    command = [sys.executable, "-c", f"if True:{code}"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_asking_for_help_and_planning_load_no_jax():
    printed = python(f"""
        import contextlib, sys, jaxmix.cli
        def run(*arguments):
            with contextlib.suppress(SystemExit):
                jaxmix.cli.main(list(arguments))
        for arguments in [["--help"], ["study", "--list"], *([command, "--help"] for command in {COMMANDS})]:
            run(*arguments)
        assert not {{"jax", "numpy", "pandas"}} & set(sys.modules)
        run("design", "6")
        assert not {{"jax", "matplotlib"}} & set(sys.modules)
    """)
    assert all(f"Usage: jaxmix {command}" in printed for command in COMMANDS)
    assert "layout-selection" in printed and "run,A,B" in printed


@pytest.mark.slow
def test_importing_and_using_jaxmix_changes_no_global_setting():
    printed = python("""
        import gc, json, logging, os, random, sys, warnings
        import jax, matplotlib.figure, numpy as np, pandas as pd, threadpoolctl
        import scipy.linalg, scipy.optimize, scipy.sparse, scipy.special  # They add warning filters of their own.

        def settings():
            return {
                "jax": dict(jax.config.values),
                "numpy": [np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist()],
                "pandas": pd.describe_option(_print_desc=False),
                "matplotlib": [dict.copy(matplotlib.rcParams), "matplotlib.pyplot" in sys.modules],
                "warnings": [list(warnings.filters), warnings.showwarning],
                "threads": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
                "python": [dict(os.environ), gc.get_threshold(), random.getstate(), list(logging.root.handlers)],
            }

        jax.numpy.ones(1)
        before = settings()
        import jaxmix as jm
        for name in jm.__all__:
            getattr(jm, name)
        fit = jm.lmer("Yield ~ (1 | Batch)", jm.dataset("dyestuff"))
        fit.summary(), fit.plot()._repr_png_()
        jm.study(pilot=fit, replicates=4).summary()
        jm.mediate(jm.dataset("sleepstudy"), x="Days", m="w", y="Reaction", method="sobel").summary()
        after = settings()
        print(json.dumps([name for name in before if before[name] != after[name]]))
    """)
    assert json.loads(printed) == []


def test_a_redirected_result_is_utf8_whatever_the_locale():
    code = "\n import jaxmix.cli; jaxmix.cli.main(['design', '\\uc628\\ub3c4', 'B', 'C', 'D'])"
    assert "run,온도,B" in python(code, PYTHONIOENCODING="cp1252")


def test_a_missing_extra_gives_a_command_that_needs_no_copy_of_jaxmix(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(MissingExtraError, match=r"'excel' extra.*pip install .*\"openpyxl") as caught:
        import_extra("openpyxl", "excel")
    command = str(caught.value).partition("Install it with: ")[2]
    assert sys.executable in command and "[excel]" not in command


def test_type_checkers_see_every_public_name():
    block = next(node for node in ast.parse(Path(jm.__file__).read_text()).body if isinstance(node, ast.If))
    assert {name.asname for statement in block.body for name in statement.names} == set(jm.__all__)
    assert Path(jm.__file__).with_name("py.typed").exists()
