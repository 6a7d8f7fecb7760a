"""Each mistake ends in a message that names its cause."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm


def by_g(data, one, other):
    return np.where(data["g"] == 1, one, other)


THREE = np.arange(480) % 3
MISTAKES = [
    (lambda d: pd.concat([d, d[5:6]]), {}, "Subject '1' of 'id' has the time '2' of 't' more than once"),
    (lambda d: d, {"dependence": jm.RandomIntercept("~ g + x")}, "term 'x' varies within subject '0'"),
    (lambda d: d, {"dependence": jm.Transition(log_sd="~ t")}, "term 't' varies within subject"),
    (lambda d: d[::4], {}, "one visit only"),
    (lambda d: d.assign(y=0), {}, "category '1' of 'y' is empty"),
    (lambda d: d.assign(y=THREE), {}, "a binary response has two"),
    (lambda d: d.assign(y=by_g(d, 1, d["y"])), {}, "separated: the term 'g' predicts 'y'"),
    (lambda d: d.assign(y=by_g(d, 2, THREE)), {"family": "ordinal"}, "separated: the term 'g'"),
    (lambda d: d.assign(y=by_g(d, d["y"], THREE)), {"family": "nominal"}, "separated: the term 'g'"),
    (lambda d: d.assign(y=np.array(["a", "b", "c"])[THREE]), {"family": "ordinal"}, "has no order"),
    (lambda d: d.assign(y=pd.Categorical(2 * d["y"], [0, 1, 2], True)), {"family": "ordinal"}, "'1' of 'y' is empty"),
    (lambda d: d, {"family": "nominal", "categories": [0, 1, 2]}, "'2' of 'y' is empty"),
    (lambda d: d.assign(y=THREE), {"family": "ordinal", "categories": [0, 1]}, "is '2' in row 2"),
    (lambda d: d.assign(y=np.arange(480) % 7), {"family": "nominal"}, "limit of 6"),
    (lambda d: d.assign(y=["l", *THREE[1:].astype(str)]), {"family": "nominal"}, "row 0 holds 'l'"),
    (lambda d: d.drop(columns="y"), {}, "no column 'y'"),
    (lambda d: d.assign(t=d["t"].astype(str) + "a"), {"dependence": "ar1"}, "'t' must hold finite numbers"),
    (lambda d: d.assign(t=d["x"]), {"dependence": jm.Cholesky()}, "needs a schedule that the subjects share"),
    (lambda d: d, {"dependence": jm.Cholesky(4)}, "needs at least 5 times"),
    (lambda d: d, {"dependence": jm.Cholesky(schedule=[1, 2, 3])}, "time '4' of 't' is not in the schedule"),
    (lambda d: d, {"dependence": {"kind": "ar1", "logsd": "~ 1"}}, "Did you mean 'log_sd'"),
    (lambda d: d, {"dependence": {"kind": "ar2"}}, "Did you mean 'ar1'"),
    (lambda d: d, {"dependence": {"kind": "cholesky", "order": 0}}, "whole number"),
    (lambda d: d, {"dependence": jm.AR1}, "dependence must be"),
    (lambda d: d, {"dependence": "ar1", "time": None}, "needs `time`"),
    (lambda d: d, {"dependence": "transition", "family": "ordinal"}, "for a binary response"),
    (lambda d: d, {"dependence": "cholesky", "family": "nominal"}, "binary or ordinal"),
    (lambda d: d, {"formula": "y ~ x + (1 | id)"}, "no random term"),
]


@pytest.mark.parametrize(("change", "options", "message"), MISTAKES)
def test_the_cause_is_named(change, options, message, binary):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.mrem(**{"formula": "y ~ g + x", "data": change(binary), "group": "id", "time": "t", **options})


@pytest.mark.parametrize(
    ("dependence", "message"),
    [
        ({"log_sd": {"Intercept": 0.0}}, "lacks 'rho'"),
        ({"log_sd": {"Intercept": 0.0}, "rho": 1.2}, "between −1 and 1"),
        ({"log_sd": {"Intercept": 0.0}, "rho": -0.5}, "negative rho needs 't' to count in ones"),
    ],
)
def test_bad_parameters(dependence, message, design, params):
    model = jm.MREM("y ~ g + x", design.assign(t=design["t"] / 2), "id", "t", dependence=jm.AR1())
    with pytest.raises(jm.ModelError, match=message):
        model.simulate({**params, "dependence": dependence})


def test_an_aliased_column_is_dropped_by_name(binary, binary_fit):
    with pytest.warns(jm.DataWarning, match="Dropped 'twice'"):
        fit = jm.mrem("y ~ g + x + twice", binary.assign(twice=2 * binary["x"]), "id", "t")
    pd.testing.assert_series_equal(fit.coef, binary_fit.coef)
