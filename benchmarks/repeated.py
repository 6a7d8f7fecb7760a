"""Residual covariances beside R's mmrm and nlme.

    [MMRM_RSCRIPT=path] python -m benchmarks.repeated

`MMRM_RSCRIPT` names the Rscript that has mmrm, if that on the path lacks it. The published tables are timed where
`JAXMIX_REFERENCE` names the reference answers.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmix as jm
from benchmarks.timing import SEED, Ratio, best_time, fresh_process, print_ratios

FORMULA, RESIDUAL = "y ~ base + arm * visit", "us(visit | id)"


def trial(
    subjects: int, visits: int, datasets: int, dropout: float, missed: float = 0.0
) -> tuple[pd.DataFrame, np.ndarray]:
    """A design, and responses in which subjects drop out after each visit, and miss others."""
    rng, (who, visit) = np.random.default_rng(SEED), np.divmod(np.arange(subjects * visits), visits)
    design = pd.DataFrame({"id": who, "visit": [f"v{own:02}" for own in visit], "arm": np.where(who % 2, "b", "a")})
    design["base"] = rng.normal(size=subjects)[who]
    lags, model = abs(np.arange(visits) - np.arange(visits)[:, None]), jm.LMM(FORMULA, design, residual=RESIDUAL)
    residual = {"sd": np.linspace(1, 2, visits), "cor": 0.3 + 0.7 * 0.7**lags}
    responses = model.simulate({"coef": dict.fromkeys(model.names, 0.1), "residual": residual}, datasets, SEED)
    responses[
        (visit >= rng.geometric(dropout, (datasets, subjects))[:, who]) | (rng.random(responses.shape) < missed)
    ] = np.nan
    return design, responses


def in_r(frame: pd.DataFrame, call: str, repeats: int, after: str = "") -> tuple[float, float]:
    """The shortest time of a fit of the data `d`, with what comes `after`, and its log-likelihood."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(file := Path(folder) / "data.csv", index=False)
        code = f"""
            d <- read.csv('{file}', stringsAsFactors = TRUE); if (!is.null(d$id)) d$id <- factor(d$id)
            times <- sapply(1:{repeats}, function(i) {{
                start <- Sys.time(); fit <<- {call}; {after}
                as.numeric(Sys.time() - start, units = 'secs') }})
            cat(format(c(min(times), as.numeric(logLik(fit))), digits = 12))"""
        seconds, loglik = fresh_process([os.environ.get("MMRM_RSCRIPT", "Rscript"), "-e", code]).output.split()
    return float(seconds), float(loglik)


def batches() -> list[Ratio]:
    ratios = []
    for name, missed, target in [("dropout", 0.0, 100), ("dropout and missed visits", 0.05, None)]:
        design, responses = trial(200, 6, 2048, 0.06, missed)
        model, last = jm.LMM(FORMULA, design, residual=RESIDUAL), {"arm[T.b]": 1, "arm[T.b]:visit[T.v05]": 1}
        ours = best_time(lambda: model.fit_many(responses).contrast(last), 2) / len(responses)  # noqa: B023
        test = "mmrm::df_1d(fit, as.numeric(names(coef(fit)) %in% c('armb', 'armb:visitv05')))"
        theirs, loglik = in_r(design.assign(y=responses[0]), f"mmrm::mmrm({FORMULA} + {RESIDUAL}, d)", 6, test)
        assert loglik < model.fit_many(responses[:1]).loglik[0] + 1e-6
        ratios.append(Ratio(f"us, 200 × 6 with {name}, in a batch, with a test", ours, "mmrm", theirs, target))
    return ratios


def published(folder: Path) -> list[Ratio]:
    fev, bcva, ovary = (pd.read_csv(folder / name) for name in ["fev.csv", "bcva.csv.gz", "ovary.csv"])
    bcva["USUBJID"] = "s" + bcva["USUBJID"].astype(str)
    of_fev = "FEV1 ~ RACE + SEX + ARMCD * AVISIT + us(AVISIT | USUBJID)"
    of_bcva, mean = "BCVA_CHG ~ BCVA_BL + RACE + ARMCD * AVISIT + us(AVISIT | USUBJID)", "follicles ~ sine + cosine"
    adjusted = f"mmrm::mmrm({of_bcva}, d, method = 'Kenward-Roger', vcov = 'Kenward-Roger-Linear')"
    by_nlme = f"nlme::lme({mean}, d, ~ 1 | Mare, correlation = nlme::corAR1())"
    works = [
        ("fev, us", fev, lambda: jm.mmrm(of_fev, fev), None, f"mmrm::mmrm({of_fev}, d)", 10, 2),
        ("bcva, us", bcva, lambda: jm.mmrm(of_bcva, bcva), None, f"mmrm::mmrm({of_bcva}, d)", 2, 5),
        ("bcva, us, Kenward-Roger", bcva, lambda: jm.mmrm(of_bcva, bcva), "kenward_roger", adjusted, 1, 10),
        (
            "ovary, ar1",
            ovary,
            lambda: jm.lmer(f"{mean} + (1 | Mare)", ovary, residual="ar1(visit | Mare)"),
            None,
            by_nlme,
            20,
            2,
        ),
    ]
    ratios = []
    for name, frame, fit, df, call, repeats, target in works:
        ours = best_time(lambda: fit().table(df) if df else fit().se, seconds=0.5)  # noqa: B023
        theirs, loglik = in_r(frame, call, repeats)
        assert -1e-6 < fit().loglik - loglik < 1e-3
        ratios.append(Ratio(name, ours, call.partition(":")[0], theirs, target))
    return ratios


def growth() -> list[Ratio]:
    ratios = []
    for subjects, visits in [(2000, 6), (20_000, 6), (200_000, 6), (1000, 20)]:
        design, responses = trial(subjects, visits, 1, 0.3 / visits, 0.05)
        frame = design.assign(y=responses[0])
        ours = best_time(lambda: jm.lmer(FORMULA, frame, residual=RESIDUAL).table("kenward_roger"), 1)  # noqa: B023
        ratios.append(Ratio(f"us, {subjects:,} × {visits}, Kenward-Roger", ours))
    return ratios


def ratios() -> list[Ratio]:
    folder = os.environ.get("JAXMIX_REFERENCE")
    return [*batches(), *(published(Path(folder) / "covariance" / "data") if folder else ()), *growth()]


if __name__ == "__main__":
    print_ratios(ratios())
