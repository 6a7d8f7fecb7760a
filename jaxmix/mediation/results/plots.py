"""The path diagram, and plots of the draws, of conditional effects and of the checks."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from jaxmix.mediation.design.variables import Variable
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.mediation.results.tables import Tables
from jaxmix.numerics.arrays import Floats
from jaxmix.results.lettering import width_of, wrapped
from jaxmix.results.plots import COLOURS, GREY, add_caption, figure, panels

_MOST_PANELS = 12
_MOST_CAPTIONED = 6
_MOST_REPLICATES = 50
_POINTS_OF_A_CURVE = 300
_WIDEST_NAME = 1.9
_LINE = 0.16
_MARGIN = 0.07

Point = tuple[float, float]


def paths(fit: Tables, ax: Any) -> Figure:
    """Each arrow carries its coefficient and standard error, and is dashed where every interval includes zero."""
    roles, arrows = fit.model.roles, _arrows(fit)
    with figure(layout=None, ax=ax) as (plot, grid):
        names = {name: wrapped(name, _WIDEST_NAME) for name in [roles.x, *roles.responses]}
        labels = [label for label, _ in arrows.values()]
        tallest = max(len(text.splitlines()) for text in [*labels, *names.values()])
        name_width = 1.15 * max(map(width_of, names.values()))
        across, up = max(2.2, max(map(width_of, labels)) + name_width + 0.9), 1.1 + 2 * _LINE * tallest
        places = _places(fit, across, up)
        xs, ys = np.transpose(list(places.values()))
        left, right = xs.min() - name_width / 2 - 0.4, xs.max() + name_width / 2 + 0.4
        caption = "\n".join(wrapped(line, right - left) for line in _caption(fit)).splitlines()
        bottom, top = ys.min() - 0.5 - _LINE * (len(caption) + tallest / 2), ys.max() + 0.3 + _LINE * tallest / 2
        axes = grid[0, 0]
        if ax is None:
            plot.set_size_inches(right - left, top - bottom)
            axes.set_position((0, 0, 1, 1))
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
        axes.apply_aspect()
        zoom = axes.bbox.width / plot.dpi / (right - left)
        axes.set_axis_off()
        box = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": "black"}
        centred = {"ha": "center", "va": "center", "zorder": 3}
        nodes = {
            name: axes.text(*at, names[name], bbox=box, fontsize=10 * zoom, **centred) for name, at in places.items()
        }
        # The axes count in inches, so a box's half size is that of its text and a margin.
        half = {name: node.get_window_extent().size / (2 * plot.dpi * zoom) + _MARGIN for name, node in nodes.items()}
        for (cause, response), (label, clear) in arrows.items():
            start, end = np.array(places[cause]), np.array(places[response])
            leaves, enters = (1 / np.max(np.abs(end - start) / half[name]) for name in (cause, response))
            tail, head = tuple(start + leaves * (end - start)), tuple(end - enters * (end - start))
            style: dict[str, Any] = {"color": COLOURS[0]} if clear else {"color": GREY, "linestyle": "--"}
            axes.add_patch(FancyArrowPatch(tail, head, arrowstyle="-|>", mutation_scale=14 * zoom, shrinkA=0, **style))
            # The arrows of a chain crowd at its two ends, so long ones are labelled low and short ones high.
            height = (0.35 if end[0] - start[0] > 1.5 * across else 0.65) if roles.serial else 0.5
            share = 0.5 + (height - 0.5) * ((cause == roles.x) - (response == roles.y))
            blank = {"facecolor": "white", "edgecolor": "none", "pad": 2}
            axes.text(*(start + share * (end - start)), label, bbox=blank, fontsize=9 * zoom, **centred)
        axes.text((left + right) / 2, bottom + 0.1, "\n".join(caption), ha="center", va="bottom", fontsize=8 * zoom)
    return plot


def _places(fit: Tables, across: float, up: float) -> dict[str, Point]:
    """A chain lies on an arch, so that no arrow meets a box. Parallel mediators lie above and below the direct path."""
    roles, count = fit.model.roles, len(fit.model.roles.m)
    if roles.serial:
        chain = [roles.x, *roles.responses]
        return {name: (across * i, 0.55 * up * i * (count + 1 - i)) for i, name in enumerate(chain)}
    above = -(-count // 2)
    heights = [*range(above, 0, -1), *range(-1, above - count - 1, -1)]
    middle = {name: (across, up * height) for name, height in zip(roles.m, heights, strict=True)}
    return {roles.x: (0, 0), **middle, roles.y: (2 * across, 0)}


def _arrows(fit: Tables) -> dict[tuple[str, str], tuple[str, bool]]:
    """For each cause and response, a line for every term of that path, and whether any interval excludes zero."""
    design, roles = fit.model.design, fit.model.roles
    system = design.system
    arrows: dict[tuple[str, str], tuple[str, bool]] = {}
    own_equations = fit.equations().head(len(system.column_of))
    for (_, row), own, column in zip(own_equations.iterrows(), system.response_of, system.column_of, strict=True):
        factors = system.factors(column)
        variables = [design.variables[index] for index in factors]
        if design.pairs is not None and not column:
            variables = [Variable(roles.x)]
        cause = variables[-1] if variables[-1].column in roles.m else variables[0]
        if cause.column not in (roles.x, *roles.m) or cause.part in ("between", "average"):
            continue
        prefix = (
            [f"{design.levels[cause.column][cause.level]}"] if cause.level and len(design.columns.exposure) > 1 else []
        )
        prefix += [f"× {design.names[i]}" for i, v in zip(factors, variables, strict=True) if v != cause]
        line = f"{' '.join(prefix)}{': ' * bool(prefix)}{row['estimate']:.3g} ({row['se']:.2g})"
        key = (cause.column, roles.responses[own])
        lines, clear = arrows.get(key, ("", False))
        arrows[key] = (f"{lines}\n{line}".strip(), clear or row["lower"] > 0 or row["upper"] < 0)
    return arrows


def _caption(fit: Tables) -> list[str]:
    roles = fit.model.roles
    kinds = ("indirect", "index") if roles.m else ("direct", "interaction")
    main = [name for name in fit.effects.index if name.startswith(kinds) and "_" not in name[:9]]
    shown = sorted(main, key=lambda name: ":" in name)[:_MOST_CAPTIONED]
    lines = [
        f"{name} = {row['estimate']:.3g}  [{row['lower']:.3g}, {row['upper']:.3g}]"
        for name, row in fit.effects.loc[shown].iterrows()
    ]
    lines += [f"and {len(main) - len(shown)} more in the table of effects"] * (len(main) > len(shown))
    links = zip(roles.responses, fit.model.design.system.families, strict=True)
    scales = [
        f"Arrows into {name} are on the {DISCRETE[family].link.name} scale"
        for name, family in links
        if family in DISCRETE
    ]
    scales += ["Arrows are those between the groups' latent means"] * fit.model.design.system.latent
    return [*lines, "Coefficient (standard error); dashed where the 95% interval includes zero", *scales]


def posterior(fit: Tables, ax: Any) -> Figure:
    """A histogram of each effect's draws, with its estimate and interval."""
    effects, draws = fit.effects.head(_MOST_PANELS), fit.draws
    with panels(len(effects), (2.8, 2.1), ax=ax) as (plot, grid):
        for axes, (name, row) in zip(grid, effects.iterrows(), strict=True):
            low, high = np.quantile(draws[name], [0.0005, 0.9995])
            axes.hist(draws[name], 50, range=(low, high), density=True, color=COLOURS[5], histtype="stepfilled")
            axes.plot([row["lower"], row["upper"]], [0, 0], color="black", linewidth=3, clip_on=False, zorder=3)
            axes.plot(row["estimate"], 0, "o", color="white", markeredgecolor="black", clip_on=False, zorder=4)
            if low < 0 < high:
                axes.axvline(0, color=GREY, linewidth=0.8)
            axes.set(title=name, yticks=[])
            axes.locator_params(axis="x", nbins=5)
            axes.spines["left"].set_visible(False)
        add_caption(plot, [f"Draws, with the estimate and 95% interval{_omitted(fit)}"], ax)
    return plot


def trace(fit: Tables, ax: Any) -> Figure:
    """Each effect's draws in order, one colour a chain."""
    names, chains = fit.effects.index[:_MOST_PANELS], fit.model.method.chains
    with figure(len(names), size=(8.0, 1.3 * len(names) + 0.4), sharex=True, ax=ax) as (plot, grid):
        for axes, name in zip(grid.flat, names, strict=True):
            axes.plot(fit.draws[name].to_numpy().reshape(chains, -1).T, linewidth=0.4, alpha=0.6)
            axes.set_title(f"{name} (R-hat {fit.diagnostics.loc[name, 'rhat']:.3f})")
            axes.margins(x=0)
        grid[-1, 0].set_xlabel(f"Draw after warm-up{_omitted(fit)}")
    return plot


def _omitted(fit: Tables) -> str:
    return f" (the first {_MOST_PANELS} of {len(fit.effects)} effects)" * (len(fit.effects) > _MOST_PANELS)


def sensitivity_curves(table: pd.DataFrame, rho_at_zero: pd.Series, level: float, ax: Any) -> Figure:
    with panels(len(rho_at_zero), (3.8, 3.0), ax=ax) as (plot, grid):
        for axes, (name, zero) in zip(grid, rho_at_zero.items(), strict=True):
            _draw_band(axes, table.loc[name].sort_index())
            axes.axvline(0, color=GREY, linewidth=0.8)
            axes.set(title=f"{name}: zero at ρ = {zero:.2f}", xlabel="Correlation ρ of the errors")
            axes.set_ylabel(f"Effect with {100 * level:g}% interval")
    return plot


def conditional_effect(effect: str, table: pd.DataFrame, regions: pd.DataFrame, level: float, ax: Any) -> Figure:
    with figure(ax=ax) as (plot, grid):
        axes, label = grid[0, 0], table.index.name
        if table.index.dtype.kind == "m":
            day, label = pd.Timedelta(days=1), f"{label} (days)"
            table, regions = table.set_axis(table.index / day), regions.assign(**regions[["from", "to"]] / day)
        for _, region in regions[regions["effect"] != "not significant"].iterrows():
            axes.axvspan(region["from"], region["to"], color=GREY, alpha=0.15, linewidth=0)
        for boundary in regions["to"].iloc[:-1]:
            axes.axvline(boundary, color=GREY, linestyle="--", linewidth=0.8)
        _draw_band(axes, table)
        axes.margins(x=0)
        axes.set(xlabel=label, ylabel=f"{effect}, with {100 * level:g}% interval")
        axes.set_title("Shaded where the interval excludes zero")
    return plot


def predictive_distributions(responses: list[tuple[str, Floats, Floats]], kind: str, ax: Any) -> Figure:
    with panels(len(shown := responses[-_MOST_PANELS:]), (3.2, 2.6), ax=ax) as (plot, grid):
        for axes, (name, observed, replicates) in zip(grid, shown, strict=True):
            reach = np.ptp(observed) * (2 if kind == "prior" else 0.25)
            at = np.linspace(observed.min() - reach, observed.max() + reach, _POINTS_OF_A_CURVE)
            curves = [
                np.searchsorted(np.sort(own), at, "right") / len(own)
                for own in (observed, *replicates[:_MOST_REPLICATES])
            ]
            axes.plot(at, np.transpose(curves[1:]), color=COLOURS[5], linewidth=0.5, alpha=0.6, drawstyle="steps-post")
            axes.plot(at, curves[0], color="black", drawstyle="steps-post")
            axes.set(xlabel=name, ylabel="Share at or below")
        add_caption(plot, [f"The data (black) and replicates from the {kind}"], ax)
    return plot


def _draw_band(axes: Any, curve: Any) -> None:
    axes.fill_between(curve.index, curve["lower"], curve["upper"], color=COLOURS[5], alpha=0.4, linewidth=0)
    axes.plot(curve["estimate"], color=COLOURS[0])
    axes.axhline(0, color=GREY, linewidth=0.8)
