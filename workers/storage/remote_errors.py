"""Turns obstore's errors into ones that say what to mend, and whether waiting may help."""

import errno
import html
import re

from obstore import exceptions

from burnish.pipeline.errors import BadInputError
from burnish.workers.errors import StoreError, StoreOutageError
from burnish.workers.redaction import redact

CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (profiles in ~/.aws are not read)",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "az": (
        "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or "
        "AZURE_USE_AZURE_CLI=true (connection strings are not read)"
    ),
}

_ASKING_THE_HOST = re.compile(r"/latest/api/token|/computeMetadata/|/identity/oauth2/token")
"""Without credentials, obstore asks the cloud for the host's own."""
_STATUS = re.compile(r"status code: (\d{3})")
_XML_MESSAGE = re.compile(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", re.DOTALL)
_FAILED_REQUEST = re.compile(r"Error performing [A-Z]+ (https?://[^/\s]+)\S* in .*? - (.*)")
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
_LASTING = (501, 505, 511)
"""Statuses of the 500s that another attempt would only repeat."""


def status_of(error: Exception) -> int | None:
    return int(found[1]) if (found := _STATUS.search(str(error))) else None


def translate(error: Exception, bucket: str, place: str) -> Exception:
    text, status, credentials = str(error), status_of(error), CREDENTIALS[bucket.partition(":")[0]]
    if re.search("NoSuchBucket|ContainerNotFound", text):
        return StoreError(f"the bucket {bucket} does not exist")
    if text.startswith("Could not parse path"):
        return BadInputError(f"{place}: a name in a store cannot hold control characters, . or ..")
    if _ASKING_THE_HOST.search(text):
        return StoreError(f"found no credentials for {bucket}: set {credentials}")
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", place)
    if isinstance(error, _REFUSALS) or status in (401, 403):
        return StoreError(f"{place}: access is denied ({cause_of(error)}); check {credentials}")
    if status == 301 or re.search("redirect without LOCATION|AuthorizationHeaderMalformed", text):
        return StoreError(f"the bucket {bucket} is in another region; set AWS_REGION to it")
    if re.search("invalid peer certificate|InvalidCertificate", text):
        return StoreError(f"the certificate of {bucket} is not trusted; name its authority in SSL_CERT_FILE")
    passing = status is None or status in (408, 429) or (status >= 500 and status not in _LASTING)
    if isinstance(error, exceptions.GenericError) and passing:
        return StoreOutageError(f"{bucket} does not answer: {cause_of(error)}")
    return StoreError(f"{place}: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """The store's own words, without obstore's dump of its internals."""
    answer = _XML_MESSAGE.search(str(error)) or _FAILED_REQUEST.search(str(error))
    # Azure's further lines differ for each request, which would keep equal causes from being grouped.
    return redact((html.unescape(f"{answer[1]}: {answer[2]}") if answer else str(error)).partition("\n")[0])
