"""Which tests made a folder's results, so that it never gains replicates with others.

A manifest's `test_methods` has the `df` of each kind of test that its study makes: "adjusted" for generalized and
marginalized models, "lrt" for the likelihood ratio of coefficients, and "other" for the other regressions.
"""

from collections.abc import Mapping
from typing import Any

EARLIER = "earlier"
"""The `df` of a study that goes on with the tests of a folder that states none."""

_EARLIER = {"adjusted": "asymptotic", "lrt": "asymptotic", "other": "satterthwaite"}
_NOTE = (
    "These results have the tests of an earlier jaxmix, which reject too often where clusters are few. For those that "
    "hold their level, run the study in a new folder."
)


def have_changed(held: Mapping[str, Any], methods: Mapping[str, str]) -> bool:
    """Whether the results under the manifest `held` come from other tests than these."""
    before = held.get("test_methods", _EARLIER)
    return any(before.get(kind, method) != method for kind, method in methods.items())


def df_of(kind: str, df: str) -> str:
    """That of one kind of test, in a study whose `df` may be `EARLIER`."""
    return _EARLIER[kind] if df == EARLIER else df


def kind_of(model: Any) -> str:
    """That of a regression's tests."""
    return "adjusted" if model.adjusts_tests else "other"


def may_keep_earlier(held: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """A folder of an earlier jaxmix goes on with its own tests, unless the study asks for others."""
    is_earlier = "test_methods" not in held or held.get("has_earlier_tests", False)
    return is_earlier and "df" not in manifest["specification"]


def as_earlier(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that make a manifest describe such a folder."""
    methods = {kind: _EARLIER[kind] for kind in manifest["test_methods"]}
    return {"test_methods": methods, "notes": [*manifest["notes"], _NOTE], "has_earlier_tests": True}
