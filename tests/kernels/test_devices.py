"""How `auto` chooses, and what happens when the GPU is missing or fails."""

import sys
from contextlib import nullcontext

import pytest

from burnish.kernels import (
    DeviceError,
    FallbackWarning,
    break_even,
    depth_first_order,
    devices,
    gpu,
    reachable,
    threads,
    thresholds,
    toposort,
)
from burnish.kernels.thresholds import Thresholds
from tests.kernels import oracles
from tests.kernels.emulation import fake_cupy, library
from tests.kernels.graphs import family

pytestmark = pytest.mark.filterwarnings("error::burnish.kernels.FallbackWarning")

LARGE = family("random", 150)


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(thresholds, "FEWEST_EDGES", 10)
    monkeypatch.setattr(thresholds, "ESTIMATED", Thresholds(warm=50, cold=500))


def assert_sorted_on(device, reason, graph=LARGE):
    result = toposort(*graph)
    assert result.device == device
    assert reason in result.reason
    oracles.assert_sorted(result.order, result.levels, graph)


def assert_falls_back(reason):
    with pytest.warns(FallbackWarning, match=reason) as caught:
        assert_sorted_on("cpu", reason)
    assert [warning.filename for warning in caught] == [__file__]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_auto_goes_by_size_shape_and_warmth(emulated):
    middling = family("random", 30)
    assert_sorted_on("cpu", "too few to pay for starting CUDA", middling)
    assert_sorted_on("cuda", "600 edges are enough")
    assert_sorted_on("cuda", "120 edges are enough", middling)
    assert_sorted_on("cpu", "at most two a node", family("deep", 60))
    assert_sorted_on("cpu", "40 edges are too few", family("random", 10))


def test_checking_the_gpu_warms_it(emulated):
    assert devices.check_gpu() == "Emulated GPU"
    assert_sorted_on("cuda", "enough", family("random", 30))


def test_without_cupy_auto_is_silent_and_cuda_says_why(cold_cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_sorted_on("cpu", "CuPy is not installed")
    for call in (lambda: toposort(*LARGE, "cuda"), lambda: reachable(*LARGE, [0], "cuda"), devices.check_gpu):
        with pytest.raises(DeviceError, match="CuPy is not installed"):
            call()


@pytest.mark.parametrize("count", [lambda: 0, raising(RuntimeError("cudaErrorInsufficientDriver"))])
def test_without_a_gpu_auto_is_silent(emulated, count):
    emulated.cuda.runtime.getDeviceCount = count
    assert_sorted_on("cpu", "no GPU was found")
    assert not devices.cuda_faulted()


def test_the_real_cupy_without_a_gpu(cold_cuda):
    if pytest.importorskip("cupy").cuda.is_available():
        pytest.skip("this machine has a GPU")
    assert_sorted_on("cpu", "no GPU was found")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("graph.levels[node] = at.level", "graph.levels[node] = at.level / 2", "differ from the CPU's"),
        ("put_off(row, graph, tally);", "", "left out a node"),
    ],
)
def test_a_gpu_that_miscalculates_is_never_used(emulated, compiler, tmp_path, monkeypatch, old, new, reason):
    broken = library.build(compiler, gpu.source().replace(old, new), tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy.FakeCupy(broken))
    assert_falls_back(reason)
    assert_sorted_on("cpu", reason)
    with pytest.raises(DeviceError, match=reason):
        toposort(*LARGE, device="cuda")
    assert not devices.cuda_faulted()


def test_a_failure_to_start_does_not_ask_for_a_restart(emulated):
    emulated.RawModule = raising(Exception("cannot open source file\n  cooperative_groups.h"))
    assert_falls_back("cannot open source file cooperative_groups.h")
    assert not devices.cuda_faulted()


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_fault_during_work_retires_the_gpu(emulated, monkeypatch, device):
    devices.check_gpu()
    monkeypatch.setattr(fake_cupy.Kernel, "__call__", raising(RuntimeError("cudaErrorIllegalAddress")))
    if device == "auto":
        assert_falls_back("cudaErrorIllegalAddress")
    else:
        with pytest.raises(DeviceError, match="cudaErrorIllegalAddress"):
            toposort(*LARGE, device="cuda")
    assert devices.cuda_faulted()
    assert_sorted_on("cpu", "cudaErrorIllegalAddress")


@pytest.mark.parametrize(
    "error", [None, MemoryError(), RuntimeError("cudaErrorMemoryAllocation: out of memory")]
)
def test_lack_of_memory_lasts_for_one_call(emulated, monkeypatch, error):
    devices.check_gpu()
    with monkeypatch.context() as patch:
        if error is None:
            patch.setattr(emulated.cuda.Device(), "mem_info", (1000, 2**30))
        else:
            patch.setattr(emulated, "zeros", raising(error))
        assert_falls_back("not enough GPU memory")
        with pytest.raises(DeviceError, match="not enough GPU memory"):
            toposort(*LARGE, device="cuda")
    assert not devices.cuda_faulted()
    assert_sorted_on("cuda", "enough")


def test_device_arrays_fall_back_and_come_back(emulated):
    emulated.cuda.Device().mem_info = (1000, 2**30)
    with pytest.warns(FallbackWarning):
        result = toposort(emulated.asarray(LARGE[0]), emulated.asarray(LARGE[1]), LARGE[2])
    assert result.device == "cpu"
    oracles.assert_sorted(result.order.get(), result.levels.get(), LARGE)


def test_an_old_cupy_is_named_as_the_cause(emulated):
    emulated.__version__ = "14.1.1"
    assert_falls_back("CuPy 14.1.1 is too old; install 14.2")


@pytest.mark.parametrize(("dtype", "step", "fits"), [("i4", 1, True), ("i8", 1, False), ("i4", 2, False)])
def test_the_memory_estimate_counts_the_copies_of_device_arrays(emulated, dtype, step, fits):
    src, dst = (emulated.asarray(ids.astype(dtype).repeat(step))[::step] for ids in LARGE[:2])
    emulated.cuda.Device().mem_info = (32 * LARGE[2] + 8 * len(src), 2**30)
    with nullcontext() if fits else pytest.raises(DeviceError, match="the graph needs"):
        assert toposort(src, dst, LARGE[2], "cuda").device == "cuda"


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("cudaErrorLaunchFailure")])
def test_a_gpu_that_fails_while_the_input_is_checked_is_left_to_the_cpu(emulated, monkeypatch, error):
    src, dst = emulated.asarray(LARGE[0]), emulated.asarray(LARGE[1])
    monkeypatch.setattr(fake_cupy.DeviceArray, "max", raising(error))
    monkeypatch.setattr(emulated, "zeros", raising(error))
    with pytest.warns(FallbackWarning):
        result = toposort(src, dst, LARGE[2])
    oracles.assert_sorted(result.order.get(), result.levels.get(), LARGE)
    with pytest.raises(ValueError, match="out of range"):
        toposort(src, dst, 5)


def test_device_arrays_that_cannot_be_read_raise_a_device_error(emulated, monkeypatch):
    src, dst = emulated.asarray([0]), emulated.asarray([1])
    monkeypatch.setattr(fake_cupy.DeviceArray, "get", raising(RuntimeError("cudaErrorLaunchFailure")))
    for call in (lambda: depth_first_order(src, dst, 2), lambda: reachable([0], [1], 2, dst)):
        with pytest.raises(DeviceError, match="cudaErrorLaunchFailure"):
            call()


def test_auto_goes_by_the_measurement_for_the_nearest_thread_budget(emulated, monkeypatch):
    thresholds.store({1: Thresholds(warm=20, cold=30), 16: Thresholds(warm=700, cold=800)})
    monkeypatch.setattr(threads, "_budget", 8)
    assert_sorted_on("cpu", "600 edges are too few to gain")
    monkeypatch.setattr(threads, "_budget", 2)
    assert_sorted_on("cuda", "40 edges are enough", family("random", 10))


@pytest.mark.parametrize("content", ["", "[]", '{"1": {"warm": null}}', '{"x": 1}'])
def test_a_damaged_measurement_leaves_the_estimates(cold_cuda, content):
    thresholds.measurements_path().parent.mkdir()
    thresholds.measurements_path().write_text(content)
    assert thresholds.current() == thresholds.ESTIMATED


def test_a_measurement_that_cannot_be_stored_is_still_told(cold_cuda):
    thresholds.measurements_path().parent.touch()
    told = break_even.store_and_describe({2: Thresholds(warm=70_000, cold=9_000_000)})
    assert (
        "from 70,000 edges on, or from 9,000,000 if CUDA must be started first; this could not be stored"
        in told
    )


def test_an_emulated_gpu_is_measured_and_never_gains(emulated, monkeypatch):
    monkeypatch.setattr(break_even, "SIZES", [100, 400])
    monkeypatch.setattr(threads, "_budget", 4)
    measured = break_even.measure_break_even()
    assert measured == dict.fromkeys([1, 4], (break_even.NEVER, break_even.NEVER))
    assert (
        break_even.store_and_describe(measured) == "is not faster than the CPU; device auto now goes by that"
    )
    assert threads.thread_budget() == 4
    assert_sorted_on("cpu", "too few to gain")


@pytest.mark.parametrize(
    ("seconds", "gains", "edges"),
    [
        (0, [1, 2, 3], 100),
        (0, [-1, 1, 3], 150),
        (0, [1, -3, 1], 350),
        (2, [-1, 1, 3], 300),
        (6, [-1, 1, 3], 800),
    ],
)
def test_the_break_even_size_lies_past_the_last_loss(monkeypatch, seconds, gains, edges):
    monkeypatch.setattr(break_even, "SIZES", [100, 200, 400])
    assert break_even.size_that_gains(seconds, gains) == edges
