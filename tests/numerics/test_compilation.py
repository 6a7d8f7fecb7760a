import sys

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmix.numerics import compilation


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the mapped regions")
def test_compiled_code_is_dropped_before_the_mapped_regions_run_out(monkeypatch):
    before = compilation.MappedRegions.count()
    monkeypatch.setattr(compilation, "_regions", compilation.MappedRegions(most=before + 20))
    traces = []

    def total(x):
        traces.append(len(x))
        return jnp.sort(x).cumsum()[-1]

    kernel = compilation.compiled(total)
    for size in [*range(2, 40), 2]:
        assert float(kernel(np.ones(size))) == size
    assert traces.count(2) == 2
