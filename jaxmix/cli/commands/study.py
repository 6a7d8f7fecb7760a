"""`jaxmix study`: run a simulation study from a TOML file."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmix.cli.shared import start_engine
from jaxmix.errors import JaxmixError


def command(
    source: Annotated[
        str | None,
        typer.Argument(metavar="STUDY", help="A TOML file, or a shipped study such as layout-selection."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="DIR", help="The results' folder. [default: STUDY-results, numbered if it is taken]"
        ),
    ] = None,
    replicates: Annotated[int | None, typer.Option(help="Datasets for each scenario, in place of the file's.")] = None,
    seed: Annotated[int | None, typer.Option(help="The seed, in place of the file's.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    extend: Annotated[bool, typer.Option("--extend", help="Add replicates to the same study's folder.")] = False,
    chunk: Annotated[int | None, typer.Option(help="Datasets for each task. [default: what suits the device]")] = None,
    progress: Annotated[bool, typer.Option(help="Show a progress bar on standard error.")] = True,
    search: Annotated[
        str | None, typer.Option(metavar="NAME", help="Search for the value of $NAME that gives the power.")
    ] = None,
    step: Annotated[int, typer.Option(help="With --search, try only multiples of this.")] = 1,
    list_shipped: Annotated[bool, typer.Option("--list", help="List the shipped studies.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Print the study's TOML, to start one's own from.")] = False,
) -> None:
    """Run a study of power, coverage or model selection. The same command resumes an unfinished one.

    Example: jaxmix study power-lmm --replicates 200 --out results
    """
    from jaxmix.studies import sources

    if list_shipped:
        for name in sources.shipped_names():
            print(f"{name:<22}{sources.read_source(name)[0]['title']}")
        return
    if source is None:
        raise JaxmixError(f"Name a TOML file, or a shipped study: {', '.join(sources.shipped_names())}.")
    if show:
        print(sources.read_text(source), end="")
        return
    if search is not None:
        from jaxmix.studies.size_search import sample_size

        start_engine()
        wanted = sources.read_source(source)[0].get("report", {}).get("sample_size", {})
        options: dict[str, Any] = {
            "out": out,
            "scheduler": scheduler,
            "chunk": chunk,
            "replicates": replicates,
            "seed": seed,
        }
        found = sample_size(source, **wanted | {"along": search}, step=step, progress=progress, **options)
        print("\n".join([found.to_string(index=False), *found.attrs.get("notes", ())]))
        return
    try:
        from jaxmix.studies.runner import study

        start_engine()
        result = study(
            source,
            out=out or True,
            extend=extend,
            scheduler=scheduler,
            chunk=chunk,
            progress=progress,
            replicates=replicates,
            seed=seed,
        )
    except KeyboardInterrupt:
        print("The finished chunks are kept: run the same command to go on.", file=sys.stderr)
        raise
    print(result.summary())
    assert result.folder is not None
    files = sorted(path.name for path in result.folder.iterdir() if path.suffix in (".csv", ".png"))
    print(f"\nThe results are in {out or result.folder.name}: {', '.join(files)}")
