"""obstore's clients, configured from each store's usual variables and for slow links."""

import os
import re
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from obstore import exceptions
from obstore.store import from_url
from pydantic import AnyHttpUrl

from burnish.workers.errors import StoreError
from burnish.workers.storage.remote_errors import CREDENTIALS, cause_of

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

Purpose = Literal["answers", "uploads"]

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_ENDPOINT",
    "GOOGLE_BASE_URL",
)
_REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
_HEADER_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_TOKEN",
    "GOOGLE_BEARER_TOKEN",
    *_REGION_VARIABLES,
)
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%:-]*)?", re.ASCII)
_REGION = re.compile(r"[\w.-]*", re.ASCII)
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "timeout",
    "user_agent",
)
"""obstore reads these from variables such as AWS_PROXY_URL, but drops them all when it is given any."""

_TIMEOUTS = {
    # A download may take hours as long as bytes keep coming.
    "answers": {"connect_timeout": "5s", "timeout": "24h", "read_timeout": "20s"},
    # `read_timeout` would also run while a part is being sent, however steadily.
    "uploads": {"connect_timeout": "5s", "timeout": "15min"},
}
_RETRIES: "dict[Purpose, RetryConfig]" = {
    # The caller retries with more patience, and can tell what is worth it.
    "answers": {"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
    # Only obstore can send one part again. Its signature is good for five minutes.
    "uploads": {
        "max_retries": 20,
        "retry_timeout": timedelta(minutes=5),
        "backoff": {"init_backoff": timedelta(seconds=0.5), "max_backoff": timedelta(seconds=5), "base": 3},
    },
}


def open_store(bucket: str, purpose: Purpose = "answers", **configuration: Any) -> "ObjectStore":
    prefix = _PREFIXES[bucket.partition(":")[0]]
    # They are part of the cache's key, since a program may change them between batches.
    variables = frozenset(
        (name, os.environ[name]) for name in os.environ if name.startswith((prefix, "SSL_CERT_"))
    )
    return _open(bucket, purpose, prefix, variables, **configuration)


@lru_cache(maxsize=64)
def _open(
    bucket: str, purpose: Purpose, prefix: str, variables: frozenset[tuple[str, str]], **configuration: Any
) -> "ObjectStore":
    given = dict(variables)
    _check_variables(given)
    client: Any = _TIMEOUTS[purpose] | {
        name: value for name in _CLIENT_OPTIONS if (value := given.get(prefix + name.upper()))
    }
    if any(given.get(name, "").startswith("http://") for name in _ENDPOINT_VARIABLES):
        client.setdefault("allow_http", True)
    if bundle := given.get("AWS_CA_BUNDLE"):
        try:
            client["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise StoreError(f"AWS_CA_BUNDLE: {bundle}: {error.strerror}") from None
    try:
        return from_url(bucket, client_options=client, retry_config=_RETRIES[purpose], **configuration)
    except (exceptions.BaseError, ValueError) as error:
        advice = CREDENTIALS[bucket.partition(":")[0]]
        raise StoreError(f"{bucket} is not set up: {cause_of(error)}; check {advice}") from None


def _check_variables(given: dict[str, str]) -> None:
    """obstore panics on what it cannot put into a request."""
    for name in _ENDPOINT_VARIABLES:
        if name in given and not _is_endpoint(given[name]):
            raise StoreError(f"{name} must be like https://HOST or http://HOST:PORT")
    for name in _HEADER_VARIABLES:
        if not given.get(name, "").isprintable():
            raise StoreError(f"{name} holds a line break, as when it is read from a file saved on Windows")
    for name in _REGION_VARIABLES:
        if not _REGION.fullmatch(given.get(name, "")):
            raise StoreError(f"{name} must be like us-east-1")


def _is_endpoint(text: str) -> bool:
    try:
        AnyHttpUrl(text)
    except ValueError:
        return False
    return _ENDPOINT.fullmatch(text) is not None
