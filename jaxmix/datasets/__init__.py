"""Small tables, so that every example runs as it stands."""

from pathlib import Path

import pandas as pd

from jaxmix.errors import check_choice
from jaxmix.io.files import read_table

CREDITS = {
    "dyestuff": "Davies and Goldsmith (1972), Statistical Methods in Research and Production, as in R's lme4",
    "dyestuff2": "Box and Tiao (1973), Bayesian Inference in Statistical Analysis, as in R's lme4",
    "insomnia": "Simulated: a trial of a therapy that lengthens sleep by easing worry, the more so under stress",
    "iris": "Anderson (1935) and Fisher (1936), as in R's datasets",
    "pastes": "Davies and Goldsmith (1972), Statistical Methods in Research and Production, as in R's lme4",
    "penicillin": "Davies and Goldsmith (1972), Statistical Methods in Research and Production, as in R's lme4",
    "sleepstudy": "Belenky et al. (2003), Journal of Sleep Research 12, as in R's lme4; the weights w are made up",
    "trial": "Simulated: a two-arm trial with four visits, dropout and missed visits",
}


def dataset(name: str) -> pd.DataFrame:
    """Load a shipped table. Its source is in `attrs["credit"]`."""
    check_choice("dataset", name, CREDITS)
    table = read_table(Path(__file__).with_name(f"{name}.csv")).reset_index(drop=True)
    table.attrs["credit"] = CREDITS[name]
    return table
