"""Checks that results can be stored in a folder, and leaves nothing there."""

import secrets
import tempfile
from pathlib import Path

from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.place import Place


def probe(folder: Place) -> Place:
    """Writes, reads and removes a small file. Returns where: a missing local folder is not created."""
    folder.check_as_destination()
    while isinstance(folder, LocalPlace) and not folder.path.exists():
        folder = folder.parent
    stored = folder / f".burnish-probe-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch) / "probe").write_bytes(b"probe")
        stored.receive(file)
    try:
        stored.read()
    finally:
        stored.remove()
    return folder
