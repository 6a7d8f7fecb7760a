import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

VALUES = np.random.default_rng(0).normal(size=3000)


@pytest.fixture
def read(tmp_path):
    def read(words, separator=",", **options):
        rows = [f'"a{separator}{row % 7}"{separator}{word}' for row, word in enumerate(words)]
        (tmp_path / "data.csv").write_text("\n".join([f"g{separator}x", *rows]))
        return jm.read_table(tmp_path / "data.csv", **options)["x"]

    return read


def with_cell(word):
    return [word if row == 1500 else repr(value) for row, value in enumerate(VALUES.tolist())]


@pytest.mark.parametrize(("word", "missing"), [("NA", None), ("", None), ("?", None), ("-999.0", ["-999"])])
def test_fractions_keep_every_digit_and_their_gaps(read, word, missing):
    expected = np.where(np.arange(3000) == 1500, np.nan, VALUES)
    np.testing.assert_array_equal(read(with_cell(word), missing=missing), expected)
    commas = [cell.replace(".", ",") for cell in with_cell(word)]
    np.testing.assert_array_equal(read(commas, ";", missing=missing), expected)


@pytest.mark.parametrize("row", [3, 1500, 2990])
def test_a_slip_anywhere_leaves_the_column_as_written(read, row):
    words = with_cell("0.5")
    words[row] = "1.2.3"
    assert read(words).tolist() == words


def test_labels_like_fractions_stay_apart(read):
    words = [f"{row // 9}.{row % 9 + 1}" for row in range(3000)]
    words[1500] = "7.10"
    assert read(words, labels=["x"]).tolist() == words
    assert not pd.api.types.is_numeric_dtype(read([*words[:600], *["7.1", "7.10"] * 1000, *words[:600]]))
