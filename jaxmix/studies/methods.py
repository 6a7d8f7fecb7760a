"""Which tests made a folder's results, so that it never gains replicates with others.

A manifest's `test_methods` has the `df` of each kind of test that its study makes: "adjusted" for generalized and
marginalized models, "lrt" for the likelihood ratio of coefficients, and "other" for the other regressions.
"""

from collections.abc import Mapping
from typing import Any

# Those of a folder that states none.
_EARLIER = {"adjusted": "asymptotic", "lrt": "asymptotic", "other": "satterthwaite"}
_NOTE = (
    "These results have the tests of an earlier jaxmix, which reject too often where clusters are few. For those that "
    "hold their level, run the study in a new folder."
)


def have_changed(held: Mapping[str, Any], methods: Mapping[str, str]) -> bool:
    """Whether the results under the manifest `held` come from other tests than these."""
    before = held.get("test_methods", _EARLIER)
    return any(before.get(kind, method) != method for kind, method in methods.items())


def refusal(held: Mapping[str, Any], methods: Mapping[str, str], is_finished: bool) -> str | None:
    """A finished folder of an earlier jaxmix may still be shown, with its own tests."""
    if "test_methods" in held and not held.get("has_earlier_tests"):
        return "holds a different study (it differs in df)"
    if is_finished:
        return None
    advice = ' (to go on with those, give df = "asymptotic")' * all(_EARLIER[kind] == "asymptotic" for kind in methods)
    return f"holds this study with the tests of an earlier jaxmix, which made no allowance for few clusters{advice}"


def as_earlier(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that make a manifest describe such a folder."""
    methods = {kind: _EARLIER[kind] for kind in manifest["test_methods"]}
    return {"test_methods": methods, "notes": [*manifest["notes"], _NOTE], "has_earlier_tests": True}
