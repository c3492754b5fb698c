"""Places on this host's disks. Models are read where they lie, since the pipeline maps them."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Self

from burnish.workers.errors import StoreError
from burnish.workers.storage.place import Place


@dataclass(frozen=True)
class LocalPlace(Place):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def __truediv__(self, relative: str) -> Self:
        return type(self)(self.path / relative)

    def identity(self) -> str:
        return os.path.realpath(self.path)

    def size(self) -> int | None:
        return self.path.stat().st_size if self.path.is_file() else None

    def files(self) -> Iterator[tuple[str, int]]:
        """Follows links, and leaves out hidden files and folders as a shell's `*` does."""
        if self.path.is_dir():
            yield from _walk(str(self.path), "", frozenset())

    def read(self) -> bytes:
        return self.path.read_bytes()

    def fetch(self, folder: Path, name: str | None = None) -> Path:
        self.path.stat()
        return self.path

    def receive(self, file: Path, stop: Event | None = None) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file.replace(self.path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with tempfile.TemporaryDirectory(dir=self.path.parent, prefix=".") as same_disk:
                Path(shutil.move(file, same_disk)).replace(self.path)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def remove_folder(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def check_as_destination(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir():
            raise StoreError(f"{nearest} is a file; the destination must be a folder")


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, int]]:
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, entry.stat().st_size
        elif entry.is_symlink():
            # A broken link is listed, so that its job fails where it can be seen.
            yield prefix + entry.name, 0
