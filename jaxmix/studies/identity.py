"""Whether a folder holds this study, judged by what the study draws and fits.

Plain values, designs and true parameters are compared as they are. A Python function has no value to compare, so
those that draw are run on the first replicates of every scenario, and those that fit on a few stored ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import STREAM
from jaxmix.results.regression_model import RegressionModel
from jaxmix.studies import format1, methods
from jaxmix.studies.analysis import Chunk
from jaxmix.studies.description import describe, digest, is_plain
from jaxmix.studies.execution import setup_for
from jaxmix.studies.scenario import Scenario
from jaxmix.studies.sketches import agree, by_content, sketch
from jaxmix.studies.specification import Specification
from jaxmix.studies.storage import Folder

_TOLERANCE, _DATA_TOLERANCE = 1e-5, 1e-9
# A pilot's estimates move with the optimizer. Its response is recorded too, which does not.
_PILOT_TOLERANCE = 1e-3
_FIT_TOLERANCE = 2e-3
_FEWEST_DRAWN, _MOST_DRAWN, _DRAWN_IN_ALL, _VALUES_DRAWN = 4, 32, 4096, 1 << 20
_REFITTED, _FEWEST_RANKED, _MOST_RANKED = 64, 256, 1024
_ONE_MAY_DIFFER_IN = 32
_FALSE_ALARMS = 1e-5

_NAMES = {"design": "design: its data or its layout", "draws": "generator or another function that draws its data"}


class Identity:
    """Records a study for its manifest, and sets it against the record of a folder."""

    def __init__(self, study: Specification, run: str) -> None:
        self._study, self._run = study, run
        firsts = {scenario.setup_key: scenario for scenario in reversed(study.scenarios)}
        self._firsts = {scenario.number for scenario in firsts.values()}
        self._params_tolerance = _TOLERANCE if study.pilot_response is None else _PILOT_TOLERANCE
        self._records: dict[int, list[dict[str, Any]]] = {}

    def manifest_entries(self) -> dict[str, Any]:
        study = self._study
        drawn = min(study.replicates, _MOST_DRAWN, max(_FEWEST_DRAWN, _DRAWN_IN_ALL // len(study.scenarios)))
        record = {"drawn": drawn, "analysis": self._analysis(), "scenarios": self._scenarios(drawn)}
        return {"identity": digest([study.seed, record]), "record": record, "test_methods": self._test_methods()}

    def difference(self, folder: Folder) -> str | None:
        """Name what this study and the folder's differ in, if anything."""
        held = folder.manifest
        if held["version"] == 1:
            changed = format1.changed_keys(held, self._study, _TOLERANCE) or self._changed_truth(folder)
            doubtful = self._study.scenarios if format1.runs_python(held) else []
        else:
            changed = list(dict.fromkeys(self._changed_keys(held)))
            doubtful = [s for s in self._study.scenarios if self._needs_fits(s, held["stream"])]
        if changed:
            return ", ".join(_NAMES.get(key, key) for key in changed)
        for scenario in doubtful:
            if not self._fits_agree(scenario, folder):
                return f"what its Python functions draw or fit{f' where {scenario}' if scenario.point else ''}"
        return None

    def _test_methods(self) -> dict[str, str]:
        """The `df` of each kind of test that the study makes, as `methods` names them."""
        analysis, kinds = self._study.analysis, set()
        for setup in (setup_for(self._run, s) for s in self._study.scenarios if s.number in self._firsts):
            regressions = [m for m in setup.candidates.values() if analysis.tests and isinstance(m, RegressionModel)]
            kinds |= set(map(methods.kind_of, regressions))
            kinds |= {"lrt" for test in setup.tests.values() if test.is_of_coefficients}
        return dict.fromkeys(sorted(kinds), analysis.df)

    def _analysis(self) -> dict[str, Any]:
        response = self._study.pilot_response
        # `test_methods` says more of `df`.
        stated = {key: value for key, value in self._study.analysis._asdict().items() if key != "df"}
        return describe({**stated, "pilot": None if response is None else sketch(response)})

    def _scenarios(self, drawn: int) -> list[dict[str, Any]]:
        if drawn not in self._records:
            self._records[drawn] = [self._record(scenario, drawn) for scenario in self._study.scenarios]
        return self._records[drawn]

    def _record(self, scenario: Scenario, drawn: int) -> dict[str, Any]:
        """What the scenarios of one design share is recorded with the first of them."""
        setup = setup_for(self._run, scenario)
        parts = {"grid": f"{scenario.seed[1]:x}", "params": scenario.params, "truth": scenario.truth}
        if scenario.number in self._firsts:
            parts["design"] = setup.design.drop(columns=list(scenario.covariates))
            parts |= {"missing": scenario.missing, "model": scenario.model}
            # These are lists, since their order decides their streams and the order of the results.
            parts |= {key: list(getattr(scenario, key).items()) for key in ("covariates", "candidates")}
        record = describe(parts, opaque=by_content)
        if _draws_in_python(scenario):
            count = min(drawn, max(_FEWEST_DRAWN, _VALUES_DRAWN // len(setup.design)))
            responses, covariates, observed = setup.draw(scenario, 0, count)
            arrays = [responses, *covariates.values(), *([] if observed is None else [observed])]
            record["draws"] = [[sketch(np.asarray(array[row])) for array in arrays] for row in range(count)]
        return record

    def _changed_keys(self, held: Mapping[str, Any]) -> Iterator[str]:
        before = held["record"]
        yield from (
            key for key, v in self._analysis().items() if not agree(before["analysis"][key], v, _DATA_TOLERANCE)
        )
        if [one["grid"] for one in before["scenarios"]] != [f"{s.seed[1]:x}" for s in self._study.scenarios]:
            yield "grid"
            return
        records = zip(self._study.scenarios, before["scenarios"], self._scenarios(before["drawn"]), strict=True)
        stated, drawn, tolerances = [], [], {"design": _DATA_TOLERANCE, "params": self._params_tolerance}
        for scenario, one, other in records:
            for key in [key for key in {**one, **other} if key != "draws"]:
                if not agree(one.get(key), other.get(key), tolerances.get(key, _TOLERANCE)):
                    stated.append(key)
            if held["stream"] == STREAM and not _draws_agree(scenario, one.get("draws", []), other.get("draws", [])):
                drawn.append("draws")
        yield from stated or drawn

    def _changed_truth(self, folder: Folder) -> list[str]:
        """Set the rows and true values that a folder of format 1 has against those that the study has now."""
        for scenario in self._study.scenarios:
            setup = setup_for(self._run, scenario)
            if len(setup.design) != folder.manifest["scenarios"][scenario.number]["n_obs"]:
                return ["design"]
            if stored := folder.first_replicates(scenario.number, 1):
                chunk, from_model = stored[2], setup.model_values(scenario)
                for column, true in zip(chunk.columns, chunk.true.tolist(), strict=True):
                    now = {**from_model, **scenario.stated_truth(column.model)}.get(column.term)
                    if np.isfinite(true) and now is not None and not agree(true, float(now), self._params_tolerance):
                        return [f"the true value of '{column.term}'"]
        return []

    def _needs_fits(self, scenario: Scenario, stream: str) -> bool:
        fits_in_python = scenario.number in self._firsts and not _is_known(scenario.candidates)
        return fits_in_python or (stream != STREAM and _draws_in_python(scenario))

    def _fits_agree(self, scenario: Scenario, folder: Folder) -> bool:
        """Compute stored replicates again. Those of another stream can agree only in their distribution."""
        if not (stored := folder.first_replicates(scenario.number, _MOST_RANKED)):
            return True
        start, stream, chunk = stored
        # A generator's own random numbers are NumPy's in every stream.
        repeats = stream == STREAM or (_is_generated(scenario) and is_plain(describe(scenario.point)))
        count = chunk.values.shape[1]
        count = min(count, _REFITTED) if repeats else max(count, _FEWEST_RANKED)
        setup = setup_for(self._run, scenario)
        without_lrt = replace(scenario, analysis=scenario.analysis._replace(lrt=()))
        step = _VALUES_DRAWN // len(setup.design) + 1
        datasets = (setup.draw(scenario, start + first, min(step, count - first)) for first in range(0, count, step))
        parts = [setup.fit(without_lrt, each) for each in datasets]
        again = parts[0]._replace(values=np.hstack([part.values for part in parts]))
        if _coefficients(chunk) != _coefficients(again):
            return False
        shared = [column for column in again.columns if column in chunk.columns]
        if methods.have_changed(folder.manifest, self._test_methods()):
            tested = scenario.analysis.test_names
            shared = [c for c in shared if c.quantity not in ("p", "lower", "upper") and c.term not in tested]
        before, now = (c.values[[c.columns.index(column) for column in shared]] for c in (chunk, again))
        if repeats:
            return _count_unequal(before, now) <= count // _ONE_MAY_DIFFER_IN
        return _least_p(before, now) > _FALSE_ALARMS / (len(shared) * len(self._study.scenarios))


def _is_known(value: Any) -> bool:
    return is_plain(describe(value, opaque=by_content))


def _draws_in_python(scenario: Scenario) -> bool:
    return scenario.generator is not None or not _is_known([scenario.model, scenario.covariates, scenario.params])


def _is_generated(scenario: Scenario) -> bool:
    """Whether a generator makes all that is random."""
    return scenario.generator is not None and not scenario.covariates and not scenario.missing


def _draws_agree(scenario: Scenario, one: list[Any], other: list[Any]) -> bool:
    """On another device, rounding may turn a count, a category or a lost row in one replicate of many."""
    unequal = sum(not agree(a, b, _TOLERANCE) for a, b in zip(one, other, strict=False))
    return len(one) == len(other) and unequal <= (len(one) >= _FEWEST_DRAWN and not _is_generated(scenario))


def _coefficients(chunk: Chunk) -> list[Any]:
    return [column for column in chunk.columns if column.quantity == "se"]


def _count_unequal(before: Floats, now: Floats) -> int:
    """The replicates in which a result moved by more than a small share of its standard deviation."""
    sd = np.ma.masked_invalid(before).std(axis=1, keepdims=True).filled(0.0)
    equal = np.isclose(now, before[:, : now.shape[1]], _TOLERANCE, _FIT_TOLERANCE * sd + 1e-12, equal_nan=True)
    return int((~equal).any(axis=0).sum())


def _least_p(before: Floats, now: Floats) -> float:
    """The least p-value of a rank-sum test of each result, among the replicates that have it."""
    from scipy.stats import mannwhitneyu

    least = 1.0
    for one, other in zip(before, now, strict=True):
        # Single precision ties the results that are constant but for rounding.
        one, other = (np.clip(v[np.isfinite(v)], -1e38, 1e38).astype(np.float32) for v in (one, other))
        if len(one) and len(other):
            least = min(least, mannwhitneyu(one, other, method="asymptotic").pvalue)
    return least
