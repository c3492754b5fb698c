"""What a process uses, as the limits count it."""

from contextlib import suppress


def private_memory(pid: int) -> int:
    """Resident bytes, without mapped files such as a model's weights; 0 once the process has ended."""
    import psutil

    with suppress(psutil.Error):
        usage = psutil.Process(pid).memory_info()
        return int(usage.rss - getattr(usage, "shared", 0))
    return 0
