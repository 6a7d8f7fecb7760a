import json
from itertools import combinations

import pytest

import jaxmix as jm
from jaxmix.cli import main


def texts(plot):
    return [text.get_text() for text in plot.axes[0].texts]


def test_the_diagram_carries_the_coefficients_and_literal_names(data, tmp_path):
    name = r"$\bad{m}$ <b>"
    fit = jm.mediate(data.rename(columns={"m": name}), "x", [name, "m2"], "y", method="sobel", serial=True)
    plot = fit.plot()
    plot.savefig(tmp_path / "paths.png")
    assert len(plot.axes[0].patches) == 6 and name in texts(plot)
    a = fit.equations().loc[name, "x"]
    assert f"{a['estimate']:.3g} ({a['se']:.2g})" in texts(plot)
    assert "<b>" not in fit._repr_html_()


def test_plots_of_draws(posterior):
    assert [axes.get_title() for axes in posterior.plot("posterior").axes] == ["indirect", "direct", "total"]
    assert [len(axes.lines) for axes in posterior.plot("trace").axes] == [4, 4, 4]
    assert "zero at" in posterior.sensitivity().plot().axes[0].get_title()


def test_the_summary_reports_the_sampling(posterior):
    assert all(word in posterior.summary() for word in ["R-hat", "ess_tail", "0 divergences", "Equation of y"])
    assert list(posterior.effects) == ["estimate", "se", "lower", "upper"]


def test_fits_can_be_compared(data):
    smaller, larger = (jm.mediate(data, "x", "m", "y", names, "sobel") for names in ([], ["c"]))
    assert jm.lrt(smaller, larger).df == 2


@pytest.fixture
def command(data, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmix.cli.commands.mediate.start_engine", lambda: None)
    data.to_csv(tmp_path / "data.csv", index=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["mediate", str(tmp_path / "data.csv"), "--y", "y", "--method", "sobel", *map(str, arguments)])
        return ending.value.code

    return run


def test_the_command_prints_json(command, data, capsys):
    assert not command("--x", "arm", "--m", "m", "--x-values", "none,top", "--sensitivity", "--json")
    found = json.loads(capsys.readouterr().out)
    fit = jm.mediate(data, "arm", "m", "y", method="sobel", x_values=("none", "top"))
    assert found["coef"] == pytest.approx(fit.coef.to_dict()) and found["nobs"] == 160
    assert found["sensitivity"]["rho_at_zero"] == pytest.approx(fit.sensitivity().rho_at_zero.to_dict())


def test_the_command_draws_but_replaces_no_file(command, tmp_path, capsys):
    arguments = ["--x", "x", "--m", "m,m2", "--serial", "--plot", tmp_path / "paths.png"]
    assert not command(*arguments) and "indirect:m>m2" in capsys.readouterr().out
    assert (tmp_path / "paths.png").read_bytes().startswith(b"\x89PNG")
    assert "already exists" in command(*arguments)
    assert "one role only" in command("--x", "x", "--m", "x")


def test_the_command_reads_missing_codes_and_numbered_categories(command, data, tmp_path, capsys):
    coded = data.assign(x=data.arm.map({"none": 5, "low": 10, "top": 20}), y=data.y.mask(data.index < 3))
    coded.to_csv(tmp_path / "data.csv", index=False, na_rep="-99")
    assert not command("--x", "x", "--m", "m", "--categorical", "x", "--missing", "-99", "--json")
    fit = jm.mediate(coded, "x", "m", "y", method="sobel", categorical="x")
    assert json.loads(capsys.readouterr().out)["coef"] == pytest.approx(fit.coef.to_dict()) and fit.nobs == 157


def test_the_command_gives_the_whole_results_paragraph(command, data, tmp_path, capsys):
    options = [
        "--x",
        "x",
        "--m",
        "m",
        "--moderator",
        "a=w",
        "--moderator",
        "b=c",
        "--w-values",
        "w=2,4",
        "--w-values",
        "c=30",
    ]
    assert not command(*options, "--centre", "--standardized", "--plot-regions", tmp_path / "regions.png", "--json")
    found = json.loads(capsys.readouterr().out)
    moderation = {"moderator": {"a": "w", "b": "c"}, "w_values": {"w": [2, 4], "c": [30]}}
    fit = jm.mediate(data, "x", "m", "y", method="sobel", **moderation)
    assert found["standardized"]["index[w:c]"] == pytest.approx(
        fit.table(standardized=True).loc["index[w:c]"].to_dict()
    )
    assert found["johnson_neyman"]["boundaries"] == pytest.approx(fit.johnson_neyman().boundaries)
    assert (
        found["regressions"][0]["r2"] == pytest.approx(fit.regressions()["r2"]["m"])
        and (tmp_path / "regions.png").exists()
    )
    assert not command("--x", "x", "--m", "m", "-c", "m=c", "-c", "y=w") and "R²" in capsys.readouterr().out
    data.assign(m=data.m.mask(data.index < 9)).to_csv(tmp_path / "data.csv", index=False)
    for option in [["--fiml"], ["--missing", "fiml"]]:
        assert not command("--x", "x", "--m", "m", *option) and "9 incomplete rows are used" in capsys.readouterr().out


def test_no_label_of_a_chain_covers_another(data):
    options = {"serial": True, "moderator": "w", "moderates": ["a", "b"], "method": "sobel"}
    plot = jm.mediate(data, "x", ["m", "m2"], "y", **options).plot()
    boxes = [text.get_window_extent() for text in plot.axes[0].texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert "more in the table" in texts(plot)[-1]
