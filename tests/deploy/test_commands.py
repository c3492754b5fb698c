"""The commands of the deployment files, run as plain processes. Only addresses and folders are changed."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import redis

from tests.tools import ROOT, require

BURNISH = [sys.executable, "-m", "burnish"]
WEED_PARTS = ["master", "volume", "filer", "s3"]


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def running(command, variables, **settings):
    with subprocess.Popen(command, env=os.environ | variables, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def status_of(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def wait_until_ready(process, url):
    deadline = time.monotonic() + 120
    while status_of(url) != 200:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def fleet(services):
    """Compose's Redis, store and bucket. Yields the variables that Compose gives its workers."""
    weed, redis_server = require("weed"), require("redis-server")
    redis_port, *weed_ports = free_ports(1 + 2 * len(WEED_PARTS))
    ports = dict(
        zip([f"{part}.port{kind}" for part in WEED_PARTS for kind in ("", ".grpc")], weed_ports, strict=True)
    )
    endpoint = f"127.0.0.1:{ports['s3.port']}"
    store = services["store"]
    with ExitStack() as stack:
        # Not tmp_path, which can be too long for a Unix socket.
        folder = stack.enter_context(TemporaryDirectory())
        moved = ["--bind", "127.0.0.1", "--port", str(redis_port), "--dir", folder]
        stack.enter_context(running([redis_server, *services["redis"]["command"][1:], *moved], {}))
        moved = [f"-{name}={port}" for name, port in ports.items()]
        moved += [f"-dir={folder}", "-s3.ip.bind=127.0.0.1", "-volume.max=40"]
        moved += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
        variables = store["environment"] | {"TMPDIR": folder}
        server = stack.enter_context(running([weed, *store["command"], *moved], variables))
        wait_until_ready(
            server, store["healthcheck"]["test"][-1].split()[-1].replace("127.0.0.1:8333", endpoint)
        )

        master = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        create_bucket = [word.replace("127.0.0.1:9333", master) for word in services["bucket"]["entrypoint"]]
        variables = {"PATH": f"{Path(weed).parent}:{os.environ['PATH']}", "HOME": folder}
        for _ in range(2):  # Compose runs it at every start.
            subprocess.run(create_bucket, env=variables, check=True, timeout=120)

        yield {
            name: value.replace("store:8333", endpoint).replace("redis:6379", f"127.0.0.1:{redis_port}")
            for name, value in services["cpu-worker"]["environment"].items()
        } | {"AWS_METADATA_ENDPOINT": f"http://{endpoint}"}


def test_the_servers_ask_for_credentials_and_redis_keeps_its_jobs(fleet):
    assert status_of(fleet["AWS_ENDPOINT_URL"] + "/models") == 403
    with pytest.raises(redis.AuthenticationError):
        redis.from_url(fleet["BURNISH_REDIS_URL"].replace(":test-password@", "")).ping()
    settings = redis.from_url(fleet["BURNISH_REDIS_URL"]).config_get("*")
    assert (settings["appendonly"], settings["maxmemory-policy"]) == ("yes", "noeviction")


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
def test_a_worker_is_healthy_converts_and_drains(platform, fleet, services, manifests, dockerfile, tmp_path):
    [container] = manifests["Deployment/worker-cpu"]["spec"]["template"]["spec"]["containers"]
    command = container["args"] if platform == "kubernetes" else services["cpu-worker"]["command"]
    [port] = free_ports(1)
    image = dict(word.split("=") for line in dockerfile["ENV"] for word in shlex.split(line))
    variables = fleet | {name: value for name, value in image.items() if name.startswith("BURNISH_")}
    variables |= {"BURNISH_METRICS_HOST": "127.0.0.1", "BURNISH_METRICS_PORT": str(port)}
    _python, *health_check = json.loads(dockerfile["HEALTHCHECK"][0].partition("CMD")[2])

    def run(*arguments):
        environment = os.environ | variables
        return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=120)

    log = tmp_path / "worker.log"
    with log.open("w") as lines, running([*BURNISH, *command], variables, stderr=lines) as worker:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_until_ready(worker, f"http://127.0.0.1:{port}{container[probe]['httpGet']['path']}")
        assert run(sys.executable, *health_check).returncode == 0

        model = ROOT / "examples/efficientnet.onnx"
        batch = run(*BURNISH, "submit", model, "--out", f"s3://models/{platform}", "--wait", "--json")
        assert batch.returncode == 0, batch.stderr
        assert json.loads(batch.stdout)["done"] == 1

        worker.terminate()
        assert worker.wait(timeout=120) == 0
    assert run(sys.executable, *health_check).returncode == 1
    assert {type(json.loads(line)) for line in log.read_text().splitlines()} == {dict}
