"""Stage one of a batch: the active factors, and what stage two must reach."""

from typing import Any, NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.screening.beam import WIDTH, search_depth
from jaxmix.screening.estimate import MainEffects, main_effects
from jaxmix.screening.experiment.split import Split
from jaxmix.screening.experiment.terms import PARENTS_NEEDED, Terms, admitted
from jaxmix.screening.selection.critical import critical_f
from jaxmix.screening.selection.datasets import Dataset, Datasets
from jaxmix.screening.selection.options import Options
from jaxmix.screening.working import WorkingTests, working_tests

_FULL_QUADRATIC_FACTORS = 3
_FULL_QUADRATIC_TERMS = 6
_MOST_BY_DEFAULT = 32
SEARCHES_ON_HOST = 256
"""So many searches for a working model take NumPy less time than compiling takes."""
_CLEAR = 0.2
"""A factor is clearly active at this share of the level."""


class StageOne(NamedTuple):
    """`first_order` marks the intercept, the blocks and the active factors, or nothing if the runs cannot be analysed.

    Stage two has `count` candidates and may take `limit` of them. It ends once k terms leave less than `enough[k]`,
    and is `wanting` if it does not end at none. `even` is its response in a fold-over. A ranking of the main effects
    is `overruled` where it drops one that is clearly active in the working model.
    """

    first_order: AnyArray
    count: AnyArray
    limit: AnyArray
    enough: AnyArray
    wanting: AnyArray
    even: AnyArray = None
    overruled: AnyArray | None = None
    main: MainEffects | None = None
    working: WorkingTests | None = None


class _Rules(NamedTuple):
    """The options as arrays. `main`, `clear` and `second` hold critical values of F."""

    main: AnyArray
    clear: AnyArray
    second: AnyArray
    parents: AnyArray
    needed: AnyArray
    incidence: AnyArray | None


def stage_one(data: Datasets, split: Split | None, terms: Terms, options: Options) -> StageOne:
    """Test against the error of a `split`, whose arrays may have a first axis for the datasets, or in a working model.

    Either all the splits have an error, or none has. The tests themselves are kept only for a single dataset.
    """
    runs, factors = data.y.shape[1], len(terms.main_names)
    depth, searches = search_depth(runs - terms.forced, factors), split is None or not split.error_df.any()
    numerator_df = depth if split is None else runs // 2 if split.even_df.ndim else int(split.even_df)
    second = critical_f(numerator_df, runs, options.alpha_second)
    rules = _Rules(
        critical_f(1, runs, options.alpha_main)[1],
        critical_f(1, runs, options.alpha_main * _CLEAR)[1],
        np.ones_like(second) if options.stop == "rmse" else second,
        terms.parents,
        PARENTS_NEEDED[options.heredity],
        terms.incidence if searches else None,
    )
    floats = 4 * factors**2 + searches * WIDTH * (2 * depth * runs + 8 * len(terms))
    static: dict[str, Any] = {"max_terms": options.max_terms, "keep": data.whole == 1}
    static["most_on_host"] = SEARCHES_ON_HOST * searches
    if split is None:
        return data.run(_by_working_model, {"rules": rules}, {}, floats, depth=depth, **static)
    static["room"] = _most_terms(np.int64(numerator_df), np.arange(factors + 1), options.max_terms).max().item()
    static["orthogonal"] = not np.triu(split.information, 1).any()
    if split.error_df.ndim:
        floats += sum(array[0].size for array in split)
        return data.run(_by_split, {"rules": rules}, {"split": split}, floats, **static)
    return data.run(_by_split, {"rules": rules, "split": split}, {}, floats, **static)


def _by_split(
    one: Dataset, split: Split, rules: _Rules, max_terms: int | None, room: int, orthogonal: bool, keep: bool
) -> StageOne:
    xp, response, working = namespace(one.y), one.response, None
    if rules.incidence is not None:
        working = working_tests(one.columns(), response.y, response.floor, rules.incidence, rules.main)
    confirmed = True if working is None else working.active
    critical = rules.main[split.error_df]
    main = main_effects(split, response.y, response.floor, critical, working is not None, orthogonal, confirmed)
    count, active = admitted(main.active, rules.parents, rules.needed).sum(), main.active.sum()
    limit = xp.minimum(count, _most_terms(split.even_df, active, max_terms))
    left_df = xp.maximum(split.even_df - np.arange(max(room, 1) + 1), 1)
    enough = _allowed_lack_of_fit(rules, left_df, main.pooled_ss, split.error_df + len(main.active) - active)
    wanting = (limit > 0) & ((main.even**2).sum() >= enough[0])
    found = StageOne(_first_order(one, rules, main.active), count, limit, enough, wanting, main.even)
    if working is not None:
        is_clear = working.active & (working.estimate**2 > rules.clear[working.df] * working.variance)
        found = found._replace(overruled=(is_clear & ~main.active).any())
    return found._replace(main=main, working=working) if keep else found


def _by_working_model(one: Dataset, rules: _Rules, max_terms: int | None, depth: int, keep: bool) -> StageOne:
    """The working model's second-order terms take the place of the even part, so a subset is tested against them."""
    xp, response = namespace(one.y), one.response
    tests = working_tests(one.columns(), response.y, response.floor, rules.incidence, rules.main)
    count = admitted(tests.active, rules.parents, rules.needed).sum()
    most = tests.products + xp.minimum(tests.pooled_df - 1, 0)
    limit = xp.minimum(xp.minimum(count, most), depth if max_terms is None else min(max_terms, depth))
    left_df = xp.maximum(tests.products - np.arange(depth + 1), 0)
    enough = tests.pooled_ss + _allowed_lack_of_fit(rules, left_df, tests.pooled_ss, tests.pooled_df)
    first_order = _first_order(one, rules, tests.active) & tests.possible
    found = StageOne(first_order, count, limit, enough, tests.possible & (limit > 0))
    return found._replace(working=tests) if keep else found


def _first_order(one: Dataset, rules: _Rules, active: AnyArray) -> AnyArray:
    forced = len(one.all_columns) - len(active) - len(rules.parents)
    return namespace(active).concatenate([np.ones(forced, bool), active])


def _allowed_lack_of_fit(rules: _Rules, df: AnyArray, error_ss: AnyArray, error_df: AnyArray) -> AnyArray:
    error_df = namespace(error_ss).maximum(error_df, 1)
    return rules.second[df, error_df] * df * error_ss / error_df


def _most_terms(even_df: AnyArray, active: AnyArray, max_terms: int | None) -> AnyArray:
    """Half the even degrees of freedom, or the full quadratic model in a few factors, unless the user says."""
    xp = namespace(even_df, active)
    if max_terms is not None:
        return xp.minimum(even_df, min(max_terms, np.iinfo(np.int32).max))
    full = xp.where(active <= _FULL_QUADRATIC_FACTORS, xp.minimum(even_df, _FULL_QUADRATIC_TERMS), 0)
    return xp.maximum(xp.minimum(even_df // 2, _MOST_BY_DEFAULT), full)
