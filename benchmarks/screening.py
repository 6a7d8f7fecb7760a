"""The two-stage analysis beside process-improve's `analyze_omars`, in batches, singly and in a fresh process."""

import inspect
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from process_improve.experiments import omars

import jaxmix as jm
from benchmarks.timing import Ratio, best_time, fresh_process, print_ratios

PEER = "process-improve"
MENDED = f"{PEER}, cutoff mended"
FOUR_ACTIVE = {"A": 2, "B": 4, "C": -1, "D": 3, "A:B": -2, "A^2": -2, "C^2": 1}
EIGHT_ACTIVE = dict.fromkeys("ABCDEFGH", 3) | {"A:B": 2, "C:D": -2, "E:F": 2, "A^2": 4, "G^2": -4}
CASES = {
    "6 factors, none active": (6, {}, 1.0, 10_000),
    "6 factors, 4 active": (6, FOUR_ACTIVE, 0.1, 10_000),
    "6 factors, all active": (6, FOUR_ACTIVE | {"E": 2, "F": -2}, 0.1, 4_000),
    "12 factors, 5 active": (12, FOUR_ACTIVE | {"E": 2}, 0.3, 500),
}

FIRST_CALL = """
import sys, pandas as pd
data = pd.read_csv(sys.argv[1])
{}
"""
OURS = "import jaxmix as jm; jm.screen(data, 'Y').summary()"
THEIRS = """from process_improve.experiments.omars import analyze_omars
analyze_omars(data.drop(columns='Y'), data['Y'], quadratic_heredity='strong', interaction_heredity='strong')"""


def mended_hat(matrix):
    """The peer's projector, with a cutoff above rounding.

    It inverts a singular X'X with NumPy's default cutoff, and so can take rounding for a further column. Its error is
    then wrong and its search another job, so it is timed with this in place, and the table says so.
    """
    import numpy as np

    return matrix @ np.linalg.pinv(matrix.T @ matrix, rcond=1e-10) @ matrix.T


def peer(design, y):
    return omars.analyze_omars(design, y, quadratic_heredity="strong", interaction_heredity="strong")


def check_agreement(fit, theirs) -> None:
    """The same error and active factors, and a subset of the peer's size that fits at least as well as the peer's.

    The sizes may differ: the peer limits the subsets by a rule of its own.
    """
    assert np.isclose(fit.error["sigma"], theirs.initial_rmse, rtol=0, atol=1e-6)  # The peer rounds to six places.
    assert list(fit.stage_one.query("active").index) == theirs.active_main_effects
    second = [*theirs.active_interactions, *theirs.active_quadratics]
    if len(second) in fit.path.index:
        ours = fit.refit([*theirs.active_main_effects, *fit.path.loc[len(second), "terms"]])
        assert ours.sigma <= fit.refit([*theirs.active_main_effects, *second]).sigma * (1 + 1e-8)


def least_squares_error(design, y) -> float:
    """The residual sd of the full quadratic model, which is what both sides mean by the design's error."""
    x = design.to_numpy(float)
    left, right = np.triu_indices(x.shape[1])
    matrix = np.column_stack([np.ones(len(x)), x, x[:, left] * x[:, right]])
    coef, _, rank, _ = np.linalg.lstsq(matrix, y)
    return float(np.sqrt(((y - matrix @ coef) ** 2).sum() / (len(y) - rank)))


def peer_is_wrong(design) -> bool:
    """Whether the peer misses the error that least squares gives. Ours must not."""
    y = np.random.default_rng(0).normal(size=len(design))
    right, theirs = least_squares_error(design, y), peer(design, y).initial_rmse
    assert np.isclose(jm.Screening(design).fit(y).error["sigma"], right, rtol=1e-9)
    if wrong := not np.isclose(theirs, right, rtol=0, atol=1e-6):
        print(f"{design.shape[1]} factors: {PEER} gives an error sd of {theirs}, not {right:.6f}.", file=sys.stderr)
    return wrong


def warm(name: str, factors: int, coef: dict[str, float], sigma: float, datasets: int) -> list[Ratio]:
    design = jm.dsd(factors, fake=2)
    if not peer_is_wrong(design):
        return beside(PEER, name, design, coef, sigma, datasets)
    with patch.object(omars, "_hat", mended_hat):
        assert not peer_is_wrong(design)
        return beside(MENDED, name, design, coef, sigma, datasets)


def beside(peer_name: str, name: str, design, coef: dict[str, float], sigma: float, datasets: int) -> list[Ratio]:
    model = jm.Screening(design)
    responses = model.simulate({"coef": coef, "sigma": sigma}, datasets, seed=1)
    sample = responses[:10]
    peer(design, sample[0])
    start = time.perf_counter()
    results = [peer(design, y) for y in sample]
    theirs = (time.perf_counter() - start) / len(sample)
    for y, result in zip(sample, results, strict=True):
        check_agreement(model.fit(y), result)
    frames = [design.assign(Y=y) for y in sample]
    batch = best_time(lambda: model.fit_many(responses), repeats=2) / datasets
    single = best_time(lambda: [jm.screen(frame, "Y", list(design)) for frame in frames], repeats=3) / len(sample)
    return [
        Ratio(f"{name}, in a batch", batch, peer_name, theirs, 20),
        Ratio(f"{name}, one", single, peer_name, theirs, 2),
    ]


def first_call() -> list[Ratio]:
    design, name, peer_code = jm.dsd(20, fake=2), PEER, THEIRS
    if peer_is_wrong(design):
        mend = "from process_improve.experiments import omars; omars._hat = mended_hat"
        name, peer_code = MENDED, "\n".join([inspect.getsource(mended_hat), mend, THEIRS])
    y = jm.Screening(design).simulate({"coef": EIGHT_ACTIVE, "sigma": 0.5}, seed=1)[0]
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "runs.csv")
        design.assign(Y=y).to_csv(path, index=False)
        ours, theirs = (
            fresh_process([sys.executable, "-c", FIRST_CALL.format(code), path]) for code in (OURS, peer_code)
        )
        cold, cached = (fresh_process([sys.executable, "-m", "jaxmix", "screen", path], folder) for _ in range(2))
    work = "20 factors, 8 active"
    return [
        Ratio(f"{work}, fresh process", ours.seconds, name, theirs.seconds),
        Ratio(f"{work}, command with an empty cache", cold.seconds, name, theirs.seconds),
        Ratio(f"{work}, command with a warm cache", cached.seconds, name, theirs.seconds),
    ]


def ratios() -> list[Ratio]:
    return [*(ratio for name, case in CASES.items() for ratio in warm(name, *case)), *first_call()]


if __name__ == "__main__":
    print_ratios(ratios())
