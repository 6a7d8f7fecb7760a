"""The sparse factor of any pattern against dense linear algebra."""

import numpy as np
import pytest
from scipy import sparse

from jaxmix.mixed.elimination.cholesky import ordering, tree
from jaxmix.mixed.elimination.cholesky.layout import Analysis
from jaxmix.mixed.elimination.cholesky.ordering import inseparable_nodes
from jaxmix.mixed.elimination.pattern import Pattern, Term


def ring(rng, rows=1500):
    a = rng.integers(400, size=rows)
    b = (a // 4 + rng.integers(3, size=rows)) % 100
    return [Term(a, 400, 1), Term(b, 100, 3), Term(b // 10, 10, 2)]


def scattered(rng):
    return [Term(rng.integers(count, size=700), count, width) for count, width in [(250, 2), (200, 1)]]


def islands(rng):
    site, a, b = np.indices((100, 3, 2)).reshape(3, -1)
    return [Term(3 * site + a, 300, 1), Term(2 * site + b, 200, 1)]


def tiny(rng):
    return [Term(rng.integers(count, size=40), count, 2) for count in (5, 4)]


def related(rng):
    """Groups that each depend on two earlier ones, and of which some have no rows."""
    child = np.arange(20, 500).repeat(2)
    parents = sparse.coo_array((np.full(len(child), 0.5), (child, rng.integers(child))), (500, 500))
    precision = ((sparse.eye_array(500) - parents).T @ (sparse.eye_array(500) - parents) * 2).tocsr()
    return [Term(rng.integers(100, 500, size=600), 500, 2, precision, 500 * np.log(2))]


@pytest.mark.parametrize("small_fronts", [False, True])
@pytest.mark.parametrize("design", [ring, scattered, islands, tiny, related])
def test_the_determinant_solves_and_inverse_are_those_of_the_dense_matrix(design, small_fronts, monkeypatch):
    if small_fronts:
        monkeypatch.setattr(tree, "FLOPS_PER_FRONT", 0.0)
        monkeypatch.setattr("jaxmix.mixed.elimination.cholesky.factor._VALUES_AT_ONCE", 1 << 13)
    rng = np.random.default_rng(0)
    pattern = Pattern(terms := design(rng), 1e9)
    values = [rng.normal(size=(term.width, len(term.codes))) for term in terms]
    z, weights, prior = pattern.columns(values), rng.uniform(size=len(terms[0].codes)), pattern.precision.toarray()
    dense = (z.T * weights @ z).toarray() + prior
    factor, inverse = pattern.factor(pattern.products(values, weights)), np.linalg.inv(dense)

    assert factor.logdet == pytest.approx(np.linalg.slogdet(dense)[1] - np.linalg.slogdet(prior)[1], rel=1e-12)
    right = rng.normal(size=(len(dense), 2))
    np.testing.assert_allclose(factor.solve(right), inverse @ right, atol=1e-10)
    # Few rows outside the pattern take a solve each, and many take one for each unknown.
    for count in (20, 3000):
        anywhere = sparse.random_array((count, len(dense)), density=3 / len(dense), rng=rng)
        rows = sparse.vstack([z, sparse.eye_array(len(dense)), anywhere], format="csr")
        np.testing.assert_allclose(factor.inverse_forms(rows), (rows * (rows @ inverse)).sum(1), atol=1e-10)
    assert sum(front.panel(factor.cholesky.inverse).size for front in pattern.layout.fronts) == pattern.analysis.values
    assert np.isnan(pattern.factor(pattern.products(values, -100 * weights)).logdet)


def test_a_graph_in_which_all_is_near_is_told_from_a_grid_and_from_one_with_hubs():
    rng, size = np.random.default_rng(0), 10_000
    nodes = np.arange(size).repeat(6)

    def dense_part(others):
        edges = sparse.coo_array((np.ones(len(nodes)), (nodes, others % size)), (size, size))
        return inseparable_nodes((edges + edges.T + sparse.eye_array(size)).tocsr() > 0, 2000)

    assert dense_part(rng.integers(size, size=len(nodes))) > 2000
    assert dense_part(nodes + np.tile([1, 2, 99, 100, 101, 200], size)) == 0
    assert dense_part(rng.integers(300, size=len(nodes))) == 0


def test_near_the_limit_few_nodes_are_ordered_and_the_factor_is_hardly_larger(monkeypatch):
    size, ordered, spilu = 2000, [], ordering.spilu
    monkeypatch.setattr(ordering, "spilu", lambda own, *rest: ordered.append(own.shape[0]) or spilu(own, *rest))
    ends = np.random.default_rng(0).integers(size, size=(2, 12 * size))
    edges = sparse.coo_array((np.ones(12 * size), tuple(ends)), (size, size))
    graph, widths = (edges + edges.T + sparse.eye_array(size)).tocsr() > 0, np.ones(size, np.int32)
    memory = Analysis(graph, widths, 1e12).memory
    assert Analysis(graph, widths, 1.3 * memory).memory == pytest.approx(memory, rel=0.25)
    assert ordered[1] < 0.6 * ordered[0]
