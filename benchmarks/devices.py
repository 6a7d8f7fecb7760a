"""Run the same studies on the CPU and on the GPU, check that their results agree, and compare their times.

    python -m benchmarks.devices [--scale 0.1] [--platform cuda] [CASE ...]

Each device gets a process of its own, because JAX chooses its platform once. A seed gives the same datasets on
both. The exit status is 1 if any case disagrees.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

_SLOPES = {"coef": {"Intercept": 250, "time": 2.5}, "cov": {"subject": [[600, 10], [10, 35]]}, "sigma": 25}
_INTERCEPTS = {"coef": _SLOPES["coef"], "sd": {"subject": 25}, "sigma": 25}
_SLOPES_STUDY = {
    "design": {"layout": "longitudinal", "subjects": 40, "times": 8},
    "model": "y ~ time + (time | subject)",
    "params": _SLOPES,
}
CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "layout": ("layout-selection", {"replicates": 1000}),
    "balanced": (_SLOPES_STUDY, {"replicates": 400_000, "model": "y ~ time + (1 | subject)", "params": _INTERCEPTS}),
    "slopes": (_SLOPES_STUDY, {"replicates": 100_000}),
    "dropout": (_SLOPES_STUDY, {"replicates": 20_000, "missing": {"dropout": 0.05}}),
    "glmm": ("power-glmm", {"replicates": 4000, "grid": {"log_odds_ratio": [0.8], "clinics": [32]}}),
    "mrem": ("coverage-mrem", {"replicates": 1000, "grid": {"dropout": [0.1]}}),
    "screening": ("screening-methods", {"replicates": 20_000, "grid": {"noise": [1.0]}}),
    "mediation": ("power-mediation", {"replicates": 20_000, "candidates": {"sobel": {"method": "sobel"}}}),
}

# Rounding differs between devices, so a rare fit may stop elsewhere or break a tie the other way.
_SAME_LOGLIK, _SAME_IN_ERRORS, _MOST_DIFFERING = 1e-3, 1e-2, 1e-3


def measure(names: list[str], scale: float, folder: Path) -> None:
    """In a child process: run each case twice, and save the times with the per-replicate results."""
    import jax

    import jaxmix as jm

    print(f"{jax.default_backend()}: {', '.join(device.device_kind for device in jax.local_devices())}", flush=True)
    for name in names:
        source, changes = CASES[name]
        changes = {**changes, "replicates": max(16, int(scale * changes["replicates"])), "report": {}}
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            result = jm.study(source, progress=False, **changes)
            seconds.append(time.perf_counter() - start)
        rows = result.replicates(range(0, len(result.scenarios), 1 + len(result.scenarios) // 20))
        errors = [column for column in rows if column.startswith("se[")]
        np.savez(
            folder / name,
            seconds=seconds,
            fits=result.fits["datasets"].sum(),
            converged=rows["converged"].to_numpy(bool),
            loglik=rows["loglik"].to_numpy(float),
            coef=rows[[column.replace("se[", "estimate[", 1) for column in errors]].to_numpy(float),
            se=rows[errors].to_numpy(float),
        )
        print(f"  {name}: {seconds[0]:.1f} s at first, {seconds[1]:.2f} s warm", flush=True)


def compare(cpu: Any, other: Any) -> dict[str, Any]:
    both = cpu["converged"] & other["converged"]
    gap = np.abs(cpu["loglik"] - other["loglik"])[both]
    moved = (np.abs(cpu["coef"] - other["coef"]) > _SAME_IN_ERRORS * cpu["se"] + 1e-9)[both].any(axis=1)
    differing = int((cpu["converged"] != other["converged"]).sum() + (~(gap <= _SAME_LOGLIK) | moved).sum())
    return {
        "fits": f"{int(cpu['fits']):,}",
        "CPU first": f"{cpu['seconds'][0]:.3g} s",
        "GPU first": f"{other['seconds'][0]:.3g} s",
        "CPU warm": f"{cpu['seconds'][1]:.3g} s",
        "GPU warm": f"{other['seconds'][1]:.3g} s",
        "warm ratio": f"{cpu['seconds'][1] / other['seconds'][1]:.2f}",
        "largest loglik gap": f"{gap.max(initial=0):.1e}",
        "differing": f"{differing} of {len(both):,}",
        "agree": "yes" if both.any() and differing <= _MOST_DIFFERING * len(both) else "NO",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the numbers of replicates")
    parser.add_argument("--platform", default="cuda", help="the JAX platform to set against the CPU")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if options.into:
        measure(names, options.scale, options.into)
        return
    with tempfile.TemporaryDirectory() as other, tempfile.TemporaryDirectory() as cpu:
        for platform, folder in [(options.platform, other), ("cpu", cpu)]:
            command = [sys.executable, "-m", "benchmarks.devices", *names, f"--scale={options.scale}", "--into", folder]
            if subprocess.run(command, env={**os.environ, "JAX_PLATFORMS": platform}, check=False).returncode:
                sys.exit(f"The run on '{platform}' failed. A GPU needs JAX with CUDA: pip install 'jax[cuda13]'.")
        table = pd.DataFrame({n: compare(np.load(f"{cpu}/{n}.npz"), np.load(f"{other}/{n}.npz")) for n in names}).T
    print(table.to_string())
    sys.exit(int((table["agree"] != "yes").any()))


if __name__ == "__main__":
    main()
