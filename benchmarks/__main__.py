"""Every timing beside its peer, the widest gap to its target first.

    [BENCHMARK_SEED=N] python -m benchmarks [NAME ...]

Each module runs in a fresh process, whose peak memory, with that of the peers inside it, is shown too.
"""

import json
import sys

from benchmarks.timing import Ratio, fresh_process, print_ratios

MODULES = [
    "first_call",
    "single_fits",
    "growth",
    "crossings",
    "exploring",
    "batches",
    "many_responses",
    "inference",
    "repeated",
    "kinship",
    "glmm_fits",
    "integration",
    "families",
    "marginalized",
    "marginalized_release",
    "gee",
    "screening",
    "mediation",
    "studies",
    "whole_studies",
]


def main(names: list[str]) -> None:
    ratios = []
    for name in names or MODULES:
        code = f"import json, benchmarks.{name} as module; print(json.dumps(module.ratios()))"
        run = fresh_process([sys.executable, "-c", code])
        *remarks, measured = run.output.splitlines()
        print(f"{name}: {run.seconds:.0f} s, peak {run.peak_gb:.2f} GB", *remarks, sep="\n  ", flush=True)
        ratios += [Ratio(*fields) for fields in json.loads(measured)]
    print_ratios(sorted(ratios, key=lambda ratio: ratio.margin))


main(sys.argv[1:])
