"""From what the user typed to a checked list of sources, each with the name of its result."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from burnish.pipeline.errors import BadInputError
from burnish.workers.records import BATCHES_FOLDER, Kind
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.storage.place import Place

Reference = str | os.PathLike[str]

_SUFFIXES: dict[Kind, tuple[str, ...]] = {"convert": (".onnx",), "sort": (".onnx", ".npz")}
_SAMPLE_INPUTS = re.compile(r"(.*)\.\d+\.npz", re.IGNORECASE | re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_PARALLEL_REQUESTS = 32


@dataclass(frozen=True, slots=True)
class Source:
    place: Place
    name: str
    """The result's path under the destination."""
    size: int


def sample_inputs(model: Place) -> Place:
    """Where a model's own inputs for verification would be: NAME.0.npz beside NAME.onnx."""
    return model.parent / f"{model.name.rpartition('.')[0]}.0.npz"


def list_sources(references: Iterable[Reference], destination: Place, kind: Kind) -> list[Source]:
    """Every source once. Refuses a batch whose results would overwrite each other or a source."""
    by_name: dict[str, Source] = {}
    for reference, place, size in _looked_up(list(_open_lists(references))):
        for source in _expand(reference, place, size, destination, kind):
            other = by_name.setdefault(source.name, source)
            if other is not source and other.place.identity() != source.place.identity():
                raise BadInputError(
                    f"{other.place} and {source.place} would both be stored as {destination / source.name}; "
                    "give a folder or a glob that holds both, which keeps their paths apart"
                )
    if not by_name:
        raise BadInputError("there are no sources")
    identities = {source.place.identity() for source in by_name.values()}
    for source in by_name.values():
        if (destination / source.name).identity() in identities:
            raise BadInputError(
                f"the result of {source.place} would overwrite the source {destination / source.name}; "
                "choose another destination"
            )
        try:
            f"{source.place}{destination}".encode()
        except UnicodeEncodeError:
            raise BadInputError(f"{source.place}: its path or its result's is not UTF-8; rename it") from None
    return list(by_name.values())


def _open_lists(references: Iterable[Reference]) -> Iterator[Reference]:
    for reference in references:
        if not (isinstance(reference, str) and reference.startswith("@")):
            yield reference
            continue
        listing = locate(reference[1:])
        try:
            lines = listing.read().decode("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise BadInputError(f"{listing}: a list of sources must be saved as UTF-8 text") from None
        yield from filter(None, map(str.strip, lines))


def _looked_up(references: Sequence[Reference]) -> Iterable[tuple[Reference, Place, int | None]]:
    """Each with its place and size. A list may name many objects, and each costs a round trip."""
    places = [locate(reference) for reference in references]
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        ask = map if all(isinstance(place, LocalPlace) for place in places) else pool.map
        return zip(references, places, list(ask(lambda place: place.size(), places)), strict=True)


def _expand(
    reference: Reference, place: Place, size: int | None, destination: Place, kind: Kind
) -> list[Source]:
    suffixes = _SUFFIXES[kind]
    # A store may show a folder as an empty object.
    if size is not None and (size or isinstance(place, LocalPlace) or place.name.lower().endswith(suffixes)):
        return _named_file(place, size, kind)

    folder, files = place, dict(place.files())
    if not files and _WILDCARD.search(os.fspath(reference)):
        folder, files = _match(place)
    elif not files and not (isinstance(place, LocalPlace) and place.path.is_dir()):
        raise BadInputError(f"{place}: no such file or folder")

    # A destination inside the folder holds the results of an earlier run, which are no sources.
    results = f"{destination.identity()}/".removeprefix(folder.identity().rstrip("/") + "/") or "/"
    sources = [
        Source(folder / name, name, files[name])
        for name in sorted(files)
        if name.lower().endswith(suffixes)
        and not name.startswith(results)
        and BATCHES_FOLDER not in name.split("/")
        and not _is_sample_inputs(folder / name)
    ]
    if not sources:
        raise BadInputError(f"{place}: found no {' or '.join(suffixes)} file")
    return sources


def _named_file(place: Place, size: int, kind: Kind) -> list[Source]:
    if _is_sample_inputs(place):
        return []
    if place.name.lower().endswith(_SUFFIXES[kind]):
        return [Source(place, place.name, size)]
    hint = {
        ".npz": "; an edge list needs --sort-only",
        ".txt": f"; a list of sources is given as @{place.name}",
    }
    suffix = Path(place.name).suffix.lower()
    raise BadInputError(f"{place}: expected an {' or '.join(_SUFFIXES[kind])} file{hint.get(suffix, '')}")


def _is_sample_inputs(place: Place) -> bool:
    numbered = _SAMPLE_INPUTS.fullmatch(place.name)
    return numbered is not None and any(
        (place.parent / (numbered[1] + suffix)).size() is not None for suffix in (".onnx", ".ONNX", ".Onnx")
    )


def _match(pattern: Place) -> tuple[Place, dict[str, int]]:
    """The last folder before the first wildcard, and the files under it that match or lie in a match."""
    folder, rest = pattern.parent, pattern.name
    while _WILDCARD.search(str(folder)) and not (isinstance(folder, LocalPlace) and folder.path.is_dir()):
        if folder == folder.parent:
            raise BadInputError(f"{pattern}: a bucket's name cannot be a pattern")
        folder, rest = folder.parent, f"{folder.name}/{rest}"
    if not isinstance(folder, LocalPlace):
        parts = rest.split("/")
        return folder, {name: size for name, size in folder.files() if _lies_in(name.split("/"), parts)}

    files: dict[str, int] = {}
    for match in map(posixpath.normpath, glob.iglob(rest, root_dir=folder.path, recursive=True)):  # noqa: PTH207
        if (folder.path / match).is_dir():
            files |= {f"{match}/{name}": size for name, size in (folder / match).files()}
        else:
            files[match] = (folder / match).size() or 0
    if any(".." in name.split("/") for name in files):
        raise BadInputError(f"{pattern}: .. cannot follow a wildcard")
    return folder, files


def _lies_in(path: list[str], pattern: list[str]) -> bool:
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return _lies_in(path, pattern[1:]) or _lies_in(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _lies_in(path[1:], pattern[1:])
