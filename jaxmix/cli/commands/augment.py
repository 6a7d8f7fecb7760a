"""`jaxmix augment`: further runs for a filled-in run sheet."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmix.cli import experiments as sheets
from jaxmix.cli import shared
from jaxmix.cli.outputs import check_new


def command(
    data: shared.DataFile,
    runs: Annotated[int, typer.Option(help="The number of runs to add.")] = 6,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A new CSV, TSV or Excel file. Else the sheet is printed.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the search and of the run order.")] = 0,
    response: sheets.Responses = None,
    factors: sheets.Factors = None,
    block: sheets.Block = None,
    leave_out: sheets.LeaveOut = None,
    method: sheets.Method = None,
    heredity: sheets.Heredity = None,
    criterion: sheets.Criterion = None,
    p_enter: sheets.PEnter = None,
    alpha_main: sheets.AlphaMain = None,
    second_stage: sheets.SecondStage = None,
    alpha_second: sheets.AlphaSecond = None,
    stop: sheets.Stop = None,
    max_terms: sheets.MaxTerms = None,
    max_subsets: sheets.MaxSubsets = None,
    terms: sheets.Terms = None,
    encoding: shared.Encoding = shared.DEFAULT_ENCODING,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    missing: shared.Missing = None,
    distinct: shared.Distinct = None,
    codes: shared.Codes = None,
) -> None:
    """Write a screening experiment's sheet again, with a new block of the runs that best tell its rival models apart.

    The options of the analysis are those of jaxmix screen.

    Example: jaxmix augment runs.csv --runs 6 --out more.csv
    """
    from jaxmix.io.files import write_table
    from jaxmix.screening.results.follow_up import augment

    check_new(out)
    frame = shared.read_data(data, sheets.block_columns(block), encoding, decimal, sheet, missing, distinct, codes)
    columns = sheets.find_columns(frame, response, factors, block)
    options = {"method": method, "heredity": heredity, "criterion": criterion, "p_enter": p_enter, "stop": stop}
    stages = {"alpha_main": alpha_main, "second_stage": second_stage, "alpha_second": alpha_second}
    fits = sheets.analyse(
        frame, columns, terms, leave_out, max_terms=max_terms, max_subsets=max_subsets, **options, **stages
    )
    write_table(_joined(frame, augment(fits, runs, seed)), out)
    lines = [f"Terms of {fit.name}: {', '.join(fit.terms) or 'none'}" for fit in fits]
    lines += [*(caution for fit in fits for caution in fit.cautions), *columns.notes]
    if out:
        given = {"response": response, "factors": factors, "block": [block] if block else None, "leave-out": leave_out}
        named = [f"--{option}={value}" for option, values in given.items() for value in values or []]
        again = shlex.join(["jaxmix", "screen", str(out), *named])
        lines.append(f"\nWrote {out}, with {runs} new runs at its end. Fill in their results, then run: {again}")
    print("\n".join(lines), file=sys.stdout if out else sys.stderr)


def _joined(frame: Any, further: Any) -> Any:
    """The old runs, given their numbers and their block if they had none, above the new ones."""
    import pandas as pd

    from jaxmix.screening.experiment.sheet import BLOCK, RUN

    # As objects, whole numbers stay whole beside the blanks of the other part.
    old, new = (part.astype({n: object for n in part if part[n].dtype.kind not in "Mm"}) for part in (frame, further))
    if RUN in new and RUN not in old:
        old.insert(0, RUN, range(1, len(old) + 1))
    if BLOCK in new and BLOCK not in old:
        last_factor = max(map(old.columns.get_loc, new.columns[: new.columns.get_loc(BLOCK)]))
        old.insert(last_factor + 1, BLOCK, 1)
    both = pd.concat([old, new], ignore_index=True)
    return both.assign(**{name: both[name].map(_as_clock) for name in both if both[name].dtype.kind == "m"})


def _as_clock(duration: Any) -> str | None:
    """A duration as a file holds it."""
    if duration != duration:
        return None
    minutes, seconds = divmod(duration.total_seconds(), 60)
    return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".removesuffix(".000000")
