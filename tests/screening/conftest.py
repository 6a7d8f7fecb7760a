import pytest

import jaxmix as jm
from jaxmix.numerics.blas import single_threaded_blas


@pytest.fixture(autouse=True)
def one_blas_thread():
    """The textbook versions solve thousands of tiny systems, on which further threads only wait for each other."""
    with single_threaded_blas():
        yield


@pytest.fixture(scope="session")
def truth():
    return {"coef": {"Intercept": 3, "A": 2, "B": 4, "C": -1, "D": 3, "A:B": -2, "A^2": -2, "C^2": 1}, "sigma": 0.1}


@pytest.fixture
def data(truth):
    """Six factors in 17 runs. Most tests use this one shape, so that little is compiled."""
    design = jm.dsd(6, fake=2)
    return design.assign(Y=jm.Screening(design).simulate(truth, seed=1)[0])


@pytest.fixture
def natural(data):
    """The same experiment in natural units."""
    return data.assign(A=170 + 20 * data["A"], B=0.15 + 0.05 * data["B"], C=1e4 * data["C"] - 3e4, D=2 + data["D"])
