"""Applies the process's thread budget to onnxruntime, and shares cores among processes."""

from typing import Any

from burnish.kernels.threads import thread_budget, usable_cores


def share_of_cores(processes: int) -> int:
    """The budget for each of several processes that work at the same time."""
    return max(usable_cores() // processes, 1)


def limit_session_threads(options: Any) -> None:
    """Keeps an onnxruntime session, given by its SessionOptions, within the budget."""
    options.intra_op_num_threads = thread_budget()
    options.inter_op_num_threads = 1
    # Sessions take turns, and the spinning threads of one would hold the cores that the next needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
