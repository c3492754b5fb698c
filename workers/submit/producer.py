"""Queues a batch for the fleet."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from burnish.pipeline.version import VERSION
from burnish.workers.engine.context import remove_abandoned_workspaces
from burnish.workers.errors import QueueError, StoreError
from burnish.workers.ledger.batches import CHUNK, Batches
from burnish.workers.ledger.connection import Connection, patiently
from burnish.workers.lifetime import scratch_folder
from burnish.workers.records import BatchRecord, JobRecord
from burnish.workers.settings import Settings, load_settings
from burnish.workers.storage.locating import locate
from burnish.workers.submit import uploads
from burnish.workers.submit.batch import Batch
from burnish.workers.submit.lists import Reference
from burnish.workers.submit.plan import BatchOptions, BatchPlan, keyword_options, make_plan

_UPLOAD_CHUNK = 32
_SECONDS_OF_PATIENCE = 60


def submit(
    sources: Reference | Iterable[Reference],
    out: Reference,
    *,
    config: Reference | None = None,
    root: Reference | None = None,
    sort_only: bool = False,
    force: bool = False,
    overwrite: bool = False,
    prune: bool = False,
    publish: bool = False,
    staging: Reference | None = None,
    priority: bool = False,
    redis_url: str | None = None,
    **options: Any,
) -> Batch:
    """Queue a job for each model, and return when all are queued.

    It takes the arguments of `burnish.run` that describe a batch, and these:

    Args:
        staging: The prefix to which local files are uploaded, in place of the destination.
        priority: Pass the batches that were queued without it.
        redis_url: The fleet's address, in place of BURNISH_REDIS_URL.
    """
    how = BatchOptions(
        config=config,
        root=root,
        sort_only=sort_only,
        force=force,
        overwrite=overwrite,
        prune=prune,
        publish=publish,
        staging=staging,
        priority=priority,
    )
    with scratch_folder() as arrays:
        chosen = keyword_options(options, config, arrays)
        producer = Producer(load_settings(redis_url=redis_url))
        plan = make_plan(sources, out, chosen, how)
        producer.queue(plan, temporary=list(arrays.glob("*.npz")))
    return Batch(plan.batch.id, redis_url=redis_url)


class Producer:
    def __init__(self, settings: Settings) -> None:
        connection = Connection(settings)
        connection.ping()
        self._settings = settings
        self._batches = Batches(connection, settings)

    def queue(
        self,
        plan: BatchPlan,
        progress: Callable[[int], None] = lambda queued: None,
        temporary: Collection[Path] = (),
    ) -> None:
        """`temporary` files are gone before the workers need them, so they are uploaded in any case."""
        batch, total = plan.batch, len(plan.jobs)
        remove_abandoned_workspaces(locate(batch.destination))
        uploading = bool(temporary) or (batch.uploading and _has_local_files(plan))
        queued, chunk = 0, _UPLOAD_CHUNK if uploading else CHUNK
        # Another release would not take for up to date what this one does.
        even_if_done = uploading and any(worker.version != VERSION for worker in self._batches.workers())
        uploader = uploads.uploader(
            batch, lambda path: batch.uploading or path in temporary, even_if_done=even_if_done
        )
        with self._submission(batch, total):
            try:
                with uploader as upload_all:
                    while indexes := range(queued, min(queued + chunk, total)):
                        jobs = {index: plan.jobs[index].record for index in indexes}
                        queued = self._add(plan, upload_all(jobs) if uploading else jobs)
                        progress(queued)
            except BaseException:
                if uploading:
                    self._remove_unneeded_uploads(batch, queued + chunk)
                raise

    def _remove_unneeded_uploads(self, batch: BatchRecord, end: int) -> None:
        """A cancelled batch may have ended before the last uploads did."""
        with suppress(QueueError, StoreError):
            status = self._batches.status(batch.id)
            uploads.remove_uploads(
                batch, range(status.total, end) if status.queued or status.running else None
            )

    def _add(self, plan: BatchPlan, jobs: Mapping[int, JobRecord]) -> int:
        batch = plan.batch
        rows = [
            (index, plan.queue_of(index, self._settings), record.model_dump_json(exclude_none=True))
            for index, record in jobs.items()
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


def _has_local_files(plan: BatchPlan) -> bool:
    def named(job: JobRecord) -> list[str]:
        options = job.options or plan.batch.options
        return [job.source, *options.verify_inputs, options.calibration or ""]

    return any(reference.startswith("/") for job in plan.jobs for reference in named(job.record))
