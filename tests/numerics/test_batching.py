import jax.numpy as jnp
import numpy as np
import pytest

import jaxmix as jm
from jaxmix.numerics.arrays import bucket
from jaxmix.numerics.batching import map_chunks, take_chunk
from jaxmix.numerics.packing import pack


def test_chunks_are_joined_in_order_and_computed_in_double_precision():
    values = 1 + np.arange(103) * 1e-12
    joined = map_chunks(lambda rows: {"twice": jnp.asarray(take_chunk(values, rows, 10)) * 2}, 103, 10)
    np.testing.assert_array_equal(joined["twice"], 2 * values)
    assert jnp.ones(1).dtype == np.float32


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_chunks(lambda rows: np.full(10, 1 / (rows.start - 20)), 100, 10)


def test_buckets_are_few_and_waste_little():
    sizes = np.array([bucket(size) for size in range(8, 5000)])
    assert len(set(sizes)) <= 20 and (sizes >= np.arange(8, 5000)).all() and (sizes < 1.5 * np.arange(8, 5000)).all()


def test_a_packed_tree_keeps_its_lanes():
    tree = (np.arange(24.0).reshape(2, 3, 4), {"flag": np.arange(4) > 1})
    matrices, flags = pack(tree).take([3, 0]).unpack()
    np.testing.assert_array_equal(matrices, tree[0][..., [3, 0]])
    assert flags["flag"].tolist() == [1, 0]


def test_a_cache_folder_that_others_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(jm.JaxmixError, match="Other users can write"):
        jm.enable_cache(tmp_path)
