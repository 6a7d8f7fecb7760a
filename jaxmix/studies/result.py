"""The result of a study: its tables, figures and replicates."""

import pickle
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.errors import DataError, ModelError, SizeLimitError
from jaxmix.results.batch import REASONS, Failure
from jaxmix.results.summary import Summarized, Summary
from jaxmix.studies import execution, keys
from jaxmix.studies.analysis import Chunk
from jaxmix.studies.description import is_plain
from jaxmix.studies.identity import Identity
from jaxmix.studies.main_table import main_table
from jaxmix.studies.report import choose_rows, separating
from jaxmix.studies.sample_size import size_variable, smallest_sizes
from jaxmix.studies.specification import Specification, specify
from jaxmix.studies.storage import Folder, Memory, Span, walk
from jaxmix.studies.summary import summarize
from jaxmix.studies.tables import COLUMNS, LABEL_COLUMNS, MAIN_VALUE, build_tables
from jaxmix.studies.tally import Tally
from jaxmix.studies.workers import workers_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_REPLICATE_CELLS = 500_000_000


class StudyResult(Summarized):
    """Tidy tables with one row per scenario, model and term: `power`, `estimates`, `selection` and `fits`."""

    def __init__(
        self,
        manifest: dict[str, Any],
        tallies: Mapping[int, Tally],
        store: Folder | Memory,
        specification: Specification | None,
    ) -> None:
        self.manifest, self._store, self._specification = manifest, store, specification
        self.title: str = manifest["specification"].get("title") or "Simulation study"
        self.folder: Path | None = store.path if isinstance(store, Folder) else None
        self.scenarios = pd.DataFrame(manifest["scenarios"]).rename_axis("scenario")
        self.complete = sum(t.datasets for t in tallies.values()) == manifest["replicates"] * len(self.scenarios)
        self._tables = build_tables(tallies, manifest.get("tests", ()))
        self._failures = sum((tally.failures for tally in tallies.values()), Counter[tuple[str, int]]())

    @property
    def reasons(self) -> pd.DataFrame:
        """The failed fits of all scenarios, counted by model and reason."""
        rows = [(model, REASONS[Failure(code)], count) for (model, code), count in sorted(self._failures.items())]
        return pd.DataFrame(rows, columns=["model", "reason", "failed"])

    def _labelled(self, table: str) -> pd.DataFrame:
        return self.wide(table)[[*self.manifest["report"]["labels"], *COLUMNS[table]]]

    fits = cached_property(lambda self: self._labelled("fits"))
    estimates = cached_property(lambda self: self._labelled("estimates"))
    power = cached_property(lambda self: self._labelled("power"))
    selection = cached_property(lambda self: self._labelled("selection"))

    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that have rows, by name."""
        tables = {"scenarios": self.scenarios.reset_index(), **{name: getattr(self, name) for name in COLUMNS}}
        if (wanted := self.manifest["report"]["sample_size"]) is not None:
            tables["sample_size"] = self.sample_size(**wanted)
        return {name: table for name, table in tables.items() if len(table)}

    def wide(self, table: str) -> pd.DataFrame:
        """A table with every variable of the grid, whatever `report.labels` leaves out."""
        columns = self._tables[keys.choice(table, "table", COLUMNS)]
        grid = {name: values.array.take(columns["scenario"]) for name, values in self.scenarios.items()}
        return pd.DataFrame(columns | grid)

    def labels_of(self, table: str) -> list[str]:
        """The columns that tell a table's rows apart."""
        stated = [name for names in self.manifest["axes"].values() for name in names]
        return [*stated, *(name for name in COLUMNS[table] if name in LABEL_COLUMNS and name != "kind")]

    def _for_table(self) -> pd.DataFrame:
        return main_table(self)

    def sample_size(self, power: float = 0.8, along: str | None = None, term: str | None = None) -> pd.DataFrame:
        """The smallest value of the grid variable `along` from which on each test has the power.

        It is NaN where no size on the grid has it, and `reason` says why. `interpolated` lies between two sizes, and
        `lower` and `upper` are its 95% Monte Carlo limits.
        """
        along, others = size_variable(self.scenarios, self.manifest["axes"], along)
        target = keys.probability(power, "power")
        return smallest_sizes(self.power_curves(term), target, along, others, self.manifest["alpha"])

    def power_curves(self, term: str | None) -> pd.DataFrame:
        """The table `power` with every variable of the grid, for all terms or for one."""
        curves = self.wide("power")
        return curves if term is None else curves[curves["term"] == keys.choice(term, "term", curves["term"].unique())]

    def plot(
        self,
        y: str | None = None,
        x: str | None = None,
        *,
        table: str | None = None,
        where: Mapping[str, Any] | None = None,
        lines: str | Sequence[str] | None = None,
        panels: str | Sequence[str] | None = None,
        title: str = "",
        x_label: str | None = None,
        y_label: str | None = None,
        ax: Any = None,
    ) -> "Figure":
        """Draw a column such as `power`, `share`, `coverage` or `bias` against a variable of the grid.

        `where` keeps the rows with the given values. Whatever else varies goes to `lines` and then to `panels`.
        """
        from jaxmix.studies.curves import draw_curves

        filled = [name for name in ["selection", "power", "estimates", "fits"] if len(self._tables[name]["scenario"])]
        values = {c: name for name in [*filled[::-1], "fits"] for c in COLUMNS[name] if c not in LABEL_COLUMNS}
        table = table or (filled[0] if y is None else values[keys.choice(y, "y", values)])
        rows = choose_rows(self.wide(table), where or {})
        y = keys.choice(y or MAIN_VALUE[table], "y", [name for name in COLUMNS[table] if name not in LABEL_COLUMNS])
        rows = rows[rows[y].notna()] if rows[y].notna().any() else rows
        if "term" in rows and "term" not in (where or {}) and (rows["term"] != "Intercept").any():
            rows = rows[rows["term"] != "Intercept"]
        if table == "selection":
            rows = rows.assign(failed=rows["scenario"].map(self.wide("fits").groupby("scenario")["undecided"].max()))

        labels = self.labels_of(table)
        x = keys.choice(x or _longest_axis(rows, labels), "x", rows.columns)
        lines_by, panels_by = (
            [keys.choice(name, key, rows.columns) for name in keys.texts([] if names is None else names, key)]
            for key, names in [("lines", lines), ("panels", panels)]
        )
        rest = separating(rows, [x, *lines_by, *panels_by], sorted(labels, key=lambda name: name != "model"))
        if lines is None:
            lines_by = [name for name in rest if name not in ("term", "criterion")][:1]
        panels_by = [
            *sorted(set(rest) - set(lines_by), key=lambda n: (n not in LABEL_COLUMNS, rest.index(n))),
            *panels_by,
        ]
        if "term" in rows and rows["term"].nunique() == 1 and y_label is None:
            y_label = f"{y} ({rows['term'].iloc[0]})"
        alpha, wanted = self.manifest["alpha"], self.manifest["report"]["sample_size"] or {}
        references = {"power": [alpha, wanted.get("power", 0.8)], "coverage": [1 - alpha], "bias": [0.0]}.get(y, [])
        texts: dict[str, Any] = {"title": title, "x_label": x_label, "y_label": y_label}
        return draw_curves(rows, x, y, lines_by, panels_by, references=references, ax=ax, **texts)

    def figures(self) -> Iterator[tuple[str, "Figure"]]:
        """The figures of the report by name, or else one for each question that the study answers."""
        views = self.manifest["report"]["figures"] or [
            {"name": name, "table": table, "y": y, "title": self.title}
            for name, table, y in [
                *[("power", "power", "power"), ("selection", "selection", "share")],
                ("coverage", "estimates", "coverage"),
            ]
            if self.wide(table)[y].notna().any()
        ]
        for view in views:
            if len(choose_rows(self.wide(view["table"]), view.get("where", {}))):
                yield view["name"], self.plot(**{key: value for key, value in view.items() if key != "name"})

    def replicates(self, scenario: int | Sequence[int] | None = None) -> pd.DataFrame:
        """One row for each replicate and model, of all scenarios or of some. Failed fits have `converged` false."""
        numbers = self.scenarios.index if scenario is None else [self._number(n) for n in keys.as_list(scenario)]
        cells = self.manifest["replicates"] * 5 * int(np.isin(self._tables["estimates"]["scenario"], numbers).sum())
        if cells > MOST_REPLICATE_CELLS:
            raise SizeLimitError(f"That is about {cells:,} numbers. Ask for a few scenarios at a time.")
        parts = [part for span, chunk in self._chunks(numbers) for part in _frames(span, chunk)]
        if not parts:
            raise DataError(f"'{self.folder}' holds no chunk of those scenarios. Run the study again to go on.")
        frame = pd.concat(parts).sort_values(["scenario", "replicate"], kind="stable", ignore_index=True)
        labels = self.scenarios.drop(columns=frame.columns, errors="ignore")
        return frame[["scenario"]].join(labels, on="scenario").join(frame.drop(columns="scenario"))

    def _chunks(self, numbers: Sequence[int]) -> Iterator[tuple[Span, Chunk]]:
        """The stored chunks. Those that a large study without a folder did not keep are computed again."""
        gaps = []
        for span, chunk in walk(self._store, numbers, self.manifest["replicates"]):
            if chunk is not None:
                yield span, chunk
            elif self.complete:
                gaps.append(span)
        if gaps:
            run = uuid.uuid4().hex
            try:
                with workers_for(None, None) as workers:
                    rows = self.scenarios["n_obs"].tolist()
                    for span, chunk, _ in execution.compute(workers, run, self._specified(), rows, gaps):
                        yield span, chunk
            finally:
                execution.forget(run)

    def dataset(self, scenario: int, replicate: int) -> pd.DataFrame:
        """Draw one replicate again, exactly as the study fitted it."""
        number, replicate = self._number(scenario), keys.whole(replicate, "replicate", least=0)
        if isinstance(self._store, Folder):
            self._store.check_can_draw(number, replicate)
        chosen = self._specified().scenarios[number]
        return execution.Setup(chosen).frame(chosen, replicate)

    def _number(self, scenario: Any) -> int:
        if keys.whole(scenario, "scenario", least=0) >= len(self.scenarios):
            raise ModelError(f"The scenarios are numbered 0 to {len(self.scenarios) - 1}; there is no {scenario}.")
        return int(scenario)

    def _specified(self) -> Specification:
        if self._specification is None:
            stated = self.manifest["specification"]
            if not is_plain(stated):
                raise ModelError(
                    "The study holds Python objects, which are not stored. Call jaxmix.study again with the same "
                    "arguments and folder: it adds nothing, and its result can draw replicates."
                )
            specification = specify(stated, Path(self.manifest["files_from"] or "."))
            if specification.files and isinstance(self._store, Folder):
                run = uuid.uuid4().hex
                try:
                    if Identity(specification, run).difference(self._store):
                        raise DataError("A data file of the study has changed, so its replicates would differ.")
                finally:
                    execution.forget(run)
            self._specification = specification
        return self._specification

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self._specification)
        except (pickle.PicklingError, AttributeError, TypeError):
            return {**self.__dict__, "_specification": None}
        return self.__dict__

    def summary(self) -> Summary:
        """The main tables, with the counts of failed and singular fits."""
        return summarize(self)


def _longest_axis(rows: pd.DataFrame, labels: Sequence[str]) -> str:
    """The label with the most values, a numeric one if any varies."""
    varying = [name for name in labels if rows[name].nunique() > 1 and name != "criterion"]
    return max(varying or ["model"], key=lambda name: (rows[name].dtype.kind in "iuf", rows[name].nunique()))


def _frames(span: Span, chunk: Chunk) -> Iterator[pd.DataFrame]:
    by_model: dict[str, dict[str, Any]] = {}
    types: dict[str, Any] = {"converged": bool, "singular": bool, "nobs": int}
    for (model, quantity, term), values in zip(chunk.columns, chunk.values, strict=True):
        name = term if quantity == "criterion" else f"{quantity}[{term}]" if term else quantity
        if name != "failure":
            by_model.setdefault(model, {})[name] = values.astype(types.get(name, float))
    for model, columns in by_model.items():
        numbers = np.arange(span.start, span.stop)
        yield pd.DataFrame({"scenario": span.scenario, "replicate": numbers, "model": model, **columns})
