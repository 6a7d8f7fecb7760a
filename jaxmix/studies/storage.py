"""Where finished chunks are kept: in a folder that can be resumed, or in memory."""

import io
import json
import os
import re
import shutil
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix import __version__
from jaxmix.errors import DataError, JaxmixError
from jaxmix.numerics.random import STREAM
from jaxmix.studies import methods
from jaxmix.studies.analysis import Chunk, Column

FORMAT = "jaxmix-study"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MOST_BYTES_IN_MEMORY = 1 << 25
ORIGIN = {"stream": STREAM, "jaxmix": __version__, "jax": jax.__version__, "numpy": np.__version__}

_ORIGIN_OF_FORMAT_1 = {"stream": "numpy-sfc64", "jaxmix": "0.2.0"}
_CHUNK_NAME = re.compile(r"s(\d+)-r(\d+)-(\d+)\.npz")
_UNFINISHED = ".unfinished-"
_LEFT_BY_FILE_BROWSERS = {".DS_Store", "Thumbs.db", "desktop.ini"}


class Span(NamedTuple):
    """Replicates `start` to `stop - 1` of a scenario."""

    scenario: int
    start: int
    stop: int


class Memory:
    """Keeps the chunks of a study that has no folder, up to a limit. The rest can be computed again."""

    def __init__(self) -> None:
        self._chunks: dict[Span, Chunk] = {}
        self._bytes = 0

    def spans(self) -> list[Span]:
        return sorted(self._chunks)

    def read(self, span: Span) -> Chunk | None:
        return self._chunks.get(span)

    def write(self, span: Span, chunk: Chunk) -> None:
        self._bytes += chunk.values.nbytes
        if self._bytes <= MOST_BYTES_IN_MEMORY:
            self._chunks[span] = chunk


class Folder:
    """A study's folder. Every file in it appears whole or not at all.

    `difference` names what the study in a folder differs in from that of `manifest`, if anything. Where the folder
    already holds this study, `manifest` takes over its identity.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        manifest: dict[str, Any],
        difference: Callable[["Folder"], str | None] | None = None,
    ) -> None:
        self.path, self.manifest, self._difference = Path(path).expanduser().absolute(), manifest, difference
        self._claimed, self._opened = False, time.time()
        self._held: dict[str, Any] = {}
        self._spans: dict[int, list[Span]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_difference": None}

    def conflict(self, extend: bool = False) -> str | None:
        """Say why this study may not be written here, if there is a reason."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            return "is a file"
        if not (self.path / MANIFEST).exists():
            names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(_UNFINISHED)}
            return "holds files that are not a study's" if names - _LEFT_BY_FILE_BROWSERS else None
        try:
            held = read_manifest(self.path)
        except DataError:
            return f"holds a {MANIFEST} that this version of jaxmix cannot read"
        if held["seed"] != self.manifest["seed"]:
            return f"holds a study with seed {held['seed']}"
        if held == self._held:
            return None
        stored = Folder(self.path, held)
        if self._difference and (difference := self._difference(stored)):
            return f"holds a different study (it differs in {difference})"
        wanted, most = self.manifest["replicates"], held.get("most_replicates", held["replicates"])
        finished = held.get("finished_replicates", 0)
        has_other_tests = methods.have_changed(held, self.manifest.get("test_methods", {}))
        if has_other_tests and not methods.may_keep_earlier(held, self.manifest):
            return "holds a different study (it differs in df)"
        if wanted != held["replicates"]:
            spans = walk(stored, range(len(held["scenarios"])), held["replicates"])
            finished = held["replicates"] if all(chunk is not None for _, chunk in spans) else finished
        if wanted < finished:
            return f"holds this study with {finished:,} replicates"
        if wanted > most and not extend:
            return f"holds this study with {most:,} replicates (to add to them, use --extend or extend=True)"
        kept = ["identity", "notes_on_format", *(["record", *ORIGIN] if held.get("stream") == STREAM else [])]
        self.manifest |= {key: held[key] for key in kept if key in held}
        if has_other_tests:
            self.manifest |= methods.as_earlier(self.manifest)
        self.manifest |= {"finished_replicates": finished, "most_replicates": max(most, wanted)}
        self._held = held
        return None

    @property
    def is_of_format_1(self) -> bool:
        """Once it has been checked, and until it gains a replicate."""
        return self._held.get("version") == 1

    def check(self, extend: bool) -> None:
        if conflict := self.conflict(extend):
            raise DataError(f"'{self.path}' {conflict}. Nothing was changed. Choose another folder.")

    def claim(self) -> None:
        """Write the manifest. Of two studies that reach an empty folder at once, one is turned away."""
        if self._claimed:
            return
        target = self.path / MANIFEST
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                with self._unfinished(".json") as temporary, suppress(OSError):
                    self._write_manifest(temporary)
                    os.link(temporary, target)  # Unlike a rename, a link never replaces a file. Some disks have none.
                    self._held = read_manifest(self.path)
            self.check(extend=True)
            if self.is_of_format_1:
                self._keep_earlier(target, shutil.copyfile)
            if self._held != self.manifest:
                with self._unfinished(".json") as temporary:
                    self._write_manifest(temporary)
                    temporary.replace(target)
            (self.path / "chunks").mkdir(exist_ok=True)
        self._claimed = True

    def _write_manifest(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(json.dumps(self.manifest, indent=1, ensure_ascii=False).encode())
            file.flush()
            os.fsync(file.fileno())

    def spans(self) -> list[Span]:
        matches = (_CHUNK_NAME.fullmatch(path.name) for path in (self.path / "chunks").glob("*.npz"))
        spans = (Span(*map(int, match.groups())) for match in matches if match)
        return sorted(span for span in spans if span.start < span.stop)

    def _origin(self, span: Span) -> dict[str, str]:
        with self._file(span).open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return {key: stored[key].item() for key in ORIGIN} if "stream" in stored else _ORIGIN_OF_FORMAT_1

    def check_can_draw(self, scenario: int, replicate: int) -> None:
        """Refuse a stored replicate that came from another random stream."""
        for span in self.spans():
            is_stored = span.scenario == scenario and span.start <= replicate < span.stop and self.read(span)
            if is_stored and (origin := self._origin(span))["stream"] != STREAM:
                raise DataError(
                    f"Replicate {replicate} of scenario {scenario} came from the random stream '{origin['stream']}', "
                    f"which this jaxmix does not have. To draw it, run the study under jaxmix {origin['jaxmix']}."
                )

    def first_replicates(self, scenario: int, most: int) -> tuple[int, str, Chunk] | None:
        """The first stored replicates of a scenario that follow each other in one stream, with their start and it."""
        self._spans = self._spans or _by_scenario(self.spans())
        start, stream, chunks = 0, "", list[Chunk]()
        for span in self._spans[scenario]:
            count = sum(chunk.values.shape[1] for chunk in chunks)
            if count >= most or (chunks and span.start != start + count):
                break
            if (chunk := self.read(span)) is None:
                continue
            if not chunks:
                start, stream = span.start, self._origin(span)["stream"]
            elif self._origin(span)["stream"] != stream or chunk.columns != chunks[0].columns:
                break
            chunks.append(chunk)
        if not chunks:
            return None
        return start, stream, chunks[0]._replace(values=np.hstack([chunk.values for chunk in chunks])[:, :most])

    def _file(self, span: Span) -> Path:
        return self.path / "chunks" / f"s{span.scenario:05d}-r{span.start:09d}-{span.stop:09d}.npz"

    def read(self, span: Span) -> Chunk | None:
        """Return a chunk, or None if it is damaged, as a power cut can leave it, or belongs to another study."""
        try:
            with self._file(span).open("rb") as file, np.load(file, allow_pickle=False) as stored:
                chunk = Chunk([Column(*row) for row in stored["columns"].tolist()], stored["values"], stored["true"])
                is_own = stored["identity"].item() == self.manifest["identity"]
        except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            return None
        return chunk if is_own and chunk.values.shape == (len(chunk.columns), span.stop - span.start) else None

    def write(self, span: Span, chunk: Chunk) -> None:
        self.claim()
        buffer = io.BytesIO()
        columns, identity = np.array(chunk.columns, str), np.array(self.manifest["identity"])
        origin: dict[str, Any] = {key: np.array(value) for key, value in ORIGIN.items()}
        np.savez(buffer, columns=columns, values=chunk.values, true=chunk.true, identity=identity, **origin)
        with self._writing(), self._unfinished(".npz") as temporary:
            temporary.write_bytes(buffer.getbuffer())
            temporary.replace(self._file(span))

    def publish(self, name: str, write: Callable[[Path], object]) -> None:
        """Add a table or figure. A file of that name with other content moves to `earlier/`, so no edit is lost."""
        # A folder that gains no replicate keeps its format, so the version that wrote it can still read it.
        if not self.is_of_format_1 or self._held["replicates"] != self.manifest["replicates"]:
            self.claim()
        target = self.path / name
        with self._writing(), self._unfinished(target.suffix) as temporary:
            write(temporary)
            if target.exists() and target.read_bytes() != temporary.read_bytes():
                self._keep_earlier(target, os.rename)
            temporary.replace(target)

    def _keep_earlier(self, target: Path, transfer: Callable[[Path, Path], object]) -> None:
        (self.path / "earlier").mkdir(exist_ok=True)
        numbered = (self.path / "earlier" / f"{target.stem}-{number}{target.suffix}" for number in count(1))
        transfer(target, next(path for path in numbered if not path.exists()))

    def sweep(self) -> None:
        """Remove the half-written files that a killed run left."""
        for path in self.path.glob(f"*{_UNFINISHED}*"):
            with suppress(OSError):
                if path.stat().st_mtime < self._opened:
                    path.unlink()

    @contextmanager
    def _unfinished(self, suffix: str) -> Iterator[Path]:
        temporary = self.path / f"{_UNFINISHED}{os.urandom(6).hex()}{suffix}"
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JaxmixError(
                f"Cannot write to '{self.path}': {error.strerror or error}. Whatever was finished is kept. "
                "Once that is mended, run the same command again to go on."
            ) from error


def walk(store: Folder | Memory, scenarios: Iterable[int], replicates: int) -> Iterator[tuple[Span, Chunk | None]]:
    """Cover each scenario's replicates once and in order: with stored chunks, and with None for the gaps."""
    stored = _by_scenario(store.spans())
    for scenario in scenarios:
        reached = 0
        for span in stored[scenario]:
            start, stop = max(span.start, reached), min(span.stop, replicates)
            if start < stop and (chunk := store.read(span)) is not None:
                if reached < start:
                    yield Span(scenario, reached, start), None
                wanted = chunk.values[:, start - span.start : stop - span.start]
                yield Span(scenario, start, stop), chunk._replace(values=wanted)
                reached = stop
        if reached < replicates:
            yield Span(scenario, reached, replicates), None


def _by_scenario(spans: Iterable[Span]) -> dict[int, list[Span]]:
    grouped = defaultdict(list)
    for span in spans:
        grouped[span.scenario].append(span)
    return grouped


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise DataError(f"'{folder}' holds no study: its {MANIFEST} cannot be read ({error}).") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DataError(f"'{folder}' holds no study: its {MANIFEST} was written by something else.")
    if (version := manifest.get("version", 0)) not in range(1, FORMAT_VERSION + 1):
        raise DataError(f"'{folder}' has format version {version}; this jaxmix reads up to {FORMAT_VERSION}.")
    needed = ["identity", "seed", "replicates", "specification", "scenarios", "alpha", "notes", "report", "axes"]
    for key in needed + ["record", "stream"] * (version > 1):
        if key not in manifest:
            raise DataError(f"The {MANIFEST} of '{folder}' is damaged: it lacks '{key}'.")
    if version == 1 and "lrt" in manifest["specification"]:
        manifest["notes_on_format"] = [
            "The replicates that jaxmix 0.2.0 or earlier stored keep its likelihood-ratio test, which differs from "
            "jaxmix.lrt on a boundary. To have one test throughout, run the study in a new folder."
        ]
    return manifest


def first_free(base: str, open_folder: Callable[[str], Folder], extend: bool) -> Folder:
    """The first of `base`, `base-2`, ... that is new or holds this study."""
    folders = (open_folder(f"{base}-{number}" if number > 1 else base) for number in count(1))
    return next(folder for folder in folders if folder.conflict(extend) is None)
