"""Which parameter multiplies each column of X in each marginal logit."""

import numpy as np

from jaxmix.data.categories import Categories
from jaxmix.errors import ModelError, suggestion
from jaxmix.formula.parser import Formula, parse_formula
from jaxmix.formula.terms import parse_terms
from jaxmix.marginalized.design.terms import Regression
from jaxmix.numerics.arrays import Bools, Floats


class MarginalLogits:
    """Logit k is `x @ estimates[owner[k]]`, where the estimates are the coefficients and then any cut-points.

    X has an ordinal model's column of ones. A column that `is_split` has a parameter for each logit: every column of a
    nominal model, and in an ordinal one the cut-points and the `nonproportional` terms.
    """

    def __init__(self, categories: Categories, regression: Regression, nonproportional: Bools) -> None:
        family, levels, names = categories.family, categories.labels, regression.names
        size, width = len(levels) - 1, len(names)
        self.cutpoints = [f"{levels[k]}|{levels[k + 1]}" for k in range(size)] if family == "ordinal" else []
        self.nonproportional = nonproportional & (size > 1)
        self.is_split = self.nonproportional | (family == "nominal")
        if family == "ordinal":
            self.is_split[0] = True
            copies = np.where(self.is_split, size, 1)
            # The column of ones comes first in X, and its parameters last.
            firsts = np.roll(np.cumsum(np.roll(copies, -1)), 1) - copies
            self.owner = firsts + np.arange(size)[:, None] * self.is_split
        else:
            self.owner = np.arange(size * width).reshape(size, width)
        self.count = int(self.owner.max()) + 1
        self.logit, self.column = np.divmod(np.unique(self.owner, return_index=True)[1], width)
        prefixes, coefficients = self.cutpoints or levels, self.count - len(self.cutpoints)
        places = list(zip(self.logit, self.column, strict=True))[:coefficients]
        self.names = [f"{prefixes[k]}:{names[j]}" if self.is_split[j] else names[j] for k, j in places]
        self.terms = [regression.term_of[j] for _, j in places]

    @property
    def is_partial(self) -> bool:
        """Whether the odds are only partly proportional."""
        return bool(self.nonproportional.any())

    def logits(self, estimates: Floats, x: Floats) -> Floats:
        """Without the offset, of shape (rows, logits)."""
        return x @ estimates[self.owner].T

    def gradient(self, slopes: Floats, x: Floats) -> Floats:
        """Carry derivatives in the logits, (rows, functions, logits), to the estimates, (rows, functions, count)."""
        split, gradient = self.is_split, np.empty((len(x), slopes.shape[1], self.count))
        gradient[..., self.owner[0, ~split]] = slopes.sum(axis=-1, keepdims=True) * x[:, None, ~split]
        gradient[..., self.owner[:, split]] = slopes[..., None] * x[:, None, None, split]
        return gradient

    def each_logit(self, x: Floats) -> Floats:
        """The weights on the estimates that give each logit at each row, (logits × rows, count)."""
        return self.gradient(np.eye(len(self.owner))[None], x).swapaxes(0, 1).reshape(-1, self.count)

    def gram(self, grams: Floats) -> Floats:
        """X'X for the coefficients of all the logits, from that of the columns which have coefficients."""
        size = len(self.names)
        logit, column = self.logit[:size], self.column[:size]
        is_shared = ~self.is_split[column]
        together = np.where(is_shared[:, None] & is_shared, len(self.owner), is_shared[:, None] | is_shared)
        column = column - bool(self.cutpoints)
        return grams[..., column[:, None], column] * np.maximum(together, logit[:, None] == logit)


def nonproportional_columns(stated: str | None, family: str, regression: Regression) -> Bools:
    """Mark the columns of the terms that a formula such as `"~ arm"` names."""
    if stated is None:
        return np.zeros(len(regression.names), bool)
    if family != "ordinal":
        raise ModelError(f"nonproportional is for an ordinal response, not for the family '{family}'.")
    if not isinstance(stated, str):
        raise ModelError(f'nonproportional must be a formula such as "~ arm", not {stated!r}.')
    formula = parse_formula(stated, response=False)
    if formula.random or formula.offsets:
        raise ModelError(f"The formula '{stated}' for nonproportional can hold no random term and no offset.")
    known = {frozenset(term.factors): term.name for term in regression.design.terms if term.factors}
    terms = _factors(formula)
    for factors in terms:
        if frozenset(factors) not in known:
            name = ":".join(factors)
            raise ModelError(
                f"The nonproportional term '{name}' must be in the model's formula too. "
                + suggestion(name, list(known.values()))
            )
    return np.isin(regression.term_of, [known[frozenset(factors)] for factors in terms])


def terms_within(stated: str, formula: str) -> str | None:
    """Cut a one-sided formula down to the terms that a model's `formula` has."""
    known = list(map(set, _factors(parse_formula(formula))))
    kept = [":".join(own) for own in _factors(parse_formula(stated, response=False)) if set(own) in known]
    return f"~ {' + '.join(kept)}" if kept else None


def _factors(formula: Formula) -> list[list[str]]:
    return [list(map(str, term)) for term in parse_terms(formula.fixed.text) if term]
