import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.mixed.relatedness import gene_flow


def random_pedigree(seed, size=120):
    """Overlapping generations, with unknown parents and selfing."""
    rng = np.random.default_rng(seed)
    parents = np.maximum(np.arange(size) - rng.integers(1, 15, (2, size)), -1)
    return np.where(rng.random((2, size)) < 0.1, -1, parents)


def tabular(parents):
    size = parents.shape[1]
    a = np.zeros((size + 1, size + 1))
    for i, (sire, dam) in enumerate(parents.T):
        a[i, :i] = a[:i, i] = (a[sire, :i] + a[dam, :i]) / 2
        a[i, i] = 1 + a[sire, dam] / 2
    return a[:-1, :-1]


def table(parents, unknown=np.nan):
    sire, dam = np.where(parents < 0, unknown, parents + 1)
    return pd.DataFrame({"id": np.arange(1, len(sire) + 1), "sire": sire, "dam": dam})


@pytest.mark.parametrize("most", [10_000_000, 300, 0])
def test_agrees_with_the_tabular_method_in_any_order(most, monkeypatch):
    monkeypatch.setattr(gene_flow, "_MOST_ANCESTRIES", most + 1)
    parents = random_pedigree(most)
    found = jm.pedigree(table(parents).sample(frac=1, random_state=1))
    order = found.labels.to_numpy() - 1
    expected = tabular(parents)[np.ix_(order, order)]
    assert found.inbreeding.max() > 0.2
    np.testing.assert_allclose(found.inbreeding, np.diagonal(expected) - 1, atol=1e-13)
    np.testing.assert_allclose(found.matrix(), expected, atol=1e-13)
    np.testing.assert_allclose(found.inverse @ expected, np.eye(len(order)), atol=1e-11)
    assert found.logdet == pytest.approx(np.linalg.slogdet(expected)[1])


def test_zero_text_and_missing_lines_give_the_same_matrix():
    parents = random_pedigree(3, 40)
    ids, frame = np.arange(1, 41), table(parents)
    is_needless = frame[["sire", "dam"]].isna().all(axis=1) & np.isin(ids - 1, parents)
    as_text = table(parents, 0).astype(str).replace("0.0", "").replace("0", "")
    for other in (table(parents, 0), as_text, frame[~is_needless], pd.concat([frame, frame[:5]])):
        np.testing.assert_allclose(jm.pedigree(other).matrix(ids), tabular(parents), atol=1e-13)


def test_founders_alone_are_unrelated():
    found = jm.pedigree({"id": ["a", "b"], "sire": [None, None], "dam": [None, None]})
    np.testing.assert_array_equal(found.matrix(), np.eye(2))


@pytest.mark.parametrize(
    ("ids", "sires", "message"),
    [
        ("abcd", ["c", "a", "b", "c"], "loop.*'a' → 'c' → 'b' → 'a'"),
        ("ab", [None, "b"], "own ancestor: 'b' → 'b'"),
        ("abb", [None, "a", None], "gives 'b' other parents"),
        ("ab", [None, "A "], "only by case"),
        (["a", None], [None, "a"], "'id' has no value"),
    ],
)
def test_bad_pedigrees_get_their_cause(ids, sires, message):
    with pytest.raises(jm.DataError, match=message):
        jm.pedigree({"id": list(ids), "sire": sires, "dam": [None] * len(ids)})
