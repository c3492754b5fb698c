"""The commands that make and follow batches: `run`, `submit`, `status`, `wait`, `cancel` and `retry`."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.cli import batch_display, terminal
from burnish.cli.flags import DeviceFlag, JsonFlag, flag, with_conversion_options
from burnish.cli.fleet_flags import (
    BatchId,
    ConcurrencyFlag,
    ForceFlag,
    MemoryLimitFlag,
    OutFlag,
    RedisFlag,
    SortOnlyFlag,
    Sources,
    TimeLimitFlag,
)
from burnish.pipeline.options import Options
from burnish.workers.errors import QueueError
from burnish.workers.records import Record, Status

if TYPE_CHECKING:
    from burnish.workers.ledger.batches import Batches
    from burnish.workers.submit.batch import Batch

WaitFlag = Annotated[bool, flag("--wait", "Follow the batch to its end.")]

_SECONDS_UNTIL_LONELY = 5


@with_conversion_options
def run(
    sources: Sources,
    out: OutFlag,
    options: Options,
    sort_only: SortOnlyFlag = False,
    force: ForceFlag = False,
    concurrency: ConcurrencyFlag = None,
    device: DeviceFlag = "auto",
    time_limit: TimeLimitFlag = None,
    memory_limit: MemoryLimitFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Optimize many models on this machine."""
    from burnish.workers.host.cores import usable_cores
    from burnish.workers.standalone.running import find_server, run_batch
    from burnish.workers.submit.plan import make_plan

    signals = _interrupt_on_signals()

    def update(status: Status) -> None:
        if signals:
            raise KeyboardInterrupt  # Python drops one that is raised within a finalizer.
        show(batch_display.ended_jobs(status), status.total)

    plan = make_plan(sources, out, options, sort_only=sort_only, force=force)
    if not find_server():
        terminal.note("Neither redis-server nor valkey-server is installed, so this runs without a queue.")
    try:
        with batch_display.progress_bar("Working", len(plan.sources)) as show:
            ending = run_batch(
                plan,
                concurrency or usable_cores(),
                device,
                {"time_limit": time_limit, "memory_limit": memory_limit},
                update,
            )
    except KeyboardInterrupt:
        terminal.note("Interrupted. The finished results are stored; run the same command to resume.")
        raise
    batch_display.show_ending(*ending, as_json)


@with_conversion_options
def submit(
    sources: Sources,
    out: OutFlag,
    options: Options,
    sort_only: SortOnlyFlag = False,
    force: ForceFlag = False,
    priority: Annotated[bool, flag("--priority", "Pass the batches that were queued without it.")] = False,
    follow: WaitFlag = False,
    redis_url: RedisFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Queue models for the fleet, and print the batch's id."""
    from burnish.workers.settings import load_settings
    from burnish.workers.submit.plan import make_plan
    from burnish.workers.submit.producer import Producer

    producer = Producer(load_settings(redis_url=redis_url))
    plan = make_plan(sources, out, options, sort_only=sort_only, force=force, priority=priority)
    batch_id, total = plan.batch.id, len(plan.sources)
    terminal.note(f"Queueing {total:,} {'job' if total == 1 else 'jobs'} as batch {batch_id}")
    try:
        with batch_display.progress_bar("Queueing", total) as show:
            producer.queue(plan, lambda queued: show(queued, total))
    except KeyboardInterrupt:
        terminal.note(f"Interrupted. The jobs queued so far go on; `burnish cancel {batch_id}` stops them.")
        raise
    if not as_json:
        terminal.say(batch_id)
    if follow:
        wait(batch_id, redis_url, as_json)
    elif as_json:
        terminal.print_json(_batch(batch_id, redis_url).status())


def status(
    batch_id: Annotated[str | None, typer.Argument(metavar="BATCH", help="A batch's id.")] = None,
    redis_url: RedisFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show one batch, or the recent batches and the live workers."""
    ledger = _ledger(redis_url)
    if batch_id is not None:
        batch_display.show_status(ledger.status(batch_id), as_json)
        return
    batches, workers = ledger.recent(), ledger.workers()
    if as_json:
        found: dict[str, Sequence[Record]] = {"batches": batches, "workers": workers}
        terminal.print_json({key: [each.model_dump(mode="json") for each in found[key]] for key in found})
        return
    if batches:
        rows = [(each.batch, each.state, batch_display.counts(each), each.destination) for each in batches]
        terminal.print_table(("Batch", "State", "Jobs", "Destination"), rows)
    terminal.say("" if batches else "No batches.")
    if workers:
        hosts = [(each.name, each.version, ", ".join(each.devices), ", ".join(each.jobs)) for each in workers]
        terminal.print_table(("Worker", "Version", "Engines", "Working on"), hosts)
    else:
        terminal.say("No worker is alive.")


def wait(batch_id: BatchId, redis_url: RedisFlag = None, as_json: JsonFlag = False) -> None:
    """Follow a batch to its end."""
    from burnish.workers.ledger.connection import patiently

    batch, ledger = _batch(batch_id, redis_url), _ledger(redis_url)
    look_for_workers = time.monotonic() + _SECONDS_UNTIL_LONELY

    def update(status: Status) -> None:
        nonlocal look_for_workers
        show(batch_display.ended_jobs(status), status.total)
        if time.monotonic() > look_for_workers:
            look_for_workers = time.monotonic() + _SECONDS_UNTIL_LONELY
            with suppress(QueueError):
                if not ledger.workers():
                    terminal.note("No worker is alive; the batch waits for one (`burnish worker`).")
                    look_for_workers = float("inf")

    try:
        with batch_display.progress_bar("Working", 0) as show:
            ended = batch.wait(progress=update)
    except KeyboardInterrupt:
        terminal.note(f"The batch goes on; `burnish cancel {batch_id}` stops it.")
        raise
    entries = patiently(lambda: ledger.entries(batch_id), 60)
    batch_display.show_ending(ended, list(entries.values()), as_json)


def cancel(batch_id: BatchId, redis_url: RedisFlag = None, as_json: JsonFlag = False) -> None:
    """Stop a batch's queued and running jobs."""
    batch_display.show_status(_batch(batch_id, redis_url).cancel(), as_json)


def retry(
    batch_id: BatchId, follow: WaitFlag = False, redis_url: RedisFlag = None, as_json: JsonFlag = False
) -> None:
    """Queue a batch's failed jobs again."""
    queued = _batch(batch_id, redis_url).retry()
    if follow:
        wait(batch_id, redis_url, as_json)
    else:
        batch_display.show_status(queued, as_json)


def _interrupt_on_signals() -> list[int]:
    """Treat SIGTERM and SIGHUP like Ctrl-C. The list grows by each signal that arrives."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, interrupt)
    return received


def _batch(batch_id: str, redis_url: str | None) -> "Batch":
    from burnish.workers.submit.batch import Batch

    return Batch(batch_id, redis_url=redis_url)


def _ledger(redis_url: str | None) -> "Batches":
    from burnish.workers.ledger.batches import Batches
    from burnish.workers.ledger.connection import Connection
    from burnish.workers.settings import load_settings

    settings = load_settings(redis_url=redis_url)
    return Batches(Connection(settings), settings)
