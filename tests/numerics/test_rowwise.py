"""The derivatives that are arranged by hand equal autodiff's and SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxmix.numerics.gamma import polygamma
from jaxmix.numerics.rowwise import rowwise


def rows(data, arguments):
    (y,), mean, scale = data, arguments["mean"], arguments["scale"]
    return {"by_row": jnp.sin(y * mean) / scale, "by_lane": jnp.log(scale), "fixed": y * y}


def test_a_rowwise_function_has_the_hessian_of_the_plain_one(float64):
    y, x = np.arange(6.0).reshape(3, 2), np.linspace(0.5, 2.0, 8)

    def total(evaluate, x):
        found = evaluate((y,), {"mean": x[:6].reshape(3, 2), "scale": x[6:]})
        return (found["by_row"] ** 2 * found["by_lane"] + found["fixed"]).sum()

    ours, plain = (jax.jit(jax.hessian(lambda x, f=f: total(f, x)))(x) for f in (lambda *a: rowwise(rows, *a), rows))
    np.testing.assert_allclose(ours, plain, rtol=1e-12, atol=1e-14)


def test_the_polygamma_functions_keep_their_digits(float64):
    z = np.array([1e-60, 1e-5, 0.3, 1.0, 7.0, 1e4, 1e19])
    for order in range(3):
        np.testing.assert_allclose(polygamma(order, z), special.polygamma(order, z), rtol=1e-12)
