"""What a summary says of the random terms: their table, and which of them lie on a boundary."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.mixed.covariance.correlated import Correlated
from jaxmix.mixed.covariance.structures import Covariance
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats

_VALID = "That is a valid estimate"


def random_table(
    design: MixedDesign, varcorr: dict[str, pd.DataFrame], residual: dict[str, Any] | None
) -> pd.DataFrame:
    rows, index = list[dict[str, Any]](), list[str]()
    for grouping in design.groupings:
        cov, first = varcorr[grouping.name].to_numpy(), len(rows)
        for block, span in grouping.covariance.placed:
            rows += _block_rows(block, grouping.effects[span], cov[span, span])
        rows[first]["levels"] = f"{grouping.count}{f' of {grouping.levels} related' * bool(grouping.relatedness)}"
        index += [grouping.name] + [""] * (len(rows) - first - 1)
    table = pd.DataFrame([*rows, *([residual] if residual else [])], index=index + ["Residual"] * bool(residual))
    if "correlations" in table:
        cells = table["correlations"].fillna("")
        table["correlations"] = cells.str.ljust(cells.str.len().max())
    return table


def _block_rows(block: Covariance, effects: tuple[str, ...], cov: Floats) -> Iterator[dict[str, Any]]:
    """A row for each variance, with its correlations with the earlier effects, or the structure's one correlation."""
    sd, own = np.sqrt(np.diagonal(cov)), [i for i, j in block.entries if i == j]
    for i in own:
        cells = [f"{cov[i, j] / (sd[i] * sd[j]):5.2f}" if sd[i] * sd[j] else "    -" for j in range(i)]
        if isinstance(block, Correlated):
            rho = f"{block.parameters(cov[..., None])[1][0]:5.2f}" if np.count_nonzero(sd) > 1 else "    -"
            cells = [] if i else [rho, f"({block.name})"]
        effect = effects[i] if len(own) == block.size else f"{effects[0]} … {effects[-1]}"
        row = {"effect": effect, "levels": "", "variance": cov[i, i], "sd": sd[i]}
        yield {**row, "correlations": " ".join(cells)} if cells else row


def singular_notes(design: MixedDesign, factor: Floats, is_exact: bool = True) -> list[str]:
    """Say which term is on the boundary, and what simpler model the data support."""
    notes, caveat = [], "" if is_exact else ", but for the error of the approximation"
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        for block, own in grouping.covariance.placed:
            root, name, effects = factor[span, span][own, own], grouping.name, grouping.effects[own]
            rank, listing = int(np.count_nonzero(np.abs(root).sum(0))), ", ".join(effects)
            if rank == 0:
                notes.append(
                    f"Singular fit: the variance of {listing} for '{name}' is estimated as zero. {_VALID}, and the "
                    f"model without this random effect gives the same fit{caveat}."
                )
            elif isinstance(block, Correlated):
                notes += _correlated_notes(block, name, effects, root)
            elif rank < block.size:
                notes.append(
                    f"Singular fit: the {block.size} effects of '{name}' ({listing}) vary in only {rank} "
                    f"direction{'s' * (rank > 1)}, as when a correlation is ±1. {_VALID}, but the "
                    f"data may not support the full covariance: try '|| {name}', or drop a random slope."
                )
    return notes


def _correlated_notes(block: Correlated, name: str, effects: tuple[str, ...], root: Floats) -> Iterator[str]:
    if constant := [effect for effect, row in zip(effects, root, strict=True) if not row.any()]:
        yield (
            f"Singular fit: the variance of {', '.join(constant)} for '{name}' is estimated as zero. {_VALID}, but "
            "the data may not support a variance for each effect: try hom=TRUE."
        )
    rho = block.parameters((root @ root.T)[..., None])[1][0]
    if np.isclose(rho, [block.least_correlation, 1.0], rtol=0, atol=1e-9).any():
        yield f"Singular fit: the {block.name} correlation of '{name}' is {rho:.3g}, an end of its range. {_VALID}."
