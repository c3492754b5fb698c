"""Has engines log each object that they store to FAULTS/stored, and stop before the one named HOLD_BEFORE."""

import os
import signal
import sys
from pathlib import Path

if "burnish.workers.engine" in sys.orig_argv:
    from burnish.workers.storage.remote import RemotePlace

    FOLDER, receive = Path(os.environ["FAULTS"]), RemotePlace.receive

    def watched(place, file, stop=None):
        if place.name == os.environ.get("HOLD_BEFORE"):
            (FOLDER / f"{place.name}.{os.getpid()}.held").touch()
            signal.pause()
        stamp = receive(place, file, stop)
        with (FOLDER / "stored").open("a") as log:
            print(place.name, file=log)
        return stamp

    RemotePlace.receive = watched
