"""`python -m burnish.kernels.precompile` fills Numba's cache, so that no job waits for the compiler."""

from contextlib import suppress

from burnish.kernels import CycleError, depth_first_order, jit, order_from_targets, toposort


def precompile() -> None:
    """Runs every loop once. Input is brought into one form, so each has one signature."""
    jit.worth_compiling(jit.STEPS_WORTH_COMPILED)
    toposort([0], [1], 2, device="cpu")
    order_from_targets([0], [1], 2, [1])
    with suppress(CycleError):
        depth_first_order([0], [0], 1)


if __name__ == "__main__":
    precompile()
