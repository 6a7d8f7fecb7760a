"""Running a study, and loading one that was run."""

import os
import uuid
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from jaxmix.errors import DataError, JaxmixError
from jaxmix.io.files import write_table
from jaxmix.numerics.precision import in_float64
from jaxmix.progress import Count, kept_bar, waiting
from jaxmix.studies import execution, format1, keys, methods, recipes, storage
from jaxmix.studies.analysis import Chunk, Column
from jaxmix.studies.description import describe
from jaxmix.studies.identity import Identity
from jaxmix.studies.report import read_report, terms_in
from jaxmix.studies.result import StudyResult
from jaxmix.studies.sources import noting_misplaced, read_source
from jaxmix.studies.specification import Specification, specify
from jaxmix.studies.storage import Folder, Memory, Span
from jaxmix.studies.tally import Tallies, tally
from jaxmix.studies.workers import workers_for

PathLike = str | os.PathLike[str]


@in_float64
def study(
    source: PathLike | Mapping[str, Any] | None = None,
    /,
    *,
    out: PathLike | bool | None = None,
    extend: bool = False,
    executor: Executor | None = None,
    scheduler: str | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
    **stated: Any,
) -> StudyResult:
    """Simulate every scenario, fit the candidates to each replicate, and summarize.

    `source` is a shipped study's name, a TOML file or a dict. Its keys, such as `design`, `model`, `params`, `grid`,
    `replicates` and `seed`, may also be given as arguments, which then replace those of the source.

    `out` is a folder for the results, from which the same call resumes; `True` names one after the study. `extend`
    lets it gain replicates. `executor` is a `concurrent.futures.Executor` or a Dask client, and `scheduler` the
    address of a Dask cluster; the default is a thread for each core. `chunk` sets the replicates per task. `progress`
    shows a bar, which by default a terminal or a notebook gets.
    """
    from_source, folder = read_source(source)
    chunk = None if chunk is None else keys.whole(chunk, "chunk")
    run = uuid.uuid4().hex
    try:
        with noting_misplaced(from_source), waiting("study", progress):
            specification = specify({**from_source, **{k: v for k, v in stated.items() if v is not None}}, folder)
            manifest = _manifest(specification, run)
        store = _open_store(out, source, manifest, extend, Identity(specification, run))
        if manifest.get("has_earlier_tests"):
            specification = specification.with_df(methods.EARLIER)
            execution.forget(run)
        tallies = Tallies()
        gaps, stored_columns = _tally_stored(store, manifest, tallies)
        if gaps:
            if isinstance(store, Folder) and store.is_of_format_1:
                for scenario in specification.scenarios:
                    format1.check_approximations(execution.setup_for(run, scenario).candidates)
            with waiting("study", progress):
                _try_doubtful_terms(specification, manifest["report"], run)
            with workers_for(executor, scheduler) as workers, _bar(manifest, gaps, progress) as bar:
                rows = [scenario["n_obs"] for scenario in manifest["scenarios"]]
                with closing(execution.compute(workers, run, specification, rows, gaps, chunk)) as finished:
                    for span, results, tallied in finished:
                        if specification.scenarios[span.scenario].setup_key == specification.scenarios[0].setup_key:
                            _check_terms(manifest["report"], results)
                        if stored_columns.get(span.scenario, results.answers) != results.answers:
                            raise DataError(
                                "The folder's replicates have other terms than this jaxmix gives, so none can be "
                                "added. jaxmix.load_study reads it as it is. To go on, choose another folder."
                            )
                        store.write(span, results)
                        tallies.add(span.scenario, span.start, tallied)
                        bar.add(span.stop - span.start)
    finally:
        execution.forget(run)
    result = StudyResult(manifest, tallies.finish(), store, specification)
    if isinstance(store, Folder):
        _publish(result, store)
    return result


def load_study(folder: PathLike) -> StudyResult:
    """Summarize the chunks in a study's folder, finished or not. Nothing is fitted and nothing is written."""
    manifest = storage.read_manifest(Path(folder).expanduser())
    store, tallies = Folder(folder, manifest), Tallies()
    _tally_stored(store, manifest, tallies)
    if not tallies.finish():
        raise DataError(f"'{folder}' holds no finished chunk yet. Run the study again to go on.")
    return StudyResult(manifest, tallies.finish(), store, None)


def _manifest(specification: Specification, run: str) -> dict[str, Any]:
    """Describe the study. On the way every model is built and given its parameters, so that mistakes show now."""
    scenarios, notes = [], []
    sizes = set() if specification.pilot_response is None else {len(specification.pilot_response)}
    for scenario, labels in zip(specification.scenarios, specification.labels, strict=True):
        try:
            setup = execution.setup_for(run, scenario)
            setup.check(scenario)
            sizes.add(len(setup.design))
            if len(sizes) > 1 and scenario.model is not None and scenario.generator is None:
                recipes.check_suits_any_size(scenario.model, setup.design)
        except JaxmixError as error:
            # A fault that the first scenario did not have comes from this one's values.
            if not scenario.number:
                raise
            raise type(error)(f"{error} (In the scenario {scenario}.)") from error
        scenarios.append({"n_obs": len(setup.design), **labels})
        notes += setup.notes
    return {
        "format": storage.FORMAT,
        "version": storage.FORMAT_VERSION,
        **storage.ORIGIN,
        "identity": run,
        "record": None,
        "seed": specification.seed,
        "replicates": specification.replicates,
        "most_replicates": specification.replicates,
        "finished_replicates": 0,
        "alpha": specification.analysis.alpha,
        "tests": describe(specification.analysis.listed),
        "specification": describe(specification.stated),
        "files_from": str(specification.folder) if specification.files else None,
        "report": read_report(specification, scenarios),
        "notes": list(dict.fromkeys(notes)),
        "axes": specification.axes,
        "scenarios": scenarios,
    }


def _open_store(
    out: PathLike | bool | None, source: Any, manifest: dict[str, Any], extend: bool, identity: Identity
) -> Folder | Memory:
    if out is None or out is False:
        return Memory()
    manifest |= identity.manifest_entries()
    open_folder = partial(Folder, manifest=manifest, difference=identity.difference)
    if out is True:
        name = Path(source).stem if isinstance(source, str | os.PathLike) else "study"
        return storage.first_free(f"{name}-results", open_folder, extend)
    with keys.at_key("out"):
        folder = open_folder(out)
    folder.check(extend)
    return folder


def _tally_stored(
    store: Folder | Memory, manifest: Mapping[str, Any], tallies: Tallies
) -> tuple[list[Span], dict[int, list[Column]]]:
    """Add the chunks that are already there, and return the spans that are not, with each scenario's stored columns."""
    gaps, columns = [], {}
    for span, chunk in storage.walk(store, range(len(manifest["scenarios"])), manifest["replicates"]):
        if chunk is None:
            gaps.append(span)
        else:
            tallies.add(span.scenario, span.start, tally(chunk, manifest["alpha"]))
            columns[span.scenario] = chunk.answers
    return gaps, columns


def _try_doubtful_terms(specification: Specification, report: Mapping[str, Any], run: str) -> None:
    """Where a term may be misspelt, fit one replicate to find out, rather than start on whole chunks."""
    scenario = specification.scenarios[0]
    named = [*chain(*terms_in(report).values(), *map(scenario.stated_truth, scenario.candidates))]
    if named and not execution.setup_for(run, scenario).sure_terms(scenario).issuperset(map(str, named)):
        _check_terms(report, execution.run_task(run, scenario, execution.Task(Span(0, 0, 1), 1)))


def _check_terms(report: Mapping[str, Any], chunk: Chunk) -> None:
    for key, terms in terms_in(report).items():
        for term in terms:
            keys.choice(term, key, {column.term: None for column in chunk.columns if column.term})


def _bar(manifest: Mapping[str, Any], gaps: list[Span], progress: bool | None) -> AbstractContextManager[Count]:
    total = manifest["replicates"] * len(manifest["scenarios"])
    return kept_bar(total, "datasets", total - sum(gap.stop - gap.start for gap in gaps), progress)


def _publish(result: StudyResult, folder: Folder) -> None:
    for name, table in result.tables().items():
        folder.publish(f"{name}.csv", partial(write_table, table))
    folder.publish("summary.txt", lambda path: path.write_text(f"{result.summary()}\n", encoding="utf-8"))
    for name, plot in result.figures():
        folder.publish(f"{name}.png", plot.savefig)
    folder.sweep()
