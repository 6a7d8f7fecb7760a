"""Checking a study against a folder of format 1, which has the specification as stated and hashes of its data."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.errors import DataError
from jaxmix.results.model import Model
from jaxmix.studies.description import OPAQUE, by_name, describe, digest, is_plain
from jaxmix.studies.sketches import agree
from jaxmix.studies.specification import COMPUTED, Specification

_DATA = ("DataFrame", "Series", "ndarray")


def changed_keys(held: Mapping[str, Any], study: Specification, tolerance: float) -> list[str]:
    """The keys whose stated values, or whose data in memory or in files, are not those of the manifest `held`."""
    before, now = held["specification"], describe(study.stated, opaque=_by_hash)
    changed = [
        key
        for key in COMPUTED
        if key != "seed"
        and not (
            agree(before.get(key), now.get(key), tolerance * (key != "grid"))
            and list(_objects(before.get(key))) == list(_objects(now.get(key)))
            and (key in ("params", "truth") or _key_order(before.get(key)) == _key_order(now.get(key)))
        )
    ]
    if changed or _has_fitted_pilot(before):
        return changed
    stated = {key: before[key] for key in COMPUTED if key in before} | {"seed": held["seed"]}
    same_files = not study.files or digest([stated, study.files], _by_hash) == held["identity"]
    return [] if same_files else ["its data files"]


def runs_python(held: Mapping[str, Any]) -> bool:
    """Whether the study holds functions or other objects, which can be judged only by their results."""
    return any(name not in _DATA for name, _ in _objects(held["specification"]))


def check_approximations(candidates: Mapping[str, Model]) -> None:
    """Refuse to add to replicates that were fitted by Laplace's approximation, which the default may now leave."""
    for name, model in candidates.items():
        if getattr(model, "refines_laplace", False):
            raise DataError(
                f"The folder's replicates of '{name}' were fitted by Laplace's approximation, where this jaxmix may "
                "integrate more exactly, so none can be added. jaxmix.load_study reads it as it is. To go on, choose "
                "another folder."
            )


def _has_fitted_pilot(stated: Mapping[str, Any]) -> bool:
    """Such a study's identity took in the inner state of the fit, so it cannot be computed again."""
    return not is_plain(stated.get("pilot")) and stated["pilot"].get(OPAQUE) not in (None, *_DATA)


def _key_order(described: Any) -> list[Any]:
    """The order of keys decides which factor is nested in which, and how scenarios are numbered."""
    if isinstance(described, dict):
        return [(key, _key_order(item)) for key, item in described.items()]
    return list(map(_key_order, described)) if isinstance(described, list) else []


def _objects(described: Any) -> Iterator[tuple[str, str | None]]:
    """The name of each Python object, with the hash of those that are data."""
    if isinstance(described, dict) and OPAQUE in described:
        yield described[OPAQUE], described["sha256"] if described[OPAQUE] in _DATA else None
    elif isinstance(described, dict | list):
        for item in described.values() if isinstance(described, dict) else described:
            yield from _objects(item)


def _by_hash(value: Any) -> dict[str, Any]:
    if by_name(value)[OPAQUE] not in _DATA or not isinstance(value, pd.DataFrame | pd.Series | np.ndarray):
        return {**by_name(value), "sha256": None}
    content = [[name, _cells(c)] for name, c in value.items()] if isinstance(value, pd.DataFrame) else _cells(value)
    return {**by_name(value), "sha256": digest(content)}


def _cells(values: Any) -> list[Any]:
    cells = pd.Series(values.ravel() if isinstance(values, np.ndarray) else values)
    levels = list(map(str, cells.cat.categories)) if cells.dtype == "category" else None
    hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
    return [values.shape, levels, hashlib.sha256(hashes.tobytes()).hexdigest()]
