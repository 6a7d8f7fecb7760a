"""`jaxmix screen`: the analysis of a filled-in run sheet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmix.cli import experiments as sheets
from jaxmix.cli import shared
from jaxmix.cli.outputs import check_new, save_image
from jaxmix.errors import ModelError, check_choice

_PLOTS = ["effects", "path", "profile", "residuals", "contour"]


def command(
    data: shared.DataFile,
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
    goal: Annotated[
        list[str] | None,
        typer.Option(help="Find the best settings: maximum, minimum or a target value, once for each response."),
    ] = None,
    limits: Annotated[
        list[str] | None, typer.Option(help="The limits of a response's desirability, as RESPONSE=LOW:HIGH.")
    ] = None,
    importance: Annotated[list[str] | None, typer.Option(help="A response's weight, as RESPONSE=WEIGHT.")] = None,
    fixed: Annotated[list[str] | None, typer.Option(help="Hold a factor, as FACTOR=SETTING.")] = None,
    bounds: Annotated[
        list[str] | None, typer.Option(help="Keep a factor within FACTOR=LOW:HIGH. Either end may be left out.")
    ] = None,
    plots: Annotated[
        Path | None, typer.Option(help="A folder for the plots of effects, path, profile, residuals and contours.")
    ] = None,
    as_json: shared.AsJson = False,
    encoding: shared.Encoding = shared.DEFAULT_ENCODING,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    missing: shared.Missing = None,
    distinct: shared.Distinct = None,
    codes: shared.Codes = None,
) -> None:
    """Choose and fit the model of a screening experiment, and find its best settings.

    The options that follow --goal may be repeated.

    Example: jaxmix screen runs.csv --response yield --goal maximum --bounds heat=150:170
    """
    frame = shared.read_data(data, sheets.block_columns(block), encoding, decimal, sheet, missing, distinct, codes)
    columns = sheets.find_columns(frame, response, factors, block)
    wishes = _read_wishes(columns.responses, goal, limits, importance, fixed, bounds)
    images = _image_paths(plots, len(columns.responses))
    options = {"method": method, "heredity": heredity, "criterion": criterion, "p_enter": p_enter, "stop": stop}
    stages = {"alpha_main": alpha_main, "second_stage": second_stage, "alpha_second": alpha_second}
    fits = sheets.analyse(
        frame, columns, terms, leave_out, max_terms=max_terms, max_subsets=max_subsets, **options, **stages
    )
    best = _best_settings(fits, **wishes) if goal else None
    if plots:
        plots.expanduser().mkdir(parents=True, exist_ok=True)
        _save_plots(fits, best.settings if best else None, images)
    shared.show(_Results(fits, best, columns.notes), as_json)


@dataclass
class _Results:
    fits: list[Any]
    best: Any
    notes: list[str]

    def summary(self) -> str:
        return "\n\n\n".join([*(part.summary() for part in [*self.fits, self.best] if part), *self.notes])

    def to_dict(self) -> dict[str, Any]:
        each = {fit.name: fit.to_dict() for fit in self.fits}
        for result in each.values():
            result["notes"] += self.notes
        results = {"responses": each} if len(each) > 1 else each[self.fits[0].name]
        return results | ({"best_settings": self.best.to_dict()} if self.best else {})


def _read_wishes(responses: list[str], goal: list[str] | None, *given: list[str] | None) -> dict[str, Any]:
    """The arguments of `best_settings`, with the settings still as text."""
    limits, importance, fixed, bounds = given
    if any(given) and not goal:
        raise ModelError("--limits, --importance, --fixed and --bounds serve the best settings. Give a --goal too.")
    if goal and len(goal) != len(responses):
        raise ModelError(f"Give one --goal for each of the {len(responses)} responses {responses}, in their order.")
    weights, ends = _by_name("importance", importance, responses), _by_name("limits", limits, responses)
    return {
        "goals": [_number(word) for word in goal or []],
        "limits": {name: [_number(end) for end in _ends("limits", name, text)] for name, text in ends.items()},
        "importance": {name: _number(text) for name, text in weights.items()},
        "fixed": _by_name("fixed", fixed),
        "bounds": {name: _ends("bounds", name, text) for name, text in _by_name("bounds", bounds).items()},
    }


def _by_name(option: str, words: list[str] | None, in_order: list[str] | None = None) -> dict[str, str]:
    """Read NAME=VALUE. Bare values, one for each of the names `in_order`, go by their places."""
    if words and in_order and len(words) == len(in_order) and not any("=" in word for word in words):
        return dict(zip(in_order, words, strict=True))
    values: dict[str, str] = {}
    for word in words or []:
        name, equals, value = (part.strip() for part in word.partition("="))
        if not equals or name in values:
            raise ModelError(f"Cannot read --{option} {word}. Write NAME=VALUE, and give each name once.")
        values[name] = value
    return values


def _ends(option: str, name: str, text: str) -> list[str]:
    """Split at the middle colon, since a time of day has some of its own."""
    parts = text.split(":")
    if len(parts) % 2:
        raise ModelError(f"Cannot read --{option} {name}={text}. Write the ends as LOW:HIGH.")
    return [":".join(half).strip() for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])]


def _number(word: str) -> str | float:
    try:
        return float(word)
    except ValueError:
        return word


def _best_settings(fits: list[Any], fixed: dict[str, str], bounds: dict[str, list[str]], **wishes: Any) -> Any:
    import pandas as pd

    from jaxmix.screening.results.settings import best_settings

    factors = {factor.name: factor for factor in fits[0].model.runs.factors}

    def setting(name: str, text: str) -> Any:
        check_choice("factor", name, factors)
        if not isinstance(factors[name].origin, pd.Timedelta):
            return text
        try:
            return pd.Timedelta(f"{text}:00" if text.count(":") == 1 else text)
        except ValueError:
            raise ModelError(f"Cannot read '{text}' as a duration for '{name}'. Write it as in 01:30.") from None

    held = {name: setting(name, text) for name, text in fixed.items()}
    ranges = {name: [setting(name, end) if end else None for end in ends] for name, ends in bounds.items()}
    return best_settings(fits, fixed=held, bounds=ranges, **wishes)


def _image_paths(folder: Path | None, responses: int) -> dict[tuple[str, int | None], Path]:
    """New files for each response, numbered where there are several, and then one for the profiles of all."""
    if folder is None:
        return {}
    names: dict[tuple[str, int | None], str] = {("profile", None): "profiles"} if responses > 1 else {}
    names |= {(kind, n): f"{kind}-{n + 1}" if responses > 1 else kind for kind in _PLOTS for n in range(responses)}
    images = {key: folder.expanduser() / f"{name}.png" for key, name in names.items()}
    for image in images.values() if folder.expanduser().exists() else ():
        check_new(image)
    return images


def _save_plots(fits: list[Any], at: Any, images: dict[tuple[str, int | None], Path]) -> None:
    from jaxmix.screening.results.settings import plot_profiles

    for number, fit in enumerate(fits):
        save_image(fit.plot(), images["effects", number])
        save_image(fit.plot_path(), images["path", number])
        save_image(fit.plot_profile(at), images["profile", number])
        save_image(fit.plot_residuals(), images["residuals", number])
        if sum(not factor.two_level for factor in fit.model.runs.factors) > 1:
            save_image(fit.plot_contour(at=at), images["contour", number])
    if len(fits) > 1:
        save_image(plot_profiles(fits, at), images["profile", None])
