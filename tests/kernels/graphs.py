"""Graphs for the tests, each as `(src, dst, num_nodes)`. They need NumPy alone."""

from itertools import pairwise

import numpy as np

from benchmarks import dags


def family(name, num_nodes, seed=0):
    return (*dags.make(name, num_nodes, seed), num_nodes)


def layers(widths, seed=0):
    """Each node has two parents in the layer before, so a narrow layer before a wide one is hubs."""
    rng = np.random.default_rng(seed)
    bounds = list(pairwise(np.cumsum([0, *widths])))
    dst = [np.arange(*layer).repeat(2) for layer in bounds[1:]]
    src = [rng.integers(*layer, len(children)) for layer, children in zip(bounds, dst, strict=False)]
    ids = rng.permutation(sum(widths))
    return ids[np.concatenate(src)], ids[np.concatenate(dst)], sum(widths)


def hourglass(scale=1, seed=0):
    """For blocks of `64 * scale` threads: wide and narrow stretches in turn, with hubs in both."""
    return layers(
        [scale * width for width in (150, 100, 140, 90, 70, 40, 50, 60)]
        + [1, 12, 2, 3 * scale, 130 * scale, 70 * scale, 5],
        seed,
    )


def random_graph(seed, max_nodes=40, back_edges=0):
    """Any density, with repeated edges and isolated nodes. Back edges may or may not close cycles."""
    rng = np.random.default_rng(seed)
    num_nodes = int(rng.integers(1, max_nodes + 1))
    ends = np.sort(rng.integers(0, num_nodes, (2, rng.integers(0, 4 * num_nodes))), axis=0)
    ends = np.hstack([ends[:, ends[0] != ends[1]], rng.integers(0, num_nodes, (2, back_edges))])
    src, dst = rng.permutation(num_nodes)[rng.permutation(ends, axis=1)]
    return src, dst, num_nodes


def random_targets(seed, num_nodes):
    rng = np.random.default_rng(seed)
    return rng.integers(0, num_nodes, rng.integers(0, 5))
