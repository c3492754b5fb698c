"""Queues a batch for the fleet."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any

from burnish.pipeline.options import checked_options
from burnish.workers import queues
from burnish.workers.errors import QueueError
from burnish.workers.ledger.batches import CHUNK, Batches
from burnish.workers.ledger.connection import Connection, patiently
from burnish.workers.records import BatchRecord, JobRecord
from burnish.workers.settings import Settings, load_settings
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.submit import uploads
from burnish.workers.submit.batch import Batch
from burnish.workers.submit.plan import Plan, make_plan
from burnish.workers.submit.sources import Reference, Source

_UPLOAD_CHUNK = 32
_SECONDS_OF_PATIENCE = 60


def submit(
    sources: Reference | Iterable[Reference],
    out: Reference,
    *,
    sort_only: bool = False,
    priority: bool = False,
    force: bool = False,
    redis_url: str | None = None,
    **options: Any,
) -> Batch:
    """Queue a job for each model, and return when all are queued.

    Args:
        sources: Files, folders, globs, `@list.txt`, or objects and prefixes in `s3://`, `gs://` or `az://`.
        out: The folder or prefix for the results.
        sort_only: Only sort, which takes `.npz` edge lists too.
        priority: Pass the batches that were queued without it.
        force: Convert even where the stored result is up to date.
        redis_url: The fleet's address, in place of BURNISH_REDIS_URL.
        options: The conversion options, as `burnish.optimize` takes them.
    """
    chosen = checked_options(options)
    producer = Producer(load_settings(redis_url=redis_url))
    references = [sources] if isinstance(sources, str | os.PathLike) else sources
    plan = make_plan(references, out, chosen, sort_only=sort_only, force=force, priority=priority)
    producer.queue(plan)
    return Batch(plan.batch.id, redis_url=redis_url)


class Producer:
    def __init__(self, settings: Settings, *, workers_are_local: bool = False) -> None:
        connection = Connection(settings)
        connection.ping()
        self._settings = settings
        self._batches = Batches(connection, settings)
        self._workers_are_local = workers_are_local

    def queue(self, plan: Plan, progress: Callable[[int], None] = lambda queued: None) -> None:
        batch, sources = plan.batch, plan.sources
        uploading = not (self._workers_are_local or isinstance(locate(batch.destination), LocalPlace))
        if uploading:
            batch = uploads.with_uploaded_inputs(batch)
        uploading = uploading and any(isinstance(source.place, LocalPlace) for source in sources)
        chunk = _UPLOAD_CHUNK if uploading else CHUNK

        with self._submission(batch, len(sources)), uploads.uploader(batch) as upload_all:
            queued = 0
            while part := sources[queued : queued + chunk]:
                indexes = range(queued, queued + len(part))
                if uploading:
                    records = upload_all(indexes, part)
                else:
                    records = [JobRecord(name=source.name, source=str(source.place)) for source in part]
                queued = self._add(batch, zip(indexes, part, records, strict=True))
                progress(queued)

    def _add(self, batch: BatchRecord, jobs: Iterable[tuple[int, Source, JobRecord]]) -> int:
        rows = [
            (
                index,
                queues.route(batch.kind, source.size, batch.urgent, self._settings.gpu_min_bytes),
                record.model_dump_json(exclude_none=True),
            )
            for index, source, record in jobs
        ]
        queued = patiently(lambda: self._batches.add(batch.id, rows), _SECONDS_OF_PATIENCE)
        if queued is None:
            raise QueueError(
                f"batch {batch.id} takes no more jobs: it was cancelled, or this producer was silent for "
                "too long; submit again to queue the rest"
            )
        return queued

    @contextmanager
    def _submission(self, batch: BatchRecord, expected: int) -> Iterator[None]:
        """Holds a lease on the open batch, so that workers seal it should this process die."""
        over = Event()

        def keep_lease() -> None:
            while not over.wait(self._settings.beat_seconds):
                with suppress(QueueError):
                    self._batches.still_submitting(batch.id)

        patiently(lambda: self._batches.open(batch, expected), _SECONDS_OF_PATIENCE)
        Thread(target=keep_lease, name="submission", daemon=True).start()
        try:
            yield
        except BaseException:
            with suppress(QueueError):
                self._batches.seal(batch.id)
            raise
        else:
            patiently(lambda: self._batches.seal(batch.id), _SECONDS_OF_PATIENCE)
        finally:
            over.set()
