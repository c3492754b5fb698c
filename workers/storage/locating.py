"""From a path or a URL to its place."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from burnish.pipeline.file_names import typed_path
from burnish.workers.errors import StoreError
from burnish.workers.redaction import SIGNATURE, redact
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.place import Place

_SCHEMES = ("s3", "gs", "az")
_BUCKET = re.compile(r"(?!\.)[\w.*?\[\]-]+", re.ASCII)
_QUERY = re.compile(r"\?\w+=")
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]*)://([^/]*)(.*)", re.DOTALL)


def locate(reference: str | os.PathLike[str]) -> Place:
    """As in the stores' own tools, an object's key is taken literally: `%`, `?` and `#` are letters."""
    text = os.fspath(reference)
    url = _URL.fullmatch(text)
    if url is None:
        if not text:
            raise StoreError("a source or the destination is empty")
        if text.startswith(tuple(f"{scheme}:/" for scheme in (*_SCHEMES, "hf"))):
            # pathlib makes this of a URL, too.
            raise StoreError(f"{text.partition(':')[0]}:/ lacks a slash; a URL is like s3://bucket/key")
        return LocalPlace(typed_path(text).absolute())
    scheme, bucket, key = url[1].lower(), url[2], url[3]
    if scheme == "file" and bucket in ("", "localhost"):
        return LocalPlace(Path(unquote(key)))
    if scheme == "hf" and ":" not in bucket and not _QUERY.search(key):
        from burnish.workers.storage.hub import locate_in_hub

        return locate_in_hub(f"hf://{bucket}{key}")
    if scheme == "hf":
        raise StoreError(
            "an hf:// address must name only a repository and a path; the token comes from HF_TOKEN"
        )
    if "@" in bucket or ":" in bucket or SIGNATURE.search(text):
        raise StoreError(
            "a URL must name only a bucket and a key, as in s3://bucket/key; "
            "credentials and the endpoint come from the store's variables, such as AWS_ENDPOINT_URL"
        )
    if scheme not in _SCHEMES or not _BUCKET.fullmatch(bucket):
        shown = redact(text.partition("?")[0])  # A download link's query may be a credential.
        raise StoreError(
            f"{shown}: expected a local path, hf://, or s3://, gs:// or az:// with a bucket's name"
        )

    from burnish.workers.storage.remote import RemotePlace

    # obstore cannot name a key with two slashes in a row, so they are one, as in a path.
    return RemotePlace(f"{scheme}://{bucket}", "/".join(filter(None, key.split("/"))))
