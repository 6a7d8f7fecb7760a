"""The options and the steps that the commands for a filled-in run sheet share."""

from typing import Annotated, Any, NamedTuple

import typer

from jaxmix.cli.shared import choice, split_commas, start_engine
from jaxmix.errors import DataError, ModelError, listed

Responses = Annotated[
    list[str] | None, typer.Option(help="The response; may be repeated. [default: the columns after the factors]")
]
Factors = Annotated[
    list[str] | None, typer.Option(help="The factors, with commas between. [default: the other columns]")
]
Block = Annotated[str | None, typer.Option(help="The column of blocks. [default: block, if there is one]")]
LeaveOut = Annotated[list[str] | None, typer.Option(help="The numbers of runs to leave out, with commas between.")]
Method = Annotated[str | None, typer.Option(help="two_stage (the default), forward or main_effects.")]
Heredity = Annotated[
    str | None, typer.Option(help="none, weak or strong. [default: strong for two_stage, none for forward]")
]
Criterion = Annotated[str | None, typer.Option(help="What ends forward selection: AICc (default), AIC or BIC.")]
PEnter = Annotated[float | None, typer.Option(help="In forward selection, add terms while their p is below this.")]
AlphaMain = Annotated[float | None, typer.Option(help="The level of the tests in stage one. [default: 0.05]")]
SecondStage = Annotated[str | None, typer.Option(help="best_subsets (the default) or forward.")]
AlphaSecond = Annotated[float | None, typer.Option(help="The level of stage two's test. [default: 0.2]")]
Stop = Annotated[str | None, typer.Option(help="What ends stage two: f_test (the default) or rmse.")]
MaxTerms = Annotated[int | None, typer.Option(help="The most terms to add, forward or in stage two.")]
MaxSubsets = Annotated[
    int | None, typer.Option(help="The most subsets of one size to search in full. [default: 1000000]")
]
Terms = Annotated[list[str] | None, typer.Option(help="Fit these terms, with commas between.")]


class Columns(NamedTuple):
    """The responses to analyse, the `others` that the sheet seems to have, and the factors if they were named."""

    responses: list[str]
    others: list[str]
    factors: list[str] | None
    block: str

    @property
    def notes(self) -> list[str]:
        from jaxmix.screening.experiment.sheet import further_responses_note

        return [further_responses_note(self.others)] if self.others else []


def block_columns(block: str | None) -> list[str]:
    """The columns to read as labels."""
    from jaxmix.screening.experiment.sheet import BLOCK_NAMES

    return [block] if block else BLOCK_NAMES


def find_columns(frame: Any, response: list[str] | None, factors: list[str] | None, block: str | None) -> Columns:
    from jaxmix.screening.experiment.sheet import find_block, find_responses, last_column

    named, responses = split_commas(factors, frame.columns), list(dict.fromkeys(response or []))
    block = find_block(frame, [*responses, *named]) or "" if block is None else block
    if named:
        responses = responses or last_column(frame, [*named, block])
        measured = []
    else:
        measured = find_responses(frame, responses, block)
        responses = responses or [name for name in measured if frame[name].notna().any()] or measured[:1]
    if not responses:
        raise DataError("The last column does not look like a response. Name the response with --response.")
    return Columns(responses, [name for name in measured if name not in responses], named or None, block)


def analyse(
    frame: Any, columns: Columns, terms: list[str] | None, leave_out: list[str] | None, **options: Any
) -> list[Any]:
    """Fit each response, with the options of `jaxmix.screen` as a command spells them."""
    from jaxmix.screening.model import screen

    numbers = split_commas(leave_out)
    if not all(number.isdecimal() for number in numbers):
        raise ModelError(f"--leave-out takes the numbers of runs, as in 3,7, not {listed(numbers)}.")
    options |= {name: choice(options[name]) for name in ["method", "second_stage", "stop"] if options[name]}
    options |= {"terms": split_commas(terms, frame.columns) or None, "leave_out": [int(number) for number in numbers]}
    start_engine()
    fits = []
    for name in columns.responses:
        others = [other for other in [*columns.responses, *columns.others] if other != name]
        own = frame if columns.factors else frame.drop(columns=others, errors="ignore")
        fits.append(screen(own, name, columns.factors, block=columns.block, **options))
    return fits
