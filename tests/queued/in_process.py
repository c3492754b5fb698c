"""A batch through the engine's own code in this process, for tests of what is stored that need no queue."""

import json
import tempfile
from dataclasses import fields
from pathlib import Path

from burnish.pipeline.errors import BurnishError
from burnish.pipeline.options import checked_options
from burnish.workers.engine import closing, converting
from burnish.workers.engine.context import OrderContext
from burnish.workers.engine.protocol import Convert, Reply, Summarize
from burnish.workers.host.policy import decide
from burnish.workers.setbacks import Setbacks
from burnish.workers.storage.locating import locate
from burnish.workers.submit.plan import BatchOptions, make_plan


def plan_of(sources, out, **given):
    how = {field.name: given.pop(field.name) for field in fields(BatchOptions) if field.name in given}
    return make_plan(
        sources, out, checked_options(given, alone=False), BatchOptions(workers_are_local=True, **how)
    )


def attempt(plan, index=0):
    with tempfile.TemporaryDirectory() as scratch:
        context = OrderContext(plan.batch, ("/",), Path(scratch), lambda: None)
        return converting.convert(Convert(index=index, job=plan.jobs[index].record, device="cpu"), context)


def run_here(sources, out, **given):
    """The stored summary, with its jobs by name."""
    plan, entries = plan_of(sources, out, **given), {}
    for index, job in enumerate(plan.jobs):
        try:
            reply = attempt(plan, index)
        except (BurnishError, OSError) as error:
            reply = Reply(verdict="refused", cause=str(error))
        entries[index] = decide(reply, Setbacks(), 1).entry(job.record.name, job.record.source, 1)
    with tempfile.TemporaryDirectory() as scratch:
        context = OrderContext(plan.batch, ("/",), Path(scratch), lambda: None)
        closing.summarize(Summarize(entries=entries, never_queued=0), context)
    summary = json.loads((locate(out) / plan.batch.folder / "summary.json").read())
    return summary | {"jobs": {job["name"]: job for job in summary["jobs"]}}


def states(summary):
    return {name: "skipped" if job["skipped"] else job["state"] for name, job in summary["jobs"].items()}


def contents(folder):
    """Every file but the batches' own, by its path."""
    files = [path for path in folder.rglob("*") if path.is_file() and "_batches" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
