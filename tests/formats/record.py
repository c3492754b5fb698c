"""Records what this release stores, as fixtures for later ones: python -m tests.formats.record FOLDER

Record a new format into a new folder. Never record a released one again: users still hold its files.
"""

import json
import shutil
import socket
import sys
from pathlib import Path

from benchmarks.fleet_parts import temporary_fleet
from tests.queued.models import SAMPLES, write_models
from tests.queued.servers import until

STAND_IN_FOLDER = "/data"


def contents_of(client):
    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "list": lambda key: client.lrange(key, 0, -1),
        "set": lambda key: sorted(client.smembers(key)),
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
    }
    kinds = {key: client.type(key) for key in sorted(client.keys("burnish:*"))}
    return {key: {kind: readers[kind](key)} for key, kind in kinds.items()}


def record(folder):
    with temporary_fleet() as fleet:

        def keep(name, text):
            text = text.replace(str(fleet.folder), STAND_IN_FOLDER).replace(
                socket.gethostname() + "-", "host-"
            )
            (folder / name).write_text(text.rstrip() + "\n")

        write_models(fleet.models, "hold.onnx", "waiting.onnx")
        shutil.copy(SAMPLES / "invalid/cycle.onnx", fleet.models)
        worker = fleet.worker()
        batch = fleet.submit(explain=True, dims={"batch": 1}, variants=["fp16"])

        # The worker leaves with one job failed, one done and one queued.
        fleet.held("hold.onnx")
        worker.process.terminate()
        until(lambda: worker.events("draining"))
        fleet.release("hold.onnx")
        worker.process.wait()
        keep("ledger.json", json.dumps(contents_of(fleet.redis.client), indent=2))

        fleet.worker()
        batch.wait(90)
        keep("report.json", (fleet.out / "hold.onnx.json").read_text())
        keep("variant.json", (fleet.out / "hold_fp16.onnx.json").read_text())
        keep("summary.json", (fleet.out / "_batches" / batch.id / "summary.json").read_text())


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    record(Path(sys.argv[1]))
