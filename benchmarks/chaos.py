"""Runs a batch from S3 to S3 while engines, workers, Redis and the store are killed, then audits it.

It then times the recovery from a frozen host and a cancellation, with the default lease.

python -m benchmarks.chaos [--jobs N] [--kills N] [--seed N] [--json]
"""

import argparse
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import onnx
import psutil
from blake3 import blake3

from benchmarks.fleet_parts import conclude, program, temporary_fleet
from burnish.workers.submit.batch import Batch
from tests.queued.fleet import Fleet, Worker
from tests.queued.models import tiny_model, write_models
from tests.queued.servers import S3, Prefix, isolated_environment, until

LEASE = 5
TIME_LIMIT = 5
VICTIMS = ["engine", "worker", "redis", "engine", "worker", "redis", "engine", "store"]
POISON = {
    "segfault.onnx": "SIGSEGV",
    "hold.onnx": "time limit",
    "truncated.onnx": "truncated or corrupt",
}
"""How each poisonous job is named, and what its cause must say. See tests/queued/faults."""


def make_sources(jobs: int) -> dict[str, bytes]:
    """Each model adds its own number, so that a result in the wrong place shows."""
    sources = {f"{index:05}/model.onnx": tiny_model(index + 1) for index in range(jobs)}
    for turn, name in enumerate([*POISON, *POISON]):
        folder = f"{jobs * (turn + 1) // (2 * len(POISON) + 1):05}"
        model = sources.pop(f"{folder}/model.onnx")
        sources[f"{folder}/{name}"] = model[:50] if name == "truncated.onnx" else model
    return sources


def start_worker(fleet: Fleet) -> Worker:
    return fleet.worker("--time-limit", TIME_LIMIT, lease=LEASE, roots=[], ready=False)


def wreak_havoc(
    fleet: Fleet, s3: S3, batch: Batch, victims: list[str], chance: random.Random
) -> Counter[str]:
    """Spreads the kills over the batch's progress, and returns those that came before its end."""
    workers = [start_worker(fleet) for _ in range(3)]
    kills: Counter[str] = Counter()
    total = batch.status().total
    for turn, victim in enumerate(victims, 1):
        due = 0.9 * total * turn / len(victims)
        until(lambda due=due: batch.status().done >= due, 300)
        if batch.status().state != "running":
            break
        chosen = chance.randrange(len(workers))
        if victim == "engine":
            workers[chosen].await_ready()
            with suppress(psutil.NoSuchProcess):
                until(workers[chosen].engines)[0].kill()
        elif victim == "worker":
            workers[chosen].process.kill()
            workers[chosen] = start_worker(fleet)
        else:
            server = fleet.redis if victim == "redis" else s3
            server.kill()
            time.sleep(chance.uniform(0, 2))
            server.start()
        kills[victim] += 1
    return kills


def recorded_outcomes(fleet: Fleet, batch: Batch) -> Counter[bytes]:
    """How often each job's outcome was written, from Redis's own journal."""
    journal = b"".join(file.read_bytes() for file in fleet.redis.folder.rglob("*.aof"))
    return Counter(
        re.findall(rf"HSET\r\n\$\d+\r\nburnish:batch:{batch.id}:outcomes\r\n\$\d+\r\n(\d+)".encode(), journal)
    )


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
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given = parser.parse_args()
    chance = random.Random(given.seed)
    victims = [VICTIMS[turn % len(VICTIMS)] for turn in range(given.kills)]
    chance.shuffle(victims)
    sources = make_sources(given.jobs)
    good = [name for name in sources if name.endswith("/model.onnx")]

    with temporary_fleet("--auto-aof-rewrite-percentage", "0") as fleet, ThreadPoolExecutor(4) as pool:
        s3 = S3(program("weed"), fleet.folder / "s3")
        try:
            fleet.environment |= s3.environment
            environment = isolated_environment() | s3.environment
            os.environ.clear()
            os.environ.update(environment)
            models, out = s3.new_prefix(), s3.new_prefix()
            list(pool.map(models.put, sources, sources.values()))

            started = time.perf_counter()
            batch = fleet.submit(models.url, out=out.url)
            waiting = fleet.start("wait", batch.id, "--json")
            kills = wreak_havoc(fleet, s3, batch, victims, chance)
            status = json.loads(waiting.communicate(timeout=600)[0])
            seconds = time.perf_counter() - started

            jobs = json.loads(out.get(f"_batches/{batch.id}/summary.json"))["jobs"]
            outcomes = recorded_outcomes(fleet, batch)
            wrong = [
                name
                for name, right in zip(good, pool.map(lambda n: is_right(out, n), good), strict=True)
                if not right
            ]
            expected = {*good, *(f"{name}.json" for name in good)}
            strays = [
                name for name in out.names() if name not in expected and not name.startswith("_batches/")
            ]
        finally:
            s3.kill()

    causes = {job["name"]: job["cause"] for job in jobs if job["state"] != "done"}
    for name, cause in causes.items():
        print(f"{name}: {cause.splitlines()[0]}", file=sys.stderr)
    as_planned = causes.keys() == sources.keys() - set(good) and all(
        POISON[name.partition("/")[2]] in cause for name, cause in causes.items()
    )
    restart_seconds, cancel_seconds = reaction_seconds()
    conclude(
        {
            "jobs": given.jobs,
            "done": status["done"],
            "failed": status["failed"],
            "attempts": sum(job["attempts"] for job in jobs),
            "seconds": round(seconds),
            **{f"{victim}_kills": count for victim, count in sorted(kills.items())},
            "wrong_results": len(wrong),
            "stray_objects": len(strays),
            "seconds_from_freeze_to_restart": round(restart_seconds, 1),
            "seconds_from_cancel_to_stop": round(cancel_seconds, 1),
        },
        {
            "every kill came while the batch ran": kills.total() == given.kills,
            "no job is lost": sorted(job["name"] for job in jobs) == sorted(sources),
            "each job has exactly one outcome": list(outcomes.values()) == [1] * given.jobs,
            "only the poisonous jobs failed, each with its cause": as_planned,
            "every result is whole and matches its report": not wrong,
            "nothing else was stored": not strays,
            "a frozen host's job restarts within 30 s": restart_seconds <= 30,
            "a cancelled job stops within 5 s": cancel_seconds <= 5,
        },
        given.json,
    )


if __name__ == "__main__":
    main()
