"""Real `burnish` processes around one Redis server."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
from contextlib import suppress
from pathlib import Path

import psutil

from burnish.workers.lifetime import die_with_parent
from burnish.workers.submit.producer import submit
from tests.queued.servers import DIRECT, isolated_environment, until

BURNISH = [sys.executable, "-m", "burnish"]
FAULTS = Path(__file__).parent / "faults"


class Machine:
    """Runs commands in `folder`, with engines that misbehave as faults/sitecustomize.py says."""

    def __init__(self, folder):
        self.folder = folder
        self.models, self.out, self.faults, self.scratch = (
            folder / n for n in ("in", "out", "faults", "tmp")
        )
        for made in (self.models, self.faults, self.scratch):
            made.mkdir()
        self.environment = isolated_environment() | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(FAULTS), os.environ.get("PYTHONPATH")])),
            "FAULTS": str(self.faults),
            "TMPDIR": str(self.scratch),
        }
        self.processes = []

    def start(self, *arguments, variables=None, output=subprocess.PIPE):
        process = subprocess.Popen(
            [*BURNISH, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | (variables or {}),
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,
            preexec_fn=_as_from_a_shell,
        )
        self.processes.append(process)
        return process

    def command(self, *arguments, status=0, variables=None):
        return finish(self.start(*arguments, variables=variables), status)

    def held(self, name, count=1):
        """The process ids of the engines that have been held on this model, once there are `count`."""

        def found():
            marks = sorted(self.faults.glob(f"{name}.*.held"), key=lambda mark: mark.stat().st_mtime_ns)
            return len(marks) >= count and [int(mark.suffixes[-2][1:]) for mark in marks]

        return until(found)

    def release(self, name):
        (self.faults / f"{name}.go").touch()

    def close(self):
        for process in self.processes:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(True) if process.poll() is None else ():
                    child.kill()
            process.kill()
            process.wait()


class Fleet(Machine):
    def __init__(self, folder, redis):
        super().__init__(folder)
        self.redis = redis
        self.environment["BURNISH_REDIS_URL"] = redis.url

    def worker(self, *flags, lease=20, engines=1, roots=None, variables=None, ready=True):
        log = self.folder / f"worker-{len(self.processes)}.log"
        flags = ["--log-format", "json", "--concurrency", engines, *flags]
        for root in [self.folder] if roots is None else roots:
            flags += ["--local-root", root]
        with log.open("w") as output:
            variables = {"BURNISH_LEASE_SECONDS": str(lease), **(variables or {})}
            worker = Worker(self.start("worker", *flags, variables=variables, output=output), log)
        return worker.await_ready() if ready else worker

    def submit(self, *sources, out=None, **options):
        return submit(sources or self.models, out=out or self.out, redis_url=self.redis.url, **options)


class Worker:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def await_ready(self):
        until(lambda: self.process.poll() is not None or "is ready" in self.log.read_text())
        assert self.process.poll() is None, self.log.read_text()
        return self

    def events(self, message=""):
        """Every whole line of the log must be JSON."""
        events = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [event for event in events if message in event["message"]]

    def finished(self):
        """The names of the results that this worker has made, in order."""
        return [event["result"] for event in self.events("job done") if "result" in event]

    def engines(self):
        return psutil.Process(self.process.pid).children()

    def signal_host(self, number):
        for process in (self.process, *self.engines()):
            process.send_signal(number)


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == status, stdout + stderr
    assert "Traceback" not in stdout + stderr, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def get(port, path):
    """The status and the text with which a worker's monitoring port answers."""
    try:
        with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=30) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def _as_from_a_shell():
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
