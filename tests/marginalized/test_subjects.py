"""Subjects that several columns name, and ids that are used again in another centre."""

import warnings

import numpy as np
import pytest

import jaxmix as jm


@pytest.fixture(scope="module")
def centres(binary):
    """Two centres, each of which numbers its 60 patients from zero."""
    return binary.assign(centre=np.where(binary["id"] < 60, "north", "south"), id=binary["id"] % 60)


def test_several_columns_name_a_subject(centres, binary_fit):
    fit = jm.mrem("y ~ g + x", centres.sample(frac=1, random_state=1), ["centre", "id"], "t")
    assert fit.ngroups == {"centre:id": 120} and fit.loglik == pytest.approx(binary_fit.loglik)
    assert fit.ranef["centre:id"].loc[("south", 3)].item() == pytest.approx(
        binary_fit.ranef["id"].loc[63].item(), abs=1e-4
    )
    assert fit.model.group_loglik(fit.params).index.names == ["centre", "id"]


def test_a_missed_visit_takes_its_own_subjects_covariates(centres, binary):
    def steps(data, group):
        data = data.assign(y=data["y"].mask(data.index % 7 == 1))
        return jm.MREM("y ~ g", data, group, "t", dependence=jm.Cholesky(garp="~ x")).terms.steps["x"]

    np.testing.assert_array_equal(steps(centres, ["centre", "id"]), steps(binary, "id"))


def test_ids_that_repeat_across_centres_are_not_merged_silently(centres):
    with pytest.warns(jm.DataWarning, match=r"120 subjects would be merged into 60.*group=\['centre', 'id'\]"):
        model = jm.MREM("y ~ x", centres, "id")
    assert "merged" in model.notes[0] and model.rebuilt(group=["centre", "id"]).ngroups == {"centre:id": 120}
    with pytest.raises(jm.DataError, match="several centres"):
        jm.MREM("y ~ x", centres, "id", "t")
    person = np.arange(480) // 4
    unnamed = centres.drop(columns="g").rename(columns={"centre": "k"}).assign(age=person % 47, sex=person % 7 < 3)
    with pytest.warns(jm.DataWarning, match="several values of 'k'"):
        jm.MREM("y ~ x", unnamed, "id")
    with pytest.raises(jm.DataError, match="several values of 'site'"):
        jm.gee("y ~ x", unnamed.rename(columns={"k": "site"}), "id")


def test_periods_and_moves_raise_no_alarm(centres):
    crossover = centres.rename(columns={"centre": "period"}).assign(drug=(centres["g"] == 1) ^ (centres.index < 240))
    with warnings.catch_warnings(action="error"):
        assert not jm.MREM("y ~ drug", crossover, "id").notes
        assert not jm.MREM("y ~ x", centres.assign(t=centres["t"] + 4 * (centres.index >= 240)), "id", "t").notes
