"""The engine's loop: carry out each order, and sort what goes wrong by whether another attempt may help."""

import errno
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from burnish.kernels import DeviceError
from burnish.kernels.devices import cuda_faulted
from burnish.pipeline.errors import BurnishError
from burnish.workers.engine import closing, converting
from burnish.workers.engine.protocol import MAY_STORE, READY, Convert, Order, RemoveUpload, Reply, Summarize
from burnish.workers.engine.site import Site
from burnish.workers.errors import StoreOutageError

_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
"""How a network file system says that its server is away."""
_EXHAUSTED = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE}


def serve(worker: Connection, scratch: Path) -> None:
    def await_permission() -> None:
        worker.send_bytes(MAY_STORE)
        try:
            worker.recv_bytes()
        except EOFError:
            raise SystemExit from None

    with suppress(EOFError, BrokenPipeError):
        worker.send_bytes(READY)
        while True:
            order = Order.model_validate_json(worker.recv_bytes())
            os.ftruncate(sys.stderr.fileno(), 0)  # A crash is told with the log lines of its own job.
            reply = _answer(order, scratch, await_permission)
            if cuda_faulted():
                reply = reply.model_copy(update={"cuda_faulted": True})
            worker.send_bytes(reply.model_dump_json().encode())


def _answer(order: Order, scratch: Path, await_permission: Callable[[], None]) -> Reply:
    try:
        site = Site(order.batch, order.local_roots, scratch, await_permission)
        match order.task:
            case Convert():
                return converting.convert(order.task, site)
            case RemoveUpload():
                closing.remove_upload(order.task.uploaded, site)
            case Summarize():
                closing.summarize(order.task, site)
        return Reply(verdict="done")
    except StoreOutageError as error:
        return Reply(verdict="outage", cause=_text(error))
    except (BurnishError, DeviceError) as error:
        # A cause is shown beside its job's name, and without the name equal causes can be grouped.
        name = order.task.job.name.rpartition("/")[2] if isinstance(order.task, Convert) else ""
        return Reply(verdict="refused", cause=_text(error).removeprefix(f"{name}: "))
    except OSError as error:
        path = error.filename2 or error.filename
        cause = _text(f"{path}: {error.strerror}" if path else error)
        if error.errno in _PASSING:
            return Reply(verdict="outage", cause=cause)
        return Reply(verdict="crashed" if error.errno in _EXHAUSTED else "refused", cause=cause)
    except Exception as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        return Reply(verdict="crashed", cause=_text(f"unexpected {type(error).__name__} in {where}: {error}"))


def _text(cause: object) -> str:
    """Names in a damaged model may hold what JSON cannot."""
    return str(cause).encode(errors="backslashreplace").decode()
