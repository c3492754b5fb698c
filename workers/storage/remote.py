"""Places in S3, Google Cloud Storage and Azure, through obstore."""

import errno
import html
import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Self

from obstore import exceptions
from obstore.store import from_url
from pydantic import AnyHttpUrl

from burnish.pipeline.errors import BadInputError
from burnish.workers.errors import StoreError, StoreOutageError
from burnish.workers.redaction import redact
from burnish.workers.storage.place import Place

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
_REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
_HEADER_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", *_REGION_VARIABLES)
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%:-]*)?", re.ASCII)
_REGION = re.compile(r"[\w.-]*", re.ASCII)
_ASKING_THE_HOST = re.compile(r"/latest/api/token|/computeMetadata/|/identity/oauth2/token")
"""Without credentials, obstore asks the cloud for the host's own."""
_STATUS = re.compile(r"status code: (\d{3})")
_XML_MESSAGE = re.compile(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", re.DOTALL)
_FAILED_REQUEST = re.compile(r"Error performing [A-Z]+ (https?://[^/\s]+)\S* in .*? - (.*)")
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)


@cache
def _open(bucket: str) -> "ObjectStore":
    _check_variables()
    # A large model may take hours as long as bytes keep coming. Long outages are the ledger's to retry.
    client: ClientConfig = {"timeout": "24h", "read_timeout": "20s", "connect_timeout": "3s"}
    retries: RetryConfig = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
    if any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINT_VARIABLES):
        client["allow_http"] = True
    try:
        return from_url(bucket, client_options=client, retry_config=retries)
    except (exceptions.BaseError, ValueError) as error:
        raise StoreError(f"{bucket}: {_cause(error)}") from None


def _check_variables() -> None:
    """obstore panics on what it cannot put into a request."""
    for name in _ENDPOINT_VARIABLES:
        if name in os.environ and not _is_endpoint(os.environ[name]):
            raise StoreError(f"{name} must be like https://HOST or http://HOST:PORT")
    for name in _HEADER_VARIABLES:
        if not os.environ.get(name, "").isprintable():
            raise StoreError(f"{name} holds a line break, as when it is read from a file saved on Windows")
    for name in _REGION_VARIABLES:
        if not _REGION.fullmatch(os.environ.get(name, "")):
            raise StoreError(f"{name} must be like us-east-1")


def _is_endpoint(text: str) -> bool:
    try:
        AnyHttpUrl(text)
    except ValueError:
        return False
    return _ENDPOINT.fullmatch(text) is not None


class _Upload(io.BufferedReader):
    """obstore cannot be interrupted, but it aborts an upload whose file fails to read."""

    def __init__(self, file: Path, stop: Event) -> None:
        super().__init__(io.FileIO(file))
        self._stop = stop

    def read(self, size: int | None = -1, /) -> bytes:
        if self._stop.is_set():
            raise OSError(errno.ECANCELED, "The upload was stopped")
        return super().read(size)


@dataclass(frozen=True)
class RemotePlace(Place):
    bucket: str
    """With its scheme."""
    key: str

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> Self:
        return type(self)(self.bucket, posixpath.dirname(self.key))

    def __truediv__(self, relative: str) -> Self:
        return type(self)(self.bucket, posixpath.normpath(posixpath.join(self.key, relative)))

    def identity(self) -> str:
        return str(self)

    def size(self) -> int | None:
        with suppress(FileNotFoundError), self._store() as store:
            return store.head(self.key)["size"] if self.key else None
        return None

    def files(self) -> Iterator[tuple[str, int]]:
        with self._store() as store:
            for page in store.list(self.key or None, chunk_size=1000):
                for found in page:
                    yield found["path"].removeprefix(self.key).removeprefix("/"), found["size"]

    def read(self) -> bytes:
        with self._store() as store:
            return bytes(store.get(self.key).bytes())

    def fetch(self, folder: Path, name: str | None = None) -> Path:
        copy = folder / (name or self.name)
        with self._store() as store:
            chunks = store.get(self.key)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as file:
                file.writelines(chunks)
        return copy

    def receive(self, file: Path, stop: Event | None = None) -> None:
        # S3 takes at most 10,000 parts.
        part_size = max(5 * 2**20, file.stat().st_size // 9000)
        with _Upload(file, stop or Event()) as contents, self._store() as store:
            store.put(self.key, contents, chunk_size=part_size)

    def remove(self) -> None:
        with suppress(FileNotFoundError), self._store() as store:
            store.delete(self.key)

    def remove_folder(self) -> None:
        for name, _ in list(self.files()):
            (self / name).remove()

    def check_as_destination(self) -> None:
        # An empty prefix is listed quickly, and still needs the bucket and the credentials.
        with self._store() as store:
            next(store.list((self / "_batches/none").key), None)

    @contextmanager
    def _store(self) -> Iterator["ObjectStore"]:
        try:
            yield _open(self.bucket)
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> Exception:
        if re.search("NoSuchBucket|ContainerNotFound", str(error)):
            return StoreError(f"the bucket {self.bucket} does not exist")
        if str(error).startswith("Could not parse path"):
            return BadInputError(f"{self}: a name in a store cannot hold control characters, . or ..")
        if _ASKING_THE_HOST.search(str(error)):
            return StoreOutageError(
                f"found no credentials for {self.bucket}: set the store's variables, such as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (profiles in ~/.aws are not read)"
            )
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object", str(self))
        status = int(found[1]) if (found := _STATUS.search(str(error))) else None
        if isinstance(error, _REFUSALS) or status in (401, 403):
            return StoreError(f"{self}: access is denied; check the store's credentials ({_cause(error)})")
        passing = status is None or status in (408, 429) or status >= 500
        if isinstance(error, exceptions.GenericError) and passing:
            return StoreOutageError(f"{self.bucket} does not answer: {_cause(error)}")
        return StoreError(f"{self}: {_cause(error)}")


def _cause(error: Exception) -> str:
    """The store's own words, without obstore's dump of its internals."""
    answer = _XML_MESSAGE.search(str(error)) or _FAILED_REQUEST.search(str(error))
    return redact(html.unescape(f"{answer[1]}: {answer[2]}") if answer else str(error).split("\n")[0])
