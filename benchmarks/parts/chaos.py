"""A batch under kills, a failover, a bad host and a throttled store (runs benchmarks/chaos.py)."""

from benchmarks import findings as show
from benchmarks.findings import Findings
from benchmarks.parts.queue import Figures, run_script, targets
from benchmarks.settings import Settings

PACKAGES = ("celery", "redis", "obstore")

__all__ = ["Figures", "measure", "present"]


def measure(settings: Settings) -> Figures:
    return run_script(
        "chaos",
        jobs=settings.size(3000, quick=300),
        faults=settings.size(24, quick=8),
        mebibytes=settings.size(64, quick=8),
    )


def present(figures: Figures) -> Findings:
    found = {name: f"{figure:,g}" for name, figure in figures.costs.items()}
    lines = {
        "Jobs": "{jobs}, in {attempts} attempts and {seconds} s",
        "SIGKILLs": "{engine_faults} of engines, {worker_faults} of workers, {redis_faults} of Redis, "
        "{store_faults} of the store",
        "Failovers through Sentinel": "{failover_faults}",
        "The store's link": "16 Mbit/s; spells of 503 for 3 s: {busy_faults}",
        "Jobs that a worker with a wrong key handed back": "{handed_back}",
        "Done": "{done}",
        "Failed, of {poisonous} poisonous jobs": "{failed}",
        "Jobs without exactly one outcome": "{lost_or_doubled}",
        "Wrong or partial results; stray objects": "{wrong_results}; {stray_objects}",
        "A later batch of 3": "{small_batch_seconds} s; {queued_after_small_batch} still queued",
        "A result of {large_result_mebibytes} MiB through that link": "{large_result_seconds} s",
        "From a host's freezing to its job's restart": "{seconds_from_freeze_to_restart} s",
        "From `cancel` to a running job's end": "{seconds_from_cancel_to_stop} s",
    }
    rows = [{"Figure": what.format(**found), "Result": text.format(**found)} for what, text in lines.items()]
    return Findings([show.table(rows, text_columns=2)], targets(figures))
