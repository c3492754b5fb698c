"""`--prune`: removing results whose source is gone, and the side files that nothing names any more."""

import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from burnish.pipeline.driver.stored_results import Slot, stored_digest
from burnish.pipeline.errors import BadInputError
from burnish.pipeline.file_names import is_named_by_contents, result_of_report
from burnish.workers.engine.repositories import unchanged_companions
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.parallel import in_parallel
from burnish.workers.storage.place import Place


def prunable(destination: Place, orphans: Iterable[str], folder: Path) -> dict[str, str]:
    """The files to remove, in order, each with the reason. `orphans` are results whose source is gone."""
    stored = {name for name, _ in destination.files()}
    found: dict[str, str] = {}
    for orphan in orphans:
        within = posixpath.dirname(orphan)
        for name in Slot(destination / orphan, folder).removable():
            found[posixpath.join(within, name)] = "its source is gone"

    with_models = {
        above for name in stored - found.keys() if _is_model(name) for above in _folders_above(name)
    }
    for emptied in sorted({above for name in found for above in _folders_above(name)} - with_models):
        for name in unchanged_companions(_within(destination, emptied)):
            found[posixpath.join(emptied, name)] = "its repository has no model left"

    side_files: dict[str, list[str]] = {}
    for within, name in map(posixpath.split, sorted(stored)):
        if is_named_by_contents(name):
            side_files.setdefault(within, []).append(name)

    def unneeded(within: str) -> list[str]:
        leaving = {posixpath.basename(name) for name in found if posixpath.dirname(name) == within}
        names = _unneeded_side_files(_within(destination, within), side_files[within], leaving, folder)
        return [posixpath.join(within, name) for name in names]

    unnamed = [name for names in in_parallel(unneeded, list(side_files), destination) for name in names]
    return found | dict.fromkeys(unnamed, "no report names this side file")


def prune(
    destination: Place, orphans: Iterable[str], folder: Path, admit: Callable[[Place], Place]
) -> list[str]:
    names = list(prunable(destination, orphans, folder))
    for name in names:
        admit(destination / name).remove()
    if isinstance(destination, LocalPlace):
        for emptied in sorted(
            {above for name in names for above in _folders_above(name)} - {""}, reverse=True
        ):
            with suppress(OSError):
                (destination.path / emptied).rmdir()
    return sorted(names)


def _unneeded_side_files(
    within: Place, candidates: list[str], leaving: Collection[str], folder: Path
) -> list[str]:
    names = set(within.names()).difference(leaving)
    if any(name.startswith(".") and name.endswith(".storing") for name in names):
        return []  # Another batch may have stored a side file, and not yet its report.
    models = {*filter(_is_model, names), *filter(None, map(result_of_report, names))}
    slots = in_parallel(lambda name: Slot(within / name, folder), sorted(models), within)
    unneeded = set(candidates).difference(*(slot.names for slot in slots))
    for slot in slots:
        # A model that is not ours may be a copy of one that was.
        if unneeded and slot.model.name in names and _is_model(slot.model.name) and not slot.is_whole:
            unneeded -= set(_side_files_of(within / slot.model.name, folder))
    return [
        name for name in sorted(unneeded) if (stored_digest([within / name], folder) or "")[:32] == name[:32]
    ]


def _side_files_of(model: Place, folder: Path) -> tuple[str, ...]:
    from burnish.pipeline.driver.sources import side_files

    with tempfile.TemporaryDirectory(dir=folder) as downloads, suppress(BadInputError, FileNotFoundError):
        return side_files(model.fetch(Path(downloads)))
    return ()


def _is_model(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _within(destination: Place, folder: str) -> Place:
    return destination / folder if folder else destination


def _folders_above(name: str) -> Iterator[str]:
    while name:
        name = posixpath.dirname(name)
        yield name
