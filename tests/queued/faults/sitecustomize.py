"""Makes engines misbehave, from outside: Python runs this file in any process that has it on its path.

What happens when a model is opened or stored follows from its name:

    segfault...   logs a line and dies of SIGSEGV, until it is released
    hog...        takes 600 MiB, then is held
    hold...       is held, with the GIL taken as native code would, until it is released
    full...       finds the disk full when it is stored
    midway...     is held after its model is stored and before its report is

A held engine leaves FAULTS/NAME.PID.held. Writing FAULTS/NAME.go releases all, FAULTS/NAME.PID.go one.
"""

import ctypes
import errno
import os
import signal
import sys
from pathlib import Path

FOLDER = Path(os.environ["FAULTS"])


def released(name):
    return (FOLDER / f"{name}.go").exists() or (FOLDER / f"{name}.{os.getpid()}.go").exists()


def hold(name):
    (FOLDER / f"{name}.{os.getpid()}.held").touch()
    while not released(name):
        ctypes.PyDLL(None).usleep(20_000)


def on_open(name):
    if name.startswith("segfault") and not released(name):
        print("about to fall over, holding", os.environ.get("AWS_SECRET_ACCESS_KEY"))
        os.kill(os.getpid(), signal.SIGSEGV)
    if name.startswith(("hog", "hold")):
        ballast = b"x" * (600 * 2**20 * name.startswith("hog"))
        hold(name)
        del ballast


def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".onnx"):
        on_open(Path(arguments[0]).name)
    elif event == "os.rename" and "_batches" not in str(arguments[1]):
        name = Path(arguments[1]).name
        if name.startswith("full"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # As from a write, which names no file.
        if name.startswith("midway") and name.endswith(".json"):
            hold(name.removesuffix(".json"))


if "burnish.workers.engine" in sys.orig_argv:
    sys.addaudithook(audit)
