"""Runs one batch on this machine, through a private Redis if there is one to start."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress

from burnish.pipeline.options import Device
from burnish.workers.figures import Entry
from burnish.workers.host.engine_pool import start_crew
from burnish.workers.status import Status
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.submit.plan import Plan


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def run_batch(
    plan: Plan,
    concurrency: int,
    device: Device,
    limits: dict[str, object],
    progress: Callable[[Status], None],
) -> tuple[Status, list[Entry]]:
    destination = locate(plan.batch.destination)
    if isinstance(destination, LocalPlace):
        (destination.path / plan.batch.folder).mkdir(parents=True)
    # What there is to tell is in the outcomes.
    for name in ("burnish.workers", "celery", "kombu"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    try:
        # The engines are the slowest to start, so the rest is only imported once they are on their way.
        size = min(concurrency, len(plan.sources))
        with start_crew(size, device, wants_gpus=plan.batch.kind == "sort") as crew:
            if server := find_server():
                from burnish.workers.standalone.queued import run_queued

                return run_queued(plan, crew, server, limits, progress)
            from burnish.workers.standalone.direct import run_directly

            return run_directly(plan, crew, limits, progress)
    finally:
        if isinstance(destination, LocalPlace):
            (destination / plan.batch.staging).remove_folder()
            with suppress(OSError):
                (destination.path / plan.batch.folder).rmdir()  # Empty after Ctrl-C.
