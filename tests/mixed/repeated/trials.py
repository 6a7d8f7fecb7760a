"""A small simulated trial, and the textbook formulas on its whole covariance matrix."""

import numpy as np
import pandas as pd
from scipy import linalg


def trial(subjects=40, visits=4, seed=0, lost=0.12):
    rng = np.random.default_rng(seed)
    who, visit = np.divmod(np.arange(subjects * visits), visits)
    frame = pd.DataFrame(
        {"id": who, "visit": [f"v{v + 1}" for v in visit], "t": visit, "arm": np.where(who % 2, "b", "a")}
    )
    frame = frame.assign(
        site=who // 5, rater=rng.integers(0, 6, len(who)), half=visit // 2, w=rng.uniform(0.5, 2, len(who))
    )
    frame = frame.assign(base=rng.normal(size=subjects)[who], x=rng.normal(size=len(who)))
    frame["time"] = visit + rng.uniform(0, 0.6, len(who))
    noise = rng.multivariate_normal(np.zeros(visits), linalg.toeplitz(0.5 ** np.arange(visits)), subjects).ravel()
    effects = [
        rng.normal(size=codes.max() + 1)[codes]
        for codes in (who, frame["site"], frame["rater"], who * visits + frame["half"])
    ]
    frame["y"] = (
        10 + frame["base"] + 0.3 * visit * (who % 2) + noise * (1 + visit / 5) + np.dot([0.9, 0.8, 0.7, 0.7], effects)
    )
    return frame[rng.random(len(frame)) >= lost].sample(frac=1, random_state=seed)


def correlation(kind, cor, one, other):
    lag = abs(one[:, None] - other)
    if kind == "ad":
        steps = np.append(0, np.cumsum(np.log(np.array(cor, complex))))
        first, last = np.minimum(one[:, None], other), np.maximum(one[:, None], other)
        return np.exp(steps[last] - steps[first]).real
    forms = {"us": lambda: np.array(cor)[one[:, None], other], "cs": lambda: np.where(lag == 0, 1, cor)}
    forms |= {"ar1": lambda: cor**lag, "toep": lambda: np.append(1, cor)[lag], "sp_exp": lambda: np.exp(-lag / cor)}
    return forms[kind]()


def residual_matrix(model, frame, params):
    """R of the rows of a dict of arrays, from the parameters as a user states them."""
    matrix, sd = np.eye(len(frame["y"])), np.full(len(frame["y"]), params.get("sigma", 1.0))
    if model.residual:
        kind, by_arm = model.residual.partition("(")[0].removesuffix("h"), "/" in model.residual
        times = frame["time" if kind == "sp_exp" else "t"]
        for arm in "ab":
            own, rows = params["residual"][arm] if by_arm else params["residual"], np.flatnonzero(frame["arm"] == arm)
            matrix[np.ix_(rows, rows)] = correlation(kind, own.get("cor", own.get("range")), times[rows], times[rows])
            sd[rows] = np.array(own["sd"])[times[rows]] if np.ndim(own.get("sd")) else own.get("sd", 1.0)
        matrix *= np.equal.outer(*2 * [frame["id"]])
    for name, value in params.get("log_sd", {}).items():
        sd *= np.exp(value * {"Intercept": 1, "x": frame["x"], "arm[T.b]": frame["arm"] == "b"}[name])
    sd /= np.sqrt(1 if model.design.source.weights is None else frame["w"])
    return matrix * np.outer(sd, sd)


def effects(model, frame, params):
    """Z and G, with each grouping's effects by level."""
    columns, blocks = [np.zeros((len(frame["y"]), 0))], []
    for grouping in model.design.groupings:
        codes = np.unique(sum(frame[name] * 0.001**i for i, name in enumerate(grouping.columns)), return_inverse=True)[
            1
        ]
        values = np.column_stack(
            [np.ones(len(frame["y"])) if name == "Intercept" else frame[name] for name in grouping.effects]
        )
        columns.append((np.eye(grouping.count)[codes][:, :, None] * values[:, None]).reshape(len(frame["y"]), -1))
        cov = params["cov"][grouping.name] if grouping.width > 1 else params["sd"][grouping.name] ** 2
        blocks.append(np.kron(np.eye(grouping.count), cov))
    return np.hstack(columns), linalg.block_diag(np.zeros((0, 0)), *blocks)


def covariance(model, frame, params):
    z, g = effects(model, frame, params)
    return residual_matrix(model, frame, params) + z @ g @ z.T


def solve(v, x, y, reml):
    """The log-likelihood, the coefficients and their covariance."""
    vcov = np.linalg.inv(x.T @ np.linalg.solve(v, x))
    coef = vcov @ x.T @ np.linalg.solve(v, y)
    deviance = np.linalg.slogdet(2 * np.pi * v)[1] + (y - x @ coef) @ np.linalg.solve(v, y - x @ coef)
    return -(deviance - reml * np.linalg.slogdet(2 * np.pi * vcov)[1]) / 2, coef, vcov


def directions(params):
    """A copy of the parameters as a function of a step in each of their variances and correlations."""

    def leaves(tree, path=()):
        if isinstance(tree, dict):
            return [leaf for key, value in tree.items() if key != "coef" for leaf in leaves(value, (*path, key))]
        is_free = lambda index: len(index) < 2 or index[0] < index[1] + (path[-1] != "cor")  # noqa: E731
        return [(path, index) for index in np.ndindex(np.shape(tree)) if is_free(index)]

    def moved(step, tree=params, path=()):
        if isinstance(tree, dict):
            return {key: moved(step, value, (*path, key)) for key, value in tree.items()}
        array = np.array(tree, float)
        for (own, index), length in zip(places, step, strict=True):
            if own == path:
                array[index] = array[index[::-1]] = array[index] + length
        return array

    places = leaves(params)
    return moved, len(places)
