"""Simple slopes, Johnson-Neyman regions and two moderators, against their closed forms."""

import numpy as np
import pytest
from scipy import stats

import jaxmix as jm


def test_moderation_alone_has_the_textbook_slopes_and_boundaries(data, ols):
    data = data.assign(m=data.m - 1.5 * data.x + 0.6 * data.x * (data.w - 3))
    fit = jm.mediate(data, x="x", y="m", moderator="w", w_values=[2, 4])
    coef, vcov, _ = ols(data.m, data.x, data.w, data.x * data.w)
    (b1, b3), ((v1, v13), (_, v3)), t = coef[1::2], vcov[1::2, 1::2], stats.t.ppf(0.975, 156)
    w = np.array([2, 4])
    slope, se = b1 + b3 * w, np.sqrt(v1 + 2 * w * v13 + w**2 * v3)
    expected = np.c_[slope, se, slope - t * se, slope + t * se]
    np.testing.assert_allclose(fit.effects.loc[["direct@2", "direct@4"]], expected)
    np.testing.assert_allclose(fit.simple_slopes().loc["m ~ x", list(fit.effects)], expected)
    assert fit.table().loc["interaction", "p"] == pytest.approx(fit.anova().loc[("m", "x:w"), "p"])
    np.testing.assert_allclose(fit.model.fit_many(fit.response[None]).p[0], fit.table()["p"])
    found = fit.johnson_neyman()
    roots = np.sort(np.roots([b3**2 - t**2 * v3, 2 * (b1 * b3 - t**2 * v13), b1**2 - t**2 * v1]))
    np.testing.assert_allclose(found.boundaries, roots)
    np.testing.assert_allclose(found.table.loc[found.boundaries, "p"], 0.05)
    assert found.regions["effect"].tolist() == ["negative", "not significant", "positive"]
    assert found.regions["share_of_rows"][0] == np.mean(data.w < roots[0]) and "Boundaries" in found.summary()
    assert len(found.plot().axes[0].patches) == 2 and len(fit.plot().axes[0].patches) == 1


@pytest.mark.parametrize("options", [{"method": "sobel"}, {"method": "bootstrap", "interval": "bca"}])
def test_at_a_boundary_the_indirect_effects_interval_ends_at_zero(data, options):
    data, options = data.assign(m=data.m + 0.5 * data.x * (data.w - 4)), {"moderator": "w", **options}
    fit = jm.mediate(data, "x", "m", "y", **options)
    found = fit.johnson_neyman(level=0.9)
    assert found.effect == "indirect" and fit.johnson_neyman("a").effect == "m ~ x"
    again = jm.mediate(data, "x", "m", "y", w_values=[found.boundaries[-1], 8, 9], **options)
    assert again.table(level=0.9).iloc[1]["lower"] == pytest.approx(0, abs=1e-7)


def test_a_moderator_for_each_stage(data, ols):
    fit = jm.mediate(
        data, "x", "m", "y", method="sobel", moderator={"a": "w", "b": "c"}, w_values={"w": [2, 4], "c": [30]}
    )
    a, b = ols(data.m, data.x, data.w, data.x * data.w)[0], ols(data.y, data.x, data.m, data.c, data.m * data.c)[0]
    expected = {
        "indirect@w=4,c=30": (a[1] + 4 * a[3]) * (b[2] + 30 * b[4]),
        "index[w]@c=30": a[3] * (b[2] + 30 * b[4]),
        "index[c]@w=2": (a[1] + 2 * a[3]) * b[4],
        "index[w:c]": a[3] * b[4],
        "direct": b[1],
    }
    assert fit.coef[list(expected)].to_dict() == pytest.approx(expected)
    assert fit.simple_slopes().loc[("y ~ m", "c=30"), "estimate"] == pytest.approx(b[2] + 30 * b[4])
    band = fit.johnson_neyman("indirect@w=4", moderator="c").table["estimate"]
    np.testing.assert_allclose(band, (a[1] + 4 * a[3]) * (b[2] + band.index * b[4]))
    assert "proportion@w=4,c=30" in fit.summary()


def test_two_moderators_of_one_stage_add_up(data):
    model = jm.Mediation(data[["x", "w", "arm"]], "x", "m", "y", moderator=["w", "arm"], w_values={"w": [2]})
    a = {"x": 1, "w": 0, "arm[T.none]": 0, "arm[T.top]": 0, "x:w": 2, "x:arm[T.none]": 3, "x:arm[T.top]": 5}
    found = model.true_values({"coef": {"m": a, "y": {"x": 0, "m": 7}}, "sigma": 1})
    indices = {name: value for name, value in found.items() if name.startswith("index")}
    assert indices == pytest.approx({"index[w]": 14, "index[arm]@arm=none": 21, "index[arm]@arm=top": 35})
    assert found["indirect@w=2,arm=top"] == pytest.approx(70)
