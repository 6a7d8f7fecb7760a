import numpy as np

from jaxmix.data.conditioning import orthonormalize


def test_a_wide_basis_is_orthonormal_and_drops_just_the_aliased_columns():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(300, 200))
    matrix[:, 70] = matrix[:, 3] - matrix[:, 66]
    matrix[:, 128] = matrix[:, :100].sum(1)
    matrix[:, 140] = matrix[:, 139] + matrix[:, 5] + 1e-6 * rng.normal(size=300)
    q, r, kept = orthonormalize(matrix)
    assert sorted(set(range(200)) - set(kept.tolist())) == [70, 128]
    np.testing.assert_allclose(q.T @ q, np.eye(198), atol=1e-14)
    np.testing.assert_allclose(q @ r, matrix[:, kept], atol=1e-13)
    assert np.array_equal(r, np.triu(r)) and np.diagonal(r).min() > 0
