"""Runs a batch from S3 to S3 under faults, then audits it.

The store is behind a link of 16 Mbit/s, and one of the workers has a wrong key for it. Redis fails over
through Sentinel. Engines, workers, Redis and the store are killed, and the store answers 503 for a while.
Afterwards it stores a large result through the link, and times the recovery from a frozen host and a
cancellation, with the default lease.

python -m benchmarks.chaos [--jobs N] [--faults N] [--mebibytes N] [--seed N] [--json]
"""

import argparse
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import psutil
from blake3 import blake3

from benchmarks.fleet_parts import conclude, program, temporary_fleet
from burnish.workers.ledger.connection import patiently
from burnish.workers.submit.batch import Batch
from tests.queued.fleet import Fleet, Worker
from tests.queued.link import Link
from tests.queued.models import tiny_model, write_models
from tests.queued.replication import SERVICE, Sentinel, start_pair
from tests.queued.servers import S3, Prefix, Redis, isolated_environment, until

LEASE = 5
TIME_LIMIT = 15
BITS_PER_SECOND = 16e6
FAULTS = ["engine", "worker", "redis", "busy", "store", "engine", "worker", "redis"]
POISON = {
    "segfault.onnx": "SIGSEGV|SIGKILL",
    "hold.onnx": "time limit|SIGKILL",
    "truncated.onnx": "truncated or corrupt",
}
"""Each poisonous job (see tests/queued/faults) and its cause. A kill may hit its last attempt."""


def make_sources(jobs: int) -> dict[str, bytes]:
    """Each model adds its own number, so that a result in the wrong place shows."""
    sources = {f"{index:05}/model.onnx": tiny_model(index + 1) for index in range(jobs)}
    for turn, name in enumerate([*POISON, *POISON]):
        folder = f"{jobs * (turn + 1) // (2 * len(POISON) + 1):05}"
        model = sources.pop(f"{folder}/model.onnx")
        sources[f"{folder}/{name}"] = model[:50] if name == "truncated.onnx" else model
    return sources


@dataclass
class Stage:
    fleet: Fleet
    primary: Redis
    replica: Redis
    sentinel: Sentinel
    s3: S3
    link: Link

    def start_worker(self, **variables: str) -> Worker:
        return self.fleet.worker(
            "--time-limit", TIME_LIMIT, lease=LEASE, roots=[], variables=variables, ready=False
        )

    def fail_over(self) -> None:
        self.primary.kill()
        until(lambda: self.sentinel.client.sentinel_master(SERVICE)["port"] == self.replica.port)
        self.primary = self.replica


@contextmanager
def staged() -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(prefix="fleet-") as name, ExitStack() as stack:
        folder, redis = Path(name), program("redis-server", "valkey-server")
        primary, replica = start_pair(redis, folder, "--auto-aof-rewrite-percentage", "0")
        sentinel = Sentinel(redis, folder / "sentinel", primary, down_after=3)
        s3 = S3(program("weed"), folder / "s3")
        for server in (primary, replica, sentinel, s3):
            stack.callback(server.kill)
        link = stack.enter_context(closing(Link(s3.port, BITS_PER_SECOND)))
        fleet = stack.enter_context(closing(Fleet(folder, sentinel)))
        fleet.environment |= s3.environment | {"AWS_ENDPOINT_URL": link.url}
        environment = isolated_environment() | s3.environment
        os.environ.clear()
        os.environ.update(environment)
        yield Stage(fleet, primary, replica, sentinel, s3, link)


def wreak_havoc(
    stage: Stage, workers: list[Worker], batch: Batch, faults: list[str], chance: random.Random
) -> Counter[str]:
    """Spreads the faults over the batch's progress, and returns those that came before its end."""
    caused: Counter[str] = Counter()
    status = partial(patiently, batch.status, 60)
    for turn, fault in enumerate(faults, 1):
        due = 0.9 * status().total * turn / len(faults)
        until(lambda due=due: status().done >= due or status().state != "running", 300)
        if status().state != "running":
            break
        chosen = chance.randrange(len(workers))
        if fault == "engine":
            workers[chosen].await_ready()
            with suppress(psutil.NoSuchProcess):
                until(workers[chosen].engines)[0].kill()
        elif fault == "worker":
            workers[chosen].process.kill()
            workers[chosen] = stage.start_worker()
        elif fault == "failover":
            stage.fail_over()
        elif fault == "busy":
            stage.link.status = 503
            time.sleep(3)
            stage.link.status = None
        else:
            server = stage.primary if fault == "redis" else stage.s3
            server.kill()
            time.sleep(chance.uniform(0, 2))
            server.start()
        caused[fault] += 1
    return caused


def recorded_outcomes(redis: Redis, batch: Batch) -> Counter[bytes]:
    """How often each job's outcome was written, from Redis's own journal."""
    journal = b"".join(file.read_bytes() for file in redis.folder.rglob("*.aof"))
    return Counter(
        re.findall(rf"HSET\r\n\$\d+\r\nburnish:batch:{batch.id}:outcomes\r\n\$\d+\r\n(\d+)".encode(), journal)
    )


def store_large_result(stage: Stage, mebibytes: int) -> tuple[float, bool]:
    """The seconds that `burnish run` takes, and whether the result is whole."""
    model, out = onnx.load_from_string(tiny_model()), stage.s3.new_prefix()
    weights = np.random.default_rng(0).random((mebibytes * 2**16, 1, 4), np.float32)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "offset"))
    model.graph.output[0].type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension())
    onnx.save(model, stage.fleet.models / "large.onnx")
    started = time.perf_counter()
    failed = stage.fleet.start("run", "in", "--out", out.url, "--no-verify").wait()
    return time.perf_counter() - started, not failed and weights.tobytes() in out.get("large.onnx")


def is_right(out: Prefix, name: str) -> bool:
    try:
        model, report = out.get(name), json.loads(out.get(f"{name}.json"))
    except FileNotFoundError:
        return False
    if blake3(model).hexdigest() != report["result"]["digest"]:
        return False
    [offset] = onnx.load_from_string(model).graph.initializer
    return onnx.numpy_helper.to_array(offset) == int(name.partition("/")[0]) + 1


def reaction_seconds() -> tuple[float, float]:
    """From a host's freezing until its job runs elsewhere, and from `cancel` until that attempt has ended."""
    with temporary_fleet() as fleet:
        doomed = fleet.worker()
        batch = fleet.submit(write_models(fleet.models, "hold.onnx"))
        fleet.held("hold.onnx")
        fleet.worker()
        leases = fleet.redis.client.zrange("burnish:leases", 0, 0, withscores=True)
        # The worst moment is just after the lease was renewed.
        until(lambda: fleet.redis.client.zrange("burnish:leases", 0, 0, withscores=True) != leases)
        doomed.signal_host(signal.SIGSTOP)
        frozen = time.perf_counter()
        fleet.held("hold.onnx", 2)
        restarted = time.perf_counter()
        batch.cancel()
        until(lambda: batch.status().cancelled)
        return restarted - frozen, time.perf_counter() - restarted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=3000)
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--mebibytes", type=int, default=64, help="the size of the large result")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    chance = random.Random(given.seed)
    faults = [FAULTS[turn % len(FAULTS)] for turn in range(given.faults - 1)]
    chance.shuffle(faults)
    # Before Redis's first restart, which would make the replica start its journal anew.
    faults.insert(0, "failover")
    sources = make_sources(given.jobs)
    good = [name for name in sources if name.endswith("/model.onnx")]

    with staged() as stage, ThreadPoolExecutor(4) as pool:
        fleet, models, out = stage.fleet, stage.s3.new_prefix(), stage.s3.new_prefix()
        list(pool.map(models.put, sources, sources.values()))
        bad_host = stage.start_worker(AWS_SECRET_ACCESS_KEY="another-secret")
        workers = [stage.start_worker() for _ in range(3)]
        for worker in (bad_host, *workers):
            worker.await_ready()

        started = time.perf_counter()
        batch = fleet.submit(models.url, out=out.url)
        waiting = fleet.start("wait", batch.id, "--json")
        small = fleet.submit(f"{models.url}/0000[123]/*.onnx", out=stage.s3.new_prefix().url).wait(300)
        small_seconds, still_queued = time.perf_counter() - started, batch.status().queued
        caused = wreak_havoc(stage, workers, batch, faults, chance)
        status = json.loads(waiting.communicate(timeout=600)[0])
        seconds = time.perf_counter() - started

        jobs = json.loads(out.get(f"_batches/{batch.id}/summary.json"))["jobs"]
        outcomes = recorded_outcomes(stage.primary, batch)
        lost_or_doubled = sum(outcomes[b"%d" % index] != 1 for index in range(given.jobs))
        wrong = list(pool.map(partial(is_right, out), good)).count(False)
        expected = {*good, *(f"{name}.json" for name in good)}
        strays = [name for name in out.names() if name not in expected and not name.startswith("_batches/")]
        handed_back = len(bad_host.events("attempt ended"))

        # Both mostly wait.
        large_result = pool.submit(store_large_result, stage, given.mebibytes)
        restart_seconds, cancel_seconds = reaction_seconds()
        large_seconds, large_is_whole = large_result.result()

    causes = {job["name"]: job["cause"] for job in jobs if job["state"] != "done"}
    for name, cause in causes.items():
        print(f"{name}: {cause.splitlines()[0]}", file=sys.stderr)
    for name in strays:
        print(f"{name}: a stray object", file=sys.stderr)
    as_planned = causes.keys() == sources.keys() - set(good) and all(
        re.search(POISON[name.partition("/")[2]], cause) for name, cause in causes.items()
    )
    conclude(
        {
            "jobs": given.jobs,
            "done": status["done"],
            "failed": status["failed"],
            "attempts": sum(job["attempts"] for job in jobs),
            "seconds": round(seconds),
            "poisonous": len(sources) - len(good),
            **{f"{fault}_faults": caused[fault] for fault in sorted({"failover", *FAULTS})},
            "handed_back": handed_back,
            "lost_or_doubled": lost_or_doubled,
            "wrong_results": wrong,
            "stray_objects": len(strays),
            "small_batch_seconds": round(small_seconds, 1),
            "queued_after_small_batch": still_queued,
            "large_result_mebibytes": given.mebibytes,
            "large_result_seconds": round(large_seconds),
            "seconds_from_freeze_to_restart": round(restart_seconds, 1),
            "seconds_from_cancel_to_stop": round(cancel_seconds, 1),
        },
        {
            "every fault came while the batch ran": caused.total() == given.faults and handed_back > 0,
            "no job is lost": sorted(job["name"] for job in jobs) == sorted(sources),
            "each job has exactly one outcome": not lost_or_doubled,
            "only the poisonous jobs failed, each with its cause": as_planned,
            "every result is whole and matches its report": not wrong,
            "nothing else was stored": not strays,
            "a small batch ends before half of the large one": small.succeeded
            and still_queued > given.jobs / 2,
            "a large result is stored through 16 Mbit/s": large_is_whole,
            "a frozen host's job restarts within 30 s": restart_seconds <= 30,
            "a cancelled job stops within 5 s": cancel_seconds <= 5,
        },
        given.json,
    )


if __name__ == "__main__":
    main()
