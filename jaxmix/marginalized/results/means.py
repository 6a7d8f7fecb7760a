"""The marginal means of a marginalized model: its logits, and the probability of each category."""

import numpy as np

from jaxmix.inference.means import LOGIT, Cells, Linearized, Means, for_each, logit
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.results.prediction import probabilities_at

NOTES = {
    "ordinal": "The link is the log odds of a category or any lower one, averaged over the cut-points.",
    "partial": "The link is the log odds of being below each cut-point.",
    "nominal": "The link is the log odds of each category against the baseline.",
}


def marginal_means(parameters: Parameters, uncertainty: Uncertainty, cells: Cells, response: str) -> Means:
    """`uncertainty` is that of the coefficients and the cut-points. `response` names the categories."""
    family, labels, estimates = parameters.structure.family, list(parameters.categories.labels), uncertainty.coef
    marginal, x, index, by, copies = parameters.marginal, cells.x, cells.index, cells.by, 1
    if family == "nominal" or marginal.is_partial:
        copies, level = (
            len(labels) - 1,
            (marginal.cutpoints, "cutpoint") if marginal.is_partial else (labels[:-1], response),
        )
        rows, index, by = marginal.each_logit(x), for_each(*level, index), by + 1
    else:
        rows = marginal.gradient(np.full((1, 1, len(labels) - 1), 1 / (len(labels) - 1)), x)[:, 0]
    linear = Linearized(rows @ estimates + np.tile(cells.offset, copies), rows, np.tile(cells.gap, (copies, 1)))
    if family == "binary":
        return Means(uncertainty, index, by, linear, LOGIT)
    p, gradient = probabilities_at(parameters, estimates, x, cells.offset)
    shares = Linearized(p.T.ravel(), gradient.swapaxes(0, 1).reshape(p.size, -1), np.tile(cells.gap, (len(labels), 1)))
    each = Means(uncertainty, for_each(labels, response, cells.index), cells.by + 1, shares.through(logit), LOGIT)
    return Means(uncertainty, index, by, linear, LOGIT, each)
