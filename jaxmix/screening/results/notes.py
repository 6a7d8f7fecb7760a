"""The sentences that say how a screening fit came about, and what to beware of."""

import numpy as np
from scipy import special

from jaxmix.screening.experiment.departures import off_level_notes, why_no_fold_over
from jaxmix.screening.selection.datasets import Chosen
from jaxmix.screening.selection.responses import Response
from jaxmix.screening.selection.selector import Selector
from jaxmix.screening.selection.stage_one import StageOne

_CLEAR = 0.01
_NO_ERROR = "The design has no fake factors or repeated centre runs"


def notes(model: Selector, response: Response, chosen: Chosen, rss: float) -> list[str]:
    """What a reader must know to judge a fit that leaves this `rss` of the scaled response."""
    sentences, exact = [*model.runs.notes, *off_level_notes(model.runs)], rss <= response.floor
    if exact:
        sentences.append("The model fits exactly, so the standard errors and tests reflect only rounding.")
    if model.method == "two_stage":
        first = chosen.stages.first
        if model.split is None or first.main is None:
            sentences.append(_on_working_model(model, first))
        elif not model.split.error_df:
            sentences.append(
                f"{_NO_ERROR}, so each main effect was tested against the smaller ones, and then again in the most "
                "probable model of all terms."
                + " No model stands out from noise, so no factor counts as active."
                * (not first.working.model.any())
            )
        elif first.main.error_ss <= response.floor and not exact:
            sentences.append("The design's error is zero, so every main effect other than zero counts as active.")
        if not exact and _lacks_fit(model, chosen, rss):
            sentences.append(
                f"The chosen terms leave curvature or interaction unexplained (p < {_CLEAR:g}). It may "
                "belong to a factor without a main effect, or take more terms: see heredity and max_terms."
            )
    if not chosen.exhaustive[0]:
        sentences.append(
            f"There were more than {model.options.max_subsets:,} subsets of second-order terms, so the search was "
            "bounded: it exchanged terms from many starts, and a better subset may exist. See max_subsets."
        )
    if model.given is None:
        sentences.append(
            "The terms were chosen on these data, so the p-values are optimistic and the intervals too narrow. "
            "Confirm the findings with new runs."
        )
    return sentences


def _on_working_model(model: Selector, first: StageOne) -> str:
    assert first.working is not None
    terms = model.runs.terms
    working = terms.label(np.flatnonzero(first.working.model) + terms.forced)
    outcome = (
        f"both stages test against a working model, the most probable one for the runs as made: {', '.join(working)}"
        if working
        else "the most probable model was sought for the runs as made. None stands out from noise, so no factor "
        "counts as active, whatever its own p"
    )
    if model.split is not None:
        return f"{_NO_ERROR}, and ranking the main effects would drop some that are clearly active. So {outcome}."
    return f"The runs are not in fold-over pairs: {why_no_fold_over(model.runs)}. So {outcome}."


def _lacks_fit(model: Selector, chosen: Chosen, rss: float) -> bool:
    """Whether stage two ran out of terms long before its F test was satisfied."""
    first, size = chosen.stages.first, chosen.selected[0, model.runs.terms.second].sum()
    if model.split is None or first.main is None:
        # Other terms in the same number may have taken the place of the working model's.
        df, pooled_df = max(first.working.products - size, 1), first.working.pooled_df
        pooled_ss = first.working.pooled_ss
    else:
        df, pooled_df = model.split.even_df - size, model.split.error_df + (~first.main.active).sum()
        pooled_ss = first.main.pooled_ss
    return bool(df and special.fdtrc(df, pooled_df, max(rss / pooled_ss - 1, 0) * pooled_df / df) < _CLEAR)
