"""Runs one batch on this machine, through a private Redis if there is one to start."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, overload

from burnish.kernels.threads import usable_cores
from burnish.pipeline.errors import OptionError
from burnish.pipeline.options import Device, check_device
from burnish.workers.engine.context import remove_abandoned_workspaces
from burnish.workers.engine.job_files import quantizes
from burnish.workers.errors import StoreError
from burnish.workers.figures import Entry
from burnish.workers.host.engine_pool import start_engines
from burnish.workers.lifetime import scratch_folder
from burnish.workers.redis_server import find_server
from burnish.workers.reporting.summary import Summary
from burnish.workers.status import Status
from burnish.workers.storage.local import LocalPlace
from burnish.workers.storage.locating import locate
from burnish.workers.submit.lists import Reference
from burnish.workers.submit.plan import BatchOptions, BatchPlan, keyword_options, make_plan

if TYPE_CHECKING:
    from burnish.workers.submit.preview import Action

Sources = Reference | Iterable[Reference]

_SILENCE = logging.NullHandler()


@overload
def run(sources: Sources, out: Reference, *, dry_run: Literal[True], **options: Any) -> list["Action"]: ...
@overload
def run(sources: Sources, out: Reference, *, dry_run: Literal[False] = False, **options: Any) -> Summary: ...
def run(
    sources: Sources,
    out: Reference,
    *,
    config: Reference | None = None,
    root: Reference | None = None,
    sort_only: bool = False,
    force: bool = False,
    overwrite: bool = False,
    prune: bool = False,
    publish: bool = False,
    dry_run: bool = False,
    concurrency: int | None = None,
    device: Device = "auto",
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
    progress: Callable[[Status], None] = lambda status: None,
    **options: Any,
) -> "Summary | list[Action]":
    """Optimize many models on this machine, and return the batch's summary. A failed job raises nothing.

    Args:
        sources: Files, folders, globs, `@list.txt`, or addresses in `s3://`, `gs://`, `az://` and `hf://`.
        out: The folder or prefix for the results.
        config: A TOML file with options for each model.
        root: Name the results by their sources' paths under this folder.
        sort_only: Only sort, which takes `.npz` edge lists too.
        force: Convert even where the stored result is up to date.
        overwrite: Replace files in the destination that are not unchanged results of burnish.
        prune: Remove the results whose source is gone, and side files that no report names.
        publish: Store folders that Optimum and Transformers.js load as they are.
        dry_run: Change nothing, and return what would be done: each file's `name`, `action` and `reason`.
        concurrency: Jobs at a time; by default, one for each core.
        device: Where to sort and to calibrate: "auto", "cpu" or "cuda".
        time_limit: Seconds after which an attempt is stopped.
        memory_limit: Bytes, or a size such as "8GiB", past which an attempt is stopped.
        progress: Is called with the batch's status while it runs.
        options: The conversion options, as `burnish.optimize` takes them.
    """
    check_device(device)
    if concurrency is not None and concurrency < 1:
        raise OptionError(f"concurrency must be at least 1, not {concurrency}")
    how = BatchOptions(
        config=config,
        root=root,
        sort_only=sort_only,
        force=force,
        overwrite=overwrite,
        prune=prune,
        publish=publish,
        workers_are_local=True,
    )
    with scratch_folder() as arrays:
        plan = make_plan(sources, out, keyword_options(options, config, arrays), how)
        if dry_run:
            from burnish.workers.submit.preview import preview

            return preview(plan)
        limits: dict[str, object] = {"time_limit": time_limit, "memory_limit": memory_limit}
        status, _ = run_batch(plan, concurrency, device, limits, progress)
    if status.summary is None or status.summary_error:
        raise StoreError(f"the batch could not be completed: {status.summary_error}")
    return Summary.model_validate_json(locate(status.summary).read())


def run_batch(
    plan: BatchPlan,
    concurrency: int | None,
    device: Device,
    limits: dict[str, object],
    progress: Callable[[Status], None],
) -> tuple[Status, list[Entry]]:
    batch, destination = plan.batch, locate(plan.batch.destination)
    remove_abandoned_workspaces(destination)
    if isinstance(destination, LocalPlace):
        (destination.path / batch.folder).mkdir(parents=True)
    # What there is to tell is in the outcomes.
    for name in ("burnish.workers", "celery", "kombu"):
        logging.getLogger(name).addHandler(_SILENCE)
    wants_gpus = batch.kind == "sort" or any(
        quantizes(job.record.options or batch.options) for job in plan.jobs
    )
    try:
        # The engines are the slowest to start, so the rest is only imported once they are on their way.
        size = min(concurrency or usable_cores(), len(plan.jobs))
        with start_engines(size, device, wants_gpus=wants_gpus) as engines:
            if server := find_server():
                from burnish.workers.standalone.queued import run_queued

                return run_queued(plan, engines, server, limits, progress)
            from burnish.workers.standalone.direct import run_directly

            return run_directly(plan, engines, limits, progress)
    finally:
        if isinstance(destination, LocalPlace):
            (destination / batch.workspaces).remove_folder()
            with suppress(OSError):
                (destination.path / batch.folder).rmdir()  # Empty after Ctrl-C.
