import itertools

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.data.totals import check_totals
from jaxmix.errors import DataError

SLEEP = jm.dataset("sleepstudy")[["Subject", "Days", "Reaction"]].astype({"Subject": int})

MEASURES = [
    lambda rng, g: rng.normal(50, 10, len(g)).round(rng.integers(4)),
    lambda rng, g: rng.normal(size=len(g)).round(rng.choice([1, 2, 15])),
    lambda rng, g: (rng.normal(500, 100, g.max() + 1)[g] + rng.normal(size=len(g))).round(rng.integers(3)),
    lambda rng, g: rng.lognormal(0, 2, len(g)).round(2),
    lambda rng, g: np.sort(rng.gamma(2, size=len(g))).round(2),
    lambda rng, g: np.cumsum(rng.poisson(2, len(g))),
    lambda rng, g: rng.poisson(rng.choice([0.1, 1, 5]), len(g)),
    lambda rng, g: rng.integers(1, 6, len(g)),
    lambda rng, g: rng.integers(2, size=len(g)),
    lambda rng, g: rng.normal(70, 9, g.max() + 1).round(1)[g],
    lambda rng, g: np.full(len(g), 3),
]


def ordinary_table(rng):
    """Groups of visits, balanced or not, with labels, doses, measurements of many kinds and some gaps."""
    groups, most = rng.choice([2, 4, 8, 30]), rng.choice([2, 3, 4, 6, 12])
    sizes = np.full(groups, most) if rng.random() < 0.5 else rng.integers(1, most + 1, groups)
    g = np.repeat(np.arange(groups), sizes)
    visit = np.arange(len(g)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    design = {
        "id": g + 1,
        "name": [f"S{number}" for number in g],
        "visit": visit + 1,
        "dose": 10 * visit,
        "week": np.where(visit == most - 1, "end", [f"week {number}" for number in visit]),
    }
    columns = {name: values for name, values in design.items() if rng.random() < 0.4}
    columns |= {f"y{j}": MEASURES[rng.integers(len(MEASURES))](rng, g) for j in range(rng.choice([1, 1, 2, 5]))}
    frame = pd.DataFrame(columns)
    return frame.mask(rng.random(frame.shape) < 0.05) if rng.random() < 0.3 else frame


def test_ordinary_tables_are_not_refused_by_chance():
    rng = np.random.default_rng(0)
    for _ in range(500):
        check_totals(ordinary_table(rng))


def test_centre_runs_and_filled_gaps_are_observations():
    corners = np.array(list(itertools.product([10, 15], [-1, 1], [0.5, 2], [100, 180], [3, 4], [1, 2])))
    runs = pd.DataFrame([*corners, corners.mean(axis=0)]).assign(kind=["corner run"] * 64 + ["centre"])
    mixture = pd.DataFrame([*np.eye(3), *(1 - np.eye(3)) / 2, [1 / 3] * 3])
    filled = SLEEP.assign(Reaction=[*SLEEP.Reaction[:-1], SLEEP.Reaction[:-1].mean()])
    named = filled.drop(columns="Days").astype({"Subject": str})
    for frame in (runs, pd.concat([runs] * 4), jm.dsd(12), mixture, filled, named):
        check_totals(pd.DataFrame(frame))


@pytest.fixture
def refusal(tmp_path):
    def refusal(*parts):
        (path := tmp_path / "data.csv").write_text("Subject,Days,Reaction\n" + "".join(parts), encoding="utf-8")
        with pytest.raises(DataError, match="sums or averages") as error:
            jm.read_table(path, labels=["Subject"])
        return str(error.value)

    return refusal


def lines(frame):
    return frame.to_csv(index=False, header=False)


def summary(frame, label, statistic, decimals=2):
    return f"{label},{frame.Days.agg(statistic)},{frame.Reaction.agg(statistic):.{decimals}f}\n"


@pytest.mark.parametrize("label", ["All", "合计", "", "999"])
@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_a_row_of_statistics_is_known_whatever_its_label(label, statistic, refusal):
    row = summary(SLEEP, label, statistic, 4 if label == "999" else 1)
    assert "line 182 " in refusal(lines(SLEEP), row)
    assert "line 2 " in refusal(row, lines(SLEEP))


def test_among_other_statistics_and_in_one_column(refusal):
    assert "line 184 " in refusal(
        lines(SLEEP), *(summary(SLEEP, name, name) for name in ["count", "std", "mean", "max"])
    )
    assert "line 182 " in refusal(lines(SLEEP), summary(SLEEP, "mid", "median"))
    assert "line 182 " in refusal(lines(SLEEP), f",,{SLEEP.Reaction.sum():.0f}\n")
    assert "line 182 " in refusal(lines(SLEEP.round(1)), summary(SLEEP, "all", "sum", 1))


@pytest.mark.parametrize("label", ["{} together", "{}", "", "Ø"])
@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_a_row_after_or_before_each_group(label, statistic, refusal):
    uneven = SLEEP[SLEEP.Days < 4 + SLEEP.Subject % 7]
    pairs = [(lines(own), summary(own, label.format(name), statistic)) for name, own in uneven.groupby("Subject")]
    assert "line 6 " in refusal(*itertools.chain(*pairs))
    refusal(*itertools.chain(*map(reversed, pairs)))


def test_a_long_table_and_a_parquet_file(tmp_path):
    pytest.importorskip("pyarrow")
    counts = np.random.default_rng(0).poisson(3, (30_000, 2))
    pd.DataFrame([*counts, counts.sum(axis=0)], columns=["a", "b"]).to_parquet(tmp_path / "data.parquet")
    with pytest.raises(DataError, match="file row 30001 holds the sums"):
        jm.read_table(tmp_path / "data.parquet")


@pytest.mark.parametrize(
    "rows",
    [
        "a,1,2\nb,2,1\nTotal,3,3",
        "Total,3,3\na,1,2\nb,2,1",
        "a,1,2\nb,2,1\nc,0,2\nMean,1,2",
        "a,1,20\na,2,31\nb,1,25\nb,2,22\nTotal,,76",
        "a,1,20\nb,2,31\nc,5,25\nd,2,22\nGrand total,8,76",
        "a,1,1\na,2,2\na Total,3,3\nb,1,0\nb,2,1\nb Total,3,1",
    ],
)
def test_a_marked_row_whose_numbers_are_few_or_out_of_date(rows, refusal):
    refusal(rows)


def test_a_group_may_be_called_total(tmp_path):
    firms = pd.DataFrame({"firm": ["BP", "Eni", "Shell", "Exxon", "Total"], "sales": [210, 101, 316, 344, 130]})
    for frame in [firms, *(SLEEP.astype({"Subject": str}).replace("372", word) for word in ["Total", "All", "Mean"])]:
        frame.to_csv(tmp_path / "data.csv", index=False)
        assert len(jm.read_table(tmp_path / "data.csv")) == len(frame)


@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_a_frame_with_a_margin_is_not_fitted_but_may_be_predicted(statistic):
    margin = SLEEP[["Days", "Reaction"]].agg([statistic]).assign(Subject="All")
    frame, formula = pd.concat([SLEEP.astype({"Subject": str}), margin]), "Reaction ~ Days + (1 | Subject)"
    for data in (frame, frame[::-1]):
        with pytest.raises(DataError, match=f"row {statistic} holds the sums"):
            jm.lmer(formula, data)
    with pytest.raises(DataError, match="holds the sums"):
        jm.mediate(frame.assign(m=frame.Days + frame.Reaction), x="Days", m="m", y="Reaction")
    days = pd.DataFrame({"Days": [*SLEEP.Reaction, SLEEP.Reaction.sum()], "Subject": 308})
    assert len(jm.lmer(formula, SLEEP).predict(days)) == 181
