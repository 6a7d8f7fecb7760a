import numpy as np
import numpyro.distributions as dist
import pytest

import jaxmix as jm

GROUPS = np.arange(160) % 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": "x"}, "'x' is given both as the exposure x and as a mediator"),
        ({"covariates": ["c", "c"]}, "'c' is given twice"),
        ({"moderator": "w", "covariates": "w"}, "both as the moderator and as a covariate"),
        ({"m": "mm"}, "no column 'mm'. Did you mean 'm'"),
        ({"m": []}, "at least one mediator"),
        ({"x": ["x", "w"]}, "x must be the name of one column"),
        ({"method": "boot"}, "Did you mean 'bootstrap'"),
        ({"serial": True}, "two or more mediators"),
        ({"moderates": "b"}, "no moderator"),
        ({"moderator": "w", "moderates": "c"}, "Unknown path"),
        ({"m": ["m", "mb"], "mediator_family": "logit"}, "single mediator"),
        ({"family": "logit"}, "'y' must hold two values"),
        ({"group": "g"}, "single-level models"),
        ({"group": "g", "moderator": "w"}, "not supported with a moderator"),
        ({"group": "g", "x": "arm"}, "more than two levels"),
        ({"group": "arm", "method": "bayes"}, "too few groups"),
        ({"interval": "bca"}, "needs method='bootstrap'"),
        ({"priors": "diffuse"}, "Priors have no part"),
        ({"priors": {"aa": dist.Normal()}}, "unknown key 'aa'"),
        ({"priors": {"a": 3}}, "NumPyro distribution"),
        ({"x_values": (1, 1)}, "two different values"),
        ({"x_values": 1}, "two different values"),
        ({"x": "arm", "x_values": ("none", "tip")}, "Did you mean 'top'"),
        ({"draws": 5}, "draws must be a whole number"),
        ({"draws": 10**9}, "past the limit"),
        ({"chains": 2}, "no use for chains"),
        ({"method": "bootstrap", "warmup": 100}, "no use for warmup"),
        ({"separate": False}, "no group is given"),
        ({"seed": -1}, "seed"),
        ({"moderator": ["w", "c", "m2"]}, "at most two moderators"),
        ({"moderator": {"a": "w"}, "moderates": "b"}, "leave moderates out"),
        ({"moderator": ["w", "c"], "w_values": [1]}, "w_values is a dict"),
        ({"m": None, "moderator": {"b": "w"}}, "needs a mediator"),
        ({"covariates": {"z": ["c"]}}, "no equation"),
        ({"m": ["m", "m2"], "covariates": {"m2": ["c"]}}, "share their covariates"),
        ({"centre": True}, "no moderator or interaction"),
        ({"missing": "impute"}, "Unknown missing"),
        ({"missing": "fiml", "y": "yb", "family": "logit"}, "not supported with a binary or count"),
        ({"missing": "fiml", "group": "g"}, "not supported with missing='fiml'"),
        ({"missing": "fiml", "se": "hc3"}, "Use 'hc0'"),
        ({"se": "hc3", "method": "bayes"}, "no part in a posterior"),
        ({"cluster": "g", "method": "bayes"}, "model the clusters with group="),
        ({"cluster": "g", "group": "g"}, "not both"),
        ({"cluster": "arm"}, "too few groups"),
    ],
)
def test_options_that_make_no_model(data, options, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.mediate(data.assign(g=GROUPS), **{"x": "x", "m": "m", "y": "y", "method": "sobel", **options})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d.assign(x=0.1), {}, "'x' is constant"),
        (lambda d: d.assign(y=7), {}, "'y' is constant"),
        (lambda d: d.assign(c="one"), {"covariates": "c"}, "'c' is constant"),
        (lambda d: d.assign(c=3 - 2 * d.x), {"covariates": "c"}, "'c' is collinear with 'x'"),
        (lambda d: d.assign(m=d.x * 1e7), {}, "'m' is collinear with 'x'"),
        (lambda d: d.assign(y=d.x + d.m), {}, "'y' is collinear with 'x', 'm'"),
        (lambda d: d.assign(m2=d.m + 1), {"m": ["m", "m2"]}, "'m2' is collinear with 'm'"),
        (lambda d: d.head(5), {}, "too few rows: 5"),
        (lambda d: d.assign(m=d.m.head(4)), {}, "156 of 160 rows were dropped"),
        (lambda d: d.assign(y=d.m > 2), {"family": "logit"}, "separated: the term 'm' predicts 'y'"),
        (lambda d: d.assign(y=d.yb | d.x), {"family": "logit"}, "separated: the term 'x'"),
        (lambda d: d.assign(y=d.x), {"family": "logit"}, "separated: the term 'x'"),
        (lambda d: d.assign(y=np.where(d.yb, "yes", "no")), {}, "Give family='logit'"),
        (lambda d: d.assign(c=[*map(str, d.c[:-1]), "4o.5"]), {"covariates": "c"}, "row 159 holds '4o.5'"),
        (lambda d: d.assign(m=[np.inf, *d.m[1:]]), {}, "finite numbers"),
        (lambda d: d.assign(g=GROUPS, x=GROUPS % 2), {"group": "g", "method": "bayes"}, "constant within every group"),
    ],
)
def test_data_that_cannot_be_fitted(data, change, options, message):
    with pytest.raises(jm.DataError, match=message):
        jm.mediate(change(data), **{"x": "x", "m": "m", "y": "y", "method": "sobel", **options})


def test_missing_rows_are_dropped_once_for_all_equations(data):
    holed = data.assign(y=data.y.mask(data.index < 7), w=np.nan)
    before = holed.copy()
    fit = jm.mediate(holed, "x", "m", "y", method="sobel")
    assert fit.equations().equals(jm.mediate(data[7:], "x", "m", "y", method="sobel").equations())
    assert fit.nobs == 153 and "7 of 160 rows were dropped for missing values in 'y'" in fit.summary()
    assert holed.equals(before)


def test_a_planned_model_checks_what_it_is_given(data):
    model = jm.Mediation(data[["x"]], "x", "m", "y")
    with pytest.raises(jm.DataError, match="no column 'm'"):
        model.fit()
    with pytest.raises(jm.DataError, match=r"shape \(datasets, 160, 2\)"):
        model.fit_many(np.zeros((3, 160)))
    with pytest.raises(jm.ModelError, match=r"params\['coef'\]\['y'\] has the unknown key 'z'"):
        model.simulate({"coef": {"m": {"x": 1}, "y": {"z": 1}}, "sigma": 1})


def test_what_a_method_or_model_lacks_is_refused(data):
    fit = jm.mediate(data, "x", ["m", "m2"], "y", method="sobel")
    for ask in [lambda: fit.draws, lambda: fit.diagnostics, fit.to_arviz, fit.sensitivity, lambda: fit.plot("trace")]:
        with pytest.raises(jm.ModelError):
            ask()


@pytest.mark.parametrize("cells", [[f"{i},5" for i in range(159)], ["0", "1"] * 79 + ["l"]])
def test_a_mistyped_covariate_never_becomes_a_factor(data, cells):
    with pytest.raises(jm.DataError, match=r"'c' must hold finite numbers, but row \d+ holds '1?[lO]'.*categorical"):
        jm.mediate(data.assign(c=[*cells, "1O"]), "x", "m", "y", ["c"], "sobel")
