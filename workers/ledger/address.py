"""BURNISH_REDIS_URL, from which both redis-py's and Kombu's configurations are derived."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool

from burnish.pipeline.errors import OptionError
from burnish.workers.redaction import keep_secret
from burnish.workers.settings import Settings

TIMEOUTS = {"socket_connect_timeout": 3, "socket_timeout": 5}

_SENTINEL = "+sentinel"
_SENTINEL_PORT = 26379


@dataclass(frozen=True)
class Address:
    parameters: dict[str, Any] = field(repr=False)
    """As redis-py names them: the place of a single server, the login, the database and `ssl_*`."""
    tls: bool = False
    sentinels: tuple[tuple[str, int], ...] = ()
    service: str = ""
    """The name under which the Sentinels know the primary."""
    sentinel_login: dict[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        places = ",".join(self.places)
        return f"{places}/{self.service}" if self.service else str(self.parameters.get("path", places))

    @property
    def places(self) -> list[str]:
        """HOST:PORT of the server, or of each Sentinel."""
        server = (self.parameters.get("host", "localhost"), self.parameters.get("port", 6379))
        return [f"{f'[{host}]' if ':' in host else host}:{port}" for host, port in self.sentinels or [server]]

    @property
    def tls_parameters(self) -> dict[str, Any]:
        given = {name: value for name, value in self.parameters.items() if name.startswith("ssl_")}
        # Left to itself, Kombu accepts any certificate.
        return {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **given} if self.tls else {}

    @property
    def sentinel_parameters(self) -> dict[str, Any]:
        return {**TIMEOUTS, **self.sentinel_login, "ssl": self.tls, **self.tls_parameters}

    def pool(self, **defaults: Any) -> redis.ConnectionPool:
        parameters: dict[str, Any] = TIMEOUTS | defaults | self.parameters
        # Each thread needs its connection, and a URL that other programs share may limit them.
        parameters.pop("max_connections", None)
        if not self.sentinels:
            return redis.ConnectionPool(**parameters)
        sentinels = Sentinel(self.sentinels, sentinel_kwargs=self.sentinel_parameters)
        return SentinelConnectionPool(self.service, sentinels, ssl=self.tls, **parameters)  # type: ignore[no-untyped-call]


def read_address(settings: Settings) -> Address:
    if settings.redis_url is None:
        raise OptionError(
            "the fleet has no address: set BURNISH_REDIS_URL, as in redis://HOST:6379/0 "
            "(on one machine, `burnish run` needs none)"
        )
    try:
        address = _parse(settings.redis_url.get_secret_value().strip())
        address.pool().make_connection()
    except (ValueError, TypeError, redis.RedisError):
        # The parser's own message may quote a piece of the password.
        raise OptionError(
            "BURNISH_REDIS_URL is not like redis://:PASSWORD@HOST:6379/0, rediss://..., unix:///PATH or "
            "redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/SERVICE/0 "
            "(signs such as / # ? in a password must be percent-encoded)"
        ) from None
    for login in (address.parameters, address.sentinel_login):
        keep_secret(login.get("password", ""))
    return address


def _parse(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    tls = scheme.startswith("rediss")
    if not scheme.endswith(_SENTINEL):
        return Address(parse_url(url.replace("redis+socket://", "unix://", 1)), tls)  # type: ignore[no-untyped-call]

    # urlsplit takes one host only.
    authority, _, rest = rest.partition("/")
    login, at, hosts = authority.rpartition("@")
    service, _, database = (tail := urlsplit(f"/{rest}")).path[1:].partition("/")
    sentinels = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not service or not all(each.hostname for each in sentinels) or not f"0{database}".isdecimal():
        raise ValueError
    single = f"{scheme.removesuffix(_SENTINEL)}://{login}{at}/{database}?{tail.query}"
    parameters: dict[str, Any] = parse_url(single)  # type: ignore[no-untyped-call]
    parameters.pop("connection_class", None)
    sentinel_login = {
        part: parameters.pop(name)
        for part in ("username", "password")
        if (name := f"sentinel_{part}") in parameters
    }
    places = tuple((str(each.hostname), each.port or _SENTINEL_PORT) for each in sentinels)
    return Address(parameters, tls, places, unquote(service), sentinel_login)
