"""Reading the independent clusters of a cluster-robust test."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxmix.data.columns import factor, parents_of
from jaxmix.errors import DataError, ModelError, suggestion
from jaxmix.mixed.base.new_rows import find_grouping
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Ints


def cluster_codes(design: MixedDesign, units: Mapping[str, Ints], cluster: Any) -> Ints:
    """`units` are the factors within whose levels the rows are correlated."""
    frame = design.source.rows.frame
    if not isinstance(cluster, str):
        labels = design.source.rows.align(cluster, "cluster", dtype=object)
        if labels.ndim != 1:
            raise DataError(f"cluster must hold one label for each row, not an array of shape {labels.shape}.")
        codes = factor(pd.Series(labels, index=frame.index, name="cluster")).codes
    elif cluster in frame:
        codes = factor(frame[cluster]).codes
    elif ":" in cluster:
        codes = units[cluster if cluster in units else design.groupings[find_grouping(design, cluster)].name]
    else:
        known = suggestion(cluster, units or frame)
        raise ModelError(f"The model uses no column '{cluster}'. {known} For another column, pass its values.")
    if codes.max() == 0:
        raise DataError("All rows are in one cluster, so there is no variation between clusters to measure.")
    for name, own in units.items():
        if parents_of(own, codes) is None:
            raise ModelError(
                f"Levels of '{name}' reach across the clusters, so those are not independent. "
                "Cluster by a factor in which every grouping factor is nested."
            )
    return codes
