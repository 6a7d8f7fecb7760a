"""The counter-based random numbers: their bits, their distribution, and that splitting changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxmix.numerics import streams

KEY = streams.stream_key(11, 3)


def test_the_bits_are_the_known_answer_of_threefry():
    key, counter = jnp.array([0x13198A2E, 0x03707344], "uint32"), jnp.array([0x243F6A88, 0x85A308D3], "uint32")
    assert [int(word) for word in streams.threefry(key, *counter)] == [0xC4923A9C, 0x483DF7A0]


def test_normals_are_box_and_mullers(float64):
    counters = jnp.arange(5000, dtype="uint32"), jnp.full(5000, 7, "uint32")
    radial, angular = map(np.asarray, streams.threefry(jnp.asarray(KEY), *counters))
    expected = np.sqrt(-2 * np.log((radial | 1) / 2**32)) * np.exp(-2j * np.pi * (angular + 0.5) / 2**32)
    np.testing.assert_allclose(streams.normal(KEY, 7, 10_000, 1)[:, 0], expected.view(float), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("draw", "law"), [(streams.normal, stats.norm), (streams.uniform, stats.uniform)])
def test_draws_are_independent_and_follow_their_law(draw, law):
    values = draw(KEY, 0, 500, 1000)
    assert stats.kstest(values.ravel(), law.cdf).pvalue > 0.01
    others = [np.roll(values, 1, 0), np.roll(values, 1, 1), draw(streams.stream_key(11, 4), 0, 500, 1000)]
    assert max(abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) for other in others) < 4 / np.sqrt(values.size)


def test_a_value_is_the_same_in_every_block_and_inside_a_kernel(float64):
    whole = streams.normal(KEY, 0, 300, 600)
    np.testing.assert_array_equal(streams.normal(KEY, 250, 300, 3), whole[:, 250:253])
    np.testing.assert_array_equal(streams.normal(KEY, 17, 101, 40), whole[:101, 17:57])
    inside = jax.jit(lambda key: streams.normal(key, 64, 300, 8))(KEY)
    np.testing.assert_allclose(inside, whole[:, 64:72], rtol=0, atol=1e-13)
