"""Functions that learn from the fitted data, as R defines them: scaling, polynomials and splines.

Each takes a `state`, which is empty when the model is built. It stores there what it needs to give new data the same
columns. A bad argument is a ValueError, which the caller words as an error of the formula. Once it has
learned, each but `regression_spline` takes NumPy or JAX arrays of any shape.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.errors import DataWarning, warn
from jaxmix.numerics.arrays import Floats, namespace

MOST_DEGREE = 25
MOST_BASIS = 200
_MOST_BASIS_CELLS = 200_000_000

State = dict[str, Any]


class Basis(NamedTuple):
    """Several columns, of shape (columns, rows), from one variable."""

    columns: Floats


def summary(statistic: Callable[[Floats], Any]) -> Callable[..., Any]:
    """Make a function such as `mean`, whose value stays that of the fitted data."""

    def learned(state: State, x: Floats) -> Any:
        if not state:
            state["value"] = statistic(x)
        return state["value"]

    return learned


def scale(state: State, x: Floats, center: Any = True, scale: Any = True) -> Floats:
    """(x − center) / scale. TRUE stands for the mean, and for the root mean square about the center with n − 1."""
    if not state:
        state["center"] = x.mean() if center is True else float(center)
        root_mean_square = np.sqrt(np.sum((x - state["center"]) ** 2) / (len(x) - 1))
        state["scale"] = root_mean_square if scale is True else 1.0 if scale is False else float(scale)
        if scale is True and np.ptp(x) == 0:
            raise ValueError("a constant cannot be scaled")
    return (x - state["center"]) / state["scale"]


def center(state: State, x: Floats) -> Floats:
    return scale(state, x, scale=False)


def poly(state: State, x: Floats, degree: Any = 1, *, raw: Any = False) -> Basis:
    """Polynomials that are orthonormal on the fitted data: p[k+1] ∝ (x − a[k]) p[k] − b[k] p[k−1]."""
    degree = _count("degree", degree, 1, MOST_DEGREE)
    xp = namespace(x)
    if raw:
        return Basis(xp.stack([x**power for power in range(1, degree + 1)]))
    learning = not state
    if learning:
        if degree >= len(np.unique(x)):
            raise ValueError(f"the degree must be below the number of distinct values, {len(np.unique(x))}")
        state.update(mean=x.mean(), a=[], b=[np.sqrt(len(x))])
    x, a, b = x - state["mean"], state["a"], state["b"]
    p = [xp.zeros_like(x), xp.ones_like(x) / b[0]]
    for k in range(degree):
        if learning:
            a.append(x @ p[-1] ** 2)
        following = (x - a[k]) * p[-1] - b[k] * p[-2]
        if learning:
            b.append(np.linalg.norm(following))
        p.append(following / b[k + 1])
    return Basis(xp.stack(p[2:]))


def bs(
    state: State,
    x: Floats,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    Boundary_knots: Any = None,
) -> Basis:
    """B-splines with inner knots at quantiles. Beyond the boundary the outer polynomial pieces go on."""
    degree, dropped = _count("degree", degree, 1, MOST_DEGREE), int(not intercept)
    if not state:
        state["knots"] = _knots(x, df, knots, Boundary_knots, degree, without_knots=degree + 1 - dropped)
    low, high = state["knots"][0], state["knots"][-1]
    if isinstance(x, np.ndarray) and np.any((x < low) | (x > high)):
        warn(
            f"bs() is extrapolated beyond its range, {low:g} to {high:g}, where it can swing widely. "
            "Use ns(), which goes on as a straight line, or widen Boundary.knots.",
            DataWarning,
        )
    return Basis(_b_splines(x, state["knots"], degree)[dropped:])


def ns(
    state: State, x: Floats, df: Any = None, knots: Any = None, intercept: Any = False, Boundary_knots: Any = None
) -> Basis:
    """Natural cubic splines: the combinations of B-splines that are straight at the boundary and beyond it."""
    dropped, xp = int(not intercept), namespace(x)
    if not state:
        from scipy.interpolate import BSpline

        t = _knots(x, df, knots, Boundary_knots, 3, without_knots=2 - dropped)
        slopes, curvatures = (BSpline(t, np.eye(len(t) - 4), 3)(t[[0, -1]], nu)[:, dropped:].T for nu in (1, 2))
        straight = np.linalg.qr(curvatures, mode="complete").Q[:, 2:].T
        state.update(knots=t, straight=straight, slopes=straight @ slopes)
    t = state["knots"]
    inside = xp.tensordot(state["straight"], _b_splines(xp.clip(x, t[0], t[-1]), t, 3)[dropped:], 1)
    beyond = xp.stack([xp.minimum(x - t[0], 0.0), xp.maximum(x - t[-1], 0.0)])
    return Basis(inside + xp.tensordot(state["slopes"], beyond, 1))


def _knots(x: Floats, df: Any, knots: Any, boundary: Any, degree: int, without_knots: int) -> Floats:
    """Return all knots, with the boundary ones repeated. `without_knots` is the `df` that needs no inner knot."""
    ends = np.sort(np.ravel([x.min(), x.max()] if boundary is None else boundary).astype(float))
    if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError("a spline needs a range: two different values, or two Boundary.knots")
    if knots is None:
        count = 0 if df is None else _count("df", df, without_knots, MOST_BASIS) - without_knots
        within = x[(ends[0] <= x) & (x <= ends[1])]
        knots = np.quantile(within if len(within) else ends, np.linspace(0, 1, count + 2)[1:-1])
    inner = np.sort(np.ravel(knots).astype(float))
    if len(inner) > MOST_BASIS or not np.all((ends[0] < inner) & (inner < ends[1])):
        raise ValueError(
            f"at most {MOST_BASIS} knots must lie strictly between {ends[0]:g} and {ends[1]:g}. "
            "Lower df, or give other knots"
        )
    return np.r_[[ends[0]] * (degree + 1), inner, [ends[1]] * (degree + 1)]


def _b_splines(x: Floats, knots: Floats, degree: int) -> Floats:
    """Cox and de Boor's B[i, d] = w[i] B[i, d−1] + (1 − w[i+1]) B[i+1, d−1], w[i] = (x − t[i]) / (t[i+d] − t[i])."""
    _check_cells(x.size, len(knots) - degree - 1)
    xp, t = namespace(x), knots.reshape(-1, *[1] * x.ndim)
    edges = xp.concatenate([xp.full_like(t[:1], -np.inf), t[degree + 1 : -degree - 1], xp.full_like(t[:1], np.inf)])
    splines = ((edges[:-1] <= x[None]) & (x[None] < edges[1:])).astype(float)
    for d in range(1, degree + 1):
        start, end = t[degree + 1 - d : -degree - 1], t[degree + 1 : len(t) - degree - 1 + d]
        rising = splines * (x[None] - start) / xp.where(end > start, end - start, 1.0)
        zero = xp.zeros_like(splines[:1])
        splines = xp.concatenate([splines - rising, zero]) + xp.concatenate([zero, rising])
    return splines


def regression_spline(name: str) -> Callable[..., Basis]:
    """Make formulaic's `cr` or `cc`, mgcv's natural and cyclic cubic regression splines."""

    def basis(
        state: State, x: Floats, df: Any, *, lower_bound: Any = None, upper_bound: Any = None, constraints: Any = None
    ) -> Basis:
        from formulaic.transforms import TRANSFORMS

        df = _count("df", df, 1, MOST_BASIS)
        _check_cells(x.size, df)
        bounds = {"lower_bound": lower_bound, "upper_bound": upper_bound}
        columns = TRANSFORMS[name](x.ravel(), df=df, constraints=constraints, _state=state, **bounds)
        return Basis(np.reshape(list(columns.values()), (-1, *x.shape)))

    return basis


def _count(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, int | float) or not float(value).is_integer() or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}")
    return int(value)


def _check_cells(rows: int, columns: int) -> None:
    if rows * columns > _MOST_BASIS_CELLS:
        raise ValueError(f"{columns} columns of {rows:,} rows are past the limit of {_MOST_BASIS_CELLS:,} cells")
