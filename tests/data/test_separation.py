import numpy as np
import pandas as pd
import pytest

from jaxmix.data.separation import check_separation, is_separated, separating_terms, signed_rows
from jaxmix.errors import DataError

LABELS = ["Intercept", "a", "b", "c"]


def design(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    matrix = np.column_stack([np.ones(rows), rng.normal(size=(rows, 2)), rng.random(rows) < 0.1])
    return matrix, (rng.random(rows) < 1 / (1 + np.exp(-2 * matrix[:, 1]))).astype(float)


def terms(matrix, y):
    return separating_terms(signed_rows(matrix, y, 1 - y), LABELS)


def test_overlapping_data_pass():
    assert terms(*design()) == ()


@pytest.mark.parametrize("scale", [1.0, 1e-8, 1e9])
def test_the_terms_at_fault_are_named_in_any_units(scale):
    matrix, y = design()
    scaled = matrix * [1, scale, 1, scale]
    assert terms(scaled, 1.0 * (matrix[:, 1] > 0.3)) == ("a",)
    assert terms(scaled, 1.0 * (matrix[:, 1] > matrix[:, 2])) == ("a", "b")
    assert terms(scaled, np.maximum(y, matrix[:, 3])) == ("c",)
    assert terms(scaled, np.ones(len(y))) == ("Intercept",)


def test_one_row_decides():
    x = np.linspace(-1, 1, 2000)
    matrix, y = np.column_stack([np.ones_like(x), x]), 1.0 * (x > 0)
    assert is_separated(signed_rows(matrix, y, 1 - y))
    y[1001] = 0
    assert not is_separated(signed_rows(matrix, y, 1 - y))


def test_binomial_counts():
    matrix = np.array([[1.0, 0], [1, 0], [1, 1], [1, 1]])
    frame = pd.DataFrame({"dose": ["low", "low", "high", "high"]})
    check_separation(matrix, ["Intercept", "dose"], [1, 2, 3, 4], [3, 2, 1, 0], "sick", frame)
    with pytest.raises(DataError, match="the term 'dose' predicts 'sick' without error where dose is 'high', so"):
        check_separation(matrix, ["Intercept", "dose"], [1, 2, 3, 4], [3, 2, 0, 0], "sick", frame)
