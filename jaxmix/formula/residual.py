"""What a linear model says of its residuals: a covariance among visits, as in R's mmrm, and a regression for the sd."""

from dataclasses import dataclass, fields

from jaxmix.errors import FormulaError, ModelError, suggestion
from jaxmix.formula.functions import FACTORS
from jaxmix.formula.parser import Expression, Formula, parse_formula
from jaxmix.formula.syntax import Node, parse
from jaxmix.formula.tokens import fail, quote

STRUCTURES = ("us", "cs", "csh", "ar1", "ar1h", "toep", "toeph", "ad", "adh", "sp_exp")

_FORM = "Write it as 'us(visit | subject)', or as 'us(visit | arm / subject)' for a covariance in each arm."


@dataclass(frozen=True)
class ResidualTerm:
    """`kind(visit | arm / subject)`. Only `sp_exp` takes several `visit` columns, as coordinates."""

    text: str
    kind: str
    visit: tuple[Expression, ...]
    subject: tuple[str, ...]
    arm: str | None

    @property
    def columns(self) -> tuple[str, ...]:
        visit = [name for part in self.visit for name in part.variables]
        return (*visit, *self.subject, *([self.arm] if self.arm else []))


@dataclass(frozen=True)
class LinearFormula(Formula):
    """A formula with the `residual` and the `log_sd` that were given beside it."""

    residual: ResidualTerm | None = None
    log_sd: Expression | None = None

    @property
    def group_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(super().group_columns + (self.residual.subject if self.residual else ())))

    @property
    def _predictors(self) -> list[Expression]:
        visit, arm = (self.residual.visit, self.residual.arm) if self.residual else ((), None)
        arms = [Expression(quote(arm), (arm,), frozenset([arm]))] if arm else []
        return [*super()._predictors, *visit, *arms, *([self.log_sd] if self.log_sd else [])]


def parse_linear(formula: str, residual: str | None = None, log_sd: str | None = None) -> Formula:
    parsed = parse_formula(formula)
    if residual is None and log_sd is None:
        return parsed
    own = {field.name: getattr(parsed, field.name) for field in fields(parsed)}
    term = None if residual is None else _parse_residual(residual)
    return LinearFormula(**own, residual=term, log_sd=None if log_sd is None else _parse_log_sd(log_sd, parsed))


def split_residual(formula: str) -> tuple[str, str | None]:
    """Take mmrm's covariance term out of a formula. `cs(0 + visit | subject)` is a random term, and stays."""
    if not isinstance(formula, str) or not (tree := parse(formula)).is_chain("~") or len(tree.parts) != 2:
        return formula, None
    left, right = tree.parts
    is_sum = right.is_chain("+", "-")
    summands = list(zip(["+", *(sign.text for sign in right.signs)], right.parts, strict=True)) if is_sum else []
    summands = summands or [("+", right)]
    found = [part for sign, part in summands if sign == "+" and _is_residual(part)]
    if not found:
        return formula, None
    if len(found) > 1:
        fail(formula, found[1].start, "A model has one residual covariance.")
    rest = " ".join(f"{sign} {part}" for sign, part in summands if part is not found[0])
    return f"{left} ~ {rest.removeprefix('+ ') or 1}", str(found[0])


def _is_residual(node: Node) -> bool:
    has_bar = node.is_call(*STRUCTURES) and bool(node.parts) and node.parts[-1].is_chain("|")
    return has_bar and _is_visit(node.parts[-1].parts[0])


def _is_visit(node: Node) -> bool:
    return node.kind == "column" or node.is_call(*FACTORS)


def _parse_residual(text: str) -> ResidualTerm:
    if not isinstance(text, str):
        raise FormulaError(f"residual is text such as 'ar1(visit | subject)', not a {type(text).__name__}.")
    call = parse(text)
    if call.kind == "call" and call.text not in STRUCTURES:
        fail(text, call.start, f"Unknown residual covariance '{call.text}'. {suggestion(call.text, STRUCTURES)}")
    if not _is_residual(call) or len(call.parts[-1].parts) != 2:
        fail(text, call.start, f"This is no residual covariance. {_FORM}")
    last, group = call.parts[-1].parts
    visits = [*call.parts[:-1], last]
    if len(visits) > 1 and (call.text != "sp_exp" or not all(map(_is_visit, visits))):
        fail(text, visits[0].start, f"Only sp_exp takes several columns before the bar. {_FORM}")
    arm, subject = group.parts if group.is_chain("/") and len(group.parts) == 2 else (None, group)
    subjects = subject.unbracketed().parts if subject.unbracketed().is_chain(":") else (subject,)
    for node in [*subjects, *([arm] if arm else [])]:
        if node.kind != "column":
            fail(text, node.start, f"After the bar come only columns. {_FORM}")
    expressions = tuple(parse_formula(f"~ {node}", response=False).fixed for node in visits)
    term = ResidualTerm(str(call), call.text, expressions, tuple(node.text for node in subjects), arm and arm.text)
    if len(set(term.columns)) < len(term.columns):
        fail(text, call.start, f"The visit, the arm and the subject must be different columns. {_FORM}")
    return term


def _parse_log_sd(text: str, formula: Formula) -> Expression:
    parsed = parse_formula(text, response=False)
    if parsed.random or parsed.offsets:
        raise FormulaError(f"log_sd takes fixed terms alone, as in '~ sex', and '{text}' has others.")
    for name in set(parsed.fixed.variables) & set(formula.response_columns) - set(formula.predictor_columns):
        raise ModelError(f"log_sd cannot depend on the response '{name}'.")
    return parsed.fixed
