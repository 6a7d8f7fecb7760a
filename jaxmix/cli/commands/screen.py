"""`jaxmix screen`: the analysis of a filled-in run sheet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmix.cli.outputs import check_new, save_image
from jaxmix.cli.shared import (
    DEFAULT_ENCODING,
    AsJson,
    DataFile,
    Decimal,
    Distinct,
    Encoding,
    Missing,
    Sheet,
    choice,
    read_data,
    show,
    split_commas,
    start_engine,
)
from jaxmix.errors import ModelError


def command(
    data: DataFile,
    response: Annotated[
        list[str] | None, typer.Option(help="The response; may be repeated. [default: the last column]")
    ] = None,
    factors: Annotated[
        list[str] | None, typer.Option(help="The factors, with commas between. [default: the other columns]")
    ] = None,
    block: Annotated[str | None, typer.Option(help="The column of blocks. [default: block, if there is one]")] = None,
    method: Annotated[str | None, typer.Option(help="two_stage (the default), forward or main_effects.")] = None,
    heredity: Annotated[
        str | None, typer.Option(help="none, weak or strong. [default: strong for two_stage, none for forward]")
    ] = None,
    criterion: Annotated[
        str | None, typer.Option(help="What ends forward selection: AICc (default), AIC or BIC.")
    ] = None,
    alpha_main: Annotated[
        float | None, typer.Option(help="The level of the tests in stage one. [default: 0.05]")
    ] = None,
    alpha_second: Annotated[float | None, typer.Option(help="The level of stage two's test. [default: 0.2]")] = None,
    stop: Annotated[str | None, typer.Option(help="What ends stage two: f_test (the default) or rmse.")] = None,
    max_terms: Annotated[int | None, typer.Option(help="The most terms to add, forward or in stage two.")] = None,
    max_subsets: Annotated[
        int | None, typer.Option(help="The most subsets of one size to search in full. [default: 1000000]")
    ] = None,
    terms: Annotated[list[str] | None, typer.Option(help="Fit these terms, with commas between.")] = None,
    goal: Annotated[
        list[str] | None,
        typer.Option(help="Find the best settings: maximum, minimum or a target value, once for each response."),
    ] = None,
    plots: Annotated[Path | None, typer.Option(help="A folder for the plots of effects, path and profile.")] = None,
    as_json: AsJson = False,
    encoding: Encoding = DEFAULT_ENCODING,
    decimal: Decimal = None,
    sheet: Sheet = None,
    missing: Missing = None,
    distinct: Distinct = None,
) -> None:
    """Choose and fit the model of a screening experiment, and find its best settings.

    Example: jaxmix screen runs.csv --response yield --goal maximum
    """
    from jaxmix.screening.experiment.factors import BLOCK_NAMES, find_block, find_factors, last_column
    from jaxmix.screening.model import screen
    from jaxmix.screening.results.settings import best_settings

    labels = [block] if block else BLOCK_NAMES
    frame = read_data(data, labels, encoding, decimal, sheet, missing, distinct)
    named = split_commas(factors, frame.columns)
    responses = list(dict.fromkeys(response or [last_column(frame, [*named, block])]))
    if goal and len(goal) != len(responses):
        raise ModelError(f"Give one --goal for each of the {len(responses)} responses, in their order.")
    block = find_block(frame, [*responses, *named]) or "" if block is None else block
    named = named or find_factors(frame, responses, block or None)
    images = _image_paths(plots, len(responses))
    start_engine()
    options = {"heredity": heredity, "criterion": criterion, "alpha_main": alpha_main, "alpha_second": alpha_second}
    limits = {"stop": stop and choice(stop), "max_terms": max_terms, "max_subsets": max_subsets}
    given = split_commas(terms, frame.columns) or None
    method = method and choice(method)
    fits = [screen(frame, name, named, method, block, terms=given, **options, **limits) for name in responses]
    best = best_settings(fits, [_read_goal(word) for word in goal]) if goal else None
    for fit, (effects, path, profile) in zip(fits, images, strict=False):
        effects.parent.mkdir(parents=True, exist_ok=True)
        save_image(fit.plot(), effects)
        save_image(fit.plot_path(), path)
        save_image(fit.plot_profile(best.settings if best else None), profile)
    show(_Results(fits, best), as_json)


@dataclass
class _Results:
    fits: list[Any]
    best: Any

    def summary(self) -> str:
        return "\n\n\n".join(part.summary() for part in [*self.fits, self.best] if part)

    def to_dict(self) -> dict[str, Any]:
        each = {fit.name: fit.to_dict() for fit in self.fits}
        results = {"responses": each} if len(each) > 1 else each[self.fits[0].name]
        return results | ({"best_settings": self.best.to_dict()} if self.best else {})


def _read_goal(word: str) -> str | float:
    try:
        return float(word)
    except ValueError:
        return word


def _image_paths(folder: Path | None, responses: int) -> list[list[Path]]:
    """Three new files for each response, numbered where there are several."""
    if folder is None:
        return []
    folder = folder.expanduser()
    suffixes = [f"-{number + 1}" for number in range(responses)] if responses > 1 else [""]
    images = [[folder / f"{kind}{suffix}.png" for kind in ["effects", "path", "profile"]] for suffix in suffixes]
    for image in (image for three in images for image in three if folder.exists()):
        check_new(image)
    return images
