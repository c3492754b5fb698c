"""Prometheus metrics and health checks, on one port."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from threading import Thread

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, MetricsHandler

from burnish.workers import queues
from burnish.workers.engine.protocol import Reply
from burnish.workers.errors import EngineError
from burnish.workers.host.worker import Worker
from burnish.workers.records import Outcome
from burnish.workers.setbacks import Retry

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800)
_SECONDS_UNTIL_STUCK = 60
_RETRIES = {"interrupted": "interrupted", "unable": "handed_back"}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._backlog = Gauge("burnish_backlog", "Jobs waiting in the fleet.", ["queue"], registry=registry)
        self.ready = Gauge("burnish_worker_ready", "1 while this worker can work.", registry=registry)
        self.barred = Gauge("burnish_worker_barred_batches", "Batches left to others.", registry=registry)
        self._jobs = Counter("burnish_jobs", "Attempts by how they ended.", ["outcome"], registry=registry)
        self._sorts = Counter("burnish_sorts", "Jobs by where they sorted.", ["device"], registry=registry)
        self._stages = Histogram(
            "burnish_stage_seconds",
            "Time per stage of a job.",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        for outcome in ("done", "skipped", "failed", "retried", "handed_back", "interrupted"):
            self._jobs.labels(outcome)

    def observe(self, reply: Reply, step: Outcome | Retry) -> None:
        if isinstance(step, Retry):
            self._jobs.labels(_RETRIES.get(reply.verdict, "retried")).inc()
            return
        self._jobs.labels("skipped" if step.skipped else step.state).inc()
        if step.figures and not step.skipped:
            self._sorts.labels(step.figures.device).inc()
        for stage, seconds in reply.seconds.items():
            self._stages.labels(stage).observe(seconds)

    def show_backlog(self, backlog: dict[str, int]) -> None:
        for label, queue in (("cpu", queues.CPU), ("gpu", queues.GPU)):
            self._backlog.labels(label).set(backlog[queue] + backlog[queue + queues.URGENT])


@contextmanager
def serve_monitoring(metrics: Metrics, worker: Worker, host: str, port: int) -> Iterator[None]:
    class Handler(MetricsHandler):
        registry = metrics.registry

        def do_GET(self) -> None:  # noqa: N802
            beat, is_fit = worker.heartbeat.latest, worker.fitness.is_ready
            checks = {
                "/healthz": time.monotonic() - worker.heartbeat.last_turn < _SECONDS_UNTIL_STUCK,
                "/readyz": beat is not None and is_fit,
            }
            if self.path in checks:
                self.send_response(HTTPStatus.OK if checks[self.path] else HTTPStatus.SERVICE_UNAVAILABLE)
                self.end_headers()
                return
            metrics.ready.set(checks["/readyz"])
            metrics.barred.set(len(worker.fitness.barred_from))
            if beat is not None:
                metrics.show_backlog(beat.backlog)
            super().do_GET()

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise EngineError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    with server:
        Thread(target=server.serve_forever, args=(0.1,), name="monitoring", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
