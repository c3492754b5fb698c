"""The engine's own process: `python -m burnish.workers.engine SOCKET SCRATCH`."""

import faulthandler
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from burnish.workers.lifetime import die_with_parent


def main() -> None:
    die_with_parent()
    # A service manager sends SIGTERM to every process, and a draining worker still needs its engines.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    # Imports make many objects and no garbage.
    gc.disable()
    from burnish.workers.engine.serving import serve

    gc.freeze()
    gc.set_threshold(20_000)  # A job frees its graph itself, so frequent collections would find nothing.
    gc.enable()
    serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))


main()
