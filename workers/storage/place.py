"""What a place can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from threading import Event
from typing import Self


class Place(ABC):
    """A file or a folder. `str` gives the reference that `locate` reads.

    What is absent raises FileNotFoundError, whatever the store.
    """

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, relative: str) -> Self: ...

    @abstractmethod
    def identity(self) -> str:
        """Equal for two references to one file."""

    @abstractmethod
    def size(self) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def files(self) -> Iterator[tuple[str, int]]:
        """The relative path and the size of each file in this folder and below it."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def fetch(self, folder: Path, name: str | None = None) -> Path:
        """This file on a local disk: where it lies, or else a copy in `folder`."""

    @abstractmethod
    def receive(self, file: Path, stop: Event | None = None) -> None:
        """Become the local `file`, which may be gone afterwards. Readers see all of it or none.

        An upload fails soon after `stop` is set.
        """

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, if it exists."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Remove this folder with its contents, if it exists."""

    @abstractmethod
    def check_as_destination(self) -> None:
        """Raise StoreError if results plainly cannot be stored here."""
