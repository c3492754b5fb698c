"""The way to Redis: its address, the ledger's script, and errors that never show the password."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import NoScriptError
from redis.retry import Retry

from burnish.pipeline.errors import OptionError
from burnish.workers.errors import QueueError, QueueOutageError
from burnish.workers.redaction import keep_secret, redact
from burnish.workers.settings import Settings

Answer = TypeVar("Answer")

TIMEOUTS = {"socket_connect_timeout": 3, "socket_timeout": 5}

_SCRIPTS = ("common.lua", "batches.lua", "jobs.lua", "workers.lua")
_DISPATCH = "return cjson.encode(operations[ARGV[1]](cjson.decode(ARGV[2])) or false)"
_SECONDS_BETWEEN_TRIES = 0.2


class Connection:
    """Safe to share between threads."""

    def __init__(self, settings: Settings) -> None:
        self.parameters = _parameters(settings)
        """As redis-py reads the address."""
        keep_secret(self.parameters.get("password", ""))
        # One retry replaces a connection that a restart has left stale.
        defaults: dict[str, Any] = {**TIMEOUTS, "decode_responses": True, "retry": Retry(NoBackoff(), 1)}
        self._client = redis.Redis.from_pool(redis.ConnectionPool(**defaults | self.parameters))
        folder = resources.files(__package__)
        source = "\n".join([*((folder / name).read_text(encoding="utf-8") for name in _SCRIPTS), _DISPATCH])
        self._script = self._client.register_script(source)
        self._per_thread = threading.local()

    @property
    def address(self) -> str:
        host, port = self.parameters.get("host", "localhost"), self.parameters.get("port", 6379)
        return str(self.parameters.get("path") or f"{host}:{port}")

    def ping(self) -> None:
        with self.client() as client:
            client.ping()

    def call(self, operation: str, **arguments: Any) -> Any:
        """Run one of the ledger's operations. Lua has one empty table, so an empty list comes as {}."""
        with self.client():
            return json.loads(self._script(args=(operation, json.dumps(arguments))))

    def call_often(self, operation: str, **arguments: Any) -> Any:
        """As `call`, on a connection that this thread keeps: the client's layers cost as much as the trip."""
        with self.client() as client, suppress(redis.ConnectionError, NoScriptError):
            if (own := getattr(self._per_thread, "connection", None)) is None:
                own = self._per_thread.connection = client.connection_pool.make_connection()
            own.send_command("EVALSHA", self._script.sha, 0, operation, json.dumps(arguments))
            return json.loads(own.read_response())
        return self.call(operation, **arguments)

    @contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.AuthenticationError:
            raise QueueError(
                f"Redis at {self.address} did not accept the password; "
                "give it in BURNISH_REDIS_URL, as in redis://:PASSWORD@HOST:6379/0"
            ) from None
        except (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError) as error:
            raise QueueOutageError(
                f"cannot reach Redis at {self.address} ({redact(str(error)).rstrip('.')}); "
                "check BURNISH_REDIS_URL and that the server is running"
            ) from None
        except redis.RedisError as error:
            raise QueueError(f"Redis at {self.address} answered: {redact(str(error))}") from None


def patiently(attempt: Callable[[], Answer], seconds: float) -> Answer:
    """Ride out a restart of Redis."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except QueueOutageError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_SECONDS_BETWEEN_TRIES)


def _parameters(settings: Settings) -> dict[str, Any]:
    if settings.redis_url is None:
        raise OptionError(
            "the fleet has no address: set BURNISH_REDIS_URL, as in redis://HOST:6379/0 "
            "(on one machine, `burnish run` needs none)"
        )
    url = settings.redis_url.get_secret_value().strip()
    try:
        parameters: dict[str, Any] = parse_url(url.replace("redis+socket://", "unix://", 1))  # type: ignore[no-untyped-call]
        redis.ConnectionPool(**parameters).make_connection()
    except (ValueError, TypeError, redis.RedisError):
        # The parser's own message may quote a piece of the password.
        raise OptionError(
            "BURNISH_REDIS_URL is not like redis://:PASSWORD@HOST:6379/0, rediss://... or unix:///PATH "
            "(signs such as / # ? in a password must be percent-encoded)"
        ) from None
    return parameters
