"""Each family's density, moments and sampler against SciPy's, or against a sum that is written out."""

import pickle

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from jaxmix.distributions.families import FAMILIES, find_family
from jaxmix.numerics.gamma import log_gammas
from jaxmix.numerics.rising import log_rising
from jaxmix.numerics.streams import stream_key
from jaxmix.numerics.variates import Variates

ETA, PHI, TRIALS = np.array([-3.0, -1.0, 0.0, 0.7, 1.5]), 2.5, 7.0
ROUGH = {"xla_backend_optimization_level": 0}
CUTS = np.array([-1.0, 0.2, 1.1])
SHAPES = {"ordinal": CUTS, "ordered_beta": CUTS[:2], "tweedie": [1.4], "student_t": [5.0]}
FORMS = [
    *(find_family(family.name, family.link.name, categories=4) for family in FAMILIES),
    find_family("binomial").precise,
    *(find_family(name, zero="fixed") for name in ("binomial", "nb", "truncated_poisson", "gamma")),
    *(find_family(name, zero="random") for name in ("poisson", "beta")),
]


def label(family):
    return f"{family.name}-{family.link.name}-{family.zero}"


def predictors(family, eta=ETA):
    return {
        "mean": eta,
        **({"dispersion": np.float64(PHI) ** family.dispersion.power} if family.dispersion else {}),
        **({"shape": family.shape.free(np.array(SHAPES[family.name]))} if family.shape else {}),
        **({"zero": np.float64(-0.8)} if family.zero else {}),
    }


def tweedie(y, mu, phi, p, terms=400):
    j, events = np.arange(1, terms)[:, None], mu ** (2 - p) / (phi * (2 - p))
    amounts = stats.gamma.logpdf(np.where(y > 0, y, 1), j * (2 - p) / (p - 1), scale=phi * (p - 1) * mu ** (p - 1))
    return np.where(y > 0, special.logsumexp(stats.poisson.logpmf(j, events) + amounts, axis=0), -events)


def density(family, y, eta):
    """Of the family without its extra zeros, where y counts the successes."""
    mu = family.link.mean(eta)
    cdf = special.ndtr if family.link.name == "probit" else special.expit
    match family.name:
        case "binomial":
            return stats.binom.pmf(y, TRIALS, mu)
        case "beta_binomial":
            return stats.betabinom.pmf(y, TRIALS, mu * PHI, (1 - mu) * PHI)
        case "poisson":
            return stats.poisson.pmf(y, mu)
        case "negative_binomial":
            return stats.nbinom.pmf(y, PHI, PHI / (PHI + mu))
        case "nbinom1":
            return stats.nbinom.pmf(y, mu / PHI, 1 / (1 + PHI))
        case "truncated_poisson" | "truncated_negative_binomial":
            whole = find_family(family.name.removeprefix("truncated_"))
            return (y > 0) * density(whole, y, eta) / (1 - density(whole, 0, eta))
        case "ordinal":
            ends, k = np.array([-np.inf, *CUTS, np.inf]), np.asarray(y, int)
            return cdf(ends[k] - eta) - cdf(ends[k - 1] - eta)
        case "beta":
            return np.where(y > 0, stats.beta.pdf(y, mu * PHI, (1 - mu) * PHI), 0)
        case "ordered_beta":
            zero, one = cdf(CUTS[0] - eta), cdf(eta - CUTS[1])
            inside = (1 - zero - one) * stats.beta.pdf(np.where(y % 1, y, 0.5), mu * PHI, (1 - mu) * PHI)
            return np.select([y == 0, y == 1], [zero, one], inside)
        case "gamma":
            return stats.gamma.pdf(y, PHI, scale=mu / PHI)
        case "lognormal":
            return stats.lognorm.pdf(y, PHI, scale=mu)
        case "tweedie":
            return np.exp(tweedie(y, mu, PHI, 1.4))
        case "student_t":
            return stats.t.pdf(y, 5, mu, PHI)


def with_extra_zeros(family, y, eta):
    extra = special.expit(-0.8) if family.zero else 0.0
    return extra * (y == 0) + (1 - extra) * density(family, y, eta)


def responses(family):
    y = np.array([1.0, 0.0, 3.0, 4.0, 2.0]) if family.discrete else np.array([0.02, 0.0, 1.0, 0.6, 0.97])
    return np.where(np.any([*family.check(y, TRIALS).values()], axis=0), family.filler, y)


@pytest.mark.parametrize("family", FORMS, ids=label)
def test_the_density_is_scipys_and_its_derivatives_stay_finite(family, float64):
    counts, trials = responses(family), np.full(5, TRIALS if family.bounded else 1.0)

    def total(eta):
        return family.total(counts / trials, trials, **predictors(family, eta))

    def slope(function):
        return lambda eta: jax.jvp(function, (eta,), (np.ones(5),))[1]

    both = jax.jit(lambda eta: (total(eta), slope(slope(total))(eta)), compiler_options=ROUGH)
    (value, bend), step = both(ETA), 1e-3
    exact = [np.log(with_extra_zeros(family, counts, ETA + move)) for move in (-step, 0, step)]
    np.testing.assert_allclose(value, exact[1], rtol=1e-9)
    np.testing.assert_allclose(bend, (exact[0] - 2 * exact[1] + exact[2]) / step**2, rtol=1e-4, atol=1e-6)
    for far in (-900.0, -34.0, 34.0, 60.0, 900.0):
        value, bend = both(np.full(5, far))
        assert np.isfinite([value, bend]).all()
        assert not family.concave or (bend < 1e-9).all()
    assert pickle.loads(pickle.dumps(family)) is family


@pytest.mark.parametrize("family", FORMS, ids=label)
def test_the_draws_follow_the_density_and_have_its_moments(family, float64):
    eta, trials = 0.4, TRIALS if family.bounded else 1.0
    stated = predictors(family, np.float64(eta))
    drawn = family.draw(Variates(stream_key(3), 0, 200, 256), trials, **stated).ravel()
    assert not np.any([*family.check(drawn, trials).values()])

    atoms = np.arange(1.0, 5) if family.categories else np.arange(300.0 if family.discrete else 2)
    if not family.discrete:
        atoms = atoms[[family.has_zeros or family.hurdle, family.highest == 1]]
    masses = with_extra_zeros(family, atoms, eta)
    # The rest of the distribution, on a grid that is fine at both ends of its range.
    t = np.linspace(-30, 30, 3001)
    grid = {"beta": special.expit(t), "ordered_beta": special.expit(t), "student_t": np.sinh(t / 2) + 1e-9}
    grid = grid.get(family.name, np.exp(t))
    heights = 0 * t if family.discrete else with_extra_zeros(family, grid, eta) * np.gradient(grid, t)

    def expected(function):
        return masses @ function(atoms) + integrate.trapezoid(heights * function(grid), t)

    mean = expected(lambda y: y / trials)
    assert family.mean(**stated) == pytest.approx(mean, rel=2e-4)
    assert family.variance(trials, **stated) == pytest.approx(expected(lambda y: (y / trials - mean) ** 2), rel=5e-4)
    below = integrate.cumulative_trapezoid(heights, t, initial=0)
    for point in np.quantile(drawn, [0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98], method="lower"):
        share = masses[atoms <= point].sum() + np.interp(point, grid, below)
        assert (drawn <= point).mean() == pytest.approx(share, abs=2e-4 + 4 * np.sqrt(abs(share * (1 - share)) / 51200))


@pytest.mark.parametrize("name", ["beta_binomial", "negative_binomial", "nbinom1", "truncated_negative_binomial"])
def test_without_dispersion_a_family_is_its_limit(name, float64):
    family = find_family(name)
    trials = np.full(5, 400.0 if family.bounded else 1.0)
    y = np.array([1.0, 2.0, 5.0, 400.0, 30.0]) / trials
    total = jax.jit(lambda alpha: family.total(y, trials, ETA, dispersion=alpha), compiler_options=ROUGH)
    limit = jax.jit(find_family(family.dispersion.limit).total, compiler_options=ROUGH)(y, trials, ETA)
    for alpha in (0.0, 1e-18):
        np.testing.assert_allclose(total(alpha), limit, rtol=1e-11, atol=1e-11)


def test_the_gamma_functions_keep_their_digits(float64):
    z = np.array([1e-50, 1e-3, 0.7, 1.0, 6.0, 300.0, 1e12])
    np.testing.assert_allclose(log_gammas(z, z[::-1]), special.gammaln([z, z[::-1]]).sum(0), rtol=1e-13, atol=2e-12)
    steps, k = np.array([0.0, 1e-14, 1e-7, 1e-3, 0.5, 30.0, 1e12]), np.arange(40.0)[:, None]
    ones, factors = np.ones(7), 0.3 + k * steps

    def derivatives(first, step):
        """The value and its first two derivatives in `first`, each with its slopes in both."""
        functions = [lambda first, step: log_rising(first, step, 40.0)]
        for order in range(2):
            functions.append(lambda *at, f=functions[order]: jax.jvp(f, at, (ones, 0 * ones))[1])
        return [(f(first, step), *jax.vjp(f, first, step)[1](ones)) for f in functions]

    exact = [np.log(factors), 1 / factors, -(factors**-2.0), 2 * factors**-3.0]
    for order, (value, in_first, in_step) in enumerate(jax.jit(derivatives, compiler_options=ROUGH)(0.3 * ones, steps)):
        np.testing.assert_allclose([value, in_first], np.sum(exact[order : order + 2], axis=1), rtol=1e-10)
        np.testing.assert_allclose(in_step, (k * exact[order + 1]).sum(0), rtol=1e-7, atol=1e-20)


def test_the_tweedie_series_holds_from_one_event_to_thousands(float64):
    family, y = find_family("tweedie"), np.array([1e-9, 0.01, 0.3, 1.0, 4.0, 9.0, 17.0, 60.0])
    total = jax.jit(lambda phi, shape: family.total(y, 1.0, np.log(y) + 0.1, dispersion=phi, shape=shape))
    for power in (1.02, 1.3, 1.7, 1.98):
        for phi in (0.02, 0.3, 1.0, 3.0, 50.0):
            ours = total(phi, family.shape.free(np.array([power])))
            np.testing.assert_allclose(ours, tweedie(y, y * np.exp(0.1), phi, power, 5000), rtol=1e-10, atol=3e-8)


def test_many_categories_are_looked_up_like_few(float64):
    family, cuts, y = find_family("ordinal", categories=20), np.linspace(-3, 3, 19), np.array([1.0, 7, 20, 19, 2])
    ours = jax.jit(lambda shape: family.total(y[:, None], 1.0, ETA[:, None], shape=shape), compiler_options=ROUGH)
    shares = family.probabilities(mean=ETA, shape=family.shape.free(cuts))
    np.testing.assert_allclose(shares.cumsum(0)[:-1], special.expit(cuts[:, None] - ETA))
    np.testing.assert_allclose(
        np.exp(ours(family.shape.free(cuts)[:, None]))[:, 0], shares[y.astype(int) - 1, range(5)]
    )


@pytest.mark.parametrize("link", dict.fromkeys(family.link for family in FAMILIES), ids=lambda link: link.name)
def test_a_link_has_its_inverse_and_slope(link):
    np.testing.assert_allclose(link.apply(link.mean(ETA)), ETA, atol=1e-9)
    np.testing.assert_allclose(link.slope(ETA), (link.mean(ETA + 1e-7) - link.mean(ETA)) / 1e-7, rtol=1e-5)
