"""One scenario: drawing its replicates and fitting the candidates to them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise, starmap
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.frames import present_rows, without_missing
from jaxmix.errors import DataError, ModelError
from jaxmix.inference.likelihood_ratio import BOOTSTRAP_DATASETS, NullDistribution, bootstrap_distribution
from jaxmix.numerics.random import generator
from jaxmix.numerics.stages import Placed
from jaxmix.numerics.streams import stream_key
from jaxmix.results.batch import BatchFit
from jaxmix.results.comparison import null_statistics
from jaxmix.results.datasets import Datasets
from jaxmix.results.model import Model
from jaxmix.studies import keys, questions, recipes
from jaxmix.studies.analysis import Analysis, Chunk, analyse
from jaxmix.studies.covariates import Covariate
from jaxmix.studies.description import digest
from jaxmix.studies.grid import Point, label
from jaxmix.studies.loss import read_loss
from jaxmix.studies.nested import NestedTest, comparable, on_one_footing
from jaxmix.studies.recipes import Recipe
from jaxmix.studies.replicates import Replicates, Samplers

_RESPONSE, _COVARIATES, _LOSS, _TYPICAL, _BOOTSTRAP = range(5)
_TYPICAL_AMONG = 64
_BOOTSTRAP_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Scenario:
    """All that a worker needs. Scenarios with the same `setup_key` differ only in how responses are drawn."""

    number: int
    point: Point
    seed: tuple[int, ...]
    setup_key: str
    analysis: Analysis
    design: Recipe
    covariates: dict[str, Any]
    missing: dict[str, Any]
    model: Recipe | None
    candidates: dict[str, Recipe]
    params: Any
    generator: tuple[Callable[..., Any], dict[str, Any]] | None
    truth: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(f"{name} = {label(value)}" for name, value in self.point.items())

    def stated_truth(self, candidate: str) -> dict[str, float]:
        """The true values stated for all candidates, and those in a table under this one's name."""
        values: dict[str, float] = {}
        for name, value in self.truth.items():
            if not isinstance(value, Mapping):
                values.setdefault(name, keys.number(value, f"truth.{name}"))
            elif keys.choice(name, "A table in truth", self.candidates) == candidate:
                values |= {term: keys.number(number, f"truth.{name}.{term}") for term, number in value.items()}
        return values


class Setup:
    """A design with its models, prepared once for all the scenarios that share them."""

    def __init__(self, scenario: Scenario) -> None:
        layout = recipes.build_design(scenario.design)
        self.covariates = {name: Covariate(name, options, layout) for name, options in scenario.covariates.items()}
        self.design = layout.assign(**{name: c.example(i) for i, (name, c) in enumerate(self.covariates.items())})
        # A replicate loses the rows that draw a weight of zero, but the models must be built on all of them.
        weights = [recipe.get("weights") for recipe in [scenario.model or {}, *scenario.candidates.values()]]
        for name in self.covariates.keys() & {name for name in weights if isinstance(name, str)}:
            self.design[name] = self.design[name].replace(0, 1)
        missing = keys.arguments(read_loss, scenario.missing, "missing", given=["design", "drawn"])
        self.loss = read_loss(self.design, self.covariates, **missing)

        self._latest: tuple[int, Placed[Samplers]] | None = None
        self._built: dict[str, Model] = {}
        self._by_key: dict[str, tuple[Model, Recipe]] = {}
        self.model = None if scenario.model is None else self._build(scenario.model, "model")
        self.candidates = {name: self._build(r, f"candidates.{name}") for name, r in scenario.candidates.items()}
        self._check_inputs(scenario)
        self.on_true_scale = {
            name: recipes.shares_parameters(scenario.model, scenario.candidates[name], (self.model, candidate))
            for name, candidate in self.candidates.items()
            if scenario.model is not None and self.model is not None
        }
        compared = self.candidates if scenario.analysis.criteria else {}
        with keys.at_key("candidates"):
            models, notes = comparable(compared.values())
        self.comparable = dict(zip(compared, models, strict=True))
        self.tests = {
            pair: NestedTest(pair, self.candidates[pair.smaller], self.candidates[pair.larger], scenario.analysis.df)
            for pair in scenario.analysis.lrt
        }
        notes = [*notes, *chain.from_iterable(model.estimand_notes for model in self.candidates.values())]
        self.notes = list(dict.fromkeys(chain(notes, *(test.notes for test in self.tests.values()))))

    def _build(self, recipe: Recipe, key: str) -> Model:
        if (name := digest(recipe)) not in self._built:
            self._built[name] = recipes.build_model(recipe, self.design, key)
            recipes.check_uses_every_row(self._built[name], self.design, key)
        self._by_key[key] = self._built[name], recipe
        return self._built[name]

    def _check_inputs(self, scenario: Scenario) -> None:
        for name in self.covariates if scenario.generator is None else ():
            if not any(name in model.rows.frame for model in self._built.values()):
                raise ModelError(f"covariates.{name} is a column that no model uses.")
        for name, model in self.candidates.items():
            # Left to learn them from each chunk, the model would have other parameters where a rare one is absent.
            if getattr(model, "categories", ()) is None:
                raise ModelError(
                    f"The model '{name}' needs the key 'categories', such as [1, 2, 3, 4], since a replicate may lack "
                    "some of them."
                )
        scales = {key: recipes.response_scale(*built) for key, built in self._by_key.items()}
        stated = [(key, scale) for key, scale in scales.items() if scale is not None]
        for key, scale in stated:
            if scale != stated[0][1]:
                raise ModelError(
                    f"{key} transforms its response otherwise than {stated[0][0]}. Every model is fitted to the "
                    "simulated values as they are, so give them all the same left side."
                )
        ones = np.ones(len(self.design))
        counts = {key: model.response_form.to_counts(ones) for key, (model, _) in self._by_key.items()}
        for key, other in pairwise(counts):
            if not np.array_equal(counts[key], counts[other]):
                raise ModelError(
                    f"{key} and {other} do not take their response as proportions of the same trials. Every model is "
                    "fitted to the simulated values as they are, so give them all the same left side and weights."
                )

    def check(self, scenario: Scenario) -> None:
        """Refuse unusable parameters and true values, and such tests as are plainly wrong without a fit."""
        values = self.model_values(scenario)
        for name in self.candidates:
            scenario.stated_truth(name)
        terms = [[*getattr(own, "names", values if own is self.model else ())] for own in self.candidates.values()]
        if all(terms):
            known = zip(self.candidates.values(), terms, strict=True)
            questions.check_tests(scenario.analysis.listed, [(m, [*own, *m.joint_tests]) for m, own in known])

    def sure_terms(self, scenario: Scenario) -> set[str]:
        """The terms that the fits are known to have. Only a fit tells whether there are others."""
        names = chain.from_iterable(getattr(model, "names", ()) for model in self.candidates.values())
        return {*names, *self.model_values(scenario), *scenario.analysis.test_names}

    def model_values(self, scenario: Scenario) -> dict[str, float]:
        if self.model is None or scenario.params is None:
            return {}
        with keys.at_key("params"):
            return self.model.true_values(scenario.params)

    def draw(self, scenario: Scenario, start: int, count: int) -> Datasets:
        """Draw replicates `start` to `start + count - 1`, which are the same however they are split."""
        covariates: Mapping[str, Any] = {
            name: covariate.draw(count, [*scenario.seed, _COVARIATES, index], start)
            for index, (name, covariate) in enumerate(self.covariates.items())
        }
        seed, observed = [*scenario.seed, _RESPONSE], None
        if scenario.generator is not None:
            with keys.at_key("generator"):
                responses, covariates, observed = self._generate(
                    scenario, seed, range(start, start + count), covariates
                )
        else:
            assert self.model is not None
            with keys.at_key("params"):
                used = _used_by(self.model, covariates)
                responses = self.model.simulate(scenario.params, count, seed, start=start, covariates=used)
        if self.loss is not None:
            outcome = responses.reshape(count, len(self.design), -1)[:, :, -1].T.astype(float)
            kept = self.loss.observed(outcome, stream_key(scenario.seed, _LOSS), start).T
            observed = kept if observed is None else kept & observed
        return Datasets(responses, covariates, observed)

    def compiles(self, scenario: Scenario) -> bool:
        """Whether the replicates can be drawn and fitted without leaving compiled code."""
        levels = {name: covariate.levels for name, covariate in self.covariates.items()}
        in_python = scenario.generator is not None or not all(c.sampler for c in self.covariates.values())
        return not in_python and all(model.has_pipeline(levels) for model in self._built.values())

    def replicates(self, scenario: Scenario, start: int, count: int) -> Replicates:
        """The datasets of `draw` as a source that compiled code draws. The setup must be one that `compiles`."""
        latest = self._latest
        if latest is None or latest[0] != scenario.number:
            latest = self._latest = scenario.number, self._samplers(scenario)
        return Replicates(latest[1], start, count)

    def _samplers(self, scenario: Scenario) -> Placed[Samplers]:
        assert self.model is not None
        key = partial(stream_key, scenario.seed)
        columns: Any = {name: (c.sampler, key(_COVARIATES, i)) for i, (name, c) in enumerate(self.covariates.items())}
        with keys.at_key("params"):
            responses = self.model.sampler(scenario.params, self.covariates), key(_RESPONSE)
        return Placed(Samplers(columns, responses, None if self.loss is None else (self.loss, key(_LOSS))))

    def _generate(self, scenario: Scenario, seed: list[int], numbers: range, drawn: Mapping[str, Any]) -> Datasets:
        """Call the user's function once per replicate, with a stream and a design of that replicate's own."""
        assert scenario.generator is not None
        function, arguments = scenario.generator
        results = []
        for row, number in enumerate(numbers):
            design = self.design.assign(**{name: values[row] for name, values in drawn.items()})
            result = function(generator(seed, number), design, **arguments)
            parts = result if isinstance(result, Mapping) else {"y": result}
            results.append(keys.table(parts, "result", ["y"], ["observed", *map(str, self.design.columns)]))
        columns = {name: np.stack([np.asarray(result[name]) for result in results]) for name in results[0]}
        for name, values in columns.items():
            if values.shape[1:2] != (len(self.design),):
                raise DataError(f"'{name}' needs a value for each of {len(self.design)} rows, not {values.shape[1:]}.")
        responses, observed = columns.pop("y"), columns.pop("observed", None)
        return Datasets(responses, {**drawn, **columns}, None if observed is None else present_rows(observed))

    def fit(self, scenario: Scenario, datasets: Datasets | Replicates) -> Chunk:
        """Fit every candidate to the datasets."""
        fitted: dict[int, BatchFit] = {}

        def fit_once(name: str, model: Model) -> BatchFit:
            if id(model) not in fitted:
                with keys.at_key(f"Fitting '{name}'"):
                    fitted[id(model)] = _fit_many(model, datasets)
            return fitted[id(model)]

        batches = {name: fit_once(name, model) for name, model in self.candidates.items()}

        def compared(models: Mapping[str, Model]) -> list[BatchFit]:
            return on_one_footing([batches[name] for name in models], lambda: [*starmap(fit_once, models.items())])

        comparable = dict(zip(self.comparable, compared(self.comparable), strict=True))
        p_values = {}
        for pair in scenario.analysis.lrt:
            test = self.tests[pair]
            smaller, larger = compared({pair.smaller: test.smaller, pair.larger: test.larger})
            bootstrap = partial(self._bootstrap, scenario, test)
            p_values[pair] = test.p(smaller, larger, partial(fit_once, pair.larger), scenario.number, bootstrap)
        from_model = self.model_values(scenario)
        terms = {term: None for batch in batches.values() for term in [*batch.names, *batch.parameters]}

        def true_values(name: str, batch: BatchFit) -> dict[str, float]:
            stated = scenario.stated_truth(name)
            for term in stated:
                keys.choice(term, "A key of truth", [*terms, *scenario.analysis.test_names])
            if not from_model or not self.on_true_scale[name]:
                return stated
            # A candidate with all the true terms and more has zero for the rest.
            coefficients = scenario.params.get("coef", {})
            contains = len(coefficients) and set(coefficients.keys()) <= set(batch.names)
            return {**dict.fromkeys(batch.names if contains else (), 0.0), **from_model, **stated}

        return analyse(scenario.analysis, batches, comparable, p_values, true_values)

    def _bootstrap(self, scenario: Scenario, test: NestedTest) -> NullDistribution:
        """Draw from a typical fit of the smaller model, with the scenario's fresh covariates and lost rows."""
        params, step = self._typical_params(scenario, test.smaller), _BOOTSTRAP_VALUES_AT_ONCE // len(self.design) + 1
        own, statistics = replace(scenario, seed=(*scenario.seed, _BOOTSTRAP)), []
        for start in range(0, BOOTSTRAP_DATASETS, step):
            count = min(step, BOOTSTRAP_DATASETS - start)
            drawn, covariates, observed = self.draw(own, start, count)
            observed = without_missing(observed, drawn)
            used = partial(_used_by, covariates=covariates)
            responses = test.smaller.simulate(params, count, own.seed, start=start, covariates=used(test.smaller))
            both = (m.fit_many(responses, covariates=used(m), observed=observed) for m in (test.smaller, test.larger))
            statistics.append(null_statistics(*both))
        return bootstrap_distribution(np.concatenate(statistics))

    def _typical_params(self, scenario: Scenario, model: Model) -> Any:
        """The model's estimates for that one of a few datasets whose estimates rank nearest to the middle."""
        # A single fit has the design's own covariates.
        fixed = copy.copy(self)
        fixed.covariates = {}
        responses = fixed.draw(replace(scenario, seed=(*scenario.seed, _TYPICAL)), 0, _TYPICAL_AMONG).responses
        # A single fit takes no gaps, so a generator's are filled from the neighbouring datasets or rows.
        if without_missing(None, responses) is not None:
            table = pd.DataFrame(responses.reshape(len(responses), -1)).ffill().bfill().ffill(axis=1).bfill(axis=1)
            responses = table.to_numpy().reshape(responses.shape)
        batch = model.fit_many(responses)
        ranks = pd.DataFrame(np.column_stack([batch.coef, *batch.parameters.values()]))[batch.converged].rank()
        if ranks.empty:
            raise ModelError(f"lrt: The smaller model fits none of {_TYPICAL_AMONG} datasets, so it has no bootstrap.")
        return model.fit(responses[((ranks - ranks.median()) ** 2).sum(axis=1).idxmin()]).params

    def frame(self, scenario: Scenario, replicate: int) -> pd.DataFrame:
        """One replicate as data: the design with its covariates and response, less the rows that it lost."""
        responses, covariates, observed = self.draw(scenario, replicate, 1)
        columns = responses[0].reshape(len(self.design), -1).T
        frame = self.design.assign(**{name: values[0] for name, values in covariates.items()})
        frame = frame.astype({name: self.design[name].dtype for name in self.covariates})
        frame = recipes.with_response(frame, columns, *next(iter(self._by_key.values())))
        return frame if observed is None else frame[observed[0]]


def _fit_many(model: Model, datasets: Datasets | Replicates) -> BatchFit:
    if isinstance(datasets, Replicates):
        return model.fit_source(datasets, on_device=True)
    covariates = _used_by(model, datasets.covariates)
    return model.fit_many(datasets.responses, covariates=covariates, observed=datasets.observed)


def _used_by(model: Model, covariates: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]] | None:
    return {name: values for name, values in covariates.items() if name in model.rows.frame} or None
