"""Mixed models, marginalized panel models, screening designs and mediation, fitted in batches with JAX.

Names are imported on first use, so `import jaxmix` loads neither JAX nor pandas.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors and type checkers, which cannot follow __getattr__.
    from jaxmix.datasets import dataset as dataset
    from jaxmix.errors import ConvergenceWarning as ConvergenceWarning
    from jaxmix.errors import DataError as DataError
    from jaxmix.errors import DataWarning as DataWarning
    from jaxmix.errors import FormulaError as FormulaError
    from jaxmix.errors import JaxmixError as JaxmixError
    from jaxmix.errors import JaxmixWarning as JaxmixWarning
    from jaxmix.errors import ModelError as ModelError
    from jaxmix.errors import SizeLimitError as SizeLimitError
    from jaxmix.io.files import read_table as read_table
    from jaxmix.marginalized import AR1 as AR1
    from jaxmix.marginalized import MREM as MREM
    from jaxmix.marginalized import Cholesky as Cholesky
    from jaxmix.marginalized import Independence as Independence
    from jaxmix.marginalized import RandomIntercept as RandomIntercept
    from jaxmix.marginalized import Transition as Transition
    from jaxmix.marginalized import household_panel as household_panel
    from jaxmix.marginalized import mrem as mrem
    from jaxmix.marginalized.gee.model import GEE as GEE
    from jaxmix.marginalized.gee.model import gee as gee
    from jaxmix.mediation import Mediation as Mediation
    from jaxmix.mediation import mediate as mediate
    from jaxmix.mixed import GLMM as GLMM
    from jaxmix.mixed import LMM as LMM
    from jaxmix.mixed import glmer as glmer
    from jaxmix.mixed import lmer as lmer
    from jaxmix.mixed import mmrm as mmrm
    from jaxmix.mixed.relatedness.pedigree import pedigree as pedigree
    from jaxmix.numerics.compilation import enable_cache as enable_cache
    from jaxmix.results.comparison import compare as compare
    from jaxmix.results.comparison import lrt as lrt
    from jaxmix.results.tables.layout import table as table
    from jaxmix.screening.design import dsd as dsd
    from jaxmix.screening.model import Screening as Screening
    from jaxmix.screening.model import screen as screen
    from jaxmix.screening.results.settings import best_settings as best_settings
    from jaxmix.screening.results.settings import plot_profiles as plot_profiles
    from jaxmix.studies import layouts as layouts
    from jaxmix.studies.runner import load_study as load_study
    from jaxmix.studies.runner import study as study
    from jaxmix.studies.size_search import sample_size as sample_size

__version__ = "0.3.0"

_NAMES_BY_MODULE = {
    "errors": [
        "JaxmixError",
        "DataError",
        "FormulaError",
        "ModelError",
        "SizeLimitError",
        "JaxmixWarning",
        "ConvergenceWarning",
        "DataWarning",
    ],
    "numerics.compilation": ["enable_cache"],
    "io.files": ["read_table"],
    "datasets": ["dataset"],
    "results.comparison": ["compare", "lrt"],
    "results.tables.layout": ["table"],
    "mixed": ["LMM", "lmer", "mmrm", "GLMM", "glmer"],
    "mixed.relatedness.pedigree": ["pedigree"],
    "marginalized": [
        "MREM",
        "mrem",
        "RandomIntercept",
        "AR1",
        "Cholesky",
        "Transition",
        "Independence",
        "household_panel",
    ],
    "marginalized.gee.model": ["GEE", "gee"],
    "screening": ["Screening", "screen", "dsd", "best_settings", "plot_profiles"],
    "mediation": ["Mediation", "mediate"],
    "studies.runner": ["study", "load_study"],
    "studies.size_search": ["sample_size"],
    "studies": ["layouts"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'jaxmix' has no attribute {name!r}")
    globals()[name] = getattr(__import__(f"jaxmix.{_MODULE_BY_NAME[name]}", fromlist=[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
