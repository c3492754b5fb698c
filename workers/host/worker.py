"""A member of the fleet: claims the jobs that Celery delivers, and sees each through an engine."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Event, Thread
from typing import TypeVar

from pydantic import ValidationError

from burnish.pipeline.version import VERSION
from burnish.workers.engine.protocol import Convert, Order, RemoveUpload, Reply, Summarize
from burnish.workers.errors import QueueError, QueueOutageError
from burnish.workers.host.delivery import Delivery
from burnish.workers.host.engine_pool import EnginePool
from burnish.workers.host.engine_process import Engine, Limits
from burnish.workers.host.policy import MOST_OUTAGES, decide
from burnish.workers.ledger.batches import Batches
from burnish.workers.ledger.connection import Connection, patiently
from burnish.workers.ledger.leases import Beat, Claim, Leases, new_token
from burnish.workers.records import BatchRecord, JobRecord, Outcome
from burnish.workers.setbacks import Retry
from burnish.workers.settings import Settings
from burnish.workers.status import WorkerStatus

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_batch_record = lru_cache(maxsize=64)(BatchRecord.model_validate_json)


@dataclass(frozen=True)
class _Attempt:
    claim: Claim
    on_gpu: bool
    stop: Event = field(default_factory=Event)


class Worker:
    def __init__(
        self,
        settings: Settings,
        pool: EnginePool,
        local_roots: Sequence[str],
        observe: Callable[[Reply, Outcome | Retry], None] = lambda reply, step: None,
    ) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{new_token()[:4]}"
        self.beat: Beat | None = None
        """The ledger's latest answer; None while Redis is away."""
        self.last_turn = time.monotonic()
        """When the watch last came round."""
        self._settings = settings
        self._pool = pool
        self._local_roots = tuple(map(os.path.realpath, local_roots))
        self._observe = observe
        self._limits = Limits(settings.time_limit, settings.memory_limit)
        self._attempts: dict[str, _Attempt] = {}
        self._draining, self._aborting, self._leaving = Event(), Event(), Event()

        connection = Connection(settings)
        devices = tuple(str(engine.gpu or "cpu") for engine in pool.engines)
        described = WorkerStatus(name=self.name, version=VERSION, devices=devices)
        self._leases = Leases(connection, described, settings.lease_seconds)
        self._batches = Batches(connection, settings)
        self._delivery = Delivery(
            connection.parameters, self.name, len(pool.engines), self._handle, self._takes_gpu_work
        )
        self._watch = Thread(target=self._keep_watch, name="watch", daemon=True)

    def start(self) -> None:
        self._send_beat()
        self._watch.start()
        self._delivery.start()

    def drain(self) -> None:
        """Take no more jobs, and end when the running ones have."""
        self._draining.set()
        self._delivery.stop_taking()

    def abort(self) -> None:
        """Give the running jobs back, and end."""
        self._aborting.set()
        self.drain()
        for attempt in tuple(self._attempts.values()):
            attempt.stop.set()

    def has_ended(self, wait: float = 0) -> bool:
        return self._delivery.has_ended(wait)

    def leave(self) -> None:
        self._leaving.set()
        self._watch.join()
        with suppress(QueueError):
            self._leases.leave()

    # One job, on a thread of Celery's pool.

    def _handle(self, job_id: str, wants_gpu: bool) -> None:
        token = new_token()
        try:
            with self._pool.engine(wants_gpu) as engine:
                claim = self._insist(lambda: self._leases.claim(job_id, token))
                if claim is not None:
                    self._attempts[token] = _Attempt(claim, wants_gpu)
                    self._see_through(self._attempts[token], engine)
        except QueueError as error:
            log.error("%s; the job is left to its lease", error, extra={"job": job_id})
        finally:
            self._attempts.pop(token, None)

    def _see_through(self, attempt: _Attempt, engine: Engine) -> None:
        claim = attempt.claim
        try:
            order = self._order(claim, engine)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            cause = f"burnish {VERSION} cannot read the job's record: {where}: {problem['msg']}"
            self._conclude(claim, Reply(verdict="refused", cause=cause), None)
            return

        def still_held() -> bool:
            return self._insist(lambda: self._leases.renew(claim))

        if self._aborting.is_set():
            attempt.stop.set()
        reply = engine.run(order, self._limits, attempt.stop, still_held)
        job = order.task.job if isinstance(order.task, Convert) else None
        succeeded = self._conclude(claim, reply, job) and reply.verdict == "done"
        # Only now: until the outcome is recorded, another attempt may need the source.
        if succeeded and isinstance(order.task, Convert) and order.task.job.uploaded:
            removal = order.model_copy(update={"task": RemoveUpload(uploaded=order.task.index)})
            engine.run(removal, self._limits, self._aborting, still_held)

    def _order(self, claim: Claim, engine: Engine) -> Order:
        batch = _batch_record(claim.batch)
        task: Convert | Summarize
        if claim.job is None:
            task = Summarize(
                entries=self._insist(lambda: self._batches.entries(batch.id)),
                never_queued=self._insist(lambda: self._batches.status(batch.id)).never_queued,
            )
        else:
            task = Convert(
                index=int(claim.job_id.rpartition("/")[2]),
                job=JobRecord.model_validate_json(claim.job),
                device=self._pool.device_for(engine, claim.setbacks.crashes),
            )
        return Order(batch=batch, task=task, local_roots=self._local_roots)

    def _conclude(self, claim: Claim, reply: Reply, job: JobRecord | None) -> bool:
        """Whether the job has now ended with this reply."""
        step = decide(reply, claim.setbacks, self._settings.lease_seconds)
        cause = step.cause if isinstance(step, Outcome) else reply.cause
        about = {"job": claim.job_id, "result": job and job.name, "cause": cause}
        if reply.cuda_faulted:
            log.warning("the engine was restarted after a CUDA fault", extra=about)
        if isinstance(step, Retry):
            self._insist(lambda: self._leases.give_back(claim, step))
            log.warning("attempt ended: %s", reply.verdict, extra=about)
        elif self._insist(lambda: self._leases.finish(claim, step)):
            outcome = "skipped" if step.skipped else step.state
            log.log(logging.WARNING if step.cause else logging.INFO, "job %s", outcome, extra=about)
        else:
            log.warning("attempt ended: the job has passed to another worker", extra=about)
            return False
        if claim.job is not None:
            self._observe(reply, step)
        return isinstance(step, Outcome)

    def _insist(self, call: Callable[[], Answer]) -> Answer:
        """Wait for Redis as long as it takes, since the work is done, unless told to stop at once."""
        while True:
            try:
                return patiently(call, 0 if self._aborting.is_set() else 1)
            except QueueOutageError:
                if self._aborting.is_set():
                    raise

    def _takes_gpu_work(self, in_hand: int) -> bool:
        if self._pool.has_gpu:
            on_their_way = in_hand - sum(attempt.on_gpu for attempt in tuple(self._attempts.values()))
            return self._pool.idle_gpus > on_their_way
        beat = self.beat
        return beat is not None and beat.gpu_workers == 0

    # The watch, on a thread of its own.

    def _keep_watch(self) -> None:
        lease = self._settings.lease_seconds
        connected_since, last_answer = 0.0, -math.inf
        while not self._leaving.wait(self._settings.beat_seconds):
            self.last_turn = time.monotonic()
            try:
                self._send_beat()
                now = time.monotonic()
                if now - last_answer > lease / 2:
                    connected_since = now
                last_answer = now
                # Just after an outage every lease looks expired, until its holder has had time to renew.
                for job_id in self._leases.reap(
                    trust_leases=now - connected_since >= lease / 5, most_outages=MOST_OUTAGES
                ):
                    log.warning("job recovered from a lost worker", extra={"job": job_id})
            except QueueError as error:
                if self.beat is not None:
                    log.warning("%s", error)
                self.beat = None

    def _send_beat(self) -> None:
        attempts = dict(self._attempts)
        held = {token: attempt.claim.job_id for token, attempt in attempts.items()}
        self.beat = self._leases.beat(held, self._pool.has_gpu and not self._draining.is_set())
        for token in self.beat.lost:
            attempts[token].stop.set()
