"""Runs a contender or a command in a process of its own, with a time limit, and watches its memory."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.optimizers import seconds_to_optimize
from benchmarks.settings import PATIENCE, SMALL_MODEL

SAMPLE_SECONDS = 0.005
SAMPLES_PER_LOOK_FOR_CHILDREN = 20
SECONDS_OF_REPEATS = 12.0
"""Work is repeated until it has taken this long, since loading code may be a large share of a first run."""


@dataclass
class Timing:
    seconds: float | None = None
    """The best of the repeats."""
    first_seconds: float | None = None
    resident_bytes: int = 0
    """The peak during the first run."""
    anonymous_bytes: int = 0
    """The same without mapped files, which the system can drop at any time."""
    nodes: int | None = None
    """Of the result, where a part counts them."""
    failure: str | None = None
    cut_at: float | None = None
    """The time limit, if that is what ended it."""

    def cut(self, limit: float) -> Self:
        self.failure, self.cut_at = f"over {limit:g} s", limit
        return self

    def watch(self, pid: int, has_ended: Callable[[], bool], limit: float) -> bool:
        """Sample the memory until the work ends, or return False at the limit."""
        deadline = time.perf_counter() + limit
        processes: list[psutil.Process] = []
        for sample in itertools.count():
            if time.perf_counter() > deadline:
                break
            with suppress(psutil.NoSuchProcess):
                if sample % SAMPLES_PER_LOOK_FOR_CHILDREN == 0 or not processes:
                    processes = [root := psutil.Process(pid), *root.children()]
                memory = max((each.memory_info() for each in processes), key=lambda usage: usage.rss)
                self.resident_bytes = max(self.resident_bytes, memory.rss)
                self.anonymous_bytes = max(self.anonymous_bytes, memory.rss - getattr(memory, "shared", 0))
            if has_ended():
                return True
        return False


def _serve(parent: Connection) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    while True:
        function, arguments = parent.recv()
        try:
            parent.send((function(*arguments), None))
        except Exception as error:
            parent.send((None, " ".join(f"{type(error).__name__}: {error}".split())[:200]))


class Child:
    """A fresh interpreter that runs functions. One that is cut off or dies is replaced at the next call."""

    def __init__(self) -> None:
        self._process: multiprocessing.process.BaseProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = None

    def attempt(self, limit: float, function: Callable[..., Any], *arguments: object) -> tuple[Any, Timing]:
        """What the function returned, and its memory or its failure."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        timing, answer = Timing(), None
        try:
            self._pipe.send((function, arguments))
            if timing.watch(self._process.pid or 0, lambda: self._pipe.poll(SAMPLE_SECONDS), limit):
                answer, timing.failure = self._pipe.recv()
                return answer, timing
            timing.cut(limit)
        except (EOFError, ConnectionError):
            timing.failure = "its process died"
        self.stop()
        return None, timing


class Contender(Child):
    """One optimizer in a warm process: it has converted a small model before anything is timed."""

    def __init__(self, name: str, limit: float = PATIENCE, options: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.name, self.limit, self.options = name, limit, options or {}

    def time(self, source: Path, target: Path, repeats: int = 1) -> Timing:
        """Slow work is repeated less often than asked."""
        if self._process is None and (warm_up := self._once(SMALL_MODEL, target, PATIENCE)).failure:
            return warm_up
        timing = self._once(source, target, self.limit)
        if timing.seconds is None:
            return timing
        times = [timing.seconds]
        while len(times) < repeats and sum(times) < SECONDS_OF_REPEATS:
            again = self._once(source, target, self.limit)
            if again.seconds is None:
                return again
            times.append(again.seconds)
        timing.first_seconds, timing.seconds = times[0], min(times)
        return timing

    def _once(self, source: Path, target: Path, limit: float) -> Timing:
        seconds, timing = self.attempt(limit, seconds_to_optimize, self.name, source, target, self.options)
        timing.seconds = seconds
        return timing


def time_command(command: Sequence[str | Path], limit: float = PATIENCE, given: bytes = b"") -> Timing:
    """The whole command, from its start to its exit. The memory is that of its largest process."""
    timing = Timing()
    with tempfile.TemporaryFile() as standard_input, tempfile.TemporaryFile() as log:
        standard_input.write(given)
        standard_input.seek(0)
        started = time.perf_counter()
        process = subprocess.Popen(command, stdin=standard_input, stdout=log, stderr=log, process_group=0)

        def has_ended() -> bool:
            time.sleep(SAMPLE_SECONDS)
            return process.poll() is not None

        try:
            if not timing.watch(process.pid, has_ended, limit):
                return timing.cut(limit)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            log.seek(0)
            last_words = " ".join(log.read().decode(errors="replace").split())[-200:]
            timing.failure = f"exit status {process.returncode}: {last_words}"
        else:
            timing.seconds = time.perf_counter() - started
    return timing
