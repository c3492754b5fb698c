"""Ends an interrupted command that cannot end by itself.

Python acts on Ctrl-C only when native code returns, and a request to a silent store takes a minute. Whatever
such a command leaves behind is cleaned up like that of a killed one.
"""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

_SECONDS_TO_CLEAN_UP = 4
_INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_SHOW_THE_CURSOR = b"\x1b[?25h\n"


@contextmanager
def ending_on_interrupt() -> Iterator[None]:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier = signal.set_wakeup_fd(writer)
    Thread(target=_watch, args=(reader,), name="interrupts", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(writer)


def _watch(signals: int) -> None:
    while received := os.read(signals, 64):
        if _INTERRUPTS.intersection(received):
            time.sleep(_SECONDS_TO_CLEAN_UP)
            if os.isatty(2):
                os.write(2, _SHOW_THE_CURSOR)  # A progress bar hides it.
            os._exit(128 + signal.SIGINT)
    os.close(signals)
