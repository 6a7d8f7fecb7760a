import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def plots():
    """Two sites with one and three plots, which have two or three subplots. Each is seen in twelve blocks."""
    rng = np.random.default_rng(3)
    subplots = {"p1": "ab", "p2": "abc", "p3": "ab", "p4": "abc"}
    rows = [(plot, sub, g) for plot, own in subplots.items() for sub in own for g in range(12)]
    data = pd.DataFrame(rows, columns=["plot", "sub", "g"]).sample(frac=0.9, random_state=1).sort_index()
    data["site"], data["subplot"] = np.where(data["plot"] == "p1", "east", "west"), data["plot"] + data["sub"]
    data["arm"], data["t"] = rng.choice(["new", "old"], len(data)), rng.uniform(1, 9, len(data)).round(2)
    mean = 5 + rng.normal(size=12)[data.g] + data["subplot"].factorize()[0] / 4
    return data.assign(y=(mean + rng.normal(size=len(data)) / 2).round(3), count=rng.poisson(data.t * mean / 4))
