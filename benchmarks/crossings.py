"""Large sparse crossings and pedigrees."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from benchmarks.timing import SEED

FORMULA = "y ~ year + (1|pupil) + (1|teacher) + (1|school)"
_PUPILS, _YEARS, _TEACHERS, _NEAREST, _MOVING = 60, 4, 3, 6, 0.1


def _destinations(schools: int, moves: str, rng: np.random.Generator) -> np.ndarray:
    """The schools that each school's pupils may move to."""
    own = np.arange(schools)[:, None]
    if moves == "ring":
        return (own + np.array([-3, -2, -1, 1, 2, 3])) % schools
    if moves == "plane":
        places = rng.random((schools, 2))
        return KDTree(places).query(places, _NEAREST + 1)[1][:, 1:]
    if moves == "districts":
        return own // 20 * 20 + (own + np.arange(1, 20)) % 20
    return (own + np.arange(1, schools)) % schools


def pupils(schools: int, moves: str = "ring", shuffled: bool = False, binary: bool = False) -> pd.DataFrame:
    """Each year a tenth of the pupils move: along a "ring", in a "plane", within "districts", or "anywhere"."""
    rng = np.random.default_rng(SEED)
    destinations, attended = _destinations(schools, moves, rng), [np.arange(schools).repeat(_PUPILS)]
    for _ in range(_YEARS - 1):
        now = attended[-1]
        chosen = destinations[now, rng.integers(destinations.shape[1], size=len(now))]
        attended.append(np.where(rng.random(len(now)) < _MOVING, chosen, now))
    school = np.ravel(attended, "F")
    pupil, year = np.divmod(np.arange(len(school)), _YEARS)
    teacher = (school * _YEARS + year) * _TEACHERS + rng.integers(_TEACHERS, size=len(school))
    groups = {"pupil": pupil, "teacher": teacher, "school": school}
    y = 0.2 * year - 0.3
    for codes, sd in zip(groups.values(), (1.0, 0.5, 0.4), strict=True):
        y = y + sd * rng.normal(size=codes.max() + 1)[codes]
    y = (y + rng.logistic(size=len(y)) > 0).astype(float) if binary else y + 0.8 * rng.normal(size=len(y))
    if shuffled:
        groups = {name: rng.permutation(codes.max() + 1)[codes] for name, codes in groups.items()}
    data = pd.DataFrame({"y": y, "year": year.astype(float), **{k: pd.Categorical(v) for k, v in groups.items()}})
    return data.iloc[rng.permutation(len(data))].reset_index(drop=True) if shuffled else data


def herd(animals: int, generations: int = 10, sires: int = 200) -> pd.DataFrame:
    """A pedigree with one record each, of heritability 0.3. Each generation has `sires` fathers and any mother."""
    rng, size = np.random.default_rng(SEED), animals // generations
    parents, merit = np.full((2, animals), np.nan), rng.normal(size=animals)
    for first in range(size, animals, size):
        own = first - size + np.array([rng.integers(sires, size=size), rng.integers(size // 2, size, size)])
        parents[:, first : first + size] = own
        merit[first : first + size] = merit[own].mean(0) + merit[first : first + size] / np.sqrt(2)
    x = rng.normal(size=animals)
    y = 0.5 * x + np.sqrt(0.3) * merit + np.sqrt(0.7) * rng.normal(size=animals)
    return pd.DataFrame({"id": np.arange(animals), "sire": parents[0], "dam": parents[1], "x": x, "y": y})
