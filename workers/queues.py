"""The four Celery queues, which are Redis lists of these names, and who takes from which."""

from burnish.workers.records import Kind

CPU = "burnish:cpu"
GPU = "burnish:gpu"
URGENT = ":urgent"

WITH_GPU = (GPU + URGENT, CPU + URGENT, GPU, CPU)
WITHOUT_GPU = (CPU + URGENT, CPU)


def is_for_gpu(queue: str) -> bool:
    return queue.startswith(GPU)


def route(kind: Kind, size: int, urgent: bool, gpu_min_bytes: int, *, quantizes: bool = False) -> str:
    """A large conversion is mostly weights and hardly any sorting, so it gains only if it quantizes.

    CPU workers take the GPU queue while no GPU worker is alive.
    """
    queue = GPU if quantizes or (kind == "sort" and size >= gpu_min_bytes) else CPU
    return queue + URGENT if urgent else queue
