"""`jaxmix fit`: a linear, generalized or marginalized model of one data file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmix.cli import columns
from jaxmix.cli.outputs import check_new, check_new_image, save_image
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

_MARGINALIZED_FAMILIES = ("binary", "nominal")


def _option(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


def command(
    data: DataFile,
    formula: Annotated[str, typer.Argument(metavar="FORMULA", help='As for lme4, such as "y ~ x + (1 | g)".')],
    family: Annotated[
        str | None,
        _option(
            "gaussian (the default), binomial, beta_binomial, poisson, negative_binomial, nbinom1, truncated_poisson, "
            "truncated_negative_binomial, ordinal, beta, ordered_beta, gamma, lognormal, tweedie or student_t; with "
            "--group, binary (the default), ordinal or nominal."
        ),
    ] = None,
    ml: Annotated[bool, typer.Option("--ml", help="Fit a linear model by ML instead of REML.")] = False,
    weights: Annotated[str | None, _option("The column of weights, or of a proportion's trials.")] = None,
    residual: Annotated[str | None, _option('A covariance among visits, such as "us(visit | id)".')] = None,
    known: Annotated[
        list[str] | None, _option("GROUP=FILE: a matrix of a group's relationships, or its pedigree. Repeatable.")
    ] = None,
    sigma: Annotated[float | None, _option("Hold a linear model's residual sd at this value.")] = None,
    link: Annotated[str | None, _option("A generalized model's link: logit, probit, cloglog or log.")] = None,
    zero: Annotated[str | None, _option('A model for the logit of extra zeros, such as "~ 1" or "~ site".')] = None,
    dispersion: Annotated[str | None, _option('A model for the log of the dispersion, such as "~ arm".')] = None,
    offset: Annotated[str | None, _option("The column of a generalized model's offset.")] = None,
    nagq: Annotated[int | None, _option("A generalized model's quadrature nodes; 1 is Laplace.")] = None,
    group: Annotated[
        str | None, _option("The column of subjects, or several with commas between. It asks for a marginalized model.")
    ] = None,
    time: Annotated[str | None, _option("The column of a marginalized model's times.")] = None,
    dependence: Annotated[
        str | None, _option("intercept (the default), ar1, cholesky, transition or independence.")
    ] = None,
    log_sd: Annotated[
        str | None,
        _option('A model for the log of the residual sd, or with --group of the random sd, such as "~ age".'),
    ] = None,
    order: Annotated[int | None, _option("The order of the cholesky dependence.")] = None,
    garp: Annotated[str | None, _option("The model for its autoregressive parameters.")] = None,
    log_innovation_variance: Annotated[str | None, _option("The model for its log innovation variances.")] = None,
    transition: Annotated[str | None, _option("The model for the transition's log odds ratio.")] = None,
    correlation: Annotated[str | None, _option("With --group, fit by GEE: independence, exchangeable or ar1.")] = None,
    nonproportional: Annotated[str | None, _option('Ordinal terms without proportional odds, such as "~ arm".')] = None,
    robust: Annotated[bool, typer.Option("--robust", help="Test a marginalized model by its sandwich errors.")] = False,
    categories: Annotated[str | None, _option("The response's categories in order, with commas between.")] = None,
    contrasts: Annotated[
        str | None, _option("The coding of all factors: treatment (the default), sum and others.")
    ] = None,
    each: Annotated[
        list[str] | None, _option('Fit each of these columns as the response: names, "first:last" or "gene*".')
    ] = None,
    scan: Annotated[list[str] | None, _option("Test each of these columns in turn as a further predictor.")] = None,
    table: Annotated[str | None, _option("What --each gives: terms (the default), coefficients or variances.")] = None,
    adjust: Annotated[str | None, _option("Adjust their p-values by fdr (the default), holm and others.")] = None,
    out: Annotated[Path | None, _option("A new CSV, TSV or Excel file for the table of --each or --scan.")] = None,
    plot: Annotated[Path | None, _option("A new PNG, PDF or SVG file for the plot of the fit.")] = None,
    as_json: AsJson = False,
    encoding: Encoding = DEFAULT_ENCODING,
    decimal: Decimal = None,
    sheet: Sheet = None,
    missing: Missing = None,
    distinct: Distinct = None,
    codes: Codes = None,
) -> None:
    """Fit a mixed model, or with --group a marginalized one or a GEE.

    Example: jaxmix fit sleep.csv "Reaction ~ Days + (Days | Subject)"
    """
    check_new_image(plot)
    check_new(out)
    if each:
        _refuse("--each", scan=scan, plot=plot, robust=robust or None)
    elif scan:
        _refuse("--scan", table=table, plot=plot, robust=robust or None)
    else:
        _refuse("a single fit", table=table, adjust=adjust, out=out)
    import jaxmix as jm
    from jaxmix.formula.parts import parse_generalized
    from jaxmix.formula.residual import parse_linear
    from jaxmix.io.files import read_relationships

    generalized: dict[str, Any] = {"link": link, "offset": offset, "nagq": nagq, "zero": zero, "dispersion": dispersion}
    serial = {
        "log_sd": log_sd,
        "order": order,
        "garp": garp,
        "log_innovation_variance": log_innovation_variance,
        "transition": transition,
    }
    panel = {"time": time, "dependence": dependence, "categories": categories, **serial}
    panel |= {"nonproportional": nonproportional, "robust": robust or None, "correlation": correlation}
    family = family and choice(family)
    if group is None and family in _MARGINALIZED_FAMILIES:
        raise ModelError(
            f"--family {family} is a marginalized model, which needs --group. "
            "For a formula with random terms, use --family binomial."
        )
    groups = [group, *split_commas([group])] if group else []
    parsed = parse_linear(formula, residual, None if group else log_sd)
    parsed = parse_generalized(formula, zero, dispersion, False) if zero or dispersion else parsed
    labels = [*parsed.label_columns, *dict.fromkeys(groups)]
    frame = read_data(data, labels, encoding, decimal, sheet, missing, distinct, codes)
    files = dict(map(_group_and_file, known or ()))
    related = {name: read_relationships(path, encoding=encoding, decimal=decimal) for name, path in files.items()}
    start_engine()
    order_of_categories = split_commas([categories]) if categories else None
    keys = split_commas([group], frame.columns) if group else []
    subjects = keys[0] if len(keys) == 1 else keys
    if group is not None and correlation is not None:
        _refuse("GEE", ml=ml or None, weights=weights, residual=residual, known=known, sigma=sigma, offset=offset)
        _refuse("GEE", zero=zero, dispersion=dispersion)
        _refuse("GEE", nagq=nagq, dependence=dependence, nonproportional=nonproportional, **serial)
        settings: dict[str, Any] = {"link": link, "categories": order_of_categories, "contrasts": contrasts}
        model: Any = jm.GEE(formula, frame, subjects, time, family or "binary", choice(correlation), **settings)
    elif group is not None:
        _refuse(
            "a marginalized model",
            ml=ml or None,
            weights=weights,
            residual=residual,
            known=known,
            sigma=sigma,
            **generalized,
        )
        stated = {
            "kind": choice(dependence or "intercept"),
            **{key: value for key, value in serial.items() if value is not None},
        }
        layout = (formula, frame, subjects, time, family or "binary")
        model = jm.MREM(*layout, stated, order_of_categories, nonproportional=nonproportional, contrasts=contrasts)
    elif family in (None, "gaussian", "normal"):
        _refuse("a linear mixed model", **generalized, **{**panel, "log_sd": None})
        model = jm.LMM(
            formula,
            frame,
            reml=not ml,
            weights=weights,
            contrasts=contrasts,
            residual=residual,
            log_sd=log_sd,
            known=related or None,
            sigma=sigma,
        )
    else:
        _refuse("a generalized mixed model", residual=residual, sigma=sigma, **{**panel, "categories": None})
        generalized |= {"categories": order_of_categories}
        model = jm.GLMM(
            formula, frame, family, weights=weights, contrasts=contrasts, known=related or None, **generalized
        )
    if each:
        used = set(model.rows.frame) - set(parse_linear(formula).response_columns[:1])
        responses = frame[columns.chosen_columns(each, frame, used)]
        columns.write(columns.each_response(model, responses, table or "terms", adjust or "fdr"), out, as_json)
    elif scan:
        predictors = frame[columns.chosen_columns(scan, frame, set(model.rows.frame))]
        columns.write(model.scan(predictors, adjust=adjust or "fdr").reset_index(), out, as_json)
    else:
        options: dict[str, Any] = {"robust": True} if robust else {}
        show(fit := model.fit(), as_json, **options)
        if plot:
            save_image(fit.plot(**options), plot)


def _group_and_file(option: str) -> tuple[str, Path]:
    group, _, file = option.partition("=")
    if not group or not file:
        raise ModelError(f"--known takes a group and a file, as in --known line=kinship.csv, not '{option}'.")
    return group, Path(file)


def _refuse(model: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ModelError(f"--{name.replace('_', '-')} does not apply to {model}. See jaxmix fit --help.")
