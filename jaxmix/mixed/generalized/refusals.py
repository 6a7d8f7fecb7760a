"""Why one response of a generalized model has no estimates, in words."""

import numpy as np

from jaxmix.data.conditioning import orthonormalize
from jaxmix.data.separation import refuse_separation
from jaxmix.errors import DataError, listed
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.divergence import signed, unmixed_groupings
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.integration.rules import Kind
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.numerics.arrays import Floats
from jaxmix.results.batch import REASONS, Failure


def refuse(design: MixedDesign, outcome: Outcome, response: Floats, failure: int) -> None:
    """Raise the error that explains a failure."""
    family, frame = outcome.family, design.source.rows.frame
    outcome.check(response, frame.index)
    y = outcome.to_y(response)
    if failure == Failure.NO_RESIDUAL:
        value = f"'{outcome.levels[int(y[0])]}'" if outcome.levels else f"{(y if outcome.is_cbind else response)[0]:g}"
        kind = "proportion" if outcome.is_cbind else "value"
        raise DataError(f"The response '{outcome.name}' takes the single {kind} {value}, so there is nothing to fit.")
    outcome.check_variety(response)
    if failure == Failure.ALIASED:
        _refuse_unseen(design, outcome.name, y)
    terms = {column: term.name for term in design.fixed.terms for column in term.columns}
    matrix, rows = signed(family, design.x, y)
    labels = [terms[column] for column in design.basis.kept]
    labels += ["Intercept"] * (matrix.shape[1] - len(labels))
    refuse_separation(matrix, labels, outcome.name, frame.iloc[rows])
    for name in unmixed_groupings(family, design, y):
        outcomes = "two different values" if family.categories else "both outcomes"
        raise DataError(
            f"The data are separated by '{name}': none of its levels has {outcomes} of '{outcome.name}', so "
            "its variance has no finite estimate. Keep one row per level and drop the term."
        )
    raise DataError(f"'{outcome.name}' cannot be fitted, because {REASONS[Failure(failure)]}.")


def refuse_not_finite(outcome: Outcome, ladder: Ladder, has_begun: bool) -> None:
    """Explain a likelihood that could not be computed: at the start or, if the search `has_begun`, at its end."""
    if has_begun and not outcome.family.concave and ladder[-1].kind is Kind.LAPLACE:
        raise DataError(
            f"Laplace's approximation has no maximum for '{outcome.name}': it grows without limit where a group's "
            "conditional mode becomes flat, as zero inflation and heavy tails allow. Quadrature has no such fault: "
            "leave out nagq=1, or simplify the random terms until it applies."
        )
    raise DataError(
        f"The likelihood of '{outcome.name}' could not be computed. Check that the offset is on the "
        f"{outcome.family.link.name} scale, as in log(exposure), and that no predictor has wild outliers."
    )


def _refuse_unseen(design: MixedDesign, response: str, y: Floats) -> None:
    """In a hurdle model, only the rows above zero tell of the mean and the dispersion."""
    for label, part in {"the mean": design, "the dispersion": design.parts.get("dispersion")}.items():
        if part and (lost := np.delete(part.names, orthonormalize(part.x[y != 0]).kept).tolist()):
            raise DataError(
                f"The rows in which '{response}' is above zero cannot estimate {listed(lost)} in {label}, and the "
                "zeros of a hurdle model say nothing of it. Merge the levels that have only zeros, or drop their rows."
            )
