"""Checks of what a fleet depends on, each with its remedy."""

import secrets
from collections.abc import Iterator
from typing import Literal

import redis

from burnish.pipeline.errors import BurnishError
from burnish.workers.engine import gpus
from burnish.workers.errors import EngineError
from burnish.workers.ledger.batches import Batches
from burnish.workers.ledger.connection import Connection
from burnish.workers.lifetime import scratch_folder
from burnish.workers.records import Record
from burnish.workers.redis_server import find_server
from burnish.workers.settings import Settings
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate


class Finding(Record):
    subject: Literal["redis", "workers", "store", "gpu"]
    level: Literal["ok", "note", "problem"]
    text: str


def examine(settings: Settings, destination: str | None) -> Iterator[Finding]:
    try:
        yield from _fleet(settings) if settings.redis_url else _one_machine()
    except BurnishError as error:
        yield Finding(subject="redis", level="problem", text=str(error))
    yield _store(destination)
    yield from _gpus()


def _one_machine() -> Iterator[Finding]:
    server = find_server()
    run = f"starts {server}" if server else "works without a queue, since redis-server is not installed"
    text = f"BURNISH_REDIS_URL is not set, so there is no fleet to check; `burnish run` {run}"
    yield Finding(subject="redis", level="note", text=text)


def _fleet(settings: Settings) -> Iterator[Finding]:
    connection = Connection(settings)
    workers = Batches(connection, settings).workers()
    yield Finding(subject="redis", level="ok", text=f"{connection.address} answers and runs scripts")
    # INFO, since hosted servers forbid CONFIG.
    with connection.client() as client:
        try:
            info = client.info()
        except redis.ResponseError:
            info = {}
    for name, wanted, good, danger in (
        ("aof_enabled", 1, "appendonly yes", "a restart loses jobs"),
        ("maxmemory_policy", "noeviction", "maxmemory-policy noeviction", "a full server may drop jobs"),
    ):
        if name not in info:
            yield Finding(subject="redis", level="note", text=f"the server does not tell if it has {good}")
        elif info[name] == wanted:
            yield Finding(subject="redis", level="ok", text=good)
        else:
            yield Finding(subject="redis", level="problem", text=f"{danger}: set `{good}` in redis.conf")
    if workers:
        yield Finding(subject="workers", level="ok", text=f"{len(workers)} alive")
    else:
        yield Finding(subject="workers", level="note", text="none is alive; start one with `burnish worker`")


def _store(destination: str | None) -> Finding:
    if destination is None:
        return Finding(subject="store", level="note", text="not checked; name one with --out DEST")
    try:
        folder = locate(destination)
        folder.check_as_destination()
        while isinstance(folder, LocalPlace) and not folder.path.exists():
            folder = folder.parent
        probe = folder / f"burnish-doctor-{secrets.token_hex(4)}"
        with scratch_folder() as scratch:
            (scratch / "probe").write_bytes(b"probe")
            probe.receive(scratch / "probe")
        probe.read()
        probe.remove()
    except (BurnishError, OSError) as error:
        return Finding(subject="store", level="problem", text=str(error))
    return Finding(subject="store", level="ok", text=f"{folder} can be written, read and cleaned")


def _gpus() -> Iterator[Finding]:
    try:
        found = gpus.find_gpus()
    except EngineError as error:
        yield Finding(subject="gpu", level="note", text=f"sorting runs on the CPU: {error}")
        return
    for gpu in found:
        try:
            gpus.check(gpu)
            yield Finding(subject="gpu", level="ok", text=f"{gpu} sorts as the CPU does")
        except EngineError as error:
            text = f"{gpu}: {error}; mend its driver, or hide it with CUDA_VISIBLE_DEVICES"
            yield Finding(subject="gpu", level="problem", text=text)
