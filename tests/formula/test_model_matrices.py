import itertools
import pickle
import random

import formulaic
import numpy as np
import pandas as pd
import pytest

from jaxmix.data.frames import complete_rows
from jaxmix.errors import DataError, DataWarning, FormulaError, SizeLimitError
from jaxmix.formula.design import build_design, evaluate
from jaxmix.formula.parser import parse_formula


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    cells = pd.DataFrame(list(itertools.product("pqr", "uv", "lmn", [1, 2, 10])), columns=["a", "b", "c", "k"])
    cells = cells.astype(dict.fromkeys("abc", object))
    return cells.assign(x=rng.uniform(1, 5, 54), z=rng.normal(size=54), flag=rng.random(54) < 0.5)


def build(right, data):
    expression = parse_formula(f"~ {right}", response=False).fixed
    return build_design(expression, complete_rows(data, expression.variables).frame)


def check_against_formulaic(right, data):
    design, matrix = build(right, data)
    expected = formulaic.model_matrix(right, data, context={})
    assert design.names == tuple(expected.columns), right
    np.testing.assert_allclose(matrix, expected.to_numpy(float), atol=1e-10)
    assert [list(term.columns) for term in design.terms] == list(expected.model_spec.term_indices.values())


@pytest.mark.parametrize(
    "right",
    [
        "a * b * x",
        "0 + a + b",
        "a:b",
        "a / b / x",
        "C(k) * x + flag",
        "np.log(x) + I(x ** 2) + {x * z} + center(x):scale(z)",
        "poly(x, 3) * a",
        "bs(x, df=5)",
        "cr(x, df=4, constraints='center') + cc(z, df=3)",
        "C(a, Treatment('q')) * C(k, contr.treatment(base=10))",
        "C(a, levels=['r', 'p', 'q'])",
        "C(a, Sum) * C(c, contr.helmert)",
        "C(a, contr.diff) + C(c, contr.poly) + C(k, contr.SAS)",
    ],
)
def test_names_and_columns_are_formulaics(right, data):
    check_against_formulaic(right, data)


def test_any_set_of_terms_is_coded_as_formulaic_codes_it(data):
    rng = random.Random(0)
    for _ in range(60):
        terms = {frozenset(term): ":".join(term) for term in (rng.sample("abcxz", rng.randint(1, 3)) for _ in range(4))}
        check_against_formulaic(" + ".join([rng.choice("01"), *terms.values()]), data)


@pytest.mark.parametrize(
    ("code", "truth"),
    [
        ("k^2", lambda d: d.k**2),
        ("-k^2", lambda d: -(d.k**2)),
        ("k^-1 * 2", lambda d: 2 / d.k),
        ("2^k^0.5", lambda d: 2 ** np.sqrt(d.k)),
        ("-k %% 3", lambda d: (-d.k) % 3),
        ("x - z - 1", lambda d: d.x - d.z - 1),
        ("x > 2 & z < 0 | k == 1", lambda d: ((d.x > 2) & (d.z < 0)) | (d.k == 1)),
        ("!k == 1 & flag", lambda d: (d.k != 1) & d.flag),
        ("flag + flag", lambda d: 2 * d.flag),
        ("a == 'q'", lambda d: d.a == "q"),
        ("a %in% c('p', 'r') & k %in% c(1, 10)", lambda d: (d.a != "q") & (d.k != 2)),
        ("ifelse(a != 'p', x, -1)", lambda d: d.x.where(d.a != "p", -1)),
        ("log(x, 2) + pmax(z, 0)", lambda d: np.log2(d.x) + d.z.clip(lower=0)),
        ("(x - mean(x)) / sd(x)", lambda d: (d.x - d.x.mean()) / d.x.std()),
        ("scale(x, center=F)", lambda d: d.x / np.sqrt((d.x**2).sum() / 53)),
    ],
)
def test_arithmetic_is_rs(code, truth, data):
    np.testing.assert_allclose(build(f"I({code})", data)[1][:, 1], truth(data))
    np.testing.assert_allclose(evaluate(parse_formula(f"({code}) ~ 1").response[0], data), truth(data))


def test_a_logical_column_is_a_factor_as_in_r(data):
    design, matrix = build("0 + flag", data)
    assert design.names == ("flag[False]", "flag[True]")
    np.testing.assert_array_equal(matrix, np.c_[~data.flag, data.flag])
    design, matrix = build("flag", data)
    np.testing.assert_array_equal(design.matrix(data.assign(flag=data.flag * 1.0)), matrix)


def test_relevel_and_levels_set_the_reference(data):
    assert [name[-5:] for name in build("relevel(factor(a), ref='q')", data)[0].names[1:]] == ["[T.p]", "[T.r]"]
    _, matrix = build("factor(k, levels=c(10, 1, 2))", data)
    np.testing.assert_array_equal(matrix[:, 1:], np.c_[data.k == 1, data.k == 2])


def test_an_integer_serves_as_factor_and_number_at_once(data):
    design, _ = build("C(k) + k:x", data)
    assert design.names == ("Intercept", "C(k)[T.2]", "C(k)[T.10]", "k:x")
    assert design.matrix(pd.DataFrame({"k": [10.0], "x": [2]})).tolist() == [[1, 0, 1, 20]]
    with pytest.raises(DataError, match="'k' has the level '3', which the model has not seen"):
        design.matrix(data.assign(k=3))


@pytest.mark.parametrize(
    "right", ["a * x", "scale(x) + I(z - mean(z))", "poly(x, 2):b", "ns(x, 3)", "C(k > 1) + bs(z)"]
)
def test_new_rows_get_the_columns_of_the_fitted_ones(right, data):
    design, matrix = build(right, data)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(design)).matrix(data.iloc[[40]]), matrix[[40]], atol=1e-12)


NEW = pd.DataFrame({"x": [-2.0, 3.5, 14.0]})
FITTED = pd.DataFrame({"x": [0.0, 1, 2, 4, 5, 7, 8, 10]})


def test_natural_splines_and_polynomials_are_rs_inside_and_outside_the_range():
    # From R: predict(splines::ns(x, 3), new) and predict(poly(x, 2), new).
    ns = [[0.170833, -0.5124991, 0.3416661], [0.060764, 0.5492215, -0.3641911], [-1.3116883, 0.6623377, 1.6493506]]
    poly = [[-0.7067295, 1.3755432], [-0.1200107, -0.3497541], [1.0000889, 2.7590012]]
    np.testing.assert_allclose(build("0 + ns(x, 3) + poly(x, 2)", FITTED)[0].matrix(NEW), np.c_[ns, poly], atol=1e-6)


def test_b_splines_warn_beyond_their_range_as_in_r():
    expected = [
        [-2.337668, 0.3417284, -0.0177778, 0],
        [0.4793656, 0.4143827, 0.0952778, 0],
        [-0.1163636, 1.3170248, -5.3539294, 5.1532682],
    ]
    with pytest.warns(DataWarning, match="beyond its range, 0 to 10"):
        np.testing.assert_allclose(build("0 + bs(x, df=4)", FITTED)[0].matrix(NEW), expected, atol=1e-6)


def test_polynomials_do_not_depend_on_units(data):
    np.testing.assert_allclose(build("poly(x * 1e6 + 1.7e9, 4)", data)[1], build("poly(x, 4)", data)[1], atol=1e-9)


@pytest.mark.parametrize(
    ("right", "error", "message"),
    [
        ("log(z)", DataError, r"'log\(z\)' is nan in row \d"),
        ("log(a)", DataError, "Column 'a' must hold finite numbers, but row 0 holds 'p'"),
        ("I(a == 'P')", FormulaError, "no level 'P' among 'p', 'q', 'r'"),
        ("C(a, Treatment('s'))", FormulaError, "no level 's'"),
        ("C(a, levels=['p', 'q'])", FormulaError, "each of 'p', 'q', 'r'"),
        ("as.numeric(factor(k))", FormulaError, "values or for their ranks"),
        ("poly(k, 3)", FormulaError, "number of distinct values, 3"),
        ("poly(x, z)", FormulaError, "not columns"),
        ("ns(x, knots=c(2, 9))", FormulaError, "strictly between"),
        ("C(x > 0)", DataError, "single level"),
        ("C(x):C(z):C(k)", SizeLimitError, "random term"),
        ("Intercep", DataError, "no column 'Intercep'"),
    ],
)
def test_what_cannot_be_computed_is_named(right, error, message, data):
    with pytest.raises(error, match=message):
        build(right, data)


def test_two_terms_cannot_share_a_name(data):
    with pytest.raises(DataError, match="both be named 'Intercept'"):
        build("Intercept", data.assign(Intercept=data.x))
