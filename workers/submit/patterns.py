"""Globs, over folders, stores and the names of results."""

import fnmatch
import glob
import posixpath
import re
import unicodedata

from burnish.pipeline.errors import BadInputError
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.place import Place

WILDCARD = re.compile(r"[*?[]")


def matches(name: str, pattern: str) -> bool:
    """Whether the path matches, or lies in a folder that does. Only `**` reaches across folders."""
    # macOS may store é as two characters where an editor types one.
    name, pattern = (unicodedata.normalize("NFC", text) for text in (name, pattern))
    return _lies_in(name.split("/"), [part for part in pattern.split("/") if part not in ("", ".")])


def matching_files(pattern: Place) -> tuple[Place, dict[str, int]]:
    """The last folder before the first wildcard, and the files under it that match or lie in a match."""
    folder, rest = pattern.parent, pattern.name
    while WILDCARD.search(str(folder)) and not (isinstance(folder, LocalPlace) and folder.path.is_dir()):
        if folder == folder.parent:
            raise BadInputError(f"{pattern}: a bucket's name cannot be a pattern")
        folder, rest = folder.parent, f"{folder.name}/{rest}"
    if not isinstance(folder, LocalPlace):
        return folder, {name: size for name, size in folder.files() if matches(name, rest)}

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
