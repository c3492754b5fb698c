"""What the queue itself costs: 100,000 empty jobs through Redis with AOF, beside bare Celery.

python -m benchmarks.throughput [--jobs N] [--json]
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from celery import Celery

from benchmarks.fleet_parts import conclude, temporary_fleet
from tests.queued.fleet import Fleet
from tests.queued.servers import until

EMPTY_JOBS = Path(__file__).parent / "empty_jobs"
CONCURRENCY = 2
MOST_BARE_JOBS = 30_000
TURN_SECONDS = 1
IDLE_SECONDS = 6


@dataclass
class Runner:
    """A worker on a full queue, which is suspended except during its turns."""

    pid: int
    waiting: Callable[[], int]
    jobs: int = 0
    seconds: float = 0

    def __post_init__(self) -> None:
        full = self.waiting()
        until(lambda: self.waiting() < full - 200)
        main = psutil.Process(self.pid)
        self._processes = [main, *main.children()]
        self.suspend()

    def suspend(self) -> None:
        for process in self._processes:
            process.suspend()

    def resume(self) -> None:
        for process in self._processes:
            process.resume()

    def take_turn(self) -> bool:
        """False once the queue has run dry; that turn does not count."""
        before, started = self.waiting(), time.perf_counter()
        self.resume()
        time.sleep(TURN_SECONDS)
        self.suspend()
        seconds, after = time.perf_counter() - started, self.waiting()
        if after:
            self.jobs += before - after
            self.seconds += seconds
        return after > 0


@contextmanager
def bare_celery(jobs: int) -> Iterator[Runner]:
    with temporary_fleet() as fleet:
        with Celery(broker=fleet.redis.url) as app, app.producer_or_acquire() as producer:
            for index in range(jobs):
                app.send_task("nothing", [f"batch/{index}"], producer=producer, ignore_result=True)
        flags = f"--concurrency {CONCURRENCY} --without-gossip --without-mingle --without-heartbeat"
        worker = subprocess.Popen(
            [sys.executable, "-m", "celery", "--app", "bare_celery", "worker", *flags.split()],
            cwd=EMPTY_JOBS,
            env=fleet.environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        fleet.processes.append(worker)
        yield Runner(worker.pid, lambda: fleet.redis.client.llen("celery"))


def redis_seconds(fleet: Fleet) -> float:
    used = fleet.redis.client.info("cpu")
    return float(used["used_cpu_sys"] + used["used_cpu_user"])


def idle_worker_cost(fleet: Fleet) -> float:
    """Microseconds a second that Redis spends in the commands of a worker without jobs."""
    fleet.redis.client.config_resetstat()
    time.sleep(IDLE_SECONDS)
    commands = fleet.redis.client.info("commandstats")
    return sum(commands[f"cmdstat_{name}"]["usec"] for name in ("evalsha", "brpop")) / IDLE_SECONDS


def write_sources(folder: Path, jobs: int) -> None:
    for index in range(jobs):
        family = folder / f"family-{index // 1000:03}"
        family.mkdir(exist_ok=True)
        (family / f"checkpoint-{index:06}.onnx").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    jobs = given.jobs
    if jobs < 5000:
        parser.error("--jobs must be 5,000 or more, for the queues to outlast a few turns")

    with temporary_fleet() as fleet:
        fleet.environment["PYTHONPATH"] = os.fspath(EMPTY_JOBS)
        client = fleet.redis.client
        write_sources(fleet.models, jobs)
        empty, cpu_before = client.info("memory")["used_memory"], redis_seconds(fleet)

        started = time.perf_counter()
        batch = fleet.submit()
        submission_rate = jobs / (time.perf_counter() - started)
        queued = client.info("memory")["used_memory"]

        # The two take turns, so that whatever else the machine does slows both alike.
        with bare_celery(min(jobs, MOST_BARE_JOBS)) as bare:
            worker = fleet.worker(engines=CONCURRENCY, ready=False)
            ours = Runner(worker.process.pid, lambda: batch.status().queued)
            while ours.take_turn() and bare.take_turn():
                pass
        ours.resume()
        while batch.status().state == "running":
            time.sleep(0.1)
        started = time.perf_counter()
        status = batch.wait()
        summary_seconds = time.perf_counter() - started
        cpu_per_job = (redis_seconds(fleet) - cpu_before) / jobs
        memory = client.info("memory")
        idle_cost = idle_worker_cost(fleet)

    rate, bare_rate, peak = ours.jobs / ours.seconds, bare.jobs / bare.seconds, memory["used_memory_peak"]
    conclude(
        {
            "jobs": jobs,
            "engines": CONCURRENCY,
            "submitted_per_second": round(submission_rate),
            "jobs_per_second": round(rate),
            "bare_celery_jobs_per_second": round(bare_rate),
            "ratio_to_bare_celery": round(rate / bare_rate, 2),
            "summary_seconds": round(summary_seconds, 1),
            "redis_peak_megabytes": round(peak / 1e6, 1),
            "redis_bytes_per_queued_job": round((queued - empty) / jobs),
            "redis_bytes_per_ended_job": round((memory["used_memory"] - empty) / jobs),
            "redis_cpu_microseconds_per_job": round(cpu_per_job * 1e6),
            "jobs_per_second_that_fill_one_redis": round(1 / cpu_per_job),
            "redis_microseconds_per_second_of_an_idle_worker": round(idle_cost),
        },
        {
            "every job finished": status.succeeded and status.done == jobs,
            "submitted at 1,000 a second or more": submission_rate >= 1000,
            "under 200 MB of Redis for 100,000 jobs": empty + (peak - empty) * 100_000 / jobs < 200e6,
            "at least 70% of bare Celery's throughput": rate >= 0.7 * bare_rate,
        },
        given.json,
    )


if __name__ == "__main__":
    main()
