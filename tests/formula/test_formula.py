import pickle
import random
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

from jaxmix.data.frames import complete_rows
from jaxmix.errors import DataWarning, FormulaError, JaxmixError
from jaxmix.formula.design import build_design, evaluate
from jaxmix.formula.parser import parse_formula
from jaxmix.formula.terms import parse_terms


def terms(right):
    return [":".join(map(str, term)) or "1" for term in parse_terms(parse_formula(f"y ~ {right}").fixed.text)]


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("a * b", "1 a b a:b"),
        ("a:b + b:a + c", "1 c a:b"),
        ("(a + b + c)^2", "1 a b c a:b a:c b:c"),
        ("(a + b)^999999999", "1 a b a:b"),
        ("a / b / c", "1 a a:b a:b:c"),
        ("(a + b) / c", "1 a b a:b:c"),
        ("a + b %in% a", "1 a b:a"),
        ("c %in% (a + b)", "1 c:a:b"),
        ("a * b - a:b", "1 a b"),
        ("a - 1", "a"),
        ("-1 + a", "a"),
        ("0 + a", "a"),
        ("a + -1", "a"),
        ("0 + a + 1", "1 a"),
        ("a - 1 - 0", "1 a"),
        ("(a - 1):b", "a:b"),
        ("-a + b", "1 b"),
        ("(1 | g) - 1 + a", "a"),
        ("(1 | g)", "1"),
    ],
)
def test_terms_are_those_of_r(right, expected):
    assert terms(right) == expected.split()


def test_parts_of_a_formula():
    parsed = parse_formula("log(`my y`) ~ x + C(id) + offset(log(n)) + (0 + x || a/b) + (1 | factor(학교):c)")
    assert [str(part) for part in (*parsed.response, parsed.fixed, *parsed.offsets)] == [
        "log(`my y`)",
        "x + C(id)",
        "log(n)",
    ]
    assert [(str(term.effects), term.group, term.structure) for term in parsed.random] == [
        ("0 + x", ("a",), "diag"),
        ("0 + x", ("a", "b"), "diag"),
        ("1", ("학교", "c"), "us"),
    ]
    assert parsed.predictor_columns == ("x", "id", "n")
    assert parsed.label_columns == ("a", "b", "학교", "c", "id")
    assert pickle.loads(pickle.dumps(parsed)) == parsed


def test_code_is_the_same_whatever_the_columns_are_called():
    one, other, third = (parse_formula(f"{left} ~ 1").response[0].code for left in ("log(y)", "log( `a b` )", "y"))
    assert one == other != third


def test_cbind_and_one_sided_formulas():
    assert [str(part) for part in parse_formula("cbind(k, n - k) ~ 1").response] == ["k", "n - k"]
    assert parse_formula("~ x", response=False).fixed == parse_formula("x", response=False).fixed
    assert parse_formula("y ~ C(g, Sum) + C(Sum)").predictor_columns == ("g", "Sum")


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("y ~ x + »(1 | g", "never closed"),
        ("y ~ x»)", "closes nothing"),
        ("y ~ x +»", "term is missing"),
        ("y ~»", "Nothing follows"),
        ("y ~ my »x", "backticks"),
        ("y »= x", "'~'"),
        ("y »～ x", "full-width '～'"),
        ("»x + z", "needs a response"),
        ("y ~ x »~ z", "one '~'"),
        ("y ~ x + 1 »| g", "own brackets"),
        ("y ~ x * (1 »| g)", "own brackets"),
        ("y ~ (1 | a »+ b)", "only columns"),
        ("y ~ (»0 | g)", "no effects"),
        ("y ~ x »- (1 | g)", "subtracted"),
        ("y ~ »2 * x", r"I\(\)"),
        ("y ~ x + x»^2", r"I\(x \*\* 2\)"),
        ("y ~ x »> 2", "inside a function"),
        ("y ~ x:»offset(z)", "term of its own"),
        ("y ~ offset(»scale(z))", "new data"),
        ("y ~ x + »y", "also be a predictor"),
        ("y ~ ».", "Name the columns"),
        ("y ~ »lgo(x)", "Did you mean 'log'"),
        ("y ~ »sqrt(x, z)", "takes 'x'"),
        ("y ~ »np.exp(x, out=z)", "takes 'x'"),
        ("y ~ I(0 < x »< 1)", "'&'"),
        ("y ~ »__import__('os')", "cannot call"),
        ("y ~ I(»x.__class__.mro())", "cannot call"),
        ("y ~ I(x»[0])", "cannot stand here"),
        ("y ~ d»$x", "cannot hold"),
    ],
)
def test_errors_point_to_the_place(marked, cause):
    with pytest.raises(FormulaError, match=cause) as caught:
        parse_formula(marked.replace("»", ""))
    assert str(caught.value).splitlines()[-1] == " " * (4 + marked.index("»")) + "^"


def test_wide_letters_take_two_cells_before_the_caret():
    with pytest.raises(FormulaError) as caught:
        parse_formula("점수 ~ 時間 + )")
    assert str(caught.value).splitlines()[-1] == " " * (4 + 14) + "^"


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=40), "x": rng.uniform(1, 5, 40), "k": np.arange(40) % 4, "g": list("abcde") * 8}
    return complete_rows({**data, "b": np.arange(40) % 3 == 0}, [*data, "b"]).frame


def compute(text, frame):
    parsed = parse_formula(text)
    for expression in (*parsed.response, *parsed.offsets):
        assert np.isfinite(evaluate(expression, frame)).all()
    for expression in (parsed.fixed, *(term.effects for term in parsed.random)):
        design, matrix = build_design(expression, frame)
        assert matrix.shape == (len(frame), len(design.names))
        np.testing.assert_allclose(design.matrix(frame.iloc[:3]), matrix[:3], atol=1e-9)


LETTERS = "+".join("abcdefghijklmnopqrstuvwxyz")


@pytest.mark.parametrize(
    "right",
    [
        "I(9^9^9)",
        "I(x * 9^9^9^9)",
        "I('a' * 99999999999)",
        "I([1] * 99999999999)",
        "bs(x, df=1e9)",
        "bs(x, degree=1e9)",
        "cr(x, df=1e9)",
        "poly(x, 1e9, raw=TRUE)",
        "ns(x, 1e999)",
        "bs(x, 200):bs(y, 200)",
        f"({LETTERS})^26",
        LETTERS.replace("+", "*"),
        ":".join(f"I(x > {n / 20})" for n in range(60)),
        "(" * 5000 + "x" + ")" * 5000,
        "I(" + "(" * 58 + "x" + "^2 %% x * x + x < x & x | x)" * 59,
        "-" * 5000 + "x",
        "I(" + "x^" * 5000 + "2)",
        "x+" * 100_000 + "x",
        "1" * 50_000 + "x",
    ],
    ids=lambda right: right[:24],
)
def test_huge_requests_are_refused(right, frame):
    with pytest.raises(JaxmixError):
        compute(f"y ~ {right}", frame)


def test_a_long_sum_is_no_deep_tree():
    assert len(terms(" + ".join(f"x{n}" for n in range(3000)))) == 3001


CALLED = "I C factor relevel log round ifelse poly bs ns cc scale mean c offset Treatment"


def random_expression(rng, depth):
    leaves = ["x", "k", "g", "b", "x", "k", "0", "1", "2", "3", "2.5", "'a'", "TRUE", "Sum", "`x`", "1e400", "[2, 3]"]
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(leaves)
    first, second = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    sign = rng.choice(["+", "+", "-", "*", "/", ":", "^", "|", "||", "&", "==", "<", "%in%", "%%"])
    name = rng.choice(CALLED.split())
    option = rng.choice(["df", "knots", "levels", "degree", "ref", "x", "center", "Boundary.knots"])
    forms = [f"{first} {sign} {second}", f"({first} {sign} {second})", f"{name}({first})", f"{name}({first}, {second})"]
    return rng.choice([*forms, *forms, f"{name}({first}, {option}={second})", f"-{first}", f"!{first}", f"{{{first}}}"])


@pytest.mark.parametrize("seed", range(4))
def test_any_string_gives_a_model_or_our_own_error(seed, frame):
    rng = random.Random(seed)
    accepted = 0
    for _ in range(1500):
        text = f"y ~ {random_expression(rng, 3)}"
        for _ in range(rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *"~()[]{}|,=`'\"\\\n\0 .:%-_한\u0301²"]) + text[at + rng.randrange(2) :]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DataWarning)
                compute(text, frame)
            accepted += 1
        except JaxmixError:
            continue
        fixed = parse_formula(text).fixed
        assert parse_formula(f"~ {fixed}", response=False).fixed == fixed
    assert accepted > 100


def test_a_name_in_backticks_is_only_ever_a_name():
    name = "__import__('os').getcwd()"
    design, matrix = build_design(parse_formula(f"y ~ I(`{name}` + 1)").fixed, pd.DataFrame({name: [1.0, 2.0]}))
    assert design.names == ("Intercept", f"I(`{name}` + 1)")
    assert matrix[:, 1].tolist() == [2, 3]


def test_ordinary_formulas_import_no_heavy_package():
    script = """if True:
        import sys
        from jaxmix.formula.design import build_design
        from jaxmix.formula.parser import parse_formula
        from jaxmix.data.frames import complete_rows
        rows = complete_rows({"x": [1.0, 2.0], "g": ["a", "b"]}, ["x", "g"])
        build_design(parse_formula("y ~ log(x) * g").fixed, rows.frame)
        print([name for name in ("formulaic", "scipy", "jax", "narwhals") if name in sys.modules])
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
