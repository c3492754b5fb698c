"""The CUDA path through the public functions: emulated everywhere, and on hardware with `-m gpu`."""

import sys

import numpy as np
import pytest

from benchmarks.dags import FAMILIES
from burnish.kernels import CycleError, depth_first_order, gpu, order_from_targets, reachable, toposort
from burnish.kernels.edges import checked_edges
from tests.kernels import oracles
from tests.kernels.emulation import library
from tests.kernels.emulation.fake_cupy import FakeCupy
from tests.kernels.graphs import family, hourglass, layers, random_graph, random_targets

pytestmark = pytest.mark.filterwarnings("error::burnish.kernels.FallbackWarning")


@pytest.fixture(params=["emulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def cupy(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def scale(request):
    """Real blocks are larger than emulated ones, and there are more of them."""
    return 100 if request.node.get_closest_marker("gpu") else 1


def assert_right_on_gpu(graph, targets):
    result = toposort(*graph, device="cuda")
    assert result.device == "cuda"
    oracles.assert_sorted(result.order, result.levels, graph)
    assert reachable(*graph, targets, device="cuda").tolist() == oracles.needed(*graph, targets)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(cupy, scale, name):
    assert_right_on_gpu(family(name, 300 * scale), [0, 7, 7])


def test_wide_and_narrow_stretches_with_hubs(cupy, scale):
    for seed in range(5):
        graph = hourglass(scale, seed)
        assert_right_on_gpu(graph, graph[1][-10:])


def test_random_graphs(cupy, scale):
    for seed in range(25):
        graph = random_graph(seed, max_nodes=250 * scale)
        assert_right_on_gpu(graph, random_targets(seed, graph[2]))


def test_hubs_just_over_a_piece_fill_the_list_of_pieces(cupy):
    src = np.arange(70).repeat(gpu.PIECE_SIZE + 1)
    assert_right_on_gpu((src, 70 + np.arange(len(src)) % 90, 160), [70])


def test_lanes_of_one_warp_that_meet_at_a_node(cupy, scale):
    """Sorted and repeated edges, out of one node and into another."""
    middle = np.arange(1, 100 * scale).repeat(3)
    last = np.full_like(middle, 100 * scale)
    assert_right_on_gpu((np.append(middle * 0, middle), np.append(middle, last), 100 * scale + 1), [5])


def test_a_level_is_narrow_only_if_its_edges_are_few_too(emulated, compiler, tmp_path, monkeypatch):
    """In place of its level, this kernel stores for each node whether one block expanded it."""
    marked = gpu.source().replace("= at.level;", "= team.warps() == blockDim.x / WARP;")
    monkeypatch.setitem(sys.modules, "cupy", FakeCupy(library.build(compiler, marked, tmp_path)))
    second = np.arange(1, 31)
    for fan_out, by_one_block in [(8, True), (30, False)]:
        src = np.append(second * 0, second.repeat(fan_out))
        edges = checked_edges(src, np.append(second, 31 + np.arange(30 * fan_out) % 40), 71)
        _, marks = gpu.Gpu().sort(edges, may_hand_over=False).arrays
        assert marks[second].tolist() == [by_one_block] * 30


@pytest.mark.parametrize("num_nodes", [0, 1, 200])
def test_no_edges(cupy, num_nodes):
    assert_right_on_gpu(([], [], num_nodes), [])


def test_a_launch_goes_on_where_the_last_one_stopped(cupy, scale, monkeypatch):
    monkeypatch.setattr(gpu, "_MAX_LEVELS_PER_LAUNCH", 2)
    assert_right_on_gpu(hourglass(scale), [0])


def test_the_cycle_is_the_one_that_the_cpu_reports(cupy):
    graphs = [random_graph(seed, back_edges=8) for seed in range(10)]
    for src, dst, num_nodes in [
        ([0, 1], [1, 0], 2),
        *(graph for graph in graphs if oracles.has_cycle(*graph)),
    ]:
        with pytest.raises(CycleError) as on_cpu:
            toposort(src, dst, num_nodes, device="cpu")
        with pytest.raises(CycleError) as on_gpu:
            toposort(cupy.asarray(src), cupy.asarray(dst), num_nodes, device="cuda")
        assert on_gpu.value.cycle == on_cpu.value.cycle
        assert reachable(src, dst, num_nodes, [0], "cuda").tolist() == oracles.needed(
            src, dst, num_nodes, [0]
        )


@pytest.mark.parametrize(("device", "used"), [("auto", "cuda"), ("cuda", "cuda"), ("cpu", "cpu")])
@pytest.mark.parametrize(("dtype", "step"), [("i4", 1), ("i4", 2), ("u1", 1), ("i8", 3), ("u8", 1)])
def test_device_arrays_give_device_arrays(cupy, device, used, dtype, step):
    graph = layers([80, 100, 20])
    src, dst = (cupy.asarray(ids.astype(dtype).repeat(step))[::step] for ids in graph[:2])
    result = toposort(src, dst, graph[2], device)
    assert result.device == used
    oracles.assert_sorted(result.order.get(), result.levels.get(), graph)
    targets = graph[1][-3:]
    mask = reachable(src, dst, graph[2], cupy.asarray(targets), device)
    assert mask.get().tolist() == oracles.needed(*graph, targets)
    assert np.array_equal([src.get(), dst.get()], graph[:2])


def test_the_depth_first_orders_take_device_arrays(cupy):
    src, dst = cupy.asarray([2, 0]), cupy.asarray([0, 1])
    assert depth_first_order(src, dst, 3).tolist() == [2, 0, 1]
    assert order_from_targets(src, dst, 3, cupy.asarray([0])).tolist() == [2, 0]


def test_bad_device_arrays_are_refused(cupy):
    with pytest.raises(ValueError, match="dst holds the id -1"):
        toposort(cupy.asarray([0]), cupy.asarray([-1]), 2)
    with pytest.raises(ValueError, match="src holds the id 2"):
        toposort(cupy.asarray([2]), cupy.asarray([1]), 2)
    with pytest.raises(ValueError, match="same device"):
        toposort(cupy.asarray([0]), np.array([1]), 2)


@pytest.mark.usefixtures("either_way")
def test_auto_hands_a_long_narrow_graph_to_the_cpu(cupy):
    graph = layers([100, 100] + [2] * 100 + [300])
    src, dst = cupy.asarray(graph[0]), cupy.asarray(graph[1])
    result = toposort(src, dst, graph[2])
    assert result.device == "cuda+cpu"
    assert "the CPU took over at level 64" in result.reason
    oracles.assert_sorted(result.order.get(), result.levels.get(), graph)
    targets = graph[1][-1:]
    assert reachable(src, dst, graph[2], targets).get().tolist() == oracles.needed(*graph, targets)


def test_a_cycle_behind_the_hand_over_is_found(cupy):
    ids = np.arange(100)
    with pytest.raises(CycleError) as caught:
        toposort(cupy.asarray(ids), cupy.asarray(np.append(ids[1:], 97)), 100)
    assert caught.value.cycle == [97, 98, 99]


def test_a_graph_that_keeps_the_gpu_busy_is_not_handed_over(cupy, monkeypatch):
    monkeypatch.setattr(gpu, "_MIN_LEVELS_PER_LAUNCH", 2)
    src, dst, num_nodes = layers([150] * 6)
    assert toposort(cupy.asarray(src), cupy.asarray(dst), num_nodes).device == "cuda"


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_million_nodes_are_sorted_as_on_the_cpu(hardware, name):
    graph = family(name, 1_000_001)
    expected = toposort(*graph, device="cpu")
    for device in ("cuda", "auto"):
        result = toposort(*graph, device=device)
        assert result.device == ("cuda+cpu" if device == "auto" and name in ("deep", "chain") else "cuda")
        assert np.array_equal(result.order, expected.order)
        assert np.array_equal(result.levels, expected.levels)


@pytest.mark.gpu
def test_a_hundred_million_nodes(hardware):
    if hardware.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    num_nodes, width = 100_000_000, 1_000_000
    ids = hardware.arange(num_nodes, dtype=np.int32)
    dst = hardware.tile(ids[width:], 4)
    src = (dst // width - 1) * width + hardware.arange(len(dst), dtype=np.int32) // 3 % width
    result = toposort(src, dst, num_nodes, device="cuda")
    assert bool((result.levels == ids // width).all())
    assert bool((result.order == ids).all())
