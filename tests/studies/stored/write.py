"""Write the stored folder of today's format anew: python tests/studies/stored/write.py

That is right only until the format is released. After that, a change needs a new format or a new stream's name.
"""

import shutil
from pathlib import Path

import jaxmix as jm
from jaxmix.studies.storage import FORMAT_VERSION

STORED = Path(__file__).parent


def generated(effect=0.4):
    """The study of the folder `format-1-generator`."""

    def generator(rng, design):
        return effect * design["time"] + rng.normal(size=8)[design["subject"].cat.codes] + rng.normal(size=32)

    design = jm.layouts.longitudinal(subjects=8, times=4)
    return {"design": design, "generator": generator, "candidates": {"m": "y ~ time + (1 | subject)"}, "replicates": 12}


def write(folder, source):
    shutil.rmtree(folder, ignore_errors=True)
    jm.study(source, out=folder, chunk=12)
    for path in folder.glob("*.*"):
        if path.name not in ("manifest.json", "estimates.csv"):
            path.unlink()


if __name__ == "__main__":
    write(STORED / f"format-{FORMAT_VERSION}", STORED / "study.toml")
