"""Each plot draws the numbers that the fit gives by another route, in its own figure or on the user's axes."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from scipy import stats

import jaxmix as jm
from jaxmix.results.forest_plot import plot_coefficients
from jaxmix.results.reported import Block


def dots(axes):
    return [np.asarray(own.get_offsets()) for own in axes.collections if isinstance(own, PathCollection)]


def band(axes, x):
    corners = axes.collections[0].get_paths()[0].vertices
    ends = [corners[corners[:, 0] == own, 1] for own in x]
    return np.array([[own.min(), own.max()] for own in ends])


def ticks(axes, name="y"):
    return [label.get_text() for label in getattr(axes, f"get_{name}ticklabels")()]


def test_a_linear_effect_is_the_prediction_at_the_mean_of_the_others(linear, visits):
    axes = linear.plot("effect", x="time", by="arm", level=0.9).axes[0]
    x, y = axes.lines[0].get_data()
    new = pd.DataFrame({"time": x, "arm": "drug", "age": visits["age"].mean()})
    expected = linear.predict(new, random=False, interval="confidence", level=0.9)
    np.testing.assert_allclose(y, expected["estimate"])
    np.testing.assert_allclose(band(axes, x), expected[["lower", "upper"]], rtol=1e-6)
    np.testing.assert_allclose(dots(axes)[1], visits.query("arm == 'placebo'")[["time", "y"]])


def test_at_chooses_the_curves_and_the_rows(linear, visits):
    axes = linear.plot("effect", x="time", by="age", at={"age": [40, 60], "arm": "placebo"}).axes[0]
    assert [len(own) for own in dots(axes)] == [
        len(visits.query(f"arm == 'placebo' and age {side} 50")) for side in "<>"
    ]
    assert dots(linear.plot("effect", x="arm", data=False).axes[0]) == []


def test_a_transformed_response_goes_back_with_its_data(visits):
    fit = jm.lmer("log(exposure) ~ time * arm + age + (1 | site)", visits)
    for scale, label, values in [("link", "log(exposure)", np.log), ("response", "exposure", np.positive)]:
        axes = fit.plot("effect", x="age", scale=scale).axes[0]
        assert axes.get_ylabel() == label
        np.testing.assert_allclose(dots(axes)[0][:, 1], values(visits["exposure"]))


def test_dates_and_numbered_labels_stand_in_their_order(visits):
    day = pd.Timestamp("2024-03-01", tz="Asia/Seoul") + pd.to_timedelta(visits["age"], "D")
    data = visits.assign(day=day, week=[f"Week {4 * own:.0f}" for own in visits["time"]])
    fit = jm.lmer("y ~ week + day + (1 | site)", data)
    axes = fit.plot("effect", x="week").axes[0]
    assert ticks(axes, "x") == [f"Week {own}" for own in range(0, 24, 4)]
    np.testing.assert_allclose(dots(axes)[0][:, 0], visits["time"], atol=0.06)
    means = fit.emmeans("week")["estimate"][ticks(axes, "x")]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), means)
    assert len(dots(fit.plot("effect", x="day").axes[0])[0]) == len(data)
    assert sum(map(len, dots(fit.plot("effect", x="week", by="day").axes[0]))) == len(data)


def test_a_binary_response_is_shown_as_proportions(logistic, visits):
    axes = logistic.plot("effect", x="time", by="arm").axes[0]
    x, p = axes.lines[1].get_data()
    np.testing.assert_allclose(p, logistic.predict(pd.DataFrame({"time": x, "arm": "placebo"})))
    np.testing.assert_allclose(dots(axes)[1][:, 1], visits.query("arm == 'placebo'").groupby("time")["event"].mean())


def test_counts_are_scaled_to_the_offset_of_the_curve(visits):
    fit = jm.glmer("count ~ time + arm + offset(log(exposure))", visits, family="poisson")
    axes = fit.plot("effect", x="time", offset=0.0).axes[0]
    np.testing.assert_allclose(dots(axes)[0][:, 1], visits["count"] / visits["exposure"])


def test_each_category_has_a_curve_and_each_group_a_panel(ordinal, visits):
    plot = ordinal.plot("effect", x="time", by="arm")
    assert [axes.get_title() for axes in plot.axes] == ["arm = drug", "arm = placebo"]
    np.testing.assert_allclose(sum(line.get_ydata() for line in plot.axes[1].lines), 1)
    placebo = visits.query("arm == 'placebo'")
    np.testing.assert_allclose(dots(plot.axes[1])[2][:, 1], (placebo["grade"] == 2).groupby(placebo["time"]).mean())


def test_a_mediation_equation_has_the_band_of_least_squares(mediation, visits):
    axes = mediation.plot("effect", y="m", by="arm").axes[0]
    x, y = axes.lines[0].get_data()
    placebo = (visits["arm"] == "placebo").to_numpy(float)
    X = np.column_stack([placebo**0, visits["time"], visits["age"], placebo, placebo * visits["time"]])
    coef, rss = np.linalg.lstsq(X, visits["m"])[:2]
    new, df = np.column_stack([x**0, x, 0 * x + visits["age"].mean(), 0 * x, 0 * x]), len(X) - 5
    reach = stats.t.ppf(0.975, df) * np.sqrt(rss / df * (new @ np.linalg.inv(X.T @ X) * new).sum(1))
    np.testing.assert_allclose(y, new @ coef)
    np.testing.assert_allclose(band(axes, x)[:, 1], new @ coef + reach)
    assert "leaves out the effect through 'm'" in " ".join(mediation.plot("effect").get_supxlabel().split())


def test_a_screening_effect_is_averaged_over_two_level_factors(screening):
    x, y = screening.plot("effect", x="speed").axes[0].lines[0].get_data()
    each = [screening.predict({"speed": x, "heat": 0 * x + 160, "catalyst": [own] * len(x)}) for own in ("old", "new")]
    np.testing.assert_allclose(y, np.mean(each, axis=0))


def test_the_coefficient_plot_leaves_out_the_intercept_and_gives_ratios(linear, logistic):
    assert ticks(linear.plot().axes[0]) == list(linear.coef.index[1:])
    assert ticks(linear.plot(intercept=True).axes[0]) == list(linear.coef.index)
    axes = logistic.plot(ratios=True).axes[0]
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "Odds ratio with 95% interval")
    np.testing.assert_allclose(axes.lines[1].get_xdata(), np.exp(logistic.coef.iloc[1:]))


def test_the_axis_names_only_the_ratios_that_are_drawn():
    table = pd.DataFrame({"estimate": 0.0, "se": 1.0, "lower": -2.0, "upper": 2.0}, ["Intercept", "x"])
    blocks = [Block("Coefficients", table, "rate ratio"), Block("Zeros", table[:1], "odds ratio")]
    assert plot_coefficients(blocks, 0.95, True, False, None, None).axes[0].get_xlabel().startswith("Rate ratio with")


def test_a_caterpillar_names_72_groups_or_else_its_ends(linear):
    ordered = list(linear.ranef["site"]["Intercept"].sort_values(ascending=False).index)
    assert ticks(linear.plot("caterpillar").axes[0]) == ordered
    small = Figure((3, 2)).subplots()
    linear.plot("caterpillar", ax=small)
    assert [text.get_text().splitlines()[1] for text in small.texts] == [ordered[0], ordered[-1]]


def test_means_and_contrasts_plot_their_own_numbers(linear, logistic):
    means = linear.emmeans("arm", by="time", at={"time": [0, 2, 5]})
    axes = means.plot().axes[0]
    assert ticks(axes, "x") == ["0", "2", "5"]
    np.testing.assert_allclose(axes.lines[1].get_ydata(), means["estimate"].xs("placebo", level="arm"))
    ratio = logistic.emmeans("arm").contrast(scale="ratio", alternative="less")
    axes = ratio.plot().axes[0]
    assert ticks(axes) == ["placebo / drug"] and axes.get_xlim()[1] > ratio["upper"].iloc[0] > axes.get_xlim()[0] > 0
    assert "p_adjusted" not in axes.figure.get_supxlabel()


def test_plots_keep_to_the_users_axes_and_their_labels_stay_text(visits, mediation, screening):
    name = r"$\bad{x$"
    data = visits.assign(arm=name + visits["arm"]).rename(columns={"age": name})
    fit = jm.lmer(f"y ~ time * arm + `{name}` + (1 | site)", data)
    calls = [
        *[fit.plot, fit.emmeans("arm").plot, fit.emmeans("arm").contrast().plot, mediation.plot, screening.plot],
        lambda ax: fit.plot("effect", x=name, by="arm", ax=ax),
        lambda ax: screening.plot_contour("heat", "speed", ax=ax),
        screening.box_cox().plot,
    ]
    figure = Figure((12, 6))
    for call, axes in zip(calls, figure.subplots(2, 4).flat, strict=True):
        assert call(ax=axes) is figure and (axes.has_data() or axes.patches)
    assert not figure.legends and not figure.texts and figure.get_size_inches().tolist() == [12, 6]
    figure.savefig(io.BytesIO(), dpi=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "effect", "x": "tim"}, "Did you mean 'time'"),
        ({"kind": "effect", "x": "arm", "by": "arm"}, "must be different"),
        ({"kind": "residuals", "ax": Figure().subplots()}, "has 2 panels"),
        ({"ax": "left"}, "must be a Matplotlib Axes"),
        ({"ratios": True}, "not the logarithms of ratios"),
    ],
)
def test_a_mistake_is_named(linear, options, message):
    with pytest.raises(jm.ModelError, match=message):
        linear.plot(**options)
