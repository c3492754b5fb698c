"""Keeps credentials out of causes and logs, whose text may come from libraries and users' passes."""

import os
import re
from collections.abc import Callable

_HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|SERVICE_ACCOUNT)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=[?&]sig=)[^&\s]+|(?<=[?&]password=)[^&\s]+")
# Hiding a stand-in such as "test" would only garble the words around it.
_SHORTEST_SECRET = 6

_secrets: set[str] = set()


def keep_secret(secret: str) -> None:
    _secrets.add(secret)


def redact(text: str) -> str:
    return redactor()(text)


def redactor() -> Callable[[str], str]:
    """Looks the secrets up once, for those who have much to redact."""
    secrets = _secrets | {os.environ[name] for name in os.environ if _SECRET_VARIABLE.fullmatch(name)}
    longest_first = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, _HIDDEN)
        return _IN_URL.sub(_HIDDEN, text) if "@" in text or "=" in text else text

    return hide
