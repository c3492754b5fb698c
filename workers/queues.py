"""The four Celery queues, which are Redis lists of these names, and who takes from which."""

from burnish.workers.records import Kind

CPU = "burnish:cpu"
GPU = "burnish:gpu"
URGENT = ":urgent"

WITH_GPU = (GPU + URGENT, CPU + URGENT, GPU, CPU)
WITHOUT_GPU = (CPU + URGENT, CPU)


def route(kind: Kind, size: int, urgent: bool, gpu_min_bytes: int) -> str:
    """A large conversion is mostly weights and hardly any sorting, so only sort jobs gain from a GPU."""
    queue = GPU if kind == "sort" and size >= gpu_min_bytes else CPU
    return queue + URGENT if urgent else queue
