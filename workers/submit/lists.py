"""Lists of sources, given as `@list.txt`."""

import os
import re
from collections.abc import Iterable, Iterator

from burnish.pipeline.errors import BadInputError
from burnish.workers.storage.locating import locate

Reference = str | os.PathLike[str]

_QUOTED = re.compile(r"""(["'])(.+?)\1\s*(?:#.*)?""")
_COMMENT_AFTER_A_FILE = re.compile(r"(.+?\.(?:onnx|npz))(?:\s+#.*)?", re.IGNORECASE)
_COMMENT = re.compile(r"(?:^|\s+)#.*")


def open_lists(references: Iterable[Reference]) -> Iterator[tuple[str, str | None]]:
    """Each reference, with the list and the line that it stands in, if it does."""
    for reference in references:
        if not (isinstance(reference, str) and reference.startswith("@")):
            yield os.fspath(reference), None
            continue
        for number, line in enumerate(re.split(r"\r\n?|\n", read_text(reference[1:])), start=1):
            if entry := _entry(line.strip()):
                yield entry, f"{reference[1:]}, line {number}"


def read_text(reference: Reference) -> str:
    try:
        text = locate(reference).read().decode("utf-8-sig")
        if "\0" not in text:
            return text
    except FileNotFoundError:
        raise BadInputError(f"{os.fspath(reference)}: no such file") from None
    except UnicodeDecodeError:
        pass
    raise BadInputError(f"{os.fspath(reference)}: the file must be saved as UTF-8 text")


def _entry(line: str) -> str:
    """A # within quotes, or before the name's suffix, is part of the name."""
    if line.startswith("#"):
        return ""
    if quoted := _QUOTED.fullmatch(line):
        return quoted[2]
    named = _COMMENT_AFTER_A_FILE.fullmatch(line)
    return named[1] if named else _COMMENT.sub("", line)
