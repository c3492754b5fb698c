"""Lists a prefix in a store, which may hold folder markers and keys that are no paths."""

import logging
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

import obstore
from obstore.exceptions import InvalidPathError
from obstore.store import S3Store

from burnish.workers.errors import StoreError
from burnish.workers.storage.clients import open_store

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

log = logging.getLogger(__name__)

_PAGE = 1000
_IRREGULAR_KEY = re.compile(r'Path "(.*?)"(?: contained empty path segment|: Encountered illegal)', re.DOTALL)
_IRREGULAR_PART = re.compile(r".*?(/\.{0,2}/|[\x00-\x1f\x7f])", re.DOTALL)
_LAST_LETTER = "\U0010ffff"


def list_objects(store: "ObjectStore", bucket: str, prefix: str) -> list[tuple[str, int]]:
    """The key and the size of each object."""
    try:
        found = list(store.list(prefix or None, chunk_size=_PAGE).collect())
    except InvalidPathError as error:
        if not isinstance(store, S3Store):
            raise StoreError(
                f"{bucket}/{prefix} cannot be listed, since the key {_irregular_key(error)!r} is no path; "
                "rename that object, or name the folders beside it"
            ) from None
        found = list(_around_irregular_keys(store, bucket, prefix))
    # A console makes a folder by storing the empty object `name/`, which obstore lists as `name`.
    following = [*(each["path"] for each in found[1:]), ""]
    return [
        (key, each["size"])
        for each, next_key in zip(found, following, strict=False)
        if (key := each["path"]) != prefix
        and (each["size"] or (not next_key.startswith(f"{key}/") and _exists(store, key)))
    ]


def _around_irregular_keys(store: S3Store, bucket: str, prefix: str) -> Iterator["ObjectMeta"]:
    """obstore fails a whole page for one key such as `a//b`, so pages shrink until they end before it.

    It has no option for a page's size, but it keeps the query of an endpoint.
    """
    bucket_url = obstore.sign(store, "GET", "", timedelta(seconds=1)).partition("?")[0].rstrip("/")
    after, size = "", _PAGE
    while True:
        query = urlencode({"max-keys": size} | ({"start-after": after} if after else {}), quote_via=quote)
        pages = open_store(bucket, endpoint=f"{bucket_url}?{query}", virtual_hosted_style_request=True)
        try:
            page = next(pages.list(prefix or None, chunk_size=size), None)
        except InvalidPathError as error:
            if size == 1:
                key = _irregular_key(error)
                start = found[0] if (found := _IRREGULAR_PART.match(key)) else key
                if (past := start + _LAST_LETTER * bool(found)) <= after:
                    raise
                log.warning("left out the keys that begin with %r, which are no paths", f"{bucket}/{start}")
                after = past
            size = max(size // 8, 1)
            continue
        if not page:
            return
        yield from page
        last = page[-1]["path"]
        after, size = last if _exists(store, last) else f"{last}/", min(size * 4, _PAGE)


def _irregular_key(error: Exception) -> str:
    return found[1] if (found := _IRREGULAR_KEY.search(str(error))) else str(error).partition("\n")[0]


def _exists(store: "ObjectStore", key: str) -> bool:
    try:
        store.head(key)
    except FileNotFoundError:
        return False
    return True
