"""What a generalized model says beside its mean: regressions for the probability of a zero and for the dispersion."""

from dataclasses import dataclass, fields

from jaxmix.errors import FormulaError, ModelError
from jaxmix.formula.parser import Expression, Formula, parse_formula
from jaxmix.formula.terms import parse_terms


@dataclass(frozen=True)
class GeneralizedFormula(Formula):
    """A formula with its further `parts` by name. With `has_cutpoints`, those take the place of its intercept."""

    parts: tuple[tuple[str, Formula], ...] = ()
    has_cutpoints: bool = False

    @property
    def group_columns(self) -> tuple[str, ...]:
        theirs = [name for _, part in self.parts for name in part.group_columns]
        return tuple(dict.fromkeys([*super().group_columns, *theirs]))

    @property
    def _predictors(self) -> list[Expression]:
        return [*super()._predictors, *(own for _, part in self.parts for own in part._predictors)]


def parts_of(formula: Formula) -> dict[str, Formula]:
    return dict(formula.parts) if isinstance(formula, GeneralizedFormula) else {}


def is_constant(part: Formula) -> bool:
    """Whether a formula is `~ 1`."""
    return list(parse_terms(part.fixed.text)) == [()] and not part.random and not part.offsets


def parse_generalized(formula: str, zero: str | None, dispersion: str | None, has_cutpoints: bool) -> Formula:
    """As in glmmTMB, `zero="~ 0"` and `dispersion="~ 1"` are the defaults."""
    parsed, parts = parse_formula(formula), {}
    if zero is not None and parse_terms((part := _parse_part("zero", zero, parsed)).fixed.text):
        parts["zero"] = part
    elif zero is not None and (part.random or part.offsets):
        raise FormulaError(f"zero='{zero}' needs an intercept or another fixed term.")
    if dispersion is not None and not is_constant(part := _parse_part("dispersion", dispersion, parsed)):
        if part.random or not parse_terms(part.fixed.text):
            raise FormulaError(
                f"dispersion takes fixed terms alone, and at least one, as in '~ arm': not '{dispersion}'."
            )
        parts["dispersion"] = part
    if has_cutpoints and () not in parse_terms(parsed.fixed.text):
        raise FormulaError(
            "The cutpoints of an ordinal model take the place of the intercept, so it cannot be removed. "
            "Leave out the '0 +' or '- 1'."
        )
    if not parts and not has_cutpoints:
        return parsed
    own = {field.name: getattr(parsed, field.name) for field in fields(parsed)}
    return GeneralizedFormula(**own, parts=tuple(parts.items()), has_cutpoints=has_cutpoints)


def _parse_part(name: str, text: str, formula: Formula) -> Formula:
    if not isinstance(text, str):
        raise FormulaError(f"{name} is a formula such as '~ 1' or '~ arm', not {text!r}.")
    part = parse_formula(text, response=False)
    used = {*part.predictor_columns, *part.group_columns}
    for column in used & set(formula.response[0].variables) - set(formula.predictor_columns):
        raise ModelError(f"{name} cannot depend on the response '{column}'.")
    return part
