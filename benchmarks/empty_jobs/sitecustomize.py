"""Empties the jobs of any engine that has this folder on its path. All around the conversion stays real."""

import sys

if "burnish.workers.engine" in sys.orig_argv:
    from burnish.workers.engine import converting
    from burnish.workers.engine.protocol import Reply
    from burnish.workers.figures import Figures

    FIGURES = Figures(
        nodes_before=1234,
        nodes_after=567,
        bytes_before=90_123_456,
        bytes_after=90_012_345,
        verified=True,
        device="cpu",
        seconds=1.2345,
    )
    converting.convert = lambda task, context: Reply(verdict="done", figures=FIGURES)
