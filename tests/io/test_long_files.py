"""A long file's numbers are parsed by pandas, and must come out as they do from a short file's words."""

import random

import numpy as np
import pandas as pd
import pytest

from jaxmix.errors import DataError
from jaxmix.io import cells, delimited
from jaxmix.io.files import read_table

COLUMNS = [
    lambda rng: repr(rng.gauss(0, 1) * 10 ** rng.randint(-20, 20)),
    lambda rng: f"{rng.uniform(0, 50):.4f}",
    lambda rng: f"{rng.uniform(1, 9):.3f}",
    lambda rng: rng.choice(["7.1", "7.2", "8.5"]),
    lambda rng: rng.choice(["-0.5", "1.25", "2", "NA"]),
    lambda rng: rng.choice(["-0.5", "1.25", "2", ""]),
    lambda rng: str(rng.randint(-5, 9)),
    lambda rng: str(rng.randint(1, 9)),
    lambda rng: str(10**18 + rng.randrange(10**6)),
    lambda rng: f"S{rng.randrange(10**9)}",
    lambda rng: rng.choice(["EU", "NA", "APAC"]),
    lambda rng: rng.choice(["대조군", '"New York"', "b"]),
]
ODD_CELLS = ["", " ", "NA", "n/a", "nan", "-", "007", "7.10", "+7", "1.5o", "1.234", '"1,234"', '"3,5"', " 2 "]
ODD_CELLS += ["１", "inf"]
ODD_CELLS += ["TRUE", "-999", "-999.0", "1e3", str(2**63), str(10**30), '"two\nlines"', '"open', '5"', "1 234", "1_0"]
ODD_LINES = ["", "{empty}", "{header}", "# paused", "Source: ours", "Total{empty}", "1{empty}{empty}9", "b{empty}"]


def random_file(rng):
    separator, mark = rng.choice([",.", ",.", ";,", ";.", "\t."])
    makers = rng.choices(COLUMNS, k=rng.randint(1, 5))
    rows = [[make(rng).replace(".", mark) for make in makers] for _ in range(130)]
    for _ in range(rng.choice([0, 1, 1, 3])):
        rng.choice(rows)[rng.randrange(len(makers))] = rng.choice(ODD_CELLS)
    header = separator.join("abcde"[: len(makers)])
    lines = [header, *map(separator.join, rows)]
    for _ in range(rng.choice([0, 0, 1, 2])):
        odd = rng.choice(ODD_LINES).format(header=header, empty=separator * (len(makers) - 1))
        at = rng.choice([0, len(lines), rng.randrange(len(lines))])
        lines[at:at] = [odd] * rng.choice([1, 1, 1, 40])
    return rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])


def outcome(path, **options):
    try:
        return read_table(path, **options)
    except DataError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(2))
def test_a_long_file_gives_what_its_words_give(seed, tmp_path, monkeypatch):
    rng, path, tables = random.Random(seed), tmp_path / "data.csv", 0
    monkeypatch.setattr(delimited, "CHUNK_CELLS", 100)
    for _ in range(120):
        path.write_bytes(random_file(rng).encode())
        options = {"labels": rng.choice([None, [], ["a"]]), "missing": rng.choice([None, None, ["-999", "NA"]])}
        monkeypatch.setattr(delimited, "END_ROWS", 1000)
        expected = outcome(path, **options)
        monkeypatch.setattr(delimited, "END_ROWS", 15)
        found = outcome(path, **options)
        if isinstance(expected, str):
            assert found == expected
        else:
            pd.testing.assert_frame_equal(found, expected, check_exact=True)
            tables += 1
    assert tables > 80


def test_a_long_files_numbers_are_exact_and_never_become_words(tmp_path, monkeypatch):
    rng, path, words = np.random.default_rng(0), tmp_path / "data.csv", []
    frame = pd.DataFrame({"x": rng.normal(size=9000), "n": rng.integers(10**18, size=9000), "g": ["007", "a"] * 4500})
    frame.loc[4000, "x"] = np.nan
    frame.to_csv(path, index=False, na_rep="NA", sep=";", decimal=",")
    read_numbers = cells.read_numbers
    monkeypatch.setattr(cells, "read_numbers", lambda seen, mark: words.append(len(seen)) or read_numbers(seen, mark))
    pd.testing.assert_frame_equal(read_table(path).reset_index(drop=True), frame, check_exact=True)
    assert max(words) <= 2 * delimited.END_ROWS
