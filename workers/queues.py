"""The four Celery queues, which are Redis lists of these names, and who takes from which."""

from collections.abc import Mapping

from burnish.workers.records import Kind

CPU = "burnish:cpu"
GPU = "burnish:gpu"
URGENT = ":urgent"

WITH_GPU = (GPU + URGENT, CPU + URGENT, GPU, CPU)
WITHOUT_GPU = (CPU + URGENT, CPU)

_BACKLOG_PER_GPU_WORKER = 4


def is_for_gpu(queue: str) -> bool:
    return queue.startswith(GPU)


def for_cpu_engines(backlog: Mapping[str, int], gpu_workers: int) -> tuple[str, ...]:
    """They stand in for missing GPU workers, and help busy ones rather than sit idle."""
    if not gpu_workers:
        return WITH_GPU
    is_behind = backlog[GPU] + backlog[GPU + URGENT] > _BACKLOG_PER_GPU_WORKER * gpu_workers
    return (CPU + URGENT, GPU + URGENT, CPU, GPU) if is_behind else WITHOUT_GPU


def route(kind: Kind, size: int, urgent: bool, gpu_min_bytes: int, *, quantizes: bool = False) -> str:
    """A large conversion is mostly weights and hardly any sorting, so it gains only if it quantizes.

    The ledger puts it in the CPU queue after all if no GPU worker is alive.
    """
    queue = GPU if quantizes or (kind == "sort" and size >= gpu_min_bytes) else CPU
    return queue + URGENT if urgent else queue
