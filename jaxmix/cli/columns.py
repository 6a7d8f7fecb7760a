"""`jaxmix fit --each` and `--scan`: one fit for each of many columns of a wide file."""

import json
import sys
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from jaxmix.cli.shared import plain, split_commas
from jaxmix.errors import DataError, check_choice, suggestion

TABLES = ("terms", "coefficients", "variances")


def chosen_columns(patterns: list[str], frame: Any, used: Collection[str]) -> list[str]:
    """Read names, ranges such as `first:last`, and patterns such as `gene*`, which skip the columns `used`."""
    names, chosen = list(frame.columns), dict[str, None]()
    for pattern in split_commas(patterns, names):
        first, _, last = pattern.partition(":")
        if pattern in frame:
            found = [pattern]
        elif first in frame and last in frame:
            found = names[names.index(first) : names.index(last) + 1]
        else:
            found = [name for name in names if fnmatchcase(name, pattern) and name not in used]
        if not found:
            raise DataError(f"No further column of the data matches '{pattern}'. {suggestion(pattern, names)}")
        chosen |= dict.fromkeys(found)
    return list(chosen)


def each_response(model: Any, responses: Any, table: str, adjust: str) -> Any:
    """One of `TABLES`, in which a response that failed has its reason."""
    check_choice("--table", table, TABLES)
    batch = model.fit_each(responses)
    if table == "terms":
        found = batch.anova(adjust=adjust)
    elif table == "coefficients":
        found = batch.contrast(list(batch.names), adjust=adjust).rename(columns={"contrast": "term"})
    else:
        found = batch.variance_shares().reset_index()
    rows = batch.labels.get_indexer(found["dataset"])
    found = found.assign(singular=batch.singular[rows], reason=batch.reason[rows])
    found.attrs["notes"] = [f"Fitted {len(batch):,} responses.", *found.attrs.get("notes", batch.failure_notes)]
    return found


def write(table: Any, out: Path | None, as_json: bool) -> None:
    """The table goes to a file or to standard output, and its notes to standard error."""
    from jaxmix.io.files import write_table

    if as_json:
        print(json.dumps(plain(table.to_dict("records")), indent=2, ensure_ascii=False))
    if out is not None or not as_json:
        write_table(table, out)
    print("\n".join(table.attrs.get("notes", ())), file=sys.stderr)
