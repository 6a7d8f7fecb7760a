"""Seeded designs for the mixed-model benchmarks, each with a formula and true parameters."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED


class Case(NamedTuple):
    name: str
    formula: str
    data: pd.DataFrame
    params: dict[str, Any]

    def model(self) -> Any:
        return jm.LMM(self.formula, self.data)

    def with_response(self, seed: int = 0) -> pd.DataFrame:
        return self.data.assign(y=self.model().simulate(self.params, 1, SEED + seed)[0])

    def peer_columns(self) -> dict[str, Any]:
        """The columns in the form that `glmm` reads fastest."""
        return {
            name: pd.Categorical(column) if column.dtype.kind != "f" else column.to_numpy()
            for name, column in self.data.items()
        }


def _two_factors(name: str, a: np.ndarray, b: np.ndarray) -> Case:
    params = {"coef": {"Intercept": 1.0}, "sd": {"a": 1.0, "b": 0.5}, "sigma": 1.0}
    return Case(name, "y ~ 1 + (1 | a) + (1 | b)", pd.DataFrame({"a": a, "b": b}), params)


def balanced_nested(a: int, b: int, n: int) -> Case:
    rows = np.arange(a * b * n)
    return _two_factors(f"balanced nested, {a} × {b} × {n}", rows // (b * n), rows // n)


def balanced_crossed(a: int, b: int, n: int) -> Case:
    rows = np.arange(a * b * n)
    return _two_factors(f"balanced crossed, {a} × {b} × {n}", rows // (b * n), rows // n % b)


def unbalanced_crossed(a: int, b: int, rows: int, seed: int = 0) -> Case:
    rng = np.random.default_rng(SEED + seed)
    name = f"unbalanced crossed, {a:,} × {b:,}, {rows:,} rows"
    return _two_factors(name, rng.integers(a, size=rows), rng.integers(b, size=rows))


def slopes(subjects: int, visits: int, own_times: bool = False, seed: int = 0) -> Case:
    """Random slopes in time. With `own_times` no two subjects have the same design."""
    rows = np.arange(subjects * visits)
    x = np.random.default_rng(SEED + seed).uniform(0, visits, len(rows)) if own_times else (rows % visits).astype(float)
    params = {"coef": {"Intercept": 250.0, "x": 10.0}, "cov": {"g": [[600.0, 10.0], [10.0, 35.0]]}, "sigma": 25.0}
    name = f"slopes, {subjects} × {visits}" + ", own times" * own_times
    return Case(name, "y ~ x + (1 + x | g)", pd.DataFrame({"g": rows // visits, "x": x}), params)


def ratings(students: int, lecturers: int, rows: int, seed: int = 0) -> Case:
    """Sparse crossed ratings with very uneven counts, and lecturers in 14 departments, shaped like InstEval."""
    rng = np.random.default_rng(SEED + seed)
    s, d = (
        rng.choice(n, rows, p=(w := rng.lognormal(0, sd, n)) / w.sum()) for n, sd in [(students, 0.55), (lecturers, 1)]
    )
    data = pd.DataFrame({"s": s, "d": d, "dept": d % 14, "x": rng.integers(2, size=rows).astype(float)})
    params = {"coef": {"Intercept": 3.0, "x": -0.1}, "sd": {"s": 0.33, "d": 0.5, "dept": 0.08}, "sigma": 1.2}
    name = f"ratings, {students:,} × {lecturers:,}, {rows:,} rows"
    return Case(name, "y ~ x + (1 | s) + (1 | d) + (1 | dept)", data, params)


def hierarchy(rows: int, counts: tuple[int, ...], slopes: int = 0, seed: int = 0) -> Case:
    """Uneven nested groups, innermost first, with a random slope at the `slopes` innermost levels."""
    rng = np.random.default_rng(SEED + seed)
    data, codes, terms = {"x": rng.normal(size=rows)}, np.arange(rows), []
    params: dict[str, Any] = {"coef": {"Intercept": 1.0, "x": 0.5}, "sd": {}, "cov": {}, "sigma": 1.0}
    for level, count in enumerate(counts):
        weights, name = rng.lognormal(0, 0.6, count), f"g{level + 1}"
        data[name] = codes = np.sort(rng.choice(count, codes.max() + 1, p=weights / weights.sum()))[codes]
        terms.append(f"(1 + x | {name})" if level < slopes else f"(1 | {name})")
        params["cov" if level < slopes else "sd"][name] = [[0.25, 0.03], [0.03, 0.09]] if level < slopes else 0.4
    name = f"nested, {rows:,} rows in {' in '.join(f'{count:,}' for count in counts)}"
    return Case(
        name + f", slopes at {slopes}" * bool(slopes), "y ~ x + " + " + ".join(terms), pd.DataFrame(data), params
    )


def wide(columns: int, slopes: int, groups: int = 200, visits: int = 30, seed: int = 0) -> Case:
    """Many predictors, the first `slopes` of which have correlated random slopes."""
    rng, names = np.random.default_rng(SEED + seed), [f"x{index}" for index in range(columns)]
    data = pd.DataFrame(rng.normal(size=(groups * visits, columns)), columns=names)
    cov = (0.2 * np.eye(slopes + 1) + 0.05).tolist()
    params = {"coef": dict.fromkeys(["Intercept", *names], 0.1), "cov": {"g": cov}, "sigma": 1.0}
    formula = f"y ~ {' + '.join(names)} + ({' + '.join(['1', *names[:slopes]])} | g)"
    return Case(f"{columns} predictors, {slopes} slopes", formula, data.assign(g=data.index // visits), params)
