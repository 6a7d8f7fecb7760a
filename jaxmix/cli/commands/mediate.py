"""`jaxmix mediate`: a mediation analysis of a data file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from jaxmix.cli.outputs import check_new_image, save_image
from jaxmix.cli.shared import (
    DEFAULT_ENCODING,
    AsJson,
    Codes,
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

if TYPE_CHECKING:
    from jaxmix.mediation.fit import MediationFit


class _Report(NamedTuple):
    """A fit with the further results that were asked for."""

    fit: "MediationFit"
    standardized: bool
    further: dict[str, Any]

    def summary(self) -> str:
        parts = [self.fit.summary(standardized=self.standardized), *(part.summary() for part in self.further.values())]
        return "\n\n".join(parts)

    def to_dict(self) -> dict[str, Any]:
        scaled = {"standardized": self.fit.table(standardized=True).to_dict("index")} if self.standardized else {}
        return {**self.fit.to_dict(), **scaled, **{name: part.to_dict() for name, part in self.further.items()}}


def _keyed(values: list[str] | None, option: str, known: Any = ()) -> Any:
    """Read names with commas between them or, where each value begins with `key=`, a dict of such lists."""
    known = set(known)
    keyed = ["=" in value and not known.issuperset(split_commas([value], known)) for value in values or []]
    if not any(keyed):
        return split_commas(values, known)
    if not all(keyed):
        raise ModelError(f"Begin every {option} with a key and an equals sign, or none of them.")
    found: dict[str, list[str]] = {}
    for key, _, names in (value.partition("=") for value in values or []):
        found.setdefault(key.strip(), []).extend(split_commas([names], known))
    return found


def command(
    data: DataFile,
    x: Annotated[str, Option("--x", "-x", help="The exposure.")],
    y: Annotated[str, Option("--y", "-y", help="The outcome.")],
    m: Annotated[
        list[str] | None, Option("--m", "-m", help="The mediator. Repeat it, or use commas, for several.")
    ] = None,
    covariates: Annotated[
        list[str] | None,
        Option(
            "--covariates", "--covariate", "-c", help="The covariates: age,sex. Or by equation: m=age,sex and y=age."
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(help="bayes, bootstrap, monte_carlo or sobel. [default: bayes; with --cluster or --se, bootstrap]"),
    ] = None,
    serial: Annotated[bool, Option("--serial", help="The mediators form a chain, in the order given.")] = False,
    moderator: Annotated[
        list[str] | None, Option(help="One or two moderators. Or by path: a=w, and again b=z.")
    ] = None,
    moderates: Annotated[list[str] | None, Option(help="Its paths: a (the default), b, direct or d.")] = None,
    interaction: Annotated[bool, Option("--interaction", help="The exposure and the mediators interact.")] = False,
    family: Annotated[
        str, Option(help="The outcome's family: gaussian, logit, probit, poisson or negative_binomial.")
    ] = "gaussian",
    mediator_family: Annotated[str, Option(help="The mediator's family.")] = "gaussian",
    x_values: Annotated[
        list[str] | None,
        Option(help="The exposures to compare: control,treated. [default: its two values, or one unit at its mean]"),
    ] = None,
    w_values: Annotated[
        list[str] | None, Option(help="The moderator's values to report. With two, by name: w=1,2.")
    ] = None,
    categorical: Annotated[list[str] | None, Option(help="Columns of numbers that stand for categories.")] = None,
    centre: Annotated[
        bool, Option("--centre", "--center", help="Centre the variables of products in the equations.")
    ] = False,
    fiml: Annotated[
        bool, Option("--fiml", help="Keep incomplete rows, by full-information maximum likelihood.")
    ] = False,
    se: Annotated[str, Option(help="The standard errors: model, or the robust hc0 or hc3.")] = "model",
    cluster: Annotated[str | None, Option(help="The clusters to resample, and to make the errors robust to.")] = None,
    group: Annotated[
        str | None, Option(help="The group of a multilevel model, or the person in two conditions.")
    ] = None,
    separate: Annotated[bool, Option(help="Keep the effects within and between groups apart.")] = True,
    priors: Annotated[str, Option(help="weak or diffuse.")] = "weak",
    interval: Annotated[str, Option(help="The bootstrap's interval: percentile or bca.")] = "percentile",
    draws: Annotated[int | None, Option(help="The number of draws or resamples.")] = None,
    chains: Annotated[int | None, Option(help="The number of Markov chains. [default: 4]")] = None,
    warmup: Annotated[int | None, Option(help="The warm-up iterations of each chain.")] = None,
    seed: Annotated[int, Option(help="The seed of the random numbers.")] = 0,
    sensitivity: Annotated[bool, Option("--sensitivity", help="Add the sensitivity to confounding.")] = False,
    standardized: Annotated[bool, Option("--standardized", help="Add the standardized effects.")] = False,
    johnson_neyman: Annotated[bool, Option("--johnson-neyman", help="Add the regions of significance.")] = False,
    predictive: Annotated[bool, Option("--predictive", help="Add the prior and posterior predictive checks.")] = False,
    plot: Annotated[Path | None, Option(help="A new PNG, PDF or SVG file for the path diagram.")] = None,
    plot_regions: Annotated[Path | None, Option(help="Such a file for the conditional effect and its band.")] = None,
    as_json: AsJson = False,
    encoding: Encoding = DEFAULT_ENCODING,
    decimal: Decimal = None,
    sheet: Sheet = None,
    missing: Missing = None,
    distinct: Distinct = None,
    codes: Codes = None,
) -> None:
    """Estimate how much of an exposure's effect on an outcome passes through mediators.

    Example: jaxmix mediate trial.csv --x dose --m mood --y sleep --covariates age,sex
    """
    check_new_image(plot)
    check_new_image(plot_regions)
    if plot and plot_regions and plot.resolve() == plot_regions.resolve():
        raise ModelError("--plot and --plot-regions name the same file. Give each its own.")
    from jaxmix.mediation import Mediation
    from jaxmix.mediation.results.moderation import choose_moderator
    from jaxmix.mediation.results.sensitivity import check_sensitivity

    # The library's missing="fiml" must not be taken for a spelling of a missing value.
    spellings = [word for word in missing or [] if choice(word) != "fiml"]
    labels = [*filter(None, [group, cluster]), *(categorical or []), *split_commas(categorical)]
    frame = read_data(data, labels, encoding, decimal, sheet, spellings or None, distinct, codes)
    moderators = _keyed(moderator, "--moderator", frame.columns)
    named = [name for own in (moderators.values() if isinstance(moderators, dict) else [moderators]) for name in own]
    points = {str(value) for name in named for value in frame.get(name, ())} if w_values else ()
    start_engine()
    model = Mediation(
        frame,
        x,
        split_commas(m, frame.columns),
        y,
        _keyed(covariates, "--covariates", frame.columns),
        method and choice(method),
        seed,
        serial=serial,
        moderator=moderators,
        moderates=split_commas(moderates) or None,
        interaction=interaction,
        family=choice(family),
        mediator_family=choice(mediator_family),
        x_values=split_commas(x_values, frame.get(x, ())) or None,
        w_values=_keyed(w_values, "--w-values", points) or None,
        categorical=split_commas(categorical, frame.columns),
        centre=centre,
        missing="fiml" if fiml or len(spellings) < len(missing or []) else "drop",
        se=se,
        cluster=cluster,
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
    if johnson_neyman or plot_regions:
        choose_moderator(model.design, None)
    further: dict[str, Any] = {"prior_predictive": model.prior_predictive(seed=seed)} if predictive else {}
    fit = model.fit()
    further |= {"posterior_predictive": fit.posterior_predictive(seed=seed)} if predictive else {}
    further |= {"sensitivity": fit.sensitivity()} if sensitivity else {}
    further |= {"johnson_neyman": fit.johnson_neyman()} if johnson_neyman or plot_regions else {}
    show(_Report(fit, standardized, further), as_json)
    if plot:
        save_image(fit.plot(), plot)
    if plot_regions:
        save_image(further["johnson_neyman"].plot(), plot_regions)
