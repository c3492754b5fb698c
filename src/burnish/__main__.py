"""The process of the `burnish` command, also started as `python -m burnish`."""

import gc
import io
import os
import sys

INTERRUPTED = 130


def main() -> None:
    # Imports make many objects and no garbage; at the usual 700, collecting takes a tenth of their time.
    gc.set_threshold(20_000)
    # Idle BLAS threads spin while NumPy loads, and engines fill the cores by themselves.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
    try:
        from burnish.cli.main import app

        app(prog_name="burnish")
    except BaseException as error:
        # Ctrl-C during an import may come before Typer is there to answer it, or wrapped in another error.
        if isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, KeyboardInterrupt):
            sys.exit(INTERRUPTED)
        raise
    finally:
        gc.freeze()  # Spares the exit a collection of all that was imported.


if __name__ == "__main__":
    main()
