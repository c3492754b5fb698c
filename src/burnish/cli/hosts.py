"""The commands for those who run the fleet's hosts: `worker` and `doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import terminal
from burnish.cli.flags import DeviceFlag, JsonFlag, flag
from burnish.cli.fleet_flags import ConcurrencyFlag, MemoryLimitFlag, RedisFlag, TimeLimitFlag
from burnish.workers.host.logs import LogFormat

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


def worker(
    concurrency: ConcurrencyFlag = None,
    device: DeviceFlag = "auto",
    local_roots: Annotated[
        list[Path] | None,
        flag(
            "--local-root",
            "A local folder that jobs may read and write; repeatable.",
            metavar="DIR",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    time_limit: TimeLimitFlag = None,
    memory_limit: MemoryLimitFlag = None,
    metrics_port: Annotated[
        int | None,
        flag("--metrics-port", "Serve /metrics, /healthz and /readyz.", metavar="PORT", min=1, max=65535),
    ] = None,
    metrics_host: Annotated[
        str, flag("--metrics-host", "The address that --metrics-port listens on.", metavar="HOST")
    ] = "127.0.0.1",
    log_format: Annotated[
        LogFormat, flag("--log-format", "Log each event as a line of text or of JSON.")
    ] = "text",
    redis_url: RedisFlag = None,
) -> None:
    """Run a worker: take jobs from the fleet's queue until SIGTERM."""
    from burnish.kernels.threads import usable_cores
    from burnish.workers.host.service import serve
    from burnish.workers.settings import load_settings

    settings = load_settings(redis_url=redis_url, time_limit=time_limit, memory_limit=memory_limit)
    metrics_address = (metrics_host, metrics_port) if metrics_port else None
    serve(settings, concurrency or usable_cores(), device, local_roots or (), metrics_address, log_format)


def doctor(
    out: Annotated[
        str | None, flag("--out", "Also check that this folder or URL is writable.", metavar="DEST")
    ] = None,
    redis_url: RedisFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Check Redis, the workers, the store, onnxruntime and the GPU, and say how to fix each problem."""
    from burnish.workers.host.doctor import examine
    from burnish.workers.settings import load_settings

    findings = list(examine(load_settings(redis_url=redis_url), out))
    healthy = all(finding.level != "problem" for finding in findings)
    if as_json:
        terminal.print_json({"ok": healthy, "findings": [finding.model_dump() for finding in findings]})
    else:
        rows = [
            (each.subject, terminal.text(each.level, _STYLES[each.level]), each.text) for each in findings
        ]
        terminal.print_table(("Check", "Result", "Detail"), rows)
    if not healthy:
        raise typer.Exit(1)
