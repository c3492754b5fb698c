"""The thread budget, and that results do not depend on it."""

import multiprocessing
import threading

import numpy as np
import pytest

from benchmarks.dags import FAMILIES
from burnish.kernels import (
    CycleError,
    cpu,
    depth_first_order,
    jit,
    memory,
    order_from_targets,
    reachable,
    threads,
    toposort,
)
from tests.kernels import oracles
from tests.kernels.graphs import family, hourglass, layers, random_graph


@pytest.fixture
def budget(monkeypatch):
    """Sets the budget, and lets small graphs use all of it."""
    monkeypatch.setattr(jit, "STEPS_WORTH_LOADING", 0)
    monkeypatch.setattr(threads, "ITEMS_PER_THREAD", 8)
    yield threads.set_thread_budget
    threads.set_thread_budget(None)


def all_orders(graph):
    sort, everything = toposort(*graph, "cpu"), np.arange(graph[2])
    needed = reachable(*graph, sort.order[-40:], "cpu")
    orders = (
        sort.order,
        sort.levels,
        needed,
        depth_first_order(*graph),
        order_from_targets(*graph, everything),
    )
    return [order.tolist() for order in orders]


@pytest.mark.parametrize("name", [*FAMILIES, "hourglass", "hub"])
def test_every_order_is_the_same_at_any_thread_count(budget, name):
    graph = {"hourglass": hourglass(), "hub": layers([1, 5000, 3, 9000])}.get(name) or family(name, 10_000)
    budget(1)
    alone = all_orders(graph)
    assert alone[1] == oracles.levels(*graph)
    for count in (2, 3, 16):
        budget(count)
        assert all_orders(graph) == alone


def test_threads_that_meet_at_the_same_nodes_lose_no_edge(budget):
    budget(4)
    src = np.arange(100_000).repeat(4)
    dst = 100_000 + np.arange(len(src)) % 3
    for _ in range(10):
        assert toposort(src, dst, 100_003, "cpu").levels[-4:].tolist() == [0, 1, 1, 1]


def test_the_same_cycle_is_found_at_any_thread_count(budget):
    graphs = [
        graph for seed in range(20) if oracles.has_cycle(*(graph := random_graph(seed, 400, back_edges=40)))
    ]
    assert graphs
    for graph in graphs:
        cycles = []
        for count in (1, 4):
            budget(count)
            with pytest.raises(CycleError) as caught:
                toposort(*graph, "cpu")
            cycles.append(caught.value.cycle)
        assert cycles[0] == cycles[1]


def test_only_wide_levels_are_shared_and_never_beyond_the_budget(budget, monkeypatch):
    shared, in_parallel = [], threads.in_parallel

    def watch(work, shares):
        shared.append((shares[-1][1] - shares[0][0], len(shares)))
        return in_parallel(work, shares)

    monkeypatch.setattr(cpu.threads, "in_parallel", watch)
    budget(8)
    toposort(*layers([100, 15, 2, 40, 1]), "cpu")
    assert shared == [(100, 8), (40, 5)]


def test_threads_that_start_threads_divide_the_budget(budget):
    budget(7)
    assert threads.in_parallel(threads.parts_for, [(1000,)] * 2) == [3, 3]
    assert threads.in_parallel(threads.parts_for, [(1000,)] * 9) == [1] * 9
    assert threads.parts_for(1000) == 7


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sorts_on_threads_of_its_own(budget):
    budget(4)
    graph, before = family("wide", 10_000), threading.active_count()
    expected = toposort(*graph, "cpu").order
    assert threading.active_count() == before
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(toposort, (*graph, "cpu")).get(60).order, expected)


def test_the_budget_comes_from_the_call_then_the_variable_then_the_cores(budget, monkeypatch):
    monkeypatch.delenv(threads.VARIABLE, raising=False)
    assert threads.thread_budget() == threads.usable_cores()
    monkeypatch.setenv(threads.VARIABLE, " 5 ")
    assert threads.thread_budget() == 5
    budget(3)
    assert threads.thread_budget() == 3


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5"])
def test_a_budget_that_is_no_count_is_refused(monkeypatch, text):
    monkeypatch.setenv(threads.VARIABLE, text)
    with pytest.raises(ValueError, match="BURNISH_THREADS must be a whole number"):
        threads.thread_budget()


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3), ("5000 100000", 1)])
def test_a_containers_quota_limits_the_usable_cores(monkeypatch, tmp_path, quota, cores):
    monkeypatch.setattr(threads.sys, "platform", "linux")
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(threads, "_CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota + "\n")
    assert threads.usable_cores() == cores


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("items", [0, 15, 16, 1001])
def test_blocks_cover_each_item_once(budget, monkeypatch, count, items):
    monkeypatch.setattr(threads, "_ITEMS_PER_BLOCK", 20)
    budget(count)
    visited = []
    threads.in_blocks(lambda start, stop: visited.extend(range(start, stop)), items)
    assert sorted(visited) == [*range(items)]
    indices = np.random.default_rng(0).integers(0, 50, items, np.int32)
    assert memory.gathered(np.arange(50) * 3, indices).tolist() == (indices * 3).tolist()
