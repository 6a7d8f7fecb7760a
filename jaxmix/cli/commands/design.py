"""`jaxmix design`: the run sheet of a definitive screening design."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmix.cli.outputs import check_new, check_new_image, save_image
from jaxmix.cli.shared import split_commas
from jaxmix.errors import ModelError


def command(
    factors: Annotated[
        list[str],
        typer.Argument(
            metavar="FACTORS...",
            help="How many factors there are, or each as NAME, NAME=LOW:HIGH or NAME=LABEL:LABEL.",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A new CSV, TSV or Excel file. Else the sheet is printed.")
    ] = None,
    response: Annotated[list[str] | None, typer.Option(help="A response's name; may be repeated. [default: Y]")] = None,
    fake: Annotated[int, typer.Option(help="Fake factors: two runs each, which estimate the error.")] = 2,
    categorical: Annotated[
        list[str] | None,
        typer.Option(
            help="The factors that take only their two ends, with commas between, or a number of further ones."
        ),
    ] = None,
    blocks: Annotated[int, typer.Option(help="The number of blocks.")] = 1,
    extra_centre: Annotated[int, typer.Option(help="Centre runs beyond the one in each block.")] = 0,
    randomize: Annotated[bool, typer.Option(help="Put the runs of each block in random order.")] = True,
    seed: Annotated[int, typer.Option(help="The seed of the run order.")] = 0,
    effect: Annotated[float, typer.Option(help="The coded coefficient to report the power for.")] = 1.0,
    sigma: Annotated[float, typer.Option(help="The sd of the noise, for the power.")] = 1.0,
    alpha: Annotated[float, typer.Option(help="The level of the tests, for the power.")] = 0.05,
    terms: Annotated[
        list[str] | None, typer.Option(help="Report the power and prediction variance of this model, as in A,B,A:B.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="A new PNG, PDF or SVG file for the terms' correlations.")] = None,
) -> None:
    """Write the run sheet of a definitive screening design, and report its power.

    Example: jaxmix design temperature=150:190 time=10:30 ph=5:7 speed=200:400 catalyst=old:new --out runs.csv
    """
    from jaxmix.io.files import write_table
    from jaxmix.screening.design import dsd

    check_new(out)
    check_new_image(plot)
    given = _read_factors(factors)
    names = () if isinstance(given, int) else given
    two_level = split_commas(categorical, names)
    is_count = len(two_level) == 1 and two_level[0].isdecimal() and two_level[0] not in names
    design = dsd(
        given,
        fake,
        categorical=int(two_level[0]) if is_count else two_level,
        blocks=blocks,
        extra_centre=extra_centre,
        randomize=randomize,
        seed=seed,
    )
    sheet, summary = (
        design.run_sheet(response or "Y"),
        design.summary(effect, sigma, alpha, split_commas(terms, names) or None),
    )
    if plot:
        save_image(design.plot_correlations(), plot)
    write_table(sheet, out)
    print(summary, file=sys.stdout if out else sys.stderr)
    if out:
        named = [f"--response={name}" for name in response or []]
        print(f"\nWrote {out}. Fill in the results, then run: jaxmix screen {shlex.join([str(out), *named])}")


def _read_factors(words: list[str]) -> int | dict[str, list[Any]]:
    if len(words) == 1 and words[0].isdecimal():
        return int(words[0])
    factors: dict[str, list[Any]] = {}
    for word in words:
        name, equals, ends = (part.strip() for part in word.partition("="))
        if name in factors:
            raise ModelError(f"Factor '{name}' is named twice.")
        if not equals and (":" in name or name.isdecimal()):
            raise ModelError(f"Cannot read the factor '{word}'. Give one count, or each factor as NAME=LOW:HIGH.")
        factors[name] = _read_ends(word, [end.strip() for end in ends.split(":")]) if equals else [-1, 1]
    return factors


def _read_ends(word: str, ends: list[str]) -> list[Any]:
    from jaxmix.data.spelling import NEVER_LABELS, NO_NUMBER, are_numbers

    if len(ends) != 2 or not all(ends):
        raise ModelError(f"Cannot read the factor '{word}'. Write it as NAME=LOW:HIGH or NAME=LABEL:LABEL.")
    try:
        return [int(end) if end.lstrip("-").isdecimal() else float(end) for end in ends]
    except ValueError:
        if all(end.lstrip("+-.")[:1].isdecimal() for end in ends):
            raise ModelError(
                f"Cannot tell whether '{word}' is a range. Write plain numbers with a decimal point, "
                "or labels that start with a letter."
            ) from None
    # Beside a number, a word such as none is read as a missing number.
    lost = [e for e in ends if e in NEVER_LABELS or (e.casefold() in NO_NUMBER and are_numbers(ends).any())]
    if lost:
        raise ModelError(f"The label '{lost[0]}' in '{word}' would be read back as a missing value. Choose another.")
    return list(ends)
