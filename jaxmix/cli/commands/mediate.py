"""`jaxmix mediate`: a mediation analysis of a data file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from jaxmix.cli.outputs import check_new_image, save_image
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

if TYPE_CHECKING:
    from jaxmix.mediation.fit import MediationFit
    from jaxmix.mediation.results.sensitivity import Sensitivity


class _WithSensitivity(NamedTuple):
    fit: "MediationFit"
    sensitivity: "Sensitivity"

    def summary(self) -> str:
        return f"{self.fit.summary()}\n\n{self.sensitivity.summary()}"

    def to_dict(self) -> dict[str, Any]:
        return {**self.fit.to_dict(), "sensitivity": self.sensitivity.to_dict()}


def command(
    data: DataFile,
    x: Annotated[str, Option("--x", "-x", help="The exposure.")],
    m: Annotated[list[str], Option("--m", "-m", help="The mediator. Repeat it, or use commas, for several.")],
    y: Annotated[str, Option("--y", "-y", help="The outcome.")],
    covariates: Annotated[
        list[str] | None, Option("--covariates", "--covariate", "-c", help="The covariates, with commas between.")
    ] = None,
    method: Annotated[str, Option(help="bayes, bootstrap, monte_carlo or sobel.")] = "bayes",
    serial: Annotated[bool, Option("--serial", help="The mediators form a chain, in the order given.")] = False,
    moderator: Annotated[str | None, Option(help="A moderator.")] = None,
    moderates: Annotated[list[str] | None, Option(help="Its paths: a (the default), b, direct or d.")] = None,
    interaction: Annotated[bool, Option("--interaction", help="The exposure and the mediators interact.")] = False,
    family: Annotated[str, Option(help="The outcome's family: gaussian, logit or probit.")] = "gaussian",
    mediator_family: Annotated[str, Option(help="The mediator's family.")] = "gaussian",
    x_values: Annotated[
        list[str] | None,
        Option(help="The exposures to compare: control,treated. [default: its two values, or one unit at its mean]"),
    ] = None,
    w_values: Annotated[list[str] | None, Option(help="The moderator's values to report.")] = None,
    categorical: Annotated[list[str] | None, Option(help="Columns of numbers that stand for categories.")] = None,
    group: Annotated[str | None, Option(help="The group, for 1-1-1 multilevel mediation.")] = None,
    separate: Annotated[bool, Option(help="Keep the effects within and between groups apart.")] = True,
    priors: Annotated[str, Option(help="weak or diffuse.")] = "weak",
    interval: Annotated[str, Option(help="The bootstrap's interval: percentile or bca.")] = "percentile",
    draws: Annotated[int | None, Option(help="The number of draws or resamples.")] = None,
    chains: Annotated[int | None, Option(help="The number of Markov chains. [default: 4]")] = None,
    warmup: Annotated[int | None, Option(help="The warm-up iterations of each chain.")] = None,
    seed: Annotated[int, Option(help="The seed of the random numbers.")] = 0,
    sensitivity: Annotated[bool, Option("--sensitivity", help="Add the sensitivity to confounding.")] = False,
    plot: Annotated[Path | None, Option(help="A new PNG, PDF or SVG file for the path diagram.")] = None,
    as_json: AsJson = False,
    encoding: Encoding = DEFAULT_ENCODING,
    decimal: Decimal = None,
    sheet: Sheet = None,
    missing: Missing = None,
    distinct: Distinct = None,
) -> None:
    """Estimate how much of an exposure's effect on an outcome passes through mediators.

    Example: jaxmix mediate trial.csv --x dose --m mood --y sleep --covariates age,sex
    """
    check_new_image(plot)
    from jaxmix.mediation import Mediation
    from jaxmix.mediation.results.sensitivity import check_sensitivity

    labels = [*([] if group is None else [group]), *(categorical or []), *split_commas(categorical)]
    frame = read_data(data, labels, encoding, decimal, sheet, missing, distinct)
    start_engine()
    model = Mediation(
        frame,
        x,
        split_commas(m, frame.columns),
        y,
        split_commas(covariates, frame.columns),
        choice(method),
        seed,
        serial=serial,
        moderator=moderator,
        moderates=split_commas(moderates) or ["a"],
        interaction=interaction,
        family=choice(family),
        mediator_family=choice(mediator_family),
        x_values=split_commas(x_values, frame.get(x, ())) or None,
        w_values=split_commas(w_values, frame.get(moderator, ())) or None,
        categorical=split_commas(categorical, frame.columns),
        group=group,
        separate=separate,
        priors=priors,
        interval=interval,
        draws=draws,
        chains=chains,
        warmup=warmup,
    )
    if sensitivity:
        check_sensitivity(model.roles)
    fit = model.fit()
    show(_WithSensitivity(fit, fit.sensitivity()) if sensitivity else fit, as_json)
    if plot:
        save_image(fit.plot(), plot)
