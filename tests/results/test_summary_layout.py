"""The text of a summary's tables."""

import pandas as pd
import pytest

from jaxmix.results.summary import Summary, format_table

TABLE = pd.DataFrame({"estimate": [1.5, -220.25, None], "p": [0.5, 1e-9, 0.02], "a long heading": ["yes", "", "no"]})


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.set_axis([9, 10, 111]).rename_axis(columns="size"),
        TABLE.set_axis(["Intercept", "x", "a:b[T.long label]"]),
        TABLE.set_axis(["温度", "tab\there", "x"]),
        TABLE.set_axis([0.5, 10.0, 2.25]),
        TABLE.rename_axis("row"),
        TABLE.set_index("a long heading", append=True),
        TABLE.head(0),
    ],
)
def test_a_table_is_laid_out_as_pandas_does(table):
    with pd.option_context("display.unicode.east_asian_width", True):
        expected = [line.rstrip() for line in format_table(table).to_string().splitlines()]
    assert Summary.of("Title", tables={"Table": table}).splitlines()[3:] == expected
