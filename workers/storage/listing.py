"""Lists a prefix in a store, which may hold folder markers and keys that are no paths."""

import logging
import os
import re
import ssl
from collections.abc import Iterator
from datetime import timedelta
from http.client import HTTPException
from typing import TYPE_CHECKING, cast
from urllib.parse import quote, unquote_plus, urlencode
from urllib.request import HTTPSHandler, ProxyHandler, build_opener
from xml.etree import ElementTree

import obstore
from obstore.exceptions import InvalidPathError
from obstore.store import S3Store

from burnish.workers.errors import StoreError, StoreOutageError
from burnish.workers.storage.clients import open_store
from burnish.workers.storage.remote_errors import cause_of

if TYPE_CHECKING:
    from obstore.store import ObjectStore

log = logging.getLogger(__name__)

_IRREGULAR = re.compile(r"/\.{0,2}/|[\x00-\x1f\x7f]")
_VALIDITY = timedelta(minutes=5)


def list_objects(store: "ObjectStore", bucket: str, prefix: str) -> list[tuple[str, int]]:
    """The key and the size of each object."""
    try:
        found = [(each["path"], each["size"]) for each in store.list(prefix or None).collect()]
    except InvalidPathError as error:
        if isinstance(store, S3Store):
            return _regular(list(list_keys_literally(store, bucket, prefix)), bucket)
        raise StoreError(
            f"{bucket}/{prefix} cannot be listed: {cause_of(error)}; rename that object, or name the folders "
            "beside it"
        ) from None
    # A console makes a folder by storing the empty object `name/`, which obstore lists as `name`.
    following = [*(key for key, _ in found[1:]), ""]
    return [
        (key, size)
        for (key, size), next_key in zip(found, following, strict=False)
        if key != prefix and (size or (not next_key.startswith(f"{key}/") and _exists(store, key)))
    ]


def list_keys_literally(store: S3Store, bucket: str, prefix: str) -> Iterator[tuple[str, int]]:
    """obstore fails a whole page for one key such as `a//b`, so here it only signs the requests."""
    bucket_url = obstore.sign(store, "GET", "", _VALIDITY).partition("?")[0].rstrip("/")
    query = {"list-type": "2", "encoding-type": "url", "prefix": prefix and f"{prefix}/"}
    proxy = os.environ.get("AWS_PROXY_URL")
    trusted = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)
    web = build_opener(
        HTTPSHandler(context=trusted), ProxyHandler({"http": proxy, "https": proxy} if proxy else None)
    )
    while True:
        # It signs an endpoint's query too, and the key that it appends becomes a fragment.
        endpoint = f"{bucket_url}?{urlencode(query, quote_via=quote)}#"
        signer = open_store(bucket, endpoint=endpoint, virtual_hosted_style_request=True)
        try:
            with web.open(obstore.sign(cast(S3Store, signer), "GET", "", _VALIDITY), timeout=60) as answer:
                page = ElementTree.parse(answer)
        except (OSError, HTTPException) as error:
            raise StoreOutageError(f"{bucket} does not answer: {error}") from None
        is_encoded = page.findtext("{*}EncodingType") == "url"
        for each in page.iterfind("{*}Contents"):
            key = each.findtext("{*}Key", "")
            yield unquote_plus(key) if is_encoded else key, int(each.findtext("{*}Size", "0"))
        if not (token := page.findtext("{*}NextContinuationToken")):
            return
        query["continuation-token"] = token


def _regular(found: list[tuple[str, int]], bucket: str) -> list[tuple[str, int]]:
    files = [(key, size) for key, size in found if not key.endswith("/")]
    if irregular := [key for key, _ in files if _IRREGULAR.search(f"/{key}/")]:
        # A model among them is the one to name.
        example = max(irregular, key=lambda key: key.lower().endswith(".onnx"))
        log.warning(
            "left out %d keys that have //, . or .. or a control character in them, such as %r",
            len(irregular),
            f"{bucket}/{example}",
        )
    return [(key, size) for key, size in files if not _IRREGULAR.search(f"/{key}/")]


def _exists(store: "ObjectStore", key: str) -> bool:
    try:
        store.head(key)
    except FileNotFoundError:
        return False
    return True
