"""Keeps credentials out of causes and logs, whose text may come from libraries and users' passes."""

import os
import re

_HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|SERVICE_ACCOUNT)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=[?&]sig=)[^&\s]+|(?<=[?&]password=)[^&\s]+")
# Hiding a stand-in such as "test" would only garble the words around it.
_SHORTEST_SECRET = 6

_secrets: set[str] = set()


def keep_secret(secret: str) -> None:
    _secrets.add(secret)


def redact(text: str) -> str:
    secrets = _secrets | {os.environ[name] for name in os.environ if _SECRET_VARIABLE.fullmatch(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    return _IN_URL.sub(_HIDDEN, text)
